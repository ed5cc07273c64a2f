//! The operand of arithmetic.

use coc_core::{Float, Matrix, Result};

use super::simd::element_size;

/// A [`Matrix`] whose dtype is known to be a float, so that no kernel can fail or guess inside the pool.
#[derive(Clone, Copy)]
pub struct FloatMatrix {
    pub ptr: *mut u8,
    pub dtype: Float,
    pub rows: usize,
    pub cols: usize,
    pub pitch: usize,
}

// SAFETY: it is only an address with extents; whoever dereferences it must justify that.
unsafe impl Sync for FloatMatrix {}

impl FloatMatrix {
    #[inline]
    pub fn new(Matrix { ptr, dtype, rows, cols, pitch }: Matrix) -> Result<Self> {
        Ok(Self { ptr, dtype: dtype.float()?, rows, cols, pitch })
    }

    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.cols * element_size(self.dtype)
    }

    /// The same extents, starting `elements` further on.
    #[inline(always)]
    pub fn offset(self, elements: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(elements.wrapping_mul(element_size(self.dtype))), ..self }
    }

    /// The address of an element, which need not exist.
    #[inline(always)]
    pub fn address(&self, row: usize, col: usize) -> *mut u8 {
        self.offset(row.wrapping_mul(self.pitch).wrapping_add(col)).ptr
    }
}
