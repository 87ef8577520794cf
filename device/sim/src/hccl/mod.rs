//! Simulated HCCL. Ranks talk over Unix sockets, one for each pair.

pub(crate) mod collective;
pub(crate) mod communicator;
pub(crate) mod config;
mod dtype;
mod exchange;
mod expansion;
pub(crate) mod init;
pub(crate) mod launch;
mod link;
pub(crate) mod meeting;
pub(crate) mod point_to_point;
pub(crate) mod ports;
mod rank_table;
mod reduction;
pub(crate) mod socket;
pub(crate) mod uneven;
