//! Decoded slabs in bf16, for AVX-512's dot product. As in the float GEMM, an input so small that the instruction
//! could flush a subnormal takes the two FMAs that define it.

use super::decode::Decoded;
use super::tile::Tile;
use crate::compute::gemm::bf16_dot::{Dot, SMALLEST_SAFE, TwoFmas};
use crate::compute::simd::avx512::Avx512;

/// Whether a row of bf16 has such a value. No code is one.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub fn needs_care(row: &[u16]) -> bool {
    // Taking off 1 makes zero the largest.
    row.iter().fold(u16::MAX, |least, bits| least.min((bits & 0x7fff).wrapping_sub(1))) < SMALLEST_SAFE - 1
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn sum(tile: &Tile, needs_care: bool) {
    // SAFETY: the tile is valid, and both of its operands are pairs of bf16.
    unsafe {
        if needs_care {
            tile.run::<Avx512, Decoded<TwoFmas, 2>>()
        } else {
            tile.run::<Avx512, Decoded<Dot, 2>>()
        }
    }
}
