//! Batches of small products. None of these is collective, and their FLOPs count under `pure_matmul`.

use std::ops::Range;

use super::Heads;
use super::check::{Expect, check_disjoint, shape};
use super::kernels::{Kernels, Product, Windows};
use crate::{Activation, Context, Error, Op, Result, TensorView, TensorViewMut};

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
    let (a, b, output) = (a.into(), b.into(), output.into());
    let run = || {
        let (expect, m, k, n) = (Expect::like(ctx, a), rows_of_each("a", a, count)?, a.cols(), b.cols());
        expect.operand("a", a, shape(a))?;
        expect.operand("b", b, [count.saturating_mul(k), n])?;
        expect.or_f32(output.view()).operand("the output", output.view(), [a.rows(), n])?;
        check_local(ctx, [a, b], output.view())?;
        let product = Product { scale: checked_scale(scale)?, ..Product::new(a, b) };
        let windows = [[m, k], [k, n], [m, n]].map(|extents| Windows::stacked(0, extents));
        Kernels::On(ctx).multiply_windows(product, output, count, windows)?;
        ctx.count_product(Op::PureMatmul, [a.rows(), k, n]);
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
    let (qkv, mut scores) = (qkv.into(), scores.into());
    let mut run = || {
        let (expect, packed) = (Expect::like(ctx, qkv), Packed::new(ctx, heads, batch, qkv)?);
        expect.or_f32(scores.view()).operand("the scores", scores.view(), packed.shape_for(scores.view()))?;
        check_local(ctx, [qkv, qkv], scores.view())?;
        let scale = checked_scale(scale)?;
        for (tile, rows) in packed.whole_sequences() {
            packed.scores(ctx, &tile, scale, scores.reborrow().slice_rows(rows)?)?;
        }
        packed.count_one_product(ctx);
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
        let (expect, packed) = (Expect::like(ctx, qkv), Packed::new(ctx, heads, batch, qkv)?);
        expect.operand("the probabilities", probabilities, packed.shape_for(probabilities))?;
        let expected = [qkv.rows(), heads.query_features().len()];
        expect.or_f32(context.view()).operand("the context", context.view(), expected)?;
        check_local(ctx, [probabilities, qkv], context.view())?;
        for (tile, rows) in packed.whole_sequences() {
            packed.context(ctx, &tile, probabilities.slice_rows(rows)?, context.reborrow())?;
        }
        packed.count_one_product(ctx);
        Ok(())
    };
    run().map_err(|error| ctx.with_op_and_rank("attention_context", error))
}

/// The rows of each of the `count` equal parts of `view`.
pub(super) fn rows_of_each(name: &str, view: TensorView, count: usize) -> Result<usize> {
    if !view.rows().is_multiple_of(count) {
        return Err(Error::invalid(format!(
            "a batch of {count} does not divide the {} rows of {name}",
            view.rows()
        )));
    }
    Ok(view.rows() / count.max(1))
}

pub(super) fn checked_scale(scale: Option<f32>) -> Result<f32> {
    match scale.unwrap_or(1.0) {
        scale if scale.is_finite() => Ok(scale),
        scale => Err(Error::invalid(format!("the scale must be finite, not {scale}"))),
    }
}

fn check_local(ctx: &Context, inputs: [TensorView; 2], output: TensorView) -> Result<()> {
    check_disjoint([output].into_iter(), inputs.into_iter())?;
    ctx.check_products(inputs[0].dtype(), Activation::None)
}

/// Rows of queries, keys and values side by side, in sequences of one length.
pub(super) struct Packed<'a> {
    pub heads: Heads,
    pub qkv: TensorView<'a>,
    pub length: usize,
}

/// Some rows of queries, and the rows of the keys that they see. Its scores are `[H, queries, keys]`.
pub(super) struct Tile {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

/// Query heads whose KV heads are evenly spaced, so that they make one batch.
struct Run {
    first: usize,
    count: usize,
    kv_step: usize,
}

impl<'a> Packed<'a> {
    fn new(ctx: &Context, heads: Heads, batch: usize, qkv: TensorView<'a>) -> Result<Self> {
        Expect::like(ctx, qkv).operand("the packed QKV", qkv, [qkv.rows(), heads.packed_features()])?;
        Ok(Self { heads, qkv, length: rows_of_each("the packed QKV", qkv, batch)? })
    }

    /// The shape that `scores` must have. No rows tell no length, so then any will do.
    fn shape_for(&self, scores: TensorView) -> [usize; 2] {
        let rows = self.qkv.rows();
        [rows * self.heads.query().len(), if rows == 0 { scores.cols() } else { self.length }]
    }

    /// The rows of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.qkv.rows()).step_by(self.length.max(1)).map(|first| first..first + self.length)
    }

    /// Each sequence as one tile, with its rows of the scores.
    fn whole_sequences(&self) -> impl Iterator<Item = (Tile, Range<usize>)> {
        let heads = self.heads.query().len();
        self.sequences().map(move |rows| {
            (Tile { queries: rows.clone(), keys: rows.clone() }, rows.start * heads..rows.end * heads)
        })
    }

    /// The scores' FLOPs and the context's are the same, and a mask changes neither.
    pub fn count_one_product(&self, ctx: &Context) {
        ctx.count_product(Op::PureMatmul, [self.qkv.rows(), self.heads.query_features().len(), self.length]);
    }

    pub fn scores(&self, ctx: &Context, tile: &Tile, scale: f32, mut scores: TensorViewMut) -> Result<()> {
        let product = Product { b_transposed: true, scale, ..Product::new(self.qkv, self.qkv) };
        self.runs().try_for_each(|run| {
            let [queries, keys, out] = self.windows(tile, &run, 0);
            Kernels::On(ctx).multiply_windows(product, scores.reborrow(), run.count, [queries, keys, out])
        })
    }

    /// Writes the tile's rows of `context`, which has a row for each of `qkv`'s.
    pub fn context(
        &self,
        ctx: &Context,
        tile: &Tile,
        weights: TensorView,
        mut context: TensorViewMut,
    ) -> Result<()> {
        let product = Product::new(weights, self.qkv);
        self.runs().try_for_each(|run| {
            let [out, values, weights] = self.windows(tile, &run, self.heads.kv_features().len());
            Kernels::On(ctx).multiply_windows(product, context.reborrow(), run.count, [weights, values, out])
        })
    }

    /// A run's queries, what lies `past_keys` columns after its keys, and its scores.
    fn windows(&self, Tile { queries, keys }: &Tile, run: &Run, past_keys: usize) -> [Windows; 3] {
        let dim = self.heads.dim();
        let kv_start = self.heads.query_features().len() + past_keys + self.heads.kv_of(run.first) * dim;
        [
            Windows {
                start: [queries.start, run.first * dim],
                extents: [queries.len(), dim],
                step: [0, dim],
            },
            Windows {
                start: [keys.start, kv_start],
                extents: [keys.len(), dim],
                step: [0, run.kv_step * dim],
            },
            Windows::stacked(run.first * queries.len(), [queries.len(), keys.len()]),
        ]
    }

    /// All heads if each has a KV head of its own, and otherwise those that share one.
    fn runs(&self) -> impl Iterator<Item = Run> {
        let (query, group) = (self.heads.query(), self.heads.group());
        let (kv_step, span) = if group == 1 { (1, query.end.max(1)) } else { (0, group) };
        (query.start / span..query.end.div_ceil(span)).map(move |index| {
            let heads = query.start.max(index * span)..query.end.min((index + 1) * span);
            Run { first: heads.start - query.start, count: heads.len(), kv_step }
        })
    }
}
