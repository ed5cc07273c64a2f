//! The vector code of the CPU's attention: scores, softmax and the weighted sum of values, for a few queries at a time.

use std::array;
use std::f32::consts::LN_2;
use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};
use half::f16;
use half::slice::HalfFloatSliceExt;

const LANES: usize = 16;
/// The columns of a panel. Keys and values are both stored as panels, so one inner loop multiplies both.
const WIDTH: usize = 4 * LANES;
/// The most queries that share one reading of a KV head. Their sums fill the vector registers.
pub const TILE: usize = 6;

/// How many rows ahead a panel is prefetched.
const AHEAD: usize = 64;

/// A row of a panel.
pub type Row<T> = [T; WIDTH];

/// A type in which keys and values are cached.
pub trait Cached: Copy + Default + Send + Sync {
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S>;
}

impl Cached for f32 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        f32x16::load_array_ref(simd, lanes)
    }
}

impl Cached for f16 {
    #[inline(always)]
    fn widen<S: Simd>(simd: S, lanes: &[Self; LANES]) -> f32x16<S> {
        let mut wide = [0.0; LANES];
        #[cfg(target_arch = "x86_64")]
        // SAFETY: each level has its branch's instructions, and they read and write the two arrays' 16 elements.
        unsafe {
            use std::arch::x86_64::*;
            let (from, to) = (lanes.as_ptr(), wide.as_mut_ptr());
            if simd.level().as_avx512().is_some() {
                _mm512_storeu_ps(to, _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())));
                return f32x16::load_array(simd, wide);
            }
            if simd.level().as_avx2().is_some() {
                for half in [0, LANES / 2] {
                    _mm256_storeu_ps(to.add(half), _mm256_cvtph_ps(_mm_loadu_si128(from.add(half).cast())));
                }
                return f32x16::load_array(simd, wide);
            }
        }
        lanes.convert_to_f32_slice(&mut wide);
        f32x16::load_array(simd, wide)
    }
}

/// One head's query at one position.
pub struct Query<'a> {
    /// Scaled so that scores are logarithms to base 2. The result replaces it.
    pub features: &'a mut [f32],
    /// The positions that it attends to.
    pub seen: Range<usize>,
}

/// The cache of one KV head in one layer.
#[derive(Clone)]
pub struct KvHead<T> {
    dim: usize,
    /// A panel for each `WIDTH` positions, with a row for each feature.
    keys: Vec<Row<T>>,
    /// A panel for each `WIDTH` features, with a row for each position.
    values: Vec<Vec<Row<T>>>,
}

impl KvHead<f16> {
    pub fn widened(&self) -> KvHead<f32> {
        let widen = |rows: &Vec<Row<f16>>| Vec::from_iter(rows.iter().map(|row| row.map(f16::to_f32)));
        KvHead { dim: self.dim, keys: widen(&self.keys), values: self.values.iter().map(widen).collect() }
    }
}

impl<T: Cached> KvHead<T> {
    pub fn new(dim: usize) -> Self {
        Self { dim, keys: Vec::new(), values: vec![Vec::new(); dim.div_ceil(WIDTH)] }
    }

    /// Makes room for `positions` in all.
    pub fn grow(&mut self, positions: usize) -> Result<(), std::collections::TryReserveError> {
        let values = self.values.iter_mut().map(|panel| (panel, positions));
        for (rows, len) in values.chain([(&mut self.keys, positions.div_ceil(WIDTH) * self.dim)]) {
            rows.try_reserve_exact(len - rows.len())?;
            rows.resize(len, [T::default(); WIDTH]);
        }
        Ok(())
    }

    pub fn set(&mut self, position: usize, key: &[T], value: &[T]) {
        let panel = &mut self.keys[position / WIDTH * self.dim..];
        panel.iter_mut().zip(key).for_each(|(row, &feature)| row[position % WIDTH] = feature);
        for (panel, features) in self.values.iter_mut().zip(value.chunks(WIDTH)) {
            panel[position][..features.len()].copy_from_slice(features);
        }
    }

    /// Answers 1 to [`TILE`] queries, which are in the order of their positions. `scores` is scratch.
    pub fn attend(&self, level: Level, queries: &mut [Query], scores: &mut Vec<Row<f32>>) {
        dispatch!(level, simd => self.attend_with(simd, queries, scores));
    }

    #[inline(always)]
    fn attend_with<S: Simd>(&self, simd: S, queries: &mut [Query], scores: &mut Vec<Row<f32>>) {
        let (count, seen) = (queries.len(), queries[0].seen.start..queries[queries.len() - 1].seen.end);
        let panels = seen.start / WIDTH..seen.end.div_ceil(WIDTH);
        // Each query has `pitch` rows of scores, which start at the position `first`.
        let (first, pitch) = (panels.start * WIDTH, panels.len());
        scores.resize(scores.len().max(count * pitch), [0.0; WIDTH]);

        let features: [_; TILE] = array::from_fn(|index| &*queries[index.min(count - 1)].features);
        let keys = self.keys[panels.start * self.dim..panels.end * self.dim].chunks(self.dim);
        let values = self.values.iter().map(|panel| &panel[seen.clone()]);
        let mut later = keys.clone().chain(values.clone()).skip(1);
        for (index, panel) in keys.enumerate() {
            let panels = [panel, later.next().unwrap_or(panel)];
            multiply(simd, &features[..count], panels, &mut scores[index..], pitch);
        }

        let mut totals = [0.0; TILE];
        for ((query, own), total) in queries.iter().zip(scores.chunks_mut(pitch)).zip(&mut totals) {
            let own = own.as_flattened_mut();
            own[..query.seen.start - first].fill(f32::NEG_INFINITY);
            own[query.seen.end - first..].fill(f32::NEG_INFINITY);
            *total = exponentiate(simd, own.as_chunks_mut().0);
        }

        let weights: [_; TILE] = array::from_fn(|index| {
            &scores[index.min(count - 1) * pitch..].as_flattened()[seen.start - first..]
        });
        let mut sums = [[0.0; WIDTH]; TILE];
        for (index, panel) in values.enumerate() {
            multiply(simd, &weights[..count], [panel, later.next().unwrap_or(panel)], &mut sums, 1);
            for ((query, sums), total) in queries.iter_mut().zip(&sums).zip(totals) {
                for (feature, sum) in query.features[index * WIDTH..].iter_mut().zip(sums) {
                    *feature = sum / total;
                }
            }
        }
    }
}

/// Writes the product of each of `left` with the first of `panels` to every `pitch`th row of `products`. The second
/// is the one that will be read next.
#[inline(always)]
fn multiply<S: Simd, T: Cached>(
    simd: S,
    left: &[&[f32]],
    panels: [&[Row<T>]; 2],
    products: &mut [Row<f32>],
    pitch: usize,
) {
    simd.vectorize(
        #[inline(always)]
        || match *left {
            [a] => multiply_rows(simd, [a], panels, products, pitch),
            [a, b] => multiply_rows(simd, [a, b], panels, products, pitch),
            [a, b, c] => multiply_rows(simd, [a, b, c], panels, products, pitch),
            [a, b, c, d] => multiply_rows(simd, [a, b, c, d], panels, products, pitch),
            [a, b, c, d, e] => multiply_rows(simd, [a, b, c, d, e], panels, products, pitch),
            [a, b, c, d, e, f] => multiply_rows(simd, [a, b, c, d, e, f], panels, products, pitch),
            _ => unreachable!("a tile has 1 to {TILE} queries"),
        },
    );
}

#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops unroll, so that the sums stay in registers.
fn multiply_rows<S: Simd, T: Cached, const ROWS: usize>(
    simd: S,
    mut left: [&[f32]; ROWS],
    [panel, next]: [&[Row<T>]; 2],
    products: &mut [Row<f32>],
    pitch: usize,
) {
    for row in &mut left {
        *row = &row[..panel.len()];
    }
    // Only AVX-512 has the registers for a panel's whole width.
    let vectors = if S::f32s::LEN == LANES { WIDTH / LANES } else { 1 };
    for first in (0..WIDTH / LANES).step_by(vectors) {
        let mut sums = [[f32x16::splat(simd, 0.0); ROWS]; WIDTH / LANES];
        for step in 0..panel.len() {
            let ahead = step + AHEAD;
            let (rows, row) = if ahead < panel.len() { (panel, ahead) } else { (next, ahead - panel.len()) };
            prefetch(rows.as_ptr().wrapping_add(row));
            for vector in 0..vectors {
                let right = T::widen(simd, &panel[step].as_chunks().0[first + vector]);
                for row in 0..ROWS {
                    sums[vector][row] = right.mul_add(left[row][step], sums[vector][row]);
                }
            }
        }
        for vector in 0..vectors {
            for row in 0..ROWS {
                sums[vector][row].store_array(&mut products[row * pitch].as_chunks_mut().0[first + vector]);
            }
        }
    }
}

/// Each layer's weights push the cache out to memory, and its panels are too short for the processor's own prefetcher.
#[inline(always)]
fn prefetch<T>(_row: *const Row<T>) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<Row<T>>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a prefetch may name any address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(_row.cast::<i8>().wrapping_add(offset)) };
    }
}

/// Replaces each score by 2 to the power of its distance from the largest, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [[f32; LANES]]) -> f32 {
    let mut largest = f32x16::splat(simd, f32::NEG_INFINITY);
    for lanes in &*scores {
        largest = largest.max(*lanes);
    }
    let (largest, mut total) = (largest.reduce_max(), f32x16::splat(simd, 0.0));
    for lanes in scores {
        let powers = exp2(simd, f32x16::load_array_ref(simd, lanes) - largest);
        powers.store_array(lanes);
        total += powers;
    }
    total.reduce_sum()
}

/// 2 to the power of `x`, which is at most 0, within about 2e-7 of it. NaN stays NaN.
#[inline(always)]
fn exp2<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    /// Adding this rounds to a whole number, and leaves that in the lowest bits with the bias of an exponent.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// Smaller powers become 0. They add nothing beside the largest, which is 1, and subnormal products are slow.
    const LEAST: f32 = -80.0;
    const TAYLOR: [f32; 6] = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let whole = x + ROUNDER;
    let rest = (x - (whole - ROUNDER)) * LN_2;
    let mut series = f32x16::splat(simd, 1.0 / 720.0);
    for coefficient in TAYLOR {
        series = series.mul_add(rest, coefficient);
    }
    x.simd_lt(LEAST).select(f32x16::splat(simd, 0.0), series * f32x16::from_bits(whole.to_bits() << 23))
}
