//! The peer kernel's protocol. `scripts/full-check cuda-peer` breaks the kernel in three ways, and names the test that
//! must then fail.

use std::thread;
use std::time::Duration;

use coc_ops::{Context, DType, Op, Reduction, Tensor, TensorView, bf16};

use crate::job::{Job, assert_close, download, upload};
use crate::support::{cuda, growth, in_own_process, on_engine_stream, ranks};

/// The handle that takes the peer kernel. Had the join dropped that, it would pass every test through NCCL.
pub fn forced(ctx: &Context) -> Context {
    assert!(ctx.site().contains("with a peer arena"), "{}", ctx.site());
    ctx.fused()
}

/// A row whose sum over the ranks is `sum_of` the same `call`.
pub fn row_of(ctx: &Context, call: usize, width: usize) -> Tensor {
    let mut row = ctx.zeros(DType::F32, &[1, width]).unwrap();
    let values = Vec::from_iter((0..width).map(|col| ((1 + ctx.rank()) * (1 + call + col)) as f32));
    upload(ctx, &values, row.view_mut()).unwrap();
    row
}

pub fn sum_of(ctx: &Context, call: usize, width: usize) -> Vec<f32> {
    let factor = ctx.size() * (ctx.size() + 1) / 2;
    (0..width).map(|col| (factor * (1 + call + col)) as f32).collect()
}

/// Queues a sum for each of `widths` with no wait between them, each after `before` it, and then checks them all.
pub fn assert_sums(ctx: &Context, widths: impl Iterator<Item = usize>, before: impl Fn(usize)) {
    let mut rows = Vec::from_iter(widths.enumerate().map(|(call, width)| row_of(ctx, call, width)));
    for (call, row) in rows.iter_mut().enumerate() {
        before(call);
        ctx.all_reduce_in_place(row).unwrap();
    }
    for (call, row) in rows.iter().enumerate() {
        assert_eq!(download(ctx, row).unwrap(), sum_of(ctx, call, row.shape()[1]), "call {call}");
    }
}

/// Captures one sum, and replays it on other values, each time with another rank late.
pub fn assert_replays(ctx: &Context) {
    on_engine_stream(ctx, |stream, ctx| {
        let mut row = row_of(ctx, 0, 8);
        let graph = stream.capture(|| ctx.all_reduce_in_place(&mut row)).unwrap();
        for call in [0, 9, 20] {
            ctx.copy(&row_of(ctx, call, 8), &mut row).and_then(|()| ctx.barrier()).unwrap();
            be_late(ctx, call);
            // SAFETY: the row and the context outlive the wait.
            unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
            assert_eq!(download(ctx, &row).unwrap(), sum_of(ctx, call, 8));
        }
    });
}

fn be_late(ctx: &Context, turn: usize) {
    thread::sleep(Duration::from_millis(if turn % ctx.size() == ctx.rank() { 20 } else { 0 }));
}

#[test]
fn negative_zero_and_subnormals_are_data() {
    ranks(2, cuda(), |ctx| {
        // -0 and -2^-130, whose double is -2^-129.
        let mut sum = ctx.zeros(DType::BF16, &[2]).unwrap();
        ctx.copy(TensorView::new(&[0x8000, 0x8008].map(bf16::from_bits), &[2]).unwrap(), &mut sum).unwrap();
        assert_eq!(growth([c"coc_peer_sum"], || forced(&ctx).all_reduce_in_place(&mut sum).unwrap()), [1]);
        assert_eq!(
            Vec::from_iter(ctx.to_vec(&sum).unwrap().into_iter().map(bf16::to_bits)),
            [0x8000, 0x8010]
        );
    });
}

#[test]
fn a_slow_rank_never_sees_an_input_that_was_overwritten_after_the_call() {
    ranks(2, cuda(), |ctx| {
        let [mut input, mut spoilt, mut output] = [(); 3].map(|()| row_of(&ctx, 0, 64));
        upload(&ctx, &[f32::NAN; 64], spoilt.view_mut()).unwrap();
        be_late(&ctx, 1);
        forced(&ctx).all_reduce(&input, &mut output).and_then(|()| ctx.copy(&spoilt, &mut input)).unwrap();
        assert_eq!(download(&ctx, &output).unwrap(), sum_of(&ctx, 0, 64));
    });
}

#[test]
fn each_replay_of_a_graph_is_a_new_round() {
    ranks(2, cuda(), |ctx| assert_replays(&forced(&ctx)));
}

#[test]
fn a_rank_that_runs_ahead_overwrites_nothing_that_a_peer_has_yet_to_read() {
    in_own_process(&[], || {
        ranks(2, cuda().timeout(Duration::from_secs(20)), |ctx| {
            assert_sums(&forced(&ctx), [8; 100].into_iter(), |_| {});
        });
    });
}

/// A channel's tag passes 2^32 in its seventeenth round, where it equals what a new arena holds. Each call here also
/// takes channels that no earlier one used, and the small calls at the end precede one that finds old words.
#[test]
fn tags_wrap_and_old_words_are_never_taken_for_new_ones() {
    ranks(2, cuda(), |ctx| {
        let widths = (1..=20).map(|call| 128 * call).chain([4; 5]).chain([2560; 2]);
        assert_sums(&forced(&ctx), widths, |call| be_late(&ctx, call));
    });
}

#[test]
fn a_decode_call_is_a_matmul_and_one_launch_in_a_graph_too() {
    let job = Job { normed: true, ..Job::new(Op::MatmulAllReduce, 2) };
    let expected = job.expected(2, 1);
    let names = [c"cublasLtMatmul", c"cuLaunchKernel", c"coc_peer_sum", c"ncclAllReduce", c"ncclAllGather"];
    for &reduction in Reduction::ALL {
        ranks(2, cuda().reduction(reduction), |ctx| {
            on_engine_stream(&forced(&ctx), |stream, ctx| {
                let (mut operands, mut row) = (job.on(ctx), row_of(ctx, 0, 8));
                operands.reserve(ctx, 64).unwrap();
                let mut graphs = Vec::new();
                let capture = || graphs.push(stream.capture(|| operands.run(ctx)).unwrap());
                assert_eq!(growth(names, capture), [1, 1, 1, 0, 0]);
                // SAFETY: the operands and the context outlive the wait.
                unsafe { graphs[0].launch() }.and_then(|()| stream.synchronize()).unwrap();
                assert_close(&operands.results(ctx).unwrap(), &expected[ctx.rank()][0], job);

                assert_eq!(growth(names, || operands.run(ctx).unwrap()), [1, 1, 1, 0, 0]);
                assert_eq!(growth(names, || ctx.all_reduce_in_place(&mut row).unwrap()), [0, 1, 1, 0, 0]);
                let capture = || graphs.push(stream.capture(|| ctx.all_reduce_in_place(&mut row)).unwrap());
                assert_eq!(growth(names, capture), [0, 1, 1, 0, 0]);
                ctx.synchronize().unwrap();
            });
        });
    }
}

#[test]
fn a_reservation_picks_it_for_few_rows_and_a_call_then_creates_nothing() {
    let job = Job { normed: true, ..Job::new(Op::MatmulAllReduce, 3) };
    let expected = job.expected(4, 1);
    ranks(4, cuda(), |ctx| {
        let mut operands = job.on(&ctx);
        operands.reserve(&ctx, 16).unwrap();
        let names = [c"coc_peer_sum", c"ncclAllReduce", c"cuMemAlloc_v2"];
        assert_eq!(growth(names, || operands.run(&ctx).unwrap()), [1, 0, 0]);
        assert_close(&operands.results(&ctx).unwrap(), &expected[ctx.rank()][0], job);
    });
}
