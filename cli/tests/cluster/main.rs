//! The commands that get a cluster's accelerators recognised.

mod resources;
mod support;
