//! How much of a matrix is staged at a time.

use std::ops::Range;

use coc_core::schedule::Schedule;
use coc_core::{DType, Gemm, Matrix};

/// The most bytes of any one staged operand at one time.
pub(super) const STAGING_BYTES: usize = 64 << 20;

/// The part of a matrix that lies in scratch at one time.
#[derive(Clone, Copy)]
pub(super) struct Staging {
    dtype: DType,
    pub(super) rows: usize,
    cols: usize,
}

impl Staging {
    pub(super) fn new(dtype: DType, rows: usize, cols: usize) -> Self {
        let fitting = (STAGING_BYTES / (dtype.size() * cols.max(1))).max(1);
        // Whole tiles, so that no piece but the last ends in a partial one.
        Self { dtype, rows: rows.min(if fitting > 256 { fitting / 256 * 256 } else { fitting }), cols }
    }

    /// For `rows` rows of the input of `gemm`, if they must be rounded.
    pub(super) fn of_input(gemm: &Gemm, rows: usize) -> Option<Self> {
        (gemm.a.dtype != gemm.b.dtype).then(|| Self::new(gemm.b.dtype, rows, gemm.a.cols))
    }

    /// For `rows` rows of the result of `gemm`. They stay in f32 until after the epilogue, and so are rounded once.
    pub(super) fn of_result(gemm: &Gemm, rows: usize) -> Self {
        Self::new(DType::F32, rows, gemm.extents().2)
    }

    pub(super) fn bytes(self) -> usize {
        (self.rows * self.cols * self.dtype.size()).next_multiple_of(Schedule::ALIGNMENT)
    }

    /// The pieces of a matrix with `rows` rows, and the place of each at `memory`.
    pub(super) fn pieces(self, rows: usize, memory: *mut u8) -> impl Iterator<Item = (Range<usize>, Matrix)> {
        (0..rows).step_by(self.rows).map(move |start| {
            let piece = start..rows.min(start + self.rows);
            (piece.clone(), Matrix::packed(memory, self.dtype, piece.len(), self.cols))
        })
    }
}
