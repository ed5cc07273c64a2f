//! The product of floats.

use atb_sys::{LinearParam, Param};
use coc_core::{DType, Epilogue, Error, Float, Gemm, Reduction, Result};

use crate::f32_value::F32Value;
use crate::launcher::Launcher;
use crate::sum;
use crate::view::View;

pub fn check_dtype(dtype: DType) -> Result<()> {
    match dtype.float()? {
        Float::F16 | Float::BF16 => Ok(()),
        Float::F32 => {
            Err(Error::unsupported("the Ascend backend multiplies f16 and bf16 only: lcoc has no f32"))
        }
    }
}

/// Whether a product may be rounded to 16 bits before its epilogue, as lcoc's is.
///
/// Where a bias cancels most of a product, a gate would multiply that rounding error by its other half.
pub fn may_round_before<R>(epilogue: &Epilogue<R>, reduction: Reduction) -> bool {
    epilogue.is_none() || (reduction == Reduction::Fast && !(epilogue.gated && epilogue.bias.is_some()))
}

pub fn run(launcher: &mut Launcher, gemm: &Gemm, reduction: Reduction) -> Result<()> {
    // Every field is named, so that a new one cannot be ignored.
    let Gemm { a, a_transposed, b, b_transposed, panels_from: _, out, scale, accumulate, epilogue, batch } =
        *gemm;
    let (bias, dtype) = (epilogue.bias, b.dtype);
    check_dtype(dtype)?;
    // ATB cannot transpose an f16 `a` when it adds into f32, so the staging copy does it.
    let a = View::stack(a, batch.count, batch.a_stride).transposed_if(a_transposed);
    let b = View::stack(b, batch.count, batch.b_stride);
    let out = View::stack(out, batch.count, batch.out_stride);
    let product_dims = [out.dims[0], out.dims[1], epilogue.result_cols(out.dims[2])];
    let linear = LinearParam { transpose_b: b_transposed, ..LinearParam::default() };

    let may_round = may_round_before(&epilogue, reduction);
    let bias_suits = bias.is_none_or(|bias| bias.dtype == dtype && batch.count == 1);
    if out.dtype == dtype && scale == 1.0 && may_round && bias_suits {
        let (a, b) = (launcher.dense(a, dtype)?, launcher.dense(b, dtype)?);
        let product = if epilogue.gated {
            launcher.temporary(dtype, product_dims)?
        } else {
            launcher.dense_target(out, dtype)?
        };
        let (inputs, has_bias) = ([a, b, bias.map_or(a, View::from)], bias.is_some());
        let param = Param::Linear(LinearParam { has_bias, ..linear });
        launcher.atb(&param, &inputs[..2 + usize::from(has_bias)], &[product])?;
        return sum::apply_epilogue(launcher, product, Epilogue { bias: None, ..epilogue }, out);
    }

    let in_place = accumulate && scale == 1.0 && launcher.npu.is_a2_or_a3;
    let product = match (in_place, accumulate || epilogue.gated) {
        (true, _) => launcher.dense(out, DType::F32)?,
        (false, true) => launcher.temporary(DType::F32, product_dims)?,
        (false, false) => launcher.dense_target(out, DType::F32)?,
    };
    if launcher.npu.is_a2_or_a3 {
        if !in_place {
            launcher.fill(product, 0.0)?;
        }
        let inputs = [launcher.dense(a, dtype)?, launcher.dense(b, dtype)?, product];
        launcher.atb(&Param::Linear(LinearParam { en_accum: true, ..linear }), &inputs, &[product])?;
    } else {
        // Widening loses nothing, and is the only way to an f32 product that all releases offer here.
        let a = if a.dtype == dtype { a } else { launcher.dense(a, dtype)? };
        let (a, b) = (launcher.dense(a, DType::F32)?, launcher.dense(b, DType::F32)?);
        launcher.gemm_f32(a, b.transposed_if(b_transposed), product)?;
    }
    let mut result = F32Value::of(launcher, product)?;
    if scale != 1.0 {
        result.scale(scale)?;
    }
    if accumulate && !in_place {
        result.add(out)?;
    }
    result.finish(epilogue, out)
}
