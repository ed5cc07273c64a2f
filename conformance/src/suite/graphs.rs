//! Calls that are captured in a graph on a stream of the engine's, and replayed with new inputs.

use coc_core::Role;
use coc_ops::{Context, Op, Outline, Result, RmsNorm};

use super::check_run::{CheckRun, Listed};
use super::engine_streams::{Capture, Replay, engine_stream};
use super::keywords::{reserve, stage};
use super::plain_sums;
use super::random::CaseSize;
use super::sample::Sample;
use super::scheme::Scheme;
use crate::case::Case;
use crate::runner::StagedCase;
use crate::{HostTensor, Outputs, PACKED, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("graph replay at decode sizes", decode_sizes),
    ("graph replay (gated, residual, norm, mixed, counts)", keywords),
    ("graph replay with quantised weights", quantised),
    ("graph replay of plain sums (residual, norm, counts, all_reduce_with)", sums),
];
pub(super) const OVERLAPPED: &[Listed] = &[("graph replay of an overlapped call", overlapped)];
pub(super) const FUSED: &[Listed] = &[("graph replay of fused kernels between eager calls", fused)];
#[cfg(feature = "cuda")]
pub(super) const PER_THREAD: &[Listed] = &[("graph replay from the per-thread stream", per_thread)];

const DECODE: CaseSize = CaseSize { m: 8, k: 64, n: 48, uneven: false };

fn decode_sizes(run: &mut CheckRun) -> Result<()> {
    let stream = &*engine_stream(run.ctx.device())?;
    Op::FUSED.into_iter().try_for_each(|op| replay(run, run.ctx, stream, op, DECODE))
}

/// NCCL connects on a helper thread, where the per-thread handle would name that thread's stream instead.
#[cfg(feature = "cuda")]
fn per_thread(run: &mut CheckRun) -> Result<()> {
    let stream = coc_ops::__private::EngineStream::per_thread(run.ctx.device())?;
    replay(run, run.ctx, &stream, Op::MatmulAllReduce, DECODE)
}

fn overlapped(run: &mut CheckRun) -> Result<()> {
    let stream = &*engine_stream(run.ctx.device())?;
    for (ctx, short) in [(run.ctx.overlapped(2), 0), (run.ctx.windowed(3), 0), (run.ctx.windowed(5), 1)] {
        let extents = CaseSize { m: 16 * run.ctx.size() - short, ..DECODE };
        [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul]
            .into_iter()
            .try_for_each(|op| replay(run, &ctx, stream, op, extents))?;
    }
    Ok(())
}

/// A kernel that takes a number from the host on each launch would get the same one in every replay.
fn fused(run: &mut CheckRun) -> Result<()> {
    let stream = &*engine_stream(run.ctx.device())?;
    let (ctx, even) = (run.ctx.fused(), CaseSize { m: 2 * run.ctx.size(), ..DECODE });
    // On up to 4 ranks, lcoc takes an all-reduce whose K is this long.
    let long = (Op::MatmulAllReduce, CaseSize { k: 8200, n: 8, ..even });
    for (op, extents) in Op::FUSED.map(|op| (op, even)).into_iter().chain([long]) {
        replay(run, &ctx, stream, op, extents)?;
        let case = run.random_case(op, extents, true);
        let got = run_case(&ctx, &case, PACKED)?;
        run.expect_outputs(&ctx, &case, "after a replay", &got);
    }
    Ok(())
}

fn replay(run: &mut CheckRun, ctx: &Context, stream: &dyn Capture, op: Op, extents: CaseSize) -> Result<()> {
    let (case, ctx) = (run.random_case(op, extents, true), &on(ctx, stream));
    let mut staged = StagedCase::new(ctx, &case, PACKED)?;
    ctx.reserve_outline(&staged.request()?)?;
    capture_and_replay(run, ctx, stream, case, staged)
}

/// The reservation knows neither the call's M nor its counts.
fn keywords(run: &mut CheckRun) -> Result<()> {
    let ops = Op::FUSED.into_iter().filter(|op| !op.has_grid());
    replay_reserved(run, ops.map(|op| (op, None, DECODE)), DECODE.m + 3)
}

/// Few rows and many take different kernels, and one reservation must serve both.
fn quantised(run: &mut CheckRun) -> Result<()> {
    let ops = Op::FUSED.into_iter().filter(|op| !op.has_grid()).cycle();
    let schemes = Scheme::COMMON.into_iter().flat_map(|scheme| [(scheme, 1), (scheme, 24)]);
    let calls =
        ops.zip(schemes).map(|(op, (it, m))| (op, Some(it), it.grain.widen(CaseSize { m, ..DECODE })));
    replay_reserved(run, calls, 40)
}

fn replay_reserved(
    run: &mut CheckRun,
    calls: impl Iterator<Item = (Op, Option<Scheme>, CaseSize)>,
    most_rows: usize,
) -> Result<()> {
    let stream = &*engine_stream(run.ctx.device())?;
    let ctx = &on(run.ctx, stream);
    for (op, scheme, extents) in calls {
        let sample = Sample::with_everything(&mut run.rng, op, run.dtype).with_scheme(scheme);
        let case = run.case_for(&sample, extents);
        let staged = stage(ctx, &sample, &case, PACKED)?;
        reserve(ctx, &sample, &staged, most_rows)?;
        capture_and_replay(run, ctx, stream, case, staged)?;
    }
    Ok(())
}

fn sums(run: &mut CheckRun) -> Result<()> {
    let stream = &*engine_stream(run.ctx.device())?;
    let ctx = &on(run.ctx, stream);
    for op in plain_sums::OPS {
        let sample = Sample { in_place: false, ..Sample::with_everything(&mut run.rng, op, run.dtype) };
        let mut sum = run.sum_for(&sample, (DECODE.m, DECODE.n));
        let mut staged = sum.stage(ctx, PACKED)?;
        let mut outline = Outline::collective(op, run.dtype, DECODE.m + 3, DECODE.n)
            .output(sample.dtype_of(Role::Output))
            .residual(sample.dtype_of(Role::Residual));
        if let Some((gain, norm)) = staged[Role::NormWeight].as_ref().zip(sample.norm) {
            outline = outline.norm(RmsNorm::new(gain.view()?, norm.eps()).offset(norm.offset()));
        }
        ctx.reserve_for(&outline)?;
        let graph = stream.capture(&mut || sum.call(ctx, &mut staged).map(drop))?;
        for round in 0..2 {
            launch(ctx, stream, &*graph)?;
            let got = Outputs::of(ctx, &staged)?;
            run.expect_sum(&sample, &sum, &format!("replay {round}"), &got);
            sum.residual.clone_from(&got.results[Role::Residual]);
        }
    }
    Ok(())
}

fn on(ctx: &Context, stream: &dyn Capture) -> Context {
    // SAFETY: each check's stream is on this device, and outlives the handle and all work; each replay is waited for.
    unsafe { ctx.on_stream(stream.handle()) }
}

/// Replays `graph`, and waits for it.
fn launch(ctx: &Context, stream: &dyn Capture, graph: &dyn Replay) -> Result<()> {
    // SAFETY: the callers' operands and the context outlive the wait, which the watchdog bounds.
    unsafe { graph.launch() }.and_then(|()| stream.synchronize()).and_then(|()| ctx.status())
}

/// Each replay gets new inputs, and the residual that the last one left.
fn capture_and_replay(
    run: &mut CheckRun,
    ctx: &Context,
    stream: &dyn Capture,
    mut case: Case,
    mut staged: StagedCase,
) -> Result<()> {
    let before = staged.outputs(ctx)?.results;
    let graph = stream.capture(&mut || staged.call(ctx))?;
    let is_untouched = staged.outputs(ctx)?.results == before;
    run.expect(is_untouched, format_args!("{} ran while it was being captured", case.op));

    for round in 0..2 {
        for own in &mut case.ranks {
            let (before, (rows, k)) = (own.input(), own.input().extents());
            let negated =
                HostTensor::from_fn(before.dtype(), (rows, k), |row, col| -before.at(row * k + col) as f32);
            own.operands[Role::Input] = Some(negated);
        }
        if let Some(input) = &mut staged.operands[Role::Input] {
            ctx.copy(case.ranks[ctx.rank()].input().view()?, input.view_mut()?)?;
        }
        launch(ctx, stream, &*graph)?;
        let got = staged.outputs(ctx)?;
        run.expect_outputs(ctx, &case, format_args!("replay {round}"), &got);
        case.ranks[ctx.rank()].operands[Role::Residual].clone_from(&got.results[Role::Residual]);
    }
    Ok(())
}
