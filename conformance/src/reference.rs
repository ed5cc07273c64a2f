//! The operations in float64, written from their definitions. It uses no code of the library.

use std::ops::RangeInclusive;

use coc_core::{ByRole, Role};
use coc_ops::WeightLayout;

use crate::case::Case;
use crate::host::round_to;
use crate::quant::{Rows, Sums};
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

/// The product of the two root mean squares, and whether all values are finite.
fn size_of_terms(inputs: impl Iterator<Item = f64>, weights: impl Iterator<Item = f64>) -> (f64, bool) {
    let mut all_finite = true;
    let mut note = |value: &f64| all_finite &= value.is_finite();
    let unit = rms(inputs.inspect(&mut note)) * rms(weights.inspect(&mut note));
    (unit, all_finite)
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

    /// The rank's stacked inputs beside a quantised weight. Each row is quantised as its owner says.
    fn quantised_inputs(&self, rank: usize) -> Rows {
        let mut rows = Rows::default();
        for owner in self.groups(rank).gathering.into_iter().map(|member| &self.ranks[member]) {
            rows.extend(owner.input(), self.quant, &owner.quant);
        }
        rows
    }

    /// The rank's sums before bias, activation and scattering.
    fn sums(&self, rank: usize) -> Sums {
        let (m, _, n) = self.extents(rank);
        let mut sums = Sums::zeros(m * n);
        for member in self.groups(rank).summing {
            if let Some(weight) = self.quant_weight(member) {
                weight.add_product(&mut sums, &self.quantised_inputs(member));
            } else {
                let weight = self.ranks[member].weight();
                add_product(&mut sums.values, &self.stacked_inputs(member), weight, self.layout);
            }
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
        let scale = rms(sums.values.iter().copied()).max(*self.scale_bounds(rank).start());
        let kept = rows.start * n..rows.end * n;
        let leeway = sums.leeway.get(kept.clone()).unwrap_or_default().to_vec();
        let sums = Sums { values: sums.values[kept].to_vec(), leeway };
        let mut expected = finish.apply_with_ties(&sums, (rows.len(), n), scale);
        expected.results[Role::Gathered] =
            self.has(Role::Gathered).then(|| Values { shape: vec![m, k], values: self.stacked_inputs(rank) });
        expected
    }

    /// Bounds on the typical size of the rank's sums that take no matmul. The bias has no part in that size, or a
    /// masked column would hide any error in the others.
    pub(crate) fn scale_bounds(&self, rank: usize) -> RangeInclusive<f64> {
        let summing = self.groups(rank).summing;
        let total_k = summing.iter().map(|&member| self.extents(member).1).sum::<usize>() as f64;
        let (unit, all_finite) = if self.is_quantised() {
            let inputs = summing.iter().flat_map(|&member| self.quantised_inputs(member).values);
            let weights = summing.iter().filter_map(|&member| self.quant_weight(member));
            size_of_terms(inputs, weights.flat_map(|weight| weight.features().flatten()))
        } else {
            let inputs = summing.iter().flat_map(|&member| self.groups(member).gathering);
            let weights = summing.iter().flat_map(|&member| self.ranks[member].weight().iter());
            size_of_terms(inputs.flat_map(|member| self.rounded_input(member)), weights)
        };
        // The upper bound is the Cauchy-Schwarz inequality.
        total_k.sqrt() * unit..=if all_finite { total_k * unit } else { f64::INFINITY }
    }
}
