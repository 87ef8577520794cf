//! A thread that works until its owner lets go of it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Error;

/// Dropping it tells the thread to [stop](Stop), and waits until it has ended.
#[derive(Debug)]
pub struct Background<T = ()> {
    /// Dropping the sender is the signal.
    running: Option<(Sender<()>, JoinHandle<T>)>,
    /// The thread drops its sender once the job is gone, with all that it owned.
    ended: Mutex<Receiver<()>>,
    patience: Option<Duration>,
}

/// How a [`Background`] job learns that it should return.
#[derive(Debug)]
pub struct Stop(Receiver<()>);

impl Stop {
    /// Sleeps for `time`, unless the signal has come or comes meanwhile.
    pub fn comes_within(&self, time: Duration) -> bool {
        self.0.recv_timeout(time) != Err(RecvTimeoutError::Timeout)
    }
}

impl<T: Send + 'static> Background<T> {
    /// Starts `job` on a new thread called `name`.
    pub fn start(name: &str, job: impl FnOnce(&Stop) -> T + Send + 'static) -> Result<Self, Error> {
        let ((stop, stopped), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let thread = crate::spawn(name, move || {
            let _alive = alive;
            job(&Stop(stopped))
        })?;
        Ok(Self { running: Some((stop, thread)), ended: Mutex::new(ended), patience: None })
    }

    /// Has a drop wait only so long, and then abandon the thread.
    pub fn abandoned_after(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// Stops the job and waits for its result. There is none if it has panicked.
    pub fn finish(mut self) -> Option<T> {
        let (stop, thread) = self.running.take()?;
        drop(stop);
        thread.join().ok()
    }
}

impl<T> Drop for Background<T> {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.running.take() else { return };
        drop(stop);
        match self.patience {
            Some(patience) => _ = self.ended.get_mut().recv_timeout(patience),
            None => drop(thread.join()),
        }
    }
}
