//! The loops around the tiles, for one block of the output: passes over K, slabs of features, and rows.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use coc_core::Float;

#[cfg(target_arch = "x86_64")]
use super::bf16_slab;
use super::decode::{DecodeSlab, SumF32Slab, sum_decoding};
use super::input::{Form, Input, Int8Form, PackInput, ROW_BYTES, ROW_PITCH, RowTerms, Terms};
use super::int_dot::IntDot;
use super::layout::{PANEL, PackedWeight, line_depth};
use super::pass::{MAX_SEGMENTS, Segment, pass_from};
use super::slab::{SLAB_COLS, SLAB_PANEL_BYTES, Slab};
use super::tile::{TILE_ROWS, Tile};
use crate::compute::block::{Rect, pieces};
use crate::compute::combine::{Combine, Up};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::gemm::register_tile::{Prefetcher, prefetch_sums};
use crate::compute::isa::Isa;
use crate::compute::scratch::ThreadScratch;

const MAX_ROWS: usize = 22 * TILE_ROWS;
/// The rows' terms follow the sums.
const SUMS_LEN: usize = ThreadScratch::SUMS_LEN - MAX_ROWS * size_of::<RowTerms>() / size_of::<f32>();

const _: () = assert!((MAX_ROWS + 1) * ROW_PITCH <= ThreadScratch::A_LEN * size_of::<f32>());
const _: () = assert!(SLAB_COLS / PANEL * SLAB_PANEL_BYTES <= ThreadScratch::B_LEN * size_of::<f32>());
const _: () = assert!(MAX_SEGMENTS * SLAB_COLS <= ThreadScratch::B_LEN);

/// How the tiles multiply.
#[derive(Clone, Copy)]
pub enum Method {
    Integers(IntDot),
    Decoding,
    F32Slabs,
    #[cfg(target_arch = "x86_64")]
    Bf16Slabs,
}

/// A whole product, from which threads compute blocks.
pub struct BlockProduct {
    pub isa: Isa,
    pub method: Method,
    pub input: Input,
    pub weight: PackedWeight,
    pub first_col: usize,
    /// It covers the whole output, and has no sums to read yet.
    pub finish: Combine,
}

/// Rows of sums in scratch. A gate's second half lies `half_len` further on.
#[derive(Clone, Copy)]
struct Sums {
    start: *mut f32,
    pitch: usize,
    half_len: usize,
}

/// A pass whose input is packed.
struct Pass<'a> {
    segments: &'a [Segment],
    input: *const u8,
    terms: *const RowTerms,
    /// The scratch of each slab.
    slab: *mut u8,
    needs_care: bool,
    is_first: bool,
    finishes_tiles: bool,
}

impl BlockProduct {
    /// The rows and columns that scratch has room for.
    pub fn largest_block(&self) -> [usize; 2] {
        let rows = self.finish.out.rows.min(MAX_ROWS).next_multiple_of(2);
        // One slab is left for the padding of rows of sums.
        [MAX_ROWS, (SUMS_LEN / (rows * self.halves() * SLAB_COLS) - 1) * self.slab_cols()]
    }

    pub fn block_unit(&self) -> [usize; 2] {
        [TILE_ROWS, self.slab_cols()]
    }

    /// The features that make a column of the output: 2 with a gate, and else 1.
    fn halves(&self) -> usize {
        1 + usize::from(self.finish.up.is_some())
    }

    /// How far into its panel a gate's first up feature lies.
    fn up_lane(&self) -> usize {
        self.finish.up.map_or(0, |_| self.finish.out.cols % PANEL)
    }

    /// The columns of the output that a slab makes. Up features that start within a panel need one to spare.
    fn slab_cols(&self) -> usize {
        if self.up_lane() == 0 { SLAB_COLS } else { SLAB_COLS - PANEL }
    }

    fn panel_of(&self, half: usize, col: usize) -> usize {
        (self.first_col + half * self.finish.out.cols + col) / PANEL
    }

    /// The operands must be valid, and `block` keep to the limits above.
    pub unsafe fn multiply(&self, block: Rect, scratch: &mut ThreadScratch) {
        // SAFETY: each method gets the form of input that its tiles read.
        unsafe {
            match self.method {
                Method::Integers(_) => self.multiply_as::<Int8Form>(block, scratch),
                Method::Decoding | Method::F32Slabs => self.multiply_as::<f32>(block, scratch),
                #[cfg(target_arch = "x86_64")]
                Method::Bf16Slabs => self.multiply_as::<half::bf16>(block, scratch),
            }
        }
    }

    unsafe fn multiply_as<F: Form>(&self, block: Rect, scratch: &mut ThreadScratch) {
        // The rows of a single tile are finished whole, which takes less work. Otherwise each tile's sums lie together,
        // and are finished while they are in the first-level cache.
        let finishes_whole = block.rows <= TILE_ROWS && self.slab_cols() == SLAB_COLS;
        let half_len = if finishes_whole { block.cols.next_multiple_of(SLAB_COLS) } else { SLAB_COLS };
        let pitch = self.halves() * half_len + if finishes_whole { PANEL } else { 0 };
        let sums = Sums { start: scratch.sums(), pitch, half_len };
        let (input, terms) = (scratch.a().cast(), scratch.sums().wrapping_add(SUMS_LEN).cast());
        let (mut room, mut k) = ([const { MaybeUninit::uninit() }; MAX_SEGMENTS], 0);
        while k < self.weight.k {
            let segments = pass_from(&self.weight, k, ROW_BYTES / F::SIZE, &mut room);
            let end = segments.last().map_or(k, |last| last.k + last.depth);
            let (is_first, is_last) = (k == 0, end == self.weight.k);
            // SAFETY: the assertions above show that scratch holds a pass.
            let needs_care = unsafe { self.pack_input::<F>(block, segments, input, terms) };
            let (finishes_tiles, slab) = (is_last && !finishes_whole, scratch.b().cast());
            let pass = Pass { segments, input, terms, slab, needs_care, is_first, finishes_tiles };
            for (index, (col, cols)) in pieces(block.cols, self.slab_cols()).enumerate() {
                let start = sums.start.wrapping_add(match finishes_whole {
                    true => col,
                    false if is_first && is_last => 0,
                    false => index * block.rows.next_multiple_of(2) * pitch,
                });
                for half in 0..self.halves() {
                    let part = Rect { col: block.col + col, cols, ..block };
                    // SAFETY: the part lies in the block, and `largest_block` leaves room for its sums.
                    unsafe { self.multiply_slab(&pass, part, half, Sums { start, ..sums }) };
                }
            }
            k = end;
        }
        if finishes_whole {
            // SAFETY: the block's sums are complete.
            unsafe { self.finish(block, sums) }
        }
    }

    /// Multiplies all rows of `part` with the features in one `half` that make its columns.
    unsafe fn multiply_slab(&self, pass: &Pass, part: Rect, half: usize, sums: Sums) {
        let is_last_half = half + 1 == self.halves();
        let slab = Slab {
            weight: &self.weight,
            segments: pass.segments,
            first_panel: self.panel_of(half, part.col),
            cols: part.cols + half * self.up_lane(),
            scratch: pass.slab,
            next_panel: if is_last_half {
                self.panel_of(0, part.col + self.slab_cols())
            } else {
                self.panel_of(1, part.col)
            },
        };
        // SAFETY: the slab lies in the weight, and the assertions above show that scratch holds it.
        unsafe { self.decode(&slab) };
        for (row, rows) in pieces(part.rows, TILE_ROWS) {
            let sums = Sums { start: sums.start.wrapping_add(row * sums.pitch), ..sums };
            let finished =
                (pass.finishes_tiles && is_last_half).then_some(Rect { row: part.row + row, rows, ..part });
            if let Some(finished) = finished {
                Prefetcher::new(&finished.of(self.finish.out), 1).burst();
            }
            let tile = Tile {
                slab,
                row,
                rows,
                all_rows: part.rows,
                input: pass.input.wrapping_add(row * ROW_PITCH),
                terms: pass.terms.wrapping_add(row),
                sums: sums.start.wrapping_add(half * sums.half_len),
                pitch: sums.pitch,
            };
            // SAFETY: the sums have a whole slab for an even number of rows, and only the part is written out.
            unsafe {
                for row in 0..rows.next_multiple_of(2) {
                    let sums = tile.sums.add(row * tile.pitch);
                    if pass.is_first {
                        sums.write_bytes(0, SLAB_COLS)
                    } else {
                        prefetch_sums(sums, SLAB_COLS)
                    }
                }
                self.sum(&tile, pass.needs_care);
                if let Some(finished) = finished {
                    self.finish(finished, sums);
                }
            }
        }
    }

    /// Returns whether tiles must take care over subnormals.
    unsafe fn pack_input<F: Form>(
        &self,
        block: Rect,
        segments: &[Segment],
        to: *mut u8,
        terms: *mut RowTerms,
    ) -> bool {
        let (input, rows, line_depth) =
            (&self.input, block.row..block.row + block.rows, line_depth(self.weight.format.codes));
        let depth = || segments.iter().map(|segment| segment.lines * line_depth).sum::<usize>();
        // SAFETY: scratch has an even number of rows, and one to spare.
        unsafe {
            let codes = to.add(MAX_ROWS * ROW_PITCH);
            self.isa.run(&mut PackInput {
                input,
                rows,
                segments,
                line_depth,
                to,
                terms,
                codes,
                form: PhantomData::<F>,
            });
            // Tiles multiply this row too, and old bytes could be subnormals, which are slow.
            if block.rows % 2 == 1 && block.rows > 1 {
                to.add(block.rows * ROW_PITCH).write_bytes(0, depth() * F::SIZE);
                (&mut *terms.add(block.rows))[..segments.len()].fill(Terms::PLAIN);
            }
            #[cfg(target_arch = "x86_64")]
            if let (Method::Bf16Slabs, Input::Floats(_, None)) = (self.method, input) {
                let depth = depth();
                return (0..block.rows).any(|row| {
                    bf16_slab::needs_care(std::slice::from_raw_parts(to.add(row * ROW_PITCH).cast(), depth))
                });
            }
        }
        false
    }

    unsafe fn decode(&self, slab: &Slab) {
        // SAFETY: the slab is valid.
        unsafe {
            match self.method {
                Method::Integers(_) | Method::Decoding => {}
                Method::F32Slabs => self.isa.run(&mut DecodeSlab::<1>(slab)),
                #[cfg(target_arch = "x86_64")]
                Method::Bf16Slabs => self.isa.run(&mut DecodeSlab::<2>(slab)),
            }
        }
    }

    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only bf16 slabs need care"))]
    unsafe fn sum(&self, tile: &Tile, needs_care: bool) {
        // SAFETY: the tile's operands have this method's forms, and the processor has its instructions.
        unsafe {
            match &self.method {
                Method::Integers(dot) => dot.sum(tile),
                Method::Decoding => sum_decoding(self.isa, tile),
                Method::F32Slabs => self.isa.run(&mut SumF32Slab(tile)),
                #[cfg(target_arch = "x86_64")]
                Method::Bf16Slabs => bf16_slab::sum(tile, needs_care),
            }
        }
    }

    /// Turns the sums of `part` into its output.
    unsafe fn finish(&self, part: Rect, Sums { start, pitch, half_len }: Sums) {
        let finish = self.finish.within(part);
        let first = FloatMatrix { ptr: start.cast(), dtype: Float::F32, pitch, ..finish.out };
        let up = finish.up.map(|up| Up { in_parts: half_len + self.up_lane(), ..up });
        // SAFETY: the part lies in the output, and its sums in scratch.
        unsafe { self.isa.run(&mut Combine { first, up, ..finish }) }
    }
}
