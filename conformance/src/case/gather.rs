//! Saves a call that the ranks of a running domain are making.

use std::path::Path;

use coc_ops::{Context, DType, Error, ErrorKind, Grid2d, Linear, Op, Result, TensorView, bf16, f16};

use super::{Case, RankTensors, ensure};
use crate::HostTensor;

impl Case {
    /// Collective: rank 0 writes all ranks' operands to `path`, and all ranks learn how that went.
    pub fn save(
        ctx: &Context,
        path: &Path,
        (op, grid): (Op, Option<Grid2d>),
        input: TensorView,
        linear: &Linear,
        expected: Option<TensorView>,
    ) -> Result<()> {
        let (weight, layout, bias, activation) = linear.parts();
        let download =
            |view: Option<TensorView>| view.map(|view| HostTensor::download(ctx, view)).transpose();
        let own: Result<Vec<_>> =
            [Some(input), Some(weight), bias, expected].into_iter().map(download).collect();
        let own = own.map_err(|error| ctx.refuse(Op::AllGatherBytes, error))?;

        let grid_text = grid.map(|grid| format!(" and {grid}")).unwrap_or_default();
        let calls =
            ctx.all_gather_bytes(format!("{op} with activation {activation}{grid_text}").as_bytes())?;
        let layouts = ctx.all_gather_bytes(layout.name().as_bytes())?;
        let tensors: Vec<_> =
            own.iter().map(|own| ctx.all_gather_bytes(&encode(own))).collect::<Result<_>>()?;

        let write = || {
            let call = |rank: usize| String::from_utf8_lossy(&calls[rank]);
            let rank_tensors = |rank: usize| {
                ensure(calls[rank] == calls[0], || {
                    format!("rank 0 saves {}, but rank {rank} saves {}", call(0), call(rank))
                })?;
                // A file has one layout.
                let turned = layouts[rank] != layouts[0];
                let [input, weight, bias, expected] =
                    [0, 1, 2, 3].map(|index| decode(&tensors[index][rank], index == 1 && turned));
                let (input, weight) =
                    input.zip(weight).ok_or_else(|| Error::invalid("an operand is missing"))?;
                let expected = expected.as_ref().map(HostTensor::to_values);
                Ok(RankTensors { expected, ..RankTensors::new(input, weight, bias) })
            };
            let ranks = (0..ctx.size()).map(rank_tensors).collect::<Result<_>>()?;
            Self { activation, grid, ..Self::new(op, layout, ranks) }.write(path)
        };
        let fault = (ctx.rank() == 0).then(write).and_then(Result::err);
        let fault = fault.map(|error: Error| format!("{} {error}", error.kind())).unwrap_or_default();
        match String::from_utf8_lossy(&ctx.all_gather_bytes(fault.as_bytes())?[0]).split_once(' ') {
            Some((kind, message)) => Err(Error::new(kind.parse().unwrap_or(ErrorKind::Io), message)),
            None => Ok(()),
        }
    }
}

/// The dtype's index, the two extents and the elements; nothing for no tensor.
fn encode(tensor: &Option<HostTensor>) -> Vec<u8> {
    let Some(tensor) = tensor else { return Vec::new() };
    let [rows, cols] = <[usize; 2]>::from(tensor.extents()).map(|extent| (extent as u64).to_le_bytes());
    [&[tensor.dtype() as u8][..], &rows, &cols, &tensor.to_bytes()].concat()
}

fn decode(bytes: &[u8], transposed: bool) -> Option<HostTensor> {
    let (&dtype, bytes) = bytes.split_first()?;
    let (rows, bytes) = bytes.split_first_chunk()?;
    let (cols, bytes) = bytes.split_first_chunk()?;
    let dtype = *DType::ALL.get(usize::from(dtype))?;
    let [rows, cols] = [rows, cols].map(|extent| u64::from_le_bytes(*extent) as usize);
    let at =
        |row: usize, col: usize| match (dtype, &bytes[(row * cols + col) * dtype.size()..][..dtype.size()]) {
            (_, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]),
            (DType::F16, pair) => f16::from_le_bytes([pair[0], pair[1]]).into(),
            (_, pair) => bf16::from_le_bytes([pair[0], pair[1]]).into(),
        };
    Some(match transposed {
        true => HostTensor::from_fn(dtype, (cols, rows), |row, col| at(col, row)),
        false => HostTensor::from_fn(dtype, (rows, cols), at),
    })
}
