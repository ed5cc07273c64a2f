//! AVX-512. Its own conversions to bf16 are not used, since they flush subnormals to zero.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use coc_core::Float;

use super::{FP8_IN_F16, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

pub fn is_available() -> bool {
    super::avx2::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn is_intel() -> bool {
    // Asked once, because in a virtual machine each CPUID takes microseconds.
    static INTEL: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has CPUID.
        let maker = unsafe { __cpuid(0) };
        [maker.ebx, maker.edx, maker.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
    });
    *INTEL
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Avx512 {
    #[inline(always)]
    pub unsafe fn ints(self) -> __m512i {
        _mm512_castps_si512(self.0)
    }

    #[inline(always)]
    pub unsafe fn from_ints(ints: __m512i) -> Self {
        Self(_mm512_castsi512_ps(ints))
    }

    #[inline(always)]
    unsafe fn from_bf16(bits: __m256i) -> Self {
        Self(_mm512_castsi512_ps(_mm512_cvtepu16_epi32(bits))).low_half_up()
    }

    #[inline(always)]
    unsafe fn to_f16(self) -> __m256i {
        _mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)
    }

    #[inline(always)]
    unsafe fn to_bf16(self) -> __m256i {
        let bits = _mm512_castps_si512(self.0);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
        let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff));
        let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0);
        let wide = _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(0x40_0000));
        _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(wide))
    }
}

impl Simd for Avx512 {
    const NAME: &str = "avx512";
    const LANES: usize = 16;
    const MANY_REGISTERS: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter(routine: &mut impl Routine) {
        routine.run::<Self>();
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm512_set1_ps(value))
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(_mm512_loadu_ps(from))
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast())))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        Self::from_bf16(_mm256_loadu_si256(from.cast()))
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        _mm512_stream_ps(to, self.0);
    }
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        _mm256_storeu_si256(to.cast(), self.to_f16());
    }
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        _mm256_storeu_si256(to.cast(), self.to_bf16());
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm512_add_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm512_sub_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm512_mul_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(_mm512_div_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
    }
    #[inline(always)]
    unsafe fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0), otherwise.0, then.0))
    }
    #[inline(always)]
    unsafe fn and_bits(self, mask: u32) -> Self {
        Self(_mm512_and_ps(self.0, _mm512_set1_ps(f32::from_bits(mask))))
    }
    #[inline(always)]
    unsafe fn low_half_up(self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self.0))))
    }
    #[inline(always)]
    unsafe fn low_bits_to_exponent(self) -> Self {
        Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
    }
    #[inline(always)]
    unsafe fn or_bits(self, other: Self) -> Self {
        Self::from_ints(_mm512_or_si512(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn shift_right(self, bits: u32) -> Self {
        Self::from_ints(_mm512_srl_epi32(self.ints(), _mm_cvtsi32_si128(bits as i32)))
    }
    #[inline(always)]
    unsafe fn add_int(self, other: Self) -> Self {
        Self::from_ints(_mm512_add_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn mul_int(self, other: Self) -> Self {
        Self::from_ints(_mm512_mullo_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn max_int(self, other: Self) -> Self {
        Self::from_ints(_mm512_max_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn int_to_float(self) -> Self {
        Self(_mm512_cvtepi32_ps(self.ints()))
    }
    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Self::from_ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(self.ints()));
    }
    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> Self {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
        Self(_mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(FP8_IN_F16 as i16))))
    }
    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        [
            Self(_mm512_permutex2var_ps(self.0, low, other.0)),
            Self(_mm512_permutex2var_ps(self.0, high, other.0)),
        ]
    }
    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
        let all = _mm256_add_ps(_mm512_castps512_ps256(all), _mm512_extractf32x8_ps::<1>(all));
        transmute::<__m128, [f32; 4]>(_mm_add_ps(
            _mm256_castps256_ps128(all),
            _mm256_extractf128_ps::<1>(all),
        ))
    }
    #[inline(always)]
    unsafe fn load_first(dtype: Float, from: *const u8, count: usize) -> Self {
        match dtype {
            Float::F16 => Self(_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from.cast()))),
            Float::BF16 => Self::from_bf16(_mm256_maskz_loadu_epi16(first_lanes(count), from.cast())),
            Float::F32 => Self(_mm512_maskz_loadu_ps(first_lanes(count), from.cast())),
        }
    }
    #[inline(always)]
    unsafe fn store_first(self, dtype: Float, to: *mut u8, count: usize) {
        match dtype {
            Float::F16 => _mm256_mask_storeu_epi16(to.cast(), first_lanes(count), self.to_f16()),
            Float::BF16 => _mm256_mask_storeu_epi16(to.cast(), first_lanes(count), self.to_bf16()),
            Float::F32 => _mm512_mask_storeu_ps(to.cast(), first_lanes(count), self.0),
        }
    }
}
