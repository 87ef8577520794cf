//! Awaiting refs. No poll blocks: the reactor waits, and a pool of threads fetches.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_channel::oneshot;

use crate::envelope::Encoded;
use crate::error::{ErrorKind, Result};
use crate::object::{DEFAULT_TIMEOUT, Object};
use crate::object_ref::{ObjectRef, seen_ready, untyped};
use crate::ray::Ray;
use crate::reactor::{Reactor, Watch};
use crate::reference::Reference;
use crate::value::Value;

/// An awaited [`ObjectRef`]. It works on any executor, and leaves deadlines to that.
#[derive(Debug)]
pub struct GetFuture<T> {
    awaited: ObjectRef<T>,
    /// Set by the first poll.
    fetch: Option<Fetch<Encoded>>,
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
        let encoded = ready!(Pin::new(self.fetch.get_or_insert_with(start)).poll(context));
        self.fetch = None;
        Poll::Ready(T::unpack(encoded?).map_err(|cause| object.unreadable(&cause)))
    }
}

impl<T> ObjectRef<T> {
    /// Resolves once the value or a failure is there. It fetches no tensors.
    pub fn ready(&self) -> impl Future<Output = ()> + Send + 'static + use<T> {
        let ready = self.object.as_ref().ok().map(|object| {
            when_ready(&object.connection.reactor, &[Arc::clone(&object.reference)], 1)
        });
        async move {
            if let Some(ready) = ready {
                ready.await;
            }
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
        let awaited = self.awaited(refs);
        let ready = when_ready(&self.connection().reactor, &awaited, needed);
        async move {
            ready.await;
            seen_ready(&awaited)
        }
    }
}

/// Starts to watch at once, and resolves when `needed` of the references are ready.
fn when_ready(
    reactor: &Reactor,
    references: &[Arc<Reference>],
    needed: usize,
) -> impl Future<Output = ()> + Send + use<> {
    let (tell, told) = oneshot::channel::<()>();
    let watch = reactor.when(references, needed, || drop(tell));
    async move {
        let _ = told.await;
        drop(watch);
    }
}
