//! The commands that get a cluster's accelerators recognised.

mod doctor;
mod judges;
mod kuberay;
mod resources;
mod support;
