//! Work that was aborted looks finished to an engine, and must not pass for success.

use std::process::{self, Output};
use std::time::Duration;
use std::{mem, thread};

use coc_ops::__private::{Deferred, EngineStream};
use coc_ops::layers::Mesh;
use coc_ops::{Context, ContextBuilder, DType, Device, Domain, ErrorKind, Op};

use crate::job::Job;
use crate::support::{
    Meeting, alone, assert_error, assert_passed, cuda, fail, in_own_process, in_threads, on_engine_stream,
    ranks, role, stall, this_test,
};

/// What became of a process that ran `body`, or `None` in that process.
fn process_of(body: impl FnOnce()) -> Option<Output> {
    if role().is_none() {
        return Some(this_test("alone").output().unwrap());
    }
    body();
    None
}

#[track_caller]
fn assert_ended(output: Option<Output>, words: &[&str]) {
    let Some(Output { status, stderr, .. }) = output else { return };
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(1) && words.iter().all(|word| stderr.contains(word)), "{status}\n{stderr}");
}

/// Rank 1 aborts while rank 0 has a sum queued. Rank 0's own wait succeeds, and it goes on with `then`.
fn lose_a_sum(builder: ContextBuilder, then: impl Fn(&Context) + Sync) {
    let queued = Meeting::new(2);
    ranks(2, builder, |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(ctx);
            operands.reserve(ctx, 2).and_then(|()| ctx.barrier()).unwrap();
            if ctx.rank() == 1 {
                queued.wait();
                return ctx.abort("out of tokens");
            }
            operands.run(ctx).unwrap();
            queued.wait();
            stream.synchronize().unwrap();
            then(ctx);
        });
    });
}

#[test]
fn an_engine_that_goes_on_is_ended() {
    let output = process_of(|| lose_a_sum(cuda(), |_| thread::sleep(Duration::from_secs(100))));
    assert_ended(output, &["work on cuda:0 was lost", "out of tokens", "within 10s"]);
}

#[test]
fn an_engine_that_drops_its_context_and_returns_fails() {
    assert_ended(process_of(|| lose_a_sum(cuda(), |_| {})), &["out of tokens"]);
}

#[test]
fn an_engine_that_exits_at_once_fails() {
    assert_ended(
        process_of(|| lose_a_sum(cuda(), |_| process::exit(0))),
        &["out of tokens", "before the exit"],
    );
}

#[test]
fn a_refusal_of_other_arguments_does_not_tell_of_lost_work() {
    let refuse = |ctx: &Context| {
        assert_error(ctx.zeros(DType::F32, &[1 << 40, 1 << 40]), ErrorKind::InvalidArgument, &[])
    };
    assert_ended(process_of(|| lose_a_sum(cuda(), refuse)), &["out of tokens"]);
}

#[test]
fn an_engine_that_was_told_lives_on() {
    in_own_process(&[], || {
        lose_a_sum(cuda(), |ctx| assert_error(ctx.status(), ErrorKind::PeerFailed, &["out of tokens"]));
        thread::sleep(Duration::from_secs(11));
    });
}

#[test]
fn an_engine_can_turn_it_off() {
    in_own_process(&[], || lose_a_sum(cuda().exit_on_lost_work(false), |_| {}));
}

/// Both ranks replay a sum, and rank 0 then aborts. It goes on with `then`, which gets a way to replay again.
fn abort_after_a_replay(then: impl Fn(&dyn Fn()) + Sync) {
    let replayed = Meeting::new(2);
    ranks(2, cuda(), |ctx| {
        on_engine_stream(&ctx, |stream: &EngineStream, ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(ctx);
            operands.reserve(ctx, 2).unwrap();
            let graph = stream.capture(|| operands.run(ctx)).unwrap();
            // SAFETY: the operands and the context outlive the wait.
            let replay = || unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
            replay();
            if ctx.rank() == 1 {
                ctx.status().unwrap();
            }
            replayed.wait();
            if ctx.rank() == 0 {
                ctx.abort("shutting down");
                then(&replay);
            }
        });
    });
}

#[test]
fn a_replay_after_an_abort_is_lost_work() {
    assert_ended(process_of(|| abort_after_a_replay(|replay| replay())), &["was lost", "shutting down"]);
}

#[test]
fn work_that_ended_before_an_abort_is_not_lost() {
    process_of(|| abort_after_a_replay(|_| {})).inspect(assert_passed);
}

#[test]
fn an_error_on_one_axis_of_a_mesh_does_not_excuse_later_lost_work() {
    let output = process_of(|| {
        let (met, queued) = (Meeting::new(4), Meeting::new(4));
        ranks(4, cuda(), |ctx| {
            let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
            operands.reserve(&ctx, 2).unwrap();
            let axis = mesh.along("a").unwrap();
            ctx.barrier().unwrap();
            met.wait();
            axis.abort("handled");
            axis.status().unwrap_err();
            if ctx.rank() == 0 {
                operands.run(&ctx).unwrap();
            }
            queued.wait();
            ctx.abort("unseen");
        });
    });
    assert_ended(output, &["was lost", "unseen"]);
}

#[test]
fn a_fault_that_only_the_last_wait_meets_is_lost_work_on_one_rank_too() {
    let output = process_of(|| {
        let ctx = alone(cuda()).unwrap();
        let mut operands = Job::new(Op::PureMatmul, 2).on(&ctx);
        stall(0, true);
        operands.run(&ctx).unwrap();
        mem::forget(operands);
        fail(c"cuEventQuery", 0, 700);
    });
    assert_ended(output, &["was lost", "CUDA_ERROR_ILLEGAL_ADDRESS"]);
}

#[test]
fn closing_reports_lost_work_and_only_that() {
    in_own_process(&[], || {
        let queued = Meeting::new(2);
        in_threads(Domain::threads(2).unwrap(), |domain| {
            let (rank, deferred) = (domain.rank(), Deferred::new(cuda(), domain).unwrap());
            let ctx = deferred.open(Device::Cuda(rank)).unwrap();
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(ctx);
            operands.reserve(ctx, 2).and_then(|()| ctx.barrier()).unwrap();
            if rank == 0 {
                operands.run(ctx).unwrap();
                queued.wait();
                assert_error(deferred.close(), ErrorKind::PeerFailed, &["was lost", "out of tokens"]);
            } else {
                queued.wait();
                deferred.abort("out of tokens");
                deferred.close().unwrap();
            }
        });
    });
}
