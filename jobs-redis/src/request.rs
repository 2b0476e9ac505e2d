//! Requests as Lua reads them: MessagePack in which all bytes are strings, since the decoder in
//! Redis has no binary type. That rules out serde.

use jobs_core::store::admin::Action;
use jobs_core::store::{
    Batch, ClaimId, Demand, Due, Exchange, Origin, Outcome, Renewal, Settlement, Sweep, Uid,
};
use rmp::encode::{self, ByteBuf};
use std::borrow::Cow;

/// The length of a claim's name: its run, number and lane.
pub(crate) const CLAIM_NAME: usize = 16 + 6 + 1;

pub(crate) enum Lua<'a> {
    Nil,
    Flag(bool),
    Number(u64),
    Bytes(Cow<'a, [u8]>),
    List(Vec<Lua<'a>>),
    Table(Vec<(Lua<'a>, Lua<'a>)>),
}

macro_rules! table {
    ($($name:ident: $value:expr),* $(,)?) => {
        $crate::request::Lua::Table(vec![$((stringify!($name).into(), $value.into())),*])
    };
}
pub(crate) use table;

impl Lua<'_> {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let mut out = ByteBuf::with_capacity(128);
        self.write(&mut out).expect("a buffer takes any write");
        out.into_vec()
    }

    fn write(
        &self,
        out: &mut ByteBuf,
    ) -> Result<(), encode::ValueWriteError<std::convert::Infallible>> {
        match self {
            Self::Nil => encode::write_nil(out).unwrap_or_else(|never| match never {}),
            Self::Flag(flag) => {
                encode::write_bool(out, *flag).unwrap_or_else(|never| match never {})
            }
            Self::Number(number) => drop(encode::write_uint(out, *number)?),
            Self::Bytes(bytes) => {
                encode::write_str_len(out, bytes.len() as u32)?;
                out.as_mut_vec().extend_from_slice(bytes);
            }
            Self::List(items) => {
                encode::write_array_len(out, items.len() as u32)?;
                items.iter().try_for_each(|item| item.write(out))?;
            }
            Self::Table(fields) => {
                let present = || fields.iter().filter(|(_, value)| !matches!(value, Self::Nil));
                encode::write_map_len(out, present().count() as u32)?;
                present().try_for_each(|(name, value)| {
                    name.write(out).and_then(|()| value.write(out))
                })?;
            }
        }
        Ok(())
    }

    /// Adds the fields of another table.
    fn and(mut self, more: Self) -> Self {
        if let (Self::Table(fields), Self::Table(more)) = (&mut self, more) {
            fields.extend(more);
        }
        self
    }
}

macro_rules! conversions {
    ($($value:ident: $from:ty => $lua:expr,)*) => {$(
        impl<'a> From<$from> for Lua<'a> {
            fn from($value: $from) -> Self {
                $lua
            }
        }
    )*};
}

conversions! {
    flag: bool => Self::Flag(flag),
    number: u64 => Self::Number(number),
    number: usize => Self::Number(number as u64),
    text: &'a str => Self::Bytes(text.as_bytes().into()),
    bytes: &'a [u8] => Self::Bytes(bytes.into()),
    bytes: Vec<u8> => Self::Bytes(bytes.into()),
    uid: &'a Uid => Self::Bytes(uid.0[..].into()),
}

impl<'a, T: Into<Lua<'a>>> From<Option<T>> for Lua<'a> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Nil, Into::into)
    }
}

fn list<'a>(items: impl Iterator<Item = Lua<'a>>) -> Lua<'a> {
    Lua::List(items.collect())
}

/// Claims sort by run, then in the order that they were made.
fn claim_name(run: Uid, claim: ClaimId) -> Vec<u8> {
    [&run.0[..], &claim.number.to_be_bytes()[2..], &[claim.lane]].concat()
}

pub(crate) fn enqueue<'a>(batch: &'a Batch<'_>) -> Lua<'a> {
    let special = batch.jobs.iter().zip(1_usize..).filter_map(|(job, index)| {
        let when = match job.due {
            Due::In(0) => return None,
            Due::In(delay) => table! { delay: delay },
            Due::At(moment) => table! { at: moment },
        };
        Some((index.into(), when))
    });
    let origin = match &batch.origin {
        Origin::Producer(receipt) => table! { number: receipt.number },
    };
    origin.and(table! {
        largest: batch.jobs.iter().map(|job| job.envelope.len()).max().unwrap_or(0),
        special: Lua::Table(special.collect()),
    })
}

pub(crate) fn exchange(request: &Exchange) -> Lua<'_> {
    let run = request.run;
    table! {
        run: &request.run,
        settle: list(request.settle.iter().map(|each| settlement(run, each))),
        demand: request.demand.as_ref().map(|each| demand(run, each)),
    }
}

fn settlement(run: Uid, settlement: &Settlement) -> Lua<'_> {
    let outcomes = settlement.outcomes.iter();
    table! {
        claim: claim_name(run, settlement.claim),
        done: settlement.done.iter().flat_map(|id| id.0).collect::<Vec<_>>(),
        outcomes: list(outcomes.map(|(id, each)| outcome(each).and(table! { id: id }))),
    }
}

fn outcome(outcome: &Outcome) -> Lua<'_> {
    match outcome {
        Outcome::Succeeded { keep, result } => {
            table! { kind: "succeeded", keep: *keep, result: result.as_deref() }
        }
        Outcome::Retry { delay, error } => table! { kind: "retry", delay: *delay, error: &**error },
        Outcome::Dead { error } => table! { kind: "dead", error: &**error },
        Outcome::Snooze { delay } => table! { kind: "snooze", delay: *delay },
        Outcome::HandBack => table! { kind: "hand_back" },
        Outcome::Shelve { shelf } => table! { kind: "shelve", shelf: &**shelf },
    }
}

fn demand(run: Uid, demand: &Demand) -> Lua<'_> {
    let shelves =
        demand.shelves.iter().map(|(name, count)| table! { name: &**name, count: *count });
    table! {
        claim: claim_name(run, demand.claim),
        lane: [&run.0[..], &[demand.claim.lane]].concat(),
        number: demand.claim.number,
        count: demand.count,
        shelves: list(shelves),
    }
}

pub(crate) fn renew(request: &Renewal) -> Lua<'_> {
    table! { run: &request.run, lease: request.lease, join: request.join }
}

pub(crate) fn sweep(request: &Sweep) -> Lua<'_> {
    table! { recover_until: request.recover_until, resign: request.resign.as_ref() }
}

pub(crate) fn action(action: Action, token: &Uid) -> Lua<'_> {
    let action = match action {
        Action::Retry => table! { action: "retry" },
        Action::Delete => table! { action: "delete" },
    };
    action.and(table! { token: token })
}

/// One page of the search for a job, with more fields for the script.
pub(crate) fn locate<'a>(id: &'a Uid, cursor: Option<Vec<u8>>, more: Lua<'a>) -> Lua<'a> {
    more.and(table! { id: id, cursor: cursor })
}
