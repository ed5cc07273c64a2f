//! The launches of each path, as values, so that a call and its reservation cannot disagree.

use coc_core::quant::{QuantGemm, Quantise, SlabStep, Slabs};
use coc_core::schedule::Schedule;
use coc_core::{DType, Epilogue, Error, Gemm, Kernel, Matrix, Result};

use super::path::Path;
use crate::gemm::cublaslt::{Scales, Scaling};
use crate::gemm::staging::{STAGING_BYTES, Staging};
use crate::kernels::quantised::{Dequantise, Form, Layout, Native, Unpacked, f16_factor};
use crate::kernels::{WIDE_BYTES, has_aligned_rows};

/// Staged rows start on a line of the GPU's cache.
const CACHE_LINE: usize = 128;

pub(super) enum Step {
    /// Quantises the input, unless `from` is `to`, and unpacks it.
    Rows(Quantise, Unpacked),
    /// The first feature, and what the values are multiplied with.
    Widen((usize, f32), Matrix),
    Copy {
        from: Matrix,
        to: Matrix,
    },
    Floats(Gemm),
    Codes(Gemm, Scales),
    Dequantise(Dequantise),
    FewRows {
        input: Matrix,
        row_scales: Option<Matrix>,
    },
}

struct Steps<'a, F> {
    gemm: &'a QuantGemm,
    memory: *mut u8,
    used: usize,
    step: F,
}

/// Gives `step` each launch that multiplies all rows of `gemm` on `path`, and returns how much of `memory` they use.
pub(super) fn for_each_step(
    path: Path,
    gemm: &QuantGemm,
    memory: *mut u8,
    step: impl FnMut(Step) -> Result<()>,
) -> Result<usize> {
    let mut steps = Steps { gemm, memory, used: 0, step };
    match path {
        Path::Direct(scaling) => steps.direct(scaling),
        Path::Staged(scaling) => steps.staged(scaling),
        Path::FewRows => steps.few_rows(),
        Path::General => steps.general(),
    }?;
    Ok(steps.used)
}

impl<F: FnMut(Step) -> Result<()>> Steps<'_, F> {
    fn take(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        let matrix = Matrix::packed(self.memory.wrapping_add(self.used), dtype, rows, cols);
        self.used += matrix.bytes().next_multiple_of(Schedule::ALIGNMENT);
        matrix
    }

    /// A matrix with a row for each of the input's.
    fn take_aligned(&mut self, dtype: DType, cols: usize) -> Matrix {
        self.take(dtype, self.gemm.out.rows, cols.next_multiple_of(CACHE_LINE / dtype.size()))
            .slice_cols(0..cols)
    }

    fn take_scales(&mut self, groups: usize) -> Matrix {
        self.take(DType::F32, groups, self.gemm.out.rows)
    }

    /// The quantised rows of the input.
    fn rows(&mut self, unpacked: Unpacked) -> Result<Matrix> {
        let QuantGemm { a, given, packing, .. } = *self.gemm;
        let bytes = packing.row_layout().map_or(0, |layout| layout.bytes);
        let to = if self.gemm.has_quantised_rows() { a } else { self.take_aligned(DType::U8, bytes) };
        (self.step)(Step::Rows(Quantise { from: a, given, packing, to }, unpacked))?;
        Ok(to)
    }

    fn multiply_codes(
        &mut self,
        rows: Matrix,
        scales: Scales,
        epilogue: Epilogue,
        out: Matrix,
    ) -> Result<()> {
        let layout = Layout::of(&self.gemm.packing);
        let dtype = if layout.native == Some(Native::Int8) { DType::I8 } else { DType::F8E4M3 };
        // Both sides are padded with zeros to the weight's pitch.
        let a = Matrix { dtype, cols: layout.pitch, ..rows };
        let b = Matrix::packed(self.gemm.weight.ptr, dtype, self.gemm.packing.n as usize, layout.pitch);
        (self.step)(Step::Codes(
            Gemm { epilogue, ..Gemm::new(a, b.slice_rows(self.gemm.cols()), true, out) },
            scales,
        ))
    }

    /// A product in which cuBLASLt applies all scales.
    fn multiply_scaled(&mut self, scaling: Scaling, epilogue: Epilogue, out: Matrix) -> Result<()> {
        let QuantGemm { given, weight, packing, first_col, .. } = *self.gemm;
        let (layout, groups) = (Layout::of(&packing), packing.format.groups(packing.k as usize));
        let row_scales = (scaling != Scaling::Tensor).then(|| self.take_scales(groups));
        let rows = self.rows(Unpacked { scales: row_scales, ..Unpacked::default() })?;
        let first_entry = first_col / layout.block_rows * layout.block_stride;
        let of_b = weight.ptr.wrapping_add(layout.scales_at + first_entry * size_of::<f32>());
        let of_a = row_scales.or(given).unwrap_or(Matrix::EMPTY).ptr;
        self.multiply_codes(rows, Scales { scaling, of_a, of_b }, epilogue, out)
    }

    fn direct(&mut self, scaling: Scaling) -> Result<()> {
        self.multiply_scaled(scaling, self.gemm.epilogue, self.gemm.out)
    }

    fn staged(&mut self, scaling: Scaling) -> Result<()> {
        let (QuantGemm { packing, epilogue, out, .. }, (m, _, n)) = (*self.gemm, self.gemm.extents());
        let (format, is_int8) = (packing.format, Layout::of(&packing).native == Some(Native::Int8));
        let product = self.take(if is_int8 { DType::I32 } else { DType::F32 }, m, n);
        let (mut rows, lacks_weight_scales) = (Unpacked::default(), scaling == Scaling::None);
        if lacks_weight_scales {
            let has_zero_point =
                format.has_zero_point || format.input.is_some_and(|input| input.has_zero_point);
            rows.scales = Some(self.take_scales(1));
            rows.terms = has_zero_point.then(|| self.take(DType::I32, m, 2));
            let codes = self.rows(rows)?;
            self.multiply_codes(codes, Scales::NONE, Epilogue::NONE, product)?;
        } else {
            self.multiply_scaled(scaling, Epilogue::NONE, product)?;
        }
        (self.step)(Step::Dequantise(Dequantise { product, lacks_weight_scales, rows, epilogue, out }))
    }

    fn few_rows(&mut self) -> Result<()> {
        let (a, k) = (self.gemm.a, self.gemm.packing.k as usize);
        let Some(layout) = self.gemm.packing.row_layout() else {
            // A reservation has no addresses, so the memory is taken in any case.
            let (copy, is_aligned) = (self.take_aligned(a.dtype, k), has_aligned_rows(a, WIDE_BYTES));
            if !is_aligned {
                (self.step)(Step::Copy { from: a, to: copy })?;
            }
            return (self.step)(Step::FewRows { input: if is_aligned { a } else { copy }, row_scales: None });
        };
        let (input, scales) = (self.take_aligned(DType::BF16, k), Some(self.take_scales(layout.scales)));
        self.rows(Unpacked { scales, terms: None, floats: Some((input, Form::Unscaled)) })?;
        (self.step)(Step::FewRows { input, row_scales: scales })
    }

    fn general(&mut self) -> Result<()> {
        let (QuantGemm { mut a, packing, dtype, .. }, (m, k, _)) = (*self.gemm, self.gemm.extents());
        // f16 has too little range for codes times their scales, so some of each scale is applied to the product.
        let is_f16 = dtype == DType::F16;
        let (factor, mut row_scales) = (if is_f16 { f16_factor(&packing) } else { 1.0 }, None);
        if packing.format.input.is_some() {
            (a, row_scales) = (self.take(dtype, m, k), is_f16.then(|| self.take_scales(1)));
            let floats = Some((a, if is_f16 { Form::Relative } else { Form::Scaled }));
            self.rows(Unpacked { scales: row_scales, terms: None, floats })?;
        }
        let slabs = Slabs::new(self.gemm, dtype, STAGING_BYTES);
        let memory = self.take(DType::U8, 1, slabs.bytes()).ptr;
        let after_slab = self.used;
        slabs.run(a, memory, |step| match step {
            SlabStep::Widen(features, to) => (self.step)(Step::Widen((features.start, factor), to)),
            SlabStep::Launch(Kernel::Copy { from, to }) => (self.step)(Step::Copy { from, to }),
            SlabStep::Launch(Kernel::Gemm(gemm)) => {
                let gemm = Gemm { scale: factor.recip(), ..gemm };
                match row_scales {
                    Some(scales) => self.multiply_then_scale(&gemm, scales, after_slab),
                    None => (self.step)(Step::Floats(gemm)),
                }
            }
            SlabStep::Launch(_) => Err(Error::backend("a slab needs a kernel that is not a copy or a GEMM")),
        })
    }

    /// Every slab stages its product at the same place, `at`.
    fn multiply_then_scale(&mut self, gemm: &Gemm, row_scales: Matrix, at: usize) -> Result<()> {
        let staging = Staging::of_result(gemm, gemm.out.rows);
        self.used = self.used.max(at + staging.bytes());
        for (rows, product) in staging.pieces(gemm.out.rows, self.memory.wrapping_add(at)) {
            let a = gemm.a.slice_rows(rows.clone());
            (self.step)(Step::Floats(Gemm { a, out: product, epilogue: Epilogue::NONE, ..*gemm }))?;
            (self.step)(Step::Dequantise(Dequantise {
                product,
                lacks_weight_scales: false,
                rows: Unpacked { scales: Some(row_scales.slice_cols(rows.clone())), ..Unpacked::default() },
                epilogue: gemm.epilogue,
                out: gemm.out.slice_rows(rows),
            }))?;
        }
        Ok(())
    }
}
