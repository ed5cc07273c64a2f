//! Saves a call that the ranks of a running domain are making.

use std::path::Path;

use coc_core::{Access, Options, Request, Role, require};
use coc_ops::{Context, Op, Result, TensorView};

use super::{Case, RankTensors};
use crate::HostTensor;

impl Case {
    /// Collective: rank 0 writes all ranks' operands to `path`, and all ranks learn how that went. Only the
    /// operands that `request` reads are saved. `expected` is what its output must be.
    pub fn save(ctx: &Context, path: &Path, request: &Request, expected: Option<TensorView>) -> Result<()> {
        let download = |view: Option<&TensorView>| {
            let tensor = view.map(|&view| HostTensor::download(ctx, view)).transpose();
            tensor.map_err(|error| ctx.refuse(Op::AllGatherBytes, error))
        };
        let (op, Options { layout, activation, grid, gated: _, norm: _, uneven: _, partial: _ }) =
            (request.op, request.options);
        let grid_text = grid.map(|grid| format!(" and {grid}")).unwrap_or_default();
        let read = |role: Role| request.operand(role).filter(|_| role.access() != Access::Write);
        let operands = Role::all().map(read).map(download).collect::<Result<Vec<_>>>()?;
        let expected = download(expected.as_ref())?;

        let calls =
            ctx.all_gather_values(&(format!("{op} with activation {activation}{grid_text}"), layout))?;
        let mut ranks = vec![RankTensors::default(); ctx.size()];
        for (role, own) in Role::all().zip(operands) {
            ranks.iter_mut().zip(gather_tensor(ctx, own)?).for_each(|(rank, it)| rank.operands[role] = it);
        }
        for (rank, expected) in ranks.iter_mut().zip(gather_tensor(ctx, expected)?) {
            rank.expected[Role::Output] = expected.as_ref().map(HostTensor::to_values);
        }

        let write = || {
            for (rank, (call, own_layout)) in calls.iter().enumerate() {
                require!(*call == calls[0].0, "rank 0 saves {}, but rank {rank} saves {call}", calls[0].0)?;
                // A file has one layout for all ranks.
                if *own_layout != layout {
                    let weight = &mut ranks[rank].operands[Role::Weight];
                    *weight = weight.as_ref().map(HostTensor::transposed);
                }
            }
            Self { activation, grid, ..Self::new(op, layout, ranks) }.write(path)
        };
        ctx.all_gather_values(&if ctx.rank() == 0 { write() } else { Ok(()) })?.swap_remove(0)
    }
}

/// Collective: every rank's tensor, where it has one.
fn gather_tensor(ctx: &Context, own: Option<HostTensor>) -> Result<Vec<Option<HostTensor>>> {
    let all = ctx.all_gather_values(&own.map(|own| (own.dtype(), own.shape().to_vec(), own.to_bytes())))?;
    let rebuild = |(dtype, shape, bytes): (_, Vec<_>, Vec<_>)| HostTensor::from_bytes(dtype, &shape, &bytes);
    Ok(all.into_iter().map(|tensor| tensor.map(rebuild)).collect())
}
