use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Sets a variable of this process, for an SDK that takes a setting in no other way.
/// A name or value with a NUL in it is ignored.
///
/// Unlike `setenv`, this frees nothing and changes nothing in place, so threads that read the
/// environment meanwhile see the old one or the new one. Each call leaks a small table.
pub fn set_variable(name: &str, value: &str) {
    static WRITER: Mutex<()> = Mutex::new(());
    let Ok(entry) = CString::new(format!("{name}={value}")) else { return };
    let prefix = &entry.as_bytes()[..=name.len()];
    let _writer = WRITER.lock();

    // SAFETY: `environ` is an aligned pointer that lives for good.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut table = Vec::new();
    let mut next = current.load(Ordering::Acquire);
    // SAFETY: the table is null, or holds C strings and ends in a null. Whoever changes it in
    // place, by `setenv`, has promised that no other thread reads it.
    unsafe {
        while !next.is_null() && !(*next).is_null() {
            if !CStr::from_ptr(*next).to_bytes().starts_with(prefix) {
                table.push(*next);
            }
            next = next.add(1);
        }
    }
    table.extend([entry.into_raw(), ptr::null_mut()]);
    current.store(table.leak().as_mut_ptr(), Ordering::Release);
}
