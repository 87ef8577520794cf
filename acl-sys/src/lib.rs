//! Raw bindings to ACL, the runtime of Huawei's CANN. Programs use `ascend-tensor` instead.
//!
//! Nothing is linked. [`Functions::resolve`] fills a table from a library that the caller has
//! opened, and a function that the library lacks returns [`MissingSymbol`] when it is called.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod bindings;
pub mod operators;

pub use bindings::*;
pub use sdk_loader::MissingSymbol;
