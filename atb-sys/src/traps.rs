//! Refuses the uses of LinearParallel for which ATB reports success and does the wrong thing.

use crate::{DataType, Error, LinearParallelParam, ParallelType, QuantType, Result, Tensor};

/// lcoc pads rows to this many elements.
const ROW_ALIGNMENT: i64 = 256;
/// What the 2D kernel's buffer holds: padded columns times the larger side of the grid.
const TWO_DIM_COLUMNS: i64 = 204_800;
/// The most MiB of a domain's buffer that its size in bytes can express.
const MAX_BUFFER_MIB: u64 = 2043;

fn refuse_if(trapped: bool, why: &str) -> Result<()> {
    if trapped { Err(Error::Refused(format!("LinearParallel: {why}"))) } else { Ok(()) }
}

pub(crate) fn check_param(param: &LinearParallelParam) -> Result<()> {
    let two_dim = param.parallel_type == ParallelType::ALL_GATHER_LINEAR_REDUCE_SCATTER;
    let moe = param.parallel_type.0 >= ParallelType::ALLTOALLVC_ALL_GATHER_GMM.0;
    let quantised = param.quant_type != QuantType::UNQUANT;
    let buffer_mib = param.comm_domain.split_once(':').and_then(|(_, mib)| mib.parse::<u64>().ok());
    refuse_if(
        matches!(param.backend.as_str(), "hccl" | "lccl")
            && param.parallel_type != ParallelType::LINEAR_ALL_REDUCE,
        "backends hccl and lccl run an all-reduce whatever the type",
    )?;
    refuse_if(two_dim && param.has_residual, "the 2D kernel adds its bias out of bounds")?;
    refuse_if(moe && param.has_residual, "the MoE kernels take no bias")?;
    refuse_if(two_dim && quantised, "the 2D kernel ignores quantisation")?;
    refuse_if(
        param.keep_intermediate && quantised,
        "the kernel that keeps the gathered input is not quantised",
    )?;
    refuse_if(buffer_mib > Some(MAX_BUFFER_MIB), "a domain's buffer overflows above 2043 MiB")
}

/// Call this only with tensors that InferShape has accepted.
pub(crate) fn check_tensors(
    param: &LinearParallelParam,
    inputs: &[Tensor],
    outputs: &[Tensor],
) -> Result<()> {
    let ([x, weight, rest @ ..], [out, ..]) = (inputs, outputs) else { return Ok(()) };
    let (Some((&k, leading)), Some(&n)) = (x.dims().split_last(), out.dims().last()) else { return Ok(()) };
    if param.backend != "lcoc" {
        return Ok(());
    }
    let m = leading.iter().fold(1_i64, |rows, &extent| rows.saturating_mul(extent));
    if param.quant_type == QuantType::UNQUANT {
        // With a bias, ATB skips its own table of dtypes.
        let bias = rest.first().filter(|_| param.has_residual);
        let uniform = [weight, out].into_iter().chain(bias).all(|tensor| tensor.dtype() == x.dtype());
        let narrow = matches!(x.dtype(), DataType::FLOAT16 | DataType::BF16);
        refuse_if(!(uniform && narrow), "unquantised tensors must all be f16 or all be bf16")?;
    }
    if param.quant_type == QuantType::PER_TOKEN && param.moe_info.is_none() {
        let factors = rest.last().map(|scale| scale.dims().iter().product());
        refuse_if(factors != Some(m), "the per-token scale must have one factor for each row")?;
    }
    refuse_if(
        param.parallel_type == ParallelType::LINEAR_REDUCE_SCATTER && leading == [1],
        "a reduce-scatter of one row would divide its columns",
    )?;
    let (weight_rows, weight_columns) = if param.trans_weight { (n, k) } else { (k, n) };
    refuse_if(
        padding_overflows(m, k) || padding_overflows(weight_rows, weight_columns),
        "the padded copy of an operand has 2^31 elements or more, for which the workspace size overflows",
    )?;
    let side = param.two_dim_tp_info.map_or(0, |grid| grid.ag_dim.max(grid.rs_dim));
    refuse_if(
        padded(k.max(n)) * i64::from(side) > TWO_DIM_COLUMNS,
        "k or n times the larger side of the grid exceeds 204800, which is all that the 2D buffer holds",
    )
}

fn padded(columns: i64) -> i64 {
    (columns + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT
}

fn padding_overflows(rows: i64, columns: i64) -> bool {
    columns % ROW_ALIGNMENT != 0 && rows.saturating_mul(padded(columns)) > i32::MAX.into()
}
