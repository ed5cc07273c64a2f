//! The two linears that enclose a tensor-parallel block whose ranks each hold a part of the sequence.

use std::ops::Range;

use coc_core::limits::MAX_RANKS;
use coc_core::{Epilogue, require};

use super::check::{Expect, check_count, check_disjoint, epilogue_of, is_quantised, parameters, shape};
use super::gradients::{ChunkPosition, Gradients, Transposed};
use super::kernels::{GemmInputs, LocalKernels, reshaped, reshaped_mut};
use crate::{Context, DType, Error, Linear, Op, Result, TensorView, TensorViewMut, row_block};

/// Sequence-parallel linears on a context. It only borrows: making one for each call costs nothing.
///
/// Activations are `[sequence, batch.., features]`, flattened into M rows, and the ranks divide the
/// sequence as [`row_block`] does. **The sequence must be the first dimension.** Weight shards may
/// differ in size between ranks. For the unfused form, pass a handle from [`Context::unfused`].
#[derive(Clone, Copy, Debug)]
pub struct SequenceParallel<'c> {
    ctx: &'c Context,
    batch: usize,
    uneven: bool,
}

impl<'c> SequenceParallel<'c> {
    /// For activations with one row at each position of the sequence.
    pub fn new(ctx: &'c Context) -> Self {
        Self { ctx, batch: 1, uneven: true }
    }

    /// The rows at each position: the product of the dimensions between the sequence and the features.
    ///
    /// It matters only where the ranks do not divide the sequence evenly. Then each rank has whole
    /// positions, and its block must have no gaps between rows.
    #[must_use]
    pub fn batch(self, rows: usize) -> Self {
        Self { batch: rows, ..self }
    }

    /// Promises that the weight shards have one size on all ranks, which a vendor's fused kernel may need.
    #[must_use]
    pub fn equal_shards(self, equal: bool) -> Self {
        Self { uneven: !equal, ..self }
    }

    /// Gathers the ranks' `input` once, and applies each of `linears` to it: `outputs[i]` is `[M, N_i]`.
    ///
    /// If any is quantised, each gathers for itself, since it may quantise the input in its own way.
    pub fn leading<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linears: &[Linear],
        outputs: &mut [TensorViewMut],
    ) -> Result<()> {
        let (ctx, input) = (self.ctx, input.into());
        let rows = outputs.first().map_or(0, |output| output.view().rows());
        let check = || {
            let expect = Expect::like(ctx, "the input", input)?;
            require!(!linears.is_empty(), "a leading layer needs at least one linear")?;
            check_count(linears.len(), "outputs", outputs.len())?;
            outputs.iter().try_for_each(|output| input.check_divided_dimension(&output.view()))?;
            self.check_block(expect, "the input", input, [rows, input.cols()])?;
            for (index, (linear, output)) in linears.iter().zip(&*outputs).enumerate() {
                expect.linear(format_args!("linear {index}"), linear, input.cols())?;
                expect.operand(format_args!("output {index}"), output.view(), [rows, linear.n()])?;
            }
            let read = linears.iter().flat_map(parameters).chain([input]);
            check_disjoint(outputs.iter().map(TensorViewMut::view), read)
        };
        let plain = linears.iter().any(is_quantised) || (linears.len() == 1 && self.rows_per_unit(rows) == 1);
        let op = if plain { Op::AllGatherMatmul } else { Op::AllGatherWith };
        check().map_err(|error| ctx.refuse_keeping_kind(op, error))?;
        if plain {
            return linears.iter().zip(outputs).try_for_each(|(linear, output)| {
                let linear = linear.uneven(self.uneven);
                match self.rows_per_unit(rows) {
                    1 => ctx.all_gather_matmul(input, &linear, output),
                    _ => ctx
                        .with_counts(&self.counts(rows)[..ctx.size()])
                        .all_gather_matmul(input, &linear, output),
                }
            });
        }
        self.gather(input, rows, |kernels, range, chunk, _| {
            for (linear, output) in linears.iter().zip(&mut *outputs) {
                let output = output.reborrow().slice_rows(range.clone())?;
                kernels.gemm(GemmInputs::of_linear(chunk, linear), output)?;
            }
            Ok(())
        })?;
        self.count(Op::AllGatherMatmul, rows, linears);
        Ok(())
    }

    /// From the gradients of [`leading`](Self::leading)'s outputs, those of its `input` and of each
    /// linear's parameters. It gathers the input again, so only this rank's block need be kept.
    pub fn leading_backward<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linears: &[Linear],
        grad_outputs: &[TensorView],
        grad_input: impl Into<TensorViewMut<'a>>,
        gradients: &mut [Gradients],
    ) -> Result<()> {
        let (input, grad_input) = (input.into(), grad_input.into());
        let (ctx, rows) = (self.ctx, grad_outputs.first().map_or(0, TensorView::rows));
        let input_gradient = grad_input.view();
        let prepare = || {
            let expect = Expect::like(ctx, "the input", input)?;
            require!(!linears.is_empty(), "a leading layer needs at least one linear")?;
            check_count(linears.len(), "output gradients", grad_outputs.len())?;
            check_count(linears.len(), "parameter gradients", gradients.len())?;
            for block in [input, input_gradient] {
                grad_outputs.iter().try_for_each(|all| block.check_divided_dimension(all))?;
            }
            self.check_block(expect, "the input", input, [rows, input.cols()])?;
            self.check_block(expect, "the input gradient", input_gradient, [rows, input.cols()])?;
            for (index, (linear, &grad)) in linears.iter().zip(grad_outputs).enumerate() {
                expect.float_linear(format_args!("linear {index}"), linear, input.cols())?;
                expect.operand(format_args!("output gradient {index}"), grad, [rows, linear.n()])?;
                gradients[index].check(expect, format_args!("linear {index}"), linear)?;
            }
            let read = linears.iter().flat_map(parameters).chain(grad_outputs.iter().copied()).chain([input]);
            check_disjoint(gradients.iter().flat_map(Gradients::views).chain([input_gradient]), read)?;
            let backs = Transposed::all(ctx, linears)?;
            let sums = gradients.iter().flat_map(|gradients| gradients.scratch(input.dtype(), rows, true));
            Ok((backs, ctx.scratch(sums)?))
        };
        let plain = linears.len() == 1 && self.rows_per_unit(rows) == 1;
        let op = if plain { Op::MatmulReduceScatter } else { Op::ReduceScatterWith };
        let (backs, mut scratch) = prepare().map_err(|error| ctx.refuse_keeping_kind(op, error))?;
        let gathers = !gradients.iter().all(Gradients::is_empty);
        if !gathers {
            // Ranks must all skip the gather, or it would pair with a later call.
            ctx.sync_layer("leading_backward", format_args!("without the weights' gradients"), Ok(()))?;
        }
        if plain {
            let linear = backs.linear(0).uneven(self.uneven);
            ctx.matmul_reduce_scatter(grad_outputs[0], &linear, grad_input)?;
        } else {
            self.scatter(rows, grad_input, |kernels, range, mut partial| {
                for (index, grad) in grad_outputs.iter().enumerate() {
                    let gemm = GemmInputs::of_linear(grad.slice_rows(range.clone())?, &backs.linear(index));
                    kernels.gemm(GemmInputs { accumulate: index > 0, ..gemm }, partial.reborrow())?;
                }
                Ok(())
            })?;
            self.count(Op::MatmulReduceScatter, rows, linears);
        }
        if !gathers {
            return Ok(());
        }
        self.gather(input, rows, |kernels, range, chunk, position| {
            let mut sums = scratch.pieces();
            for ((linear, grad), gradients) in linears.iter().zip(grad_outputs).zip(&mut *gradients) {
                let grad = grad.slice_rows(range.clone())?;
                gradients.add(kernels, &mut sums, chunk, grad, linear, position)?;
            }
            Ok(())
        })?;
        for (linear, _) in linears.iter().zip(gradients).filter(|(_, it)| !it.is_empty()) {
            self.count(Op::AllGatherMatmul, rows, &[*linear]);
        }
        Ok(())
    }

    /// `output` = this rank's block of the sum over all ranks of `input [M, K] x weight`. The bias and
    /// the activation follow the sum.
    pub fn trailing<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        let (ctx, input, output) = (self.ctx, input.into(), output.into());
        let (rows, epilogue) = (input.rows(), epilogue_of(linear));
        let plain = self.rows_per_unit(rows) == 1 || is_quantised(linear);
        let sum = (DType::F32, if plain { 0 } else { output.view().rows() }, linear.n());
        let prepare = || {
            let expect = Expect::like(ctx, "the input", input)?;
            expect.linear("the linear", linear, input.cols())?;
            input.check_divided_dimension(&output.view())?;
            self.check_block(expect, "the output", output.view(), [rows, linear.n()])?;
            check_disjoint([output.view()], parameters(linear).chain([input]))?;
            ctx.scratch([sum])
        };
        if plain {
            prepare().map_err(|error| ctx.refuse_keeping_kind(Op::MatmulReduceScatter, error))?;
            let linear = linear.uneven(self.uneven);
            return match self.rows_per_unit(rows) {
                1 => ctx.matmul_reduce_scatter(input, &linear, output),
                _ => ctx
                    .with_counts(&self.counts(rows)[..ctx.size()])
                    .matmul_reduce_scatter(input, &linear, output),
            };
        }
        // The scatter below sees only f32 partials, so ranks compare dtype, bias and activation here.
        let (dtype, with) =
            (input.dtype(), if epilogue.bias.is_some() { "the whole bias" } else { "no bias" });
        let description = format_args!("in {dtype} with {with} and activation {}", epilogue.activation);
        let mut scratch = ctx.sync_layer("trailing", description, prepare())?;
        let mut sum = scratch.pieces().take(sum)?;
        self.scatter(rows, sum.reborrow(), |kernels, range, partial| {
            let gemm = GemmInputs::of_linear(input.slice_rows(range)?, linear);
            kernels.gemm(GemmInputs { epilogue: Epilogue::NONE, ..gemm }, partial)
        })?;
        LocalKernels::On(ctx).convert(sum.view(), epilogue, output)?;
        self.count(Op::MatmulReduceScatter, rows, &[*linear]);
        Ok(())
    }

    /// From this rank's block of the gradient of [`trailing`](Self::trailing)'s output, the gradients of
    /// its `input` and its parameters. The bias's covers all M rows, so it needs no further sum.
    pub fn trailing_backward<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        grad_output: impl Into<TensorView<'a>>,
        grad_input: impl Into<TensorViewMut<'a>>,
        mut gradients: Gradients,
    ) -> Result<()> {
        let (input, grad_output, mut grad_input) = (input.into(), grad_output.into(), grad_input.into());
        let (ctx, rows, input_gradient) = (self.ctx, input.rows(), grad_input.view());
        let prepare = || {
            let expect = Expect::like(ctx, "the input", input)?;
            expect.float_linear("the linear", linear, input.cols())?;
            for all in [input, input_gradient] {
                all.check_divided_dimension(&grad_output)?;
            }
            self.check_block(expect, "the output gradient", grad_output, [rows, linear.n()])?;
            expect.operand("the input gradient", input_gradient, shape(input))?;
            gradients.check(expect, "the linear", linear)?;
            let read = parameters(linear).chain([input, grad_output]);
            check_disjoint(gradients.views().chain([input_gradient]), read)?;
            Ok((Transposed::one(ctx, linear)?, ctx.scratch(gradients.scratch(input.dtype(), rows, true))?))
        };
        let (back, mut scratch) =
            prepare().map_err(|error| ctx.refuse_keeping_kind(Op::AllGatherWith, error))?;
        self.gather(grad_output, rows, |kernels, range, chunk, position| {
            let target = grad_input.reborrow().slice_rows(range.clone())?;
            kernels.gemm(GemmInputs::of_linear(chunk, &back.linear(0)), target)?;
            gradients.add(kernels, &mut scratch.pieces(), input.slice_rows(range)?, chunk, linear, position)
        })?;
        let gemms = 1 + usize::from(!gradients.is_empty());
        self.count(Op::AllGatherMatmul, rows, &[*linear; 2][..gemms]);
        Ok(())
    }

    /// The rows that travel as one: 1 wherever dividing rows gives the same blocks as dividing positions.
    fn rows_per_unit(&self, rows: usize) -> usize {
        let even = self.batch == 0 || (rows / self.batch).is_multiple_of(self.ctx.size());
        if even { 1 } else { self.batch }
    }

    /// Each rank's share of `rows`, in whole positions. It is no vector, since a warm call allocates nothing.
    fn counts(&self, rows: usize) -> [usize; MAX_RANKS] {
        std::array::from_fn(|rank| row_block(rows / self.batch, self.ctx.size(), rank).len() * self.batch)
    }

    /// Checks that `view` is this rank's block of a matrix of the shape `whole`.
    fn check_block(&self, expect: Expect, name: &str, view: TensorView, whole: [usize; 2]) -> Result<()> {
        let ([rows, cols], batch, rank, size) = (whole, self.batch, self.ctx.rank(), self.ctx.size());
        require!(rows.is_multiple_of(batch), "a batch of {batch} does not divide the {rows} rows")?;
        let unit = self.rows_per_unit(rows);
        let own = row_block(rows / unit, size, rank).len() * unit;
        require!(
            view.rows() == own,
            "{name} has {} rows, but rank {rank} of {size} holds {own} of the {rows} (batch {batch}). The \
                 ranks divide the first dimension, so the sequence must come first",
            view.rows()
        )?;
        if unit > 1 && !view.matrix().is_packed() {
            return Err(Error::invalid(format!(
                "{name} has gaps between its rows, which a batch on an unevenly divided sequence does not \
                 allow; pass a contiguous copy"
            )));
        }
        TensorView::extents_of(&[rows / unit, cols.saturating_mul(unit)])?;
        expect.operand(name, view, [own, cols])
    }

    /// Hands all `rows` to `visit`, in at least one chunk.
    fn gather(
        &self,
        block: TensorView,
        rows: usize,
        mut visit: impl FnMut(&mut LocalKernels, Range<usize>, TensorView, ChunkPosition) -> Result<()>,
    ) -> Result<()> {
        let (unit, cols, mut seen) = (self.rows_per_unit(rows), block.cols(), 0);
        let units = reshaped(block, block.rows() / unit, cols * unit)?;
        self.ctx.all_gather_with(units, rows / unit, |range, chunk, queue| {
            let range = range.start * unit..range.end * unit;
            let position =
                ChunkPosition { first: seen == 0, last: seen + range.len() == rows, all_rows: rows };
            seen += range.len();
            let chunk = reshaped(chunk, range.len(), cols)?;
            visit(&mut LocalKernels::Within(queue, self.ctx.device()), range, chunk, position)
        })?;
        if rows > 0 {
            return Ok(());
        }
        // Nothing travelled, but a GEMM over no rows still has a result.
        let no_rows = reshaped(block, 0, cols)?;
        visit(&mut LocalKernels::On(self.ctx), 0..0, no_rows, ChunkPosition::only(0))
    }

    /// Asks `produce` for f32 partials of all `rows`, and leaves this rank's block of their sum.
    fn scatter(
        &self,
        rows: usize,
        block: TensorViewMut,
        mut produce: impl FnMut(&mut LocalKernels, Range<usize>, TensorViewMut) -> Result<()>,
    ) -> Result<()> {
        let (unit, [own, cols]) = (self.rows_per_unit(rows), shape(block.view()));
        let units = reshaped_mut(block, own / unit, cols * unit)?;
        self.ctx.reduce_scatter_with(rows / unit, DType::F32, units, |range, partial, queue| {
            let range = range.start * unit..range.end * unit;
            let partial = reshaped_mut(partial, range.len(), cols)?;
            produce(&mut LocalKernels::Within(queue, self.ctx.device()), range, partial)
        })
    }

    fn count(&self, op: Op, rows: usize, linears: &[Linear]) {
        linears.iter().for_each(|linear| self.ctx.count_gemm(op, [rows, linear.k(), linear.n()]));
    }
}
