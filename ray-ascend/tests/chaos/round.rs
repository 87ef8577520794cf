//! One fault during one sync, and all that must hold afterwards.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use testkit::{PATIENCE, freeze, kill, thaw};

use crate::job::{Job, Route, Setup, finish};

/// For the syncs that must time out. A loaded machine may miss it too, so they need not succeed.
pub(crate) const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// For all others. It is beyond the test's patience, so a death must be noticed and not sat out.
const LONG_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    Kill,
    /// It ends well within the sync's timeout.
    ShortFreeze,
    /// It lasts until the sync has given up.
    LongFreeze,
    /// It ends about when the sync gives up, so the victim comes back in the middle of that.
    CloseFreeze,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Victim {
    Worker,
    Trainer,
    Store,
}

#[derive(Debug)]
pub(crate) struct Round {
    pub(crate) fault: Fault,
    pub(crate) victim: Victim,
    /// Which worker or trainer.
    pub(crate) rank: usize,
    /// When the fault comes, out of the time that the sync before took.
    pub(crate) percent: u32,
    /// The length of a freeze, or how much longer than the sync a long one lasts.
    pub(crate) pause: Duration,
    pub(crate) setup: Setup,
}

/// What came of a fault during a sync.
pub(crate) struct Landed {
    /// The sync failed, and a worker that survived had lost its version.
    pub(crate) left_half_written: bool,
}

/// Thaws its process when dropped, so that a failed test can end.
struct Frozen(u32);

impl Drop for Frozen {
    fn drop(&mut self) {
        thaw(self.0);
    }
}

impl Round {
    /// Gives `None` if the sync was over before the fault took effect.
    pub(crate) fn play(&self, job: &mut Job) -> Option<Landed> {
        job.arrange(self.setup);
        // The first may plan and connect, so it says little about how long the next will take.
        self.sync_in_peace(job);
        let usual = self.sync_in_peace(job);

        let timeout = match self.fault {
            Fault::Kill | Fault::ShortFreeze => LONG_TIMEOUT,
            Fault::LongFreeze | Fault::CloseFreeze => SHORT_TIMEOUT,
        };
        let (pid, sync) = (self.pid(job), job.start_sync(self.setup, timeout));
        let (outcome, has_landed) = match sync.recv_timeout(usual * self.percent / 100) {
            Ok(outcome) => (outcome, false),
            Err(_) => self.strike(job, pid, &sync),
        };
        let said = outcome.as_ref().map_or_else(ToString::to_string, |()| "done".to_owned());
        println!("  {}: {said}", if has_landed { "hit" } else { "missed" });

        // A thawed or restarted actor answers only after what was left of the sync.
        job.recover(self.setup);
        let versions = checked_versions(job);
        finish(job.trainers.iter().map(|trainer| trainer.checked_version()));
        self.check_outcome(&outcome, &versions, job.version);
        self.sync_in_peace(job);

        let mut spared = versions.iter().enumerate().filter(|(rank, _)| !self.hits_worker(*rank));
        let left_half_written = outcome.is_err() && spared.any(|(_, version)| version.is_none());
        has_landed.then_some(Landed { left_half_written })
    }

    /// Gives the sync's outcome, and whether the fault came in time for it.
    fn strike(&self, job: &Job, pid: u32, sync: &Receiver<Result<()>>) -> (Result<()>, bool) {
        let frozen = match self.fault {
            Fault::Kill => {
                kill(pid);
                None
            }
            _ => {
                freeze(pid);
                Some(Frozen(pid))
            }
        };
        if let Ok(outcome) = sync.try_recv() {
            let has_failed = outcome.is_err();
            return (outcome, has_failed);
        }
        if matches!(self.fault, Fault::ShortFreeze | Fault::CloseFreeze) {
            thread::sleep(self.pause);
            drop(frozen);
            return (end_of(sync), true);
        }
        let outcome = end_of(sync);
        // Before the victim is back. A worker can't answer while it waits for a frozen store.
        if self.victim != Victim::Store {
            let spared =
                job.workers.iter().enumerate().filter(|(rank, _)| !self.hits_worker(*rank));
            finish(spared.map(|(_, worker)| worker.checked_version()));
        }
        // A sync that got by without its victim had finished with it, unless that was restarted.
        let has_failed = outcome.is_err();
        if has_failed && frozen.is_some() {
            thread::sleep(self.pause);
        }
        (outcome, has_failed || (self.victim, self.fault) == (Victim::Store, Fault::Kill))
    }

    /// The promises of docs/weights.md about who gets the version.
    fn check_outcome(&self, outcome: &Result<()>, versions: &[Option<u64>], sent: u64) {
        let mut due = vec![0, 1];
        if let Err(error) = outcome {
            assert!(self.fault != Fault::ShortFreeze, "a short freeze failed the sync: {error}");
            let only_one = |rank| error.to_string().contains(&format!("s [{rank}] did not get"));
            if (self.victim, self.fault) == (Victim::Worker, Fault::Kill) {
                let is_named = only_one(self.rank) || self.setup.route == Route::Pull;
                assert!(is_named, "the error doesn't name just the dead worker: {error}");
                due.remove(self.rank);
            } else {
                due.retain(|rank| only_one(1 - rank));
            }
        } else if self.fault == Fault::Kill {
            // It may have died just after it was served.
            due.retain(|&rank| !self.hits_worker(rank));
        }
        for rank in due {
            assert_eq!(versions[rank], Some(sent), "worker {rank} should have got the version");
        }
    }

    /// A sync with no fault, which must succeed. Gives the time that it took.
    fn sync_in_peace(&self, job: &mut Job) -> Duration {
        let (sync, start) = (job.start_sync(self.setup, LONG_TIMEOUT), Instant::now());
        end_of(&sync).expect("a sync with no fault failed");
        let time = start.elapsed();
        assert_eq!(checked_versions(job), [Some(job.version); 2]);
        time
    }

    /// Asked for anew before each fault, since a restart changes it.
    fn pid(&self, job: &Job) -> u32 {
        match self.victim {
            Victim::Worker => job.workers[self.rank].pid().get_timeout(PATIENCE).unwrap(),
            Victim::Trainer => job.trainers[self.rank].pid().get_timeout(PATIENCE).unwrap(),
            Victim::Store => job.store.stats().pid.unwrap(),
        }
    }

    fn hits_worker(&self, rank: usize) -> bool {
        (self.victim, self.rank) == (Victim::Worker, rank)
    }
}

#[track_caller]
fn checked_versions(job: &Job) -> Vec<Option<u64>> {
    finish(job.workers.iter().map(|worker| worker.checked_version()))
}

#[track_caller]
fn end_of(sync: &Receiver<Result<()>>) -> Result<()> {
    sync.recv_timeout(PATIENCE).unwrap_or_else(|error| match error {
        RecvTimeoutError::Timeout => panic!("the sync hangs"),
        RecvTimeoutError::Disconnected => panic!("the sync panicked"),
    })
}
