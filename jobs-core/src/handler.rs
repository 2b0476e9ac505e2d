//! The glue between a user's function and the worker. The macro only names these parts.

use crate::Context;
use crate::codec::{ArgumentError, Arguments};
use crate::error::{BoxError, describe};
use crate::steer::Steer;
use crate::text::shorten;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::any::{Any, TypeId, type_name};
use std::{collections::HashMap, error::Error as StdError, marker::PhantomData, sync::Arc};

/// The most that is kept of one error's text.
const MAX_ERROR: usize = 4096;

/// How a handler is called.
pub enum Entrance {
    /// Decodes the arguments and prepares one attempt.
    One(fn(&Arguments<'_>, Context) -> Result<Work, ArgumentError>),
    /// It takes many calls at once.
    Many(Bulk),
}

/// The decoded arguments of one call.
pub type Decoded = Box<dyn Any + Send>;

/// How a `bulk` handler is called.
pub struct Bulk {
    /// Decodes one call.
    pub read: fn(&Arguments<'_>) -> Result<Decoded, ArgumentError>,
    /// Prepares a run with many.
    pub start: fn(Vec<Decoded>, Context, Outcomes) -> Work,
}

/// A [`Bulk::read`] for the job `J`.
pub fn read_call<J: crate::Job>(arguments: &Arguments<'_>) -> Result<Decoded, ArgumentError> {
    Ok(Box::new(J::read(arguments)?))
}

/// Undoes [`read_call`].
pub fn calls_of<J: crate::Job>(calls: Vec<Decoded>) -> impl Iterator<Item = J> {
    calls.into_iter().map(|call| *call.downcast().expect("its own handler read it"))
}

/// Takes a `bulk` handler's outcomes round the middleware, which sees only how the whole run ended.
#[derive(Clone, Default)]
pub struct Outcomes(Arc<Mutex<Option<Vec<Finished>>>>);

impl Outcomes {
    /// Keeps what `finish` makes of each value, if the handler returned one for each call.
    pub fn finish<R, T>(
        &self,
        returned: Result<R, Failed>,
        each: fn(R) -> Option<Vec<T>>,
        finish: fn(T) -> Finished,
    ) -> Finished {
        *self.0.lock() = each(returned?).map(|items| items.into_iter().map(finish).collect());
        Ok(None)
    }

    pub(crate) fn take(&self) -> Option<Vec<Finished>> {
        self.0.lock().take()
    }
}

/// What a `bulk` handler can return.
#[diagnostic::on_unimplemented(
    message = "a `bulk` handler cannot return `{Self}`",
    label = "expected a `Vec` with an outcome for each call, or nothing",
    note = "each outcome is a value or a `Result`, and the whole may be in a `Result` too"
)]
pub trait Each {
    /// The outcome of one call.
    type Item;
    /// The outcomes, unless all calls have the same.
    fn each(self) -> Option<Vec<Self::Item>>;
}

impl Each for () {
    type Item = ();
    fn each(self) -> Option<Vec<()>> {
        None
    }
}

impl<T> Each for Vec<T> {
    type Item = T;
    fn each(self) -> Option<Self> {
        Some(self)
    }
}

/// One attempt, ready to run.
pub enum Work {
    /// From an `async fn`.
    Async(BoxFuture<'static, Finished>),
    /// From a plain `fn`.
    Blocking(Box<dyn FnOnce() -> Finished + Send>),
}

impl Work {
    /// The attempt of an `async fn`, which must be able to move between threads.
    pub fn future(future: impl Future<Output = Finished> + Send + 'static) -> Self {
        Self::Async(Box::pin(future))
    }

    /// The attempt of a plain `fn`.
    pub fn blocking(run: impl FnOnce() -> Finished + Send + 'static) -> Self {
        Self::Blocking(Box::new(run))
    }
}

/// How an attempt ended: with an encoded value unless that is `()`, or with a failure.
pub type Finished = Result<Option<Vec<u8>>, Failed>;

/// An attempt's error, reduced to what the worker needs.
#[derive(Clone)]
pub struct Failed {
    pub(crate) message: String,
    pub(crate) steer: Option<Steer>,
}

impl Failed {
    pub(crate) fn new(message: String, steer: Option<Steer>) -> Self {
        Self { message: shorten(message, MAX_ERROR), steer }
    }

    pub(crate) fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<&str>().copied();
        let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        Self::new(format!("panicked: {}", text.unwrap_or("with a value that is not text")), None)
    }

    pub(crate) fn of(error: &(dyn StdError + 'static)) -> Self {
        Self::new(describe(error), Steer::of(error))
    }
}

/// Encodes what a handler returned.
pub fn finish<T: 'static>(
    returned: Result<T, Failed>,
    encode: fn(&T, &mut Vec<u8>) -> Result<(), String>,
) -> Finished {
    let value = returned?;
    if TypeId::of::<T>() == TypeId::of::<()>() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    encode(&value, &mut bytes).map(|()| Some(bytes)).map_err(|cause| {
        Failed::new(format!("the result cannot be stored: {cause}"), Some(Steer::Permanent))
    })
}

/// Tells a `Result`, under any alias, from any other return type: an inherent constant hides a
/// trait's.
pub struct Returns<R>(PhantomData<R>);

impl<T, E> Returns<Result<T, E>> {
    /// It is a `Result`.
    pub const FALLIBLE: bool = true;
}

/// The fallback for [`Returns`].
pub trait Infallible {
    /// It is not a `Result`.
    const FALLIBLE: bool = false;
}

impl<R> Infallible for Returns<R> {}

/// Splits a return type into a value and an error.
pub trait Split<const FALLIBLE: bool> {
    /// The value.
    type Output;
    /// The error.
    type Error;
    /// The return value as a `Result`.
    fn split(self) -> Result<Self::Output, Self::Error>;
}

impl<T> Split<false> for T {
    type Output = T;
    type Error = std::convert::Infallible;
    fn split(self) -> Result<T, Self::Error> {
        Ok(self)
    }
}

impl<T, E> Split<true> for Result<T, E> {
    type Output = T;
    type Error = E;
    fn split(self) -> Self {
        self
    }
}

/// A handler's error. No one bound takes both kinds of boxed error, so the inherent method takes
/// all that can cross threads, and [`LocalError`] is the fallback.
pub struct Raised<E>(pub E);

impl<E: Into<BoxError>> Raised<E> {
    /// Reduces the error.
    pub fn into_failed(self) -> Failed {
        Failed::of(&*self.0.into())
    }
}

/// The fallback for [`Raised`].
pub trait LocalError<E> {
    /// Reduces the error.
    fn into_failed(self) -> Failed
    where
        E: HandlerError;
}

impl<E> LocalError<E> for Raised<E> {
    fn into_failed(self) -> Failed
    where
        E: HandlerError,
    {
        Failed::of(&*self.0.boxed())
    }
}

/// Gives the compiler words for an error type that is none.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a job's error",
    label = "the error in this type does not implement `std::error::Error`",
    note = "return `jobs::Error`, `anyhow::Error`, a boxed error, a `String`, or your own error type"
)]
pub trait HandlerError {
    /// As a boxed error.
    fn boxed(self) -> Box<dyn StdError>;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Box<dyn StdError>>> HandlerError for E {
    fn boxed(self) -> Box<dyn StdError> {
        self.into()
    }
}

/// The type of a borrowed parameter.
pub struct Lent {
    id: TypeId,
    in_arc: TypeId,
    pub(crate) name: &'static str,
}

impl Lent {
    /// Describes `T`.
    pub fn of<T: ?Sized + 'static>() -> Self {
        Self { id: TypeId::of::<T>(), in_arc: TypeId::of::<Arc<T>>(), name: type_name::<T>() }
    }
}

/// What a worker lends to its handlers: an `Arc<T>` for each `T`.
#[derive(Default)]
pub(crate) struct Provided(HashMap<TypeId, Box<dyn Any + Send + Sync>>);

impl Provided {
    pub(crate) fn insert<T: ?Sized + Send + Sync + 'static>(&mut self, value: Arc<T>) {
        self.0.insert(TypeId::of::<T>(), Box::new(value));
    }

    /// What to do about a type that is missing.
    pub(crate) fn advice(&self, lent: &Lent) -> String {
        let name = lent.name;
        if self.0.contains_key(&lent.in_arc) {
            "it was provided inside an `Arc`, so call `.provide_arc(…)` instead of `.provide(…)`"
                .into()
        } else if name.starts_with("dyn ") {
            format!("call `.provide_arc::<{name}>(…)` on the worker")
        } else {
            format!(
                "call `.provide::<{name}>(…)` on the worker or, if it is an argument, take it by value"
            )
        }
    }

    pub(crate) fn has(&self, lent: &Lent) -> bool {
        lent.id == TypeId::of::<Context>() || self.0.contains_key(&lent.id)
    }
}

/// The value for a borrowed parameter: the context itself, or something that was provided.
pub fn lend<T: ?Sized + 'static>(context: &Context) -> &T {
    let same: fn(&Context) -> &Context = |context| context;
    if let Some(same) = (&same as &dyn Any).downcast_ref::<fn(&Context) -> &T>() {
        return same(context);
    }
    let value = context.provided().0.get(&TypeId::of::<T>());
    value.and_then(|value| value.downcast_ref::<Arc<T>>()).expect("checked when the worker started")
}
