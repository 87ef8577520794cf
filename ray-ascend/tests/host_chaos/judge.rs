//! Which failures and delays a fault excuses. A complaint does not stop the run, so that one long
//! run shows all that is wrong.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use crate::agent::{Outcome, Reply, Request};
use crate::episode::Fault;
use crate::member::Member;
use crate::plan::{Role, Site};

/// The longest that any recovery is waited for.
pub(crate) const GIVE_UP: Duration = Duration::from_secs(120);

/// The fault from which the job has not yet recovered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scene {
    pub(crate) fault: Fault,
    pub(crate) victim: Site,
    /// The victim's, before it was replaced.
    pub(crate) address: Option<IpAddr>,
    /// Whether the victim answers again. A call that it has delayed then finds no lost host.
    pub(crate) is_back: bool,
}

pub(crate) struct Judge {
    longest_call: Duration,
    longest_recovery: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    episode: u64,
    scene: Option<Scene>,
    /// The last version that each host's worker got.
    versions: BTreeMap<IpAddr, u64>,
    /// The first of each kind in each episode, and how many there were.
    complaints: BTreeMap<(u64, &'static str), (String, usize)>,
    tally: Tally,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) calls: u64,
    pub(crate) failures: u64,
    /// Among those that no fault may delay.
    pub(crate) slowest: Duration,
}

impl Scene {
    /// Whether this member's calls may wait for the victim.
    fn may_delay(&self, site: Site, role: Role) -> bool {
        let is_teammate = matches!((self.victim, role), (Site::Team(_), Role::TeamWorker(_)));
        !self.victim.only_reads() || site == self.victim || is_teammate
    }
}

impl Judge {
    pub(crate) fn new(is_strict: bool) -> Self {
        let seconds = if is_strict { [5, 30] } else { [30, GIVE_UP.as_secs()] };
        let [longest_call, longest_recovery] = seconds.map(Duration::from_secs);
        Self { longest_call, longest_recovery, state: Mutex::default() }
    }

    pub(crate) fn set_scene(&self, episode: u64, scene: Option<Scene>) {
        let mut state = self.state();
        (state.episode, state.scene) = (episode, scene);
    }

    /// A putter that ends in good order releases its objects.
    pub(crate) fn is_leaving(&self, site: Site) -> bool {
        self.state().scene.is_some_and(|scene| (scene.fault, scene.victim) == (Fault::Leave, site))
    }

    /// Sees a call that has just ended.
    pub(crate) fn call(&self, site: Site, member: &Member, request: &Request, reply: &Reply) {
        let mut state = self.state();
        let excuse = state.scene.filter(|scene| scene.may_delay(site, member.role));
        let mut broken = Vec::new();
        state.tally.calls += 1;
        if excuse.is_none() {
            state.tally.slowest = state.tally.slowest.max(reply.took);
            broken.extend((reply.took > self.longest_call).then_some("a call was delayed"));
        }
        match &reply.outcome {
            Outcome::WrongBytes(_) => broken.push("wrong bytes arrived"),
            Outcome::Version(version) => {
                let last = state.versions.insert(member.address, *version);
                broken.extend((last > Some(*version)).then_some("a worker went back a version"));
            }
            failure @ (Outcome::Failed { .. } | Outcome::NoReply(_)) => {
                state.tally.failures += 1;
                broken.extend(fault_in(failure, excuse, site, member.address));
            }
            _ => (),
        }
        drop(state);
        for promise in broken {
            let (address, Reply { outcome, took }) = (member.address, reply);
            let call = format!("{request:?}");
            let call = call.split(' ').next().unwrap();
            self.complain(
                promise,
                format!("{call} on {site:?} at {address}, {took:.1?}: {outcome:?}"),
            );
        }
    }

    pub(crate) fn recovery(&self, took: Duration) {
        if took > self.longest_recovery {
            self.complain("the recovery was slow", format!("{took:.1?}"));
        }
    }

    pub(crate) fn complain(&self, promise: &'static str, details: String) {
        let mut state = self.state();
        let (episode, scene) = (state.episode, state.scene);
        let (_, count) = state.complaints.entry((episode, promise)).or_insert_with(|| {
            let when = scene.map_or("calm again".to_owned(), |scene| format!("{scene:?}"));
            let text = format!("episode {episode} ({when}): {promise}: {details}");
            println!("  {text}");
            (text, 0)
        });
        *count += 1;
    }

    pub(crate) fn complaints(&self) -> Vec<String> {
        let describe = |(text, count): &(String, usize)| format!("{count} like this in {text}");
        self.state().complaints.values().map(describe).collect()
    }

    pub(crate) fn tally(&self) -> Tally {
        self.state().tally
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

/// What is wrong with a failure on the host `caller`, if anything.
fn fault_in(
    failure: &Outcome,
    excuse: Option<Scene>,
    site: Site,
    caller: IpAddr,
) -> Option<&'static str> {
    let Some(scene) = excuse else { return Some("a call failed that needs no lost host") };
    let is_victim = scene.address == Some(caller);
    match (scene.fault, failure) {
        (Fault::Slow, _) => Some("a slow link failed a call"),
        // The restart loses every object, so `Expired` is the truth.
        (Fault::RestartHead, Outcome::Failed { .. }) => None,
        (_, Outcome::Failed { is_expired: true, .. }) => Some("a lost host was called `Expired`"),
        (_, Outcome::Failed { message, .. }) => {
            let is_named = scene.address.is_some_and(|address| names(message, address));
            // The victim's replacement has never heard of it.
            let must_name = site != scene.victim && !scene.is_back;
            (must_name && !is_named).then_some("an error did not name the lost host")
        }
        (Fault::Kill | Fault::Leave | Fault::Add | Fault::Cut | Fault::Freeze, _) if is_victim => {
            None
        }
        _ => Some("a process gave no reply"),
    }
}

/// Takes whole addresses, since 10.77.0.12 starts with 10.77.0.1.
fn names(message: &str, address: IpAddr) -> bool {
    let mut words = message.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    words.any(|word| word.trim_matches('.').parse() == Ok(address))
}
