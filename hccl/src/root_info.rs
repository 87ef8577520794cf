//! Where the ranks of a new communicator meet.

use std::ffi::c_char;
use std::fmt;
use std::time::Duration;

use ascend_tensor::Device;
use hccl_sys::HcclRootInfo;

use crate::background::BackgroundCall;
use crate::error::call;
use crate::{Error, Result, library};

const BYTES: usize = size_of::<HcclRootInfo>();
/// It starts with an IP address in a C string of up to this size, then a port, then a mode.
const ADDRESS_BYTES: usize = 64;
const MODE_OFFSET: usize = 68;
/// Making one waits for no peer, so a call that takes this long is stuck.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Where the ranks of one new communicator find each other. It works once.
#[derive(Clone, PartialEq, Eq)]
pub struct RootInfo(Box<[u8; BYTES]>);

impl RootInfo {
    /// Starts listening on a host port. This process must live until all ranks have joined.
    pub fn generate(device: Device) -> Result<Self> {
        Self::generate_within(device, TIMEOUT)
    }

    pub(crate) fn generate_within(device: Device, timeout: Duration) -> Result<Self> {
        let hccl = library::load()?;
        let reservation = library::reserve(device, deadline::after(timeout))?;
        // On another thread, since the call also changes which device HCCL takes its thread to use.
        let mut call = BackgroundCall::start(device, move || {
            let _reservation = reservation;
            let mut bytes = Box::new([0u8; BYTES]);
            // SAFETY: the struct is an array of this many bytes.
            unsafe { call!(hccl, HcclGetRootInfo(bytes.as_mut_ptr().cast())) }?;
            Ok(Self(bytes))
        })?;
        call.wait(timeout.min(TIMEOUT))
            .unwrap_or_else(|| Err(Error::stuck("HcclGetRootInfo has not returned")))
    }

    /// The bytes to send to the other ranks.
    pub fn as_bytes(&self) -> &[u8] {
        &*self.0
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong_size =
            |_| Error::invalid(format!("root info has {BYTES} bytes, not {}", bytes.len()));
        let bytes: [u8; BYTES] = bytes.try_into().map_err(wrong_size)?;
        // HCCL trusts these two fields: it reads the first as text, and indexes with the second.
        if !bytes[..ADDRESS_BYTES].contains(&0) || bytes[MODE_OFFSET] > 1 {
            return Err(Error::invalid(
                "these bytes are no root info: pass on what `RootInfo::as_bytes` gave, unchanged",
            ));
        }
        Ok(Self(Box::new(bytes)))
    }

    pub(crate) fn raw(&self) -> HcclRootInfo {
        HcclRootInfo { internal: self.0.map(|byte| c_char::from_ne_bytes([byte])) }
    }
}

impl fmt::Debug for RootInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RootInfo").finish_non_exhaustive()
    }
}
