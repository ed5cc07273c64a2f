//! The matrix product: picks a method, and shares the output among threads.
//!
//! The order in which an element's products are added depends only on the method and on K. The method
//! depends only on the whole problem's extents and layout, so no cut of the output changes a bit.

mod dots;
mod pack;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod register_tile;
mod strips;
mod tiles;

use coc_core::{DType, Gemm, Matrix, Sum};

use super::block::{Block, Cut, Grid};
use super::combine::Combine;
use super::isa::Isa;
use super::pool::Pool;
use super::scratch::Scratch;
use super::simd::Simd;

/// The multiplications that a thread must get before waking it pays.
const PRODUCTS_PER_THREAD: usize = 1 << 20;
/// Reading a weight takes about as long as multiplying it with this many rows.
const ROWS_PER_READ: usize = 8;
/// Added to the pitch of scratch rows, so that they fall into different cache sets.
const PAD: usize = 16;

/// How many bytes ahead to request `weight` when it is read row after row, unless gaps break that stream.
#[inline(always)]
fn stream_fetch_distance<S: Simd>(weight: &Matrix) -> Option<usize> {
    const NEAR: usize = 512;
    const FAR: usize = 4096;
    let (packed, long_rows) = (weight.pitch == weight.cols, weight.row_bytes() >= FAR);
    // Only here did further measure faster: with AVX-512, on long rows of 16 bits.
    if S::LANES == 16 && weight.dtype.size() == 2 && packed && long_rows {
        return Some(FAR);
    }
    (packed || long_rows).then_some(NEAR)
}

/// A way to compute one block of the output.
struct Method {
    /// The largest block that scratch holds.
    max_rows: usize,
    max_cols: usize,
    /// Blocks start at multiples of these. A method whose order of addition depends on a block's rows
    /// makes `row_unit` all of them.
    row_unit: usize,
    col_unit: usize,
    multiply: unsafe fn(Isa, &Product, &mut Scratch),
}

/// One block of the output, with all of K.
struct Product<'a> {
    /// A single product.
    matmul: &'a Gemm,
    block: Block,
    depth: usize,
}

pub unsafe fn run(isa: Isa, pool: &mut Pool, matmul: &Gemm) {
    let (m, k, n) = matmul.extents();
    let method = match matmul.b_transposed {
        #[cfg(target_arch = "x86_64")]
        _ if pairs::suits(isa, m, matmul.b.dtype) => &pairs::METHOD,
        true if dots::suits(isa, m, k) => &dots::METHOD,
        false if m <= strips::WIDE_METHOD.max_rows => &strips::WIDE_METHOD,
        false if strips::suits(isa, m) => &strips::METHOD,
        _ => &tiles::METHOD,
    };
    let batch = matmul.batch.count;
    let work = (m.max(ROWS_PER_READ) * n).saturating_mul(k).saturating_mul(batch);
    let threads = pool.threads_for(work, PRODUCTS_PER_THREAD);
    if threads == 1 && batch == 1 && m <= method.max_rows && n <= method.max_cols {
        // Spares a small product the divisions below.
        let product = Product { matmul, block: Block { row: 0, rows: m, col: 0, cols: n }, depth: k };
        // SAFETY: the whole output fits the method's scratch.
        return unsafe { (method.multiply)(isa, &product, pool.scratch()) };
    }
    let grid = grid(method, m, n, threads.div_ceil(batch));
    pool.for_each(threads, batch * grid.count(), |index, scratch| {
        let matmul = &matmul.single(index / grid.count());
        let product = Product { matmul, block: grid.block(index % grid.count()), depth: k };
        // SAFETY: the blocks are disjoint, lie within the output, and fit the method's scratch.
        unsafe { (method.multiply)(isa, &product, scratch) }
    });
}

/// Cuts columns before rows, so that each thread reads its own part of the weight.
fn grid(method: &Method, m: usize, n: usize, threads: usize) -> Grid {
    let (mut row_count, mut col_count) = (m.div_ceil(method.max_rows), n.div_ceil(method.max_cols));
    if threads > 1 {
        let wanted = (row_count * col_count).next_multiple_of(threads);
        col_count = wanted.div_ceil(row_count).min(n.div_ceil(method.col_unit));
        row_count = wanted.div_ceil(col_count);
    }
    Grid { rows: Cut::new(m, row_count, method.row_unit), cols: Cut::new(n, col_count, method.col_unit) }
}

impl Product<'_> {
    /// The block's rows of `a`, for a range of K, as they are stored.
    #[inline]
    fn a(&self, k: usize, depth: usize) -> Matrix {
        Block { col: k, cols: depth, ..self.block }.transposed_if(self.matmul.a_transposed).of(self.matmul.a)
    }

    /// Some of the block's columns of `b`, for a range of K, as they are stored.
    #[inline]
    fn b(&self, k: usize, depth: usize, col: usize, cols: usize) -> Matrix {
        let block = Block { row: k, rows: depth, col: self.block.col + col, cols };
        block.transposed_if(self.matmul.b_transposed).of(self.matmul.b)
    }

    /// The copy of `self.a(k, depth)` to rows of scratch.
    #[inline]
    fn a_packing(&self, k: usize, depth: usize, to: *mut f32, pitch: usize) -> pack::Packing {
        let transpose = self.matmul.a_transposed;
        pack::Packing { from: self.a(k, depth), k_along_rows: !transpose, transpose, to, pitch }
    }

    /// The step that turns the block's finished sums into its output.
    #[inline]
    fn finish(&self, sums: *mut f32, pitch: usize) -> Combine {
        let Gemm { out, scale, accumulate, epilogue, .. } = *self.matmul;
        let whole = Combine::new(&Sum::convert(out, epilogue, out));
        let part = whole.within(self.block);
        let first = Matrix { ptr: sums.cast(), dtype: DType::F32, pitch, ..part.out };
        Combine { first, scale, addend: if accumulate { Some(part.out) } else { part.addend }, ..part }
    }
}
