//! Plain Rust, which the compiler vectorises where it can.

use std::array::from_fn;

use half::{bf16, f16};

use super::{FP8_IN_F16, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Portable([f32; 4]);

/// Free of branches and calls, unlike `f16::to_f32`.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 127 - 15) << 23);
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let not_finite = if magnitude >= 0x7c00 << 13 { 0x7f80_0000 } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * REBIAS).to_bits() | not_finite | sign)
}

impl Portable {
    #[inline(always)]
    fn each(lane: impl Fn(usize) -> f32) -> Self {
        Self([lane(0), lane(1), lane(2), lane(3)])
    }

    #[inline(always)]
    pub fn each_int(lane: impl Fn(usize) -> i32) -> Self {
        Self::each(|i| f32::from_bits(lane(i) as u32))
    }

    #[inline(always)]
    pub fn int(self, lane: usize) -> i32 {
        self.0[lane].to_bits() as i32
    }
}

impl Simd for Portable {
    const NAME: &str = "portable";
    const LANES: usize = 4;
    const MANY_REGISTERS: bool = false;
    const IS_PORTABLE: bool = true;

    #[inline(never)]
    unsafe fn enter(routine: &mut impl Routine) {
        routine.run::<Self>();
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<[f32; 4]>().read_unaligned())
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        let bits = from.cast::<[u16; 4]>().read();
        Self::each(|i| widen_f16(bits[i]))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        let bits = from.cast::<[u16; 4]>().read();
        Self::each(|i| f32::from_bits(u32::from(bits[i]) << 16))
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; 4]>().write(self.0);
    }
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        to.cast::<[f16; 4]>().write(self.0.map(f16::from_f32));
    }
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        to.cast::<[bf16; 4]>().write(self.0.map(bf16::from_f32));
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self::each(|i| self.0[i] + other.0[i])
    }
    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self::each(|i| self.0[i] - other.0[i])
    }
    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self::each(|i| self.0[i] * other.0[i])
    }
    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self::each(|i| self.0[i] / other.0[i])
    }
    /// Not fused, which would be a library call on processors without the instruction.
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul(factor).add(addend)
    }
    #[inline(always)]
    unsafe fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self::each(|i| if self.0[i] < bound.0[i] { then.0[i] } else { otherwise.0[i] })
    }
    #[inline(always)]
    unsafe fn and_bits(self, mask: u32) -> Self {
        Self::each(|i| f32::from_bits(self.0[i].to_bits() & mask))
    }
    #[inline(always)]
    unsafe fn low_half_up(self) -> Self {
        Self::each(|i| f32::from_bits(self.0[i].to_bits() << 16))
    }
    #[inline(always)]
    unsafe fn low_bits_to_exponent(self) -> Self {
        Self::each(|i| f32::from_bits(self.0[i].to_bits() << 23))
    }
    #[inline(always)]
    unsafe fn or_bits(self, other: Self) -> Self {
        Self::each_int(|i| self.int(i) | other.int(i))
    }
    #[inline(always)]
    unsafe fn shift_right(self, bits: u32) -> Self {
        Self::each(|i| f32::from_bits(self.0[i].to_bits() >> bits))
    }
    #[inline(always)]
    unsafe fn add_int(self, other: Self) -> Self {
        Self::each_int(|i| self.int(i).wrapping_add(other.int(i)))
    }
    #[inline(always)]
    unsafe fn mul_int(self, other: Self) -> Self {
        Self::each_int(|i| self.int(i).wrapping_mul(other.int(i)))
    }
    #[inline(always)]
    unsafe fn max_int(self, other: Self) -> Self {
        Self::each_int(|i| self.int(i).max(other.int(i)))
    }
    #[inline(always)]
    unsafe fn int_to_float(self) -> Self {
        Self::each(|i| self.int(i) as f32)
    }
    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        let codes = from.cast::<[i8; 4]>().read();
        Self::each_int(|i| codes[i].into())
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        to.cast::<[u8; 4]>().write(from_fn(|i| self.int(i) as u8));
    }
    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> Self {
        let codes = from.cast::<[i8; 4]>().read();
        Self::each(|i| widen_f16((i16::from(codes[i]) << 7) as u16 & FP8_IN_F16))
    }
    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        let (a, b) = (self.0, other.0);
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }
    #[inline(always)]
    unsafe fn sum_each(vectors: [Self; 4]) -> [f32; 4] {
        from_fn(|i| (vectors[i].0[0] + vectors[i].0[2]) + (vectors[i].0[1] + vectors[i].0[3]))
    }
}
