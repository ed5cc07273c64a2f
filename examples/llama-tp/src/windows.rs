//! Which layers attend only to a sliding window, by each model type's rules in transformers.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

const DEFAULT_WINDOW: usize = 4096;
/// Qwen2's layers before this one attend to all positions.
const DEFAULT_MAX_WINDOW_LAYERS: usize = 28;

/// The window of a layer that attends to all positions.
pub const FULL: usize = usize::MAX;

fn field<'a, T: Deserialize<'a>>(json: &'a Value, name: &str) -> Result<Option<T>> {
    Option::deserialize(&json[name]).with_context(|| format!("{name} cannot be {}", json[name]))
}

/// For each layer, how many positions a token attends to, its own included.
pub fn of_layers(json: &Value, family: &str, layers: usize) -> Result<Vec<usize>> {
    let has_window = match family {
        "llama" => false,
        "qwen2" => field(json, "use_sliding_window")? == Some(true),
        _ => true,
    };
    let window = match json.get("sliding_window") {
        _ if !has_window => None,
        None => Some(DEFAULT_WINDOW),
        Some(_) => field(json, "sliding_window")?,
    };
    ensure!(window != Some(0), "sliding_window must be above 0");

    let Some(types) = field::<Vec<&str>>(json, "layer_types")? else {
        let first = match family {
            "qwen2" => field(json, "max_window_layers")?.unwrap_or(DEFAULT_MAX_WINDOW_LAYERS),
            _ => 0,
        };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first).unwrap_or(FULL)).collect());
    };
    ensure!(types.len() == layers, "layer_types has {} entries, but there are {layers} layers", types.len());
    let of_type = |kind: &str| match (kind, window) {
        ("full_attention", _) => Ok(FULL),
        ("sliding_attention", Some(window)) => Ok(window),
        ("sliding_attention", None) => {
            bail!("layer_types has sliding_attention, but this {family} model has no sliding_window in use")
        }
        _ => bail!("{kind} in layer_types is not supported, only full_attention and sliding_attention"),
    };
    types.into_iter().map(of_type).collect()
}

/// A setting by which transformers shortens the KV cache but not the mask, and the positions up to which
/// it changes nothing. This engine does not imitate that.
pub fn cache_limit(json: &Value, family: &str) -> Result<Option<(&'static str, usize)>> {
    if family == "qwen2" || !json["layer_types"].is_null() {
        return Ok(None);
    }
    let name = match (family, json.get("sliding_window")) {
        ("llama", Some(window)) if !window.is_null() => "sliding_window",
        ("llama", _) | ("mistral", Some(Value::Null)) => "attention_chunk_size",
        _ => return Ok(None),
    };
    Ok(field(json, name)?.map(|positions| (name, positions)))
}
