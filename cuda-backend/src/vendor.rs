//! One rank's kernels and collectives, as the device layer asks for them.

use std::convert::Infallible;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use coc_core::device::{CallScope, Vendor};
use coc_core::quant::{HostWeight, Packed};
use coc_core::schedule::{BackendCaps, Buffers, Schedule};
use coc_core::{
    Collective, DeviceMemory, Error, Group, Kernel, Link, Operands, Problem, Result, Stream, StreamRole,
};
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;

use crate::api::{Blas, Nccl, call};
use crate::capabilities::CommonCapabilities;
use crate::communicators::Communicators;
use crate::gemm::{ALGORITHMS, Gemms};
use crate::gpu::{Gpu, per_thread_stream};
use crate::kernels::KernelModule;
use crate::kernels::quantised::{self, QuantKernels, Unpacked};

/// What the ranks of all domains on one GPU can share.
#[derive(Clone)]
pub(crate) struct CudaHandles {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) blas: Arc<Blas>,
    pub(crate) kernels: Arc<KernelModule>,
    pub(crate) quant_kernels: Arc<QuantKernels>,
    /// Absent in a domain of one rank.
    pub(crate) nccl: Option<Arc<Nccl>>,
}

pub(crate) struct Cuda {
    communicators: Option<Communicators>,
    gemms: Gemms,
    replay_word: MappedWord,
    caps: BackendCaps,
    common: CommonCapabilities,
    handles: CudaHandles,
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
            gemms: Gemms::new(
                &handles.gpu.props,
                &handles.blas,
                &handles.kernels,
                &handles.quant_kernels,
                link.size(),
            )?,
            replay_word: MappedWord::new(&handles.gpu)?,
            caps: common.caps(),
            common,
            handles,
        })
    }

    fn communicators(&self) -> Result<&Communicators> {
        self.communicators.as_ref().ok_or_else(|| Error::backend("a domain of one rank has no communicator"))
    }
}

// SAFETY: cuBLASLt, NCCL and our kernels get only the operands and the scope's memory, on the given stream.
unsafe impl Vendor for Cuda {
    type Runtime = Gpu;
    type Fused = Infallible;

    fn caps(&self) -> BackendCaps {
        BackendCaps {
            window_bytes: self.communicators.as_ref().and_then(Communicators::window_bytes),
            ..self.caps
        }
    }

    fn memory(&self) -> DeviceMemory {
        self.communicators.as_ref().map(Communicators::memory).unwrap_or_default()
    }

    fn site(&self) -> String {
        format!("{:02x?}", self.handles.gpu.props.uuid)
    }

    fn pack(&self, weight: &HostWeight) -> Result<Packed> {
        // No peer waits for this, as one might for a call.
        self.handles.quant_kernels.compile()?;
        quantised::pack(weight)
    }

    fn lacks_kernels(&self, problem: &Problem) -> bool {
        problem.packing().is_some() && !self.handles.quant_kernels.are_loaded()
    }

    fn load_kernels(&self) -> Result<()> {
        self.handles.quant_kernels.load()
    }

    fn algorithms(&self) -> u32 {
        ALGORITHMS
    }

    unsafe fn run_fused(&self, plan: &Infallible, _: &Operands, _: &mut CallScope<Gpu>) -> Result<()> {
        match *plan {}
    }

    fn reserve(&self, problem: &Problem, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        if problem.op().has_matmul() && scope.stream_role() != StreamRole::Comm {
            self.gemms.reserve(problem.extents().0, schedules, scope)?;
        }
        if scope.stream_role() != StreamRole::Main {
            return Ok(());
        }
        self.gemms.preload_kernels(schedules, scope)
    }

    fn set_up(&self, _: &Problem, schedules: &[Schedule], scope: &mut CallScope<Gpu>) -> Result<()> {
        let Some(communicators) = &self.communicators else { return Ok(()) };
        let stream = scope.stream();
        // SAFETY: the scope keeps its workspace and stream until the work has ended.
        unsafe { communicators.warm_up(schedules, |bytes| scope.workspace(bytes), stream) }
    }

    unsafe fn launch(&self, kernel: &Kernel, scope: &mut CallScope<Gpu>) -> Result<()> {
        let kernels = &self.handles.kernels;
        // SAFETY: the caller keeps the kernel's rules and its operands, and the scope keeps the stream.
        unsafe {
            match kernel {
                Kernel::Gemm(gemm) => self.gemms.launch(gemm, scope),
                Kernel::QuantGemm(gemm) => self.gemms.launch_quantised(gemm, scope),
                Kernel::Quantise(rows) => {
                    self.handles.quant_kernels.rows(rows, Unpacked::default(), scope.stream())
                }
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

    fn lacks_overlap(&self, problem: &Problem, schedule: &Schedule) -> bool {
        self.communicators
            .as_ref()
            .is_some_and(|communicators| communicators.lacks_overlap(problem, schedule))
    }

    fn connect_overlap(&self, problem: &Problem, schedule: &Schedule) -> Result<()> {
        self.communicators()?.connect_overlap(problem, schedule)
    }

    fn window(&self) -> Option<*mut u8> {
        self.communicators.as_ref()?.window()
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
