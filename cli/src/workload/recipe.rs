//! Random operands whose results can all be checked in far less time than a float64 matmul takes.
//!
//! Each input row is one of a few random patterns, times a signed power of two, both picked by a hash
//! of the row's number. Its sums are then that same multiple of the pattern's. Rows of one kind also have the same
//! residual, so the reference is needed for only one row of each kind.

use std::ops::Range;

use anyhow::Result;
use coc_conformance::quant::Sums;
use coc_conformance::reference::{add_product, rms};
use coc_conformance::{Expected, Finish, HostTensor, RankGroups, Tolerance};
use coc_core::Role;
use coc_ops::{Context, DType, WeightLayout};

use super::weight::{Product, RankWeight};
use crate::shape::Mkn;
use crate::sweep::SweepRow;

const PATTERNS: usize = 7;
const FACTORS: [f64; 4] = [1.0, -1.0, 2.0, -2.0];
const KINDS: usize = PATTERNS * FACTORS.len();

/// One row of each kind, before and after the call.
pub struct Recipe {
    pub inputs: HostTensor,
    pub residuals: Option<HostTensor>,
    pub norm_weight: Option<HostTensor>,
    expected: Expected,
    tolerance: Tolerance,
}

fn kind(row: usize) -> usize {
    ((row + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33) % KINDS
}

/// The matrix of `rows`, in `dtype`, from one row of each kind.
pub fn spread(kinds: &HostTensor, rows: Range<usize>, dtype: DType) -> HostTensor {
    let cols = kinds.extents().1;
    HostTensor::from_fn(dtype, (rows.len(), cols), |row, col| {
        kinds.at(kind(rows.start + row) * cols + col) as f32
    })
}

fn random(seed: usize, dtype: DType, extents: (usize, usize), width: f32) -> HostTensor {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    HostTensor::from_fn(dtype, extents, |_, _| (rng.f32() - 0.5) * width)
}

/// Of each kind, its multiple of its pattern's values.
fn multiples(patterns: &[f64]) -> Vec<f64> {
    FACTORS.iter().flat_map(|factor| patterns.iter().map(move |value| factor * value)).collect()
}

/// Collective: the total of the sums that `members` have.
fn add_across(ctx: &Context, members: &[usize], own: Sums) -> Result<Sums> {
    let mut total = Sums::zeros(own.values.len());
    let all = ctx.all_gather_values(&(own.values, own.leeway))?;
    for (values, leeway) in members.iter().map(|&member| &all[member]) {
        total.leeway.resize(total.leeway.len().max(leeway.len()), [0.0; 2]);
        let parts = values.iter().chain(leeway.as_flattened());
        total
            .values
            .iter_mut()
            .chain(total.leeway.as_flattened_mut())
            .zip(parts)
            .for_each(|(sum, part)| *sum += part);
    }
    Ok(total)
}

impl Recipe {
    /// Collective. It comes with this rank's weight, if the op has one.
    pub fn new(ctx: &Context, row: &SweepRow, groups: &RankGroups) -> Result<(Self, Option<RankWeight>)> {
        let &SweepRow { dtype, layout, shape: Mkn { m, n, .. }, ref keywords, .. } = row;
        let (rank, k, cols, is_plain) =
            (ctx.rank(), row.input_cols(), row.output_cols(), !row.op.has_matmul());
        let summed_k = (if is_plain { 1 } else { k } * groups.summing.len()) as f64;
        // Every call adds to the residual, until rounding swallows the result: in f16 at up to 4096 times its size.
        // Sums of about 1/3 keep that finite however many calls are timed, and keep a gate clear of underflow.
        let width = if keywords.residual || keywords.gated { 2.0 / summed_k.sqrt() } else { 1.0 };

        // The same seed gives the same values, so the second call gives what the first's are rounded to.
        let input_width = if is_plain { width as f32 } else { 1.0 };
        let patterns =
            |dtype| random(2 * groups.gathering[0], dtype, (PATTERNS, k), input_width).to_values().values;
        let given = multiples(&patterns(row.dtype_of(Role::Input)));
        let matrix = |dtype| HostTensor::from_fn(dtype, (KINDS, k), |kind, col| given[kind * k + col] as f32);

        let (weight, Product { sums, inputs, weight_size }) = match row.quantize.codes {
            // A multiple of a row need not have that multiple's codes, so all kinds are multiplied.
            Some(codes) => {
                let (weight, product) = RankWeight::quantised(ctx, row, codes, width as f32, &matrix(dtype))?;
                (Some(weight), product)
            }
            None if is_plain => {
                let sums = Sums { values: patterns(dtype), ..Sums::zeros(0) };
                (None, Product { sums, inputs: given.clone(), weight_size: 1.0 })
            }
            None => {
                let stored = if layout == WeightLayout::Kn { (k, n) } else { (n, k) };
                let (weight, mut sums) =
                    (random(2 * rank + 1, dtype, stored, width as f32), Sums::zeros(PATTERNS * n));
                add_product(&mut sums.values, &patterns(dtype), &weight, layout);
                let product = Product { sums, inputs: given.clone(), weight_size: rms(weight.iter()) };
                (Some(RankWeight::floats(ctx, row, &weight)?), product)
            }
        };
        let mut sums = add_across(ctx, &groups.summing, sums)?;
        if row.quantize.codes.is_none() {
            sums.values = multiples(&sums.values);
        }
        let typical = |values: &[f64], cols: usize| {
            let by_kind: Vec<_> =
                (0..KINDS).map(|kind| rms(values[kind * cols..][..cols].iter().copied())).collect();
            rms((0..m).map(|row| by_kind[kind(row)]))
        };
        let scale = typical(&sums.values, n).max(summed_k.sqrt() * typical(&inputs, k) * weight_size);

        let seed = 2 * (ctx.size() + rank);
        let residuals =
            keywords.residual.then(|| random(seed, row.dtype_of(Role::Residual), (KINDS, cols), 1.0));
        let norm_weight = keywords.norm().map(|_| random(seed + 1, dtype, (1, cols), 4.0));
        let finish = Finish {
            bias: None,
            activation: keywords.activation(),
            gated: keywords.gated,
            residual: residuals.as_ref(),
            norm: norm_weight.as_ref().zip(keywords.norm()),
        };
        let mut expected = finish.apply_with_ties(&sums, (KINDS, n), scale);
        expected.results[Role::Gathered] = Some(matrix(dtype).to_values());
        let inputs = matrix(row.dtype_of(Role::Input));
        let narrowest = Tolerance::narrowest(dtype, keywords.residual, |role| row.dtype_of(role));
        let tolerance = match row.quantize.codes {
            Some(_) => Tolerance::quantised(dtype),
            None if is_plain && !row.op.sums() => Tolerance::NONE,
            None => Tolerance::promised(narrowest, ctx.reduction(), expected.scale),
        };
        Ok((Self { inputs, residuals, norm_weight, expected, tolerance }, weight))
    }

    /// The wrong elements of the result in `role`, whose rows begin at `first_row`, and the first of them.
    pub fn check(&self, role: Role, actual: &HostTensor, first_row: usize) -> (usize, Option<String>) {
        let (expected, cols) = (&self.expected, actual.extents().1);
        let at = |index: usize| kind(first_row + index / cols) * cols + index % cols;
        let tolerance = if role == Role::Gathered { Tolerance::NONE } else { self.tolerance };
        let nearest = |index| expected.nearest(role, at(index), actual.at(index));
        tolerance.check_scaled(actual, nearest, |index| expected.scale_at(role, at(index)))
    }
}
