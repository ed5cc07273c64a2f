//! AVX2 with FMA and F16C.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{FP8_IN_F16, MAX_LANES, Routine, Simd};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[inline(always)]
unsafe fn zip_within_halves(a: __m256, b: __m256) -> [__m256; 2] {
    [_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)]
}

#[inline(always)]
unsafe fn transpose_within_halves(rows: &[Avx2]) -> [__m256; 4] {
    let (even, odd) = (zip_within_halves(rows[0].0, rows[2].0), zip_within_halves(rows[1].0, rows[3].0));
    let ([a, b], [c, d]) = (zip_within_halves(even[0], odd[0]), zip_within_halves(even[1], odd[1]));
    [a, b, c, d]
}

/// The two low halves, and the two high halves.
#[inline(always)]
unsafe fn regroup_halves(a: __m256, b: __m256) -> [Avx2; 2] {
    [Avx2(_mm256_permute2f128_ps::<0x20>(a, b)), Avx2(_mm256_permute2f128_ps::<0x31>(a, b))]
}

impl Avx2 {
    #[inline(always)]
    pub unsafe fn ints(self) -> __m256i {
        _mm256_castps_si256(self.0)
    }

    #[inline(always)]
    pub unsafe fn from_ints(ints: __m256i) -> Self {
        Self(_mm256_castsi256_ps(ints))
    }
}

impl Simd for Avx2 {
    const NAME: &str = "avx2";
    const LANES: usize = 8;
    const MANY_REGISTERS: bool = false;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter(routine: &mut impl Routine) {
        routine.run::<Self>();
    }
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value))
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(_mm256_loadu_ps(from))
    }
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast())))
    }
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        Self(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())))).low_half_up()
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self.0);
    }
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        _mm256_stream_ps(to, self.0);
    }
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
    }
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        let bits = _mm256_castps_si256(self.0);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
        let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
        let wide = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, is_nan));
        let narrow = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256::<1>(wide));
        _mm_storeu_si128(to.cast(), narrow);
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(_mm256_add_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn sub(self, other: Self) -> Self {
        Self(_mm256_sub_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul(self, other: Self) -> Self {
        Self(_mm256_mul_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn div(self, other: Self) -> Self {
        Self(_mm256_div_ps(self.0, other.0))
    }
    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
    }
    /// A tile takes all 16 registers. Left to reorder these, the compiler spills and runs at a third
    /// of the speed.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn add_product(mut self, a: Self, b: Self) -> Self {
        asm!("vfmadd231ps {}, {}, {}", inout(ymm_reg) self.0, in(ymm_reg) a.0, in(ymm_reg) b.0, options(nostack, preserves_flags));
        self
    }
    #[inline(always)]
    unsafe fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)))
    }
    #[inline(always)]
    unsafe fn and_bits(self, mask: u32) -> Self {
        Self(_mm256_and_ps(self.0, _mm256_set1_ps(f32::from_bits(mask))))
    }
    #[inline(always)]
    unsafe fn low_half_up(self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self.0))))
    }
    #[inline(always)]
    unsafe fn low_bits_to_exponent(self) -> Self {
        Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
    }
    #[inline(always)]
    unsafe fn or_bits(self, other: Self) -> Self {
        Self::from_ints(_mm256_or_si256(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn shift_right(self, bits: u32) -> Self {
        Self::from_ints(_mm256_srl_epi32(self.ints(), _mm_cvtsi32_si128(bits as i32)))
    }
    #[inline(always)]
    unsafe fn add_int(self, other: Self) -> Self {
        Self::from_ints(_mm256_add_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn mul_int(self, other: Self) -> Self {
        Self::from_ints(_mm256_mullo_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn max_int(self, other: Self) -> Self {
        Self::from_ints(_mm256_max_epi32(self.ints(), other.ints()))
    }
    #[inline(always)]
    unsafe fn int_to_float(self) -> Self {
        Self(_mm256_cvtepi32_ps(self.ints()))
    }
    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Self::from_ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
    }
    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut u8) {
        let bytes = _mm256_shuffle_epi8(self.ints(), _mm256_set1_epi32(0x0c08_0400));
        _mm_storel_epi64(
            to.cast(),
            _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes)),
        );
    }
    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> Self {
        let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
        Self(_mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(FP8_IN_F16 as i16))))
    }
    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        let [low, high] = zip_within_halves(self.0, other.0);
        regroup_halves(low, high)
    }
    #[inline(always)]
    unsafe fn sum_each([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        let ab = _mm256_add_ps(_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
        let cd = _mm256_add_ps(_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
        let all = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
        transmute::<__m128, [f32; 4]>(_mm_add_ps(
            _mm256_castps256_ps128(all),
            _mm256_extractf128_ps::<1>(all),
        ))
    }
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_LANES]) {
        let [top, bottom] = [transpose_within_halves(&square[..4]), transpose_within_halves(&square[4..8])];
        for row in 0..4 {
            [square[row], square[row + 4]] = regroup_halves(top[row], bottom[row]);
        }
    }
}
