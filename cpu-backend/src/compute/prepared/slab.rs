//! The part of a weight that is multiplied at a time, and the addresses within it.

use coc_core::quant::PANEL;

use super::input::ROW_BYTES;
use super::layout::{PANEL_LINE, PackedWeight};
use super::pass::Segment;
use crate::compute::simd::{FloatElement, LINE, Simd, prefetch, with_element};

/// A decoded panel has a line for each 4 bytes of a row of the input.
pub const DECODED_PANEL_BYTES: usize = ROW_BYTES / 4 * PANEL_LINE;

/// A few adjacent panels, for one pass.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    pub weight: &'a PackedWeight,
    pub segments: &'a [Segment],
    pub first_panel: usize,
    pub panels: usize,
    /// For the decoded panels, or for the sums of each segment's codes.
    pub scratch: *mut u8,
    pub is_decoded: bool,
    /// The first panel and line of the slab that comes next, if any.
    pub next: Option<(usize, usize)>,
}

impl Slab<'_> {
    /// A line of one of the slab's panels, in the weight.
    #[inline(always)]
    pub fn line(&self, panel: usize, line: usize) -> *const u8 {
        self.weight.line(self.first_panel + panel, line)
    }

    /// A group's zero points, as integers, for the vector at `lane` of a panel.
    #[inline(always)]
    pub unsafe fn zero_points<S: Simd>(&self, panel: usize, lane: usize, group: usize) -> S {
        let PackedWeight { start, layout, has_zero_point, .. } = *self.weight;
        // SAFETY: the group lies in the weight.
        unsafe {
            match has_zero_point {
                true => S::load_i8(start.add(layout.zero_points(self.first_panel + panel, group) + lane)),
                false => S::zero(),
            }
        }
    }

    /// A group's scales, for the vectors from `lane` on. Floats have none.
    #[inline(always)]
    pub unsafe fn scales<S: Simd, const VECTORS: usize>(
        &self,
        panel: usize,
        lane: usize,
        group: usize,
    ) -> [S; VECTORS] {
        let PackedWeight { start, layout, codes, .. } = *self.weight;
        // SAFETY: the group lies in the weight.
        unsafe {
            let mut scales = [S::splat(1.0); VECTORS];
            if codes.is_some() {
                let first = start.add(layout.scales(self.first_panel + panel, group));
                with_element!(layout.scale_dtype, T => for (i, scale) in scales.iter_mut().enumerate() {
                    *scale = S::load_as(T::DTYPE, first.add((lane + i * S::LANES) * size_of::<T>()));
                });
            }
            scales
        }
    }

    /// The weight's panel, and its first line, to fetch while `panel` is multiplied. If one tile has all the rows,
    /// that is the very next one, and otherwise its twin in the next slab. It need not exist.
    #[inline(always)]
    pub fn ahead_of(&self, panel: usize, is_alone: bool) -> (usize, usize) {
        let own = (self.first_panel + panel, self.segments[0].first_line);
        match self.next {
            _ if is_alone && panel + 1 < self.panels => (own.0 + 1, own.1),
            Some((next, line)) => (if is_alone { next } else { next + panel }, line),
            None => own,
        }
    }

    /// Asks for a group's scales and zero points in one of the weight's panels.
    #[inline(always)]
    pub fn prefetch_scales(&self, panel: usize, group: usize) {
        let PackedWeight { start, layout, has_zero_point, .. } = *self.weight;
        let scales = start.wrapping_add(layout.scales(panel, group));
        prefetch(scales);
        prefetch(scales.wrapping_add(LINE));
        if has_zero_point {
            prefetch(start.wrapping_add(layout.zero_points(panel, group)));
        }
    }

    /// The lines of each panel in this pass.
    #[inline(always)]
    pub fn lines(&self) -> usize {
        let (first, last) = (&self.segments[0], &self.segments[self.segments.len() - 1]);
        last.first_line + last.lines - first.first_line
    }

    /// Room for one f32 for each segment of each feature of a panel.
    #[inline(always)]
    pub fn kept_sums(&self, panel: usize, segment: usize) -> *mut f32 {
        self.scratch.cast::<f32>().wrapping_add((panel * self.segments.len() + segment) * PANEL)
    }
}
