//! The operations. Each only names its arguments; `dispatch` does the rest.

use coc_core::{Call, Problem, Signature};

use super::Context;
use crate::{DType, Grid2d, Linear, Op, Result, TensorView, TensorViewMut};

fn call<'a>(
    op: Op,
    input: TensorView<'a>,
    linear: Option<&Linear<'a>>,
    output: TensorViewMut<'a>,
) -> Call<'a> {
    Call { input: Some(input), linear: linear.copied(), output: Some(output.into_view()), ..Call::new(op) }
}

/// The six fused operations. Each adds this rank's bias once, after any sum, and then applies the
/// activation. "This rank's block" of M rows is [`row_block`](crate::row_block)`(M, size, rank)`.
impl Context {
    /// `output [M, N] = input [M, K] x weight`, with no communication. Other ranks need not call it.
    pub fn pure_matmul<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::PureMatmul, input.into(), Some(linear), output.into()), None)
    }

    /// `output [M, N]` = the sum over all ranks of `input [M, K] x weight`: a row-parallel linear.
    pub fn matmul_all_reduce<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::MatmulAllReduce, input.into(), Some(linear), output.into()), None)
    }

    /// `output` = this rank's block of the sum over all ranks of `input [M, K] x weight`.
    pub fn matmul_reduce_scatter<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::MatmulReduceScatter, input.into(), Some(linear), output.into()), None)
    }

    /// `output [M, N]` = all ranks' inputs, stacked in rank order, `x weight`. M is read from the
    /// output, and `input` is this rank's block.
    ///
    /// ```
    /// # use coc_ops::{DType, Linear, mock::MockDomains};
    /// let outputs = MockDomains::new(2).run(|ctx| {
    ///     // Of three rows, rank 0 has two.
    ///     let rows: &[f32] = if ctx.rank() == 0 { &[1.0, 2.0] } else { &[3.0] };
    ///     let input = ctx.tensor(rows, &[rows.len(), 1])?;
    ///     let weight = ctx.tensor(&[10.0_f32], &[1, 1])?;
    ///     let mut output = ctx.zeros(DType::F32, &[3, 1])?;
    ///     ctx.all_gather_matmul(&input, &Linear::kn(&weight), &mut output)?;
    ///     ctx.to_vec::<f32>(&output)
    /// })?;
    /// assert_eq!(outputs[1].clone()?, [10.0, 20.0, 30.0]);
    /// # Ok::<(), coc_ops::Error>(())
    /// ```
    pub fn all_gather_matmul<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::AllGatherMatmul, input.into(), Some(linear), output.into()), None)
    }

    /// As [`all_gather_matmul`](Self::all_gather_matmul), and the stacked inputs go to `gathered [M, K]`.
    pub fn all_gather_matmul_v2<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
        gathered: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        let call = call(Op::AllGatherMatmulV2, input.into(), Some(linear), output.into());
        self.run(&Call { gathered: Some(gathered.into().into_view()), ..call }, None)
    }

    /// 2D tensor parallelism: stacks the gather group's inputs `[M / ag_dim, K]`, multiplies, sums over
    /// the scatter group, and leaves this rank's `[M / rs_dim, N]` in `output`.
    pub fn all_gather_matmul_reduce_scatter<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
        grid: Grid2d,
    ) -> Result<()> {
        let call = call(Op::AllGatherMatmulReduceScatter, input.into(), Some(linear), output.into());
        self.run(&Call { grid: Some(grid), ..call }, None)
    }
}

/// The plain collectives.
impl Context {
    /// `output` = the sum of all ranks' `input`.
    pub fn all_reduce<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::AllReduce, input.into(), None, output.into()), None)
    }

    /// Replaces `tensor` with its sum over all ranks.
    pub fn all_reduce_in_place<'a>(&self, tensor: impl Into<TensorViewMut<'a>>) -> Result<()> {
        self.run(&Call { output: Some(tensor.into().into_view()), ..Call::new(Op::AllReduce) }, None)
    }

    /// `output` = all ranks' `input`, stacked in rank order. `input` is this rank's block of its rows.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::AllGather, input.into(), None, output.into()), None)
    }

    /// `output` = all ranks' `input`, side by side in rank order, as a sharded LM head needs. The
    /// columns are divided as [`row_block`](crate::row_block) divides rows.
    pub fn all_gather_columns<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::AllGatherColumns, input.into(), None, output.into()), None)
    }

    /// `output` = this rank's block of the sum of all ranks' `input`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.run(&call(Op::ReduceScatter, input.into(), None, output.into()), None)
    }

    /// Returns once all ranks have called it and the work that they queued before has ended.
    pub fn barrier(&self) -> Result<()> {
        self.shared.backend.mark_awaited();
        // On a fault the domain is closed, which the turn then reports.
        let _ = self.lock().and_then(|_held| self.shared.drain());
        self.host_collective(&Call::new(Op::Barrier), Ok(Signature::of_op(Op::Barrier)), || Ok(()))
    }

    /// Every rank's host `bytes`, in rank order. Lengths may differ. It does not wait for the device.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let signature = Ok(Signature::of_op(Op::AllGatherBytes));
        self.host_collective(&Call::new(Op::AllGatherBytes), signature, || self.shared.link.all_gather(bytes))
    }
}

/// Reservations. Each is collective, except for [`Op::PureMatmul`]. Afterwards any M up to `most_rows`
/// runs, or is captured in a graph, with no allocation of workspace and no handshake. On CUDA each
/// waits for the device.
impl Context {
    /// Prepares `op`, one of the fused ops but the 2D one, for linears shaped like `linear`.
    pub fn reserve(&self, op: Op, linear: &Linear, most_rows: usize) -> Result<()> {
        self.reserve_for(op, Problem::of_linear(self.shared.place, op, linear, most_rows, None))
    }

    /// Prepares the 2D op on `grid`. `most_rows` counts gathered rows.
    pub fn reserve_2d(&self, grid: Grid2d, linear: &Linear, most_rows: usize) -> Result<()> {
        let op = Op::AllGatherMatmulReduceScatter;
        self.reserve_for(op, Problem::of_linear(self.shared.place, op, linear, most_rows, Some(grid)))
    }

    /// Prepares `op`, a collective without a matmul, for whole tensors of up to `[most_rows, cols]`.
    pub fn reserve_collective(&self, op: Op, dtype: DType, most_rows: usize, cols: usize) -> Result<()> {
        let moves_tensors =
            !op.has_matmul() && (op.sums() || op.gathers_rows() || op == Op::AllGatherColumns);
        let problem = match moves_tensors {
            true => Problem::of_collective(self.shared.place, op, dtype, most_rows, cols),
            false => Err(crate::Error::invalid(format!("{op} is not a plain collective on tensors"))),
        };
        self.reserve_for(op, problem)
    }
}
