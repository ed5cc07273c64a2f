//! The RMSNorm of rows, each straight after its sum.

use coc_core::{Float, Norm, Result};

use super::block::{Rect, pieces};
use super::combine::{Combine, load, store};
use super::float_matrix::FloatMatrix;
use super::isa::Isa;
use super::scratch::ThreadScratch;
use super::simd::{Routine, Simd};

/// The columns that are made and squared in one go. They fit the first-level cache, and adding the squares in such
/// runs keeps the rounding error of a long row small.
const RUN: usize = 1024;
/// A row's first values are kept from the pass that squares them. Any others are made again, one run at a time.
const KEPT: usize = ThreadScratch::B_LEN - RUN;
/// The vectors of one step, whose additions do not wait for each other.
const VECTORS: usize = 4;

const _: () = assert!(KEPT.is_multiple_of(RUN));

/// `out = norm(h)`, where `sum` makes h and names `out`.
pub struct NormedSum {
    sum: Combine,
    norm: Norm<FloatMatrix>,
}

impl NormedSum {
    /// Fails if the weight is no float.
    pub fn new(sum: Combine, Norm { weight, eps, offset }: Norm) -> Result<Self> {
        Ok(Self { sum, norm: Norm { weight: FloatMatrix::new(weight)?, eps, offset } })
    }

    /// # Safety
    /// The operands are valid, and no other thread touches this row of them.
    pub unsafe fn write_row(&self, isa: Isa, row: usize, scratch: &mut ThreadScratch) {
        let (Norm { weight, eps, offset }, width, kept) = (self.norm, self.sum.out.cols, scratch.b());
        let runs = || {
            pieces(width, RUN).map(move |(col, cols)| {
                let ptr = kept.wrapping_add(col.min(KEPT)).cast();
                let h = FloatMatrix { ptr, dtype: Float::F32, rows: 1, cols, pitch: cols };
                (Rect { row, rows: 1, col, cols }, h)
            })
        };
        let mut squares = SumOfSquares { h: self.sum.out, total: 0.0 };
        for (run, h) in runs() {
            squares.h = h;
            // SAFETY: the run lies within the operands, and `h` within scratch.
            unsafe {
                isa.run(&mut Combine { out: h, ..self.sum.within(run) });
                isa.run(&mut squares);
            }
        }
        let factor = (squares.total / width as f64 + f64::from(eps)).sqrt().recip() as f32;
        for (run, h) in runs() {
            let (weight, out) = (Rect { row: 0, ..run }.of(weight), run.of(self.sum.out));
            // SAFETY: the run lies within the operands, and `h` within scratch. If `out` is the part, this run of
            // it has not been written yet.
            unsafe {
                if run.col >= KEPT {
                    let sum = Combine { out: h, ..self.sum.within(run) };
                    // The residual already holds the total.
                    isa.run(&mut sum.residual.map_or(sum, |residual| Combine::convert(residual, h)));
                }
                isa.run(&mut Rescale { h, factor, weight, offset, out });
            }
        }
    }
}

/// Adds the squares of one row of f32 to `total`.
struct SumOfSquares {
    h: FloatMatrix,
    total: f64,
}

impl Routine for SumOfSquares {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let (h, step) = (self.h.ptr.cast::<f32>(), VECTORS * S::LANES);
        let (whole, cols) = (self.h.cols / step * step, self.h.cols);
        // SAFETY: only the row's columns are read.
        unsafe {
            let mut totals = [S::zero(); VECTORS];
            for col in (0..whole).step_by(step) {
                for (i, total) in totals.iter_mut().enumerate() {
                    let value = S::load(h.wrapping_add(col + i * S::LANES));
                    *total = value.mul_add(value, *total);
                }
            }
            for col in (whole..cols).step_by(S::LANES) {
                let value = S::load_first(Float::F32, h.wrapping_add(col).cast(), S::LANES.min(cols - col));
                totals[0] = value.mul_add(value, totals[0]);
            }
            self.total += S::sum_each(totals).into_iter().map(f64::from).sum::<f64>();
        }
    }
}

/// `out = h * factor * (offset + weight)`, for one row.
#[derive(Clone, Copy)]
struct Rescale {
    /// f32.
    h: FloatMatrix,
    factor: f32,
    weight: FloatMatrix,
    offset: f32,
    out: FloatMatrix,
}

impl Rescale {
    /// Writes `N` whole vectors, or `count` elements if `N` is 1.
    #[inline(always)]
    unsafe fn span<S: Simd, const N: usize>(&self, col: usize, count: usize) {
        // SAFETY: the span lies within the row, whose length all operands have.
        unsafe {
            let mut values = load::<S, N>(&FloatMatrix { dtype: Float::F32, ..self.h }, 0, col, count);
            let weights = load::<S, N>(&self.weight, 0, col, count);
            for i in 0..N {
                // In this order a subnormal h is rounded only once.
                values[i] = values[i].mul(S::splat(self.factor).mul(weights[i].add(S::splat(self.offset))));
            }
            store(values, &self.out, 0, col, count);
        }
    }
}

impl Routine for Rescale {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let (this, step) = (*self, VECTORS * S::LANES);
        let (whole, cols) = (this.out.cols / step * step, this.out.cols);
        // SAFETY: each span ends within the row.
        unsafe {
            for col in (0..whole).step_by(step) {
                this.span::<S, VECTORS>(col, S::LANES);
            }
            for col in (whole..cols).step_by(S::LANES) {
                this.span::<S, 1>(col, S::LANES.min(cols - col));
            }
        }
    }
}
