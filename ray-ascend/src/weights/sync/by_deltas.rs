//! Whole versions through the store, of which a target that has the last reads only the changes.
//!
//! Each source stores a *part*, as it would to publish, and each target reads all the parts. But
//! the driver carries their handles, so there are no records, and the parts end with their sources.

use std::collections::VecDeque;

use ray_actor::remote;
use ray_ascend_weights::internals::{Deltas, Part, Request, Writer, Written};

use super::run::Run;
use super::steps::Step;
use crate::store::with_client;
use crate::{DType, Result, Transport, Weights, calls};

/// A source's last two parts. The older is kept for the targets of a sync that is still running.
#[derive(Debug, Default)]
pub(super) struct Parts {
    writer: Writer,
    /// Each after the count of edits and the dtypes that it was written with.
    written: VecDeque<((u64, Vec<DType>), Written)>,
}

pub(super) fn run(run: &mut Run) -> Result<u64> {
    // The targets plan for themselves. This plan refuses bad input before any of them writes.
    let prepared = run.prepare(Transport::Yr)?;
    let writes =
        run.sources.iter().enumerate().map(|(role, actor)| {
            write::remote(prepared.step(&run.sync.name, role, 0)).run_in(actor)
        });
    let parts = calls::all(run.ray, writes.collect(), run.sync.timeout)?;
    let reads = run.call_targets(|place, actor| {
        read::remote(run.step(&prepared, place, 0), &parts, run.sync.cast).run_in(actor)
    });
    run.wait_for_targets("read the weights", reads);
    Ok(run.commit(&prepared, 1))
}

#[remote]
fn write(step: Step) -> Result<Part> {
    let (weights, schedule) = step.open()?;
    let state = weights.0.state.read();
    state.check_is_unchanged(&step)?;
    let Parts { writer, written } = &mut weights.0.outbox.lock().deltas;
    let contents = (state.edits, schedule.stored.clone());
    if let Some((_, last)) = written.back().filter(|(known, _)| *known == contents) {
        return Ok(last.part.clone());
    }
    for (_, old) in written.drain(..written.len().saturating_sub(1)) {
        // One that can't be deleted is left to its lease.
        let _ = old.release();
    }
    let (binding, base) = (state.binding()?, written.back().map(|(_, last)| &last.part));
    let tensors = binding.sources(state.tensors.values());
    let new = with_client(|client| {
        writer.write(client, &binding, &tensors, schedule.stored.clone(), Deltas::Since(base))
    })?;
    let part = new.part.clone();
    written.push_back((contents, new));
    Ok(part)
}

#[remote]
fn read(step: Step, parts: Vec<Part>, cast: Option<DType>) -> Result<()> {
    let weights = Weights::named(&step.name)?;
    let state = &mut *weights.0.state.write();
    state.check_is_next(&step)?;
    let binding = state.binding()?;
    let (reader, last_edit) = &mut state.inbox.reader;
    if *last_edit != state.edits {
        reader.forget();
    }
    let (writes, mut targets) = (reader.stats.writes, binding.targets(state.tensors.values_mut())?);
    let request = Request {
        binding: &binding,
        cast,
        trusts_targets: false,
        needs_whole_model: false,
        mailboxes: None,
    };
    let outcome =
        with_client(|client| reader.read(client, &parts, request, &mut targets.tensors, || Ok(())));
    drop(targets);
    if outcome.is_ok() || reader.stats.writes != writes {
        state.begin_step(&step);
        state.inbox.reader.1 = state.edits;
    }
    outcome.map(|()| state.end_step(&step))
}
