//! What `device_memory` reports.

use coc_core::{NormOptions, Problem, RankInfo, Role, Strategy};
use coc_ops::{Backend, Context, DType, DeviceMemory, Linear, Op, Reduction};

use crate::support::{backends, cuda, in_own_process, process_count, ranks};

/// Compares the ranks' reports with what the driver has given out. The stand-in NCCL takes none of that itself.
fn checked_report(ctx: &Context) -> DeviceMemory {
    ctx.barrier().unwrap();
    let (report, given) = (ctx.device_memory(), process_count(c"device bytes"));
    let all = ctx.all_gather_values(&(report.total() - report.libraries)).unwrap();
    assert_eq!(all.iter().sum::<usize>(), given as usize, "{report:?}");
    report
}

#[test]
fn the_report_has_every_byte_and_a_proof_leaves_no_operand_behind() {
    in_own_process(&[], || {
        let cache = tempfile::tempdir().unwrap();
        ranks(2, cuda().cache_dir(cache.path()), |ctx| {
            let weight = ctx.zeros(DType::BF16, &[4096, 8]).unwrap();
            drop(ctx.zeros(DType::F32, &[1024]));
            let joined = checked_report(&ctx);
            assert_eq!([joined.workspace, joined.tensors, joined.spare], [0, 65536, 4096]);
            ctx.reserve(Op::MatmulReduceScatter, &Linear::nk(&weight), 512).unwrap();
            let reserved = checked_report(&ctx);
            assert_eq!([reserved.tensors, reserved.spare], [65536, 0]);
        });
    });
}

/// The manual's figures: a Llama 3 70B in bf16 on 8 ranks. The host cannot compute at these sizes. So all ranks set up
/// each plan for a small linear, and rank 0 alone then sets aside the memory for the real ones.
#[test]
fn a_70b_model_holds_what_the_manual_says() {
    let overlapped = [Strategy::overlapped(5), Strategy::overlapped(3)];
    let steps = [
        (256, "Unfused and the decode kernel", &[Strategy::Fused][..]),
        (8192, "Unfused and the decode kernel", &[Strategy::Fused]),
        (8192, "With the overlapped ones", &overlapped),
        (8192, "With those in the window", &[Strategy::windowed(5), Strategy::windowed(3)]),
    ];
    let rank_main = |rank, backend: &dyn coc_core::Backend, ctx: &Context| {
        let place = RankInfo { rank, size: 8, device: ctx.device(), reduction: Reduction::Fast };
        let weights = ctx.zeros(DType::BF16, &[8192, 8192]).unwrap();
        let problem = |op: Op, m, k, n| {
            let weight = weights.view().slice_rows(0..n).and_then(|it| it.slice_cols(0..k)).unwrap();
            let mut outline = Linear::nk(weight).gated(n == 7168).outline(op, m, None);
            if op.sums() {
                [Role::Residual, Role::NormWeight]
                    .iter()
                    .for_each(|&role| outline.stated[role] = Some(DType::BF16));
                outline.options.norm = Some(NormOptions::new(1e-5, 0.0));
            }
            Problem::of_outline(place, &outline).unwrap()
        };
        let (local, sum) = (Op::PureMatmul, Op::MatmulAllReduce);
        let linears = [(local, 8192, 1280), (sum, 1024, 8192), (local, 8192, 7168), (sum, 3584, 8192)];
        for (rows, plans, strategies) in steps {
            for config in strategies.iter().map(|&strategy| Some(strategy.into())) {
                backend.reserve(&problem(sum, 8, 8, 8), config).unwrap();
                for (op, k, n) in linears.into_iter().filter(|_| rank == 0) {
                    backend.reserve_alone(&problem(op, rows, k, n), config).unwrap();
                }
            }
            let DeviceMemory { workspace, buffers, libraries, .. } = backend.memory();
            let [workspace, buffers, libraries] =
                [workspace, buffers, libraries].map(|it| it.div_ceil(1 << 20));
            let all = workspace + buffers + libraries;
            let row = format!("| {rows} | {plans} | {workspace} | {buffers} | {libraries} | {all} |");
            assert!(rank > 0 || include_str!("../../docs/cuda.md").contains(&row), "the manual lacks {row}");
        }
    };
    in_own_process(&[("COC_STAND_IN_NCCL_VERSION", "22907")], || {
        backends(Backend::Cuda, 8, Reduction::Fast, rank_main);
    });
}
