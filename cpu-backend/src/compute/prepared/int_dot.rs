//! Products in integers, of int8 inputs with int8 or int4 codes, which are read in place.
//!
//! Each [`Arithmetic`] here adds to a lane the four products of its signed input bytes and its unsigned codes.

use std::marker::PhantomData;

use coc_core::quant::Codes;

use super::decode::{CodeType, Int4, Int8};
use super::floats::forget_loads;
use super::layout::{code_offset, line_depth};
use super::lines::{Product, add_outer_product, load_each};
use super::tile::Tile;
use crate::compute::gemm::register_tile::Arithmetic;
use crate::compute::isa::Isa;
use crate::compute::simd::Simd;
use crate::compute::simd::portable::Portable;

/// A way to multiply bytes that this processor has. All give the same sums.
#[derive(Clone, Copy, Debug)]
pub struct IntDot {
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests print it"))]
    pub name: &'static str,
    sum: [unsafe fn(&Tile); 2],
}

/// Defines the [`IntDot`] `$name`, which is compiled with `$features`, from its arithmetic for int8 and for int4.
macro_rules! int_dot {
    ($name:ident, $simd:ty, $($features:literal)?, $int8:ty, $int4:ty) => {
        pub const $name: IntDot = {
            $(#[target_feature(enable = $features)])?
            unsafe fn sum<P: Product<$simd>>(tile: &Tile) {
                // SAFETY: an `IntDot` is handed out only if the processor has its instructions.
                unsafe { tile.run::<$simd, P>() }
            }
            IntDot { name: stringify!($name), sum: [sum::<Integers<$int8, Int8>>, sum::<Integers<$int4, Int4>>] }
        };
    };
}

impl IntDot {
    /// Those that go with `isa`, the fastest first.
    pub fn available(isa: Isa) -> impl Iterator<Item = Self> {
        let dots = [
            #[cfg(target_arch = "x86_64")]
            (x86::AVX512_VNNI, isa.lanes() == 16 && is_x86_feature_detected!("avx512vnni")),
            #[cfg(target_arch = "x86_64")]
            (x86::AVX_VNNI, isa.lanes() >= 8 && is_x86_feature_detected!("avxvnni")),
            #[cfg(target_arch = "x86_64")]
            (x86::AVX2, isa.lanes() >= 8),
            #[cfg(target_arch = "aarch64")]
            (arm::SDOT, !isa.is_portable() && std::arch::is_aarch64_feature_detected!("dotprod")),
            #[cfg(target_arch = "aarch64")]
            (arm::NEON, !isa.is_portable()),
            (PORTABLE, true),
        ];
        dots.into_iter().filter_map(|(dot, is_present)| is_present.then_some(dot))
    }

    pub fn fastest(isa: Isa) -> Self {
        Self::available(isa).next().unwrap_or(PORTABLE)
    }

    /// The tile must be valid, and have an int8 input and integer codes.
    #[inline]
    pub unsafe fn sum(&self, tile: &Tile) {
        // SAFETY: the function is the one for the tile's codes.
        unsafe { self.sum[usize::from(tile.slab.weight.codes == Some(Codes::Int4))](tile) }
    }
}

trait ByteArithmetic<S>: Arithmetic<S> {
    /// Whether it is one instruction, which needs no registers of its own.
    const IS_NATIVE: bool;
    /// What it takes off each code.
    const TAKES_OFF: i32 = 0;
}

struct Integers<A, C>(PhantomData<(A, C)>);

impl<S: Simd, A: ByteArithmetic<S>, C: CodeType> Product<S> for Integers<A, C> {
    const INT_OFFSET: Option<i32> = Some(code_offset(C::CODES) as i32 - A::TAKES_OFF);
    const IS_LIGHT: bool = A::IS_NATIVE;
    const DEPTH: usize = line_depth(C::CODES);
    const INPUT_SIZE: usize = 1;

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: *const u8,
        _: &[S; VECTORS],
    ) {
        // SAFETY: both operands have a line.
        unsafe {
            let mut low = load_each::<S, VECTORS>(weights);
            if C::CODES == Codes::Int8 {
                return add_outer_product::<S, A, ROWS, VECTORS>(sums, input, 0, low);
            }
            for codes in &mut low {
                *codes = codes.and_bits(0x0f0f_0f0f);
            }
            add_outer_product::<S, A, ROWS, VECTORS>(sums, input, 0, low);
            forget_loads::<ROWS>();
            let mut high = load_each::<S, VECTORS>(weights);
            for codes in &mut high {
                *codes = codes.shift_right(4).and_bits(0x0f0f_0f0f);
            }
            add_outer_product::<S, A, ROWS, VECTORS>(sums, input, 1, high);
        }
    }
}

/// Defines an arithmetic from an expression of the three vectors' integers.
macro_rules! arithmetic {
    ($(#[$doc:meta])* $name:ident: $simd:ty, native: $native:literal, takes_off: $off:literal, |$sums:ident, $input:ident, $codes:ident| $body:expr) => {
        $(#[$doc])*
        struct $name;

        impl Arithmetic<$simd> for $name {
            #[inline(always)]
            unsafe fn add_product(sums: $simd, input: $simd, codes: $simd) -> $simd {
                // SAFETY: an `IntDot` is handed out only if the processor has its instructions.
                unsafe {
                    let ($sums, $input, $codes) = (sums.ints(), input.ints(), codes.ints());
                    <$simd>::from_ints($body)
                }
            }
        }

        impl ByteArithmetic<$simd> for $name {
            const IS_NATIVE: bool = $native;
            const TAKES_OFF: i32 = $off;
        }
    };
}

int_dot!(PORTABLE, Portable, , Plain, Plain);

struct Plain;

impl Arithmetic<Portable> for Plain {
    #[inline(always)]
    unsafe fn add_product(sums: Portable, input: Portable, codes: Portable) -> Portable {
        Portable::each_int(|lane| {
            let (input, codes) = (input.int(lane).to_ne_bytes(), codes.int(lane).to_ne_bytes());
            (0..4).fold(sums.int(lane), |sum, i| {
                sum.wrapping_add(i32::from(input[i] as i8) * i32::from(codes[i]))
            })
        })
    }
}

impl ByteArithmetic<Portable> for Plain {
    const IS_NATIVE: bool = false;
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::compute::simd::avx2::Avx2;
    use crate::compute::simd::avx512::Avx512;

    int_dot!(AVX512_VNNI, Avx512, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", Vnni512, Vnni512);
    int_dot!(AVX_VNNI, Avx2, "avx2,fma,f16c,avxvnni", Vnni256, Vnni256);
    int_dot!(AVX2, Avx2, "avx2,fma,f16c", Words, Bytes);

    arithmetic!(Vnni512: Avx512, native: true, takes_off: 0, |sums, input, codes| _mm512_dpbusd_epi32(sums, codes, input));
    arithmetic!(Vnni256: Avx2, native: true, takes_off: 0, |sums, input, codes| _mm256_dpbusd_avx_epi32(sums, codes, input));
    arithmetic!(
        /// It saturates at 16 bits, which the products of int4 codes never reach.
        Bytes: Avx2, native: false, takes_off: 0, |sums, input, codes| {
            _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, input), _mm256_set1_epi16(1)))
        }
    );
    arithmetic!(
        /// Widens the even and the odd bytes to 16 bits, so that nothing saturates.
        Words: Avx2, native: false, takes_off: 0, |sums, input, codes| {
            let even_input = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(input));
            let even = _mm256_madd_epi16(_mm256_and_si256(codes, _mm256_set1_epi16(0xff)), even_input);
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(codes), _mm256_srai_epi16::<8>(input));
            _mm256_add_epi32(sums, _mm256_add_epi32(even, odd))
        }
    );
}

/// Arm multiplies signed bytes. int4 codes are that already, and int8 codes lose their offset first.
#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;
    use std::arch::asm;

    use super::*;
    use crate::compute::simd::neon::Neon;

    int_dot!(SDOT, Neon, "dotprod", SdotInt8, SdotInt4);
    int_dot!(NEON, Neon, , LongInt8, LongInt4);

    arithmetic!(SdotInt8: Neon, native: true, takes_off: 128, |sums, input, codes| sdot(sums, input, signed(codes)));
    arithmetic!(SdotInt4: Neon, native: true, takes_off: 0, |sums, input, codes| sdot(sums, input, codes));
    arithmetic!(LongInt8: Neon, native: false, takes_off: 128, |sums, input, codes| long(sums, input, signed(codes)));
    arithmetic!(LongInt4: Neon, native: false, takes_off: 0, |sums, input, codes| long(sums, input, codes));

    #[inline]
    #[target_feature(enable = "neon")]
    fn signed(codes: int32x4_t) -> int32x4_t {
        veorq_s32(codes, vreinterpretq_s32_u8(vdupq_n_u8(0x80)))
    }

    #[inline]
    #[target_feature(enable = "dotprod")]
    fn sdot(mut sums: int32x4_t, input: int32x4_t, codes: int32x4_t) -> int32x4_t {
        // SAFETY: it only computes on registers. Its intrinsic needs a newer compiler than this crate does.
        unsafe {
            asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) input, in(vreg) codes, options(pure, nomem, nostack));
        }
        sums
    }

    /// The same from products of 16 bits.
    #[inline]
    #[target_feature(enable = "neon")]
    fn long(sums: int32x4_t, input: int32x4_t, codes: int32x4_t) -> int32x4_t {
        let (input, codes) = (vreinterpretq_s8_s32(input), vreinterpretq_s8_s32(codes));
        let (low, high) = (vmull_s8(vget_low_s8(input), vget_low_s8(codes)), vmull_high_s8(input, codes));
        vaddq_s32(sums, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
    }
}
