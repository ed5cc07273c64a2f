//! What follows a sum, in float64: bias, activation or gate, residual and norm. It uses no code of the library.
//!
//! A value is right within `t (|value| + scale)`. Each step passes on the scale by which it magnifies the error
//! of what it was given.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use coc_core::{ActivationFn, ByRole, NormOptions, Role};
use coc_ops::Activation;

use crate::host::round_to;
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

    /// [`Tolerance::check`] of the result in `role`, with these values and scales.
    pub fn check(&self, role: Role, actual: &HostTensor, tolerance: Tolerance) -> (usize, Option<String>) {
        let values = self.values(role);
        tolerance.check_scaled(actual, |index| values[index], |index| self.scale_at(role, index))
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
    /// The output and the residual that follow from `[rows, n]` sums of the typical size `scale`.
    pub fn apply(&self, sums: &[f64], (rows, n): (usize, usize), scale: f64) -> Expected {
        let cols = if self.gated { n / 2 } else { n };
        let mut expected = Expected { results: ByRole::default(), scale, scales: ByRole::default() };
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

fn norm_row(row: &mut [f64], scales: &mut [f64], weight: &HostTensor, options: NormOptions) {
    let mean_square = row.iter().map(|h| h * h).sum::<f64>() / row.len() as f64;
    let root = (mean_square + f64::from(options.eps())).sqrt();
    for ((h, scale), weight) in row.iter_mut().zip(scales).zip(weight.iter()) {
        let factor = (f64::from(options.offset()) + weight) / root;
        *scale = (h.abs() + *scale) * factor.abs();
        *h *= factor;
    }
}
