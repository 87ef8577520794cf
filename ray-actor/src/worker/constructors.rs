//! The static constructors that glibc runs before `main`, from each loaded file's `.init_array`.

use std::ffi::{c_char, c_int, c_void};
use std::{ptr, slice};

/// It takes `argc`, `argv` and `envp`.
pub(super) type Constructor =
    unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);

// The tags of a file's dynamic section.
const DT_NULL: usize = 0;
const DT_INIT_ARRAY: usize = 25;
const DT_INIT_ARRAYSZ: usize = 27;

/// The entries that follow `own` in its array.
///
/// The linker's `__init_array_end` would not do, since GNU ld leaves it out of a shared library.
pub(super) fn after(own: &'static Constructor) -> &'static [Constructor] {
    let mut arrays: Vec<&[Constructor]> = Vec::new();
    // SAFETY: `add_array` expects this list.
    unsafe { libc::dl_iterate_phdr(Some(add_array), (&raw mut arrays).cast()) };
    let rest = |array: &'static [Constructor]| {
        Some(&array[array.iter().position(|entry| ptr::eq(entry, own))? + 1..])
    };
    arrays.into_iter().find_map(rest).unwrap_or_default()
}

unsafe extern "C" fn add_array(file: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
    // SAFETY: glibc describes a loaded file. Its dynamic section is pairs of a tag and a value, up
    // to `DT_NULL`, and both addresses count from the file's base.
    unsafe {
        let base = (*file).dlpi_addr as usize;
        let headers = slice::from_raw_parts((*file).dlpi_phdr, (*file).dlpi_phnum.into());
        let Some(dynamic) = headers.iter().find(|one| one.p_type == libc::PT_DYNAMIC) else {
            return 0;
        };
        let pairs = base.wrapping_add(dynamic.p_vaddr as usize) as *const [usize; 2];
        let pairs = (0..).map(|index| *pairs.add(index)).take_while(|pair| pair[0] != DT_NULL);
        let value = |tag| pairs.clone().find(|pair| pair[0] == tag).map(|pair| pair[1]);
        if let Some((start, bytes)) = value(DT_INIT_ARRAY).zip(value(DT_INIT_ARRAYSZ)) {
            let start = base.wrapping_add(start) as *const Constructor;
            let array = slice::from_raw_parts(start, bytes / size_of::<Constructor>());
            (*to.cast::<Vec<&[Constructor]>>()).push(array);
        }
    }
    0
}
