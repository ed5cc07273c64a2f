//! One rank's operands for a row, the calls on them, and the check of their results.

mod recipe;
mod weight;

use std::ops::Range;

use anyhow::Result;
use coc_conformance::{HostTensor, RankGroups, Staged};
use coc_core::{Request, Role};
use coc_ops::{Context, Op, Tensor, TensorView};

use crate::report;
use crate::shape::Mkn;
use crate::sweep::SweepRow;
use recipe::{Recipe, spread};
use weight::RankWeight;

pub struct Workload {
    row: SweepRow,
    recipe: Recipe,
    /// All M rows, of which `own_rows` and `own_cols` are this rank's input.
    whole_input: Tensor,
    own_rows: Range<usize>,
    own_cols: Range<usize>,
    pub weight: Option<RankWeight>,
    norm_weight: Option<Tensor>,
    /// All M rows, of which the first `kept_rows.len()` are this rank's output.
    whole_output: Staged,
    kept_rows: Range<usize>,
    residual: Option<Tensor>,
    gathered: Option<Staged>,
    /// The operands of the matmul alone, where the op's own have another dtype or shape.
    bare_input: Option<Tensor>,
    bare_output: Option<Staged>,
}

/// A call of the row's op with its weights and options.
fn with_weights<'a>(
    row: &SweepRow,
    weight: Option<&'a RankWeight>,
    norm_weight: Option<&'a Tensor>,
) -> Request<'a> {
    let SweepRow { op, grid, keywords, .. } = row;
    let mut request = weight.map_or_else(|| Request::new(*op), |weight| weight.next_request(*op));
    (request.options.activation, request.options.gated) = (keywords.activation(), keywords.gated);
    (request.options.grid, request.options.norm) = (*grid, keywords.norm());
    if let Some(norm_weight) = norm_weight {
        request.read(Role::NormWeight, norm_weight);
    }
    request
}

/// The fused op whose ranks gather and sum as those of `op` do.
fn with_matmul(op: Op) -> Op {
    match (op.has_matmul(), op.sums(), op.scatters_rows()) {
        (true, ..) => op,
        (_, false, _) => Op::AllGatherMatmul,
        (_, _, false) => Op::MatmulAllReduce,
        (_, _, true) => Op::MatmulReduceScatter,
    }
}

impl Workload {
    /// Collective.
    pub fn new(ctx: &Context, row: &SweepRow) -> Result<Self> {
        let &SweepRow { op, grid, dtype, shape: Mkn { m, k, n }, ref keywords, .. } = row;
        let groups = RankGroups::new(with_matmul(op), grid, ctx.size(), ctx.rank())
            .with_counts(keywords.counts.as_deref());
        let (recipe, weight) = Recipe::new(ctx, row, &groups)?;
        let [input, output] = [Role::Input, Role::Output].map(|role| row.dtype_of(role));
        let (kept_rows, cols) = (groups.output_rows(m), row.output_cols());
        let whole_input = |dtype| spread(&recipe.inputs, 0..m, dtype).upload(ctx);
        let staged = |dtype, cols| Staged::output(ctx, dtype, (m, cols), 0);
        let residual =
            keywords.residual.then(|| ctx.zeros(row.dtype_of(Role::Residual), &[kept_rows.len(), cols]));
        let (own_rows, own_cols) = match op == Op::AllGatherColumns {
            true => (0..m, groups.input_rows(n)),
            false => (groups.input_rows(m), 0..row.input_cols()),
        };
        Ok(Self {
            row: row.clone(),
            whole_input: whole_input(input)?,
            own_rows,
            own_cols,
            weight,
            norm_weight: recipe.norm_weight.as_ref().map(|weight| weight.upload(ctx)).transpose()?,
            whole_output: staged(output, cols)?,
            kept_rows,
            residual: residual.transpose()?,
            gathered: op.pattern().keeps_gathered.then(|| staged(input, k)).transpose()?,
            bare_input: (input != dtype).then(|| whole_input(dtype)).transpose()?,
            bare_output: (op.has_matmul() && (output, cols) != (dtype, n))
                .then(|| staged(dtype, n))
                .transpose()?,
            recipe,
        })
    }

    /// Its calls, for reserving and tuning.
    pub fn outline(&self) -> Request<'_> {
        let mut outline = with_weights(&self.row, self.weight.as_ref(), self.norm_weight.as_ref());
        outline.rows = Some(self.row.shape.m);
        outline.cols = self.weight.is_none().then_some(self.row.shape.n);
        for role in [Role::Input].into_iter().chain(self.results().map(|(role, _)| role)) {
            outline.stated[role] = Some(self.row.dtype_of(role));
        }
        outline
    }

    /// Collective: queues the op.
    pub fn call(&mut self, ctx: &Context) -> coc_ops::Result<()> {
        let mut request = with_weights(&self.row, self.weight.as_ref(), self.norm_weight.as_ref());
        request.counts = self.row.keywords.counts.as_deref();
        let own_rows = self.whole_input.view().slice_rows(self.own_rows.clone())?;
        request.read(Role::Input, own_rows.slice_cols(self.own_cols.clone())?);
        request.write(Role::Output, self.whole_output.view_mut()?.slice_rows(0..self.kept_rows.len())?);
        if let Some(residual) = &mut self.residual {
            request.write(Role::Residual, residual);
        }
        if let Some(gathered) = &mut self.gathered {
            request.write(Role::Gathered, gathered.view_mut()?);
        }
        ctx.execute(&mut request)
    }

    /// Queues the op's matmul alone, if it has one, with no keyword.
    pub fn multiply(&mut self, ctx: &Context) -> coc_ops::Result<()> {
        let Some(weight) = &self.weight else { return Ok(()) };
        let input = self.bare_input.as_ref().unwrap_or(&self.whole_input);
        let output = self.bare_output.as_mut().unwrap_or(&mut self.whole_output);
        ctx.execute(
            weight
                .next_request(Op::PureMatmul)
                .read(Role::Input, input)
                .write(Role::Output, output.view_mut()?),
        )
    }

    /// Collective: runs the op on poisoned outputs and a fresh residual, and counts this rank's wrong elements.
    pub fn count_wrong(&mut self, ctx: &Context) -> Result<u64> {
        self.whole_output.poison(ctx)?;
        self.gathered.iter_mut().try_for_each(|gathered| gathered.poison(ctx))?;
        if let Some((residual, kinds)) = self.residual.as_mut().zip(self.recipe.residuals.as_ref()) {
            ctx.copy(spread(kinds, self.kept_rows.clone(), kinds.dtype()).view()?, residual)?;
        }
        self.call(ctx)?;
        ctx.synchronize()?;

        let mut total = 0;
        for (role, view) in self.results() {
            // A gather keeps all rows, so every result begins at the same row.
            let (wrong, first) =
                self.recipe.check(role, &HostTensor::download(ctx, view?)?, self.kept_rows.start);
            if let Some(first) = first {
                let (rank, row, noun) = (ctx.rank(), &self.row, role.noun());
                report::note(format_args!("error: rank {rank}: {row} is wrong: the {noun}'s {first}"));
            }
            total += wrong as u64;
        }
        Ok(total)
    }

    /// The operands that the op writes.
    fn results(&self) -> impl Iterator<Item = (Role, coc_ops::Result<TensorView<'_>>)> {
        let output = self.whole_output.view().and_then(|whole| whole.slice_rows(0..self.kept_rows.len()));
        let residual = self.residual.as_ref().map(|residual| (Role::Residual, Ok(residual.view())));
        let gathered = self.gathered.as_ref().map(|gathered| (Role::Gathered, gathered.view()));
        [(Role::Output, output)].into_iter().chain(residual).chain(gathered)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use coc_ops::mock::MockDomains;
    use coc_ops::{DType, WeightLayout};

    use super::*;
    use crate::keywords::Keywords;
    use crate::quantize::Quantize;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        keywords: Keywords,
        #[command(flatten)]
        quantize: Quantize,
    }

    /// Runs `test` on a `pure_matmul` in f16 with these flags.
    fn with_workload(flags: &str, test: impl Fn(&Context, Workload) + Sync) {
        let Flags { keywords, quantize } = Flags::parse_from(["coc"].into_iter().chain(flags.split(' ')));
        let (shape, layout) = (Mkn { m: 2, k: 4096, n: 8 }, WeightLayout::Nk);
        let row = SweepRow {
            op: Op::PureMatmul,
            grid: None,
            shape,
            dtype: DType::F16,
            layout,
            prepare: false,
            keywords,
            quantize,
        };
        MockDomains::new(1).run(|ctx| test(&ctx, Workload::new(&ctx, &row).unwrap())).unwrap();
    }

    #[test]
    fn a_residual_comes_to_rest_at_normal_values() {
        with_workload("--gated --residual", |ctx, mut workload| {
            let [earlier, later] = [4200, 10].map(|calls| {
                (0..calls).for_each(|_| workload.call(ctx).unwrap());
                ctx.to_vec::<coc_ops::f16>(workload.residual.as_ref().unwrap()).unwrap()
            });
            assert!(earlier == later && later.iter().all(|value| value.is_normal()), "{earlier:?} {later:?}");
        });
    }

    #[test]
    fn calls_take_each_copy_of_the_weight_in_turn() {
        for flags in ["--norm", "--quantize int4"] {
            with_workload(flags, |ctx, mut workload| {
                workload.weight.as_mut().unwrap().replicate(ctx, 3).unwrap();
                let [a, b, c, again] =
                    [(); 4].map(|()| workload.outline().operand(Role::Weight).unwrap().as_ptr());
                assert!(a != b && b != c && c != a && again == a);
                (0..3).for_each(|_| assert_eq!(workload.count_wrong(ctx).unwrap(), 0));
            });
        }
    }

    #[test]
    fn a_weight_of_another_format_is_found_wrong() {
        let (usual, dynamic) = ("--quantize int8", "--quantize int8 --input-quant fp8");
        for (flags, other) in [(dynamic, usual), (usual, "--quantize int8 --zero-point")] {
            with_workload(flags, |ctx, mut workload| {
                assert_eq!(workload.count_wrong(ctx).unwrap(), 0);
                let Flags { quantize, .. } = Flags::parse_from(["coc"].into_iter().chain(other.split(' ')));
                workload.weight =
                    Workload::new(ctx, &SweepRow { quantize, ..workload.row.clone() }).unwrap().weight;
                assert_ne!(workload.count_wrong(ctx).unwrap(), 0);
            });
        }
    }

    #[test]
    fn a_call_that_differs_from_the_row_is_found_wrong() {
        let changes: [fn(&mut Workload); 3] = [
            |workload| workload.residual = None,
            |workload| {
                workload.row.keywords = Flags::parse_from(["coc", "--gated", "--residual", "--norm"]).keywords
            },
            |workload| workload.kept_rows = 1..3,
        ];
        for change in changes {
            with_workload("--gated --residual --norm --norm-offset 1", |ctx, mut workload| {
                assert_eq!(workload.count_wrong(ctx).unwrap(), 0);
                change(&mut workload);
                assert_ne!(workload.count_wrong(ctx).unwrap(), 0);
            });
        }
    }
}
