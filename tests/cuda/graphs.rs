//! Capture and replay.

use std::ffi::c_void;
use std::sync::Weak;
use std::thread;
use std::time::Duration;

use coc_ops::__private::{EngineStream, Graph};
use coc_ops::{Context, Device, ErrorKind, Op};

use crate::job::{Job, Operands, assert_close};
use crate::support::{
    Meeting, assert_error, cuda, in_own_process, make_current, on_engine_stream, process_count, ranks, stall,
    stalled_at_first, stand_in, wait_until,
};

fn replay(graph: &Graph, stream: &EngineStream) {
    // SAFETY: the stand-ins check that all it uses is still there.
    unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
}

#[test]
fn a_graph_survives_the_growth_of_the_workspace() {
    let (small, large) = (Job::new(Op::AllGatherMatmul, 1), Job::new(Op::AllGatherMatmul, 4096));
    let expected = small.expected(2, 2);
    ranks(2, cuda(), |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut operands = small.on(ctx);
            operands.run(ctx).unwrap();
            let graph = stream.capture(|| operands.run(ctx)).unwrap();
            large.on(ctx).run(ctx).unwrap();
            // These take any memory that the growth let go of.
            let bystanders =
                [256, 16 << 20].map(|len| ctx.zeros(small.dtype, &[len + 256 * (len >> 24)]).unwrap());
            operands.fill(ctx, 1);
            replay(&graph, stream);
            assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][1]);
            for bystander in &bystanders {
                let start = bystander.view().slice_cols(0..256).unwrap();
                assert_eq!(ctx.to_vec::<coc_ops::bf16>(start).unwrap(), [coc_ops::bf16::ZERO; 256]);
            }
        });
    });
}

/// Makes `later` wait for `earlier`, which forks or joins a capture.
fn order(earlier: &EngineStream, later: &EngineStream) {
    let mut event = std::ptr::null_mut();
    // SAFETY: `cuda.h` declares them so, and the stand-in checks the handles.
    let statuses = unsafe {
        let create = stand_in::<extern "C" fn(*mut *mut c_void, u32) -> i32>("cuEventCreate");
        let record = stand_in::<extern "C" fn(*mut c_void, *mut c_void) -> i32>("cuEventRecord");
        let wait = stand_in::<extern "C" fn(*mut c_void, *mut c_void, u32) -> i32>("cuStreamWaitEvent");
        [
            create(&mut event, 0),
            record(event, earlier.handle().as_raw()),
            wait(later.handle().as_raw(), event, 0),
        ]
    };
    assert_eq!(statuses, [0; 3]);
}

#[test]
fn calls_on_the_forked_streams_of_one_capture_run_in_turn() {
    let jobs = [1, 2].map(|m| Job::new(Op::MatmulAllReduce, m));
    let expected = jobs.map(|job| job.expected(2, 1));
    ranks(2, cuda(), |ctx| {
        make_current(ctx.rank());
        for ctx in [ctx.fused(), ctx.unfused()] {
            on_engine_stream(&ctx, |main, on_main| {
                on_engine_stream(&ctx, |fork, on_fork| {
                    let [mut first, mut second] = jobs.map(|job| job.on(on_main));
                    second.reserve(on_main, 2).unwrap();
                    let both = || {
                        order(main, fork);
                        first.run(on_main).and_then(|()| second.run(on_fork)).map(|()| order(fork, main))
                    };
                    replay(&main.capture(both).unwrap(), main);
                    for (operands, expected) in [first, second].iter().zip(&expected) {
                        assert_eq!(operands.results(on_main).unwrap(), expected[ctx.rank()][0]);
                    }
                });
            });
        }
    });
}

/// Checks a replay that is queued straight after `prepare`, whose work the device is slow to start.
fn first_replay_follows(prepare: impl Fn(&Context, &mut Operands) + Sync) {
    in_own_process(&[], || {
        let job = Job::new(Op::MatmulAllReduce, 2);
        let expected = job.expected(2, 1);
        ranks(2, cuda(), |ctx| {
            on_engine_stream(&ctx, |stream, ctx| {
                let mut operands = job.on(ctx);
                operands.reserve(ctx, 2).and_then(|()| ctx.barrier()).unwrap();
                let _graph = stalled_at_first(ctx.rank(), || {
                    prepare(ctx, &mut operands);
                    let graph = stream.capture(|| operands.run(ctx)).unwrap();
                    // SAFETY: the operands and the context outlive the wait in `results`.
                    unsafe { graph.launch() }.unwrap();
                    graph
                });
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0]);
            });
        });
    });
}

#[test]
fn a_replay_follows_the_warm_up_of_reserve() {
    // Enough rows for a larger warm-up than the one before.
    first_replay_follows(|ctx, operands| operands.reserve(ctx, 4096).unwrap());
}

#[test]
fn a_replay_follows_the_zeroing_of_a_new_tensor() {
    first_replay_follows(|ctx, operands| {
        operands.output = ctx.zeros(operands.output.dtype(), operands.output.shape()).unwrap();
    });
}

#[test]
fn growth_during_capture_is_an_error() {
    ranks(1, cuda(), |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut operands = Job { dtype: coc_ops::DType::F16, ..Job::new(Op::PureMatmul, 4096) }.on(ctx);
            operands.reserve(ctx, 1).unwrap();
            let captured = stream.capture(|| operands.run(ctx));
            assert_error(captured, ErrorKind::InvalidArgument, &["grow the workspace", "call reserve"]);
        });
    });
}

#[test]
fn two_graphs_replayed_in_turn_each_equal_the_eager_result() {
    let jobs = [Job::new(Op::MatmulAllReduce, 3), Job::new(Op::AllGatherMatmulReduceScatter, 8)];
    let expected = jobs.map(|job| job.expected(4, 100));
    ranks(4, cuda(), |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut both = jobs.map(|job| job.on(ctx));
            // Neither has run before: a reservation is enough.
            both.iter().for_each(|operands| operands.reserve(ctx, 64).unwrap());
            let graphs = both.each_mut().map(|operands| stream.capture(|| operands.run(ctx)).unwrap());
            for (round, which) in (0..100).map(|round| (round, round % 2)) {
                both[which].fill(ctx, round as u64);
                replay(&graphs[which], stream);
                assert_eq!(both[which].results(ctx).unwrap(), expected[which][ctx.rank()][round]);
            }
        });
    });
}

#[test]
fn calls_with_keywords_and_counts_can_be_captured_straight_after_their_reservation() {
    // These have an f32 input, and so need the most scratch.
    for job in Op::FUSED.map(|op| Job::with_keywords(op, 200)[1]) {
        let smaller = Vec::from_iter(job.smaller().into_iter().map(|job| (job, job.expected(4, 2))));
        ranks(4, cuda(), |ctx| {
            on_engine_stream(&ctx, |stream, ctx| {
                job.on(ctx).reserve(ctx, 200).unwrap();
                for (job, expected) in &smaller {
                    let mut operands = job.on(ctx);
                    let graph = stream.capture(|| operands.run(ctx)).unwrap();
                    operands.fill(ctx, 1);
                    replay(&graph, stream);
                    assert_close(&operands.results(ctx).unwrap(), &expected[ctx.rank()][1], *job);
                }
            });
        });
    }
}

#[test]
fn a_graph_keeps_the_owned_tensors_that_it_uses() {
    let job = Job { n: 1 << 12, ..Job::new(Op::PureMatmul, 2) };
    let expected = job.expected(1, 1);
    ranks(1, cuda(), |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut operands = job.on(ctx);
            operands.reserve(ctx, 2).unwrap();
            let graph = stream.capture(|| operands.run(ctx)).unwrap();
            operands.weight = ctx.zeros(job.dtype, &[0]).unwrap();
            let same_size = ctx.zeros(job.dtype, &[job.n, job.k]).unwrap();
            ctx.to_vec::<coc_ops::bf16>(&same_size).unwrap();
            replay(&graph, stream);
            assert_eq!(operands.results(ctx).unwrap(), expected[0][0]);
        });
    });
}

#[test]
fn the_watchdog_frees_a_replay_that_a_peer_never_joins() {
    let freed = Meeting::new(2);
    ranks(2, cuda().timeout(Duration::from_secs(4)), |ctx| {
        on_engine_stream(&ctx, |stream, ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(ctx);
            operands.reserve(ctx, 2).unwrap();
            ctx.barrier().unwrap();
            let graph = stream.capture(|| operands.run(ctx)).unwrap();
            if ctx.rank() == 0 {
                replay(&graph, stream);
            }
            freed.wait();
            assert_error(ctx.status(), ErrorKind::Timeout, &["timed out"]);
        });
    });
}

#[test]
fn a_replay_after_an_abort_ends_at_once_and_only_the_context_reports_it() {
    in_own_process(&[], || {
        let captured = Meeting::new(2);
        ranks(2, cuda().exit_on_lost_work(false), |ctx| {
            on_engine_stream(&ctx, |stream, ctx| {
                let values = [1.0_f32, 2.0];
                let mut sum = ctx.tensor(&values, &[1, 2]).unwrap();
                ctx.reserve_collective(Op::AllReduce, sum.dtype(), 1, 2).unwrap();
                let graph = stream.capture(|| ctx.all_reduce_in_place(&mut sum)).unwrap();
                captured.wait();
                ctx.abort("shutting down");
                // The peer never replays, so only the abort can end this.
                if ctx.rank() == 0 {
                    replay(&graph, stream);
                    replay(&graph, stream);
                }
                assert!(ctx.status().unwrap_err().to_string().contains("shutting down"));
            });
        });
    });
}

#[test]
fn a_graphs_lifetime_ends_when_it_is_destroyed_and_its_last_replay_has_ended() {
    in_own_process(&[], || {
        let stream = EngineStream::new(Device::Cuda(0)).unwrap();
        assert_error(stream.graph_lifetime(), ErrorKind::InvalidArgument, &["capture"]);
        let capture = || {
            let mut lifetime = Weak::new();
            let ask_twice = || {
                lifetime = stream.graph_lifetime()?;
                assert!(lifetime.ptr_eq(&stream.graph_lifetime()?));
                Ok(())
            };
            (stream.capture(ask_twice).unwrap(), lifetime)
        };
        let ((replayed, in_flight), (idle, unused)) = (capture(), capture());
        stall(0, true);
        // SAFETY: the graph uses no memory.
        unsafe { replayed.launch() }.unwrap();
        drop((replayed, idle));
        wait_until("the idle graph is gone", || unused.strong_count() == 0);
        thread::sleep(Duration::from_millis(50));
        assert_eq!(in_flight.strong_count(), 1);
        stall(0, false);
        wait_until("the replayed graph is gone", || in_flight.strong_count() == 0);
    });
}

#[test]
fn the_watchdog_does_not_invalidate_a_capture_of_another_thread() {
    in_own_process(&[], || {
        let job = Job::new(Op::MatmulAllReduce, 2);
        let expected = job.expected(2, 1);
        ranks(2, cuda(), |ctx| {
            on_engine_stream(&ctx, |stream, ctx| {
                let mut operands = job.on(ctx);
                operands.reserve(ctx, 2).and_then(|()| ctx.barrier()).unwrap();
                let slowly = || {
                    let before = process_count(c"cuEventQuery");
                    wait_until("the watchdogs have looked", || process_count(c"cuEventQuery") > before + 8);
                    operands.run(ctx)
                };
                replay(&stream.capture(slowly).unwrap(), stream);
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0]);
            });
        });
    });
}
