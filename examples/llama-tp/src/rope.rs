//! The angles of rotary embedding, with the scalings that stretch a model's context.

use std::f64::consts::TAU;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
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
        let is_unset = scaling.is_null() || scaling.as_object().is_some_and(|scaling| scaling.is_empty());
        let own = if is_unset { &config["rope_parameters"] } else { scaling };
        ensure!(own.is_null() || own.is_object(), "rope_scaling or rope_parameters cannot be {own}");
        if let Some((name, _)) = own.as_object().into_iter().flatten().find(|(_, value)| value.is_object()) {
            bail!("rope_parameters for each type of layer, such as {name}, are not supported");
        }
        let first_of = |places: &[&Value], name: &str| {
            let given = places.iter().map(|place| &place[name]).find(|value| !value.is_null());
            let number = |value: &Value| {
                let number = value.as_f64().filter(|&number| number > 0.0);
                number.with_context(|| format!("{name} must be a number above 0, not {value}"))
            };
            given.map(number).transpose()
        };
        let optional = |name: &str| first_of(&[own], name);
        let nonzero = |name: &str| if own[name].as_f64() == Some(0.0) { Ok(None) } else { optional(name) };
        let required = |name| optional(name)?.with_context(|| format!("its rope scaling has no {name}"));
        ensure!(
            first_of(&[own, config], "partial_rotary_factor")?.unwrap_or(1.0) == 1.0,
            "partial rotation (partial_rotary_factor) is not supported"
        );

        // Of the settings that may also stand at the top level, only this last one wins there.
        let theta = first_of(&[own, config], "rope_theta")?.unwrap_or(10_000.0);
        let trained =
            first_of(&[config, own], "original_max_position_embeddings")?.unwrap_or(positions as f64);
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
                let factor = optional("factor")?.unwrap_or(positions as f64 / trained);
                let pair_with = |turns: f64| head_dim as f64 / 2.0 * (trained / (turns * TAU)).log(theta);
                let mut first = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
                let mut last = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
                if own.get("truncate").is_none_or(|truncate| truncate == true) {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(head_dim as f64 - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                let gain = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
                let usual = match nonzero("mscale")?.zip(nonzero("mscale_all_dim")?) {
                    Some((mscale, all_dim)) => gain(mscale) / gain(all_dim),
                    None => gain(1.0),
                };
                let amplitude = optional("attention_factor")?.unwrap_or(usual);
                Ok((scaled(factor, &|pair| (pair as f64 - first) / span, amplitude), stretched(factor)))
            }
            other => {
                bail!("the rope scaling {other} is not supported, only linear, dynamic, llama3 and yarn")
            }
        }
    }

    /// The cosines and the sines of `positions`, each `[positions, head_dim / 2]`.
    pub fn tables(&self, positions: Range<usize>) -> [Vec<f32>; 2] {
        [f32::cos, f32::sin].map(|wave| {
            let angles = positions.clone().flat_map(|at| self.frequencies.iter().map(move |f| at as f32 * f));
            angles.map(|angle| wave(angle) * self.amplitude).collect()
        })
    }
}
