//! Everything native is opened at run time, so that `cargo build` needs no SDK.
//!
//! An [`Sdk`] is found or installed, a [`Bridge`] to it is compiled once and cached, the result is
//! opened as a [`Library`], and a [`function_table!`] resolves its functions.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

pub mod devices;

mod bridge;
mod carried;
mod environment;
mod error;
mod home;
mod library;
mod process;
mod python;
mod sdk;
mod table;

pub use bridge::{Bridge, compiler_version};
pub use carried::{Carried, carry};
pub use environment::{is_true, memory_limit, set_variable, variable};
pub use error::{Error, MissingSymbol, Result};
pub use home::home;
pub use library::{Library, Symbol};
pub use python::{PythonEnv, Wheels, active_search_path, set_active_search_path};
pub use sdk::{Installed, Sdk};

/// Told each line of progress while something is installed.
pub type Progress<'a> = &'a dyn Fn(&str);
