//! What follows a sum, in float64: bias, activation or gate, residual and norm. It uses no code of the library.
//!
//! A value is right within `t (|value| + scale)`. Each step passes on the scale by which it magnifies the error
//! of what it was given.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use coc_core::{ActivationFn, ByRole, NormOptions, Role};
use coc_ops::Activation;

use crate::host::round_to;
use crate::interval::Interval;
use crate::quant::Sums;
use crate::{HostTensor, Tolerance, Values};

/// The error of a sum in f32, relative to its scale. It bounds a gated product whose factors both cancel to 0.
const SUM_ERROR: f64 = 2e-5;

/// The steps after a sum.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finish<'a> {
    /// One row, as wide as the sums.
    pub bias: Option<&'a HostTensor>,
    /// What follows the bias.
    pub activation: Activation,
    /// Whether each row has gate features and then as many up features.
    pub gated: bool,
    /// What the residual holds before the call.
    pub residual: Option<&'a HostTensor>,
    /// The norm's weight and constants.
    pub norm: Option<(&'a HostTensor, NormOptions)>,
}

/// What one rank must get.
pub struct Expected {
    /// Every operand that the call writes.
    pub results: ByRole<Option<Values>>,
    /// The typical size of a sum before its bias, for the tolerance.
    pub scale: f64,
    /// Each element's own scale, after a gate, a residual or a norm.
    scales: ByRole<Option<Vec<f64>>>,
    /// What each element can be, if a quantised input has ties.
    intervals: ByRole<Option<Vec<Interval>>>,
}

impl Expected {
    /// The output's elements.
    pub fn output(&self) -> &[f64] {
        self.values(Role::Output)
    }

    /// The elements of the result in `role`.
    pub fn values(&self, role: Role) -> &[f64] {
        self.results[role].as_ref().map_or(&[], |result| &result.values)
    }

    /// The tolerance's scale for one element of the result in `role`.
    pub fn scale_at(&self, role: Role, index: usize) -> f64 {
        self.scales[role].as_ref().map_or(self.scale, |scales| scales[index])
    }

    /// Of the right values of one element, the nearest to `actual`. Without ties there is only one.
    pub fn nearest(&self, role: Role, index: usize, actual: f64) -> f64 {
        self.nearest_beside(self.values(role)[index], role, index, actual)
    }

    /// The same where another program, which may have broken the ties otherwise, has `stated` the element.
    /// What that value misses the right ones by still counts.
    pub fn nearest_beside(&self, stated: f64, role: Role, index: usize, actual: f64) -> f64 {
        match self.intervals[role].as_ref().map(|intervals| intervals[index]) {
            Some(interval) if interval.low < interval.high => {
                interval.nearest(actual) + (stated - interval.nearest(stated))
            }
            _ => stated,
        }
    }

    /// [`Tolerance::check`] of the result in `role`, with these values and scales.
    pub fn check(&self, role: Role, actual: &HostTensor, tolerance: Tolerance) -> (usize, Option<String>) {
        let nearest = |index| self.nearest(role, index, actual.at(index));
        tolerance.check_scaled(actual, nearest, |index| self.scale_at(role, index))
    }
}

/// `activation` by its formula, in a form that does not cancel where `x` is negative.
pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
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

impl Finish<'_> {
    /// As `apply`, where ties may move the sums.
    pub fn apply_with_ties(&self, sums: &Sums, extents: (usize, usize), scale: f64) -> Expected {
        let mut expected = self.apply(&sums.values, extents, scale);
        if !sums.leeway.is_empty() {
            expected.intervals = self.intervals(sums, extents);
        }
        expected
    }

    /// The steps of `apply`, on the intervals in which the sums lie.
    fn intervals(&self, sums: &Sums, (rows, n): (usize, usize)) -> ByRole<Option<Vec<Interval>>> {
        let (cols, mut intervals) = (if self.gated { n / 2 } else { n }, ByRole::default());
        let biased = |at: usize| {
            let value = sums.values[at] + self.bias.map_or(0.0, |bias| bias.at(at % n));
            let [low, high] = sums.leeway[at].map(|added| value + added);
            Interval { low, high }
        };
        // Where silu has its minimum, and the three gelus theirs. The other activations only rise.
        let turn = if self.activation == Activation::Silu { -1.27846 } else { -0.7518 };
        let mut results = Vec::from_iter((0..rows * cols).map(|index| {
            let at = index / cols * n + index % cols;
            let activated = biased(at).map_turning(turn, |x| activate(self.activation, x));
            if self.gated { activated.times(biased(at + cols)) } else { activated }
        }));
        if let Some(residual) = self.residual {
            for (result, before) in results.iter_mut().zip(residual.iter()) {
                *result = result.map(|value| round_to(residual.dtype(), value + before));
            }
            intervals[Role::Residual] = Some(results.clone());
        }
        if let Some((weight, options)) = self.norm {
            results.chunks_mut(cols.max(1)).for_each(|row| norm_intervals(row, weight, options));
        }
        intervals[Role::Output] = Some(results);
        intervals
    }

    /// The output and the residual that follow from `[rows, n]` sums of the typical size `scale`.
    pub fn apply(&self, sums: &[f64], (rows, n): (usize, usize), scale: f64) -> Expected {
        let cols = if self.gated { n / 2 } else { n };
        let (results, scales, intervals) = Default::default();
        let mut expected = Expected { results, scale, scales, intervals };
        let mut keep = |role: Role, values, scales| {
            expected.results[role] = Some(Values { shape: vec![rows, cols], values });
            expected.scales[role] = scales;
        };
        let biased = |at: usize| sums[at] + self.bias.map_or(0.0, |bias| bias.at(at % n));
        let activated = |at| activate(self.activation, biased(at));
        if !self.gated && self.residual.is_none() && self.norm.is_none() {
            keep(Role::Output, (0..rows * n).map(activated).collect(), None);
            return expected;
        }

        let result = |index: usize| {
            let at = index / cols * n + index % cols;
            if !self.gated {
                return (activated(at), scale);
            }
            let (gate, up) = (activated(at), biased(at + cols));
            (gate * up, scale * (gate.abs() + up.abs() + SUM_ERROR * scale))
        };
        let (mut values, mut scales): (Vec<_>, Vec<_>) = (0..rows * cols).map(result).unzip();
        if let Some(residual) = self.residual {
            for ((value, scale), before) in values.iter_mut().zip(&mut scales).zip(residual.iter()) {
                // The residual may cancel the result, but not the result's error.
                *scale = scale.max(value.abs());
                *value = round_to(residual.dtype(), *value + before);
            }
            keep(Role::Residual, values.clone(), Some(scales.clone()));
        }
        if let Some((weight, options)) = self.norm {
            for (row, scales) in values.chunks_mut(cols.max(1)).zip(scales.chunks_mut(cols.max(1))) {
                norm_row(row, scales, weight, options);
            }
        }
        keep(Role::Output, values, Some(scales));
        expected
    }
}

fn norm_intervals(row: &mut [Interval], weight: &HostTensor, options: NormOptions) {
    let mean_square = |end: fn(Interval) -> f64| {
        row.iter().map(|h| end(h.map_turning(0.0, |h| h * h))).sum::<f64>() / row.len() as f64
    };
    let mean_square = Interval { low: mean_square(|it| it.low), high: mean_square(|it| it.high) };
    let inverse_root = mean_square.map(|mean| 1.0 / (mean + f64::from(options.eps())).sqrt());
    for (h, weight) in row.iter_mut().zip(weight.iter()) {
        *h = h.times(inverse_root).map(|h| h * (f64::from(options.offset()) + weight));
    }
}

fn norm_row(row: &mut [f64], scales: &mut [f64], weight: &HostTensor, options: NormOptions) {
    let mean_square = row.iter().map(|h| h * h).sum::<f64>() / row.len() as f64;
    let root = (mean_square + f64::from(options.eps())).sqrt();
    for ((h, scale), weight) in row.iter_mut().zip(scales).zip(weight.iter()) {
        let factor = (f64::from(options.offset()) + weight) / root;
        *scale = (h.abs() + *scale) * factor.abs();
        *h *= factor;
    }
}

#[cfg(test)]
mod tests {
    use coc_ops::DType;

    use super::*;

    #[test]
    fn any_choice_at_ties_is_right_after_every_step_and_a_row_without_ties_has_no_slack() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |extents| HostTensor::from_fn(DType::F32, extents, |_, _| 4.0 * rng.f32() - 2.0);
        for (turn, &activation) in Activation::ALL.iter().cycle().take(400).enumerate() {
            let [gated, adds, norms] = [8, 16, 32].map(|period| turn / period % 2 == 1);
            let cols = if gated { 2 } else { 4 };
            let [sums, shares, bias, residual, gain] =
                [(2, 4), (2, 4), (1, 4), (2, cols), (1, cols)].map(&mut random);
            let (residual, norm) =
                (adds.then_some(&residual), norms.then_some((&gain, NormOptions::new(0.1, 1.0))));
            let finish = Finish { bias: Some(&bias), activation, gated, residual, norm };
            let leeway = [[[-0.25, 0.5]; 4], [[0.0; 2]; 4]].concat();
            let choose = |at: usize| sums.at(at) + shares.at(at).clamp(leeway[at][0], leeway[at][1]);
            let chosen = finish.apply(&Vec::from_iter((0..8).map(choose)), (2, 4), 1.0);
            let expected =
                finish.apply_with_ties(&Sums { values: sums.iter().collect(), leeway }, (2, 4), 1.0);
            for (role, result) in chosen.results.present() {
                for (index, &value) in result.values.iter().enumerate() {
                    let miss = |value: f64| (expected.nearest(role, index, value) - value).abs();
                    assert!(miss(value) < 1e-5 && (index < cols || miss(value + 1e-3) > 9e-4), "{finish:?}");
                }
            }
        }
    }
}
