//! Aborting work that is stuck because the domain's last rank never makes the call.

use std::time::Duration;
use std::{mem, thread};

use coc_core::wait::poll_for;
use coc_ops::{Backend, Context, Error, ErrorKind, Op, Outline, Result, row_block};

use super::check_run::{CheckRun, Listed};
use super::domains::joined;
use crate::{HostTensor, Tolerance};

pub(super) const CHECKS: &[Listed] = &[
    ("an abort frees the rank's own stuck work", |run| abort_stuck_work(run, 0)),
    ("an abort frees its peers' stuck work", |run| abort_stuck_work(run, run.ctx.size() - 1)),
    ("an abort frees a rank that is in its first exchange", abort_first_exchange),
];

const REASON: &str = "a drill";
/// Work that is still waiting after this long has reached its collective.
const SETTLING: Duration = Duration::from_millis(200);
/// News between hosts may take a while, but far less than this.
const NEWS_LIMIT: Duration = Duration::from_secs(60);

fn abort_stuck_work(run: &mut CheckRun, aborter: usize) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    let is_stuck = ctx.rank() < ctx.size() - 1;
    // An abort may take all of a stream's work with it, so the stream is this check's own.
    let engine = (ctx.backend() != Backend::Cpu).then(|| run.suite.new_stream()).transpose()?;
    let domain = run.suite.join()?;
    // SAFETY: the stream is on this device, and `engine` outlives the domain: it is dropped later, or leaked.
    let domain = engine.as_ref().map_or(domain.clone(), |engine| unsafe { domain.on_stream(engine.stream) });
    let mut sum = domain.zeros(dtype, &[8, 64])?;
    // The first collective may connect on the host, where it would wait for the missing rank.
    domain.all_reduce_in_place(&mut sum)?;
    domain.barrier()?;

    // On a device the call returns at once, and the engine then waits for work of its own behind it.
    let mut behind = None;
    if let Some(engine) = engine.as_ref().filter(|_| is_stuck) {
        let [from, to] = behind.insert([engine.owner.zeros(dtype, &[8])?, engine.owner.zeros(dtype, &[8])?]);
        engine.owner.copy(&*from, &mut *to).and_then(|()| engine.owner.synchronize())?;
        domain.all_reduce_in_place(&mut sum)?;
        engine.owner.copy(&*from, to)?;
    }
    let wait = || match &engine {
        Some(engine) => engine.owner.synchronize(),
        None => domain.all_reduce_in_place(&mut sum),
    };
    let waited = abort_during(run, &domain, aborter, wait);
    match (waited, ctx.backend()) {
        (None, _) => {}
        (Some(waited), Backend::Cpu) => expect_aborted(run, waited, aborter),
        (Some(Err(error)), _) if error.kind() == ErrorKind::Timeout => {
            // Releasing any of these would wait for the device.
            mem::forget((sum, behind, domain, engine));
            return Err(Error::backend(format!("the stream is still stuck after the abort: {error}")));
        }
        // Ascend can abort only a whole stream, so there the engine's work is lost too, and says so.
        (Some(Err(error)), Backend::Ascend) if error.kind() == ErrorKind::Aborted => {}
        (Some(waited), _) => run.expect(waited.is_ok(), format_args!("the engine's work gave {waited:?}")),
    }
    expect_working(run, ctx)
}

/// NCCL connects peers inside the first exchange, so there the call is stuck on the host.
fn abort_first_exchange(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    // Ranks that share a GPU have no exchange to be stuck in.
    ctx.explain(&Outline::collective(Op::ReduceScatter, dtype, ctx.size(), 64))?;
    let (domain, rows) = (run.suite.join()?, ctx.size() + 1);
    let input = domain.zeros(dtype, &[rows, 64])?;
    let mut block = domain.zeros(dtype, &[row_block(rows, ctx.size(), ctx.rank()).len(), 64])?;
    let wait = || domain.reduce_scatter(&input, &mut block).and_then(|()| domain.synchronize());
    if let Some(waited) = abort_during(run, &domain, 0, wait) {
        expect_aborted(run, waited, 0);
    }
    expect_working(run, ctx)
}

/// Has `aborter` abort `domain` while all ranks but the last are in `wait`, and returns what that gave.
fn abort_during(
    run: &mut CheckRun,
    domain: &Context,
    aborter: usize,
    wait: impl FnOnce() -> Result<()> + Send,
) -> Option<Result<()>> {
    let ctx = run.ctx;
    let (ended_early, waited) = thread::scope(|scope| {
        let waiter = (ctx.rank() < ctx.size() - 1).then(|| scope.spawn(wait));
        thread::sleep(SETTLING);
        let ended_early = waiter.as_ref().is_some_and(|waiter| waiter.is_finished());
        // If the ranks cannot meet, no other abort would free the waiter.
        if ctx.all_gather_bytes(&[]).is_err() || ctx.rank() == aborter {
            domain.abort(REASON);
        }
        (ended_early, waiter.map(joined))
    });
    run.expect(!ended_early, "the work ended without its last rank");
    // However this wait for the news ends, the next line checks that it has come.
    let _ = poll_for(NEWS_LIMIT, |_| Ok(domain.status().is_err()));
    expect_aborted(run, domain.synchronize(), aborter);
    waited
}

fn expect_aborted(run: &mut CheckRun, outcome: Result<()>, aborter: usize) {
    let kind = if run.ctx.rank() == aborter { ErrorKind::Aborted } else { ErrorKind::PeerFailed };
    run.expect_error(outcome, kind, &[REASON, &format!("rank {aborter}")]);
}

/// The device must still serve other domains.
fn expect_working(run: &mut CheckRun, ctx: &Context) -> Result<()> {
    let mut sum = HostTensor::from_rows(run.dtype, &[[f32::from(ctx.rank() == 1)]]).upload(ctx)?;
    ctx.all_reduce_in_place(&mut sum)?;
    let actual = HostTensor::download(ctx, sum.view())?;
    run.expect_values("a sum after the abort", &actual, &[1.0], Tolerance::NONE);
    Ok(())
}
