//! Launches the kernels of `kernels.cu`.

mod arguments;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use coc_core::device::Runtime;
use coc_core::{Gemm, Matrix, Result, Softmax, Stream, Sum};
use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::api::{Nvrtc, call};
use crate::gpu::{Gpu, raw_stream};
use arguments::{
    CopyArguments, MatmulArguments, NormArguments, SignalArguments, SoftmaxArguments, SumArguments,
    pitch_bytes,
};

pub(crate) const SOURCE: &str = include_str!("kernels.cu");

const WARP_THREADS: usize = 32;
const BLOCK_THREADS: usize = 256;
/// The largest block that CUDA allows. Decoding has few rows, so a row's own threads must hide the latency of memory.
const NORM_THREADS: usize = 1024;
/// Enough to fill a multiprocessor twice. The kernels loop over whatever is left.
const BLOCKS_PER_MULTIPROCESSOR: usize = 16;
/// The elements that a thread of the wide sum takes, and the alignment that wide accesses need.
const WIDE_ELEMENTS: usize = 8;
const WIDE_BYTES: usize = 16;
/// The fewest elements of a row that are worth a thread in a reduction.
const REDUCED_ELEMENTS: usize = 8;

/// As many blocks as a kernel could keep busy, and the threads of each.
struct Grid {
    blocks: usize,
    block_threads: usize,
}

impl Grid {
    fn of_threads(threads: usize) -> Self {
        Self { blocks: threads.div_ceil(BLOCK_THREADS), block_threads: threads.min(BLOCK_THREADS) }
    }

    /// A block of whole warps for each row, as `block_reduce` needs.
    fn of_rows(rows: usize, cols: usize, most_threads: usize) -> Self {
        let threads = cols.div_ceil(REDUCED_ELEMENTS).next_multiple_of(WARP_THREADS);
        Self { blocks: rows, block_threads: threads.clamp(WARP_THREADS, most_threads) }
    }
}

#[derive(Clone, Copy)]
enum Function {
    Sum,
    SumWide,
    Norm,
    NormWide,
    CopyBytes,
    Copy,
    CopyWide,
    Softmax,
    Gemm,
    Signal,
}

pub(crate) const NAMES: [&CStr; 10] = [
    c"coc_sum",
    c"coc_sum_wide",
    c"coc_norm",
    c"coc_norm_wide",
    c"coc_copy_bytes",
    c"coc_copy",
    c"coc_copy_wide",
    c"coc_softmax",
    c"coc_matmul",
    c"coc_signal",
];

/// Whether every row starts at a multiple of `bytes`.
fn has_aligned_rows(matrix: Matrix, bytes: usize) -> bool {
    (matrix.ptr.addr() | pitch_bytes(matrix)).is_multiple_of(bytes)
}

/// The kernels, loaded on one GPU. To launch one, its operands and stream must be valid until it has ended.
pub(crate) struct KernelModule {
    gpu: Arc<Gpu>,
    module: CUmodule,
    functions: [CUfunction; NAMES.len()],
}

// SAFETY: the driver lets any thread use a module and its functions.
unsafe impl Send for KernelModule {}
// SAFETY: launches only read the handles, and may run on several threads at once.
unsafe impl Sync for KernelModule {}

impl KernelModule {
    pub(crate) fn load(gpu: &Arc<Gpu>, nvrtc: &Nvrtc) -> Result<Self> {
        let (code, mut module) = (nvrtc.compile(SOURCE, gpu.props.architecture, &[])?, ptr::null_mut());
        // SAFETY: the code is a whole image from NVRTC.
        unsafe { call!(gpu.driver, cuModuleLoadData(&mut module, code.as_ptr().cast()))? };
        let mut kernels = Self { gpu: gpu.clone(), module, functions: [ptr::null_mut(); NAMES.len()] };
        // Loading a kernel on first use could wait for a collective that in turn waits for that kernel.
        for (function, name) in kernels.functions.iter_mut().zip(NAMES) {
            // SAFETY: the module is live.
            unsafe { call!(gpu.driver, cuModuleGetFunction(function, module, name.as_ptr()))? };
        }
        Ok(kernels)
    }

    /// `A` is the function's argument struct.
    unsafe fn launch<A>(
        &self,
        function: Function,
        mut arguments: A,
        grid: Grid,
        stream: Stream,
    ) -> Result<()> {
        let max_blocks = self.gpu.props.multiprocessors as usize * BLOCKS_PER_MULTIPROCESSOR;
        let (blocks, block_threads) = (grid.blocks.min(max_blocks) as u32, grid.block_threads as u32);
        let (function, stream) = (self.functions[function as usize], raw_stream(stream));
        let mut parameters = [(&raw mut arguments).cast::<c_void>()];
        // SAFETY: the caller gives the function's own arguments, with valid operands and a valid stream. The
        // driver copies the arguments before it returns.
        unsafe {
            call! { self.gpu.driver, cuLaunchKernel(
                function, blocks, 1, 1, block_threads, 1, 1, 0, stream, parameters.as_mut_ptr(), ptr::null_mut()
            ) }
        }
    }

    pub(crate) unsafe fn sum(&self, sum: &Sum, stream: Stream) -> Result<()> {
        let Sum { first, count: _, stride, epilogue, residual, norm, out } = *sum;
        let (Matrix { rows, cols, .. }, arguments) = (out, SumArguments::new(sum)?);
        let operands = [Some(first), Some(out), epilogue.bias, residual, norm.map(|norm| norm.weight)];
        let wide = (cols | stride).is_multiple_of(WIDE_ELEMENTS)
            && operands.into_iter().flatten().all(|operand| has_aligned_rows(operand, WIDE_BYTES));
        if let Some(norm) = norm {
            let function = if wide { Function::NormWide } else { Function::Norm };
            let grid = Grid::of_rows(rows, cols, NORM_THREADS);
            // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
            return unsafe { self.launch(function, NormArguments::new(arguments, norm)?, grid, stream) };
        }
        let (function, each) = if wide { (Function::SumWide, WIDE_ELEMENTS) } else { (Function::Sum, 1) };
        // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
        unsafe { self.launch(function, arguments, Grid::of_threads(rows * cols / each), stream) }
    }

    pub(crate) unsafe fn copy(&self, from: Matrix, to: Matrix, stream: Stream) -> Result<()> {
        let as_one_row =
            |matrix: Matrix| Matrix::packed(matrix.ptr, matrix.dtype, 1, matrix.rows * matrix.cols);
        let (from, to) =
            if from.is_packed() && to.is_packed() { (as_one_row(from), as_one_row(to)) } else { (from, to) };
        let suits = |&(_, bytes): &(Function, usize)| {
            to.row_bytes().is_multiple_of(bytes)
                && has_aligned_rows(from, bytes)
                && has_aligned_rows(to, bytes)
        };
        let units = [(Function::CopyWide, WIDE_BYTES), (Function::Copy, 2)];
        let (function, each) = units.into_iter().find(suits).unwrap_or((Function::CopyBytes, 1));
        // SAFETY: the operands are valid, and their rows are aligned runs of the kernel's unit.
        unsafe {
            self.launch(function, CopyArguments::new(from, to), Grid::of_threads(to.bytes() / each), stream)
        }
    }

    pub(crate) unsafe fn softmax(&self, softmax: &Softmax, stream: Stream) -> Result<()> {
        let grid = Grid::of_rows(softmax.out.rows, softmax.out.cols, BLOCK_THREADS);
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::Softmax, SoftmaxArguments::new(softmax)?, grid, stream) }
    }

    /// The fallback for cuBLASLt. It takes one GEMM, not a batch.
    pub(crate) unsafe fn gemm(&self, gemm: &Gemm, stream: Stream) -> Result<()> {
        let grid = Grid::of_threads(gemm.out.rows * gemm.out.cols);
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::Gemm, MatmulArguments::new(gemm)?, grid, stream) }
    }

    /// `word` is in mapped host memory.
    pub(crate) unsafe fn signal(&self, word: *mut u32, value: u32, stream: Stream) -> Result<()> {
        let arguments = SignalArguments { address: word.expose_provenance(), value: value as usize };
        // SAFETY: the caller keeps the word mapped and the stream valid.
        unsafe { self.launch(Function::Signal, arguments, Grid::of_threads(1), stream) }
    }
}

impl Drop for KernelModule {
    fn drop(&mut self) {
        // SAFETY: this owns the module, and is dropped only when no work is left.
        let _ = self.gpu.with_current(|| unsafe { call!(self.gpu.driver, cuModuleUnload(self.module)) });
    }
}
