//! Gathers and scatters in blocks of the caller's choosing.

use std::ops::Range;

use coc_core::{Request, Role};

use super::custom::{gather_request, sum_request};
use super::{Context, Queue};
use crate::{DType, Linear, Op, Output, Result, TensorView, TensorViewMut};

/// The gathers and scatters of a context, with each rank's rows given by [`Context::with_counts`]. Each method is
/// the context's of that name.
#[derive(Clone, Copy, Debug)]
pub struct WithCounts<'a> {
    ctx: &'a Context,
    counts: &'a [usize],
}

impl Context {
    /// Gathers and scatters in which rank r has `counts[r]` rows, in place of its even block. All ranks give the same
    /// list, which adds up to M. Zeros are fine.
    ///
    /// The counts may change on every call: after `reserve`, such a call allocates nothing and keeps no plan.
    ///
    /// ```
    /// # use coc_ops::{DType, mock::MockDomains};
    /// let ranks = MockDomains::new(2).run(|ctx| {
    ///     let tokens: &[i64] = if ctx.rank() == 0 { &[7] } else { &[8, 9, 10] };
    ///     let (own, mut all) = (ctx.tensor(tokens, &[tokens.len()])?, ctx.zeros(DType::I64, &[4])?);
    ///     ctx.with_counts(&[1, 3]).all_gather(&own, &mut all)?;
    ///     ctx.to_vec::<i64>(&all)
    /// })?;
    /// assert_eq!(ranks[0].clone()?, [7, 8, 9, 10]);
    /// # Ok::<(), coc_ops::Error>(())
    /// ```
    pub fn with_counts<'a>(&'a self, counts: &'a [usize]) -> WithCounts<'a> {
        WithCounts { ctx: self, counts }
    }
}

impl<'a> WithCounts<'a> {
    /// As [`Context::matmul_reduce_scatter`].
    pub fn matmul_reduce_scatter(
        self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(linear.request(Op::MatmulReduceScatter).read(Role::Input, input)))
    }

    /// As [`Context::all_gather_matmul`].
    pub fn all_gather_matmul(
        self,
        input: impl Into<TensorView<'a>>,
        linear: &Linear<'a>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.execute(linear.request(Op::AllGatherMatmul).read(Role::Input, input).write(Role::Output, output))
    }

    /// As [`Context::all_gather_matmul_v2`].
    pub fn all_gather_matmul_v2(
        self,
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

    /// As [`Context::all_gather`].
    pub fn all_gather(
        self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.execute(Request::new(Op::AllGather).read(Role::Input, input).write(Role::Output, output))
    }

    /// As [`Context::all_gather_columns`]. The counts are each rank's columns.
    pub fn all_gather_columns(
        self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<TensorViewMut<'a>>,
    ) -> Result<()> {
        self.execute(Request::new(Op::AllGatherColumns).read(Role::Input, input).write(Role::Output, output))
    }

    /// As [`Context::reduce_scatter`].
    pub fn reduce_scatter(
        self,
        input: impl Into<TensorView<'a>>,
        output: impl Into<Output<'a>>,
    ) -> Result<()> {
        self.execute(output.into().complete(Request::new(Op::ReduceScatter).read(Role::Input, input)))
    }

    /// As [`Context::all_gather_with`], on as many rows as the counts add up to.
    pub fn all_gather_with(
        self,
        input: impl Into<TensorView<'a>>,
        kernel: impl FnMut(Range<usize>, TensorView<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        self.ctx.execute_with_kernel(self.counted(&mut gather_request(input.into(), self.rows())), kernel)
    }

    /// As [`Context::reduce_scatter_with`], on as many rows as the counts add up to.
    pub fn reduce_scatter_with(
        self,
        partial: DType,
        output: impl Into<Output<'a>>,
        kernel: impl FnMut(Range<usize>, TensorViewMut<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut request = sum_request(Op::ReduceScatterWith, Some(self.rows()), partial, output.into());
        self.ctx.execute_with_producer(self.counted(&mut request), kernel)
    }

    fn rows(self) -> usize {
        self.counts.iter().fold(0, |rows, &count| count.saturating_add(rows))
    }

    fn counted<'r>(self, request: &'r mut Request<'a>) -> &'r mut Request<'a> {
        request.counts = Some(self.counts);
        request
    }

    fn execute(self, request: &mut Request<'a>) -> Result<()> {
        self.ctx.execute(self.counted(request))
    }
}
