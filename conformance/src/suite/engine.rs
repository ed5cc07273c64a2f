//! A context as an engine uses it: from several threads, on several streams, and with many calls in flight.

use std::thread;
use std::time::Duration;

use coc_core::Role;
use coc_ops::{Activation, Context, Linear, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::domains::joined;
use super::random::{CaseSize, random_case};
use crate::case::Case;
use crate::runner::StagedCase;
use crate::{HostTensor, Outputs, PACKED, Tolerance, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("a context outlives the threads that use it", threads_in_turn),
    ("two threads call at once", threads_at_once),
    ("one shape with two live biases", two_biases),
];
pub(super) const STREAMS: &[Listed] = &[("calls stay in order across a stream switch", stream_switch)];

impl CheckRun<'_> {
    /// Cases that share K, N and the layout but not M, so that a backend's cached operators serve them all.
    fn cases_by_rows(&mut self, op: Op, rows_of_a_rank: &[usize]) -> Vec<Case> {
        let (seed, size) = (self.rng.u64(..), self.ctx.size());
        let case = |&rows: &usize| {
            let extents = CaseSize { m: rows * size, k: 80, n: 96, uneven: false };
            let mut case =
                random_case(&mut fastrand::Rng::with_seed(seed), op, self.dtype, size, extents, false);
            case.activation = Activation::Gelu;
            case
        };
        rows_of_a_rank.iter().map(case).collect()
    }
}

/// A vendor's library may keep an operator's state in the storage of the thread that first used it.
fn threads_in_turn(run: &mut CheckRun) -> Result<()> {
    let ctx = run.ctx;
    for op in [Op::PureMatmul, Op::MatmulAllReduce, Op::AllGatherMatmul] {
        let cases = run.cases_by_rows(op, &[8, 3, 16]);
        for case in &cases[..2] {
            let got = thread::scope(|scope| joined(scope.spawn(|| run_case(ctx, case, PACKED))))?;
            run.expect_outputs(ctx, case, "on a new thread", &got);
        }
        run.verify(&cases[2])?;
    }
    Ok(())
}

/// All ranks must order their collectives alike, so the second thread makes local calls.
fn threads_at_once(run: &mut CheckRun) -> Result<()> {
    let ctx = run.ctx;
    let cases =
        [Op::MatmulReduceScatter, Op::PureMatmul].map(|op| run.cases_by_rows(op, &[4, 1, 8, 2, 4, 5]));
    let run_all = |cases: &[Case]| cases.iter().map(|case| run_case(ctx, case, PACKED)).collect();
    let outputs: [Result<Vec<Outputs>>; 2] =
        thread::scope(|scope| cases.each_ref().map(|cases| scope.spawn(|| run_all(cases))).map(joined));
    for (cases, outputs) in cases.iter().zip(outputs) {
        for (case, got) in cases.iter().zip(&outputs?) {
            run.expect_outputs(ctx, case, "beside another thread", got);
        }
    }
    Ok(())
}

/// Layers of one shape share a plan, which must not keep the first one's bias.
fn two_biases(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype, size) = (run.ctx, run.dtype, run.ctx.size());
    for op in Op::FUSED {
        let extents = CaseSize { m: 8 * size, k: 64, n: 48, uneven: false };
        let case = run.random_case(op, extents, true);
        let cases = [8.0, 24.0].map(|base| {
            let bias = HostTensor::from_fn(dtype, (1, extents.n), |_, col| base + (col % 7) as f32);
            let mut case = Case { activation: Activation::None, ..case.clone() };
            case.ranks.iter_mut().for_each(|rank| rank.operands[Role::Bias] = Some(bias.clone()));
            case
        });
        let mut staged = [StagedCase::new(ctx, &cases[0], PACKED)?, StagedCase::new(ctx, &cases[1], PACKED)?];
        // Nothing waits between the calls, so both biases are in use at once.
        staged.iter_mut().try_for_each(|staged| staged.call(ctx))?;
        for (case, staged) in cases.iter().zip(&staged) {
            run.expect_outputs(ctx, case, "beside another bias", &staged.outputs(ctx)?);
        }
    }
    Ok(())
}

/// A chain of calls, each on another stream than the call whose output it reads.
fn stream_switch(run: &mut CheckRun) -> Result<()> {
    const WIDTH: usize = 64;
    const CALLS: usize = 12;
    let (ctx, dtype, rows) = (run.ctx, run.dtype, 128);
    let engine = run.suite.engine_stream()?;
    // SAFETY: the stream is on this device, and the suite drops it only after this context.
    let handles: [Context; 2] = [ctx.clone(), unsafe { ctx.on_stream(engine.stream) }];

    // Each call moves the columns one to the left. In a sum, only rank 0 has a weight.
    let shift = |factor: f32| {
        HostTensor::from_fn(dtype, (WIDTH, WIDTH), |row, col| factor * f32::from(col == (row + 1) % WIDTH))
    };
    let (local, summed) = (shift(1.0).upload(ctx)?, shift(f32::from(ctx.rank() == 0)).upload(ctx)?);
    let element = |row: usize, col: usize| ((row + col % WIDTH) % 97) as f32;
    let mut input = HostTensor::from_fn(dtype, (rows, WIDTH), element).upload(ctx)?;
    let mut output = ctx.zeros(dtype, &[rows, WIDTH])?;
    ctx.reserve(Op::MatmulAllReduce, &Linear::nk(&summed), rows)?;
    // Rank 0 is late, which stalls the peers' first sum. A later call that did not wait for that sum's
    // stream would then run too early.
    if ctx.rank() == 0 {
        thread::sleep(Duration::from_millis(50));
    }
    for call in 0..CALLS {
        match call % 3 {
            0 => handles[call % 2].matmul_all_reduce(&input, &Linear::nk(&summed), &mut output)?,
            _ => handles[call % 2].pure_matmul(&input, &Linear::nk(&local), &mut output)?,
        }
        std::mem::swap(&mut input, &mut output);
    }
    ctx.synchronize()?;
    let expected =
        HostTensor::from_fn(dtype, (rows, WIDTH), |row, col| element(row, col + CALLS)).to_values();
    let actual = HostTensor::download(ctx, input.view())?;
    run.expect_values("the last output", &actual, &expected.values, Tolerance::NONE);
    Ok(())
}
