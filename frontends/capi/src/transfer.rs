//! Transfers between two ranks.

use hccl::Transfer;

use crate::arguments::array;
use crate::group::{ray_ascend_group, ray_ascend_stream, run};
use crate::status::ray_ascend_status;
use crate::tensor::{Target, ray_ascend_tensor, read, read_all, write_all};

/// A tensor, and the rank that it goes to or comes from.
#[repr(C)]
pub struct ray_ascend_transfer<'a> {
    tensor: Target<'a>,
    peer: usize,
}

/// Sends a tensor. Nothing is buffered, so ranks that send to each other need an exchange.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_send(
    group: Option<&ray_ascend_group>,
    tensor: Option<&ray_ascend_tensor>,
    peer: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| Ok(group.send(&*read("tensor", tensor)?, peer)?))
}

/// Overwrites a tensor with what `peer` sends.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_recv(
    group: Option<&ray_ascend_group>,
    tensor: Target,
    peer: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| Ok(group.recv(&mut *tensor.write("tensor")?, peer)?))
}

/// Runs sends and receives at once. They pair up, in order, with those of each peer's exchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_exchange(
    group: Option<&ray_ascend_group>,
    sends: *const ray_ascend_transfer,
    send_count: usize,
    receives: *const ray_ascend_transfer,
    receive_count: usize,
    stream: ray_ascend_stream,
) -> ray_ascend_status {
    run(group, stream, |group| {
        // SAFETY: C's promise about arrays.
        let (sends, receives) = unsafe {
            (array("sends", sends, send_count)?, array("receives", receives, receive_count)?)
        };
        let inputs = read_all("sends", sends.iter().map(|send| &send.tensor))?;
        let mut outputs = write_all("receives", receives.iter().map(|receive| &receive.tensor))?;
        let sends = inputs.iter().zip(sends).map(|(input, send)| Transfer::Send(input, send.peer));
        let receives = outputs
            .iter_mut()
            .zip(receives)
            .map(|(output, receive)| Transfer::Recv(output, receive.peer));
        Ok(group.exchange(sends.chain(receives))?)
    })
}
