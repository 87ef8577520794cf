//! Transfers between two ranks.

use ascend_tensor::Tensor;
use hccl_sys::HcclSendRecvType;

use crate::buffer::Buffer;
use crate::plan::{Plan, RECV, SEND};
use crate::program::Function;
use crate::{Communicator, Error, Mode, Result};

/// One item of an [`exchange`](Communicator::exchange).
///
/// A tensor that is received into can be in no other item:
///
/// ```compile_fail,E0502
/// # use hccl::Transfer;
/// fn swap(communicator: &hccl::Communicator, mut tensor: ascend_tensor::Tensor) {
///     let _ = communicator.exchange([Transfer::Send(&tensor, 1), Transfer::Recv(&mut tensor, 1)]);
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Transfer<'a> {
    /// Sends the tensor to this rank.
    Send(&'a Tensor, usize),
    /// Overwrites the tensor with what this rank sends.
    Recv(&'a mut Tensor, usize),
}

fn add<'a>(
    plan: &mut Plan<'a, '_>,
    transfer: Transfer<'a>,
) -> Result<(HcclSendRecvType, Buffer, usize)> {
    let (direction, buffer, peer) = match transfer {
        Transfer::Send(tensor, peer) => {
            (SEND, plan.read(tensor)?, plan.member("destination", peer)?)
        }
        Transfer::Recv(tensor, peer) => (RECV, plan.write(tensor)?, plan.member("source", peer)?),
    };
    if let Some(description) = &mut plan.description {
        description.with_peer(plan.rank, peer, direction, buffer);
    }
    Ok((direction, buffer, peer))
}

fn single<'a>(plan: &mut Plan<'a, '_>, transfer: Transfer<'a>) -> Result<()> {
    let (direction, buffer, peer) = add(plan, transfer)?;
    if peer == plan.rank {
        return Err(Error::invalid(
            "a rank cannot send to or receive from itself: use `Tensor::copy_from`",
        ));
    }
    let function = match direction {
        SEND => Function::Send { to: peer },
        _ => Function::Recv { from: peer },
    };
    plan.call(function, buffer, buffer, buffer.len())
}

impl<M: Mode> Communicator<M> {
    /// Sends `tensor` to rank `to`, which must [`recv`](Self::recv) the same dtype and length.
    ///
    /// Nothing is buffered: the send ends only when it is received, and later operations wait
    /// behind it. Ranks that send to each other at once must use [`exchange`](Self::exchange).
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<M::Output> {
        self.run("send", move |plan| single(plan, Transfer::Send(tensor, to)))
    }

    /// Overwrites `tensor` with what rank `from` passes to [`send`](Self::send).
    pub fn recv(&self, tensor: &mut Tensor, from: usize) -> Result<M::Output> {
        self.run("recv", move |plan| single(plan, Transfer::Recv(tensor, from)))
    }

    /// Runs several transfers at once, so that ranks may send to each other.
    ///
    /// Each peer makes the matching transfers in an exchange of its own. Those between two ranks
    /// pair up in order, and a rank may be its own peer.
    pub fn exchange<'t>(
        &self,
        transfers: impl IntoIterator<Item = Transfer<'t>>,
    ) -> Result<M::Output> {
        self.run("exchange", move |plan| {
            for transfer in transfers {
                let (direction, buffer, peer) = add(plan, transfer)?;
                plan.batch(direction, buffer, peer)?;
            }
            let own = |direction| {
                let items = plan.program.transfers.iter().map(|(_, item)| item);
                let own = items.filter(|item| item.remoteRank as usize == plan.rank);
                own.filter(move |item| item.sendRecvType == direction)
                    .map(|item| (item.dataType, item.count))
            };
            if !own(SEND).eq(own(RECV)) {
                return Err(Error::invalid(
                    "this rank's sends to itself must match its receives from itself, in \
                     order, dtype and length",
                ));
            }
            plan.finish_batch()
        })
    }
}
