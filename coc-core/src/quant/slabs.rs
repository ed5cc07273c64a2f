//! The general path of a device: widen a bounded slab of the weight to floats, multiply, and go on to the next.

use std::ops::Range;

use super::QuantGemm;
use crate::{DType, Epilogue, Gemm, Kernel, Matrix, Result};

/// Slabs start at multiples of this, which keeps their columns of the output aligned.
const COLUMN_GRAIN: usize = 64;
const ALIGNMENT: usize = 256;

/// How a product's output features are cut into slabs.
pub struct Slabs {
    gemm: QuantGemm,
    dtype: DType,
    /// The output's columns that one slab makes.
    out_cols: usize,
}

/// What a device does for a slab.
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
pub enum SlabStep {
    /// Writes the values of these output features to a packed matrix of `[features, K]`.
    Widen(Range<usize>, Matrix),
    /// A copy, or a float GEMM.
    Launch(Kernel),
}

impl Slabs {
    /// Slabs of `dtype` that take about `most_bytes`, or else have the fewest features.
    pub fn new(gemm: &QuantGemm, dtype: DType, most_bytes: usize) -> Self {
        let bytes_of_col = gemm.epilogue.result_cols(gemm.packing.k as usize * dtype.size());
        let most_cols = (most_bytes / bytes_of_col / COLUMN_GRAIN).max(1) * COLUMN_GRAIN;
        let even = gemm.out.cols.div_ceil(gemm.out.cols.div_ceil(most_cols));
        Self { gemm: *gemm, dtype, out_cols: even.next_multiple_of(COLUMN_GRAIN).min(gemm.out.cols) }
    }

    /// The memory that `run` needs. It does not depend on the rows.
    pub fn bytes(&self) -> usize {
        let gated_bias = self.gemm.epilogue.bias.filter(|_| self.gemm.epilogue.gated);
        self.weight_bytes() + gated_bias.map_or(0, |bias| 2 * self.out_cols * bias.dtype.size())
    }

    fn weight_bytes(&self) -> usize {
        let features = self.gemm.epilogue.result_cols(self.out_cols);
        (features * self.gemm.packing.k as usize * self.dtype.size()).next_multiple_of(ALIGNMENT)
    }

    /// Gives `step` the work of one stream that multiplies the floats `a` with each slab. `memory` is aligned to 256.
    pub fn run(
        &self,
        a: Matrix,
        memory: *mut u8,
        mut step: impl FnMut(SlabStep) -> Result<()>,
    ) -> Result<()> {
        let QuantGemm { out, epilogue, first_col, .. } = self.gemm;
        for start in (0..out.cols).step_by(self.out_cols) {
            let cols = self.out_cols.min(out.cols - start);
            let slab = Matrix::packed(memory, self.dtype, epilogue.result_cols(cols), a.cols);
            // A gate's two halves lie apart in the weight and the bias, and must adjoin for the GEMM.
            let bias = epilogue.bias.map(|bias| match epilogue.gated {
                true => Matrix::packed(memory.wrapping_add(self.weight_bytes()), bias.dtype, 1, slab.rows),
                false => bias.slice_cols(start..start + cols),
            });
            for half in 0..epilogue.result_cols(1) {
                let (from, to) = (half * out.cols + start, half * cols..(half + 1) * cols);
                step(SlabStep::Widen(
                    first_col + from..first_col + from + cols,
                    slab.slice_rows(to.clone()),
                ))?;
                if let Some((whole, joined)) = epilogue.bias.zip(bias).filter(|_| epilogue.gated) {
                    let (from, to) = (whole.slice_cols(from..from + cols), joined.slice_cols(to));
                    step(SlabStep::Launch(Kernel::Copy { from, to }))?;
                }
            }
            let product = Gemm::new(a, slab, true, out.slice_cols(start..start + cols));
            step(SlabStep::Launch(Kernel::Gemm(Gemm {
                epilogue: Epilogue { bias, ..epilogue },
                ..product
            })))?;
        }
        Ok(())
    }
}
