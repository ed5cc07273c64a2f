//! Calls that are captured in a CUDA graph on a stream of the engine's, and replayed with new inputs.

use coc_ops::__private::{EngineStream, check_support};
use coc_ops::{Context, Linear, Op, Result};

use super::{Extents, Listed, Trial, random_case};
use crate::{HostTensor, Staged, Tolerance, call_op};

pub(super) const CHECKS: &[Listed] = &[
    ("graph replay at decode sizes", decode_sizes),
    ("graph replay from the per-thread stream", per_thread),
];
pub(super) const OVERLAPPED: &[Listed] = &[("graph replay of an overlapped call", overlapped)];

const DECODE: Extents = Extents { m: 8, k: 64, n: 48, uneven: false };

fn decode_sizes(trial: &mut Trial) -> Result<()> {
    let stream = EngineStream::new(trial.ctx.device())?;
    Op::FUSED.into_iter().try_for_each(|op| replay(trial, trial.ctx, &stream, op, DECODE))
}

/// On the thread that makes NCCL's connections, this handle would name another stream.
fn per_thread(trial: &mut Trial) -> Result<()> {
    let stream = EngineStream::per_thread(trial.ctx.device())?;
    replay(trial, trial.ctx, &stream, Op::MatmulAllReduce, DECODE)
}

fn overlapped(trial: &mut Trial) -> Result<()> {
    let stream = EngineStream::new(trial.ctx.device())?;
    let (ctx, extents) =
        (check_support::overlapped(trial.ctx, 2), Extents { m: 16 * trial.ctx.size(), ..DECODE });
    [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul]
        .into_iter()
        .try_for_each(|op| replay(trial, &ctx, &stream, op, extents))
}

fn replay(trial: &mut Trial, ctx: &Context, stream: &EngineStream, op: Op, extents: Extents) -> Result<()> {
    let (dtype, rank) = (trial.dtype, trial.ctx.rank());
    let mut case = random_case(&mut trial.rng, op, dtype, trial.ctx.size(), extents, true);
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
    trial.expect(output.is_untouched(ctx)?, format_args!("{op} ran while it was being captured"));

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
        trial.expect_values(what, &output.result(ctx)?, &expected.values, Tolerance::NONE);
    }
    Ok(())
}
