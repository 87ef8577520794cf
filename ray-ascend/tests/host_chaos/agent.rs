//! The calls to the library, as one process on some host makes them. It compares every byte.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ray_ascend::Tensor;
use ray_ascend::weights::{Layout, PublishOptions, Publisher, PullOptions, Puller, withdraw};
use ray_ascend::yr::{self, Client, Handle, Owner};
use serde::{Deserialize, Serialize};

use crate::model;
use crate::plan::{RANKS, Role};

const NAME: &str = "model";
/// How long a rank waits for the others, and a worker for a version.
const WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Connect,
    Publish { version: u64 },
    Pull,
    Put { id: u64 },
    Get { id: u64, handle: Handle },
    Release { below: u64 },
    Withdraw,
    UsedBytes,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Done,
    Version(u64),
    Object(Handle),
    UsedBytes(Option<u64>),
    Failed {
        is_expired: bool,
        message: String,
    },
    WrongBytes(String),
    /// The process died, or could not be reached.
    NoReply(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub(crate) outcome: Outcome,
    pub(crate) took: Duration,
}

pub(crate) struct Agent {
    role: Role,
    layout: Layout,
    tensors: Vec<(String, Tensor)>,
    publisher: Publisher,
    puller: Puller,
    objects: BTreeMap<u64, Owner>,
}

impl Agent {
    pub(crate) fn new(role: Role) -> Self {
        let layout = match role {
            Role::Trainer(rank) => model::layout(0, rank, RANKS),
            Role::TeamWorker(rank) => model::layout(1, rank, RANKS),
            Role::LoneWorker => model::layout(0, 0, 1),
            // A plain object is a quarter of a model, whose version is the object's id.
            Role::Putter | Role::Getter => model::layout(0, 0, 4),
        };
        let zeros = |shape| Tensor::zeros(model::DTYPE, shape).unwrap();
        let tensors = layout
            .tensors()
            .iter()
            .map(|one| (one.name().to_owned(), zeros(one.shape())))
            .collect();
        let publisher = Publisher::new(NAME, layout.clone());
        let puller = Puller::new(NAME, layout.clone());
        Self { role, layout, tensors, publisher, puller, objects: BTreeMap::new() }
    }

    pub(crate) fn serve(
        &mut self,
        client: impl FnOnce() -> Result<Client, String>,
        request: Request,
    ) -> Reply {
        let start = Instant::now();
        let outcome = match client().map(|client| self.call(&client, request)) {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(error)) => Outcome::Failed {
                is_expired: error.kind() == yr::ErrorKind::Expired,
                message: format!("{:?}: {error}", error.kind()),
            },
            Err(message) => Outcome::Failed { is_expired: false, message },
        };
        Reply { outcome, took: start.elapsed() }
    }

    fn call(&mut self, client: &Client, request: Request) -> yr::Result<Outcome> {
        match request {
            Request::Connect => client.health_check()?,
            Request::Publish { version } => {
                let Role::Trainer(rank) = self.role else { panic!("only trainers publish") };
                self.fill(version);
                let tensors = self.tensors.iter().map(|(name, tensor)| (name, tensor));
                let options = PublishOptions::new(rank, RANKS).wait(WAIT);
                self.publisher.publish(client, version, tensors, &options)?;
            }
            Request::Pull => return self.pull(client),
            Request::Put { id } => {
                self.fill(id);
                let owner = client.put(self.tensors.iter().map(|(name, one)| (&**name, one)))?;
                let handle = owner.handle().clone();
                self.objects.insert(id, owner);
                return Ok(Outcome::Object(handle));
            }
            Request::Get { id, handle } => {
                let got = client.get(&handle)?;
                return Ok(self.mismatch(id, |name| got.get(name)).unwrap_or(Outcome::Done));
            }
            Request::Release { below } => {
                let kept = self.objects.split_off(&below);
                let old = std::mem::replace(&mut self.objects, kept);
                old.into_values().try_for_each(Owner::release)?;
            }
            Request::Withdraw => withdraw(client, NAME)?,
            Request::UsedBytes => return Ok(Outcome::UsedBytes(client.store_stats()?.used_bytes)),
        }
        Ok(Outcome::Done)
    }

    fn pull(&mut self, client: &Client) -> yr::Result<Outcome> {
        let options = match self.role {
            Role::TeamWorker(rank) => PullOptions::new().team("engine", rank, RANKS),
            _ => PullOptions::new(),
        };
        let tensors = self.tensors.iter_mut().map(|(name, tensor)| (&*name, tensor));
        let pulled = self.puller.pull(client, tensors, &options.wait(WAIT));
        // After a failure too, the tensors must be of the version that the puller claims.
        let claimed = pulled.as_ref().ok().copied().or(self.puller.version());
        let find = |name: &str| self.tensors.iter().find(|one| one.0 == name).map(|one| &one.1);
        match claimed.and_then(|version| self.mismatch(version, find)) {
            Some(wrong) => Ok(wrong),
            None => pulled.map(Outcome::Version),
        }
    }

    fn fill(&mut self, version: u64) {
        for (local, (_, tensor)) in self.layout.tensors().iter().zip(&mut self.tensors) {
            tensor.write_bytes(&model::bytes(&local.pieces()[0], version)).unwrap();
        }
    }

    fn mismatch<'a>(
        &self,
        version: u64,
        find: impl Fn(&str) -> Option<&'a Tensor>,
    ) -> Option<Outcome> {
        let wrong = self.layout.tensors().iter().find(|local| {
            let bytes = find(local.name()).map(|tensor| tensor.to_bytes().unwrap());
            bytes != Some(model::bytes(&local.pieces()[0], version))
        })?;
        Some(Outcome::WrongBytes(format!("matrix {} is not that of {version}", wrong.name())))
    }
}
