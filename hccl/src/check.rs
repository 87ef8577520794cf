//! Ahead of each call, the ranks compare their descriptions of it.
//!
//! They swap a [`Digest`] of a fixed size over the communicator itself, so that this works however
//! the communicator was made. A collective gathers the digests, so all ranks reach the same verdict.
//! A transfer swaps them with its peers alone.
//!
//! A blocking call waits for the verdict. A queued one puts its operation behind the swap at once,
//! and a bad verdict then fails the stream, with that operation in it. Both send the same, so ranks
//! may mix them. Only if all of them have waited can they go on to swap their texts, to say exactly
//! where they differ.

mod wire;

use std::array;
use std::collections::{BTreeMap, HashMap};
use std::fmt::{Display, Write};

use ascend_tensor::{Event, Tensor};
use hccl_sys::HcclSendRecvType;

use crate::buffer::Buffer;
use crate::plan::SEND;
use crate::{Error, ErrorKind, Result};
use wire::Post;
pub(crate) use wire::Wire;

/// The most text that a rank takes in to explain a mismatch.
const MAX_TEXT_BYTES: usize = 1 << 28;
/// The most lines of its own call that a rank quotes, when it cannot learn its peers'.
const QUOTED_LINES: usize = 5;
/// Tells a digest from the data of a peer that is in an unchecked call.
const MARK: u64 = u64::from_le_bytes(*b"hcclchk2");

const UNPAIRED: &str = "one sends what another does not receive";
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

    /// Queues the comparison, which fails if a rank that takes part in the call describes it
    /// differently. A caller that `waits` gets that error from here.
    pub(crate) fn compare(self, mut wire: Wire<'_>, waits: bool) -> Result<Event> {
        let post = self.digests(waits);
        if !waits {
            return wire.queue(post, move |answer| match self.find_difference(answer)? {
                Some(difference) => Err(self.quote(&difference)),
                None => Ok(()),
            });
        }
        let answer = wire.ask(post)?;
        match self.find_difference(&answer)? {
            Some(difference) => Err(self.explain(&difference, &mut wire)?),
            None => Ok(wire.endpoint.stream.last_event()),
        }
    }

    fn facts(&self) -> String {
        format!("{}\n{}", self.operation, self.shared)
    }

    fn all_transfers(&self) -> String {
        self.transfers.values().flatten().map(String::as_str).collect()
    }

    fn transfers_with(&self, peer: usize) -> String {
        format!("{}\n{}", self.operation, self.transfers[&peer].concat())
    }

    fn digests(&self, waits: bool) -> Post {
        if self.shared.is_empty() {
            let letter = |&peer| {
                let text = self.transfers_with(peer);
                let digest =
                    Digest { facts: hash(&text), text_len: text.len(), waits, ..Digest::default() };
                (peer, digest.to_bytes(), Digest::LEN)
            };
            return Post::ToPeers(self.transfers.keys().map(letter).collect());
        }
        let (facts, transfers) = (self.facts(), self.all_transfers());
        let digest = Digest {
            facts: hash(&facts),
            shapes: hash(&self.shapes),
            shape_set: self.shape_set,
            transfers: transfers.lines().fold(0, |all, line| all ^ hash(line)),
            text_len: facts.len().max(self.shapes.len()).max(transfers.len()),
            waits,
        };
        Post::ToAll(digest.to_bytes())
    }

    /// `answer` is what came back for [`digests`](Self::digests).
    fn find_difference(&self, answer: &[u8]) -> Result<Option<Difference>> {
        let digests = answer.chunks(Digest::LEN).map(Digest::parse).collect::<Result<Vec<_>>>()?;
        if self.shared.is_empty() {
            let peers = self.transfers.keys().copied().zip(digests);
            let differing: Vec<_> = peers
                .filter(|(peer, theirs)| theirs.facts != hash(&self.transfers_with(*peer)))
                .collect();
            return Ok((!differing.is_empty()).then_some(Difference::WithPeers(differing)));
        }
        let other_facts = digests.iter().position(|digest| digest.facts != digests[0].facts);
        let is_unpaired = digests.iter().fold(0, |all, digest| all ^ digest.transfers) != 0;
        let subject = (other_facts.map(|rank| Subject::Facts([0, rank])))
            .or_else(|| find_reordered(&digests).map(Subject::Order))
            .or(is_unpaired.then_some(Subject::Transfers));
        Ok(subject.map(|subject| Difference::AmongAll(subject, digests)))
    }

    /// Swaps texts with the ranks that have waited, to name the first fact that differs.
    fn explain(&self, difference: &Difference, wire: &mut Wire<'_>) -> Result<Error> {
        match difference {
            Difference::AmongAll(subject, digests) if digests.iter().all(|digest| digest.waits) => {
                let longest = digests.iter().map(|digest| digest.text_len).max().unwrap_or(0);
                check_text_len(longest.saturating_mul(digests.len()))?;
                let mut ours = match subject {
                    Subject::Facts(_) => self.facts().into_bytes(),
                    Subject::Order(_) => self.shapes.clone().into_bytes(),
                    Subject::Transfers => self.all_transfers().into_bytes(),
                };
                ours.resize(longest, 0);
                let texts = wire.ask(Post::ToAll(ours))?;
                let texts: Vec<_> = texts.chunks(longest).collect();
                Ok(match subject {
                    Subject::Facts(ranks) | Subject::Order(ranks) => {
                        disagreement(ranks.map(|rank| (rank, texts[rank])))
                    }
                    Subject::Transfers => unpaired_transfer(&texts),
                })
            }
            Difference::WithPeers(peers) if peers.iter().any(|(_, theirs)| theirs.waits) => {
                let mut letters = Vec::new();
                for (peer, theirs) in peers.iter().filter(|(_, theirs)| theirs.waits) {
                    check_text_len(theirs.text_len)?;
                    letters.push((*peer, self.transfers_with(*peer).into_bytes(), theirs.text_len));
                }
                let (peer, ours, len) = letters[0].clone();
                let texts = wire.ask(Post::ToPeers(letters))?;
                Ok(disagreement([(wire.endpoint.identity.rank, &ours), (peer, &texts[..len])]))
            }
            _ => Ok(self.quote(difference)),
        }
    }

    /// Says who differs and what this rank's call is. The other ranks' errors say what theirs are.
    fn quote(&self, difference: &Difference) -> Error {
        let (problem, ours, advice) = match difference {
            Difference::AmongAll(Subject::Facts([first, second]), _) => {
                let problem = format!("ranks {first} and {second} are in different calls");
                (problem, self.facts(), SAME_CALLS)
            }
            Difference::AmongAll(Subject::Order([first, second]), _) => {
                let problem = format!("ranks {first} and {second} list their tensors differently");
                (problem, self.shapes.clone(), SAME_LIST)
            }
            Difference::AmongAll(Subject::Transfers, _) => {
                (UNPAIRED.to_owned(), self.all_transfers(), SAME_CALLS)
            }
            Difference::WithPeers(peers) => {
                let peer = peers[0].0;
                let problem = format!("rank {peer} is in a different call");
                (problem, self.transfers_with(peer), SAME_CALLS)
            }
        };
        let mut lines = ours.lines();
        let mut quoted: Vec<_> = lines.by_ref().take(QUOTED_LINES).collect();
        quoted.extend(lines.next().map(|_| "and more"));
        mismatch(&format!("{problem}. This rank has {}", quoted.join(", ")), advice)
    }
}

/// What the digests show.
enum Difference {
    /// With every rank's digest.
    AmongAll(Subject, Vec<Digest>),
    /// The peers that describe their transfers with this rank differently. There is at least one.
    WithPeers(Vec<(usize, Digest)>),
}

/// What the ranks of a collective differ in, and two that do.
enum Subject {
    Facts([usize; 2]),
    Order([usize; 2]),
    Transfers,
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
    /// Whether its rank waits for the verdict, and so can send that text.
    waits: bool,
}

impl Digest {
    const LEN: usize = 64;

    fn to_bytes(&self) -> Vec<u8> {
        let Self { facts, shapes, shape_set, transfers, text_len, waits } = *self;
        let words = [MARK, facts, shapes, shape_set, transfers, text_len as u64, waits.into(), 0];
        words.map(u64::to_le_bytes).concat()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let word = |index| bytes.as_chunks().0.get(index).copied().map_or(0, u64::from_le_bytes);
        let [MARK, facts, shapes, shape_set, transfers, text_len, waits] = array::from_fn(word)
        else {
            let problem = "a peer is in another call, or has turned `check` off";
            return Err(mismatch(problem, SAME_CALLS));
        };
        let (text_len, waits) = (text_len as usize, waits != 0);
        Ok(Self { facts, shapes, shape_set, transfers, text_len, waits })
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
fn unpaired_transfer(texts: &[&[u8]]) -> Error {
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
    mismatch(UNPAIRED, SAME_CALLS)
}
