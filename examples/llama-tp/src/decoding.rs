//! How the next token is chosen: as in transformers' `generate` with `do_sample=False`.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

/// Settings that change greedy decoding in transformers and that this engine lacks, each with the number
/// that turns it off. Null, false and an empty list turn off any of them.
const UNSUPPORTED: [(&str, Option<f64>); 22] = [
    ("num_beams", Some(1.0)),
    ("guidance_scale", Some(1.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("max_time", None),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("token_healing", None),
    ("watermarking_config", None),
];

pub struct Decoding {
    pub end_tokens: Vec<u32>,
    repetition_penalty: f32,
}

impl Decoding {
    /// Reads a `generation_config.json`, or the same settings in a `config.json`.
    pub fn parse(json: &Value) -> Result<Self> {
        for (name, off) in UNSUPPORTED {
            let value = &json[name];
            let is_off = match value {
                Value::Null | Value::Bool(false) => true,
                Value::Array(items) => items.is_empty(),
                _ => off.is_some() && value.as_f64() == off,
            };
            ensure!(is_off, "{name} is {value}, which is not supported");
        }
        ensure!(
            json["cache_implementation"] != "quantized",
            "a quantized cache_implementation is not supported"
        );
        let end_tokens = match &json["eos_token_id"] {
            Value::Null => Ok(Vec::new()),
            several @ Value::Array(_) => Vec::deserialize(several),
            one => u32::deserialize(one).map(|token| vec![token]),
        };
        let penalty = &json["repetition_penalty"];
        let repetition_penalty = if penalty.is_null() { Some(1.0) } else { penalty.as_f64() };
        Ok(Self {
            end_tokens: end_tokens.context("eos_token_id must be a token or a list of tokens")?,
            repetition_penalty: repetition_penalty
                .filter(|&penalty| penalty > 0.0)
                .with_context(|| format!("repetition_penalty must be a number above 0, not {penalty}"))?
                as f32,
        })
    }

    /// The first of the largest logits, as in PyTorch. `seen` says which tokens the sequence holds already.
    pub fn choose(&self, logits: &[f32], seen: &[bool]) -> Result<u32> {
        let (mut best, mut largest) = (0, f32::NEG_INFINITY);
        for ((token, &logit), &is_seen) in (0..).zip(logits).zip(seen) {
            ensure!(
                logit.is_finite(),
                "a logit is {logit}: the weights are damaged, or overflow in this --dtype"
            );
            let score = match is_seen {
                false => logit,
                true if logit < 0.0 => logit * self.repetition_penalty,
                true => logit / self.repetition_penalty,
            };
            if score > largest {
                (best, largest) = (token, score);
            }
        }
        Ok(best)
    }
}
