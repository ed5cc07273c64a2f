//! What a checkpoint's `config.json` says, and whether this engine can run it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coc_ops::Activation;
use serde::Deserialize;
use serde_json::Value;

use crate::rope::Rope;

/// Far above any real model, and low enough that products of two sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;

pub struct Config {
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub norm_eps: f32,
    pub activation: Activation,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub tied_head: bool,
    /// How many positions a token attends to, its own included.
    pub window: usize,
    pub rope: Rope,
    /// The most positions that the model is made for.
    pub context: usize,
    pub end_tokens: Vec<u32>,
}

/// The fields as transformers names them.
#[derive(Deserialize)]
struct Stored {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    use_sliding_window: Option<bool>,
}

impl Config {
    /// Reads `config.json`, and the end tokens of `generation_config.json` if there is one.
    pub fn read(config: &Path, generation: Option<&Path>) -> Result<Self> {
        let mut parsed = with_json(config, Self::parse)?;
        // As in transformers, this file replaces the other's end tokens, even with none.
        if let Some(generation) = generation {
            parsed.end_tokens = with_json(generation, end_tokens)?;
        }
        Ok(parsed)
    }

    fn parse(json: &Value) -> Result<Self> {
        let family = json["model_type"].as_str().context("it has no model_type")?;
        ensure!(
            ["llama", "mistral", "qwen2"].contains(&family),
            "the model type {family} is not supported, only llama, mistral and qwen2"
        );
        ensure!(json["quantization_config"].is_null(), "quantised checkpoints are not supported");
        let stored = Stored::deserialize(json)?;
        ensure!(stored.use_sliding_window != Some(true), "use_sliding_window is not supported");

        let heads = size("num_attention_heads", stored.num_attention_heads)?;
        let kv_heads = size("num_key_value_heads", stored.num_key_value_heads.unwrap_or(heads))?;
        ensure!(heads % kv_heads == 0, "{heads} heads do not divide among {kv_heads} key-value heads");
        let head_dim = size("head_dim", stored.head_dim.unwrap_or(stored.hidden_size / heads))?;
        ensure!(head_dim % 2 == 0, "rotary embedding needs an even head_dim, not {head_dim}");
        let activation = match stored.hidden_act.as_deref().unwrap_or("silu") {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            other => bail!("the activation {other} is not supported, only silu, gelu and relu"),
        };
        let window = match (family, json.get("sliding_window")) {
            ("mistral", None) => 4096,
            ("mistral", Some(window)) if !window.is_null() => {
                size("sliding_window", usize::deserialize(window).context("sliding_window")?)?
            }
            _ => usize::MAX,
        };
        let positions = stored.max_position_embeddings.unwrap_or(2048);
        let (rope, context) = Rope::parse(json, head_dim, size("max_position_embeddings", positions)?)?;
        let attention_bias = family == "llama" && stored.attention_bias == Some(true);
        Ok(Self {
            vocab: size("vocab_size", stored.vocab_size)?,
            hidden: size("hidden_size", stored.hidden_size)?,
            intermediate: size("intermediate_size", stored.intermediate_size)?,
            layers: size("num_hidden_layers", stored.num_hidden_layers)?,
            heads,
            kv_heads,
            head_dim,
            norm_eps: stored.rms_norm_eps.unwrap_or(1e-6),
            activation,
            qkv_bias: attention_bias || family == "qwen2",
            output_bias: attention_bias,
            mlp_bias: family == "llama" && stored.mlp_bias == Some(true),
            tied_head: stored.tie_word_embeddings == Some(true),
            window,
            rope,
            context,
            end_tokens: end_tokens(json)?,
        })
    }
}

fn with_json<T>(path: &Path, parse: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
    let read = || parse(&serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot use {}", path.display()))
}

fn size(name: &str, value: usize) -> Result<usize> {
    ensure!((1..=LARGEST_SIZE).contains(&value), "{name} must be 1 to {LARGEST_SIZE}, not {value}");
    Ok(value)
}

fn end_tokens(json: &Value) -> Result<Vec<u32>> {
    match &json["eos_token_id"] {
        Value::Null => Ok(Vec::new()),
        several @ Value::Array(_) => Vec::deserialize(several),
        one => u32::deserialize(one).map(|token| vec![token]),
    }
    .context("eos_token_id must be a token or a list of tokens")
}
