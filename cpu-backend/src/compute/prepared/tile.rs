//! A few rows of the input times a slab of the weight, summed in registers for each segment.

use std::ops::Range;

use coc_core::quant::PANEL;

use super::input::{ROW_PITCH, RowTerms, Terms};
use super::layout::PANEL_LINE;
use super::lines::{Ahead, Cursor, Product};
use super::pass::Segment;
use super::slab::{DECODED_PANEL_BYTES, Slab};
use crate::compute::block::pieces;
use crate::compute::simd::Simd;

/// The most rows of a [`Tile`].
pub const TILE_ROWS: usize = 12;
/// The bytes ahead at which a weight that is read only once is requested. Both more and fewer measured slower.
const FETCH_DISTANCE: usize = 8 << 10;

/// Adds the scaled product of some rows and a slab to `sums`, which have whole panels.
pub struct Tile<'a> {
    pub slab: &'a Slab<'a>,
    /// Its rows, among the `all_rows` that are in scratch. Their number is 1 or even.
    pub row: usize,
    pub rows: usize,
    pub all_rows: usize,
    pub input: *const u8,
    pub terms: *const RowTerms,
    pub sums: *mut f32,
    pub pitch: usize,
    /// Whether `sums` holds nothing yet.
    pub is_first: bool,
}

/// Where the sums in registers lie: from this row of the tile and this lane of a panel on.
#[derive(Clone, Copy)]
struct Strip {
    row: usize,
    panel: usize,
    lane: usize,
}

impl Tile<'_> {
    #[inline(always)]
    pub unsafe fn run<S: Simd, P: Product<S>>(&self) {
        // If this tile has all the rows, they finish each panel before the next, which is fetched meanwhile.
        for (first, count) in pieces(self.slab.panels, if self.is_alone() { 1 } else { self.slab.panels }) {
            let mut row = 0;
            while row < self.rows {
                // SAFETY: scratch has these rows, and sums for them.
                row += unsafe { self.sum_some::<S, P>(row, first..first + count) };
            }
        }
    }

    #[inline(always)]
    fn is_alone(&self) -> bool {
        self.rows == self.all_rows && !self.slab.is_decoded
    }

    /// Does as many rows from `row` on as the registers hold, and returns their number.
    #[inline(always)]
    unsafe fn sum_some<S: Simd, P: Product<S>>(&self, row: usize, panels: Range<usize>) -> usize {
        let spans_panel = 2 * S::LANES == PANEL;
        // SAFETY: no arm takes more rows than are left.
        unsafe {
            match self.rows - row {
                1 if spans_panel => self.sum::<S, P, 1, 2>(row, panels),
                1 => self.sum::<S, P, 1, 4>(row, panels),
                // The portable code gains little from more rows, and they take long to compile.
                _ if S::IS_PORTABLE => self.sum::<S, P, 2, 2>(row, panels),
                2 if !spans_panel && (S::MANY_REGISTERS || P::IS_LIGHT) => {
                    self.sum::<S, P, 2, 4>(row, panels)
                }
                2 => self.sum::<S, P, 2, 2>(row, panels),
                12 if spans_panel && P::IS_LIGHT => self.sum::<S, P, 12, 2>(row, panels),
                8 if spans_panel => self.sum::<S, P, 8, 2>(row, panels),
                6 | 10 | 12 if spans_panel => self.sum::<S, P, 6, 2>(row, panels),
                6.. if P::IS_LIGHT && !S::MANY_REGISTERS => self.sum::<S, P, 6, 2>(row, panels),
                6 | 10 | 12 if P::IS_LIGHT => self.sum::<S, P, 6, 4>(row, panels),
                _ if spans_panel || !S::MANY_REGISTERS => self.sum::<S, P, 4, 2>(row, panels),
                _ => self.sum::<S, P, 4, 4>(row, panels),
            }
        }
    }

    /// Does `ROWS` from `row` on, in strips of `VECTORS`, and returns their number.
    #[inline(always)]
    pub unsafe fn sum<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        row: usize,
        panels: Range<usize>,
    ) -> usize {
        let (slab, width) = (self.slab, VECTORS * S::LANES);
        // A decoded line has fewer steps than the weight's own.
        let adds_per_line = slab.weight.line_depth / P::DEPTH;
        let (bytes, is_near) =
            (slab.lines() * PANEL_LINE, self.is_alone() && self.rows == ROWS && width == PANEL);
        // All strips that read a panel share the work of fetching, in order and at an even pace.
        let step = (PANEL_LINE / PANEL * ROWS * width).div_ceil(self.all_rows * adds_per_line);
        let (first, per_lane) = match is_near {
            true => (bytes.min(FETCH_DISTANCE), 0),
            false => (bytes + bytes * (self.row + row) / self.all_rows, bytes / PANEL * ROWS / self.all_rows),
        };
        for panel in panels {
            let (later_panel, later_line) = slab.ahead_of(panel, self.is_alone());
            let own = slab.line(panel, slab.segments[0].first_line);
            let later = slab.weight.line(later_panel, later_line).wrapping_sub(bytes);
            for lane in (0..PANEL).step_by(width) {
                let strip = Strip { row, panel, lane };
                let mut at = Cursor {
                    input: self.input.wrapping_add(row * ROW_PITCH),
                    weights: slab.scratch.wrapping_add(panel * DECODED_PANEL_BYTES + 4 * lane),
                    ahead: Ahead { own, later, bytes, done: first + lane * per_lane, step, is_near },
                };
                for (index, segment) in slab.segments.iter().enumerate() {
                    if self.row + row + lane == 0 && slab.weight.codes.is_some() {
                        slab.prefetch_scales(later_panel, segment.group);
                    }
                    if !slab.is_decoded {
                        at.weights = slab.line(panel, segment.first_line).wrapping_add(lane * P::LANE_BYTES);
                    }
                    // SAFETY: the segment lies in the weight, and was packed for these rows. `sums` holds whole panels.
                    unsafe {
                        let (mut sums, mut zero_points) =
                            ([[S::zero(); VECTORS]; ROWS], [S::zero(); VECTORS]);
                        if P::INT_OFFSET.is_some() {
                            sums = self.start::<S, P, ROWS, VECTORS>(strip, index, segment);
                        } else if P::DECODES {
                            for (i, zero_point) in zero_points.iter_mut().enumerate() {
                                let integers =
                                    slab.zero_points::<S>(panel, lane + i * S::LANES, segment.group);
                                *zero_point = integers.int_to_float();
                            }
                        }
                        at.add_lines::<S, P, ROWS, VECTORS>(
                            &mut sums,
                            segment.lines * adds_per_line,
                            &zero_points,
                        );
                        self.add_scaled::<S, P, ROWS, VECTORS>(&sums, strip, index, segment);
                    }
                }
            }
        }
        ROWS
    }

    #[inline(always)]
    unsafe fn terms(&self, row: usize, index: usize) -> &Terms {
        // SAFETY: the tile has this row, and its pass this segment.
        unsafe { &*self.terms.add(row).cast::<Terms>().add(index) }
    }

    /// Multiplies a segment's `sums` with the scales of both operands, and adds them to the tile's.
    #[inline(always)]
    unsafe fn add_scaled<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &[[S; VECTORS]; ROWS],
        Strip { row, panel, lane }: Strip,
        index: usize,
        segment: &Segment,
    ) {
        // So that the first sums need neither a cleared tile nor code of their own.
        static ZEROS: [f32; PANEL] = [0.0; PANEL];
        // SAFETY: the tile has these rows and vectors.
        unsafe {
            let scales = self.slab.scales::<S, VECTORS>(panel, lane, segment.group);
            let mut totals = self.sums.add(row * self.pitch + panel * PANEL + lane);
            let (mut earlier, earlier_pitch) = if self.is_first && index == 0 {
                (ZEROS.as_ptr(), 0)
            } else {
                (totals.cast_const(), self.pitch)
            };
            // Written out, since the compiler does not unroll a body this long, and would put `sums` in memory.
            macro_rules! rows {
                ($($at:literal)*) => {$(
                    if let Some(sums) = sums.get($at) {
                        let row_scale = S::splat(self.terms(row + $at, index).scaling.scale);
                        for i in 0..VECTORS {
                            let sum = if P::INT_OFFSET.is_some() { sums[i].int_to_float() } else { sums[i] };
                            sum.mul(scales[i].mul(S::splat(P::FACTOR)))
                                .mul_add(row_scale, S::load(earlier.add(i * S::LANES)))
                                .store(totals.add(i * S::LANES));
                        }
                        (totals, earlier) = (totals.wrapping_add(self.pitch), earlier.wrapping_add(earlier_pitch));
                    }
                )*};
            }
            rows!(0 1 2 3 4 5 6 7 8 9 10 11);
            let _ = (totals, earlier);
        }
    }

    /// What a segment's integer sums start from, so that they end as if both zero points had been taken off:
    /// `sum((w - zw) (x - zx)) = sum(w x) - zw sum(x - zx) - zx sum(w)`.
    #[inline(always)]
    unsafe fn start<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        Strip { row, panel, lane }: Strip,
        index: usize,
        segment: &Segment,
    ) -> [[S; VECTORS]; ROWS] {
        let slab = self.slab;
        // SAFETY: the segment lies in the weight, and the slab's scratch has a sum for each segment and feature.
        unsafe {
            let (mut sums, offset) = ([[S::zero(); VECTORS]; ROWS], S::splat_int(P::INT_OFFSET.unwrap_or(0)));
            if slab.weight.has_zero_point {
                for i in 0..VECTORS {
                    let zero_points =
                        slab.zero_points::<S>(panel, lane + i * S::LANES, segment.group).add_int(offset);
                    for (at, sums) in sums.iter_mut().enumerate() {
                        sums[i] = zero_points.mul_int(S::splat_int(self.terms(row + at, index).minus_sum));
                    }
                }
            } else {
                for (at, sums) in sums.iter_mut().enumerate() {
                    *sums = [offset.mul_int(S::splat_int(self.terms(row + at, index).minus_sum)); VECTORS];
                }
            }
            if slab.weight.input_has_zero_point {
                let kept = slab.kept_sums(panel, index).add(lane);
                // The first rows find `sum(w)` for all, as the product with a row of ones.
                if self.row + row == 0 {
                    let (mut code_sums, ones) = ([[S::zero(); VECTORS]], [0x0101_0101_u32; 2]);
                    for line in segment.first_line..segment.first_line + segment.lines {
                        let weights = slab.line(panel, line).add(lane * P::LANE_BYTES);
                        P::add(&mut code_sums, ones.as_ptr().cast(), weights, &[S::zero(); VECTORS]);
                    }
                    for (i, sum) in code_sums[0].iter().enumerate() {
                        sum.store(kept.add(i * S::LANES));
                    }
                }
                for (at, sums) in sums.iter_mut().enumerate() {
                    let factor = S::splat_int(self.terms(row + at, index).minus_zero_point);
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = sum.add_int(S::load(kept.add(i * S::LANES)).mul_int(factor));
                    }
                }
            }
            sums
        }
    }
}
