//! A value's tensors as one object in the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use deadline::waits;
use serde::{Deserialize, Serialize};
use yr_transport::{ErrorKind, Handle, Owner, PutOptions};

use super::Tensors;
use crate::store::with_client;
use crate::{Error, Result, Tensor, job};

/// Set from a put's wait for room that was in vain, until there is some again.
static STAYED_FULL: AtomicBool = AtomicBool::new(false);

/// How long a function's result waits for its holder to adopt it.
pub(super) const HANDOVER_LEASE: Duration = Duration::from_secs(120);
/// For a result whose caller can't tell us when it is done with it.
pub(super) const UNOWNED_LEASE: Duration = Duration::from_secs(600);
/// A put of this much may stay inside its handle, and so says nothing about the store.
const INLINE_BYTES: usize = 16 << 10;
/// The seconds that a put waits for room in a full store.
const WAIT_VARIABLE: &str = "RAY_ASCEND_STORE_WAIT";
const DEFAULT_WAIT: Duration = Duration::from_secs(120);

/// The Python package reads and writes this too, so `format.md` fixes its form.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Stored {
    pub(super) handle: Handle,
    /// Whether other refs may stand for the same object.
    pub(super) is_shared: bool,
    sent_from: Places,
}

#[derive(Debug, Serialize, Deserialize)]
enum Places {
    Cpu,
    Npu,
    /// For each tensor, whether it was on the NPU.
    Mixed(Vec<bool>),
}

pub(super) fn put(tensors: &Tensors) -> Result<(Arc<Owner>, Stored)> {
    let owner = match &tensors.published {
        Some(owner) => Arc::clone(owner),
        None => Arc::new(put_when_there_is_room(tensors, &PutOptions::new())?),
    };
    let stored = Stored::new(owner.handle().clone(), tensors);
    Ok((owner, Stored { is_shared: tensors.published.is_some(), ..stored }))
}

/// Puts a copy that needs this process no more.
pub(super) fn leave(tensors: &Tensors, lease: Duration) -> Result<Stored> {
    let owner = put_when_there_is_room(tensors, &PutOptions::new().through_host(true))?;
    Ok(Stored::new(owner.detach(lease)?, tensors))
}

/// This holds a sender back that is ahead of its readers. Once a wait has been in vain, later puts
/// try only once, until there has been room again.
fn put_when_there_is_room(tensors: &Tensors, options: &PutOptions) -> Result<Owner> {
    let (options, bytes, start) = (options.clone().mixed(true), tensors.byte_len(), Instant::now());
    let mut wait = None;
    loop {
        let error = match with_client(|client| client.put_with(tensors, &options)) {
            Err(Error::Transport(error)) if error.kind() == ErrorKind::StoreFull => error,
            outcome if bytes <= INLINE_BYTES => return outcome,
            outcome => return outcome.inspect(|_| note_room()),
        };
        if error.exceeds_store() || STAYED_FULL.load(Ordering::Relaxed) {
            return Err(error.into());
        }
        if start.elapsed() >= patience()? {
            STAYED_FULL.store(true, Ordering::Relaxed);
            return Err(Error::from(error).so(format!(
                "no room was freed in {:.0?}. Ask for fewer results ahead of their readers, or \
                 raise {WAIT_VARIABLE} if those are only slow",
                start.elapsed()
            )));
        }
        // The datasystem itself waits for seconds before it refuses, so this does not spin.
        wait.get_or_insert_with(|| {
            waits::begin(format!("room in the store for {bytes} bytes")).logged()
        });
    }
}

pub(super) fn note_room() {
    STAYED_FULL.store(false, Ordering::Relaxed);
}

fn patience() -> Result<Duration> {
    let Some(text) = sdk_loader::variable(WAIT_VARIABLE) else { return Ok(DEFAULT_WAIT) };
    let wrong = |_| Error::invalid(format!("{WAIT_VARIABLE} is {text:?}. Set it to whole seconds"));
    text.parse().map(Duration::from_secs).map_err(wrong)
}

impl Stored {
    fn new(handle: Handle, tensors: &Tensors) -> Self {
        let on_npu = || tensors.as_slice().iter().map(|tensor| !tensor.is_cpu());
        let sent_from = match on_npu().filter(|&is_on_npu| is_on_npu).count() {
            0 => Places::Cpu,
            count if count == tensors.len() => Places::Npu,
            _ => Places::Mixed(on_npu().collect()),
        };
        Self { handle, is_shared: false, sent_from }
    }

    /// Those that were on an NPU come onto this process's, if it has one.
    pub(super) fn get(&self) -> Result<yr_transport::Tensors> {
        let device =
            if matches!(self.sent_from, Places::Cpu) { None } else { job::assigned_device()? };
        let (device, on_npu) = match (device, &self.sent_from) {
            (Some(device), Places::Mixed(on_npu)) => (device, on_npu),
            (Some(device), _) => return with_client(|client| client.get_on(&self.handle, device)),
            (None, _) => return with_client(|client| client.get(&self.handle)),
        };
        let mut all: Vec<(String, Tensor)> =
            with_client(|client| client.get(&self.handle))?.into_named();
        let mut moved: Vec<_> =
            all.iter_mut().zip(on_npu).filter(|(_, on)| **on).map(|(one, _)| one).collect();
        let room = device.empty_all(moved.iter().map(|(_, view)| (view.dtype(), view.shape())))?;
        moved.iter_mut().zip(room).for_each(|((_, tensor), room)| *tensor = room);
        with_client(|client| {
            client.get_into(&self.handle, moved.iter_mut().map(|one| &mut **one))
        })?;
        Ok(yr_transport::Tensors::new(&all)?)
    }
}
