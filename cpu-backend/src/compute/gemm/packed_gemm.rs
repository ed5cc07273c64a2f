//! Many rows: both operands are packed into scratch, and register tiles sum outer products.

use super::method::{BlockGemm, Method, PAD};
use super::pack::Packing;
use super::register_tile::{
    A_PITCH, DEPTH, Prefetcher, RegisterTile, STEPS_PER_BURST, TILE_VECTORS, prefetch_sums, tile_rows,
};
use crate::compute::block::{Rect, pieces};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::isa::Isa;
use crate::compute::scratch::ThreadScratch;

pub const METHOD: Method = method_for::<Widened>();

pub const fn method_for<F: PackFormat>() -> Method {
    Method {
        max_rows: 512,
        max_cols: 1536,
        max_gated_cols: 768,
        row_unit: 8,
        col_unit: 48,
        multiply: multiply::<F>,
    }
}

/// The columns of `b` that are packed at a time, to stay in the second-level cache.
const SLAB_COLS: usize = 96;

const _: () = assert!(METHOD.max_rows * A_PITCH <= ThreadScratch::A_LEN);
const _: () = assert!((DEPTH + 1) * SLAB_COLS <= ThreadScratch::B_LEN);
const _: () = assert!(METHOD.max_rows * (METHOD.max_cols + PAD) <= ThreadScratch::SUMS_LEN);
const _: () = assert!(2 * METHOD.max_gated_cols <= METHOD.max_cols);

/// What a 32-bit lane of the packed operands holds.
pub trait PackFormat {
    /// The elements along K in a lane, and so in one step of a tile.
    const PER_LANE: usize;

    /// Returns whether a tile that reads these values must take care over subnormals.
    unsafe fn pack(isa: Isa, packing: Packing) -> bool;
    unsafe fn sum(isa: Isa, tile: &mut RegisterTile, needs_care: bool);
}

/// One element in each lane, as f32.
struct Widened;

impl PackFormat for Widened {
    const PER_LANE: usize = 1;

    #[inline]
    unsafe fn pack(isa: Isa, mut packing: Packing) -> bool {
        // SAFETY: the source lies in an operand, and the target is scratch with room for whole vectors.
        unsafe { isa.run(&mut packing) };
        false
    }

    #[inline]
    unsafe fn sum(isa: Isa, tile: &mut RegisterTile, _: bool) {
        // SAFETY: the tile's operands and sums are whole tiles in scratch.
        unsafe { isa.run(tile) }
    }
}

unsafe fn multiply<F: PackFormat>(isa: Isa, gemm: &BlockGemm, scratch: &mut ThreadScratch) {
    let Rect { rows: m, cols: n, .. } = gemm.block;
    let (tile_rows, tile_cols) = (tile_rows(isa.has_many_registers()), TILE_VECTORS * isa.lanes());
    let (a, slab, all_sums) = (scratch.a(), scratch.b(), scratch.sums());
    // A row of padding, so that the panels start in different cache sets.
    let panel_len = (DEPTH + 1) * tile_cols;
    let (max_depth, tile_len, halves) = (DEPTH * F::PER_LANE, tile_rows * tile_cols, gemm.halves());

    for (k, depth) in pieces(gemm.depth, max_depth) {
        let (first, last, steps) = (k == 0, k + depth == gemm.depth, depth.div_ceil(F::PER_LANE));
        // SAFETY: the assertions above show that scratch holds a block of `a`.
        let a_needs_care = unsafe { F::pack(isa, gemm.a_packing(k, depth, a, A_PITCH)) };
        // Each pass over K meets the tiles in the same order, so their sums simply follow each other.
        let mut sums = all_sums;
        for (slab_col, slab_cols) in pieces(n, SLAB_COLS) {
            let tiles = m.div_ceil(tile_rows) * slab_cols.div_ceil(tile_cols);
            // A slab of gate columns is followed by its up columns, whose tiles finish both.
            let to_up = (halves - 1) * tiles * tile_len;
            let finish = gemm.finish(all_sums, tile_cols, to_up);
            if first && last {
                sums = all_sums;
            }
            for half in 0..halves {
                let (source, finishes) =
                    (gemm.b(half, k, depth, slab_col, slab_cols), last && half + 1 == halves);
                // SAFETY: the assertions above show that scratch holds a slab of `b`.
                let b_needs_care = unsafe { pack_slab::<F>(isa, source, gemm.b_transposed, slab, panel_len) };

                let (next_half, next_k, next_col) = match (half + 1 < halves, slab_col + slab_cols < n) {
                    (true, _) => (half + 1, k, slab_col),
                    (false, true) => (0, k, slab_col + slab_cols),
                    (false, false) => (0, k + depth, 0),
                };
                let next_depth = max_depth.min(gemm.depth - next_k);
                let next = gemm.b(next_half, next_k, next_depth, next_col, SLAB_COLS.min(n - next_col));
                let mut ahead = Prefetcher::new(&next, tiles * steps.div_ceil(STEPS_PER_BURST));

                for (row, rows) in pieces(m, tile_rows) {
                    for (panel, (col, cols)) in pieces(slab_cols, tile_cols).enumerate() {
                        let (a, b) = (a.wrapping_add(row * A_PITCH), slab.wrapping_add(panel * panel_len));
                        let block = Rect { row, rows, col: slab_col + col, cols };
                        if finishes && !finish.streams {
                            Prefetcher::new(&block.of(finish.out), 1).burst();
                            if halves > 1 {
                                prefetch_sums(sums.wrapping_sub(to_up), tile_len);
                            }
                        }
                        // SAFETY: the tile stays in scratch, and only its part within the block is written out.
                        unsafe {
                            let mut tile =
                                RegisterTile { a, b, steps, rows, cols, sums, first, ahead: &mut ahead };
                            F::sum(isa, &mut tile, a_needs_care || b_needs_care);
                            if finishes {
                                let mut finish = finish.within(block);
                                finish.first.ptr = sums.sub(to_up).cast();
                                isa.run(&mut finish);
                            }
                        }
                        // Sums that are finished at once need only one tile's room.
                        if !(first && last && halves == 1) {
                            sums = sums.wrapping_add(tile_len);
                        }
                    }
                }
            }
        }
    }
}

/// Packs `source` as panels of one tile's width, in which the steps along K follow each other.
/// Returns what [`PackFormat::pack`] does.
unsafe fn pack_slab<F: PackFormat>(
    isa: Isa,
    source: FloatMatrix,
    transposed: bool,
    slab: *mut f32,
    panel_len: usize,
) -> bool {
    let (pitch, mut needs_care) = (TILE_VECTORS * isa.lanes(), false);
    let (depth, slab_cols) = if transposed { (source.cols, source.rows) } else { (source.rows, source.cols) };
    // Without a transpose, a few rows at a time, so that each is read from left to right.
    // Their number is even, so that no lane is split.
    for (row, rows) in pieces(depth, if transposed { depth } else { 8 }) {
        for (panel, (col, cols)) in pieces(slab_cols, pitch).enumerate() {
            let from = Rect { row, rows, col, cols }.transposed_if(transposed).of(source);
            let to = slab.wrapping_add(panel * panel_len + row / F::PER_LANE * pitch);
            let packing = Packing {
                from,
                precision: from.dtype,
                k_along_rows: transposed,
                transpose: transposed,
                to,
                pitch,
            };
            // SAFETY: the block lies in `source`, and a panel's rows are whole vectors.
            needs_care |= unsafe { F::pack(isa, packing) };
        }
    }
    needs_care
}
