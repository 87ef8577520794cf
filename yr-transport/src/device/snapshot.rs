//! A put's copy of its tensors on their own device.

use ascend_tensor::{Device, Tensor, ipc};

use super::buffered::{Placed, within};
use super::stream::CopyStream;
use crate::Result;
use crate::format::packed::Table;
use crate::store::Connection;

pub(super) struct Snapshot {
    /// One allocation, so that one key exports it.
    pub(super) whole: Tensor,
    /// Views of it, end to end: every segment but the table's.
    pub(super) segments: Vec<Tensor>,
}

impl Snapshot {
    /// `layout` starts with the encoded table.
    pub(super) fn take(
        connection: &Connection,
        device: Device,
        table: &Table,
        layout: &[Placed],
    ) -> Result<Self> {
        let (first, bytes) = (table.segments[0], table.payload_bytes());
        let mut whole = ipc::allocate(device, bytes)?;
        let stream = CopyStream::new(device, connection.deadline)?;
        stream.gather(&mut whole, within(layout, first..first + bytes).1)?;
        stream.finish()?;

        let (mut segments, mut start) = (Vec::new(), 0);
        for &size in &table.segments[1..] {
            segments.push(whole.slice(start..start + size)?);
            start += size;
        }
        Ok(Self { whole, segments })
    }
}
