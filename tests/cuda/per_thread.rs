//! The per-thread default stream, whose handle means another stream on every thread, NCCL's included.

use std::thread;

use coc_ops::__private::EngineStream;
use coc_ops::{Context, Op, Reduction};

use crate::job::Job;
use crate::support::{cuda, growth, in_own_process, ranks, stall};

fn on_default_stream(ctx: &Context) -> (EngineStream, Context) {
    let stream = EngineStream::per_thread(ctx.device()).unwrap();
    // SAFETY: the handle is valid on any thread for as long as the CUDA context is.
    let ctx = unsafe { ctx.on_stream(stream.handle()) };
    (stream, ctx)
}

#[test]
fn every_op_is_right_on_it_also_from_a_graph() {
    let jobs = Op::FUSED.map(|op| Job::new(op, 8)).map(|job| (job, job.expected(4, 2)));
    for reduction in [Reduction::Fast, Reduction::Exact] {
        ranks(4, cuda().reduction(reduction), |ctx| {
            let (stream, ctx) = &on_default_stream(&ctx);
            for (job, expected) in &jobs {
                let mut operands = job.on(ctx);
                operands.reserve(ctx, job.m).unwrap();
                let counters = [c"allocations", c"host waits", c"cuEventCreate"];
                assert_eq!(growth(counters, || operands.run(ctx).unwrap()), [0; 3], "{job:?}");
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0], "{job:?}");

                let graph = stream.capture(|| operands.run(ctx)).unwrap();
                operands.fill(ctx, 1);
                // SAFETY: the operands and the context outlive the wait in `results`.
                unsafe { graph.launch() }.unwrap();
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][1], "replay of {job:?}");
            }
        });
    }
}

#[test]
fn calls_through_one_handle_from_several_threads_are_ordered() {
    in_own_process(&[], || {
        let job = Job::new(Op::MatmulAllReduce, 3);
        let expected = job.expected(2, 1);
        ranks(2, cuda(), |ctx| {
            let (_stream, ctx) = &on_default_stream(&ctx);
            let mut operands = job.on(ctx);
            // Work that the host has seen end would order what follows it.
            stall(ctx.rank(), true);
            for _ in 0..3 {
                thread::scope(|scope| scope.spawn(|| operands.run(ctx)).join()).unwrap().unwrap();
            }
            stall(ctx.rank(), false);
            assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0]);
        });
    });
}
