//! The masked softmax of rows.

use std::ops::Range;

use coc_core::{Float, Softmax};

use super::activation::exp_of_negative;
use super::float_matrix::FloatMatrix;
use super::scratch::ThreadScratch;
use super::simd::{MAX_LANES, Routine, Simd, element_size};

/// A row's first weights are kept from the pass that sums them. Any others are computed again.
const KEPT: usize = ThreadScratch::B_LEN;

pub struct SoftmaxRows<'a> {
    pub softmax: &'a Softmax<FloatMatrix>,
    pub rows: Range<usize>,
    /// Room for `KEPT` weights.
    pub kept: *mut f32,
}

impl Routine for SoftmaxRows<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        let Softmax { scores, out, causal_queries } = *self.softmax;
        for row in self.rows.clone() {
            let masked = causal_queries.map_or(0, |queries| queries - 1 - row % queries);
            let visible = out.cols - masked;
            let scores = Scores { start: scores.address(row, 0).cast(), visible };
            // SAFETY: only the row's own columns are read and written.
            unsafe {
                let largest = scores.largest::<S>();
                let factor = S::splat(1.0 / scores.total_weight(largest, self.kept));
                for col in (0..visible).step_by(S::LANES) {
                    let weights = if col < KEPT {
                        S::load(self.kept.wrapping_add(col))
                    } else {
                        scores.weights(col, largest)
                    };
                    let share = weights.mul(factor);
                    share.store_first(out.dtype, out.address(row, col), S::LANES.min(visible - col));
                }
                out.address(row, visible).write_bytes(0, masked * element_size(out.dtype));
            }
        }
    }
}

/// The unmasked part of a row.
struct Scores {
    start: *const f32,
    visible: usize,
}

impl Scores {
    /// Lanes past the end hold minus infinity, whose weight is 0.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, col: usize) -> S {
        const LANE: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let (from, left) = (self.start.wrapping_add(col), self.visible - col);
        // SAFETY: no more than the `left` visible columns are read.
        unsafe {
            if left >= S::LANES {
                return S::load(from);
            }
            let scores = S::load_first(Float::F32, from.cast(), left);
            S::load(LANE.as_ptr()).if_less(S::splat(left as f32), scores, S::splat(f32::NEG_INFINITY))
        }
    }

    /// A NaN is passed over here, and reaches the whole row through the total.
    #[inline(always)]
    unsafe fn largest<S: Simd>(&self) -> S {
        // SAFETY: `load` reads only visible columns.
        unsafe {
            let mut largest = S::splat(f32::NEG_INFINITY);
            for col in (0..self.visible).step_by(S::LANES) {
                let scores = self.load(col);
                largest = largest.if_less(scores, scores, largest);
            }
            S::splat(largest.to_array().into_iter().take(S::LANES).fold(f32::NEG_INFINITY, f32::max))
        }
    }

    #[inline(always)]
    unsafe fn weights<S: Simd>(&self, col: usize, largest: S) -> S {
        // SAFETY: `load` reads only visible columns.
        unsafe { exp_of_negative(self.load::<S>(col).sub(largest)) }
    }

    /// Adds the weights in runs, so that the rounding error of a long row stays small.
    #[inline(always)]
    unsafe fn total_weight<S: Simd>(&self, largest: S, kept: *mut f32) -> f32 {
        let (run, mut total) = (64 * S::LANES, 0.0);
        for start in (0..self.visible).step_by(run) {
            // SAFETY: only visible columns are read, and `kept` holds `KEPT` weights in whole vectors.
            unsafe {
                let mut sum = S::zero();
                for col in (start..self.visible.min(start + run)).step_by(S::LANES) {
                    let weights = self.weights(col, largest);
                    if col < KEPT {
                        weights.store(kept.wrapping_add(col));
                    }
                    sum = sum.add(weights);
                }
                total += f64::from(S::sum_each([sum; 4])[0]);
            }
        }
        total as f32
    }
}
