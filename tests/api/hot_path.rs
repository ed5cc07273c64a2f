use coc_ops::{Backend, Context, DType, Domain, Grid2d, Linear, Op, row_block};

use crate::call_op::call_op;
use crate::heap::ALLOCATED_BYTES;

/// The bytes that a call of `op` on `m` rows allocates.
fn allocated_by(ctx: &Context, op: Op, grid: Option<Grid2d>, linear: &Linear, m: usize) -> usize {
    let zeros = |rows: usize, cols: usize| ctx.zeros(DType::BF16, &[rows, cols]).unwrap();
    let block = row_block(m, 2, ctx.rank()).len();
    let input = zeros(if op.gathers_rows() && grid.is_none() { block } else { m }, linear.k());
    let (mut output, mut gathered) =
        (zeros(if op.scatters_rows() { block } else { m }, linear.n()), zeros(m, linear.k()));
    let before = ALLOCATED_BYTES.get();
    call_op(ctx, (op, grid), input.view(), linear, output.view_mut(), Some(gathered.view_mut())).unwrap();
    ALLOCATED_BYTES.get() - before
}

/// A context's workspace only grows, so each case needs a context in which nothing else was reserved.
fn reserve_and_call(domain: Domain, op: Op, unfused: bool) {
    let ctx = Context::builder().backend(Backend::Cpu).threads(1).join(domain).unwrap();
    let ctx = if unfused { ctx.unfused() } else { ctx };
    // Rows are long on the side that travels, so that every workspace is large.
    let weight = ctx.zeros(DType::BF16, if op.sums() { &[2048, 16] } else { &[16, 2048] }).unwrap();
    let linear = Linear::nk(&weight);
    let grid = (op == Op::AllGatherMatmulReduceScatter).then(|| Grid2d::new(1, 2, true));
    grid.map_or_else(|| ctx.reserve(op, &linear, 1200), |grid| ctx.reserve_2d(grid, &linear, 1200)).unwrap();
    for m in [2, 1200, 514] {
        // A plan takes some bytes, but far fewer than the smallest of these workspaces.
        assert!(allocated_by(&ctx, op, grid, &linear, m) < 256 << 10, "{op} on {m} rows");
        assert_eq!(allocated_by(&ctx, op, grid, &linear, m), 0, "{op} on {m} rows");
    }
}

#[test]
fn a_reserved_call_needs_no_workspace_and_a_repeated_one_allocates_nothing() {
    for (op, unfused) in Op::FUSED.into_iter().flat_map(|op| [(op, false), (op, true)]) {
        std::thread::scope(|scope| {
            for domain in Domain::threads(2).unwrap() {
                scope.spawn(move || reserve_and_call(domain, op, unfused));
            }
        });
    }
}
