//! The packed GEMM for bf16 with AVX-512's dot product, which takes two steps along K in one instruction.
//!
//! The instruction is defined as two FMAs, except that it flushes subnormals to zero. So packing looks
//! for values that could lead to one, and their tiles run the two FMAs instead. Either way the bits
//! are those of the FMAs.

use std::arch::x86_64::*;
use std::mem::transmute;

use coc_core::Float;
use coc_core::quant::SMALLEST_SAFE_BF16;

use super::method::Method;
use super::pack::Packing;
use super::packed_gemm::{self, PackFormat};
use super::register_tile::{Arithmetic, RegisterTile};
use crate::compute::block::pieces;
use crate::compute::combine::Combine;
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::isa::Isa;
use crate::compute::simd::avx512::Avx512;
use crate::compute::simd::{MAX_LANES, Simd};

pub const METHOD: Method = packed_gemm::method_for::<Bf16Pairs>();

/// With fewer rows, packing the weight costs more than the instruction saves (measured on Zen 4).
const MIN_ROWS: usize = 16;
const LANES: usize = Avx512::LANES;

pub fn suits(isa: Isa, m: usize, dtype: Float) -> bool {
    m >= MIN_ROWS && dtype == Float::BF16 && isa.has_fast_bf16_dot()
}

/// Two bf16 in each lane. An odd K ends with a zero.
struct Bf16Pairs;

impl PackFormat for Bf16Pairs {
    const PER_LANE: usize = 2;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn pack(isa: Isa, mut packing: Packing) -> bool {
        // SAFETY: `suits` saw AVX-512 and a bf16 weight. An `a` of another dtype is not transposed, so each of its
        // rounded rows fits the row of scratch that it is packed to.
        unsafe {
            if packing.from.dtype != Float::BF16 {
                // The rounded values already lie as pairs. Packing them in place pads and checks them.
                let (ptr, pitch) = (packing.to.cast(), Self::PER_LANE * packing.pitch);
                let rounded = FloatMatrix { ptr, dtype: Float::BF16, pitch, ..packing.from };
                isa.run(&mut Combine::convert(packing.from, rounded));
                packing.from = rounded;
            }
            if packing.k_along_rows { pack_pairs::<true>(packing) } else { pack_pairs::<false>(packing) }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    unsafe fn sum(_: Isa, tile: &mut RegisterTile, needs_care: bool) {
        // SAFETY: `suits` saw the instructions, and the tile's operands were packed as pairs.
        unsafe {
            if needs_care { tile.run_with::<Avx512, TwoFmas>() } else { tile.run_with::<Avx512, Dot>() }
        }
    }
}

pub struct Dot;

impl Arithmetic<Avx512> for Dot {
    #[inline(always)]
    unsafe fn add_product(total: Avx512, a: Avx512, b: Avx512) -> Avx512 {
        // SAFETY: `suits` saw the instruction, and both vector types are 64 plain bytes.
        unsafe {
            let (a, b) = (transmute::<__m512, __m512bh>(a.0), transmute::<__m512, __m512bh>(b.0));
            Avx512(_mm512_dpbf16_ps(total.0, a, b))
        }
    }
}

pub struct TwoFmas;

impl Arithmetic<Avx512> for TwoFmas {
    #[inline(always)]
    unsafe fn add_product(total: Avx512, a: Avx512, b: Avx512) -> Avx512 {
        // SAFETY: `suits` saw AVX-512.
        unsafe {
            // The high halves come first, as in the dot product.
            let total = total.add_product(a.and_bits(0xffff_0000), b.and_bits(0xffff_0000));
            total.add_product(a.low_half_up(), b.low_half_up())
        }
    }
}

#[inline(always)]
unsafe fn pack_pairs<const K_ALONG_ROWS: bool>(Packing { from, transpose, to, pitch, .. }: Packing) -> bool {
    let (all_rows, all_cols) =
        if K_ALONG_ROWS { (from.rows, from.cols.div_ceil(2)) } else { (from.rows.div_ceil(2), from.cols) };
    // SAFETY: only `from`'s elements are read, and `to` has room for whole vectors.
    unsafe {
        let mut reader = PairReader::<K_ALONG_ROWS> { from, smallest: _mm512_set1_epi16(-1) };
        if transpose {
            for (row, rows) in pieces(all_rows, LANES) {
                for (col, cols) in pieces(all_cols, LANES) {
                    let mut square = [Avx512::zero(); MAX_LANES];
                    for (i, vector) in square.iter_mut().enumerate() {
                        *vector = reader.read(row + i.min(rows - 1), col);
                    }
                    Avx512::transpose(&mut square);
                    for (i, vector) in square.iter().enumerate() {
                        if i < cols {
                            vector.store(to.wrapping_add((col + i) * pitch + row));
                        }
                    }
                }
            }
        } else {
            for row in 0..all_rows {
                for col in (0..all_cols).step_by(LANES) {
                    reader.read(row, col).store(to.wrapping_add(row * pitch + col));
                }
            }
        }
        _mm512_cmplt_epu16_mask(reader.smallest, _mm512_set1_epi16((SMALLEST_SAFE_BF16 - 1) as i16)) != 0
    }
}

/// Reads a bf16 matrix as a matrix of pairs.
struct PairReader<const K_ALONG_ROWS: bool> {
    from: FloatMatrix,
    /// The least of the magnitudes' bits minus one, which makes zero the largest.
    smallest: __m512i,
}

impl<const K_ALONG_ROWS: bool> PairReader<K_ALONG_ROWS> {
    /// Reads a vector whose first pair exists. What lies outside the matrix reads as zero.
    #[inline(always)]
    unsafe fn read(&mut self, row: usize, col: usize) -> Avx512 {
        let from = &self.from;
        // SAFETY: the masks leave out all that lies outside `from`.
        unsafe {
            let pairs = if K_ALONG_ROWS {
                let mask = u32::MAX >> (2 * LANES).saturating_sub(from.cols - 2 * col);
                _mm512_maskz_loadu_epi16(mask, from.address(row, 2 * col).cast())
            } else {
                let mask = u16::MAX >> LANES.saturating_sub(from.cols - col);
                let next_mask = if 2 * row + 1 < from.rows { mask } else { 0 };
                let low = _mm256_maskz_loadu_epi16(mask, from.address(2 * row, col).cast());
                let high = _mm256_maskz_loadu_epi16(next_mask, from.address(2 * row + 1, col).cast());
                _mm512_or_si512(
                    _mm512_cvtepu16_epi32(low),
                    _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(high)),
                )
            };
            let magnitudes = _mm512_and_si512(pairs, _mm512_set1_epi16(0x7fff));
            self.smallest =
                _mm512_min_epu16(self.smallest, _mm512_sub_epi16(magnitudes, _mm512_set1_epi16(1)));
            Avx512(_mm512_castsi512_ps(pairs))
        }
    }
}
