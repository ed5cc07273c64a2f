//! The vector operations that every kernel is written in, and their instruction sets.

// Each operation is a few intrinsics, whose conditions are exactly those of the `Simd` trait.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod element;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use coc_core::Float;

pub(crate) use self::element::{FloatElement, element_size, widens_in_pairs, with_element};

/// The most lanes of any instruction set.
pub const MAX_LANES: usize = 16;
/// The bytes of a cache line.
pub const LINE: usize = 64;
/// An fp8 code's sign, exponent and fraction, in their places in an f16, have its value over this. That holds for
/// subnormals too, and widening an f16 is never slow for them.
pub const FP8_FACTOR: f32 = 256.0;
/// Those places. A code that is sign-extended and shifted left by 7 fills them.
const FP8_IN_F16: u16 = 0xbf80;

/// A loop that is written once and compiled for each instruction set.
///
/// `run` and all that it calls must be `#[inline(always)]`, and use no closures around vector
/// operations: only code inlined into [`Simd::enter`] is compiled with the set's instructions.
pub trait Routine {
    /// # Safety
    /// The processor has `S`'s instructions, and the routine's addresses are valid as its fields say.
    unsafe fn run<S: Simd>(&mut self);
}

/// A vector of f32.
///
/// Every function requires that the processor has the instruction set, and that a pointer is valid
/// for the elements that it reads or writes. Pointers need only their element's alignment.
pub trait Simd: Copy {
    const NAME: &str;
    const LANES: usize;
    /// Whether there are 32 vector registers and not 16.
    const MANY_REGISTERS: bool;
    const IS_PORTABLE: bool = false;

    /// Runs `routine`, compiled for this instruction set.
    unsafe fn enter(routine: &mut impl Routine);

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn store_f16(self, to: *mut u16);
    unsafe fn store_bf16(self, to: *mut u16);

    unsafe fn add(self, other: Self) -> Self;
    unsafe fn sub(self, other: Self) -> Self;
    unsafe fn mul(self, other: Self) -> Self;
    unsafe fn div(self, other: Self) -> Self;
    /// `self * factor + addend`
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `then` where `self < bound`, and `otherwise` elsewhere, NaN included.
    unsafe fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Each lane's bits, masked.
    unsafe fn and_bits(self, mask: u32) -> Self;
    /// Each lane's bits, shifted left by 16.
    unsafe fn low_half_up(self) -> Self;
    /// Each lane's bits, shifted left by 23.
    unsafe fn low_bits_to_exponent(self) -> Self;

    /// The bits of either.
    unsafe fn or_bits(self, other: Self) -> Self;
    /// Each lane's bits, shifted right. Zeros come in.
    unsafe fn shift_right(self, bits: u32) -> Self;

    // These take each lane's bits for an i32.
    unsafe fn add_int(self, other: Self) -> Self;
    unsafe fn mul_int(self, other: Self) -> Self;
    unsafe fn max_int(self, other: Self) -> Self;
    unsafe fn int_to_float(self) -> Self;
    unsafe fn load_i8(from: *const u8) -> Self;
    unsafe fn store_low_bytes(self, to: *mut u8);

    /// The exact values of fp8 codes that are not NaN, over [`FP8_FACTOR`].
    unsafe fn load_fp8(from: *const u8) -> Self;

    /// The lanes of the two, interleaved.
    unsafe fn zip(self, other: Self) -> [Self; 2];
    /// The sum of each vector's lanes, added in the same order for all four.
    unsafe fn sum_each(vectors: [Self; 4]) -> [f32; 4];

    /// Transposes the square of the first `LANES` vectors.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_LANES]) {
        // Each round rotates the bits of an element's index by one. They are written out so that
        // the square stays in registers.
        zip_halves(square);
        zip_halves(square);
        if Self::LANES >= 8 {
            zip_halves(square);
        }
        if Self::LANES >= 16 {
            zip_halves(square);
        }
    }

    /// As `store`, but past the caches where the set can. `to` is aligned to a vector, and [`end_streaming`] must follow.
    #[inline(always)]
    unsafe fn stream(self, to: *mut f32) {
        self.store(to);
    }

    /// `self + a * b`, for the totals of a register tile.
    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b, self)
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    unsafe fn splat_int(value: i32) -> Self {
        Self::splat(f32::from_bits(value as u32))
    }

    #[inline(always)]
    unsafe fn load_as(dtype: Float, from: *const u8) -> Self {
        match dtype {
            Float::F16 => Self::load_f16(from.cast()),
            Float::BF16 => Self::load_bf16(from.cast()),
            Float::F32 => Self::load(from.cast()),
        }
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    unsafe fn store_as(self, dtype: Float, to: *mut u8) {
        match dtype {
            Float::F16 => self.store_f16(to.cast()),
            Float::BF16 => self.store_bf16(to.cast()),
            Float::F32 => self.store(to.cast()),
        }
    }

    /// The nearest values that `dtype` holds.
    #[inline(always)]
    unsafe fn rounded_to(self, dtype: Float) -> Self {
        let mut narrow = [0f32; MAX_LANES];
        self.store_as(dtype, narrow.as_mut_ptr().cast());
        Self::load_as(dtype, narrow.as_ptr().cast())
    }

    /// Reads `count <= LANES` elements. The other lanes are 0.
    #[inline(always)]
    unsafe fn load_first(dtype: Float, from: *const u8, count: usize) -> Self {
        if count == Self::LANES {
            return Self::load_as(dtype, from);
        }
        let mut padded = [0f32; MAX_LANES];
        from.copy_to_nonoverlapping(padded.as_mut_ptr().cast(), count * element_size(dtype));
        Self::load_as(dtype, padded.as_ptr().cast())
    }

    /// Writes `count <= LANES` elements.
    #[inline(always)]
    unsafe fn store_first(self, dtype: Float, to: *mut u8, count: usize) {
        if count == Self::LANES {
            return self.store_as(dtype, to);
        }
        let mut padded = [0f32; MAX_LANES];
        self.store_as(dtype, padded.as_mut_ptr().cast());
        to.copy_from_nonoverlapping(padded.as_ptr().cast(), count * element_size(dtype));
    }

    /// Vector `which` (0 or 1) of a pair, which is `2 * LANES` elements in the order that is cheapest
    /// to widen: for bf16 the even elements and then the odd ones, at one instruction each.
    #[inline(always)]
    unsafe fn load_of_pair<T: FloatElement>(pair: *const T, which: usize) -> Self {
        match (widens_in_pairs(T::DTYPE), which) {
            (true, 0) => Self::load(pair.cast()).low_half_up(),
            (true, _) => Self::load(pair.cast()).and_bits(0xffff_0000),
            (false, _) => Self::load_as(T::DTYPE, pair.wrapping_add(which * Self::LANES).cast()),
        }
    }

    /// Undoes the order of [`Self::load_of_pair`].
    #[inline(always)]
    unsafe fn pair_in_order<T: FloatElement>(pair: [Self; 2]) -> [Self; 2] {
        if widens_in_pairs(T::DTYPE) { pair[0].zip(pair[1]) } else { pair }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    unsafe fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        self.store(lanes.as_mut_ptr());
        lanes
    }
}

#[inline(always)]
unsafe fn zip_halves<S: Simd>(square: &mut [S; MAX_LANES]) {
    let old = *square;
    for row in 0..S::LANES / 2 {
        [square[2 * row], square[2 * row + 1]] = old[row].zip(old[row + S::LANES / 2]);
    }
}

/// Asks for a cache line that will be needed soon. Any address is allowed.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// As `prefetch`, into the first-level cache.
#[inline(always)]
pub fn prefetch_soon<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Orders this thread's [streaming stores](Simd::stream) before all that it does next.
#[inline(always)]
pub fn end_streaming() {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
