//! The innermost loop: it multiplies line after line of a panel, and fetches lines for later.

use coc_core::quant::PANEL;

use super::input::ROW_PITCH;
use super::layout::PANEL_LINE;
use crate::compute::gemm::register_tile::Arithmetic;
use crate::compute::simd::{LINE, Simd, prefetch, prefetch_soon};

/// One way to multiply lines of the weight with the input in scratch.
pub trait Product<S: Simd> {
    /// If the sums are integers: by how much the codes that are multiplied are too large.
    const INT_OFFSET: Option<i32> = None;
    /// Whether it takes the zero points off as it decodes.
    const DECODES: bool = false;
    /// What the sums lack, apart from the scales.
    const FACTOR: f32 = 1.0;
    /// Whether it needs so few registers that three quarters of all can hold sums, and not only half.
    const IS_LIGHT: bool;
    /// The steps along K in a line, and the bytes of each in a row of the input.
    const DEPTH: usize;
    const INPUT_SIZE: usize;
    /// From one feature to the next in a line.
    const LANE_BYTES: usize = 4;

    /// Adds the products of one line. `zero_points` are floats, for a product that decodes.
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: *const u8,
        zero_points: &[S; VECTORS],
    );
}

#[inline(always)]
pub unsafe fn load_each<S: Simd, const VECTORS: usize>(start: *const u8) -> [S; VECTORS] {
    // SAFETY: the caller names that many vectors.
    unsafe {
        let mut vectors = [S::zero(); VECTORS];
        for (i, vector) in vectors.iter_mut().enumerate() {
            *vector = S::load(start.cast::<f32>().wrapping_add(i * S::LANES));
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

#[inline(always)]
pub unsafe fn add_sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[S; VECTORS]; ROWS],
    others: [[S; VECTORS]; ROWS],
) {
    for (sum, &other) in sums.as_flattened_mut().iter_mut().zip(others.as_flattened()) {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        *sum = unsafe { sum.add(other) };
    }
}

/// What is being fetched: a run that has the `bytes` of this panel's pass, and then those of a later panel.
pub struct Ahead {
    /// Where the run would start if it were all of the one or all of the other.
    pub own: *const u8,
    pub later: *const u8,
    pub bytes: usize,
    pub done: usize,
    /// The bytes for each line that is multiplied.
    pub step: usize,
    /// Whether the lines are needed very soon. Otherwise they are all the later panel's.
    pub is_near: bool,
}

/// The next line of both operands.
pub struct Cursor {
    pub input: *const u8,
    pub weights: *const u8,
    pub ahead: Ahead,
}

impl Cursor {
    /// Both operands must have `count` more lines.
    #[inline(always)]
    pub unsafe fn add_lines<S: Simd, P: Product<S>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        sums: &mut [[S; VECTORS]; ROWS],
        count: usize,
        zero_points: &[S; VECTORS],
    ) {
        let Ahead { own, later, bytes, step, is_near, .. } = self.ahead;
        let end = self.weights.wrapping_add(count * PANEL_LINE);
        while self.weights != end {
            let done = self.ahead.done;
            for offset in (0..VECTORS * S::LANES * PANEL_LINE / PANEL).step_by(LINE) {
                if is_near {
                    prefetch_soon(if done < bytes { own } else { later }.wrapping_add(done + offset));
                } else {
                    prefetch(later.wrapping_add(done + offset));
                }
            }
            // SAFETY: both operands have this line.
            unsafe { P::add(sums, self.input, self.weights, zero_points) };
            self.input = self.input.wrapping_add(P::DEPTH * P::INPUT_SIZE);
            (self.weights, self.ahead.done) = (self.weights.wrapping_add(PANEL_LINE), done + step);
        }
    }
}
