//! Products with prepared weights, quantised or in panels: picks how to multiply, and shares the output among threads.
//!
//! Codes are multiplied exactly as they are, less their zero points, and each group's sum is scaled. The order of
//! addition depends only on the whole problem's format and extents, so no cut of the output changes a bit.

mod block_product;
mod decode;
mod floats;
mod input;
#[cfg(target_arch = "x86_64")]
mod int4_dot;
mod int_dot;
mod layout;
mod lines;
mod pass;
mod quantise;
mod slab;
mod tile;

use coc_core::quant::QuantGemm;
use coc_core::{Float, Gemm, Matrix, Result, Sum, require};

use self::block_product::{BlockProduct, Method};
use self::input::Input;
pub use self::int_dot::IntDot;
pub use self::layout::pack;
use self::layout::{PackedWeight, multiplies_integers};
pub use self::quantise::QuantiseRows;
use super::Compute;
use super::block::Grid;
use super::combine::Combine;
use super::float_matrix::FloatMatrix;
use super::gemm::threads_for;
use super::simd::end_streaming;

/// From this many rows on, decoding the weight once into scratch costs less than decoding it in registers.
const MIN_F32_SLAB_ROWS: usize = 9;
#[cfg(target_arch = "x86_64")]
const MIN_BF16_SLAB_ROWS: usize = 5;

impl Compute {
    pub(super) unsafe fn multiply_codes(&mut self, gemm: &QuantGemm, streams: bool) -> Result<()> {
        // Every field is named, so that a new one does not compile until it is handled here.
        let QuantGemm { a, given, weight, packing, first_col, dtype: _, out, epilogue } = *gemm;
        let format = packing.format;
        // bf16 holds any code of an input exactly.
        #[cfg(target_arch = "x86_64")]
        let takes_dot =
            self.isa.has_fast_bf16_dot() && (format.input.is_some() || a.dtype == coc_core::DType::BF16);
        let method = match format.codes {
            _ if multiplies_integers(&format) => Method::Integers(self.int_dot),
            #[cfg(target_arch = "x86_64")]
            coc_core::quant::Codes::Int4 if takes_dot && !format.has_zero_point => Method::Int4Dot,
            #[cfg(target_arch = "x86_64")]
            _ if takes_dot && out.rows >= MIN_BF16_SLAB_ROWS => Method::Bf16Dot,
            _ if out.rows >= MIN_F32_SLAB_ROWS => Method::Floats(Float::F32),
            codes => Method::Decoding(codes),
        };
        let weight = PackedWeight::of_codes(weight.ptr, &packing);
        let finish = Combine::new(&Sum::convert(out, epilogue, out))?.0.streaming_if(streams);
        // SAFETY: the operands are valid.
        unsafe { self.multiply(method, Input::new(a, given, &packing)?, weight, first_col, finish, &out) }
    }

    pub(super) unsafe fn multiply_panels(
        &mut self,
        gemm: &Gemm,
        first_col: usize,
        streams: bool,
    ) -> Result<()> {
        let Gemm {
            a,
            a_transposed,
            b,
            b_transposed,
            panels_from: _,
            out,
            scale,
            accumulate,
            epilogue,
            batch,
        } = *gemm;
        let is_plain = !a_transposed && scale == 1.0 && !accumulate && batch.count == 1;
        require!(is_plain, "a weight in panels takes only a plain product")?;
        let (a, dtype) = (FloatMatrix::new(a)?, b.dtype.float()?);
        let method = match dtype {
            #[cfg(target_arch = "x86_64")]
            Float::BF16 if self.isa.has_fast_bf16_dot() => Method::Bf16Dot,
            Float::BF16 | Float::F16 | Float::F32 => Method::Floats(dtype),
        };
        let input = if a.dtype == dtype { Input::Floats(a, None) } else { Input::Rounded(a, dtype) };
        let weight =
            PackedWeight::of_floats(b.ptr, dtype, (a.cols, if b_transposed { b.rows } else { b.cols }));
        let finish = Combine::new(&Sum::convert(out, epilogue, out))?.0.streaming_if(streams);
        // SAFETY: the operands are valid.
        unsafe { self.multiply(method, input, weight, first_col, finish, &out) }
    }

    unsafe fn multiply(
        &mut self,
        method: Method,
        input: Input,
        weight: PackedWeight,
        first_col: usize,
        finish: Combine,
        out: &Matrix,
    ) -> Result<()> {
        let product = BlockProduct::new(self.isa, method, input, weight, first_col, finish);
        let threads = threads_for(&self.pool, (out.rows, weight.k, out.cols), product.halves());
        let grid = Grid::of_product(out, product.largest_block(), BlockProduct::UNIT, threads);
        self.pool.for_each(threads, grid.count(), |index, scratch| {
            // SAFETY: the blocks are disjoint, lie within the output, and keep to the product's limits.
            unsafe { product.multiply(grid.block(index), scratch) };
            finish.streams.then(end_streaming);
        });
        Ok(())
    }
}
