//! The product with a quantised weight: by one of aclnn's matmuls if it gives the right values, or else in slabs.

use coc_core::quant::{QuantGemm, SlabStep, Slabs};
use coc_core::{DType, Epilogue, Error, Kernel, Matrix, Reduction, Result};

use super::rows::Rows;
use super::weight::StoredWeight;
use crate::f32_value::F32Value;
use crate::launcher::Launcher;
use crate::view::View;
use crate::{gemm, sum};

/// The size of a slab. The temporaries that widen it take some times as much.
const SLAB_BYTES: usize = 8 << 20;

pub fn multiply(launcher: &mut Launcher, gemm: &QuantGemm, reduction: Reduction) -> Result<()> {
    // Every field is named, so that a new one cannot be ignored.
    let QuantGemm { a, given, weight, packing, first_col: _, dtype, out, epilogue } = *gemm;
    gemm::check_dtype(dtype)?;
    let (weight, npu) = (StoredWeight::new(weight.ptr, packing), launcher.npu);
    let rows = match packing.format.input {
        None => None,
        Some(_) if gemm.has_quantised_rows() => Some(Rows::stored_in(a, &packing)?),
        Some(_) => Some(Rows::of(launcher, a.into(), given.map(|bytes| bytes.ptr), &packing)?),
    };
    let is_whole = gemm.cols() == (0..packing.extents().1);
    let may_round = out.dtype == dtype && gemm::may_round_before(&epilogue, reduction);
    if let Some(rows) = rows.filter(|_| is_whole && weight.suits_w8a8(npu)) {
        return multiply_codes(launcher, gemm, rows, &weight, may_round);
    }
    // The weight-only matmul may give other bits on each run, and has no factor to keep quantised rows within f16.
    let takes_input = reduction == Reduction::Fast && (rows.is_none() || dtype == DType::BF16);
    if let Some(group) = weight.suits_weight_only(npu, dtype).filter(|_| is_whole && may_round && takes_input)
    {
        let input = match rows {
            Some(rows) => rows.values(launcher, dtype)?,
            None => launcher.dense(a.into(), dtype)?,
        };
        let tables = weight.tables(launcher, dtype)?;
        return in_16_bits(launcher, gemm, |launcher, product| {
            launcher.multiply_weight_only(input, weight.matrix(), tables, group, product)
        });
    }
    multiply_in_slabs(launcher, gemm, rows, &weight, reduction)
}

fn product_dims(gemm: &QuantGemm) -> [usize; 3] {
    let (m, _, n) = gemm.extents();
    [1, m, n]
}

/// Has `write` make the dense product in the call's dtype, and applies the epilogue.
fn in_16_bits(
    launcher: &mut Launcher,
    gemm: &QuantGemm,
    write: impl FnOnce(&mut Launcher, View) -> Result<()>,
) -> Result<()> {
    let product = match gemm.epilogue.gated {
        true => launcher.temporary(gemm.dtype, product_dims(gemm))?,
        false => launcher.dense_target(gemm.out.into(), gemm.dtype)?,
    };
    launcher.scoped(|launcher| write(launcher, product))?;
    sum::apply_epilogue(launcher, product, gemm.epilogue, gemm.out.into())
}

fn multiply_codes(
    launcher: &mut Launcher,
    gemm: &QuantGemm,
    rows: Rows,
    weight: &StoredWeight,
    may_round: bool,
) -> Result<()> {
    let (codes, scales) = (launcher.dense(rows.codes, DType::I8)?, weight.factors());
    if may_round && rows.zero_points.is_none() {
        let row_scales = launcher.dense(rows.scales, DType::F32)?;
        return in_16_bits(launcher, gemm, |launcher, product| {
            launcher.multiply_codes(codes, Some(row_scales), weight.matrix(), scales, product)
        });
    }
    let sums = launcher.temporary(DType::I32, product_dims(gemm))?;
    launcher.scoped(|launcher| launcher.multiply_codes(codes, None, weight.matrix(), scales, sums))?;
    let mut result = F32Value::of(launcher, sums)?;
    // Each row has its owner's zero point, so the matmul's bias cannot hold this term.
    if let Some((zero_points, corrections)) = rows.zero_points.zip(weight.corrections()) {
        let term = sums.reinterpreted(DType::F32);
        result.launcher.multiply_elements(zero_points, corrections, term)?;
        result.add(term)?;
    }
    result.multiply(scales)?;
    result.multiply(rows.scales)?;
    result.finish(gemm.epilogue, gemm.out.into())
}

/// The general path. Both operands lack a factor for each row, which the f32 product gets afterwards.
fn multiply_in_slabs(
    launcher: &mut Launcher,
    gemm: &QuantGemm,
    rows: Option<Rows>,
    weight: &StoredWeight,
    reduction: Reduction,
) -> Result<()> {
    let (input, row_factors) = match rows {
        Some(rows) => rows.factored(launcher, gemm.dtype).map(|(input, factors)| (input, Some(factors)))?,
        None => (launcher.dense(gemm.a.into(), gemm.dtype)?, None),
    };
    let product = launcher.temporary(DType::F32, product_dims(gemm))?;
    let matrix = |view: View| Matrix::packed(view.ptr, view.dtype, view.dims[1], view.dims[2]);
    let plain = QuantGemm { out: matrix(product), epilogue: Epilogue::NONE, ..*gemm };
    let slabs = Slabs::new(&plain, gemm.dtype, SLAB_BYTES);
    launcher.scoped(|launcher| {
        let memory = launcher.temporary(DType::U8, [1, 1, slabs.bytes()])?;
        slabs.run(matrix(input), memory.ptr, |step| {
            launcher.scoped(|launcher| match step {
                SlabStep::Widen(features, slab) => weight.widen(launcher, features, slab.into()),
                SlabStep::Launch(Kernel::Gemm(part)) => gemm::run(launcher, &part, reduction),
                SlabStep::Launch(_) => Err(Error::backend("a slab without an epilogue needs only its GEMM")),
            })
        })
    })?;
    let mut result = F32Value::of(launcher, product)?;
    result.multiply(weight.factors().slice_cols(gemm.cols()))?;
    row_factors.map_or(Ok(()), |factors| result.multiply(factors))?;
    result.finish(gemm.epilogue, gemm.out.into())
}
