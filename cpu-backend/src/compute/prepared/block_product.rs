//! The loops around the tiles, for one block of the output: passes over K, slabs of features, and rows.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use coc_core::Float;
use coc_core::quant::{Codes, PANEL};

use super::decode::{DecodeSlab, sum_decoding};
#[cfg(target_arch = "x86_64")]
use super::floats::pairs;
use super::floats::sum_widening;
use super::input::{Form, Input, Int8Form, PackInput, ROW_BYTES, ROW_PITCH, RowTerms, Terms};
use super::int_dot::IntDot;
use super::layout::{PANEL_LINE, PackedWeight};
use super::pass::{MAX_SEGMENTS, Segment, pass_from};
use super::slab::{DECODED_PANEL_BYTES, Slab};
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
/// The second-level cache holds a slab that several tiles read, the next slab, and some of the input.
const SLAB_BYTES: usize = 256 << 10;
/// With few rows, memory keeps up only if the next slab is near.
const SLAB_BYTES_PER_ROW: usize = 2 << 10;
const MAX_SLAB_PANELS: usize = 6;
const MAX_DECODED_PANELS: usize = 2;

const _: () = assert!((MAX_ROWS + 1) * ROW_PITCH <= ThreadScratch::A_LEN * size_of::<f32>());
// A gate can add a panel to a slab.
const _: () =
    assert!((MAX_DECODED_PANELS + 1) * DECODED_PANEL_BYTES <= ThreadScratch::B_LEN * size_of::<f32>());
const _: () = assert!((MAX_SLAB_PANELS + 1) * PANEL * MAX_SEGMENTS <= ThreadScratch::B_LEN);
const _: () = assert!(2 * (MAX_SLAB_PANELS + 1) * PANEL * MAX_ROWS <= SUMS_LEN);

/// How the tiles multiply. `Floats` and `Bf16Dot` first decode each slab of codes into scratch.
#[derive(Clone, Copy)]
pub enum Method {
    Integers(IntDot),
    Decoding(Codes),
    /// f32 inputs, and panels of this dtype.
    Floats(Float),
    #[cfg(target_arch = "x86_64")]
    Bf16Dot,
    #[cfg(target_arch = "x86_64")]
    Int4Dot,
}

impl Method {
    /// The steps along K in a pass.
    fn depth(self) -> usize {
        ROW_BYTES
            / match self {
                Self::Integers(_) => Int8Form::SIZE,
                Self::Decoding(_) | Self::Floats(_) => f32::SIZE,
                #[cfg(target_arch = "x86_64")]
                Self::Bf16Dot | Self::Int4Dot => half::bf16::SIZE,
            }
    }

    fn reads_floats(self) -> bool {
        match self {
            Self::Floats(_) => true,
            Self::Integers(_) | Self::Decoding(_) => false,
            #[cfg(target_arch = "x86_64")]
            Self::Bf16Dot => true,
            #[cfg(target_arch = "x86_64")]
            Self::Int4Dot => false,
        }
    }
}

/// A whole product, from which threads compute blocks.
pub struct BlockProduct {
    isa: Isa,
    method: Method,
    input: Input,
    weight: PackedWeight,
    first_col: usize,
    /// It covers the whole output, and has no sums to read yet.
    finish: Combine,
    is_decoded: bool,
    /// The columns of the output that a slab makes.
    slab_cols: usize,
    /// How far into its panel a gate's first up feature lies.
    up_lane: usize,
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
    is_last: bool,
}

impl BlockProduct {
    /// Blocks start at multiples of these rows and columns.
    pub const UNIT: [usize; 2] = [TILE_ROWS, PANEL];

    pub fn new(
        isa: Isa,
        method: Method,
        input: Input,
        weight: PackedWeight,
        first_col: usize,
        finish: Combine,
    ) -> Self {
        let is_decoded = weight.codes.is_some() && method.reads_floats();
        let panel_bytes = weight.k.min(method.depth()).div_ceil(weight.line_depth) * PANEL_LINE;
        let up_lane = finish.up.map_or(0, |_| finish.out.cols % PANEL);
        // Up features that start within a panel cost each slab one more.
        let least = if up_lane > 0 { MAX_SLAB_PANELS / 2 } else { 1 };
        let panels = match is_decoded {
            true => MAX_DECODED_PANELS,
            false if finish.out.rows <= TILE_ROWS => MAX_SLAB_PANELS,
            false => (SLAB_BYTES.min(finish.out.rows * SLAB_BYTES_PER_ROW) / panel_bytes)
                .clamp(least, MAX_SLAB_PANELS),
        };
        Self { isa, method, input, weight, first_col, finish, is_decoded, slab_cols: panels * PANEL, up_lane }
    }

    /// The rows and columns that scratch has room for. Only a further pass needs the sums of all columns.
    pub fn largest_block(&self) -> [usize; 2] {
        let PackedWeight { k, group_size, line_depth, .. } = self.weight;
        let is_one_pass = k <= self.method.depth()
            && self.weight.layout.groups <= MAX_SEGMENTS
            && (group_size == k || group_size.is_multiple_of(line_depth));
        let rows = self.finish.out.rows.min(MAX_ROWS).next_multiple_of(2);
        let cols = match is_one_pass {
            true => self.finish.out.cols.next_multiple_of(PANEL),
            false => SUMS_LEN / (rows * self.sums_pitch()) * self.slab_cols,
        };
        [MAX_ROWS, cols]
    }

    /// The features that make a column of the output: 2 with a gate, and else 1.
    pub fn halves(&self) -> usize {
        1 + usize::from(self.finish.up.is_some())
    }

    /// A row of a slab's sums has the gate's, and then the up features', which may reach into one more panel.
    fn sums_pitch(&self) -> usize {
        self.halves() * self.slab_cols + self.up_lane.next_multiple_of(PANEL)
    }

    fn panel_of(&self, half: usize, col: usize) -> usize {
        (self.first_col + half * self.finish.out.cols + col) / PANEL
    }

    /// The operands must be valid, and `block` keep to the limits above.
    pub unsafe fn multiply(&self, block: Rect, scratch: &mut ThreadScratch) {
        let (input, terms) = (scratch.a().cast(), scratch.sums().wrapping_add(SUMS_LEN).cast());
        let (mut room, mut k) = ([const { MaybeUninit::uninit() }; MAX_SEGMENTS], 0);
        while k < self.weight.k {
            let segments = pass_from(&self.weight, k, self.method.depth(), &mut room);
            let end = segments.last().map_or(k, |last| last.k + last.depth);
            let (is_first, is_last) = (k == 0, end == self.weight.k);
            // SAFETY: the assertions above show that scratch holds a pass. Each method gets the form that it reads.
            let needs_care = unsafe {
                match self.method {
                    Method::Integers(_) => self.pack_input::<Int8Form>(block, segments, input, terms),
                    Method::Decoding(_) | Method::Floats(_) => {
                        self.pack_input::<f32>(block, segments, input, terms)
                    }
                    #[cfg(target_arch = "x86_64")]
                    Method::Bf16Dot | Method::Int4Dot => {
                        self.pack_input::<half::bf16>(block, segments, input, terms)
                    }
                }
            };
            let pass =
                Pass { segments, input, terms, slab: scratch.b().cast(), needs_care, is_first, is_last };
            let slab_len =
                if is_first && is_last { 0 } else { block.rows.next_multiple_of(2) * self.sums_pitch() };
            for (index, (col, cols)) in pieces(block.cols, self.slab_cols).enumerate() {
                let part = Rect { col: block.col + col, cols, ..block };
                for half in 0..self.halves() {
                    let next = match (half + 1 < self.halves(), col + cols < block.cols) {
                        (true, _) => Some((self.panel_of(1, part.col), segments[0].first_line)),
                        (false, true) => Some((self.panel_of(0, part.col + cols), segments[0].first_line)),
                        (false, false) => {
                            (!is_last).then(|| (self.panel_of(0, block.col), end / self.weight.line_depth))
                        }
                    };
                    // SAFETY: the part lies in the block, and `largest_block` leaves room for its sums.
                    unsafe {
                        self.multiply_slab(&pass, part, half, next, scratch.sums().add(index * slab_len))
                    };
                }
            }
            k = end;
        }
    }

    /// Multiplies all rows of `part` with the features in one `half` that make its columns.
    unsafe fn multiply_slab(
        &self,
        pass: &Pass,
        part: Rect,
        half: usize,
        next: Option<(usize, usize)>,
        sums: *mut f32,
    ) {
        let slab = &Slab {
            weight: &self.weight,
            segments: pass.segments,
            first_panel: self.panel_of(half, part.col),
            panels: (part.cols + half * self.up_lane).div_ceil(PANEL),
            scratch: pass.slab,
            is_decoded: self.is_decoded,
            next,
        };
        // SAFETY: the slab lies in the weight, and the assertions above show that scratch holds it.
        unsafe { self.decode(slab) };
        let (pitch, finishes) = (self.sums_pitch(), pass.is_last && half + 1 == self.halves());
        // Sums that are finished at once need only one tile's room, which stays in the first-level cache.
        let is_kept = !(pass.is_first && pass.is_last && self.halves() == 1);
        let (mut row, all_rows) = (0, if part.rows == 1 { 1 } else { part.rows.next_multiple_of(2) });
        while row < all_rows {
            // With AVX-512, a tile of very few rows would wait for its own sums.
            let rows = if self.isa.lanes() == 16 && (14..=16).contains(&(all_rows - row)) {
                8
            } else {
                TILE_ROWS.min(all_rows - row)
            };
            let own = Rect { row: part.row + row, rows: rows.min(part.rows - row), ..part };
            let sums = sums.wrapping_add(if is_kept { row * pitch } else { 0 });
            if finishes && !self.finish.streams {
                Prefetcher::new(&own.of(self.finish.out), 1).burst();
            }
            if !pass.is_first {
                prefetch_sums(sums, rows * pitch);
            }
            let tile = Tile {
                slab,
                row,
                rows,
                all_rows,
                input: pass.input.wrapping_add(row * ROW_PITCH),
                terms: pass.terms.wrapping_add(row),
                sums: sums.wrapping_add(half * self.slab_cols),
                pitch,
                is_first: pass.is_first,
            };
            // SAFETY: the sums have whole panels for an even number of rows, and only the part is written out.
            unsafe {
                self.sum(&tile, pass.needs_care);
                if finishes {
                    self.finish(own, sums);
                }
            }
            row += rows;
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
            (&self.input, block.row..block.row + block.rows, self.weight.line_depth);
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
            if let (Method::Bf16Dot | Method::Int4Dot, Input::Floats(_, None) | Input::Rounded(..)) =
                (self.method, input)
            {
                let depth = depth();
                return (0..block.rows).any(|row| {
                    pairs::needs_care(std::slice::from_raw_parts(to.add(row * ROW_PITCH).cast(), depth))
                });
            }
        }
        false
    }

    unsafe fn decode(&self, slab: &Slab) {
        let Some(codes) = self.weight.codes else { return };
        // SAFETY: the slab is valid.
        unsafe {
            match self.method {
                Method::Integers(_) | Method::Decoding(_) => {}
                Method::Floats(_) => self.isa.run(&mut DecodeSlab::<1>(slab, codes)),
                #[cfg(target_arch = "x86_64")]
                Method::Bf16Dot => self.isa.run(&mut DecodeSlab::<2>(slab, codes)),
                #[cfg(target_arch = "x86_64")]
                Method::Int4Dot => {}
            }
        }
    }

    #[cfg_attr(
        not(target_arch = "x86_64"),
        expect(unused_variables, reason = "only the bf16 dot needs care")
    )]
    unsafe fn sum(&self, tile: &Tile, needs_care: bool) {
        // SAFETY: the tile's operands have this method's forms, and the processor has its instructions.
        unsafe {
            match self.method {
                Method::Integers(ref dot) => dot.sum(tile),
                Method::Decoding(codes) => sum_decoding(self.isa, codes, tile),
                Method::Floats(dtype) => sum_widening(self.isa, dtype, tile),
                #[cfg(target_arch = "x86_64")]
                Method::Bf16Dot => pairs::sum(tile, needs_care),
                #[cfg(target_arch = "x86_64")]
                Method::Int4Dot => super::int4_dot::sum(tile, self.finish.out.rows, needs_care),
            }
        }
    }

    /// Turns the sums of `part` into its output.
    unsafe fn finish(&self, part: Rect, sums: *mut f32) {
        let finish = self.finish.within(part);
        let first =
            FloatMatrix { ptr: sums.cast(), dtype: Float::F32, pitch: self.sums_pitch(), ..finish.out };
        let up = finish.up.map(|up| Up { in_parts: self.slab_cols + self.up_lane, ..up });
        // SAFETY: the part lies in the output, and its sums in scratch.
        unsafe { self.isa.run(&mut Combine { first, up, ..finish }) }
    }
}
