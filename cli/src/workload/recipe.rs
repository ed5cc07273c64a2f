//! Random operands whose results can all be checked in far less time than a float64 matmul takes.
//!
//! Each input row is one of a few random patterns, times a signed power of two, both picked by a hash
//! of the row's number. Its sums are then that same multiple of the pattern's. Rows of one kind also have the same
//! residual, so the reference is needed for only one row of each kind.

use std::ops::Range;

use anyhow::Result;
use coc_conformance::reference::{add_product, rms};
use coc_conformance::{Expected, Finish, HostTensor, RankGroups, Tolerance};
use coc_core::Role;
use coc_ops::{Context, DType, WeightLayout};

use crate::args::Mkn;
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
    /// The narrowest float that the call rounds to.
    narrowest: DType,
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

impl Recipe {
    /// Collective. It comes with this rank's weight.
    pub fn new(ctx: &Context, row: &SweepRow, groups: &RankGroups) -> Result<(Self, HostTensor)> {
        let &SweepRow { dtype, layout, shape: Mkn { m, k, n }, ref keywords, .. } = row;
        let (rank, cols, summed_k) = (ctx.rank(), row.output_cols(), (k * groups.summing.len()) as f64);
        // Every call adds to the residual, until rounding swallows the result: in f16 at up to 4096 times its size.
        // Sums of about 1/3 keep that finite however many calls are timed, and keep a gate clear of underflow.
        let width = if keywords.residual || keywords.gated { 2.0 / summed_k.sqrt() } else { 1.0 };
        let stored = if layout == WeightLayout::Kn { (k, n) } else { (n, k) };
        let weight = random(2 * rank + 1, dtype, stored, width as f32);

        // The same seed gives the same values, so the second call gives what the first's are rounded to.
        let patterns = |dtype| random(2 * groups.gathering[0], dtype, (PATTERNS, k), 1.0).to_values().values;
        let (given, rounded) = (multiples(&patterns(row.dtype_of(Role::Input))), patterns(dtype));
        let matrix = |dtype| HostTensor::from_fn(dtype, (KINDS, k), |kind, col| given[kind * k + col] as f32);

        let mut own = vec![0.0; PATTERNS * n];
        add_product(&mut own, &rounded, &weight, layout);
        let all = ctx.all_gather_values(&own)?;
        let sum = |index: usize| groups.summing.iter().map(|&member| all[member][index]).sum();
        let sums = multiples(&Vec::from_iter((0..PATTERNS * n).map(sum)));
        let typical = |values: &[f64], cols: usize| {
            let by_kind: Vec<_> =
                (0..KINDS).map(|kind| rms(values[kind * cols..][..cols].iter().copied())).collect();
            rms((0..m).map(|row| by_kind[kind(row)]))
        };
        let scale = typical(&sums, n).max(summed_k.sqrt() * typical(&given, k) * rms(weight.iter()));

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
        let mut expected = finish.apply(&sums, (KINDS, n), scale);
        expected.results[Role::Gathered] = Some(matrix(dtype).to_values());
        let inputs = matrix(row.dtype_of(Role::Input));
        let narrowest = Tolerance::narrowest(dtype, keywords.residual, |role| row.dtype_of(role));
        Ok((Self { inputs, residuals, norm_weight, expected, narrowest }, weight))
    }

    /// The wrong elements of the result in `role`, whose rows begin at `first_row`, and the first of them.
    pub fn check(
        &self,
        ctx: &Context,
        role: Role,
        actual: &HostTensor,
        first_row: usize,
    ) -> (usize, Option<String>) {
        let (expected, values, cols) = (&self.expected, self.expected.values(role), actual.extents().1);
        let at = |index: usize| kind(first_row + index / cols) * cols + index % cols;
        let tolerance = match role == Role::Gathered {
            true => Tolerance::NONE,
            false => Tolerance::promised(self.narrowest, ctx.reduction(), expected.scale),
        };
        tolerance.check_scaled(actual, |index| values[at(index)], |index| expected.scale_at(role, at(index)))
    }
}
