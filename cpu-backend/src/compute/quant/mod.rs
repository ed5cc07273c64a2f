//! Products with quantised weights: picks how to multiply, and shares the output among threads.
//!
//! Every way multiplies the codes exactly as they are, less their zero points, and scales each group's sum. The order
//! of addition depends only on the whole problem's format and extents, so no cut of the output changes a bit.

#[cfg(target_arch = "x86_64")]
mod bf16_slab;
mod block_product;
mod decode;
mod input;
mod int_dot;
mod layout;
mod pass;
mod quantise;
mod slab;
mod tile;

use coc_core::quant::{Codes, InputCodes, QuantGemm};
use coc_core::{Result, Sum};

use self::block_product::{BlockProduct, Method};
use self::input::Input;
pub use self::int_dot::IntDot;
use self::layout::PackedWeight;
pub use self::layout::pack;
pub use self::quantise::QuantiseRows;
use super::block::Grid;
use super::combine::Combine;
use super::gemm::threads_for;
use super::isa::Isa;
use super::pool::ThreadPool;

/// From this many rows on, decoding the weight once into scratch costs less than decoding it for every four rows.
const MIN_F32_SLAB_ROWS: usize = 9;
#[cfg(target_arch = "x86_64")]
const MIN_BF16_SLAB_ROWS: usize = 5;

pub unsafe fn multiply(isa: Isa, int_dot: IntDot, pool: &mut ThreadPool, gemm: &QuantGemm) -> Result<()> {
    // Every field is named, so that a new one does not compile until it is handled here.
    let QuantGemm { a, given, weight, packing, first_col, dtype: _, out, epilogue } = *gemm;
    // SAFETY: `given` is valid.
    let input = unsafe { Input::new(a, given, &packing) }?;
    let input_codes = packing.format.input.map(|input| input.codes);
    let method = match (packing.format.codes, input_codes) {
        (Codes::Int8 | Codes::Int4, Some(InputCodes::Int8)) => Method::Integers(int_dot),
        #[cfg(target_arch = "x86_64")]
        _ if out.rows >= MIN_BF16_SLAB_ROWS
            && isa.has_fast_bf16_dot()
            && (input_codes.is_some() || a.dtype == coc_core::DType::BF16) =>
        {
            Method::Bf16Slabs
        }
        _ if out.rows >= MIN_F32_SLAB_ROWS => Method::F32Slabs,
        _ => Method::Decoding,
    };
    let finish = Combine::new(&Sum::convert(out, epilogue, out))?.0;
    let product = BlockProduct {
        isa,
        method,
        input,
        weight: PackedWeight::new(weight.ptr, &packing),
        first_col,
        finish,
    };
    let threads = threads_for(pool, gemm.extents(), 1);
    let grid = Grid::of_product(&out, product.largest_block(), product.block_unit(), threads);
    pool.for_each(threads, grid.count(), |index, scratch| {
        // SAFETY: the blocks are disjoint, lie within the output, and keep to the product's limits.
        unsafe { product.multiply(grid.block(index), scratch) }
    });
    Ok(())
}
