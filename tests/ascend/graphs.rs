//! Calls that are captured in ACL's graphs, and what becomes of a replay when the domain fails.

use std::ffi::{c_int, c_void};
use std::time::Duration;
use std::{ptr, thread};

use atb_sys::Api;
use atb_sys::acl::{CAPTURE_GLOBAL, CAPTURE_RELAXED, Model, NOT_SUPPORTED};
use coc_ops::layers::SequenceParallel;
use coc_ops::{Context, ErrorKind, Linear, Op, Stream, f16};

use crate::case::{COMMUNICATING, Case, Tensors};
use crate::harness::{
    ACL, ENDED_FOR_LOST_WORK, Rank, acl, ascend, assert_fails, cann_without, count, count_here,
    engine_stream, fail_anywhere, outputs_of, scene, stand_in_function,
};

const CAPTURE_THREAD_LOCAL: c_int = 1;
/// ACL's status for a wait that an abort of the device ends.
const DEVICE_ABORTED: c_int = 107_022;

pub struct Graph(Model);

impl Graph {
    /// The device of `stream` must be current.
    pub fn capture(stream: Stream, mode: c_int, work: impl FnOnce()) -> Self {
        let mut model = ptr::null_mut();
        // SAFETY: the tests' streams live for good, and the pointer is to a local.
        unsafe {
            ACL.aclmdlRICaptureBegin(stream.as_raw(), mode).unwrap();
            work();
            ACL.aclmdlRICaptureEnd(stream.as_raw(), &mut model).unwrap();
        }
        Self(model)
    }

    fn of(ctx: &Context, case: Case, tensors: &mut Tensors) -> Self {
        let (stream, capturing) = engine_stream(ctx);
        Self::capture(stream, CAPTURE_GLOBAL, || case.call(&capturing, tensors).unwrap())
    }

    /// As torch_npu does, it replays on a stream that was not captured, and that the context has never seen.
    fn launch(&self, ctx: &Context) -> Stream {
        let (stream, _) = engine_stream(ctx);
        // SAFETY: the model lives, and the stand-in reports any memory that does not.
        unsafe { ACL.aclmdlRIExecuteAsync(self.0, stream.as_raw()) }.unwrap();
        stream
    }

    /// Returns the status of the wait for the replay.
    pub fn replay(&self, ctx: &Context) -> c_int {
        wait(self.launch(ctx), 50_000)
    }

    fn destroy(self) {
        // SAFETY: the model lives.
        unsafe { ACL.aclmdlRIDestroy(self.0) }.unwrap();
    }
}

fn wait(stream: Stream, milliseconds: i32) -> c_int {
    // SAFETY: the tests' streams live for good.
    let waited = unsafe { ACL.aclrtSynchronizeStreamWithTimeout(stream.as_raw(), milliseconds) };
    waited.map_or_else(|error| error.code(Api::Acl).unwrap(), |()| 0)
}

/// A graph that all ranks have replayed once. With 2 ranks it holds lcoc's kernel; with 3, HCCL on a second stream.
fn warm_graph(rank: &Rank, ctx: &Context) -> Graph {
    let case = Case::new(Op::MatmulReduceScatter);
    let mut tensors = case.tensors(ctx);
    let planned = if rank.size == 2 { ctx.fused() } else { ctx.overlapped(2) };
    case.reserve(&planned);
    let graph = Graph::of(&planned, case, &mut tensors);
    assert_eq!(graph.replay(ctx), 0);
    case.check(ctx, &tensors);
    ctx.synchronize().unwrap();
    rank.meet("warm");
    graph
}

#[test]
fn every_plan_is_captured_at_any_m_after_its_reservation_and_leaves_nothing_behind() {
    scene("plans", 2, &[], |rank| {
        let ctx = rank.join();
        let live_streams = count(c"aclrtCreateStream");
        for (planned, has_lcoc) in [(ctx.fused(), true), (ctx.unfused(), false), (ctx.overlapped(3), false)] {
            for op in COMMUNICATING {
                let most = Case { m: 12, ..Case::fusable(op) };
                most.reserve(&planned);
                for case in [2, 7, 12]
                    .map(|m| Case { m, ..most })
                    .into_iter()
                    .filter(|it| !op.has_grid() || it.m != 7)
                {
                    let mut tensors = case.tensors(&ctx);
                    let before = [c"allocations", c"CreateOperation", c"lcoc kernels"].map(count_here);
                    let graph = Graph::of(&planned, case, &mut tensors);
                    let is_fused = has_lcoc && (case.m != 7 || op == Op::MatmulAllReduce);
                    let after = [before[0], before[1], before[2] + i64::from(is_fused)];
                    assert_eq!(
                        [c"allocations", c"CreateOperation", c"lcoc kernels"].map(count_here),
                        after,
                        "{case:?}"
                    );
                    assert_eq!([graph.replay(&ctx), graph.replay(&ctx)], [0, 0]);
                    ctx.status().unwrap();
                    case.check(&ctx, &tensors);
                    graph.destroy();
                }
            }
        }
        let engines = count(c"aclrtCreateStream") - live_streams - count(c"aclrtDestroyStream");
        drop(ctx);
        assert_eq!([c"live handles", c"live allocations"].map(count), [engines, 0]);
    });
}

#[test]
fn a_graph_keeps_the_memory_of_every_context_in_it_until_it_is_destroyed() {
    let case = Case { bias: true, ..Case::new(Op::MatmulAllReduce) };
    scene("memory", 2, &[], |rank| {
        let contexts = [rank.join(), rank.try_join("other", ascend()).unwrap()].map(|ctx| ctx.unfused());
        let held = || contexts.each_ref().map(|ctx| ctx.synchronize().map(|()| ctx.device_memory()).unwrap());
        // The second model gets the first one's handle.
        for round in 1..3 {
            contexts.iter().for_each(|ctx| case.reserve(ctx));
            let (stream, _) = engine_stream(&contexts[0]);
            let mut tensors = contexts.each_ref().map(|ctx| case.tensors(ctx));
            let graph = Graph::capture(stream, CAPTURE_GLOBAL, || {
                for (ctx, tensors) in contexts.iter().zip(&mut tensors) {
                    // SAFETY: the stream is of this device, and lives for good.
                    case.call(&unsafe { ctx.on_stream(stream) }, tensors).unwrap();
                }
            });
            for (ctx, tensors) in contexts.iter().zip(&mut tensors) {
                Case { m: round * 100_000, ..case }.reserve(ctx);
                // If the graph had let go of its weight, this would take its place.
                tensors.weight = ctx.zeros(tensors.weight.dtype(), &[1]).unwrap();
                drop(ctx.zeros(tensors.input.dtype(), &[case.n, case.k]).unwrap());
                ctx.synchronize().unwrap();
            }
            assert_eq!(graph.replay(&contexts[0]), 0);
            contexts.iter().zip(&tensors).for_each(|(ctx, tensors)| case.check(ctx, tensors));
            drop(tensors);
            let before = held();
            graph.destroy();
            for (before, after) in before.into_iter().zip(held()) {
                assert!(before.tensors > 0 && after.tensors == 0, "{before:?}, then {after:?}");
                assert!(after.workspace < before.workspace, "{before:?}, then {after:?}");
            }
        }
    });
}

#[test]
fn a_context_that_is_dropped_before_its_graph_leaves_the_communicator_alone() {
    scene("early", 3, &[], |rank| {
        let ctx = rank.join();
        let graph = warm_graph(rank, &ctx);
        drop(ctx);
        assert_eq!([c"HcclCommDestroy", c"aclrtFreeHost"].map(count), [0, 0]);
        graph.destroy();
    });
}

#[test]
fn a_capture_that_would_make_the_communicator_asks_for_a_reservation() {
    let case = Case::new(Op::MatmulAllReduce);
    scene("cold", 2, &[], |rank| {
        let ctx = rank.join();
        let ((stream, capturing), mut tensors) = (engine_stream(&ctx), case.tensors(&ctx));
        rank.meet("ready");
        let graph = Graph::capture(stream, CAPTURE_GLOBAL, || {
            let error = case.call(&capturing, &mut tensors).unwrap_err().to_string();
            assert!(error.contains("communicator during graph capture: call reserve"), "{error}");
        });
        graph.destroy();
        assert_eq!(count(c"hccl communicators"), 0);
    });
}

#[test]
fn the_watchdog_and_other_calls_do_not_spoil_a_capture_in_any_mode() {
    let case = Case::new(Op::PureMatmul);
    scene("modes", 1, &[], |rank| {
        let (ctx, other) = (rank.join(), rank.try_join("other", ascend()).unwrap());
        let (stream, capturing) = engine_stream(&ctx);
        case.reserve(&ctx);
        for mode in [CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED] {
            let mut tensors = case.tensors(&ctx);
            let graph = Graph::capture(stream, mode, || {
                case.call(&capturing, &mut tensors).unwrap();
                let queries = count(c"aclrtQueryEventStatus");
                while count(c"aclrtQueryEventStatus") < queries + 8 {
                    thread::sleep(Duration::from_millis(5));
                }
                thread::scope(|scope| scope.spawn(|| case.runs_fused(&other)).join().unwrap());
                ctx.status().unwrap();
            });
            assert_eq!(graph.replay(&ctx), 0);
            case.check(&ctx, &tensors);
        }
        let mut mode = CAPTURE_GLOBAL;
        // SAFETY: the pointer is to a local.
        unsafe { ACL.aclmdlRICaptureThreadExchangeMode(&mut mode) }.unwrap();
        assert_eq!(mode, CAPTURE_GLOBAL, "the thread's own mode was not restored");
    });
}

#[test]
fn a_replay_that_waits_for_a_dead_peer_is_freed_and_every_context_on_the_device_is_told() {
    for size in [2, 3] {
        scene("dead", size, &[], |rank| {
            let ctx = rank.join();
            let alone = Rank { rank: 0, size: 1 };
            let other = alone.try_join(&format!("other {}", rank.rank), ascend().device(rank.rank)).unwrap();
            let graph = warm_graph(rank, &ctx);
            let stream = (rank.rank != 1).then(|| graph.launch(&ctx));
            rank.meet("queued");
            let Some(stream) = stream else { rank.die() };
            assert!([0, DEVICE_ABORTED].contains(&wait(stream, 50_000)));
            assert_fails(ctx.status(), ErrorKind::PeerFailed, "rank 1");
            assert_fails(other.status(), ErrorKind::Aborted, "was aborted");

            // An engine that has not asked for the status goes on. This one waits for the whole device.
            // SAFETY: as acl_rt.h declares it.
            let wait_for_device = unsafe {
                stand_in_function::<extern "C" fn(c_int) -> c_int>("aclrtSynchronizeDeviceWithTimeout")
            };
            graph.launch(&ctx);
            assert!([0, DEVICE_ABORTED].contains(&wait_for_device(50_000)));
            assert_eq!(count(c"aclrtDeviceTaskAbort"), 2);
        });
    }
}

#[test]
fn a_replay_that_a_peer_never_joins_times_out_and_ends_the_process_unless_that_is_reported() {
    let outputs = outputs_of("late", 2, &[], |rank| {
        rank.meet("started");
        let ctx = rank.try_join("main", ascend().timeout(Duration::from_secs(3))).unwrap();
        let graph = warm_graph(rank, &ctx);
        if rank.rank == 0 {
            assert!([0, DEVICE_ABORTED].contains(&graph.replay(&ctx)));
        }
        rank.meet("freed");
    });
    let ended =
        outputs.iter().map(|output| output.contains(ENDED_FOR_LOST_WORK) && output.contains("timed out"));
    assert!(ended.eq([true, false]), "{outputs:?}");
}

#[test]
fn where_a_replay_cannot_be_aborted_the_contexts_calls_return_and_its_memory_is_leaked() {
    scene("stuck", 2, &[], |rank| {
        let ctx = rank.join();
        let graph = warm_graph(rank, &ctx);
        if rank.rank == 0 {
            fail_anywhere(c"aclrtDeviceTaskAbort", NOT_SUPPORTED);
            let stream = graph.launch(&ctx);
            assert_ne!(wait(stream, 300), 0);
            ctx.abort("a test");
            assert_fails(ctx.synchronize(), ErrorKind::Aborted, "a test");
            let freed = count(c"aclrtFree");
            drop(ctx);
            assert_eq!([c"aclrtFree", c"aclrtDeviceTaskAbort"].map(count), [freed, 1]);
            assert_ne!(wait(stream, 1), 0);
        }
        rank.meet("done");
    });
}

#[test]
fn an_abort_of_an_engines_stream_fails_the_contexts_whose_replays_it_may_have_dropped() {
    let (case, local) = (Case::new(Op::MatmulReduceScatter), Case::new(Op::PureMatmul));
    scene("dropped", 2, &[], |rank| {
        let [ctx, on_own, on_engines] =
            ["main", "own", "engine's"].map(|name| rank.try_join(name, ascend()).unwrap());
        let mut tensors = local.tensors(&ctx);
        local.reserve(&ctx);
        let graph = Graph::of(&ctx, local, &mut tensors);
        let mut stuck = [&on_own, &on_engines].map(|failing| case.tensors(failing));
        rank.meet("ready");
        if rank.rank == 0 {
            let (stream, on_stream) = engine_stream(&on_engines);
            case.call(&on_own, &mut stuck[0]).and_then(|()| case.call(&on_stream, &mut stuck[1])).unwrap();
            // SAFETY: the model and the stream live, and so do the tensors.
            unsafe { ACL.aclmdlRIExecuteAsync(graph.0, stream.as_raw()) }.unwrap();
            for (failing, is_told) in [(&on_own, false), (&on_engines, true)] {
                failing.abort("a test");
                assert_fails(failing.status(), ErrorKind::Aborted, "a test");
                assert_eq!(ctx.status().is_err(), is_told);
            }
        }
        rank.meet("done");
    });
}

#[test]
fn on_an_older_cann_only_a_capture_is_unsupported() {
    let case = Case::new(Op::MatmulReduceScatter);
    let home = cann_without("libascendcl.so", &["aclmdlRIDestroyRegisterCallback"]);
    for checked in [false, true] {
        scene(
            &format!("checked: {checked}"),
            2,
            &[("ASCEND_HOME_PATH", home.path().to_str().unwrap())],
            |rank| {
                let ctx = rank.try_join("main", ascend().checked(checked)).unwrap();
                let (stream, capturing) = engine_stream(&ctx);
                let (local, mut tensors) = (Case::new(Op::PureMatmul), case.tensors(&ctx));
                Graph::capture(stream, CAPTURE_GLOBAL, || {
                    let linear = Linear::nk(&tensors.weight);
                    for outcome in [
                        SequenceParallel::new(&capturing).trailing(
                            &tensors.input,
                            &linear,
                            &mut tensors.output,
                        ),
                        case.call(&capturing, &mut tensors),
                        local.call(&capturing, &mut local.tensors(&ctx)),
                        capturing.to_vec::<f16>(&tensors.input).map(drop),
                    ] {
                        assert_fails(outcome, ErrorKind::Unsupported, "graph capture needs CANN 9.0");
                    }
                });
                assert!(case.runs_fused(&capturing));
            },
        );
    }
    let home = cann_without("libascendcl.so", &["aclmdlRI"]);
    scene("no graphs", 2, &[("ASCEND_HOME_PATH", home.path().to_str().unwrap())], |rank| {
        let (_, ctx) = engine_stream(&rank.join());
        assert!(case.runs_fused(&ctx) && !case.runs_fused(&ctx.unfused()));
    });
}

#[test]
fn the_stand_in_reports_what_a_capture_forbids() {
    type Misuse = fn(Stream, *mut c_void, Stream);
    // SAFETY: in each, the streams and the event live for good.
    let misuses: [(&str, Misuse); 3] = unsafe {
        [
            ("the host waits for a stream", |stream, _, _| _ = wait(stream, 1)),
            ("recorded in a capture is queried", |_, event, _| _ = ACL.aclrtQueryEventStatus(event, &mut 0)),
            ("does not end with an event", |_, event, other| {
                _ = ACL.aclrtStreamWaitEvent(other.as_raw(), event)
            }),
        ]
    };
    for (words, misuse) in misuses {
        let outputs = outputs_of(words, 1, &[], |rank| {
            let ctx = rank.join();
            let ([(stream, _), (other, _)], mut event) = ([&ctx; 2].map(engine_stream), ptr::null_mut());
            // SAFETY: the pointer is to a local, and the stream lives for good.
            Graph::capture(stream, CAPTURE_RELAXED, || unsafe {
                acl(&ctx).aclrtCreateEventExWithFlag(&mut event, atb_sys::acl::EVENT_SYNC).unwrap();
                ACL.aclrtRecordEvent(event, stream.as_raw()).unwrap();
                misuse(stream, event, other);
            });
        });
        assert!(outputs.iter().all(|output| output.contains(words)), "{outputs:?}");
    }
}
