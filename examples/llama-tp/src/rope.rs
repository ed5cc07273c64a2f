//! The angles of rotary embedding, with the scalings that stretch a model's context.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use serde_json::Value;

pub struct Rope {
    /// Radians per position, for each pair of a head's features.
    frequencies: Vec<f32>,
    amplitude: f32,
}

impl Rope {
    /// Reads a `config.json` of transformers 4 or 5. Also returns `positions` as the scaling extends it.
    pub fn parse(config: &Value, head_dim: usize, positions: usize) -> Result<(Self, usize)> {
        let scaling = &config["rope_scaling"];
        let own = if scaling.is_null() { &config["rope_parameters"] } else { scaling };
        let optional = |name: &str| match [&own[name], &config[name]].into_iter().find(|v| !v.is_null()) {
            None => Ok(None),
            Some(value) => (value.as_f64().filter(|&number| number > 0.0).map(Some))
                .with_context(|| format!("{name} must be a number above 0, not {value}")),
        };
        let required = |name| optional(name)?.with_context(|| format!("its rope scaling has no {name}"));
        ensure!(
            optional("partial_rotary_factor")?.unwrap_or(1.0) == 1.0,
            "partial rotation is not supported"
        );

        let theta = optional("rope_theta")?.unwrap_or(10_000.0);
        let trained = optional("original_max_position_embeddings")?.unwrap_or(positions as f64);
        let plain: Vec<f64> =
            (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64)).collect();
        // Each scaling slows some of the pairs by `factor`; `slowed` says how fully, from 0 to 1.
        let scaled = |factor: f64, slowed: &dyn Fn(usize) -> f64, amplitude: f64| {
            let frequency = |(pair, plain): (usize, &f64)| {
                let share = slowed(pair).clamp(0.0, 1.0);
                (plain * (1.0 - share + share / factor)) as f32
            };
            Self {
                frequencies: plain.iter().enumerate().map(frequency).collect(),
                amplitude: amplitude as f32,
            }
        };
        let stretched = |factor: f64| positions.max((trained * factor) as usize);

        match own["rope_type"].as_str().or(own["type"].as_str()).unwrap_or("default") {
            // Dynamic scaling sets in only past `positions`, where this engine stops.
            "default" | "dynamic" => Ok((scaled(1.0, &|_| 0.0, 1.0), positions)),
            "linear" => {
                let factor = required("factor")?;
                Ok((scaled(factor, &|_| 1.0, 1.0), stretched(factor)))
            }
            "llama3" => {
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                let slowed = |pair: usize| (high - trained * plain[pair] / TAU) / (high - low);
                Ok((scaled(required("factor")?, &slowed, 1.0), positions))
            }
            "yarn" => {
                ensure!(own["mscale_all_dim"].is_null(), "yarn with mscale_all_dim is not supported");
                let factor = optional("factor")?.unwrap_or(positions as f64 / trained);
                let pair_with = |turns: f64| head_dim as f64 / 2.0 * (trained / (turns * TAU)).log(theta);
                let mut first = pair_with(optional("beta_fast")?.unwrap_or(32.0));
                let mut last = pair_with(optional("beta_slow")?.unwrap_or(1.0));
                if own["truncate"] != false {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(head_dim as f64 - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                let amplitude = optional("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
                Ok((scaled(factor, &|pair| (pair as f64 - first) / span, amplitude), stretched(factor)))
            }
            other => {
                bail!("the rope scaling {other} is not supported, only linear, dynamic, llama3 and yarn")
            }
        }
    }

    /// The cosines and the sines of `positions`, each `[positions, head_dim / 2]`.
    pub fn tables(&self, positions: Range<usize>, dtype: DType, device: &Device) -> Result<[Tensor; 2]> {
        let table = |wave: fn(f32) -> f32| {
            let angles = positions.clone().flat_map(|at| self.frequencies.iter().map(move |f| at as f32 * f));
            let values = angles.map(|angle| wave(angle) * self.amplitude).collect();
            Tensor::from_vec(values, (positions.len(), self.frequencies.len()), device)?.to_dtype(dtype)
        };
        Ok([table(f32::cos)?, table(f32::sin)?])
    }
}
