//! Any GEMM, from cuBLASLt's products and our own kernels before and after them.
//!
//! A stream's scratch holds cuBLASLt's workspace, then the rounded rows of an f32 input, and then the f32 results
//! that wait for their epilogue.

mod cache;
mod cublaslt;
mod preload;

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use coc_core::device::CallScope;
use coc_core::schedule::{Action, Schedule};
use coc_core::{DType, Epilogue, Gemm, Kernel, Matrix, Result, Strategy, Sum};
use parking_lot::Mutex;

use crate::api::Blas;
use crate::gpu::{DeviceProps, Gpu};
use crate::kernels::KernelModule;
use cache::GemmCache;
pub(crate) use cublaslt::ALGORITHMS;
use cublaslt::{GemmConfig, is_expressible};
use preload::GemmClass;

/// The most bytes of a rounded input, and of results that wait for their epilogue, at one time.
const STAGING_BYTES: usize = 64 << 20;

/// The multiprocessors that a GEMM leaves to NCCL's kernels when they run side by side.
const MULTIPROCESSORS_FOR_NCCL: u32 = 16;

/// The part of a matrix that lies in scratch at one time.
#[derive(Clone, Copy)]
struct Staging {
    dtype: DType,
    rows: usize,
    cols: usize,
}

impl Staging {
    fn new(dtype: DType, rows: usize, cols: usize) -> Self {
        let fitting = (STAGING_BYTES / (dtype.size() * cols.max(1))).max(1);
        // Whole tiles, so that no piece but the last ends in a partial one.
        Self { dtype, rows: rows.min(if fitting > 256 { fitting / 256 * 256 } else { fitting }), cols }
    }

    /// For `rows` rows of the input of `gemm`, if they must be rounded.
    fn of_input(gemm: &Gemm, rows: usize) -> Option<Self> {
        (gemm.a.dtype != gemm.b.dtype).then(|| Self::new(gemm.b.dtype, rows, gemm.a.cols))
    }

    /// For `rows` rows of the result of `gemm`. They stay in f32 until after the epilogue, and so are rounded once.
    fn of_result(gemm: &Gemm, rows: usize) -> Self {
        Self::new(DType::F32, rows, gemm.extents().2)
    }

    fn bytes(self) -> usize {
        (self.rows * self.cols * self.dtype.size()).next_multiple_of(Schedule::ALIGNMENT)
    }

    /// The pieces of a matrix with `rows` rows, and the place of each at `memory`.
    fn pieces(self, rows: usize, memory: *mut u8) -> impl Iterator<Item = (Range<usize>, Matrix)> {
        (0..rows).step_by(self.rows).map(move |start| {
            let piece = start..rows.min(start + self.rows);
            (piece.clone(), Matrix::packed(memory, self.dtype, piece.len(), self.cols))
        })
    }
}

/// The GEMMs of `schedule`, without addresses.
fn gemms_of(schedule: &Schedule) -> impl Iterator<Item = Gemm> {
    schedule.steps().iter().filter_map(|step| {
        let Action::Kernel(kernel) = step.action else { return None };
        let kernel =
            kernel.map(|region| Matrix::packed(ptr::null_mut(), region.dtype, region.rows, region.cols));
        if let Kernel::Gemm(gemm) = kernel { Some(gemm).filter(|gemm| gemm.a.cols > 0) } else { None }
    })
}

pub(crate) struct Gemms {
    cache: Mutex<GemmCache>,
    kernels: Arc<KernelModule>,
    multiprocessors: u32,
    blas_workspace_bytes: usize,
}

impl Gemms {
    pub(crate) fn new(props: &DeviceProps, blas: &Arc<Blas>, kernels: &Arc<KernelModule>) -> Result<Self> {
        Ok(Self {
            cache: Mutex::new(GemmCache::new(blas)?),
            kernels: kernels.clone(),
            multiprocessors: props.multiprocessors,
            // The size that NVIDIA recommends for each stream.
            blas_workspace_bytes: if props.architecture >= 90 { 32 << 20 } else { 4 << 20 },
        })
    }

    fn config(&self, algorithm: u32, is_overlapped: bool) -> GemmConfig {
        let all = self.multiprocessors;
        let multiprocessors = if is_overlapped { all - MULTIPROCESSORS_FOR_NCCL.min(all / 4) } else { 0 };
        GemmConfig { algorithm, multiprocessors, workspace_bytes: self.blas_workspace_bytes }
    }

    /// # Safety
    ///
    /// The operands must keep the kernel's rules, and be valid until the work has ended. The same holds for the
    /// three methods below.
    pub(crate) unsafe fn launch(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<()> {
        let (m, taken) = (gemm.out.rows, self.blas_workspace_bytes);
        let Some(staging) = Staging::of_input(gemm, m) else {
            // SAFETY: the operands are the caller's.
            return unsafe { self.multiply(gemm, taken, scope) };
        };
        let memory = scope.scratch(taken + staging.bytes())?.wrapping_add(taken);
        for (rows, a) in staging.pieces(m, memory) {
            let rounding = Sum::convert(gemm.a.slice_rows(rows.clone()), Epilogue::NONE, a);
            let piece = Gemm { a, out: gemm.out.slice_rows(rows), ..*gemm };
            // SAFETY: these are rows of the caller's valid operands. The staging is this stream's own, and the scope
            // keeps it even if the scratch grows.
            unsafe {
                self.kernels.sum(&rounding, scope.stream())?;
                self.multiply(&piece, taken + staging.bytes(), scope)?;
            }
        }
        Ok(())
    }

    /// A GEMM whose inputs have one dtype. The first `taken` bytes of the scratch are in use.
    unsafe fn multiply(&self, gemm: &Gemm, taken: usize, scope: &mut CallScope<Gpu>) -> Result<()> {
        // SAFETY: each branch works on the caller's valid operands, or on parts of them.
        unsafe {
            if self.try_blas(gemm, scope)? {
                Ok(())
            } else if gemm.batch.count > 1 {
                (0..gemm.batch.count).try_for_each(|index| self.multiply(&gemm.single(index), taken, scope))
            } else if gemm.epilogue.is_none() {
                self.kernels.gemm(gemm, scope.stream())
            } else {
                self.multiply_then_finish(gemm, taken, scope)
            }
        }
    }

    /// Whether cuBLASLt took the GEMM.
    unsafe fn try_blas(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<bool> {
        let config = self.config(scope.algorithm, scope.is_overlapped);
        let workspace = scope.scratch(config.workspace_bytes)?;
        // SAFETY: the operands are valid, and the scope keeps the scratch.
        unsafe { self.cache.lock().launch(gemm, config, workspace, scope.stream()) }
    }

    unsafe fn multiply_then_finish(
        &self,
        gemm: &Gemm,
        taken: usize,
        scope: &mut CallScope<Gpu>,
    ) -> Result<()> {
        let staging = Staging::of_result(gemm, gemm.out.rows);
        let (end, slice) = (
            taken + staging.bytes(),
            if gemm.a_transposed { Matrix::slice_cols } else { Matrix::slice_rows },
        );
        for (rows, out) in staging.pieces(gemm.out.rows, scope.scratch(end)?.wrapping_add(taken)) {
            let product = Gemm { a: slice(gemm.a, rows.clone()), out, epilogue: Epilogue::NONE, ..*gemm };
            let finish = Sum::convert(out, gemm.epilogue, gemm.out.slice_rows(rows));
            // SAFETY: these are rows of the caller's valid operands, and the staging is this stream's own.
            unsafe {
                self.multiply(&product, end, scope)?;
                self.kernels.sum(&finish, scope.stream())?;
            }
        }
        Ok(())
    }

    /// Gives the stream the scratch that `launch` needs for the GEMMs of `schedules`, at up to `rows` rows.
    pub(crate) fn reserve(
        &self,
        rows: usize,
        schedules: &[Schedule],
        scope: &mut CallScope<Gpu>,
    ) -> Result<()> {
        let staged_bytes = |gemm: Gemm| {
            let input = Staging::of_input(&gemm, rows);
            // cuBLASLt may refuse even a bias that it can express.
            let result = (!gemm.epilogue.is_none())
                .then(|| Staging::of_result(&gemm, input.map_or(rows, |input| input.rows)));
            input.into_iter().chain(result).map(Staging::bytes).sum()
        };
        let most = schedules.iter().flat_map(gemms_of).map(staged_bytes).max().unwrap_or(0);
        scope.scratch(self.blas_workspace_bytes + most).map(drop)
    }

    /// Loads the kernels that `launch` will use for the GEMMs of `schedules`, at any rows up to theirs.
    pub(crate) fn preload_kernels(&self, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        let mut cache = self.cache.lock();
        for schedule in schedules {
            let config = self.config(0, schedule.strategy() != Strategy::Unfused);
            for gemm in gemms_of(schedule) {
                let (Gemm { a, b, b_transposed, out, epilogue, .. }, (m, k, n)) = (gemm, gemm.extents());
                let (dtype, has_bias) = (b.dtype, epilogue.bias.is_some());
                let class = GemmClass { dtype, out_dtype: out.dtype, k, n, b_transposed, has_bias, config };
                let m = Staging::of_input(&gemm, m).map_or(m, |input| input.rows);
                let may_fuse = is_expressible(&Gemm { a: Matrix { dtype, ..a }, ..gemm });
                let unfused_rows = if may_fuse { cache.preload(class, m, scope)? } else { m };
                if !epilogue.is_none() {
                    let staged = GemmClass { out_dtype: DType::F32, has_bias: false, ..class };
                    cache.preload(staged, Staging::of_result(&gemm, unfused_rows).rows, scope)?;
                }
            }
        }
        Ok(())
    }
}
