//! What a trainer and a worker say on their link. Nothing here is stored, so it may change.

use std::time::Duration;

use ascend_tensor::DType;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Handle;

use super::routes::{Opened, Opening, Route};
use super::slots::Wish;
use crate::copy::Job;
use crate::description::Description;
use crate::{Error, ErrorKind};

/// What all the trainers of a call share, and no other call has. A driver numbers its calls, so that a
/// worker can choose between two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(u64, Uuid);

impl Ticket {
    /// A new one that is higher than this.
    pub fn next(self) -> Self {
        Self(self.0 + 1, Uuid::new_v4())
    }
}

/// A trainer's first message.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) token: Uuid,
    pub(super) call: Ticket,
    /// A call that has failed before it began has no offer.
    pub(super) offer: Result<Offer, Failure>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    /// The same in all the calls of one sender.
    pub(super) sender: Uuid,
    pub(super) version: u64,
    pub(super) rank: usize,
    pub(super) trainers: usize,
    pub(super) workers: usize,
    /// Of its description.
    pub(super) fingerprint: u64,
    pub(super) cast: Option<DType>,
    /// The physical id of its NPU.
    pub(super) npu: Option<u32>,
    /// Those that it allows, from the best.
    pub(super) routes: Vec<Route>,
    /// The hash of the order that it has from this worker.
    pub(super) order: Option<u64>,
}

/// What a worker wants of one trainer in each call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) wishes: Vec<Wish>,
    /// The trainer's share of both sides of each [tie](crate::equality::Tie).
    pub(super) ties: Vec<[Vec<Job>; 2]>,
}

/// From a worker.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Describe,
    /// With its hash. It gets no reply.
    Order(u64, Order),
    CompareTies,
    /// It has nothing to refuse, and bears this much silence. This gets no reply, but holds the next
    /// up at the gate.
    Accept(Duration),
    Open(Opening),
    /// Asks for a slot, and frees the memory of the one that was a route's depth before it.
    Fill(usize),
    Confirm,
    /// It is still taking other trainers' bytes. This gets no reply.
    Busy,
    Received,
    Failed(Failure),
}

/// From a trainer.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Description(Description),
    /// For each tie, its share of the difference between the sides.
    Differences(Vec<u64>),
    Opened(Opened),
    /// By the store, with the slot's object.
    Filled(Option<Handle>),
    /// The route has failed, and another may be opened.
    Broken(Failure),
    Confirmed,
    Failed(Failure),
}

/// An error on its way to another process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure(ErrorKind, String);

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self(error.kind(), error.to_string())
    }
}

impl From<Failure> for Error {
    fn from(Failure(kind, message): Failure) -> Self {
        kind.because(message)
    }
}

impl Failure {
    /// As an error of the process that it came from.
    pub(super) fn of(self, who: &str) -> Error {
        self.0.because(format!("{who} failed: {}", self.1))
    }
}
