//! Refuses the uses of LinearParallel for which ATB reports success and does the wrong thing.

use crate::{DataType, Error, Format, LinearParallelParam, ParallelType, QuantType, Result, Tensor};

/// lcoc pads rows to this many elements.
const ROW_ALIGNMENT: i64 = 256;
/// What the 2D kernel's buffer holds: padded columns times the larger side of the grid.
const TWO_DIM_COLUMNS: i64 = 204_800;
/// `FRACTAL_NZ` pads a matrix to a multiple of this many rows.
const NZ_ROWS: i64 = 16;
/// The weight-only kernel steps through a transposed weight's groups in blocks of this many elements.
const GROUP_BLOCK: i32 = 16;
/// x, the weight, its offset and scale, and the bias.
const MOST_INPUTS: usize = 5;
/// The most MiB of a domain's buffer that its size in bytes can express.
const MAX_BUFFER_MIB: u64 = 2043;

fn refuse_if(trapped: bool, why: &str) -> Result<()> {
    if trapped { Err(Error::Refused(format!("LinearParallel: {why}"))) } else { Ok(()) }
}

fn is_moe(param: &LinearParallelParam) -> bool {
    param.parallel_type.0 >= ParallelType::ALLTOALLVC_ALL_GATHER_GMM.0
}

/// Whether lcoc may run an all-reduce of this `(m, k, n)` in its serial mode, on any chip and with or without
/// `LCCL_DETERMINISTIC`.
///
/// That mode numbers its calls, and a kernel waits until its peers show the same number. The counter belongs to
/// the process and the rank number, not to the group, so any other group's calls could make it hang.
pub fn is_small_all_reduce(ranks: usize, (m, k, n): (usize, usize, usize)) -> bool {
    let outputs = m.saturating_mul(n);
    // The bounds are those of lcoc's tilings: the ones for 2 and 4 ranks, and the default one.
    match ranks {
        ..=4 => outputs <= 786_432 && k <= 8192,
        _ => outputs <= 1 << 22 || outputs.saturating_mul(k) as u64 <= 1 << 33,
    }
}

/// Whether it quantises in a way that came with 8.2.RC1. Older releases create the operation all the same.
pub(crate) fn needs_newer_quantisation(param: &LinearParallelParam) -> bool {
    let moves_rows = [ParallelType::LINEAR_REDUCE_SCATTER, ParallelType::ALL_GATHER_LINEAR];
    param.backend == "lcoc"
        && param.quant_type != QuantType::UNQUANT
        && (param.quant_type == QuantType::PER_TOKEN || moves_rows.contains(&param.parallel_type))
}

/// The inputs as ATB wants them described, if that is not how they are stored.
///
/// With a transposed weight, the kernel reads the offsets and scales of groups as `[n, groups]`, while the host
/// insists on `[groups, n]`. Callers describe them as they are stored, so that a table of the other order is refused.
pub(crate) fn relabelled(param: &LinearParallelParam, inputs: &[Tensor]) -> Option<[Tensor; MOST_INPUTS]> {
    let is_relabelled =
        param.backend == "lcoc" && param.quant_type == QuantType::PER_GROUP && param.trans_weight;
    (is_relabelled && inputs.len() <= MOST_INPUTS).then(|| {
        std::array::from_fn(|index| {
            let mut tensor = inputs.get(index).copied().unwrap_or(Tensor::ABSENT);
            if (2..4).contains(&index) && tensor.dims().len() == 2 {
                tensor.0.dims.swap(0, 1);
            }
            tensor
        })
    })
}

pub(crate) fn check_param(param: &LinearParallelParam) -> Result<()> {
    let two_dim = param.parallel_type == ParallelType::ALL_GATHER_LINEAR_REDUCE_SCATTER;
    let moe = is_moe(param);
    let quantised = param.quant_type != QuantType::UNQUANT;
    let buffer_mib = param.comm_domain.split_once(':').and_then(|(_, mib)| mib.parse::<u64>().ok());
    refuse_if(
        matches!(param.backend.as_str(), "hccl" | "lccl")
            && param.parallel_type != ParallelType::LINEAR_ALL_REDUCE,
        "backends hccl and lccl run an all-reduce whatever the type",
    )?;
    refuse_if(two_dim && param.has_residual, "the 2D kernel adds its bias out of bounds")?;
    refuse_if(moe && param.has_residual, "the MoE kernels take no bias")?;
    refuse_if(moe && param.moe_info.is_some_and(|moe| moe.tp_size > 1), "the MoE kernels ignore tp_size")?;
    refuse_if(
        moe && quantised && param.out_data_type == DataType::BF16,
        "the MoE kernels dequantise to f16 only",
    )?;
    refuse_if(two_dim && quantised, "the 2D kernel ignores quantisation")?;
    refuse_if(
        param.keep_intermediate && quantised,
        "the kernel that keeps the gathered input is not quantised",
    )?;
    refuse_if(
        param.quant_type == QuantType::PER_TOKEN && param.has_residual,
        "with a bias, ATB checks the per-token scale in its place: add the bias separately",
    )?;
    refuse_if(
        param.quant_type == QuantType::PER_GROUP
            && param.trans_weight
            && (param.quant_group_size <= 0 || param.quant_group_size % GROUP_BLOCK != 0),
        "the groups of a transposed weight must be a positive multiple of 16",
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
    if param.quant_type == QuantType::PER_TOKEN {
        // The MoE types have no offset before their scales, and two more inputs after them.
        let (by_channel, by_token) =
            if is_moe(param) { (rest.first(), rest.get(1)) } else { (rest.get(1), rest.last()) };
        let factors = by_token.map(|scale| scale.dims().iter().product());
        refuse_if(factors != Some(m), "the per-token scale must have one factor for each row")?;
        refuse_if(
            (x.dtype(), out.dtype()) == (DataType::INT8, DataType::BF16)
                && by_channel.is_some_and(|scale| scale.dtype() != DataType::FLOAT),
            "with per-token scales and bf16 output, the weight's scale is read as f32",
        )?;
    }
    refuse_if(
        param.parallel_type == ParallelType::LINEAR_REDUCE_SCATTER && leading == [1],
        "a reduce-scatter of one row would divide its columns",
    )?;
    let (weight_rows, weight_columns) = if param.trans_weight { (n, k) } else { (k, n) };
    let experts = param.moe_info.map_or(1, |moe| moe.local_expert_nums.into());
    refuse_if(
        is_moe(param) && !is_stack(weight, [experts, weight_rows, weight_columns]),
        "the weight must hold one matrix, with the k of x, for each local expert",
    )?;
    refuse_if(
        padding_overflows(m, k) || padding_overflows(weight_rows, weight_columns),
        "the padded copy of an operand has 2^31 elements or more, for which the workspace size overflows",
    )?;
    if param.quant_type != QuantType::UNQUANT && !is_moe(param) {
        check_quantised(param, x.dtype() == DataType::INT8, weight, [m, k, n])?;
    }
    let side = param.two_dim_tp_info.map_or(0, |grid| grid.ag_dim.max(grid.rs_dim));
    refuse_if(
        padded(k.max(n)) * i64::from(side) > TWO_DIM_COLUMNS,
        "k or n times the larger side of the grid exceeds 204800, which is all that the 2D buffer holds",
    )
}

fn check_quantised(
    param: &LinearParallelParam,
    is_w8a8: bool,
    weight: &Tensor,
    [m, k, n]: [i64; 3],
) -> Result<()> {
    let is_per_token = param.quant_type == QuantType::PER_TOKEN;
    refuse_if(is_per_token && !is_w8a8, "with per-token scales, a float x leaves the weight unconverted")?;
    refuse_if(is_w8a8 && param.quant_type == QuantType::PER_GROUP, "an int8 x takes no groups")?;
    refuse_if(
        is_per_token && is_small_all_reduce(param.rank_size as usize, (m as usize, k as usize, n as usize)),
        "a small all-reduce applies each rank's per-token scales after the sum",
    )?;
    let [rows, columns] = if param.trans_weight { [n, k] } else { [k, n] };
    let is_tiled = weight.format() == Format::FRACTAL_NZ;
    let [height, width] = Format::INT8_TILE.map(|extent| extent as i64);
    refuse_if(
        is_tiled && weight.dims().len() == 2 && (rows % height != 0 || columns % width != 0),
        "a FRACTAL_NZ weight of two dimensions must be whole tiles, or the kernel reads past its bytes",
    )?;
    refuse_if(
        is_tiled && param.trans_weight && (n % width != 0 || n > u16::MAX.into()),
        "the kernel misplaces the strips of a transposed FRACTAL_NZ weight, unless n is a multiple of 32 below 65536",
    )?;
    // Rows are padded to 512 bytes. A float x has the weight expanded even if its rows need no padding.
    let overflows = |rows: i64, columns: i64, alignment: i64| {
        rows.saturating_mul((columns + alignment - 1) / alignment * alignment) > i32::MAX.into()
    };
    let alignment = if is_w8a8 { 2 * ROW_ALIGNMENT } else { ROW_ALIGNMENT };
    let copies_weight = !is_tiled && (!is_w8a8 || columns % alignment != 0);
    refuse_if(
        (k % alignment != 0 && overflows(m, k, alignment))
            || (copies_weight && overflows(rows, columns, alignment)),
        "the copy of a quantised operand has 2^31 elements or more, for which the workspace size overflows",
    )
}

/// Whether the tensor is `count` matrices of these extents, plain or in the tiles of `FRACTAL_NZ`.
fn is_stack(tensor: &Tensor, [count, rows, columns]: [i64; 3]) -> bool {
    let covers = |tiled: i64, extent: i64, tile: i64| (extent..extent + tile).contains(&tiled);
    match *tensor.dims() {
        [r, c] => [1, r, c] == [count, rows, columns],
        [e, r, c] => [e, r, c] == [count, rows, columns],
        [e, tiles, r, width] => {
            e == count && covers(r, rows, NZ_ROWS) && covers(tiles * width, columns, width)
        }
        _ => false,
    }
}

fn padded(columns: i64) -> i64 {
    (columns + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT
}

fn padding_overflows(rows: i64, columns: i64) -> bool {
    columns % ROW_ALIGNMENT != 0 && rows.saturating_mul(padded(columns)) > i32::MAX.into()
}
