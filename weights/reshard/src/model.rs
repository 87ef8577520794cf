//! The tensors of a Llama or Qwen2 model, and how vLLM lays them out.

use std::ops::Range;

use crate::config::File;
use crate::layout::check_rank;
use crate::{Layout, LocalTensor, Piece, Result, refuse};

/// vLLM rounds the vocabulary up to a multiple of this.
const VOCABULARY_STEP: usize = 64;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A dense model of the Llama or Qwen2 family, as its Hugging Face `config.json` describes it.
///
/// Its `model_type` is `llama`, `mistral`, `qwen2` or `qwen3`.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    file: File,
    /// Those of this pipeline stage.
    layers: Range<usize>,
}

/// How tensor parallelism divides a checkpoint's tensor.
#[derive(Clone, Copy)]
enum Cut {
    Whole,
    Rows,
    /// By rows, but never within one of this many heads. With more ranks, each head has replicas.
    Heads(usize),
    Columns,
    /// By rows, after padding.
    Vocabulary,
}

/// A checkpoint's tensor, and the local tensor of vLLM's that it goes into.
struct Weight {
    local: String,
    name: String,
    shape: Vec<usize>,
    cut: Cut,
}

impl ModelConfig {
    /// Reads the text of a `config.json`.
    pub fn from_json(text: &str) -> Result<Self> {
        let config = File::read(text)?;
        Ok(Self { layers: 0..config.num_hidden_layers, file: config })
    }

    /// One stage of a pipeline: these layers, with the embedding if they are the first, and with
    /// the final norm and the head if they are the last.
    pub fn stage(&self, layers: Range<usize>) -> Result<Self> {
        let all = self.file.num_hidden_layers;
        if layers.is_empty() || layers.end > all {
            refuse!("a stage can't have the layers {layers:?}. Give it some of 0..{all}");
        }
        Ok(Self { layers, file: self.file.clone() })
    }

    /// The names and shapes of the checkpoint's tensors. A tied head is not among them.
    pub fn checkpoint(&self) -> Vec<(String, Vec<usize>)> {
        self.weights().into_iter().map(|weight| (weight.name, weight.shape)).collect()
    }

    /// What vLLM holds at `rank` of this tensor-parallel size.
    ///
    /// It fuses q, k and v into `qkv_proj`, and gate and up into `gate_up_proj`. It pads the
    /// vocabulary, and gives each key-value head to several ranks if there are too few.
    pub fn vllm(&self, rank: usize, size: usize) -> Result<Layout> {
        check_rank(rank, size)?;
        self.check_divides_by(size)?;
        let fuse = |weights: &[Weight]| {
            let (mut shape, mut pieces) = (Vec::new(), Vec::new());
            for weight in weights {
                let (piece, mut own_shape) = weight.share(rank, size);
                let mut position = vec![0; own_shape.len()];
                position[0] = shape.first().copied().unwrap_or(0);
                own_shape[0] += position[0];
                shape = own_shape;
                pieces.push(piece.at(position));
            }
            if self.file.tie_word_embeddings && weights[0].name == EMBEDDING {
                pieces.push(pieces[0].clone().tied(HEAD));
            }
            LocalTensor::new(&weights[0].local, shape, pieces)
        };
        Layout::from_tensors(
            self.weights().chunk_by(|a, b| a.local == b.local).map(fuse).collect::<Result<_>>()?,
        )
    }

    fn check_divides_by(&self, size: usize) -> Result<()> {
        let file = &self.file;
        let (heads, key_heads) = (file.num_attention_heads, file.num_key_value_heads);
        let padded = file.vocab_size.next_multiple_of(VOCABULARY_STEP);
        let undivided = |size: usize| {
            // Fewer heads than ranks are replicated, if that comes out even.
            let key_heads = if size.is_multiple_of(key_heads) { size } else { key_heads };
            let counts = [
                (heads, "attention heads", "q_proj"),
                (key_heads, "key-value heads", "k_proj"),
                (file.intermediate_size, "rows", "gate_proj"),
                (padded, "padded rows", "embed_tokens"),
            ];
            counts.into_iter().find(|(count, ..)| !count.is_multiple_of(size))
        };
        let Some((count, what, tensor)) = undivided(size) else { return Ok(()) };
        let sizes: Vec<_> = (1..=heads).filter(|&size| undivided(size).is_none()).collect();
        refuse!(
            "the {count} {what} of {tensor} don't divide among {size} ranks. Use one of the \
             tensor-parallel sizes {sizes:?}"
        )
    }

    /// Those that are fused follow each other, in their order there.
    fn weights(&self) -> Vec<Weight> {
        let File { hidden_size: hidden, intermediate_size: inner, vocab_size, .. } = self.file;
        let File {
            num_attention_heads: heads, num_key_value_heads: key_heads, head_dim: head, ..
        } = self.file;
        let File { qkv_bias, output_bias, mlp_bias, .. } = self.file;
        let (queries, keys) = (heads * head, key_heads * head);

        let mut weights = Vec::new();
        let mut add = |local: &str, name: &str, shape: &[usize], cut| {
            weights.push(Weight {
                local: local.into(),
                name: name.into(),
                shape: shape.into(),
                cut,
            });
        };
        for layer in self.layers.clone() {
            let by_heads = Cut::Heads(key_heads);
            let qkv = [
                ("q_proj", queries, Cut::Rows),
                ("k_proj", keys, by_heads),
                ("v_proj", keys, by_heads),
            ];
            let gate_up = [("gate_proj", inner, Cut::Rows), ("up_proj", inner, Cut::Rows)];
            for (block, local, modules, columns, has_bias) in [
                ("self_attn", "qkv_proj", &qkv[..], hidden, qkv_bias),
                ("self_attn", "o_proj", &[("o_proj", hidden, Cut::Columns)], queries, output_bias),
                ("mlp", "gate_up_proj", &gate_up, hidden, mlp_bias),
                ("mlp", "down_proj", &[("down_proj", hidden, Cut::Columns)], inner, mlp_bias),
            ] {
                let name = |module, kind| format!("model.layers.{layer}.{block}.{module}.{kind}");
                for &(module, rows, cut) in modules {
                    add(&name(local, "weight"), &name(module, "weight"), &[rows, columns], cut);
                }
                for &(module, rows, cut) in modules.iter().filter(|_| has_bias) {
                    let cut = if matches!(cut, Cut::Columns) { Cut::Whole } else { cut };
                    add(&name(local, "bias"), &name(module, "bias"), &[rows], cut);
                }
            }
            let mut norms = vec![("input_layernorm", hidden), ("post_attention_layernorm", hidden)];
            if self.file.has_head_norms {
                norms.extend([("self_attn.q_norm", head), ("self_attn.k_norm", head)]);
            }
            for (norm, length) in norms {
                let name = format!("model.layers.{layer}.{norm}.weight");
                add(&name, &name, &[length], Cut::Whole);
            }
        }
        let (is_last, is_tied) =
            (self.layers.end == self.file.num_hidden_layers, self.file.tie_word_embeddings);
        if self.layers.start == 0 || is_last && is_tied {
            add(EMBEDDING, EMBEDDING, &[vocab_size, hidden], Cut::Vocabulary);
        }
        if is_last {
            add("model.norm.weight", "model.norm.weight", &[hidden], Cut::Whole);
        }
        if is_last && !is_tied {
            add(HEAD, HEAD, &[vocab_size, hidden], Cut::Vocabulary);
        }
        weights
    }
}

impl Weight {
    /// A rank's piece, and the shape that it takes up with its padding.
    fn share(&self, rank: usize, size: usize) -> (Piece, Vec<usize>) {
        let rows = self.shape[0];
        let (axis, length, ways) = match self.cut {
            Cut::Whole => (0, rows, 1),
            Cut::Rows => (0, rows, size),
            Cut::Heads(heads) => (0, rows, size.min(heads)),
            Cut::Columns => (1, self.shape[1], size),
            Cut::Vocabulary => (0, rows.next_multiple_of(VOCABULARY_STEP), size),
        };
        let (share, number, mut shape) = (length / ways, rank / (size / ways), self.shape.clone());
        shape[axis] = share;
        let edge = |number: usize| (number * share).min(self.shape[axis]);
        (Piece::of(&self.name, &self.shape).narrow(axis, edge(number)..edge(number + 1)), shape)
    }
}
