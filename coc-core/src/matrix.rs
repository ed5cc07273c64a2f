//! The unchecked operand that backends work on.

use std::ops::Range;

use crate::DType;

/// A row-major matrix in host or device memory. It borrows nothing and is never dereferenced here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The first element, aligned to the dtype's size. It may dangle if the matrix is empty.
    pub ptr: *mut u8,
    /// The elements' type.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// The number of adjacent elements in a row.
    pub cols: usize,
    /// The distance between rows in elements, at least `cols`.
    pub pitch: usize,
}

// SAFETY: a `Matrix` is only an address with extents; whoever dereferences it must justify that.
unsafe impl Send for Matrix {}
// SAFETY: a shared `Matrix` gives only copies of that address and those extents.
unsafe impl Sync for Matrix {}

impl Matrix {
    /// What stands for an operand that a call lacks.
    pub const EMPTY: Self = Self { ptr: std::ptr::null_mut(), dtype: DType::F32, rows: 0, cols: 0, pitch: 0 };

    /// A matrix whose rows follow each other without gaps.
    pub fn packed(ptr: *mut u8, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { ptr, dtype, rows, cols, pitch: cols }
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    /// Whether its elements are one run of bytes.
    pub fn is_packed(&self) -> bool {
        self.rows <= 1 || self.cols == 0 || self.pitch == self.cols
    }

    /// The bytes of one row.
    pub fn row_bytes(&self) -> usize {
        self.cols * self.dtype.size()
    }

    /// The bytes of all elements, gaps left out.
    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    /// The same extents, starting `elements` further on.
    pub fn offset(self, elements: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(elements.wrapping_mul(self.dtype.size())), ..self }
    }

    /// The given rows.
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        debug_assert!(rows.start <= rows.end && rows.end <= self.rows);
        Self { rows: rows.len(), ..self.offset(rows.start.wrapping_mul(self.pitch)) }
    }

    /// The given columns.
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        debug_assert!(cols.start <= cols.end && cols.end <= self.cols);
        Self { cols: cols.len(), ..self.offset(cols.start) }
    }

    /// Whether the two name the same elements.
    pub fn is_same(&self, other: &Self) -> bool {
        *self == Self { pitch: if self.rows > 1 { other.pitch } else { self.pitch }, ..*other }
    }

    /// Whether the two share a byte. Column ranges of one buffer that only interleave do not.
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.is_empty() || other.is_empty() {
            return false;
        }
        let (mine, theirs) = (self.span(), other.span());
        if mine.end <= theirs.start || theirs.end <= mine.start {
            return false;
        }
        let (few, many) = if self.rows <= other.rows { (self, other) } else { (other, self) };
        (0..few.rows).any(|row| many.touches(few.slice_rows(row..row + 1).span()))
    }

    /// The addresses from the first byte to just past the last.
    fn span(&self) -> Range<usize> {
        let start = self.ptr.addr();
        start..start + (self.rows - 1) * self.pitch * self.dtype.size() + self.row_bytes()
    }

    fn touches(&self, bytes: Range<usize>) -> bool {
        let (start, step) = (self.ptr.addr(), self.pitch * self.dtype.size());
        let first_row_ending_later = match bytes.start.checked_sub(start + self.row_bytes()) {
            Some(gap) => gap / step + 1,
            None => 0,
        };
        first_row_ending_later < self.rows && start + first_row_ending_later * step < bytes.end
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn overlap_agrees_with_comparing_every_byte() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = || {
            let (dtype, cols) = (DType::ALL[rng.usize(..DType::ALL.len())], rng.usize(..5));
            let ptr = std::ptr::without_provenance_mut(64 + rng.usize(..24) * dtype.size());
            Matrix { ptr, dtype, rows: rng.usize(..5), cols, pitch: cols + rng.usize(..6) }
        };
        let bytes = |m: &Matrix| -> HashSet<usize> {
            let starts = (0..m.rows).map(|row| m.ptr.addr() + row * m.pitch * m.dtype.size());
            starts.flat_map(|start| start..start + m.row_bytes()).collect()
        };
        for _ in 0..5000 {
            let (a, b) = (random(), random());
            assert_eq!(a.overlaps(&b), !bytes(&a).is_disjoint(&bytes(&b)), "{a:?} {b:?}");
        }
    }
}
