//! The commands that get a cluster's accelerators recognised.

mod check;
mod doctor;
mod forms;
mod generate;
mod judges;
mod resources;
mod support;
