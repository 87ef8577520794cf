//! `ray_ascend._core`, the native half of the Python package. `_core.pyi` lists what it offers.
//!
//! It is private to the package. The Python half knows Ray and the tensor libraries' special cases,
//! and calls this with plain, contiguous tensors.

mod communicator;
mod error;
mod export;
mod import;
mod intake;
mod layout;
mod plain;
mod store;
mod waiting;
mod weights;
mod worker;

#[pyo3::pymodule]
mod _core {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        communicator::{Communicator, Meeting},
        export::Received,
        import::Batch,
        intake::{Intake, Step},
        layout::{Layout, Piece},
        store::{Client, Owner},
        waiting::Cancellation,
        weights::{Prefetch, Publishing, Pulling, Sending, Weights},
        worker::Worker,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const COMMIT: &str = env!("RAY_ASCEND_COMMIT");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let entries = module.py().import("sys")?.getattr("path")?.try_iter()?;
        sdk_loader::set_active_search_path(entries.flat_map(|entry| entry?.extract()).collect());
        sdk_loader::carry(&include!(concat!(env!("OUT_DIR"), "/carried.rs")));
        deadline::log::by(crate::waiting::log);
        Ok(())
    }

    #[pyfunction]
    fn before_fork() {
        ray_ascend::yr::hooks::copy_lent_pages();
    }

    #[pyfunction]
    fn run_command(py: Python<'_>, python: OsString, arguments: Vec<OsString>) -> u8 {
        py.detach(|| ray_ascend_cli::run_for_python(python, arguments))
    }
}
