//! Launches the kernels of `kernels.cu`. Each argument struct here has a twin there.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use coc_core::device::Runtime;
use coc_core::{ActivationFn, Epilogue, Error, Float, Gemm, Matrix, Result, Scalar, Softmax, Stream, Sum};
use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::api::{Nvrtc, call};
use crate::gpu::{Gpu, raw_stream};

pub(crate) const SOURCE: &str = include_str!("kernels.cu");

const WARP_THREADS: usize = 32;
const BLOCK_THREADS: usize = 256;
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
    fn of_rows(rows: usize, cols: usize) -> Self {
        let threads = cols.div_ceil(REDUCED_ELEMENTS).next_multiple_of(WARP_THREADS);
        Self { blocks: rows, block_threads: threads.clamp(WARP_THREADS, BLOCK_THREADS) }
    }
}

#[derive(Clone, Copy)]
enum Function {
    Sum,
    SumWide,
    Copy,
    CopyWide,
    Softmax,
    Gemm,
    Signal,
}

pub(crate) const NAMES: [&CStr; 7] = [
    c"coc_sum",
    c"coc_sum_wide",
    c"coc_copy",
    c"coc_copy_wide",
    c"coc_softmax",
    c"coc_matmul",
    c"coc_signal",
];

#[repr(C)]
#[derive(Default)]
struct Operand {
    address: usize,
    dtype: usize,
    pitch: usize,
}

#[repr(C)]
struct EpilogueArguments {
    bias: Operand,
    activation: usize,
}

#[repr(C)]
struct SumArguments {
    first: Operand,
    out: Operand,
    epilogue: EpilogueArguments,
    rows: usize,
    cols: usize,
    count: usize,
    stride: usize,
}

#[repr(C)]
struct CopyArguments {
    from: usize,
    from_pitch_bytes: usize,
    to: usize,
    to_pitch_bytes: usize,
    rows: usize,
    row_bytes: usize,
}

#[repr(C)]
struct SoftmaxArguments {
    scores: Operand,
    out: Operand,
    rows: usize,
    cols: usize,
    causal_queries: usize,
}

#[repr(C)]
struct MatmulArguments {
    a: Operand,
    b: Operand,
    out: Operand,
    epilogue: EpilogueArguments,
    m: usize,
    k: usize,
    n: usize,
    a_transposed: usize,
    b_transposed: usize,
    accumulate: usize,
    scale: f32,
}

#[repr(C)]
struct SignalArguments {
    address: usize,
    value: usize,
}

const _: () = assert!(usize::BITS == 64, "CUDA needs a 64-bit target");

impl TryFrom<Matrix> for Operand {
    type Error = Error;

    fn try_from(matrix: Matrix) -> Result<Self> {
        // `load` and `store` in `kernels.cu` need a branch for each code.
        let dtype = match matrix.dtype.float()? {
            Float::F16 => 0,
            Float::BF16 => 1,
            Float::F32 => 2,
        };
        Ok(Self { address: matrix.ptr.addr(), dtype, pitch: matrix.pitch })
    }
}

impl TryFrom<Epilogue> for EpilogueArguments {
    type Error = Error;

    fn try_from(Epilogue { bias, activation, gated: _ }: Epilogue) -> Result<Self> {
        // `activate` in `kernels.cu` needs a case for each code.
        let activation = match activation.exhaustive() {
            ActivationFn::None => 0,
            ActivationFn::Relu => 1,
            ActivationFn::LeakyRelu => 2,
            ActivationFn::Gelu => 3,
            ActivationFn::GeluTanh => 4,
            ActivationFn::QuickGelu => 5,
            ActivationFn::Sigmoid => 6,
            ActivationFn::Silu => 7,
        };
        Ok(Self { bias: bias.map_or(Ok(Operand::default()), Operand::try_from)?, activation })
    }
}

fn pitch_bytes(matrix: Matrix) -> usize {
    matrix.pitch * matrix.dtype.size()
}

/// Whether every row starts where a wide access may.
fn has_wide_rows(matrix: Matrix) -> bool {
    matrix.ptr.addr().is_multiple_of(WIDE_BYTES)
        && (matrix.rows == 1 || pitch_bytes(matrix).is_multiple_of(WIDE_BYTES))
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
        let (code, mut module) = (nvrtc.compile(SOURCE, gpu.props.architecture)?, ptr::null_mut());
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
        let Sum { first, count, stride, epilogue, residual: _, norm: _, out } = *sum;
        let Matrix { rows, cols, .. } = out;
        let wide = cols.is_multiple_of(WIDE_ELEMENTS)
            && stride.is_multiple_of(WIDE_ELEMENTS)
            && [first, out].into_iter().chain(epilogue.bias).all(has_wide_rows);
        let (function, each) = if wide { (Function::SumWide, WIDE_ELEMENTS) } else { (Function::Sum, 1) };
        let (first, out, epilogue) = (first.try_into()?, out.try_into()?, epilogue.try_into()?);
        let arguments = SumArguments { first, out, epilogue, rows, cols, count, stride };
        // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
        unsafe { self.launch(function, arguments, Grid::of_threads(rows * cols / each), stream) }
    }

    pub(crate) unsafe fn copy(&self, from: Matrix, to: Matrix, stream: Stream) -> Result<()> {
        let as_one_row =
            |matrix: Matrix| Matrix::packed(matrix.ptr, matrix.dtype, 1, matrix.rows * matrix.cols);
        let (from, to) =
            if from.is_packed() && to.is_packed() { (as_one_row(from), as_one_row(to)) } else { (from, to) };
        let wide = to.row_bytes().is_multiple_of(WIDE_BYTES) && has_wide_rows(from) && has_wide_rows(to);
        // `coc_copy` moves two bytes at a time, so it would drop the odd byte of a smaller dtype's row.
        let narrow = match to.dtype.exhaustive() {
            Scalar::F16 | Scalar::BF16 | Scalar::F32 => (Function::Copy, 2),
            Scalar::F64
            | Scalar::I8
            | Scalar::I16
            | Scalar::I32
            | Scalar::I64
            | Scalar::U8
            | Scalar::U16
            | Scalar::U32
            | Scalar::U64 => return Err(Error::unsupported("PENDING")),
        };
        let (function, each) = if wide { (Function::CopyWide, WIDE_BYTES) } else { narrow };
        let arguments = CopyArguments {
            from: from.ptr.addr(),
            from_pitch_bytes: pitch_bytes(from),
            to: to.ptr.addr(),
            to_pitch_bytes: pitch_bytes(to),
            rows: to.rows,
            row_bytes: to.row_bytes(),
        };
        // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
        unsafe { self.launch(function, arguments, Grid::of_threads(to.bytes() / each), stream) }
    }

    pub(crate) unsafe fn softmax(&self, softmax: &Softmax, stream: Stream) -> Result<()> {
        let Softmax { scores, out, causal_queries } = *softmax;
        let (rows, cols, causal_queries) = (out.rows, out.cols, causal_queries.unwrap_or(0));
        let (scores, out) = (scores.try_into()?, out.try_into()?);
        let arguments = SoftmaxArguments { scores, out, rows, cols, causal_queries };
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::Softmax, arguments, Grid::of_rows(rows, cols), stream) }
    }

    /// The fallback for cuBLASLt. It takes one GEMM, not a batch.
    pub(crate) unsafe fn gemm(&self, gemm: &Gemm, stream: Stream) -> Result<()> {
        let Gemm { a, a_transposed, b, b_transposed, out, scale, accumulate, epilogue, batch: _ } = *gemm;
        let (m, k, n) = gemm.extents();
        let arguments = MatmulArguments {
            a: a.try_into()?,
            b: b.try_into()?,
            out: out.try_into()?,
            epilogue: epilogue.try_into()?,
            m,
            k,
            n,
            a_transposed: a_transposed.into(),
            b_transposed: b_transposed.into(),
            accumulate: accumulate.into(),
            scale,
        };
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::Gemm, arguments, Grid::of_threads(m * n), stream) }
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
