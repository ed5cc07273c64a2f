//! The inner loop of the packed GEMM: outer products of packed operands, summed in registers.

use super::method::PAD;
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::simd::{LINE, Routine, Simd, element_size, prefetch};

/// The steps along K that a tile sums in one go.
pub const DEPTH: usize = 512;
pub const A_PITCH: usize = DEPTH + PAD;
pub const TILE_VECTORS: usize = 3;
/// The steps along K between two prefetches of the next slab.
pub const STEPS_PER_BURST: usize = 8;

pub const fn tile_rows(many_registers: bool) -> usize {
    if many_registers { 8 } else { 4 }
}

/// How a tile multiplies two vectors of lanes.
pub trait Arithmetic<S> {
    unsafe fn add_product(total: S, a: S, b: S) -> S;
}

pub struct Fma;

impl<S: Simd> Arithmetic<S> for Fma {
    #[inline(always)]
    unsafe fn add_product(total: S, a: S, b: S) -> S {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        unsafe { total.add_product(a, b) }
    }
}

/// Fetches a matrix in bursts of a few lines, so that memory is read while the FMA units are busy.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    row: *const u8,
    offset: usize,
    row_bytes: usize,
    pitch_bytes: usize,
    lines_left: usize,
    lines_per_burst: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(matrix: &FloatMatrix, bursts: usize) -> Self {
        let row_bytes = matrix.row_bytes() + matrix.ptr.addr() % LINE;
        let lines_left = if matrix.cols == 0 { 0 } else { matrix.rows * row_bytes.div_ceil(LINE) };
        let pitch_bytes = matrix.pitch.wrapping_mul(element_size(matrix.dtype));
        let lines_per_burst = lines_left.div_ceil(bursts);
        Self { row: matrix.ptr, offset: 0, row_bytes, pitch_bytes, lines_left, lines_per_burst }
    }

    #[inline(always)]
    pub fn burst(&mut self) {
        for _ in 0..self.lines_per_burst.min(self.lines_left) {
            prefetch(self.row.wrapping_add(self.offset));
            self.lines_left -= 1;
            self.offset += LINE;
            if self.offset >= self.row_bytes {
                (self.row, self.offset) = (self.row.wrapping_add(self.pitch_bytes), 0);
            }
        }
    }
}

#[inline(always)]
pub fn prefetch_sums(sums: *const f32, len: usize) {
    for offset in (0..len).step_by(LINE / size_of::<f32>()) {
        prefetch(sums.wrapping_add(offset));
    }
}

/// Adds the product of a tile's rows of `a` and one panel to the tile's packed `sums`.
pub struct RegisterTile<'a> {
    pub a: *const f32,
    pub b: *const f32,
    pub steps: usize,
    pub rows: usize,
    pub cols: usize,
    pub sums: *mut f32,
    /// Whether `sums` holds nothing yet.
    pub first: bool,
    pub ahead: &'a mut Prefetcher,
}

impl Routine for RegisterTile<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: `a` and `b` hold one f32 in each lane, which is what `Fma` multiplies.
        unsafe { self.run_with::<S, Fma>() }
    }
}

impl RegisterTile<'_> {
    #[inline(always)]
    pub unsafe fn run_with<S: Simd, A: Arithmetic<S>>(&mut self) {
        // SAFETY: each arm stays within a whole tile, which `a`, `b` and `sums` hold.
        unsafe {
            match (S::MANY_REGISTERS && self.rows > tile_rows(false), self.cols.div_ceil(S::LANES)) {
                (true, 1) => self.sum::<S, A, { tile_rows(true) }, 1>(),
                (true, 2) => self.sum::<S, A, { tile_rows(true) }, 2>(),
                (true, _) => self.sum::<S, A, { tile_rows(true) }, TILE_VECTORS>(),
                (false, _) => self.sum::<S, A, { tile_rows(false) }, TILE_VECTORS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, A: Arithmetic<S>, const ROWS: usize, const VECTORS: usize>(&mut self) {
        let Self { mut a, mut b, steps, sums, first, .. } = *self;
        let (pitch, mut ahead) = (TILE_VECTORS * S::LANES, *self.ahead);
        prefetch_sums(sums, ROWS * pitch);
        // SAFETY: `a` and `b` hold all steps of a whole tile, and `sums` a whole tile.
        unsafe {
            let mut totals = [[S::zero(); VECTORS]; ROWS];
            for _ in 0..steps / STEPS_PER_BURST {
                ahead.burst();
                // Written out, since the compiler does not unroll a body this long.
                for _ in 0..STEPS_PER_BURST / 4 {
                    step::<S, A, ROWS, VECTORS>(&mut totals, &mut a, &mut b);
                    step::<S, A, ROWS, VECTORS>(&mut totals, &mut a, &mut b);
                    step::<S, A, ROWS, VECTORS>(&mut totals, &mut a, &mut b);
                    step::<S, A, ROWS, VECTORS>(&mut totals, &mut a, &mut b);
                }
            }
            for _ in 0..steps % STEPS_PER_BURST {
                step::<S, A, ROWS, VECTORS>(&mut totals, &mut a, &mut b);
            }
            for (row, totals) in totals.iter().enumerate() {
                for (i, &total) in totals.iter().enumerate() {
                    let sum = sums.wrapping_add(row * pitch + i * S::LANES);
                    if first { total } else { total.add(S::load(sum)) }.store(sum);
                }
            }
        }
        *self.ahead = ahead;
    }
}

/// Adds one outer product, and moves on along K.
#[inline(always)]
unsafe fn step<S: Simd, A: Arithmetic<S>, const ROWS: usize, const VECTORS: usize>(
    totals: &mut [[S; VECTORS]; ROWS],
    a: &mut *const f32,
    b: &mut *const f32,
) {
    // SAFETY: `a` and `b` point to a step that was packed for a whole tile.
    unsafe {
        let mut weights = [S::zero(); VECTORS];
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = S::load(b.wrapping_add(i * S::LANES));
        }
        for (row, totals) in totals.iter_mut().enumerate() {
            let input = S::splat(*a.wrapping_add(row * A_PITCH));
            for i in 0..VECTORS {
                totals[i] = A::add_product(totals[i], input, weights[i]);
            }
        }
    }
    (*a, *b) = (a.wrapping_add(1), b.wrapping_add(TILE_VECTORS * S::LANES));
}
