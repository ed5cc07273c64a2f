//! Faults that fused decoder blocks are known for, each with the right answer written out.

use coc_core::{NormOptions, Role};
use coc_ops::{Activation, Backend, Context, DType, Linear, Op, Result, WeightLayout};

use super::check_run::{CheckRun, Listed};
use super::plain_sums::PlainSum;
use crate::case::{Case, RankTensors};
use crate::groups::{block, own_block};
use crate::host::round_to;
use crate::{HostTensor, Outputs, PACKED, Staged, Tolerance, run_case};

pub(super) const CHECKS: &[Listed] = &[
    ("a norm reads no absent residual", absent_residual),
    ("a norm keeps its f32 weight and its offset", norm_weights),
    ("a sum beyond f16's range reaches its norm", large_sums),
    ("a gated MLP is sharded in whole pairs", gated_mlp),
];
pub(super) const EXACT_SUMS: &[Listed] = &[("the residual rounds alike at every size", residual_rounds_once)];

const SUMS: [Op; 4] = [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllReduce, Op::ReduceScatter];

/// A sum of `rows` equal rows. The first rank brings one partial, and the last rank the other.
struct TwoPartials<'a> {
    rows: usize,
    partials: [&'a [f32]; 2],
    /// The residual's dtype, and what every element holds.
    residual: Option<(DType, f32)>,
    norm: Option<(HostTensor, NormOptions)>,
    output: DType,
}

impl TwoPartials<'_> {
    /// Collective. In a scatter, the last rank gets all rows.
    fn run(&self, ctx: &Context, op: Op, dtype: DType) -> Result<Outputs> {
        let (rows, partials, size, cols) = (self.rows, self.partials, ctx.size(), self.partials[0].len());
        let brings = |rank: usize, partial: usize| f32::from(rank == [0, size - 1][partial]);
        let counts =
            op.takes_counts().then(|| Vec::from_iter((1..=size).map(|nth| rows * usize::from(nth == size))));
        let residual = |rank: usize| {
            let extents = (counts.as_ref().map_or(rows, |counts| counts[rank]), cols);
            self.residual.map(|(dtype, value)| HostTensor::from_fn(dtype, extents, |_, _| value))
        };
        let output = Some(self.output);
        if op.has_matmul() {
            let rank = |rank| {
                let input = HostTensor::from_fn(dtype, (rows, 2), |_, partial| brings(rank, partial));
                RankTensors::new(
                    input,
                    HostTensor::from_fn(dtype, (2, cols), |partial, col| partials[partial][col]),
                )
                .with(Role::Residual, residual(rank))
                .with(Role::NormWeight, self.norm.as_ref().map(|(gain, _)| gain.clone()))
            };
            let case = Case::new(op, WeightLayout::Kn, (0..size).map(rank).collect());
            let norm = self.norm.as_ref().map(|(_, options)| *options);
            return run_case(ctx, &Case { norm, counts, output_dtype: output, ..case }, PACKED);
        }
        let partial = |rank| {
            HostTensor::from_fn(dtype, (rows, cols), |_, col| {
                (0..2).map(|nth| brings(rank, nth) * partials[nth][col]).sum()
            })
        };
        let (partials, residual) = ((0..size).map(partial).collect(), residual(ctx.rank()));
        let sum =
            PlainSum { op, partials, output, in_place: false, residual, norm: self.norm.clone(), counts };
        let mut staged = sum.stage(ctx, PACKED)?;
        sum.call(ctx, &mut staged)?;
        Outputs::of(ctx, &staged)
    }
}

impl CheckRun<'_> {
    /// Every row of the output must be `row`, in each sum and on the default and the unfused plan. `before` runs
    /// first each time.
    fn expect_normed(
        &mut self,
        before: Option<&TwoPartials>,
        sum: &TwoPartials,
        row: [f64; 2],
    ) -> Result<()> {
        // One rank's plain partial would have to hold the whole sum.
        let [first, last] = sum.partials;
        let fits = first.iter().zip(last).all(|(a, b)| round_to(self.dtype, f64::from(a + b)).is_finite());
        for op in SUMS.into_iter().filter(|op| op.has_matmul() || fits || self.ctx.size() > 1) {
            for ctx in [self.ctx.clone(), self.ctx.unfused()] {
                before.map(|before| before.run(&ctx, op, self.dtype)).transpose()?;
                let (got, tolerance) = (sum.run(&ctx, op, self.dtype)?, self.tolerance_in(sum.output, 0.0));
                self.expect_values(op, got.output(), &row.repeat(got.output().extents().0), tolerance);
            }
        }
        Ok(())
    }
}

/// A call of the same shape first fills the workspace with NaN.
fn absent_residual(run: &mut CheckRun) -> Result<()> {
    let norm = Some((HostTensor::from_rows(run.dtype, &[[1.0; 2]]), NormOptions::new(0.0, 0.0)));
    let sum = TwoPartials {
        rows: 1,
        partials: [&[1.0, 3.0], &[2.0, 1.0]],
        residual: None,
        norm,
        output: run.dtype,
    };
    let before = TwoPartials {
        partials: [&[f32::NAN; 2]; 2],
        residual: Some((run.dtype, f32::NAN)),
        norm: sum.norm.clone(),
        ..sum
    };
    run.expect_normed(Some(&before), &sum, [0.848_528_1, 1.131_370_8])
}

fn norm_weights(run: &mut CheckRun) -> Result<()> {
    let (dtype, tiny) = (run.dtype, 1.0 / 4096.0);
    for (gain_dtype, gain, offset, output, row) in [
        (DType::F32, [1.5, 0.5], 0.0, dtype, [1.5, 0.5]),
        (DType::F32, [0.0, 0.5], 1.0, dtype, [1.0, 1.5]),
        // An offset that was added in 16 bits would lose this weight.
        (dtype, [tiny, 0.5], 1.0, DType::F32, [1.0 + f64::from(tiny), 1.5]),
    ] {
        let norm = Some((HostTensor::from_rows(gain_dtype, &[gain]), NormOptions::new(0.0, offset)));
        run.expect_normed(
            None,
            &TwoPartials { rows: 2, partials: [&[1.0; 2]; 2], residual: None, norm, output },
            row,
        )?;
    }
    Ok(())
}

/// Each partial fits f16, and so does the output, but their sum does not.
fn large_sums(run: &mut CheckRun) -> Result<()> {
    let (dtype, partials) = (run.dtype, [&[40_960.0; 2][..]; 2]);
    for residual in [None, Some((DType::F32, 0.0))] {
        let norm = Some((HostTensor::from_rows(dtype, &[[1.5, 0.5]]), NormOptions::new(0.0, 0.0)));
        run.expect_normed(
            None,
            &TwoPartials { rows: 2, partials, residual, norm, output: dtype },
            [1.5, 0.5],
        )?;
    }
    Ok(())
}

/// In bf16, 256 + 1 + 1 is 258 only if the sum is not rounded before the residual is added.
fn residual_rounds_once(run: &mut CheckRun) -> Result<()> {
    const COLS: usize = 256;
    let ctx = run.ctx;
    // Plans change above 256 KiB of partials, which are f32 after a matmul. A scatter changes above 1 MiB of f32.
    let mut calls = Vec::from_iter(SUMS.into_iter().zip([
        vec![1, 256, 257],
        vec![1, 1024, 1025],
        vec![1, 512, 513],
        vec![1, 1025],
    ]));
    if ctx.backend() == Backend::Cpu {
        // Its tiles have up to 4 MiB.
        calls.push((Op::MatmulAllReduce, vec![1024, 1025, 4096, 4097]));
    }
    // One rank's plain partial cannot hold 257.
    for (op, sizes) in calls.into_iter().filter(|(op, _)| op.has_matmul() || ctx.size() > 1) {
        for rows in sizes {
            let partials = [&[256.0; COLS][..], &[1.0; COLS]];
            let sum = TwoPartials {
                rows,
                partials,
                residual: Some((run.dtype, 1.0)),
                norm: None,
                output: run.dtype,
            };
            for ctx in [ctx.clone(), ctx.unfused()].iter().take(if rows <= 1025 { 2 } else { 1 }) {
                for (role, result) in sum.run(ctx, op, run.dtype)?.results.present() {
                    let what = format!("the {role} of {op} on {rows} rows");
                    run.expect_values(what, result, &vec![258.0; result.count()], Tolerance::NONE);
                }
            }
        }
    }
    Ok(())
}

/// x is 1, and so is the down projection. Each rank has its gate features and then the same up features.
fn gated_mlp(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype) = (run.ctx, run.dtype);
    let (gate, up) = ([1.0, 2.0, 3.0], [3.0, 4.0, 5.0]);
    let ones = |extents| HostTensor::from_fn(dtype, extents, |_, _| 1.0).upload(ctx);
    for (features, expected) in [(2, 9.239_552), (3, 23.528_164)] {
        let own = block(features, ctx.size(), ctx.rank());
        let joined = [&gate[own.clone()], &up[own.clone()]].concat();
        let joined = HostTensor::from_fn(dtype, (joined.len(), 1), |row, _| joined[row]).upload(ctx)?;
        let gate_and_up = Linear::nk(&joined).activation(Activation::Silu).gated(true).uneven(true);
        for gathers in [false, true] {
            let mut hidden = Staged::output(ctx, dtype, (1, own.len()), 0)?;
            match gathers {
                true => ctx.all_gather_matmul(
                    &ones((own_block(ctx, 1, None).len(), 1))?,
                    &gate_and_up,
                    hidden.view_mut()?,
                ),
                false => ctx.pure_matmul(&ones((1, 1))?, &gate_and_up, hidden.view_mut()?),
            }?;
            let (down, mut output) = (ones((1, own.len()))?, Staged::output(ctx, dtype, (1, 1), 0)?);
            ctx.matmul_all_reduce(hidden.view()?, &Linear::nk(&down).uneven(true), output.view_mut()?)?;
            // Two calls round in turn, so the error may be twice that of one.
            let tolerance = run.tolerance(expected);
            run.expect_values(
                format_args!("{features} features"),
                &output.result(ctx)?,
                &[expected],
                tolerance,
            );
        }
    }
    Ok(())
}
