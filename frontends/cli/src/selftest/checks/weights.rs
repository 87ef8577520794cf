//! A small model from rank 0's NPU to rank 1's, with a cast, a slice and a transpose.

use std::collections::BTreeMap;

use anyhow::Result;
use ascend_tensor::{DType, Tensor, bf16};
use ray_ascend::weights::{
    Layout, Piece, PublishOptions, Publisher, PullOptions, Puller, ReceiveOptions, Route,
    RouteBytes, SendOptions,
};

use crate::selftest::rank::{PATIENCE, Rank, compare, noise};
use crate::selftest::report::Finding;
use crate::timing::seconds;

const COLUMNS: usize = 1024;
const NAMES: [&str; 3] = ["plain", "sliced", "transposed"];
const SLICE: std::ops::Range<usize> = 101..901;
/// From the best.
const ROUTES: [Route; 4] = [Route::Ipc, Route::Hccl, Route::Ring, Route::Store];

type Model = BTreeMap<&'static str, Tensor>;

struct Side {
    rows: usize,
    model: Model,
    publisher: Publisher,
    puller: Puller,
}

pub(super) fn send(rank: &Rank, route: Route) -> Result<Finding> {
    let (client, mut side) = (rank.client()?, Side::new(rank, &format!("by {route}"))?);
    let mut sending = SendOptions::new(0, 1, 1).cast(DType::BF16).job("selftest").wait(PATIENCE);
    for better in ROUTES.into_iter().take_while(|&one| one != route) {
        sending = sending.avoid(better);
    }
    let finding = side.two_rounds(rank, |Side { model, publisher, puller, .. }, version| {
        match rank.seat.rank {
            0 => publisher.send(client, version, &*model, &sending)?,
            _ => _ = puller.receive(client, model, &ReceiveOptions::new(0, 1).wait(PATIENCE))?,
        }
        Ok(())
    })?;
    let RouteBytes { ipc, hccl, ring, store, .. } = side.puller.stats().bytes_by_route;
    let mut taken = ROUTES.into_iter().zip([ipc, hccl, ring, store]).filter(|one| one.1 > 0);
    Ok(match taken.find(|one| one.0 != route) {
        Some((other, _)) => Finding::skipped(format!("the bytes came by {other}")),
        None => finding,
    })
}

pub(super) fn publish(rank: &Rank) -> Result<Finding> {
    let (client, mut side) = (rank.client()?, Side::new(rank, "published")?);
    let publishing = PublishOptions::new(0, 1).cast(DType::BF16).job("selftest");
    side.two_rounds(rank, |Side { model, publisher, puller, .. }, version| {
        match rank.seat.rank {
            0 => publisher.publish(client, version, &*model, &publishing)?,
            _ => _ = puller.pull(client, model, &PullOptions::new().version(version))?,
        }
        Ok(())
    })
}

impl Side {
    fn new(rank: &Rank, name: &str) -> Result<Self> {
        let (rows, mut layout) = (rank.bytes() / NAMES.len() / COLUMNS / 2, Layout::new());
        let whole = |name| Piece::of(name, [rows, COLUMNS]);
        layout.insert(NAMES[0], [rows, COLUMNS], [whole(NAMES[0])])?;
        layout.insert(NAMES[1], [rows, SLICE.len()], [whole(NAMES[1]).narrow(1, SLICE)])?;
        layout.insert(NAMES[2], [COLUMNS, rows], [whole(NAMES[2]).axes([1, 0])])?;
        let zeros = NAMES.into_iter().zip(layout.tensors()).map(|(name, local)| {
            Ok(match rank.seat.rank {
                0 => (name, rank.device.zeros(DType::F32, &[rows, COLUMNS])?),
                _ => (name, rank.device.zeros(DType::BF16, local.shape())?),
            })
        });
        let model = zeros.collect::<Result<_>>()?;
        let (publisher, puller) = (Publisher::new(name, Layout::new()), Puller::new(name, layout));
        Ok(Self { rows, model, publisher, puller })
    }

    fn two_rounds(
        &mut self,
        rank: &Rank,
        sync: impl Fn(&mut Self, u64) -> Result<()>,
    ) -> Result<Finding> {
        let (mut finding, rows) = (Finding::passed(), self.rows);
        for version in 1..=2 {
            let values = [0, 1, 2].map(|place| floats(3 * version + place, rows * COLUMNS));
            if rank.seat.rank == 0 {
                for (tensor, values) in self.model.values_mut().zip(&values) {
                    tensor.copy_from(&Tensor::from_slice(values, &[rows, COLUMNS])?)?;
                }
            }
            rank.meet()?;
            let time = seconds(|| sync(self, version as u64))?;
            if rank.seat.rank == 1 {
                for ((name, tensor), values) in self.model.iter().zip(&values) {
                    compare(name, tensor, &as_held(name, values, rows))?;
                }
                finding = Finding::moved(self.model.values().map(Tensor::byte_len).sum(), time);
            }
        }
        rank.meet()?;
        Ok(finding)
    }
}

fn floats(seed: usize, count: usize) -> Vec<f32> {
    let float = |&bytes| i32::from_le_bytes(bytes) as f32 / 65536.0;
    noise(seed, 4 * count).as_chunks().0.iter().map(float).collect()
}

/// The worker's bytes, worked out one by one.
fn as_held(name: &str, values: &[f32], rows: usize) -> Vec<u8> {
    let (count, source): (_, &dyn Fn(usize) -> usize) = match name {
        "sliced" => {
            (rows * SLICE.len(), &|at| at / SLICE.len() * COLUMNS + at % SLICE.len() + SLICE.start)
        }
        "transposed" => (values.len(), &|at| at % rows * COLUMNS + at / rows),
        _ => (values.len(), &|at| at),
    };
    (0..count).flat_map(|at| bf16::from_f32(values[source(at)]).to_le_bytes()).collect()
}
