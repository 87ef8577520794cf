//! Awaiting a ref.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use parking_lot::Mutex;

use crate::error::Result;
use crate::object_ref::{ObjectRef, untyped};
use crate::value::Value;

/// An awaited [`ObjectRef`]. It works on any executor, and leaves deadlines to that.
#[derive(Debug)]
pub struct GetFuture<T> {
    awaited: ObjectRef<T>,
    waker: Option<Arc<Mutex<Waker>>>,
}

impl<T: Value> IntoFuture for ObjectRef<T> {
    type Output = Result<T>;
    type IntoFuture = GetFuture<T>;

    fn into_future(self) -> GetFuture<T> {
        GetFuture { awaited: self, waker: None }
    }
}

impl<T: Value> Future for GetFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        // The waker is in place before the check, so that no wake-up falls between the two.
        let is_watched = self.waker.is_some();
        let waker = self.waker.get_or_insert_with(|| Arc::new(Mutex::new(context.waker().clone())));
        waker.lock().clone_from(context.waker());
        let waker = Arc::clone(waker);
        if self.awaited.is_ready() {
            return Poll::Ready(self.awaited.get());
        }
        if !is_watched {
            let object = untyped(&self.awaited)?;
            let awaited = vec![Arc::clone(&object.reference)];
            object.connection.reactor.when_ready(awaited, move || waker.lock().wake_by_ref());
        }
        Poll::Pending
    }
}
