//! The operations in float64, written from their definitions. It uses no code of the library.

use std::ops::RangeInclusive;

use coc_core::{ByRole, Role};
use coc_ops::WeightLayout;

use crate::case::Case;
use crate::host::round_to;
use crate::{Expected, Finish, HostTensor, Values};

/// The root mean square of the finite values; 0 if there are none.
pub fn rms(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values
        .filter(|value| value.is_finite())
        .fold((0.0, 0_u64), |(sum, count), value| (sum + value * value, count + 1));
    (sum / count.max(1) as f64).sqrt()
}

/// Adds `x weight` to `sums`, where `x` holds whole rows of K values and `sums` as many of N.
pub fn add_product(sums: &mut [f64], x: &[f64], weight: &HostTensor, layout: WeightLayout) {
    let (stored_rows, stored_cols) = weight.extents();
    if weight.count() == 0 {
        return;
    }
    let mut stored = vec![0.0; stored_cols];
    for index in 0..stored_rows {
        stored.iter_mut().enumerate().for_each(|(col, value)| *value = weight.at(index * stored_cols + col));
        if layout == WeightLayout::Nk {
            for (sums, x) in sums.chunks_mut(stored_rows).zip(x.chunks(stored_cols)) {
                sums[index] += x.iter().zip(&stored).map(|(x, w)| x * w).sum::<f64>();
            }
        } else {
            for (sums, x) in sums.chunks_mut(stored_cols).zip(x.chunks(stored_rows)) {
                sums.iter_mut().zip(&stored).for_each(|(sum, w)| *sum += x[index] * w);
            }
        }
    }
}

impl Case {
    /// The rank's input, rounded to the weight's dtype.
    fn rounded_input(&self, rank: usize) -> impl Iterator<Item = f64> + Clone {
        let (input, dtype) = (self.ranks[rank].input(), self.dtype());
        let is_wider = input.dtype() != dtype;
        input.iter().map(move |value| if is_wider { round_to(dtype, value) } else { value })
    }

    fn stacked_inputs(&self, rank: usize) -> Vec<f64> {
        self.groups(rank).gathering.iter().flat_map(|&member| self.rounded_input(member)).collect()
    }

    /// The rank's sums before bias, activation and scattering.
    fn sums(&self, rank: usize) -> Vec<f64> {
        let (m, _, n) = self.extents(rank);
        let mut sums = vec![0.0; m * n];
        for member in self.groups(rank).summing {
            add_product(&mut sums, &self.stacked_inputs(member), self.ranks[member].weight(), self.layout);
        }
        sums
    }

    /// What `rank` must get, by the definition of the op.
    pub fn reference(&self, rank: usize) -> Expected {
        let ((m, k, n), sums) = (self.extents(rank), self.sums(rank));
        let rows = self.groups(rank).output_rows(m);
        // Every role is listed, so that a new one is a compile error.
        let ByRole([_input, _weight, bias, norm_weight, residual, _output, _gathered]) =
            &self.ranks[rank].operands;
        let finish = Finish {
            bias: bias.as_ref(),
            activation: self.activation,
            gated: self.gated,
            residual: residual.as_ref(),
            norm: norm_weight.as_ref().zip(self.norm),
        };
        let scale = rms(sums.iter().copied()).max(*self.scale_bounds(rank).start());
        let mut expected = finish.apply(&sums[rows.start * n..rows.end * n], (rows.len(), n), scale);
        expected.results[Role::Gathered] =
            self.has(Role::Gathered).then(|| Values { shape: vec![m, k], values: self.stacked_inputs(rank) });
        expected
    }

    /// Bounds on the typical size of the rank's sums that take no matmul. The bias has no part in that size, or a
    /// masked column would hide any error in the others.
    pub(crate) fn scale_bounds(&self, rank: usize) -> RangeInclusive<f64> {
        let summing = self.groups(rank).summing;
        let total_k = summing.iter().map(|&member| self.extents(member).1).sum::<usize>() as f64;
        let inputs = summing.iter().flat_map(|&member| self.groups(member).gathering);
        let inputs = inputs.flat_map(|member| self.rounded_input(member));
        let weights = summing.iter().flat_map(|&member| self.ranks[member].weight().iter());
        let all_finite = inputs.clone().chain(weights.clone()).all(f64::is_finite);
        let unit = rms(inputs) * rms(weights);
        // The upper bound is the Cauchy-Schwarz inequality.
        total_k.sqrt() * unit..=if all_finite { total_k * unit } else { f64::INFINITY }
    }
}
