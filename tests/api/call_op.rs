//! Calls a fused op through the public method of its name.

use coc_ops::{Context, Error, Grid2d, Linear, Op, Result, TensorView, TensorViewMut};

/// Calls the fused op that `op` names.
pub fn call_op<'a>(
    ctx: &Context,
    (op, grid): (Op, Option<Grid2d>),
    input: TensorView<'a>,
    linear: &Linear<'a>,
    output: TensorViewMut<'a>,
    gathered: Option<TensorViewMut<'a>>,
) -> Result<()> {
    match (op, grid, gathered) {
        (Op::PureMatmul, ..) => ctx.pure_matmul(input, linear, output),
        (Op::MatmulAllReduce, ..) => ctx.matmul_all_reduce(input, linear, output),
        (Op::MatmulReduceScatter, ..) => ctx.matmul_reduce_scatter(input, linear, output),
        (Op::AllGatherMatmul, ..) => ctx.all_gather_matmul(input, linear, output),
        (Op::AllGatherMatmulV2, _, Some(gathered)) => {
            ctx.all_gather_matmul_v2(input, linear, output, gathered)
        }
        (Op::AllGatherMatmulReduceScatter, Some(grid), _) => {
            ctx.all_gather_matmul_reduce_scatter(input, linear, output, grid)
        }
        _ => Err(ctx.refuse(op, Error::invalid("it is no fused op, or lacks its grid or second output"))),
    }
}
