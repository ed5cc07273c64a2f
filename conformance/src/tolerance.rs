//! When an element is right.

use coc_core::{Float, Role};
use coc_ops::{DType, Reduction, f16};

use crate::HostTensor;
use crate::host::{float_of, round_to};

/// An element is right when `|out - ref| <= factor (|ref| + scale)`. NaN and infinities must match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    factor: f64,
    scale: f64,
}

fn smallest_normal(dtype: DType) -> f64 {
    match float_of(dtype) {
        Float::F16 => f16::MIN_POSITIVE.into(),
        Float::BF16 | Float::F32 => f32::MIN_POSITIVE.into(),
    }
}

impl Tolerance {
    /// Accepts only the expected value itself.
    pub const NONE: Self = Self { factor: 0.0, scale: 0.0 };

    /// The narrowest float that a call with a weight of `weight` rounds to. It rounds the output, the residual if
    /// it has one, and an f32 input.
    pub fn narrowest(weight: DType, has_residual: bool, dtype_of: impl Fn(Role) -> DType) -> DType {
        let is_wide = |role| dtype_of(role) == DType::F32;
        let keeps_f32 = is_wide(Role::Output) && (!has_residual || is_wide(Role::Residual));
        if keeps_f32 && !is_wide(Role::Input) { DType::F32 } else { weight }
    }

    /// What the library promises for results of the typical size `scale`, where `dtype` is the narrowest float
    /// that the call rounds to.
    pub fn promised(dtype: DType, reduction: Reduction, scale: f64) -> Self {
        let (exact, fast) = match float_of(dtype) {
            Float::F16 => (1e-3, 5e-3),
            Float::BF16 => (8e-3, 4e-2),
            Float::F32 => (2e-5, 2e-5),
        };
        Self { factor: if reduction == Reduction::Exact { exact } else { fast }, scale }
    }

    /// What it promises beside a quantised weight, in both modes, for an `input` of this dtype.
    pub fn quantised(input: DType) -> Self {
        Self::promised(input, Reduction::Fast, 0.0)
    }

    /// Whether `actual`, of type `dtype`, is close enough to `expected`.
    pub fn accepts(self, dtype: DType, actual: f64, expected: f64) -> bool {
        let bound = || self.factor * (expected.abs() + self.scale);
        // Subnormals may lie further apart than the bound, so there a value within it may round to one outside.
        let rounds_from_within = || {
            expected.abs() < smallest_normal(dtype)
                && (round_to(dtype, expected - bound())..=round_to(dtype, expected + bound()))
                    .contains(&actual)
        };
        actual == expected
            || (actual.is_nan() && expected.is_nan())
            || (expected.is_finite() && (actual - expected).abs() <= bound())
            // Past either end of the dtype's range, the nearest value is all that can be asked.
            || (self.factor > 0.0 && (actual == round_to(dtype, expected) || rounds_from_within()))
    }

    /// The number of wrong elements, and a description of the first. `expected` gives them by index.
    pub fn check(self, actual: &HostTensor, expected: impl Fn(usize) -> f64) -> (usize, Option<String>) {
        self.check_scaled(actual, expected, |_| self.scale)
    }

    /// As `check`, with a scale of its own for each element. A tolerance of nothing stays one.
    pub fn check_scaled(
        self,
        actual: &HostTensor,
        expected: impl Fn(usize) -> f64,
        scale: impl Fn(usize) -> f64,
    ) -> (usize, Option<String>) {
        let dtype = actual.dtype();
        let accepts =
            |index| Self { scale: scale(index), ..self }.accepts(dtype, actual.at(index), expected(index));
        let mut wrong = (0..actual.count()).filter(|&index| !accepts(index));
        let Some(first) = wrong.next() else { return (0, None) };
        let (row, col) = (first / actual.extents().1, first % actual.extents().1);
        (1 + wrong.count(), Some(format!("[{row}, {col}] is {}, not {}", actual.at(first), expected(first))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_is_relative_to_the_value_and_the_scale() {
        let tolerance = Tolerance::promised(DType::F16, Reduction::Exact, 10.0);
        assert!(tolerance.accepts(DType::F16, 90.09, 90.0));
        assert!(!tolerance.accepts(DType::F16, 90.11, 90.0));
        assert!(!Tolerance::NONE.accepts(DType::BF16, 256.0, 257.0));
    }

    #[test]
    fn a_subnormal_may_round_either_way_only_near_a_tie() {
        let (tolerance, step) = (Tolerance::promised(DType::F16, Reduction::Exact, 0.0), 0.5_f64.powi(24));
        let accepted = |expected: f64| {
            [20.0, 21.0].map(|actual| tolerance.accepts(DType::F16, actual * step, expected * step))
        };
        assert_eq!([20.4, 20.49, 20.6].map(accepted), [[true, false], [true, true], [false, true]]);
    }

    #[test]
    fn nan_and_infinities_must_match() {
        let accepts = |actual, expected| {
            Tolerance::promised(DType::F16, Reduction::Fast, 1.0).accepts(DType::F16, actual, expected)
        };
        assert!(
            accepts(f64::NAN, f64::NAN)
                && accepts(f64::INFINITY, f64::INFINITY)
                && accepts(f64::INFINITY, 1e6)
        );
        assert!(!accepts(f64::NAN, 1.0) && !accepts(1.0, f64::NAN));
        assert!(
            !accepts(1.0, f64::INFINITY)
                && !accepts(f64::NEG_INFINITY, f64::INFINITY)
                && !accepts(f64::INFINITY, 1.0)
        );
    }
}
