//! A stream, graphs and a kernel outside the backend, with which checks play the part of an engine.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};

use coc_core::device::Runtime;
use coc_core::{Device, Error, Gemm, Result, Stream, StreamRole};
use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};

use crate::api::{Driver, Nvrtc, call};
use crate::gpu::{DeviceProps, Gpu, per_thread_stream, raw_stream};
use crate::kernels::KernelModule;
use crate::mapped_word::MappedWord;

/// A stream that is not the backend's, in the device's primary context.
pub struct EngineStream {
    gpu: Arc<Gpu>,
    stream: Stream,
}

/// Captured work, ready to be replayed on its stream.
pub struct Graph<'a> {
    stream: &'a EngineStream,
    executable: CUgraphExec,
}

impl EngineStream {
    /// A new stream on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let mut this = Self::per_thread(device)?;
        this.stream = this.gpu.with_current(|| this.gpu.create_stream(StreamRole::Main))?;
        Ok(this)
    }

    /// The default stream of whichever thread uses it, as candle has.
    pub fn per_thread(device: Device) -> Result<Self> {
        let Device::Cuda(ordinal) = device else {
            return Err(Error::invalid(format!("{device} is not a CUDA device")));
        };
        let driver = Driver::load()?;
        let props = DeviceProps::query(&driver, ordinal)?;
        Ok(Self { gpu: Arc::new(Gpu::open(driver, props, false)?), stream: per_thread_stream() })
    }

    /// Its handle, valid until this is dropped.
    pub fn handle(&self) -> Stream {
        self.stream
    }

    /// Waits for it with no deadline.
    pub fn synchronize(&self) -> Result<()> {
        let Self { gpu, stream } = self;
        // SAFETY: the stream is live.
        gpu.with_current(|| unsafe { call!(gpu.driver, cuStreamSynchronize(raw_stream(*stream))) })
    }

    /// A word of host memory that kernels can reach at its address. It must outlive their work.
    pub fn mapped_word(&self) -> Result<impl Deref<Target = AtomicU32> + use<>> {
        self.gpu.with_current(|| MappedWord::new(&self.gpu))
    }

    /// During a capture: a handle that is alive for as long as the graph can run.
    pub fn graph_lifetime(&self) -> Result<Weak<()>> {
        // SAFETY: the stream is live.
        self.gpu.with_current(|| unsafe { self.gpu.graph_lifetime(self.stream) })
    }

    /// Captures what `work` queues on this stream, in CUDA's strictest mode.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let (driver, stream) = (&self.gpu.driver, raw_stream(self.stream));
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is live.
        self.gpu.with_current(|| unsafe { call!(driver, cuStreamBeginCapture_v2(stream, mode)) })?;
        let worked = work();
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: each writes one handle, and the graph is destroyed once.
        let ended = self.gpu.with_current(|| unsafe {
            call!(driver, cuStreamEndCapture(stream, &mut graph))?;
            let made = call!(driver, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            (driver.cuGraphDestroy)(graph);
            made.map(|()| Graph { stream: self, executable })
        });
        worked.and(ended)
    }
}

impl Drop for EngineStream {
    fn drop(&mut self) {
        if self.stream != per_thread_stream() {
            // SAFETY: this owns the stream.
            let _ = self.gpu.with_current(|| unsafe { self.gpu.destroy_stream(self.stream) });
        }
    }
}

impl Graph<'_> {
    /// Queues a replay.
    ///
    /// # Safety
    ///
    /// All that the captured work uses must be valid until the replay has ended.
    pub unsafe fn launch(&self) -> Result<()> {
        let EngineStream { gpu, stream } = self.stream;
        // SAFETY: the graph and its stream are live, and the caller keeps what the graph uses.
        gpu.with_current(|| unsafe { call!(gpu.driver, cuGraphLaunch(self.executable, raw_stream(*stream))) })
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        let gpu = &self.stream.gpu;
        // SAFETY: this owns it, and the driver lets a replay in flight end first.
        let _ = gpu.with_current(|| unsafe { call!(gpu.driver, cuGraphExecDestroy(self.executable)) });
    }
}

/// Lets checks run the fallback GEMM kernel directly, since on a real GPU no shape is sure to reach it.
pub struct FallbackMatmul<'a> {
    stream: &'a EngineStream,
    kernels: KernelModule,
}

impl<'a> FallbackMatmul<'a> {
    /// Compiles the kernel, and loads it for `stream`.
    pub fn new(stream: &'a EngineStream) -> Result<Self> {
        let (gpu, nvrtc) = (&stream.gpu, Nvrtc::load(stream.gpu.driver.toolkits())?);
        Ok(Self { stream, kernels: gpu.with_current(|| KernelModule::load(gpu, &nvrtc))? })
    }

    /// Queues each GEMM of the batch.
    ///
    /// # Safety
    ///
    /// The operands must keep the kernel's rules. They and this must last until the work has ended.
    pub unsafe fn launch(&self, gemm: &Gemm) -> Result<()> {
        // SAFETY: the caller keeps the operands valid, and the stream is borrowed.
        let single = |index| unsafe { self.kernels.gemm(&gemm.single(index), self.stream.handle()) };
        self.stream.gpu.with_current(|| (0..gemm.batch.count).try_for_each(single))
    }
}
