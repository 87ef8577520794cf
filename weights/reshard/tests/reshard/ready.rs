use reshard::{Layout, ModelConfig, Planner};
use serde_json::{Value, json};

use crate::assert_refused;

/// Qwen2.5-0.5B's sizes, with some fields changed.
fn config(changes: Value) -> reshard::Result<ModelConfig> {
    let mut config = json!({
        "model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151_936,
        "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2,
        "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::from_json(&format!("\u{feff}{config:#}\r\n"))
}

/// A tensor's shape, and each piece with the element at which it starts there.
fn describe(layout: &Layout, name: &str) -> String {
    let tensor = layout.get(name).unwrap();
    let pieces =
        tensor.pieces().iter().map(|one| format!(" {one}@{}", one.view(tensor.shape()).start));
    let text = format!("{:?}{}", tensor.shape(), pieces.collect::<String>());
    text.replace('"', "").replace("model.layers.0.", "")
}

#[test]
fn fsdp2_gives_the_last_ranks_fewer_rows_or_none() {
    let checkpoint = [("wte", &[50_257, 8][..]), ("few", &[5]), ("scalar", &[])];
    let [third, last] = [2, 3].map(|rank| Layout::fsdp2(checkpoint, rank, 4).unwrap());
    assert_eq!(describe(&third, "wte"), "[12565, 8] wte[25130..37695, 0..8]@0");
    assert_eq!(describe(&last, "wte"), "[12562, 8] wte[37695..50257, 0..8]@0");
    assert_eq!(describe(&third, "few"), "[1] few[4..5]@0");
    assert_eq!(describe(&last, "few"), "[0] few[5..5]@0");
    assert_eq!(describe(&last, "scalar"), "[] scalar[]@0");
    assert_refused(Layout::fsdp2(checkpoint, 4, 4), "no rank 4 among 4");
    assert_refused(Layout::fsdp2([("w", [1]); 2], 0, 1), "given twice");
}

#[test]
fn vllm_fuses_slices_replicates_and_pads() {
    let changes = json!({"num_attention_heads": 8, "head_dim": 10, "vocab_size": 50_257});
    let layout = config(changes).unwrap().vllm(3, 4).unwrap();
    let layer = |name: &str| describe(&layout, &format!("model.layers.0.{name}"));
    assert_eq!(
        layer("self_attn.qkv_proj.bias"),
        "[40] self_attn.q_proj.bias[60..80]@0 self_attn.k_proj.bias[10..20]@20 self_attn.v_proj.bias[10..20]@30"
    );
    assert_eq!(
        layer("self_attn.o_proj.weight"),
        "[896, 20] self_attn.o_proj.weight[0..896, 60..80]@0"
    );
    assert_eq!(
        layer("mlp.gate_up_proj.weight"),
        "[2432, 896] mlp.gate_proj.weight[3648..4864, 0..896]@0 mlp.up_proj.weight[3648..4864, 0..896]@1089536"
    );
    assert_eq!(layer("input_layernorm.weight"), "[896] input_layernorm.weight[0..896]@0");
    assert_eq!(
        describe(&layout, "model.embed_tokens.weight"),
        "[12576, 896] model.embed_tokens.weight[37728..50257, 0..896]@0 lm_head.weight[37728..50257, 0..896]@0"
    );
}

#[test]
fn each_family_has_its_own_tensors() {
    let count = |changes| config(changes).unwrap().checkpoint().len();
    assert_eq!(count(json!({})), 290);
    assert_eq!(count(json!({"model_type": "llama", "tie_word_embeddings": false})), 24 * 9 + 3);
    assert_eq!(
        count(json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true})),
        24 * 16 + 2
    );
    assert_eq!(count(json!({"model_type": "qwen3", "attention_bias": true})), 24 * 15 + 2);
    let shapes = config(json!({})).unwrap().checkpoint().into_iter().map(|(_, shape)| shape);
    assert_eq!(shapes.map(|shape| shape.iter().product::<usize>()).sum::<usize>(), 494_032_768);
}

#[test]
fn pipeline_stages_on_one_side_fill_other_stages_on_the_other() {
    let model = config(json!({})).unwrap();
    let stages = [0..5, 5..24].map(|layers| model.stage(layers).unwrap().checkpoint());
    let trainers =
        stages.iter().flat_map(|stage| (0..3).map(|rank| Layout::fsdp2(stage.clone(), rank, 3)));
    let trainers: Vec<_> = trainers.map(Result::unwrap).collect();
    let planner = Planner::new(trainers.iter().map(Layout::tensors)).unwrap();
    for (layers, has_embedding) in [(0..8, true), (8..16, false), (16..24, true)] {
        let worker = model.stage(layers).unwrap().vllm(1, 2).unwrap();
        assert_eq!(worker.get("model.embed_tokens.weight").is_some(), has_embedding);
        let moves = planner.plan(worker.tensors(), 0).unwrap();
        let held = worker.tensors().iter().map(|tensor| tensor.shape().iter().product::<usize>());
        assert_eq!(
            moves.iter().map(|one| one.block.elements()).sum::<usize>(),
            held.sum::<usize>()
        );
    }
}

#[test]
fn a_model_that_does_not_divide_is_refused_with_the_sizes_that_do() {
    let vllm = |changes, size| config(changes)?.vllm(0, size);
    assert_refused(
        vllm(json!({}), 4),
        "14 attention heads of q_proj don't divide among 4 ranks. Use one of the tensor-parallel sizes [1, 2]",
    );
    assert_refused(vllm(json!({}), 7), "2 key-value heads of k_proj");
    assert_refused(vllm(json!({"intermediate_size": 4865}), 2), "4865 rows of gate_proj");
    assert_refused(vllm(json!({"num_attention_heads": 0}), 1), "num_attention_heads 0");
    assert_refused(vllm(json!({"model_type": "gpt2"}), 1), r#"the config has "gpt2""#);
    assert_refused(vllm(json!({"quantization_config": {}}), 1), "quantized");
    assert_refused(vllm(json!({}), 0), "no rank 0 among 0");
    assert_refused(ModelConfig::from_json(r#"{"model_type": "llama"}"#), "has no hidden_size");
    assert_refused(config(json!({})).unwrap().stage(20..25), "some of 0..24");
}
