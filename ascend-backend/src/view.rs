//! A stack of strided matrices in device memory.

use std::ptr::NonNull;

use atb_sys::aclnn::{Aclnn, Descriptor};
use atb_sys::{DataType, Tensor, hccl};
use coc_core::{DType, Error, Matrix, Result, Scalar};

use crate::libraries::Checked;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    pub ptr: *mut u8,
    pub dtype: DType,
    /// Matrices, rows and columns; none is 0.
    pub dims: [usize; 3],
    /// In elements.
    strides: [usize; 3],
    /// Whether aclnn gets it with one dimension.
    is_vector: bool,
}

impl From<Matrix> for View {
    fn from(matrix: Matrix) -> Self {
        Self::stack(matrix, 1, 0)
    }
}

impl View {
    /// `count` matrices like `first`, `stride` elements apart.
    pub fn stack(first: Matrix, count: usize, stride: usize) -> Self {
        let view = Self::dense(first.ptr, first.dtype, [count, first.rows, first.cols]);
        let pick = |axis: usize, stride| if view.dims[axis] == 1 { view.strides[axis] } else { stride };
        Self { strides: [pick(0, stride), pick(1, first.pitch), 1], ..view }
    }

    pub fn dense(ptr: *mut u8, dtype: DType, dims: [usize; 3]) -> Self {
        Self { ptr, dtype, dims, strides: [dims[1] * dims[2], dims[2], 1], is_vector: false }
    }

    /// Whether it has no gaps, as ATB demands.
    pub fn is_dense(&self) -> bool {
        let dense = Self::dense(self.ptr, self.dtype, self.dims);
        (0..3).all(|axis| self.dims[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub fn transposed_if(mut self, transpose: bool) -> Self {
        if transpose {
            self.dims.swap(1, 2);
            self.strides.swap(1, 2);
        }
        self
    }

    /// A dense view as one matrix with `cols` columns.
    pub fn with_cols(self, cols: usize) -> Self {
        debug_assert!(self.is_dense() && self.elements().is_multiple_of(cols));
        Self::dense(self.ptr, self.dtype, [1, self.elements() / cols, cols])
    }

    /// The left and the right half of the columns.
    pub fn halves(self) -> [Self; 2] {
        let [count, rows, cols] = self.dims;
        let left = Self { dims: [count, rows, cols / 2], ..self };
        [left, Self { ptr: self.ptr.wrapping_add(cols / 2 * self.dtype.size()), ..left }]
    }

    /// One row as a norm's weight: aclnn norms over as many dimensions as that has.
    pub fn as_vector(self) -> Self {
        debug_assert!(self.is_dense() && self.elements() == self.dims[2]);
        Self { is_vector: true, ..self }
    }

    /// A dense view as ATB takes it: a single matrix has two dimensions.
    pub fn for_atb(&self) -> Result<Tensor> {
        debug_assert!(self.is_dense());
        let dims = &self.dims[usize::from(self.dims[0] == 1)..];
        Tensor::new(self.ptr.cast(), vendor_types(self.dtype).0, dims).checked()
    }

    pub fn for_aclnn(&self, aclnn: &Aclnn) -> Result<Descriptor> {
        let data =
            NonNull::new(self.ptr.cast()).ok_or_else(|| Error::invalid("an operand's address is null"))?;
        let signed = |values: [usize; 3]| values.map(|value| value as i64);
        let (dtype, dims) = (vendor_types(self.dtype).0, signed(self.dims));
        if self.is_vector {
            aclnn.tensor(data, dtype, [dims[2]], [1]).checked()
        } else {
            aclnn.tensor(data, dtype, dims, signed(self.strides)).checked()
        }
    }
}

/// ACL's and HCCL's numbers for a dtype.
///
/// One that is only moved goes as the signed integer of its size. aclnn has two strided copies: the AI core's lacks
/// f64, and the AI CPU's the wider unsigned integers.
pub fn vendor_types(dtype: DType) -> (DataType, i32) {
    match dtype.exhaustive() {
        Scalar::F16 => (DataType::FLOAT16, hccl::FP16),
        Scalar::BF16 => (DataType::BF16, hccl::BFP16),
        Scalar::F32 => (DataType::FLOAT, hccl::FP32),
        Scalar::I8 | Scalar::U8 | Scalar::F8E4M3 => (DataType::INT8, hccl::INT8),
        Scalar::I16 | Scalar::U16 => (DataType::INT16, hccl::INT16),
        Scalar::I32 | Scalar::U32 => (DataType::INT32, hccl::INT32),
        Scalar::I64 | Scalar::U64 | Scalar::F64 => (DataType::INT64, hccl::INT64),
    }
}

/// An operand for operations that are set up but not run. Its address is never read, and differs for each `index`.
pub fn placeholder(index: usize, dtype: DType, (rows, cols): (usize, usize), packed: bool) -> Matrix {
    let ptr = std::ptr::without_provenance_mut((index + 1) << 12);
    Matrix { ptr, dtype, rows, cols, pitch: cols + usize::from(!packed) }
}
