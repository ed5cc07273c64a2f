//! The one element-wise loop: it sums partials, finishes a GEMM, and converts.

use coc_core::{ActivationFn, Epilogue, Result, Sum};

use super::activation::activate;
use super::block::Rect;
use super::float_matrix::FloatMatrix;
use super::simd::{FloatElement, Routine, Simd, with_element};

/// `out = activation(scale * (part 0 + part 1 + ...) + addend)`. All have `out`'s extents, and `out`
/// may be the first part or the addend.
#[derive(Clone, Copy)]
pub struct Combine {
    pub first: FloatMatrix,
    pub count: usize,
    pub stride: usize,
    pub scale: f32,
    /// A bias is an addend whose pitch is 0.
    pub addend: Option<FloatMatrix>,
    pub activation: ActivationFn,
    pub out: FloatMatrix,
}

impl Combine {
    /// Fails if an operand is no float.
    #[inline]
    pub fn new(sum: &Sum) -> Result<Self> {
        // Every field is named, so that a new operand of the epilogue does not compile until it is applied.
        let Sum {
            first,
            count,
            stride,
            epilogue: Epilogue { bias, activation, gated: _ },
            residual: _,
            norm: _,
            out,
        } = *sum;
        let (first, out) = (FloatMatrix::new(first)?, FloatMatrix::new(out)?);
        let addend = bias.map(FloatMatrix::new).transpose()?.map(|bias| FloatMatrix { pitch: 0, ..bias });
        Ok(Self { first, count, stride, scale: 1.0, addend, activation: activation.exhaustive(), out })
    }

    /// The part of the work that writes `block` of the output.
    #[inline]
    pub fn within(&self, block: Rect) -> Self {
        let Self { first, count, stride, scale, addend, activation, out } = *self;
        let addend = addend.map(|addend| block.of(addend));
        Self { first: block.of(first), count, stride, scale, addend, activation, out: block.of(out) }
    }

    /// Writes `N` whole vectors, or `count` elements if `N` is 1.
    #[inline(always)]
    unsafe fn span<S: Simd, const N: usize>(&self, row: usize, col: usize, count: usize) {
        // SAFETY: the span lies within `out`'s extents, which all operands have.
        unsafe {
            let mut values = [S::zero(); N];
            if self.count > 0 {
                values = load(&self.first, row, col, count);
            }
            for part in 1..self.count {
                add(&mut values, load(&self.first.offset(part * self.stride), row, col, count));
            }
            for value in &mut values {
                *value = value.mul(S::splat(self.scale));
            }
            if let Some(addend) = &self.addend {
                add(&mut values, load(addend, row, col, count));
            }
            if !matches!(self.activation, ActivationFn::None) {
                // A copy, so that `values` stays in registers even if this long loop is not unrolled.
                let mut activated = values;
                for value in &mut activated {
                    *value = activate(self.activation, *value);
                }
                values = activated;
            }
            store(values, &self.out, row, col, count);
        }
    }
}

impl Routine for Combine {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // As wide as a GEMM's register tile.
        const VECTORS: usize = 3;
        let this = *self;
        let cols = this.out.cols;
        for row in 0..this.out.rows {
            let mut col = 0;
            while col + VECTORS * S::LANES <= cols {
                // SAFETY: the span ends within the row.
                unsafe { this.span::<S, VECTORS>(row, col, S::LANES) };
                col += VECTORS * S::LANES;
            }
            while col < cols {
                // SAFETY: the span ends within the row.
                unsafe { this.span::<S, 1>(row, col, S::LANES.min(cols - col)) };
                col += S::LANES;
            }
        }
    }
}

#[inline(always)]
unsafe fn add<S: Simd, const N: usize>(values: &mut [S; N], others: [S; N]) {
    for i in 0..N {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        values[i] = unsafe { values[i].add(others[i]) };
    }
}

#[inline(always)]
unsafe fn load<S: Simd, const N: usize>(from: &FloatMatrix, row: usize, col: usize, count: usize) -> [S; N] {
    let start = from.address(row, col);
    // SAFETY: `span` asks only for elements within `from`.
    unsafe {
        if N == 1 {
            return [S::load_first(from.dtype, start, count); N];
        }
        let mut values = [S::zero(); N];
        with_element!(from.dtype, T => for (i, value) in values.iter_mut().enumerate() {
            *value = S::load_as(T::DTYPE, start.wrapping_add(i * S::LANES * size_of::<T>()));
        });
        values
    }
}

#[inline(always)]
unsafe fn store<S: Simd, const N: usize>(
    values: [S; N],
    to: &FloatMatrix,
    row: usize,
    col: usize,
    count: usize,
) {
    let start = to.address(row, col);
    // SAFETY: `span` asks only for elements within `to`.
    unsafe {
        if N == 1 {
            return values[0].store_first(to.dtype, start, count);
        }
        with_element!(to.dtype, T => for (i, value) in values.iter().enumerate() {
            value.store_as(T::DTYPE, start.wrapping_add(i * S::LANES * size_of::<T>()));
        });
    }
}
