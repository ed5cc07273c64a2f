use coc_ops::layers::Placement::{self, Partial, Replicate, Shard};
use coc_ops::layers::{Attention, Gradients, Heads, Mesh, ShardedLinear, ShardedTensor};
use coc_ops::{Context, DType, Error, ErrorKind, Linear, Op, Tensor, WeightLayout};

use crate::array::Array;
use crate::fixtures::fixture;
use crate::ranks::{assert_fails, assert_refused, dtypes, mock, on_every_size, on_ranks, ops_of, tolerance};
use crate::sharded::{own_part, spread};

/// A layer of the fixtures: heads of 4 features, on an input `[3, 5, 6]`.
#[derive(Clone, Copy)]
struct Layer {
    query: usize,
    kv: usize,
    causal: bool,
    scale: Option<f32>,
}

const LAYERS: [Layer; 3] = [
    Layer { query: 5, kv: 5, causal: false, scale: None },
    Layer { query: 9, kv: 3, causal: true, scale: None },
    Layer { query: 2, kv: 1, causal: true, scale: Some(0.25) },
];

/// QKV, the attention weights, the context and the output are each rounded once.
const ROUNDINGS: f64 = 4.0;

impl Layer {
    fn heads(self) -> Heads {
        Heads::new(self.query, self.kv, 4).unwrap()
    }

    fn array(self, name: &str) -> Array {
        fixture(&format!("heads_{}_{}", self.query, self.kv), name)
    }

    fn configure(self, attention: Attention) -> Attention {
        let attention = attention.causal(self.causal);
        if let Some(scale) = self.scale { attention.scale(scale) } else { attention }
    }

    /// This rank's share of the Q, K and V arrays that `pattern` names: packed into one, or apart.
    fn shares(self, ctx: &Context, pattern: &str, packed: bool) -> Vec<Array> {
        let own = self.heads().shard(ctx.size(), ctx.rank());
        let shares = [("q", own.query()), ("k", own.kv()), ("v", own.kv())].map(|(name, heads)| {
            let whole = self.array(&pattern.replace('*', name));
            whole.narrow(whole.shape.len() - 2, heads).flattened(whole.shape.len() - 2)
        });
        if packed { vec![Array::joined(&shares)] } else { shares.to_vec() }
    }

    /// The weights and biases of the QKV projection, and then those of the output projection.
    fn parameters(self, ctx: &Context, prefix: &str, packed: bool) -> Vec<[Array; 2]> {
        let [weights, biases] =
            ["weight", "bias"].map(|role| self.shares(ctx, &format!("{prefix}*_{role}"), packed));
        let output = self.array(&format!("{prefix}o_weight")).block(0, ctx);
        let output = [output.reshape(&output.extents()), self.array(&format!("{prefix}o_bias"))];
        weights.into_iter().zip(biases).map(<[Array; 2]>::from).chain([output]).collect()
    }

    fn upload(self, ctx: &Context, packed: bool, dtype: DType) -> Vec<[Tensor; 2]> {
        let upload = |pair: [Array; 2]| pair.map(|array| array.upload(ctx, dtype));
        self.parameters(ctx, "", packed).into_iter().map(upload).collect()
    }

    fn on<'a>(self, ctx: &Context, parameters: &'a [[Tensor; 2]]) -> Attention<'a> {
        let linears = Vec::from_iter(parameters.iter().map(|[weight, bias]| Linear::kn(weight).bias(bias)));
        let (output, qkv) = linears.split_last().unwrap();
        self.configure(Attention::new(ctx, self.heads(), qkv, output))
    }
}

fn every_layer(check: impl Fn(&Context, Layer, bool, DType) + Sync) {
    on_every_size(|ctx| {
        for (layer, packed) in LAYERS.into_iter().flat_map(|layer| [(layer, true), (layer, false)]) {
            dtypes().iter().for_each(|&dtype| check(&ctx, layer, packed, dtype));
        }
    });
}

#[test]
fn the_output_equals_pytorch_and_the_flops_add_up() {
    every_layer(|ctx, layer, packed, dtype| {
        let (parameters, expected) = (layer.upload(ctx, packed, dtype), layer.array("output"));
        let (attention, mut output) = (layer.on(ctx, &parameters), expected.poison(ctx, dtype));
        attention.forward(&layer.array("input").upload(ctx, dtype), 3, &mut output).unwrap();
        expected.assert_within(ctx, &output, ROUNDINGS * tolerance(dtype), "the output");

        let (flops, own) = (ctx.reset_flops(), attention.heads());
        let (packed, queries) = (own.packed_features() as u64, own.query_features().len() as u64);
        assert_eq!(flops.of(Op::PureMatmul), 2 * 15 * 6 * packed + 2 * (2 * 15 * 5 * queries));
        assert_eq!(flops.total() - flops.of(Op::PureMatmul), 2 * 15 * queries * 6);
        assert_eq!(flops.of(Op::MatmulAllReduce), 2 * 15 * queries * 6);
    });
}

#[test]
fn the_engines_kernel_runs_between_the_projections() {
    every_layer(|ctx, layer, packed, dtype| {
        let (parameters, expected) = (layer.upload(ctx, packed, dtype), layer.array("output"));
        // Any other context would show in the output.
        let doubled =
            layer.array("context").map(|value| 2.0 * value).block(2, ctx).flattened(2).upload(ctx, dtype);
        let expected = expected.plus(&expected).plus(&layer.array("o_bias").map(|bias| -bias));
        let (input, mut output) = (layer.array("input").upload(ctx, dtype), expected.poison(ctx, dtype));
        let forward = layer.on(ctx, &parameters).forward_with(&input, &mut output, |qkv, context| {
            layer.shares(ctx, "*", true)[0].assert_is(ctx, &qkv, "the packed QKV");
            ctx.copy(&doubled, context)
        });
        forward.unwrap();
        expected.assert_within(ctx, &output, 2.0 * tolerance(dtype), "the output");
    });
}

#[test]
fn the_projections_gradients_equal_pytorch() {
    every_layer(|ctx, layer, packed, dtype| {
        let (parameters, expected) =
            (layer.upload(ctx, packed, dtype), layer.parameters(ctx, "grad_", packed));
        let attention = layer.on(ctx, &parameters);
        let mut actual =
            Vec::from_iter(expected.iter().map(|pair| pair.each_ref().map(|array| array.poison(ctx, dtype))));
        let mut gradients =
            Vec::from_iter(actual.iter_mut().map(|[weight, bias]| Gradients::new(weight).bias(bias)));
        let own_heads = |name| layer.array(name).block(2, ctx).flattened(2);
        let [input, context, grad_output] =
            [layer.array("input"), own_heads("context"), layer.array("grad_output")]
                .map(|array| array.upload(ctx, dtype));

        let mut grad_context = own_heads("grad_context").poison(ctx, dtype);
        attention
            .output_backward(&context, &grad_output, &mut grad_context, gradients.pop().unwrap())
            .unwrap();
        own_heads("grad_context").assert_is(ctx, &grad_context, "the context gradient");

        // A rank's kernel finds only its own queries' part of a shared KV head's gradient. Any parts will
        // do that add up to the whole, so each query head stands for an equal one.
        let (own, group) = (attention.heads(), (layer.query / layer.kv) as f64);
        let part = |kv| (0..own.query().len()).filter(|&query| own.kv_of(query) == kv).count() as f64 / group;
        let mut grad_qkv = layer.shares(ctx, "grad_*", false);
        for grad in &mut grad_qkv[1..] {
            *grad = Array::from_fn(&grad.shape, |at| grad.data[at] * part(at % own.kv_features().len() / 4));
        }
        let mut grad_input = layer.array("input").poison(ctx, dtype);
        let grad_qkv = Array::joined(&grad_qkv).upload(ctx, dtype);
        attention.qkv_backward(&input, &grad_qkv, &mut grad_input, &mut gradients).unwrap();

        let tolerance = 3.0 * tolerance(dtype);
        layer.array("grad_input").assert_within(ctx, &grad_input, tolerance, "the input gradient");
        for (index, ([weight, bias], [actual_weight, actual_bias])) in
            expected.iter().zip(&actual).enumerate()
        {
            // Together, since a K bias's gradient is 0 and gives no scale of its own.
            let both = |arrays: [Array; 2]| Array::joined(&arrays.map(|array| array.transposed()));
            let found = both([actual_weight, actual_bias].map(|tensor| Array::download(ctx, tensor)));
            let what = format!("the gradients of linear {index}");
            both([weight.clone(), bias.clone()]).assert_within(
                ctx,
                &found.upload(ctx, DType::F32),
                tolerance,
                &what,
            );
        }
        let (flops, features) = (ctx.reset_flops(), [own.packed_features(), own.query_features().len()]);
        let [qkv, output] = features.map(|features| 2 * 15 * 6 * features as u64);
        assert_eq!([Op::PureMatmul, Op::MatmulAllReduce].map(|op| flops.of(op)), [qkv + 2 * output, qkv]);
    });
}

/// With equal scores, a position's context is the mean of the values that it sees.
#[test]
fn long_sequences_are_taken_in_tiles_that_keep_the_mask() {
    let (length, dtype) = (1100, dtypes()[0]);
    let input = Array::integers(1, &[2, length, 1], 0..9);
    on_ranks(1, |ctx| {
        let qkv = Array::from_fn(&[1, 6], |at| f64::from(at == 5)).upload(&ctx, dtype);
        let mean = Array::from_fn(&[4, 1], |_| 0.25).upload(&ctx, dtype);
        let attention =
            Attention::new(&ctx, Heads::new(4, 1, 1).unwrap(), &[Linear::kn(&qkv)], &Linear::kn(&mean));
        for causal in [true, false] {
            let expected = Array::from_fn(&input.shape, |at| {
                let seen =
                    &input.data[at / length * length..][..if causal { at % length + 1 } else { length }];
                seen.iter().sum::<f64>() / seen.len() as f64
            });
            let mut output = expected.poison(&ctx, dtype);
            attention.clone().causal(causal).forward(&input.upload(&ctx, dtype), 2, &mut output).unwrap();
            expected.assert_within(&ctx, &output, tolerance(dtype), "the output");
        }
    });
}

#[test]
fn a_refusal_or_a_kernels_failure_on_one_rank_is_an_error_on_all() {
    for words in ["does not divide the 15 rows", "out of ideas", "the attention kernel panicked"] {
        let all_ready = std::sync::Barrier::new(3);
        on_ranks(3, |ctx| {
            let (parameters, input) = (LAYERS[1].upload(&ctx, false, DType::F16), LAYERS[1].array("input"));
            let (attention, mut output) = (LAYERS[1].on(&ctx, &parameters), input.poison(&ctx, DType::F16));
            let input = input.upload(&ctx, DType::F16);
            all_ready.wait();
            if ctx.rank() != 1 {
                let failed = match words.contains("rows") {
                    true => attention.forward(&input, 3, &mut output),
                    false => attention.forward_with(&input, &mut output, |_, _| Ok(())),
                };
                return assert_fails(failed, ErrorKind::PeerFailed, words);
            }
            if words.contains("rows") {
                assert_refused(attention.forward(&input, 2, &mut output), words);
            } else if words.contains("ideas") {
                // Of this kind, only what the layer's own checks find leaves the domain open.
                let kind = ErrorKind::Unsupported;
                let failed = attention.forward_with(&input, &mut output, |_, _| Err(Error::new(kind, words)));
                assert_fails(failed, kind, words);
            } else {
                let panics = || {
                    attention
                        .forward_with(&input, &mut output, |_, _| std::panic::resume_unwind(Box::new(())))
                };
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).unwrap_err();
            }
            assert!(ctx.barrier().is_err());
        });
    }
}

#[test]
fn ranks_that_divide_the_rows_into_different_sequences_get_a_mismatch() {
    on_ranks(2, |ctx| {
        let (parameters, input) = (LAYERS[1].upload(&ctx, false, DType::F16), LAYERS[1].array("input"));
        let (mut output, input) = (input.poison(&ctx, DType::F16), input.upload(&ctx, DType::F16));
        let forward = LAYERS[1].on(&ctx, &parameters).forward(&input, [3, 5][ctx.rank()], &mut output);
        assert_fails(forward, ErrorKind::Mismatch, "of 5 sequences");
    });
}

#[test]
fn weights_for_other_heads_are_refused() {
    on_ranks(1, |ctx| {
        let (parameters, input) = (LAYERS[1].upload(&ctx, false, DType::F16), LAYERS[1].array("input"));
        let (mut output, input) = (input.poison(&ctx, DType::F16), input.upload(&ctx, DType::F16));
        let other = Layer { kv: 9, ..LAYERS[1] }.on(&ctx, &parameters);
        assert_refused(other.forward(&input, 3, &mut output), "the K projection gives 12 features");
        assert_refused(
            LAYERS[1].on(&ctx, &parameters[1..]).forward(&input, 3, &mut output),
            "1 linear or 3, not 2",
        );
    });
}

/// The weight and the bias of Q, K, V and the output on a mesh `dp` x `tp`.
fn sharded_parameters(
    mesh: &Mesh,
    layer: Layer,
    layout: WeightLayout,
    kv: Placement,
) -> [[ShardedTensor; 2]; 4] {
    ["q", "k", "v", "o"].map(|name| {
        let (mut weight, bias) =
            (layer.array(&format!("{name}_weight")), layer.array(&format!("{name}_bias")));
        let mut head_dim = usize::from(name != "o");
        if layout == WeightLayout::Nk {
            let mut shape = weight.shape.clone();
            shape.rotate_left(2 - head_dim);
            (weight, head_dim) = (weight.flattened(2 - head_dim).transposed().reshape(&shape), 1 - head_dim);
        }
        let (of_weight, of_bias) = match name {
            "k" | "v" if kv == Replicate => (Replicate, Replicate),
            "o" => (Shard(head_dim), Replicate),
            _ => (Shard(head_dim), Shard(0)),
        };
        [(weight, of_weight), (bias, of_bias)]
            .map(|(whole, of)| spread(mesh, &whole, &[Replicate, of], dtypes()[0]))
    })
}

fn on_mesh<'a>(
    mesh: &Mesh,
    layer: Layer,
    layout: WeightLayout,
    parameters: &'a [[ShardedTensor; 2]; 4],
) -> coc_ops::Result<Attention<'a>> {
    let linears = parameters.each_ref().map(|[weight, bias]| ShardedLinear::new(weight, layout).bias(bias));
    mesh.attention("tp", layer.heads(), &linears[..3], &linears[3])
        .map(|attention| layer.configure(attention))
}

#[test]
fn on_a_mesh_the_output_has_the_inputs_placements_and_one_all_reduce_runs() {
    for (dp, tp) in [(1, 1), (1, 2), (1, 3), (1, 4), (2, 2), (4, 1)] {
        let ranks = mock(dp * tp);
        let forward = |ctx| {
            let (mesh, dtype) = (Mesh::new(&ctx, &[("dp", dp), ("tp", tp)]).unwrap(), dtypes()[0]);
            for (layer, &layout) in
                LAYERS.into_iter().flat_map(|layer| WeightLayout::ALL.iter().map(move |l| (layer, l)))
            {
                let kv = if layer.kv == layer.query || layer.kv % tp == 0 { Shard(0) } else { Replicate };
                let (parameters, placements) =
                    (sharded_parameters(&mesh, layer, layout, kv), [Shard(0), Replicate]);
                let input = spread(&mesh, &layer.array("input"), &placements, dtype);
                let output =
                    on_mesh(&mesh, layer, layout, &parameters).unwrap().forward_sharded(&input).unwrap();
                assert_eq!((output.shape(), output.placements()), (input.shape(), input.placements()));
                let expected = own_part(&mesh, &layer.array("output"), &placements);
                expected.assert_within(&ctx, output.local(), ROUNDINGS * tolerance(dtype), "the output");
            }
        };
        ranks.run(forward).unwrap();
        assert_eq!(
            Vec::from_iter(ops_of(&ranks, 0).into_iter().filter(|&op| op != Op::PureMatmul)),
            [Op::MatmulAllReduce; 6]
        );
    }
}

#[test]
fn on_a_mesh_the_gradients_have_their_parameters_shapes() {
    on_ranks(2, |ctx| {
        let (mesh, layer) = (Mesh::new(&ctx, &[("dp", 1), ("tp", 2)]).unwrap(), LAYERS[0]);
        let parameters = sharded_parameters(&mesh, layer, WeightLayout::Kn, Shard(0));
        let attention = on_mesh(&mesh, layer, WeightLayout::Kn, &parameters).unwrap();
        let like = |parameter: &ShardedTensor| ctx.zeros(DType::F32, parameter.local().shape()).unwrap();
        let mut actual = parameters.each_ref().map(|pair| pair.each_ref().map(like));
        let mut gradients = actual[..3].iter_mut().map(|[weight, bias]| Gradients::new(weight).bias(bias));
        let [input, grad_qkv] = [layer.array("input"), layer.shares(&ctx, "grad_*", true).remove(0)]
            .map(|array| array.upload(&ctx, dtypes()[0]));
        let mut grad_input = layer.array("input").poison(&ctx, dtypes()[0]);
        attention
            .qkv_backward(&input, &grad_qkv, &mut grad_input, &mut Vec::from_iter(&mut gradients))
            .unwrap();
        for (name, head_dim, actual) in
            [("grad_q_weight", 1, &actual[0][0]), ("grad_v_bias", 0, &actual[2][1])]
        {
            layer.array(name).block(head_dim, &ctx).assert_within(
                &ctx,
                actual,
                3.0 * tolerance(dtypes()[0]),
                name,
            );
        }
    });
}

#[test]
fn a_wrong_placement_is_named_with_its_tensor_and_axis() {
    on_ranks(4, |ctx| {
        let (mesh, layer, kn) =
            (Mesh::new(&ctx, &[("dp", 2), ("tp", 2)]).unwrap(), LAYERS[1], WeightLayout::Kn);
        let like = |tensor: &ShardedTensor, placements: [Placement; 2]| {
            mesh.zeros(tensor.dtype(), tensor.shape(), &placements).unwrap()
        };
        for (linear, role, placements, words) in [
            (0, 0, [Replicate, Replicate], "the Q weight is Replicate on axis \"tp\", but must be Shard(1)"),
            (0, 0, [Shard(0), Shard(1)], "the Q weight is Shard(0) on axis \"dp\", but must be Replicate"),
            (0, 1, [Shard(0), Replicate], "the Q bias is Shard(0) on axis \"dp\""),
            (2, 1, [Replicate, Shard(0)], "the V bias is Shard(0) on axis \"tp\", but must be Replicate"),
            (
                3,
                0,
                [Replicate, Shard(2)],
                "the output weight is Shard(2) on axis \"tp\", but must be Shard(0)",
            ),
            (
                3,
                1,
                [Replicate, Shard(0)],
                "the output bias is Shard(0) on axis \"tp\", but must be Replicate",
            ),
        ] {
            let mut parameters = sharded_parameters(&mesh, layer, kn, Replicate);
            parameters[linear][role] = like(&parameters[linear][role], placements);
            assert_refused(on_mesh(&mesh, layer, kn, &parameters), words);
        }
        let divided_kv = sharded_parameters(&mesh, layer, kn, Shard(0));
        assert_refused(on_mesh(&mesh, layer, kn, &divided_kv), "holds the KV heads 2..3 but reads 1..3");
        assert_refused(on_mesh(&mesh, LAYERS[0], kn, &divided_kv), "is [9, 4, 6], but must be [5, 4, 6]");

        let parameters = sharded_parameters(&mesh, layer, kn, Replicate);
        let attention = on_mesh(&mesh, layer, kn, &parameters).unwrap();
        for (placements, words) in [
            (
                [Shard(1), Replicate],
                "the input is Shard(1) on axis \"dp\", but attention needs whole sequences",
            ),
            (
                [Shard(2), Replicate],
                "the input is Shard(2) on axis \"dp\", but the QKV projection needs all hidden",
            ),
            ([Replicate, Shard(0)], "the input is Shard(0) on axis \"tp\", but that axis divides the heads"),
            ([Replicate, Partial], "the input is Partial on axis \"tp\""),
        ] {
            assert_refused(
                attention.forward_sharded(&mesh.zeros(dtypes()[0], &[3, 5, 6], &placements).unwrap()),
                words,
            );
        }
    });
}
