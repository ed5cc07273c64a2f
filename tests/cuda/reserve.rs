//! What `reserve` connects and loads: all that later calls need, and no more.

use coc_ops::{Activation, DType, Linear, Op, Outline, Reduction};

use crate::job::{Job, assert_close};
use crate::support::{alone, cuda, growth, in_own_process, process_count, ranks};

#[test]
fn a_fast_all_reduce_connects_to_no_single_peer() {
    in_own_process(&[], || {
        ranks(8, cuda(), |ctx| Job::new(Op::MatmulAllReduce, 2).on(&ctx).reserve(&ctx, 64).unwrap());
        // One algorithm serves all these sizes. A connection to a peer takes as much again.
        assert_eq!(process_count(c"connection bytes") / 8, 384 << 20);
        assert_eq!([c"ncclSend", c"ncclAllGather", c"ncclReduceScatter"].map(process_count), [0; 3]);
    });
}

#[test]
fn nor_do_fast_gathers_and_scatters_with_uneven_blocks_and_counts() {
    in_own_process(&[], || {
        for op in [Op::AllGatherMatmul, Op::MatmulReduceScatter] {
            ranks(4, cuda(), |ctx| {
                Job::new(op, 4).on(&ctx).reserve(&ctx, 200).unwrap();
                Job::new(op, 4).smaller().into_iter().for_each(|job| job.on(&ctx).run(&ctx).unwrap());
            });
        }
        let [messages, broadcasts, sums] = [c"ncclSend", c"ncclBroadcast", c"ncclReduce"].map(process_count);
        assert!(messages == 0 && broadcasts > 0 && sums > 0);
    });
}

#[test]
fn no_call_up_to_the_reserved_size_connects() {
    // With peer access, these all-reduces would not reach NCCL.
    in_own_process(&[("COC_STAND_IN_LINKS", "*>*:absent")], || {
        let cases = Op::FUSED[1..].iter().map(|&op| (op, Reduction::Fast));
        for (op, reduction) in cases.chain([(Op::MatmulAllReduce, Reduction::Exact)]) {
            // The most rows pass 1 MiB by little, and only there is the last algorithm taken.
            let (k, n) = if op.sums() { (8, 4096) } else { (4096, 8) };
            let is_2d = op == Op::AllGatherMatmulReduceScatter;
            let rows = if is_2d { [132, 2, 6, 40] } else { [132, 5, 8, 40] };
            ranks(4, cuda().reduction(reduction), |ctx| {
                let mut all = rows.map(|m| Job { k, n, ..Job::new(op, m) }.on(&ctx));
                all[0].reserve(&ctx, rows[0]).and_then(|()| ctx.barrier()).unwrap();
                let connections = process_count(c"connections");
                ctx.barrier().unwrap();
                for operands in &mut all {
                    let calls = [
                        c"ncclAllReduce",
                        c"ncclAllGather",
                        c"ncclReduceScatter",
                        c"ncclSend",
                        c"ncclBroadcast",
                        c"ncclReduce",
                    ];
                    let on_this_thread = growth(calls, || operands.run(&ctx).unwrap());
                    assert_ne!(on_this_thread, [0; 6], "{op}");
                }
                assert_eq!(process_count(c"connections"), connections, "{op} {reduction}");
                ctx.barrier().unwrap();
            });
        }
    });
}

#[test]
fn no_call_up_to_the_reserved_rows_loads_a_kernel() {
    in_own_process(&[], || {
        let ctx = alone(cuda()).unwrap();
        let (k, n) = (2056, 16);
        for (dtype, has_bias, activation) in [
            (DType::BF16, false, Activation::None),
            (DType::F16, true, Activation::None),
            (DType::BF16, true, Activation::Relu),
        ] {
            let zeros = |rows, cols| ctx.zeros(dtype, &[rows, cols]).unwrap();
            let (weight, bias) = (zeros(n, k), zeros(1, n));
            let linear = Linear::nk(&weight).activation(activation);
            let linear = if has_bias { linear.bias(&bias) } else { linear };
            let reserve = |rows| ctx.reserve(Op::PureMatmul, &linear, rows).unwrap();
            reserve(4);
            reserve(70);
            assert_eq!(growth([c"cublasLtMatmulAlgoGetHeuristic"], || reserve(70)), [0]);
            for m in [1, 2, 9, 25, 70] {
                let (input, mut output) = (zeros(m, k), zeros(m, n));
                let run = || ctx.pure_matmul(&input, &linear, &mut output).unwrap();
                assert_eq!(growth([c"kernel loads", c"cublasLtMatmul"], run), [0, 1], "{dtype} {m}");
            }
        }
    });
}

#[test]
fn no_gate_or_f32_operand_loads_a_kernel_after_its_reservation() {
    use DType::{BF16, F32};
    in_own_process(&[], || {
        // Whether there is a gate, the dtypes of the input, the bias and the output, and the launches of our own.
        let cases = [
            (true, [BF16, BF16, BF16], 1),
            (true, [F32, F32, F32], 2),
            (false, [F32, BF16, BF16], 1),
            (false, [BF16, F32, BF16], 1),
            (false, [BF16, BF16, F32], 1),
            (false, [BF16, F32, F32], 0),
        ];
        // Each case has a device of its own, where no kernel is loaded yet.
        for (device, (gated, [from, added, to], launches)) in cases.into_iter().enumerate() {
            let (ctx, k, n) = (alone(cuda().device(device)).unwrap(), 24, 16);
            let zeros = |dtype, rows, cols| ctx.zeros(dtype, &[rows, cols]).unwrap();
            let (weight, bias) = (zeros(BF16, n, k), zeros(added, 1, n));
            let linear = Linear::nk(&weight).bias(&bias).gated(gated);
            ctx.reserve_for(&Outline::new(Op::PureMatmul, &linear, 70).input(from).output(to)).unwrap();
            for m in [1, 2, 9, 25, 70] {
                let (input, mut output) = (zeros(from, m, k), zeros(to, m, if gated { n / 2 } else { n }));
                let run = || ctx.pure_matmul(&input, &linear, &mut output).unwrap();
                let [own, others @ ..] =
                    growth([c"cuLaunchKernel", c"kernel loads", c"allocations", c"cublasLtMatmul"], run);
                // cuBLASLt refuses the bias of a single row.
                assert!(
                    others == [0, 0, 1] && (own == launches || m == 1),
                    "case {device} at {m}: {own} {others:?}"
                );
            }
        }
    });
}

#[test]
fn a_reservation_covers_the_keywords_at_any_rows_pitch_and_counts() {
    in_own_process(&[], || {
        for (index, job) in Op::FUSED.into_iter().flat_map(|op| Job::with_keywords(op, 200)).enumerate() {
            let reduction = [Reduction::Fast, Reduction::Exact][index % 2];
            let smaller = Vec::from_iter(job.smaller().into_iter().map(|job| (job, job.expected(4, 1))));
            ranks(4, cuda().reduction(reduction), |ctx| {
                job.on(&ctx).reserve(&ctx, 200).and_then(|()| ctx.barrier()).unwrap();
                let connections = process_count(c"connections");
                ctx.barrier().unwrap();
                for (job, expected) in &smaller {
                    let mut operands = job.on(&ctx);
                    let counters = [c"kernel loads", c"allocations", c"host waits"];
                    let [loads, others @ ..] = growth(counters, || operands.run(&ctx).unwrap());
                    // Rows that are not aligned to 16 bytes can need a kernel that was not loaded.
                    assert!(
                        others == [0; 2] && (loads == 0 || job.margin == 1),
                        "{job:?}: {loads} {others:?}"
                    );
                    assert_close(&operands.results(&ctx).unwrap(), &expected[ctx.rank()][0], *job);
                }
                assert_eq!(process_count(c"connections"), connections, "{job:?}");
                ctx.barrier().unwrap();
            });
        }
    });
}
