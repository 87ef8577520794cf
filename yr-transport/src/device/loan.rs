//! Device memory that the datasystem may send or fill, without ever having its address.
//!
//! The datasystem cannot be made to forget an address: it keeps an offer if its worker is gone, and
//! goes on with a fetch that has timed out. So it gets a *ticket* in the address's place, which a
//! [`link`](super::link) trades for the tensor. No ticket is given out twice, so a stale one finds
//! nothing.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ascend_tensor::Tensor;
use parking_lot::Mutex;
use yr_datasystem_sys::yr_span;

/// Above every address that a process or a device has.
const FIRST_TICKET: usize = 0xF << 60;

static NEXT_TICKET: AtomicUsize = AtomicUsize::new(FIRST_TICKET);
static LENT: Mutex<BTreeMap<usize, Arc<Lent>>> = Mutex::new(BTreeMap::new());

/// What a ticket stands for.
pub(super) struct Lent {
    /// Locked while a transfer is queued.
    pub(super) tensor: Mutex<Tensor>,
    /// The lender's timeout for one request.
    pub(super) timeout: Duration,
    /// Keeps the datasystem's client from being closed.
    _borrower: Arc<()>,
}

/// Dropping it makes its ticket void. A transfer that has begun keeps the tensor alive by itself.
#[derive(Debug)]
pub(super) struct Loan(Ticket);

impl Loan {
    pub(super) fn new(tensor: Tensor, timeout: Duration, _borrower: Arc<()>) -> Self {
        let (number, length) = (NEXT_TICKET.fetch_add(1, Ordering::Relaxed), tensor.byte_len());
        LENT.lock()
            .insert(number, Arc::new(Lent { tensor: Mutex::new(tensor), timeout, _borrower }));
        Self(Ticket { number, length })
    }

    /// What to give the datasystem.
    pub(super) fn ticket(&self) -> Ticket {
        self.0
    }

    /// Gives the tensor back, unless a transfer still has it.
    pub(super) fn end(self) -> Option<Tensor> {
        let lent = LENT.lock().remove(&self.0.number)?;
        Some(Arc::into_inner(lent)?.tensor.into_inner())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let lent = LENT.lock().remove(&self.0.number);
        // Only now, so that no memory is freed under the lock.
        drop(lent);
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    number: usize,
    length: usize,
}

impl Ticket {
    pub(super) fn to_span(self) -> yr_span {
        yr_span { data: ptr::without_provenance_mut(self.number), length: self.length }
    }

    /// `None` if `span` is real memory.
    pub(super) fn from_span(span: yr_span) -> Option<Self> {
        let number = span.data.addr();
        (number >= FIRST_TICKET).then_some(Self { number, length: span.length })
    }

    /// `None` once its loan has ended.
    pub(super) fn redeem(self) -> Option<Arc<Lent>> {
        LENT.lock().get(&self.number).cloned()
    }
}
