//! Batches of small GEMMs. None of these is collective, and their FLOPs count under `pure_matmul`.

use std::ops::Range;

use coc_core::require;

use super::Heads;
use super::check::{Expect, check_disjoint};
use super::kernels::{GemmInputs, LocalKernels, Windows};
use crate::{Activation, Context, Op, Result, TensorView, TensorViewMut};

/// `output [count, M, N] = scale * a [count, M, K] x b [count, K, N]`. Of `[B, H, M, K]`, `count` is B H.
///
/// `output` has the inputs' dtype or f32. The scale, which may be 0 or negative, applies to the f32
/// product, before it is rounded.
pub fn batched_matmul<'a>(
    ctx: &Context,
    count: usize,
    a: impl Into<TensorView<'a>>,
    b: impl Into<TensorView<'a>>,
    scale: Option<f32>,
    output: impl Into<TensorViewMut<'a>>,
) -> Result<()> {
    let (a, b, scale, output) = (a.into(), b.into(), scale.unwrap_or(1.0), output.into());
    let run = || {
        let (m, k, n) = (rows_of_each("a", a, count)?, a.cols(), b.cols());
        let expect = Expect::like(ctx, "a", a)?;
        expect.operand("b", b, [count.saturating_mul(k), n])?;
        expect.result("the output", output.view(), [a.rows(), n])?;
        check_local(ctx, [a, b], output.view())?;
        check_scale(scale)?;
        let gemm = GemmInputs { scale, ..GemmInputs::new(a, b) };
        let windows = [[m, k], [k, n], [m, n]].map(|extents| Windows::stacked(0, extents));
        LocalKernels::On(ctx).batched_gemm(gemm, output, count, windows)?;
        ctx.count_gemm(Op::PureMatmul, [a.rows(), k, n]);
        Ok(())
    };
    run().map_err(|error| ctx.with_op_and_rank("batched_matmul", error))
}

/// `scores [batch, H, S, S] = scale * Q K^T` for each of the H query `heads`, read in place from `qkv`:
/// `[batch, S, heads.packed_features()]`. Dtype and scale are as in [`batched_matmul`].
pub fn attention_scores<'a>(
    ctx: &Context,
    heads: Heads,
    batch: usize,
    qkv: impl Into<TensorView<'a>>,
    scale: Option<f32>,
    scores: impl Into<TensorViewMut<'a>>,
) -> Result<()> {
    let (qkv, scale, mut scores) = (qkv.into(), scale.unwrap_or(1.0), scores.into());
    let mut run = || {
        let expect = Expect::like(ctx, "the packed QKV", qkv)?;
        let packed = PackedQkv::new(expect, heads, batch, qkv)?;
        expect.result("the scores", scores.view(), packed.shape_for(scores.view()))?;
        check_local(ctx, [qkv, qkv], scores.view())?;
        check_scale(scale)?;
        for (tile, rows) in packed.whole_sequences() {
            packed.scores(&tile, scale, scores.reborrow().slice_rows(rows)?)?;
        }
        packed.count_one_gemm();
        Ok(())
    };
    run().map_err(|error| ctx.with_op_and_rank("attention_scores", error))
}

/// `context [batch, S, H * dim]` = `probabilities [batch, H, S, S]` times each head's values, read in
/// place from `qkv` as in [`attention_scores`]. The heads end side by side, ready for the output projection.
pub fn attention_context<'a>(
    ctx: &Context,
    heads: Heads,
    batch: usize,
    probabilities: impl Into<TensorView<'a>>,
    qkv: impl Into<TensorView<'a>>,
    context: impl Into<TensorViewMut<'a>>,
) -> Result<()> {
    let (probabilities, qkv, mut context) = (probabilities.into(), qkv.into(), context.into());
    let mut run = || {
        let expect = Expect::like(ctx, "the packed QKV", qkv)?;
        let packed = PackedQkv::new(expect, heads, batch, qkv)?;
        expect.operand("the probabilities", probabilities, packed.shape_for(probabilities))?;
        let expected = [qkv.rows(), heads.query_features().len()];
        expect.result("the context", context.view(), expected)?;
        check_local(ctx, [probabilities, qkv], context.view())?;
        for (tile, rows) in packed.whole_sequences() {
            packed.context(&tile, probabilities.slice_rows(rows)?, context.reborrow())?;
        }
        packed.count_one_gemm();
        Ok(())
    };
    run().map_err(|error| ctx.with_op_and_rank("attention_context", error))
}

/// The rows of each of the `count` equal parts of `view`.
pub(super) fn rows_of_each(name: &str, view: TensorView, count: usize) -> Result<usize> {
    let rows = view.rows();
    require!(rows.is_multiple_of(count), "a batch of {count} does not divide the {rows} rows of {name}")?;
    Ok(rows / count.max(1))
}

pub(super) fn check_scale(scale: f32) -> Result<()> {
    require!(scale.is_finite(), "the scale must be finite, not {scale}")
}

fn check_local(ctx: &Context, inputs: [TensorView; 2], output: TensorView) -> Result<()> {
    check_disjoint([output], inputs.into_iter())?;
    ctx.check_gemm(inputs[0].dtype(), Activation::None)
}

/// Rows of queries, keys and values side by side, in sequences of one length.
pub(super) struct PackedQkv<'a> {
    pub ctx: &'a Context,
    pub heads: Heads,
    pub qkv: TensorView<'a>,
    pub length: usize,
}

/// Some rows of queries, and the rows of the keys that they see. Its scores are `[H, queries, keys]`.
pub(super) struct QueryTile {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl<'a> PackedQkv<'a> {
    fn new(expect: Expect<'a>, heads: Heads, batch: usize, qkv: TensorView<'a>) -> Result<Self> {
        expect.operand("the packed QKV", qkv, [qkv.rows(), heads.packed_features()])?;
        Ok(Self { ctx: expect.ctx, heads, qkv, length: rows_of_each("the packed QKV", qkv, batch)? })
    }

    /// The shape that `scores` must have. An empty `qkv` shows no length, so any width will do then.
    fn shape_for(&self, scores: TensorView) -> [usize; 2] {
        let rows = self.qkv.rows();
        [rows * self.heads.query().len(), if rows == 0 { scores.cols() } else { self.length }]
    }

    /// The rows of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.qkv.rows()).step_by(self.length.max(1)).map(|first| first..first + self.length)
    }

    /// Each sequence as one tile, with its rows of the scores.
    fn whole_sequences(&self) -> impl Iterator<Item = (QueryTile, Range<usize>)> {
        let heads = self.heads.query().len();
        self.sequences().map(move |rows| {
            (QueryTile { queries: rows.clone(), keys: rows.clone() }, rows.start * heads..rows.end * heads)
        })
    }

    /// The scores' FLOPs and the context's are the same, and a mask changes neither.
    pub fn count_one_gemm(&self) {
        let extents = [self.qkv.rows(), self.heads.query_features().len(), self.length];
        self.ctx.count_gemm(Op::PureMatmul, extents);
    }

    pub fn scores(&self, tile: &QueryTile, scale: f32, mut scores: TensorViewMut) -> Result<()> {
        let gemm = GemmInputs { b_transposed: true, scale, ..GemmInputs::new(self.qkv, self.qkv) };
        self.batches(tile, 0).try_for_each(|(count, [queries, keys, out])| {
            LocalKernels::On(self.ctx).batched_gemm(gemm, scores.reborrow(), count, [queries, keys, out])
        })
    }

    /// Writes the tile's rows of `context`, which has a row for each of `qkv`'s.
    pub fn context(&self, tile: &QueryTile, weights: TensorView, mut context: TensorViewMut) -> Result<()> {
        let gemm = GemmInputs::new(weights, self.qkv);
        self.batches(tile, self.heads.kv_features().len()).try_for_each(|(count, [out, values, weights])| {
            LocalKernels::On(self.ctx).batched_gemm(gemm, context.reborrow(), count, [weights, values, out])
        })
    }

    /// The query heads as batches whose KV heads are evenly spaced: one of all heads if each has a KV head of
    /// its own, and otherwise one for each KV head.
    ///
    /// A batch is its number of heads, and windows on their queries, on what lies `past_keys` columns after
    /// their keys, and on their scores.
    fn batches(&self, tile: &QueryTile, past_keys: usize) -> impl Iterator<Item = (usize, [Windows; 3])> {
        let (QueryTile { queries, keys }, query, dim) = (tile, self.heads.query(), self.heads.dim());
        let (kv_step, span) =
            if self.heads.group == 1 { (1, query.end.max(1)) } else { (0, self.heads.group) };
        let of_heads = move |rows: &Range<usize>, col, step| Windows {
            start: [rows.start, col],
            extents: [rows.len(), dim],
            step: [0, step * dim],
        };
        (query.start / span..query.end.div_ceil(span)).map(move |index| {
            let heads = query.start.max(index * span)..query.end.min((index + 1) * span);
            let first = heads.start - query.start;
            let kv_start = self.heads.query_features().len() + past_keys + self.heads.kv_of(first) * dim;
            let scores = Windows::stacked(first * queries.len(), [queries.len(), keys.len()]);
            (heads.len(), [of_heads(queries, first * dim, 1), of_heads(keys, kv_start, kv_step), scores])
        })
    }
}
