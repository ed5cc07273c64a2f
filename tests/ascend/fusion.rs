//! Which of Huawei's operators run a gate, a residual and a norm, and when lcoc comes before them.

use std::ffi::CStr;

use coc_core::Role::{Bias, Gathered, Input, NormWeight, Output, Residual};
use coc_ops::Activation::{GeluTanh, Silu};
use coc_ops::Op::{
    AllGatherMatmul, AllGatherMatmulV2, AllReduce, MatmulAllReduce, MatmulReduceScatter, PureMatmul,
};
use coc_ops::{Context, DType, ErrorKind, Linear, Outline, Reduction, RmsNorm, bf16, f16};

use crate::block::Block;
use crate::harness::{ascend, assert_fails, count_here, older_cann, scene};

const LCOC: &CStr = c"lcoc kernels";
const IN_PLACE: &CStr = c"aclnnInplaceAddRmsNorm";
const ADD_NORM: &CStr = c"aclnnAddRmsNorm";
const NORM: &CStr = c"aclnnRmsNorm";
const SWIGLU: &CStr = c"aclnnSwiGlu";

/// What this thread has queued, without events: when those mark progress depends on timing.
fn kernels() -> i64 {
    count_here(c"launches") - count_here(c"aclrtRecordEvent") - count_here(c"aclrtStreamWaitEvent")
}

/// Checks the results, and that each of `fused` and no other fused operator ran once. Returns how much was queued.
#[track_caller]
fn expect(ctx: &Context, cpu: &Context, block: Block, fused: &[&CStr]) -> i64 {
    let names = [LCOC, IN_PLACE, ADD_NORM, NORM, SWIGLU];
    let mut operands = block.operands(ctx);
    block.reserve(ctx);
    let (before, launches) = (names.map(count_here), kernels());
    block.call(ctx, &mut operands);
    let launches = kernels() - launches;
    for (name, before) in names.into_iter().zip(before) {
        assert_eq!(count_here(name) - before, i64::from(fused.contains(&name)), "{name:?} in {block:?}");
    }
    block.check(ctx, &operands, cpu);
    launches
}

#[test]
fn in_fast_mode_one_operator_follows_the_sum_or_the_gather() {
    scene("fast", 2, &[], |rank| {
        let (ctx, cpu) = (rank.join(), rank.join_cpu());
        let sum = Block::new(MatmulAllReduce, &[Residual, NormWeight]);
        for (block, fused) in [
            (sum, &[IN_PLACE, LCOC][..]),
            (Block { extras: &[Bias, Residual, NormWeight], ..sum }, &[IN_PLACE, LCOC]),
            (Block::new(MatmulReduceScatter, sum.extras), &[IN_PLACE, LCOC]),
            // A decode step's all-reduce is too small for lcoc.
            (Block { k: 20, ..sum }, &[IN_PLACE]),
            (Block::new(AllReduce, sum.extras), &[IN_PLACE]),
            (Block::gated(AllGatherMatmul, Silu), &[SWIGLU, LCOC]),
            (Block::gated(PureMatmul, Silu), &[SWIGLU]),
        ] {
            let plain = expect(&ctx, &cpu, Block { extras: &[], gate: None, ..block }, &fused[1..]);
            assert_eq!(expect(&ctx, &cpu, block, fused), plain + 1, "{block:?}");
        }
    });
}

#[test]
fn lcoc_stays_in_use_wherever_16_bit_products_are_allowed() {
    let sum = Block::new(MatmulAllReduce, &[Bias, Residual, NormWeight]);
    let (scatter, gather) =
        (Block::new(MatmulReduceScatter, sum.extras), Block::gated(AllGatherMatmulV2, Silu));
    scene("fast", 4, &[], |rank| {
        let (ctx, cpu) = (rank.join(), rank.join_cpu());
        for (block, fused) in [
            (Block { extras: &[Residual], ..sum }, &[LCOC][..]),
            (Block { extras: &[NormWeight], ..scatter }, &[LCOC, NORM]),
            (Block { wide: &[Input, Bias], ..sum }, &[LCOC, IN_PLACE]),
            (Block { wide: &[Residual], ..sum }, &[LCOC, IN_PLACE]),
            (Block { wide: &[NormWeight], ..scatter }, &[LCOC, NORM]),
            (Block { offset: 1.0, ..scatter }, &[LCOC, NORM]),
            (Block { wide: &[Input, Gathered], ..gather }, &[LCOC, SWIGLU]),
            (Block { gate: Some(GeluTanh), ..gather }, &[LCOC]),
            (Block { wide: &[Output], ..sum }, &[NORM]),
            (Block { wide: &[Output], ..gather }, &[SWIGLU]),
            (Block { extras: &[Bias], ..gather }, &[SWIGLU]),
            (Block { counts: Some(&[2; 4]), ..gather }, &[SWIGLU]),
            (Block { counts: Some(&[1, 4, 2, 1]), ..scatter }, &[IN_PLACE]),
        ] {
            // Ranks with different pitches still choose alike.
            expect(&ctx, &cpu, Block { gap: rank.rank % 2, ..block }, fused);
        }
    });
    scene("exact", 2, &[], |rank| {
        let (ctx, cpu) =
            (rank.try_join("main", ascend().reduction(Reduction::Exact)).unwrap(), rank.join_cpu());
        expect(&ctx, &cpu, sum, &[NORM]);
        expect(&ctx, &cpu, Block { wide: &[Residual], ..sum }, &[IN_PLACE]);
        expect(&ctx, &cpu, gather, &[SWIGLU]);
        expect(&ctx, &cpu, Block { wide: &[Input, Gathered], gate: None, ..gather }, &[LCOC]);
    });
}

#[test]
fn lcocs_product_does_not_overwrite_a_residual_that_is_the_output() {
    scene("add to", 2, &[], |rank| {
        let ctx = rank.join();
        let ones = |rows| ctx.tensor(&vec![bf16::ONE; rows * 3], &[rows, 3]).unwrap();
        let (input, weight, mut residual) = (ones(4), ones(3), ones(2));
        ctx.matmul_reduce_scatter(&input, &Linear::nk(&weight), coc_ops::Output::add_to(&mut residual))
            .unwrap();
        assert_eq!(count_here(LCOC), 1);
        assert_eq!(ctx.to_vec::<bf16>(&residual).unwrap(), [bf16::from_f32(7.0); 6]);
    });
}

#[test]
fn an_f16_sum_for_an_f32_residual_does_not_overflow_in_lcoc() {
    scene("large", 2, &[], |rank| {
        let ctx = rank.join();
        let filled = |value, shape: [usize; 2]| {
            ctx.tensor(&vec![f16::from_f32(value); shape[0] * shape[1]], &shape).unwrap()
        };
        let (input, weight, gain) = (filled(256.0, [2, 1]), filled(256.0, [2, 1]), filled(1.0, [1, 2]));
        let (mut output, mut residual) = (filled(0.0, [1, 2]), ctx.zeros(DType::F32, &[1, 2]).unwrap());
        let normed = coc_ops::Output::new(&mut output).residual(&mut residual).norm(RmsNorm::new(&gain, 0.0));
        ctx.matmul_reduce_scatter(&input, &Linear::nk(&weight), normed).unwrap();
        assert_eq!(ctx.to_vec::<f32>(&residual).unwrap(), [131_072.0; 2]);
        assert_eq!(ctx.to_vec::<f16>(&output).unwrap(), [f16::ONE; 2]);
    });
}

#[test]
fn a_release_without_the_in_place_norm_takes_the_other_one() {
    let home = older_cann();
    scene("older", 2, &[("ASCEND_HOME_PATH", home.path().to_str().unwrap())], |rank| {
        let (ctx, cpu) = (rank.join(), rank.join_cpu());
        let block = Block { gap: rank.rank, ..Block::new(MatmulAllReduce, &[Residual, NormWeight]) };
        expect(&ctx, &cpu, block, &[LCOC, ADD_NORM]);
        expect(&ctx, &cpu, Block { wide: &[Residual], ..block }, &[LCOC, NORM]);
    });
}

#[test]
fn older_chips_compose_the_gate_and_refuse_the_norm() {
    for chip in ["Ascend310P3", "Ascend910ProB"] {
        scene(chip, 1, &[("COC_STAND_IN_SOC", chip)], |rank| {
            let (ctx, cpu) = (rank.join(), rank.join_cpu());
            let (ones, mut output) =
                (ctx.tensor(&[1.0_f32; 2], &[1, 2]).unwrap(), ctx.zeros(DType::F32, &[1, 2]).unwrap());
            let normed = coc_ops::Output::new(&mut output).norm(RmsNorm::new(&ones, 0.0));
            assert_fails(
                ctx.all_reduce(&ones, normed),
                ErrorKind::Unsupported,
                &format!("no norm on an {chip}"),
            );
            expect(&ctx, &cpu, Block::gated(PureMatmul, Silu), &[]);
        });
    }
}

#[test]
fn a_norm_that_would_overflow_aclnns_offsets_is_refused() {
    scene("huge", 1, &[], |rank| {
        let ctx = rank.join();
        let weight = ctx.zeros(DType::BF16, &[4096]).unwrap();
        let outline =
            Outline::collective(AllReduce, DType::BF16, 1 << 20, 4096).norm(RmsNorm::new(&weight, 0.0));
        assert_fails(ctx.reserve_for(&outline), ErrorKind::Unsupported, "not 4294967296");
    });
}
