use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use crate::ports::{self, ReservedPort, check_port};
use crate::watchdog::{Watchdog, shell_in_own_session};

const POLL: Duration = Duration::from_millis(20);
const LOG: &str = "server.log";
const LOG_TAIL_BYTES: u64 = 2048;
/// Servers put sockets deep in their folder, and a socket's path holds 107 bytes.
const LONGEST_TEMP_DIR: usize = 16;
const TRIES_WITH_FREE_PORTS: usize = 5;

/// Starts a server in its shell's place. It announces itself first, so the owner can die at any
/// point. We kill by the session's id, and the kernel gives no stranger the id of a session that
/// still has a process. So an idle one stays in it, even if the server dies and is reaped.
const START_SERVER: &str = r#"
echo $$ || exit
(trap '' HUP INT TERM; PATH=/usr/bin:/bin:$PATH; cd /; sleep 2147483647 &) >/dev/null 2>&1
exec "$@" >&2
"#;

/// A scratch folder and a server that runs in it, which both end with this value or its process.
#[derive(Debug)]
pub struct Tether {
    // Dropped in this order: the watchdog ends the server, which is then reaped.
    watchdog: Watchdog,
    server: Option<Server>,
    folder: PathBuf,
    reserved: Vec<ReservedPort>,
}

impl Tether {
    /// Makes a private scratch folder with a short path, whose name starts with `prefix`.
    pub fn new(prefix: &str) -> io::Result<Self> {
        let parent = Some(env::temp_dir())
            .filter(|dir| dir.is_absolute() && dir.as_os_str().len() <= LONGEST_TEMP_DIR)
            .unwrap_or_else(|| "/tmp".into());
        let private = fs::Permissions::from_mode(0o700);
        let folder =
            tempfile::Builder::new().prefix(prefix).permissions(private).tempdir_in(parent)?;
        let watchdog = Watchdog::start(folder.path())?;
        Ok(Self { watchdog, server: None, folder: folder.keep(), reserved: Vec::new() })
    }

    /// Calls `start` with a [new](Tether::new) tether and `N` free ports of `host`. It should
    /// [`spawn`](Tether::spawn) a server on them and wait until that is ready.
    ///
    /// The ports are reserved for as long as the tether lives, so the kernel hands them to nobody
    /// else, also while the server restarts. A process that asks for one by number can still get
    /// there first. If `start` fails for that reason, it is called again with other ports and a
    /// fresh tether. The server must set `SO_REUSEADDR`, as gRPC, ZeroMQ and Go do.
    pub fn on_free_ports<const N: usize, T>(
        prefix: &str,
        host: IpAddr,
        mut start: impl FnMut(&mut Self, [u16; N]) -> io::Result<T>,
    ) -> io::Result<(Self, T)> {
        let mut tries_left = TRIES_WITH_FREE_PORTS;
        loop {
            let mut tether = Self::new(prefix)?;
            let ports;
            (ports, tether.reserved) = ports::reserve(host)?;
            let error = match start(&mut tether, ports) {
                Ok(started) => return Ok((tether, started)),
                Err(error) => error,
            };
            // The other process may have come and gone, and the server may not say what it lacks.
            let says_so = tether.log_tail().to_lowercase().contains("address already in use");
            let _reserved = mem::take(&mut tether.reserved);
            drop(tether);
            let is_taken = ports.iter().any(|&port| check_port(host, port).is_err());
            tries_left -= 1;
            if tries_left == 0 || !(says_so || is_taken) {
                return Err(error);
            }
        }
    }

    /// The scratch folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Starts the command's program with its arguments and variables, in the scratch folder unless
    /// it names another. Its output goes to [`Tether::log_tail`]. An earlier server is killed.
    pub fn spawn(&mut self, command: &Command) -> io::Result<()> {
        self.stop()?;
        let mut shell = shell_in_own_session(START_SERVER, command.get_program());
        shell.args(command.get_args());
        shell.current_dir(command.get_current_dir().unwrap_or(&self.folder));
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.stdin(File::open("/dev/null")?).stdout(self.watchdog.announcements()?);
        shell.stderr(File::create(self.log_file())?);
        self.server = Some(Server(shell.spawn()?));
        Ok(())
    }

    /// Kills the server, and keeps its folder and ports for the next.
    pub fn stop(&mut self) -> io::Result<()> {
        self.server.take().map(drop).map_or(Ok(()), |()| self.watchdog.end_session())
    }

    /// The server's process id.
    pub fn id(&self) -> Option<u32> {
        self.server.as_ref().map(|server| server.0.id())
    }

    /// Whether a server was started and has not ended.
    pub fn is_running(&self) -> bool {
        self.server.as_ref().is_some_and(Server::is_running)
    }

    /// Polls `ready` until it gives a value. Fails, with the end of the server's output, if the
    /// server ends first or the time runs out.
    pub fn wait_until<T>(
        &self,
        timeout: Duration,
        mut ready: impl FnMut() -> Option<T>,
    ) -> io::Result<T> {
        let start = Instant::now();
        let (kind, what) = loop {
            if let Some(value) = ready() {
                return Ok(value);
            } else if !self.is_running() {
                break (io::ErrorKind::Other, "it ended at once".to_owned());
            } else if start.elapsed() > timeout {
                break (io::ErrorKind::TimedOut, format!("it was not ready after {timeout:?}"));
            }
            thread::sleep(POLL);
        };
        Err(io::Error::new(kind, format!("{what}. Its last output:\n{}", self.log_tail())))
    }

    /// The file with all that the server has printed.
    pub fn log_file(&self) -> PathBuf {
        self.folder.join(LOG)
    }

    /// The end of what the server has printed.
    pub fn log_tail(&self) -> String {
        let read = || -> io::Result<_> {
            let mut log = File::open(self.log_file())?;
            log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
            let mut tail = Vec::new();
            log.take(LOG_TAIL_BYTES).read_to_end(&mut tail)?;
            Ok(tail)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).trim().to_owned()
    }
}

/// A child that leads a session. Dropping it kills its process group, and reaps it.
#[derive(Debug)]
struct Server(Child);

impl Server {
    fn is_running(&self) -> bool {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        // SAFETY: `siginfo_t` is plain data, and `waitid` leaves its pid at zero or sets it.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            libc::waitid(libc::P_PID, self.0.id(), &mut info, flags) == 0 && info.si_pid() == 0
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SAFETY: `killpg` touches no memory.
        unsafe { libc::killpg(self.0.id().cast_signed(), libc::SIGKILL) };
        let _ = self.0.wait();
    }
}
