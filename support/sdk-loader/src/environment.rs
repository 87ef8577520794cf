use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, mem, ptr};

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
/// It is ignored if the name is empty or has a `=`, or if either has a NUL.
///
/// Unlike `setenv`, this frees nothing and changes nothing in place, so threads that read the
/// environment meanwhile see the old one or the new one. Each call leaks a small table.
///
/// It reads the environment as `getenv` does. So like that, it must not overlap a `setenv`, or a
/// `Command::exec` with variables of its own that fails.
pub fn set_variable(name: &str, value: &str) {
    let Ok(entry) = CString::new(format!("{name}={value}")) else { return };
    if name.is_empty() || name.contains('=') {
        return;
    }
    let (prefix, entry) = (format!("{name}="), entry.into_raw());

    // SAFETY: `environ` is an aligned pointer that lives for good. Others read it with one plain
    // load, which gives either table, and then only through that pointer.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let mut table = Vec::new();
    // If the table has been replaced meanwhile, the old one's strings may be gone, so start again.
    let _ = current.fetch_update(Ordering::Release, Ordering::Acquire, |mut next| {
        table.clear();
        // SAFETY: the table is null, or holds C strings and ends in a null. Whoever changes or
        // frees it must see to it that no other thread reads the environment.
        unsafe {
            while !next.is_null() && !(*next).is_null() {
                if !CStr::from_ptr(*next).to_bytes().starts_with(prefix.as_bytes()) {
                    table.push(*next);
                }
                next = next.add(1);
            }
        }
        table.extend([entry, ptr::null_mut()]);
        Some(table.as_mut_ptr())
    });
    mem::forget(table);
}
