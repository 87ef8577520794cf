//! Unix sockets that reach across network namespaces and leave no file behind.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::Value;

use crate::settings::SETTINGS;

/// How soon a blocked write notices that it should stop.
pub(super) const PATIENCE: Duration = Duration::from_millis(20);
const MAX_MESSAGE_BYTES: u32 = 16 << 20;

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// The path by which other processes open a file that has no name.
pub(crate) fn path_for_others(file: &File) -> io::Result<String> {
    // Not `getpid`: `/proc` may belong to an outer PID namespace.
    Ok(format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), file.as_raw_fd()))
}

fn file_name(token: u64) -> String {
    format!("ascend-sim-{token:016x}")
}

pub(super) fn path_for(token: u64) -> PathBuf {
    let folder = SETTINGS.socket_folder.clone().unwrap_or_else(|| "/tmp".into());
    folder.join(file_name(token))
}

pub(super) struct Listener {
    socket: UnixListener,
    pub(super) address: String,
    /// Names the socket's file. Callers must know it.
    pub(super) token: u64,
    /// Keeps the unlinked socket file reachable. Without it, `address` is a file to remove.
    unlinked: Option<File>,
}

impl Listener {
    /// Abstract names stop at a network namespace, and files outlive `kill -9`. So the file is
    /// unlinked at once, and peers reach it through our descriptor of it in `/proc`.
    pub(super) fn anonymous() -> io::Result<Self> {
        let mut listener = Self::named(random())?;
        if SETTINGS.socket_folder.is_none() {
            let file =
                OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(&listener.address)?;
            let address = path_for_others(&file)?;
            fs::remove_file(&listener.address)?;
            listener.address = address;
            listener.unlinked = Some(file);
        }
        Ok(listener)
    }

    /// Listens at [`path_for`] `token`, in place of whatever a dead process left there.
    pub(super) fn named(token: u64) -> io::Result<Self> {
        let path = path_for(token);
        if UnixStream::connect(&path).is_err() {
            _ = fs::remove_file(&path);
        }
        let socket = UnixListener::bind(&path)?;
        let listener = Self { socket, address: path.display().to_string(), token, unlinked: None };
        listener.socket.set_nonblocking(true)?;
        Ok(listener)
    }

    /// The next caller whose first message is `[token, greeting]`. Others are dropped.
    pub(super) fn accept(&self, deadline: Instant) -> io::Result<(UnixStream, Value)> {
        loop {
            let timeout = Timespec::try_from(remaining(deadline)?).map_err(io::Error::other)?;
            _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&timeout));
            match self.socket.accept() {
                Ok((caller, _)) => match receive(&caller, deadline) {
                    Ok(mut first) if first[0] == self.token => {
                        return Ok((caller, first[1].take()));
                    }
                    _ => {}
                },
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.unlinked.is_none() {
            _ = fs::remove_file(&self.address);
        }
    }
}

pub(super) fn remaining(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
}

/// The counterpart of [`Listener::accept`].
pub(super) fn call(
    address: &str,
    token: u64,
    greeting: Value,
    deadline: Instant,
) -> io::Result<UnixStream> {
    // The descriptor or the process id in a stale address may now belong to something else.
    if fs::read_link(address).is_ok_and(|file| !file.to_string_lossy().contains(&file_name(token)))
    {
        return Err(ErrorKind::NotFound.into());
    }
    let socket = UnixStream::connect(address)?;
    send(&socket, &serde_json::json!([token, greeting]), deadline)?;
    Ok(socket)
}

pub(super) fn send(socket: &UnixStream, message: &Value, deadline: Instant) -> io::Result<()> {
    let text = message.to_string();
    let bytes = [&(text.len() as u32).to_ne_bytes(), text.as_bytes()].concat();
    socket.set_write_timeout(Some(PATIENCE))?;
    // SAFETY: `bytes` outlives the call.
    unsafe { write_all(socket, bytes.as_ptr(), bytes.len(), &|| remaining(deadline).is_ok()) }
}

pub(super) fn receive(mut socket: &UnixStream, deadline: Instant) -> io::Result<Value> {
    socket.set_read_timeout(Some(remaining(deadline)?))?;
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let mut text = vec![0; u32::from_ne_bytes(len).min(MAX_MESSAGE_BYTES) as usize];
    socket.read_exact(&mut text)?;
    socket.set_read_timeout(None)?;
    Ok(serde_json::from_slice(&text)?)
}

/// Writes without ever raising `SIGPIPE`, for as long as `may_go_on` allows.
///
/// # Safety
///
/// `start` must be readable for `len` bytes.
pub(super) unsafe fn write_all(
    socket: &UnixStream,
    start: *const u8,
    len: usize,
    may_go_on: &dyn Fn() -> bool,
) -> io::Result<()> {
    let send = |done| {
        // SAFETY: `done` is less than `len`, so the rest of the range is readable.
        unsafe {
            libc::send(socket.as_raw_fd(), start.add(done).cast(), len - done, libc::MSG_NOSIGNAL)
        }
    };
    repeat(len, send, may_go_on)
}

/// # Safety
///
/// `start` must be writable for `len` bytes.
pub(super) unsafe fn read_exact(socket: &UnixStream, start: *mut u8, len: usize) -> io::Result<()> {
    let receive = |done| {
        // SAFETY: `done` is less than `len`, so the rest of the range is writable.
        unsafe {
            libc::recv(socket.as_raw_fd(), start.add(done).cast(), len - done, libc::MSG_WAITALL)
        }
    };
    repeat(len, receive, &|| true)
}

fn repeat(
    len: usize,
    step: impl Fn(usize) -> isize,
    may_go_on: &dyn Fn() -> bool,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match usize::try_from(step(done)).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => done += bytes,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
        if done < len && !may_go_on() {
            return Err(ErrorKind::TimedOut.into());
        }
    }
    Ok(())
}
