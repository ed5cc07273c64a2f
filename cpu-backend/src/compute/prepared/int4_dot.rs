//! int4 codes without zero points, for AVX-512's bf16 dot product. One shuffle looks up 32 codes in a table, which is
//! so cheap that they are read in place for any number of rows.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use coc_core::quant::Codes;
use half::bf16;

use super::floats::forget_loads;
use super::layout::code_offset;
use super::lines::{Product, add_outer_product, add_sums, load_each};
use super::tile::Tile;
use crate::compute::gemm::bf16_dot::{Dot, TwoFmas};
use crate::compute::gemm::register_tile::Arithmetic;
use crate::compute::simd::Simd;
use crate::compute::simd::avx512::Avx512;

/// Up to this many rows in the whole product, each line is summed apart, so that no step waits for the last.
const FEW_ROWS: usize = 2;

/// The shuffle reads 5 bits, of which the highest belongs to another code.
const VALUES: [bf16; 32] = {
    let (mut values, mut index) = ([bf16::ZERO; 32], 0);
    while index < values.len() {
        values[index] = bf16::from_f32_const((index % 16) as f32 - code_offset(Codes::Int4) as f32);
        index += 1;
    }
    values
};

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
pub unsafe fn sum(tile: &Tile, all_rows: usize, needs_care: bool) {
    // SAFETY: the tile is valid, and has these codes and an input in pairs of bf16.
    unsafe { if needs_care { sum_with::<TwoFmas>(tile, all_rows) } else { sum_with::<Dot>(tile, all_rows) } }
}

#[inline(always)]
unsafe fn sum_with<A: Arithmetic<Avx512>>(tile: &Tile, all_rows: usize) {
    // SAFETY: a product of so few rows is one tile.
    unsafe {
        match all_rows {
            1 => _ = tile.sum::<Avx512, LookUp<A, true>, 1, 2>(0, 0..tile.slab.panels),
            FEW_ROWS => _ = tile.sum::<Avx512, LookUp<A, true>, FEW_ROWS, 2>(0, 0..tile.slab.panels),
            _ => tile.run::<Avx512, LookUp<A, false>>(),
        }
    }
}

struct LookUp<A, const APART: bool>(PhantomData<A>);

impl<A: Arithmetic<Avx512>, const APART: bool> Product<Avx512> for LookUp<A, APART> {
    const IS_LIGHT: bool = true;
    const DEPTH: usize = 8;
    const INPUT_SIZE: usize = size_of::<bf16>();

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[Avx512; VECTORS]; ROWS],
        input: *const u8,
        weights: *const u8,
        _: &[Avx512; VECTORS],
    ) {
        // SAFETY: both operands have a line, and the table is a whole vector.
        unsafe {
            let values = _mm512_loadu_si512(VALUES.as_ptr().cast());
            let mut own = if APART { [[Avx512::zero(); VECTORS]; ROWS] } else { *sums };
            // Written out, since the compiler does not unroll a body this long.
            macro_rules! pairs {
                ($($pair:literal)*) => {$(
                    let mut decoded = load_each::<Avx512, VECTORS>(weights);
                    for vector in &mut decoded {
                        *vector = Avx512::from_ints(_mm512_permutexvar_epi16(vector.shift_right(4 * $pair).ints(), values));
                    }
                    add_outer_product::<Avx512, A, ROWS, VECTORS>(&mut own, input, $pair, decoded);
                    forget_loads::<ROWS>();
                )*};
            }
            pairs!(0 1 2 3);
            if APART { add_sums(sums, own) } else { *sums = own }
        }
    }
}
