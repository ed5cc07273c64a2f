//! Few rows and `kn` weights: a strip of the weight's own rows is swept from left to right.

use super::method::{BlockGemm, Method, PAD, UP_SUMS, stream_fetch_distance};
use crate::compute::block::{Rect, pieces};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::isa::Isa;
use crate::compute::scratch::ThreadScratch;
use crate::compute::simd::{FloatElement, LINE, MAX_LANES, Routine, Simd, prefetch, with_element};

/// A gate narrows no block, since shorter pieces of the weight's rows are slower to read.
pub const METHOD: Method =
    Method { max_rows: 32, max_cols: 4096, max_gated_cols: 4096, row_unit: 32, col_unit: 64, multiply };
/// One or two rows of sums stay in cache even when wide, so the weight's rows are read whole, as streams.
pub const WIDE_METHOD: Method =
    Method { max_rows: 2, max_cols: 16 << 10, max_gated_cols: 16 << 10, ..METHOD };

/// The part of K for which `a` is widened at a time.
const DEPTH: usize = 1024;
const A_PITCH: usize = DEPTH + PAD;
/// The widest register tile, in vectors.
const UNIT_VECTORS: usize = 4;
/// Keeps the lines being fetched out of the cache sets being read, when the pitch is a power of two.
const FETCH_SKEW: usize = 8 * LINE;

const _: () = assert!(METHOD.max_rows * A_PITCH <= ThreadScratch::A_LEN);
const _: () = assert!(METHOD.max_rows * (METHOD.max_cols + PAD) <= UP_SUMS);
const _: () = assert!(WIDE_METHOD.max_rows * (WIDE_METHOD.max_cols + PAD) <= UP_SUMS);
const _: () = assert!(DEPTH * UNIT_VECTORS * MAX_LANES <= ThreadScratch::B_LEN);

pub fn suits(isa: Isa, m: usize) -> bool {
    m <= if isa.has_many_registers() { METHOD.max_rows } else { METHOD.max_rows / 2 }
}

unsafe fn multiply(isa: Isa, gemm: &BlockGemm, scratch: &mut ThreadScratch) {
    let (Rect { rows, cols, .. }, unit) = (gemm.block, UNIT_VECTORS * isa.lanes());
    // Halves that adjoin are swept as one, so that the weight stays an unbroken stream.
    let max_cols = if rows <= WIDE_METHOD.max_rows { WIDE_METHOD.max_cols } else { METHOD.max_cols };
    let (sweeps, cols, up_sums) = match gemm.halves() * cols {
        both if gemm.has_all_cols() && both <= max_cols => (1, both, cols),
        _ => (gemm.halves(), cols, UP_SUMS),
    };
    let (a, sums, sums_pitch) = (scratch.a(), scratch.sums(), cols.next_multiple_of(unit) + PAD);
    // A ragged end is computed as one more unit, moved left until it fits in the row.
    let rest = cols & (unit - 1);
    let (whole, moved_by) = (cols - rest, if cols > unit && rest > 0 { unit - rest } else { 0 });
    // SAFETY: the assertions above show that scratch holds the block's rows of `a` and its sums.
    unsafe {
        for (k, depth) in pieces(gemm.depth, DEPTH) {
            isa.run(&mut gemm.a_packing(k, depth, a, A_PITCH));
            for half in 0..sweeps {
                let sums = sums.add(half * UP_SUMS);
                let (b, first, last) = (gemm.b(half, k, depth, 0, whole), k == 0, k + depth == gemm.depth);
                let mut gemv = GemvKn { a, rows, b, sums, sums_pitch, first, last };
                if whole > 0 {
                    isa.run(&mut gemv);
                }
                if rest > 0 {
                    let mut end = gemm.b(half, k, depth, whole - moved_by, rest + moved_by);
                    if whole == 0 {
                        let padded = FloatMatrix { ptr: scratch.b().cast(), cols: unit, pitch: unit, ..end };
                        for row in 0..depth {
                            end.address(row, 0)
                                .copy_to_nonoverlapping(padded.address(row, 0), end.row_bytes());
                        }
                        end = padded;
                    }
                    isa.run(&mut GemvKn { b: end, sums: sums.add(whole), ..gemv });
                }
                if last && moved_by > 0 {
                    for end in (0..rows).map(|row| sums.add(row * sums_pitch + whole)) {
                        end.add(moved_by).copy_to(end, rest);
                    }
                }
            }
        }
        isa.run(&mut gemm.finish(sums, sums_pitch, up_sums));
    }
}

/// Adds `a b` to `sums`. The rows of `b` are whole units, and scratch has room for whole register tiles.
#[derive(Clone, Copy)]
struct GemvKn {
    a: *const f32,
    rows: usize,
    b: FloatMatrix,
    sums: *mut f32,
    sums_pitch: usize,
    /// Whether `sums` holds nothing yet.
    first: bool,
    /// Whether this ends K. Until then, sums stay in the order that `load_of_pair` gives.
    last: bool,
}

impl Routine for GemvKn {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: `b` is whole units wide, and `a` and `sums` have room for whole register tiles.
        unsafe {
            with_element!(self.b.dtype, T => match (self.rows, S::MANY_REGISTERS) {
                (1, _) => self.sweep::<S, T, 1, 2>(),
                (2, _) => self.sweep::<S, T, 2, 2>(),
                (5..=8, true) => self.sweep::<S, T, 8, 1>(),
                (_, true) => self.sweep::<S, T, 4, 2>(),
                (_, false) => self.sweep::<S, T, 4, 1>(),
            });
        }
    }
}

impl GemvKn {
    #[inline(always)]
    unsafe fn sweep<S: Simd, T: FloatElement, const ROWS: usize, const PAIRS: usize>(self) {
        let (b, pair) = (self.b, 2 * S::LANES);
        let tile_bytes = PAIRS * pair * size_of::<T>();
        // While a strip meets all rows of `a`, the next one is fetched at an even pace.
        let fetch_step = if ROWS <= 2 { tile_bytes } else { tile_bytes.div_ceil(self.rows.div_ceil(ROWS)) };
        // Deeper strips update the sums less often, but their rows can exceed the ways of a cache set.
        let strip_depth = if ROWS <= 2 {
            6
        } else if S::MANY_REGISTERS {
            16
        } else {
            8
        };
        // Where memory sets the pace, a strip takes its rows from far apart, as separate streams.
        let (strips, apart) = (b.rows.div_ceil(strip_depth), ROWS <= 2);
        let (strip_step, row_step) = if apart { (1, strips) } else { (strip_depth, 1) };
        let fetch_start = match stream_fetch_distance::<S>(&b) {
            Some(distance) if apart => distance,
            _ => b.pitch.wrapping_mul(strip_step * size_of::<T>()).wrapping_add(FETCH_SKEW),
        };
        for index in 0..strips {
            let k = index * strip_step;
            let depth = (b.rows - k).div_ceil(row_step).min(strip_depth);
            let (first, last) = (self.first && index == 0, self.last && index + 1 == strips);
            let strip = b.ptr.cast_const().cast::<T>().wrapping_add(k * b.pitch);
            let mut ahead = strip.wrapping_byte_add(fetch_start);
            let mut owed = 0;
            for row in (0..self.rows).step_by(ROWS) {
                let a = self.a.wrapping_add(row * A_PITCH + k);
                for col in (0..b.cols).step_by(PAIRS * pair) {
                    let sums = self.sums.wrapping_add(row * self.sums_pitch + col);
                    owed += fetch_step;
                    let fetch = if ROWS <= 2 { tile_bytes } else { owed / LINE * LINE };
                    owed -= fetch;
                    // SAFETY: the pairs lie within `b`, and the tile within scratch.
                    unsafe {
                        let mut totals = [[[S::zero(); 2]; PAIRS]; ROWS];
                        let tile = StripTile {
                            a,
                            weights: strip.wrapping_add(col),
                            row_step,
                            pitch: b.pitch,
                            ahead,
                        };
                        // With constants, the loop loses its branches.
                        match (depth == strip_depth, fetch) {
                            (true, 0) => tile.add_to(&mut totals, strip_depth, 0),
                            (true, LINE) => tile.add_to(&mut totals, strip_depth, LINE),
                            _ => tile.add_to(&mut totals, depth, fetch),
                        }
                        for (i, totals) in totals.iter().enumerate() {
                            for (j, &totals) in totals.iter().enumerate() {
                                let sums = sums.wrapping_add(i * self.sums_pitch + j * pair);
                                add_to_sums::<S, T>(totals, sums, first, last);
                            }
                        }
                    }
                    ahead = ahead.wrapping_byte_add(fetch);
                }
            }
        }
    }
}

/// Where a register tile meets a strip.
#[derive(Clone, Copy)]
struct StripTile<T> {
    a: *const f32,
    weights: *const T,
    /// From one of the strip's rows to the next.
    row_step: usize,
    pitch: usize,
    ahead: *const T,
}

impl<T: FloatElement> StripTile<T> {
    /// Adds `depth` outer products, and for each requests `fetch` bytes ahead.
    #[inline(always)]
    unsafe fn add_to<S: Simd, const ROWS: usize, const PAIRS: usize>(
        self,
        totals: &mut [[[S; 2]; PAIRS]; ROWS],
        depth: usize,
        fetch: usize,
    ) {
        for step in 0..depth {
            let (k, tile_bytes) = (step * self.row_step, PAIRS * 2 * S::LANES * size_of::<T>());
            let offset = k.wrapping_mul(self.pitch);
            for line in 0..tile_bytes.div_ceil(LINE) {
                if line * LINE < fetch {
                    prefetch(self.ahead.wrapping_add(offset).wrapping_byte_add(line * LINE));
                }
            }
            // SAFETY: row `k` is one of the strip, and the tile lies within its columns.
            unsafe { add_step(totals, self.a.wrapping_add(k), self.weights.wrapping_add(offset)) };
        }
    }
}

/// Adds one outer product.
#[inline(always)]
unsafe fn add_step<S: Simd, T: FloatElement, const ROWS: usize, const PAIRS: usize>(
    totals: &mut [[[S; 2]; PAIRS]; ROWS],
    a: *const f32,
    weights: *const T,
) {
    // SAFETY: `weights` has `PAIRS` whole pairs, and scratch has `ROWS` rows of `a`.
    unsafe {
        let mut widened = [[S::zero(); 2]; PAIRS];
        for (i, widened) in widened.iter_mut().enumerate() {
            let pair = weights.wrapping_add(i * 2 * S::LANES);
            *widened = [S::load_of_pair(pair, 0), S::load_of_pair(pair, 1)];
        }
        for (row, totals) in totals.iter_mut().enumerate() {
            let input = S::splat(*a.wrapping_add(row * A_PITCH));
            for i in 0..PAIRS {
                totals[i] = [
                    totals[i][0].add_product(input, widened[i][0]),
                    totals[i][1].add_product(input, widened[i][1]),
                ];
            }
        }
    }
}

#[inline(always)]
unsafe fn add_to_sums<S: Simd, T: FloatElement>(mut pair: [S; 2], sums: *mut f32, first: bool, last: bool) {
    let (low, high) = (sums, sums.wrapping_add(S::LANES));
    // SAFETY: `sums` points to a whole pair in scratch.
    unsafe {
        if !first {
            pair = [pair[0].add(S::load(low)), pair[1].add(S::load(high))];
        }
        if last {
            pair = S::pair_in_order::<T>(pair);
        }
        pair[0].store(low);
        pair[1].store(high);
    }
}
