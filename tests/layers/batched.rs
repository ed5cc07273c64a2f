use coc_ops::layers::{Heads, attention_context, attention_scores, batched_matmul};
use coc_ops::{DType, Op};

use crate::array::Array;
use crate::fixtures::fixture;
use crate::ranks::{assert_refused, dtypes, on_ranks};

#[test]
fn the_three_products_equal_pytorch() {
    let names = ["a", "b", "ab", "qkv", "scores", "weights", "context"];
    let [a, b, ab, qkv, scores, weights, context] = names.map(|name| fixture("products", name));
    on_ranks(1, |ctx| {
        let heads = Heads::new(3, 3, 4).unwrap();
        for (&dtype, wide) in dtypes().iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
            let [a, b, qkv, weights] = [&a, &b, &qkv, &weights].map(|array| array.upload(&ctx, dtype));
            let expected = [&ab, &scores, &context];
            let mut outputs = expected.map(|array| array.poison(&ctx, if wide { DType::F32 } else { dtype }));
            batched_matmul(&ctx, 2 * 3, &a, &b, None, &mut outputs[0]).unwrap();
            attention_scores(&ctx, heads, 2, &qkv, Some(0.125), &mut outputs[1]).unwrap();
            attention_context(&ctx, heads, 2, &weights, &qkv, &mut outputs[2]).unwrap();
            (0..3).for_each(|index| {
                expected[index].assert_is(&ctx, &outputs[index], &format!("product {index}"))
            });
            assert_eq!(ctx.reset_flops().of(Op::PureMatmul), 2 * 6 * (4 * 5 * 6 + 2 * 5 * 4 * 5));
        }
    });
}

#[test]
fn any_share_of_grouped_heads_reads_its_own_keys_and_values_in_a_wider_buffer() {
    on_ranks(1, |ctx| {
        let mut rng = fastrand::Rng::with_seed(3);
        for seed in 0..40 {
            let (kv, dim, batch, length) = (rng.usize(1..4), rng.usize(1..4), rng.usize(..3), rng.usize(..5));
            let ranks = rng.usize(1..5);
            let heads = Heads::new(kv * rng.usize(1..4), kv, dim).unwrap().shard(ranks, rng.usize(..ranks));
            let (count, width) = (heads.query().len(), heads.packed_features());
            let buffer = Array::integers(seed, &[batch, length, width + 3], -2..3);
            let head = |sequence: usize, at: usize| {
                buffer.narrow(0, sequence..sequence + 1).narrow(2, 1 + at * dim..1 + (at + 1) * dim)
            };
            let (mut scores, mut context) = (Vec::new(), Vec::new());
            for sequence in (0..batch).filter(|_| count > 0) {
                let attend = |query| {
                    let keys = count + heads.kv_of(query);
                    let own = head(sequence, query).matmul(&head(sequence, keys).transposed());
                    scores.extend_from_slice(&own.data);
                    own.matmul(&head(sequence, keys + heads.kv().len()))
                };
                context.extend(Array::joined(&Vec::from_iter((0..count).map(attend))).data);
            }
            let scores = Array { shape: vec![batch, count, length, length], data: scores };
            let context = Array { shape: vec![batch, length, count * dim], data: context };

            let (dtype, buffer) = (dtypes()[0], buffer.upload(&ctx, dtypes()[0]));
            let qkv = buffer.view().slice_cols(1..1 + width).unwrap();
            let (mut actual_scores, mut actual_context) =
                (scores.poison(&ctx, dtype), context.poison(&ctx, dtype));
            attention_scores(&ctx, heads, batch, qkv, None, &mut actual_scores).unwrap();
            attention_context(&ctx, heads, batch, &actual_scores, qkv, &mut actual_context).unwrap();
            scores.assert_is(&ctx, &actual_scores, "the scores");
            context.assert_is(&ctx, &actual_context, "the context");
        }
    });
}

/// 32 x 32 over 64 columns is 65536, which f16 cannot hold.
#[test]
fn the_scale_is_any_finite_number_and_applies_before_rounding() {
    on_ranks(1, |ctx| {
        let qkv = Array::from_fn(&[1, 3 * 64], |_| 32.0).upload(&ctx, DType::F16);
        let (heads, mut score) = (Heads::new(1, 1, 64).unwrap(), ctx.zeros(DType::F16, &[1, 1]).unwrap());
        for (scale, expected) in [(0.125, 8192.0), (0.0, 0.0), (-0.125, -8192.0)] {
            attention_scores(&ctx, heads, 1, &qkv, Some(scale), &mut score).unwrap();
            assert_eq!(Array::download(&ctx, &score).data, [expected]);
        }
        assert_refused(attention_scores(&ctx, heads, 1, &qkv, Some(f32::NAN), &mut score), "must be finite");
    });
}

#[test]
fn products_over_no_elements_are_zero_and_wrong_shapes_are_refused() {
    on_ranks(1, |ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let expected = Array::from_fn(&[2, 3, 4], |_| 0.0);
        let mut output = expected.poison(&ctx, DType::F16);
        batched_matmul(&ctx, 2, &zeros(&[2, 3, 0]), &zeros(&[2, 0, 4]), None, &mut output).unwrap();
        expected.assert_is(&ctx, &output, "the output");
        let (a, b) = (zeros(&[2, 3, 5]), zeros(&[2, 5, 4]));
        assert_refused(
            batched_matmul(&ctx, 4, &a, &b, None, &mut output),
            "4 does not divide the 6 rows of a",
        );
        assert_refused(batched_matmul(&ctx, 0, &a, &b, None, &mut output), "0 does not divide");
        assert_refused(
            batched_matmul(&ctx, 3, &a, &b, None, &mut output),
            "b is [10, 4], but must be [15, 4]",
        );
        let heads = Heads::new(1, 1, 2).unwrap();
        assert_refused(
            attention_scores(&ctx, heads, 2, &a, None, &mut output),
            "QKV is [6, 5], but must be [6, 6]",
        );
    });
}
