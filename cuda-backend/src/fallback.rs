//! Lets checks run the fallback GEMM kernel directly, since on a real GPU no shape is sure to reach it.

use coc_core::device::Runtime;
use coc_core::{Gemm, Result};

use crate::EngineStream;
use crate::api::Nvrtc;
use crate::kernels::KernelModule;

/// The kernel, loaded for one stream.
pub struct FallbackMatmul<'a> {
    stream: &'a EngineStream,
    kernels: KernelModule,
}

impl<'a> FallbackMatmul<'a> {
    /// Compiles and loads it.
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
        // SAFETY: the caller vouches for the operands, and the stream is borrowed.
        let single = |index| unsafe { self.kernels.gemm(&gemm.single(index), self.stream.handle()) };
        self.stream.gpu.with_current(|| (0..gemm.batch.count).try_for_each(single))
    }
}
