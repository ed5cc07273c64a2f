//! Tensors that own their memory.

use std::fmt;

use coc_core::{Matrix, Owner, require};

use crate::{DType, Device, Result, TensorView, TensorViewMut};

/// A packed tensor on a context's device, from [`Context::zeros`](crate::Context::zeros) or
/// [`Context::tensor`](crate::Context::tensor).
///
/// It may be dropped at any time: queued work keeps its memory alive.
pub struct Tensor {
    memory: Owner,
    matrix: Matrix,
    device: Device,
    shape: Vec<usize>,
}

impl Tensor {
    pub(crate) fn zeros(backend: &dyn coc_core::Backend, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (rows, cols) = TensorView::extents_of(shape)?;
        let memory = backend.allocate((rows * cols).saturating_mul(dtype.size()))?;
        let matrix = Matrix::packed(memory.ptr(), dtype, rows, cols);
        Ok(Self { memory, matrix, device: backend.device(), shape: shape.to_vec() })
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.matrix.dtype
    }

    /// Where the elements live.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The same elements in another shape.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        self.set_shape(shape).map(|()| self)
    }

    pub(crate) fn set_shape(&mut self, shape: &[usize]) -> Result<()> {
        let (rows, cols) = TensorView::extents_of(shape)?;
        require!(
            rows * cols == self.matrix.rows * self.matrix.cols,
            "shape {shape:?} does not hold the elements of {:?}",
            self.shape
        )?;
        self.matrix = Matrix::packed(self.matrix.ptr, self.dtype(), rows, cols);
        self.shape = shape.to_vec();
        Ok(())
    }

    /// Borrows it for reading.
    pub fn view(&self) -> TensorView<'_> {
        // SAFETY: the matrix covers this tensor's own zeroed memory, which the owner keeps alive.
        unsafe { TensorView::from_matrix(self.matrix, self.device, Some(&self.memory)) }
            .with_shape(&self.shape)
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        // SAFETY: the memory is this tensor's own, and no other view exists while `self` is borrowed exclusively.
        unsafe { self.view().assume_mut() }
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.dtype(), self.shape, self.device)
    }
}
