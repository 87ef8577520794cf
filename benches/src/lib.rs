//! What the benchmarks share, with each other and with `ray-ascend bench`.

use ascend_tensor::Tensor;
pub use ray_ascend_cli::timing::{median, seconds};
use ray_ascend_cli::workload::{PAGE, mark};
pub use ray_ascend_cli::workload::{Workload, stamp};

/// Reads a byte of every page, and panics unless each is what [`stamp`] wrote.
pub fn read_pages(tensors: &[Tensor], run: usize) {
    for (index, tensor) in tensors.iter().enumerate() {
        let pages = tensor.as_bytes().unwrap().iter().step_by(PAGE);
        assert_eq!(pages.fold(0, |wrong, byte| wrong | byte ^ mark(run, index)), 0);
    }
}
