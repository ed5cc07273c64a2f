//! What a call may not do once it is warm.

use coc_ops::{Op, Reduction};

use crate::heap::ALLOCATIONS;
use crate::job::Job;
use crate::support::{cuda, growth, on_engine_stream, ranks};

#[test]
fn a_warm_call_allocates_nothing_creates_nothing_and_never_waits_for_the_device() {
    for reduction in [Reduction::Fast, Reduction::Exact] {
        ranks(4, cuda().reduction(reduction), |ctx| {
            on_engine_stream(&ctx, |_, on_stream| {
                let mut all: Vec<_> =
                    Op::FUSED.iter().flat_map(|&op| [2, 40].map(|m| Job::new(op, m).on(&ctx))).collect();
                let mut run_all = || {
                    for ctx in [&ctx, on_stream] {
                        all.iter_mut().for_each(|operands| operands.run(ctx).unwrap());
                    }
                };
                run_all();
                let counters = [c"allocations", c"creations", c"host waits", c"cublasLtMatmul"];
                let mut on_heap = 0;
                let grown = growth(counters, || {
                    on_heap = ALLOCATIONS.get();
                    run_all();
                    on_heap = ALLOCATIONS.get() - on_heap;
                });
                assert_eq!((grown, on_heap), ([0, 0, 0, 24], 0));
                ctx.synchronize().unwrap();
            });
        });
    }
}

#[test]
fn after_reserve_no_smaller_m_allocates_or_waits() {
    for op in Op::FUSED {
        let jobs = [2, 62, 14, 200, 0, 198].map(|m| Job { margin: m % 3, ..Job::new(op, m) });
        let expected = jobs.map(|job| job.expected(4, 1));
        ranks(4, cuda(), |ctx| {
            let mut all = jobs.map(|job| job.on(&ctx));
            all[0].reserve(&ctx, 200).unwrap();
            for (operands, expected) in all.iter_mut().zip(&expected) {
                let counters = [c"allocations", c"host waits", c"cuEventCreate", c"ncclCommSplit"];
                assert_eq!(growth(counters, || operands.run(&ctx).unwrap()), [0; 4], "{op}");
                assert_eq!(operands.results(&ctx).unwrap(), expected[ctx.rank()][0], "{op}");
            }
        });
    }
}

#[test]
fn a_decode_call_is_one_matmul_and_one_collective() {
    ranks(2, cuda(), |ctx| {
        let mut operands = Job { epilogue: false, ..Job::new(Op::MatmulAllReduce, 1) }.on(&ctx);
        operands.run(&ctx).unwrap();
        let counters = [c"cublasLtMatmul", c"ncclAllReduce", c"cuLaunchKernel", c"event waits"];
        assert_eq!(growth(counters, || operands.run(&ctx).unwrap()), [1, 1, 0, 0]);
    });
}
