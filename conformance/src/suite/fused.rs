//! The six ops against the reference.

use coc_core::Role;
use coc_ops::{Activation, Linear, Op, Result, WeightLayout};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use crate::case::{Case, RankTensors};
use crate::groups::block;
use crate::{HostTensor, PACKED, Staged, Tolerance, run_case};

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
pub(super) fn random_calls(run: &mut CheckRun, op: Op) -> Result<()> {
    let size = run.ctx.size();
    for round in 0..16 {
        let mut extent = |most: usize| [0, 1, run.rng.usize(..=most)][run.rng.usize(..10).min(2)];
        let extents = match round % 4 {
            // The shapes that vendors' fused kernels take.
            0 => CaseSize { m: 8 * size, k: 64, n: 48, uneven: false },
            kind => CaseSize { m: extent(40), k: extent(70), n: extent(70), uneven: kind == 1 },
        };
        let integers = run.rng.bool();
        let case = run.random_case(op, extents, integers);
        let margins = if round < 4 { PACKED } else { run.margins() };
        let ctx = if round % 3 == 2 { run.ctx.unfused() } else { run.ctx.clone() };
        run.verify_on(&ctx, &case, margins)?;
    }
    Ok(())
}

/// Enough rows and columns for tiles, chunks and overlap.
fn many_chunks(run: &mut CheckRun) -> Result<()> {
    let size = run.ctx.size();
    for op in Op::FUSED.into_iter().filter(|op| !op.is_local()) {
        let (k, n) = if op.sums() { (3, 2100) } else { (2100, 3) };
        let extents = CaseSize { m: 1027.max(2051 / size.div_ceil(4)), k, n, uneven: true };
        let case = run.random_case(op, extents, true);
        let margins = run.margins();
        run.verify_on(run.ctx, &case, margins)?;
    }
    Ok(())
}

/// Vendors pick other kernels for large products, and only large all-reduces run in lcoc.
fn prefill(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    // A stand-in would take minutes at the full size. Its smaller shape still runs in lcoc on up to four ranks.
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
    run.expect_values(format_args!("{m}x{k}x{n}"), &output.result(ctx)?, &expected, Tolerance::NONE);
    Ok(())
}

/// Forces the overlapped plans, in ordinary buffers and in a window, since none would be kept at a check's sizes.
fn overlapped(run: &mut CheckRun) -> Result<()> {
    let size = run.ctx.size();
    for (index, op) in Op::FUSED.into_iter().filter(|op| !op.is_local()).enumerate() {
        // Pieces of 128 rows with no epilogue are multiplied in batches, and a block that is short is padded.
        for (round, (chunks, m)) in
            [(2, 16 * size), (5, 40 * size), (3, 256 * size), (3, 24 * size - 1)].into_iter().enumerate()
        {
            let is_long = round == 2;
            let extents = CaseSize {
                m,
                k: if is_long { 16 } else { 64 },
                n: if is_long { 8 } else { 32 },
                uneven: false,
            };
            let mut case = run.random_case(op, extents, round != 1);
            if is_long {
                case.activation = Activation::None;
                case.ranks.iter_mut().for_each(|rank| rank.operands[Role::Bias] = None);
            }
            let margins = PACKED.map(|_| if is_long { 0 } else { 8 * ((index + round) % 2) });
            for (ctx, buffers) in
                [(run.ctx.overlapped(chunks), "ordinary buffers"), (run.ctx.windowed(chunks), "a window")]
            {
                let got = run_case(&ctx, &case, margins)?;
                run.expect_outputs(
                    &ctx,
                    &case,
                    format_args!("{chunks} chunks in {buffers}, margins {margins:?}"),
                    &got,
                );
            }
        }
    }
    Ok(())
}

/// Each activation of `values`, which rank 0 alone brings to an all-reduce, in rows of `width` copies.
fn activations_of(run: &mut CheckRun, values: &[f32], width: usize) -> Result<()> {
    let dtype = run.dtype;
    let rank = |rank: usize| {
        let input =
            HostTensor::from_fn(dtype, (values.len(), 1), |row, _| if rank == 0 { values[row] } else { 0.0 });
        RankTensors::new(input, HostTensor::from_fn(dtype, (width, 1), |_, _| 1.0))
    };
    let case = Case::new(Op::MatmulAllReduce, WeightLayout::Nk, (0..run.ctx.size()).map(rank).collect());
    for &activation in Activation::ALL {
        for op in [Op::MatmulAllReduce, Op::PureMatmul] {
            let case = Case { op, activation, ..case.clone() };
            let output = run.verify(&case)?;
            // The largest values must not widen the tolerance of the small ones.
            let expected = case.reference(run.ctx.rank());
            run.expect_values(activation, &output, expected.output(), run.tolerance(1.0));
        }
    }
    Ok(())
}

fn activations(run: &mut CheckRun) -> Result<()> {
    let mut values: Vec<f32> = (-48..=48_i8).map(|step| f32::from(step) / 8.0).collect();
    values.extend([-30000.0, -100.0, -20.0, 20.0, 100.0, 30000.0]);
    // Aligned rows take a kernel of their own.
    [1, 16].into_iter().try_for_each(|width| activations_of(run, &values, width))
}

fn special_values(run: &mut CheckRun) -> Result<()> {
    activations_of(run, &[f32::NAN, f32::INFINITY, 1.0, -0.0], 1)?;
    // Infinities of both signs meet only in the sum across ranks.
    let (dtype, size) = (run.dtype, run.ctx.size());
    let rank = |rank: usize| {
        let opposed = if rank == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
        let input = HostTensor::from_rows(dtype, &[[opposed, 1.0], [f32::NEG_INFINITY, 1.0], [2.0, 1.0]]);
        RankTensors::new(input, HostTensor::from_rows(dtype, &[[1.0, 1.0], [0.0, 1.0]]))
    };
    run.verify(&Case::new(Op::MatmulAllReduce, WeightLayout::Nk, (0..size).map(rank).collect())).map(drop)
}

fn repeatable(run: &mut CheckRun) -> Result<()> {
    let extents = CaseSize { m: 19, k: 131, n: 67, uneven: false };
    let mut case = run.random_case(Op::MatmulAllReduce, extents, false);
    case.ranks.iter_mut().for_each(|rank| rank.operands[Role::Bias] = None);
    let first = run.verify(&case)?;
    let all = run.ctx.all_gather_bytes(&first.to_bytes())?;
    run.expect(all[0] == all[run.ctx.rank()], "the bits differ from rank 0's");
    let again = run.verify(&case)?;
    run.expect(first.to_bytes() == again.to_bytes(), "a second run gave other bits");
    Ok(())
}

fn reserved_calls(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    let weight = HostTensor::from_fn(dtype, (5, 7), |_, _| 1.0).upload(ctx)?;
    let linear = Linear::nk(&weight);
    let before = ctx.flops();
    ctx.reserve(Op::MatmulReduceScatter, &linear, 50)?;
    run.expect(ctx.flops() == before, "a reservation counted FLOPs");
    for m in [50, 1, 23] {
        let input =
            HostTensor::from_fn(dtype, (m, 7), |row, col| f32::from(col == 0 && row % 2 == 1)).upload(ctx)?;
        let rows = block(m, ctx.size(), ctx.rank());
        let mut output = Staged::output(ctx, dtype, (rows.len(), 5), 0)?;
        ctx.matmul_reduce_scatter(&input, &linear, output.view_mut()?)?;
        let expected: Vec<_> = rows.flat_map(|row| [(row % 2 * ctx.size()) as f64; 5]).collect();
        run.expect_values(format_args!("M = {m}"), &output.result(ctx)?, &expected, Tolerance::NONE);
    }
    Ok(())
}
