//! Copies of operand blocks into scratch.

use coc_core::Float;

use crate::compute::block::pieces;
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::simd::{FloatElement, MAX_LANES, Routine, Simd, widens_in_pairs, with_element};

/// A copy of `from` to rows of scratch, which have room for whole vectors. As a routine, it widens to f32.
pub struct Packing {
    pub from: FloatMatrix,
    /// The dtype whose values the copy holds. If it is not `from`'s, that is f32, and there is no transpose.
    pub precision: Float,
    /// Whether K runs along each row of `from`, and not down its columns.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only bf16_dot reads it"))]
    pub k_along_rows: bool,
    pub transpose: bool,
    pub to: *mut f32,
    pub pitch: usize,
}

impl Routine for Packing {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: `from` is valid, and `to` has a row of whole vectors for each row that is written.
        unsafe {
            with_element!(self.precision, T => match (self.transpose, self.from.dtype == T::DTYPE) {
                (true, _) => transpose::<S, T>(self),
                (false, true) => widen::<S, T>(self, Float::F32),
                (false, false) => widen::<S, f32>(self, T::DTYPE),
            });
        }
    }
}

/// Copies rows, rounded to `round_to`. The spare lanes of a row's last vector become 0.
#[inline(always)]
unsafe fn widen<S: Simd, T: FloatElement>(&Packing { from, to, pitch, .. }: &Packing, round_to: Float) {
    let whole = from.cols / S::LANES * S::LANES;
    for row in 0..from.rows {
        let (source, target) = (from.address(row, 0).cast::<T>(), to.wrapping_add(row * pitch));
        // SAFETY: only `from`'s columns are read, and `to` has room for whole vectors.
        unsafe {
            for col in (0..whole).step_by(S::LANES) {
                let vector = S::load_as(T::DTYPE, source.wrapping_add(col).cast());
                vector.rounded_to(round_to).store(target.wrapping_add(col));
            }
            if whole < from.cols {
                let rest = S::load_first(T::DTYPE, source.wrapping_add(whole).cast(), from.cols - whole);
                rest.rounded_to(round_to).store(target.wrapping_add(whole));
            }
        }
    }
}

/// Copies columns to rows. The spare lanes of a row's last vector repeat its last element.
#[inline(always)]
unsafe fn transpose<S: Simd, T: FloatElement>(&Packing { from, to, pitch, .. }: &Packing) {
    // Two bf16 move through the shuffles as one lane, which halves their number.
    let paired = widens_in_pairs(T::DTYPE);
    let width = if paired { 2 * S::LANES } else { S::LANES };
    for (row, rows) in pieces(from.rows, S::LANES) {
        let whole = if rows == S::LANES { from.cols / width * width } else { 0 };
        // SAFETY: only `from`'s rows and columns are read, and one row of `to` is written for each column.
        unsafe {
            for col in (0..whole).step_by(width) {
                let (source, target) =
                    (from.address(row, col).cast::<T>(), to.wrapping_add(col * pitch + row));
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
                    *vector = S::load_first(T::DTYPE, from.address(row + i.min(rows - 1), col), cols);
                }
                S::transpose(&mut square);
                for (i, vector) in square[..cols].iter().enumerate() {
                    vector.store(to.wrapping_add((col + i) * pitch + row));
                }
            }
        }
    }
}
