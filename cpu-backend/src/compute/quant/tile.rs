//! The inner loop: a few rows of the input times a slab of the weight, summed in registers for each segment.

use std::array::from_fn;

use coc_core::quant::Codes;

use super::input::{ROW_BYTES, ROW_PITCH, RowTerms, Terms};
use super::layout::{PANEL, PackedWeight, line_depth};
use super::pass::Segment;
use crate::compute::block::pieces;
use crate::compute::gemm::register_tile::Arithmetic;
use crate::compute::simd::{FloatElement, LINE, Simd, element_size, prefetch, with_element};

/// The output features that are multiplied at a time.
pub const SLAB_COLS: usize = 4 * PANEL;
/// A slab in scratch has a line of each panel for each 4 bytes of a row.
pub const SLAB_PANEL_BYTES: usize = ROW_BYTES / 4 * LINE;
/// The most rows of a [`Tile`]. Each number of rows that are summed in registers divides it.
pub const TILE_ROWS: usize = 12;

/// One way to multiply the weight with the input in scratch.
pub trait Product<S: Simd> {
    /// The codes, if they are read in place. Otherwise the slab was decoded into scratch.
    const IN_PLACE: Option<Codes>;
    /// If the sums are integers: by how much the codes that are multiplied are too large.
    const INT_OFFSET: Option<i32> = None;
    /// What the sums lack, apart from the scales.
    const FACTOR: f32 = 1.0;
    /// Whether there are registers for 6 rows, and not only for 4.
    const TAKES_SIX_ROWS: bool;
    /// The steps along K that `add` takes, and their bytes in a row and in a panel.
    const DEPTH: usize;
    const INPUT_BYTES: usize;
    const WEIGHT_BYTES: usize = LINE;

    /// Adds the products of the next steps along K. `zero_points` are floats, for a product that decodes.
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: [*const u8; VECTORS],
        zero_points: &[S; VECTORS],
    );
}

/// The 4 bytes at `lane` of a row in scratch, in every lane of a vector.
#[inline(always)]
pub unsafe fn broadcast<S: Simd>(input: *const u8, row: usize, lane: usize) -> S {
    // SAFETY: the caller names aligned bytes of scratch.
    unsafe { S::splat(input.wrapping_add(row * ROW_PITCH + 4 * lane).cast::<f32>().read()) }
}

#[inline(always)]
pub unsafe fn load_each<S: Simd, const VECTORS: usize>(
    starts: [*const u8; VECTORS],
    offset: usize,
) -> [S; VECTORS] {
    // SAFETY: the caller names a vector at each place.
    unsafe {
        let mut vectors = [S::zero(); VECTORS];
        for i in 0..VECTORS {
            vectors[i] = S::load(starts[i].wrapping_add(offset).cast());
        }
        vectors
    }
}

/// Adds the products of each row's `lane` with the `weights`.
#[inline(always)]
pub unsafe fn add_outer_product<S: Simd, A: Arithmetic<S>, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[S; VECTORS]; ROWS],
    input: *const u8,
    lane: usize,
    weights: [S; VECTORS],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        for i in 0..VECTORS {
            // SAFETY: each row has this lane.
            sums[i] = unsafe { A::add_product(sums[i], broadcast(input, row, lane), weights[i]) };
        }
    }
}

/// Up to [`SLAB_COLS`] output features, for one pass.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    pub weight: &'a PackedWeight,
    pub segments: &'a [Segment],
    pub first_panel: usize,
    pub cols: usize,
    /// For the decoded slab, or for the sums of each segment's codes.
    pub scratch: *mut u8,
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
}

/// Adds the scaled product of some rows and a slab to `sums`, which have whole slabs for an even number of rows.
pub struct Tile<'a> {
    pub slab: Slab<'a>,
    /// Its rows, among the `all_rows` that are in scratch.
    pub row: usize,
    pub rows: usize,
    pub all_rows: usize,
    pub input: *const u8,
    pub terms: *const RowTerms,
    pub sums: *mut f32,
    pub pitch: usize,
    /// The panels from this slab to the next. Its tiles share the work of fetching that one.
    pub panels_to_next: isize,
}

impl Tile<'_> {
    #[inline(always)]
    pub unsafe fn run<S: Simd, P: Product<S>>(&self) {
        for (row, rows) in pieces(self.rows, if P::TAKES_SIX_ROWS && self.rows != 8 { 6 } else { 4 }) {
            // SAFETY: scratch has an even number of rows, and sums for them.
            unsafe {
                match rows {
                    1 if P::IN_PLACE.is_some() => self.sum::<S, P, 1, 4>(row),
                    ..=2 => self.sum::<S, P, 2, 4>(row),
                    5.. if P::TAKES_SIX_ROWS && S::MANY_REGISTERS => self.sum::<S, P, 6, 4>(row),
                    5.. if P::TAKES_SIX_ROWS => self.sum::<S, P, 6, 2>(row),
                    _ if S::MANY_REGISTERS => self.sum::<S, P, 4, 4>(row),
                    _ => self.sum::<S, P, 4, 2>(row),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(&self, row: usize) {
        let (slab, PackedWeight { layout, format, .. }) = (&self.slab, *self.slab.weight);
        let adds_per_line = line_depth(P::IN_PLACE.unwrap_or(format.codes)) / P::DEPTH;
        let (to_next, scale_bytes) = (
            |bytes: usize| bytes.wrapping_mul(self.panels_to_next as usize),
            PANEL * element_size(layout.scale_dtype),
        );
        let fetched_per_add = match self.all_rows <= ROWS && P::IN_PLACE.is_some() {
            true => LINE,
            false => ((LINE * ROWS) as u32).div_ceil((self.all_rows * adds_per_line) as u32) as usize,
        };
        let (first, last) = (&slab.segments[0], &slab.segments[slab.segments.len() - 1]);
        let fetched_before = match self.row + row {
            0 => 0,
            rows => {
                (((last.first_line + last.lines - first.first_line) * LINE * rows) as u32
                    / self.all_rows as u32) as usize
            }
        };
        for (col, _) in pieces(slab.cols, VECTORS * S::LANES) {
            let features: [_; VECTORS] = from_fn(|i| slab.features(col + i * S::LANES));
            let mut ahead =
                to_next(layout.codes(1, 0)).wrapping_add(first.first_line * LINE + fetched_before);
            let (mut input, mut decoded) = (self.input.wrapping_add(row * ROW_PITCH), 0);
            for (index, segment) in slab.segments.iter().enumerate() {
                // SAFETY: the segment lies in the weight, and was packed for these rows. `sums` holds a whole slab.
                unsafe {
                    let terms: [_; ROWS] = from_fn(|i| &(*self.terms.add(row + i))[index]);
                    let (mut sums, mut zero_points) = ([[S::zero(); VECTORS]; ROWS], [S::zero(); VECTORS]);
                    if P::INT_OFFSET.is_some() {
                        sums = self.start::<S, P, ROWS, VECTORS>(&features, terms, row, col, index);
                    } else if P::IN_PLACE.is_some() {
                        for i in 0..VECTORS {
                            zero_points[i] =
                                slab.zero_points::<S>(&features[i], segment.group).int_to_float();
                        }
                    }
                    let mut at = if P::IN_PLACE.is_some() { segment.first_line * LINE } else { decoded };
                    for _ in 0..segment.lines * adds_per_line {
                        for i in 0..(VECTORS * S::LANES).div_ceil(PANEL) {
                            prefetch(features[i * PANEL / S::LANES].codes.wrapping_add(ahead));
                        }
                        let weights = from_fn(|i| {
                            if P::IN_PLACE.is_some() { features[i].codes } else { features[i].decoded }
                                .wrapping_add(at)
                        });
                        P::add(&mut sums, input, weights, &zero_points);
                        (input, at, ahead) = (
                            input.wrapping_add(P::INPUT_BYTES),
                            at + P::WEIGHT_BYTES,
                            ahead.wrapping_add(fetched_per_add),
                        );
                    }
                    decoded = at;
                    let mut scales = [S::zero(); VECTORS];
                    with_element!(layout.scale_dtype, T => for i in 0..VECTORS {
                        let from = features[i].scales.add(segment.group * PANEL * size_of::<T>());
                        scales[i] = S::load_as(T::DTYPE, from).mul(S::splat(P::FACTOR));
                    });
                    if self.row + row == 0 {
                        for features in &features {
                            prefetch(
                                features.scales.wrapping_add(
                                    to_next(layout.groups * scale_bytes)
                                        .wrapping_add(segment.group * scale_bytes),
                                ),
                            );
                            if format.has_zero_point {
                                prefetch(features.zero_points.wrapping_add(
                                    to_next(layout.groups * PANEL).wrapping_add(segment.group * PANEL),
                                ));
                            }
                        }
                    }
                    let totals = self.sums.add(row * self.pitch + col);
                    for (row, sums) in sums.iter().enumerate() {
                        for i in 0..VECTORS {
                            let total = totals.add(row * self.pitch + i * S::LANES);
                            let sum = if P::INT_OFFSET.is_some() { sums[i].int_to_float() } else { sums[i] };
                            sum.mul(scales[i])
                                .mul_add(S::splat(terms[row].scale), S::load(total))
                                .store(total);
                        }
                    }
                }
            }
        }
    }

    /// What a segment's integer sums start from, so that they end as if both zero points had been taken off:
    /// `sum((w - zw) (x - zx)) = sum(w x) - zw sum(x - zx) - zx sum(w)`.
    #[inline(always)]
    unsafe fn start<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        features: &[Features; VECTORS],
        terms: [&Terms; ROWS],
        row: usize,
        col: usize,
        index: usize,
    ) -> [[S; VECTORS]; ROWS] {
        let (slab, format, segment) = (&self.slab, &self.slab.weight.format, &self.slab.segments[index]);
        // SAFETY: the segment lies in the weight, and the slab's scratch has a sum for each segment and feature.
        unsafe {
            let (mut sums, offset) = ([[S::zero(); VECTORS]; ROWS], S::splat_int(P::INT_OFFSET.unwrap_or(0)));
            if format.has_zero_point {
                for i in 0..VECTORS {
                    let zero_points = slab.zero_points::<S>(&features[i], segment.group).add_int(offset);
                    for row in 0..ROWS {
                        sums[row][i] = zero_points.mul_int(S::splat_int(terms[row].minus_sum));
                    }
                }
            } else {
                for row in 0..ROWS {
                    sums[row] = [offset.mul_int(S::splat_int(terms[row].minus_sum)); VECTORS];
                }
            }
            if format.input.is_some_and(|input| input.has_zero_point) {
                let kept = slab.scratch.cast::<f32>().add(index * SLAB_COLS + col);
                if self.row + row == 0 {
                    let mut code_sums = [[S::zero(); VECTORS]];
                    for line in segment.first_line..segment.first_line + segment.lines {
                        let weights = from_fn(|i| features[i].codes.add(line * LINE));
                        P::add(
                            &mut code_sums,
                            [0x0101_0101_u32; 2].as_ptr().cast(),
                            weights,
                            &[S::zero(); VECTORS],
                        );
                    }
                    for i in 0..VECTORS {
                        code_sums[0][i].store(kept.add(i * S::LANES));
                    }
                }
                for row in 0..ROWS {
                    let factor = S::splat_int(terms[row].zero_point.wrapping_neg());
                    for i in 0..VECTORS {
                        sums[row][i] = sums[row][i].add_int(S::load(kept.add(i * S::LANES)).mul_int(factor));
                    }
                }
            }
            sums
        }
    }
}
