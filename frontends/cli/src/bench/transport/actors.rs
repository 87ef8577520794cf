//! The two ends of a timed transfer.

use std::mem;
use std::net::SocketAddr;

use anyhow::Result;
use ray_ascend::yr::Draft;
use ray_ascend::{DType, Tensor, Tensors, actor, store_client};

use super::yardstick::{Yardstick, page_sum};
use crate::bench::memory::Gauge;
use crate::workload::{PAGE, Workload, mark, stamp};

/// A producer or a consumer.
pub(super) struct Party {
    workload: Workload,
    /// A producer's own, unless it writes in place. A consumer keeps those that it got, so that
    /// their release falls outside the span.
    tensors: Vec<Tensor>,
    page_sums: Vec<usize>,
    draft: Option<Draft>,
    memory: Gauge,
    yardstick: Yardstick,
}

#[actor]
impl Party {
    pub(super) fn new(workload: Workload, has_own_tensors: bool) -> Result<Self> {
        let memory = Gauge::new()?;
        store_client()?;
        let tensors = if has_own_tensors { workload.tensors()? } else { Vec::new() };
        let (page_sums, draft, yardstick) = Default::default();
        Ok(Self { workload, tensors, page_sums, draft, memory, yardstick })
    }

    pub(super) fn stamp(&mut self, run: usize) -> Result<()> {
        let Workload { count, bytes } = self.workload;
        let mut tensors = &mut self.tensors[..];
        if tensors.is_empty() {
            let layout = (0..count).map(|index| (index.to_string(), DType::U8, [bytes]));
            tensors = self.draft.insert(store_client()?.allocate(layout)?).tensors_mut();
        }
        stamp(tensors, run)
    }

    pub(super) fn produce(&mut self) -> Result<Tensors> {
        Ok(self.draft.take().map_or_else(|| Tensors::new(&self.tensors), Tensors::publish)?)
    }

    pub(super) fn time_memcpy(&mut self, run: usize) -> f64 {
        self.yardstick.time_memcpy(self.workload.total(), mark(run, 0))
    }

    pub(super) fn listen(&mut self) -> Result<SocketAddr> {
        self.yardstick.listen()
    }

    pub(super) fn send_by_tcp(&mut self) -> Result<()> {
        self.yardstick.send()
    }

    pub(super) fn bytes_put(&self) -> Result<u64> {
        Ok(store_client()?.stats().bytes_put)
    }

    pub(super) fn consume(&mut self, tensors: Tensors) -> Result<()> {
        self.tensors = tensors.into_vec();
        for tensor in &self.tensors {
            self.page_sums.push(page_sum(tensor.as_bytes()?));
        }
        Ok(())
    }

    pub(super) fn connect(&mut self, sender: SocketAddr) -> Result<()> {
        self.yardstick.connect(sender)
    }

    pub(super) fn time_tcp(&mut self) -> Result<f64> {
        self.yardstick.time_receiving(self.workload.total())
    }

    /// Checks what was read inside the span, and then every byte.
    pub(super) fn check_and_release(&mut self, run: usize) -> Result<bool> {
        let workload = self.workload;
        let (tensors, sums) = (mem::take(&mut self.tensors), self.page_sums.drain(..));
        let marks = (0..workload.count).map(|index| mark(run, index));
        let expected = marks.clone().map(|mark| usize::from(mark) * workload.bytes.div_ceil(PAGE));
        let mut correct = sums.eq(expected) && tensors.len() == workload.count;
        for (tensor, mark) in tensors.iter().zip(marks) {
            let page = [mark; PAGE];
            correct &= tensor.byte_len() == workload.bytes
                && tensor.as_bytes()?.chunks(PAGE).all(|bytes| page.starts_with(bytes));
        }
        Ok(correct)
    }

    pub(super) fn watch_memory(&mut self) -> Result<()> {
        self.yardstick = Yardstick::default();
        self.memory.watch()
    }

    pub(super) fn extra_memory(&mut self) -> Result<usize> {
        Ok(self.memory.growth()?.saturating_sub(self.tensors.len() * self.workload.bytes))
    }
}
