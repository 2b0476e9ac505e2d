//! The glue between a user's function and the worker. The macro only names these parts.

use crate::Context;
use crate::error::{BoxError, describe};
use crate::steer::Steer;
use crate::text::shorten;
use futures_util::future::BoxFuture;
use std::any::{Any, TypeId, type_name};
use std::{collections::HashMap, error::Error as StdError, marker::PhantomData, sync::Arc};

/// The most that is kept of one error's text.
const MAX_ERROR: usize = 4096;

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
pub struct Failed {
    pub(crate) message: String,
    pub(crate) steer: Option<Steer>,
}

impl Failed {
    pub(crate) fn new(message: String, steer: Option<Steer>) -> Self {
        Self { message: shorten(message, MAX_ERROR), steer }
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
