//! Attention whose ranks each own some of the heads.

mod backward;
mod on_mesh;

use std::ops::Range;

use coc_core::require;

use super::batched::{PackedQkv, QueryTile, check_scale, rows_of_each};
use super::check::{Expect, check_disjoint, is_quantised, parameters};
use super::kernels::LocalKernels;
use super::{Heads, Mesh};
use crate::{Context, DType, Error, Linear, Op, Result, TensorView, TensorViewMut};

/// Queries are taken in tiles whose f32 scores have about this size, so that memory grows with S, not S^2.
const TILE_BYTES: usize = 16 << 20;
/// A tile of fewer queries would spend its time reading the keys.
const MIN_TILE_QUERIES: usize = 64;

/// Head-parallel self-attention: the QKV projection, attention on this rank's heads, and the output
/// projection through [`Context::matmul_all_reduce`]. It only borrows its weights, and allocates nothing.
///
/// Input and output are `[batch, S, hidden]`, and the same on all ranks.
#[derive(Clone, Debug)]
pub struct Attention<'a> {
    ctx: Context,
    whole: Heads,
    own: Heads,
    qkv: [Option<Linear<'a>>; 3],
    given_linears: usize,
    output: Linear<'a>,
    scale: f32,
    causal: bool,
    /// The mesh and its axis for the heads, if the weights were sharded tensors.
    mesh: Option<(Mesh, usize)>,
}

impl<'a> Attention<'a> {
    /// A layer with all these `heads`, of which this rank owns `heads.shard(ctx.size(), ctx.rank())`.
    ///
    /// `qkv` is one linear that gives the share's packed Q, K and V, or three that give one each. `output`
    /// takes the share's query features, and has the whole bias. The calls check them.
    pub fn new(ctx: &Context, heads: Heads, qkv: &[Linear<'a>], output: &Linear<'a>) -> Self {
        // Quantised shards of one size may still differ in their groups.
        let is_marked = is_quantised(output) && output.options().uneven;
        let uneven = is_marked || !heads.query().len().is_multiple_of(ctx.size());
        Self {
            ctx: ctx.clone(),
            whole: heads,
            own: heads.shard(ctx.size(), ctx.rank()),
            qkv: [0, 1, 2].map(|index| qkv.get(index).copied()),
            given_linears: qkv.len(),
            output: output.uneven(uneven),
            scale: coc_cpu_backend::in_default_float_mode(|| (heads.dim() as f64).sqrt().recip() as f32),
            causal: false,
            mesh: None,
        }
    }

    /// Multiplies the scores, in f32. It is `1 / sqrt(dim)` by default.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Lets each position see only itself and those before it. It is off by default.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// This rank's share of the heads.
    pub fn heads(&self) -> Heads {
        self.own
    }

    /// Collective: attention within each of the `batch` sequences of `input`.
    pub fn forward<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        batch: usize,
        output: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        let input = input.into();
        let length = rows_of_each("the input", input, batch);
        let length = length.and_then(|length| check_scale(self.scale).map(|()| length));
        let Self { whole, scale, causal, .. } = self;
        let description =
            format_args!("of {batch} sequences with {whole:?}, scale {scale} and causal {causal}");
        let length = self.ctx.sync_layer("attention", description, length)?;
        self.forward_with(input, output.into(), |qkv, context| {
            self.attend(&PackedQkv { ctx: &self.ctx, heads: self.own, qkv: qkv.view(), length }, context)
        })
    }

    /// Collective: the two projections around the engine's own attention `kernel`.
    ///
    /// `kernel` gets this rank's packed QKV `[M, heads.packed_features()]`, which it may change, and must
    /// fill the context `[M, heads.query_features()]`. It may call the context. On a device, make the layer
    /// on a handle from [`Context::on_stream`], and queue the kernel on that stream. An error from `kernel`
    /// is a refusal of the call.
    pub fn forward_with<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        output: impl Into<TensorViewMut<'t>>,
        kernel: impl FnOnce(TensorViewMut<'_>, TensorViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let (ctx, input, output) = (&self.ctx, input.into(), output.into());
        let between = [self.own.packed_features(), self.own.query_features().len()];
        let between = between.map(|cols| (input.dtype(), input.rows(), cols));
        let prepare = || {
            let expect = self.check_qkv(input)?;
            expect.linear("the output projection", &self.output, self.own.query_features().len())?;
            expect.operand("the output", output.view(), [input.rows(), self.output.n()])?;
            let linears = self.projections().map(|(linear, _)| linear).chain([&self.output]);
            check_disjoint([output.view()], linears.flat_map(parameters).chain([input]))?;
            ctx.scratch(between)
        };
        let mut scratch = prepare().map_err(|error| self.refuse_arguments(error))?;
        let mut pieces = scratch.pieces();
        let attend = || {
            let (mut qkv, mut context) = (pieces.take(between[0])?, pieces.take(between[1])?);
            for (linear, columns) in self.projections() {
                ctx.pure_matmul(input, linear, qkv.reborrow().slice_cols(columns)?)?;
            }
            // After a panic in the engine's kernel, the peers would wait in vain for this rank's all-reduce.
            let abort_on_unwind = scopeguard::guard((), |()| ctx.abort("the attention kernel panicked"));
            let attended = kernel(qkv, context.reborrow());
            std::mem::forget(abort_on_unwind);
            attended.map(|()| context)
        };
        let context = attend().map_err(|error| self.refuse(error))?;
        ctx.matmul_all_reduce(&context, &self.output, output)
    }

    /// Refuses what the checks found. `Unsupported` keeps its kind, since all ranks find it.
    fn refuse_arguments(&self, reason: Error) -> Error {
        self.ctx.refuse_keeping_kind(Op::MatmulAllReduce, reason.context("attention"))
    }

    /// Refuses after a later failure, which may be this rank's alone whatever its kind.
    fn refuse(&self, reason: Error) -> Error {
        self.ctx.refuse(Op::MatmulAllReduce, reason.context("attention"))
    }

    /// The linears of the QKV projection, each with its columns of packed QKV.
    fn projections(&self) -> impl Iterator<Item = (&Linear<'a>, Range<usize>)> + Clone {
        self.qkv.iter().flatten().scan(0, |start, linear| {
            *start += linear.n();
            Some((linear, *start - linear.n()..*start))
        })
    }

    /// Also returns what the call's other operands must share with `input`.
    fn check_qkv(&self, input: TensorView) -> Result<Expect<'_>> {
        let (query, kv) = (self.own.query_features().len(), self.own.kv_features().len());
        let expected: &[_] = match self.given_linears {
            1 => &[("QKV", self.own.packed_features())],
            3 => &[("Q", query), ("K", kv), ("V", kv)],
            count => return Err(Error::invalid(format!("the QKV projection is 1 linear or 3, not {count}"))),
        };
        let expect = Expect::like(&self.ctx, "the input", input)?;
        for ((linear, _), &(name, features)) in self.projections().zip(expected) {
            expect.linear(format_args!("the {name} projection"), linear, input.cols())?;
            require!(
                linear.n() == features,
                "the {name} projection gives {} features, but this rank's query heads {:?} and KV heads {:?} \
                     need {features}",
                linear.n(),
                self.own.query(),
                self.own.kv()
            )?;
        }
        Ok(expect)
    }

    /// The built-in kernel. Under a causal mask, a tile leaves out the keys after its last query.
    fn attend(&self, packed: &PackedQkv, mut context: TensorViewMut) -> Result<()> {
        let (ctx, heads, length) = (&self.ctx, self.own.query().len(), packed.length);
        let max_queries = (TILE_BYTES / (4 * heads * length).max(1)).max(MIN_TILE_QUERIES);
        let dtypes = [DType::F32, packed.qkv.dtype()];
        // The scratch's size must not fall as the length grows, or a warm call could allocate.
        let elements = (heads * length)
            .saturating_mul(length)
            .min((TILE_BYTES / 4).max(heads * length * MIN_TILE_QUERIES));
        let mut scratch = ctx.scratch(dtypes.map(|dtype| (dtype, 1, elements)))?;
        for rows in packed.sequences() {
            for first in rows.clone().step_by(max_queries) {
                let queries = first..rows.end.min(first + max_queries);
                let keys = rows.start..if self.causal { queries.end } else { rows.end };
                let mut pieces = scratch.pieces();
                let [scores, weights] =
                    dtypes.map(|dtype| pieces.take((dtype, heads * queries.len(), keys.len())));
                let tile = QueryTile { queries, keys };
                let (mut scores, mut weights) = (scores?, weights?);
                packed.scores(&tile, self.scale, scores.reborrow())?;
                let mask = self.causal.then_some(tile.queries.len());
                LocalKernels::On(ctx).softmax(scores.view(), mask, weights.reborrow())?;
                packed.context(&tile, weights.view(), context.reborrow())?;
            }
        }
        (0..2).for_each(|_| packed.count_one_gemm());
        Ok(())
    }
}
