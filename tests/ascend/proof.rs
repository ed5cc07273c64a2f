//! lcoc is the default, and after a reservation it serves only where it was right and faster.

use coc_ops::{Context, DType, Explanation, Linear, Op, Outline};

use crate::case::Case;
use crate::harness::scene;

const TIMES: &str = "COC_STAND_IN_TIMES";
const FAST: &str = "lcoc=1+0";
const OPS: [Op; 2] = [Op::MatmulReduceScatter, Op::AllGatherMatmulV2];

fn with(label: &str, variables: &[(&str, &str)], body: impl Fn(&Context)) {
    scene(label, 2, variables, |rank| body(&rank.join()));
}

fn with_outline<T>(ctx: &Context, op: Op, rows: usize, work: impl FnOnce(&Outline) -> T) -> T {
    let Case { k, n, .. } = Case::new(op);
    // Zeros would hide any fault, so the proof must not rest on these values.
    let weight = ctx.zeros(DType::F16, &[n, k]).unwrap();
    work(&Outline::new(op, &Linear::nk(&weight), rows))
}

fn reserve(ctx: &Context, op: Op) {
    with_outline(ctx, op, 64, |outline| ctx.reserve_for(outline).unwrap());
}

/// Makes a call, checks its result, and checks that `explain` names the plan that ran.
fn run(ctx: &Context, op: Op, m: usize) -> (bool, String) {
    let Explanation { plan, reason, .. } = with_outline(ctx, op, m, |outline| ctx.explain(outline).unwrap());
    let is_fused = Case { m, ..Case::new(op) }.runs_fused(ctx);
    assert_eq!(plan.starts_with("fused"), is_fused, "{op} on {m} rows: {plan}, {reason}");
    (is_fused, reason)
}

#[test]
fn lcoc_is_kept_where_it_is_faster_and_dropped_if_one_rank_finds_it_slower() {
    with("faster", &[(TIMES, FAST)], |ctx| {
        for op in OPS {
            assert!(matches!(run(ctx, op, 6), (true, reason) if reason.starts_with("default")));
            reserve(ctx, op);
            assert!(matches!(run(ctx, op, 6), (true, reason) if reason.starts_with("reserved")));
            assert!(matches!(run(ctx, op, 7), (false, reason) if reason.contains("does not suit")));
        }
    });
    with("slower", &[("COC_STAND_IN_TIMES@0", FAST), ("COC_STAND_IN_TIMES@1", "lcoc=500+0")], |ctx| {
        for op in OPS {
            reserve(ctx, op);
            for m in [2, 6, 64] {
                assert!(matches!(run(ctx, op, m), (false, reason) if reason.contains("times as long")));
            }
            assert!(run(ctx, op, 66).0, "more rows than were reserved take the default");
        }
    });
}

#[test]
fn lcoc_that_is_wrong_on_one_rank_at_one_size_is_dropped_at_all_however_fast() {
    with("wrong", &[(TIMES, FAST), ("COC_STAND_IN_LCOC_WRONG@1", "64")], |ctx| {
        for op in OPS {
            reserve(ctx, op);
            for m in [2, 48, 64, 128] {
                assert!(matches!(run(ctx, op, m), (false, reason) if reason.contains("gave a wrong result")));
            }
        }
    });
}

#[test]
fn the_tuner_leaves_out_a_wrong_default() {
    with("tuned", &[(TIMES, FAST), ("COC_STAND_IN_LCOC_WRONG@1", "0")], |ctx| {
        let tuning = with_outline(ctx, OPS[0], 48, |outline| ctx.tune_for(outline).unwrap());
        assert_eq!(tuning.rejected, ["the default"]);
        assert!(matches!(run(ctx, OPS[0], 48), (false, reason) if reason.starts_with("tuned")));
    });
}
