//! Rectangles of a matrix, and the cutting of an output into them.

use coc_core::Matrix;

use super::float_matrix::FloatMatrix;

#[derive(Clone, Copy)]
pub struct Rect {
    pub row: usize,
    pub rows: usize,
    pub col: usize,
    pub cols: usize,
}

impl Rect {
    #[inline(always)]
    pub fn of(self, matrix: FloatMatrix) -> FloatMatrix {
        FloatMatrix { ptr: matrix.address(self.row, self.col), rows: self.rows, cols: self.cols, ..matrix }
    }

    #[inline(always)]
    pub fn transposed_if(self, transposed: bool) -> Self {
        if transposed {
            Self { row: self.col, rows: self.cols, col: self.row, cols: self.rows }
        } else {
            self
        }
    }
}

/// The start and length of each piece, when `0..extent` is cut into pieces of `size`.
#[inline(always)]
pub fn pieces(extent: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        next += size;
        (start < extent).then(|| (start, size.min(extent - start)))
    })
}

/// An extent, cut into nearly equal pieces.
#[derive(Clone, Copy)]
pub struct Cut {
    extent: usize,
    size: usize,
    pub count: usize,
}

impl Cut {
    /// Cuts into about `count` pieces, which start at multiples of `unit`. The extent is not 0.
    #[inline]
    pub fn new(extent: usize, count: usize, unit: usize) -> Self {
        if count == 1 {
            return Self { extent, size: extent, count };
        }
        let size = extent.div_ceil(count).next_multiple_of(unit);
        Self { extent, size, count: extent.div_ceil(size) }
    }

    #[inline]
    fn piece(self, index: usize) -> (usize, usize) {
        let start = index * self.size;
        (start, self.size.min(self.extent - start))
    }
}

/// An output, cut into blocks.
#[derive(Clone, Copy)]
pub struct Grid {
    pub rows: Cut,
    pub cols: Cut,
}

impl Grid {
    /// Makes at least `count` blocks if there is room. It cuts columns only if there are too few rows.
    #[inline]
    pub fn of_rows(matrix: &Matrix, count: usize) -> Self {
        let rows = Cut::new(matrix.rows, count.min(matrix.rows), 1);
        Self { rows, cols: Cut::new(matrix.cols, count.div_ceil(count.min(matrix.rows)), 64) }
    }

    /// Makes about `count` blocks, and cuts no row.
    #[inline]
    pub fn of_whole_rows(matrix: &Matrix, count: usize) -> Self {
        Self { rows: Cut::new(matrix.rows, count, 1), cols: Cut::new(matrix.cols, 1, 1) }
    }

    /// Makes blocks of at most `most` rows and columns, which start at multiples of `unit`, which divides `most`.
    /// It cuts columns before rows, so that each thread reads its own part of the weight.
    #[inline]
    pub fn of_product(out: &Matrix, most: [usize; 2], unit: [usize; 2], threads: usize) -> Self {
        let (mut row_count, mut col_count) = (out.rows.div_ceil(most[0]), out.cols.div_ceil(most[1]));
        if threads > 1 {
            let wanted = (row_count * col_count).next_multiple_of(threads);
            col_count = wanted.div_ceil(row_count).min(out.cols.div_ceil(unit[1]));
            row_count = row_count.max(wanted.div_ceil(col_count));
        }
        let (rows, cols) = (Cut::new(out.rows, row_count, unit[0]), Cut::new(out.cols, col_count, unit[1]));
        // The kernels' writes to scratch rest on this.
        assert!(rows.size <= most[0] && cols.size <= most[1], "a block is larger than {most:?}");
        Self { rows, cols }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.rows.count * self.cols.count
    }

    #[inline]
    pub fn block(&self, index: usize) -> Rect {
        let (row, rows) = self.rows.piece(index / self.cols.count);
        let (col, cols) = self.cols.piece(index % self.cols.count);
        Rect { row, rows, col, cols }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A larger block would run over its scratch.
    #[test]
    fn a_product_is_covered_by_blocks_within_the_limits() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (unit, threads) = ([rng.usize(1..13), rng.usize(1..65)], rng.usize(1..20));
            let most = unit.map(|unit| unit * rng.usize(1..40));
            let [rows, cols] = most.map(|most| rng.usize(1..=8 * most));
            let out = Matrix::packed(std::ptr::null_mut(), coc_core::DType::F32, rows, cols);
            let grid = Grid::of_product(&out, most, unit, threads);
            let blocks = || (0..grid.count()).map(|index| grid.block(index));
            let fits = |block: Rect| {
                block.rows <= most[0]
                    && block.cols <= most[1]
                    && block.row % unit[0] + block.col % unit[1] == 0
            };
            assert!(blocks().all(fits), "{rows}x{cols} within {most:?}, for {threads} threads");
            assert_eq!(blocks().map(|block| block.rows * block.cols).sum::<usize>(), rows * cols);
        }
    }
}
