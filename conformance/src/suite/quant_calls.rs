//! Calls with prepared and quantised weights, against the reference.

use coc_core::quant::Codes;
use coc_ops::{Backend, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::keywords::{expect_same_bits, reserve_and_verify};
use super::random::CaseSize;
use super::sample::Sample;
use super::scheme::{Grain, Input, Scheme};
use crate::HostTensor;

pub(super) const CHECKS: &[Listed] = &[
    ("every quantised format on few rows and on many", every_format),
    ("prepared weights that are not quantised", prepared_floats),
];
pub(super) const NARROW: &[Listed] = &[("common quantised formats on aligned shapes", common_formats)];
pub(super) const ONCE: &[Listed] = &[
    ("reserved calls with quantised weights", reserved),
    ("large calls with quantised weights", large),
    ("quantised weights stay small", sizes),
];
pub(super) const REPEATABLE: &[Listed] = &[("all ranks get the same bits from quantised weights", same_bits)];
pub(super) const PREFILL: &[Listed] = &[("a quantised all-reduce of a prefill's size", prefill)];

const fn even(m: usize, k: usize, n: usize) -> CaseSize {
    CaseSize { m, k, n, uneven: false }
}

impl CheckRun<'_> {
    /// This rank's share of `all`, for a check whose calls are local. It then takes as long at any size of the domain.
    pub fn share<T, I: IntoIterator<Item = T>>(&self, all: I) -> impl Iterator<Item = T> + use<T, I> {
        all.into_iter().skip(self.ctx.rank()).step_by(self.ctx.size())
    }
}

/// Every pairing of weight and input, among calls that have every two keywords, shapes and plans together.
pub(super) fn combinations(run: &mut CheckRun, op: Op) -> Result<()> {
    let samples = Sample::covering(&mut run.rng, op, run.dtype);
    let mut schemes = Vec::from_iter(Scheme::pairings(Grain::Tensor));
    run.rng.shuffle(&mut schemes);
    for index in 0..samples.len().max(schemes.len()) {
        let scheme = Scheme { grain: Grain::of_kind(&mut run.rng, index), ..schemes[index % schemes.len()] };
        let sample = samples[index % samples.len()].with_scheme(scheme);
        let extents = sample.extents(&mut run.rng, run.ctx.size());
        run.verify_at(&sample, extents)?;
    }
    Ok(())
}

/// Backends pick their kernels by the format, the rows and the alignment.
fn every_format(run: &mut CheckRun) -> Result<()> {
    let kinds = (0..Grain::KINDS).flat_map(|kind| Scheme::pairings(Grain::Tensor).map(move |it| (kind, it)));
    for (kind, scheme) in run.share(kinds) {
        let is_ragged = run.rng.bool();
        for (m, is_ragged) in [(run.rng.usize(1..=4), is_ragged), (run.rng.usize(17..=24), !is_ragged)] {
            let scheme = Scheme { grain: Grain::of_kind(&mut run.rng, kind), ..scheme };
            let sample = Sample { integers: run.rng.bool(), ..Sample::bare(&mut run.rng, run.dtype) };
            let (k, n) = if is_ragged { (run.rng.usize(1..=140), run.rng.usize(1..=40)) } else { (128, 32) };
            run.verify_at(&sample.with_scheme(scheme), scheme.grain.widen(even(m, k, n)))?;
        }
    }
    Ok(())
}

/// Vendors' fused kernels take few keywords, equal blocks and aligned shapes.
fn common_formats(run: &mut CheckRun) -> Result<()> {
    let size = run.ctx.size();
    for (index, scheme) in Scheme::COMMON.into_iter().enumerate() {
        for (turn, op) in Op::FUSED.into_iter().enumerate() {
            let (bias, integers) = (run.rng.bool(), run.rng.bool());
            let sample = Sample { op, bias, integers, ..Sample::bare(&mut run.rng, run.dtype) };
            let m = if (index + turn) % 2 == 0 { size } else { 32_usize.next_multiple_of(size) };
            run.verify_at(&sample.with_scheme(scheme), scheme.grain.widen(even(m, 128, 32)))?;
        }
    }
    Ok(())
}

fn prepared_floats(run: &mut CheckRun) -> Result<()> {
    for (index, op) in Op::FUSED.into_iter().cycle().take(18).enumerate() {
        let sample = Sample { prepared: true, ..Sample::draw(&mut run.rng, op, run.dtype) };
        let mut extents = sample.extents(&mut run.rng, run.ctx.size());
        // The CPU has a layout of its own for these.
        if index >= Op::FUSED.len() {
            (extents.k, extents.n) = (extents.k.next_multiple_of(2), extents.n.next_multiple_of(32));
        }
        run.verify_at(&sample, extents)?;
    }
    Ok(())
}

fn reserved(run: &mut CheckRun) -> Result<()> {
    for (scheme, op) in
        Scheme::COMMON.into_iter().zip(Op::FUSED.into_iter().filter(|op| !op.has_grid()).cycle())
    {
        let sample = Sample::with_everything(&mut run.rng, op, run.dtype).with_scheme(scheme);
        reserve_and_verify(run, sample, even(1, 256, 16))?;
    }
    Ok(())
}

/// Enough rows for several rounds of a gather, and enough columns for tiles that start inside a block.
fn large(run: &mut CheckRun) -> Result<()> {
    let blocks = Scheme::new(Codes::Fp8, Grain::Block(100, 2), Input::AsItIs);
    let [w8a8, _, _, shifted, .., grouped] = Scheme::COMMON;
    let mut calls = vec![
        (Op::MatmulReduceScatter, blocks, even(70, 3, 1030)),
        (Op::AllGatherMatmul, grouped, even(270, 1030, 3)),
        (Op::AllGatherMatmulV2, shifted, even(270, 1030, 3)),
        (Op::PureMatmul, w8a8, even(130, 320, 272)),
    ];
    // The CPU's tiles of 4 MiB cut the first of these into columns, and the second into rows.
    if run.ctx.backend() == Backend::Cpu {
        calls.push((Op::MatmulAllReduce, blocks, even(512, 1, 2050)));
        calls.extend((run.ctx.size() == 2).then_some((Op::AllGatherMatmul, grouped, even(2100, 4100, 1))));
    }
    for (op, scheme, extents) in calls {
        let sample = Sample { op, bias: true, pitched: true, ..Sample::bare(&mut run.rng, run.dtype) };
        run.verify_at(&sample.with_scheme(scheme), extents)?;
    }
    Ok(())
}

/// Only large all-reduces run in lcoc. This is the least that does on up to four ranks.
fn prefill(run: &mut CheckRun) -> Result<()> {
    for scheme in Scheme::COMMON.into_iter().take(3) {
        let sample =
            Sample { op: Op::MatmulAllReduce, bias: run.rng.bool(), ..Sample::bare(&mut run.rng, run.dtype) };
        run.verify_at(&sample.with_scheme(scheme), even(784, 16, 1024))?;
    }
    Ok(())
}

fn same_bits(run: &mut CheckRun) -> Result<()> {
    for (scheme, m) in Scheme::COMMON.into_iter().zip([1, 19].into_iter().cycle()) {
        let sample = Sample::with_everything(&mut run.rng, Op::MatmulAllReduce, run.dtype);
        let sample = sample.with_scheme(scheme);
        expect_same_bits(run, sample, even(m, 130, 67))?;
    }
    Ok(())
}

/// int8 and fp8 take at most 0.6 of the weight's size in bf16, and int4 0.35.
fn sizes(run: &mut CheckRun) -> Result<()> {
    let (k, n) = (1024, 256);
    for scheme in run.share(Scheme::COMMON) {
        let (least, most) = match scheme.codes {
            Codes::Int4 => (0.25, 0.35),
            Codes::Int8 | Codes::Fp8 => (0.5, 0.6),
        };
        let codes = HostTensor::from_fn(scheme.codes_dtype(), (n, k), |_, _| 1.0);
        let own = scheme.uniform(HostTensor::zeros(run.dtype, (0, k)), codes, [0.3, 1.0], [1.0; 2]);
        let case = run.quant_case(Op::PureMatmul, scheme, |_| own.clone());
        let weight = case.quant_weight(0).expect("the case is quantised").prepare(run.ctx)?;
        let share = weight.nbytes() as f64 / (2 * k * n) as f64;
        run.expect(
            (least..=most).contains(&share),
            format_args!("{scheme} takes {share} of its size in bf16"),
        );
        run.expect((weight.k(), weight.n()) == (k, n), format_args!("[{n}, {k}] became {weight:?}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use coc_ops::mock::MockDomains;
    use coc_ops::{Context, DType};

    use super::*;
    use crate::case::Case;
    use crate::suite::Suite;
    use crate::{PACKED, run_case};

    /// What a faulty backend would compute in place of a case.
    type Fault = fn(&mut Case);

    const SKIPS_QUANTISING: Fault = |case| {
        case.quant.input_quant = None;
        case.ranks
            .iter_mut()
            .for_each(|own| (own.quant.input_scale, own.quant.input_zero_point) = (None, None));
    };
    const SKIPS_ZERO_POINTS: Fault =
        |case| case.ranks.iter_mut().for_each(|own| own.quant.weight_zero_point = None);
    const TAKES_THE_FIRST_GROUPS_SCALE: Fault = |case| {
        for scales in case.ranks.iter_mut().filter_map(|own| own.quant.weight_scale.as_mut()) {
            let groups = scales.extents().1;
            *scales =
                HostTensor::from_fn(DType::F32, scales.extents(), |row, _| scales.at(row * groups) as f32);
        }
    };

    /// Whether this rank finds the results of the `fault` wrong.
    fn notices(suite: &Suite, dtype: DType, scheme: Scheme, integers: bool, fault: Fault) -> bool {
        let (ctx, rng) = (&suite.ctx, fastrand::Rng::with_seed(0));
        let mut run = CheckRun { suite, ctx, dtype, rng, fault: None };
        let sample = Sample { op: Op::MatmulAllReduce, integers, ..Sample::bare(&mut run.rng, dtype) };
        let case = run.case_for(&sample.with_scheme(scheme), even(8, 64, 16));
        let mut computed = case.clone();
        fault(&mut computed);
        run.expect_outputs(ctx, &case, "", &run_case(ctx, &computed, PACKED).unwrap());
        run.fault.is_some()
    }

    #[test]
    fn a_backend_that_leaves_out_a_part_of_a_format_fails() {
        let test = |ctx| {
            let suite = Suite::new(ctx, Context::builder());
            for (&dtype, integers) in DType::FLOATS.iter().flat_map(|dtype| [(dtype, true), (dtype, false)]) {
                for scheme in Scheme::pairings(Grain::Block(1, 32)) {
                    let notices = |fault| notices(&suite, dtype, scheme, integers, fault);
                    let what = format!("{scheme} in {dtype}, integers {integers}");
                    assert!(!notices(|_| ()) && notices(TAKES_THE_FIRST_GROUPS_SCALE), "{what}");
                    assert_eq!(notices(SKIPS_ZERO_POINTS), scheme.zero_point, "{what}");
                    // On fractions, the tolerance of a 16-bit input can be wider than what quantising changes.
                    let may_hide = !integers && dtype != DType::F32;
                    assert!(
                        may_hide || notices(SKIPS_QUANTISING) == (scheme.input != Input::AsItIs),
                        "{what}"
                    );
                }
            }
        };
        MockDomains::new(2).run(test).unwrap();
    }
}
