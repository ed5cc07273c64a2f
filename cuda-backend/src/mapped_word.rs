//! A word of host memory that the GPU can reach, at the same address.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use coc_core::device::Runtime;
use coc_core::{Error, Result};
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;

use crate::api::call;
use crate::gpu::Gpu;

/// It starts as 0, and must be dropped only when no work can use it.
pub(crate) struct MappedWord {
    gpu: Arc<Gpu>,
    word: NonNull<AtomicU32>,
}

// SAFETY: it owns an atomic.
unsafe impl Send for MappedWord {}
// SAFETY: shared access is only to the atomic.
unsafe impl Sync for MappedWord {}

impl MappedWord {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: it writes one address.
        unsafe { call!(gpu.driver, cuMemHostAlloc(&mut memory, 4, CU_MEMHOSTALLOC_DEVICEMAP))? };
        let word =
            NonNull::new(memory.cast()).ok_or_else(|| Error::backend("cuMemHostAlloc gave no memory"))?;
        // SAFETY: the memory is new, and page-aligned.
        unsafe { word.write(AtomicU32::new(0)) };
        Ok(Self { gpu: gpu.clone(), word })
    }

    pub(crate) fn address(&self) -> usize {
        self.word.as_ptr().expose_provenance()
    }
}

impl Deref for MappedWord {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        // SAFETY: the word is initialised, and lives as long as this.
        unsafe { self.word.as_ref() }
    }
}

impl Drop for MappedWord {
    fn drop(&mut self) {
        // SAFETY: this owns the memory, and is dropped only when no work is left.
        let free = || unsafe { call!(self.gpu.driver, cuMemFreeHost(self.word.as_ptr().cast())) };
        let _ = self.gpu.with_current(free);
    }
}
