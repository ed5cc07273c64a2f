//! Ranks that die, lag, disagree or are refused, and vendor calls that fail.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::time::Duration;

use coc_ops::{Context, ErrorKind, Linear, Op, Result, Stream};

use crate::case::Case;
use crate::harness::{acl, ascend, assert_fails, count, engine_stream, fail_next, scene, stand_in_function};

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
                let error = case.call(&ctx, &mut tensors).unwrap_err();
                let message = error.to_string();
                assert!(message.contains("rank 0 called") && message.contains("rank 1 called"), "{message}");
                assert_eq!(error.kind(), ErrorKind::Mismatch);
            }
            assert_eq!(count(c"lcoc kernels") + count(c"HcclAllReduce") + count(c"HcclBatchSendRecv"), 0);
        });
    }
}

#[test]
fn a_dead_rank_is_named_and_frees_an_engine_that_waits_on_its_own_stream() {
    let case = Case::new(Op::MatmulAllReduce);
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
            // SAFETY: the stream is live.
            let waited = unsafe { acl(&ctx).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 50_000) };
            assert!(waited.unwrap_err().to_string().contains("107023"), "the stream is aborted");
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
    let case = Case { bias: true, ..Case::new(Op::MatmulAllReduce) };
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
    let case = Case { bias: true, ..Case::new(Op::MatmulAllReduce) };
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
fn a_context_whose_stream_another_aborts_does_not_report_success() {
    let case = Case::new(Op::MatmulAllReduce);
    scene("shared stream", 2, &[], |rank| {
        let (failing, other) = (rank.join(), rank.try_join("other", ascend()).unwrap());
        let (mut stuck, mut local) = (case.tensors(&failing), Case::new(Op::PureMatmul).tensors(&other));
        rank.meet("ready");
        if rank.rank == 0 {
            let (stream, on_stream) = engine_stream(&failing);
            case.call(&on_stream, &mut stuck).unwrap();
            // SAFETY: the stream is of the same device, and lives for good.
            Case::new(Op::PureMatmul).call(&unsafe { other.on_stream(stream) }, &mut local).unwrap();
            failing.abort("a test");
            assert_fails(
                other.synchronize(),
                ErrorKind::Aborted,
                "a stream that this context uses was aborted",
            );
        }
        rank.meet("done");
    });
}

#[test]
fn every_stream_that_waits_for_stuck_work_is_aborted_and_no_other() {
    let (case, local) = (Case::new(Op::MatmulAllReduce), Case::new(Op::PureMatmul));
    for size in SIZES {
        scene("chain", size, &[], |rank| {
            let failing = rank.join();
            let [reader, late, apart] =
                ["reader", "late", "apart"].map(|name| rank.try_join(name, ascend()).unwrap());
            let [mut stuck, mut shared, mut left] = [case, local, local].map(|case| case.tensors(&failing));
            let mut own = local.tensors(&apart);
            failing.synchronize().unwrap();
            rank.meet("ready");
            if rank.rank == 0 {
                let [first, second, third, fourth, fifth] =
                    [&failing, &failing, &reader, &late, &apart].map(engine_stream);
                // From now on these two have no earlier work to wait for.
                for ctx in [&third.1, &first.1] {
                    local.call(ctx, &mut shared).and_then(|()| ctx.synchronize()).unwrap();
                }
                case.call(&first.1, &mut stuck).unwrap();
                // The second stream waits for the first, and another context's for the second.
                local.call(&second.1, &mut left).unwrap();
                local.call(&second.1, &mut shared).unwrap();
                local.call(&third.1, &mut shared).unwrap();
                local.call(&fifth.1, &mut own).unwrap();
                failing.abort("a test");
                // SAFETY: the streams live for good.
                let wait = |(stream, _): &(Stream, Context)| unsafe {
                    acl(&failing).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 20_000)
                };
                for stream in [&first, &second, &third] {
                    assert!(
                        wait(stream).unwrap_err().to_string().contains("107023"),
                        "the stream is aborted"
                    );
                }
                assert_fails(reader.synchronize(), ErrorKind::Aborted, "was aborted");

                // This one comes to a tensor of the dropped work only afterwards.
                let outcome = local.call(&fourth.1, &mut left).and_then(|()| late.synchronize());
                assert_fails(outcome, ErrorKind::Aborted, "was aborted");
                wait(&fourth).unwrap();

                wait(&fifth).unwrap();
                local.check(&apart, &own);
                assert_eq!(count(c"aclrtStreamAbort"), 3);
            }
            rank.meet("done");
        });
    }
}

#[test]
fn memory_is_freed_after_an_abort_unless_a_spared_stream_may_still_use_it() {
    let (case, local) = (Case::new(Op::MatmulAllReduce), Case::new(Op::PureMatmul));
    for is_busy in [false, true] {
        scene(&format!("busy: {is_busy}"), 2, &[], |rank| {
            let ctx = rank.join();
            let (mut tensors, mut earlier) = (case.tensors(&ctx), local.tensors(&ctx));
            ctx.synchronize().unwrap();
            rank.meet("ready");
            if rank.rank == 0 {
                // SAFETY: as probe.h declares it.
                let stall = unsafe { stand_in_function::<extern "C" fn(c_int, c_int)>("coc_stand_in_stall") };
                if is_busy {
                    let (_, spared) = engine_stream(&ctx);
                    local.call(&spared, &mut earlier).and_then(|()| ctx.synchronize()).unwrap();
                    stall(0, 1);
                    local.call(&spared, &mut earlier).unwrap();
                }
                case.call(&ctx, &mut tensors).unwrap();
                ctx.abort("a test");
                stall(0, 0);
                drop((tensors, earlier, ctx));
                assert_eq!((count(c"aclrtStreamAbort"), count(c"live allocations") > 0), (1, is_busy));
            }
            rank.meet("done");
        });
    }
}

#[test]
fn the_null_stream_and_graph_capture_are_refused() {
    let case = Case::new(Op::PureMatmul);
    scene("streams", 1, &[], |rank| {
        let ctx = rank.join();
        // SAFETY: the stream is never used.
        let on_null = unsafe { ctx.on_stream(Stream::from_raw(ptr::null_mut())) };
        assert_fails(
            case.call(&on_null, &mut case.tensors(&ctx)),
            ErrorKind::InvalidArgument,
            "default (null) stream",
        );

        let ctx = rank.try_join("capture", ascend()).unwrap();
        let (stream, on_stream) = engine_stream(&ctx);
        // SAFETY: as acl_mdl.h declares it.
        let begin = unsafe {
            stand_in_function::<extern "C" fn(*mut c_void, c_int) -> c_int>("aclmdlRICaptureBegin")
        };
        assert_eq!(begin(stream.as_raw(), 0), 0);
        assert_fails(case.call(&on_stream, &mut case.tensors(&ctx)), ErrorKind::Unsupported, "graph capture");
    });
}
