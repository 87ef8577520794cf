//! The inner loops, each in portable Rust and as it runs on this processor, for `ray-ascend bench`.

use ascend_tensor::cpu::Kernel;

use crate::part::scan::{self, LINE};

/// Reads the first slice, and writes some of the second, which has the same length.
pub type Loop = fn(&[u8], &mut [u8]);

/// Each routine's name, its portable loop, and the loop that is used.
pub const ROUTINES: [(&str, Loop, Loop); 4] = [
    ("copy", |from, to| to.copy_from_slice(from), |from, to| run(Kernel::Copy(4), from, to)),
    (
        "cast to bfloat16",
        |from, to| Kernel::ToBfloat16.convert(from, to),
        |from, to| run(Kernel::ToBfloat16, from, to),
    ),
    (
        "cast to float16",
        |from, to| Kernel::ToFloat16.convert(from, to),
        |from, to| run(Kernel::ToFloat16, from, to),
    ),
    (
        "delta scan",
        |from, to| scan_halves(from, to, scan::by_scalars),
        |from, to| scan_halves(from, to, scan::differing_words),
    ),
];

fn run(kernel: Kernel, from: &[u8], to: &mut [u8]) {
    kernel.stream(to, [(from, 0)].into_iter());
}

/// Compares the two halves of `from`.
fn scan_halves(from: &[u8], to: &mut [u8], scan: impl Fn(&[u8; LINE], &[u8; LINE]) -> u32) {
    let (old, new) = from.split_at(from.len() / 2);
    let lines = old.as_chunks().0.iter().zip(new.as_chunks().0);
    for (to, (old, new)) in to.as_chunks_mut().0.iter_mut().zip(lines) {
        *to = scan(old, new).to_ne_bytes();
    }
}
