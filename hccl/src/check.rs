//! Check mode: before each call, the ranks compare their descriptions of it.
//!
//! Each rank sends each peer the length of its text, and then the text. They do so over the
//! communicator itself, so that this works however the communicator was made.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Instant;

use ascend_tensor::{DType, Tensor};
use hccl_sys::HcclSendRecvType;

use crate::buffer::Buffer;
use crate::endpoint::{Endpoint, WarmPrograms};
use crate::plan::{Plan, RECV, SEND};
use crate::program::Program;
use crate::{Error, ErrorKind, Result};

/// Far above the text for a million tensors. A longer one is garbage.
const MAX_TEXT_BYTES: u64 = 1 << 28;

/// This rank's description of one call.
pub(crate) struct Description {
    operation: &'static str,
    /// What all ranks must agree on. Empty if only those in `transfers` take part.
    shared: Vec<String>,
    transfers: BTreeMap<usize, Transfers>,
}

#[derive(Default)]
struct Transfers {
    sent: Vec<String>,
    received: Vec<String>,
}

impl Description {
    pub(crate) fn new(operation: &'static str) -> Self {
        let operation =
            if matches!(operation, "send" | "recv") { "send or recv" } else { operation };
        Self { operation, shared: Vec::new(), transfers: BTreeMap::new() }
    }

    pub(crate) fn with_all(&mut self, fact: impl Display) {
        self.shared.push(fact.to_string());
    }

    pub(crate) fn with_peer(&mut self, peer: usize, direction: HcclSendRecvType, buffer: Buffer) {
        let Transfers { sent, received } = self.transfers.entry(peer).or_default();
        (if direction == SEND { sent } else { received }).push(buffer.to_string());
    }

    /// One fact per line, worded so that two ranks that agree write the same text.
    fn text(&self, rank: usize, peer: usize) -> String {
        let mut lines = vec![self.operation.to_owned()];
        lines.extend_from_slice(&self.shared);
        if let Some(Transfers { sent, received }) = self.transfers.get(&peer) {
            let mut directions = [(rank, peer, sent), (peer, rank, received)];
            directions.sort();
            for (from, to, buffers) in directions {
                lines.extend(
                    buffers.iter().map(|buffer| format!("{buffer} from rank {from} to rank {to}")),
                );
            }
        }
        lines.join("\n")
    }

    /// Swaps descriptions with every peer that takes part in the call, and fails if one differs.
    pub(crate) fn compare(
        &self,
        endpoint: &Endpoint,
        warm: &mut WarmPrograms,
        operation: &'static str,
        deadline: Instant,
    ) -> Result<()> {
        let (rank, device) = (endpoint.identity.rank, endpoint.stream.device());
        let takes_part =
            |peer: &usize| !self.shared.is_empty() || self.transfers.contains_key(peer);
        let peers: Vec<_> = (0..endpoint.identity.world_size)
            .filter(|&peer| peer != rank)
            .filter(takes_part)
            .collect();
        let mut swap = |ours: Vec<Vec<u8>>, sizes: Vec<usize>| -> Result<Vec<Vec<u8>>> {
            let ours: Vec<_> = ours.into_iter().map(Tensor::from_owner).collect();
            let ours = device.upload_all(&ours)?;
            let mut theirs = device.empty_all(sizes.into_iter().map(|size| (DType::U8, [size])))?;
            let submission = endpoint
                .stream
                .begin(operation, deadline.saturating_duration_since(Instant::now()))?;
            let mut program = Program::default();
            let mut plan = Plan::new(endpoint, submission, &mut program, operation, false);
            for ((&peer, ours), theirs) in peers.iter().zip(&ours).zip(&mut theirs) {
                let (ours, theirs) = (plan.read(ours)?, plan.write(theirs)?);
                plan.batch(SEND, ours, peer)?;
                plan.batch(RECV, theirs, peer)?;
            }
            plan.finish_batch()?;
            endpoint.launch(plan, warm)?.wait()?;
            theirs.iter().map(|message| Ok(message.to_bytes()?)).collect()
        };

        let texts: Vec<_> = peers.iter().map(|&peer| self.text(rank, peer)).collect();
        let sizes = texts.iter().map(|text| (text.len() as u64).to_le_bytes().to_vec());
        let sizes = swap(sizes.collect(), vec![size_of::<u64>(); peers.len()])?;
        let sizes = sizes.into_iter().map(|bytes| match bytes.try_into().map(u64::from_le_bytes) {
            Ok(size @ ..=MAX_TEXT_BYTES) => Ok(size as usize),
            _ => Err(Error::new(
                ErrorKind::Mismatch,
                "a peer is not in check mode: turn it on for every rank",
            )),
        });
        let sizes = sizes.collect::<Result<_>>()?;
        let answers = swap(texts.iter().map(|text| text.clone().into_bytes()).collect(), sizes)?;

        for ((peer, ours), theirs) in peers.iter().zip(&texts).zip(&answers) {
            if let Some((ours, theirs)) = first_difference(ours, &String::from_utf8_lossy(theirs)) {
                let message = format!(
                    "the ranks disagree: rank {rank} has {ours} where rank {peer} has {theirs}. Make the \
                     same calls, in the same order, on every rank"
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }
}

fn first_difference<'a>(ours: &'a str, theirs: &'a str) -> Option<(&'a str, &'a str)> {
    let lines = |text: &'a str| text.lines().chain(["nothing more"]);
    lines(ours).zip(lines(theirs)).find(|(ours, theirs)| ours != theirs)
}
