//! Random operands whose results can all be checked in far less time than a float64 matmul takes.
//!
//! Each input row is one of a few random patterns, times a signed power of two, both picked by a hash
//! of the row's number. Its result is then that same multiple of the pattern's result.

use std::ops::Range;

use anyhow::Result;
use coc_conformance::reference::{add_product, rms};
use coc_conformance::{HostTensor, RankGroups, Staged, Tolerance};
use coc_core::Role;
use coc_ops::{Context, Linear, Tensor, WeightLayout};

use crate::args::Mkn;
use crate::report;
use crate::sweep::SweepRow;

const PATTERNS: usize = 7;

/// One rank's operands for a row, and what it must get.
pub struct Workload {
    row: SweepRow,
    /// All M rows, of which `own_rows` are this rank's input.
    whole_input: Tensor,
    own_rows: Range<usize>,
    weight: Tensor,
    /// All M rows, of which the first `kept_rows.len()` are this rank's output.
    whole_output: Staged,
    kept_rows: Range<usize>,
    gathered: Option<Staged>,
    patterns: HostTensor,
    /// The patterns' products, added over the ranks of the sum.
    results: Vec<f64>,
    scale: f64,
}

/// The pattern of a row, and its factor.
fn recipe(row: usize) -> (usize, f64) {
    let hash = (row + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
    (hash % PATTERNS, [1.0, -1.0, 2.0, -2.0][hash / PATTERNS % 4])
}

impl Workload {
    /// Collective.
    pub fn new(ctx: &Context, row: &SweepRow) -> Result<Self> {
        let (rank, dtype, (m, k, n)) = (ctx.rank(), row.dtype, (row.shape.m, row.shape.k, row.shape.n));
        let groups = RankGroups::new(row.op, row.grid, ctx.size(), rank);
        let RankGroups { gathering, summing, .. } = &groups;
        let random = |seed: usize, extents| {
            let mut rng = fastrand::Rng::with_seed(seed as u64);
            HostTensor::from_fn(dtype, extents, |_, _| rng.f32() - 0.5)
        };
        let patterns = random(2 * gathering[0], (PATTERNS, k));
        let weight = random(2 * rank + 1, if row.layout == WeightLayout::Kn { (k, n) } else { (n, k) });
        let input = HostTensor::from_fn(dtype, (m, k), |row, col| {
            let (pattern, factor) = recipe(row);
            (factor * patterns.at(pattern * k + col)) as f32
        });

        let mut own_results = vec![0.0; PATTERNS * n];
        add_product(&mut own_results, &patterns.to_values().values, &weight, row.layout);
        let all = ctx.all_gather_values(&own_results)?;
        let results: Vec<f64> =
            (0..PATTERNS * n).map(|index| summing.iter().map(|&member| all[member][index]).sum()).collect();

        let row_rms: Vec<_> = results.chunks(n.max(1)).map(|result| rms(result.iter().copied())).collect();
        let result_rms =
            rms((0..m).map(recipe).filter_map(|(pattern, factor)| Some(factor * row_rms.get(pattern)?)));

        let keeps_gathered = row.op.pattern().keeps_gathered;
        Ok(Self {
            row: *row,
            whole_input: input.upload(ctx)?,
            own_rows: groups.input_rows(m),
            whole_output: Staged::output(ctx, dtype, (m, n), 0)?,
            kept_rows: groups.output_rows(m),
            gathered: keeps_gathered.then(|| Staged::output(ctx, dtype, (m, k), 0)).transpose()?,
            scale: result_rms
                .max(((k * summing.len()) as f64).sqrt() * rms(input.iter()) * rms(weight.iter())),
            weight: weight.upload(ctx)?,
            patterns,
            results,
        })
    }

    pub fn linear(&self) -> Linear<'_> {
        Linear::new(&self.weight, self.row.layout)
    }

    /// Collective: queues the op.
    pub fn call(&mut self, ctx: &Context) -> coc_ops::Result<()> {
        let mut request = Linear::new(&self.weight, self.row.layout).request(self.row.op);
        request.options.grid = self.row.grid;
        request.read(Role::Input, self.whole_input.view().slice_rows(self.own_rows.clone())?);
        request.write(Role::Output, self.whole_output.view_mut()?.slice_rows(0..self.kept_rows.len())?);
        if let Some(gathered) = &mut self.gathered {
            request.write(Role::Gathered, gathered.view_mut()?);
        }
        ctx.execute(&mut request)
    }

    /// Queues the op's matmul alone.
    pub fn multiply(&mut self, ctx: &Context) -> coc_ops::Result<()> {
        let linear = Linear::new(&self.weight, self.row.layout);
        ctx.pure_matmul(&self.whole_input, &linear, self.whole_output.view_mut()?)
    }

    /// Collective: runs the op on poisoned outputs, and counts this rank's wrong elements.
    pub fn count_wrong(&mut self, ctx: &Context) -> Result<u64> {
        let SweepRow { op, dtype, shape: shape @ Mkn { k, n, .. }, .. } = self.row;
        self.whole_output.poison(ctx)?;
        self.gathered.iter_mut().try_for_each(|gathered| gathered.poison(ctx))?;
        self.call(ctx)?;
        ctx.synchronize()?;

        let output =
            HostTensor::download(ctx, self.whole_output.view()?.slice_rows(0..self.kept_rows.len())?)?;
        let element = |first_row: usize, width: usize, index: usize, of: &dyn Fn(usize) -> f64| {
            let (pattern, factor) = recipe(first_row + index / width);
            factor * of(pattern * width + index % width)
        };
        let tolerance = Tolerance::promised(dtype, ctx.reduction(), self.scale);
        let mut findings = vec![
            tolerance.check(&output, |index| element(self.kept_rows.start, n, index, &|at| self.results[at])),
        ];
        if let Some(gathered) = &self.gathered {
            findings.push(
                Tolerance::NONE
                    .check(&gathered.result(ctx)?, |index| element(0, k, index, &|at| self.patterns.at(at))),
            );
        }
        for first in findings.iter().filter_map(|(_, first)| first.as_ref()) {
            report::note(format_args!("error: rank {}: {op} at {shape} is wrong: {first}", ctx.rank()));
        }
        Ok(findings.iter().map(|(wrong, _)| *wrong as u64).sum())
    }
}
