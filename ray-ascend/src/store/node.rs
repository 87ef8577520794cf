//! The actor that holds one node's worker, and how its neighbours find it.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ray_actor::{ActorState, Ray, actor};
use sdk_loader::variable;
use yr_transport::{Client, ErrorKind, Worker, WorkerOptions};

use super::START_TIMEOUT;
use crate::{Error, Result, job};

pub(super) const HEAD: &str = "ray-ascend/store/head";
const CHECK_PERIOD: Duration = Duration::from_secs(5);

/// This process's client, with its worker's address.
static CLIENT: Mutex<Option<(Option<SocketAddr>, Client)>> = Mutex::new(None);

pub(super) fn node_name(address: &str) -> String {
    format!("ray-ascend/store/{address}")
}

pub(super) struct StoreNode(Option<Worker>);

#[actor]
impl StoreNode {
    pub(super) fn new(options: WorkerOptions) -> Result<Self> {
        let host = job::context()?.ray().node_address().parse();
        let host = host.map_err(|_| {
            Error::invalid("the node's address is no IP address. Start it with --node-ip-address")
        })?;
        let own = variable("YR_DS_WORKER_ARGS").unwrap_or_default();
        Ok(Self(Some(options.host(host).arguments(own.split_whitespace()).start()?)))
    }

    fn address(&self) -> Option<SocketAddr> {
        self.0.as_ref().map(Worker::address)
    }

    fn metastore(&self) -> Option<SocketAddr> {
        self.0.as_ref()?.metastore()
    }

    fn stop(&mut self) {
        self.0 = None;
    }
}

pub(super) fn is_external() -> bool {
    variable("YR_DS_WORKER_HOST").is_some()
}

pub(super) fn is_running(ray: &Ray, name: &str) -> Result<bool> {
    let found: Option<StoreNodeHandle> = ray.named_actor(name)?;
    Ok(found
        .map(|node| node.status())
        .transpose()?
        .is_some_and(|status| status.state != ActorState::Dead))
}

/// This process's client of its node's datasystem worker. The first call connects.
///
/// Ask again rather than keep it, since a worker that is replaced has another address.
pub fn client() -> Result<Client> {
    static CHECKED: Mutex<Option<Instant>> = Mutex::new(None);
    if CHECKED.lock().is_none_or(|checked| checked.elapsed() > CHECK_PERIOD) {
        with_client(Client::health_check)?;
        *CHECKED.lock() = Some(Instant::now());
    }
    cached_client()
}

fn cached_client() -> Result<Client> {
    let mut cached = CLIENT.lock();
    if let Some((_, client)) = &*cached {
        return Ok(client.clone());
    }
    let address = local_worker()?;
    let client = address.map_or_else(Client::from_env, Client::connect)?;
    Ok(cached.insert((address, client)).1.clone())
}

/// Runs `work`, and once more if it fails because the [`Store`](super::Store) has been replaced.
pub(crate) fn with_client<T>(
    mut work: impl FnMut(&Client) -> yr_transport::Result<T>,
) -> Result<T> {
    match work(&cached_client()?) {
        Err(error) if error.kind() == ErrorKind::WorkerUnavailable => {
            let address = local_worker()?;
            match CLIENT.lock().take_if(|(connected, _)| *connected != address) {
                Some(_) => (),
                None => return Err(error.into()),
            }
            Ok(work(&cached_client()?)?)
        }
        outcome => Ok(outcome?),
    }
}

/// The managed worker's address, or `None` for the one that the variables name.
fn local_worker() -> Result<Option<SocketAddr>> {
    if is_external() {
        return Ok(None);
    }
    let not_started = || {
        Error::invalid(
            "YuanRong datasystem worker env not set, and the job has no `Store`. Call \
             `Store::start` in the driver and keep its result, or set YR_DS_WORKER_HOST and \
             YR_DS_WORKER_PORT",
        )
    };
    let ray = Ray::current().ok_or_else(not_started)?;
    let address_of = |name: &str| -> Result<_> {
        let node = ray.named_actor::<StoreNodeHandle>(name)?;
        Ok(node.map(|node| node.address().get_timeout(START_TIMEOUT)).transpose()?.flatten())
    };
    let head = address_of(HEAD)?.ok_or_else(not_started)?;
    if head.ip().to_string() == ray.node_address() {
        return Ok(Some(head));
    }
    // On a node that has only just joined, the worker is still to come.
    let start = Instant::now();
    while start.elapsed() < START_TIMEOUT && is_running(&ray, HEAD)? {
        if let Some(address) = address_of(&node_name(ray.node_address()))? {
            return Ok(Some(address));
        }
        thread::sleep(Duration::from_millis(200));
    }
    Err(not_started())
}
