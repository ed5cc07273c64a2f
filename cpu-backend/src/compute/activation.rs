//! The activations, and the exponential that they and the softmax rest on.

// All of this is vector arithmetic, whose one condition is that the processor has `S`'s instructions.
#![allow(unsafe_op_in_unsafe_fn)]

use std::f32::consts::LOG2_E;

use coc_core::ActivationFn;

use super::simd::Simd;

#[inline(always)]
pub unsafe fn activate<S: Simd>(activation: ActivationFn, x: S) -> S {
    /// `2 sqrt(2 / pi)`, since `(1 + tanh(u)) / 2 = sigmoid(2 u)`.
    const TANH_SCALE: f32 = 1.595_769;
    let sigmoid_of = match activation {
        ActivationFn::None => return x,
        ActivationFn::Relu => return x.if_less(S::zero(), S::zero(), x),
        ActivationFn::LeakyRelu => return x.if_less(S::zero(), x.mul(S::splat(0.01)), x),
        ActivationFn::Gelu => return x.mul(normal_cdf(x)),
        ActivationFn::GeluTanh => x.mul(polynomial(x.mul(x), [TANH_SCALE * 0.044715, TANH_SCALE])),
        ActivationFn::QuickGelu => x.mul(S::splat(1.702)),
        ActivationFn::Sigmoid | ActivationFn::Silu => x,
    };
    let gate = sigmoid(sigmoid_of);
    if matches!(activation, ActivationFn::Sigmoid) { gate } else { x.mul(gate) }
}

/// `exp(x)` for `x <= 0`, down through the subnormals to 0. NaN stays NaN.
#[inline(always)]
pub unsafe fn exp_of_negative<S: Simd>(x: S) -> S {
    /// At this `x` and below, the exponential rounds to 0.
    const FLOOR: f32 = -104.5;
    /// Keeps the power of two normal, so that only the last product can be subnormal.
    const LIFT: u32 = 64;
    /// Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127 + LIFT) as f32;
    /// The first part is short enough that its product with the integer is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.if_less(S::splat(FLOOR), S::splat(FLOOR), x);
    let biased = x.mul_add(S::splat(LOG2_E), S::splat(ROUNDER));
    let power = biased.sub(S::splat(ROUNDER));
    let rest = power.mul_add(S::splat(-LN_2[1]), power.mul_add(S::splat(-LN_2[0]), x));
    let lifted = polynomial(rest, TAYLOR).mul(biased.low_bits_to_exponent());
    lifted.mul(S::splat(f32::from_bits((127 - LIFT) << 23)))
}

#[inline(always)]
unsafe fn sigmoid<S: Simd>(x: S) -> S {
    let (one, small) = (S::splat(1.0), exp_of_negative(S::zero().sub(abs(x))));
    x.if_less(S::zero(), small, one).div(one.add(small))
}

/// `(1 + erf(x / sqrt 2)) / 2`, from its tail so that nothing cancels for negative `x`.
#[inline(always)]
unsafe fn normal_cdf<S: Simd>(x: S) -> S {
    /// A least-squares fit, in relative error, of `tail / (t exp(-x^2 / 2))` for `|x|` up to 14.5.
    const FIT: [f32; 10] = [
        0.018_978_834,
        -0.075_393_83,
        0.080_298_446,
        -0.008_488_043,
        0.042_401_068,
        0.071_238_77,
        0.077_163_525,
        0.094_441_16,
        0.099_618_524,
        0.099_741_56,
    ];
    let one = S::splat(1.0);
    let t = one.div(abs(x).mul_add(S::splat(0.25), one));
    let tail = polynomial(t, FIT).mul(t).mul(exp_of_negative(x.mul(S::splat(-0.5)).mul(x)));
    x.if_less(S::zero(), tail, one.sub(tail))
}

#[inline(always)]
unsafe fn abs<S: Simd>(x: S) -> S {
    x.and_bits(0x7fff_ffff)
}

/// The highest power comes first.
#[inline(always)]
unsafe fn polynomial<S: Simd, const N: usize>(x: S, coefficients: [f32; N]) -> S {
    let mut value = S::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, S::splat(coefficient));
    }
    value
}
