//! Copies of operand blocks into scratch.

use coc_core::{DType, Element, Matrix};

use crate::compute::block::{address, pieces};
use crate::compute::isa::Isa;
use crate::compute::simd::{MAX_LANES, Routine, Simd};

/// A copy of `from` to rows of scratch, which have room for whole vectors.
pub struct Packing {
    pub from: Matrix,
    /// Whether K runs along each row of `from`, and not down its columns.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only pairs read it"))]
    pub k_along_rows: bool,
    pub transpose: bool,
    pub to: *mut f32,
    pub pitch: usize,
}

impl Packing {
    /// Copies as f32.
    #[inline]
    pub unsafe fn widen(self, isa: Isa) {
        let Self { from, to, pitch, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            match self.transpose {
                true => isa.run(&mut Transpose { from, to, pitch }),
                false => isa.run(&mut Widen { from, to, pitch }),
            }
        }
    }
}

/// Copies rows. `to` has room for whole vectors, whose spare lanes become 0.
struct Widen {
    from: Matrix,
    to: *mut f32,
    pitch: usize,
}

impl Routine for Widen {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let Self { from, to, pitch } = *self;
        let whole = from.cols / S::LANES * S::LANES;
        // SAFETY: only `from`'s columns are read, and `to` has room.
        unsafe {
            with_element!(from.dtype, T => for row in 0..from.rows {
                let (source, target) = (address(&from, row, 0).cast::<T>(), to.wrapping_add(row * pitch));
                for col in (0..whole).step_by(S::LANES) {
                    S::load_as(T::DTYPE, source.wrapping_add(col).cast()).store(target.wrapping_add(col));
                }
                if whole < from.cols {
                    let rest = S::load_first(T::DTYPE, source.wrapping_add(whole).cast(), from.cols - whole);
                    rest.store(target.wrapping_add(whole));
                }
            });
        }
    }
}

/// Copies columns to rows. `to` has room for whole vectors, whose spare lanes repeat the last one.
struct Transpose {
    from: Matrix,
    to: *mut f32,
    pitch: usize,
}

impl Routine for Transpose {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { with_element!(self.from.dtype, T => transpose::<S, T>(self.from, self.to, self.pitch)) }
    }
}

#[inline(always)]
unsafe fn transpose<S: Simd, T: Element>(from: Matrix, to: *mut f32, pitch: usize) {
    // Two bf16 move through the shuffles as one lane, which halves their number.
    let paired = matches!(T::DTYPE, DType::BF16);
    let width = if paired { 2 * S::LANES } else { S::LANES };
    for (row, rows) in pieces(from.rows, S::LANES) {
        let whole = if rows == S::LANES { from.cols / width * width } else { 0 };
        // SAFETY: only `from`'s rows and columns are read, and one row of `to` is written for each column.
        unsafe {
            for col in (0..whole).step_by(width) {
                let (source, target) =
                    (address(&from, row, col).cast::<T>(), to.wrapping_add(col * pitch + row));
                let mut square = [S::zero(); MAX_LANES];
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    let source = source.wrapping_add(i.wrapping_mul(from.pitch));
                    *vector =
                        if paired { S::load(source.cast()) } else { S::load_as(T::DTYPE, source.cast()) };
                }
                S::transpose(&mut square);
                for (i, vector) in square[..S::LANES].iter().enumerate() {
                    if paired {
                        vector.low_half_up().store(target.wrapping_add(2 * i * pitch));
                        vector.and_bits(0xffff_0000).store(target.wrapping_add((2 * i + 1) * pitch));
                    } else {
                        vector.store(target.wrapping_add(i * pitch));
                    }
                }
            }
            for col in (whole..from.cols).step_by(S::LANES) {
                let cols = S::LANES.min(from.cols - col);
                let mut square = [S::zero(); MAX_LANES];
                for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
                    *vector = S::load_first(T::DTYPE, address(&from, row + i.min(rows - 1), col), cols);
                }
                S::transpose(&mut square);
                for (i, vector) in square[..cols].iter().enumerate() {
                    vector.store(to.wrapping_add((col + i) * pitch + row));
                }
            }
        }
    }
}
