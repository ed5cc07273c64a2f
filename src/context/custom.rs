//! Gathers and sums around the engine's own kernel, such as a quantised matmul.

use std::ops::Range;
use std::sync::atomic::Ordering;

use coc_core::{Kernel, Owner, Primitives, Request, Role, StreamRole};

use super::Context;
use crate::{DType, Error, Op, Output, Result, Stream, TensorView, TensorViewMut};

/// Where the engine's kernel must queue its work while the context calls it.
pub struct Queue<'a> {
    device: &'a mut dyn Primitives,
}

impl Queue<'_> {
    /// The stream to launch on. On the CPU it is `None`, and the kernel must have ended on return.
    pub fn stream(&self) -> Option<Stream> {
        self.device.stream()
    }

    /// Queues a kernel of the library's own, and keeps `owners` until it has ended.
    ///
    /// # Safety
    ///
    /// The operands must keep the kernel's rules and be valid on this device until it has ended.
    #[doc(hidden)]
    pub unsafe fn launch(&mut self, kernel: &Kernel, owners: &[Option<&Owner>]) -> Result<()> {
        owners.iter().flatten().try_for_each(|owner| self.device.retain(owner, kernel.output()))?;
        // SAFETY: the operands keep the kernel's rules and outlast it, by this function's contract.
        kernel.without_empty_extents(|kernel| unsafe { self.device.launch(StreamRole::Main, kernel) })
    }
}

pub(super) fn gather_request(input: TensorView<'_>, rows: usize) -> Request<'_> {
    let mut request = Request::new(Op::AllGatherWith);
    request.read(Role::Input, input).rows = Some(rows);
    request
}

pub(super) fn sum_request(op: Op, rows: Option<usize>, partial: DType, output: Output<'_>) -> Request<'_> {
    let mut request = Request::new(op);
    output.complete(&mut request).rows = rows;
    request.options.partial = Some(partial);
    request
}

impl Context {
    /// Gathers all ranks' blocks of `rows` rows, and hands them to `kernel` as they arrive, while
    /// others still travel. `input` is this rank's block.
    ///
    /// `kernel` gets a range of the `rows`, and a view of them that lasts for the work it queues. Each
    /// row comes once, in no fixed order; small gathers come in one piece, and one of no rows in
    /// none. An error from `kernel` closes the domain, and is returned as a `Backend` error.
    pub fn all_gather_with<'a>(
        &self,
        input: impl Into<TensorView<'a>>,
        rows: usize,
        kernel: impl FnMut(Range<usize>, TensorView<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        self.execute_with_kernel(&mut gather_request(input.into(), rows), kernel)
    }

    /// Asks `kernel` for this rank's partial of `rows` rows, a piece at a time while earlier pieces
    /// travel, and leaves this rank's block of the sum in `output`.
    ///
    /// `kernel` gets a range of the `rows`, and must fill the view, whose dtype is `partial`: f32 or the
    /// output's. Each row is asked for once, in no fixed order. An error from `kernel` closes the domain,
    /// and is returned as a `Backend` error.
    pub fn reduce_scatter_with<'a>(
        &self,
        rows: usize,
        partial: DType,
        output: impl Into<Output<'a>>,
        kernel: impl FnMut(Range<usize>, TensorViewMut<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        self.execute_with_producer(
            &mut sum_request(Op::ReduceScatterWith, Some(rows), partial, output.into()),
            kernel,
        )
    }

    /// As [`reduce_scatter_with`](Self::reduce_scatter_with), but every rank gets all rows of the sum. At decode
    /// sizes `kernel` is asked once, for all of the output's rows, and writes straight into the buffer that travels.
    pub fn all_reduce_with<'a>(
        &self,
        partial: DType,
        output: impl Into<Output<'a>>,
        kernel: impl FnMut(Range<usize>, TensorViewMut<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        self.execute_with_producer(&mut sum_request(Op::AllReduceWith, None, partial, output.into()), kernel)
    }

    pub(super) fn execute_with_producer(
        &self,
        request: &mut Request,
        mut kernel: impl FnMut(Range<usize>, TensorViewMut<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        self.execute_with_kernel(request, |rows, view, queue| {
            // SAFETY: a sum's plan gives these rows to the work queued here alone.
            kernel(rows, unsafe { view.assume_mut() }, queue)
        })
    }

    pub(super) fn execute_with_kernel(
        &self,
        request: &mut Request,
        mut kernel: impl FnMut(Range<usize>, TensorView<'_>, &mut Queue<'_>) -> Result<()>,
    ) -> Result<()> {
        let shared = &*self.shared;
        let mut user_kernel = |device: &mut dyn Primitives, rows, matrix| {
            // SAFETY: no other step writes these rows until the work queued here has ended. That holds for a
            // slot of shared memory too, which peers read only once its owner has filled it. Host workspace and
            // shared memory are zeroed when they are made, and safe code cannot read a device's memory.
            let view =
                unsafe { TensorView::from_matrix(matrix, self.device(), Some(&shared.borrowed_workspace)) };
            shared.in_kernel.store(true, Ordering::Relaxed);
            let result = kernel(rows, view, &mut Queue { device });
            shared.in_kernel.store(false, Ordering::Relaxed);
            // The kernel's error changes kind, since its own might promise that the domain stays usable.
            result.map_err(|error| {
                Error::backend(format!("the kernel failed: {error}")).with_rank_at_fault(self.rank())
            })
        };
        self.execute_with(request, Some(&mut user_kernel))
    }
}
