//! Which path a quantised weight takes on which GPU, and what `reserve` promises for all of them.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use coc_core::quant::Codes;
use coc_ops::{Context, DType, ErrorKind, InputQuant, Op, Outline, TensorView, Weight};

use crate::heap::ALLOCATIONS;
use crate::job::{Job, download, upload};
use crate::quant_job::{ALL, FP8, FP8_BLOCKS, FP8_TENSOR, QuantJob, W4A8, W4A16, W8A8, W8A16};
use crate::support::{
    alone, assert_error, assert_passed, count, cuda, growth, in_own_process, on_engine_stream, process_count,
    ranks, role, stalled_at_first, this_test,
};

/// A name, the architecture, the release of cuBLAS, and whether its heuristic refuses all codes.
const HOSTS: [[&str; 4]; 7] = [
    ["sm_80", "80", "130100", "0"],
    ["sm_89", "89", "130100", "0"],
    ["sm_90", "90", "130100", "0"],
    ["sm_100", "100", "130100", "0"],
    ["cuBLAS 12.4", "90", "120405", "0"],
    ["cuBLAS 13.0", "90", "130000", "0"],
    ["refusing", "90", "130100", "1"],
];

/// Runs `body` with the index of each of those hosts that is `wanted`, in a process of its own.
fn on_hosts(wanted: impl Fn(&str) -> bool, body: impl FnOnce(usize, &Context)) {
    if let Some(role) = role() {
        return body(HOSTS.iter().position(|host| host[0] == role).unwrap(), &alone(cuda()).unwrap());
    }
    let names =
        ["ARCHITECTURE", "CUBLAS_VERSION", "NO_CODE_ALGORITHMS"].map(|it| format!("COC_STAND_IN_{it}"));
    for host in HOSTS.iter().filter(|host| wanted(host[0])) {
        assert_passed(&this_test(host[0]).envs(names.iter().zip(&host[1..])).output().unwrap());
    }
}

fn few_rows_kernel(job: QuantJob, is_fine: bool) -> CString {
    let dtype = if job.input.is_some() { DType::BF16 } else { job.dtype };
    CString::new(format!("coc_few_{}_{dtype}{}", job.codes, if is_fine { "_fine" } else { "" })).unwrap()
}

/// The paths that a checked call takes.
fn paths_of(job: QuantJob, ctx: &Context, m: usize) -> String {
    let [coarse, fine] = [false, true].map(|is_fine| few_rows_kernel(job, is_fine));
    let counters: [(&CStr, &str); 8] = [
        (c"int8 products", "int8"),
        (c"fp8 tensor products", "tensor"),
        (c"fp8 vector products", "vectors"),
        (c"fp8 block products", "blocks"),
        (c"fp8 unscaled products", "unscaled"),
        (&coarse, "few"),
        (&fine, "few"),
        (c"coc_widen", "slabs"),
    ];
    let grown = growth(counters.map(|(counter, _)| counter), || job.check(ctx, m));
    Vec::from_iter(counters.iter().zip(grown).filter(|(_, count)| *count > 0).map(|(it, _)| it.1)).join("+")
}

#[test]
fn each_gpu_and_library_takes_the_best_path_that_it_has() {
    let shifted = QuantJob { input_scale: Some(0.25), zero_points: true, has_bias: true, ..W8A8 };
    let with = |dtype, job| QuantJob { dtype, ..job };
    let int8 = "int8 int8 int8 int8 int8 slabs slabs";
    // The rows, and the path on each host, or on all.
    let cases = [
        (W8A8, 40, int8),
        (W8A8, 1, "int8 int8 int8 int8 int8 few few"),
        (shifted, 40, int8),
        (with(DType::F32, QuantJob { gated: true, ..shifted }), 40, int8),
        (QuantJob { n: 30, ..W8A8 }, 40, "slabs"),
        (FP8_TENSOR, 40, "slabs tensor tensor tensor tensor tensor slabs"),
        (FP8, 40, "slabs unscaled vectors unscaled unscaled vectors slabs"),
        (
            with(DType::F16, QuantJob { has_bias: true, ..FP8 }),
            33,
            "slabs unscaled vectors unscaled unscaled vectors slabs",
        ),
        (QuantJob { gated: true, ..FP8 }, 3, "few unscaled unscaled unscaled unscaled unscaled few"),
        (with(DType::F32, FP8), 40, "slabs"),
        (with(DType::F32, FP8_TENSOR), 3, "few"),
        (FP8_BLOCKS, 40, "slabs slabs blocks slabs slabs blocks slabs"),
        (QuantJob { gated: true, ..FP8_BLOCKS }, 35, "slabs slabs blocks+few slabs slabs blocks+few slabs"),
        (QuantJob { input_scale: Some(0.5), ..FP8_BLOCKS }, 16, "few few blocks few few blocks few"),
        (FP8_BLOCKS, 7, "few"),
        (W8A16, 32, "few"),
        (W8A16, 33, "slabs"),
        (W4A16, 64, "few"),
        (W4A16, 65, "slabs"),
        (with(DType::F32, W4A16), 1, "slabs"),
        (QuantJob { block: (1, 48), ..W4A16 }, 1, "slabs"),
        (with(DType::F32, W4A8), 5, "few"),
        (with(DType::F16, W4A8), 65, "slabs"),
    ];
    on_hosts(
        |_| true,
        |host, ctx| {
            for (job, m, paths) in cases {
                assert_eq!(
                    paths_of(job, ctx, m),
                    paths.split(' ').nth(host).unwrap_or(paths),
                    "{job:?} at {m}"
                );
            }
        },
    );
}

#[test]
fn every_form_of_the_few_row_kernel_is_right_with_many_warps_and_a_ragged_end() {
    let ctx = alone(cuda()).unwrap();
    for codes in [Codes::Int8, Codes::Fp8, Codes::Int4] {
        for (dtype, input) in [(DType::F16, None), (DType::BF16, None), (DType::F32, Some(InputQuant::Int8))]
        {
            for (block, k, m, gated) in [((3, 384), 4843, 2, true), ((1, 96), 1272, 9, false)] {
                let zero_points = codes != Codes::Fp8;
                let job = QuantJob {
                    codes,
                    block,
                    input,
                    zero_points,
                    dtype,
                    k,
                    n: 22,
                    has_bias: true,
                    gated,
                    ..W8A16
                };
                assert_eq!(
                    growth([&few_rows_kernel(job, block.1 == 96)], || job.check(&ctx, m)),
                    [1],
                    "{job:?}"
                );
            }
        }
    }
}

#[test]
fn a_decode_call_with_a_bias_and_a_gate_is_one_launch_and_one_more_to_quantise() {
    let ctx = alone(cuda()).unwrap();
    for (job, launches) in [(W4A16, 1), (W4A8, 2)] {
        let job = QuantJob { has_bias: true, gated: true, ..job };
        let (linear, input, mut output) =
            (job.on(&ctx), job.tensor(&ctx, &job.input(2)), job.output(&ctx, 2));
        let run = || ctx.pure_matmul(&input, &linear.linear(), &mut output).unwrap();
        assert_eq!(growth([c"cuLaunchKernel", c"cublasLtMatmul"], run), [launches, 0]);
    }
}

#[test]
fn gathered_fp8_rows_keep_their_owners_static_scales() {
    ranks(2, cuda(), |ctx| {
        let job = QuantJob { input_scale: Some([0.5, 0.125][ctx.rank()]), ..FP8_TENSOR };
        let (linear, input, mut output) = (job.on(&ctx), job.input(6), job.output(&ctx, 6));
        let own = job.tensor(&ctx, &input[ctx.rank() * 3 * job.k..][..3 * job.k]);
        ctx.all_gather_matmul(&own, &linear.linear(), &mut output).unwrap();
        linear.verify(&input, &download(&ctx, &output).unwrap());
        assert_eq!([c"fp8 vector products", c"fp8 tensor products"].map(count), [1, 0]);
    });
}

#[test]
fn after_reserve_any_rows_on_any_path_allocate_and_load_nothing_and_replay_in_a_graph() {
    let f16 = QuantJob { dtype: DType::F16, has_bias: true, gated: true, ..W4A8 };
    let jobs = [W8A8, FP8, FP8_TENSOR, QuantJob { has_bias: true, ..FP8 }, FP8_BLOCKS, W8A16, W4A16, f16];
    on_hosts(
        |host| ["sm_89", "sm_90", "refusing"].contains(&host),
        |_, _| {
            // Each has a device of its own, where nothing is loaded yet.
            for (device, job) in jobs.into_iter().enumerate() {
                let ctx = alone(cuda().device(device)).unwrap();
                let (job, counters) = (
                    QuantJob { k: 160, ..job },
                    [c"allocations", c"kernel loads", c"cuModuleLoadData", c"host waits"],
                );
                let quantised = job.on(&ctx);
                let linear = quantised.linear();
                ctx.reserve_for(&Outline::new(Op::PureMatmul, &linear, 70).input(job.dtype)).unwrap();
                for m in [1, 11, 33, 70] {
                    let (values, mut output) = (job.input(m), job.output(&ctx, m));
                    let mut input = ctx.zeros(job.dtype, &[m, job.k]).unwrap();
                    on_engine_stream(&ctx, |stream, ctx| {
                        let (mut graph, mut on_heap) = (None, 0);
                        let grown = growth(counters, || {
                            graph = Some(
                                stream.capture(|| ctx.pure_matmul(&input, &linear, &mut output)).unwrap(),
                            );
                            ctx.pure_matmul(&input, &linear, &mut output).unwrap();
                            on_heap = ALLOCATIONS.get();
                            ctx.pure_matmul(&input, &linear, &mut output).unwrap();
                            on_heap = ALLOCATIONS.get() - on_heap;
                        });
                        assert_eq!((grown, on_heap), ([0; 4], 0), "{job:?} at {m}");
                        upload(ctx, &values, input.view_mut()).unwrap();
                        // SAFETY: all that the graph uses outlives the wait.
                        unsafe { graph.as_ref().unwrap().launch() }
                            .and_then(|()| stream.synchronize())
                            .unwrap();
                    });
                    quantised.verify(&values, &download(&ctx, &output).unwrap());
                }
            }
        },
    );
}

#[test]
fn prepare_compiles_the_kernels_and_they_are_loaded_on_an_idle_gpu_outside_a_capture() {
    in_own_process(&[], || {
        let (ctx, built) =
            (alone(cuda()).unwrap(), || [c"nvrtcCompileProgram", c"cuModuleLoadData"].map(process_count));
        let mut floats = Job::new(Op::PureMatmul, 2).on(&ctx);
        floats.reserve(&ctx, 2).and_then(|()| floats.run(&ctx)).unwrap();
        ctx.prepare(Weight::nk(TensorView::new(&[1.0_f32], &[1, 1]).unwrap())).unwrap();
        assert_eq!(built(), [1, 1]);
        let ([linear, _], input, mut output) = (
            [W4A16, FP8].map(|job| job.on(&ctx)),
            W4A16.tensor(&ctx, &W4A16.input(1)),
            W4A16.output(&ctx, 1),
        );
        assert_eq!(built(), [2, 1]);
        let started = Instant::now();
        stalled_at_first(0, || {
            floats.run(&ctx).unwrap();
            ctx.pure_matmul(&input, &linear.linear(), &mut output).unwrap();
        });
        // The call has waited for the stalled one.
        assert!(built() == [2, 2] && started.elapsed() >= Duration::from_millis(500));
        on_engine_stream(&alone(cuda()).unwrap(), |stream, other| {
            let captured = stream.capture(|| other.pure_matmul(&input, &linear.linear(), &mut output));
            assert_error(captured, ErrorKind::InvalidArgument, &["load kernels", "call reserve"]);
        });
    });
}

#[test]
fn a_large_product_or_weight_is_staged_in_pieces() {
    let ctx = alone(cuda()).unwrap();
    // 64 MiB hold 512 rows of this product in i32.
    let (job, m) = (QuantJob { k: 8, n: 1 << 15, gated: true, ..W8A8 }, 516);
    let (linear, input, mut output) = (job.on(&ctx), job.input(m), job.output(&ctx, m));
    ctx.reserve(Op::PureMatmul, &linear.linear(), m).unwrap();
    let rows = job.tensor(&ctx, &input);
    let run = || ctx.pure_matmul(&rows, &linear.linear(), &mut output).unwrap();
    assert_eq!(growth([c"int8 products", c"allocations"], run), [2, 0]);
    let around_the_cut = ctx.to_vec::<coc_ops::bf16>(output.view().slice_rows(510..m).unwrap()).unwrap();
    linear.verify(&input[510 * job.k..], &Vec::from_iter(around_the_cut.into_iter().map(f32::from)));
    // They hold 128 features of this weight in f32: 64 gates with what they multiply.
    let job = QuantJob {
        k: 1 << 17,
        n: 132,
        block: (1, ALL),
        dtype: DType::F32,
        has_bias: true,
        gated: true,
        ..W8A16
    };
    assert_eq!(growth([c"coc_widen"], || job.check(&ctx, 1)), [4]);
}
