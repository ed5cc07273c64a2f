//! Tensors in host memory.

use coc_core::Float;
use coc_ops::{Context, DType, Result, Tensor, TensorView, TensorViewMut, bf16, f16};

/// An operand or a result, in one of the dtypes that the library computes on.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    shape: Vec<usize>,
    elements: Elements,
}

#[derive(Clone, Debug, PartialEq)]
enum Elements {
    F16(Vec<f16>),
    BF16(Vec<bf16>),
    F32(Vec<f32>),
}

/// Expected values.
#[derive(Clone, Debug, PartialEq)]
pub struct Values {
    /// The extent of each dimension.
    pub shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f64>,
}

/// Runs `$body` on the vector inside, whatever its type.
macro_rules! with_elements {
    ($elements:expr, $vector:ident => $body:expr) => {
        match $elements {
            Elements::F16($vector) => $body,
            Elements::BF16($vector) => $body,
            Elements::F32($vector) => $body,
        }
    };
}

/// The rows and columns that a shape flattens to. A scalar is one element.
pub(crate) fn extents(shape: &[usize]) -> (usize, usize) {
    let Some((&cols, leading)) = shape.split_last() else { return (1, 1) };
    (leading.iter().fold(1, |rows: usize, &extent| rows.saturating_mul(extent)), cols)
}

/// Panics for a dtype that is only moved. Case files and downloads refuse those first.
pub(crate) fn float_of(dtype: DType) -> Float {
    dtype.float().expect("the reference only computes on floats")
}

/// `value` rounded to `dtype`, by way of f32. `half` drops an f64's low bits first, and then sees false ties.
pub(crate) fn round_to(dtype: DType, value: f64) -> f64 {
    match float_of(dtype) {
        Float::F16 => f16::from_f32(value as f32).to_f64(),
        Float::BF16 => bf16::from_f32(value as f32).to_f64(),
        Float::F32 => f64::from(value as f32),
    }
}

impl HostTensor {
    /// A matrix whose element in each row and column is `element`, rounded to `dtype`.
    pub fn from_fn(
        dtype: DType,
        (rows, cols): (usize, usize),
        mut element: impl FnMut(usize, usize) -> f32,
    ) -> Self {
        let values = (0..rows * cols).map(|index| element(index / cols, index % cols));
        let elements = match float_of(dtype) {
            Float::F16 => Elements::F16(values.map(f16::from_f32).collect()),
            Float::BF16 => Elements::BF16(values.map(bf16::from_f32).collect()),
            Float::F32 => Elements::F32(values.collect()),
        };
        Self { shape: vec![rows, cols], elements }
    }

    /// A matrix from its rows, which must be equally long.
    pub fn from_rows<const COLS: usize>(dtype: DType, rows: &[[f32; COLS]]) -> Self {
        Self::from_fn(dtype, (rows.len(), COLS), |row, col| rows[row][col])
    }

    /// From little-endian bytes, which must fill `shape`.
    pub(crate) fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        fn read<T, const BYTES: usize>(bytes: &[u8], element: impl Fn([u8; BYTES]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().copied().map(element).collect()
        }
        let elements = match float_of(dtype) {
            Float::F16 => Elements::F16(read(bytes, f16::from_le_bytes)),
            Float::BF16 => Elements::BF16(read(bytes, bf16::from_le_bytes)),
            Float::F32 => Elements::F32(read(bytes, f32::from_le_bytes)),
        };
        Self { shape: shape.to_vec(), elements }
    }

    /// Its transpose, as a matrix.
    pub(crate) fn transposed(&self) -> Self {
        let (rows, cols) = self.extents();
        Self::from_fn(self.dtype(), (cols, rows), |row, col| self.at(col * cols + row) as f32)
    }

    /// A copy of `view`, which is on the host or on the device of `ctx`.
    pub fn download(ctx: &Context, view: TensorView) -> Result<Self> {
        view.dtype().float()?;
        let mut host = Self::from_fn(view.dtype(), (view.rows(), view.cols()), |_, _| 0.0);
        let target = with_elements!(&mut host.elements, vector => TensorViewMut::new(vector, &host.shape))?;
        ctx.copy(view, target)?;
        Ok(host)
    }

    /// A copy on the device of `ctx`.
    pub fn upload(&self, ctx: &Context) -> Result<Tensor> {
        with_elements!(&self.elements, vector => ctx.tensor(vector, &self.shape))
    }

    /// Borrows it, on the host.
    pub fn view(&self) -> Result<TensorView<'_>> {
        with_elements!(&self.elements, vector => TensorView::new(vector, &self.shape))
    }

    /// The elements as little-endian bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        with_elements!(&self.elements, vector => vector.iter().flat_map(|element| element.to_le_bytes()).collect())
    }

    /// The elements, widened.
    pub fn to_values(&self) -> Values {
        Values { shape: self.shape.clone(), values: self.iter().collect() }
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        match self.elements {
            Elements::F16(_) => DType::F16,
            Elements::BF16(_) => DType::BF16,
            Elements::F32(_) => DType::F32,
        }
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The rows and columns that it flattens to.
    pub fn extents(&self) -> (usize, usize) {
        extents(&self.shape)
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        with_elements!(&self.elements, vector => vector.len())
    }

    /// The elements, in row-major order.
    pub fn iter(&self) -> impl Iterator<Item = f64> + Clone {
        (0..self.count()).map(|index| self.at(index))
    }

    /// The element at `index`, in row-major order.
    pub fn at(&self, index: usize) -> f64 {
        with_elements!(&self.elements, vector => f64::from(vector[index]))
    }
}
