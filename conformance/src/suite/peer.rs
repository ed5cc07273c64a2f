//! The CUDA backend's peer kernel, which a forced plan reaches without a proof.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use coc_core::{Float, Role};
use coc_ops::__private::{EngineStream, Graph};
use coc_ops::{Context, DType, Op, Outline, Result, TensorView};

use super::check_run::{CheckRun, Listed};
use super::keywords::{expect_same_bits, reserve, stage};
use super::random::CaseSize;
use super::sample::{Plan, Residual, Sample};
use super::scheme::Scheme;
use crate::{HostTensor, Outputs, PACKED, Staged, Tolerance};

pub(super) const CHECKS: &[Listed] = &[
    ("peer kernel: matmul_all_reduce (residual, norm, mixed)", |run| combinations(run, Op::MatmulAllReduce)),
    ("peer kernel: all_reduce (residual, norm, mixed)", |run| combinations(run, Op::AllReduce)),
    ("peer kernel: no value stands for missing data", special_values),
];
pub(super) const ONCE: &[Listed] = &[
    ("peer kernel: all_reduce_with (residual, norm, mixed)", |run| combinations(run, Op::AllReduceWith)),
    ("peer kernel: quantised weights", quantised),
    ("peer kernel: shapes change between calls in flight", changing_shapes),
    ("peer kernel: all ranks get the same bits, whatever their pitch", same_bits),
    ("peer kernel: partials are added in f32, in rank order", rank_order),
    ("peer kernel: an input may be overwritten as soon as the call is queued", overwritten_input),
    ("peer kernel: operands need not be memory that can be shared", unshareable_memory),
    ("peer kernel: each graph replay is a new round", replayed_sum),
    ("peer kernel: graph replay between other calls (residual, norm, mixed)", replayed_linear),
];

/// Long enough for the other ranks' kernels to look for this one's data before it is there.
const LATENESS: Duration = Duration::from_millis(20);

fn sample_of(run: &mut CheckRun, op: Op) -> Sample {
    Sample { plan: Plan::Peer, ..Sample::with_everything(&mut run.rng, op, run.dtype) }
}

fn be_late(ctx: &Context, turn: usize) {
    if ctx.rank() == turn % ctx.size() {
        thread::sleep(LATENESS);
    }
}

/// The handle that forces the peer kernel, once it is known to take it for a sum of `tensor`.
fn handle_for(run: &mut CheckRun, tensor: TensorView) -> Result<Context> {
    let (ctx, outline) =
        (run.ctx.fused(), Outline::collective(Op::AllReduce, tensor.dtype(), tensor.rows(), tensor.cols()));
    run.expect_peer_plan(ctx.explain(&outline)?);
    Ok(ctx)
}

/// Sums each rank's `row`, and compares the bits. Any NaN stands for another.
fn expect_sum<const N: usize>(run: &mut CheckRun, dtype: DType, row: [f32; N], due: [f32; N]) -> Result<()> {
    let mut sum = HostTensor::from_rows(dtype, &[row]).upload(run.ctx)?;
    handle_for(run, sum.view())?.all_reduce_in_place(&mut sum)?;
    let got = Vec::from_iter(HostTensor::download(run.ctx, sum.view())?.iter().map(|value| value as f32));
    let is_same = |(got, due): (&f32, f32)| got.to_bits() == due.to_bits() || (got.is_nan() && due.is_nan());
    run.expect(got.iter().zip(due).all(is_same), format_args!("{got:?}, not {due:?}"));
    Ok(())
}

fn combinations(run: &mut CheckRun, op: Op) -> Result<()> {
    for sample in Sample::covering(&mut run.rng, op, run.dtype) {
        let (sample, extents) =
            (Sample { plan: Plan::Peer, ..sample }, sample.extents(&mut run.rng, run.ctx.size()));
        match op.has_matmul() {
            true => run.verify_at(&sample, extents)?,
            false => run.verify_sum(&sample, (extents.m, extents.n))?,
        }
    }
    Ok(())
}

/// Some kernels take a negative zero or a NaN to mean that a peer has not written yet, and flush subnormals to find it.
fn special_values(run: &mut CheckRun) -> Result<()> {
    let subnormal = match run.dtype.float()? {
        Float::F16 => -(2f32.powi(-24)),
        Float::BF16 | Float::F32 => -f32::MIN_POSITIVE / 16.0,
    };
    let row = [-0.0, subnormal, 0.0, f32::NAN, f32::from_bits(u32::MAX), f32::INFINITY, -0.0, 1.0];
    let ranks = run.ctx.size() as f32;
    expect_sum(run, run.dtype, row, row.map(|value| value * ranks))
}

fn quantised(run: &mut CheckRun) -> Result<()> {
    for (index, scheme) in Scheme::COMMON.into_iter().enumerate() {
        let sample = sample_of(run, Op::MatmulAllReduce).with_scheme(scheme);
        run.verify_at(&sample, scheme.grain.widen(CaseSize { m: 1 + index, k: 64, n: 48, uneven: false }))?;
    }
    Ok(())
}

/// A block's channels then carry rows of other lengths, with other blocks as mates, and sit out some calls. The longest
/// row takes several rounds. There are enough calls for the tags to wrap.
fn changing_shapes(run: &mut CheckRun) -> Result<()> {
    let shapes = [(3, 2056), (1, 8), (2, 3001), (140, 8), (1, 33_000), (2, 1030), (700, 1), (1, 4096)];
    let mut calls = Vec::new();
    for (index, shape) in shapes.into_iter().chain([(2, 24); 16]).enumerate() {
        let mut sample = sample_of(run, Op::AllReduce);
        sample.norm = sample.norm.filter(|_| shape.1 > 1 && index % 5 != 3);
        sample.wide[Role::NormWeight] &= sample.norm.is_some();
        let (sum, margins) = (run.sum_for(&sample, shape), run.margins_if(sample.pitched));
        let staged = sum.stage(run.ctx, margins)?;
        calls.push((sample, sum, staged));
    }
    for (turn, (_, sum, staged)) in calls.iter_mut().enumerate() {
        let input = staged[Role::Input].as_ref().expect("the partial is always staged");
        let ctx = handle_for(run, input.view()?)?;
        if turn % 4 == 0 {
            be_late(&ctx, turn / 4);
        }
        sum.call(&ctx, staged)?;
    }
    for (turn, (sample, sum, staged)) in calls.iter().enumerate() {
        run.expect_sum(sample, sum, &format!("call {turn}"), &Outputs::of(run.ctx, staged)?);
    }
    Ok(())
}

fn same_bits(run: &mut CheckRun) -> Result<()> {
    for (m, n, residual) in [(1, 4096, Residual::Own), (5, 67, Residual::Own), (2, 1040, Residual::None)] {
        let mut sample = Sample { residual, ..sample_of(run, Op::MatmulAllReduce) };
        sample.wide[Role::Residual] &= residual == Residual::Own;
        expect_same_bits(run, sample, CaseSize { m, k: 5, n, uneven: false })?;
    }
    Ok(())
}

fn rank_order(run: &mut CheckRun) -> Result<()> {
    let (rank, size) = (run.ctx.rank(), run.ctx.size());
    // In the dtype's own precision, or from the right, these give other sums.
    for (dtype, terms) in [(DType::F32, [1e8, 1.0, -1e8, 1.0]), (DType::BF16, [256.0, 1.0, -256.0, 2.0])] {
        let term = |rank: usize| terms[rank % terms.len()];
        let due = HostTensor::from_rows(dtype, &[[(0..size).map(term).sum::<f32>()]]).at(0) as f32;
        expect_sum(run, dtype, [term(rank); 8], [due; 8])?;
    }
    Ok(())
}

/// A kernel that reads its peers' inputs would meet the NaN.
fn overwritten_input(run: &mut CheckRun) -> Result<()> {
    let (dtype, size) = (run.dtype, run.ctx.size());
    let filled = |value| HostTensor::from_fn(dtype, (2, 64), move |_, _| value).upload(run.ctx);
    let (mut input, spoilt) = (filled((1 + run.ctx.rank()) as f32)?, filled(f32::NAN)?);
    let mut output = Staged::output(run.ctx, dtype, (2, 64), 0)?;
    let ctx = handle_for(run, input.view())?;
    be_late(&ctx, 1);
    ctx.all_reduce(&input, output.view_mut()?)?;
    ctx.copy(&spoilt, &mut input)?;
    let due = [(size * (size + 1) / 2) as f64; 128];
    run.expect_values("the sum", &output.result(&ctx)?, &due, Tolerance::NONE);
    Ok(())
}

/// The driver gives no handle for mapped host memory, just as for PyTorch's expandable segments.
fn unshareable_memory(run: &mut CheckRun) -> Result<()> {
    let (size, word) = (run.ctx.size(), EngineStream::per_thread(run.ctx.device())?.mapped_word()?);
    word.store(((1 + run.ctx.rank()) as f32).to_bits(), Ordering::Release);
    // SAFETY: the device can reach the word, which outlives the wait below.
    let input = unsafe {
        TensorView::from_raw_parts(run.ctx.device(), word.as_ptr().cast(), DType::F32, &[1, 1], None)?
    };
    let mut output = Staged::output(run.ctx, DType::F32, (1, 1), 0)?;
    let ctx = handle_for(run, input)?;
    ctx.all_reduce(input, output.view_mut()?).and(ctx.synchronize())?;
    run.expect_values("the sum", &output.result(&ctx)?, &[(size * (size + 1) / 2) as f64], Tolerance::NONE);
    Ok(())
}

/// Replays `graph` and waits for it. Ranks may be threads in one CUDA context, so none goes on before all have launched.
fn replay(ctx: &Context, stream: &EngineStream, graph: &Graph, turn: usize) -> Result<()> {
    ctx.all_gather_bytes(&[])?;
    be_late(ctx, turn);
    // SAFETY: the callers' operands and the context outlive the wait, which the watchdog bounds.
    let launched = unsafe { graph.launch() }.and(ctx.all_gather_bytes(&[]));
    stream.synchronize().and(launched).and_then(|_| ctx.status())
}

/// If the round's number were an argument of the kernel, a replay would take the last one's data for its own.
fn replayed_sum(run: &mut CheckRun) -> Result<()> {
    let (dtype, size, stream) = (run.dtype, run.ctx.size(), EngineStream::new(run.ctx.device())?);
    let mut sum = run.ctx.zeros(dtype, &[1, 8])?;
    // SAFETY: the stream is on this device, and outlives the handle and all work; each replay is waited for.
    let ctx = unsafe { handle_for(run, sum.view())?.on_stream(stream.handle()) };
    let graph = stream.capture(|| ctx.all_reduce_in_place(&mut sum))?;
    for (turn, factor) in [1, 10, 2, 4].into_iter().enumerate() {
        let own = HostTensor::from_rows(dtype, &[[(factor * (1 + ctx.rank())) as f32; 8]]);
        ctx.copy(own.view()?, &mut sum)?;
        replay(&ctx, &stream, &graph, turn)?;
        let (got, due) = (HostTensor::download(&ctx, sum.view())?, (factor * size * (size + 1) / 2) as f64);
        run.expect_values(format_args!("replay {turn}"), &got, &[due; 8], Tolerance::NONE);
    }
    Ok(())
}

/// Each replay gets the residual that the last one left, and follows a call of another shape.
fn replayed_linear(run: &mut CheckRun) -> Result<()> {
    let (sample, stream) = (sample_of(run, Op::MatmulAllReduce), EngineStream::new(run.ctx.device())?);
    // SAFETY: the stream is on this device, and outlives the handle and all work; each replay is waited for.
    let ctx = &unsafe { run.ctx.fused().on_stream(stream.handle()) };
    let extents = CaseSize { m: 2, k: 16, n: 1032, uneven: false };
    let mut case = run.case_for(&sample, extents);
    let mut staged = stage(ctx, &sample, &case, PACKED)?;
    reserve(ctx, &sample, &staged, 4)?;
    run.expect_peer_plan(ctx.explain_outline(&staged.request()?)?);
    let graph = stream.capture(|| staged.call(ctx))?;
    for turn in 0..3 {
        replay(ctx, &stream, &graph, turn)?;
        let got = staged.outputs(ctx)?;
        run.expect_outputs(ctx, &case, format_args!("replay {turn}"), &got);
        case.ranks[ctx.rank()].operands[Role::Residual].clone_from(&got.results[Role::Residual]);
        run.verify_at(&sample, CaseSize { m: 1 + turn, n: 40, ..extents })?;
    }
    Ok(())
}
