//! Calls that are captured in a CUDA graph on a stream of the engine's, and replayed with new inputs.

use coc_core::Role;
use coc_ops::__private::EngineStream;
use coc_ops::{Context, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use crate::runner::StagedCase;
use crate::{HostTensor, PACKED};

pub(super) const CHECKS: &[Listed] = &[
    ("graph replay at decode sizes", decode_sizes),
    ("graph replay from the per-thread stream", per_thread),
];
pub(super) const OVERLAPPED: &[Listed] = &[("graph replay of an overlapped call", overlapped)];

const DECODE: CaseSize = CaseSize { m: 8, k: 64, n: 48, uneven: false };

fn decode_sizes(run: &mut CheckRun) -> Result<()> {
    let stream = EngineStream::new(run.ctx.device())?;
    Op::FUSED.into_iter().try_for_each(|op| replay(run, run.ctx, &stream, op, DECODE))
}

/// NCCL connects on a helper thread, where the per-thread handle would name that thread's stream instead.
fn per_thread(run: &mut CheckRun) -> Result<()> {
    let stream = EngineStream::per_thread(run.ctx.device())?;
    replay(run, run.ctx, &stream, Op::MatmulAllReduce, DECODE)
}

fn overlapped(run: &mut CheckRun) -> Result<()> {
    let stream = EngineStream::new(run.ctx.device())?;
    let (ctx, extents) = (run.ctx.overlapped(2), CaseSize { m: 16 * run.ctx.size(), ..DECODE });
    [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul]
        .into_iter()
        .try_for_each(|op| replay(run, &ctx, &stream, op, extents))
}

fn replay(run: &mut CheckRun, ctx: &Context, stream: &EngineStream, op: Op, extents: CaseSize) -> Result<()> {
    let (dtype, rank) = (run.dtype, run.ctx.rank());
    let mut case = run.random_case(op, extents, true);
    // SAFETY: the stream is on this device, and outlives the handle and all work; each replay is waited for.
    let ctx = &unsafe { ctx.on_stream(stream.handle()) };

    let mut staged = StagedCase::new(ctx, &case, PACKED)?;
    ctx.reserve_outline(&staged.request()?)?;
    let graph = stream.capture(|| staged.call(ctx))?;
    for (_, output) in staged.operands.present().filter(|(role, _)| role.is_written()) {
        run.expect(output.is_untouched(ctx)?, format_args!("{op} ran while it was being captured"));
    }

    for round in 0..2 {
        for own in &mut case.ranks {
            let (before, (rows, k)) = (own.input(), own.input().extents());
            let negated = HostTensor::from_fn(dtype, (rows, k), |row, col| -before.at(row * k + col) as f32);
            own.operands[Role::Input] = Some(negated);
        }
        if let Some(input) = &mut staged.operands[Role::Input] {
            ctx.copy(case.ranks[rank].input().view()?, input.view_mut()?)?;
        }
        // SAFETY: the operands and the context outlive the wait, which the watchdog bounds.
        unsafe { graph.launch() }.and_then(|()| stream.synchronize()).and_then(|()| ctx.status())?;
        run.expect_outputs(ctx, &case, format_args!("replay {round}"), &staged.outputs(ctx)?);
    }
    Ok(())
}
