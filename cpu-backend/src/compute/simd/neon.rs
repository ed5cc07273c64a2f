//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{FP8_IN_F16, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

impl Neon {
    #[inline(always)]
    pub unsafe fn ints(self) -> int32x4_t {
        vreinterpretq_s32_f32(self.0)
    }

    #[inline(always)]
    pub unsafe fn from_ints(ints: int32x4_t) -> Self {
        Self(vreinterpretq_f32_s32(ints))
    }

    #[inline(always)]
    unsafe fn from_f16(bits: uint16x4_t) -> Self {
        // The f16 intrinsics need a newer compiler than this crate does.
        let wide: float32x4_t;
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) bits, options(pure, nomem, nostack));
        Self(wide)
    }
}

#[inline(always)]
unsafe fn load_four_i8(from: *const u8) -> int16x4_t {
    vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()))))
}

impl Simd for Neon {
    const NAME: &str = "neon";
    const LANES: usize = 4;
    const MANY_REGISTERS: bool = true;

    #[inline(never)]
    unsafe fn enter(routine: &mut impl Routine) {
        routine.run::<Self>();
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(vdupq_n_f32(value))
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(vreinterpretq_f32_u8(vld1q_u8(from.cast())))
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self::from_f16(vld1_u16(from))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        Self(vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from))))
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self.0);
    }
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        let narrow: uint16x4_t;
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) self.0, options(pure, nomem, nostack));
        vst1_u16(to, narrow);
    }
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        let bits = vreinterpretq_u32_f32(self.0);
        let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
        let rounded = vaddq_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
        let quiet = vorrq_u32(bits, vdupq_n_u32(0x40_0000));
        vst1_u16(to, vshrn_n_u32::<16>(vbslq_u32(vceqq_f32(self.0, self.0), rounded, quiet)));
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(vaddq_f32(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(vsubq_f32(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(vmulq_f32(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(vdivq_f32(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(vfmaq_f32(addend.0, self.0, factor.0))
    }
    #[inline(always)]
    unsafe fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0))
    }
    #[inline(always)]
    unsafe fn and_bits(self, mask: u32) -> Self {
        Self(vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_u32(mask))))
    }
    #[inline(always)]
    unsafe fn low_half_up(self) -> Self {
        Self(vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_f32(self.0))))
    }
    #[inline(always)]
    unsafe fn low_bits_to_exponent(self) -> Self {
        Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
    }
    #[inline(always)]
    unsafe fn or_bits(self, other: Self) -> Self {
        Self::from_ints(vorrq_s32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn shift_right(self, bits: u32) -> Self {
        Self(vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_s32(-(bits as i32)))))
    }
    #[inline(always)]
    unsafe fn add_int(self, other: Self) -> Self {
        Self::from_ints(vaddq_s32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn mul_int(self, other: Self) -> Self {
        Self::from_ints(vmulq_s32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn max_int(self, other: Self) -> Self {
        Self::from_ints(vmaxq_s32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn int_to_float(self) -> Self {
        Self(vcvtq_f32_s32(self.ints()))
    }
    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Self::from_ints(vmovl_s16(load_four_i8(from)))
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        let halves = vmovn_s32(self.ints());
        to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(
            halves, halves,
        )))));
    }
    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> Self {
        Self::from_f16(vand_u16(
            vreinterpret_u16_s16(vshl_n_s16::<7>(load_four_i8(from))),
            vdup_n_u16(FP8_IN_F16),
        ))
    }
    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))]
    }
    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        transmute::<float32x4_t, [f32; 4]>(vpaddq_f32(vpaddq_f32(a.0, b.0), vpaddq_f32(c.0, d.0)))
    }
}
