//! The inner loop: a few rows of the input times a slab of the weight, summed in registers for each segment.

use std::array::from_fn;

use coc_core::quant::Codes;

use super::input::{ROW_PITCH, RowTerms, Terms};
use super::layout::{PANEL, line_depth};
use super::slab::{Features, SLAB_COLS, Slab};
use crate::compute::block::pieces;
use crate::compute::gemm::register_tile::Arithmetic;
use crate::compute::simd::{LINE, Simd, prefetch};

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

/// Adds the products of the 4 bytes at `lane` of each row with the `weights`.
#[inline(always)]
pub unsafe fn add_outer_product<S: Simd, A: Arithmetic<S>, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[S; VECTORS]; ROWS],
    input: *const u8,
    lane: usize,
    weights: [S; VECTORS],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: each row has this lane.
        unsafe {
            let input = S::splat(input.wrapping_add(row * ROW_PITCH + 4 * lane).cast::<f32>().read());
            for i in 0..VECTORS {
                sums[i] = A::add_product(sums[i], input, weights[i]);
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
}

impl Tile<'_> {
    #[inline(always)]
    pub unsafe fn run<S: Simd, P: Product<S>>(&self) {
        // The portable code gains little from more rows, and they take long to compile.
        let most_rows = if P::TAKES_SIX_ROWS && self.rows != 8 { 6 } else { 4 };
        for (row, rows) in pieces(self.rows, if S::IS_PORTABLE { 2 } else { most_rows }) {
            // SAFETY: scratch has an even number of rows, and sums for them.
            unsafe {
                if P::IN_PLACE.is_some() && rows == 1 {
                    self.sum::<S, P, 1, 4>(row);
                } else if S::IS_PORTABLE || rows <= 2 {
                    if S::MANY_REGISTERS { self.sum::<S, P, 2, 4>(row) } else { self.sum::<S, P, 2, 2>(row) }
                } else if P::TAKES_SIX_ROWS && rows > 4 {
                    if S::MANY_REGISTERS { self.sum::<S, P, 6, 4>(row) } else { self.sum::<S, P, 6, 2>(row) }
                } else if S::MANY_REGISTERS {
                    self.sum::<S, P, 4, 4>(row);
                } else {
                    self.sum::<S, P, 4, 2>(row);
                }
            }
        }
    }

    /// The rows share the work of prefetching the next slab. This is how many bytes of each panel come before those of
    /// `row`, and how many more each of `adds_per_line` steps asks for.
    #[inline(always)]
    fn prefetch_share<const ROWS: usize>(&self, row: usize, adds_per_line: usize) -> (usize, usize) {
        match (self.row + row, self.all_rows) {
            (0, all) if all <= ROWS => (0, LINE / adds_per_line),
            (row, all) => (self.slab.panel_bytes() * row / all, (LINE * ROWS).div_ceil(all * adds_per_line)),
        }
    }

    /// Does `ROWS` from `row` on, in strips of `VECTORS`.
    #[inline(always)]
    unsafe fn sum<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(&self, row: usize) {
        let slab = &self.slab;
        let adds_per_line = line_depth(P::IN_PLACE.unwrap_or(slab.weight.format.codes)) / P::DEPTH;
        let (fetched, fetched_per_add) = self.prefetch_share::<ROWS>(row, adds_per_line);
        for (col, _) in pieces(slab.cols, VECTORS * S::LANES) {
            let features: [_; VECTORS] = from_fn(|i| slab.features(col + i * S::LANES));
            let starts = features.map(|it| if P::IN_PLACE.is_some() { it.codes } else { it.decoded });
            let (mut input, mut at) = (self.input.wrapping_add(row * ROW_PITCH), 0);
            let mut ahead = slab.next_codes_distance().wrapping_add(fetched);
            for (index, segment) in slab.segments.iter().enumerate() {
                if self.row + row == 0 && col == 0 {
                    slab.prefetch_next_scales(segment.group);
                }
                if P::IN_PLACE.is_some() {
                    at = segment.first_line * LINE;
                }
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
                    for _ in 0..segment.lines * adds_per_line {
                        for panel in 0..(VECTORS * S::LANES).div_ceil(PANEL) {
                            prefetch(features[panel * PANEL / S::LANES].codes.wrapping_add(ahead));
                        }
                        P::add(&mut sums, input, from_fn(|i| starts[i].wrapping_add(at)), &zero_points);
                        (input, at) = (input.wrapping_add(P::INPUT_BYTES), at + P::WEIGHT_BYTES);
                        ahead = ahead.wrapping_add(fetched_per_add);
                    }
                    let scales = slab.scales(&features, segment.group);
                    self.add_scaled::<S, P, ROWS, VECTORS>(
                        &sums,
                        scales,
                        terms,
                        self.sums.add(row * self.pitch + col),
                    );
                }
            }
        }
    }

    /// Multiplies a segment's `sums` with the scales of both operands, and adds them to `totals`.
    #[inline(always)]
    unsafe fn add_scaled<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &[[S; VECTORS]; ROWS],
        scales: [S; VECTORS],
        terms: [&Terms; ROWS],
        totals: *mut f32,
    ) {
        for (row, sums) in sums.iter().enumerate() {
            // SAFETY: `totals` has these rows and vectors.
            unsafe {
                let row_scale = S::splat(terms[row].scaling.scale);
                for i in 0..VECTORS {
                    let total = totals.add(row * self.pitch + i * S::LANES);
                    let sum = if P::INT_OFFSET.is_some() { sums[i].int_to_float() } else { sums[i] };
                    sum.mul(scales[i].mul(S::splat(P::FACTOR)))
                        .mul_add(row_scale, S::load(total))
                        .store(total);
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
                // The first rows find `sum(w)` for all, as the product with a row of ones.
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
                    for (i, sum) in code_sums[0].iter().enumerate() {
                        sum.store(kept.add(i * S::LANES));
                    }
                }
                for row in 0..ROWS {
                    let factor = S::splat_int(-terms[row].scaling.zero_point as i32);
                    for (i, sum) in sums[row].iter_mut().enumerate() {
                        *sum = sum.add_int(S::load(kept.add(i * S::LANES)).mul_int(factor));
                    }
                }
            }
            sums
        }
    }
}
