//! Many copies as one piece of a stream's work, in as few calls to ACL as it allows.
//!
//! `plan` checks the copies and joins neighbours, `registration` pins ordinary host memory for
//! the time of a copy, and `calls` chooses among ACL's plain, strided and batched copies. `trial`
//! tries each of those before its first use.
//!
//! For the crates of this project. Not a stable API.

mod calls;
mod plan;
mod registration;
pub(crate) mod trial;

use std::time::Instant;

use cann::CopyKind;

use self::plan::{Plan, RawCopy};
use self::registration::Registration;
pub use self::registration::why_not as why_no_registration;
use crate::stream::TIMEOUT;
use crate::trial::FastRoute;
use crate::{Device, Error, Event, Result, Stream, Submission, Tensor};

const OPERATION: &str = "a copy of many tensors";

/// Rows of bytes that go from one tensor to another.
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    /// Among the sources.
    pub from: Side,
    /// Among the targets.
    pub to: Side,
    /// The bytes of each row.
    pub width: usize,
    /// How many there are.
    pub count: usize,
}

/// Where some [`Rows`] lie.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    /// The tensor's place in its list.
    pub tensor: usize,
    /// The first row's first byte.
    pub start: usize,
    /// From the start of one row to that of the next. It is at least their width.
    pub pitch: usize,
}

impl Rows {
    /// A single row. Each side is a tensor's place, and a byte of that tensor.
    pub fn one(from: (usize, usize), to: (usize, usize), width: usize) -> Self {
        let side = |(tensor, start)| Side { tensor, start, pitch: width };
        Self { from: side(from), to: side(to), width, count: 1 }
    }
}

/// How [`copy`] went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Route {
    /// Nothing was copied, since the host memory cannot be registered or is not worth it.
    Declined,
    /// By queued copies.
    Queued,
    /// Some or all by ACL's batch call.
    Batched,
}

/// Starts work that ends by `deadline`, or else in the time that a stream gives its own.
pub fn begin(stream: &Stream, deadline: Option<Instant>) -> Result<Submission<'_>> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    stream.begin(OPERATION, left.unwrap_or(TIMEOUT))
}

/// Queues copies, in no order, among tensors that are on the stream's device or pinned for it.
pub fn queue(
    stream: &Stream,
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    copies: &[Rows],
    deadline: Option<Instant>,
) -> Result<Event> {
    let mut work = begin(stream, deadline)?;
    let plan = Plan::new(&mut work, stream.device(), sources, targets, copies)?;
    if !plan.unpinned.is_empty() {
        return Err(Error::invalid(
            OPERATION,
            "a CPU tensor is not pinned for the stream's device",
        ));
    }
    let may_stride = try_strides(stream.device(), &plan.copies, deadline);
    work.launch(|stream| {
        plan::define(targets, copies);
        // SAFETY: the plan is of this work, whose host memory is all pinned.
        unsafe { calls::queue(&plan.copies, stream, &may_stride) }
    })
}

/// Like [`queue`], but it also takes ordinary CPU tensors, and is done when it returns. The device
/// copies straight to or from their memory.
pub fn copy(
    device: Device,
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    copies: &[Rows],
    deadline: Option<Instant>,
) -> Result<Route> {
    let stream = Stream::new(device)?;
    let mut work = begin(&stream, deadline)?;
    let Plan { copies: mut raw, unpinned } =
        Plan::new(&mut work, device, sources, targets, copies)?;
    // SAFETY: the tensors are borrowed for longer than the registration lasts, or leak with it.
    let registration = unsafe { Registration::of(device, unpinned, plan::bytes(&raw), deadline) };
    let Some(registration) = registration else { return Ok(Route::Declined) };
    // No deadline can end a batch.
    let may_batch =
        deadline.is_none() && calls::suit_batch(&raw) && FastRoute::Batch.passes(device, None);
    let may_stride = try_strides(device, &raw, deadline);
    work.wait_for_conflicts()?;

    let mut route = Route::Queued;
    let launched = work.launch(|stream| {
        plan::define(targets, copies);
        // SAFETY: the copies are of this work, whose memory is idle, and pinned if it is the
        // host's.
        unsafe {
            if may_batch && calls::batch(device, &mut raw) {
                route = Route::Batched;
            }
            calls::queue(&raw, stream, &may_stride)
        }
    });
    let outcome = launched.and_then(|event| event.wait());
    registration.end_after(&stream);
    outcome.map(|()| route)
}

/// Tries the strided routes that these copies would take, and gives which kinds may take them.
fn try_strides(
    device: Device,
    copies: &[RawCopy],
    deadline: Option<Instant>,
) -> impl Fn(CopyKind) -> bool + use<> {
    let is_within = |kind| kind == CopyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
    let passes = |route: FastRoute, within| {
        copies.iter().any(|copy| copy.count > 1 && is_within(copy.kind) == within)
            && route.passes(device, deadline)
    };
    let with_host = passes(FastRoute::StridedWithHost, false);
    let within = passes(FastRoute::StridedWithin, true);
    move |kind| if is_within(kind) { within } else { with_host }
}
