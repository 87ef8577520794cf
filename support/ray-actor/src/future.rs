//! Awaiting refs. No poll blocks: the reactor waits, and a pool of threads fetches.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_channel::oneshot;

use crate::envelope::Parcel;
use crate::error::{ErrorKind, Result};
use crate::object::{DEFAULT_TIMEOUT, Object};
use crate::object_ref::{ObjectRef, seen_ready, untyped};
use crate::ray::Ray;
use crate::reactor::Watch;
use crate::value::Value;

/// An awaited [`ObjectRef`]. It works on any executor, and leaves deadlines to that.
#[derive(Debug)]
pub struct GetFuture<T> {
    awaited: ObjectRef<T>,
    /// Set by the first poll.
    fetch: Option<Fetch<Parcel>>,
}

/// Work that starts on another thread once an object is ready.
#[derive(Debug)]
pub(crate) struct Fetch<T> {
    outcome: oneshot::Receiver<Result<T>>,
    _watch: Watch,
}

impl<T: Send + 'static> Fetch<T> {
    pub(crate) fn start(object: &Arc<Object>, work: fn(&Object) -> Result<T>) -> Self {
        let ((reply, outcome), own) = (oneshot::channel(), Arc::clone(object));
        let fetch = move || {
            let outcome = work(&own);
            // Before the wake-up, so that the object goes with the last ref that its user has.
            drop(own);
            reply.send(outcome).is_ok()
        };
        // The pool would end the process over a waker that panics.
        let start = || blocking::unblock(|| catch_unwind(AssertUnwindSafe(fetch)).is_ok()).detach();
        let _watch = object.connection.reactor.when(&[Arc::clone(&object.reference)], 1, start);
        Self { outcome, _watch }
    }
}

impl<T> Future for Fetch<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let outcome = ready!(Pin::new(&mut self.outcome).poll(context));
        Poll::Ready(outcome.map_err(|_| ErrorKind::Other.because("the fetch panicked"))?)
    }
}

impl<T: Value> IntoFuture for ObjectRef<T> {
    type Output = Result<T>;
    type IntoFuture = GetFuture<T>;

    fn into_future(self) -> GetFuture<T> {
        GetFuture { awaited: self, fetch: None }
    }
}

impl<T: Value> Future for GetFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let object = untyped(&self.awaited)?;
        let start = || Fetch::start(&object, |object| object.open(T::FETCHES, DEFAULT_TIMEOUT));
        let parcel = ready!(Pin::new(self.fetch.get_or_insert_with(start)).poll(context));
        self.fetch = None;
        Poll::Ready(T::unpack(parcel?).map_err(|cause| object.unreadable(&cause)))
    }
}

impl<T> ObjectRef<T> {
    /// Resolves once the value or a failure is there. It fetches no tensors.
    pub fn ready(&self) -> impl Future<Output = ()> + Send + 'static + use<T> {
        let (tell, told) = oneshot::channel::<()>();
        let watch = self.object.as_ref().ok().map(|object| {
            object.connection.reactor.when(&[Arc::clone(&object.reference)], 1, || drop(tell))
        });
        async move {
            let _ = told.await;
            drop(watch);
        }
    }
}

impl Ray {
    /// Like [`Ray::wait`], for async code, which brings its own deadline. It fetches no tensors.
    pub fn wait_async<T>(
        &self,
        refs: &[ObjectRef<T>],
        needed: usize,
    ) -> impl Future<Output = Vec<usize>> + Send + 'static + use<T> {
        let ((tell, told), awaited) = (oneshot::channel::<()>(), self.awaited(refs));
        let watch = self.connection().reactor.when(&awaited, needed, || drop(tell));
        async move {
            let _ = told.await;
            drop(watch);
            seen_ready(&awaited)
        }
    }
}
