//! Products in floats. The codes are decoded in registers for few rows, and into a slab in scratch for many.

use std::marker::PhantomData;

use coc_core::quant::Codes;

use super::layout::{PANEL, code_offset, line_depth};
use super::slab::Slab;
use super::tile::{Product, Tile, add_outer_product, load_each};
use crate::compute::block::pieces;
use crate::compute::gemm::register_tile::{Arithmetic, Fma};
use crate::compute::isa::Isa;
use crate::compute::simd::{FP8_FACTOR, LINE, Routine, Simd};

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

/// One `step` of a line, less the zero points. It is exact.
#[inline(always)]
unsafe fn decode<S: Simd, C: CodeType>(line: *const u8, step: usize, zero_points: S) -> S {
    // Two codes share each shift.
    let (shift, place, mask) = match C::CODES {
        Codes::Int8 => (step / 2 * 16, step % 2 * 8, 0xff),
        Codes::Int4 => (step % 4 * 8, step / 4 * 4, 0xf),
        // SAFETY: the line has this step.
        Codes::Fp8 => return unsafe { S::load_fp8(line.wrapping_add(step * PANEL)) },
    };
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
pub unsafe fn sum_decoding(isa: Isa, tile: &Tile) {
    // SAFETY: the tile is valid, and has these codes.
    unsafe {
        match tile.slab.weight.format.codes {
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

/// Unlike [`Fma`], it lets the compiler keep a line in a register from one step to the next.
impl<S: Simd, C> Arithmetic<S> for Decoding<'_, C> {
    #[inline(always)]
    unsafe fn add_product(total: S, a: S, b: S) -> S {
        // SAFETY: a routine runs only on a processor that has `S`'s instructions.
        unsafe { a.mul_add(b, total) }
    }
}

impl<S: Simd, C: CodeType> Product<S> for Decoding<'_, C> {
    const IN_PLACE: Option<Codes> = Some(C::CODES);
    const FACTOR: f32 = factor(C::CODES);
    const TAKES_SIX_ROWS: bool = false;
    const DEPTH: usize = line_depth(C::CODES);
    const INPUT_BYTES: usize = line_depth(C::CODES) * size_of::<f32>();

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: [*const u8; VECTORS],
        zero_points: &[S; VECTORS],
    ) {
        // Written out, since the compiler does not unroll a body this long.
        macro_rules! steps {
            ($($step:literal)*) => {$(
                if $step < line_depth(C::CODES) {
                    // SAFETY: both operands have this step.
                    unsafe {
                        let mut decoded = [S::zero(); VECTORS];
                        for i in 0..VECTORS {
                            decoded[i] = decode::<S, C>(weights[i], $step, zero_points[i]);
                        }
                        add_outer_product::<S, Self, ROWS, VECTORS>(sums, input, $step, decoded);
                    }
                }
            )*};
        }
        steps!(0 4 1 5 2 6 3 7);
    }
}

/// Decodes `slab` into its scratch, with `PER_LANE` steps along K in a lane: one as f32, or two as bf16. Both hold
/// every code less any zero point.
pub struct DecodeSlab<'a, const PER_LANE: usize>(pub &'a Slab<'a>);

impl<const PER_LANE: usize> Routine for DecodeSlab<'_, PER_LANE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the slab is valid, and has these codes.
        unsafe {
            match self.0.weight.format.codes {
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
        for (col, _) in pieces(slab.cols, S::LANES) {
            let features = slab.features(col);
            let mut to = features.decoded;
            for segment in slab.segments {
                // SAFETY: the segment lies in the weight, and scratch holds the pass.
                unsafe {
                    let zero_points = slab.zero_points::<S>(&features, segment.group).int_to_float();
                    for line in segment.first_line..segment.first_line + segment.lines {
                        let mut steps = [S::zero(); 8];
                        for (step, values) in steps[..line_depth(C::CODES)].iter_mut().enumerate() {
                            let decoded =
                                decode::<S, C>(features.codes.wrapping_add(line * LINE), step, zero_points);
                            *values = decoded.mul(S::splat(factor(C::CODES)));
                        }
                        for lane in 0..line_depth(C::CODES) / PER_LANE {
                            let pair = steps[lane * PER_LANE]
                                .shift_right(16)
                                .or_bits(steps[(lane + 1) * PER_LANE - 1]);
                            if PER_LANE == 1 { steps[lane] } else { pair }.store(to.cast());
                            to = to.wrapping_add(LINE);
                        }
                    }
                }
            }
        }
    }
}

/// Multiplies a decoded slab with an input of the same form.
pub struct Decoded<A, const PER_LANE: usize>(PhantomData<A>);

impl<S: Simd, A: Arithmetic<S>, const PER_LANE: usize> Product<S> for Decoded<A, PER_LANE> {
    const IN_PLACE: Option<Codes> = None;
    const TAKES_SIX_ROWS: bool = true;
    const DEPTH: usize = 4;
    const INPUT_BYTES: usize = 4 / PER_LANE * size_of::<f32>();
    const WEIGHT_BYTES: usize = 4 / PER_LANE * LINE;

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: [*const u8; VECTORS],
        _: &[S; VECTORS],
    ) {
        // Written out, since the compiler does not unroll a body this long.
        macro_rules! lanes {
            ($($lane:literal)*) => {$(
                if $lane < 4 / PER_LANE {
                    // SAFETY: both operands have this lane.
                    unsafe { add_outer_product::<S, A, ROWS, VECTORS>(sums, input, $lane, load_each(weights, $lane * LINE)) }
                }
            )*};
        }
        lanes!(0 1 2 3);
    }
}

/// Multiplies f32 inputs with a slab that was decoded to f32.
pub struct SumF32Slab<'a>(pub &'a Tile<'a>);

impl Routine for SumF32Slab<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: both operands are f32.
        unsafe { self.0.run::<S, Decoded<Fma, 1>>() }
    }
}
