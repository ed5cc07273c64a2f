//! The GEMM: picks a method, and shares the output among threads.
//!
//! The order in which an element's products are added depends only on the method and on K. The method
//! depends only on the whole problem's extents and layout, so no cut of the output changes a bit.

#[cfg(target_arch = "x86_64")]
mod bf16_dot;
mod gemv_kn;
mod gemv_nk;
mod method;
mod pack;
mod packed_gemm;
mod register_tile;

use coc_core::{Gemm, Result};

use self::method::{BlockGemm, Method};
use super::block::{Cut, Grid, Rect};
use super::isa::Isa;
use super::pool::ThreadPool;

/// The multiplications that a thread must get before waking it pays.
const MULTIPLIES_PER_THREAD: usize = 1 << 20;
/// Reading a weight takes about as long as multiplying it with this many rows.
const ROWS_PER_READ: usize = 8;

pub unsafe fn run(isa: Isa, pool: &mut ThreadPool, gemm: &Gemm) -> Result<()> {
    let (whole, (m, k, n)) = (BlockGemm::new(gemm)?, gemm.extents());
    let method = match gemm.b_transposed {
        #[cfg(target_arch = "x86_64")]
        _ if bf16_dot::suits(isa, m, whole.b.dtype) => &bf16_dot::METHOD,
        true if gemv_nk::suits(isa, m, k) => &gemv_nk::METHOD,
        false if m <= gemv_kn::WIDE_METHOD.max_rows => &gemv_kn::WIDE_METHOD,
        false if gemv_kn::suits(isa, m) => &gemv_kn::METHOD,
        _ => &packed_gemm::METHOD,
    };
    let batch = gemm.batch.count;
    let work = (m.max(ROWS_PER_READ) * n).saturating_mul(k).saturating_mul(batch);
    let threads = pool.threads_for(work, MULTIPLIES_PER_THREAD);
    // This spares a small GEMM the divisions below.
    if threads == 1 && batch == 1 && m <= method.max_rows && n <= method.max_cols {
        // SAFETY: the whole output fits the method's scratch.
        unsafe { (method.multiply)(isa, &whole, pool.scratch()) };
        return Ok(());
    }
    let grid = grid(method, &whole, threads.div_ceil(batch));
    pool.for_each(threads, batch * grid.count(), |index, scratch| {
        let part = whole.part(index / grid.count(), grid.block(index % grid.count()));
        // SAFETY: the blocks are disjoint, lie within the output, and fit the method's scratch.
        unsafe { (method.multiply)(isa, &part, scratch) }
    });
    Ok(())
}

/// Cuts columns before rows, so that each thread reads its own part of the weight.
fn grid(method: &Method, whole: &BlockGemm, threads: usize) -> Grid {
    let Rect { rows: m, cols: n, .. } = whole.block;
    let max_cols = if whole.halves() > 1 { method.max_gated_cols } else { method.max_cols };
    let (mut row_count, mut col_count) = (m.div_ceil(method.max_rows), n.div_ceil(max_cols));
    if threads > 1 {
        let wanted = (row_count * col_count).next_multiple_of(threads);
        col_count = wanted.div_ceil(row_count).min(n.div_ceil(method.col_unit));
        row_count = wanted.div_ceil(col_count);
    }
    Grid { rows: Cut::new(m, row_count, method.row_unit), cols: Cut::new(n, col_count, method.col_unit) }
}
