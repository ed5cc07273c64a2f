//! The peer kernel beside ranks that die, abort, are late or make other calls.
//!
//! A kernel that waits holds up all that free memory or load kernels in its process, so long waits get their own.

use std::time::Duration;
use std::{process, thread};

use coc_ops::__private::{EngineStream, Graph};
use coc_ops::{Context, DType, Domain, ErrorKind, Output, RmsNorm};

use crate::job::download;
use crate::peer::{assert_sums, forced, row_of};
use crate::support::{
    Meeting, alone, assert_error, assert_passed, cuda, in_own_process, on_engine_stream, ranks, role,
    stand_in, this_test,
};

/// Replays `graph`, and waits as an engine does: only the kernel's leaving ends that.
fn replay(stream: &EngineStream, graph: &Graph) {
    // SAFETY: the callers' operands and contexts outlive the wait.
    unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
}

fn set_clock_rate(rate: u64) {
    assert!(role().is_some());
    // SAFETY: `spinning.h` declares it so.
    unsafe { stand_in::<extern "C" fn(u64)>("coc_stand_in_set_clock_rate")(rate) }
}

#[test]
fn a_killed_rank_is_named_and_frees_a_call_and_a_replay() {
    let Some(role) = role() else {
        let start = |rank| this_test(rank).env("COC_JOB_ID", format!("peer-kill-{}", process::id())).spawn();
        let outputs = ["0", "1", "2"].map(start).map(|child| child.unwrap().wait_with_output().unwrap());
        assert_eq!(outputs[2].status.code(), None);
        return outputs[..2].iter().for_each(assert_passed);
    };
    let ctx =
        cuda().device(role.parse().unwrap()).join(Domain::on_host("kill", role.parse().unwrap(), 3).unwrap());
    on_engine_stream(&forced(&ctx.unwrap()), |stream, ctx| {
        assert_sums(ctx, [8].into_iter(), |_| {});
        let mut row = row_of(ctx, 0, 8);
        let graph = stream.capture(|| ctx.all_reduce_in_place(&mut row)).unwrap();
        ctx.barrier().unwrap();
        match ctx.rank() {
            0 => ctx.all_reduce_in_place(&mut row).and_then(|()| stream.synchronize()).unwrap_or(()),
            1 => replay(stream, &graph),
            _ => {
                thread::sleep(Duration::from_millis(300));
                // SAFETY: it ends this process, which the test started.
                unsafe { libc::raise(libc::SIGKILL) };
            }
        }
        // The domain's timeout is ten minutes, which no wait here has lasted.
        assert_eq!(ctx.status().unwrap_err().rank_at_fault(), Some(2));
        replay(stream, &graph);
    });
}

/// Rank 1 captures a sum with a norm like rank 0, and then does `instead` of replaying it.
fn replay_alone(timeout: u64, instead: impl Fn(&Context) + Sync, then: impl Fn(&Context) + Sync) {
    let freed = Meeting::new(2);
    ranks(2, cuda().timeout(Duration::from_secs(timeout)), |ctx| {
        on_engine_stream(&forced(&ctx), |stream, ctx| {
            let (mut row, gain) = (row_of(ctx, 0, 1024), row_of(ctx, 1, 1024));
            let normed = Output::new(&mut row).norm(RmsNorm::new(&gain, 1e-6));
            let graph = stream.capture(|| ctx.all_reduce_in_place(normed)).unwrap();
            ctx.barrier().unwrap();
            if ctx.rank() == 0 {
                replay(stream, &graph);
                then(ctx);
                replay(stream, &graph);
            } else {
                instead(ctx);
            }
            freed.wait();
        });
    });
}

#[test]
fn an_abort_frees_a_waiting_replay_and_later_ones_leave_at_once() {
    let abort = |ctx: &Context| {
        thread::sleep(Duration::from_millis(100));
        ctx.abort("out of tokens");
    };
    replay_alone(600, abort, |ctx| assert_error(ctx.status(), ErrorKind::PeerFailed, &["out of tokens"]));
}

#[test]
fn the_watchdog_learns_of_a_waiting_replay_from_the_kernel_itself() {
    in_own_process(&[], || {
        replay_alone(4, |_| {}, |ctx| assert_error(ctx.status(), ErrorKind::Timeout, &["did not end"]));
    });
}

#[test]
fn a_replay_that_was_aborted_is_lost_work() {
    if role().is_some() {
        return replay_alone(600, |ctx| ctx.abort("out of tokens"), |_| {});
    }
    let output = this_test("alone").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && errors.contains("work on cuda:0 was lost"), "{errors}");
}

/// At this rate the kernel's patience ends between two looks of the watchdog, as if the host had stopped.
#[test]
fn the_timer_ends_a_wait_that_no_host_watches() {
    in_own_process(&[], || {
        let gave_up =
            |ctx: &Context| assert_error(ctx.status(), ErrorKind::Timeout, &["peer kernel gave up"]);
        replay_alone(600, |_| set_clock_rate(1_000_000_000), gave_up);
    });
}

/// At this rate the kernel's patience of 21 minutes passes in about 3 s.
#[test]
fn the_timer_allows_a_late_peer_while_the_watchdog_runs() {
    in_own_process(&[], || {
        ranks(2, cuda(), |ctx| {
            ctx.barrier().unwrap();
            set_clock_rate(400);
            let be_late = |_| thread::sleep(Duration::from_secs(4 * ctx.rank() as u64));
            assert_sums(&forced(&ctx), [8].into_iter(), be_late);
        });
    });
}

#[test]
fn a_sum_that_was_given_up_is_not_a_number() {
    let queued = Meeting::new(2);
    ranks(2, cuda(), |ctx| {
        on_engine_stream(&forced(&ctx), |stream, ctx| {
            let (mut row, reader) = (row_of(ctx, 0, 8), alone(cuda().device(ctx.rank())).unwrap());
            if ctx.rank() == 0 {
                ctx.all_reduce_in_place(&mut row).unwrap();
            }
            queued.wait();
            if ctx.rank() == 1 {
                return ctx.abort("a drill");
            }
            stream.synchronize().unwrap();
            assert_error(ctx.status(), ErrorKind::PeerFailed, &["a drill"]);
            assert!(download(&reader, &row).unwrap().iter().all(|value| value.is_nan()));
        });
    });
}

#[test]
fn ranks_whose_calls_differ_get_an_error() {
    ranks(2, cuda(), |ctx| {
        let mut sum = ctx.zeros(DType::BF16, [&[3, 2048], &[1, 8]][ctx.rank()]).unwrap();
        let outcome = forced(&ctx).all_reduce_in_place(&mut sum).and_then(|()| ctx.synchronize());
        assert_error(outcome, ErrorKind::Mismatch, &["2048"]);
        assert!(ctx.status().is_err());
    });
}

/// Replays are not compared, so here kernels meet with other grids. The stand-in checks every access.
#[test]
fn ranks_that_replay_other_graphs_time_out() {
    in_own_process(&[], || {
        let freed = Meeting::new(2);
        ranks(2, cuda().timeout(Duration::from_secs(4)).exit_on_lost_work(false), |ctx| {
            on_engine_stream(&forced(&ctx), |stream, ctx| {
                let mut rows = [8, 2048].map(|width| row_of(ctx, 0, width));
                let graphs =
                    rows.each_mut().map(|row| stream.capture(|| ctx.all_reduce_in_place(row)).unwrap());
                replay(stream, &graphs[ctx.rank()]);
                freed.wait();
                assert_error(ctx.status(), ErrorKind::Timeout, &[]);
            });
        });
    });
}
