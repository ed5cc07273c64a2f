use coc_ops::mock::{MockDomains, RecordedCall};
use coc_ops::{DType, Op};
use serde_json::json;

use crate::checkpoint::{Checkpoint, HIDDEN, LAYERS, VOCAB};
use crate::config::Config;
use crate::llama::Llama;

#[test]
fn a_layer_is_four_calls_and_each_was_reserved() {
    let checkpoint = Checkpoint::new(json!({}));
    let config = Config::read(&checkpoint.0.path().join("config.json"), None).unwrap();
    let mock = MockDomains::new(2);
    let step =
        |ctx| Llama::load(&ctx, &config, checkpoint.0.path(), DType::BF16, None)?.next_logits(&[3, 14, 15]);
    assert!(mock.run(step).unwrap().into_iter().all(|logits| logits.unwrap().len() == VOCAB));

    let (reserved, calls): (Vec<_>, Vec<_>) = mock.calls(0).into_iter().partition(|call| call.preparing);
    // Loading warms up, and ends with a barrier.
    let calls = &calls[calls.iter().position(|call| call.op == Op::Barrier).unwrap()..];
    let summary = |call: &RecordedCall| {
        let ends_block = call.residual.is_some() && call.norm_weight == Some([1, HIDDEN]);
        (call.op, call.weight, call.dtype.zip(call.output_dtype), call.gated, ends_block)
    };
    // Rank 0 has three query heads and one KV head of 8 features, 19 MLP features and 27 tokens.
    let (bf16, f32) = (DType::BF16, DType::F32);
    let start =
        [(Op::Barrier, None, None, false, false), (Op::AllReduce, None, Some((bf16, bf16)), false, true)];
    let layer = [
        (Op::PureMatmul, Some([24 + 8 + 8, HIDDEN]), Some((bf16, f32)), false, false),
        (Op::MatmulAllReduce, Some([HIDDEN, 24]), Some((bf16, bf16)), false, true),
        (Op::PureMatmul, Some([2 * 19, HIDDEN]), Some((bf16, bf16)), true, false),
        (Op::MatmulAllReduce, Some([HIDDEN, 19]), Some((bf16, bf16)), false, true),
    ];
    let head = [
        (Op::PureMatmul, Some([27, HIDDEN]), Some((bf16, f32)), false, false),
        (Op::AllGatherColumns, None, Some((f32, f32)), false, false),
    ];
    assert_eq!(
        Vec::from_iter(calls.iter().map(summary)),
        [&start[..], &layer.repeat(LAYERS), &head].concat()
    );
    // Of the last layer's results, only the last token's are needed.
    assert!(calls.iter().filter_map(|call| call.residual).eq([3, 3, 3, 1, 1].map(|rows| [rows, HIDDEN])));
    assert!(reserved.iter().map(|call| call.op).eq(calls[1..].iter().map(|call| call.op)));
}
