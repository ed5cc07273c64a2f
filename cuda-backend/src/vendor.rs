//! One rank's kernels and collectives, as the device layer asks for them.

use std::convert::Infallible;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use coc_core::device::{CallScope, Vendor};
use coc_core::schedule::{Action, BackendCaps, Buffers, Schedule};
use coc_core::{
    Activation, Collective, DType, Epilogue, Error, Gemm, Group, Kernel, Link, Matrix, Operands, Problem,
    Result, Strategy, Stream, StreamRole, Sum,
};
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;
use parking_lot::Mutex;

use crate::api::{Blas, Nccl, call};
use crate::capabilities::CommonCapabilities;
use crate::communicators::Communicators;
use crate::gemm::{ALGORITHMS, GemmCache, GemmClass, GemmConfig};
use crate::gpu::{Gpu, per_thread_stream};
use crate::kernels::KernelModule;

/// The most f32 results that wait for their epilogue at one time.
const STAGING_BYTES: usize = 64 << 20;

/// The multiprocessors that a GEMM leaves to NCCL's kernels when they run side by side.
const MULTIPROCESSORS_FOR_NCCL: u32 = 16;

/// What the ranks of all domains on one GPU can share.
#[derive(Clone)]
pub(crate) struct CudaHandles {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) blas: Arc<Blas>,
    pub(crate) kernels: Arc<KernelModule>,
    /// Absent in a domain of one rank.
    pub(crate) nccl: Option<Arc<Nccl>>,
}

pub(crate) struct Cuda {
    communicators: Option<Communicators>,
    gemms: Mutex<GemmCache>,
    replay_word: MappedWord,
    caps: BackendCaps,
    common: CommonCapabilities,
    handles: CudaHandles,
}

/// The rows of an `[m, n]` result that are staged at one time.
fn staged_rows(m: usize, n: usize) -> usize {
    let fitting = (STAGING_BYTES / (4 * n.max(1))).max(1);
    // Whole tiles, so that no piece but the last ends in a partial one.
    m.min(if fitting > 256 { fitting / 256 * 256 } else { fitting })
}

impl Cuda {
    /// Collective.
    pub(crate) fn join(
        handles: CudaHandles,
        common: CommonCapabilities,
        link: &Arc<dyn Link>,
    ) -> Result<Self> {
        let nccl = handles.nccl.as_ref().filter(|_| link.size() > 1);
        Ok(Self {
            communicators: nccl.map(|nccl| Communicators::join(nccl, &handles.gpu, link)).transpose()?,
            gemms: Mutex::new(GemmCache::new(&handles.blas)?),
            replay_word: MappedWord::new(&handles.gpu)?,
            caps: common.caps(link.on_one_host()),
            common,
            handles,
        })
    }

    fn communicators(&self) -> Result<&Communicators> {
        self.communicators.as_ref().ok_or_else(|| Error::backend("a domain of one rank has no communicator"))
    }

    /// The size that NVIDIA recommends for each stream's cuBLASLt workspace.
    fn blas_workspace_bytes(&self) -> usize {
        if self.handles.gpu.props.architecture >= 90 { 32 << 20 } else { 4 << 20 }
    }

    fn gemm_config(&self, algorithm: u32, is_overlapped: bool) -> GemmConfig {
        let all = self.handles.gpu.props.multiprocessors;
        let multiprocessors = if is_overlapped { all - MULTIPROCESSORS_FOR_NCCL.min(all / 4) } else { 0 };
        GemmConfig { algorithm, multiprocessors, workspace_bytes: self.blas_workspace_bytes() }
    }

    /// Whether cuBLASLt took the GEMM. Its workspace is the start of the stream's scratch.
    ///
    /// # Safety
    ///
    /// The operands must be valid until the work has ended, here and in the two methods below.
    unsafe fn try_blas(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<bool> {
        let config = self.gemm_config(scope.algorithm, scope.is_overlapped);
        let workspace = scope.scratch(config.workspace_bytes)?;
        // SAFETY: the operands are valid, the epilogue is one that cuBLASLt takes, and the scope keeps the scratch.
        unsafe { self.gemms.lock().launch(gemm, config, workspace, scope.stream()) }
    }

    unsafe fn gemm(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<()> {
        let Gemm { a, out, epilogue, batch, .. } = *gemm;
        // Every part is named, so that a new one cannot reach cuBLASLt and be ignored there.
        let Epilogue { bias, activation, gated: _ } = epilogue;
        let bias_suits = |bias: Matrix| bias.dtype == out.dtype && a.dtype == out.dtype && batch.count == 1;
        // cuBLASLt's own activations promise nothing about NaN, and its GELU is approximate.
        let fusable = activation == Activation::None && bias.is_none_or(bias_suits);
        // SAFETY: each branch works on the caller's valid operands, or on parts of them.
        unsafe {
            if fusable && self.try_blas(gemm, scope)? {
                Ok(())
            } else if batch.count > 1 {
                (0..batch.count).try_for_each(|index| self.gemm(&gemm.single(index), scope))
            } else if epilogue.is_none() {
                self.handles.kernels.gemm(gemm, scope.stream())
            } else {
                self.gemm_then_epilogue(gemm, scope)
            }
        }
    }

    /// The result stays in f32 until after the epilogue, so that it is rounded once.
    unsafe fn gemm_then_epilogue(&self, gemm: &Gemm, scope: &mut CallScope<Gpu>) -> Result<()> {
        let (m, _, n) = gemm.extents();
        let (piece, skipped) = (staged_rows(m, n), self.blas_workspace_bytes());
        let staging = scope.scratch(skipped + 4 * piece * n)?.wrapping_add(skipped);
        for rows in (0..m).step_by(piece).map(|start| start..m.min(start + piece)) {
            let staged = Matrix::packed(staging, DType::F32, rows.len(), n);
            let slice = if gemm.a_transposed { Matrix::slice_cols } else { Matrix::slice_rows };
            let a = slice(gemm.a, rows.clone());
            let finish = Sum::convert(staged, gemm.epilogue, gemm.out.slice_rows(rows));
            // SAFETY: these are rows of the caller's valid operands, and the staging is this stream's own.
            unsafe {
                self.gemm(&Gemm { a, out: staged, epilogue: Epilogue::NONE, ..*gemm }, scope)?;
                self.handles.kernels.sum(&finish, scope.stream())?;
            }
        }
        Ok(())
    }

    /// Loads the kernels that `gemm` will launch for the GEMMs of `schedules`, at any rows up to theirs.
    fn preload_kernels(&self, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        let mut gemms = self.gemms.lock();
        for schedule in schedules {
            let config = self.gemm_config(0, schedule.strategy() != Strategy::Unfused);
            for step in schedule.steps() {
                let Action::Kernel(Kernel::Gemm(gemm)) = step.action else { continue };
                let Gemm { a, out, b_transposed, epilogue, .. } = gemm;
                let (m, k, n, has_bias) = (out.rows, a.cols, out.cols, epilogue.bias.is_some());
                let class =
                    GemmClass { dtype: a.dtype, out_dtype: out.dtype, k, n, b_transposed, has_bias, config };
                if k == 0 {
                    continue;
                }
                let may_fuse = epilogue.activation == Activation::None;
                let unfused_rows = if may_fuse { gemms.preload(class, m, scope)? } else { m };
                if !epilogue.is_none() {
                    let staged = GemmClass { out_dtype: DType::F32, has_bias: false, ..class };
                    gemms.preload(staged, staged_rows(unfused_rows, n), scope)?;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: cuBLASLt, NCCL and our kernels get only the operands and the scope's memory, on the given stream.
unsafe impl Vendor for Cuda {
    type Runtime = Gpu;
    type Fused = Infallible;

    fn caps(&self) -> BackendCaps {
        self.caps
    }

    fn check_supported(&self, problem: &Problem) -> Result<()> {
        problem.refuse_pending()
    }

    fn algorithms(&self) -> u32 {
        ALGORITHMS
    }

    unsafe fn run_fused(&self, plan: &Infallible, _: &Operands, _: &mut CallScope<Gpu>) -> Result<()> {
        match *plan {}
    }

    fn reserve(&self, problem: &Problem, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        if problem.op().has_matmul() && scope.stream_role() != StreamRole::Comm {
            let (m, _, n) = problem.extents();
            // Where partials are summed, the sum applies the epilogue.
            let is_summed = problem.op().sums() && problem.place().size > 1;
            let has_epilogue = !(is_summed || problem.epilogue(0..n, |_, _, _| ()).is_none());
            let staging_bytes = if has_epilogue { 4 * staged_rows(m, n) * n } else { 0 };
            scope.scratch(self.blas_workspace_bytes() + staging_bytes)?;
        }
        if scope.stream_role() != StreamRole::Main {
            return Ok(());
        }
        self.preload_kernels(schedules, scope)?;
        let Some(communicators) = self.communicators.as_ref().filter(|_| !problem.op().is_local()) else {
            return Ok(());
        };
        let stream = scope.stream();
        // SAFETY: the scope keeps its workspace and stream until the work has ended.
        unsafe { communicators.warm_up(schedules, |bytes| scope.workspace(bytes), stream) }
    }

    unsafe fn launch(&self, kernel: &Kernel, scope: &mut CallScope<Gpu>) -> Result<()> {
        let kernels = &self.handles.kernels;
        // SAFETY: the caller keeps the kernel's rules and its operands, and the scope keeps the stream.
        unsafe {
            match kernel {
                Kernel::Gemm(gemm) => self.gemm(gemm, scope),
                Kernel::Sum(sum) => kernels.sum(sum, scope.stream()),
                Kernel::Softmax(softmax) => kernels.softmax(softmax, scope.stream()),
                Kernel::Copy { from, to } => kernels.copy(*from, *to, scope.stream()),
            }
        }
    }

    fn can_communicate_on(&self, stream: Stream) -> bool {
        // A call that may connect is made on a helper thread, where this handle names another stream.
        stream != per_thread_stream()
    }

    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        // SAFETY: the caller keeps the regions and the stream valid until the work has ended.
        unsafe { self.communicators()?.run(collective, buffers, stream) }
    }

    fn replay_word(&self) -> Option<&AtomicU32> {
        // SAFETY: the word is initialised, and lives as long as this.
        Some(unsafe { self.replay_word.word.as_ref() })
    }

    unsafe fn signal(&self, value: u32, stream: Stream) -> Result<()> {
        // SAFETY: the word is mapped, and graphs must not outlive the context.
        unsafe { self.handles.kernels.signal(self.replay_word.word.as_ptr().cast(), value, stream) }
    }

    fn connect(&self, group: Group) -> Result<()> {
        self.communicators()?.connect(group)
    }

    fn split(&self, link: &Arc<dyn Link>) -> Result<Self> {
        Self::join(self.handles.clone(), self.common, link)
    }

    fn health(&self) -> Result<()> {
        self.communicators.as_ref().map_or(Ok(()), Communicators::health)
    }

    fn is_in_call(&self) -> bool {
        self.communicators.as_ref().is_some_and(Communicators::is_in_call)
    }

    fn abort(&self) {
        if let Some(communicators) = &self.communicators {
            communicators.abort();
        }
    }
}

/// A word of host memory that the GPU can write, at the same address.
struct MappedWord {
    gpu: Arc<Gpu>,
    word: NonNull<AtomicU32>,
}

// SAFETY: it owns an atomic.
unsafe impl Send for MappedWord {}
// SAFETY: shared access is only to the atomic.
unsafe impl Sync for MappedWord {}

impl MappedWord {
    fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: it writes one address.
        unsafe { call!(gpu.driver, cuMemHostAlloc(&mut memory, 4, CU_MEMHOSTALLOC_DEVICEMAP))? };
        let word =
            NonNull::new(memory.cast()).ok_or_else(|| Error::backend("cuMemHostAlloc gave no memory"))?;
        // SAFETY: the memory is new, and page-aligned.
        unsafe { word.write(AtomicU32::new(0)) };
        Ok(Self { gpu: gpu.clone(), word })
    }
}

impl Drop for MappedWord {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and is dropped only when no work is left.
        unsafe { (self.gpu.driver.cuMemFreeHost)(self.word.as_ptr().cast()) };
    }
}
