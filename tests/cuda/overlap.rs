//! Overlap over NCCL's collectives: its window, its share of the GPU, and what happens without a window.

use std::ffi::{CStr, CString};
use std::time::Duration;

use coc_core::{RankInfo, Strategy};
use coc_ops::{Backend, Context, ErrorKind, Op, Reduction};

use crate::job::{Job, assert_close};
use crate::support::{
    Meeting, assert_error, assert_passed, backends, cuda, fail_anywhere, growth, in_own_process,
    on_engine_stream, process_count, ranks, role, this_test, wait_until,
};

/// The first release on which the backend takes a window by itself.
const WITH_WINDOWS: (&str, &str) = ("COC_STAND_IN_NCCL_VERSION", "22907");
const OPS: [Op; 4] =
    [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul, Op::AllGatherMatmulV2];
const SYMMETRIC: &CStr = c"symmetric collectives";

fn run_and_check(ctx: &Context, job: Job, expected: &[Vec<Vec<f32>>]) {
    let mut operands = job.on(ctx);
    operands.run(ctx).unwrap();
    assert_close(&operands.results(ctx).unwrap(), &expected[ctx.rank()][0], job);
}

#[test]
fn after_one_reservation_any_rows_and_pitch_are_right_and_stay_on_the_collectives() {
    in_own_process(&[WITH_WINDOWS], || {
        for (size, is_windowed) in [(2, true), (3, false), (3, true), (8, true)] {
            let most = 256 * size;
            let jobs = OPS.map(|op| {
                let plain = Job { epilogue: false, ..Job::new(op, most) };
                let [_, wide, _] = Job::with_keywords(op, 9 * size + 1);
                let smaller = [(most, 0), (most - 1, 0), (7 * size + 2, 8)].map(|(m, margin)| Job {
                    m,
                    margin,
                    ..plain
                });
                let with_results = |job: Job| (job, job.expected(size, 1));
                [Vec::from(smaller.map(with_results)), vec![with_results(wide)]]
            });
            ranks(size, cuda(), |ctx| {
                let ctx = if is_windowed { ctx.windowed(3) } else { ctx.overlapped(3) };
                for calls in jobs.iter().flatten() {
                    calls[0].0.on(&ctx).reserve(&ctx, calls[0].0.m).unwrap();
                    for (job, expected) in calls {
                        let mut operands = job.on(&ctx);
                        // Only calls on this thread count, so none of these has had to connect.
                        let counters = [
                            c"ncclAllReduce",
                            c"ncclReduceScatter",
                            c"ncclAllGather",
                            SYMMETRIC,
                            c"batched products",
                            c"ncclSend",
                            c"allocations",
                            c"kernel loads",
                            c"host waits",
                        ];
                        let [all, scatters, gathers, symmetric, batches, others @ ..] =
                            growth(counters, || operands.run(&ctx).unwrap());
                        assert_eq!(
                            [all + scatters + gathers, symmetric],
                            [3, 3 * i64::from(is_windowed)],
                            "{job:?}"
                        );
                        assert_eq!(others, [0; 4], "{job:?}");
                        let has_stacks = job.op == Op::MatmulReduceScatter || (!job.op.sums() && size > 2);
                        assert_eq!(batches > 0, has_stacks && job.m == most, "{job:?}");
                        assert_close(&operands.results(&ctx).unwrap(), &expected[ctx.rank()][0], *job);
                    }
                }
            });
        }
        assert_eq!(process_count(c"window bytes"), 0);
    });
}

#[test]
fn a_graph_on_the_window_outlasts_larger_reservations() {
    in_own_process(&[WITH_WINDOWS], || {
        let job = Job::new(Op::MatmulReduceScatter, 25);
        let expected = job.expected(3, 2);
        ranks(3, cuda(), |ctx| {
            on_engine_stream(&ctx.windowed(3), |stream, ctx| {
                let mut operands = job.on(ctx);
                operands.reserve(ctx, job.m).unwrap();
                let graph = stream.capture(|| operands.run(ctx)).unwrap();
                Job::new(Op::AllGatherMatmul, 3).on(ctx).reserve(ctx, 6000).unwrap();
                operands.fill(ctx, 1);
                // SAFETY: the operands and the context outlive the wait.
                unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
                assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][1]);
            });
        });
        assert_eq!(process_count(c"ncclCommWindowRegister"), 3);
    });
}

#[test]
fn the_matmuls_plan_for_the_multiprocessors_that_nccl_is_kept_off() {
    in_own_process(&[WITH_WINDOWS], || {
        for (size, window_ctas) in [(4, 8), (8, 4)] {
            ranks(size, cuda(), |ctx| {
                // The stand-in has 132 multiprocessors and 32 channels, and a target of 0 means all.
                let plans = [
                    (ctx.overlapped(2), 16, 116),
                    (ctx.windowed(2), window_ctas, 132 - window_ctas),
                    (ctx.unfused(), 32, 0),
                ];
                for op in [Op::MatmulAllReduce, Op::AllGatherMatmul, Op::AllGatherMatmulReduceScatter] {
                    for (ctx, ctas, target) in
                        plans.iter().filter(|plan| !op.has_grid() || plan.1 != window_ctas)
                    {
                        let mut operands = Job::new(op, 64).on(ctx);
                        operands.reserve(ctx, 64).unwrap();
                        let [bounded, planned] = [
                            format!("launches of {ctas} blocks"),
                            format!("products for {target} multiprocessors"),
                        ]
                        .map(|name| CString::new(name).unwrap());
                        let counters = [
                            &*bounded,
                            &planned,
                            c"cublasLtMatmul",
                            c"ncclAllReduce",
                            c"ncclAllGather",
                            c"ncclReduceScatter",
                        ];
                        let [bounded, planned, products, calls @ ..] =
                            growth(counters, || operands.run(ctx).unwrap());
                        assert!(
                            bounded > 0 && [bounded, planned] == [calls.iter().sum(), products],
                            "{op} with {ctas}"
                        );
                    }
                }
            });
        }
    });
}

#[test]
fn a_bounded_communicator_never_sizes_the_buffers_that_it_shares() {
    // On Blackwell, NVSwitch's algorithm has more channels than the bound.
    in_own_process(&[("COC_STAND_IN_ARCHITECTURE", "100")], || {
        let job = Job { n: 4096, k: 1, ..Job::new(Op::MatmulAllReduce, 256) };
        let expected = job.expected(2, 1);
        ranks(2, cuda(), |ctx| {
            [ctx.overlapped(2), ctx.unfused()].map(|ctx| run_and_check(&ctx, job, &expected))
        });
        assert!(process_count(c"launches of 16 blocks") > 0);
    });
}

#[test]
fn a_window_is_taken_only_where_nccl_gives_one_whose_kernels_can_be_aborted() {
    let version = |code| (WITH_WINDOWS.0, code);
    let cases: [(&[_], _); 6] = [
        (&[version("21903")], [0, 0]),
        (&[version("22809")], [0, 0]),
        (&[version("22903")], [0, 0]),
        (&[WITH_WINDOWS, ("NCCL_WIN_ENABLE", "0")], [0, 0]),
        (&[WITH_WINDOWS], [8, 0]),
        (&[version("22809"), ("NCCL_CTA_POLICY", "2")], [4, 4]),
    ];
    let Some(index) = role() else {
        for (index, (variables, _)) in cases.iter().enumerate() {
            assert_passed(&this_test(&index.to_string()).envs(variables.iter().copied()).output().unwrap());
        }
        return;
    };
    for job in [Op::MatmulReduceScatter, Op::AllGatherMatmul].map(|op| Job::new(op, 11)) {
        let expected = job.expected(2, 1);
        ranks(2, cuda(), |ctx| run_and_check(&ctx.windowed(2), job, &expected));
    }
    assert_eq!(
        [SYMMETRIC, c"copy engine collectives"].map(process_count),
        cases[index.parse::<usize>().unwrap()].1
    );
    wait_until("the windows are freed", || process_count(c"window bytes") == 0);
}

#[test]
fn if_one_rank_gets_no_window_all_go_on_without_and_stop_offering_it() {
    in_own_process(&[WITH_WINDOWS], || {
        let job = Job::new(Op::MatmulReduceScatter, 25);
        let expected = job.expected(3, 1);
        for function in
            [c"ncclMemAlloc", c"ncclCommInitRankConfig", c"ncclCommSplit", c"ncclCommWindowRegister"]
        {
            let (joined, armed) = (Meeting::new(3), Meeting::new(3));
            backends(Backend::Cuda, 3, Reduction::Fast, |rank, backend, ctx| {
                let operands =
                    job.at(ctx, RankInfo { rank, size: 3, device: ctx.device(), reduction: Reduction::Fast });
                let (problem, config) =
                    (operands.problem(rank, 3, Reduction::Fast), Strategy::windowed(3).into());
                assert!(backend.choices(&problem).contains(&config));
                joined.wait();
                if rank == 0 {
                    fail_anywhere(function, 1, 2);
                }
                armed.wait();
                let plan = backend.plan(&problem, Some(config)).unwrap();
                backend.reserve(&problem, Some(config)).unwrap();
                // SAFETY: the plan is that of these operands, which are owned tensors.
                let run = || unsafe { plan.enqueue(&mut operands.call().operands(None), None) }.unwrap();
                assert_eq!(growth([c"launches of 16 blocks", c"allocations"], run), [3, 0], "{function:?}");
                backend.synchronize().unwrap();
                assert_eq!(operands.results(ctx).unwrap(), expected[rank][0]);
                assert!(!backend.choices(&problem).contains(&config) && backend.memory().buffers < 64 << 20);
            });
        }
    });
}

#[test]
fn a_peer_that_never_comes_is_a_timeout_that_frees_the_stream_on_every_communicator() {
    in_own_process(&[WITH_WINDOWS], || {
        for choose in [Context::overlapped, Context::windowed] {
            let ended = Meeting::new(2);
            ranks(2, cuda().timeout(Duration::from_secs(2)), |ctx| {
                on_engine_stream(&choose(&ctx, 2), |stream, ctx| {
                    let mut operands = Job::new(Op::MatmulAllReduce, 8).on(ctx);
                    operands.reserve(ctx, 8).unwrap();
                    if ctx.rank() == 0 {
                        operands.run(ctx).and_then(|()| stream.synchronize()).unwrap();
                        assert_error(ctx.status(), ErrorKind::Timeout, &["rank 1"]);
                    }
                    ended.wait();
                    assert!(ctx.status().is_err());
                });
            });
        }
    });
}

#[test]
fn a_proof_under_other_settings_of_nccl_is_of_another_site() {
    in_own_process(&[("NCCL_MAX_CTAS", "8"), ("NCCL_DEBUG", "WARN")], || {
        let site = backends(Backend::Cuda, 2, Reduction::Fast, |_, backend, _| backend.site()).remove(0);
        assert!(site.contains("NCCL_MAX_CTAS=8") && !site.contains("NCCL_DEBUG"), "{site}");
    });
}

#[test]
fn the_reported_memory_follows_the_window_and_the_connections() {
    in_own_process(&[WITH_WINDOWS], || {
        for reduction in [Reduction::Fast, Reduction::Exact] {
            backends(Backend::Cuda, 4, reduction, |rank, backend, ctx| {
                let place = RankInfo { rank, size: 4, device: ctx.device(), reduction };
                let joined = backend.memory();
                let mib_after = |op, strategy: Strategy| {
                    let problem = Job::new(op, 64).at(ctx, place).problem(rank, 4, reduction);
                    backend.reserve(&problem, Some(strategy.into())).unwrap();
                    let memory = backend.memory();
                    [memory.buffers - joined.buffers, memory.libraries - joined.libraries]
                        .map(|bytes| bytes >> 20)
                };
                let (ring, peers) = (384, if reduction == Reduction::Exact { 3 * 384 } else { 0 });
                assert_eq!(mib_after(Op::AllGatherMatmul, Strategy::Unfused), [0, ring]);
                assert_eq!(mib_after(Op::MatmulReduceScatter, Strategy::overlapped(2)), [0, ring + peers]);
                assert_eq!(mib_after(Op::AllGatherMatmul, Strategy::windowed(2)), [64, ring + peers + 4]);
            });
        }
    });
}
