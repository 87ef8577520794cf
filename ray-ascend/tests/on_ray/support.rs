use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use ray_ascend::collective::{self, GroupOptions, Membership};
use ray_ascend::ray::{Config, Error, ObjectRef, Ray, Value};
use ray_ascend::{DType, ReduceOp, Store, Tensor, Tensors, Weights, actor, remote};
use testkit::PATIENCE;

/// One cluster and store for all the tests. They end with the process.
pub(crate) fn ray() -> &'static Ray {
    static JOB: LazyLock<(Ray, Store)> = LazyLock::new(|| {
        let config = Config::new().address("local").default_env("RAY_ASCEND_SIM", "64");
        let ray = config.local_resource("NPU", 64.0).local_resource("DCU", 2.0).init().unwrap();
        let store = Store::start(&ray).unwrap();
        (ray, store)
    });
    &JOB.0
}

pub(crate) fn on_npus<const N: usize>() -> [PeerHandle; N] {
    [(); N].map(|()| Peer::remote().resource("NPU", 1).max_restarts(1).spawn(ray()).unwrap())
}

#[track_caller]
pub(crate) fn value<T: Value>(call: ObjectRef<T>) -> T {
    call.get_timeout(PATIENCE).unwrap()
}

pub(crate) fn finish(calls: impl IntoIterator<Item = ObjectRef<()>>) {
    calls.into_iter().for_each(value);
}

#[track_caller]
pub(crate) fn assert_says(error: impl ToString, text: &str) {
    let message = error.to_string();
    assert!(message.contains(text), "{text:?} is not in: {message}");
}

#[track_caller]
pub(crate) fn failure<T: Value + std::fmt::Debug>(call: ObjectRef<T>) -> Error {
    call.get_timeout(PATIENCE).unwrap_err()
}

/// Each rank adds its number plus one.
pub(crate) fn sums(peers: &[PeerHandle], group: &str) -> Vec<i32> {
    peers.iter().map(|peer| peer.sum(group)).collect::<Vec<_>>().into_iter().map(value).collect()
}

pub(crate) type Contents = Vec<(String, DType, Vec<usize>, Vec<u8>)>;
type Versioned = (Option<u64>, Contents);

/// Tensors of awkward shapes, whose bytes depend on `seed`.
pub(crate) fn contents(seed: u8) -> Contents {
    let layout: [(_, _, &[usize]); 5] = [
        ("bias", DType::BF16, &[3]),
        ("empty", DType::F32, &[0, 2]),
        ("matrix", DType::I32, &[301, 257]),
        ("scalar", DType::F64, &[]),
        ("权重", DType::U8, &[70_001]),
    ];
    let fill = |(name, dtype, shape): (&str, DType, &[usize])| {
        let bytes = (0..dtype.byte_len(shape).unwrap()).map(|at| (at % 251) as u8 ^ seed).collect();
        (name.to_owned(), dtype, shape.to_vec(), bytes)
    };
    layout.map(fill).into()
}

fn tensors(seed: u8, on_npu: bool) -> Result<Vec<(String, Tensor)>> {
    let make = |(name, dtype, shape, bytes): (String, DType, Vec<usize>, Vec<u8>)| {
        let tensor = Tensor::from_bytes(&bytes, dtype, &shape)?;
        Ok((name, if on_npu { ray_ascend::device()?.upload(&tensor)? } else { tensor }))
    };
    contents(seed).into_iter().map(make).collect()
}

fn read<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Result<Contents> {
    tensors
        .map(|(name, one)| {
            Ok((name.to_owned(), one.dtype(), one.shape().to_vec(), one.to_bytes()?))
        })
        .collect()
}

#[derive(Default)]
pub(crate) struct Peer {
    membership: Option<Membership>,
    sent: Vec<(String, Tensor)>,
    weights: Option<Weights>,
}

#[actor]
impl Peer {
    fn new() -> Self {
        Self::default()
    }

    fn join(&mut self, group: &str, rank: usize, size: usize, timeout: Duration) -> Result<()> {
        self.membership =
            Some(collective::join(group, rank, size, &GroupOptions::new().timeout(timeout))?);
        Ok(())
    }

    fn leave(&mut self) {
        self.membership = None;
    }

    fn sum(&self, group: &str) -> Result<i32> {
        let group = collective::get(group)?;
        let mut own =
            group.device().upload(&Tensor::from_slice(&[group.rank() as i32 + 1], &[])?)?;
        group.all_reduce(&mut own, ReduceOp::Sum)?;
        Ok(own.to_vec()?[0])
    }

    /// Also overwrites what it sent last, which no reader may notice.
    fn produce(&mut self, seed: u8, on_npu: bool) -> Result<Tensors> {
        for (_, tensor) in &mut self.sent {
            tensor.write_bytes(&vec![0xee; tensor.byte_len()])?;
        }
        self.sent = tensors(seed, on_npu)?;
        Ok(Tensors::new(&self.sent)?)
    }

    /// What arrived, and whether it is on an NPU.
    fn consume(&self, tensors: Tensors, _after: ()) -> Result<(Contents, bool)> {
        Ok((read(tensors.iter())?, !tensors.as_slice()[0].is_cpu()))
    }

    fn register(&mut self, seed: u8, on_npu: bool, count: usize) -> Result<()> {
        self.weights = None;
        self.weights =
            Some(Weights::register("model", tensors(seed, on_npu)?.into_iter().take(count))?);
        Ok(())
    }

    fn train(&mut self, seed: u8) -> Result<()> {
        self.weights.as_mut().unwrap().update(seed.into(), |tensors| {
            contents(seed).iter().try_for_each(|(name, .., bytes)| {
                Ok(tensors.get_mut(name).unwrap().write_bytes(bytes)?)
            })
        })
    }

    fn version(&self) -> Option<u64> {
        self.weights.as_ref()?.version()
    }

    /// The version and bytes, and each tensor's address.
    fn weights(&self) -> Result<(Versioned, Vec<usize>)> {
        let weights = self.weights.as_ref().unwrap().read();
        let contents = read(weights.iter().map(|(name, tensor)| (&**name, tensor)))?;
        Ok((
            (weights.version(), contents),
            weights.values().map(|tensor| tensor.as_ptr().addr()).collect(),
        ))
    }
}

#[remote]
pub(crate) fn misuse() -> Vec<String> {
    ascend_sim::take_misuse().iter().map(ToString::to_string).collect()
}

/// The bytes that have gone between the actor's NPU and its host.
#[remote]
pub(crate) fn bytes_through_host() -> u64 {
    let copied = ascend_sim::copied();
    copied.to_device + copied.to_host
}

#[remote]
pub(crate) fn inject(fault: &str) {
    ascend_sim::inject(fault).unwrap();
}

/// The objects that the actor's client keeps in the store.
#[remote]
pub(crate) fn owned_objects() -> Result<u64> {
    Ok(ray_ascend::store_client()?.stats().objects_owned)
}
