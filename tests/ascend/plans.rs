//! What reaches lcoc, and when the composed plans stand in for it.

use coc_ops::__private::Deferred;
use coc_ops::{DType, Device, ErrorKind, Linear, Op, Reduction, Tensor, WeightLayout};

use crate::case::{COMMUNICATING, Case};
use crate::harness::{Rank, ascend, assert_fails, count, scene};

/// Checks the parameters of `CreateOperation`, and the tensors of `Execute` in their order.
fn check_what_reaches_atb(rank: &Rank, ctx: &coc_ops::Context, case: Case, domain: &str) -> bool {
    let mut tensors = case.tensors(ctx);
    case.call(ctx, &mut tensors).unwrap();
    case.check(ctx, &tensors);
    let (parallel_type, grid) = match case.op {
        Op::MatmulAllReduce => (0, "0,0,1".into()),
        Op::MatmulReduceScatter => (1, "0,0,1".into()),
        Op::AllGatherMatmul | Op::AllGatherMatmulV2 => (2, "0,0,1".into()),
        _ => (4, format!("{},2,{}", rank.size / 2, u8::from(case.inner_dim_is_ag))),
    };
    let keeps = case.op == Op::AllGatherMatmulV2;
    let param = format!(
        "rank={} rankSize={} rankRoot=0 backend=lcoc commMode=0 type={parallel_type} transWeight={} hasResidual={} \
         keepIntermediate={} twoDimTPInfo={grid} quantType=-1 quantGroupSize=0 outDataType=-1 moeInfo=0,0,0 \
         hcclComm=0 rankTableFile= commDomain={domain}",
        rank.rank,
        rank.size,
        u8::from(case.layout == WeightLayout::Nk),
        u8::from(case.bias),
        u8::from(keeps),
    );
    let show = |present: bool, tensor: &Tensor| {
        let view = tensor.view();
        if present { format!(" {}x{}@{:p}", view.rows(), view.cols(), view.as_ptr()) } else { String::new() }
    };
    let inputs = show(true, &tensors.input) + &show(true, &tensors.weight) + &show(case.bias, &tensors.bias);
    let outputs = show(true, &tensors.output) + &show(keeps, &tensors.gathered);
    let mut log = rank.take_log();
    assert_eq!(log.pop(), Some(format!("execute {param} in{inputs} out{outputs}")));
    assert!(log.is_empty() || log == [format!("create {param}")], "{log:?}");
    !log.is_empty()
}

#[test]
fn ordinary_shapes_reach_lcoc_with_these_parameters() {
    for size in [2, 4, 8] {
        scene("parameters", size, &[], |rank| {
            let ctx = rank.join();
            let [first] = &rank.take_log()[..] else { panic!("joining creates one operation") };
            let domain = first.split_once("commDomain=").unwrap().1;
            assert!(
                ctx.all_gather_bytes(domain.as_bytes())
                    .unwrap()
                    .iter()
                    .all(|other| other == domain.as_bytes())
            );
            assert!(domain.parse::<u16>().unwrap() > 0);
            // An all-reduce that lcoc runs on 8 ranks is too large for the stand-ins.
            for op in COMMUNICATING.into_iter().filter(|&op| op != Op::MatmulAllReduce || size < 8) {
                for (layout, flag) in [WeightLayout::Kn, WeightLayout::Nk]
                    .into_iter()
                    .flat_map(|layout| [(layout, false), (layout, true)])
                {
                    let two_dim = op == Op::AllGatherMatmulReduceScatter;
                    let case =
                        Case { layout, bias: flag && !two_dim, inner_dim_is_ag: flag, ..Case::fusable(op) };
                    let made_by_joining = op == Op::MatmulAllReduce && layout == WeightLayout::Nk && !flag;
                    assert_eq!(check_what_reaches_atb(rank, &ctx, case, domain), !made_by_joining);
                    // The same bytes in another shape, which a stale Setup would get wrong.
                    let (m, k, n) = if op == Op::MatmulAllReduce { (2, 16_386, 3) } else { (16, 60, 3) };
                    assert!(!check_what_reaches_atb(rank, &ctx, Case { m, k, n, ..case }, domain));
                }
            }
            // lcoc's own would wait for the peers.
            if rank.rank == 0 {
                assert!(!Case::new(Op::PureMatmul).runs_fused(&ctx));
            }
        });
    }
}

#[test]
fn ranks_that_store_the_weight_differently_share_a_kernel() {
    scene("layouts", 2, &[], |rank| {
        // Python joins so, and lets layouts differ.
        let deferred = Deferred::new(ascend(), rank.domain("main").unwrap()).unwrap();
        let ctx = deferred.open(Device::Ascend(rank.rank)).unwrap();
        let layout = [WeightLayout::Kn, WeightLayout::Nk][rank.rank];
        assert!(COMMUNICATING.iter().all(|&op| Case { layout, ..Case::fusable(op) }.runs_fused(ctx)));
    });
}

#[test]
fn a_domain_that_lcoc_cannot_serve_is_composed_on_all_ranks() {
    let cases: [(&str, usize, &[_]); 7] = [
        ("alone", 1, &[]),
        ("no power of two", 3, &[]),
        ("no power of two", 6, &[]),
        ("Ascend 950", 4, &[("COC_STAND_IN_SOC", "Ascend950PR_9599")]),
        ("unlike chips", 2, &[("COC_STAND_IN_SOC@1", "Ascend910B4")]),
        ("one visible device each", 2, &[("ASCEND_RT_VISIBLE_DEVICES", "{rank}")]),
        ("switched off on one rank", 4, &[("COC_ASCEND_LCOC@2", "off")]),
    ];
    for (label, size, variables) in cases {
        scene(label, size, variables, |rank| {
            for reduction in [Reduction::Fast, Reduction::Exact] {
                let ctx = rank.try_join(&reduction.to_string(), ascend().reduction(reduction)).unwrap();
                for op in COMMUNICATING {
                    assert!(!Case { bias: true, ..Case::new(op) }.runs_fused(&ctx));
                    assert!(!Case::new(op).runs_fused(&ctx));
                }
            }
            assert_eq!(count(c"lcoc groups"), 0);
        });
    }
}

#[test]
fn a_call_that_lcoc_cannot_serve_is_composed_on_all_ranks() {
    let [all_reduce, scatter, gather, gather_v2, two_dim] = COMMUNICATING.map(Case::fusable);
    scene("shapes", 8, &[], |rank| {
        let ctx = rank.join();
        // Each case that is composed, after its nearest one that is not.
        for (fused, composed) in [
            (Case { m: 8, ..scatter }, Case { m: 1, ..scatter }),
            (scatter, Case { m: 47, ..scatter }),
            (gather_v2, Case { m: 47, ..gather_v2 }),
            (Case { m: 8, ..gather }, Case { m: 0, ..gather }),
            (Case { k: 1, bias: true, ..scatter }, Case { k: 0, bias: true, ..scatter }),
            (Case { n: 1, ..gather_v2 }, Case { n: 0, ..gather_v2 }),
            (scatter, Case { uneven: true, ..scatter }),
            (two_dim, Case { bias: true, ..two_dim }),
            (Case { m: 8, k: 100_000, n: 1, ..scatter }, Case { m: 8, k: 100_001, n: 1, ..scatter }),
            (Case { m: 8, k: 50_944, n: 1, ..gather }, Case { m: 8, k: 51_200, n: 1, ..gather }),
            (Case { m: 4, k: 32_768, n: 1, ..two_dim }, Case { m: 4, k: 32_769, n: 1, ..two_dim }),
        ] {
            assert!(fused.runs_fused(&ctx), "{fused:?}");
            assert!(!composed.runs_fused(&ctx), "{composed:?}");
        }
        assert!(!scatter.runs_fused(&ctx.unfused()));
        assert!(!all_reduce.runs_fused(&ctx));
    });
    scene("small all-reduce", 2, &[], |rank| {
        let ctx = rank.join();
        assert!(all_reduce.runs_fused(&ctx) && !Case { k: 8192, ..all_reduce }.runs_fused(&ctx));
        assert!(!Case { m: 0, ..all_reduce }.runs_fused(&ctx));
    });
    scene("Atlas A2", 16, &[], |rank| {
        let ctx = rank.join();
        assert!(!scatter.runs_fused(&ctx) && !two_dim.runs_fused(&ctx));
        assert_eq!(count(c"lcoc groups"), 0);
    });
    scene("Atlas A3", 16, &[("COC_STAND_IN_SOC", "Ascend910_9391")], |rank| {
        let ctx = rank.join();
        assert!(gather.runs_fused(&ctx) && scatter.runs_fused(&ctx));
        for inner_dim_is_ag in [false, true] {
            // ATB accepts the wider one, though its buffer is too small.
            let wide = |k| Case { m: 8, k, n: 1, inner_dim_is_ag, ..two_dim };
            assert!(wide(25_600).runs_fused(&ctx) && !wide(25_601).runs_fused(&ctx));
        }
    });
    scene("exact", 2, &[], |rank| {
        let ctx = rank.try_join("main", ascend().reduction(Reduction::Exact)).unwrap();
        let fused = [all_reduce, scatter, gather, gather_v2, two_dim].map(|case| case.runs_fused(&ctx));
        assert_eq!(fused, [false, false, true, true, false]);
        assert!(!Case { bias: true, ..gather }.runs_fused(&ctx));
    });
}

#[test]
fn f32_products_are_unsupported_and_leave_the_domain_usable() {
    scene("f32", 2, &[], |rank| {
        let ctx = rank.join();
        let ones = ctx.tensor(&[1.0_f32; 4], &[2, 2]).unwrap();
        let mut output = ctx.zeros(DType::F32, &[2, 2]).unwrap();
        assert_fails(
            ctx.matmul_all_reduce(&ones, &Linear::nk(&ones), &mut output),
            ErrorKind::Unsupported,
            "f32",
        );
        assert_eq!(ctx.flops().total(), 0);
        ctx.all_reduce(&ones, &mut output).unwrap();
        assert_eq!(ctx.to_vec::<f32>(&output).unwrap(), [2.0; 4]);
    });
}
