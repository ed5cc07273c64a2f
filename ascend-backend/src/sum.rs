//! The sum kernel: parts, epilogue, residual and norm.

use atb_sys::Param;
use coc_core::{Activation, DType, Epilogue, Norm, Reduction, Result, Sum};

use crate::f32_value::F32Value;
use crate::launcher::Launcher;
use crate::view::View;

pub fn run(launcher: &mut Launcher, sum: &Sum, reduction: Reduction) -> Result<()> {
    // Every field is named, so that a new one cannot be ignored.
    let Sum { first, count: _, stride: _, epilogue: _, residual, norm, out } = *sum;
    if residual.is_none() && norm.is_none() {
        return write_result(launcher, sum, out.into());
    }
    let mut operands = [Some(first), residual, norm.map(|norm| norm.weight)].into_iter().flatten();
    let is_16_bit = out.dtype != DType::F32 && operands.all(|operand| operand.dtype == out.dtype);
    // An offset would have to be rounded into the weight.
    if reduction == Reduction::Fast && is_16_bit && norm.is_none_or(|norm| norm.offset == 0.0) {
        finish_in_16_bits(launcher, sum)
    } else {
        finish_in_f32(launcher, sum)
    }
}

/// Writes `epilogue(from)` to `to`, rounded once. Without a gate, `to` may be `from` itself.
pub fn apply_epilogue(launcher: &mut Launcher, from: View, epilogue: Epilogue, to: View) -> Result<()> {
    if epilogue.is_none() {
        return launcher.copy(from, to);
    }
    let is_swiglu = epilogue == Epilogue { bias: None, activation: Activation::Silu, gated: true };
    if is_swiglu && from.dtype == to.dtype && launcher.npu.has_norm_and_swiglu() {
        let (from, gated) = (launcher.dense(from, from.dtype)?, launcher.dense_target(to, to.dtype)?);
        launcher.swiglu(from, gated)?;
        return launcher.copy(gated, to);
    }
    F32Value::of(launcher, from)?.finish(epilogue, to)
}

/// Writes what comes before the residual to `to`.
fn write_result(launcher: &mut Launcher, sum: &Sum, to: View) -> Result<()> {
    match sum.count {
        0 if sum.epilogue.is_none() => launcher.fill(to, 0.0),
        1 => apply_epilogue(launcher, sum.first.into(), sum.epilogue, to),
        _ => add_parts(launcher, sum)?.finish(sum.epilogue, to),
    }
}

fn add_parts<'l, 'a, 'q>(launcher: &'l mut Launcher<'a, 'q>, sum: &Sum) -> Result<F32Value<'l, 'a, 'q>> {
    let part = |index: usize| View::from(sum.first.offset(index * sum.stride));
    let first = if sum.count == 0 {
        let zeros =
            launcher.temporary(DType::F32, [1, sum.out.rows, sum.epilogue.result_cols(sum.out.cols)])?;
        launcher.fill(zeros, 0.0).map(|()| zeros)?
    } else {
        part(0)
    };
    let mut total = F32Value::of(launcher, first)?;
    (1..sum.count).try_for_each(|index| total.add(part(index)))?;
    Ok(total)
}

/// Rounds only the residual and the output.
fn finish_in_f32(launcher: &mut Launcher, sum: &Sum) -> Result<()> {
    let mut value = add_parts(launcher, sum)?;
    value.apply_epilogue(sum.epilogue)?;
    if let Some((residual, norm)) = sum.residual.zip(sum.norm)
        && residual.dtype == DType::F32
        && value.launcher.npu.libraries.aclnn.has_inplace_add_rms_norm()
    {
        value.add_and_norm(residual.into(), norm)?;
        return value.store(sum.out.into());
    }
    if let Some(residual) = sum.residual.map(View::from) {
        value.add(residual)?;
        value.store(residual)?;
        if sum.norm.is_none() {
            return value.launcher.copy(residual, sum.out.into());
        } else if residual.dtype != DType::F32 {
            value.load(residual)?;
        }
    }
    sum.norm.map_or(Ok(()), |norm| value.norm(norm))?;
    value.store(sum.out.into())
}

/// One operator adds and norms. This suits only `fast` mode: the result is rounded before the residual is added,
/// Huawei's kernels round the normed value before the weight multiplies it, and some norm the unrounded total.
fn finish_in_16_bits(launcher: &mut Launcher, sum: &Sum) -> Result<()> {
    let (out, dtype, residual) = (View::from(sum.out), sum.out.dtype, sum.residual.map(View::from));
    let norm = sum.norm.map(|Norm { weight, eps, offset: _ }| (View::from(weight), eps));
    if let (Some(residual), Some((weight, eps))) = (residual, norm)
        && launcher.npu.libraries.aclnn.has_inplace_add_rms_norm()
    {
        let (result, total) = (launcher.dense_target(out, dtype)?, launcher.dense(residual, dtype)?);
        write_result(launcher, sum, result)?;
        launcher.add_and_norm_in_place([result, total], weight, eps)?;
        launcher.copy(total, residual)?;
        return launcher.copy(result, out);
    }

    let result = if sum.count == 1 && sum.epilogue.is_none() {
        launcher.dense(sum.first.into(), dtype)?
    } else {
        let result = launcher.temporary(dtype, out.dims)?;
        write_result(launcher, sum, result).map(|()| result)?
    };
    let target = launcher.target_apart_from(out, &[result, residual.unwrap_or(result)])?;
    match (residual, norm) {
        (Some(residual), Some((weight, eps))) => {
            let (terms, total) =
                ([result, launcher.dense(residual, dtype)?], launcher.temporary(dtype, out.dims)?);
            launcher.add_and_norm(terms, weight, eps, [target, total])?;
            launcher.copy(total, residual)?;
        }
        (Some(residual), None) => {
            let terms = [result, launcher.dense(residual, dtype)?];
            launcher.atb(&Param::Add, &terms, &[target])?;
            if residual != out {
                launcher.copy(target, residual)?;
            }
        }
        (None, Some((weight, eps))) => launcher.norm(result, weight, eps, target)?,
        (None, None) => launcher.copy(result, target)?,
    }
    launcher.copy(target, out)
}
