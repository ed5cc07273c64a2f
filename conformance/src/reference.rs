//! The operations in float64, written from their definitions. It uses no code of the library.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ops::RangeInclusive;

use coc_core::{ActivationFn, ByRole, Role};
use coc_ops::{Activation, WeightLayout};

use crate::case::Case;
use crate::{HostTensor, Values};

/// What one rank must get.
pub struct Expected {
    /// Every operand that the call writes.
    pub results: ByRole<Option<Values>>,
    /// The typical size of a sum before its bias, for the tolerance.
    pub scale: f64,
}

impl Expected {
    /// The output's elements.
    pub fn output(&self) -> &[f64] {
        self.results[Role::Output].as_ref().map_or(&[], |output| &output.values)
    }
}

/// `activation` by its formula, in a form that does not cancel where `x` is negative.
pub fn activate(activation: Activation, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation.exhaustive() {
        ActivationFn::Relu if x < 0.0 => 0.0,
        ActivationFn::LeakyRelu if x < 0.0 => 0.01 * x,
        ActivationFn::None | ActivationFn::Relu | ActivationFn::LeakyRelu => x,
        ActivationFn::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        ActivationFn::GeluTanh => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)),
        ActivationFn::QuickGelu => x * sigmoid(1.702 * x),
        ActivationFn::Sigmoid => sigmoid(x),
        ActivationFn::Silu => x * sigmoid(x),
    }
}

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
    fn stacked_inputs(&self, rank: usize) -> Vec<f64> {
        self.groups(rank).gathering.iter().flat_map(|&member| self.ranks[member].input().iter()).collect()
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
        // Every role is listed, here and in the results, so that a new one is a compile error.
        let ByRole([_input, _weight, bias, _norm_weight, _residual, _output, _gathered]) =
            &self.ranks[rank].operands;
        let bias = |index: usize| bias.as_ref().map_or(0.0, |bias| bias.at(index % n));
        let values = (rows.start * n..rows.end * n)
            .map(|index| activate(self.activation, sums[index] + bias(index)))
            .collect();
        let output = Values { shape: vec![rows.len(), n], values };
        let gathered = Values { shape: vec![m, k], values: self.stacked_inputs(rank) };
        Expected {
            results: ByRole([
                None,
                None,
                None,
                None,
                None,
                Some(output),
                self.has(Role::Gathered).then_some(gathered),
            ]),
            scale: rms(sums.into_iter()).max(*self.scale_bounds(rank).start()),
        }
    }

    /// The typical size of the rank's sums. The bias has no part in it, or a masked column would hide
    /// any error in the others.
    pub fn scale(&self, rank: usize) -> f64 {
        rms(self.sums(rank).into_iter()).max(*self.scale_bounds(rank).start())
    }

    /// Bounds on [`scale`](Self::scale) that take no matmul.
    pub fn scale_bounds(&self, rank: usize) -> RangeInclusive<f64> {
        let summing = self.groups(rank).summing;
        let total_k = summing.iter().map(|&member| self.extents(member).1).sum::<usize>() as f64;
        let inputs = summing.iter().flat_map(|&member| self.groups(member).gathering);
        let inputs = inputs.flat_map(|member| self.ranks[member].input().iter());
        let weights = summing.iter().flat_map(|&member| self.ranks[member].weight().iter());
        let all_finite = inputs.clone().chain(weights.clone()).all(f64::is_finite);
        let unit = rms(inputs) * rms(weights);
        // The upper bound is the Cauchy-Schwarz inequality.
        total_k.sqrt() * unit..=if all_finite { total_k * unit } else { f64::INFINITY }
    }
}
