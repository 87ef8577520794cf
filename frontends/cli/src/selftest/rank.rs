//! A child's side: one rank of a crew, and what its checks share.

use std::cell::{OnceCell, RefCell};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ascend_tensor::trial::Verdict;
use ascend_tensor::{Device, PhysicalId, Tensor, is_simulated};
use hccl::{Communicator, Options, Rendezvous, TcpRendezvous};
use ray_ascend::yr::Client;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::checks;
use super::report::{Finding, Outcome};
use crate::children;

/// The command ends a check sooner, so this only bounds what it has left behind.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);

/// What the libraries have warned of during a check, such as a route that they have turned off.
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    List,
    Survey(u32),
    Examine(Duration),
    Check(String, Seat),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Seat {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) npu: u32,
    pub(super) meeting: SocketAddr,
    pub(super) store: Result<SocketAddr, String>,
    pub(super) folder: PathBuf,
}

pub(super) struct Rank {
    pub(super) seat: Seat,
    pub(super) device: Device,
    meeting: RefCell<TcpRendezvous>,
    client: OnceCell<Client>,
    group: OnceCell<Communicator>,
}

pub(crate) fn serve() -> Result<()> {
    deadline::log::by(|line| WARNINGS.lock().iter_mut().for_each(|all| all.push(line.to_owned())));
    let mut kept = None;
    children::serve(|question| {
        Ok(match question {
            Question::List => json!(checks::list()?),
            Question::Survey(id) => json!(checks::survey(id)?),
            Question::Examine(time) => json!(checks::examine(time)),
            Question::Check(name, seat) => match &kept {
                Some(rank) => json!(make(&name, rank)?),
                None => json!(make(&name, kept.insert(Rank::new(seat)?))?),
            },
        })
    })
}

fn make(name: &str, rank: &Rank) -> Result<Finding> {
    let mut all = checks::all(true, true).into_iter().flat_map(|group| group.checks);
    let check = all.find(|check| check.name == name).context("there is no such check")?;
    let mut finding = match (check.make)(rank) {
        Err(error) if is_unsupported(&error) => Finding::skipped(error.to_string()),
        outcome => outcome?,
    };
    for line in WARNINGS.lock().iter_mut().flat_map(|all| all.split_off(0)) {
        // The bytes came by another route, but this is what we most need to hear of.
        if line.contains(&Verdict::Wrong.to_string()) {
            finding.result = Outcome::Failed;
        }
        finding = finding.with(line);
    }
    Ok(finding)
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|one: &hccl::Error| one.kind() == hccl::ErrorKind::Unsupported)
}

impl Rank {
    fn new(seat: Seat) -> Result<Self> {
        let (host, port) = (seat.meeting.ip().to_string(), seat.meeting.port());
        let meeting = TcpRendezvous::new(&host, port, seat.rank, seat.size)?.into();
        let (device, (client, group)) =
            (Device::open_physical(PhysicalId(seat.npu))?, Default::default());
        Ok(Self { seat, device, meeting, client, group })
    }

    /// How much a timed transfer moves. The simulator's times are of no interest.
    pub(super) fn bytes(&self) -> usize {
        if is_simulated() { 4 << 20 } else { 64 << 20 }
    }

    pub(super) fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let store = self.seat.store.as_ref().map_err(|why| anyhow!("there is no store: {why}"))?;
        let client = Client::connect(store)?;
        Ok(self.client.get_or_init(|| client))
    }

    pub(super) fn options(&self) -> Options {
        Options::new().name("selftest").timeout(PATIENCE)
    }

    pub(super) fn new_group(&self) -> Result<Communicator> {
        Ok(Communicator::new(self.device, &mut *self.meeting.borrow_mut(), &self.options())?)
    }

    /// A communicator of the whole crew, which stays for its later checks.
    pub(super) fn group(&self) -> Result<&Communicator> {
        if let Some(group) = self.group.get() {
            return Ok(group);
        }
        let group = self.new_group()?;
        Ok(self.group.get_or_init(|| group))
    }

    /// Waits for every rank, and gives each one's value.
    pub(super) fn swap<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let all = self.meeting.borrow_mut().all_gather(&serde_json::to_vec(own)?, PATIENCE)?;
        all.iter().map(|one| Ok(serde_json::from_slice(one)?)).collect()
    }

    pub(super) fn meet(&self) -> Result<()> {
        self.swap(&()).map(drop)
    }
}

/// Bytes that differ for each seed, and don't repeat.
pub(super) fn noise(seed: usize, bytes: usize) -> Vec<u8> {
    let word = |at: usize| {
        let bits = ((seed as u64) << 40 | at as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (bits ^ bits >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9).to_be_bytes()
    };
    let mut all = Vec::from_iter((1..=bytes.div_ceil(8)).map(word)).into_flattened();
    all.truncate(bytes);
    all
}

pub(super) fn compare(what: &str, arrived: &Tensor, expected: &[u8]) -> Result<()> {
    let (arrived, bytes) = (arrived.to_bytes()?, expected.len());
    if arrived == expected {
        return Ok(());
    }
    let first = arrived.iter().zip(expected).take_while(|(a, b)| a == b).count();
    bail!("{what} gave WRONG BYTES, from byte {first} of {bytes} on")
}
