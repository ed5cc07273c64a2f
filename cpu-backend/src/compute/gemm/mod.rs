//! The GEMM: picks a method, and shares the output among threads.
//!
//! The order in which an element's products are added depends only on the method and on K. The method
//! depends only on the whole problem's extents and layout, so no cut of the output changes a bit.

#[cfg(target_arch = "x86_64")]
pub mod bf16_dot;
mod gemv_kn;
mod gemv_nk;
mod method;
mod pack;
mod packed_gemm;
pub mod register_tile;

use coc_core::{Gemm, Result};

use self::method::BlockGemm;
use super::block::Grid;
use super::isa::Isa;
use super::pool::ThreadPool;
use super::simd::end_streaming;

/// The multiplications that a thread must get before waking it pays.
const MULTIPLIES_PER_THREAD: usize = 1 << 20;
/// Reading a weight takes about as long as multiplying it with this many rows.
const ROWS_PER_READ: usize = 8;

pub unsafe fn run(isa: Isa, pool: &mut ThreadPool, gemm: &Gemm, streams: bool) -> Result<()> {
    // Narrower register tiles end within a cache line.
    let streams = streams && isa.lanes() == 16;
    let (whole, (m, k, n)) = (BlockGemm::new(gemm, streams)?, gemm.extents());
    let method = match gemm.b_transposed {
        #[cfg(target_arch = "x86_64")]
        _ if bf16_dot::suits(isa, m, whole.b.dtype) => &bf16_dot::METHOD,
        true if gemv_nk::suits(isa, m, k) => &gemv_nk::METHOD,
        false if m <= gemv_kn::WIDE_METHOD.max_rows => &gemv_kn::WIDE_METHOD,
        false if gemv_kn::suits(isa, m) => &gemv_kn::METHOD,
        _ => &packed_gemm::METHOD,
    };
    let batch = gemm.batch.count;
    let threads = threads_for(pool, (m, k, n), batch);
    // This spares a small GEMM the divisions below.
    if threads == 1 && batch == 1 && m <= method.max_rows && n <= method.max_cols {
        // SAFETY: the whole output fits the method's scratch.
        unsafe { (method.multiply)(isa, &whole, pool.scratch()) };
        streams.then(end_streaming);
        return Ok(());
    }
    let max_cols = if whole.halves() > 1 { method.max_gated_cols } else { method.max_cols };
    let grid = Grid::of_product(
        &gemm.out,
        [method.max_rows, max_cols],
        [method.row_unit, method.col_unit],
        threads.div_ceil(batch),
    );
    pool.for_each(threads, batch * grid.count(), |index, scratch| {
        let part = whole.part(index / grid.count(), grid.block(index % grid.count()));
        // SAFETY: the blocks are disjoint, lie within the output, and fit the method's scratch.
        unsafe { (method.multiply)(isa, &part, scratch) };
        streams.then(end_streaming);
    });
    Ok(())
}

/// The threads that are worth waking for `count` products of these extents.
#[inline]
pub fn threads_for(pool: &ThreadPool, (m, k, n): (usize, usize, usize), count: usize) -> usize {
    pool.threads_for(
        (m.max(ROWS_PER_READ) * n).saturating_mul(k).saturating_mul(count),
        MULTIPLIES_PER_THREAD,
    )
}
