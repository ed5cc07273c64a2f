//! Few rows and `nk` weights: dot products along K, straight from the weight's own rows.

use std::sync::atomic::{Ordering, compiler_fence};

use super::method::{BlockGemm, Method, PAD, UP_SUMS, stream_fetch_distance};
use crate::compute::block::{Rect, pieces};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::isa::Isa;
use crate::compute::scratch::ThreadScratch;
use crate::compute::simd::{
    FloatElement, LINE, MAX_LANES, Routine, Simd, prefetch, widens_in_pairs, with_element,
};

pub const METHOD: Method =
    Method { max_rows: 64, max_cols: 6144, max_gated_cols: 3072, row_unit: 64, col_unit: 24, multiply };

/// The part of K that is summed in one go. It is halved for many rows, so that `a` stays in cache.
const DEPTH: usize = 2048;
/// Up to this many rows, memory sets the pace, so K is cut as seldom as possible.
const STREAMING_ROWS: usize = 2;
const STREAMING_DEPTH: usize = 16 << 10;
/// More than any register tile's columns.
const SPARE_COLS: usize = PAD;
/// The bytes of the weight that are requested before they are needed, to cover memory's latency.
const FETCH_DISTANCE: usize = 8 << 10;

const fn a_pitch(rows: usize) -> usize {
    PAD + if rows <= STREAMING_ROWS { STREAMING_DEPTH } else { DEPTH }
}

const _: () = assert!(METHOD.max_rows * a_pitch(METHOD.max_rows) <= ThreadScratch::A_LEN);
const _: () = assert!(STREAMING_ROWS * a_pitch(STREAMING_ROWS) <= ThreadScratch::A_LEN);
const _: () = assert!(METHOD.max_rows * (METHOD.max_cols + SPARE_COLS) <= UP_SUMS);

/// Each result costs a sum across lanes, which a short K does not repay.
pub fn suits(isa: Isa, m: usize, k: usize) -> bool {
    // With more rows the packed GEMM is faster. That comes early on Intel's AVX-512 (measured on Skylake).
    let max_rows = match (isa.is_intel_avx512(), isa.has_many_registers()) {
        (true, _) => 20,
        (false, true) => METHOD.max_rows,
        (false, false) => 40,
    };
    m <= 4 || (m <= max_rows && m * isa.lanes() <= 4 * k)
}

unsafe fn multiply(isa: Isa, gemm: &BlockGemm, scratch: &mut ThreadScratch) {
    let Rect { rows, cols, .. } = gemm.block;
    let (a, sums, sums_pitch) = (scratch.a(), scratch.sums(), cols + SPARE_COLS);
    // SAFETY: the assertions above show that scratch holds the block's rows of `a` and its sums.
    unsafe {
        for (k, depth) in pieces(gemm.depth, if rows <= 32 { a_pitch(rows) - PAD } else { DEPTH / 2 }) {
            isa.run(&mut gemm.a_packing(k, depth, a, a_pitch(rows)));
            for half in 0..gemm.halves() {
                let (b, sums) = (gemm.b(half, k, depth, 0, cols), sums.add(half * UP_SUMS));
                isa.run(&mut GemvNk { a, a_is_ordered: half > 0, rows, b, sums, sums_pitch, first: k == 0 });
            }
        }
        isa.run(&mut gemm.finish(sums, sums_pitch, UP_SUMS));
    }
}

/// Adds the dot product of each row of `a` with each row of `b` to `sums`. Scratch has room for whole
/// register tiles.
#[derive(Clone, Copy)]
struct GemvNk {
    a: *mut f32,
    /// Whether `order_like_b` has been done.
    a_is_ordered: bool,
    rows: usize,
    b: FloatMatrix,
    sums: *mut f32,
    sums_pitch: usize,
    /// Whether `sums` holds nothing yet.
    first: bool,
}

impl Routine for GemvNk {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: `b` lies in the weight, and `a` and `sums` have room for whole register tiles.
        unsafe {
            if !self.a_is_ordered {
                self.order_like_b::<S>();
            }
            with_element!(self.b.dtype, T => match (self.rows, S::MANY_REGISTERS) {
                (1, _) => self.sweep::<S, T, 1, 4>(),
                (2, _) => self.sweep::<S, T, 2, 4>(),
                // With six columns, the compiler spills on Arm.
                (_, true) if cfg!(target_arch = "aarch64") => self.sweep::<S, T, 4, 4>(),
                (_, true) => self.sweep::<S, T, 4, 6>(),
                (_, false) => self.sweep::<S, T, 4, 3>(),
            });
        }
    }
}

impl GemvNk {
    /// Pads `a` to whole pairs with zeros, and gives each the order that `load_of_pair` gives to `b`.
    #[inline(always)]
    unsafe fn order_like_b<S: Simd>(self) {
        let (depth, padded) = (self.b.cols, self.b.cols.next_multiple_of(2 * S::LANES));
        for row in 0..self.rows {
            let a = self.a.wrapping_add(row * a_pitch(self.rows));
            // SAFETY: the pitch of `a` has room for `padded`, since the largest depth is whole pairs.
            unsafe {
                if depth < padded {
                    a.add(depth).write_bytes(0, padded - depth);
                }
                if !widens_in_pairs(self.b.dtype) {
                    continue;
                }
                for k in (0..padded).step_by(2 * S::LANES) {
                    let (low, high) = (a.wrapping_add(k), a.wrapping_add(k + S::LANES));
                    let mut pair = [S::load(low), S::load(high)];
                    // This unzips the pair: one zip more than these would restore its order.
                    for _ in 0..S::LANES.ilog2() {
                        pair = pair[0].zip(pair[1]);
                    }
                    pair[0].store(low);
                    pair[1].store(high);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sweep<S: Simd, T: FloatElement, const ROWS: usize, const COLS: usize>(self) {
        let (b, pair) = (self.b, 2 * S::LANES);
        let (whole, rest) = (b.cols / pair, b.cols % pair);
        let mut ends = [[T::default(); 2 * MAX_LANES]; COLS];
        // While a group of `b`'s rows meets all rows of `a`, a later group is fetched at an even pace.
        let fetch_step = (pair * size_of::<T>()).div_ceil(self.rows.div_ceil(ROWS));
        // Where one pass serves all of `a`, rows from far apart make streams that the processor can follow.
        let (groups, apart) = (b.rows.div_ceil(COLS), self.rows <= ROWS && COLS <= 4);
        let (group_step, col_step) = if apart { (1, groups) } else { (COLS, 1) };
        let groups_ahead = FETCH_DISTANCE.div_ceil(COLS * b.row_bytes());
        let fetch_start = match stream_fetch_distance::<S>(&b) {
            Some(distance) if apart => distance,
            _ => b.pitch.wrapping_mul(groups_ahead * group_step * size_of::<T>()),
        };

        for col in (0..groups).map(|group| group * group_step) {
            let mut weights = [b.ptr.cast_const().cast::<T>(); COLS];
            for (i, weight) in weights.iter_mut().enumerate() {
                // Rows past the end repeat the last one, and their sums land in the spare columns.
                *weight = b.address((col + i * col_step).min(b.rows - 1), 0).cast();
            }
            let mut padded_ends = weights;
            if rest > 0 {
                for (end, weight) in ends.iter_mut().zip(&mut padded_ends) {
                    // SAFETY: these are the row's last elements.
                    unsafe { weight.add(whole * pair).copy_to_nonoverlapping(end.as_mut_ptr(), rest) };
                    *weight = end.as_ptr();
                }
            }
            let mut ahead = fetch_start;
            for row in (0..self.rows).step_by(ROWS) {
                let a = self.a.wrapping_add(row * a_pitch(ROWS));
                // SAFETY: whole pairs lie within `b`'s rows, and the rest is read from its padded copy.
                unsafe {
                    let mut totals = [[S::zero(); COLS]; ROWS];
                    // One row has too few totals to hide the latency of an addition.
                    let mut second = totals;
                    for k in (0..whole * pair).step_by(pair) {
                        if (k * size_of::<T>()).is_multiple_of(LINE) {
                            for weight in weights {
                                for line in (0..pair * size_of::<T>()).step_by(LINE) {
                                    prefetch(weight.wrapping_byte_add(ahead).wrapping_byte_add(line));
                                }
                            }
                        }
                        ahead = ahead.wrapping_add(fetch_step);
                        step(&mut totals, a.wrapping_add(k), weights, k, 0);
                        let later = if ROWS == 1 { &mut second } else { &mut totals };
                        step(later, a.wrapping_add(k), weights, k, 1);
                    }
                    if ROWS == 1 {
                        for i in 0..COLS {
                            totals[0][i] = totals[0][i].add(second[0][i]);
                        }
                    }
                    if rest > 0 {
                        step(&mut totals, a.wrapping_add(whole * pair), padded_ends, 0, 0);
                        step(&mut totals, a.wrapping_add(whole * pair), padded_ends, 0, 1);
                    }
                    self.add_to_sums(&totals, row, col, col_step);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_to_sums<S: Simd, const ROWS: usize, const COLS: usize>(
        self,
        totals: &[[S; COLS]; ROWS],
        row: usize,
        col: usize,
        col_step: usize,
    ) {
        const { assert!((ROWS * COLS).is_multiple_of(4)) };
        let totals = totals.as_flattened();
        let corner = self.sums.wrapping_add(row * self.sums_pitch + col);
        // SAFETY: scratch has room for the whole tile.
        unsafe {
            let mut results = [[0.0; COLS]; ROWS];
            for i in 0..ROWS * COLS / 4 {
                let four =
                    S::sum_each([totals[4 * i], totals[4 * i + 1], totals[4 * i + 2], totals[4 * i + 3]]);
                results.as_flattened_mut()[4 * i..4 * i + 4].copy_from_slice(&four);
            }
            for (i, mut results) in results.into_iter().enumerate() {
                let sum = |j: usize| corner.wrapping_add(i * self.sums_pitch + j * col_step);
                if !self.first {
                    results.iter_mut().enumerate().for_each(|(j, result)| *result += *sum(j));
                }
                results.into_iter().enumerate().for_each(|(j, result)| *sum(j) = result);
            }
        }
    }
}

/// Adds the products of vector `which` of the pair at `a` and the pairs at `k`.
#[inline(always)]
unsafe fn step<S: Simd, T: FloatElement, const ROWS: usize, const COLS: usize>(
    totals: &mut [[S; COLS]; ROWS],
    a: *const f32,
    weights: [*const T; COLS],
    k: usize,
    which: usize,
) {
    if ROWS > 2 {
        // There are no registers to keep a pair from one step to the next, so it must be read again.
        compiler_fence(Ordering::SeqCst);
    }
    // SAFETY: each weight has a whole pair at `k`, and so has each of the `ROWS` rows of `a`.
    unsafe {
        let mut widened = [S::zero(); COLS];
        for col in 0..COLS {
            widened[col] = S::load_of_pair(weights[col].wrapping_add(k), which);
        }
        for (row, totals) in totals.iter_mut().enumerate() {
            let input = S::load(a.wrapping_add(row * a_pitch(ROWS) + which * S::LANES));
            for col in 0..COLS {
                totals[col] = totals[col].add_product(input, widened[col]);
            }
        }
    }
}
