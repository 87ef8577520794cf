//! The three rounds of a [`Rendezvous`] in which ranks make a communicator.
//!
//! 1. **Presence.** Each rank says that it has HCCL and a device of its own. This comes first
//!    because HCCL can neither cancel an init nor close a root info's port.
//! 2. **Root info.** Rank 0 generates it and sends it to the others. Then all call HCCL's init.
//! 3. **Outcome.** Each rank says whether its init succeeded.
//!
//! In any round a rank may send its error instead, so that all fail with the same cause.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use ascend_tensor::Device;

use crate::create::check_rank;
use crate::library::{self, DeviceLocks};
use crate::{Communicator, Error, ErrorKind, Options, Rendezvous, Result, RootInfo};

/// How long a rank whose init has failed tries to tell the others, who may be stuck in theirs.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// The first byte of a message. A change to a round's content takes a new number, and a change
/// to what an operation sends takes a new one for `Presence`.
#[derive(Clone, Copy)]
enum Round {
    Presence = 5,
    RootInfo = 2,
    Outcome = 3,
}

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;

pub(crate) fn join(
    device: Device,
    rendezvous: &mut (impl Rendezvous + ?Sized),
    options: &Options,
) -> Result<Communicator> {
    let (rank, world_size, timeout) = (rendezvous.rank(), rendezvous.world_size(), options.timeout);
    check_rank(rank, world_size)?;

    // Before the ranks meet, so that no peer waits inside HCCL for this rank's transfers.
    let reservation = library::reserve(device, deadline::after(timeout));
    let own = reservation.as_ref().map_err(Error::clone).and_then(|_| presence(device, options));
    let presences = share(rendezvous, Round::Presence, own, timeout)?;
    check_modes(&presences)?;
    check_devices(&presences)?;

    let root = if rank == 0 {
        RootInfo::generate_within(device, timeout).map(|root| root.as_bytes().to_vec())
    } else {
        Ok(Vec::new())
    };
    let root = RootInfo::from_bytes(&share(rendezvous, Round::RootInfo, root, timeout)?[0])?;

    let joined = Communicator::join_root(device, &root, rank, world_size, options);
    let outcome = joined.as_ref().map(|_| Vec::new()).map_err(Error::clone);
    let timeout = if joined.is_ok() { timeout } else { timeout.min(FAILURE_REPORT_TIMEOUT) };
    share(rendezvous, Round::Outcome, outcome, timeout)?;
    joined
}

/// Checks that this rank can join, and makes its first message: whether it checks its calls, and
/// then a text that identifies its device.
fn presence(device: Device, options: &Options) -> Result<Vec<u8>> {
    library::load()?;
    // Fails if an abandoned init is still blocking this device.
    drop(DeviceLocks::of(device).lock_creating(deadline::after(options.timeout))?);
    // Containers may number one machine's devices differently, so only ranks in the same
    // namespaces are compared. HCCL catches the rest.
    let machine = || {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let [mounts, network] =
            ["mnt", "net"].map(|kind| fs::read_link(format!("/proc/thread-self/ns/{kind}")).ok());
        Some(format!("{boot} {:?} {:?} {}", mounts?, network?, device.physical_id()))
    };
    Ok([&[options.check.into()], machine().unwrap_or_default().as_bytes()].concat())
}

fn check_modes(presences: &[Vec<u8>]) -> Result<()> {
    let first_with = |mode| presences.iter().position(|presence| presence.first() == Some(&mode));
    match first_with(0).zip(first_with(1)) {
        Some((off, on)) => Err(Error::invalid(format!(
            "rank {on} checks its calls, but rank {off} has turned `check` off: give every rank \
             the same options"
        ))),
        None => Ok(()),
    }
}

fn check_devices(presences: &[Vec<u8>]) -> Result<()> {
    let mut users = HashMap::new();
    for (rank, presence) in presences.iter().enumerate() {
        if let Some(device @ [_, ..]) = presence.get(1..)
            && let Some(other) = users.insert(device, rank)
        {
            let device = String::from_utf8_lossy(device);
            let id = device.rsplit(' ').next().unwrap_or_default();
            return Err(Error::invalid(format!(
                "ranks {other} and {rank} both use NPU {id} of one machine: give each rank a \
                 device of its own"
            )));
        }
    }
    Ok(())
}

/// Tells the other ranks this one's result, and returns all of them if all succeeded.
fn share(
    rendezvous: &mut (impl Rendezvous + ?Sized),
    round: Round,
    own: Result<Vec<u8>>,
    timeout: Duration,
) -> Result<Vec<Vec<u8>>> {
    let message = match &own {
        Ok(content) => [&[round as u8, SUCCEEDED], &content[..]].concat(),
        Err(error) => [&[round as u8, FAILED], error.to_string().as_bytes()].concat(),
    };
    let messages = rendezvous.all_gather(&message, timeout);
    own?;
    let failure = |message: String| Error::new(ErrorKind::Rendezvous, message);
    let messages = messages.map_err(|cause| {
        failure(format!(
            "Unable to meet other processes at the rendezvous store (timeout {timeout:?}): {cause}"
        ))
    })?;
    if messages.len() != rendezvous.world_size() {
        return Err(failure(format!(
            "the rendezvous returned {} messages, not one for each rank",
            messages.len()
        )));
    }
    let open = |(rank, message): (usize, Vec<u8>)| match &message[..] {
        [number, SUCCEEDED, content @ ..] if *number == round as u8 => Ok(content.to_vec()),
        [_, FAILED, text @ ..] => {
            Err(failure(format!("rank {rank} failed: {}", String::from_utf8_lossy(text))))
        }
        _ => Err(failure(format!(
            "rank {rank} is in another attempt, or runs another version. Try again on every rank"
        ))),
    };
    messages.into_iter().enumerate().map(open).collect()
}
