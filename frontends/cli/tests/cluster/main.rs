//! The commands that get a cluster's accelerators recognised.

mod doctor;
mod kuberay;
mod resources;
mod support;
