//! What a call may not do once it is warm.

use coc_core::Role;
use coc_ops::{Op, Reduction};

use crate::heap::ALLOCATIONS;
use crate::job::Job;
use crate::support::{cuda, growth, on_engine_stream, ranks};

#[test]
fn a_warm_call_allocates_nothing_creates_nothing_and_never_waits_for_the_device() {
    for reduction in [Reduction::Fast, Reduction::Exact] {
        ranks(4, cuda().reduction(reduction), |ctx| {
            on_engine_stream(&ctx, |_, on_stream| {
                let jobs = |op, m| [Job::new(op, m)].into_iter().chain(Job::with_keywords(op, m));
                let mut all = Vec::from_iter(
                    Op::FUSED.iter().flat_map(|&op| jobs(op, 2).chain(jobs(op, 40))).map(|job| job.on(&ctx)),
                );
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
                assert_eq!((grown, on_heap), ([0, 0, 0, 96], 0));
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

#[test]
fn the_keywords_of_a_decode_call_cost_one_launch() {
    let [gated, normed] = [(Op::PureMatmul, true), (Op::MatmulAllReduce, false)].map(|(op, gated)| Job {
        gated,
        normed: !gated,
        ..Job::new(op, 2)
    });
    let f32_bias = Job { wide: &[Role::Bias, Role::Residual, Role::NormWeight], ..normed };
    // The matmuls, the collectives, all of our own launches, and those of the wide norm among them.
    let cases = [
        (normed, [1, 1, 1, 1]),
        (Job { epilogue: false, ..normed }, [1, 1, 1, 1]),
        (f32_bias, [1, 1, 1, 1]),
        (Job { wide: &[Role::Input], ..normed }, [1, 1, 2, 1]),
        (gated, [1, 0, 1, 0]),
        (Job { epilogue: false, ..gated }, [1, 0, 1, 0]),
        (Job { wide: &[Role::Output], epilogue: false, gated: false, ..gated }, [1, 0, 0, 0]),
    ];
    ranks(2, cuda(), |ctx| {
        for (job, launches) in cases {
            let mut operands = job.on(&ctx);
            operands.run(&ctx).unwrap();
            let counters = [c"cublasLtMatmul", c"ncclAllReduce", c"cuLaunchKernel", c"coc_norm_wide"];
            let [waits] = growth([c"event waits"], || {
                assert_eq!(growth(counters, || operands.run(&ctx).unwrap()), launches, "{job:?}")
            });
            assert_eq!(waits, 0);
        }
    });
}

#[test]
fn new_counts_at_a_known_m_allocate_nothing_on_the_host_and_create_nothing() {
    let all_counts: [&[usize]; 4] = [&[9, 0, 20, 11], &[10; 4], &[0, 0, 0, 40], &[1, 2, 3, 34]];
    for reduction in [Reduction::Fast, Reduction::Exact] {
        ranks(4, cuda().reduction(reduction), |ctx| {
            for job in
                Op::FUSED.into_iter().filter(|op| op.takes_counts()).flat_map(|op| Job::with_keywords(op, 40))
            {
                let [mut first, others @ ..] =
                    all_counts.map(|counts| Job { counts: Some(counts), ..job }.on(&ctx));
                first.reserve(&ctx, 40).and_then(|()| first.run(&ctx)).unwrap();
                for mut operands in others {
                    let mut on_heap = 0;
                    let grown = growth([c"allocations", c"creations", c"host waits"], || {
                        on_heap = ALLOCATIONS.get();
                        operands.run(&ctx).unwrap();
                        on_heap = ALLOCATIONS.get() - on_heap;
                    });
                    assert_eq!((grown, on_heap), ([0; 3], 0), "{job:?}");
                }
            }
        });
    }
}
