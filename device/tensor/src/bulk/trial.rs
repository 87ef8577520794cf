//! The [trials](crate::trial) of ACL's faster copies.

use std::ffi::c_void;
use std::time::Instant;

use super::plan::{Plan, RawCopy};
use super::registration::{self, Page, Registration};
use super::{Rows, Side, begin, calls};
use crate::trial::{FastRoute, Verdict, pattern};
use crate::{DType, Device, Error, Result, Stream, Tensor};

const BYTES: usize = 4096;

type Call<'a> = &'a dyn Fn(&[RawCopy], *mut c_void) -> Result<()>;

struct Trial {
    stream: Stream,
    deadline: Option<Instant>,
}

pub(crate) fn run(route: FastRoute, device: Device, deadline: Option<Instant>) -> Result<Verdict> {
    let trial = Trial { stream: Stream::new(device)?, deadline };
    let pinned = || device.pinned(DType::U8, &[BYTES]);
    // Odd starts, widths and pitches, with gaps that must stay as they are.
    let side = |start, pitch| Side { tensor: 0, start, pitch };
    let rows = [Rows { from: side(3, 301), to: side(70, 203), width: 131, count: 5 }];
    // SAFETY: `compare` gives copies of its own work, whose host memory is pinned.
    let strided: Call = &|copies, stream| unsafe { calls::queue_strided(&copies[0], stream) };
    match route {
        FastRoute::Registration => trial.registration(),
        FastRoute::StridedWithHost => trial.both_ways(&mut pinned()?, &rows, strided),
        FastRoute::StridedWithin => trial.both_ways(&mut trial.on_device()?, &rows, strided),
        FastRoute::Batch => {
            let copy = |at: usize| Rows::one((0, 201 * at), (0, 3900 - 190 * at), 17 + 9 * at);
            // SAFETY: as above, and nothing else has used that memory.
            let batch: Call = &|copies, _| unsafe { calls::copy_batch(device, copies) };
            trial.both_ways(&mut pinned()?, &Vec::from_iter((0..16).map(copy)), batch)
        }
        _ => Err(Error::invalid("a trial", format!("one process can't try {route}"))),
    }
}

impl Trial {
    fn on_device(&self) -> Result<Tensor> {
        self.stream.device().empty(DType::U8, &[BYTES])
    }

    fn registration(&self) -> Result<Verdict> {
        let device = self.stream.device();
        if let Some(reason) = registration::why_not(device)? {
            return Ok(Verdict::Refused(reason));
        }
        let page = Page::new(libc::PROT_READ | libc::PROT_WRITE)?;
        let (start, range) = (page.start(), page.range());
        // SAFETY: the page is zeroed, has at least so many bytes, and is the tensor's alone.
        let mut host = unsafe { Tensor::from_raw_parts(start, DType::U8, &[BYTES], None, page) }?;
        // SAFETY: the tensor outlives the registration, or leaks with it.
        let registered = match unsafe { Registration::new(device, vec![range]) } {
            Ok(registered) => registered,
            Err(error) => return Verdict::after(error),
        };
        // SAFETY: `compare` gives copies of its own work, whose host memory is now pinned.
        let plain: Call = &|copies, stream| unsafe { calls::queue(copies, stream, &|_| false) };
        let verdict = self.both_ways(&mut host, &[Rows::one((0, 64), (0, 128), 3000)], plain);
        registered.end_after(&self.stream);
        verdict
    }

    fn both_ways(&self, other: &mut Tensor, copies: &[Rows], call: Call) -> Result<Verdict> {
        let own = &mut self.on_device()?;
        self.compare(other, own, copies, call)?.and(|| self.compare(own, other, copies, call))
    }

    fn compare(
        &self,
        source: &mut Tensor,
        target: &mut Tensor,
        copies: &[Rows],
        call: Call,
    ) -> Result<Verdict> {
        let (given, mut expected) = (pattern(BYTES), vec![0; BYTES]);
        source.write_bytes(&given)?;
        target.write_bytes(&expected)?;
        for &Rows { from, to, width, count } in copies {
            for row in 0..count {
                let [from, to] = [from, to].map(|side| side.start + row * side.pitch);
                expected[to..to + width].copy_from_slice(&given[from..from + width]);
            }
        }
        let mut work = begin(&self.stream, self.deadline)?;
        let plan = Plan::new(&mut work, self.stream.device(), &[source], &mut [target], copies)?;
        // A refusal has queued nothing, so it is no reason to abort the stream.
        let mut answer = Ok(());
        let launched = work.launch(|stream| {
            answer = call(&plan.copies, stream);
            Ok::<_, Error>(())
        });
        match launched?.wait().and(answer) {
            Ok(()) => Ok(Verdict::of(&target.to_bytes()?, &expected)),
            Err(error) => Verdict::after(error),
        }
    }
}
