//! Tensors in host memory.

use coc_core::Float;
use coc_ops::{Context, DType, F8E4M3, Result, Tensor, TensorView, TensorViewMut, bf16, f16};

use crate::e4m3;

/// The dtypes of a quantised weight.
pub(crate) const CODES: [DType; 2] = [DType::I8, DType::F8E4M3];

/// An operand or a result, in one of the dtypes that the library computes on, or codes in i8 or fp8.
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
    I8(Vec<i8>),
    Fp8(Vec<F8E4M3>),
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
        with_elements!($elements, $vector => $body, fp8 => $body)
    };
    ($elements:expr, $vector:ident => $body:expr, fp8 => $fp8:expr) => {
        match $elements {
            Elements::F16($vector) => $body,
            Elements::BF16($vector) => $body,
            Elements::F32($vector) => $body,
            Elements::I8($vector) => $body,
            Elements::Fp8($vector) => $fp8,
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

/// Which of the two dtypes of codes it is. Panics for any other.
fn is_fp8(dtype: DType) -> bool {
    assert!(CODES.contains(&dtype), "a host tensor cannot hold {dtype}");
    dtype == DType::F8E4M3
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
        let (mut row, mut col) = (0, 0);
        let values = (0..rows * cols).map(|_| {
            let value = element(row, col);
            (row, col) = if col + 1 == cols { (row + 1, 0) } else { (row, col + 1) };
            value
        });
        let elements = match dtype.float() {
            Ok(Float::F16) => Elements::F16(values.map(f16::from_f32).collect()),
            Ok(Float::BF16) => Elements::BF16(values.map(bf16::from_f32).collect()),
            Ok(Float::F32) => Elements::F32(values.collect()),
            Err(_) if is_fp8(dtype) => {
                Elements::Fp8(values.map(|value| F8E4M3::from_bits(e4m3::bits(value.into()))).collect())
            }
            Err(_) => Elements::I8(values.map(|value| value as i8).collect()),
        };
        Self { shape: vec![rows, cols], elements }
    }

    pub(crate) fn zeros(dtype: DType, (rows, cols): (usize, usize)) -> Self {
        Self::from_bytes(dtype, &[rows, cols], &vec![0; rows * cols * dtype.size()])
    }

    /// A matrix from its rows, which must be equally long.
    pub fn from_rows<const COLS: usize>(dtype: DType, rows: &[[f32; COLS]]) -> Self {
        Self::from_fn(dtype, (rows.len(), COLS), |row, col| rows[row][col])
    }

    /// From little-endian bytes, which must fill `shape`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        fn read<T, const BYTES: usize>(bytes: &[u8], element: impl Fn([u8; BYTES]) -> T) -> Vec<T> {
            bytes.as_chunks().0.iter().copied().map(element).collect()
        }
        let elements = match dtype.float() {
            Ok(Float::F16) => Elements::F16(read(bytes, f16::from_le_bytes)),
            Ok(Float::BF16) => Elements::BF16(read(bytes, bf16::from_le_bytes)),
            Ok(Float::F32) => Elements::F32(read(bytes, f32::from_le_bytes)),
            Err(_) if is_fp8(dtype) => Elements::Fp8(read(bytes, |[bits]| F8E4M3::from_bits(bits))),
            Err(_) => Elements::I8(read(bytes, i8::from_le_bytes)),
        };
        Self { shape: shape.to_vec(), elements }
    }

    /// The same elements in a `shape` that has as many.
    pub(crate) fn with_shape(self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), ..self }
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
        with_elements!(
            &self.elements,
            vector => vector.iter().flat_map(|element| element.to_le_bytes()).collect(),
            fp8 => vector.iter().map(|code| code.to_bits()).collect()
        )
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
            Elements::I8(_) => DType::I8,
            Elements::Fp8(_) => DType::F8E4M3,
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

    /// `count` codes that lie `stride` apart, from the one at `first`. It is faster than `at`.
    pub(crate) fn codes(&self, first: usize, stride: usize, count: usize) -> Vec<f64> {
        let indices = (0..count).map(|step| first + step * stride);
        with_elements!(
            &self.elements,
            vector => indices.map(|index| f64::from(vector[index])).collect(),
            fp8 => indices.map(|index| e4m3::value(vector[index].to_bits())).collect()
        )
    }

    /// The element at `index`, in row-major order.
    pub fn at(&self, index: usize) -> f64 {
        with_elements!(&self.elements, vector => f64::from(vector[index]), fp8 => e4m3::value(vector[index].to_bits()))
    }
}
