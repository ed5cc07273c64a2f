//! Products in floats. The codes are decoded in registers for few rows, and into a slab in scratch for many.

use std::marker::PhantomData;

use coc_core::quant::{Codes, PANEL};

use super::input::ROW_PITCH;
use super::layout::{PANEL_LINE, code_offset, line_depth};
use super::lines::{Product, add_sums};
use super::slab::{DECODED_PANEL_BYTES, Slab};
use super::tile::Tile;
use crate::compute::isa::Isa;
use crate::compute::simd::{FP8_FACTOR, Routine, Simd};

/// A kind of codes, as a type.
pub trait CodeType {
    const CODES: Codes;
}

pub struct Int8;
pub struct Int4;
pub struct Fp8;

impl CodeType for Int8 {
    const CODES: Codes = Codes::Int8;
}

impl CodeType for Int4 {
    const CODES: Codes = Codes::Int4;
}

impl CodeType for Fp8 {
    const CODES: Codes = Codes::Fp8;
}

/// The decoded values are this much too small.
const fn factor(codes: Codes) -> f32 {
    if matches!(codes, Codes::Fp8) { FP8_FACTOR } else { 1.0 }
}

/// From one feature to the next in a line.
const fn lane_bytes(codes: Codes) -> usize {
    if matches!(codes, Codes::Fp8) { 1 } else { 4 }
}

/// One `step` of a line, less the zero points, while the sums of `rows` are in registers. It is exact.
#[inline(always)]
unsafe fn decode<S: Simd, C: CodeType>(line: *const u8, step: usize, zero_points: S, rows: usize) -> S {
    // Two codes share each shift.
    let (shift, place, mask) = match C::CODES {
        Codes::Int8 => (step / 2 * 16, step % 2 * 8, 0xff),
        Codes::Int4 => (step % 2 * 16 + step / 4 * 8, step / 2 % 2 * 4, 0xf),
        // SAFETY: the line has this step.
        Codes::Fp8 => return unsafe { S::load_fp8(line.wrapping_add(step * PANEL)) },
    };
    // Where registers are short, a shift of its own costs less than a second set of constants.
    let (shift, place) = if S::MANY_REGISTERS || rows <= 1 { (shift, place) } else { (shift + place, 0) };
    // In the fraction of this power of two, the bit at `place` is worth 1.
    let power = (1 << (23 - place)) as f32;
    // SAFETY: the line has a lane for each feature.
    unsafe {
        let code =
            S::load(line.cast()).shift_right(shift as u32).and_bits(mask << place).or_bits(S::splat(power));
        code.sub(zero_points.add(S::splat(power + f32::from(code_offset(C::CODES)))))
    }
}

/// Multiplies f32 inputs with codes that it decodes as it reads them.
pub unsafe fn sum_decoding(isa: Isa, codes: Codes, tile: &Tile) {
    // SAFETY: the tile is valid, and has these codes.
    unsafe {
        match codes {
            Codes::Int8 => isa.run(&mut Decoding(tile, PhantomData::<Int8>)),
            Codes::Int4 => isa.run(&mut Decoding(tile, PhantomData::<Int4>)),
            Codes::Fp8 => isa.run(&mut Decoding(tile, PhantomData::<Fp8>)),
        }
    }
}

struct Decoding<'a, C>(&'a Tile<'a>, PhantomData<C>);

impl<C: CodeType> Routine for Decoding<'_, C> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the input is f32, and the codes are `C`.
        unsafe { self.0.run::<S, Self>() }
    }
}

impl<S: Simd, C: CodeType> Product<S> for Decoding<'_, C> {
    const DECODES: bool = true;
    const FACTOR: f32 = factor(C::CODES);
    const IS_LIGHT: bool = false;
    const DEPTH: usize = line_depth(C::CODES);
    const INPUT_SIZE: usize = size_of::<f32>();
    const LANE_BYTES: usize = lane_bytes(C::CODES);

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: *const u8,
        zero_points: &[S; VECTORS],
    ) {
        // With few sums, each step would wait for the last. So a line is summed apart, while the one before it still is.
        let is_apart = ROWS * VECTORS <= 4;
        // SAFETY: both operands have each step of a line.
        unsafe {
            let mut own = if is_apart { [[S::splat(-0.0); VECTORS]; ROWS] } else { *sums };
            // Written out, since the compiler does not unroll a body this long.
            macro_rules! steps {
                ($($step:literal)*) => {$(
                    if $step < line_depth(C::CODES) {
                        let mut decoded = [S::zero(); VECTORS];
                        for i in 0..VECTORS {
                            let line = weights.wrapping_add(i * S::LANES * lane_bytes(C::CODES));
                            decoded[i] = decode::<S, C>(line, $step, zero_points[i], ROWS);
                        }
                        for (row, own) in own.iter_mut().enumerate() {
                            let input = S::splat(input.wrapping_add(row * ROW_PITCH + 4 * $step).cast::<f32>().read());
                            for i in 0..VECTORS {
                                own[i] = input.mul_add(decoded[i], own[i]);
                            }
                        }
                    }
                )*};
            }
            steps!(0 2 1 3 4 6 5 7);
            if is_apart { add_sums(sums, own) } else { *sums = own }
        }
    }
}

/// Decodes `slab` into its scratch, with `PER_LANE` steps along K in a lane: one as f32, or two as bf16. Both hold
/// every code less any zero point.
pub struct DecodeSlab<'a, const PER_LANE: usize>(pub &'a Slab<'a>, pub Codes);

impl<const PER_LANE: usize> Routine for DecodeSlab<'_, PER_LANE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the slab is valid, and has these codes.
        unsafe {
            match self.1 {
                Codes::Int8 => self.decode::<S, Int8>(),
                Codes::Int4 => self.decode::<S, Int4>(),
                Codes::Fp8 => self.decode::<S, Fp8>(),
            }
        }
    }
}

impl<const PER_LANE: usize> DecodeSlab<'_, PER_LANE> {
    #[inline(always)]
    unsafe fn decode<S: Simd, C: CodeType>(&self) {
        let slab = self.0;
        for col in (0..slab.panels * PANEL).step_by(S::LANES) {
            let (panel, lane) = (col / PANEL, col % PANEL);
            let mut to = slab.scratch.wrapping_add(panel * DECODED_PANEL_BYTES + 4 * lane);
            for segment in slab.segments {
                // SAFETY: the segment lies in the weight, and scratch holds the pass.
                unsafe {
                    let zero_points = slab.zero_points::<S>(panel, lane, segment.group).int_to_float();
                    for line in segment.first_line..segment.first_line + segment.lines {
                        let line = slab.line(panel, line).wrapping_add(lane * lane_bytes(C::CODES));
                        let mut steps = [S::zero(); 8];
                        for (step, values) in steps[..line_depth(C::CODES)].iter_mut().enumerate() {
                            let decoded = decode::<S, C>(line, step, zero_points, 0);
                            *values = decoded.mul(S::splat(factor(C::CODES)));
                        }
                        for lane in 0..line_depth(C::CODES) / PER_LANE {
                            let pair = steps[lane * PER_LANE]
                                .shift_right(16)
                                .or_bits(steps[(lane + 1) * PER_LANE - 1]);
                            if PER_LANE == 1 { steps[lane] } else { pair }.store(to.cast());
                            to = to.wrapping_add(PANEL_LINE);
                        }
                    }
                }
            }
        }
    }
}
