//! Every kernel, on every instruction set of this processor, against f64.

mod elementwise;
mod gemm;
mod operand;
mod quant;
mod sum;

use coc_core::{Activation, ActivationFn, DType, Float, Kernel};
use fastrand::Rng;
use half::{bf16, f16};

use super::{Compute, IntDot, Isa, Reader, ThreadPool};

fn computes(threads: usize) -> Vec<Compute> {
    Isa::available()
        .map(|isa| Compute { isa, int_dot: IntDot::fastest(isa), pool: ThreadPool::new(threads).unwrap() })
        .collect()
}

fn run(compute: &mut Compute, kernel: Kernel) {
    // SAFETY: tests build kernels from live `Operand`s of matching extents.
    kernel.without_empty_extents(|kernel| unsafe { compute.run(kernel) }).unwrap();
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Mostly small, and now and then large enough for threads.
fn extents(rng: &mut Rng) -> (usize, usize) {
    match rng.u8(..40) {
        0 => (rng.usize(1..3), rng.usize(140_000..150_000)),
        1 => (rng.usize(400..500), rng.usize(400..500)),
        _ => (rng.usize(..9), rng.usize(..130)),
    }
}

/// Random values that `dtype` holds exactly.
fn random(rng: &mut Rng, dtype: DType, len: usize) -> Vec<f32> {
    (0..len).map(|_| round(dtype, 2.0 * rng.f32() - 1.0)).collect()
}

fn round(dtype: DType, value: f32) -> f32 {
    match dtype.float().unwrap() {
        Float::F16 => f16::from_f32(value).to_f32(),
        Float::BF16 => bf16::from_f32(value).to_f32(),
        Float::F32 => value,
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    unsafe extern "C" {
        safe fn erfc(x: f64) -> f64;
    }
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation.exhaustive() {
        ActivationFn::None => x,
        ActivationFn::Relu if x < 0.0 => 0.0,
        ActivationFn::LeakyRelu if x < 0.0 => 0.01 * x,
        ActivationFn::Relu | ActivationFn::LeakyRelu => x,
        ActivationFn::Gelu => x * erfc(-x / 2f64.sqrt()) / 2.0,
        ActivationFn::GeluTanh => {
            x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)))
        }
        ActivationFn::QuickGelu => x * sigmoid(1.702 * x),
        ActivationFn::Sigmoid => sigmoid(x),
        ActivationFn::Silu => x * sigmoid(x),
    }
}

/// The two factors of each output that an epilogue makes from rows of `cols` biased results.
fn activated_and_up(results: &[f64], cols: usize, activation: Activation, gated: bool) -> Vec<(f64, f64)> {
    let factors = |row: &[f64]| {
        let (gates, ups) = row.split_at(if gated { cols / 2 } else { cols });
        let ups = ups.iter().copied().chain(std::iter::repeat(1.0));
        Vec::from_iter(gates.iter().map(|&gate| activate(activation, gate)).zip(ups))
    };
    results.chunks(cols.max(1)).flat_map(factors).collect()
}

/// Allows one rounding to `dtype`, on top of an error of `slack(expected)` in f32.
fn assert_close(got: &[f64], expected: &[f64], dtype: DType, slack: impl Fn(f64) -> f64, case: &str) {
    assert_close_at(got, expected, dtype, |index| slack(expected[index]), case);
}

/// The same, with the slack of each index.
fn assert_close_at(got: &[f64], expected: &[f64], dtype: DType, slack: impl Fn(usize) -> f64, case: &str) {
    let (half_ulp, smallest) = match dtype.float().unwrap() {
        Float::F16 => (2f64.powi(-11), 2f64.powi(-24)),
        Float::BF16 => (2f64.powi(-8), 2f64.powi(-133)),
        Float::F32 => (2f64.powi(-24), 2f64.powi(-149)),
    };
    assert_eq!(got.len(), expected.len());
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let right = match expected.is_finite() {
            true => (got - expected).abs() <= half_ulp * expected.abs() + smallest / 2.0 + slack(index),
            false => got == expected || (got.is_nan() && expected.is_nan()),
        };
        assert!(right, "{case}: element {index} is {got:e}, expected {expected:e}");
    }
}

fn assert_same(got: &[f64], expected: &[f64], case: &str) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        let same = got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan());
        assert!(same, "{case}: element {index} is {got:e}, expected {expected:e}");
    }
}

#[test]
fn a_thread_count_out_of_range_is_refused() {
    for threads in [0, usize::MAX] {
        let error = Compute::new(threads).err().unwrap();
        assert!(error.to_string().contains(&format!("threads per rank, got {threads}")), "{error}");
    }
}
