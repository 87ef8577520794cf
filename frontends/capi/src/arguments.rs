//! Reading C's arguments, and writing its results.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::time::Duration;
use std::{mem, slice};

use crate::status::{Error, RAY_ASCEND_ERROR_UNSUPPORTED, Result, guard, ray_ascend_status};

/// No struct will grow to this, so a larger `size` was never set.
const MAX_STRUCT_BYTES: usize = 4096;

pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("`{name}` is NULL: pass a valid pointer")))
}

/// Runs the body of an exported function that gives C a new value to free.
pub(crate) fn create<T>(
    out: Option<&mut *mut T>,
    make: impl FnOnce() -> Result<T>,
) -> ray_ascend_status {
    guard(|| {
        let out = required("out", out)?;
        *out = ptr::null_mut();
        *out = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Runs the body of an exported function that gives C one value.
pub(crate) fn answer<T>(
    out: Option<&mut T>,
    find: impl FnOnce() -> Result<T>,
) -> ray_ascend_status {
    guard(|| {
        let out = required("out", out)?;
        *out = find()?;
        Ok(())
    })
}

/// A `const char *` from C: null, or a string that lasts for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    pub(crate) fn optional(self, name: &str) -> Result<Option<&'a str>> {
        // SAFETY: only C makes one of these, and promises that it is null or a string.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        let not_text = |_| Error::invalid(format!("`{name}` is not UTF-8: re-encode it"));
        text.map(CStr::to_str).transpose().map_err(not_text)
    }

    pub(crate) fn required(self, name: &str) -> Result<&'a str> {
        required(name, self.optional(name)?)
    }
}

/// # Safety
/// `first` is null, or points to `length` values that last for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, length: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { checked_array(name, first.cast_mut(), length)?.as_ref() })
}

/// # Safety
/// As for [`array`], and nothing else uses the values meanwhile.
pub(crate) unsafe fn array_mut<'a, T>(
    name: &str,
    first: *mut T,
    length: usize,
) -> Result<&'a mut [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { checked_array(name, first, length)?.as_mut() })
}

fn checked_array<T>(name: &str, first: *mut T, length: usize) -> Result<NonNull<[T]>> {
    if length > isize::MAX.cast_unsigned() / size_of::<T>() {
        return Err(Error::invalid(format!(
            "`{name}` cannot have {length} entries: check the length"
        )));
    }
    let first =
        if length == 0 { NonNull::dangling() } else { required(name, NonNull::new(first))? };
    Ok(NonNull::slice_from_raw_parts(first, length))
}

/// # Safety
/// As for [`array`].
pub(crate) unsafe fn read_numbers(
    name: &str,
    first: *const i64,
    count: usize,
) -> Result<Vec<usize>> {
    // SAFETY: the caller's promise.
    unsigned(name, unsafe { array(name, first, count) }?)
}

pub(crate) fn unsigned(name: &str, given: &[i64]) -> Result<Vec<usize>> {
    let numbers = given.iter().map(|&number| usize::try_from(number).ok()).collect::<Option<_>>();
    numbers.ok_or_else(|| Error::invalid(format!("`{name}` is {given:?}: give no negative number")))
}

/// A duration where 0 stands for the default.
pub(crate) fn milliseconds(count: u64) -> Option<Duration> {
    (count > 0).then(|| Duration::from_millis(count))
}

/// A struct that later versions may lengthen.
///
/// # Safety
/// It starts with a `size: usize`, has no padding, and any bytes are a value of it.
pub(crate) unsafe trait Extensible: Sized {
    /// Its size in the first release, which is the least that a caller can have.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `given` points to a struct's `size`.
unsafe fn size_given<T: Extensible>(name: &str, given: *const T) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = unsafe { given.cast::<usize>().read() };
    if (T::FIRST_SIZE..=MAX_STRUCT_BYTES).contains(&size) {
        return Ok(size);
    }
    Err(Error::invalid(format!("`{name}->size` is {size}: set it to the struct's `sizeof`")))
}

/// Reads options from a header of any version. Those that it lacks are zero.
///
/// # Safety
/// `given` is null, or points to as many bytes as its `size` says.
pub(crate) unsafe fn read_options<T: Extensible>(given: *const T) -> Result<T> {
    // SAFETY: any bytes are a `T`.
    let mut options: T = unsafe { mem::zeroed() };
    if given.is_null() {
        return Ok(options);
    }
    // SAFETY: the caller's promise.
    let bytes = unsafe { slice::from_raw_parts(given.cast::<u8>(), size_given("options", given)?) };
    let (known, later) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if later.iter().any(|&byte| byte != 0) {
        let text = "an option is set that this library is too old for: upgrade it, or zero that";
        return Err(Error::new(RAY_ASCEND_ERROR_UNSUPPORTED, text));
    }
    // SAFETY: `known` fits in a `T`, and any bytes are one.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut options).cast(), known.len()) };
    Ok(options)
}

/// Runs the body of an exported function that fills a struct. Its `size` is kept, and the fields
/// of later versions are zeroed.
///
/// # Safety
/// `out` is null, or points to as many bytes as its `size` says.
pub(crate) unsafe fn describe<T: Extensible>(
    out: *mut T,
    find: impl FnOnce() -> Result<T>,
) -> ray_ascend_status {
    guard(|| {
        required("out", NonNull::new(out))?;
        // SAFETY: the caller's promise.
        let size = unsafe { size_given("out", out) }?;
        let found = find()?;
        // SAFETY: `out` has `size` bytes, the first of which are the size itself.
        unsafe {
            out.cast::<u8>().write_bytes(0, size);
            out.cast::<u8>().copy_from((&raw const found).cast(), size.min(size_of::<T>()));
            out.cast::<usize>().write(size);
        }
        Ok(())
    })
}
