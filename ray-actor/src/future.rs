//! Awaiting refs. No poll blocks: the reactor waits, and a pool of threads fetches.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;

use futures_channel::oneshot;

use crate::envelope::Encoded;
use crate::error::{ErrorKind, Result};
use crate::object::{DEFAULT_TIMEOUT, Object};
use crate::object_ref::{ObjectRef, seen_ready, untyped};
use crate::ray::Ray;
use crate::reactor::Reactor;
use crate::reference::Reference;
use crate::value::Value;

/// An awaited [`ObjectRef`]. It works on any executor, and leaves deadlines to that.
pub type GetFuture<T> = Pin<Box<dyn Future<Output = Result<T>> + Send + Sync>>;

impl<T: Value> IntoFuture for ObjectRef<T> {
    type Output = Result<T>;
    type IntoFuture = GetFuture<T>;

    fn into_future(self) -> GetFuture<T> {
        Box::pin(async move {
            let object = untyped(&self)?;
            let encoded = object.open_async(T::FETCHES).await?;
            T::unpack(encoded).map_err(|cause| object.unreadable(&cause))
        })
    }
}

impl Object {
    /// Runs [`Object::open`] on another thread, once the value is ready.
    pub(crate) async fn open_async(self: &Arc<Self>, fetches: bool) -> Result<Encoded> {
        let ((reply, outcome), own) = (oneshot::channel(), Arc::clone(self));
        let fetch = move || {
            let outcome = own.open(fetches, DEFAULT_TIMEOUT);
            // Before the wake-up, so that the object goes with the last ref that its user has.
            drop(own);
            reply.send(outcome).is_ok()
        };
        // The pool would end the process over a waker that panics.
        let start = || blocking::unblock(|| catch_unwind(AssertUnwindSafe(fetch)).is_ok()).detach();
        let _watch = self.connection.reactor.when(&[Arc::clone(&self.reference)], 1, start);
        outcome.await.map_err(|_| ErrorKind::Other.because("the fetch panicked"))?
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
