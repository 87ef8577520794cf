//! One fault, from its start until the job has recovered.

use std::thread;
use std::time::{Duration, Instant};

use crate::cluster::Cluster;
use crate::judge::{Judge, Scene};
use crate::plan::Site;
use crate::traffic::Traffic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    /// The host vanishes without a word, and one with another address replaces it.
    Kill,
    /// The host stops its store in good order, and is replaced.
    Leave,
    Freeze,
    Cut,
    Slow,
    /// A host comes. The last one that was added leaves first, or the cluster would only grow.
    Add,
    /// The head's datasystem worker is killed, and its supervisor restarts it.
    RestartHead,
}

impl Fault {
    pub(crate) const ALL: [Self; 7] = [
        Self::Kill,
        Self::Leave,
        Self::Freeze,
        Self::Cut,
        Self::Slow,
        Self::Add,
        Self::RestartHead,
    ];
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Episode {
    pub(crate) fault: Fault,
    pub(crate) victim: Site,
    /// The calm before it, so that it comes at any point of a call.
    pub(crate) after: Duration,
    pub(crate) lasts: Duration,
    /// The rate of a slowed link.
    pub(crate) megabits: u32,
}

impl Episode {
    /// Gives the time from the fault's end until everything worked again.
    pub(crate) fn play(
        &self,
        number: u64,
        cluster: &mut Cluster,
        traffic: &Traffic,
        judge: &Judge,
    ) -> Duration {
        thread::sleep(self.after);
        let address = cluster.host(self.victim).map(|host| host.ip());
        let scene = Scene { fault: self.fault, victim: self.victim, address, is_back: false };
        judge.set_scene(number, Some(scene));

        self.strike(cluster, traffic);
        let start = Instant::now();
        if self.victim.only_reads() {
            // A short fault would hide a call that waits for the victim. So it lasts until the
            // others have shown that they don't. A team needs all its workers.
            let mut others = cluster.sites();
            let is_team = |site| matches!(site, Site::Team(_));
            others.retain(|&site| site != self.victim && !(is_team(site) && is_team(self.victim)));
            traffic.wait_for_progress(&others, "while a reader was away");
        }
        if !matches!(self.fault, Fault::Add | Fault::RestartHead) {
            thread::sleep(self.lasts.saturating_sub(start.elapsed()));
        }
        let is_back = matches!(self.fault, Fault::Freeze | Fault::Cut);
        judge.set_scene(number, Some(Scene { is_back, ..scene }));
        self.mend(cluster, traffic);

        let recovery = traffic.wait_for_progress(&cluster.sites(), "after the fault");
        judge.recovery(recovery);
        judge.set_scene(number, None);
        recovery
    }

    fn strike(&self, cluster: &mut Cluster, traffic: &Traffic) {
        let Some(host) = cluster.host(self.victim) else { return };
        match self.fault {
            Fault::Kill => {
                cluster.kill(self.victim);
                traffic.remove(self.victim);
            }
            Fault::Leave | Fault::Add => {
                traffic.remove(self.victim);
                cluster.retire(self.victim);
            }
            Fault::Freeze => host.signal_all(libc::SIGSTOP),
            Fault::Cut => host.set_link(false),
            Fault::Slow => cluster.switch.limit_rate(&host, Some(self.megabits)),
            Fault::RestartHead => cluster.kill_heads_worker(),
        }
    }

    fn mend(&self, cluster: &mut Cluster, traffic: &Traffic) {
        let Some(host) = cluster.host(self.victim) else {
            return traffic.enter(self.victim, cluster.add(self.victim));
        };
        match self.fault {
            Fault::Freeze => host.signal_all(libc::SIGCONT),
            Fault::Cut => host.set_link(true),
            Fault::Slow => cluster.switch.limit_rate(&host, None),
            _ => (),
        }
    }
}
