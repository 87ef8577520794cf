//! Before a checked call, the ranks compare their descriptions of it.
//!
//! They swap a [`Digest`] of a fixed size, and their texts only if the digests disagree. They do so
//! over the communicator itself, so that this works however the communicator was made. A collective
//! gathers them, so all ranks reach the same verdict. A transfer swaps them with its peers alone.
//!
//! Whether a call is checked must not depend on anything that only one rank knows, such as whether
//! it is queued or has been made before. Otherwise a digest would meet a peer's data.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{Display, Write};
use std::time::Instant;

use ascend_tensor::{DType, Tensor};
use hccl_sys::HcclSendRecvType;

use crate::buffer::Buffer;
use crate::endpoint::{Endpoint, WarmPrograms};
use crate::plan::{Parameters, Plan, RECV, SEND};
use crate::program::{Function, Program};
use crate::{Error, ErrorKind, Result};

/// The most text that a rank takes in to explain a mismatch.
const MAX_TEXT_BYTES: usize = 1 << 28;
/// Tells a digest from the data of a peer that is in an unchecked call.
const MARK: u64 = u64::from_le_bytes(*b"hcclchk1");

const SAME_CALLS: &str = "Make the same calls, in the same order, on every rank";
const SAME_LIST: &str = "Pass the same tensors in the same order on every rank, as by sorting them \
    by name";

/// This rank's description of one call. Its texts have one fact on each line, worded so that ranks
/// that agree write the same.
pub(crate) struct Description {
    operation: &'static str,
    /// What all ranks must agree on. Empty if only those in `transfers` take part.
    shared: String,
    /// The shapes of a list of tensors, and a hash of them that ignores their order.
    shapes: String,
    shape_set: u64,
    /// For each peer, what goes from the lower rank to the higher, and what goes back.
    transfers: BTreeMap<usize, [String; 2]>,
}

impl Description {
    pub(crate) fn new(operation: &'static str) -> Self {
        let operation =
            if matches!(operation, "send" | "recv") { "send or recv" } else { operation };
        let (shared, shapes, transfers) = Default::default();
        Self { operation, shared, shapes, shape_set: 0, transfers }
    }

    pub(crate) fn with_all(&mut self, fact: impl Display) {
        let _ = writeln!(self.shared, "{fact}");
    }

    /// Notes the tensor at `index` of a list that all ranks pass.
    pub(crate) fn with_listed(&mut self, index: usize, tensor: &Tensor) {
        self.with_all(format_args!("{} x {} as tensor {index}", tensor.dtype(), tensor.len()));
        let start = self.shapes.len();
        let _ = write!(self.shapes, "the shape {:?}", tensor.shape());
        self.shape_set = self.shape_set.wrapping_add(hash(&self.shapes[start..]));
        let _ = writeln!(self.shapes, " as tensor {index}");
    }

    pub(crate) fn with_peer(
        &mut self,
        rank: usize,
        peer: usize,
        direction: HcclSendRecvType,
        buffer: Buffer,
    ) {
        if peer != rank {
            let (from, to) = if direction == SEND { (rank, peer) } else { (peer, rank) };
            let text = &mut self.transfers.entry(peer).or_default()[usize::from(from > to)];
            let _ = writeln!(text, "{buffer} from rank {from} to rank {to}");
        }
    }

    /// Fails if a rank that takes part in the call describes it differently.
    pub(crate) fn compare(&self, mut wire: Wire<'_>) -> Result<()> {
        if self.shared.is_empty() {
            self.compare_with_peers(&mut wire)
        } else {
            self.compare_with_all(&mut wire)
        }
    }

    fn compare_with_all(&self, wire: &mut Wire<'_>) -> Result<()> {
        let facts = format!("{}\n{}", self.operation, self.shared);
        let transfers: String = self.transfers.values().flatten().map(String::as_str).collect();
        let ours = Digest {
            facts: hash(&facts),
            shapes: hash(&self.shapes),
            shape_set: self.shape_set,
            transfers: transfers.lines().fold(0, |all, line| all ^ hash(line)),
            text_len: facts.len().max(self.shapes.len()).max(transfers.len()),
        };
        let digests = wire.gather(ours.to_bytes())?;
        let digests = digests.iter().map(|bytes| Digest::parse(bytes));
        let digests = digests.collect::<Result<Vec<_>>>()?;
        let mut gather = |text: &str| {
            let longest = digests.iter().map(|digest| digest.text_len).max().unwrap_or(0);
            let mut padded = text.as_bytes().to_vec();
            check_text_len(longest.saturating_mul(digests.len()))?;
            padded.resize(longest, 0);
            wire.gather(padded)
        };

        if let Some(rank) = digests.iter().position(|digest| digest.facts != digests[0].facts) {
            let texts = gather(&facts)?;
            return Err(disagreement([0, rank].map(|rank| (rank, &texts[rank][..]))));
        }
        if let Some(ranks) = find_reordered(&digests) {
            let texts = gather(&self.shapes)?;
            return Err(disagreement(ranks.map(|rank| (rank, &texts[rank][..]))));
        }
        if digests.iter().fold(0, |all, digest| all ^ digest.transfers) != 0 {
            return Err(unpaired_transfer(&gather(&transfers)?));
        }
        Ok(())
    }

    fn compare_with_peers(&self, wire: &mut Wire<'_>) -> Result<()> {
        let describe = |(&peer, [up, down]): (&usize, &[String; 2])| {
            let text = format!("{}\n{up}{down}", self.operation);
            (peer, Digest { facts: hash(&text), text_len: text.len(), ..Digest::default() }, text)
        };
        let ours: Vec<_> = self.transfers.iter().map(describe).collect();
        let digests = ours.iter().map(|(peer, digest, _)| (*peer, digest.to_bytes(), Digest::LEN));
        let digests = wire.swap(digests.collect())?;

        let mut differing = Vec::new();
        for ((peer, ours, text), theirs) in ours.into_iter().zip(digests) {
            let theirs = Digest::parse(&theirs)?;
            if theirs.facts != ours.facts {
                check_text_len(theirs.text_len)?;
                differing.push((peer, text.into_bytes(), theirs.text_len));
            }
        }
        let Some((peer, ours, _)) = differing.first().cloned() else { return Ok(()) };
        let texts = wire.swap(differing)?;
        Err(disagreement([(wire.endpoint.identity.rank, &ours), (peer, &texts[0])]))
    }
}

/// The hashes of a [`Description`].
#[derive(Default)]
struct Digest {
    facts: u64,
    shapes: u64,
    shape_set: u64,
    /// The XOR of each transfer's hash. Both ends count a transfer, so those that match cancel out.
    transfers: u64,
    /// The length of the longest text that may have to follow.
    text_len: usize,
}

impl Digest {
    const LEN: usize = 48;

    fn to_bytes(&self) -> Vec<u8> {
        let Self { facts, shapes, shape_set, transfers, text_len } = *self;
        [MARK, facts, shapes, shape_set, transfers, text_len as u64].map(u64::to_le_bytes).concat()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let [MARK, facts, shapes, shape_set, transfers, text_len] = words[..] else {
            let problem = "a peer is in another call, or only some ranks are in check mode";
            return Err(mismatch(problem, SAME_CALLS));
        };
        Ok(Self { facts, shapes, shape_set, transfers, text_len: text_len as usize })
    }
}

/// FNV-1a. Unlike the standard library's hash, it is the same in every build.
fn hash(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

/// Two ranks that list the same shapes in different orders. Shapes may differ otherwise, as when
/// one rank's tensors are flat.
fn find_reordered(digests: &[Digest]) -> Option<[usize; 2]> {
    let mut firsts = HashMap::new();
    digests.iter().enumerate().find_map(|(rank, digest)| {
        let first = *firsts.entry(digest.shape_set).or_insert(rank);
        (digests[first].shapes != digest.shapes).then_some([first, rank])
    })
}

fn mismatch(problem: &str, advice: &str) -> Error {
    Error::new(ErrorKind::Mismatch, format!("the ranks disagree: {problem}")).advising(advice)
}

fn check_text_len(bytes: usize) -> Result<()> {
    if bytes > MAX_TEXT_BYTES {
        return Err(mismatch("their calls differ, and are too long to say where", SAME_CALLS));
    }
    Ok(())
}

/// The lines of a text that may be padded with zeros.
fn lines(text: &[u8]) -> impl Iterator<Item = &str> {
    str::from_utf8(text).unwrap_or_default().trim_end_matches('\0').lines()
}

/// Names the first line in which two ranks' texts differ.
fn disagreement([(rank, ours), (peer, theirs)]: [(usize, &[u8]); 2]) -> Error {
    let [ours, theirs] = [ours, theirs].map(|text| lines(text).chain(["nothing more"]));
    let difference = ours.zip(theirs).find(|(ours, theirs)| ours != theirs);
    let (ours, theirs) = difference.unwrap_or(("one call", "another"));
    let is_list = [ours, theirs].iter().any(|line| line.contains(" as tensor "));
    let problem = format!("rank {rank} has {ours} where rank {peer} has {theirs}");
    mismatch(&problem, if is_list { SAME_LIST } else { SAME_CALLS })
}

/// Names a transfer that its two ends describe differently, given every rank's transfers.
fn unpaired_transfer(texts: &[Vec<u8>]) -> Error {
    let mut ends = HashMap::new();
    for (rank, text) in texts.iter().enumerate() {
        for line in lines(text) {
            let route = line.split_once(" from ").map(|(_, route)| route);
            if let Some((first, theirs)) = ends.insert(route, (rank, line))
                && theirs != line
            {
                return disagreement([(first, theirs.as_bytes()), (rank, line.as_bytes())]);
            }
        }
    }
    mismatch("one sends what another does not receive", SAME_CALLS)
}

/// Carries the check's own messages, ahead of the call that they describe.
pub(crate) struct Wire<'a> {
    pub(crate) endpoint: &'a Endpoint,
    pub(crate) warm: &'a mut WarmPrograms,
    pub(crate) operation: &'static str,
    pub(crate) deadline: Instant,
}

impl<'a> Wire<'a> {
    /// Every rank's message, by rank. All are of one length, which is not 0.
    fn gather(&mut self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (device, len) = (self.endpoint.stream.device(), message.len());
        let ours = device.upload(&Tensor::from_owner(message))?;
        let mut all = device.empty(DType::U8, &[self.endpoint.identity.world_size, len])?;
        let mut program = Program::default();
        let mut plan = self.plan(&mut program)?;
        let (input, output) = (plan.read(&ours)?, plan.write(&mut all)?);
        plan.collective(Function::AllGather, input, output, Parameters::default())?;
        self.endpoint.launch(plan, self.warm)?.wait()?;
        Ok(all.to_bytes()?.chunks(len).map(<[u8]>::to_vec).collect())
    }

    /// Sends each peer its message, and returns its answer of the given length.
    fn swap(&mut self, messages: Vec<(usize, Vec<u8>, usize)>) -> Result<Vec<Vec<u8>>> {
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        let device = self.endpoint.stream.device();
        let mut tensors = Vec::new();
        for (peer, message, answer_len) in messages {
            let ours = device.upload(&Tensor::from_owner(message))?;
            tensors.push((peer, ours, device.empty(DType::U8, &[answer_len])?));
        }
        let mut program = Program::default();
        let mut plan = self.plan(&mut program)?;
        for (peer, ours, theirs) in &mut tensors {
            let (ours, theirs) = (plan.read(ours)?, plan.write(theirs)?);
            plan.batch(SEND, ours, *peer)?;
            plan.batch(RECV, theirs, *peer)?;
        }
        plan.finish_batch()?;
        self.endpoint.launch(plan, self.warm)?.wait()?;
        tensors.iter().map(|(_, _, theirs)| Ok(theirs.to_bytes()?)).collect()
    }

    fn plan<'p>(&self, program: &'p mut Program) -> Result<Plan<'a, 'p>> {
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        let submission = self.endpoint.stream.begin(self.operation, timeout)?;
        Ok(Plan::new(self.endpoint, submission, program, self.operation))
    }
}
