//! The raw calls of one operation, as data, so that either the caller or a background thread can
//! make them.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;

use ascend_tensor::{Launched, RawLaunch};
use cann::CopyKind;
use hccl_sys::{Functions, HcclDataType, HcclSendRecvItem, MissingSymbol};

use crate::error::call;
use crate::raw::InUse;
use crate::{ReduceOp, Result};

// Generous guesses at the tasks of one HCCL call. Its default modes take a handful, but the others
// take some for each rank, and again for each part of a message that is larger than its buffer.
const TASKS_PER_RANK: usize = 8;
const MAX_TASKS_PER_PART: usize = 512;
const PART_BYTES: usize = 16 << 20;

macro_rules! functions {
    ($($variant:ident $({ $($fields:tt)* })? = $symbol:ident,)*) => {
        /// One of HCCL's operations, with what it takes besides its buffers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Function { $($variant $({ $($fields)* })?,)* }

        impl Function {
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant { .. } => stringify!($symbol),)* }
            }

            pub(crate) fn check_loaded(self, hccl: &Functions) -> Result<(), MissingSymbol> {
                let is_loaded = match self { $(Self::$variant { .. } => hccl.$symbol.is_some(),)* };
                if is_loaded { Ok(()) } else { Err(MissingSymbol(self.name())) }
            }
        }
    };
}

functions! {
    Broadcast { root: usize } = HcclBroadcast,
    AllReduce { op: ReduceOp } = HcclAllReduce,
    Reduce { op: ReduceOp, root: usize } = HcclReduce,
    AllGather = HcclAllGather,
    ReduceScatter { op: ReduceOp } = HcclReduceScatter,
    Scatter { root: usize } = HcclScatter,
    AllToAll = HcclAlltoAll,
    AllGatherV = HcclAllGatherV,
    ReduceScatterV { op: ReduceOp } = HcclReduceScatterV,
    AllToAllV = HcclAlltoAllV,
    Send { to: usize } = HcclSend,
    Recv { from: usize } = HcclRecv,
    BatchSendRecv { first_item: usize } = HcclBatchSendRecv,
}

impl Function {
    /// `None` if the data only moves.
    pub(crate) fn op(self) -> Option<ReduceOp> {
        match self {
            Self::AllReduce { op } | Self::Reduce { op, .. } => Some(op),
            Self::ReduceScatter { op } | Self::ReduceScatterV { op } => Some(op),
            _ => None,
        }
    }
}

/// One HCCL call. A function ignores the fields that it has no argument for.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) function: Function,
    pub(crate) input: *mut u8,
    pub(crate) output: *mut u8,
    pub(crate) count: u64,
    pub(crate) dtype: HcclDataType,
}

pub(crate) enum Step {
    Copy { to: *mut u8, from: *mut u8, bytes: usize, kind: CopyKind },
    Call(Call),
}

/// A communicator reuses one of these, so that repeating an operation allocates nothing.
#[derive(Default)]
pub(crate) struct Program {
    pub(crate) steps: Vec<Step>,
    /// For an uneven call: counts and then offsets, one of each per rank; all-to-all has two sets.
    pub(crate) tables: Vec<u64>,
    /// A batch's transfers while it is planned, each with a number to sort it by.
    pub(crate) transfers: Vec<(usize, HcclSendRecvItem)>,
    /// The items of each batched call, one call after another.
    pub(crate) items: Vec<HcclSendRecvItem>,
}

// SAFETY: the pointers are device addresses, which belong to no thread.
unsafe impl Send for Program {}

impl Program {
    pub(crate) fn clear(&mut self) {
        self.steps.clear();
        self.tables.clear();
        self.transfers.clear();
        self.items.clear();
    }

    pub(crate) fn functions(&self) -> impl Iterator<Item = Function> {
        self.steps.iter().filter_map(|step| match step {
            Step::Call(call) => Some(call.function),
            Step::Copy { .. } => None,
        })
    }

    /// About how many places in the stream it takes in HCCL's default modes, where a call is two.
    pub(crate) fn tasks(&self) -> usize {
        self.steps.len() + self.functions().count()
    }

    /// How many more it may take otherwise, if its tensors have `bytes` in all.
    pub(crate) fn doubtful_tasks(&self, world_size: usize, bytes: usize) -> usize {
        let parts = self.functions().count() + bytes / PART_BYTES;
        parts * (world_size * TASKS_PER_RANK).min(MAX_TASKS_PER_PART)
    }

    /// A hash of all that HCCL picks its algorithm by. Once a program has run, another with the
    /// same fingerprint needs no new links, and so does not block. `None` if it may block even
    /// then: on some layouts, each `HcclAlltoAllV` waits on the host for its peers' counts.
    pub(crate) fn fingerprint(&self) -> Option<u64> {
        if self.functions().any(|function| function == Function::AllToAllV) {
            return None;
        }
        let mut hasher = DefaultHasher::new();
        for step in &self.steps {
            if let Step::Call(Call { function, count, dtype, .. }) = *step {
                (function, count, dtype.0).hash(&mut hasher);
            }
        }
        self.tables.hash(&mut hasher);
        for item in &self.items {
            (item.count, [item.sendRecvType.0, item.dataType.0, item.remoteRank]).hash(&mut hasher);
        }
        Some(hasher.finish())
    }

    /// Queues the steps and finishes the launch, unless the communicator is being destroyed.
    ///
    /// # Safety
    /// A [`Plan`](crate::plan::Plan) made this program, and `launch` is that of its submission. It
    /// is under way, or abandoned. This thread has bound the device's context, and holds its
    /// `queuing` lock.
    pub(crate) unsafe fn run(&mut self, in_use: &InUse<'_>, launch: RawLaunch) -> Result<Launched> {
        let (hccl, stream) = (in_use.raw.hccl, launch.stream());
        for index in 0..self.steps.len() {
            let comm = in_use.pointer()?;
            match self.steps[index] {
                Step::Copy { to, from, bytes, kind } => {
                    // SAFETY: the caller's promise. The plan holds both ranges, where `kind` says.
                    unsafe { cann::queue_copy(to, from, bytes, kind, stream) }
                        .map_err(ascend_tensor::Error::from)?;
                }
                // SAFETY: the caller's promise.
                Step::Call(call) => unsafe { self.call(call, hccl, comm, stream) }?,
            }
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { launch.finish() }?)
    }

    unsafe fn call(
        &mut self,
        call: Call,
        hccl: &Functions,
        comm: *mut c_void,
        stream: *mut c_void,
    ) -> Result<()> {
        let Call { function, count, dtype, .. } = call;
        let (input, output) = (call.input.cast(), call.output.cast());
        let tables = if function == Function::AllToAllV { 4 } else { 2 };
        let table = |index: usize| {
            self.tables
                .get(self.tables.len() / tables * index..)
                .map_or(ptr::null(), |table| table.as_ptr().cast())
        };
        // SAFETY: the plan has checked each buffer against the counts, and the stream holds it.
        unsafe {
            match function {
                Function::Broadcast { root } => {
                    call!(hccl, HcclBroadcast(output, count, dtype, root as u32, comm, stream))
                }
                Function::AllReduce { op } => {
                    call!(hccl, HcclAllReduce(input, output, count, dtype, op.raw(), comm, stream))
                }
                Function::Reduce { op, root } => {
                    let (op, root) = (op.raw(), root as u32);
                    call!(hccl, HcclReduce(input, output, count, dtype, op, root, comm, stream))
                }
                Function::AllGather => {
                    call!(hccl, HcclAllGather(input, output, count, dtype, comm, stream))
                }
                Function::ReduceScatter { op } => {
                    let op = op.raw();
                    call!(hccl, HcclReduceScatter(input, output, count, dtype, op, comm, stream))
                }
                Function::Scatter { root } => {
                    call!(hccl, HcclScatter(input, output, count, dtype, root as u32, comm, stream))
                }
                Function::AllToAll => call!(
                    hccl,
                    HcclAlltoAll(input, count, dtype, output, count, dtype, comm, stream)
                ),
                Function::AllGatherV => call!(
                    hccl,
                    HcclAllGatherV(input, count, output, table(0), table(1), dtype, comm, stream)
                ),
                Function::ReduceScatterV { op } => {
                    let ([sent, from], op) = ([0, 1].map(table), op.raw());
                    call!(
                        hccl,
                        HcclReduceScatterV(
                            input, sent, from, output, count, dtype, op, comm, stream
                        )
                    )
                }
                Function::AllToAllV => {
                    let [sent, from, received, to] = [0, 1, 2, 3].map(table);
                    call!(
                        hccl,
                        HcclAlltoAllV(
                            input, sent, from, dtype, output, received, to, dtype, comm, stream
                        )
                    )
                }
                Function::Send { to } => {
                    call!(hccl, HcclSend(input, count, dtype, to as u32, comm, stream))
                }
                Function::Recv { from } => {
                    call!(hccl, HcclRecv(output, count, dtype, from as u32, comm, stream))
                }
                Function::BatchSendRecv { first_item } => {
                    let items = self.items[first_item..].as_mut_ptr();
                    call!(hccl, HcclBatchSendRecv(items, count as u32, comm, stream))
                }
            }
        }
    }
}
