//! Where HCCL runs an operation: on the caller's stream, or on a stream of its own.
//!
//! In the second case the caller's stream holds only a *post*, which starts the operation, and a
//! wait for its end. Aborting that stream does not stop an operation that has been posted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::OpaqueId;
use crate::acl::ordering::{Position, Uses};
use crate::acl::queue::Running;
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::settings::{SETTINGS, variable};
use crate::state::{self, State};

/// `HCCL_OP_EXPANSION_MODE`: what turns an operation into tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expansion {
    Host,
    HostTs,
    AiCpu,
    Aiv,
}

impl Expansion {
    pub(super) fn read() -> Result<Self> {
        match variable("HCCL_OP_EXPANSION_MODE").as_deref() {
            None if SETTINGS.chip == Chip::A3 => Ok(Self::AiCpu),
            None | Some("HOST") => Ok(Self::Host),
            Some("HOST_TS") => Ok(Self::HostTs),
            Some("AI_CPU") => Ok(Self::AiCpu),
            Some("AIV") => Ok(Self::Aiv),
            Some(other) => {
                Err(failure!(hccl::PARA, "EI0001: HCCL_OP_EXPANSION_MODE cannot be {other:?}"))
            }
        }
    }

    pub(super) fn has_own_stream(self) -> bool {
        matches!(self, Self::HostTs | Self::AiCpu)
    }

    /// Whether each `HcclAlltoAllV` of ranks on these `hosts` waits on the host for its peers.
    pub(super) fn gathers_counts(self, hosts: &[String]) -> bool {
        let ranks_on = |host| hosts.iter().filter(|&other| other == host).count();
        let is_mesh = hosts.iter().all(|host| ranks_on(host) == ranks_on(&hosts[0]).max(2));
        matches!(self, Self::Host | Self::HostTs) && hosts.len() > 1 && !is_mesh
    }
}

impl State {
    /// Queues `work` on HCCL's `own` stream, between a post and a wait on the caller's `stream`.
    /// Gives the positions of the work and of the wait.
    pub(super) fn enqueue_aside(
        &mut self,
        own: OpaqueId,
        stream: OpaqueId,
        uses: Uses,
        work: impl FnOnce(&Running) -> Result + Send + 'static,
    ) -> Result<(Position, Position)> {
        let is_posted = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_posted);
        let post = self.enqueue_faultless(stream, move |_| {
            flag.store(true, Ordering::SeqCst);
            Ok(())
        })?;
        self.order_after(own, &self.mark(stream));
        self.enqueue_faultless(own, move |running| {
            running.wait_until(|state| state.release(post) && is_posted.load(Ordering::SeqCst))
        })?;
        let end = self.enqueue(own, uses, work)?;
        self.order_after(stream, &self.mark(own));
        let wait = self.enqueue_faultless(stream, move |running| {
            running.wait_until(|state| state.release(end))?;
            state::lock().take_failure(own)
        })?;
        Ok((end, wait))
    }
}
