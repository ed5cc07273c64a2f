//! One rank's kernels and collectives, as the shared queue asks for them.

use std::convert::Infallible;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use coc_core::device::{CallScope, Vendor, lock};
use coc_core::schedule::{Action, BackendCaps, Buffers, Schedule};
use coc_core::{
    Activation, Collective, DType, Epilogue, Error, Gemm, Group, Kernel, Link, Matrix, Op, Operands, Problem,
    Result, Strategy, Stream, StreamRole, Sum,
};
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;

use crate::api::{Blas, Nccl, call};
use crate::communicators::Communicators;
use crate::gpu::{Gpu, per_thread_stream};
use crate::join::Census;
use crate::kernels::Kernels;
use crate::products::{ALGORITHMS, GemmClass, Products, Tuning};

/// The most f32 results that wait for their epilogue at one time.
const STAGING_BYTES: usize = 64 << 20;

/// The multiprocessors that a matmul leaves to NCCL's kernels when they run side by side.
const MULTIPROCESSORS_FOR_NCCL: u32 = 16;

/// What the ranks of all domains on one GPU can share.
#[derive(Clone)]
pub(crate) struct Toolkit {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) blas: Arc<Blas>,
    pub(crate) kernels: Arc<Kernels>,
    /// Absent in a domain of one rank.
    pub(crate) nccl: Option<Arc<Nccl>>,
}

pub(crate) struct Cuda {
    communicators: Option<Communicators>,
    products: Mutex<Products>,
    replay_word: MappedWord,
    profile: BackendCaps,
    census: Census,
    toolkit: Toolkit,
}

/// The rows of an `[m, n]` product that are staged at one time.
fn staged_rows(m: usize, n: usize) -> usize {
    let fitting = (STAGING_BYTES / (4 * n.max(1))).max(1);
    // Whole tiles, so that no piece but the last ends in a partial one.
    m.min(if fitting > 256 { fitting / 256 * 256 } else { fitting })
}

impl Cuda {
    /// Collective.
    pub(crate) fn join(toolkit: Toolkit, census: Census, link: &Arc<dyn Link>) -> Result<Self> {
        let nccl = toolkit.nccl.as_ref().filter(|_| link.size() > 1);
        Ok(Self {
            communicators: nccl.map(|nccl| Communicators::join(nccl, &toolkit.gpu, link)).transpose()?,
            products: Mutex::new(Products::new(&toolkit.blas)?),
            replay_word: MappedWord::new(&toolkit.gpu)?,
            profile: census.profile(link.on_one_host()),
            census,
            toolkit,
        })
    }

    fn communicators(&self) -> Result<&Communicators> {
        self.communicators.as_ref().ok_or_else(|| Error::backend("a domain of one rank has no communicator"))
    }

    /// What NVIDIA recommends for each stream.
    fn blas_workspace_bytes(&self) -> usize {
        if self.toolkit.gpu.card.architecture >= 90 { 32 << 20 } else { 4 << 20 }
    }

    fn tuning(&self, algorithm: u32, is_overlapped: bool) -> Tuning {
        let all = self.toolkit.gpu.card.multiprocessors;
        let multiprocessors = if is_overlapped { all - MULTIPROCESSORS_FOR_NCCL.min(all / 4) } else { 0 };
        Tuning { algorithm, multiprocessors, workspace_bytes: self.blas_workspace_bytes() }
    }

    /// Whether cuBLASLt took the product. Its workspace is the start of the lane's scratch.
    unsafe fn try_blas(&self, matmul: &Gemm, queue: &mut CallScope<Gpu>) -> Result<bool> {
        let tuning = self.tuning(queue.algorithm(), queue.is_overlapped());
        let workspace = queue.scratch(tuning.workspace_bytes)?;
        // SAFETY: the caller's promise, here and in the two below: that of `launch`.
        unsafe { lock(&self.products).launch(matmul, tuning, workspace, queue.stream()) }
    }

    unsafe fn matmul(&self, matmul: &Gemm, queue: &mut CallScope<Gpu>) -> Result<()> {
        let Gemm { a, out, epilogue, batch, .. } = *matmul;
        // cuBLASLt's own activations promise nothing about NaN, and its GELU is approximate.
        let fusable = epilogue.activation == Activation::None
            && epilogue
                .bias
                .is_none_or(|bias| bias.dtype == out.dtype && a.dtype == out.dtype && batch.count == 1);
        // SAFETY: the caller's promise.
        unsafe {
            if fusable && self.try_blas(matmul, queue)? {
                Ok(())
            } else if batch.count > 1 {
                (0..batch.count).try_for_each(|index| self.matmul(&matmul.single(index), queue))
            } else if epilogue.is_none() {
                self.toolkit.kernels.matmul(matmul, queue.stream())
            } else {
                self.matmul_then_epilogue(matmul, queue)
            }
        }
    }

    /// The product stays in f32 until after the epilogue, so that it is rounded once.
    unsafe fn matmul_then_epilogue(&self, matmul: &Gemm, queue: &mut CallScope<Gpu>) -> Result<()> {
        let (m, _, n) = matmul.extents();
        let (piece, skipped) = (staged_rows(m, n), self.blas_workspace_bytes());
        let staging = queue.scratch(skipped + 4 * piece * n)?.wrapping_add(skipped);
        for rows in (0..m).step_by(piece).map(|start| start..m.min(start + piece)) {
            let staged = Matrix::packed(staging, DType::F32, rows.len(), n);
            let a = if matmul.a_transposed {
                matmul.a.slice_cols(rows.clone())
            } else {
                matmul.a.slice_rows(rows.clone())
            };
            let finish = Sum::convert(staged, matmul.epilogue, matmul.out.slice_rows(rows));
            // SAFETY: the caller's promise, and the staging is this lane's own.
            unsafe {
                self.matmul(&Gemm { a, out: staged, epilogue: Epilogue::NONE, ..*matmul }, queue)?;
                self.toolkit.kernels.sum(&finish, queue.stream())?;
            }
        }
        Ok(())
    }

    /// Loads the kernels that `matmul` will launch for the products of `schedules`, at any rows up to theirs.
    fn preload_kernels(&self, schedules: &[Schedule], queue: &mut CallScope<Gpu>) -> Result<()> {
        let mut products = lock(&self.products);
        let mut preload = |gemm, rows| products.preload(gemm, rows, queue);
        for schedule in schedules {
            let tuning = self.tuning(0, schedule.strategy() != Strategy::Unfused);
            for step in schedule.steps() {
                let Action::Kernel(Kernel::Gemm(matmul)) = step.action else { continue };
                let Gemm { a, out, b_transposed, epilogue, .. } = matmul;
                let (m, k, n, has_bias) = (out.rows, a.cols, out.cols, epilogue.bias.is_some());
                let gemm =
                    GemmClass { dtype: a.dtype, out_dtype: out.dtype, k, n, b_transposed, has_bias, tuning };
                let unfused_rows = match epilogue.activation {
                    _ if k == 0 => 0,
                    Activation::None => preload(gemm, m)?,
                    _ => m,
                };
                if !epilogue.is_none() {
                    preload(
                        GemmClass { out_dtype: DType::F32, has_bias: false, ..gemm },
                        staged_rows(unfused_rows, n),
                    )?;
                }
            }
        }
        Ok(())
    }
}

impl Vendor for Cuda {
    type Runtime = Gpu;
    type Fused = Infallible;

    fn profile(&self) -> BackendCaps {
        self.profile
    }

    fn algorithms(&self) -> u32 {
        ALGORITHMS
    }

    unsafe fn run_fused(&self, plan: &Infallible, _: &Operands, _: &mut CallScope<Gpu>) -> Result<()> {
        match *plan {}
    }

    fn reserve(&self, problem: &Problem, schedules: &[Schedule], queue: &mut CallScope<Gpu>) -> Result<()> {
        if problem.op().has_matmul() && queue.lane() != StreamRole::Comm {
            let (m, _, n) = problem.extents();
            // Where partials are summed, the sum applies the epilogue.
            let has_epilogue = (problem.has_bias() || problem.activation() != Activation::None)
                && !(problem.op().sums() && problem.place().size > 1);
            queue.scratch(
                self.blas_workspace_bytes() + if has_epilogue { 4 * staged_rows(m, n) * n } else { 0 },
            )?;
        }
        if queue.lane() != StreamRole::Main {
            return Ok(());
        }
        self.preload_kernels(schedules, queue)?;
        let Some(communicators) = self.communicators.as_ref().filter(|_| problem.op() != Op::PureMatmul)
        else {
            return Ok(());
        };
        let stream = queue.stream();
        // SAFETY: the queue keeps its workspace and stream until the work has ended.
        unsafe { communicators.warm_up(schedules, |bytes| queue.workspace(bytes), stream) }
    }

    unsafe fn launch(&self, kernel: &Kernel, queue: &mut CallScope<Gpu>) -> Result<()> {
        let kernels = &self.toolkit.kernels;
        // SAFETY: the caller's promise.
        unsafe {
            match kernel {
                Kernel::Gemm(matmul) => self.matmul(matmul, queue),
                Kernel::Sum(sum) => kernels.sum(sum, queue.stream()),
                Kernel::Softmax(softmax) => kernels.softmax(softmax, queue.stream()),
                Kernel::Copy { from, to } => kernels.copy(*from, *to, queue.stream()),
            }
        }
    }

    fn can_communicate_on(&self, stream: Stream) -> bool {
        // A call that may connect is made on another thread.
        stream != per_thread_stream()
    }

    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.communicators()?.run(collective, buffers, stream) }
    }

    fn replay_word(&self) -> Option<&AtomicU32> {
        // SAFETY: the word is initialised, and lives as long as this.
        Some(unsafe { self.replay_word.word.as_ref() })
    }

    unsafe fn signal(&self, value: u32, stream: Stream) -> Result<()> {
        // SAFETY: the word is mapped, and graphs must not outlive the context.
        unsafe { self.toolkit.kernels.signal(self.replay_word.word.as_ptr().cast(), value, stream) }
    }

    fn connect(&self, group: Group) -> Result<()> {
        self.communicators()?.connect(group)
    }

    fn split(&self, link: &Arc<dyn Link>) -> Result<Self> {
        Self::join(self.toolkit.clone(), self.census, link)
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
// SAFETY: as for `Send`.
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
