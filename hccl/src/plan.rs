//! Checking an operation's arguments, and turning them into a program. Nothing is queued here.

use std::fmt;

use ascend_tensor::{DType, Submission, Tensor};
use cann::CopyKind;
use hccl_sys::{HcclSendRecvItem, HcclSendRecvType};

use crate::buffer::Buffer;
use crate::check::Description;
use crate::chip::wire_type;
use crate::endpoint::{Endpoint, Identity};
use crate::program::{Call, Function, Program, Step};
use crate::{Error, ErrorKind, ReduceOp, Result};

pub(crate) const SEND: HcclSendRecvType = HcclSendRecvType::HCCL_SEND;
pub(crate) const RECV: HcclSendRecvType = HcclSendRecvType::HCCL_RECV;

/// The most elements that HCCL takes in one call.
const MAX_COUNT: usize = 0x7_FFFF_FFFF;
/// What CANN's documents up to 9.0 ask of a queued copy's addresses.
const COPY_ALIGNMENT: usize = 64;

/// One operation while it is being described. Its tensors go into `submission`, and its raw calls
/// into `program`.
pub(crate) struct Plan<'a, 'p> {
    endpoint: &'a Endpoint,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) submission: Submission<'a>,
    pub(crate) program: &'p mut Program,
    /// For a checked call, what the ranks will compare before the program runs.
    pub(crate) description: Option<Description>,
    /// For tracing: the size of its tensors, and its root or last peer.
    pub(crate) bytes: usize,
    pub(crate) peer: Option<usize>,
}

impl<'a, 'p> Plan<'a, 'p> {
    pub(crate) fn new(
        endpoint: &'a Endpoint,
        submission: Submission<'a>,
        program: &'p mut Program,
    ) -> Self {
        program.clear();
        let Identity { rank, world_size, .. } = *endpoint.identity;
        let (description, bytes, peer) = Default::default();
        Self { endpoint, rank, world_size, submission, program, description, bytes, peer }
    }

    pub(crate) fn read(&mut self, tensor: &'a Tensor) -> Result<Buffer> {
        let buffer = self.buffer(tensor)?;
        self.submission.read(tensor)?;
        Ok(buffer)
    }

    pub(crate) fn write(&mut self, tensor: &'a mut Tensor) -> Result<Buffer> {
        let buffer = self.buffer(tensor)?;
        self.submission.write(tensor)?;
        Ok(buffer)
    }

    pub(crate) fn update(&mut self, tensor: &'a mut Tensor) -> Result<Buffer> {
        let buffer = self.buffer(tensor)?;
        self.submission.update(tensor)?;
        Ok(buffer)
    }

    /// Temporary device memory. Call it at most once, since a second call may give the same memory.
    pub(crate) fn scratch(&mut self, dtype: DType, len: usize) -> Result<Buffer> {
        let address = self.submission.scratch(dtype.byte_len(&[len])?)?;
        // SAFETY: the submission has just made that much.
        Ok(unsafe { Buffer::new(address, dtype, len) })
    }

    fn buffer(&mut self, tensor: &Tensor) -> Result<Buffer> {
        let device = self.endpoint.stream.device();
        if tensor.device() != Some(device) {
            return Err(Error::invalid(format!(
                "Collective ops must use the same device as communicator initialization: got {tensor:?}, \
                 but the communicator is on {device}. Move the tensor with `Device::upload`"
            )));
        }
        self.bytes += tensor.byte_len();
        // SAFETY: each caller gives the tensor to the submission, or else drops this.
        Ok(unsafe { Buffer::new(tensor.as_ptr().cast_mut(), tensor.dtype(), tensor.len()) })
    }

    /// Checks that `rank`, the caller's `role`, is one of the communicator's.
    pub(crate) fn member(&mut self, role: &str, rank: usize) -> Result<usize> {
        if rank < self.world_size {
            self.peer = Some(rank);
            return Ok(rank);
        }
        Err(Error::invalid(format!(
            "{role} {rank} is not in the group, whose ranks are 0 to {}",
            self.world_size - 1
        )))
    }

    /// Checks the root, and returns whether it is this rank.
    pub(crate) fn is_root(&mut self, root: usize) -> Result<bool> {
        self.must_agree(format_args!("root {root}"));
        Ok(self.member("root", root)? == self.rank)
    }

    /// The length of one part for each rank, of `len` elements each.
    pub(crate) fn for_all_ranks(&self, len: usize) -> usize {
        len.saturating_mul(self.world_size)
    }

    /// The length of each rank's equal part of `buffer`.
    pub(crate) fn per_rank(&self, buffer: Buffer) -> Result<usize> {
        if buffer.len().is_multiple_of(self.world_size) {
            return Ok(buffer.len() / self.world_size);
        }
        let ranks = self.world_size;
        Err(Error::invalid(format!(
            "{buffer} does not divide among {ranks} ranks: pad it, or use the uneven (`_v`) form"
        )))
    }

    /// For a checked call, notes something that all ranks must agree on.
    pub(crate) fn must_agree(&mut self, fact: impl fmt::Display) {
        if let Some(description) = &mut self.description {
            description.with_all(fact);
        }
    }

    /// Adds a copy of as many bytes as both buffers have.
    pub(crate) fn copy(&mut self, to: Buffer, from: Buffer) {
        let (bytes, to, from) = (to.bytes().min(from.bytes()), to.address(), from.address());
        if bytes > 0 {
            let kind = CopyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
            self.program.steps.push(Step::Copy { to, from, bytes, kind });
        }
    }

    /// Describes a swap of small messages. `calls` is given `sent` on the device, and room for
    /// `answer_len` bytes, which `judge` reads once they have come.
    pub(crate) fn converse(
        &mut self,
        sent: &[u8],
        answer_len: usize,
        calls: impl FnOnce(&mut Self, Buffer, Buffer) -> Result<()>,
        judge: impl FnOnce(&[u8]) -> Result<(), String> + Send + 'static,
    ) -> Result<()> {
        let answer_at = sent.len().next_multiple_of(COPY_ALIGNMENT);
        let len = answer_at + answer_len;
        let mut letter = self.endpoint.stream.device().pinned(DType::U8, &[len])?;
        let (to_send, rest) = letter.as_bytes_mut()?.split_at_mut(sent.len());
        to_send.copy_from_slice(sent);
        // An earlier answer, left in reused memory, must not pass for this one.
        rest.fill(0);
        let on_host = self.submission.judge(letter, move |bytes| judge(&bytes[answer_at..]))?;
        let on_device = self.scratch(DType::U8, len)?;
        let answer = on_device.part(answer_at, answer_len);

        let (to, kind) = (on_device.address(), CopyKind::ACL_MEMCPY_HOST_TO_DEVICE);
        self.program.steps.push(Step::Copy { to, from: on_host, bytes: sent.len(), kind });
        calls(self, on_device.part(0, sent.len()), answer)?;
        let (to, kind) = (on_host.wrapping_add(answer_at), CopyKind::ACL_MEMCPY_DEVICE_TO_HOST);
        self.program.steps.push(Step::Copy { to, from: answer.address(), bytes: answer_len, kind });
        Ok(())
    }

    /// Adds a call whose count is the length of the shorter buffer, which all ranks must agree on.
    pub(crate) fn collective(
        &mut self,
        function: Function,
        input: Buffer,
        output: Buffer,
    ) -> Result<()> {
        let counted = if input.len() < output.len() { input } else { output };
        match function.op() {
            Some(op) => self.must_agree(format_args!("the {op} of {counted}")),
            None => self.must_agree(counted),
        }
        self.call(function, input, output, counted.len())
    }

    /// Adds a call, unless `len` is 0 and so it would do nothing on any rank.
    pub(crate) fn call(
        &mut self,
        function: Function,
        input: Buffer,
        output: Buffer,
        len: usize,
    ) -> Result<()> {
        let call = self.checked_call(function, input, output, len)?;
        if len > 0 {
            self.program.steps.push(Step::Call(call));
        }
        Ok(())
    }

    /// Checks that the chip and this CANN can make a call, and returns it without adding it.
    pub(crate) fn checked_call(
        &self,
        function: Function,
        input: Buffer,
        output: Buffer,
        len: usize,
    ) -> Result<Call> {
        self.check_function(function)?;
        if let Some(op) = function.op() {
            self.check_reduction(function, input, op)?;
            self.check_reduction(function, output, op)?;
        }
        let (dtype, parts) = wire_type(input.dtype(), function.op().is_some());
        let count = checked_count(len * parts)?;
        Ok(Call { function, input: input.address(), output: output.address(), count, dtype })
    }

    /// Adds a transfer to the batch that `finish_batch` sends.
    pub(crate) fn batch(
        &mut self,
        direction: HcclSendRecvType,
        buffer: Buffer,
        peer: usize,
    ) -> Result<()> {
        let (dtype, parts) = wire_type(buffer.dtype(), false);
        if buffer.len() > 0 {
            let item = HcclSendRecvItem {
                sendRecvType: direction,
                buf: buffer.address().cast(),
                count: checked_count(buffer.len() * parts)?,
                dataType: dtype,
                remoteRank: peer as u32,
            };
            self.program.transfers.push((self.program.transfers.len(), item));
        }
        Ok(())
    }

    /// Turns the batch into calls. Older CANN releases forbid two sends to one rank, or two
    /// receives from it, in one call. So call `k` takes the `k`th send to each peer and the `k`th
    /// receive from it, which pairs up with that peer's call `k`.
    pub(crate) fn finish_batch(&mut self) -> Result<()> {
        let none = Buffer::NONE;
        let call = self.checked_call(Function::BatchSendRecv { first_item: 0 }, none, none, 0)?;
        let Program { steps, transfers, items, .. } = &mut *self.program;
        // A lane is a peer and a direction. Replace each transfer's position in the batch by its
        // position in its lane, which is the number of its call.
        let lane = |item: &HcclSendRecvItem| (item.remoteRank, item.sendRecvType.0);
        transfers.sort_unstable_by_key(|(position, item)| (lane(item), *position));
        for in_lane in transfers.chunk_by_mut(|left, right| lane(&left.1) == lane(&right.1)) {
            in_lane.iter_mut().enumerate().for_each(|(round, transfer)| transfer.0 = round);
        }
        transfers.sort_unstable_by_key(|(round, item)| (*round, lane(item)));
        for round in transfers.chunk_by(|left, right| left.0 == right.0) {
            let function = Function::BatchSendRecv { first_item: items.len() };
            steps.push(Step::Call(Call { function, count: round.len() as u64, ..call }));
            items.extend(round.iter().map(|(_, item)| item));
        }
        Ok(())
    }

    fn check_function(&self, function: Function) -> Result<()> {
        if !self.endpoint.chip.has(function) {
            let (chip, function) = (self.endpoint.stream.device().chip_name(), function.name());
            let message = format!(
                "unsupported: {chip} cannot run {function}. Build this from all_reduce or all_gather"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(function.check_loaded(self.endpoint.raw.hccl)?)
    }

    fn check_reduction(&self, function: Function, buffer: Buffer, op: ReduceOp) -> Result<()> {
        let (chip, dtype) = (self.endpoint.chip, buffer.dtype());
        if !chip.takes(function, dtype) {
            let usable = DType::ALL.iter().filter(|&&dtype| chip.takes(function, dtype));
            let advice = match usable.map(|dtype| dtype.name()).collect::<Vec<_>>().join(", ") {
                usable if usable.is_empty() => "Use another reduction".to_owned(),
                usable => format!("Convert the tensor to one of {usable}"),
            };
            let (chip, function) = (self.endpoint.stream.device().chip_name(), function.name());
            let message = format!(
                "unsupported: {chip} cannot take the {op} of {dtype} in {function}. {advice}"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if buffer.len() > 0 && !buffer.address().addr().is_multiple_of(dtype.size()) {
            return Err(Error::invalid(format!(
                "a reduction needs {buffer} aligned for its dtype: `duplicate` it"
            )));
        }
        Ok(())
    }
}

pub(crate) fn checked_count(count: usize) -> Result<u64> {
    if count > MAX_COUNT {
        return Err(Error::invalid(format!(
            "{count} elements are more than HCCL's {MAX_COUNT} in one call: slice the tensor"
        )));
    }
    Ok(count as u64)
}
