//! Warm calls, reservations, and the engine's own memory and streams.

use std::ffi::CStr;
use std::ptr;

use atb_sys::acl::{MALLOC_HUGE_FIRST, MEMCPY_DEVICE_TO_HOST, MEMCPY_HOST_TO_DEVICE};
use coc_core::Role::{Bias, Gathered, Input, NormWeight, Output, Residual};
use coc_ops::{Activation, DType, Linear, Op, Reduction, TensorView, TensorViewMut, f16};

use crate::block::Block;
use crate::case::{COMMUNICATING, Case};
use crate::harness::{acl, ascend, count, count_here, engine_stream, older_cann, scene};
use crate::heap::ALLOCATIONS;

const CREATED: [&CStr; 3] = [c"CreateOperation", c"creations", c"allocations"];
const LIVE: [&CStr; 2] = [c"live handles", c"live allocations"];

#[test]
fn a_warm_call_takes_nothing_from_the_heap() {
    scene("heap", 2, &[], |rank| {
        let ctx = rank.join();
        // Uneven blocks take HCCL's sends and receives.
        let uneven = [Op::MatmulReduceScatter, Op::AllGatherMatmul].map(|op| Case {
            m: 47,
            bias: true,
            ..Case::new(op)
        });
        for case in COMMUNICATING.map(Case::new).into_iter().chain(uneven) {
            let mut tensors = case.tensors(&ctx);
            // These also fill the watchdog's tables.
            (0..64).for_each(|_| case.call(&ctx, &mut tensors).unwrap());
            let before = ALLOCATIONS.get();
            case.call(&ctx, &mut tensors).unwrap();
            assert_eq!(ALLOCATIONS.get(), before, "{case:?}");
        }
    });
}

#[test]
fn a_thousand_warm_calls_create_nothing_and_leak_nothing() {
    for size in [2, 3] {
        scene("warm", size, &[], |rank| {
            let ctx = rank.join();
            let cases = COMMUNICATING.map(|op| Case { bias: op == Op::MatmulAllReduce, ..Case::new(op) });
            let mut tensors = cases.map(|case| case.tensors(&ctx));
            let mut round = || {
                cases.iter().zip(&mut tensors).for_each(|(case, tensors)| case.call(&ctx, tensors).unwrap())
            };
            round();
            let before = (CREATED.map(count_here), LIVE.map(count), count_here(c"host waits"));
            (0..1000 / cases.len()).for_each(|_| round());
            assert_eq!((CREATED.map(count_here), LIVE.map(count), count_here(c"host waits")), before);
            assert_eq!(count(c"lcoc kernels"), if size == 2 { 804 } else { 0 });
            cases.iter().zip(&tensors).for_each(|(case, tensors)| case.check(&ctx, tensors));
            drop((tensors, ctx));
            assert_eq!(LIVE.map(count), [0, 0]);
        });
    }
}

#[test]
fn an_engine_that_keeps_making_streams_does_not_pile_up_events() {
    let case = Case::new(Op::PureMatmul);
    scene("streams", 1, &[], |rank| {
        let ctx = rank.join();
        let (mut tensors, before) = (case.tensors(&ctx), count(c"live handles"));
        for _ in 0..200 {
            case.call(&engine_stream(&ctx).1, &mut tensors).unwrap();
            ctx.synchronize().unwrap();
        }
        assert!(count(c"live handles") - before - 200 < 80);
        case.check(&ctx, &tensors);
    });
}

#[test]
fn after_reserve_no_smaller_call_allocates_or_creates_an_operation() {
    for (label, reduction, variables) in [
        ("fast", Reduction::Fast, &[][..]),
        ("exact", Reduction::Exact, &[]),
        ("Ascend 950", Reduction::Exact, &[("COC_STAND_IN_SOC", "Ascend950PR_9599")]),
    ] {
        scene(label, 4, variables, |rank| {
            for op in COMMUNICATING.into_iter().chain([Op::PureMatmul]) {
                let ctx = rank.try_join(&op.to_string(), ascend().reduction(reduction)).unwrap();
                let two_dim = op == Op::AllGatherMatmulReduceScatter;
                let most = Case { m: 202, bias: !two_dim, ..Case::new(op) };
                most.reserve(&ctx);
                for m in [1, 2, 4, 37, 200, 202].into_iter().filter(|m| !two_dim || m % 2 == 0) {
                    let case = Case { m, ..most };
                    let mut tensors = case.tensors(&ctx);
                    let before = [c"allocations", c"CreateOperation"].map(count_here);
                    case.call(&ctx, &mut tensors).unwrap();
                    assert_eq!([c"allocations", c"CreateOperation"].map(count_here), before, "{case:?}");
                    case.check(&ctx, &tensors);
                }
            }
        });
    }
}

fn blocks() -> [Block<'static>; 12] {
    let scatter = Block::new(Op::MatmulReduceScatter, &[Residual, NormWeight]);
    let gather = Block::gated(Op::AllGatherMatmul, Activation::Silu);
    [
        scatter,
        Block { extras: &[Residual], ..scatter },
        Block {
            extras: &[Bias, Residual, NormWeight],
            wide: &[Input, Bias, NormWeight],
            offset: 1.0,
            ..scatter
        },
        Block { wide: &[Residual, Output], ..scatter },
        Block { op: Op::MatmulAllReduce, ..scatter },
        Block { op: Op::AllReduce, wide: &[Output], ..scatter },
        Block { op: Op::ReduceScatter, ..scatter },
        Block { op: Op::PureMatmul, gate: gather.gate, ..scatter },
        gather,
        Block { extras: &[Bias], gate: Some(Activation::Gelu), ..gather },
        Block { op: Op::AllGatherMatmulV2, wide: &[Input, Gathered], ..gather },
        Block::new(Op::AllGather, &[]),
    ]
}

#[test]
fn after_reserve_no_gate_norm_or_counts_allocate_or_create_an_operation() {
    let home = older_cann();
    for (label, reduction, variables) in [
        ("fast", Reduction::Fast, &[][..]),
        ("older CANN", Reduction::Fast, &[("ASCEND_HOME_PATH", home.path().to_str().unwrap())]),
        ("exact", Reduction::Exact, &[]),
        ("Ascend 950", Reduction::Exact, &[("COC_STAND_IN_SOC", "Ascend950PR_9599")]),
    ] {
        scene(label, 2, variables, |rank| {
            let cpu = rank.join_cpu();
            for (index, most) in blocks().into_iter().enumerate() {
                let ctx = rank.try_join(&index.to_string(), ascend().reduction(reduction)).unwrap();
                Block { m: 101, ..most }.reserve(&ctx);
                let even = [1, 2, 37, 100, 101].map(|m| Block { m, gap: m % 3, ..most });
                let counted = [&[101, 0][..], &[0, 101], &[50, 50], &[3, 60], &[0, 0]].map(|counts| Block {
                    m: counts.iter().sum(),
                    counts: Some(counts),
                    gap: rank.rank,
                    ..most
                });
                for block in even.into_iter().chain(counted.into_iter().filter(|_| most.op.takes_counts())) {
                    let mut operands = block.operands(&ctx);
                    let before = [c"allocations", c"CreateOperation"].map(count_here);
                    block.call(&ctx, &mut operands);
                    assert_eq!([c"allocations", c"CreateOperation"].map(count_here), before, "{block:?}");
                    block.check(&ctx, &operands, &cpu);
                }
            }
        });
    }
}

#[test]
fn counts_that_were_never_seen_take_nothing_from_the_heap() {
    scene("heap", 2, &[], |rank| {
        let ctx = rank.join();
        for most in blocks().into_iter().filter(|block| block.op.takes_counts()) {
            Block { m: 64, ..most }.reserve(&ctx);
            for round in 0..64 {
                let counts = [round % 7, 1 + round / 2];
                let block = Block { m: counts.iter().sum(), counts: Some(&counts), ..most };
                let mut operands = block.operands(&ctx);
                let before = ALLOCATIONS.get();
                block.call(&ctx, &mut operands);
                // The first rounds fill the watchdog's tables.
                assert!(
                    round < 48 || ALLOCATIONS.get() == before,
                    "{} in {block:?}",
                    ALLOCATIONS.get() - before
                );
            }
        }
    });
}

/// The engine has buffers of [4, 8], and uses three columns of each from an odd offset.
#[test]
fn the_engines_pitched_pointers_and_changing_streams_are_accepted() {
    for size in [2, 3] {
        scene("engine", size, &[], |rank| {
            let ctx = rank.join();
            let (acl, device, bytes) = (acl(&ctx), ctx.device(), 4 * 8 * 2);
            let buffer = |value: &dyn Fn(usize, usize) -> f32| {
                let element =
                    |at: usize| if (1..4).contains(&(at % 8)) { value(at / 8, at % 8 - 1) } else { f32::NAN };
                let (values, mut memory) =
                    (Vec::from_iter((0..32).map(element).map(f16::from_f32)), ptr::null_mut());
                // SAFETY: both buffers hold `bytes`.
                unsafe {
                    acl.aclrtMalloc(&mut memory, bytes, MALLOC_HUGE_FIRST).unwrap();
                    acl.aclrtMemcpy(memory, bytes, values.as_ptr().cast(), bytes, MEMCPY_HOST_TO_DEVICE)
                        .unwrap();
                }
                memory
            };
            let input = buffer(&|row, col| row as f32 - col as f32);
            let identity = buffer(&|row, col| f32::from(row == col));
            let (middle, output) = (buffer(&|_, _| f32::NAN), buffer(&|_, _| f32::NAN));
            let (strides, mut values) = (Some(&[8, 1][..]), [f16::ZERO; 32]);
            let [(_, first), (last_stream, last)] = [(); 2].map(|()| engine_stream(&ctx));
            // SAFETY: the buffers are never freed, and are read only after the last stream has ended.
            unsafe {
                let view = |memory: *mut std::ffi::c_void, rows| {
                    TensorView::from_raw_parts(
                        device,
                        memory.wrapping_byte_add(2),
                        DType::F16,
                        &[rows, 3],
                        strides,
                    )
                    .unwrap()
                };
                let linear = Linear::kn(view(identity, 3)).activation(Activation::Relu);
                for (ctx, from, to) in [(first, input, middle), (last, middle, output)] {
                    let to = TensorViewMut::from_raw_parts(
                        device,
                        to.wrapping_byte_add(2),
                        DType::F16,
                        &[4, 3],
                        strides,
                    );
                    ctx.matmul_all_reduce(view(from, 4), &linear, to.unwrap()).unwrap();
                }
                acl.aclrtSynchronizeStreamWithTimeout(last_stream.as_raw(), 50_000).unwrap();
                acl.aclrtMemcpy(values.as_mut_ptr().cast(), bytes, output, bytes, MEMCPY_DEVICE_TO_HOST)
                    .unwrap();
            }
            ctx.status().unwrap();
            for (at, value) in values.into_iter().enumerate() {
                match (at / 8, at % 8) {
                    (row, col @ 1..4) => {
                        assert_eq!(f32::from(value), (row.saturating_sub(col - 1) * size * size) as f32)
                    }
                    _ => assert!(value.is_nan()),
                }
            }
        });
    }
}

#[test]
fn pitched_operands_reach_lcoc() {
    let case = Case::new(Op::AllGatherMatmulV2);
    scene("pitched", 2, &[], |rank| {
        let ctx = rank.join();
        let (mut tensors, mut wide) =
            (case.tensors(&ctx), Case { k: case.k + 3, n: case.n + 2, ..case }.tensors(&ctx));
        let (input, weight) =
            (wide.input.view().slice_cols(0..case.k).unwrap(), wide.weight.view().slice_cols(0..case.k));
        let linear = Linear::nk(weight.unwrap().slice_rows(0..case.n).unwrap());
        let output = wide.output.view_mut().slice_cols(1..case.n + 1).unwrap();
        ctx.all_gather_matmul_v2(input, &linear, output, &mut tensors.gathered).unwrap();
        assert_eq!(count(c"lcoc kernels"), 1);
        let rows = ctx.to_vec::<f16>(&wide.output).unwrap();
        let mut packed = Vec::new();
        for row in rows.chunks(case.n + 2) {
            assert!(row[0].is_nan() && row[case.n + 1].is_nan());
            packed.extend(&row[1..=case.n]);
        }
        tensors.output = ctx.tensor::<f16>(&packed, &[case.m, case.n]).unwrap();
        case.check(&ctx, &tensors);
    });
}
