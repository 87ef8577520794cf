//! What the benchmarks share.

use std::fmt;

use ascend_tensor::{DType, Tensor};

/// A reader takes one byte in every this many, whatever the machine's page size.
const PAGE: usize = 4096;

/// So many tensors of so many bytes each.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The number of tensors.
    pub count: usize,
    /// The size of each.
    pub bytes: usize,
}

impl Workload {
    /// Python ray-ascend's headline, one large tensor, and one small one.
    pub const ALL: [Self; 3] = [
        Self { count: 9216, bytes: 32 << 10 },
        Self { count: 1, bytes: 256 << 20 },
        Self { count: 1, bytes: 4 << 10 },
    ];

    /// The size of all the tensors.
    pub fn total(self) -> usize {
        self.count * self.bytes
    }

    /// The tensors, each with an allocation of its own.
    pub fn tensors(self) -> Vec<Tensor> {
        (0..self.count).map(|_| Tensor::zeros(DType::U8, &[self.bytes]).unwrap()).collect()
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shift, unit) = if self.bytes >= 1 << 20 { (20, "MiB") } else { (10, "KiB") };
        write!(formatter, "{}x{}{unit}", self.count, self.bytes >> shift)
    }
}

/// Gives each tensor of each run its own contents, so that stale data is noticed.
pub fn stamp(tensors: &mut [Tensor], run: usize) {
    for (index, tensor) in tensors.iter_mut().enumerate() {
        tensor.as_bytes_mut().unwrap().fill(mark(run, index));
    }
}

/// Reads a byte of every page, and panics unless each is what [`stamp`] wrote.
pub fn read_pages(tensors: &[Tensor], run: usize) {
    for (index, tensor) in tensors.iter().enumerate() {
        let pages = tensor.as_bytes().unwrap().iter().step_by(PAGE);
        assert_eq!(pages.fold(0, |wrong, byte| wrong | byte ^ mark(run, index)), 0);
    }
}

fn mark(run: usize, index: usize) -> u8 {
    1 + ((run + index) % 255) as u8
}
