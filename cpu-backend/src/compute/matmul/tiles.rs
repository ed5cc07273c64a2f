//! Many rows: both operands are widened into scratch, and register tiles sum outer products.

use coc_core::Matrix;

use super::pack::{Transpose, Widen};
use super::{Method, PAD, Product};
use crate::compute::block::{Block, address, pieces};
use crate::compute::isa::Isa;
use crate::compute::scratch::Scratch;
use crate::compute::simd::{LINE, Routine, Simd, prefetch};

pub const METHOD: Method = Method { max_rows: 512, max_cols: 1536, row_unit: 8, col_unit: 48, multiply };

/// The part of K that a tile sums in one go.
const DEPTH: usize = 512;
/// The columns of `b` that are packed at a time, to stay in the second-level cache.
const SLAB_COLS: usize = 96;
const A_PITCH: usize = DEPTH + PAD;
const TILE_VECTORS: usize = 3;
/// The steps along K between two prefetches of the next slab.
const STEPS_PER_TURN: usize = 8;

const _: () = assert!(METHOD.max_rows * A_PITCH <= Scratch::A_LEN);
const _: () = assert!((DEPTH + 1) * SLAB_COLS <= Scratch::B_LEN);
const _: () = assert!(METHOD.max_rows * (METHOD.max_cols + PAD) <= Scratch::SUMS_LEN);

const fn tile_rows(many_registers: bool) -> usize {
    if many_registers { 8 } else { 4 }
}

unsafe fn multiply(isa: Isa, product: &Product, scratch: &mut Scratch) {
    let Block { rows: m, cols: n, .. } = product.block;
    let (tile_rows, tile_cols) = (tile_rows(isa.has_many_registers()), TILE_VECTORS * isa.lanes());
    let (a, slab, all_sums) = (scratch.a(), scratch.b(), scratch.sums());
    let finish = product.finish(all_sums, tile_cols);
    // A row of padding, so that the panels start in different cache sets.
    let panel_len = (DEPTH + 1) * tile_cols;

    for (k, depth) in pieces(product.depth, DEPTH) {
        let (first, last) = (k == 0, k + depth == product.depth);
        // SAFETY: the assertions above show that scratch holds a block of `a`.
        unsafe { product.widen_a(isa, k, depth, a, A_PITCH) };
        // Each pass over K meets the tiles in the same order, so their sums simply follow each other.
        let mut sums = all_sums;
        for (slab_col, slab_cols) in pieces(n, SLAB_COLS) {
            let source = product.b(k, depth, slab_col, slab_cols);
            // SAFETY: likewise for a slab of `b`.
            unsafe { pack_slab(isa, source, product.matmul.b_transposed, slab, panel_len) };

            let (next_k, next_col) =
                if slab_col + slab_cols < n { (k, slab_col + slab_cols) } else { (k + depth, 0) };
            let next =
                product.b(next_k, DEPTH.min(product.depth - next_k), next_col, SLAB_COLS.min(n - next_col));
            let turns =
                m.div_ceil(tile_rows) * slab_cols.div_ceil(tile_cols) * depth.div_ceil(STEPS_PER_TURN);
            let mut ahead = Prefetcher::new(&next, turns);

            for (row, rows) in pieces(m, tile_rows) {
                for (panel, (col, cols)) in pieces(slab_cols, tile_cols).enumerate() {
                    let (a, b) = (a.wrapping_add(row * A_PITCH), slab.wrapping_add(panel * panel_len));
                    let block = Block { row, rows, col: slab_col + col, cols };
                    if last {
                        Prefetcher::new(&block.of(finish.out), 1).turn();
                    }
                    // SAFETY: the tile stays in scratch, and only its part within the block is written out.
                    unsafe {
                        isa.run(&mut Tile { a, b, depth, rows, cols, sums, first, ahead: &mut ahead });
                        if last {
                            let mut finish = finish.within(block);
                            finish.first.ptr = sums.cast();
                            isa.run(&mut finish);
                        }
                    }
                    if !(first && last) {
                        sums = sums.wrapping_add(tile_rows * tile_cols);
                    }
                }
            }
        }
    }
}

/// Packs `source` as panels of one tile's width, in which the steps along K follow each other.
unsafe fn pack_slab(isa: Isa, source: Matrix, transposed: bool, slab: *mut f32, panel_len: usize) {
    let pitch = TILE_VECTORS * isa.lanes();
    let (depth, slab_cols) = if transposed { (source.cols, source.rows) } else { (source.rows, source.cols) };
    // Without a transpose, a few rows at a time, so that each is read from left to right.
    for (row, rows) in pieces(depth, if transposed { depth } else { 8 }) {
        for (panel, (col, cols)) in pieces(slab_cols, pitch).enumerate() {
            let from = Block { row, rows, col, cols }.transposed_if(transposed).of(source);
            let to = slab.wrapping_add(panel * panel_len + row * pitch);
            // SAFETY: the block lies in `source`, and a panel's rows are whole vectors.
            unsafe {
                match transposed {
                    true => isa.run(&mut Transpose { from, to, pitch }),
                    false => isa.run(&mut Widen { from, to, pitch }),
                }
            }
        }
    }
}

/// Fetches a matrix a few lines at a time, so that memory is read while the FMA units are busy.
#[derive(Clone, Copy)]
struct Prefetcher {
    row: *const u8,
    offset: usize,
    row_bytes: usize,
    pitch_bytes: usize,
    lines_left: usize,
    lines_per_turn: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn new(matrix: &Matrix, turns: usize) -> Self {
        let start = address(matrix, 0, 0);
        let row_bytes = matrix.row_bytes() + start.addr() % LINE;
        let lines_left = if matrix.is_empty() { 0 } else { matrix.rows * row_bytes.div_ceil(LINE) };
        let pitch_bytes = matrix.pitch.wrapping_mul(matrix.dtype.size());
        Self {
            row: start,
            offset: 0,
            row_bytes,
            pitch_bytes,
            lines_left,
            lines_per_turn: lines_left.div_ceil(turns),
        }
    }

    #[inline(always)]
    fn turn(&mut self) {
        for _ in 0..self.lines_per_turn.min(self.lines_left) {
            prefetch(self.row.wrapping_add(self.offset));
            self.lines_left -= 1;
            self.offset += LINE;
            if self.offset >= self.row_bytes {
                (self.row, self.offset) = (self.row.wrapping_add(self.pitch_bytes), 0);
            }
        }
    }
}

/// Adds the product of a tile's rows of `a` and one panel to the tile's packed `sums`.
struct Tile<'a> {
    a: *const f32,
    b: *const f32,
    depth: usize,
    rows: usize,
    cols: usize,
    sums: *mut f32,
    /// Whether `sums` holds nothing yet.
    first: bool,
    ahead: &'a mut Prefetcher,
}

impl Routine for Tile<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the caller's promise.
        unsafe {
            match (S::MANY_REGISTERS && self.rows > tile_rows(false), self.cols.div_ceil(S::LANES)) {
                (true, 1) => self.sum::<S, { tile_rows(true) }, 1>(),
                (true, 2) => self.sum::<S, { tile_rows(true) }, 2>(),
                (true, _) => self.sum::<S, { tile_rows(true) }, TILE_VECTORS>(),
                (false, _) => self.sum::<S, { tile_rows(false) }, TILE_VECTORS>(),
            }
        }
    }
}

impl Tile<'_> {
    #[inline(always)]
    unsafe fn sum<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self) {
        let Self { mut a, mut b, depth, sums, first, .. } = *self;
        let (pitch, mut ahead) = (TILE_VECTORS * S::LANES, *self.ahead);
        for offset in (0..ROWS * pitch).step_by(LINE / size_of::<f32>()) {
            prefetch(sums.wrapping_add(offset));
        }
        // SAFETY: `a` and `b` hold `depth` steps of a whole tile, and `sums` a whole tile.
        unsafe {
            let mut totals = [[S::zero(); VECTORS]; ROWS];
            for _ in 0..depth / STEPS_PER_TURN {
                ahead.turn();
                // Written out, since the compiler does not unroll a body this long.
                for _ in 0..STEPS_PER_TURN / 4 {
                    step(&mut totals, &mut a, &mut b);
                    step(&mut totals, &mut a, &mut b);
                    step(&mut totals, &mut a, &mut b);
                    step(&mut totals, &mut a, &mut b);
                }
            }
            for _ in 0..depth % STEPS_PER_TURN {
                step(&mut totals, &mut a, &mut b);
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
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    totals: &mut [[S; VECTORS]; ROWS],
    a: &mut *const f32,
    b: &mut *const f32,
) {
    // SAFETY: as for `Tile::sum`.
    unsafe {
        let mut weights = [S::zero(); VECTORS];
        for (i, weight) in weights.iter_mut().enumerate() {
            *weight = S::load(b.wrapping_add(i * S::LANES));
        }
        for (row, totals) in totals.iter_mut().enumerate() {
            let input = S::splat(*a.wrapping_add(row * A_PITCH));
            for i in 0..VECTORS {
                totals[i] = totals[i].add_product(input, weights[i]);
            }
        }
    }
    (*a, *b) = (a.wrapping_add(1), b.wrapping_add(TILE_VECTORS * S::LANES));
}
