//! Launches the kernels of `kernels.cu`, and of the module for quantised weights.

mod arguments;
mod module;
pub(crate) mod peer;
pub(crate) mod quantised;

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use coc_core::{Epilogue, Gemm, Matrix, Result, Softmax, Stream, Sum};

use crate::api::Nvrtc;
use crate::gpu::Gpu;
use arguments::WIDE_ELEMENTS;
use arguments::{
    CopyArguments, MatmulArguments, NormArguments, SignalArguments, SoftmaxArguments, SumArguments,
};
pub(crate) use arguments::{WIDE_BYTES, has_aligned_rows};
use module::{BLOCK_THREADS, Grid, Module};

pub(crate) const SOURCE: &str =
    concat!(include_str!("common.cu"), include_str!("kernels.cu"), include_str!("peer.cu"));

/// The largest block that CUDA allows. Decoding has few rows, so a row's own threads must hide the latency of memory.
const NORM_THREADS: usize = 1024;

/// From this size, a sum whose rows have a ragged end is worth two launches: a wide one, and one for the rest.
const SPLIT_ELEMENTS: usize = 1 << 18;

/// Whether every row of every operand allows wide accesses.
fn is_aligned(&Sum { first, count: _, stride, epilogue, residual, norm, out }: &Sum) -> bool {
    let operands = [Some(first), Some(out), epilogue.bias, residual, norm.map(|norm| norm.weight)];
    stride.is_multiple_of(WIDE_ELEMENTS)
        && operands.into_iter().flatten().all(|operand| has_aligned_rows(operand, WIDE_BYTES))
}

/// A part of a sum that has no gate and no norm.
fn columns_of(sum: &Sum, cols: Range<usize>) -> Sum {
    let part = |matrix: Matrix| matrix.slice_cols(cols.clone());
    let epilogue = Epilogue { bias: sum.epilogue.bias.map(part), ..sum.epilogue };
    Sum { first: part(sum.first), epilogue, residual: sum.residual.map(part), out: part(sum.out), ..*sum }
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
    PeerSum,
}

pub(crate) const NAMES: [&CStr; 11] = [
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
    c"coc_peer_sum",
];

/// The kernels, loaded on one GPU. To launch one, its operands and stream must be valid until it has ended.
pub(crate) struct KernelModule(Module);

impl KernelModule {
    pub(crate) fn load(gpu: &Arc<Gpu>, nvrtc: &Nvrtc) -> Result<Self> {
        Module::load(gpu, &nvrtc.compile(SOURCE, gpu.props.architecture, &[])?, &NAMES).map(Self)
    }

    /// `A` is the function's argument struct.
    unsafe fn launch<A>(&self, function: Function, arguments: A, grid: Grid, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives the function's own arguments, with valid operands and a valid stream.
        unsafe { self.0.launch(function as usize, arguments, grid, stream) }
    }

    pub(crate) unsafe fn sum(&self, sum: &Sum, stream: Stream) -> Result<()> {
        let joined = sum.as_one_row().filter(|_| !sum.out.cols.is_multiple_of(WIDE_ELEMENTS));
        let (sum, is_splittable) = (joined.unwrap_or(*sum), sum.norm.is_none() && !sum.epilogue.gated);
        let Matrix { rows, cols, .. } = sum.out;
        let head = cols / WIDE_ELEMENTS * WIDE_ELEMENTS;
        // SAFETY: these are the caller's valid operands, or columns of them.
        unsafe {
            if is_splittable && head < cols && rows * head >= SPLIT_ELEMENTS && is_aligned(&sum) {
                self.launch_sum(&columns_of(&sum, 0..head), stream)?;
                return self.launch_sum(&columns_of(&sum, head..cols), stream);
            }
            self.launch_sum(&sum, stream)
        }
    }

    unsafe fn launch_sum(&self, sum: &Sum, stream: Stream) -> Result<()> {
        let (Matrix { rows, cols, .. }, arguments, norm) = (sum.out, SumArguments::new(sum)?, sum.norm);
        let wide = cols.is_multiple_of(WIDE_ELEMENTS) && is_aligned(sum);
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
