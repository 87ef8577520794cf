//! The operations. Each checks its arguments and describes its calls to a
//! [`Plan`](crate::plan::Plan).

mod fused;
mod movement;
mod reduction;
mod transfer;
mod uneven;

pub use transfer::Transfer;

use crate::{Error, Result};

/// The tensor that only the root has.
fn on_root<T>(role: &str, tensor: Option<T>) -> Result<T> {
    tensor
        .ok_or_else(|| Error::invalid(format!("this rank is the root, so it must pass the {role}")))
}

fn check_list_length(role: &str, length: usize, world_size: usize) -> Result<()> {
    if length == world_size {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "there are {length} {role}, but there must be {world_size}: one for each rank"
    )))
}
