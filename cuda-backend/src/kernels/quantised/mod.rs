//! Launches the kernels for quantised weights. They have a module of their own, which other users never compile.

mod arguments;
mod layout;

use std::ffi::CStr;
use std::sync::{Arc, OnceLock};

use coc_core::quant::{Codes, QuantGemm, Quantise};
use coc_core::{DType, Error, Matrix, Result, Stream};

use super::arguments::{WIDE_BYTES, WIDE_ELEMENTS, has_aligned_rows};
use super::module::{BLOCK_THREADS, Grid, Module, WARP_THREADS};
use crate::api::Nvrtc;
use crate::gpu::Gpu;
pub(crate) use arguments::{Dequantise, Form, Unpacked};
use arguments::{
    DequantiseArguments, FewRowsArguments, RowsArguments, STEP_CODES, WidenArguments, number_of,
};
use layout::unit_codes;
pub(crate) use layout::{FP8_BLOCK, Layout, Native, f16_factor, pack};

pub(crate) const SOURCE: &str =
    concat!(include_str!("../common.cu"), include_str!("conversions.cu"), include_str!("few_rows.cu"));

/// The few-row kernel's tile, and the units of a row that are worth a warp.
const TILE_FEATURES: usize = 16;
pub(crate) const TILE_ROWS: usize = 8;
const WARP_UNITS: usize = 4;
/// Within these, the few-row kernel can find a group and its entry in 32 bits.
const FEW_ROWS_MAX_K: usize = 1 << 20;
const FEW_ROWS_MAX_BYTES: usize = 16 << 30;
/// The elements that a thread of the wide form of `coc_dequantise` takes.
const DEQUANTISED_ELEMENTS: usize = 4;

#[derive(Clone, Copy)]
enum Function {
    Widen,
    Rows,
    RowsWide,
    Dequantise,
    DequantiseWide,
    /// The first of its forms, by codes, then dtype, then fineness.
    FewRows,
}

pub(crate) const NAMES: [&CStr; 17] = [
    c"coc_widen",
    c"coc_rows",
    c"coc_rows_wide",
    c"coc_dequantise",
    c"coc_dequantise_wide",
    c"coc_few_int8_f16",
    c"coc_few_int8_f16_fine",
    c"coc_few_int8_bf16",
    c"coc_few_int8_bf16_fine",
    c"coc_few_fp8_f16",
    c"coc_few_fp8_f16_fine",
    c"coc_few_fp8_bf16",
    c"coc_few_fp8_bf16_fine",
    c"coc_few_int4_f16",
    c"coc_few_int4_f16_fine",
    c"coc_few_int4_bf16",
    c"coc_few_int4_bf16_fine",
];

/// The most rows for which the few-row kernel should multiply, or 0 if it cannot. It decodes the weight anew for each
/// tile of rows, which beyond these costs more than to write it out once.
pub(crate) fn few_rows_limit(gemm: &QuantGemm) -> usize {
    let (format, k) = (gemm.packing.format, gemm.packing.k as usize);
    let has_whole_steps = format.groups(k) == 1 || format.group_size(k).is_multiple_of(STEP_CODES);
    let fits = k <= FEW_ROWS_MAX_K && gemm.packing.bytes <= FEW_ROWS_MAX_BYTES;
    // Tensor cores would round an f32 input, but not its codes.
    let suits = has_whole_steps && fits && (gemm.dtype != DType::F32 || format.input.is_some());
    usize::from(suits) * TILE_ROWS * if format.codes == Codes::Int4 { 8 } else { 4 }
}

/// The kernels of one GPU. To launch one, they must be loaded, and its operands and stream be valid until it has ended.
pub(crate) struct QuantKernels {
    gpu: Arc<Gpu>,
    nvrtc: Nvrtc,
    code: OnceLock<Result<Vec<u8>>>,
    module: OnceLock<Module>,
}

impl QuantKernels {
    pub(crate) fn new(gpu: &Arc<Gpu>, nvrtc: Nvrtc) -> Self {
        Self { gpu: gpu.clone(), nvrtc, code: OnceLock::new(), module: OnceLock::new() }
    }

    /// It takes seconds the first time, and does not touch the GPU.
    pub(crate) fn compile(&self) -> Result<&[u8]> {
        let code = self.code.get_or_init(|| self.nvrtc.compile(SOURCE, self.gpu.props.architecture, &[]));
        code.as_deref().map_err(Error::clone)
    }

    pub(crate) fn are_loaded(&self) -> bool {
        self.module.get().is_some()
    }

    /// It may wait for all work on the GPU.
    pub(crate) fn load(&self) -> Result<()> {
        if !self.are_loaded() {
            // A context from `split` may have been quicker.
            let _ = self.module.set(Module::load(&self.gpu, self.compile()?, &NAMES)?);
        }
        Ok(())
    }

    /// `A` is the function's argument struct.
    unsafe fn launch<A>(&self, index: usize, arguments: A, grid: Grid, stream: Stream) -> Result<()> {
        let module =
            self.module.get().ok_or_else(|| Error::backend("the quantised kernels are not loaded"))?;
        // SAFETY: the caller gives the function's own arguments, with valid operands and a valid stream.
        unsafe { module.launch(index, arguments, grid, stream) }
    }

    /// Writes the values of the features from `first` on, times `factor`. `to` is packed, and aligned if K is.
    pub(crate) unsafe fn widen(
        &self,
        gemm: &QuantGemm,
        (first, factor): (usize, f32),
        to: Matrix,
        stream: Stream,
    ) -> Result<()> {
        let (arguments, grid) =
            (WidenArguments::new(gemm, first, factor, to)?, Grid::of_rows(to.rows, to.cols, BLOCK_THREADS));
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::Widen as usize, arguments, grid, stream) }
    }

    /// Quantises rows, unless `from` is `to` itself, and then unpacks them. The floats are aligned if K is.
    pub(crate) unsafe fn rows(&self, quantise: &Quantise, unpacked: Unpacked, stream: Stream) -> Result<()> {
        let k = quantise.packing.k as usize;
        let grid = Grid::of_rows(quantise.to.rows, k, BLOCK_THREADS);
        let arguments = RowsArguments::new(quantise, unpacked, grid.block_threads)?;
        let wide = (k | arguments.group as usize).is_multiple_of(WIDE_ELEMENTS)
            && has_aligned_rows(quantise.from, WIDE_BYTES);
        let function = if wide { Function::RowsWide } else { Function::Rows };
        // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
        unsafe { self.launch(function as usize, arguments, grid, stream) }
    }

    pub(crate) unsafe fn dequantise(
        &self,
        gemm: &QuantGemm,
        step: &Dequantise,
        stream: Stream,
    ) -> Result<()> {
        let (out, is_aligned) = (step.out, |operand: Matrix| {
            has_aligned_rows(operand, DEQUANTISED_ELEMENTS * operand.dtype.size())
        });
        let wide = out.cols.is_multiple_of(DEQUANTISED_ELEMENTS)
            && is_aligned(out)
            && step.epilogue.bias.is_none_or(is_aligned);
        let (function, each) =
            if wide { (Function::DequantiseWide, DEQUANTISED_ELEMENTS) } else { (Function::Dequantise, 1) };
        let grid = Grid::of_threads(out.rows * out.cols / each);
        // SAFETY: the operands are valid, and the wide kernel is used only on aligned ones.
        unsafe { self.launch(function as usize, DequantiseArguments::new(gemm, step)?, grid, stream) }
    }

    /// All of `gemm`, from an `input` of 16-bit floats with aligned rows. Only one of bf16 may have `row_scales`.
    pub(crate) unsafe fn few_rows(
        &self,
        gemm: &QuantGemm,
        input: Matrix,
        row_scales: Option<Matrix>,
        stream: Stream,
    ) -> Result<()> {
        let ((m, k, n), codes) = (gemm.extents(), gemm.packing.format.codes);
        let form = 4 * number_of(codes) as usize
            + 2 * usize::from(input.dtype == DType::BF16)
            + usize::from(Layout::of(&gemm.packing).is_fine);
        let grid = Grid {
            blocks: n.div_ceil(TILE_FEATURES) * m.div_ceil(TILE_ROWS),
            block_threads: (k.div_ceil(WARP_UNITS * unit_codes(codes)) * WARP_THREADS).min(BLOCK_THREADS),
        };
        let arguments = FewRowsArguments::new(gemm, input, row_scales)?;
        // SAFETY: the caller keeps the operands and the stream valid.
        unsafe { self.launch(Function::FewRows as usize + form, arguments, grid, stream) }
    }
}
