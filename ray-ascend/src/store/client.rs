//! How a process finds its node's datasystem worker.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ray_actor::{Context, Ray};
use sdk_loader::variable;
use yr_transport::{Client, ErrorKind};

use super::node::{HEAD, START_TIMEOUT, StoreNodeHandle, is_usable, node_name, pythons_head};
use crate::{Error, Result};

const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// Ray keeps a process that has run a function for the next one. If it stayed a client for good,
/// its node's worker could never retire.
const KEPT_IN_FUNCTIONS: Duration = Duration::from_secs(10);

static CLIENT: Mutex<Option<CachedClient>> = Mutex::new(None);

#[derive(Clone)]
struct CachedClient {
    client: Client,
    /// `None` for the worker that the variables name.
    address: Option<SocketAddr>,
    checked: Option<Instant>,
}

pub(super) fn is_external() -> bool {
    variable("YR_DS_WORKER_HOST").is_some()
}

/// This process's client of its node's datasystem worker. The first call connects.
///
/// Ask again rather than keep it, since a worker that is replaced has another address.
pub fn client() -> Result<Client> {
    let checked = CLIENT.lock().as_ref().and_then(|cached| cached.checked);
    if checked.is_none_or(|checked| checked.elapsed() > CHECK_PERIOD) {
        with_client(Client::health_check)?;
        if let Some(cached) = &mut *CLIENT.lock() {
            cached.checked = Some(Instant::now());
        }
    }
    Ok(cached_client()?.client)
}

fn cached_client() -> Result<CachedClient> {
    let mut cached = CLIENT.lock();
    if let Some(cached) = &*cached {
        return Ok(cached.clone());
    }
    let address = local_worker()?;
    let client = address.map_or_else(Client::from_env, Client::connect)?;
    client.map_in_background();
    let runs_functions = Context::current().is_some_and(|own| matches!(own.actor_id(), Ok(None)));
    if address.is_some() && runs_functions {
        let _ = thread::Builder::new().name("store-client".to_owned()).spawn(|| {
            thread::sleep(KEPT_IN_FUNCTIONS);
            let expired = CLIENT.lock().take();
            drop(expired);
        });
    }
    Ok(cached.insert(CachedClient { client, address, checked: None }).clone())
}

/// Runs `work`, and once more if it fails because the [`Store`](super::Store) has been replaced.
pub(crate) fn with_client<T>(
    mut work: impl FnMut(&Client) -> yr_transport::Result<T>,
) -> Result<T> {
    let used = cached_client()?;
    match work(&used.client) {
        Err(error) if error.kind() == ErrorKind::WorkerUnavailable => {
            let address = local_worker()?;
            if address == used.address {
                return Err(error.into());
            }
            // Another thread may have connected to the new worker already.
            CLIENT.lock().take_if(|cached| cached.address != address);
            Ok(work(&cached_client()?.client)?)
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
    let (node, start) = (ray.node_address(), Instant::now());
    if let Some(head) = pythons_head(&ray)? {
        let address = head.call::<String>("worker_on", (node,)).get_timeout(START_TIMEOUT)?;
        let wrong = |_| Error::Other(format!("the store gave the address {address:?}"));
        return address.parse().map(Some).map_err(wrong);
    }
    let head = ray.named_actor::<StoreNodeHandle>(HEAD)?.ok_or_else(not_started)?;
    // A driver's node may be one that can run no actor. The driver then reads over the network.
    let can_have_joiner = Context::current().is_some() || is_usable(&ray, node)?;
    while start.elapsed() < START_TIMEOUT {
        let asked = head.ask(node, can_have_joiner).get_timeout(START_TIMEOUT);
        if let Some(address) = asked.map_err(|_| not_started())? {
            return Ok(Some(address));
        }
        // This node may have only just joined, or its worker may have retired.
        let own = ray.named_actor::<StoreNodeHandle>(&node_name(node))?;
        match own.map(|own| own.address().get_timeout(START_TIMEOUT)) {
            Some(Ok(Some(address))) => return Ok(Some(address)),
            Some(Err(error)) if error.kind() != ray_actor::ErrorKind::ActorDied => {
                return Err(error.into());
            }
            _ => thread::sleep(Duration::from_millis(200)),
        }
    }
    Err(Error::TimedOut(format!(
        "the `Store` gave {node} no datasystem worker within {START_TIMEOUT:?}. Check that the \
         process which started it still runs"
    )))
}
