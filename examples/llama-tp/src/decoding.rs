//! How the next token is chosen: as in transformers' `generate` with `do_sample=False`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};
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

    /// The first of the largest logits, as in PyTorch. `seen` has the tokens that the sequence holds already.
    pub fn choose(&self, mut logits: Vec<f32>, seen: &BTreeSet<u32>) -> Result<u32> {
        dispatch!(Level::new(), simd => self.choose_with(simd, &mut logits, seen))
    }

    /// Its loops over the vocabulary have no branch for each logit, so that they run on vectors.
    #[inline(always)]
    fn choose_with<S: Simd>(&self, simd: S, logits: &mut [f32], seen: &BTreeSet<u32>) -> Result<u32> {
        let are_finite = logits.iter().fold(true, |all, logit| all & logit.is_finite());
        if !are_finite && let Some(logit) = logits.iter().find(|logit| !logit.is_finite()) {
            bail!("a logit is {logit}: the weights are damaged, or overflow in this --dtype");
        }
        if self.repetition_penalty != 1.0 {
            for &token in seen {
                let logit = &mut logits[token as usize];
                *logit = if *logit < 0.0 {
                    *logit * self.repetition_penalty
                } else {
                    *logit / self.repetition_penalty
                };
            }
        }
        let ((vectors, rest), mut largest) =
            (logits.as_chunks::<16>(), f32x16::splat(simd, f32::NEG_INFINITY));
        for &vector in vectors {
            largest = largest.max(vector);
        }
        let largest = rest.iter().copied().fold(largest.reduce_max(), f32::max);
        let before = 16 * vectors.iter().take_while(|vector| !vector.contains(&largest)).count();
        Ok((before + logits[before..].iter().take_while(|&&logit| logit != largest).count()) as u32)
    }
}
