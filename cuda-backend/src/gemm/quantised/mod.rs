//! Products with a quantised weight. Their operands pass through the stream's staging, a bounded piece at a time.

mod path;
mod steps;

use std::ops::Range;
use std::ptr;

use coc_core::device::CallScope;
use coc_core::quant::QuantGemm;
use coc_core::{Error, Gemm, Matrix, Result};

use super::Gemms;
use super::cublaslt::Scales;
use crate::gpu::Gpu;
use path::Path;
pub(super) use path::Support;
use steps::{Step, for_each_step};

fn slice_rows(gemm: &QuantGemm, rows: Range<usize>) -> QuantGemm {
    QuantGemm { a: gemm.a.slice_rows(rows.clone()), out: gemm.out.slice_rows(rows), ..*gemm }
}

impl Gemms {
    /// # Safety
    ///
    /// The operands must keep the kernel's rules, and be valid until the work has ended. The same holds for the
    /// method below.
    pub(crate) unsafe fn launch_quantised(&self, gemm: &QuantGemm, scope: &mut CallScope<Gpu>) -> Result<()> {
        let mut rest = *gemm;
        'pieces: while rest.out.rows > 0 {
            for path in self.support.paths(&rest) {
                let rows = path.next_rows(&rest);
                // SAFETY: these are rows of the caller's valid operands.
                if rows > 0 && unsafe { self.try_path(path, &slice_rows(&rest, 0..rows), scope)? } {
                    rest = slice_rows(&rest, rows..rest.out.rows);
                    continue 'pieces;
                }
            }
            return Err(Error::backend("no path takes this quantised product"));
        }
        Ok(())
    }

    /// Returns false, with the output untouched, if cuBLASLt refuses the codes.
    unsafe fn try_path(&self, path: Path, gemm: &QuantGemm, scope: &mut CallScope<Gpu>) -> Result<bool> {
        let memory = scope.staging(for_each_step(path, gemm, ptr::null_mut(), |_| Ok(()))?)?;
        let (kernels, stream, mut is_taken) = (&self.quant_kernels, scope.stream(), true);
        // SAFETY: each step works on the caller's valid operands and on the staging, which is this stream's own.
        for_each_step(path, gemm, memory, |step| unsafe {
            match step {
                _ if !is_taken => Ok(()),
                Step::Rows(quantise, unpacked) => kernels.rows(&quantise, unpacked, stream),
                Step::Widen(features, to) => kernels.widen(gemm, features, to, stream),
                Step::Copy { from, to } => self.kernels.copy(from, to, stream),
                Step::Floats(product) => self.launch(&product, scope),
                Step::Codes(product, scales) => {
                    self.try_blas(&product, scales, scope).map(|took| is_taken = took)
                }
                Step::Dequantise(step) => kernels.dequantise(gemm, &step, stream),
                Step::FewRows { input, row_scales } => kernels.few_rows(gemm, input, row_scales, stream),
            }
        })?;
        Ok(is_taken)
    }

    /// Adds the largest products that `gemm` may need of cuBLASLt at up to `rows` rows, and returns the most staging.
    pub(super) fn outline_quantised(
        &self,
        gemm: &QuantGemm,
        rows: usize,
        products: &mut Vec<(Gemm, Scales)>,
    ) -> Result<usize> {
        let mut staging = 0;
        for path in self.support.paths(gemm) {
            let most = rows.min(path.most_rows(gemm));
            let [a, out] = [gemm.a, gemm.out].map(|matrix| Matrix { rows: most, ..matrix });
            let bytes = for_each_step(path, &QuantGemm { a, out, ..*gemm }, ptr::null_mut(), |step| {
                if let Step::Codes(product, scales) = step {
                    products.push((product, scales));
                } else if let Step::Floats(product) = step {
                    products.push((product, Scales::NONE));
                }
                Ok(())
            })?;
            staging = staging.max(bytes);
            if path == Path::FewRows && most == rows {
                break;
            }
        }
        Ok(staging)
    }
}
