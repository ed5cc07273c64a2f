//! What a checkpoint's `config.json` says, and whether this engine can run it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coc_ops::Activation;
use serde::Deserialize;
use serde_json::Value;

use crate::decoding::Decoding;
use crate::rope::Rope;
use crate::windows;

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
    pub is_quantised: bool,
    /// For each layer, how many positions a token attends to, its own included.
    pub windows: Vec<usize>,
    /// A setting that is not supported, and the positions up to which it changes nothing.
    pub cache_limit: Option<(&'static str, usize)>,
    pub rope: Rope,
    /// The most positions that the model is made for.
    pub context: usize,
    pub decoding: Decoding,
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
}

impl Config {
    /// Reads `config.json`, and `generation_config.json` if there is one.
    pub fn read(config: &Path, generation: Option<&Path>) -> Result<Self> {
        // As in transformers, the second file replaces all of the first one's settings for decoding.
        let decoding = with_json(generation.unwrap_or(config), Decoding::parse)?;
        with_json(config, |json| Self::parse(json, decoding))
    }

    fn parse(json: &Value, decoding: Decoding) -> Result<Self> {
        let family = json["model_type"].as_str().context("it has no model_type")?;
        ensure!(
            ["llama", "mistral", "ministral", "qwen2"].contains(&family),
            "the model type {family} is not supported, only llama, mistral, ministral and qwen2"
        );
        // `Checkpoint` checks the scheme in full, but only once the weights have been downloaded.
        let method = json["quantization_config"]["quant_method"].as_str().map(str::to_lowercase);
        if let Some(method) =
            method.filter(|it| !["compressed-tensors", "fp8", "gptq", "awq"].contains(&&**it))
        {
            bail!("the quant_method {method} is not supported, only compressed-tensors, fp8, gptq and awq");
        }
        ensure!(json.get("is_causal").is_none_or(|causal| causal == true), "is_causal must be true");
        for name in ["per_layer_config", "kv_sharing_modes"] {
            let value = &json[name];
            let is_off = value.is_null() || value.as_object().is_some_and(|it| it.is_empty());
            ensure!(is_off, "{name} is not supported");
        }
        let stored = Stored::deserialize(json)?;
        let layers = size("num_hidden_layers", stored.num_hidden_layers)?;
        // transformers' defaults for this model type. A null count of KV heads means one for each head.
        let (default_kv_heads, default_positions) = match family {
            "llama" => (None, 2048),
            "qwen2" => (Some(32), 32_768),
            _ => (Some(8), 131_072),
        };
        let kv_heads =
            json.get("num_key_value_heads").map_or(default_kv_heads, |_| stored.num_key_value_heads);

        let heads = size("num_attention_heads", stored.num_attention_heads)?;
        let kv_heads = size("num_key_value_heads", kv_heads.unwrap_or(heads))?;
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
        let positions = stored.max_position_embeddings.unwrap_or(default_positions);
        let (rope, context) = Rope::parse(json, head_dim, size("max_position_embeddings", positions)?)?;
        let attention_bias = family == "llama" && stored.attention_bias == Some(true);
        Ok(Self {
            vocab: size("vocab_size", stored.vocab_size)?,
            hidden: size("hidden_size", stored.hidden_size)?,
            intermediate: size("intermediate_size", stored.intermediate_size)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            norm_eps: stored.rms_norm_eps.unwrap_or(1e-6),
            activation,
            qkv_bias: attention_bias || family == "qwen2",
            output_bias: attention_bias,
            mlp_bias: family == "llama" && stored.mlp_bias == Some(true),
            tied_head: stored.tie_word_embeddings == Some(true),
            is_quantised: !json["quantization_config"].is_null(),
            windows: windows::of_layers(json, family, layers)?,
            cache_limit: windows::cache_limit(json, family)?,
            rope,
            context,
            decoding,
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
