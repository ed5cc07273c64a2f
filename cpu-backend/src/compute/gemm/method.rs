//! What the GEMM's methods share.

use coc_core::{Batch, Float, Gemm, Result, Sum, require};

use super::pack::Packing;
use crate::compute::block::Rect;
use crate::compute::combine::{Combine, Up};
use crate::compute::float_matrix::FloatMatrix;
use crate::compute::isa::Isa;
use crate::compute::scratch::ThreadScratch;
use crate::compute::simd::{Simd, element_size};

/// Added to the pitch of scratch rows, so that they fall into different cache sets.
pub const PAD: usize = 16;

/// Where methods that keep rows of sums keep a gate's second half.
pub const UP_SUMS: usize = ThreadScratch::SUMS_LEN / 2;

/// A way to compute one block of the output.
pub struct Method {
    /// The largest block that scratch holds.
    pub max_rows: usize,
    pub max_cols: usize,
    /// With a gate, where each column of a block has two sums.
    pub max_gated_cols: usize,
    /// Blocks start at multiples of these. If the order of addition depends on a block's rows,
    /// `row_unit` is `max_rows`, so that rows are never cut.
    pub row_unit: usize,
    pub col_unit: usize,
    /// The operands must be valid, and the block no larger than the limits above.
    pub multiply: unsafe fn(Isa, &BlockGemm, &mut ThreadScratch),
}

/// The GEMM for one block of one output, over all of K.
#[derive(Clone, Copy)]
pub struct BlockGemm {
    pub block: Rect,
    pub depth: usize,
    a: FloatMatrix,
    a_transposed: bool,
    pub b: FloatMatrix,
    pub b_transposed: bool,
    accumulate: bool,
    batch: Batch,
    /// It covers the whole output, and has no sums to read yet.
    epilogue: Combine,
}

impl BlockGemm {
    /// All of the batch's first output. Fails if an operand is no float.
    #[inline]
    pub fn new(gemm: &Gemm, streams: bool) -> Result<Self> {
        // Every field is named, so that a new one does not compile until it is handled here.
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
        let (a, b, (rows, depth, _)) = (FloatMatrix::new(a)?, FloatMatrix::new(b)?, gemm.extents());
        require!(
            a.dtype == b.dtype || (a.dtype == Float::F32 && !a_transposed),
            "a GEMM cannot round this {} input to {}",
            gemm.a.dtype,
            gemm.b.dtype
        )?;
        let epilogue = Combine { scale, ..Combine::new(&Sum::convert(out, epilogue, out))?.0 };
        let epilogue = epilogue.streaming_if(streams && !accumulate);
        let block = Rect { row: 0, rows, col: 0, cols: out.cols };
        Ok(Self { block, depth, a, a_transposed, b, b_transposed, accumulate, batch, epilogue })
    }

    /// `block` of the output that comes `index` later in the batch.
    #[inline]
    pub fn part(&self, index: usize, block: Rect) -> Self {
        let Batch { count: _, a_stride, b_stride, out_stride } = self.batch;
        let (a, b) = (self.a.offset(index * a_stride), self.b.offset(index * b_stride));
        let out = self.epilogue.out.offset(index * out_stride);
        Self { block, a, b, epilogue: Combine { out, ..self.epilogue }, ..*self }
    }

    /// The copy of the block's rows of `a`, for a range of K, to rows of scratch.
    #[inline]
    pub fn a_packing(&self, k: usize, depth: usize, to: *mut f32, pitch: usize) -> Packing {
        let transpose = self.a_transposed;
        let from = Rect { col: k, cols: depth, ..self.block }.transposed_if(transpose).of(self.a);
        Packing { from, precision: self.b.dtype, k_along_rows: !transpose, transpose, to, pitch }
    }

    /// The columns of the product that make one of the output: 2 with a gate, and else 1.
    #[inline]
    pub fn halves(&self) -> usize {
        1 + usize::from(self.epilogue.up.is_some())
    }

    /// Whether the block has all columns, so that a gate's halves adjoin in `b`.
    #[inline]
    pub fn has_all_cols(&self) -> bool {
        self.block.cols == self.epilogue.out.cols
    }

    /// Some of the block's columns in one `half` of `b`, for a range of K, as they are stored.
    #[inline]
    pub fn b(&self, half: usize, k: usize, depth: usize, col: usize, cols: usize) -> FloatMatrix {
        let col = half * self.epilogue.out.cols + col;
        let block = Rect { row: k, rows: depth, col: self.block.col + col, cols };
        block.transposed_if(self.b_transposed).of(self.b)
    }

    /// The step that turns the block's finished sums into its output. A gate's second half lies `up_sums` further on.
    #[inline]
    pub fn finish(&self, sums: *mut f32, pitch: usize, up_sums: usize) -> Combine {
        let part = self.epilogue.within(self.block);
        let first = FloatMatrix { ptr: sums.cast(), dtype: Float::F32, pitch, ..part.out };
        let addend = if self.accumulate { Some(part.out) } else { part.addend };
        Combine { first, addend, up: part.up.map(|up| Up { in_parts: up_sums, ..up }), ..part }
    }
}

/// How many bytes ahead to request `weight` when it is read row after row, unless gaps break that stream.
#[inline(always)]
pub fn stream_fetch_distance<S: Simd>(weight: &FloatMatrix) -> Option<usize> {
    const NEAR: usize = 512;
    const FAR: usize = 4096;
    let (packed, long_rows) = (weight.pitch == weight.cols, weight.row_bytes() >= FAR);
    // The longer distance measured faster only with AVX-512, on long rows of 16-bit elements.
    if S::LANES == 16 && element_size(weight.dtype) == 2 && packed && long_rows {
        return Some(FAR);
    }
    (packed || long_rows).then_some(NEAR)
}
