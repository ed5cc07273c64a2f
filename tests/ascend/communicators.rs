//! When HCCL's communicator is made, what else a domain holds on the device, and what a failure to make it does.

use std::time::Duration;

use coc_ops::{Context, DType, ErrorKind, Linear, Op};

use crate::block::Block;
use crate::case::{COMMUNICATING, Case};
use crate::harness::{ascend, count, count_here, fail_anywhere, scene};

/// HCCL's status for a lack of memory.
const NO_MEMORY: i32 = 3;

/// The communicators of this process, and the MiB that Huawei's libraries hold for `ctx`.
fn held(ctx: &Context) -> (i64, usize) {
    (count(c"hccl communicators"), ctx.device_memory().libraries >> 20)
}

#[test]
fn lcoc_local_calls_barriers_and_splits_take_no_communicator() {
    scene("lcoc", 4, &[("HCCL_BUFFSIZE", "50")], |rank| {
        let ctx = rank.join();
        let part = ctx.split(rank.rank / 2, 0).unwrap();
        for ctx in [&ctx, &part] {
            assert!(COMMUNICATING.iter().all(|&op| Case::fusable(op).runs_fused(ctx)));
            assert!(!Case::new(Op::PureMatmul).runs_fused(ctx));
            Case::new(Op::PureMatmul).reserve(ctx);
            ctx.barrier().unwrap();
            assert_eq!(held(ctx), (0, 96 + 204));
        }
        assert!(!Case::new(Op::MatmulAllReduce).runs_fused(&part));
        assert_eq!([&ctx, &part].map(held), [(1, 96 + 204), (1, 96 + 204 + 100)]);
    });
}

#[test]
fn the_first_call_or_reservation_that_needs_the_communicator_makes_it_and_connects_it() {
    scene("first", 3, &[], |rank| {
        let (cpu, [counted, reserved]) =
            (rank.join_cpu(), ["counted", "reserved"].map(|name| rank.try_join(name, ascend()).unwrap()));
        assert_eq!(held(&counted), (0, 0));
        // Two ranks have no rows to send.
        let block = Block { m: 2, counts: Some(&[0, 2, 0]), ..Block::new(Op::AllGather, &[]) };
        let mut operands = block.operands(&counted);
        block.call(&counted, &mut operands);
        block.check(&counted, &operands, &cpu);
        assert_eq!(held(&counted), (1, 400));

        Case::new(Op::MatmulAllReduce).reserve(&reserved.unfused());
        assert_eq!(held(&reserved), (2, 96 + 400));
        let connections = count(c"hccl connections");
        for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul] {
            // Uneven blocks take HCCL's sends and receives.
            assert!([48, 47].iter().all(|&m| !Case { m, ..Case::new(op) }.runs_fused(&reserved)));
        }
        assert_eq!(count(c"hccl connections"), connections);
    });
}

#[test]
fn a_rank_that_fails_dies_or_stays_away_while_the_communicator_is_made_closes_the_domain() {
    let case = Case::new(Op::MatmulAllReduce);
    for (label, variables, words) in [
        ("fails", &[][..], "HcclCommInitRootInfo returned 3"),
        ("dies", &[], "rank 1"),
        ("stays away", &[("COC_STAND_IN_HCCL_ABSENT@1", "1")], "connecting HCCL's communicator"),
    ] {
        scene(label, 2, variables, |rank| {
            rank.meet("started");
            let ctx = rank.try_join("main", ascend().timeout(Duration::from_secs(3))).unwrap();
            let mut tensors = case.tensors(&ctx);
            rank.meet("ready");
            match (label, rank.rank) {
                ("fails", 1) => fail_anywhere(c"HcclCommInitRootInfo", NO_MEMORY),
                ("dies", 1) => rank.die(),
                _ => {}
            }
            let error = case.call(&ctx, &mut tensors).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            assert!(label == "stays away" || error.to_string().contains("rank 1"), "{error}");
            assert_eq!(error.kind() == ErrorKind::Timeout, label == "stays away", "{error}");
            assert!(ctx.status().is_err());
            if label != "dies" {
                rank.meet("given up");
            }
        });
    }
}

#[test]
fn a_reservation_past_lcocs_limits_prepares_it_for_the_rows_that_it_takes() {
    let case = Case::new(Op::AllGatherMatmulReduceScatter);
    scene("limits", 2, &[], |rank| {
        let ctx = rank.join().fused();
        Case { m: 300_000, ..case }.reserve(&ctx);
        let (mut tensors, created) = (case.tensors(&ctx), count_here(c"CreateOperation"));
        case.call(&ctx, &mut tensors).unwrap();
        assert_eq!([c"CreateOperation", c"lcoc kernels"].map(count_here), [created, 1]);
        // The padded copy of the input that lcoc wants at its limit of 200,000 rows.
        assert!(ctx.device_memory().workspace >= 200_000 * 512);
    });
}

/// The manual's figures: a Llama 3 70B in bf16 on 8 ranks. Forced plans need no proof, which
/// the stand-ins could not compute at this size.
#[test]
fn a_70b_model_holds_no_more_than_the_manual_says() {
    scene("70B", 8, &[], |rank| {
        let ctx = rank.join();
        let weight = ctx.zeros(DType::BF16, &[8192, 3584]).unwrap();
        let steps =
            [(256, ctx.fused()), (8192, ctx.fused()), (8192, ctx.overlapped(3)), (8192, ctx.overlapped(5))];
        let held = steps.map(|(rows, planned)| {
            for k in [1024, 3584] {
                let linear = Linear::nk(weight.view().slice_cols(0..k).unwrap());
                planned.reserve(Op::MatmulAllReduce, &linear, rows).unwrap();
            }
            let memory = ctx.device_memory();
            [memory.workspace, memory.libraries].map(|bytes| bytes.div_ceil(1 << 20))
        });
        rank.meet("reserved");
        let fits =
            |(&[workspace, libraries], most): (&[usize; 2], usize)| workspace <= most && libraries == 700;
        assert!(held.iter().zip([150, 529, 532, 532]).all(fits), "{held:?}");
    });
}
