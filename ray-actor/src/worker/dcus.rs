//! Which DCUs an actor gets on a node that does not also declare them as `GPU`s.
//!
//! Ray then counts the cards but does not number them. So each actor takes its numbers by locking
//! files beside the node's raylet socket, which are free again when its process ends.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sdk_loader::devices::{DCU, ROCM_GPU};

use super::flags::Flags;
use crate::error::{ErrorKind, Result};
use crate::ray::Ray;

/// Ray can give a dead actor's cards to the next before the dead one's process has ended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// The DCUs that this actor has claimed, each with its locked file.
static CLAIMED: Mutex<BTreeMap<usize, File>> = Mutex::new(BTreeMap::new());

pub(super) fn claim(ray: &Ray, amount: f64) -> Result<BTreeSet<usize>> {
    let refuse = |problem: &str| {
        ErrorKind::Setup.because(format!(
            "cannot tell which DCU to use: {problem}. Declare the node's cards with --num-gpus too, \
             as `ray-ascend resources` does"
        ))
    };
    let mut claimed = CLAIMED.lock();
    if claimed.len() as f64 == amount {
        return Ok(claimed.keys().copied().collect());
    }
    let mut nodes = ray.nodes()?;
    nodes.retain(|node| node.address == ray.node_address());
    let declared = |name| {
        nodes.iter().filter_map(|node| node.resources.get(name).copied()).fold(0.0, f64::max)
    };
    let cards = declared(DCU.resource);
    if cards <= 1.0 {
        return Ok([0].into());
    } else if declared(ROCM_GPU.resource) > 0.0 {
        let problem =
            "this node numbers its DCUs as GPUs, but the actor holds none. Ask for as many";
        return Err(ErrorKind::InvalidInput.because(problem));
    } else if amount < 1.0 || ray.connection().native.own_actor()?.is_none() {
        return Err(refuse("Ray does not number them for fractions or for functions"));
    }

    let (flags, start) = (Flags::of_this_process(), Instant::now());
    let socket = flags.as_ref().map_or("", |flags| flags.get("--ray_raylet_socket_name="));
    for card in (0..cards as usize).cycle() {
        let path = format!("{socket}.dcu{card}");
        let file = File::create(&path).map_err(|error| refuse(&format!("{path}: {error}")))?;
        if file.try_lock().is_ok() {
            claimed.insert(card, file);
        }
        if claimed.len() as f64 == amount {
            break;
        } else if start.elapsed() > LOCK_TIMEOUT {
            claimed.clear();
            return Err(refuse("other processes still hold them"));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Ok(claimed.keys().copied().collect())
}
