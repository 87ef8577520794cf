use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::{Layout, Piece, PublishOptions, Publisher, Puller, withdraw};
use yr_transport::ErrorKind::InvalidInput;

use crate::support::*;

#[test]
fn fsdp_shards_become_tensor_parallel_slices_on_any_device() {
    let (client, model) = (client(), small_llama());
    for (dtype, from, to) in [
        (DType::BF16, None, None),
        (DType::F16, Some(npu()), None),
        (DType::BF16, None, Some(npu())),
    ] {
        let trainers = Trainer::all::<3>(&client, "sliced", &model.checkpoint());
        let mut trainers =
            trainers.map(|one| Trainer { device: from, ..one }.with(|options| options.cast(dtype)));
        let layouts = [(0, 1), (0, 2), (1, 2), (1, 4), (3, 4)]
            .map(|(rank, size)| model.vllm(rank, size).unwrap());
        let mut readers =
            layouts.map(|layout| Reader::new(&client, "sliced", layout, dtype).on(to));
        for version in 1..=2 {
            publish(&mut trainers, version, Values::new(version));
            for reader in &mut readers {
                assert!(reader.expect(version, Values::new(version)) <= reader.byte_len());
                let before = reader.puller.stats().bytes_read;
                assert_eq!(reader.pull_with(at_once().same_tensors(true)).unwrap(), version);
                assert_eq!(reader.puller.stats().bytes_read, before);
                assert_eq!(reader.puller.stats().plans, 1);
            }
        }
    }
}

#[test]
fn experts_of_several_ranks_are_stacked_and_transposed_across_chunks() {
    // Each expert is larger than a chunk, and each of the two replicas has it on another rank.
    let (client, shape) = (client(), [2100, 2051]);
    let expert = |number: usize| Piece::of(format!("expert{number}"), shape);
    for rank in 0..4 {
        let mut layout = Layout::new();
        layout.insert("own", shape, [expert(rank % 2)]).unwrap();
        let tensors = Values::new(1).local(&layout, DType::F32);
        Publisher::new("experts", layout)
            .publish(&client, 1, &tensors, &PublishOptions::new(rank, 4).attempt(0))
            .unwrap();
    }
    let mut layout = Layout::new();
    let pieces =
        [0, 1].map(|number| expert(number).narrow(1, 1000..2051).axes([2, 1]).at([number, 0, 0]));
    layout.insert("stack", [2, 1051, 2101], pieces).unwrap();
    for device in [None, Some(npu())] {
        let mut reader = Reader::new(&client, "experts", layout.clone(), DType::BF16).on(device);
        assert_eq!(reader.pull_with(at_once().cast(DType::BF16)).unwrap(), 1);
        assert!(reader.holds(Values::new(1)));
    }
    withdraw(&client, "experts").unwrap();
}

#[test]
fn tied_tensors_are_stored_once_and_stay_tied() {
    let client = client();
    let embedding = Tensor::from_vec((0..5000).collect(), &[50, 100]).unwrap();
    let tied = |tensor: Tensor| {
        Model::from([("embedding".into(), tensor.clone()), ("head".into(), tensor)])
    };
    let (mut publisher, options) =
        (Publisher::new("tied", Layout::new()), PublishOptions::new(0, 1));
    publisher.publish(&client, 1, &tied(embedding.clone()), &options).unwrap();
    let object = handle(&record(&client, "tied", 0).unwrap()["parts"][0]["part"]["object"]);
    assert!(client.get(&object).unwrap().byte_len() < embedding.byte_len() + 1000);

    let blank = || Tensor::zeros(DType::I32, &[50, 100]).unwrap();
    let untied = Model::from([("embedding".into(), blank()), ("head".into(), blank())]);
    for (mut model, is_tied) in [(tied(blank()), true), (untied, false)] {
        Puller::new("tied", Layout::new()).pull(&client, &mut model, &at_once()).unwrap();
        assert_eq!(bytes(&model), vec![embedding.to_bytes().unwrap(); 2]);
        assert_eq!(model["embedding"].as_ptr() == model["head"].as_ptr(), is_tied);
    }

    let apart = Model::from([("embedding".into(), embedding), ("head".into(), blank())]);
    publisher.publish(&client, 2, &apart, &options).unwrap();
    let pulled = Puller::new("tied", Layout::new()).pull(&client, &mut tied(blank()), &at_once());
    assert_fails(pulled, yr_transport::ErrorKind::InvalidInput, "the sources hold apart");
}

#[test]
fn a_head_that_the_config_ties_is_refused_once_it_differs_from_the_embedding() {
    let (client, model) = (client(), small_llama());
    let mut checkpoint = model.checkpoint();
    checkpoint.push(("lm_head.weight".into(), vec![70, 40]));
    let mut trainers = Trainer::all::<3>(&client, "parted", &checkpoint);
    let mut readers = [0, 1]
        .map(|rank| Reader::new(&client, "parted", model.vllm(rank, 2).unwrap(), DType::BF16));
    for version in 1..=2 {
        each_at_once(&mut trainers, |rank, one| {
            let mut shards = Values::new(version).local(&one.layout, DType::F32);
            let mut head = shards["model.embed_tokens.weight"].duplicate().unwrap();
            if (version, rank) == (2, 2) {
                *head.as_slice_mut::<f32>().unwrap().last_mut().unwrap() += 1000.0;
            }
            shards.insert("lm_head.weight".into(), head);
            one.publisher.publish(&client, version, &shards, &one.options).unwrap();
        });
        readers[0].expect(version, Values::new(version));
        if version == 1 {
            readers[1].expect(1, Values::new(1));
        }
    }
    let words = r#""lm_head.weight" is tied to "model.embed_tokens.weight""#;
    assert_fails(readers[1].pull(), InvalidInput, words);
    assert!(readers[1].holds(Values::new(1)));
}

#[test]
fn some_tensors_may_stay_in_float32() {
    let (client, checkpoint) = (client(), matrices(2, [3, 5]));
    let mut trainers = Trainer::all::<2>(&client, "mixed", &checkpoint)
        .map(|one| one.with(|options| options.keep_float32(["w1"])));
    publish(&mut trainers, 1, Values::new(1));
    let mixed = |values: Values| {
        let mut model = values.local(&whole(&checkpoint[..1]), DType::BF16);
        model.extend(values.local(&whole(&checkpoint[1..]), DType::F32));
        model
    };
    let mut model = mixed(Values::new(0));
    Puller::new("mixed", Layout::new()).pull(&client, &mut model, &at_once()).unwrap();
    assert_eq!(bytes(&model), bytes(&mixed(Values::new(1))));
}

#[test]
fn bad_input_is_refused_before_a_byte_is_written() {
    let (client, checkpoint) = (client(), matrices(2, [6, 4]));
    // The second trainer wrongly takes itself for the third of three.
    for (rank, shard) in [(0, 0), (1, 2)] {
        let mut layout = Layout::fsdp2(checkpoint.clone(), shard, 3).unwrap();
        layout.insert("w0", [6, 4], [Piece::of("w0", [6, 4])]).unwrap();
        let tensors = Values::new(1).local(&layout, DType::F32);
        Publisher::new("bad", layout)
            .publish(&client, 1, &tensors, &PublishOptions::new(rank, 2).attempt(0))
            .unwrap();
    }
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape).unwrap();
    let shared = zeros(DType::F32, &[6, 4]);
    for (name, tensor, words) in [
        ("w1", zeros(DType::F32, &[6, 4]), r#"no source holds "w1"[2..4, 0..4]"#),
        ("w1", zeros(DType::F32, &[6, 5]), r#""w1"[0..6, 0..5] of the shape [6, 5]"#),
        ("w2", zeros(DType::F32, &[1]), r#"no source holds any of "w2"[0..1]"#),
        ("w1", shared.clone(), r#"can't overwrite "w1""#),
        ("w0", zeros(DType::F32, &[6, 4]), "given twice"),
    ] {
        let mut tensors = [("w0", zeros(DType::F32, &[6, 4])), (name, tensor)];
        let targets = tensors.iter_mut().map(|(name, tensor)| (*name, tensor));
        assert_fails(
            Puller::new("bad", Layout::new()).pull(&client, targets, &at_once()),
            InvalidInput,
            words,
        );
        assert!(
            tensors.iter().all(|(_, one)| one.as_bytes().unwrap().iter().all(|&byte| byte == 0))
        );
    }

    let mut reader = Reader::new(&client, "bad", whole(&checkpoint[..1]), DType::BF16);
    let words = r#""w0"[0..6, 0..4] comes as float32, but "w0" holds bfloat16. Ask for a cast"#;
    assert_fails(reader.pull(), InvalidInput, words);
    assert_fails(reader.pull_with(at_once().cast(DType::F16)), InvalidInput, words);
    assert_fails(reader.pull_with(at_once().cast(DType::I8)), InvalidInput, "is cast to int8");
    reader.model.clear();
    assert_fails(reader.pull(), InvalidInput, "there is no tensor of that name");
    assert_eq!(reader.puller.stats().writes, 0);

    let publish = |name: &str, options| {
        Publisher::new(name, Layout::new()).publish(&client, 1, [("w", &shared)], &options)
    };
    assert_fails(publish("bad", PublishOptions::new(2, 2)), InvalidInput, "no rank 2 among 2");
    assert_fails(
        publish("bad", PublishOptions::new(0, 1).keep_float32(["v"])),
        InvalidInput,
        r#"no tensor "v""#,
    );
    assert_fails(publish(&"长".repeat(34), PublishOptions::new(0, 1)), InvalidInput, "Shorten it");
    publish(&"长 ./;".repeat(14), PublishOptions::new(0, 1)).unwrap();
}
