//! What `reserve` keeps, with the stand-ins' clock set by each test.

use std::ffi::{CStr, c_char};
use std::fs;
use std::path::Path;

use coc_ops::{Context, ContextBuilder, DType, ErrorKind, Explanation, Linear, Op, Outline, Weight};

use crate::job::{Job, assert_close};
use crate::support::{
    alone, assert_error, cuda, fail_anywhere, growth, in_own_process, in_threads, ranks, stand_in,
};

const LAPS: &CStr = c"cuEventElapsedTime";
/// The decode kernel beats NCCL up to 12 rows of `decode`, each of which is 1 KiB.
const FAST_FOR_FEW_ROWS: &CStr = c"coc_peer=2+2 nccl=30+0";
const EQUAL_PARTS: &CStr = c"cublasLtMatmul=0+1 nccl=0+2";

fn decode(m: usize) -> Job {
    Job { n: 512, epilogue: false, ..Job::new(Op::MatmulAllReduce, m) }
}

fn prefill(m: usize) -> Job {
    Job { n: 4096, epilogue: false, ..Job::new(Op::MatmulReduceScatter, m) }
}

fn set_times(times: &CStr) {
    // SAFETY: `probe.h` declares it so.
    unsafe { stand_in::<extern "C" fn(*const c_char)>("coc_stand_in_set_times")(times.as_ptr()) }
}

fn spoil_the_decode_kernel() {
    // SAFETY: `probe.h` declares it so.
    unsafe { stand_in::<extern "C" fn(*const c_char)>("coc_stand_in_spoil")(c"coc_peer".as_ptr()) }
}

fn with_room_on_rank_1(ctx: &Context, bytes: usize, work: impl FnOnce()) {
    // SAFETY: `probe.h` declares it so.
    let limit = unsafe { stand_in::<extern "C" fn(usize)>("coc_stand_in_limit_allocations") };
    limit(if ctx.rank() == 1 { bytes } else { usize::MAX });
    work();
    limit(usize::MAX);
}

fn with_outline<T>(ctx: &Context, job: Job, work: impl FnOnce(&Outline) -> T) -> T {
    // Zeros would hide any fault, so the proof must not rest on these values.
    let weight = ctx.zeros(job.dtype, &[job.n, job.k]).unwrap();
    work(&Outline::new(job.op, &Linear::nk(&weight), job.m))
}

fn reserve(ctx: &Context, job: Job) {
    with_outline(ctx, job, |outline| ctx.reserve_for(outline).unwrap());
}

fn explain(ctx: &Context, job: Job) -> Explanation {
    with_outline(ctx, job, |outline| ctx.explain(outline).unwrap())
}

/// The rows, up to 70, whose calls take the decode kernel.
fn fused_rows(ctx: &Context) -> Vec<usize> {
    (0..=70).filter(|&m| explain(ctx, decode(m)).plan.starts_with("fused")).collect()
}

/// Runs a call on two ranks, and gives its launches of the decode kernel or of NCCL's all-reduce.
fn uses_nccl(ctx: &Context, job: Job) -> bool {
    let mut operands = job.on(ctx);
    let [allocations, nccl] = growth([c"allocations", c"ncclAllReduce"], || operands.run(ctx).unwrap());
    assert_close(&operands.results(ctx).unwrap(), &job.expected(ctx.size(), 1)[ctx.rank()][0], job);
    assert_eq!(allocations, 0, "{job:?}");
    nccl > 0
}

fn two_ranks<T: Send>(cache: &Path, rank_main: impl Fn(Context) -> T + Sync) -> Vec<T> {
    ranks(2, cuda().cache_dir(cache), |ctx| {
        set_times(FAST_FOR_FEW_ROWS);
        rank_main(ctx)
    })
}

#[test]
fn a_candidate_serves_only_the_sizes_at_which_it_is_faster_and_only_once_reserved() {
    two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
        assert!(fused_rows(&ctx).is_empty() && explain(&ctx, decode(4)).reason.starts_with("default"));
        reserve(&ctx, decode(64));
        assert_eq!(fused_rows(&ctx), Vec::from_iter(1..=8));
        assert_eq!([3, 8, 9, 64].map(|m| uses_nccl(&ctx, decode(m))), [false, false, true, true]);
        let reason = explain(&ctx, decode(9)).reason;
        assert!(reason.contains("on 8 rows") && reason.contains("on 16 rows"), "{reason}");
        assert!(uses_nccl(&ctx.unfused(), decode(3)));
        assert_eq!((ctx.flops().total(), growth([LAPS], || reserve(&ctx, decode(64)))), (87 * 8192, [0]));
    });
}

#[test]
fn a_candidate_that_is_slower_on_one_rank_or_only_level_is_kept_on_none() {
    for times in [[FAST_FOR_FEW_ROWS, c"coc_peer=50+0"], [c"coc_peer=9.5+0"; 2]] {
        two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
            set_times(times[ctx.rank()]);
            reserve(&ctx, decode(4));
            assert!(fused_rows(&ctx).is_empty() && uses_nccl(&ctx, decode(1)));
        });
    }
}

#[test]
fn a_fast_candidate_that_is_wrong_on_one_rank_is_kept_on_none_now_or_from_the_cache() {
    let cache = tempfile::tempdir().unwrap();
    for is_broken in [true, false] {
        two_ranks(cache.path(), |ctx| {
            if is_broken && ctx.rank() == 1 {
                spoil_the_decode_kernel();
            }
            reserve(&ctx, decode(4));
            assert!(fused_rows(&ctx).is_empty() && uses_nccl(&ctx, decode(1)));
            assert!(explain(&ctx, decode(1)).reason.contains("gave a wrong result"));
        });
    }
}

#[test]
fn a_plan_that_was_tuned_elsewhere_gives_way_if_it_is_wrong_here() {
    let cache = tempfile::tempdir().unwrap();
    two_ranks(cache.path(), |ctx| {
        with_outline(&ctx, decode(2), |outline| ctx.tune_for(outline).unwrap());
        assert_eq!(fused_rows(&ctx), [2]);
    });
    two_ranks(cache.path(), |ctx| {
        assert_eq!(fused_rows(&ctx), [2]);
        spoil_the_decode_kernel();
        reserve(&ctx, decode(4));
        assert!(fused_rows(&ctx).is_empty() && uses_nccl(&ctx, decode(2)));
    });
}

#[test]
fn a_tuned_plan_overrides_the_proof_unless_its_entry_leaves_the_plan_open() {
    let cache = tempfile::tempdir().unwrap();
    two_ranks(cache.path(), |ctx| {
        reserve(&ctx, decode(4));
        set_times(c"coc_peer=50+0");
        with_outline(&ctx, decode(2), |outline| ctx.tune_for(outline).unwrap());
        assert_eq!(fused_rows(&ctx), [1, 3, 4]);
    });
    let file = cache.path().join("tuning-v1.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("\"unfused\"", "\"default\"")).unwrap();
    two_ranks(cache.path(), |ctx| {
        reserve(&ctx, decode(4));
        assert_eq!(fused_rows(&ctx), [1, 2, 3, 4]);
    });
}

#[test]
fn a_proof_does_not_speak_for_a_linear_with_another_epilogue() {
    two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
        reserve(&ctx, decode(2));
        let job = Job { epilogue: true, ..decode(2) };
        assert!(uses_nccl(&ctx, job));
        job.on(&ctx).reserve(&ctx, 2).unwrap();
        assert!(!uses_nccl(&ctx, job));
    });
}

#[test]
fn a_reservation_that_one_rank_has_no_room_for_fails_on_all_and_a_smaller_call_still_runs() {
    let job = Job { n: 16384, ..decode(2) };
    for on_first_use in [false, true] {
        ranks(2, cuda().reserve_on_first_use(on_first_use), |ctx| {
            let mut operands = job.on(&ctx);
            // cuBLASLt's workspace comes with this, while 256 rows would need 8 MiB more.
            Job { op: Op::PureMatmul, ..decode(2) }.on(&ctx).reserve(&ctx, 2).unwrap();
            with_room_on_rank_1(&ctx, 4 << 20, || {
                if !on_first_use {
                    assert_error(operands.reserve(&ctx, 256), ErrorKind::OutOfMemory, &[]);
                }
                operands.run(&ctx).unwrap();
            });
            assert_close(&operands.results(&ctx).unwrap(), &job.expected(2, 1)[ctx.rank()][0], job);
        });
    }
}

#[test]
fn overlap_is_kept_for_many_rows_if_it_hides_the_transfer() {
    let latency_bound = c"cublasLtMatmul=0+0.001 nccl=100+0";
    // Only unequal blocks are copied.
    let slow_if_ragged = c"cublasLtMatmul=0+1 nccl=0+2 coc_copy=9000+0";
    for (times, plan) in
        [(EQUAL_PARTS, "overlapped"), (latency_bound, "unfused"), (slow_if_ragged, "unfused")]
    {
        two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
            set_times(times);
            reserve(&ctx, prefill(1024));
            let [few, between, many] = [16, 700, 1024].map(|m| explain(&ctx, prefill(m)));
            assert!(few.plan.starts_with("unfused") && many.plan.starts_with(plan), "{few}\n{many}");
            assert!(between.plan.starts_with(plan), "{between}");
            assert!(many.reason.contains("times as long"), "{many}");
            uses_nccl(&ctx, prefill(1024));
            assert_eq!(ctx.device_memory().tensors, 0);
        });
    }
}

#[test]
fn a_plan_in_a_window_that_could_not_be_made_is_dropped_and_one_without_serves() {
    in_own_process(&[("COC_STAND_IN_NCCL_VERSION", "22907")], || {
        fail_anywhere(c"ncclMemAlloc", 1, 2);
        two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
            set_times(EQUAL_PARTS);
            reserve(&ctx, prefill(512));
            let found = explain(&ctx, prefill(512));
            assert!(found.plan.starts_with("overlapped") && !found.plan.contains("window"), "{found}");
            assert!(found.reason.contains("could not be set up: there is no window"), "{found}");
        });
    });
}

#[test]
fn a_candidate_that_one_rank_has_no_room_for_is_dropped_on_all_and_tried_at_the_next_start() {
    let cache = tempfile::tempdir().unwrap();
    // The second stream's matmuls need 32 MiB, and all of the trial's operands are smaller.
    for (room, plan) in [(16 << 20, "unfused"), (usize::MAX, "overlapped"), (16 << 20, "unfused")] {
        two_ranks(cache.path(), |ctx| {
            set_times(EQUAL_PARTS);
            reserve(&ctx.unfused(), prefill(1024));
            with_room_on_rank_1(&ctx, room, || reserve(&ctx, prefill(1024)));
            let found = explain(&ctx, prefill(1024));
            assert!(found.plan.starts_with(plan), "{found}");
            assert_eq!(found.reason.contains("could not be set up"), plan == "unfused", "{found}");
            uses_nccl(&ctx, prefill(1024));
        });
    }
}

#[test]
fn the_cache_spares_the_next_start_on_the_same_gpus_unless_it_is_damaged() {
    let cache = tempfile::tempdir().unwrap();
    let start = |first_device: usize, rows: usize| {
        let laps = in_threads(coc_ops::Domain::threads(2).unwrap(), |domain| {
            // Only rank 0's cache counts.
            let folder = cache.path().join(domain.rank().to_string());
            let ctx = cuda().device(first_device + domain.rank()).cache_dir(folder).join(domain).unwrap();
            set_times(FAST_FOR_FEW_ROWS);
            let [laps] = growth([LAPS], || reserve(&ctx, decode(rows)));
            assert_eq!(fused_rows(&ctx), Vec::from_iter(1..=rows.min(8)));
            assert!(!uses_nccl(&ctx, decode(2)));
            laps
        });
        laps[0] > 0
    };
    assert_eq!([start(0, 16), start(0, 16), start(0, 4), start(2, 16)], [true, false, false, true]);

    let file = cache.path().join("0/tuning-v1.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("time_ratio", "time")).unwrap();
    assert_eq!([start(0, 16), start(0, 16)], [true, false]);
}

#[test]
fn a_rank_without_room_for_the_trial_leaves_all_unfused_until_the_next_reservation() {
    two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
        with_outline(&ctx, decode(4), |outline| {
            ctx.unfused().reserve_for(outline).unwrap();
            with_room_on_rank_1(&ctx, 4096, || ctx.reserve_for(outline).unwrap());
        });
        assert!(fused_rows(&ctx).is_empty() && uses_nccl(&ctx, decode(1)));
        assert!(explain(&ctx, decode(1)).reason.contains("no other plan could be tried"));
        reserve(&ctx, decode(4));
        assert_eq!(fused_rows(&ctx), [1, 2, 3, 4]);
    });
}

#[test]
fn a_quantised_weight_is_proven_on_its_own_codes_unless_they_are_all_zero() {
    two_ranks(tempfile::tempdir().unwrap().path(), |ctx| {
        for (code, plan) in [(0_i8, "unfused"), (3, "fused")] {
            let (codes, scale) = (vec![code; 512 * 32], [0.01_f32]);
            let view = |shape| coc_ops::TensorView::new(&codes, shape).unwrap();
            let scale = coc_ops::TensorView::new(&scale, &[1]).unwrap();
            let weight = ctx.prepare(Weight::nk(view(&[512, 32])).scale(scale)).unwrap();
            let linear = Linear::prepared(&weight);
            ctx.reserve(Op::MatmulAllReduce, &linear, 2).unwrap();
            for dtype in [DType::BF16, DType::F16] {
                let found = ctx.explain(&Outline::new(Op::MatmulAllReduce, &linear, 2).input(dtype)).unwrap();
                assert!(found.plan.starts_with(plan), "{dtype}: {found}");
            }
        }
    });
}

#[test]
fn one_rank_pins_the_unfused_plan_for_all_and_nothing_is_timed() {
    let cache = tempfile::tempdir().unwrap();
    two_ranks(cache.path(), |ctx| reserve(&ctx, decode(4)));
    in_threads(coc_ops::Domain::threads(2).unwrap(), |domain| {
        let ctx = cuda().cache_dir(cache.path()).unfused(domain.rank() == 1).join(domain).unwrap();
        for ctx in [ctx.split(0, 0).unwrap(), ctx] {
            assert_eq!(growth([LAPS], || reserve(&ctx, decode(16))), [0]);
            assert!(uses_nccl(&ctx, decode(2)) && explain(&ctx, decode(2)).reason.starts_with("pinned"));
        }
    });
}

#[test]
fn the_environment_pins_it_unless_the_program_says_otherwise() {
    in_own_process(&[("COC_UNFUSED", " True")], || {
        let is_pinned = |builder: ContextBuilder| {
            explain(&alone(builder).unwrap(), decode(1)).reason.starts_with("pinned")
        };
        assert_eq!([cuda(), cuda().unfused(false)].map(is_pinned), [true, false]);
    });
}

#[test]
fn a_value_of_coc_unfused_that_is_no_switch_is_refused() {
    in_own_process(&[("COC_UNFUSED", "plain")], || {
        assert_error(alone(cuda()), ErrorKind::InvalidArgument, &["COC_UNFUSED", "plain"]);
    });
}
