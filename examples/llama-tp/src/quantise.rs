//! Rounds a float checkpoint's weights to the nearest codes as they are loaded, for `--quantize`.

use std::ops::Range;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use coc_ops::layers::StoredTensor;
use coc_ops::{Context, DType, Element, F8E4M3, InputQuant, PreparedWeight, TensorView, Weight, bf16};
use serde::Serialize;

/// The input features that share a scale in int4: a power of two.
const GROUP: usize = 32;
/// The rows that are held as f32 at a time.
const ROWS_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Quantise {
    /// A scale for each output feature, and int8 inputs
    Int8,
    /// A scale for each output feature, and float inputs
    Fp8,
    /// A scale for each 32 input features, and int8 inputs, as in llama.cpp's Q4_0
    Int4,
    /// The LM head's under all of those: int8 with a scale for each token of the vocabulary, and float inputs.
    /// Its errors go straight into the logits, where fp8 weights or int8 inputs would cost 1 to 2% in perplexity.
    #[value(skip)]
    Head,
}

impl Quantise {
    /// The input features that share a scale, where that is not all.
    pub fn group(self) -> Option<usize> {
        (self == Self::Int4).then_some(GROUP)
    }

    /// The columns `inputs` of the stacked `parts`. Each part has whole rows, so that no scale depends on the cut.
    pub fn prepare(
        self,
        ctx: &Context,
        parts: &[StoredTensor],
        inputs: Range<usize>,
    ) -> Result<PreparedWeight> {
        match self {
            Self::Int8 | Self::Head => {
                self.prepare_as(ctx, parts, inputs, |value| value.round_ties_even() as i8)
            }
            Self::Fp8 => self.prepare_as(ctx, parts, inputs, F8E4M3::from_f32),
            Self::Int4 => {
                self.prepare_as(ctx, parts, inputs, |value| value.round_ties_even().clamp(-8.0, 7.0) as i8)
            }
        }
    }

    fn prepare_as<T: Element>(
        self,
        ctx: &Context,
        parts: &[StoredTensor],
        inputs: Range<usize>,
        round: impl Fn(f32) -> T,
    ) -> Result<PreparedWeight> {
        // If the cut falls inside a group, smaller groups repeat the scales.
        let own_group = self.group().map(|group| 1 << (group | inputs.start).trailing_zeros());
        let (mut codes, mut scales, mut n) = (Vec::new(), Vec::new(), 0);
        for part in parts {
            let (rows, k) = (part.shape()[0], part.shape()[1]);
            let group = self.group().unwrap_or(k);
            for first in (0..rows).step_by(ROWS_AT_ONCE) {
                let some = part.clone().narrow(0, first..rows.min(first + ROWS_AT_ONCE))?;
                let values = ctx.to_vec::<f32>(&some.load(ctx, DType::F32)?)?;
                ensure!(values.iter().all(|value| value.is_finite()), "{part:?} holds a NaN or an infinity");
                for row in values.chunks(k) {
                    for start in inputs.clone().step_by(own_group.unwrap_or(k)) {
                        let whole = start / group * group;
                        let scale = self.scale_of(&row[whole..k.min(whole + group)]);
                        let own = &row[start..inputs.end.min(start + own_group.unwrap_or(k))];
                        codes.extend(
                            own.iter().map(|value| round(if scale == 0.0 { 0.0 } else { value / scale })),
                        );
                        scales.push(scale);
                    }
                }
            }
            n += rows;
        }
        let groups = own_group.map_or(1, |group| inputs.len().div_ceil(group));
        // A shard without columns has no scales yet, but one for each row is due.
        scales.resize(n * groups, 0.0);
        let weight = Weight::nk(TensorView::new(&codes, &[n, inputs.len()])?)
            .scale(TensorView::new(&scales, &[n, groups])?);
        Ok(ctx.prepare(match own_group {
            Some(group) => weight.bits(4).block(1, group).input_quant(InputQuant::Int8),
            None if self == Self::Int8 => weight.input_quant(InputQuant::Int8),
            None => weight,
        })?)
    }

    /// In int4 the value of the largest magnitude becomes -8, whatever its sign, so that all 16 codes serve.
    /// That scale has 16 bits, since `prepare` then stores it in 2 bytes.
    fn scale_of(self, values: &[f32]) -> f32 {
        let largest =
            values.iter().fold(0.0_f32, |best, &value| if value.abs() > best.abs() { value } else { best });
        match self {
            Self::Int8 | Self::Head => largest.abs() / 127.0,
            Self::Fp8 => largest.abs() / 448.0,
            Self::Int4 => bf16::from_f32(largest / -8.0).to_f32(),
        }
    }
}
