//! One rank's kernels and collectives, as the device layer asks for them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use coc_core::device::{CallScope, Vendor};
use coc_core::quant::{HostWeight, Packed};
use coc_core::schedule::{BackendCaps, Buffers, Schedule};
use coc_core::{
    Collective, DeviceMemory, Error, Group, Kernel, Link, Operands, Problem, Reduce, Result, Stream,
    StreamRole, Sum,
};

use crate::api::nccl::path_settings;
use crate::api::{Blas, Nccl};
use crate::capabilities::CommonCapabilities;
use crate::communicators::Communicators;
use crate::gemm::{ALGORITHMS, Gemms};
use crate::gpu::{Gpu, per_thread_stream};
use crate::kernels::KernelModule;
use crate::kernels::quantised::{self, QuantKernels, Unpacked};
use crate::mapped_word::MappedWord;
use crate::peer::Peers;

/// What the ranks of all domains on one GPU can share.
#[derive(Clone)]
pub(crate) struct CudaHandles {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) blas: Arc<Blas>,
    pub(crate) kernels: Arc<KernelModule>,
    pub(crate) quant_kernels: Arc<QuantKernels>,
    /// Absent in a domain of one rank, and in one that NCCL would refuse.
    pub(crate) nccl: Option<Arc<Nccl>>,
}

pub(crate) struct Cuda {
    communicators: Option<Communicators>,
    /// Or why the domain has no arena.
    peers: Result<Peers>,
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
        let communicators = nccl.map(|nccl| Communicators::join(nccl, &handles.gpu, link)).transpose()?;
        let gemms = Gemms::new(
            &handles.gpu.props,
            &handles.blas,
            &handles.kernels,
            &handles.quant_kernels,
            link.size(),
        )?;
        let replay_word = MappedWord::new(&handles.gpu)?;
        let peers = Peers::check_possible(&**link).and_then(|()| {
            let peers = Peers::join(&handles.gpu, &handles.kernels, common.peer_blocks, link);
            peers.inspect_err(|why| tracing::warn!("rank {} drops the peer kernel: {why}", link.rank()))
        });
        if let Err(why) = &peers {
            link.known_failure().map_or(Ok(()), Err)?;
            if communicators.is_none() && link.size() > 1 {
                return Err(Error::unavailable(format!(
                    "ranks that share a GPU need the peer kernel, but {why}"
                )));
            }
        }
        Ok(Self {
            communicators,
            caps: common.caps(link.size(), peers.is_ok()),
            peers,
            gemms,
            replay_word,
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
        let mut memory = self.communicators.as_ref().map(Communicators::memory).unwrap_or_default();
        memory.buffers += self.peers.as_ref().map_or(0, Peers::bytes);
        memory
    }

    fn site(&self) -> String {
        let (uuid, settings) = (self.handles.gpu.props.uuid, path_settings());
        match &self.peers {
            Ok(_) => format!("{uuid:02x?}{settings}, with a peer arena"),
            Err(why) => format!("{uuid:02x?}{settings}, with no peer arena: {why}"),
        }
    }

    fn check_supported(&self, problem: &Problem) -> Result<()> {
        let op = problem.op();
        let needs_nccl =
            problem.place().size > 1 && !op.is_local() && op.pattern().reduce != Some(Reduce::AllReduce);
        if needs_nccl && self.communicators.is_none() {
            return Err(Error::unsupported(format!(
                "{op} needs NCCL, which refuses ranks that share a GPU; they have only the all-reduces"
            )));
        }
        Ok(())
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

    unsafe fn peer_sum(&self, sum: &Sum, scope: &mut CallScope<Gpu>) -> Result<()> {
        let replay_word = scope.is_capturing().then_some(&self.replay_word);
        // SAFETY: the caller keeps the operands valid, calls are ordered, and graphs must not outlive the context.
        unsafe { self.peers.as_ref().map_err(Error::clone)?.sum(sum, replay_word, scope.stream()) }
    }

    fn replay_word(&self) -> Option<&AtomicU32> {
        Some(&self.replay_word)
    }

    unsafe fn signal(&self, value: u32, stream: Stream) -> Result<()> {
        // SAFETY: the word is mapped, and graphs must not outlive the context.
        unsafe { self.handles.kernels.signal(self.replay_word.as_ptr(), value, stream) }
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
        self.peers.as_ref().map_or(Ok(()), Peers::health)?;
        self.communicators.as_ref().map_or(Ok(()), Communicators::health)
    }

    fn is_in_call(&self) -> bool {
        self.communicators.as_ref().is_some_and(Communicators::is_in_call)
    }

    fn abort(&self) {
        self.peers.iter().for_each(Peers::abort);
        if let Some(communicators) = &self.communicators {
            communicators.abort();
        }
    }
}
