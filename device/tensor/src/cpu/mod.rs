//! Copies and casts in host memory, as fast as that memory allows.
//!
//! A [`Kernel`] is one thread's loop, and [`in_parallel`] shares out the pieces of a large job.

mod kernel;
mod threads;

pub use kernel::Kernel;
pub use threads::{TASK_BYTES, in_parallel, threads, try_in_parallel};

/// The size of the kernel's pages, in bytes.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}
