//! The gradients of the two projections. That of the attention between them is the engine's.

use super::Attention;
use crate::layers::Gradients;
use crate::layers::check::{Expect, check_count, check_disjoint, parameters, shape};
use crate::layers::gradients::{ChunkPosition, Transposed};
use crate::layers::kernels::{GemmInputs, LocalKernels};
use crate::{DType, Op, Result, TensorView, TensorViewMut};

impl Attention<'_> {
    /// From the gradient of the layer's output, those of this rank's `context` and of the output projection's
    /// parameters. It does not communicate.
    pub fn output_backward<'t>(
        &self,
        context: impl Into<TensorView<'t>>,
        grad_output: impl Into<TensorView<'t>>,
        grad_context: impl Into<TensorViewMut<'t>>,
        mut gradients: Gradients,
    ) -> Result<()> {
        let (ctx, linear) = (&self.ctx, &self.output);
        let (context, grad_output, grad_context) = (context.into(), grad_output.into(), grad_context.into());
        let run = || {
            let mut gradients = gradients.flattened(linear, self.head_dim_of_parameters())?;
            let (expect, rows) = (Expect::like(ctx, "the context", context)?, context.rows());
            expect.float_linear("the output projection", linear, self.own.query_features().len())?;
            expect.operand("the context", context, [rows, linear.k()])?;
            expect.operand("the output gradient", grad_output, [rows, linear.n()])?;
            expect.operand("the context gradient", grad_context.view(), shape(context))?;
            gradients.check(expect, "the output projection", linear)?;
            let read = parameters(linear).chain([context, grad_output]);
            check_disjoint(gradients.views().chain([grad_context.view()]), read)?;
            let mut scratch = ctx.scratch(gradients.scratch(context.dtype(), rows, false))?;
            ctx.pure_matmul(grad_output, &Transposed::one(ctx, linear)?.linear(0), grad_context)?;
            let (kernels, position) = (&mut LocalKernels::On(ctx), ChunkPosition::only(rows));
            gradients.add(kernels, &mut scratch.pieces(), context, grad_output, linear, position)?;
            ctx.count_gemm(Op::PureMatmul, [rows, linear.k(), linear.n()]);
            Ok(())
        };
        run().map_err(|error| ctx.with_op_and_rank("output_backward", error))
    }

    /// Collective: from the gradient of this rank's packed QKV, those of the layer's `input` and of the
    /// parameters of each linear of the QKV projection.
    ///
    /// A KV head that several ranks hold gets the sum of their gradients on each of them.
    pub fn qkv_backward<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        grad_qkv: impl Into<TensorView<'t>>,
        grad_input: impl Into<TensorViewMut<'t>>,
        gradients: &mut [Gradients],
    ) -> Result<()> {
        let (ctx, input, grad_qkv, grad_input) =
            (&self.ctx, input.into(), grad_qkv.into(), grad_input.into());
        let (dtype, [rows, hidden], shared) = (input.dtype(), shape(input), self.shares_kv_heads());
        let rows_if = |needed: bool| if needed { rows } else { 0 };
        let tensors = [
            (DType::F32, rows_if(self.given_linears > 1), hidden),
            (DType::F32, rows_if(shared), 2 * self.whole.kv_features().len()),
            (dtype, rows_if(shared), grad_qkv.cols()),
        ];
        let head_dim = self.head_dim_of_parameters();
        let mut prepare = || {
            let expect = self.check_qkv(input)?;
            expect.operand("the QKV gradient", grad_qkv, [rows, self.own.packed_features()])?;
            expect.operand("the input gradient", grad_input.view(), shape(input))?;
            check_count(self.given_linears, "parameter gradients", gradients.len())?;
            for (index, ((linear, _), gradients)) in self.projections().zip(&mut *gradients).enumerate() {
                expect.float_linear(format_args!("QKV linear {index}"), linear, hidden)?;
                let gradients = gradients.flattened(linear, head_dim)?;
                gradients.check(expect, format_args!("QKV linear {index}"), linear)?;
            }
            let read = self.projections().flat_map(|(linear, _)| parameters(linear)).chain([input, grad_qkv]);
            check_disjoint(gradients.iter().flat_map(Gradients::views).chain([grad_input.view()]), read)?;
            let of_gradients = gradients.iter().flat_map(|gradients| gradients.scratch(dtype, rows, false));
            ctx.scratch(tensors.into_iter().chain(of_gradients))
        };
        let mut scratch = prepare().map_err(|error| self.refuse_arguments(error))?;
        let mut pieces = scratch.pieces();
        let [sum, all_kv, summed] = tensors.map(|tensor| pieces.take(tensor));
        self.input_gradient(grad_qkv, sum?, grad_input)?;
        let grad_qkv = if shared { self.sum_shared_heads(grad_qkv, all_kv?, summed?)? } else { grad_qkv };
        let (kernels, position) = (&mut LocalKernels::On(ctx), ChunkPosition::only(rows));
        for ((linear, columns), gradients) in self.projections().zip(gradients) {
            let mut gradients = gradients.flattened(linear, head_dim)?;
            gradients.add(kernels, &mut pieces, input, grad_qkv.slice_cols(columns)?, linear, position)?;
        }
        ctx.count_gemm(Op::PureMatmul, [rows, hidden, grad_qkv.cols()]);
        Ok(())
    }

    /// On a mesh, the parameters have dimensions of their own for the heads and for a head's features.
    fn head_dim_of_parameters(&self) -> Option<usize> {
        self.mesh.as_ref().map(|_| self.own.dim())
    }

    /// Whether the query heads of any KV head lie on more than one rank.
    fn shares_kv_heads(&self) -> bool {
        let held = (0..self.ctx.size()).map(|rank| self.whole.shard(self.ctx.size(), rank).kv().len());
        held.sum::<usize>() > self.whole.kv().len()
    }

    fn input_gradient(
        &self,
        grad_qkv: TensorView,
        mut sum: TensorViewMut,
        grad_input: TensorViewMut,
    ) -> Result<()> {
        let (ctx, mut kernels) = (&self.ctx, LocalKernels::On(&self.ctx));
        if let [Some(packed), None, None] = &self.qkv {
            let back = Transposed::one(ctx, packed).map_err(|error| self.refuse_arguments(error))?;
            return ctx.matmul_all_reduce(grad_qkv, &back.linear(0).uneven(true), grad_input);
        }
        let partial = self.projections().enumerate().try_for_each(|(index, (linear, columns))| {
            let back = Transposed::one(ctx, linear)?;
            let gemm = GemmInputs::of_linear(grad_qkv.slice_cols(columns)?, &back.linear(0));
            kernels.gemm(GemmInputs { accumulate: index > 0, ..gemm }, sum.reborrow())
        });
        partial.map_err(|error| self.refuse(error))?;
        ctx.all_reduce_in_place(&mut sum)?;
        ctx.count_gemm(Op::MatmulAllReduce, [grad_qkv.rows(), grad_qkv.cols(), sum.view().cols()]);
        kernels.copy(sum.view(), grad_input)
    }

    /// `grad_qkv` with each KV head's gradient summed over the ranks, by way of `all`: every head's K and V in f32.
    fn sum_shared_heads<'s>(
        &self,
        grad_qkv: TensorView,
        mut all: TensorViewMut,
        mut summed: TensorViewMut<'s>,
    ) -> Result<TensorView<'s>> {
        let (mut kernels, queries, kv) =
            (LocalKernels::On(&self.ctx), self.own.query_features().len(), self.own.kv_features());
        let every = self.whole.kv_features();
        // The columns of the keys, and of the values: in packed QKV, and in `all`.
        let places = [0, 1].map(|index| {
            let (packed, place) = (queries + index * kv.len(), kv.start - every.start + index * every.len());
            (packed..packed + kv.len(), place..place + kv.len())
        });
        let spread = kernels.zero(all.reborrow()).and_then(|()| {
            places.iter().cloned().try_for_each(|(packed, place)| {
                kernels.copy(grad_qkv.slice_cols(packed)?, all.reborrow().slice_cols(place)?)
            })
        });
        spread.map_err(|error| self.refuse(error))?;
        self.ctx.all_reduce_in_place(&mut all)?;
        kernels.copy(grad_qkv.slice_cols(0..queries)?, summed.reborrow().slice_cols(0..queries)?)?;
        for (packed, place) in places {
            kernels.copy(all.view().slice_cols(place)?, summed.reborrow().slice_cols(packed)?)?;
        }
        Ok(summed.into_view())
    }
}
