use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, ptr};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// A variable's trimmed value. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Whether a variable is `1`, or `true` in any case. That is how Ray reads its switches.
pub fn is_true(name: &str) -> bool {
    env::var(name).is_ok_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
}

/// The bytes of the machine's memory, or the container's limit if that is less.
pub fn memory_limit() -> u64 {
    let first_number = |file| {
        let text = fs::read_to_string(file).ok()?;
        text.split_whitespace().find_map(|word| word.parse::<u64>().ok())
    };
    let machine = first_number("/proc/meminfo").map_or(u64::MAX, |kib| kib << 10);
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    limits.into_iter().filter_map(first_number).fold(machine, u64::min)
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
