//! Tests of the public API.

mod host;
