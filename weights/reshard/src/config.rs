//! A `config.json`, with the defaults and biases that transformers gives each family.

use serde_json::Value;

use crate::{Error, Result, refuse};

const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
/// Far above any model's sizes, and low enough that no product of them overflows.
const LARGEST_SIZE: usize = 1 << 24;
const MOST_LAYERS: usize = 1 << 12;

#[derive(Clone, Debug)]
pub(crate) struct File {
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) num_key_value_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) vocab_size: usize,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) has_head_norms: bool,
}

impl File {
    pub(crate) fn read(text: &str) -> Result<Self> {
        let text = quote_non_finite(text.trim_start_matches('\u{feff}'));
        let json: Value = serde_json::from_str(&text).map_err(|cause| {
            Error(format!(
                "the model's config is not usable: {cause}. Give the text of its config.json"
            ))
        })?;
        let Some(family) = FAMILIES.into_iter().find(|&known| json["model_type"] == known) else {
            refuse!(
                "there is a ready layout for the model types {FAMILIES:?}, but the config has {}. \
                 Describe this model's tensors by their pieces",
                json["model_type"]
            );
        };
        if !json["quantization_config"].is_null() {
            refuse!("a quantized model has no ready layout. Describe its tensors by their pieces");
        }
        let required = |field| size(&json, field, None, LARGEST_SIZE);
        let optional = |field, default| size(&json, field, Some(default), LARGEST_SIZE);
        let (hidden_size, heads) = (required("hidden_size")?, required("num_attention_heads")?);
        // A null always stands for as many as there are heads.
        let key_heads = match (json.get("num_key_value_heads"), family) {
            (None, "mistral") => 8,
            (None, "qwen2" | "qwen3") => 32,
            _ => heads,
        };
        let head_dim = if family == "qwen3" { 128 } else { hidden_size / heads };
        let has_bias =
            |field, families: &[&str]| Ok(families.contains(&family) && flag(&json, field)?);
        let attention_bias = has_bias("attention_bias", &["llama", "qwen3"])?;
        Ok(Self {
            hidden_size,
            intermediate_size: required("intermediate_size")?,
            num_hidden_layers: size(&json, "num_hidden_layers", None, MOST_LAYERS)?,
            num_attention_heads: heads,
            num_key_value_heads: optional("num_key_value_heads", key_heads)?,
            head_dim: optional("head_dim", head_dim)?,
            vocab_size: required("vocab_size")?,
            tie_word_embeddings: flag(&json, "tie_word_embeddings")?,
            qkv_bias: attention_bias || family == "qwen2",
            output_bias: attention_bias,
            mlp_bias: has_bias("mlp_bias", &["llama"])?,
            has_head_norms: family == "qwen3",
        })
    }
}

fn size(json: &Value, field: &str, default: Option<usize>, most: usize) -> Result<usize> {
    let value = &json[field];
    let given = value.as_u64().and_then(|size| size.try_into().ok());
    match if value.is_null() { default } else { given } {
        Some(size) if (1..=most).contains(&size) => Ok(size),
        _ if value.is_null() => refuse!("the model's config has no {field}. Add that"),
        _ => refuse!(
            "the model's config has {field} {value}. It must be a whole number from 1 to {most}"
        ),
    }
}

fn flag(json: &Value, field: &str) -> Result<bool> {
    match &json[field] {
        Value::Null => Ok(false),
        Value::Bool(flag) => Ok(*flag),
        other => refuse!("the model's config has {field} {other}. It must be true or false"),
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings they are refused by their
/// field's name, and only where that matters.
fn quote_non_finite(text: &str) -> String {
    let (mut quoted, mut rest, mut is_in_string) = (String::new(), text, false);
    while let Some(letter) = rest.chars().next() {
        let is_next = |text: &&str| rest.starts_with(text);
        let word =
            ["NaN", "Infinity", "-Infinity"].into_iter().find(is_next).filter(|_| !is_in_string);
        let escape = [r#"\""#, r"\\"].into_iter().find(is_next);
        let length = word.or(escape).map_or(letter.len_utf8(), str::len);
        let quote = if word.is_some() { "\"" } else { "" };
        quoted.extend([quote, &rest[..length], quote]);
        is_in_string ^= letter == '"';
        rest = &rest[length..];
    }
    quoted
}
