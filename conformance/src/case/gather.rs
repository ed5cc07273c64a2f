//! Saves a call that the ranks of a running domain are making.

use std::path::Path;

use coc_core::{Access, Options, Request, Role, name_all, require};
use coc_ops::{Context, Op, Result, Tensor, TensorView};

use super::{Case, RankTensors};
use crate::HostTensor;

impl Case {
    /// Collective: rank 0 writes all ranks' operands to `path`, and all ranks learn how that went. Only the
    /// operands that `request` reads are saved, so a residual must hold what it did before the call. Of an output,
    /// given or stated, only the dtype counts. `expected` is what the results in some roles must be.
    pub fn save(
        ctx: &Context,
        path: &Path,
        request: &Request,
        expected: &[(Role, TensorView)],
    ) -> Result<()> {
        let download = |view: Option<&TensorView>| {
            let tensor = view.map(|&view| HostTensor::download(ctx, view)).transpose();
            tensor.map_err(|error| ctx.refuse(Op::AllGatherBytes, error))
        };
        let Options {
            packing: _,
            in_panels: _,
            layout,
            activation,
            grid,
            gated,
            norm,
            uneven: _,
            partial: _,
            divided_dim: _,
        } = request.options;
        let (op, counts, output_dtype) =
            (request.op, request.counts.map(Vec::from), request.dtype(Role::Output));
        let details = [
            gated.then(|| "a gate".to_owned()),
            norm.map(|norm| format!("{norm:?}")),
            counts.as_ref().map(|counts| format!("counts {counts:?}")),
            output_dtype.map(|dtype| format!("output_dtype {dtype}")),
            grid.map(|grid| grid.to_string()),
        ];
        let details = [format!("activation {activation}")].into_iter().chain(details.into_iter().flatten());
        let weight = request.operand(Role::Weight);
        let plain = weight.map_or(Ok(None), |&weight| ctx.out_of_panels(weight, request.options));
        let plain = plain.map_err(|error| ctx.refuse(Op::AllGatherBytes, error))?;
        let plain = plain.as_ref().map(Tensor::view);
        let read = |role: Role| {
            let plain = plain.as_ref().filter(|_| role == Role::Weight);
            plain.or(request.operand(role)).filter(|_| role.access() != Access::Write)
        };
        let operands = Role::all().map(read).map(download).collect::<Result<Vec<_>>>()?;
        let due = |role: Role| expected.iter().find(|(own, _)| *own == role).map(|(_, view)| view);
        let expected = Role::all().map(due).map(download).collect::<Result<Vec<_>>>()?;

        let calls = ctx.all_gather_values(&(format!("{op} with {}", name_all(details, "and")), layout))?;
        let mut ranks = vec![RankTensors::default(); ctx.size()];
        for (role, (operand, expected)) in Role::all().zip(operands.into_iter().zip(expected)) {
            let all = gather_tensor(ctx, operand)?.into_iter().zip(gather_tensor(ctx, expected)?);
            for (rank, (operand, expected)) in ranks.iter_mut().zip(all) {
                rank.operands[role] = operand;
                rank.expected[role] = expected.as_ref().map(HostTensor::to_values);
            }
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
            Self { activation, gated, norm, counts, output_dtype, grid, ..Self::new(op, layout, ranks) }
                .write(path)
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
