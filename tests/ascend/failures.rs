//! Ranks that die, lag, disagree or are refused, and vendor calls that fail.

use std::ptr;
use std::time::Duration;

use coc_ops::{Context, DType, ErrorKind, Linear, Op, Result, Stream};

use crate::case::Case;
use crate::harness::{
    ascend, assert_fails, assert_is_freed, count, engine_stream, fail_anywhere, fail_next, scene,
};

/// With 4 ranks lcoc runs the calls; with 3, HCCL.
const SIZES: [usize; 2] = [4, 3];

fn call_and_wait(ctx: &Context, case: Case) -> Result<()> {
    let mut tensors = case.tensors(ctx);
    case.call(ctx, &mut tensors).and_then(|()| ctx.synchronize())
}

#[test]
fn checked_mode_names_both_sides_of_a_mismatch() {
    let usual = Case { m: 2, k: 6, ..Case::new(Op::MatmulAllReduce) };
    for size in SIZES {
        scene("mismatch", size, &[], |rank| {
            for (name, odd) in [
                ("op", Case { op: Op::MatmulReduceScatter, ..usual }),
                ("shape", Case { m: 3, k: 4, ..usual }),
                ("bias", Case { bias: true, ..usual }),
            ] {
                let ctx = rank.try_join(name, ascend().checked(rank.rank == 0)).unwrap();
                let case = if rank.rank == 1 { odd } else { usual };
                let mut tensors = case.tensors(&ctx);
                let launches = count(c"launches");
                let error = case.call(&ctx, &mut tensors).unwrap_err();
                assert_eq!(count(c"launches"), launches);
                let message = error.to_string();
                assert!(message.contains("rank 0 called") && message.contains("rank 1 called"), "{message}");
                assert_eq!(error.kind(), ErrorKind::Mismatch);
            }
        });
    }
}

#[test]
fn by_default_a_call_that_differs_or_that_one_rank_cannot_run_pairs_with_none() {
    let usual = Case::fusable(Op::MatmulReduceScatter);
    for size in SIZES {
        scene("unchecked mismatch", size, &[], |rank| {
            let biased = Case { bias: true, ..usual };
            for (name, words) in [("bias", "with bias"), ("unsupported", "f32")] {
                let ctx = rank.try_join(name, ascend()).unwrap();
                let (mut tensors, mut odd_tensors) = (usual.tensors(&ctx), biased.tensors(&ctx));
                let [single, mut sum] = [(); 2].map(|()| ctx.zeros(DType::F32, &[2, 2]).unwrap());
                call_and_wait(&ctx, usual).and_then(|()| ctx.barrier()).unwrap();
                if rank.rank == 1 {
                    // It goes on whatever the outcome, as an engine with a fallback would.
                    let _ = match name {
                        "bias" => biased.call(&ctx, &mut odd_tensors),
                        _ => ctx.matmul_all_reduce(&single, &Linear::nk(&single), &mut sum),
                    };
                }
                rank.meet(name);
                let outcome = usual.call(&ctx, &mut tensors).and_then(|()| ctx.synchronize());
                assert_fails(outcome, ErrorKind::Mismatch, words);
            }
        });
    }
}

#[test]
fn a_dead_rank_is_named_and_frees_an_engine_that_waits_on_its_own_stream() {
    let case = Case::fusable(Op::MatmulAllReduce);
    for (size, victim) in [(4, 0), (4, 2), (3, 0), (3, 2)] {
        scene(&format!("rank {victim} dies"), size, &[], |rank| {
            let ctx = rank.join();
            let (stream, on_stream) = engine_stream(&ctx);
            let mut tensors = case.tensors(&ctx);
            call_and_wait(&on_stream, case).unwrap();
            if rank.rank != victim {
                case.call(&on_stream, &mut tensors).unwrap();
            }
            rank.meet("queued");
            if rank.rank == victim {
                rank.die();
            }
            assert_is_freed(&ctx, stream);
            for outcome in [ctx.status(), ctx.synchronize(), case.call(&ctx, &mut tensors)] {
                assert_fails(outcome, ErrorKind::PeerFailed, &format!("rank {victim}"));
            }
        });
    }
}

#[test]
fn a_late_rank_is_named_and_what_stuck_work_may_touch_is_leaked() {
    let case = Case::new(Op::MatmulReduceScatter);
    for size in SIZES {
        scene("late", size, &[], |rank| {
            rank.meet("started");
            let ctx = rank.try_join("main", ascend().timeout(Duration::from_secs(5))).unwrap();
            call_and_wait(&ctx, case).unwrap();
            if rank.rank != 1 {
                assert_fails(call_and_wait(&ctx, case), ErrorKind::Timeout, "rank 1");
            }
            rank.meet("timed out");
            assert_fails(ctx.status(), ErrorKind::Timeout, "rank 1");
            let freed = count(c"aclrtFree");
            drop(ctx);
            assert_eq!(count(c"aclrtFree"), freed);
        });
    }
}

#[test]
fn a_refused_call_never_pairs_with_the_next() {
    let case = Case { bias: true, ..Case::fusable(Op::MatmulAllReduce) };
    for (size, checked) in [(4, true), (4, false), (3, true), (3, false)] {
        scene(&format!("checked: {checked}"), size, &[], |rank| {
            let ctx = rank.try_join("main", ascend().checked(checked)).unwrap();
            let mut tensors = case.tensors(&ctx);
            ctx.barrier().unwrap();
            rank.meet("ready");
            if rank.rank == 0 {
                let short =
                    Linear::nk(&tensors.weight).bias(tensors.bias.view().slice_cols(1..case.n).unwrap());
                let refused = ctx.matmul_all_reduce(&tensors.input, &short, &mut tensors.output);
                assert_fails(refused, ErrorKind::InvalidArgument, "bias");
            }
            let outcome = case.call(&ctx, &mut tensors).and_then(|()| ctx.synchronize());
            assert_fails(outcome, ErrorKind::PeerFailed, "rank 0 refused");
        });
    }
}

#[test]
fn a_vendor_call_that_fails_is_explained_on_all_ranks() {
    let case = Case { bias: true, ..Case::fusable(Op::MatmulAllReduce) };
    for (size, function, status, words) in [
        (4, c"CreateOperation", 1, "CreateOperation returned 1 (invalid parameter"),
        (4, c"Setup", 26, "Setup returned 26 (out of device memory)"),
        (4, c"Execute", -1, "Execute threw a C++ exception"),
        (3, c"HcclAllReduce", 4, "HcclAllReduce returned 4 (internal error)"),
        (3, c"aclnnInplaceCopy", 507_015, "507015 (a core faulted)"),
    ] {
        scene(words, size, &[], |rank| {
            let ctx = rank.join();
            let mut tensors = case.tensors(&ctx);
            rank.meet("ready");
            if rank.rank == 1 {
                fail_next(function, status);
            }
            let error = case.call(&ctx, &mut tensors).and_then(|()| ctx.synchronize()).unwrap_err();
            assert!(error.to_string().contains(words) && error.to_string().contains("rank 1"), "{error}");
        });
    }
}

#[test]
fn a_chip_without_batched_sends_can_make_its_communicator() {
    scene("no batched sends", 3, &[], |rank| {
        fail_anywhere(c"HcclBatchSendRecv", atb_sys::hccl::NOT_SUPPORTED);
        call_and_wait(&rank.join(), Case::new(Op::MatmulAllReduce)).unwrap();
    });
}

#[test]
fn a_kernels_fault_is_an_error_or_else_joining_fails() {
    let case = Case::new(Op::PureMatmul);
    scene("fault", 1, &[], |rank| {
        fail_next(c"aclrtSetStreamFailureMode", 207_000);
        assert_fails(rank.try_join("blind", ascend()), ErrorKind::Backend, "would go unnoticed");
        let ctx = rank.join();
        let mut tensors = case.tensors(&ctx);
        fail_next(c"kernel fault", 507_015);
        let outcome = case.call(&ctx, &mut tensors).and_then(|()| ctx.synchronize());
        assert_fails(outcome, ErrorKind::Backend, "a core faulted");
    });
}

#[test]
fn the_null_stream_is_refused() {
    let case = Case::new(Op::PureMatmul);
    scene("null", 1, &[], |rank| {
        let ctx = rank.join();
        // SAFETY: the stream is never used.
        let on_null = unsafe { ctx.on_stream(Stream::from_raw(ptr::null_mut())) };
        let outcome = case.call(&on_null, &mut case.tensors(&ctx));
        assert_fails(outcome, ErrorKind::InvalidArgument, "default (null) stream");
        assert!(!case.runs_fused(&ctx));
    });
}
