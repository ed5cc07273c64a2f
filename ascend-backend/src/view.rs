//! A stack of strided matrices in device memory.

use std::ops::Range;
use std::ptr::NonNull;

use atb_sys::aclnn::{Aclnn, Descriptor};
use atb_sys::{DataType, Format, Tensor, hccl};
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
    form: Form,
}

/// How a view is described to an operator.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Stack,
    Matrix,
    Vector,
    /// A matrix of int8 in `FRACTAL_NZ`, which only a matmul can read.
    Tiled,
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
        Self::strided(ptr, dtype, dims, [dims[1] * dims[2], dims[2], 1])
    }

    pub fn strided(ptr: *mut u8, dtype: DType, dims: [usize; 3], strides: [usize; 3]) -> Self {
        Self { ptr, dtype, dims, strides, form: Form::Stack }
    }

    /// Whether it has no gaps, as ATB demands.
    pub fn is_dense(&self) -> bool {
        let dense = Self::dense(self.ptr, self.dtype, self.dims);
        (0..3).all(|axis| self.dims[axis] == 1 || self.strides[axis] == dense.strides[axis])
    }

    pub fn is_transposed(&self) -> bool {
        self.strides[2] != 1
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

    /// A dense view with other extents.
    pub fn reshaped(self, dims: [usize; 3]) -> Self {
        debug_assert!(self.is_dense() && self.elements() == dims.iter().product());
        Self::dense(self.ptr, self.dtype, dims)
    }

    /// The same bits as another dtype of their size.
    pub fn reinterpreted(self, dtype: DType) -> Self {
        debug_assert_eq!(self.dtype.size(), dtype.size());
        Self { dtype, ..self }
    }

    /// Each row of one matrix as a matrix of one column, to be broadcast along the groups of that row.
    pub fn rows_as_columns(self) -> Self {
        let ([_, rows, cols], [_, pitch, step]) = (self.dims, self.strides);
        Self::strided(self.ptr, self.dtype, [rows, cols, 1], [pitch, step, 1])
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        self.slice(1, rows)
    }

    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        self.slice(2, cols)
    }

    fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        debug_assert!(!range.is_empty() && range.end <= self.dims[axis]);
        self.ptr = self.ptr.wrapping_add(range.start * self.strides[axis] * self.dtype.size());
        self.dims[axis] = range.len();
        self
    }

    /// Columns 0, 2, 4 and so on.
    pub fn even_cols(mut self) -> Self {
        (self.dims[2], self.strides[2]) = (self.dims[2].div_ceil(2), 2 * self.strides[2]);
        self
    }

    /// The left and the right half of the columns.
    pub fn halves(self) -> [Self; 2] {
        let half = self.dims[2] / 2;
        [0, half].map(|start| self.slice_cols(start..start + half))
    }

    /// A dense view with one dimension, for an operator that counts them. aclnn norms over as many as the weight has.
    pub fn as_vector(self) -> Self {
        Self { form: Form::Vector, ..self.with_cols(self.elements()) }
    }

    /// A dense view with two dimensions.
    pub fn as_matrix(self) -> Self {
        Self { form: Form::Matrix, ..self.with_cols(self.dims[2]) }
    }

    /// A dense view whose bytes are really in `format`.
    pub fn as_matrix_in(self, format: Format) -> Self {
        Self { form: if format == Format::ND { Form::Matrix } else { Form::Tiled }, ..self.as_matrix() }
    }

    pub fn format(&self) -> Format {
        if self.form == Form::Tiled { Format::FRACTAL_NZ } else { Format::ND }
    }

    /// A dense view as ATB takes it: a single matrix has two dimensions.
    pub fn for_atb(&self) -> Result<Tensor> {
        debug_assert!(self.is_dense());
        let first = if self.form == Form::Vector { 2 } else { usize::from(self.dims[0] == 1) };
        let tensor = Tensor::new(self.ptr.cast(), vendor_types(self.dtype).0, &self.dims[first..]);
        Ok(tensor.checked()?.with_format(self.format()))
    }

    pub fn for_aclnn(&self, aclnn: &Aclnn) -> Result<Descriptor> {
        let data =
            NonNull::new(self.ptr.cast()).ok_or_else(|| Error::invalid("an operand's address is null"))?;
        let [dims, strides] = [self.dims, self.strides].map(|values| values.map(|value| value as i64));
        let (dtype, [_, rows, cols]) = (vendor_types(self.dtype).0, dims);
        match self.form {
            Form::Stack => aclnn.tensor(data, dtype, dims, strides),
            Form::Matrix => aclnn.tensor(data, dtype, [rows, cols], [strides[1], strides[2]]),
            Form::Vector => aclnn.tensor(data, dtype, [cols], [1]),
            Form::Tiled => aclnn.tiled_codes(data, [rows, cols]),
        }
        .checked()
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
