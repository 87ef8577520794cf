//! One rank's buffers for one collective and size, and the bytes that it should end up with.

use std::fmt;

use anyhow::Result;
use ascend_tensor::{DType, Tensor, bf16, f16};
use clap::ValueEnum;
use hccl::{Communicator, Mode, ReduceOp, Transfer};

/// A prime, so that data that lands in the wrong place does not look right.
const PERIOD: usize = 1021;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    AllGatherV,
    ReduceScatter,
    ReduceScatterV,
    Scatter,
    Gather,
    AllToAll,
    AllToAllV,
    /// Each rank sends to the next and receives from the one before
    SendRecv,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) collective: Collective,
    pub(crate) dtype: DType,
    pub(crate) op: ReduceOp,
    pub(crate) root: usize,
}

pub(crate) struct Case {
    call: Call,
    rank: usize,
    ranks: usize,
    /// The elements that each rank gives to or takes from one other.
    len: usize,
    /// That number for each rank.
    counts: Vec<usize>,
    input: Tensor,
    output: Tensor,
}

impl Case {
    /// `bytes` is the size of the larger buffer, and is rounded to whole elements for each rank.
    pub(crate) fn new(group: &Communicator, call: Call, bytes: usize) -> Result<Self> {
        use Collective::*;
        let (Call { collective, dtype, .. }, rank, ranks) =
            (call, group.rank(), group.world_size());
        let (input_parts, output_parts) = match collective {
            AllReduce | Broadcast | Reduce | SendRecv => (1, 1),
            AllGather | AllGatherV | Gather => (1, ranks),
            ReduceScatter | ReduceScatterV | Scatter => (ranks, 1),
            AllToAll | AllToAllV => (ranks, ranks),
        };
        let len = (bytes / dtype.size() / input_parts.max(output_parts)).max(1);
        let input = group.device().empty(dtype, &[input_parts * len])?;
        let output = group.device().zeros(dtype, &[output_parts * len])?;
        let mut case = Self { call, rank, ranks, len, counts: vec![len; ranks], input, output };
        case.input.write_bytes(&case.input_of(rank, 0, input_parts * len))?;
        Ok(case)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.input.byte_len().max(self.output.byte_len())
    }

    pub(crate) fn run<M: Mode>(&mut self, group: &Communicator<M>) -> hccl::Result<M::Output> {
        let Self { call: Call { collective, op, root, .. }, rank, ranks, .. } = *self;
        let Self { counts, input, output, .. } = self;
        match collective {
            Collective::AllReduce => group.all_reduce_into(input, output, op),
            Collective::Broadcast => {
                group.broadcast(if rank == root { input } else { output }, root)
            }
            Collective::Reduce => group.reduce_into(input, Some(output), op, root),
            Collective::AllGather => group.all_gather(input, output),
            Collective::AllGatherV => group.all_gather_v(input, output, counts),
            Collective::ReduceScatter => group.reduce_scatter(input, output, op),
            Collective::ReduceScatterV => group.reduce_scatter_v(input, output, counts, op),
            Collective::Scatter => group.scatter(Some(input), output, root),
            Collective::Gather => group.gather(input, Some(output), root),
            Collective::AllToAll => group.all_to_all(input, output),
            Collective::AllToAllV => group.all_to_all_v(input, counts, output, counts),
            Collective::SendRecv => group.exchange([
                Transfer::Send(input, (rank + 1) % ranks),
                Transfer::Recv(output, (rank + ranks - 1) % ranks),
            ]),
        }
    }

    /// Runs once more, into a cleared output.
    pub(crate) fn gives_the_right_bytes(&mut self, group: &Communicator) -> Result<bool> {
        let cleared = vec![0; self.output.byte_len()];
        self.output.write_bytes(&cleared)?;
        self.run(group)?;
        Ok(self.output.to_bytes()? == self.expected().unwrap_or(cleared))
    }

    /// `None` if the collective leaves this rank's output alone.
    fn expected(&self) -> Option<Vec<u8>> {
        use Collective::*;
        let Self { call: Call { collective, root, .. }, rank, ranks, len, .. } = *self;
        let from_each =
            |start| (0..ranks).flat_map(|from| self.input_of(from, start, len)).collect();
        Some(match collective {
            Reduce | Gather if rank != root => return None,
            Broadcast if rank == root => return None,
            AllReduce | Reduce => self.reduced(0),
            ReduceScatter | ReduceScatterV => self.reduced(rank * len),
            Broadcast => self.input_of(root, 0, len),
            Scatter => self.input_of(root, rank * len, len),
            AllGather | AllGatherV | Gather => from_each(0),
            AllToAll | AllToAllV => from_each(rank * len),
            SendRecv => self.input_of((rank + ranks - 1) % ranks, 0, len),
        })
    }

    fn input_of(&self, rank: usize, start: usize, len: usize) -> Vec<u8> {
        self.elements(start, len, |index| self.value(rank, index))
    }

    fn reduced(&self, start: usize) -> Vec<u8> {
        self.elements(start, self.len, |index| {
            let values = (0..self.ranks).map(|rank| self.value(rank, index));
            match self.call.op {
                ReduceOp::Product => values.product(),
                ReduceOp::Max => values.max().unwrap_or(0),
                ReduceOp::Min => values.min().unwrap_or(0),
                _ => values.sum(),
            }
        })
    }

    /// Whole numbers for which every partial result is below 128, and so exact in every dtype.
    fn value(&self, rank: usize, index: usize) -> u64 {
        use Collective::*;
        let noise = ((rank * PERIOD + index + 1) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let noise = (noise ^ noise >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32;
        let reduces =
            matches!(self.call.collective, AllReduce | Reduce | ReduceScatter | ReduceScatterV);
        // Four ranks, in turn, give something other than the identity to each element.
        let takes_part = (rank + index) % self.ranks < 4;
        match self.call.op {
            ReduceOp::Sum if reduces => u64::from(takes_part) * (1 + noise % 31),
            ReduceOp::Product if reduces => 1 + u64::from(takes_part) * (noise % 3),
            _ => 1 + noise % 127,
        }
    }

    fn elements(&self, start: usize, len: usize, value: impl Fn(usize) -> u64) -> Vec<u8> {
        let encode = |value: u64| match self.call.dtype {
            DType::F16 => f16::from_f64(value as f64).to_le_bytes().to_vec(),
            DType::BF16 => bf16::from_f64(value as f64).to_le_bytes().to_vec(),
            DType::F32 => (value as f32).to_le_bytes().to_vec(),
            DType::F64 => (value as f64).to_le_bytes().to_vec(),
            other => u128::from(value).to_le_bytes()[..other.size()].to_vec(),
        };
        let period: Vec<_> =
            (start..start + PERIOD).flat_map(|index| encode(value(index % PERIOD))).collect();
        let mut bytes = period.repeat(len.div_ceil(PERIOD));
        bytes.truncate(len * self.call.dtype.size());
        bytes
    }
}
