//! Products with panels of floats: a prepared float weight in place, or a slab of codes that was decoded.

use std::marker::PhantomData;

use coc_core::Float;
use coc_core::quant::PANEL;

use super::lines::{Product, add_outer_product};
use super::tile::Tile;
use crate::compute::gemm::register_tile::Fma;
use crate::compute::isa::Isa;
use crate::compute::simd::{FloatElement, Routine, Simd, widens_in_pairs, with_element};

/// Multiplies f32 inputs with panels of `dtype`.
pub unsafe fn sum_widening(isa: Isa, dtype: Float, tile: &Tile) {
    // SAFETY: the tile is valid, and has these panels.
    with_element!(dtype, T => unsafe { isa.run(&mut Widening(tile, PhantomData::<T>)) })
}

struct Widening<'a, T>(&'a Tile<'a>, PhantomData<T>);

impl<T: FloatElement> Routine for Widening<'_, T> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&mut self) {
        // SAFETY: the input is f32, and the panels are `T`.
        unsafe { self.0.run::<S, Self>() }
    }
}

impl<S: Simd, T: FloatElement> Product<S> for Widening<'_, T> {
    const IS_LIGHT: bool = true;
    const DEPTH: usize = 4 / size_of::<T>();
    const INPUT_SIZE: usize = size_of::<f32>();
    const LANE_BYTES: usize = if widens_in_pairs(T::DTYPE) { 4 } else { size_of::<T>() };

    #[inline(always)]
    unsafe fn add<const ROWS: usize, const VECTORS: usize>(
        sums: &mut [[S; VECTORS]; ROWS],
        input: *const u8,
        weights: *const u8,
        _: &[S; VECTORS],
    ) {
        // SAFETY: both operands have these steps.
        unsafe {
            add_outer_product::<S, Fma, ROWS, VECTORS>(sums, input, 0, widen::<S, T, VECTORS>(weights, 0));
            if size_of::<T>() == 2 {
                forget_loads::<ROWS>();
                add_outer_product::<S, Fma, ROWS, VECTORS>(
                    sums,
                    input,
                    1,
                    widen::<S, T, VECTORS>(weights, 1),
                );
            }
        }
    }
}

/// One `step` of a line.
#[inline(always)]
unsafe fn widen<S: Simd, T: FloatElement, const VECTORS: usize>(
    line: *const u8,
    step: usize,
) -> [S; VECTORS] {
    // SAFETY: the line has these features and this step.
    unsafe {
        let (mut vectors, line) = ([S::zero(); VECTORS], line.cast::<T>());
        for (i, vector) in vectors.iter_mut().enumerate() {
            *vector = match widens_in_pairs(T::DTYPE) {
                true => S::load_of_pair(line.wrapping_add(2 * i * S::LANES), step),
                false => S::load_as(T::DTYPE, line.wrapping_add(step * PANEL + i * S::LANES).cast()),
            };
        }
        vectors
    }
}

/// Many rows leave no registers to keep a line in, so the compiler must not see that it was read before.
#[inline(always)]
pub fn forget_loads<const ROWS: usize>() {
    if ROWS > 4 {
        std::hint::black_box(());
    }
}

#[cfg(target_arch = "x86_64")]
pub mod pairs {
    //! Both operands as pairs of bf16, for AVX-512's dot product. As in the GEMM for plain weights, an input so small
    //! that the instruction could flush a subnormal takes the two FMAs that define it. No prepared weight is so small.

    use super::*;
    use crate::compute::gemm::bf16_dot::{Dot, TwoFmas};
    use crate::compute::gemm::register_tile::Arithmetic;
    use crate::compute::prepared::lines::load_each;
    use crate::compute::simd::avx512::Avx512;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    pub fn needs_care(row: &[u16]) -> bool {
        coc_core::quant::has_tiny_bf16(row)
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    pub unsafe fn sum(tile: &Tile, needs_care: bool) {
        // SAFETY: the tile is valid, and both of its operands are pairs of bf16.
        unsafe {
            if needs_care { tile.run::<Avx512, Pairs<TwoFmas>>() } else { tile.run::<Avx512, Pairs<Dot>>() }
        }
    }

    struct Pairs<A>(PhantomData<A>);

    impl<A: Arithmetic<Avx512>> Product<Avx512> for Pairs<A> {
        const IS_LIGHT: bool = true;
        const DEPTH: usize = 2;
        const INPUT_SIZE: usize = 2;

        #[inline(always)]
        unsafe fn add<const ROWS: usize, const VECTORS: usize>(
            sums: &mut [[Avx512; VECTORS]; ROWS],
            input: *const u8,
            weights: *const u8,
            _: &[Avx512; VECTORS],
        ) {
            // SAFETY: both operands have a pair.
            unsafe { add_outer_product::<Avx512, A, ROWS, VECTORS>(sums, input, 0, load_each(weights)) }
        }
    }
}
