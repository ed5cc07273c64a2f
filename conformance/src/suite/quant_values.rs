//! Codes, scales and inputs at the ends of their ranges.

use coc_core::Role;
use coc_core::quant::Codes;
use coc_ops::{DType, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use super::sample::Sample;
use super::scheme::{FP8, Grain, INT8, Input, Scheme};
use crate::case::{Case, RankTensors};
use crate::{HostTensor, PACKED, Tolerance, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("every code of a quantised weight", weight_codes),
    ("every code of a quantised input", input_codes),
    ("tiny scales of quantised weights", tiny_scales),
    ("zero, NaN and infinite rows with quantised weights", special_rows),
];
pub(super) const ONCE: &[Listed] = &[("quantised sums do not overflow", no_overflow)];

/// Row counts for the kernels of a decode step and of a prefill.
const FEW_AND_MANY: [usize; 2] = [1, 20];

impl CheckRun<'_> {
    /// A case with nk weights of `scheme`.
    pub fn quant_case(&self, op: Op, scheme: Scheme, rank: impl Fn(usize) -> RankTensors) -> Case {
        Case { quant: scheme.options(), ..self.case_of(op, rank) }
    }

    /// Multiplies on this rank alone. An `exact` result has no tolerance, and any other has no scale to hide behind.
    fn verify_alone(&mut self, scheme: Scheme, own: &RankTensors, exact: bool) -> Result<()> {
        let case = self.quant_case(Op::PureMatmul, scheme, |_| own.clone());
        let (got, expected) = (run_case(self.ctx, &case, PACKED)?, case.reference(self.ctx.rank()));
        let nearest = |index| expected.nearest(Role::Output, index, got.output().at(index));
        let nearest = Vec::from_iter((0..got.output().count()).map(nearest));
        let tolerance = if exact { Tolerance::NONE } else { Tolerance::quantised(self.dtype) };
        let (m, k, n) = case.extents(0);
        self.expect_values(format_args!("{m}x{k}x{n}, {scheme}"), got.output(), &nearest, tolerance);
        Ok(())
    }
}

/// Each output is one weight, so -128 and the fp8 subnormals cannot hide in a sum.
fn weight_codes(run: &mut CheckRun) -> Result<()> {
    let grains = [Grain::Channel, Grain::Block(1, 32)];
    for scheme in run.share(grains.into_iter().flat_map(Scheme::pairings)) {
        let all = scheme.all_codes();
        let codes =
            HostTensor::from_fn(scheme.codes_dtype(), (256, 64), |n, k| all[(n + 37 * k) % all.len()]);
        // A dynamic scale is then 1, but a product has more bits than 16-bit floats do.
        let is_dynamic = matches!(scheme.input, Input::Dynamic(_));
        let x = if is_dynamic { scheme.input.largest() } else { 1.0 };
        for m in FEW_AND_MANY {
            let first = run.rng.usize(..64);
            let input = HostTensor::from_fn(run.dtype, (m, 64), |row, col| {
                -x * f32::from(col == (first + 3 * row) % 64)
            });
            let own = scheme.uniform(input, codes.clone(), [0.25, 127.0], [1.0, -127.0]);
            run.verify_alone(scheme, &own, !is_dynamic)?;
        }
    }
    Ok(())
}

/// Each output is one quantised input: every code, values between codes, and values beyond a static range.
fn input_codes(run: &mut CheckRun) -> Result<()> {
    const K: usize = 64;
    let schemes = Scheme::pairings(Grain::Channel).filter(|it| it.input != Input::AsItIs && !it.zero_point);
    for scheme in run.share(schemes) {
        let as_weight = if scheme.input.codes() == Some(FP8) { Codes::Fp8 } else { Codes::Int8 };
        let all = Scheme { codes: as_weight, ..scheme }.all_codes();
        let between = |share: f32| all.windows(2).map(move |pair| pair[0] + share * (pair[1] - pair[0]));
        let largest = scheme.input.largest();
        let mut values = Vec::from_iter([0.0, 0.25, 0.5, 0.75].into_iter().flat_map(between));
        values.extend([1.04, -1.04, 1.5, -1.5, 100.0, -100.0].map(|factor| factor * largest));
        values.retain(|value| scheme.input.is_static() || value.abs() <= largest);
        run.rng.shuffle(&mut values);
        let identity = HostTensor::from_fn(scheme.codes_dtype(), (K, K), |n, k| f32::from(n == k));
        for m in FEW_AND_MANY {
            let mut values = values.iter().cycle();
            let element = |row, col| if col == row { largest } else { values.next().copied().unwrap_or(0.0) };
            let input = HostTensor::from_fn(run.dtype, (m, K), element);
            run.verify_alone(
                scheme,
                &scheme.uniform(input, identity.clone(), [1.0, 0.0], [1.0, -37.0]),
                true,
            )?;
        }
    }
    Ok(())
}

/// f16 has no scale near 1e-7. It does hold these weights, since a backend may round them to the input's dtype.
fn tiny_scales(run: &mut CheckRun) -> Result<()> {
    const SCALE: f32 = 7.0 / (1 << 26) as f32;
    let schemes = [Grain::Tensor, Grain::Channel, Grain::Block(1, 32)].into_iter().flat_map(Scheme::pairings);
    for scheme in run.share(schemes) {
        let mut all = scheme.all_codes();
        all.retain(|&code| code > 0.0 && code % 4.0 == 0.0);
        let codes =
            HostTensor::from_fn(scheme.codes_dtype(), (16, 64), |_, _| all[run.rng.usize(..all.len())]);
        let m = FEW_AND_MANY[run.rng.usize(..2)];
        let input = HostTensor::from_fn(run.dtype, (m, 64), |_, _| 100.0 * run.rng.f32());
        run.verify_alone(scheme, &scheme.uniform(input, codes, [SCALE, -4.0], [0.9, 5.0]), false)?;
    }
    Ok(())
}

/// Such a row must leave its neighbours alone. One rank has it, and the others get it by the gather or the sum.
fn special_rows(run: &mut CheckRun) -> Result<()> {
    let size = run.ctx.size();
    // The reciprocal of this scale is infinite.
    let tiny = if run.dtype == DType::F16 { 6e-8 } else { 1e-39 };
    for (index, scheme) in Scheme::pairings(Grain::Tensor).enumerate() {
        let scheme = Scheme { grain: [Grain::Channel, Grain::Block(1, 32)][run.rng.usize(..2)], ..scheme };
        let op = Op::FUSED[(index + index / 6) % 6];
        let sample = Sample { op, bias: run.rng.bool(), ..Sample::bare(&mut run.rng, run.dtype) };
        let sample = sample.with_scheme(scheme);
        let (m, k) = (if op.gathers_rows() { 8 * size } else { 8 }, [64, 75][run.rng.usize(..2)]);
        let mut case = run.case_for(&sample, CaseSize { m, k, n: 16, uneven: false });
        let (owner, spoilt) = (&mut case.ranks[run.rng.usize(..size)], run.rng.usize(..k));
        let before = owner.input();
        let input = HostTensor::from_fn(run.dtype, before.extents(), |row, col| match (row, col == spoilt) {
            (0, _) => 0.0,
            (1, true) => f32::NAN,
            (3, true) => f32::INFINITY,
            (4, true) => f32::NEG_INFINITY,
            (5, _) if col / 32 == spoilt / 32 => 0.0,
            (6, _) if scheme.input != Input::AsItIs => tiny * f32::from(col % 2 == 0),
            _ => before.at(row * k + col) as f32,
        });
        owner.operands[Role::Input] = Some(input);
        run.verify_sample(&sample, &case, PACKED)?;
    }
    Ok(())
}

/// The largest products, which saturate 16-bit sums of pairs, and so many that they overflow 32 bits.
fn no_overflow(run: &mut CheckRun) -> Result<()> {
    const K: usize = 1 << 17 | 1 << 13;
    let plain = Scheme::new(Codes::Int8, Grain::Channel, Input::Dynamic(INT8));
    let shifted = Scheme { zero_point: true, input: Input::Shifted, ..plain };
    let calls = [(plain, 1), (plain, 17), (shifted, 2), (Scheme { codes: Codes::Int4, ..shifted }, 1)];
    for (scheme, m) in run.share(calls) {
        let least = scheme.all_codes()[0];
        let codes = HostTensor::from_fn(DType::I8, (4, K), |n, _| if n == 1 { -1.0 - least } else { least });
        let input =
            HostTensor::from_fn(run.dtype, (m, K), |row, _| if row % 2 == 0 { -255.0 } else { 255.0 });
        run.verify_alone(scheme, &scheme.uniform(input, codes, [0.001, 127.0], [1.0, 127.0]), false)?;
    }
    Ok(())
}
