use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

/// Notes that it was woken, and then panics.
#[derive(Debug, Default)]
pub struct PanickingWaker(AtomicBool);

impl PanickingWaker {
    /// Polls a future that must still be pending, so that it keeps the waker.
    pub fn given_to(future: &mut (impl Future + Unpin)) -> Arc<Self> {
        let this = Arc::<Self>::default();
        let waker = Waker::from(Arc::clone(&this));
        assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
        this
    }

    /// Whether it has been woken.
    pub fn was_woken(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Wake for PanickingWaker {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
        panic!("this waker panics on purpose");
    }
}
