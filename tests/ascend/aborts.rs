//! Which streams an abort frees, and what the engine and other contexts see of it.

use std::ffi::c_int;
use std::time::Duration;
use std::{ptr, thread};

use atb_sys::acl::{EVENT_COMPLETE, EVENT_SYNC, Event};
use coc_ops::{Context, ErrorKind, Op, Stream};

use crate::case::Case;
use crate::harness::{
    ENDED_FOR_LOST_WORK, STREAM_ABORTED, acl, ascend, assert_fails, count, engine_stream, outputs_of, scene,
    stand_in_function,
};

/// With 4 ranks lcoc runs the calls; with 3, HCCL.
const SIZES: [usize; 2] = [4, 3];

/// Aborts, and takes the error, so that the loss of this context's work does not end the process.
fn abort(ctx: &Context) {
    ctx.abort("a test");
    assert_fails(ctx.status(), ErrorKind::Aborted, "a test");
}

/// An event of the engine's, at the point that `stream` has reached.
fn record(ctx: &Context, stream: Stream) -> Event {
    let mut event = ptr::null_mut();
    // SAFETY: the pointer is to a local, and the tests' streams live for good.
    unsafe {
        acl(ctx).aclrtCreateEventExWithFlag(&mut event, EVENT_SYNC).unwrap();
        acl(ctx).aclrtRecordEvent(event, stream.as_raw()).unwrap();
    }
    event
}

/// Runs `meanwhile` once another thread waits for the whole device. Returns the status of that wait.
fn during_a_device_wait(ctx: &Context, meanwhile: impl FnOnce()) -> c_int {
    // SAFETY: as acl_rt.h declares it.
    let wait =
        unsafe { stand_in_function::<extern "C" fn(c_int) -> c_int>("aclrtSynchronizeDeviceWithTimeout") };
    thread::scope(|scope| {
        let engine = scope.spawn(|| {
            acl(ctx);
            wait(30_000)
        });
        while count(c"device waits") == 0 {
            thread::sleep(Duration::from_millis(1));
        }
        meanwhile();
        engine.join().unwrap()
    })
}

#[test]
fn an_engine_that_waits_for_the_whole_device_is_freed() {
    let (case, local) = (Case::new(Op::MatmulReduceScatter), Case::new(Op::PureMatmul));
    scene("device wait", 2, &[], |rank| {
        let ctx = rank.join();
        let (mut stuck, mut later) = (case.tensors(&ctx), local.tensors(&ctx));
        rank.meet("ready");
        if rank.rank == 0 {
            // The engine's wait is held by the first stream, for which the second waits.
            let [(_, first), (_, second)] = [&ctx; 2].map(engine_stream);
            case.call(&first, &mut stuck).unwrap();
            local.call(&second, &mut later).unwrap();
            assert_eq!(during_a_device_wait(&ctx, || abort(&ctx)), STREAM_ABORTED);
        }
        rank.meet("done");
    });
}

#[test]
fn an_abort_returns_even_if_the_engines_own_wait_holds_it_up() {
    let case = Case::new(Op::MatmulReduceScatter);
    scene("held up", 2, &[], |rank| {
        let ctx = rank.join();
        let mut tensors = case.tensors(&ctx);
        rank.meet("ready");
        if rank.rank == 0 {
            let [(unknown, _), (stuck, on_stuck)] = [&ctx; 2].map(engine_stream);
            case.call(&on_stuck, &mut tensors).unwrap();
            // SAFETY: the stream and the event live for good.
            unsafe { acl(&ctx).aclrtStreamWaitEvent(unknown.as_raw(), record(&ctx, stuck)) }.unwrap();
            let status = during_a_device_wait(&ctx, || {
                abort(&ctx);
                // SAFETY: the stream lives for good.
                unsafe { acl(&ctx).aclrtStreamAbort(unknown.as_raw()) }.unwrap();
            });
            assert_eq!(status, STREAM_ABORTED);
        }
        rank.meet("done");
    });
}

#[test]
fn lost_work_is_an_error_although_acl_shows_it_as_complete() {
    let case = Case::new(Op::MatmulReduceScatter);
    scene("afterwards", 2, &[], |rank| {
        let ctx = rank.join();
        let mut tensors = case.tensors(&ctx);
        rank.meet("ready");
        if rank.rank == 0 {
            let (stream, on_stream) = engine_stream(&ctx);
            case.call(&on_stream, &mut tensors).unwrap();
            let (event, mut status) = (record(&ctx, stream), 0);
            ctx.abort("a test");
            // SAFETY: the stream and the event live for good.
            unsafe {
                acl(&ctx).aclrtQueryEventStatus(event, &mut status).unwrap();
                acl(&ctx).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 20_000).unwrap();
            }
            assert_eq!(status, EVENT_COMPLETE);
            for outcome in
                [ctx.status(), ctx.synchronize(), ctx.to_vec::<coc_ops::f16>(&tensors.output).map(drop)]
            {
                assert_fails(outcome, ErrorKind::Aborted, "a test");
            }
        }
        rank.meet("done");
    });
}

#[test]
fn memory_that_lost_work_used_does_not_fail_the_context_that_reuses_it() {
    let case = Case::new(Op::MatmulReduceScatter);
    scene("reused", 2, &[], |rank| {
        let (failing, other) = (rank.join(), rank.try_join("other", ascend()).unwrap());
        let mut lent = case.tensors(&other);
        rank.meet("ready");
        if rank.rank == 0 {
            case.call(&failing, &mut lent).unwrap();
            abort(&failing);
        }
        rank.meet("aborted");
        drop(lent);
        let mut fresh = case.tensors(&other);
        case.call(&other, &mut fresh).unwrap();
        case.check(&other, &fresh);
    });
}

#[test]
fn a_context_whose_stream_another_aborts_does_not_report_success() {
    let case = Case::fusable(Op::MatmulAllReduce);
    scene("shared stream", 2, &[], |rank| {
        let (failing, other) = (rank.join(), rank.try_join("other", ascend()).unwrap());
        let (mut stuck, mut local) = (case.tensors(&failing), Case::new(Op::PureMatmul).tensors(&other));
        rank.meet("ready");
        if rank.rank == 0 {
            let (stream, on_stream) = engine_stream(&failing);
            case.call(&on_stream, &mut stuck).unwrap();
            // SAFETY: the stream is of the same device, and lives for good.
            Case::new(Op::PureMatmul).call(&unsafe { other.on_stream(stream) }, &mut local).unwrap();
            abort(&failing);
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
fn local_work_that_another_contexts_abort_drops_ends_the_process_unless_it_is_reported() {
    let (case, local) = (Case::new(Op::MatmulReduceScatter), Case::new(Op::PureMatmul));
    let outputs = outputs_of("unreported", 2, &[], |rank| {
        let (failing, other) = (rank.join(), rank.try_join("other", ascend()).unwrap());
        let (mut stuck, mut lost) = (case.tensors(&failing), local.tensors(&other));
        rank.meet("ready");
        if rank.rank == 0 {
            let (stream, on_stream) = engine_stream(&failing);
            case.call(&on_stream, &mut stuck).unwrap();
            // SAFETY: the stream is of the same device, and lives for good.
            local.call(&unsafe { other.on_stream(stream) }, &mut lost).unwrap();
            abort(&failing);
        }
        rank.meet("done");
    });
    let ended: Vec<_> = outputs.iter().map(|output| output.contains(ENDED_FOR_LOST_WORK)).collect();
    assert_eq!(ended, [true, false], "{outputs:?}");
}

#[test]
fn every_stream_that_waits_for_stuck_work_is_aborted_and_no_other() {
    let (case, local) = (Case::fusable(Op::MatmulAllReduce), Case::new(Op::PureMatmul));
    for size in SIZES {
        scene("chain", size, &[], |rank| {
            let failing = rank.join();
            let [reader, late, apart] =
                ["reader", "late", "apart"].map(|name| rank.try_join(name, ascend()).unwrap());
            let [mut stuck, mut shared, mut left] = [case, local, local].map(|case| case.tensors(&failing));
            let mut own = local.tensors(&apart);
            case.call(&failing, &mut stuck).and_then(|()| failing.synchronize()).unwrap();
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
                abort(&failing);
                // SAFETY: the streams live for good.
                let wait = |(stream, _): &(Stream, Context)| unsafe {
                    acl(&failing).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 20_000)
                };
                for stream in [&first, &second, &third] {
                    wait(stream).unwrap();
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
    let (case, local) = (Case::fusable(Op::MatmulAllReduce), Case::new(Op::PureMatmul));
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
                abort(&ctx);
                stall(0, 0);
                drop((tensors, earlier, ctx));
                assert_eq!((count(c"aclrtStreamAbort"), count(c"live allocations") > 0), (1, is_busy));
            }
            rank.meet("done");
        });
    }
}
