//! Runs a test's body in fresh processes, one for each rank.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::client::{download, new_stream};

thread_local! {
    /// A test may run several jobs. A child runs the whole test again and takes part in just one.
    static JOBS_STARTED: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct Job {
    size: usize,
    variables: Vec<(String, String)>,
    wrapper: &'static [&'static str],
    killed: Option<(usize, i32)>,
}

pub(crate) struct Rank {
    pub(crate) id: usize,
    pub(crate) size: usize,
    pub(crate) folder: PathBuf,
}

/// A rank's communicator and stream.
pub(crate) struct Endpoint {
    pub(crate) comm: usize,
    pub(crate) stream: usize,
}

/// Runs `body` in one fresh process whose device 0 is current.
pub(crate) fn on_device(body: impl FnOnce()) {
    Job::of(1).run(|rank| {
        rank.set_device();
        body();
    });
}

impl Job {
    pub(crate) fn of(size: usize) -> Self {
        Self { size, ..Self::default() }
    }

    pub(crate) fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Starts each process through this command.
    pub(crate) fn under(self, wrapper: &'static [&'static str]) -> Self {
        Self { wrapper, ..self }
    }

    pub(crate) fn expecting_signal(self, rank: usize, signal: i32) -> Self {
        Self { killed: Some((rank, signal)), ..self }
    }

    /// Fails if a rank fails, or leaves misuse that it has not asserted.
    pub(crate) fn run(self, body: impl FnOnce(&Rank)) {
        let number = JOBS_STARTED.replace(JOBS_STARTED.get() + 1).to_string();
        match env::var("JOB_NUMBER") {
            Ok(wanted) if wanted == number => {
                let id = env::var("JOB_RANK").unwrap().parse().unwrap();
                body(&Rank { id, size: self.size, folder: env::var("JOB_FOLDER").unwrap().into() });
                assert_eq!(ascend_sim::take_misuse(), [""; 0]);
                std::process::exit(FINISHED);
            }
            Ok(_) => {}
            Err(_) => self.supervise(&number),
        }
    }

    fn supervise(&self, number: &str) {
        use std::os::unix::process::ExitStatusExt;
        let folder = tempfile::tempdir().unwrap();
        let output = |rank: usize| folder.path().join(format!("output{rank}"));
        let start = |rank: usize| {
            let mut command = Command::new("timeout");
            command.args(["-s", "KILL", "240"]).args(self.wrapper).arg(env::current_exe().unwrap());
            command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
            for (name, _) in env::vars() {
                if ["RAY_ASCEND", "ASCEND", "HCCL"].iter().any(|prefix| name.starts_with(prefix)) {
                    command.env_remove(name);
                }
            }
            command.env("JOB_NUMBER", number).env("JOB_RANK", rank.to_string());
            command.env("JOB_FOLDER", folder.path()).envs(self.variables.clone());
            command.env("RAY_ASCEND_SIM_LOG", folder.path().join("misuse"));
            command.stdout(Stdio::null()).stderr(fs::File::create(output(rank)).unwrap());
            command.spawn().unwrap()
        };
        let children: Vec<_> = (0..self.size).map(start).collect();
        let statuses: Vec<ExitStatus> =
            children.into_iter().map(|mut c| c.wait().unwrap()).collect();
        let is_expected = |(rank, status): (usize, &ExitStatus)| match self.killed {
            Some((victim, signal)) if victim == rank => status.signal() == Some(signal),
            _ => status.code() == Some(FINISHED),
        };
        let outputs: String =
            (0..self.size).map(|rank| fs::read_to_string(output(rank)).unwrap()).collect();
        assert!(
            statuses.iter().enumerate().all(is_expected),
            "job {number}: {statuses:?}\n{outputs}"
        );
    }
}

/// Not 0, which a child that matched no test would give.
const FINISHED: i32 = 42;

impl Rank {
    pub(crate) fn set_device(&self) {
        ok!(aclInit(0));
        ok!(aclrtSetDevice(self.id));
    }

    pub(crate) fn publish(&self, name: &str, bytes: &[u8]) {
        let draft = self.folder.join(format!("draft{}", self.id));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.folder.join(name)).unwrap();
    }

    pub(crate) fn wait_for(&self, name: &str) -> Vec<u8> {
        eventually(|| fs::read(self.folder.join(name)).ok())
    }

    /// A barrier that does not involve the simulator.
    pub(crate) fn meet(&self, name: &str) {
        self.publish(&format!("{name}.{}", self.id), &[]);
        (0..self.size).for_each(|rank| drop(self.wait_for(&format!("{name}.{rank}"))));
    }

    /// Rank 0's fresh root info.
    pub(crate) fn root_info(&self, name: &str) -> Vec<u8> {
        if self.id == 0 {
            let mut info = [0_u8; 4108];
            ok!(HcclGetRootInfo(info.as_mut_ptr()));
            self.publish(name, &info);
        }
        self.wait_for(name)
    }

    /// Sets the rank's own device and makes a communicator of all ranks.
    pub(crate) fn join(&self) -> Endpoint {
        self.set_device();
        self.form_group("root")
    }

    pub(crate) fn form_group(&self, name: &str) -> Endpoint {
        let info = self.root_info(name);
        let comm = get!(out => HcclCommInitRootInfo(self.size, info.as_ptr(), self.id, out));
        Endpoint { comm, stream: new_stream() }
    }
}

impl Endpoint {
    /// Waits for the stream, and reads a buffer.
    pub(crate) fn read<T: Copy + Default>(&self, buffer: usize, count: usize) -> Vec<T> {
        ok!(aclrtSynchronizeStream(self.stream));
        download(buffer, count)
    }
}

pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(2));
    }
}
