//! The fused ops with gates, residuals, norms, f32 operands and counts, against the reference.

use coc_core::Role;
use coc_ops::{Backend, Context, Op, Outline, Result, RmsNorm};

use super::check_run::{CheckRun, Listed};
use super::random::{CaseSize, Form, random_grid, random_ranks};
use super::sample::{Counts, Plan, Residual, Sample};
use crate::case::Case;
use crate::runner::StagedCase;
use crate::{Margins, Outputs, PACKED, Staged};

pub(super) const ONCE: &[Listed] = &[
    ("large fused calls (gated, residual, norm, counts)", large),
    ("reserved calls (gated, residual, norm, mixed, counts)", reserved),
];
pub(super) const REPEATABLE: &[Listed] = &[("all ranks get the same bits (residual, norm)", same_bits)];

impl CheckRun<'_> {
    /// A case of `sample`, with different data on every rank. N is the output's width.
    pub fn case_for(&mut self, sample: &Sample, extents: CaseSize) -> Case {
        let Sample { op, dtype, layout, bias, integers, activation, gated, norm, wide, .. } = *sample;
        let (rng, size) = (&mut self.rng, self.ctx.size());
        let (grid, counts) =
            (op.has_grid().then(|| random_grid(rng, size)), sample.counts.draw(rng, extents.m, size));
        let form = Form { op, dtype, grid, layout, bias, integers, gated, counts: counts.as_deref(), wide };
        let plain = Case::new(op, layout, random_ranks(rng, &form, size, extents, sample.scheme.is_none()));
        let (output_dtype, exact) = (Some(sample.dtype_of(Role::Output)), sample.is_whole());
        let mut case = Case { activation, gated, norm, counts, output_dtype, grid, exact, ..plain };
        sample.scheme.inspect(|scheme| scheme.quantise(rng, &mut case, integers, self.ctx.rank()));
        for rank in 0..size {
            let [residual, gain] = sample.residual_and_gain(rng, case.output_extents(rank));
            let operands = &mut case.ranks[rank].operands;
            (operands[Role::Residual], operands[Role::NormWeight]) = (residual, gain);
        }
        case
    }

    pub fn verify_sample(&mut self, sample: &Sample, case: &Case, margins: Margins) -> Result<Outputs> {
        let ctx = &sample.context(self.ctx);
        let mut staged = stage(ctx, sample, case, margins)?;
        if sample.plan == Plan::Peer {
            self.expect_peer_plan(ctx.explain_outline(&staged.request()?)?);
        }
        staged.call(ctx)?;
        let (got, (m, k, n)) = (staged.outputs(ctx)?, case.extents(ctx.rank()));
        let how = format!("{sample}, counts {:?}, margins {margins:?}", case.counts);
        self.expect_outputs(ctx, case, &how, &got);
        // A forced plan is a trial, which counts nothing.
        let is_counted =
            [Plan::Overlapped, Plan::Peer].contains(&sample.plan) || got.flops == (2 * m * k * n) as u64;
        self.expect(is_counted, format_args!("{m}x{k}x{n}, {how}: {} FLOPs were counted", got.flops));
        Ok(got)
    }

    pub fn verify_at(&mut self, sample: &Sample, extents: CaseSize) -> Result<()> {
        let (case, margins) = (self.case_for(sample, extents), self.margins_if(sample.pitched));
        self.verify_sample(sample, &case, margins).map(drop)
    }
}

/// Stages `case`, with the things of `sample` that a case does not state.
pub(super) fn stage(ctx: &Context, sample: &Sample, case: &Case, margins: Margins) -> Result<StagedCase> {
    let mut staged = StagedCase::new(ctx, case, margins)?;
    if sample.prepared {
        staged.prepare(ctx)?;
    }
    if sample.residual == Residual::Output {
        staged.operands[Role::Output] = None;
    }
    if let Some(gathered) = &mut staged.operands[Role::Gathered] {
        let (dtype, shape) = (sample.dtype_of(Role::Gathered), case.spec(ctx.rank(), Role::Gathered).shape);
        *gathered = Staged::output(ctx, dtype, shape, margins[Role::Gathered as usize])?;
    }
    Ok(staged)
}

/// Collective: reserves for calls like `staged` on up to `rows` rows, as an engine would.
pub(super) fn reserve(ctx: &Context, sample: &Sample, staged: &StagedCase, rows: usize) -> Result<()> {
    let view = |role: Role| staged.operands[role].as_ref().map(Staged::view).transpose();
    let linear = staged.linear()?.activation(sample.activation).gated(sample.gated);
    let linear = view(Role::Bias)?.map_or(linear, |bias| linear.bias(bias));
    let mut outline = Outline::new(sample.op, &linear, rows)
        .input(sample.dtype_of(Role::Input))
        .output(sample.dtype_of(Role::Output));
    if let Some(gathered) = view(Role::Gathered)? {
        outline = outline.gathered(gathered.dtype());
    }
    if let Some(residual) = view(Role::Residual)? {
        outline = outline.residual(residual.dtype());
    }
    if let Some((gain, norm)) = view(Role::NormWeight)?.zip(sample.norm) {
        outline = outline.norm(RmsNorm::new(gain, norm.eps()).offset(norm.offset()));
    }
    ctx.reserve_for(&outline)
}

pub(super) fn combinations(run: &mut CheckRun, op: Op) -> Result<()> {
    for sample in Sample::covering(&mut run.rng, op, run.dtype) {
        let extents = sample.extents(&mut run.rng, run.ctx.size());
        run.verify_at(&sample, extents)?;
    }
    Ok(())
}

/// An exact all-reduce takes two steps above 256 KiB, and a scatter several rounds above 1 MiB on one rank.
fn large(run: &mut CheckRun) -> Result<()> {
    let mut calls = vec![
        (Op::MatmulAllReduce, [70, 3, 1030]),
        (Op::MatmulReduceScatter, [270, 3, 1030]),
        (Op::AllGatherMatmulV2, [270, 1030, 3]),
        (Op::PureMatmul, [70, 3, 1030]),
    ];
    // The CPU's tiles of 4 MiB cut the first of these into columns, and the others into rows.
    if run.ctx.backend() == Backend::Cpu {
        calls.extend([
            (Op::MatmulAllReduce, [512, 1, 2050]),
            (Op::MatmulReduceScatter, [530, 1, 2050]),
            (Op::AllGatherMatmul, [1100, 1030, 2]),
        ]);
    }
    for (index, (op, [m, k, n])) in calls.into_iter().enumerate() {
        for plan in [Plan::Default, Plan::Unfused].into_iter().take(if index < 3 { 2 } else { 1 }) {
            let counts = if op.takes_counts() { Counts::AllOnOneRank } else { Counts::None };
            let sample = Sample { plan, counts, ..Sample::with_everything(&mut run.rng, op, run.dtype) };
            run.verify_at(&sample, CaseSize { m, k, n, uneven: false })?;
        }
    }
    Ok(())
}

/// One reservation serves any M and any counts.
fn reserved(run: &mut CheckRun) -> Result<()> {
    for op in Op::FUSED.into_iter().filter(|op| !op.has_grid()) {
        let sample = Sample::with_everything(&mut run.rng, op, run.dtype);
        reserve_and_verify(run, sample, CaseSize { m: 1, k: 24, n: 16, uneven: false })?;
    }
    Ok(())
}

pub(super) fn reserve_and_verify(run: &mut CheckRun, sample: Sample, extents: CaseSize) -> Result<()> {
    let first = run.case_for(&sample, extents);
    reserve(run.ctx, &sample, &stage(run.ctx, &sample, &first, PACKED)?, 30)?;
    for (m, counts) in [30, 1, 23, 30].into_iter().zip(Counts::ALL) {
        let counts = if sample.op.takes_counts() { counts } else { Counts::None };
        run.verify_at(&Sample { counts, ..sample }, CaseSize { m, ..extents })?;
    }
    Ok(())
}

/// Ranks that differ in their pitches may take different kernels, which must still add a row's squares alike.
fn same_bits(run: &mut CheckRun) -> Result<()> {
    for (m, n) in [(1, 4096), (19, 67), (130, 520)] {
        let sample = Sample::with_everything(&mut run.rng, Op::MatmulAllReduce, run.dtype);
        expect_same_bits(run, sample, CaseSize { m, k: 5, n, uneven: false })?;
    }
    Ok(())
}

/// An all-reduce gives the same bits on all ranks, and on a second run.
pub(super) fn expect_same_bits(run: &mut CheckRun, sample: Sample, extents: CaseSize) -> Result<()> {
    let (sample, CaseSize { m, n, .. }) = (Sample { bias: false, ..sample }, extents);
    let (mut case, margins) = (run.case_for(&sample, extents), run.margins());
    for role in [Role::Residual, Role::NormWeight] {
        let shared = case.ranks[0].operands[role].clone();
        case.ranks.iter_mut().for_each(|rank| rank.operands[role].clone_from(&shared));
    }
    let bits = |got: Outputs| Vec::from_iter(got.results.present().flat_map(|(_, result)| result.to_bytes()));
    let first = bits(run.verify_sample(&sample, &case, margins)?);
    let all = run.ctx.all_gather_bytes(&first)?;
    run.expect(
        all[0] == first,
        format_args!("[{m}, {n}], margins {margins:?}: the bits differ from rank 0's"),
    );
    let again = bits(run.verify_sample(&sample, &case, margins)?);
    run.expect(first == again, format_args!("[{m}, {n}]: a second run gave other bits"));
    Ok(())
}
