//! Pointer arguments. Only C callers make these values, and so vouch for them as CANN's headers
//! require: null, or valid for the documented length until the call returns.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Result, acl};

/// An opaque handle. It is never reused and points at nothing.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub(crate) struct OpaqueId(usize);

impl OpaqueId {
    pub(crate) const NULL: Self = Self(0);
    const FIRST: usize = 1 << 54;

    pub(crate) fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(OpaqueId::FIRST);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }
}

impl fmt::Display for OpaqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Where a result goes.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// For calls that must fail before they have an effect.
    pub(crate) fn check(&self) -> Result {
        require!(!self.is_null(), acl::NULL_POINTER, "an output pointer is null");
        Ok(())
    }

    pub(crate) fn set(&self, value: T) -> Result {
        self.set_all(&[value])
    }

    pub(crate) fn set_all(&self, values: &[T]) -> Result {
        self.check()?;
        let bytes = size_of_val(values);
        // SAFETY: the caller vouches for the room. A bytewise copy needs no alignment.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), bytes) };
        Ok(())
    }
}

impl Out<u8> {
    /// Writes as much of `text` as fits, and a terminator.
    pub(crate) fn set_text(&self, text: &str, capacity: usize) -> Result {
        require!(capacity > 0, acl::BAD_PARAMETER, "the text buffer is empty");
        self.set_all(&text.bytes().take(capacity - 1).chain([0]).collect::<Vec<_>>())
    }
}

/// A value or an array on the host.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub(crate) fn get(self) -> Result<T> {
        self.field(0)
    }

    /// The field that lies `offset` bytes into the value.
    pub(crate) fn field<F: Copy>(self, offset: usize) -> Result<F> {
        require!(!self.is_null(), acl::NULL_POINTER, "an input pointer is null");
        require!(
            !crate::acl::memory::is_device_address(self.0.addr()),
            acl::BAD_PARAMETER,
            "{:p} is on a device, but this argument must be on the host",
            self.0
        );
        // SAFETY: the caller vouches for the memory, and all our field types are plain numbers.
        Ok(unsafe { self.0.byte_add(offset).cast::<F>().read_unaligned() })
    }

    pub(crate) fn to_vec(self, len: usize) -> Result<Vec<T>> {
        (0..len).map(|index| self.field(index * size_of::<T>())).collect()
    }
}

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub(crate) fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub(crate) fn get(self) -> Result<String> {
        require!(!self.is_null(), acl::NULL_POINTER, "a string argument is null");
        // SAFETY: the caller vouches for the terminator.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}
