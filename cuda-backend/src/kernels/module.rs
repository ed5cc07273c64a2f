//! Compiled kernels on one GPU, and the grids that they run on.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use coc_core::device::Runtime;
use coc_core::{Result, Stream};
use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::api::call;
use crate::gpu::{Gpu, raw_stream};

pub(super) const WARP_THREADS: usize = 32;
pub(super) const BLOCK_THREADS: usize = 256;
/// Enough to fill a multiprocessor twice. The kernels loop over whatever is left.
const BLOCKS_PER_MULTIPROCESSOR: usize = 16;
/// The fewest elements of a row that are worth a thread in a reduction.
const REDUCED_ELEMENTS: usize = 8;

/// As many blocks as a kernel could keep busy, and the threads of each.
pub(super) struct Grid {
    pub(super) blocks: usize,
    pub(super) block_threads: usize,
}

impl Grid {
    pub(super) fn of_threads(threads: usize) -> Self {
        Self { blocks: threads.div_ceil(BLOCK_THREADS), block_threads: threads.min(BLOCK_THREADS) }
    }

    /// A block of whole warps for each row, as `block_reduce` needs.
    pub(super) fn of_rows(rows: usize, cols: usize, most_threads: usize) -> Self {
        let threads = cols.div_ceil(REDUCED_ELEMENTS).next_multiple_of(WARP_THREADS);
        Self { blocks: rows, block_threads: threads.clamp(WARP_THREADS, most_threads) }
    }
}

pub(super) struct Module {
    gpu: Arc<Gpu>,
    module: CUmodule,
    functions: Vec<CUfunction>,
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for Module {}
// SAFETY: launches only read the handles, and may run on several threads at once.
unsafe impl Sync for Module {}

impl Module {
    /// `code` is what NVRTC gave.
    pub(super) fn load(gpu: &Arc<Gpu>, code: &[u8], names: &[&CStr]) -> Result<Self> {
        let mut module = ptr::null_mut();
        // SAFETY: the code is a whole image.
        unsafe { call!(gpu.driver, cuModuleLoadData(&mut module, code.as_ptr().cast()))? };
        let mut loaded = Self { gpu: gpu.clone(), module, functions: vec![ptr::null_mut(); names.len()] };
        // Loading a kernel on first use could wait for a collective that in turn waits for that kernel.
        for (function, name) in loaded.functions.iter_mut().zip(names) {
            // SAFETY: the module is live.
            unsafe { call!(gpu.driver, cuModuleGetFunction(function, module, name.as_ptr()))? };
        }
        Ok(loaded)
    }

    /// Queues the function at `index` of the names.
    ///
    /// # Safety
    ///
    /// `A` is the function's argument struct. Its operands and the stream are valid until it has ended.
    pub(super) unsafe fn launch<A>(
        &self,
        index: usize,
        mut arguments: A,
        grid: Grid,
        stream: Stream,
    ) -> Result<()> {
        let max_blocks = self.gpu.props.multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR;
        let (blocks, block_threads) = (grid.blocks.min(max_blocks) as u32, grid.block_threads as u32);
        let (function, stream) = (self.functions[index], raw_stream(stream));
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        // SAFETY: the caller gives the function's own arguments, which the driver copies before it returns.
        unsafe {
            call! { self.gpu.driver, cuLaunchKernel(
                function, blocks, 1, 1, block_threads, 1, 1, 0, stream, parameters.as_mut_ptr(), ptr::null_mut()
            ) }
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this owns the module, and is dropped only when no work is left.
        let _ = self.gpu.with_current(|| unsafe { call!(self.gpu.driver, cuModuleUnload(self.module)) });
    }
}
