//! The six ops against the reference.

use coc_ops::__private::check_support;
use coc_ops::{Activation, Linear, Op, Result, WeightLayout};

use super::{Extents, Listed, Trial, random_case};
use crate::case::{Case, RankTensors};
use crate::{HostTensor, Staged, Tolerance, reference, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("activations", activations),
    ("NaN and infinities", special_values),
    ("reserved calls", reserved_calls),
];
pub(super) const REPEATABLE: &[Listed] = &[("every run gives the same bits", repeatable)];
pub(super) const OVERLAPPED: &[Listed] = &[("overlapped plans on aligned shapes", overlapped)];
pub(super) const PREFILL: &[Listed] = &[("an all-reduce of a prefill's size", prefill)];
pub(super) const LARGE: &[Listed] = &[("calls of many chunks", many_chunks)];

/// Ragged, empty and ordinary shapes, with any pitch, on the default and the unfused plan.
pub(super) fn random_calls(trial: &mut Trial, op: Op) -> Result<()> {
    let size = trial.ctx.size();
    for round in 0..16 {
        let mut extent = |most: usize| [0, 1, trial.rng.usize(..=most)][trial.rng.usize(..10).min(2)];
        let extents = match round % 4 {
            // The shapes that vendors' fused kernels take.
            0 => Extents { m: 8 * size, k: 64, n: 48, uneven: false },
            kind => Extents { m: extent(40), k: extent(70), n: extent(70), uneven: kind == 1 },
        };
        let integers = trial.rng.bool();
        let case = random_case(&mut trial.rng, op, trial.dtype, size, extents, integers);
        let margins = if round < 4 { [0; 4] } else { trial.margins() };
        let ctx = if round % 3 == 2 { trial.ctx.unfused() } else { trial.ctx.clone() };
        trial.verify_on(&ctx, &case, margins)?;
    }
    Ok(())
}

/// Enough rows and columns for tiles, chunks and overlap.
fn many_chunks(trial: &mut Trial) -> Result<()> {
    let size = trial.ctx.size();
    for op in Op::FUSED.into_iter().filter(|&op| op != Op::PureMatmul) {
        let (k, n) = if op.sums() { (3, 2100) } else { (2100, 3) };
        let extents = Extents { m: 1027.max(2051 / size.div_ceil(4)), k, n, uneven: true };
        let case = random_case(&mut trial.rng, op, trial.dtype, size, extents, true);
        let margins = trial.margins();
        trial.verify_on(trial.ctx, &case, margins)?;
    }
    Ok(())
}

/// Vendors pick other kernels at such sizes, and lcoc's all-reduce is used for no smaller ones.
fn prefill(trial: &mut Trial) -> Result<()> {
    let (ctx, dtype) = (trial.ctx, trial.dtype);
    // A stand-in would take minutes. Its shape still reaches lcoc on up to four ranks.
    let (m, k, n) = if ctx.backend().info()?.stand_in { (800, 16, 1024) } else { (2048, 2048, 4096) };
    // Each input row picks one column of the weight, so the reference takes no matmul.
    let picked = |rank: usize, row: usize| (7 * row + rank) % k;
    let element = |rank: usize, col: usize, inner: usize| {
        (((rank * n + col) * k + inner).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as i32 % 3 - 1
    };
    let input = HostTensor::from_fn(dtype, (m, k), |row, inner| f32::from(inner == picked(ctx.rank(), row)));
    let weight = HostTensor::from_fn(dtype, (n, k), |col, inner| element(ctx.rank(), col, inner) as f32);
    let (input, weight) = (input.upload(ctx)?, weight.upload(ctx)?);
    let mut output = Staged::output(ctx, dtype, (m, n), 0)?;
    ctx.matmul_all_reduce(&input, &Linear::nk(&weight), output.view_mut()?)?;
    let sum =
        |at: usize| (0..ctx.size()).map(|rank| element(rank, at % n, picked(rank, at / n))).sum::<i32>();
    let expected: Vec<_> = (0..m * n).map(|at| f64::from(sum(at))).collect();
    trial.expect_values(format_args!("{m}x{k}x{n}"), &output.result(ctx)?, &expected, Tolerance::NONE);
    Ok(())
}

/// The plans are asked for by name, since the default may be the plain one at any size that a check can afford.
fn overlapped(trial: &mut Trial) -> Result<()> {
    let size = trial.ctx.size();
    for (index, op) in Op::FUSED.into_iter().filter(|&op| op != Op::PureMatmul).enumerate() {
        for (chunks, integers) in [(2, true), (4, false)] {
            let extents = Extents { m: 8 * chunks * size, k: 64, n: 32, uneven: false };
            let case = random_case(&mut trial.rng, op, trial.dtype, size, extents, integers);
            let (ctx, margins) = (check_support::overlapped(trial.ctx, chunks), [8 * (index % 2); 4]);
            let got = run_case(&ctx, &case, margins)?;
            trial.expect_outputs(&ctx, &case, format_args!("{chunks} chunks, margins {margins:?}"), &got);
        }
    }
    Ok(())
}

/// Each activation of `values`, which rank 0 alone brings to an all-reduce, in rows of `width` copies.
fn activations_of(trial: &mut Trial, values: &[f32], width: usize) -> Result<()> {
    let dtype = trial.dtype;
    let rank = |rank: usize| {
        let input =
            HostTensor::from_fn(dtype, (values.len(), 1), |row, _| if rank == 0 { values[row] } else { 0.0 });
        RankTensors::new(input, HostTensor::from_fn(dtype, (width, 1), |_, _| 1.0), None)
    };
    let case = Case::new(Op::MatmulAllReduce, WeightLayout::Nk, (0..trial.ctx.size()).map(rank).collect());
    for &activation in Activation::ALL {
        for op in [Op::MatmulAllReduce, Op::PureMatmul] {
            let case = Case { op, activation, ..case.clone() };
            let output = trial.verify(&case)?;
            // The largest values must not widen the tolerance of the small ones.
            trial.expect_values(
                activation,
                &output,
                &case.reference(trial.ctx.rank()).output.values,
                trial.tolerance(1.0),
            );
        }
    }
    Ok(())
}

fn activations(trial: &mut Trial) -> Result<()> {
    let mut values: Vec<f32> = (-48..=48_i8).map(|step| f32::from(step) / 8.0).collect();
    values.extend([-30000.0, -100.0, -20.0, 20.0, 100.0, 30000.0]);
    // Aligned rows take a kernel of their own.
    [1, 16].into_iter().try_for_each(|width| activations_of(trial, &values, width))
}

fn special_values(trial: &mut Trial) -> Result<()> {
    activations_of(trial, &[f32::NAN, f32::INFINITY, 1.0, -0.0], 1)?;
    // Infinities of both signs meet only in the sum across ranks.
    let (dtype, size) = (trial.dtype, trial.ctx.size());
    let rank = |rank: usize| {
        let opposed = if rank == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
        let input = HostTensor::from_rows(dtype, &[[opposed, 1.0], [f32::NEG_INFINITY, 1.0], [2.0, 1.0]]);
        RankTensors::new(input, HostTensor::from_rows(dtype, &[[1.0, 1.0], [0.0, 1.0]]), None)
    };
    trial.verify(&Case::new(Op::MatmulAllReduce, WeightLayout::Nk, (0..size).map(rank).collect())).map(drop)
}

fn repeatable(trial: &mut Trial) -> Result<()> {
    let extents = Extents { m: 19, k: 131, n: 67, uneven: false };
    let mut case =
        random_case(&mut trial.rng, Op::MatmulAllReduce, trial.dtype, trial.ctx.size(), extents, false);
    case.ranks.iter_mut().for_each(|rank| rank.bias = None);
    let first = trial.verify(&case)?;
    let all = trial.ctx.all_gather_bytes(&first.to_bytes())?;
    trial.expect(all[0] == all[trial.ctx.rank()], "the bits differ from rank 0's");
    let again = trial.verify(&case)?;
    trial.expect(first.to_bytes() == again.to_bytes(), "a second run gave other bits");
    Ok(())
}

fn reserved_calls(trial: &mut Trial) -> Result<()> {
    let (ctx, dtype) = (trial.ctx, trial.dtype);
    let weight = HostTensor::from_fn(dtype, (5, 7), |_, _| 1.0).upload(ctx)?;
    let linear = Linear::nk(&weight);
    let before = ctx.flops();
    ctx.reserve(Op::MatmulReduceScatter, &linear, 50)?;
    trial.expect(ctx.flops() == before, "a reservation counted FLOPs");
    for m in [50, 1, 23] {
        let input =
            HostTensor::from_fn(dtype, (m, 7), |row, col| f32::from(col == 0 && row % 2 == 1)).upload(ctx)?;
        let rows = reference::block(m, ctx.size(), ctx.rank());
        let mut output = Staged::output(ctx, dtype, (rows.len(), 5), 0)?;
        ctx.matmul_reduce_scatter(&input, &linear, output.view_mut()?)?;
        let expected: Vec<_> = rows.flat_map(|row| [(row % 2 * ctx.size()) as f64; 5]).collect();
        trial.expect_values(format_args!("M = {m}"), &output.result(ctx)?, &expected, Tolerance::NONE);
    }
    Ok(())
}
