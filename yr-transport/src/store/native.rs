//! The datasystem's calls for host memory, made safe. They block for as long as it likes.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use yr_datasystem_sys::{Functions, yr_buffer, yr_client, yr_connect_options, yr_status, yr_text};

use super::DROP_TIMEOUT;
use super::anchor::Anchor;

/// The most keys that one call of the datasystem takes.
pub(super) const MOST_KEYS: usize = 10_000;

/// The datasystem's own code and text.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) status: yr_status,
    pub(crate) text: String,
}

pub(crate) type Outcome<T> = Result<T, Failure>;

/// Call it on the thread that got `status`, since the error's text is kept for each thread.
pub(crate) fn check(api: &Functions, status: yr_status) -> Outcome<()> {
    if status == yr_status::YR_OK {
        return Ok(());
    }
    // SAFETY: the text stays valid until this thread's next call.
    let text = unsafe {
        let text = api.yr_last_error();
        slice::from_raw_parts(text.data.cast(), text.length)
    };
    let text = String::from_utf8_lossy(text).split_whitespace().collect::<Vec<_>>().join(" ");
    Err(Failure { status, text })
}

pub(crate) fn texts(keys: &[String]) -> Vec<yr_text> {
    keys.iter().map(|key| key.as_str().into()).collect()
}

/// Runs `close`, but does not wait long for it: if the worker is frozen, closing a client takes ten
/// minutes. If no thread can be started, the client stays open.
pub(crate) fn close_in_background(close: impl FnOnce() + Send + 'static) {
    let _ = deadline::run("yr-close", DROP_TIMEOUT, close);
}

/// A pointer to one of the bridge's objects.
#[derive(Debug)]
pub(crate) struct BridgePtr<T>(pub(crate) *mut T);

// SAFETY: the bridge's clients take calls from any number of threads, and its buffers never change.
unsafe impl<T> Send for BridgePtr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for BridgePtr<T> {}

impl<T> BridgePtr<T> {
    /// Moves the pointer's ownership out.
    pub(crate) fn take(&mut self) -> Self {
        Self(std::mem::take(&mut self.0))
    }

    pub(crate) fn get(&self) -> *mut T {
        self.0
    }
}

/// What a get wants of each value.
#[derive(Clone, Debug)]
pub(super) enum Ask {
    /// Waits so long for one that is missing.
    Whole(Duration),
    /// Waits for none, and copies these bytes of each that is not empty.
    Part(Range<usize>),
}

impl Ask {
    pub(super) const AT_ONCE: Self = Self::Whole(Duration::ZERO);

    pub(super) fn without_wait(&self) -> Self {
        if let Self::Whole(_) = self { Self::AT_ONCE } else { self.clone() }
    }
}

/// A client of one worker. Closing it lets the worker reuse its buffers' memory, so each
/// [`Buffer`] keeps it open.
#[derive(Debug)]
pub(crate) struct HostClient {
    api: &'static Functions,
    client: BridgePtr<yr_client>,
}

impl HostClient {
    /// # Safety
    /// The texts of `options` must be valid.
    pub(super) unsafe fn connect(
        api: &'static Functions,
        options: &yr_connect_options,
    ) -> Outcome<Self> {
        let mut client = ptr::null_mut();
        // SAFETY: the caller's promise.
        check(api, unsafe { api.yr_connect(options, &mut client) })?;
        Ok(Self { api, client: BridgePtr(client) })
    }

    pub(crate) fn health_check(&self) -> Outcome<()> {
        // SAFETY: the client is open.
        check(self.api, unsafe { self.api.yr_health_check(self.client.get()) })
    }

    /// Takes 1 to [`MOST_KEYS`] keys.
    pub(super) fn create(
        self: &Arc<Self>,
        keys: &[String],
        sizes: &[usize],
        ttl_seconds: u32,
    ) -> Outcome<Vec<Unpublished>> {
        assert_eq!(keys.len(), sizes.len());
        let sizes: Vec<u64> = sizes.iter().map(|&size| size as u64).collect();
        let (keys, count, client) = (texts(keys), keys.len(), self.client.get());
        let mut buffers = vec![ptr::null_mut(); count];
        // SAFETY: the client is open, and the three arrays have `count` items.
        check(self.api, unsafe {
            let (keys, sizes, buffers) = (keys.as_ptr(), sizes.as_ptr(), buffers.as_mut_ptr());
            self.api.yr_create(client, keys, sizes, count, ttl_seconds, buffers)
        })?;
        Ok(self.adopt(buffers).flatten().map(Arc::new).map(Unpublished).collect())
    }

    /// Takes the buffers of one [`HostClient::create`]. On failure, some may have been published.
    pub(super) fn publish(&self, buffers: &[Unpublished]) -> Outcome<()> {
        let raw: Vec<_> = buffers.iter().map(|buffer| buffer.0.buffer.get()).collect();
        // SAFETY: the client is open, and the buffers are live.
        check(self.api, unsafe { self.api.yr_publish(self.client.get(), raw.as_ptr(), raw.len()) })
    }

    /// Takes 1 to [`MOST_KEYS`] keys, and gives `None` for each that is missing.
    pub(super) fn get(
        self: &Arc<Self>,
        keys: &[String],
        ask: &Ask,
    ) -> Outcome<Vec<Option<Buffer>>> {
        let (keys, count, client) = (texts(keys), keys.len(), self.client.get());
        let mut buffers = vec![ptr::null_mut(); count];
        // SAFETY: the client is open, and both arrays have `count` items.
        check(self.api, unsafe {
            let (keys, buffers) = (keys.as_ptr(), buffers.as_mut_ptr());
            match ask {
                Ask::Whole(wait) => {
                    let wait_ms = wait.as_millis().try_into().unwrap_or(i32::MAX);
                    self.api.yr_get(client, keys, count, wait_ms, buffers)
                }
                Ask::Part(part) => {
                    self.api.yr_read(client, keys, count, part.start, part.len(), buffers)
                }
            }
        })?;
        Ok(self.adopt(buffers).collect())
    }

    /// It is 0 if the key is missing.
    pub(super) fn size(&self, key: &str) -> Outcome<usize> {
        let mut size = 0;
        // SAFETY: the client is open, and the text outlives the call.
        check(self.api, unsafe { self.api.yr_size(self.client.get(), key.into(), &mut size) })?;
        Ok(size)
    }

    pub(super) fn exist(&self, keys: &[String]) -> Outcome<Vec<bool>> {
        let mut exist = vec![false; keys.len()];
        for (keys, exist) in texts(keys).chunks(MOST_KEYS).zip(exist.chunks_mut(MOST_KEYS)) {
            // SAFETY: the client is open, and both arrays have the length given.
            check(self.api, unsafe {
                self.api.yr_exist(self.client.get(), keys.as_ptr(), keys.len(), exist.as_mut_ptr())
            })?;
        }
        Ok(exist)
    }

    /// Restarts the time to live of all the keys that it can, and reports the first failure.
    pub(super) fn expire(&self, keys: &[String], ttl_seconds: u32) -> Outcome<()> {
        // SAFETY: the client is open, and the array has the length given.
        self.for_all(keys, |keys| unsafe {
            self.api.yr_expire(self.client.get(), keys.as_ptr(), keys.len(), ttl_seconds)
        })
    }

    /// Deletes all the keys that it can, and reports the first failure. A missing key is no error.
    pub(crate) fn delete(&self, keys: &[String]) -> Outcome<()> {
        // SAFETY: the client is open, and the array has the length given.
        self.for_all(keys, |keys| unsafe {
            self.api.yr_delete(self.client.get(), keys.as_ptr(), keys.len())
        })
    }

    /// Deletes a device client's offers.
    pub(crate) fn withdraw(&self, keys: &[String]) -> Outcome<()> {
        // SAFETY: the client is open, and the array has the length given.
        self.for_all(keys, |keys| unsafe {
            self.api.yr_device_delete(self.client.get(), keys.as_ptr(), keys.len())
        })
    }

    pub(super) fn set(&self, key: &str, value: &str, ttl_seconds: u32) -> Outcome<()> {
        // SAFETY: the client is open, and the texts outlive the call.
        check(self.api, unsafe {
            self.api.yr_set(self.client.get(), key.into(), value.into(), ttl_seconds)
        })
    }

    /// Sets `key` to `value` unless it exists, and says whether it now holds `value`. With a value
    /// that is the caller's alone, this is safe to repeat.
    pub(crate) fn claim(&self, key: &str, value: &str, ttl_seconds: u32) -> Outcome<bool> {
        let mut won = false;
        // SAFETY: the client is open, and the texts outlive the call.
        check(self.api, unsafe {
            self.api.yr_claim(self.client.get(), key.into(), value.into(), ttl_seconds, &mut won)
        })?;
        Ok(won)
    }

    fn for_all(&self, keys: &[String], call: impl Fn(&[yr_text]) -> yr_status) -> Outcome<()> {
        let mut outcome = Ok(());
        for keys in texts(keys).chunks(MOST_KEYS) {
            outcome = outcome.and(check(self.api, call(keys)));
        }
        outcome
    }

    fn adopt(
        self: &Arc<Self>,
        buffers: Vec<*mut yr_buffer>,
    ) -> impl Iterator<Item = Option<Buffer>> {
        buffers.into_iter().map(|buffer| {
            let buffer = NonNull::new(buffer)?.as_ptr();
            // SAFETY: the bridge has just handed this buffer over.
            let bytes = unsafe { self.api.yr_buffer_bytes(buffer) };
            let (data, length) = (BridgePtr(bytes.data.cast()), bytes.length);
            let (buffer, client) = (BridgePtr(buffer), Arc::clone(self));
            Some(Buffer { buffer, data, length, client, anchor: OnceLock::new() })
        })
    }
}

impl Drop for HostClient {
    fn drop(&mut self) {
        let (api, client) = (self.api, self.client.take());
        // SAFETY: this was the only pointer to the client, and its buffers are gone.
        close_in_background(move || unsafe { api.yr_close(client.get()) });
    }
}

/// A value in the store, which the worker keeps in place while this lives.
#[derive(Debug)]
pub(crate) struct Buffer {
    buffer: BridgePtr<yr_buffer>,
    data: BridgePtr<u8>,
    length: usize,
    client: Arc<HostClient>,
    /// Here, so that it lasts as long as any tensor that can write the memory.
    anchor: OnceLock<Arc<Anchor>>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer keeps the memory mapped, even after its worker's death. This crate
        // never writes a published value; `Client::get` says who else might.
        unsafe { slice::from_raw_parts(self.data.get(), self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only pointer to the buffer, and its client is still open.
        unsafe { self.client.api.yr_buffer_free(self.buffer.get()) }
    }
}

/// Room for a value, which no reader can see yet. It starts out with the bytes of earlier values.
#[derive(Debug)]
pub(crate) struct Unpublished(Arc<Buffer>);

impl Unpublished {
    /// # Safety
    /// Nobody else may learn the value's key while this lives.
    pub(super) unsafe fn of_unknown_key(value: Buffer) -> Self {
        Self(Arc::new(value))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.length
    }

    pub(crate) fn address(&self) -> usize {
        self.0.data.get().addr()
    }

    pub(crate) fn is_in_store(&self) -> bool {
        // SAFETY: the buffer is live.
        unsafe { self.0.client.api.yr_buffer_is_in_store(self.0.buffer.get()) }
    }

    pub(super) fn anchor(&self) -> &OnceLock<Arc<Anchor>> {
        &self.0.anchor
    }

    /// A writable tensor over this memory, which also keeps `pin` alive.
    ///
    /// # Safety
    /// While that tensor lives, nothing else may use the memory. Publishing lets the worker reuse
    /// it, so from then on the tensor may only be read, and only if `pin` holds a get of that
    /// memory.
    pub(crate) unsafe fn lend(
        &mut self,
        pin: impl Send + Sync + 'static,
    ) -> ascend_tensor::Result<Tensor> {
        let (data, owner) = (self.0.data.get(), (Arc::clone(&self.0), pin));
        // SAFETY: the owner keeps the memory mapped and writable. The rest is the caller's promise.
        unsafe { Tensor::from_raw_parts(data, DType::U8, &[self.len()], None, owner) }
    }
}

impl AsMut<[u8]> for Unpublished {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the memory is mapped and writable, and nobody else has it until it is published.
        unsafe { slice::from_raw_parts_mut(self.0.data.get(), self.0.length) }
    }
}
