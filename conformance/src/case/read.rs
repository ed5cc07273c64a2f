//! Reading a case file.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::str::FromStr;

use coc_core::limits::MAX_RANKS;
use coc_core::{Access, NormOptions, Role, name_all, require};
use coc_ops::__private::{available_memory, dtype_stored_as, stored_dtype};
use coc_ops::{DType, Error, Grid2d, Op, Result, WeightLayout, f16};
use safetensors::tensor::TensorView as Stored;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::metadata::{Metadata, bits, block, boolean, dtype, number, numbers, real};
use super::validate::validate_required;
use super::{Case, RankTensors, expected_name};
use crate::host::CODES;
use crate::quant::QuantOptions;
use crate::{HostTensor, Values, e4m3};

/// The largest case file.
const MAX_FILE_BYTES: u64 = 64 << 30;

impl Case {
    /// Reads and validates a case file. `supplied` gives, by key, metadata that the file may lack.
    ///
    /// It also returns the names of the tensors that it ignored. Errors name the file.
    pub fn read(path: &Path, supplied: &[(String, String)]) -> Result<(Self, Vec<String>)> {
        let read = || {
            let unreadable = |error| Error::invalid(format!("it cannot be read: {error}"));
            let about = fs::metadata(path).map_err(unreadable)?;
            require!(about.is_file(), "it is not a regular file")?;
            // Reading holds the file's bytes, and tensors that take up to four times as much once widened.
            let limit = MAX_FILE_BYTES.min(available_memory().map_or(u64::MAX, |free| free / 5));
            let len = about.len();
            require!(
                len <= limit,
                "it is too large: {len} bytes, where the limit with the available memory is {limit}"
            )?;
            Self::parse(&fs::read(path).map_err(unreadable)?, supplied)
        };
        read().map_err(|error| error.context(path.display()))
    }

    /// As `read`, from the file's bytes.
    pub fn parse(bytes: &[u8], supplied: &[(String, String)]) -> Result<(Self, Vec<String>)> {
        let damaged = |error| describe_damage(bytes, &error);
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let metadata = Metadata { stored: header.metadata().clone().unwrap_or_default(), supplied };
        let file = SafeTensors::deserialize(bytes).map_err(damaged)?;

        let op: Op = metadata.require("op", |text| {
            let op = Op::from_str(text).ok().filter(|op| op.has_matmul());
            let known = Op::FUSED.map(Op::name).join(", ");
            op.ok_or_else(|| Error::invalid(format!("unknown op {text:?}: expected one of {known}")))
        })?;
        let grid = op.has_grid().then(|| -> Result<_> {
            let (ag_dim, rs_dim) = (metadata.require("ag_dim", number)?, metadata.require("rs_dim", number)?);
            Ok(Grid2d::new(ag_dim, rs_dim, metadata.require("inner_dim_is_ag", boolean)?))
        });
        let (ranks, ignored) = read_ranks(&file)?;
        // Inferring the layout needs every input and weight.
        validate_required(op, &ranks)?;
        let case = Self {
            op,
            layout: metadata.get("weight_layout", str::parse)?.map_or_else(|| infer_layout(&ranks), Ok)?,
            quant: read_quant(&metadata, &ranks)?,
            activation: metadata.get("activation", str::parse)?.unwrap_or_default(),
            gated: metadata.get("gated", boolean)?.unwrap_or(false),
            norm: read_norm(&metadata, &ranks)?,
            counts: metadata.get("counts", numbers)?,
            output_dtype: metadata.get("output_dtype", dtype)?,
            grid: grid.transpose()?,
            exact: metadata.get("exact", boolean)?.unwrap_or(false),
            expected_flops: metadata.get("expected_flops", numbers)?,
            ranks,
        };
        case.validate()?;
        Ok((case, ignored))
    }
}

#[expect(clippy::wildcard_enum_match_arm, reason = "the other errors are clear in their own words")]
fn describe_damage(bytes: &[u8], error: &SafeTensorError) -> Error {
    let starts_well = bytes.get(8) == Some(&b'{');
    Error::invalid(match error {
        _ if bytes.is_empty() => "it is empty, not a safetensors file",
        SafeTensorError::HeaderTooSmall => "it is cut short, or not a safetensors file: it has no header",
        SafeTensorError::InvalidHeaderLength if starts_well => {
            "it is cut short: the safetensors header is truncated"
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            "it is cut short or has trailing bytes: its length is not what its safetensors header says"
        }
        _ => return Error::invalid(format!("it is not a valid safetensors file: {error}")),
    })
}

/// A norm has no default eps, since models differ in it. Its constants mean nothing without a weight.
fn read_norm(metadata: &Metadata, ranks: &[RankTensors]) -> Result<Option<NormOptions>> {
    let offset = metadata.get("norm_offset", real)?.unwrap_or(0.0);
    if ranks.iter().any(|rank| rank.operands[Role::NormWeight].is_some()) {
        let eps =
            metadata.require("norm_eps", real).map_err(|error| error.context("it has a norm weight"))?;
        return Ok(Some(NormOptions::new(eps, offset)));
    }
    let has_eps = metadata.get("norm_eps", real)?.is_some();
    let key = if has_eps { "norm_eps" } else { "norm_offset" };
    require!(!has_eps && offset == 0.0, "it has a {key}, but the tensor rank0.norm_weight is missing")?;
    Ok(None)
}

fn read_quant(metadata: &Metadata, ranks: &[RankTensors]) -> Result<QuantOptions> {
    let mut stored = metadata.stored.clone();
    // Beside a float weight, a "block" of "3" or "bits" of "16" is a note of the writer's own.
    if !CODES.contains(&ranks[0].weight().dtype()) {
        stored.retain(|key, text| {
            (key != "block" || block(text).is_ok()) && (key != "bits" || bits(text).is_ok())
        });
    }
    let metadata = Metadata { stored, ..*metadata };
    let input_quant = metadata.get("input_quant", str::parse)?;
    Ok(QuantOptions { block: metadata.get("block", block)?, bits: metadata.get("bits", bits)?, input_quant })
}

/// What a tensor of the file is.
enum Content {
    Operand(Role),
    Expected(Role),
    WeightScale,
    WeightZeroPoint,
    InputScale,
    InputZeroPoint,
}

/// The rank and the content that a tensor's name gives.
fn parse_name(name: &str) -> Option<(usize, Content)> {
    let (digits, part) = name.strip_prefix("rank")?.split_once('.')?;
    let rank: usize = digits.parse().ok().filter(|rank: &usize| rank.to_string() == digits)?;
    let quant = match part {
        "weight_scale" => Some(Content::WeightScale),
        "weight_zero_point" => Some(Content::WeightZeroPoint),
        "input_scale" => Some(Content::InputScale),
        "input_zero_point" => Some(Content::InputZeroPoint),
        _ => None,
    };
    let operand = Role::all().find(|role| role.access() != Access::Write && role.name() == part);
    let expected = Role::all().find(|&role| role.is_written() && expected_name(role) == part);
    Some((rank, operand.map(Content::Operand).or(expected.map(Content::Expected)).or(quant)?))
}

/// Every rank's tensors, and the names of those that belong to none.
fn read_ranks(file: &SafeTensors) -> Result<(Vec<RankTensors>, Vec<String>)> {
    let (mut ranks, mut ignored) = (vec![RankTensors::default()], Vec::new());
    for (name, tensor) in file.iter().collect::<BTreeMap<_, _>>() {
        let Some((rank, content)) = parse_name(name) else {
            ignored.push(name.to_owned());
            continue;
        };
        require!(rank < MAX_RANKS, "it has a rank {rank}, but a domain can have at most {MAX_RANKS} ranks")?;
        ranks.resize_with(ranks.len().max(rank + 1), RankTensors::default);
        let RankTensors { operands, quant, expected } = &mut ranks[rank];
        match content {
            Content::Operand(role) => {
                let codes = if role == Role::Weight { &CODES[..] } else { &[] };
                operands[role] = Some(as_stored(name, &tensor, &[DType::FLOATS, codes].concat())?);
            }
            Content::Expected(role) => expected[role] = Some(widened(name, &tensor)?),
            Content::WeightScale => quant.weight_scale = Some(scales(name, &tensor)?),
            Content::WeightZeroPoint => {
                quant.weight_zero_point = Some(as_stored(name, &tensor, &[DType::I8])?)
            }
            Content::InputScale => quant.input_scale = Some(scales(name, &tensor)?),
            Content::InputZeroPoint => quant.input_zero_point = Some(input_zero_point(name, &tensor)?),
        }
    }
    Ok((ranks, ignored))
}

/// A tensor that must have one of the `known` dtypes.
fn as_stored(name: &str, tensor: &Stored, known: &[DType]) -> Result<HostTensor> {
    let dtype = known.iter().find(|&&dtype| stored_dtype(dtype) == tensor.dtype());
    let dtype = dtype.ok_or_else(|| wrong_dtype(name, tensor, stored_dtypes(known)))?;
    Ok(HostTensor::from_bytes(*dtype, tensor.shape(), tensor.data()))
}

/// Floats of any dtype, in f32 as `prepare` keeps them.
fn scales(name: &str, tensor: &Stored) -> Result<HostTensor> {
    let Values { shape, values } = widened(name, tensor)?;
    Ok(HostTensor::from_fn(DType::F32, (1, values.len()), |_, index| values[index] as f32).with_shape(&shape))
}

/// `torch.tensor(3)` is an int64, and vLLM keeps an int32.
fn input_zero_point(name: &str, tensor: &Stored) -> Result<HostTensor> {
    let (dtype, bytes) = (tensor.dtype(), tensor.data());
    let value = match (bytes.try_into(), bytes.try_into()) {
        (Ok(bytes), _) if dtype == Dtype::I32 => i32::from_le_bytes(bytes).into(),
        (_, Ok(bytes)) if dtype == Dtype::I64 => i64::from_le_bytes(bytes),
        _ => return as_stored(name, tensor, &[DType::I8]),
    };
    let code = i8::try_from(value);
    let code =
        code.map_err(|_| Error::invalid(format!("{name} is {value}, but must be from -128 to 127")))?;
    Ok(HostTensor::from_bytes(DType::I8, tensor.shape(), &code.to_le_bytes()))
}

/// Floats of any dtype.
fn widened(name: &str, tensor: &Stored) -> Result<Values> {
    let bytes = tensor.data();
    #[expect(clippy::wildcard_enum_match_arm, reason = "the other dtypes are refused")]
    let values = match tensor.dtype() {
        Dtype::F64 => bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect(),
        // An e5m2 is the upper byte of an f16.
        Dtype::F8_E5M2 => bytes.iter().map(|&byte| f16::from_le_bytes([0, byte]).to_f64()).collect(),
        Dtype::F8_E4M3 => bytes.iter().map(|&byte| e4m3::value(byte)).collect(),
        other if dtype_stored_as(other).is_some() => {
            return Ok(as_stored(name, tensor, DType::FLOATS)?.to_values());
        }
        _ => {
            let mut known =
                [stored_dtypes(DType::FLOATS), vec![Dtype::F64, Dtype::F8_E5M2, Dtype::F8_E4M3]].concat();
            known.sort_by_key(|dtype| Reverse(dtype.bitsize()));
            return Err(wrong_dtype(name, tensor, known));
        }
    };
    Ok(Values { shape: tensor.shape().to_vec(), values })
}

fn stored_dtypes(dtypes: &[DType]) -> Vec<Dtype> {
    dtypes.iter().copied().map(stored_dtype).collect()
}

fn wrong_dtype(name: &str, tensor: &Stored, known: Vec<Dtype>) -> Error {
    Error::invalid(format!("{name} has dtype {}, but must be {}", tensor.dtype(), name_all(known, "or")))
}

/// The one layout that the shapes allow. If none does, validation says what is wrong with `kn`.
fn infer_layout(ranks: &[RankTensors]) -> Result<WeightLayout> {
    let fits = |layout| ranks.iter().all(|rank| rank.k_and_n(layout).0 == rank.input().extents().1);
    match (fits(WeightLayout::Kn), fits(WeightLayout::Nk)) {
        (true, true) => Err(Error::invalid(
            "its metadata has no weight_layout, and a square weight fits both kn and nk; add it, or pass --weight-layout",
        )),
        (false, true) => Ok(WeightLayout::Nk),
        _ => Ok(WeightLayout::Kn),
    }
}
