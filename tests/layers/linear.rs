use coc_ops::layers::Placement::{self, Partial, Replicate, Shard};
use coc_ops::layers::{Mesh, ShardedLinear};
use coc_ops::{Activation, Context, DType, ErrorKind, Op, WeightLayout};

use crate::array::Array;
use crate::ranks::{assert_refused, dtypes, mock, on_ranks, ops_of};
use crate::sharded::{assert_holds, on_meshes, poisoned, spread};

/// For a 3-D input and a `[K, N]` weight: the placements of input, weight and output on one axis.
type Rule = [Placement; 3];

const ALL_REDUCE: Rule = [Shard(2), Shard(0), Replicate];
const SCATTER: Rule = [Shard(2), Shard(0), Shard(0)];
const GATHER: Rule = [Shard(0), Shard(1), Shard(2)];
const BY_BATCH: Rule = [Shard(0), Replicate, Shard(0)];

const RULES: [(Rule, Op); 10] = [
    ([Replicate, Replicate, Replicate], Op::PureMatmul),
    (BY_BATCH, Op::PureMatmul),
    ([Shard(1), Replicate, Shard(1)], Op::PureMatmul),
    ([Replicate, Shard(1), Shard(2)], Op::PureMatmul),
    ([Shard(2), Shard(0), Partial], Op::PureMatmul),
    ([Partial, Replicate, Partial], Op::PureMatmul),
    (ALL_REDUCE, Op::MatmulAllReduce),
    (SCATTER, Op::MatmulReduceScatter),
    (GATHER, Op::AllGatherMatmul),
    ([Shard(0), Replicate, Replicate], Op::AllGatherMatmul),
];

/// Runs `[sequence, batch, k] x [k, n]` with a rule for each axis, and checks the result if there is one.
fn run(
    mesh: &Mesh,
    rules: &[Rule],
    [sequence, batch, k, n]: [usize; 4],
    layout: WeightLayout,
) -> coc_ops::Result<()> {
    let [of_input, mut of_weight, of_output] =
        [0, 1, 2].map(|at| Vec::from_iter(rules.iter().map(|rule| rule[at])));
    let of_bias =
        Vec::from_iter(of_weight.iter().map(|&weight| if weight == Shard(1) { Shard(0) } else { Replicate }));
    let (x, mut w) = (Array::integers(1, &[sequence, batch, k], -3..4), Array::integers(2, &[k, n], -3..4));
    let (b, dtype, mut expected) = (Array::integers(3, &[n], -9..9), dtypes()[0], x.matmul(&w));
    if layout == WeightLayout::Nk {
        w = w.transposed();
        of_weight = Vec::from_iter(
            of_weight.iter().map(|&weight| if let Shard(dim) = weight { Shard(1 - dim) } else { weight }),
        );
    }
    let [input, weight, bias] =
        [(&x, of_input), (&w, of_weight), (&b, of_bias)].map(|(whole, of)| spread(mesh, whole, &of, dtype));
    let mut linear = ShardedLinear::new(&weight, layout);
    if !of_output.contains(&Partial) {
        linear = linear.bias(&bias).activation(Activation::Relu);
        expected = expected.plus(&b).map(|value| value.max(0.0));
    }
    let mut output = poisoned(mesh, &expected, &of_output, dtype);
    mesh.linear(&input, &linear, &mut output)?;
    assert_holds(mesh, &output, &expected, &format!("{input:?} with {linear:?}"));
    Ok(())
}

#[test]
fn on_one_axis_exactly_the_listed_placements_have_an_op() {
    let of_activations = [Replicate, Partial, Shard(0), Shard(1), Shard(2)];
    for size in 1..=4 {
        on_ranks(size, |ctx| {
            let mesh = Mesh::new(&ctx, &[("a", size)]).unwrap();
            for index in 0..5 * 5 * 4 {
                let rule =
                    [of_activations[index % 5], of_activations[index / 25], of_activations[index / 5 % 5]];
                let result = run(&mesh, &[rule], [5, 2, 7, 3], WeightLayout::ALL[(index + size) % 2]);
                match RULES.iter().find(|(known, _)| *known == rule) {
                    Some(&(_, op)) => {
                        result.unwrap();
                        let flops = ctx.reset_flops();
                        assert!(
                            flops.of(op) == flops.total() && (flops.total() > 0 || ctx.rank() > 0),
                            "{rule:?}"
                        );
                    }
                    None => assert_refused(result, "on axis \"a\""),
                }
            }
        });
    }
}

#[test]
fn any_mix_of_rules_is_right_or_refused() {
    on_meshes(|mesh, rng| {
        let mut right = 0;
        for _ in 0..40 {
            let rules = Vec::from_iter(mesh.shape().iter().map(|_| rng.choice(&RULES).unwrap().0));
            let extents = [rng.usize(..13), rng.usize(1..3), rng.usize(..8), rng.usize(..8)];
            match run(mesh, &rules, extents, *rng.choice(WeightLayout::ALL).unwrap()) {
                Ok(()) => right += 1,
                Err(error) => {
                    assert!(error.kind() == ErrorKind::InvalidArgument && rules.len() > 1, "{error}")
                }
            }
        }
        assert!(right >= 12, "only {right} had an op");
    });
}

#[test]
fn two_axes_run_one_fused_op() {
    for (rules, op) in [
        ([GATHER, SCATTER], Op::AllGatherMatmulReduceScatter),
        ([SCATTER, GATHER], Op::AllGatherMatmulReduceScatter),
        ([BY_BATCH, GATHER], Op::AllGatherMatmul),
        ([BY_BATCH, SCATTER], Op::MatmulReduceScatter),
        ([ALL_REDUCE, BY_BATCH], Op::MatmulAllReduce),
    ] {
        let ranks = mock(4);
        let linear = |ctx: Context| {
            let mesh = Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap();
            run(&mesh, &rules, [4, 3, 7, 5], WeightLayout::Nk).unwrap();
            ctx.flops().of(op)
        };
        assert_eq!(ranks.run(linear).unwrap().iter().sum::<u64>(), 2 * 12 * 7 * 5);
        assert_eq!(ops_of(&ranks, 0), [op]);
    }
}

#[test]
fn where_no_op_fits_the_error_says_why() {
    on_ranks(4, |ctx| {
        let (mesh, unsharded) = (Mesh::new(&ctx, &[("a", 2), ("b", 2)]).unwrap(), RULES[0].0);
        for (rules, words) in [
            (
                [unsharded, [Shard(1), Shard(1), Shard(2)]],
                "on axis \"b\" Shard(1) would be gathered or scattered",
            ),
            ([[Shard(2), Shard(0), Shard(1)], unsharded], "put the sequence first"),
            ([[Replicate, Shard(0), Replicate], unsharded], "divide K, and go together"),
            ([ALL_REDUCE, ALL_REDUCE], "both need communication"),
            ([GATHER, BY_BATCH], "the later axis \"b\" cannot divide them too"),
            ([GATHER, SCATTER], "the 2D op needs equal row blocks"),
        ] {
            assert_refused(run(&mesh, &rules, [5, 2, 4, 4], WeightLayout::Kn), words);
        }
        let zeros =
            |shape: &[usize], placement| mesh.zeros(DType::F16, shape, &[Replicate, placement]).unwrap();
        let (x, w, b) = (zeros(&[3, 4], Shard(1)), zeros(&[4, 6], Shard(0)), zeros(&[6], Replicate));
        let refused = |linear, shape: &[usize], placement, words| {
            assert_refused(mesh.linear(&x, &linear, &mut zeros(shape, placement)), words)
        };
        refused(ShardedLinear::kn(&w).bias(&b), &[3, 6], Partial, "must follow the sum");
        let sharded_bias = zeros(&[6], Shard(0));
        refused(ShardedLinear::kn(&w).bias(&sharded_bias), &[3, 6], Replicate, "the bias is Shard(0)");
        refused(ShardedLinear::kn(&w), &[3, 5], Replicate, "the output is [3, 5], but must be [3, 6]");
        refused(ShardedLinear::nk(&w), &[3, 6], Replicate, "the nk weight [4, 6]");
    });
}
