//! Healthy work that lasts longer than the timeout.

use std::ffi::c_void;
use std::time::Duration;
use std::{ptr, thread};

use coc_ops::{Context, ErrorKind, Op, Tensor};

use crate::job::Job;
use crate::support::{assert_error, cuda, in_own_process, make_current, on_engine_stream, ranks, stand_in};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Runs `then` once rank 0 has queued 5 s of slow calls of `op`, more than there are progress events. The other
/// ranks queue fast ones. It gets the context, one that is split from it, and a tensor that holds 1.
fn behind_a_backlog(size: usize, op: Op, then: impl Fn(&Context, &Context, &mut Tensor) + Sync) {
    type Pointer = *mut c_void;
    extern "C" fn slow_work(_: Pointer) {
        thread::sleep(Duration::from_millis(70));
    }
    in_own_process(&[], || {
        let job = Job::new(op, 2);
        let expected = job.expected(size, 1);
        ranks(size, cuda().timeout(TIMEOUT), |ctx| {
            type Launch = extern "C" fn(Pointer, extern "C" fn(Pointer), Pointer) -> i32;
            // SAFETY: `cuda.h` declares it so.
            let launch = unsafe { stand_in::<Launch>("cuLaunchHostFunc") };
            make_current(ctx.rank());
            on_engine_stream(&ctx, |stream, ctx| {
                let (mut operands, mut one) = (job.on(ctx), ctx.tensor(&[1.0_f32], &[1, 1]).unwrap());
                operands
                    .reserve(ctx, 2)
                    .and_then(|()| ctx.reserve_collective(Op::AllReduce, one.dtype(), 1, 1))
                    .unwrap();
                let related = ctx.split(0, 0).unwrap();
                related.reserve_collective(Op::AllReduce, one.dtype(), 1, 1).unwrap();
                for _ in 0..72 {
                    if ctx.rank() == 0 {
                        assert_eq!(launch(stream.handle().as_raw(), slow_work, ptr::null_mut()), 0);
                    }
                    operands.run(ctx).unwrap();
                }
                then(ctx, &related, &mut one);
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0]);
            });
        });
    });
}

#[test]
fn synchronize_outlasts_the_timeout_while_collectives_end() {
    behind_a_backlog(2, Op::MatmulAllReduce, |ctx, _, _| ctx.synchronize().unwrap());
}

#[test]
fn a_copy_on_one_rank_outlasts_the_timeout_while_calls_end() {
    behind_a_backlog(1, Op::PureMatmul, |_, _, _| {});
}

#[test]
fn a_barrier_outlasts_the_timeout_while_a_peer_works_towards_it() {
    behind_a_backlog(2, Op::PureMatmul, |ctx, _, _| ctx.barrier().unwrap());
}

#[test]
fn a_queued_collective_outlasts_the_timeout_while_a_peer_works_towards_it() {
    behind_a_backlog(2, Op::PureMatmul, |ctx, _, sum| {
        ctx.all_reduce_in_place(&mut *sum).unwrap();
        assert_eq!(ctx.to_vec::<f32>(&*sum).unwrap(), [2.0]);
    });
}

#[test]
fn a_call_outlasts_the_timeout_behind_the_backlog_of_a_related_context() {
    behind_a_backlog(2, Op::PureMatmul, |_, related, sum| {
        related.all_reduce_in_place(&mut *sum).unwrap();
        assert_eq!(related.to_vec::<f32>(&*sum).unwrap(), [2.0]);
    });
}

#[test]
fn a_peer_that_is_busy_with_other_work_is_still_late() {
    ranks(2, cuda().timeout(TIMEOUT), |ctx| {
        let mut operands = Job::new([Op::MatmulAllReduce, Op::PureMatmul][ctx.rank()], 2).on(&ctx);
        let outcome = (0..3000).try_for_each(|_| {
            thread::sleep(Duration::from_millis(20));
            operands.run(&ctx).and_then(|()| ctx.synchronize())
        });
        assert_error(outcome, ErrorKind::Timeout, &["rank 1 did not enter"]);
    });
}
