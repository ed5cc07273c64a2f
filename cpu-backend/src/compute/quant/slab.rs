//! The part of a weight that is multiplied at a time, and the addresses within it.

use coc_core::quant::Codes;

use super::input::ROW_BYTES;
use super::layout::{PANEL, PackedWeight};
use super::pass::Segment;
use crate::compute::simd::{FloatElement, LINE, Simd, element_size, prefetch, with_element};

/// The output features that are multiplied at a time.
pub const SLAB_COLS: usize = 4 * PANEL;
/// A slab in scratch has a line of each panel for each 4 bytes of a row.
pub const SLAB_PANEL_BYTES: usize = ROW_BYTES / 4 * LINE;

/// Up to [`SLAB_COLS`] output features, for one pass.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    pub weight: &'a PackedWeight,
    pub segments: &'a [Segment],
    pub first_panel: usize,
    pub cols: usize,
    /// For the decoded slab, or for the sums of each segment's codes.
    pub scratch: *mut u8,
    /// The first panel of the slab that comes next. It need not exist.
    pub next_panel: usize,
}

/// Where a vector of a slab's features has its first line, scales and zero points.
#[derive(Clone, Copy)]
pub struct Features {
    pub codes: *const u8,
    pub scales: *const u8,
    pub zero_points: *const u8,
    pub decoded: *mut u8,
}

impl Slab<'_> {
    /// The vector that starts at `col`. Past the weight's end, the last panel stands in.
    #[inline(always)]
    pub fn features(&self, col: usize) -> Features {
        let PackedWeight { start, layout, format, .. } = self.weight;
        let (panel, lane) = ((self.first_panel + col / PANEL).min(layout.panels - 1), col % PANEL);
        let lane_bytes = if format.codes == Codes::Fp8 { 1 } else { 4 };
        Features {
            codes: start.wrapping_add(layout.codes(panel, 0) + lane * lane_bytes),
            scales: start.wrapping_add(layout.scales(panel, 0) + lane * element_size(layout.scale_dtype)),
            zero_points: start.wrapping_add(layout.zero_points(panel, 0) + lane),
            decoded: self.scratch.wrapping_add(col / PANEL * SLAB_PANEL_BYTES + 4 * lane),
        }
    }

    /// A group's zero points, as integers.
    #[inline(always)]
    pub unsafe fn zero_points<S: Simd>(&self, features: &Features, group: usize) -> S {
        // SAFETY: the group lies in the weight.
        unsafe {
            if self.weight.format.has_zero_point {
                S::load_i8(features.zero_points.add(group * PANEL))
            } else {
                S::zero()
            }
        }
    }

    /// A group's scales.
    #[inline(always)]
    pub unsafe fn scales<S: Simd, const VECTORS: usize>(
        &self,
        features: &[Features; VECTORS],
        group: usize,
    ) -> [S; VECTORS] {
        // SAFETY: the group lies in the weight.
        unsafe {
            let mut scales = [S::zero(); VECTORS];
            with_element!(self.weight.layout.scale_dtype, T => for i in 0..VECTORS {
                scales[i] = S::load_as(T::DTYPE, features[i].scales.add(group * PANEL * size_of::<T>()));
            });
            scales
        }
    }

    /// The wrapping distance from a feature's codes to those of its twin in the next slab, where this pass starts.
    #[inline(always)]
    pub fn next_codes_distance(&self) -> usize {
        let layout = &self.weight.layout;
        layout
            .codes(self.next_panel, self.segments[0].first_line)
            .wrapping_sub(layout.codes(self.first_panel, 0))
    }

    /// Asks for a group's scales and zero points in the next slab.
    #[inline(always)]
    pub fn prefetch_next_scales(&self, group: usize) {
        let PackedWeight { start, layout, format, .. } = self.weight;
        for panel in self.next_panel..self.next_panel + SLAB_COLS / PANEL {
            prefetch(start.wrapping_add(layout.scales(panel, group)));
            if format.has_zero_point {
                prefetch(start.wrapping_add(layout.zero_points(panel, group)));
            }
        }
    }

    /// The bytes of each panel's codes in this pass.
    #[inline(always)]
    pub fn panel_bytes(&self) -> usize {
        let (first, last) = (&self.segments[0], &self.segments[self.segments.len() - 1]);
        (last.first_line + last.lines - first.first_line) * LINE
    }
}
