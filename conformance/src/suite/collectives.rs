//! The plain collectives, and those around the caller's kernel.

use std::ops::Range;

use coc_core::Role;
use coc_ops::{Context, Op, Outline, Output, Result};

use super::check_run::{CheckRun, Listed};
use super::sample::Counts;
use crate::groups::{block, own_block};
use crate::{HostTensor, Margins, PACKED, Staged, Tolerance};

pub(super) const CHECKS: &[Listed] = &[
    ("all_reduce", |run| over_shapes(run, all_reduce)),
    ("reduce_scatter", |run| over_shapes(run, reduce_scatter)),
    ("all_gather", |run| over_shapes(run, all_gather)),
    ("all_gather_columns", |run| over_shapes(run, all_gather_columns)),
    ("all_gather_with", |run| over_shapes(run, all_gather_with)),
    ("flat and 0-D sums (residual, counts)", flat_sums),
    ("split and barrier", split_and_barrier),
];

/// One call on a whole tensor of `[m, n]`.
struct Scenario {
    ctx: Context,
    m: usize,
    n: usize,
    margins: Margins,
    salt: usize,
}

impl Scenario {
    /// A hash of the rank and the position. It is a whole number from -4 to 4, so sums over 64 ranks are exact.
    fn element(&self, rank: usize, row: usize, col: usize) -> f32 {
        let mixed = (self.salt + rank * 7919 + row * 104_729 + col).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        (mixed % 9) as f32 - 4.0
    }

    /// A part of the tensor of `rank`, as this rank's input.
    fn input(&self, run: &CheckRun, rank: usize, rows: Range<usize>, cols: Range<usize>) -> Result<Staged> {
        let element = |row, col| self.element(rank, rows.start + row, cols.start + col);
        let host = HostTensor::from_fn(run.dtype, (rows.len(), cols.len()), element);
        Staged::input(&self.ctx, &host, self.margins[Role::Input as usize])
    }

    fn output(&self, run: &CheckRun, rows: usize) -> Result<Staged> {
        Staged::output(&self.ctx, run.dtype, (rows, self.n), self.margins[Role::Output as usize])
    }

    fn own_rows(&self) -> Range<usize> {
        block(self.m, self.ctx.size(), self.ctx.rank())
    }

    /// Expects `rows` of the sum of the tensors of `ranks`.
    fn expect(&self, run: &mut CheckRun, actual: &HostTensor, ranks: Range<usize>, rows: Range<usize>) {
        let sum = |row, col| ranks.clone().map(|rank| f64::from(self.element(rank, row, col))).sum();
        let expected: Vec<f64> = rows.flat_map(|row| (0..self.n).map(move |col| sum(row, col))).collect();
        run.expect_values(format_args!("[{}, {}]", self.m, self.n), actual, &expected, Tolerance::NONE);
    }
}

fn over_shapes(run: &mut CheckRun, check: fn(&mut CheckRun, &Scenario) -> Result<()>) -> Result<()> {
    let size = run.ctx.size();
    let shapes = [(0, 3), (3, 0), (1, 1), (1, 33), (2 * size, 4 * size), (size + 1, 5), (17, 29), (601, 230)];
    for (index, (m, n)) in shapes.into_iter().chain(shapes.into_iter().skip(2)).enumerate() {
        let ctx = if index < shapes.len() { run.ctx.clone() } else { run.ctx.unfused() };
        let scenario = Scenario { ctx, m, n, margins: run.margins(), salt: run.rng.usize(..1 << 20) };
        check(run, &scenario)?;
    }
    Ok(())
}

fn all_reduce(run: &mut CheckRun, scenario @ Scenario { ctx, m, n, .. }: &Scenario) -> Result<()> {
    let mut input = scenario.input(run, ctx.rank(), 0..*m, 0..*n)?;
    let mut output = scenario.output(run, *m)?;
    ctx.all_reduce(input.view()?, output.view_mut()?)?;
    scenario.expect(run, &output.result(ctx)?, 0..ctx.size(), 0..*m);
    ctx.all_reduce_in_place(input.view_mut()?)?;
    scenario.expect(run, &HostTensor::download(ctx, input.view()?)?, 0..ctx.size(), 0..*m);
    Ok(())
}

fn reduce_scatter(run: &mut CheckRun, scenario @ Scenario { ctx, m, n, .. }: &Scenario) -> Result<()> {
    let input = scenario.input(run, ctx.rank(), 0..*m, 0..*n)?;
    let mut output = scenario.output(run, scenario.own_rows().len())?;
    ctx.reduce_scatter(input.view()?, output.view_mut()?)?;
    scenario.expect(run, &output.result(ctx)?, 0..ctx.size(), scenario.own_rows());
    Ok(())
}

fn all_gather(run: &mut CheckRun, scenario @ Scenario { ctx, m, n, .. }: &Scenario) -> Result<()> {
    let input = scenario.input(run, 0, scenario.own_rows(), 0..*n)?;
    let mut output = scenario.output(run, *m)?;
    ctx.all_gather(input.view()?, output.view_mut()?)?;
    scenario.expect(run, &output.result(ctx)?, 0..1, 0..*m);
    Ok(())
}

fn all_gather_columns(run: &mut CheckRun, scenario @ Scenario { ctx, m, n, .. }: &Scenario) -> Result<()> {
    let input = scenario.input(run, 0, 0..*m, block(*n, ctx.size(), ctx.rank()))?;
    let mut output = scenario.output(run, *m)?;
    ctx.all_gather_columns(input.view()?, output.view_mut()?)?;
    scenario.expect(run, &output.result(ctx)?, 0..1, 0..*m);
    Ok(())
}

/// The kernel must be offered each row once.
fn all_gather_with(run: &mut CheckRun, scenario @ Scenario { ctx, m, n, .. }: &Scenario) -> Result<()> {
    let input = scenario.input(run, 0, scenario.own_rows(), 0..*n)?;
    let mut visits = vec![0; *m];
    ctx.all_gather_with(input.view()?, *m, |rows, piece, _| {
        let fits = (piece.rows(), piece.cols()) == (rows.len(), *n);
        visits[rows].iter_mut().for_each(|count| *count += usize::from(fits));
        Ok(())
    })?;
    run.expect(visits.iter().all(|&count| count == 1), format_args!("[{m}, {n}]: visits {visits:?}"));
    ctx.synchronize()
}

/// A scatter divides the elements of a flat tensor. A single element is 0-D.
fn flat_sums(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype, size) = (run.ctx, run.dtype, run.ctx.size());
    let even = [0, 1, size, 4 * size + 1, 1100].map(|len| (len, Counts::None));
    for (len, counts) in even.into_iter().chain([(1, Counts::AllOnOneRank), (23, Counts::WithZeros)]) {
        let scenario =
            Scenario { ctx: ctx.clone(), m: len, n: 1, margins: PACKED, salt: run.rng.usize(..1 << 20) };
        let flat = |rank: usize, part: Range<usize>| {
            let host = HostTensor::from_fn(dtype, (1, part.len()), |_, at| {
                scenario.element(rank, part.start + at, 0)
            });
            host.upload(ctx)?.reshape(&[part.len()][..usize::from(part.len() != 1)])
        };
        let counts = counts.draw(&mut run.rng, len, size);
        let (mut input, own) = (flat(ctx.rank(), 0..len)?, own_block(ctx, len, counts.as_deref()));
        // The residual is like the partial of one more rank, and so is what the output holds at first.
        let (mut residual, mut block) = (flat(size, own.clone())?, flat(size, own.clone())?);
        for output in [Output::add_to(&mut residual), Output::new(&mut block)] {
            match &counts {
                Some(counts) => ctx.with_counts(counts).reduce_scatter(&input, output),
                None => ctx.reduce_scatter(&input, output),
            }?;
        }
        ctx.all_reduce_in_place(&mut input)?;
        for (result, ranks, part) in
            [(residual, size + 1, own.clone()), (block, size, own), (input, size, 0..len)]
        {
            scenario.expect(run, &HostTensor::download(ctx, result.view())?, 0..ranks, part);
        }
    }
    Ok(())
}

/// Odd and even ranks form domains of their own, in reverse order, and use them beside the whole.
fn split_and_barrier(run: &mut CheckRun) -> Result<()> {
    let (ctx, rank) = (run.ctx, run.ctx.rank());
    // Where ranks share a GPU, only a part of one rank could gather, so all stop here alike.
    ctx.explain(&Outline::collective(Op::AllGather, run.dtype, ctx.size(), 1))?;
    let part = ctx.split(rank % 2, ctx.size() - rank)?;
    let members: Vec<_> = (0..ctx.size()).rev().filter(|other| other % 2 == rank % 2).collect();
    let is_in_order = members.get(part.rank()) == Some(&rank);
    run.expect(is_in_order, format_args!("it became rank {} of its part", part.rank()));
    let input = HostTensor::from_rows(run.dtype, &[[(rank % 256) as f32]]).upload(&part)?;
    let mut output = Staged::output(&part, run.dtype, (part.size(), 1), 0)?;
    part.all_gather(&input, output.view_mut()?)?;
    part.barrier()?;
    ctx.barrier()?;
    let expected: Vec<_> = members.iter().map(|&member| (member % 256) as f64).collect();
    run.expect_values("the part's ranks", &output.result(&part)?, &expected, Tolerance::NONE);
    Ok(())
}
