//! Loads the kernels that cuBLASLt will pick for a linear, at any number of rows.
//!
//! CUDA loads a kernel on its first launch, which can wait for all work on the GPU. So each algorithm that the
//! heuristic suggests is launched once, on a small GEMM in the call's workspace.

use std::collections::HashSet;
use std::ptr;

use coc_core::device::CallScope;
use coc_core::{Batch, DType, Epilogue, Gemm, Matrix, Result};
use cudarc::cublaslt::sys::cublasLtMatmulAlgo_t;
use cudarc::cublaslt::sys::cublasLtMatmulAlgoConfigAttributes_t::*;

use super::cublaslt::{ALGORITHMS, Descriptors, GemmConfig, GemmKey, LtHandle, Scales, Scaling};
use crate::api::{Blas, call};
use crate::gpu::Gpu;

const ALIGNMENT: usize = 256;
/// A longer extent is cut to about this for the launch.
const LAUNCHED_EXTENT: usize = 1024;
/// And a larger batch to this.
const LAUNCHED_BATCH: usize = 2;

/// The GEMMs of aligned operands that differ only in their number of rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GemmClass {
    dtype: DType,
    out_dtype: DType,
    k: usize,
    n: usize,
    /// The elements between the rows of `a`, and of `out`, as far as their alignment goes.
    gaps: [usize; 2],
    b_transposed: bool,
    /// The GEMMs of a batch, which share `b`.
    batch_count: usize,
    has_bias: bool,
    scaling: Scaling,
    config: GemmConfig,
}

/// A small extent that is as aligned as `extent`, so that the same kernel serves it.
fn shortened(extent: usize) -> usize {
    extent.min(LAUNCHED_EXTENT + extent % ALIGNMENT)
}

/// Every count up to 512, and from there steps of under half a percent, which are finer than any kernel's range.
fn sampled_rows(after: usize, most: usize) -> impl Iterator<Item = usize> {
    let next = move |&rows: &usize| (rows < most).then(|| most.min(rows + (rows / 256).max(1)));
    std::iter::successors(next(&after), next)
}

impl GemmClass {
    pub(super) fn of(gemm: &Gemm, scaling: Scaling, config: GemmConfig) -> Self {
        let (Gemm { a, b, b_transposed, out, epilogue, batch, .. }, (_, k, n)) = (*gemm, gemm.extents());
        let (gaps, has_bias) = ([a, out].map(|it| (it.pitch - it.cols) % ALIGNMENT), epilogue.bias.is_some());
        Self {
            dtype: b.dtype,
            out_dtype: out.dtype,
            k,
            n,
            gaps,
            b_transposed,
            batch_count: batch.count,
            has_bias,
            scaling,
            config,
        }
    }

    /// The same products in f32, before their epilogue.
    pub(super) fn staged(self) -> Self {
        Self { out_dtype: DType::F32, has_bias: false, gaps: [self.gaps[0], 0], ..self }
    }

    /// The bytes of the inputs, which share their memory with the bias and the scales, and of the output, for any
    /// launch of up to `rows` rows.
    fn launch_bytes(&self, rows: usize) -> (usize, usize) {
        let (m, k, n) = (rows.min(LAUNCHED_EXTENT + ALIGNMENT), shortened(self.k), shortened(self.n));
        let m = m * self.batch_count.min(LAUNCHED_BATCH);
        let matrix_bytes = m.max(n) * (k + self.gaps[0]) * self.dtype.size();
        let row_bytes = (n + self.gaps[1]) * self.out_dtype.size();
        // The bias is like a row of the output.
        (matrix_bytes.max(row_bytes).next_multiple_of(ALIGNMENT), m * row_bytes)
    }

    fn at(&self, (m, k, n): (usize, usize, usize), count: usize, inputs: *mut u8, output: *mut u8) -> Gemm {
        let input = |rows, cols| Matrix::packed(inputs, self.dtype, rows, cols);
        let a = Matrix { pitch: k + self.gaps[0], ..input(m, k) };
        let b = if self.b_transposed { input(n, k) } else { input(k, n) };
        let out = Matrix { pitch: n + self.gaps[1], ..Matrix::packed(output, self.out_dtype, m, n) };
        let bias = self.has_bias.then(|| Matrix::packed(inputs, self.out_dtype, 1, n));
        let batch = Batch { count, a_stride: m * a.pitch, b_stride: 0, out_stride: m * out.pitch };
        Gemm {
            epilogue: Epilogue { bias, ..Epilogue::NONE },
            batch,
            ..Gemm::new(a, b, self.b_transposed, out)
        }
    }

    /// Loads the kernels for more than `done` and up to `rows` rows. Returns the most rows that have none, or 0.
    pub(super) fn load_kernels(
        &self,
        lt: &LtHandle,
        done: usize,
        rows: usize,
        scope: &mut CallScope<Gpu>,
    ) -> Result<usize> {
        let (config, (input_bytes, output_bytes)) = (self.config, self.launch_bytes(rows));
        let workspace = (scope.scratch(config.workspace_bytes)?, config.workspace_bytes);
        let (inputs, stream) = (scope.workspace(input_bytes + output_bytes)?, scope.stream());
        let scales = Scales { scaling: self.scaling, of_a: inputs, of_b: inputs };
        let describe = |extents, count| {
            let gemm = self.at(extents, count, inputs, inputs.wrapping_add(input_bytes));
            let key = GemmKey::of(&gemm, self.scaling, config);
            Descriptors::new(&lt.blas, &key).map(|descriptors| (gemm, key, descriptors))
        };
        let (mut loaded, mut refused) = (HashSet::new(), 0);
        for m in sampled_rows(done, rows).map(|m| self.scaling.whole_rows(m)).filter(|&m| m > 0) {
            // The heuristic reads no operand, so this GEMM need not fit that memory.
            let (gemm, key, descriptors) = describe((m, self.k, self.n), self.batch_count)?;
            let mut suggested = lt.suggest(&descriptors, &key, (&gemm, scales), ALGORITHMS)?.peekable();
            if suggested.peek().is_none() {
                refused = m;
            }
            for algorithm in suggested {
                let kernel = kernel_of(&lt.blas, &algorithm)?;
                if loaded.contains(&kernel) {
                    continue;
                }
                let (small, _, descriptors) = describe(
                    [m, self.k, self.n].map(shortened).into(),
                    self.batch_count.min(LAUNCHED_BATCH),
                )?;
                // SAFETY: the scope keeps both areas and the stream until the work has ended, and their contents
                // do not matter.
                if unsafe { lt.launch(&descriptors, &algorithm, (&small, scales), workspace, stream)? } {
                    loaded.insert(kernel);
                }
            }
        }
        Ok(refused)
    }
}

/// The attributes that tell one kernel from another.
fn kernel_of(blas: &Blas, algorithm: &cublasLtMatmulAlgo_t) -> Result<[u32; 8]> {
    let attributes = [
        (CUBLASLT_ALGO_CONFIG_ID, 4),
        (CUBLASLT_ALGO_CONFIG_TILE_ID, 4),
        (CUBLASLT_ALGO_CONFIG_STAGES_ID, 4),
        (CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4),
        (CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4),
        (CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4),
        (CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2),
        (CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2),
    ];
    let mut values = [0; 8];
    for ((attribute, bytes), value) in attributes.into_iter().zip(&mut values) {
        let value = ptr::from_mut(value).cast();
        // SAFETY: it writes at most `bytes` of the value's four, and their number.
        unsafe {
            call!(blas, cublasLtMatmulAlgoConfigGetAttribute(algorithm, attribute, value, bytes, &mut 0))?
        };
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::sampled_rows;

    #[test]
    fn rows_are_sampled_closely_up_to_the_last_and_boundedly_for_any_count() {
        assert_eq!(Vec::from_iter(sampled_rows(2, 5)), [3, 4, 5]);
        let rows = Vec::from_iter(sampled_rows(0, 1 << 31));
        assert!(rows.len() < 5000 && rows[511] == 512 && rows.last() == Some(&(1 << 31)), "{}", rows.len());
    }
}
