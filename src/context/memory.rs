//! Tensors on the context's device, and copies to and from it.

use coc_core::{Direction, Kernel, Owner, require};

use super::Context;
use crate::{DType, Device, Element, Error, ErrorKind, Result, Tensor, TensorView, TensorViewMut};

/// Memory. None of these is collective.
impl Context {
    /// A tensor of zeros on this context's device. It waits for the device, so keep it out of the hot path.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let _guard = self.shared.lock()?;
        Tensor::zeros(&*self.shared.backend, dtype, shape)
            .map_err(|error| self.with_op_and_rank("zeros", error))
    }

    /// A copy of the host's `data`, in row-major order, on this context's device.
    pub fn tensor<T: Element>(&self, data: &[T], shape: &[usize]) -> Result<Tensor> {
        let host = TensorView::new(data, shape)?;
        let mut tensor = self.zeros(T::DTYPE, shape)?;
        self.copy(host, &mut tensor)?;
        Ok(tensor)
    }

    /// The elements of `tensor` in row-major order, once the work queued so far has ended.
    pub fn to_vec<'a, T: Element>(&self, tensor: impl Into<TensorView<'a>>) -> Result<Vec<T>> {
        let tensor = tensor.into();
        let mut data = host_vec(std::iter::repeat_n(T::default(), tensor.rows() * tensor.cols()))?;
        self.copy(tensor, TensorViewMut::new(&mut data, &[tensor.rows(), tensor.cols()])?)?;
        Ok(data)
    }

    /// Copies between tensors of one dtype and shape, each on this context's device or on the host.
    ///
    /// The copy follows the work queued so far. If it touches the host, it has ended on return.
    pub fn copy<'a>(&self, from: impl Into<TensorView<'a>>, to: impl Into<TensorViewMut<'a>>) -> Result<()> {
        self.copy_views(from.into(), to.into().into_view())
            .map_err(|error| self.with_op_and_rank("copy", error))
    }

    pub(super) fn copy_views(&self, source: TensorView, target: TensorView) -> Result<()> {
        let (from, to) = (source.matrix(), target.matrix());
        require!(
            (from.dtype, from.rows, from.cols) == (to.dtype, to.rows, to.cols),
            "cannot copy {source:?} to {target:?}: dtype and shape must agree"
        )?;
        let own = self.device();
        let direction = match (source.device(), target.device()) {
            (a, b) if a == b && from.overlaps(&to) => return Err(Error::invalid("the two tensors overlap")),
            (a, b) if a == own && b == own => {
                // SAFETY: both views are valid on this device, agree in shape and do not overlap.
                return unsafe { self.launch(&Kernel::Copy { from, to }, &[source.owner(), target.owner()]) };
            }
            (Device::Cpu, b) if b == own => Direction::Upload,
            (a, Device::Cpu) if a == own => Direction::Download,
            (a, b) => return Err(Error::invalid(format!("a context on {own} cannot copy from {a} to {b}"))),
        };
        let _guard = self.shared.lock()?;
        self.shared.check_open()?;
        self.check_stream()?;
        if !from.is_empty() {
            let owner = if direction == Direction::Upload { target.owner() } else { source.owner() };
            // SAFETY: both views are valid, on the sides that `direction` says, and agree in shape.
            unsafe { self.shared.backend.transfer(from, to, direction, owner, self.stream) }
                .map_err(|error| self.shared.fail(error))?;
        }
        Ok(())
    }

    /// Queues a local kernel, and keeps `owners` until it has ended.
    ///
    /// # Safety
    ///
    /// The operands must keep the kernel's rules and be valid on this device until it has ended.
    #[doc(hidden)]
    pub unsafe fn launch(&self, kernel: &Kernel, owners: &[Option<&Owner>]) -> Result<()> {
        let _guard = self.shared.lock()?;
        // SAFETY: the operands keep the kernel's rules and outlast it, by this function's contract. The stream
        // does by that of `on_stream`.
        kernel.without_empty_extents(|kernel| unsafe {
            self.shared.backend.launch(kernel, owners, self.stream)
        })
    }
}

/// Collects `values`, with an error instead of an abort if memory is short.
pub(super) fn host_vec<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector
        .try_reserve_exact(values.len())
        .map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))?;
    vector.extend(values);
    Ok(vector)
}
