//! Prepared weights in the layers.

use coc_ops::layers::{Attention, Gradients, Heads, SequenceParallel};
use coc_ops::{
    Context, DType, ErrorKind, Linear, PreparedWeight, Tensor, TensorView, Weight, WeightLayout, f16,
    row_block,
};

use crate::array::Array;
use crate::ranks::{assert_fails, assert_refused, on_every_size, on_ranks};

const DTYPE: DType = DType::F16;

/// The integers `nk`, as floats or as codes with a scale for each `group` of columns.
fn prepare(ctx: &Context, nk: &Array, group: Option<usize>) -> PreparedWeight {
    let Some(group) = group else { return ctx.prepare(Weight::nk(&nk.upload(ctx, DTYPE))).unwrap() };
    let codes = Vec::from_iter(nk.data.iter().map(|&value| 2 * value as i8));
    let scales = Array::from_fn(&[nk.shape[0], nk.shape[1].div_ceil(group)], |_| 0.5).upload(ctx, DType::F32);
    ctx.prepare(Weight::nk(TensorView::new(&codes, &nk.shape).unwrap()).scale(&scales).block(1, group))
        .unwrap()
}

#[test]
fn sequence_parallel_layers_take_them_with_any_batch_and_length() {
    let (ups, down) =
        ([1, 2].map(|seed| Array::integers(seed, &[9, 8], -2..3)), Array::integers(3, &[8, 9], -2..3));
    let bias = Array::integers(4, &[8], -9..9);
    on_every_size(|ctx| {
        for (length, batch) in [(12, 1), (5, 1), (12, 2), (5, 3), (1, 2), (0, 2)] {
            let own_rows = |all: &Array| all.reshape(&[length, batch, 8]).block(0, &ctx);
            let (input, layer) =
                (Array::integers(5, &[length * batch, 8], -2..3), SequenceParallel::new(&ctx).batch(batch));
            for groups in [[None, None], [Some(4), Some(8)], [None, Some(4)]] {
                let weights = [0, 1].map(|index| prepare(&ctx, &ups[index].block(0, &ctx), groups[index]));
                let inner = ups.each_ref().map(|up| input.matmul(&up.transposed()));
                let mut outputs = inner.each_ref().map(|inner| inner.block(1, &ctx).poison(&ctx, DTYPE));
                let (linears, own) =
                    (weights.each_ref().map(Linear::prepared), own_rows(&input).flattened(1));
                let own = own.reshape(&[own.shape[0] * batch, 8]).upload(&ctx, DTYPE);
                layer.leading(&own, &linears, &mut outputs.each_mut().map(|it| it.view_mut())).unwrap();
                inner
                    .iter()
                    .zip(&outputs)
                    .for_each(|(all, own)| all.block(1, &ctx).assert_is(&ctx, own, "leading"));

                let (weight, bias_tensor) =
                    (prepare(&ctx, &down.block(1, &ctx), groups[1]), bias.upload(&ctx, DTYPE));
                let expected = own_rows(&inner[0].matmul(&down.transposed()).plus(&bias));
                let expected = expected.reshape(&expected.extents());
                let mut output = expected.poison(&ctx, DTYPE);
                layer
                    .trailing(&outputs[0], &Linear::prepared(&weight).bias(&bias_tensor), &mut output)
                    .unwrap();
                expected.assert_is(&ctx, &output, "trailing");
            }
        }
    });
}

#[test]
fn attention_takes_them_though_the_ranks_groups_differ() {
    let (heads, input) = (Heads::new(4, 4, 4).unwrap(), Array::integers(1, &[3, 8], -2..3));
    let (qkv, out) = (Array::integers(2, &[16, 8], -2..3), Array::integers(3, &[8, 16], -2..3));
    let expected = input.matmul(&qkv.transposed()).matmul(&out.transposed());
    on_every_size(|ctx| {
        let own = heads.shard(ctx.size(), ctx.rank()).query_features();
        for group in [None, Some(2 + ctx.rank())] {
            let [qkv, out] =
                [qkv.narrow(0, own.clone()), out.narrow(1, own.clone())].map(|it| prepare(&ctx, &it, group));
            let attention = Attention::new(
                &ctx,
                heads,
                &[Linear::prepared(&qkv); 3],
                &Linear::prepared(&out).uneven(true),
            );
            let mut output = expected.poison(&ctx, DTYPE);
            let passed = attention.forward_with(&input.upload(&ctx, DTYPE), &mut output, |qkv, context| {
                ctx.copy(qkv.view().slice_cols(2 * own.len()..3 * own.len())?, context)
            });
            passed.unwrap();
            expected.assert_is(&ctx, &output, "the output");
        }
    });
}

#[test]
fn a_backward_pass_takes_prepared_floats_and_refuses_codes() {
    let (nk, grad) = (Array::integers(1, &[4, 4], -2..3), Array::integers(2, &[4, 4], -2..3));
    on_ranks(2, |ctx| {
        let own = row_block(4, 2, ctx.rank());
        let [all, block] = [grad.clone(), grad.narrow(0, own.clone())].map(|it| it.upload(&ctx, DTYPE));
        let [mut of_all, mut of_weight] = [(); 2].map(|()| nk.poison(&ctx, DTYPE));
        let mut of_block = nk.narrow(0, own).poison(&ctx, DTYPE);
        let (floats, codes, layer) =
            (prepare(&ctx, &nk, None), prepare(&ctx, &nk, Some(4)), SequenceParallel::new(&ctx));
        let (floats, codes) = (Linear::prepared(&floats), Linear::prepared(&codes));

        layer.trailing_backward(&all, &floats, &block, &mut of_all, Gradients::new(&mut of_weight)).unwrap();
        grad.matmul(&nk).assert_is(&ctx, &of_all, "the input's gradient");
        grad.transposed().matmul(&grad).assert_is(&ctx, &of_weight, "the weight's gradient");

        let attention = Attention::new(&ctx, Heads::new(2, 2, 4).unwrap(), &[codes; 3], &codes);
        let packed = ctx.zeros(DTYPE, &[4, 12]).unwrap();
        for result in [
            layer.trailing_backward(&all, &codes, &block, &mut of_all, Gradients::new(&mut of_weight)),
            layer.leading_backward(
                &block,
                &[codes],
                &[all.view()],
                &mut of_block,
                &mut [Gradients::new(&mut of_weight)],
            ),
            attention.output_backward(&all, &all, &mut of_all, Gradients::new(&mut of_weight)),
            attention.qkv_backward(&all, &packed, &mut of_all, &mut [(); 3].map(|()| Gradients::none())),
        ] {
            assert_fails(result, ErrorKind::Unsupported, "has no backward pass");
        }
        assert_refused(
            layer.trailing(&packed, &codes, &mut of_block),
            "weight [4, 4] of the linear takes 4 features",
        );
    });
}

/// The CPU keeps weights of these extents in panels, which a backward pass must take apart again.
#[test]
fn weights_in_panels_give_the_results_and_gradients_of_plain_ones() {
    const SIDE: usize = 32;
    let square = |seed| Array::integers(seed, &[SIDE, SIDE], -1..2);
    on_ranks(2, |ctx| {
        let upload = |array: Array| array.upload(&ctx, DTYPE);
        let (all, block) = (upload(square(1)), upload(square(2).block(0, &ctx)));
        let (weight, fused) = (upload(square(3)), Array::integers(4, &[3 * SIDE, SIDE], -1..2));
        let (grad_qkv, fused) = (upload(fused.transposed()), upload(fused));
        let results = |linear: Linear, fused: Linear| {
            let [mut of_all, mut of_weight] = [(); 2].map(|()| square(0).poison(&ctx, DTYPE));
            let mut of_block = square(0).block(0, &ctx).poison(&ctx, DTYPE);
            let (layer, mut seen) = (SequenceParallel::new(&ctx), Vec::new());
            let mut keep = |tensor: &Tensor| seen.push(ctx.to_vec::<f16>(tensor).unwrap());
            let mut second = square(0).poison(&ctx, DTYPE);
            layer.leading(&block, &[linear; 2], &mut [of_all.view_mut(), second.view_mut()]).unwrap();
            keep(&second);
            layer.trailing(&all, &linear, &mut of_block).unwrap();
            keep(&of_block);
            layer
                .trailing_backward(&all, &linear, &block, &mut of_all, Gradients::new(&mut of_weight))
                .unwrap();
            [&of_all, &of_weight].into_iter().for_each(&mut keep);
            for count in [1, 2] {
                let (linears, grads) = (vec![linear; count], vec![all.view(); count]);
                let none = &mut [(); 2].map(|()| Gradients::none())[..count];
                layer.leading_backward(&block, &linears, &grads, &mut of_block, none).unwrap();
                keep(&of_block);
            }
            for qkv in [&[linear; 3][..], &[fused]] {
                let attention = Attention::new(&ctx, Heads::new(2, 2, SIDE).unwrap(), qkv, &linear);
                attention.output_backward(&all, &all, &mut of_all, Gradients::none()).unwrap();
                keep(&of_all);
                let none = &mut [(); 3].map(|()| Gradients::none())[..qkv.len()];
                attention.qkv_backward(&all, &grad_qkv, &mut of_all, none).unwrap();
                keep(&of_all);
            }
            seen
        };
        let prepared_fused = ctx.prepare(Weight::nk(&fused)).unwrap();
        for &layout in WeightLayout::ALL {
            let prepared = ctx.prepare(Weight::new(&weight, layout)).unwrap();
            assert_eq!(
                results(Linear::prepared(&prepared), Linear::prepared(&prepared_fused)),
                results(Linear::new(&weight, layout), Linear::nk(&fused))
            );
        }
    });
}
