//! GEMMs by cuBLASLt, with descriptors and an algorithm kept for each shape.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use coc_core::device::CallScope;
use coc_core::{Gemm, Result, Stream};
use cudarc::cublaslt::sys::cublasLtMatmulAlgo_t;

use super::cublaslt::{Descriptors, GemmConfig, GemmKey, LtHandle, Scales, is_expressible};
use super::preload::GemmClass;
use crate::api::Blas;
use crate::gpu::Gpu;

/// A shape takes about half a kilobyte, of host memory only: a graph needs none of it.
const MAX_SHAPES: usize = 1 << 16;

pub(super) struct GemmCache {
    /// `None` where cuBLASLt has no algorithm.
    shapes: HashMap<GemmKey, Option<(Descriptors, cublasLtMatmulAlgo_t)>>,
    /// The most rows for which each class has its kernels loaded.
    preloaded: HashMap<GemmClass, usize>,
    lt: LtHandle,
}

impl GemmCache {
    pub(super) fn new(blas: &Arc<Blas>) -> Result<Self> {
        Ok(Self { shapes: HashMap::new(), preloaded: HashMap::new(), lt: LtHandle::new(blas)? })
    }

    /// Queues `gemm` and returns true, or returns false if cuBLASLt cannot express it or has no algorithm for it.
    ///
    /// # Safety
    ///
    /// The operands, the workspace of `config`'s size and the stream are valid until it has ended.
    pub(super) unsafe fn launch(
        &mut self,
        gemm: &Gemm,
        scales: Scales,
        config: GemmConfig,
        workspace: *mut u8,
        stream: Stream,
    ) -> Result<bool> {
        if !is_expressible(gemm) {
            return Ok(false);
        }
        if self.shapes.len() >= MAX_SHAPES {
            self.shapes.clear();
        }
        let slot = match self.shapes.entry(GemmKey::of(gemm, scales.scaling, config)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let descriptors = Descriptors::new(&self.lt.blas, entry.key())?;
                let chosen =
                    self.lt.suggest(&descriptors, entry.key(), (gemm, scales), config.algorithm + 1)?.last();
                if chosen.is_none() {
                    warn_of_fallback(gemm);
                }
                entry.insert(chosen.map(|algorithm| (descriptors, algorithm)))
            }
        };
        let Some((descriptors, algorithm)) = slot else { return Ok(false) };
        let workspace = (workspace, config.workspace_bytes);
        // SAFETY: the descriptors are those of these operands, which the caller keeps valid.
        if !unsafe { self.lt.launch(descriptors, algorithm, (gemm, scales), workspace, stream)? } {
            warn_of_fallback(gemm);
            *slot = None;
        }
        Ok(slot.is_some())
    }

    /// Loads the kernels of `class` at up to `rows` rows, for each algorithm that a tuner may pick. Returns the most
    /// rows, among those not seen before, for which cuBLASLt has none; else 0.
    pub(super) fn preload(
        &mut self,
        class: GemmClass,
        rows: usize,
        scope: &mut CallScope<Gpu>,
    ) -> Result<usize> {
        let done = self.preloaded.get(&class).copied().unwrap_or(0);
        if rows <= done {
            return Ok(0);
        }
        let refused = class.load_kernels(&self.lt, done, rows, scope)?;
        self.preloaded.insert(class, rows);
        Ok(refused)
    }
}

/// A refused GEMM with an epilogue or a batch is tried again without, which costs little and needs no warning.
fn warn_of_fallback(gemm: &Gemm) {
    if gemm.epilogue.is_none() && gemm.batch.count == 1 {
        let ((m, k, n), dtype) = (gemm.extents(), gemm.a.dtype);
        let slower = if dtype.float().is_ok() { "far slower" } else { "slower" };
        tracing::warn!("cuBLASLt refuses a {m}x{k}x{n} product of {dtype}; a {slower} kernel computes it");
    }
}
