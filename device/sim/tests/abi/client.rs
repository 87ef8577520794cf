//! A minimal C client. Every argument of CANN's fits a machine word, so all are passed as words.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::NonNull;

pub(crate) const I8: u32 = 0;
pub(crate) const I32: u32 = 2;
pub(crate) const F32: u32 = 4;
pub(crate) const U8: u32 = 7;
pub(crate) const SUM: u32 = 0;
pub(crate) const TO_DEVICE: u32 = 1;
pub(crate) const TO_HOST: u32 = 2;
pub(crate) const ON_DEVICE: u32 = 3;

/// Calls a function and gives its status.
macro_rules! c {
    ($name:ident($($argument:expr),*)) => {
        $crate::client::call(stringify!($name), &[$($argument as usize),*]) as i32
    };
}

/// Calls a function that must succeed.
macro_rules! ok {
    ($($call:tt)+) => {
        assert_eq!(c!($($call)+), 0, "{}", $crate::client::recent_error())
    };
}

/// Calls a function that must succeed, and gives what it wrote to `$out`.
macro_rules! get {
    ($out:ident => $($call:tt)+) => {{
        let mut value = 0_usize;
        let $out = &raw mut value;
        ok!($($call)+);
        value
    }};
}

/// Calls a function that must give `$code` and record misuse that mentions `$text`.
macro_rules! misused {
    ($code:expr, $text:expr, $($call:tt)+) => {{
        assert_eq!(c!($($call)+), $code, "{}", $crate::client::recent_error());
        $crate::client::assert_misuse($text);
    }};
}

/// Calls a function that must give `$code` and an error text that mentions `$text`.
macro_rules! fails {
    ($code:expr, $text:expr, $($call:tt)+) => {{
        let (code, text) = (c!($($call)+), $crate::client::recent_error());
        assert!(code == $code && text.contains($text), "{code}: {text}");
    }};
}

pub(crate) fn call(name: &str, arguments: &[usize]) -> usize {
    type W = usize;
    type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W) -> W;
    let address = ascend_sim::symbol(&CString::new(name).unwrap()).expect(name);
    let [a, b, c, d, e, f, g, h, i, j] = std::array::from_fn(|n| *arguments.get(n).unwrap_or(&0));
    // SAFETY: both C calling conventions ignore extra words, and the tests pass valid pointers.
    unsafe {
        std::mem::transmute::<NonNull<c_void>, Function>(address)(a, b, c, d, e, f, g, h, i, j)
    }
}

pub(crate) fn text(function: &str) -> String {
    let text = call(function, &[]) as *const c_char;
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the function gives null or a C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

pub(crate) fn recent_error() -> String {
    text("aclGetRecentErrMsg")
}

#[track_caller]
pub(crate) fn assert_misuse(text: &str) {
    let misuse = ascend_sim::take_misuse();
    assert!(misuse.len() == 1 && misuse[0].contains(text), "expected {text:?} in {misuse:?}");
}

pub(crate) fn new_stream() -> usize {
    get!(out => aclrtCreateStream(out))
}

pub(crate) fn allocate(bytes: usize) -> usize {
    get!(out => aclrtMalloc(out, bytes, 0))
}

pub(crate) fn upload<T: Copy>(values: &[T]) -> usize {
    let bytes = size_of_val(values);
    let buffer = allocate(bytes);
    ok!(aclrtMemcpy(buffer, bytes, values.as_ptr(), bytes, TO_DEVICE));
    buffer
}

pub(crate) fn download<T: Copy + Default>(buffer: usize, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    let bytes = count * size_of::<T>();
    ok!(aclrtMemcpy(values.as_mut_ptr(), bytes, buffer, bytes, TO_HOST));
    values
}
