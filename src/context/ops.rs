//! The operations. Each only names its arguments; `dispatch` does the rest.

use coc_core::{Request, Role, Signature, all_gather};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::mock::rank::Call;
use crate::{Grid2d, Linear, Op, Output, Result, TensorView, TensorViewMut};

/// The six fused operations. Each adds this rank's bias once, after any sum, and then applies the
/// activation or gate, and then the residual and the norm of an [`Output`]. "This rank's block" of M rows is [`row_block`](crate::row_block)`(M, size, rank)`.
impl Context {
    /// `output [M, N] = input [M, K] x weight`, with no communication. Other ranks need not call it.
    pub fn pure_matmul<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(linear.request(Op::PureMatmul).read(Role::Input, input)))
    }

    /// `output [M, N]` = the sum over all ranks of `input [M, K] x weight`: a row-parallel linear.
    pub fn matmul_all_reduce<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(linear.request(Op::MatmulAllReduce).read(Role::Input, input)))
    }

    /// `output` = this rank's block of the sum over all ranks of `input [M, K] x weight`.
    pub fn matmul_reduce_scatter<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(linear.request(Op::MatmulReduceScatter).read(Role::Input, input)))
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
        self.execute(linear.request(Op::AllGatherMatmul).read(Role::Input, input).write(Role::Output, output))
    }

    /// As [`all_gather_matmul`](Self::all_gather_matmul), and the stacked inputs go to `gathered [M, K]`.
    pub fn all_gather_matmul_v2<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
        gathered: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        let mut request = linear.request(Op::AllGatherMatmulV2);
        self.execute(
            request.read(Role::Input, input).write(Role::Output, output).write(Role::Gathered, gathered),
        )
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
        let mut request = linear.request(Op::AllGatherMatmulReduceScatter);
        request.options.grid = Some(grid);
        self.execute(request.read(Role::Input, input).write(Role::Output, output))
    }
}

/// The plain collectives. Gathers move any dtype. As in torch.distributed, `all_gather` and `reduce_scatter` divide
/// the elements of a flat tensor.
impl Context {
    /// `output` = the sum of all ranks' `input`.
    pub fn all_reduce<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(Request::new(Op::AllReduce).read(Role::Input, input)))
    }

    /// Replaces `tensor` with its sum over all ranks.
    pub fn all_reduce_in_place<'a>(&self, tensor: impl Into<Output<'a>>) -> Result<()> {
        self.execute(tensor.into().complete(&mut Request::new(Op::AllReduce)))
    }

    /// `output` = all ranks' `input`, stacked in rank order. `input` is this rank's block of its rows.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.execute(Request::new(Op::AllGather).read(Role::Input, input).write(Role::Output, output))
    }

    /// `output` = all ranks' `input`, side by side in rank order, as a sharded LM head needs. The
    /// columns are divided as [`row_block`](crate::row_block) divides rows.
    pub fn all_gather_columns<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.execute(Request::new(Op::AllGatherColumns).read(Role::Input, input).write(Role::Output, output))
    }

    /// `output` = this rank's block of the sum of all ranks' `input`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(Request::new(Op::ReduceScatter).read(Role::Input, input)))
    }

    /// Returns once all ranks have called it and the work that they queued before has ended.
    pub fn barrier(&self) -> Result<()> {
        self.shared.backend.mark_awaited();
        // A fault closes the domain, which the collective below then reports.
        let _ = self.shared.lock().and_then(|_guard| self.shared.drain());
        self.host_collective(Call::Bare(Op::Barrier), Ok(Signature::of_op(Op::Barrier)), || Ok(()))
    }

    /// Every rank's host `bytes`, in rank order. Lengths may differ. It does not wait for the device.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let gather = || self.shared.link.all_gather(bytes).map_err(|error| self.shared.fail(error));
        self.host_collective(Call::Bare(Op::AllGatherBytes), Ok(Signature::of_op(Op::AllGatherBytes)), gather)
    }
}

/// For the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl Context {
    /// As `all_gather_bytes`, for any value. A rank that sends something else closes the domain.
    pub fn all_gather_values<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let gather = || all_gather(&*self.shared.link, own).map_err(|error| self.shared.fail(error));
        self.host_collective(Call::Bare(Op::AllGatherBytes), Ok(Signature::of_op(Op::AllGatherBytes)), gather)
    }
}
