//! Calls that are captured in a CUDA graph on a stream of the engine's, and replayed with new inputs.

use coc_ops::__private::{EngineStream, check_support};
use coc_ops::{Context, Linear, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use crate::{HostTensor, Staged, Tolerance, call_op};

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
    let (ctx, extents) =
        (check_support::overlapped(run.ctx, 2), CaseSize { m: 16 * run.ctx.size(), ..DECODE });
    [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul]
        .into_iter()
        .try_for_each(|op| replay(run, &ctx, &stream, op, extents))
}

fn replay(run: &mut CheckRun, ctx: &Context, stream: &EngineStream, op: Op, extents: CaseSize) -> Result<()> {
    let (dtype, rank) = (run.dtype, run.ctx.rank());
    let mut case = run.random_case(op, extents, true);
    // SAFETY: the stream is on this device, and outlives the handle and all work; each replay is waited for.
    let ctx = &unsafe { ctx.on_stream(stream.handle()) };

    let (own, (m, k, _)) = (&case.ranks[rank], case.extents(rank));
    let (mut input, weight) = (own.input.upload(ctx)?, own.weight.upload(ctx)?);
    let bias = own.bias.as_ref().map(|bias| bias.upload(ctx)).transpose()?;
    let linear = Linear::new(&weight, case.layout).activation(case.activation).uneven(extents.uneven);
    let linear = bias.as_ref().map_or(linear, |bias| linear.bias(bias));
    let mut output = Staged::output(ctx, dtype, case.output_extents(rank), 0)?;
    let mut gathered = Staged::output(ctx, dtype, (m, k), 0)?;
    match case.grid {
        Some(grid) => ctx.reserve_2d(grid, &linear, m)?,
        None => ctx.reserve(op, &linear, m)?,
    }
    let graph = stream.capture(|| {
        call_op(ctx, (op, case.grid), input.view(), &linear, output.view_mut()?, Some(gathered.view_mut()?))
    })?;
    run.expect(output.is_untouched(ctx)?, format_args!("{op} ran while it was being captured"));

    for round in 0..2 {
        for own in &mut case.ranks {
            let (before, extents) = (&own.input, own.input.extents());
            own.input =
                HostTensor::from_fn(dtype, extents, |row, col| -before.at(row * extents.1 + col) as f32);
        }
        ctx.copy(case.ranks[rank].input.view()?, &mut input)?;
        // SAFETY: the operands and the context outlive the wait, which the watchdog bounds.
        unsafe { graph.launch() }.and_then(|()| stream.synchronize()).and_then(|()| ctx.status())?;
        let (what, expected) = (format!("replay {round} of {op}"), case.reference(rank).output);
        run.expect_values(what, &output.result(ctx)?, &expected.values, Tolerance::NONE);
    }
    Ok(())
}
