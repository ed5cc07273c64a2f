//! Faults that libraries of this kind are known for, each with the right answer written out.

use coc_core::{Float, Role};
use coc_ops::{Activation, Grid2d, Linear, Op, Result, WeightLayout};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use crate::case::{Case, RankTensors};
use crate::{HostTensor, PACKED, Staged, Tolerance, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("bias is added once", bias_is_added_once),
    ("a square weight follows its layout", square_weight),
    ("the activation follows the sum", activation_follows_the_sum),
    ("no rows are stale when M changes", changing_sizes),
    ("the gathered output is the caller's", gathered_output_is_kept),
    ("row pitch is honoured", row_pitch),
    ("empty ranks take part", empty_ranks),
    ("an overwritten weight is read again", overwritten_weight),
];

pub(super) const EXACT_SUMS: &[Listed] = &[
    ("partials are not rounded", partials_are_not_rounded),
    ("partials are added in rank order", rank_order),
];

/// The three ops that add across all ranks.
fn sums_over_all(size: usize) -> [(Op, Option<Grid2d>); 3] {
    let grid = Some(Grid2d::new(1, size, true));
    [(Op::MatmulAllReduce, None), (Op::MatmulReduceScatter, None), (Op::AllGatherMatmulReduceScatter, grid)]
}

impl CheckRun<'_> {
    pub fn case_of(&self, op: Op, rank: impl Fn(usize) -> RankTensors) -> Case {
        Case::new(op, WeightLayout::Nk, (0..self.ctx.size()).map(rank).collect())
    }

    /// Every row of the output must be `row`, on the default and the unfused plan.
    pub fn expect_rows(&mut self, case: &Case, row: &[f64]) -> Result<()> {
        for ctx in [self.ctx.clone(), self.ctx.unfused()] {
            let (got, (rows, _)) = (run_case(&ctx, case, PACKED)?, case.output_extents(ctx.rank()));
            let what = format!("{} on {rows} rows", case.op);
            self.expect_values(what, got.output(), &row.repeat(rows), Tolerance::NONE);
        }
        Ok(())
    }

    /// Sums in which rank `r` multiplies `rows` copies of `input(r)` by ones.
    fn expect_sums<const K: usize>(
        &mut self,
        rows: usize,
        activation: Activation,
        input: impl Fn(usize) -> [f32; K],
        expected: f64,
    ) -> Result<()> {
        let (dtype, size) = (self.dtype, self.ctx.size());
        for (op, grid) in sums_over_all(size) {
            let rows = if grid.is_some() { rows.next_multiple_of(size) } else { rows };
            let operands = |rank| {
                let weight = HostTensor::from_rows(dtype, &[[1.0; K]; 3]);
                RankTensors::new(HostTensor::from_rows(dtype, &vec![input(rank); rows]), weight)
            };
            self.expect_rows(&Case { grid, activation, ..self.case_of(op, operands) }, &[expected; 3])?;
        }
        Ok(())
    }
}

fn bias_is_added_once(run: &mut CheckRun) -> Result<()> {
    let (dtype, size) = (run.dtype, run.ctx.size());
    let operands = |_| {
        let input = HostTensor::from_fn(dtype, (size, 2), |_, _| 0.0);
        let bias = HostTensor::from_rows(dtype, &[[100.0, 200.0, 300.0]]);
        RankTensors::new(input, HostTensor::from_rows(dtype, &[[1.0; 2]; 3])).with(Role::Bias, bias)
    };
    let square = (Op::AllGatherMatmulReduceScatter, Some(Grid2d::new(2, size / 2, true)));
    for (op, grid) in sums_over_all(size).into_iter().chain(size.is_multiple_of(2).then_some(square)) {
        run.expect_rows(&Case { grid, ..run.case_of(op, operands) }, &[100.0, 200.0, 300.0])?;
    }
    Ok(())
}

fn square_weight(run: &mut CheckRun) -> Result<()> {
    let dtype = run.dtype;
    let weight = HostTensor::from_rows(dtype, &[[1.0, 2.0], [3.0, 4.0]]);
    let operands = |_| RankTensors::new(HostTensor::from_rows(dtype, &[[1.0, 0.0]]), weight.clone());
    for op in [Op::PureMatmul, Op::AllGatherMatmul] {
        run.expect_rows(&Case { layout: WeightLayout::Kn, ..run.case_of(op, operands) }, &[1.0, 2.0])?;
        run.expect_rows(&run.case_of(op, operands), &[1.0, 3.0])?;
    }
    Ok(())
}

fn activation_follows_the_sum(run: &mut CheckRun) -> Result<()> {
    let last = run.ctx.size() - 1;
    run.expect_sums(2, Activation::Relu, |rank| [f32::from(rank == 0), -f32::from(rank == last)], 0.0)
}

fn partials_are_not_rounded(run: &mut CheckRun) -> Result<()> {
    // A partial of `big + 1` loses its 1 if it is rounded to 16 bits.
    let big = match run.dtype.float()? {
        Float::F16 => 2048.0,
        Float::BF16 | Float::F32 => 256.0,
    };
    let last = run.ctx.size() - 1;
    let input = |rank| [big * f32::from(rank == 0), f32::from(rank == 0), -big * f32::from(rank == last)];
    run.expect_sums(1, Activation::None, input, 1.0)
}

/// From left to right in f32, the first small partial is lost and the second is not.
fn rank_order(run: &mut CheckRun) -> Result<()> {
    let (big, small) = match run.dtype.float()? {
        Float::F32 => (1e8, 1.0),
        Float::F16 | Float::BF16 => (32768.0, 1.0 / 4096.0),
    };
    let partials = [big, small, -big, small];
    let expected = partials.iter().take(run.ctx.size()).fold(0.0_f32, |sum, partial| sum + partial);
    for rows in [1, 7, 1100] {
        let input = |rank: usize| [partials.get(rank).copied().unwrap_or(0.0)];
        run.expect_sums(rows, Activation::None, input, f64::from(expected))?;
    }
    Ok(())
}

fn changing_sizes(run: &mut CheckRun) -> Result<()> {
    for m in [2, 1026, 14, 8192, 2] {
        let extents = CaseSize { m, k: 8, n: 4, uneven: false };
        let case = run.random_case(Op::AllGatherMatmul, extents, true);
        run.verify(&case)?;
    }
    Ok(())
}

fn gathered_output_is_kept(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype, size) = (run.ctx, run.dtype, run.ctx.size());
    let weight = HostTensor::from_rows(dtype, &[[1.0]]).upload(ctx)?;
    let mut kept = Vec::new();
    for sign in [1.0, -1.0] {
        let input = HostTensor::from_rows(dtype, &[[sign * (ctx.rank() % 256) as f32]]).upload(ctx)?;
        let column = || Staged::output(ctx, dtype, (size, 1), 0);
        let (mut output, mut gathered) = (column()?, column()?);
        ctx.all_gather_matmul_v2(&input, &Linear::nk(&weight), output.view_mut()?, gathered.view_mut()?)?;
        kept.push(gathered);
    }
    let expected: Vec<_> = (0..size).map(|rank| (rank % 256) as f64).collect();
    run.expect_values("the first call's gathered rows", &kept[0].result(ctx)?, &expected, Tolerance::NONE);
    Ok(())
}

/// Columns 2..6 of a buffer of 8, with NaN on both sides.
fn row_pitch(run: &mut CheckRun) -> Result<()> {
    for op in Op::FUSED {
        let extents = CaseSize { m: 4 * run.ctx.size(), k: 4, n: 4, uneven: false };
        let case = run.random_case(op, extents, true);
        run.verify_on(run.ctx, &case, PACKED.map(|_| 2))?;
    }
    Ok(())
}

fn empty_ranks(run: &mut CheckRun) -> Result<()> {
    for op in Op::FUSED {
        for (m, k, n) in [(1, 4, 3), (0, 4, 3), (3, 0, 3), (3, 1, 1), (3, 4, 0), (5, 4, 3)] {
            // Uneven shards of a single column leave some ranks with none.
            let case = run.random_case(op, CaseSize { m, k, n, uneven: k == 1 }, true);
            run.verify(&case)?;
        }
    }
    Ok(())
}

fn overwritten_weight(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    let input = HostTensor::from_rows(dtype, &[[f32::from(ctx.rank() == 0), 0.0]]).upload(ctx)?;
    let mut weight = ctx.zeros(dtype, &[1, 2])?;
    for value in [3.0, 6.0] {
        ctx.copy(HostTensor::from_rows(dtype, &[[value, 1.0]]).view()?, &mut weight)?;
        let mut output = Staged::output(ctx, dtype, (1, 1), 0)?;
        ctx.matmul_all_reduce(&input, &Linear::nk(&weight), output.view_mut()?)?;
        run.expect_values("the output", &output.result(ctx)?, &[f64::from(value)], Tolerance::NONE);
    }
    Ok(())
}
