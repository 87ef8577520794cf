//! `WeightSync` from several sources into targets of other layouts.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use ray_ascend::tensor::bf16;
use ray_ascend::weights::{Layout, ModelConfig, PublishOptions, PullOptions, RouteBytes, Stats};
use ray_ascend::{
    DType, Error, Group, Tensor, Transport, WeightSync, Weights, actor, store_client,
};
use serde::{Deserialize, Serialize};
use testkit::{freeze, kill};

use crate::support::{assert_says, bytes_through_host, finish, inject, misuse, ray, value};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Side {
    /// An FSDP2 rank in float32, and the number of ranks.
    Trainer(usize, usize),
    /// A vLLM rank in bfloat16, and the tensor-parallel size.
    Worker(usize, usize),
}

/// The values of a version: all differ between two seeds, and one in a hundred between two steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Values {
    seed: usize,
    step: usize,
}

fn seed(seed: usize) -> Values {
    Values { seed, step: 0 }
}

struct Shard {
    weights: Option<Weights>,
    layout: Layout,
    dtype: DType,
}

/// Vectors and matrices, element by element.
fn expected(
    layout: &Layout,
    dtype: DType,
    Values { seed, step }: Values,
) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for local in layout.tensors() {
        let mut values = vec![0f32; local.shape().iter().product()];
        for piece in local.pieces().iter().filter(|piece| piece.name() != "lm_head.weight") {
            let name = piece
                .name()
                .bytes()
                .fold(seed, |hash, byte| (hash * 31 + usize::from(byte)) % 9973);
            let columns = |dims: &[usize], otherwise| dims.get(1).copied().unwrap_or(otherwise);
            let (width, all, left) =
                (columns(piece.extent(), 1), columns(piece.shape(), 1), columns(piece.offset(), 0));
            let (top, start) = (piece.offset()[0], piece.view(local.shape()).start);
            for at in 0..piece.extent()[0] * width {
                let element = (top + at / width) * all + left + at % width;
                let sign = if element % 100 < step { -1.0 } else { 1.0 };
                values[start + at] = sign * ((name + element * 7919) % 65_521 + 1) as f32 / 7.0;
            }
        }
        let tensor = match dtype {
            DType::BF16 => {
                Tensor::from_vec(values.into_iter().map(bf16::from_f32).collect(), local.shape())
            }
            _ => Tensor::from_vec(values, local.shape()),
        };
        tensors.insert(local.name().to_owned(), tensor?);
    }
    Ok(tensors)
}

#[actor]
impl Shard {
    fn new() -> Self {
        Self { weights: None, layout: Layout::new(), dtype: DType::F32 }
    }

    fn register(&mut self, side: Side, vocabulary: usize, on_npu: bool) -> Result<()> {
        let model = ModelConfig::from_json(&format!(
            r#"{{"model_type": "qwen2", "hidden_size": 64, "intermediate_size": 100,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1,
            "vocab_size": {vocabulary}, "tie_word_embeddings": true}}"#
        ))?;
        (self.layout, self.dtype) = match side {
            Side::Trainer(rank, size) => {
                (Layout::fsdp2(model.checkpoint(), rank, size)?, DType::F32)
            }
            Side::Worker(rank, size) => (model.vllm(rank, size)?, DType::BF16),
        };
        let mut tensors = expected(&self.layout, self.dtype, seed(0))?;
        for tensor in tensors.values_mut().filter(|_| on_npu) {
            *tensor = ray_ascend::device()?.upload(tensor)?;
        }
        if let Side::Worker(..) = side {
            tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
        }
        self.weights = None;
        self.weights = Some(Weights::register_with("model", self.layout.clone(), tensors)?);
        Ok(())
    }

    fn train(&mut self, version: u64, values: Values) -> Result<()> {
        let learnt = expected(&self.layout, self.dtype, values)?;
        self.weights.as_mut().unwrap().update(version, |tensors| {
            tensors.remove("lm_head.weight");
            Ok(tensors.iter_mut().try_for_each(|(name, tensor)| tensor.copy_from(&learnt[name]))?)
        })
    }

    /// Holds the head apart from the embedding, and adds `change` to its last element.
    fn part_head(&mut self, version: u64, change: f32) -> Result<()> {
        let mut tensors = self.weights.take().unwrap().read().clone();
        let embedding = self.layout.get("model.embed_tokens.weight").unwrap();
        let mut head = tensors[embedding.name()].duplicate()?;
        *head.as_slice_mut::<f32>()?.last_mut().unwrap() += change;
        tensors.insert("lm_head.weight".into(), head);
        let (mut layout, piece) = (self.layout.clone(), embedding.pieces()[0].clone());
        layout.insert("lm_head.weight", embedding.shape(), [piece.renamed("lm_head.weight")])?;
        let weights = self.weights.insert(Weights::register_with("model", layout, tensors)?);
        weights.update(version, |_| Ok(()))
    }

    /// The version, and whether every byte is that of `values`.
    fn holds(&self, values: Values) -> Result<(Option<u64>, bool)> {
        let (weights, mut is_right) = (self.weights.as_ref().unwrap().read(), true);
        for (name, tensor) in expected(&self.layout, self.dtype, values)? {
            is_right &= weights[&name].to_bytes()? == tensor.as_bytes()?;
        }
        if let Some(head) = weights.get("lm_head.weight") {
            is_right &= head.as_ptr() == weights["model.embed_tokens.weight"].as_ptr();
        }
        Ok((weights.version(), is_right))
    }

    /// With the bytes that it holds.
    fn stats(&self) -> (Stats, u64) {
        let elements =
            self.layout.tensors().iter().map(|one| one.shape().iter().product::<usize>());
        (
            self.weights.as_ref().unwrap().stats(),
            (elements.sum::<usize>() * self.dtype.size()) as u64,
        )
    }

    fn publish(&self, rank: usize, size: usize) -> Result<()> {
        let options = PublishOptions::new(rank, size).cast(DType::BF16).deltas(true);
        Ok(self.weights.as_ref().unwrap().publish(&store_client()?, &options)?)
    }

    fn pull(&mut self, rank: usize, size: usize) -> Result<u64> {
        let options = PullOptions::new().team("engine", rank, size);
        Ok(self.weights.as_mut().unwrap().pull(&store_client()?, &options)?)
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

const VOCABULARY: usize = 1000;

/// Actors that each hold an NPU if `on_npu` is given, which then says where their tensors are.
fn spawn<const N: usize>(sides: [Side; N], on_npu: Option<bool>) -> [ShardHandle; N] {
    let spawn = |_| match on_npu {
        Some(_) => Shard::remote().resource("NPU", 1).spawn(ray()).unwrap(),
        None => Shard::remote().spawn(ray()).unwrap(),
    };
    let actors = sides.map(spawn);
    register(&actors, sides, on_npu == Some(true));
    actors
}

fn register<const N: usize>(actors: &[ShardHandle; N], sides: [Side; N], on_npu: bool) {
    finish(Vec::from_iter(
        actors.iter().zip(sides).map(|(actor, side)| actor.register(side, VOCABULARY, on_npu)),
    ));
}

fn train(trainers: &[ShardHandle], version: u64, values: Values) {
    finish(Vec::from_iter(trainers.iter().map(|trainer| trainer.train(version, values))));
}

#[track_caller]
fn assert_hold<'a>(
    workers: impl IntoIterator<Item = &'a ShardHandle>,
    version: u64,
    values: Values,
) {
    workers
        .into_iter()
        .for_each(|worker| assert_eq!(value(worker.holds(values)), (Some(version), true)));
}

fn sync() -> WeightSync {
    WeightSync::new("model").cast(DType::BF16)
}

const TRAINERS: [Side; 2] = [Side::Trainer(0, 2), Side::Trainer(1, 2)];
const WORKERS: [Side; 2] = [Side::Worker(0, 2), Side::Worker(1, 2)];

#[test]
fn shards_reach_slices_and_replicas_on_any_device_by_either_route() {
    let (sources, targets) =
        ([0, 1, 2].map(|rank| Side::Trainer(rank, 3)), [WORKERS[0], WORKERS[1], WORKERS[1]]);
    let (trainers, workers) = (spawn(sources, Some(false)), spawn(targets, Some(false)));
    for (from_npu, to_npu) in [(false, false), (true, true), (true, false)] {
        register(&trainers, sources, from_npu);
        register(&workers, targets, to_npu);
        for (version, transport) in [(1, Transport::Yr), (2, Transport::Hccl), (3, Transport::Yr)] {
            train(&trainers, version, seed(version as usize));
            let sent =
                sync().via(transport).bucket_bytes(30_000).send_from(ray(), &trainers, &workers);
            assert_eq!(sent.unwrap(), version);
            assert_hold(&workers, version, seed(version as usize));
        }
        let (stats, held) = value(workers[0].stats());
        let RouteBytes { ipc, hccl, ring, .. } = stats.bytes_by_route;
        assert_eq!([ipc, ring], if to_npu { [2 * hccl, 0] } else { [0, 2 * hccl] });
        assert!(
            stats.plans == 1 && stats.writes == 3 && stats.bytes_read <= 3 * held * 102 / 100,
            "{stats:?}"
        );
    }
    // Workers are sources too, with padding, ties and replicated heads.
    register(&workers, [Side::Worker(0, 1); 3], true);
    register(&trainers, targets, true);
    train(&trainers, 4, seed(4));
    for transport in [Transport::Yr, Transport::Hccl] {
        WeightSync::new("model").via(transport).send_from(ray(), &trainers, &workers).unwrap();
        assert_hold(&workers, 4, seed(4));
    }
    for actor in trainers.iter().chain(&workers) {
        assert_eq!(value(misuse::remote().run_in(actor)), [""; 0]);
    }
}

#[test]
fn within_a_host_no_byte_leaves_the_npus_even_beside_a_communicator() {
    let trainers = spawn(TRAINERS, Some(true));
    let workers = spawn(WORKERS, Some(true));
    let all = || trainers.iter().chain(&workers);
    let _group = Group::create(ray(), "beside", all()).unwrap();
    let through_host =
        || Vec::from_iter(all().map(|one| value(bytes_through_host::remote().run_in(one))));
    train(&trainers, 1, seed(1));

    let before = through_host();
    sync().bucket_bytes(30_000).send_from(ray(), &trainers, &workers).unwrap();
    // Trials take a few bytes.
    let after = through_host();
    assert!(after.iter().zip(&before).all(|(after, before)| after - before < 4096), "{after:?}");
    assert_hold(&workers, 1, seed(1));
    let (stats, held) = value(workers[0].stats());
    assert!((held * 9 / 10..=stats.bytes_read).contains(&stats.bytes_by_device), "{stats:?}");
    all().for_each(|actor| assert_eq!(value(misuse::remote().run_in(actor)), [""; 0]));
}

#[test]
fn bad_input_is_refused_before_any_target_is_written() {
    let (trainers, workers) = (spawn(TRAINERS, None), spawn(WORKERS, None));
    train(&trainers, 1, seed(1));
    sync().send_from(ray(), &trainers, &workers).unwrap();
    let refused = |sync: WeightSync, sources: &[ShardHandle], words: &str| {
        let error = sync.send_from(ray(), sources, &workers).unwrap_err();
        assert!(matches!(error, Error::InvalidInput(_)), "{error}");
        assert_says(error, words);
        assert_hold(&workers[..1], 1, seed(1));
    };
    value(trainers[0].train(2, seed(2)));
    refused(sync(), &trainers, "source 0 has version 2, but source 1 has 1");
    value(trainers[1].train(2, seed(2)));
    refused(sync(), &trainers[..1], r#"no source holds "model.embed_tokens.weight"[5"#);
    refused(WeightSync::new("model"), &trainers, "0..64] comes as float32, but");
    refused(sync().cast(DType::I8), &trainers, "is cast to int8");
    refused(sync().deltas(true).via(Transport::Hccl), &trainers, "deltas go through the store");
    refused(sync(), &[], "no source");
    value(workers[1].register(WORKERS[1], VOCABULARY + 1, false));
    for sync in [sync(), sync().deltas(true)] {
        refused(
            sync,
            &trainers,
            r#"in target 1, "model.embed_tokens.weight" needs "model.embed_tokens.weight"[512..1001, 0..64] of the shape [1001, 64]"#,
        );
    }
}

#[test]
fn a_tied_head_that_was_trained_apart_or_shards_without_a_layout_are_refused() {
    let (trainers, workers) = (spawn(TRAINERS, None), spawn(WORKERS, None));
    train(&trainers, 1, seed(1));
    finish(trainers.each_ref().map(|trainer| trainer.part_head(1, 0.0)));
    sync().send_from(ray(), &trainers, &workers).unwrap();
    finish([trainers[0].part_head(2, 0.0), trainers[1].part_head(2, 5000.0)]);
    for sync in [sync(), sync().deltas(true)] {
        let error = sync.send_from(ray(), &trainers, &workers).unwrap_err();
        assert!(error.to_string().contains(r#""lm_head.weight" is tied to"#), "{error}");
    }

    register(&trainers, [Side::Trainer(0, 1); 2], false);
    finish([trainers[0].train(3, seed(3)), trainers[1].train(3, seed(4))]);
    let error = sync().send_from(ray(), &trainers, &workers).unwrap_err();
    assert!(error.to_string().contains("but with different values"), "{error}");
    assert_hold(&workers, 1, seed(1));
}

#[test]
fn deltas_reach_a_target_that_has_the_base_whether_sent_or_pulled() {
    let (trainers, workers) = (spawn(TRAINERS, None), spawn([Side::Worker(0, 1); 2], None));
    let (values, sync) = (|step| Values { seed: 1, step }, sync().deltas(true));
    let mut before = [0; 2];
    let mut were_sparse = || {
        [0, 1].map(|place| {
            let (stats, held) = value(workers[place].stats());
            stats.bytes_read - std::mem::replace(&mut before[place], stats.bytes_read)
                < held * 3 / 100
        })
    };
    for (step, count, sparse) in [
        (0, 2, [false; 2]),
        (1, 1, [true; 2]),
        (2, 2, [true, false]),
        (3, 2, [true; 2]),
        (60, 2, [false; 2]),
    ] {
        train(&trainers, step as u64, values(step));
        sync.send_from(ray(), &trainers, &workers[..count]).unwrap();
        assert_hold(&workers[..count], step as u64, values(step));
        assert_eq!(were_sparse(), sparse, "{step}");
    }
    for (step, sparse) in [(61, [false; 2]), (62, [true, false])] {
        train(&trainers, step as u64, values(step));
        finish([
            trainers[0].publish(0, 2),
            trainers[1].publish(1, 2),
            workers[1].train(0, seed(9)),
        ]);
        assert_eq!([0, 1].map(|rank| workers[rank].pull(rank, 2)).map(value), [step as u64; 2]);
        assert_hold(&workers, step as u64, values(step));
        assert_eq!(were_sparse(), sparse, "{step}");
    }
}

#[test]
fn a_frozen_or_dead_worker_does_not_cost_the_others_their_version() {
    let trainers = spawn(TRAINERS, None);
    let workers @ [frozen, healthy, doomed] =
        &spawn([WORKERS[0], WORKERS[1], WORKERS[0]], Some(true));
    let sync = sync().bucket_bytes(30_000);
    train(&trainers, 1, seed(1));
    sync.send_from(ray(), &trainers, workers).unwrap();

    // Both fail in the middle of the sync, and the frozen one is still so at the start of the next.
    let (pid, sync) = (value(frozen.pid()), sync.timeout(Duration::from_secs(15)));
    value(inject::remote("aclrtMemcpy@3=hang").run_in(frozen));
    value(inject::remote("aclrtMemcpy@5=die").run_in(doomed));
    for version in [2, 3] {
        train(&trainers, version, seed(version as usize));
        let error = sync.send_from(ray(), &trainers, workers).unwrap_err();
        assert_says(error, &format!("targets [0, 2] did not get version {version}"));
        assert_hold([healthy], version, seed(version as usize));
        freeze(pid);
    }
    kill(pid);
}

#[test]
fn a_trainer_that_dies_midway_leaves_no_version_and_the_next_sync_mends_that() {
    let (trainers, workers) = (spawn(TRAINERS, Some(true)), spawn([Side::Worker(0, 1)], None));
    let sync = sync().bucket_bytes(10_000);
    train(&trainers, 1, seed(1));
    value(inject::remote("aclnnCast@8=die").run_in(&trainers[1]));
    assert_says(sync.send_from(ray(), &trainers, &workers).unwrap_err(), "died");
    assert_eq!(value(workers[0].holds(seed(1))), (None, false));

    let successor = spawn([TRAINERS[1]], None);
    train(&successor, 1, seed(1));
    sync.send_from(ray(), [&trainers[0], &successor[0]], &workers).unwrap();
    assert_hold(&workers, 1, seed(1));
}

#[test]
fn a_worker_that_stalls_or_dies_in_hccl_costs_no_other_its_version() {
    let (trainers, workers) =
        (spawn(TRAINERS, Some(true)), spawn([WORKERS[0], WORKERS[1], WORKERS[0]], Some(true)));
    let sync = sync().via(Transport::Hccl).bucket_bytes(30_000).timeout(Duration::from_secs(30));
    train(&trainers, 1, seed(1));
    // Another route takes over, so this one gets it too.
    value(inject::remote("HcclRecv@4=stall").run_in(&workers[0]));
    assert_eq!(sync.send_from(ray(), &trainers, &workers).unwrap(), 1);
    assert_hold(&workers, 1, seed(1));
    assert!(value(workers[0].stats()).0.bytes_by_route.ring > 0);

    value(inject::remote("HcclRecv@4=die").run_in(&workers[1]));
    for version in [2, 3] {
        train(&trainers, version, seed(version as usize));
        let error = sync.send_from(ray(), &trainers, &workers).unwrap_err();
        assert_says(error, &format!("targets [1] did not get version {version}"));
        assert_hold([&workers[0], &workers[2]], version, seed(version as usize));
    }
}

#[test]
fn of_two_syncs_at_once_one_finishes_in_every_worker() {
    let (trainers, workers) = (spawn([Side::Trainer(0, 1); 2], None), spawn(WORKERS, None));
    let sync = sync().bucket_bytes(20_000);
    for turn in 0..5 {
        let versions = [2 * turn + 1, 2 * turn + 2];
        finish(
            [0, 1].map(|place| {
                trainers[place].train(versions[place], seed(versions[place] as usize))
            }),
        );
        let outcomes = thread::scope(|scope| {
            let sends = trainers
                .each_ref()
                .map(|trainer| scope.spawn(|| sync.send(ray(), trainer, &workers)));
            sends.map(|send| send.join().unwrap())
        });
        let version = value(workers[0].holds(seed(0))).0.unwrap();
        assert_hold(&workers, version, seed(version as usize));
        assert!(outcomes.iter().flatten().any(|&sent| sent == version), "{outcomes:?}");
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .for_each(|error| assert_says(error, "has taken over"));
    }
}
