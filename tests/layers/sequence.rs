use coc_ops::layers::{Gradients, SequenceParallel};
use coc_ops::mock::MockDomains;
use coc_ops::{
    Activation, Backend, Context, DType, ErrorKind, Grid2d, Linear, Op, Queue, Tensor, TensorView,
    WeightLayout,
};

use crate::array::Array;
use crate::fixtures::fixture;
use crate::ranks::{assert_fails, assert_refused, backend, dtypes, on_every_size, on_ranks};

const PARTS: [&str; 6] = ["weight", "bias", "output", "grad_output", "grad_weight", "grad_bias"];

/// A whole linear, with its output and gradients. Weights are `[K, N]`.
struct Unsharded {
    weight: Array,
    bias: Array,
    output: Array,
    grad_output: Array,
    grad_weight: Array,
    grad_bias: Array,
}

/// Linears on one input `[sequence, batch, K]`.
struct Case {
    input: Array,
    grad_input: Array,
    linears: Vec<Unsharded>,
}

impl Case {
    fn new(shape: [usize; 3], widths: &[usize]) -> Self {
        Self::of_values(shape, widths, |seed, shape| Array::integers(seed, shape, -7..8))
    }

    fn of_values(shape: [usize; 3], widths: &[usize], values: impl Fn(u64, &[usize]) -> Array) -> Self {
        let [sequence, batch, k] = shape;
        let input = values(0, &shape);
        let mut grad_input = input.map(|_| 0.0);
        let linear = |(seed, &n): (u64, &usize)| {
            let weight = values(3 * seed + 1, &[k, n]);
            let bias = values(3 * seed + 2, &[n]);
            let grad_output = values(3 * seed + 3, &[sequence, batch, n]);
            grad_input = grad_input.plus(&grad_output.matmul(&weight.transposed()));
            Unsharded {
                output: input.matmul(&weight).plus(&bias),
                grad_weight: input.transposed().matmul(&grad_output),
                grad_bias: grad_output.column_sums(),
                weight,
                bias,
                grad_output,
            }
        };
        let linears = (0..).zip(widths).map(linear).collect();
        Self { input, grad_input, linears }
    }

    fn of_fixture(group: &str, linears: usize) -> Self {
        let linear = |index| {
            let part = |name| fixture(group, &format!("{name}{index}"));
            let [weight, bias, output, grad_output, grad_weight, grad_bias] = PARTS.map(part);
            Unsharded { weight, bias, output, grad_output, grad_weight, grad_bias }
        };
        let [input, grad_input] = ["input", "grad_input"].map(|name| fixture(group, name));
        Self { input, grad_input, linears: (0..linears).map(linear).collect() }
    }

    /// Zeros and ones on a batch of 2 x 1023. Its results are too large to keep, so they are computed
    /// here, and compared with PyTorch's checksums.
    fn awkward(group: &str, k: usize, widths: &[usize]) -> Self {
        let case = Self::of_values([2, 1023, k], widths, |seed, shape| Array::bits(seed, shape, 1));
        let factors = [100, 101].map(|seed| Array::bits(seed, &[2 * 1023 * 514], 8).data);
        let compare = |name: &str, array: &Array| {
            let sum = |factors: &Vec<f64>| array.data.iter().zip(factors).map(|(a, b)| a * b).sum::<f64>();
            assert_eq!(fixture(group, name).data, factors.each_ref().map(sum), "{name}");
        };
        compare("grad_input", &case.grad_input);
        for (index, whole) in case.linears.iter().enumerate() {
            compare(&format!("output{index}"), &whole.output);
            compare(&format!("grad_weight{index}"), &whole.grad_weight);
            compare(&format!("grad_bias{index}"), &whole.grad_bias);
        }
        case
    }

    fn layer<'c>(&self, ctx: &'c Context) -> SequenceParallel<'c> {
        let mut extents = self.linears.iter().flat_map(|whole| &whole.weight.shape);
        let equal_shards = extents.all(|extent| extent.is_multiple_of(ctx.size()));
        SequenceParallel::new(ctx).batch(self.input.shape[1]).equal_shards(equal_shards)
    }

    /// Runs both passes with the weights divided by output features.
    fn check_leading(&self, ctx: &Context, how: How) {
        let How { dtype, layout, gradient_dtype } = how;
        let layer = self.layer(ctx);
        let each = |make: &dyn Fn(&Unsharded) -> Tensor| Vec::from_iter(self.linears.iter().map(make));
        let input = self.input.block(0, ctx).upload(ctx, dtype);
        let weights = each(&|whole| how.stored(whole.weight.block(1, ctx)).upload(ctx, dtype));
        let biases = each(&|whole| whole.bias.block(0, ctx).upload(ctx, dtype));
        let linears =
            Vec::from_iter(weights.iter().zip(&biases).map(|(w, b)| Linear::new(w, layout).bias(b)));
        let mut outputs = each(&|whole| whole.output.block(2, ctx).poison(ctx, dtype));
        ctx.reset_flops();
        layer
            .leading(&input, &linears, &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)))
            .unwrap();
        let flops =
            2 * self.input.data.len() as u64 * linears.iter().map(|linear| linear.n() as u64).sum::<u64>();
        assert_eq!(counted(ctx), [flops, 0]);

        let grad_outputs = each(&|whole| whole.grad_output.block(2, ctx).upload(ctx, dtype));
        let mut grad_input = self.grad_input.block(0, ctx).poison(ctx, dtype);
        let mut grad_weights =
            each(&|whole| how.stored(whole.weight.block(1, ctx)).poison(ctx, gradient_dtype));
        let mut grad_biases = each(&|whole| whole.bias.block(0, ctx).poison(ctx, gradient_dtype));
        let gradients = grad_weights.iter_mut().zip(&mut grad_biases).map(|(w, b)| Gradients::new(w).bias(b));
        let grad_outputs = Vec::from_iter(grad_outputs.iter().map(Tensor::view));
        layer
            .leading_backward(
                &input,
                &linears,
                &grad_outputs,
                &mut grad_input,
                &mut Vec::from_iter(gradients),
            )
            .unwrap();
        assert_eq!(counted(ctx), [flops, flops]);

        self.grad_input.block(0, ctx).assert_is(ctx, &grad_input, "input gradient");
        for (index, whole) in self.linears.iter().enumerate() {
            whole.output.block(2, ctx).assert_is(ctx, &outputs[index], "output");
            how.stored(whole.grad_weight.block(1, ctx)).assert_is(
                ctx,
                &grad_weights[index],
                "weight gradient",
            );
            whole.grad_bias.block(0, ctx).assert_is(ctx, &grad_biases[index], "bias gradient");
        }
    }

    /// Runs both passes of the only linear, with its weight divided by input features.
    fn check_trailing(&self, ctx: &Context, how: How) {
        let (How { dtype, layout, gradient_dtype }, whole) = (how, &self.linears[0]);
        let layer = self.layer(ctx);
        let (input, weight) = (self.input.block(2, ctx), how.stored(whole.weight.block(0, ctx)));
        let (mut grad_input, mut grad_weight) =
            (input.poison(ctx, dtype), weight.poison(ctx, gradient_dtype));
        let flops = 2 * (input.data.len() * whole.bias.data.len()) as u64;
        let [input, weight, bias] = [&input, &weight, &whole.bias].map(|array| array.upload(ctx, dtype));
        let linear = Linear::new(&weight, layout).bias(&bias);
        let mut output = whole.output.block(0, ctx).poison(ctx, dtype);
        ctx.reset_flops();
        layer.trailing(&input, &linear, &mut output).unwrap();
        assert_eq!(counted(ctx), [0, flops]);
        whole.output.block(0, ctx).assert_is(ctx, &output, "output");

        let grad_output = whole.grad_output.block(0, ctx).upload(ctx, dtype);
        let mut grad_bias = whole.bias.poison(ctx, gradient_dtype);
        let gradients = Gradients::new(&mut grad_weight).bias(&mut grad_bias);
        layer.trailing_backward(&input, &linear, &grad_output, &mut grad_input, gradients).unwrap();
        assert_eq!(counted(ctx), [2 * flops, 0]);
        self.grad_input.block(2, ctx).assert_is(ctx, &grad_input, "input gradient");
        how.stored(whole.grad_weight.block(0, ctx)).assert_is(ctx, &grad_weight, "weight gradient");
        whole.grad_bias.assert_is(ctx, &grad_bias, "bias gradient");
    }
}

#[derive(Clone, Copy)]
struct How {
    dtype: DType,
    layout: WeightLayout,
    gradient_dtype: DType,
}

impl How {
    fn random(rng: &mut fastrand::Rng) -> Self {
        let dtype = *rng.choice(dtypes()).unwrap();
        let layout = *rng.choice(WeightLayout::ALL).unwrap();
        Self { dtype, layout, gradient_dtype: if rng.bool() { dtype } else { DType::F32 } }
    }

    fn stored(self, weight: Array) -> Array {
        if self.layout == WeightLayout::Nk { weight.transposed() } else { weight }
    }
}

/// The FLOPs since the last look: those of gathers, and those of scatters.
fn counted(ctx: &Context) -> [u64; 2] {
    let flops = ctx.reset_flops();
    let counts = [Op::AllGatherMatmul, Op::MatmulReduceScatter].map(|op| flops.of(op));
    assert_eq!(counts[0] + counts[1], flops.total());
    counts
}

#[test]
fn both_linears_equal_their_unsharded_form_on_any_small_shape() {
    on_every_size(|ctx| {
        let mut rng = fastrand::Rng::with_seed(ctx.size() as u64);
        for round in 0..24 {
            let shape = [rng.usize(..9), rng.usize(1..4), rng.usize(..8)];
            let widths = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..8)));
            let ctx = if round % 3 == 0 { ctx.unfused() } else { ctx.clone() };
            Case::new(shape, &widths).check_leading(&ctx, How::random(&mut rng));
            Case::new(shape, &widths[..1]).check_trailing(&ctx, How::random(&mut rng));
        }
    });
}

#[test]
fn the_activation_follows_the_sum_and_the_bias() {
    let (case, dtype) = (Case::new([5, 2, 7], &[4]), dtypes()[0]);
    let (whole, expected) = (&case.linears[0], case.linears[0].output.map(|value| value.max(0.0)));
    on_every_size(|ctx| {
        let layer = SequenceParallel::new(&ctx).batch(2);
        let upload = |arrays: [Array; 3]| arrays.map(|array| array.upload(&ctx, dtype));
        let [x, w, b] = upload([case.input.block(2, &ctx), whole.weight.block(0, &ctx), whole.bias.clone()]);
        let mut output = expected.block(0, &ctx).poison(&ctx, dtype);
        layer.trailing(&x, &Linear::kn(&w).bias(&b).activation(Activation::Relu), &mut output).unwrap();
        expected.block(0, &ctx).assert_is(&ctx, &output, "trailing");

        let [x, w, b] =
            upload([case.input.block(0, &ctx), whole.weight.block(1, &ctx), whole.bias.block(0, &ctx)]);
        let mut output = expected.block(2, &ctx).poison(&ctx, dtype);
        let linear = Linear::kn(&w).bias(&b).activation(Activation::Relu);
        layer.leading(&x, &[linear], &mut [output.view_mut()]).unwrap();
        expected.block(2, &ctx).assert_is(&ctx, &output, "leading");
    });
}

#[test]
fn what_all_ranks_refuse_names_its_cause_and_leaves_the_domain_usable() {
    on_ranks(2, |ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let (layer, x, w) = (SequenceParallel::new(&ctx), zeros(&[3, 4]), zeros(&[4, 5]));
        let (mut y, mut dx, mut dw) = (zeros(&[6, 5]), zeros(&[3, 4]), zeros(&[4, 5]));
        let linear = Linear::kn(&w);
        assert_refused(layer.leading(&x, &[], &mut []), "at least one linear");
        assert_refused(layer.leading(&x, &[linear; 2], &mut [y.view_mut()]), "2 linears, but 1 outputs");
        assert_refused(layer.leading(&x, &[Linear::nk(&w)], &mut [y.view_mut()]), "takes 5 features");
        assert_refused(
            layer.batch(4).leading(&x, &[linear], &mut [y.view_mut()]),
            "does not divide the 6 rows",
        );
        // `[1, 6, 4]` with the second dimension divided, given as if the first were the sequence.
        assert_refused(
            layer.batch(6).leading(&x, &[linear], &mut [y.view_mut()]),
            "sequence must come first",
        );
        let (relu, gradients) = (linear.activation(Activation::Relu), Gradients::new(&mut dw));
        assert_refused(
            layer.leading_backward(&x, &[relu], &[y.view()], &mut dx, &mut [gradients]),
            "activation relu",
        );
        assert_eq!(ctx.flops().total(), 0);
        layer.leading(&x, &[linear], &mut [y.view_mut()]).unwrap();
    });
}

#[test]
fn a_batch_before_the_divided_sequence_is_refused_by_ops_and_layers() {
    on_ranks(2, |ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let (layer, weight) = (SequenceParallel::new(&ctx), zeros(&[4, 4]));
        let calls = |own: &[usize], all: &[usize]| {
            let (linear, part, whole) = (Linear::kn(&weight), || zeros(own), || zeros(all));
            let (mut dw, mut flat) = (zeros(&[4, 4]), zeros(&[whole().view().rows(), 4]));
            [
                ctx.all_gather(&part(), &mut whole()),
                ctx.reduce_scatter(&whole(), &mut part()),
                ctx.all_gather_matmul(&part(), &linear, &mut whole()),
                ctx.all_gather_matmul_v2(&part(), &linear, &mut flat, &mut whole()),
                ctx.matmul_reduce_scatter(&whole(), &linear, &mut part()),
                ctx.all_gather_matmul_reduce_scatter(&part(), &linear, &mut whole(), Grid2d::new(2, 1, true)),
                layer.leading(&part(), &[linear; 2], &mut [flat.view_mut(), whole().view_mut()]),
                layer.trailing(&whole(), &linear, &mut part()),
                layer.leading_backward(
                    &part(),
                    &[linear],
                    &[whole().view()],
                    &mut part(),
                    &mut [Gradients::new(&mut dw)],
                ),
                layer.trailing_backward(&whole(), &linear, &part(), &mut whole(), Gradients::new(&mut dw)),
            ]
        };
        let mixed: [[&[usize]; 2]; 3] =
            [[&[2, 3, 4], &[2, 6, 4]], [&[2, 1, 4], &[2, 2, 4]], [&[1, 3, 1, 2, 4], &[1, 3, 1, 4, 4]]];
        for result in mixed.into_iter().flat_map(|[own, all]| calls(own, all)) {
            assert_refused(result, "the sequence must come before the batch");
        }
        let clear: [[&[usize]; 2]; 4] = [
            [&[1, 2, 4], &[2, 2, 4]],
            [&[1, 3, 4], &[1, 6, 4]],
            [&[2, 3, 4], &[12, 4]],
            [&[2, 3, 4], &[2, 2, 3, 4]],
        ];
        clear.into_iter().flat_map(|[own, all]| calls(own, all)).for_each(Result::unwrap);
    });
}

#[test]
fn one_ranks_refusal_is_an_error_on_its_peers() {
    on_ranks(3, |ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let (x, w, mut q) = (zeros(&[2, 4]), zeros(&[4, 5]), zeros(&[6, 5]));
        let mut k = zeros(&[6, if ctx.rank() == 1 { 4 } else { 5 }]);
        let result =
            SequenceParallel::new(&ctx).leading(&x, &[Linear::kn(&w); 2], &mut [q.view_mut(), k.view_mut()]);
        let kind = if ctx.rank() == 1 { ErrorKind::InvalidArgument } else { ErrorKind::PeerFailed };
        assert_fails(result, kind, "output 1 is [6, 4], but must be [6, 5]");
    });
}

#[test]
fn a_bias_on_one_rank_is_a_mismatch_also_on_an_uneven_sequence() {
    on_ranks(2, |ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let (x, w, b, mut y) =
            (zeros(&[3, 2, 4]), zeros(&[4, 5]), zeros(&[5]), zeros(&[2 - ctx.rank(), 2, 5]));
        let linear = if ctx.rank() == 0 { Linear::kn(&w).bias(&b) } else { Linear::kn(&w) };
        assert_fails(
            SequenceParallel::new(&ctx).batch(2).trailing(&x, &linear, &mut y),
            ErrorKind::Mismatch,
            "bias",
        );
    });
}

#[test]
fn both_linears_equal_pytorch() {
    let (leading, trailing) = (Case::of_fixture("leading", 3), Case::of_fixture("trailing", 1));
    on_every_size(|ctx| {
        for &dtype in dtypes() {
            let how = How { dtype, layout: WeightLayout::Kn, gradient_dtype: dtype };
            leading.check_leading(&ctx, how);
            trailing.check_trailing(&ctx, how);
        }
    });
}

/// Both forms give the exact result, so they equal each other.
fn fused_and_unfused(check: impl Fn(&Context, How) + Sync) {
    let how = How { dtype: dtypes()[0], layout: WeightLayout::Nk, gradient_dtype: dtypes()[0] };
    on_every_size(|ctx| [ctx.unfused(), ctx].iter().for_each(|ctx| check(ctx, how)));
}

#[test]
fn the_leading_linear_equals_pytorch_on_an_awkward_shape_fused_or_not() {
    let case = Case::awkward("awkward_leading", 511, &[257, 514]);
    fused_and_unfused(|ctx, how| case.check_leading(ctx, how));
}

#[test]
fn the_trailing_linear_equals_pytorch_on_an_awkward_shape_fused_or_not() {
    let case = Case::awkward("awkward_trailing", 257, &[511]);
    fused_and_unfused(|ctx, how| case.check_trailing(ctx, how));
}

/// Ascend's own fused kernels take only even shards and the fast sum, which is exact on these values.
#[test]
fn even_shards_take_the_vendors_fused_kernels_to_the_same_result() {
    let case = Case::of_values([32, 2, 64], &[128], |seed, shape| Array::bits(seed, shape, 1));
    let how = How { dtype: DType::F16, layout: WeightLayout::Nk, gradient_dtype: DType::F16 };
    for size in [2, 4] {
        let ranks = MockDomains::new(size).configure(|builder| builder.backend(backend()));
        let check = |ctx: Context| {
            for ctx in [&ctx.unfused(), &ctx] {
                case.check_leading(ctx, how);
                case.check_trailing(ctx, how);
            }
        };
        ranks.run(check).unwrap();
    }
}

/// Large enough to travel in pieces. A sum in bf16 would round after each.
#[test]
fn gradients_are_summed_across_pieces_in_f32() {
    let (leading, trailing) = (Case::new([1027, 2, 2050], &[1, 1]), Case::new([1027, 2, 2], &[2050]));
    on_ranks(2, |ctx| {
        let mut pieces = 0;
        let block = ctx.zeros(DType::BF16, &[514 - ctx.rank(), 2 * 2050]).unwrap();
        let count = |_, _: TensorView, _: &mut Queue| {
            pieces += 1;
            Ok(())
        };
        ctx.all_gather_with(&block, 1027, count).unwrap();
        // The Ascend backend overlaps only inside its own fused kernels.
        assert!(pieces > 1 || ctx.backend() == Backend::Ascend);
        let how = How { dtype: DType::BF16, layout: WeightLayout::Nk, gradient_dtype: DType::BF16 };
        leading.check_leading(&ctx, how);
        trailing.check_trailing(&ctx, how);
    });
}
