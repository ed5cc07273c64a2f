//! Gates, residuals, norms and counts that must be refused before anything is written.

use coc_core::{NormOptions, Role, Roles};
use coc_ops::{Context, DType, ErrorKind, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::random::CaseSize;
use super::sample::{Counts, Sample};
use crate::runner::StagedCase;
use crate::{PACKED, Staged};

pub(super) const BY_ALL: &[Listed] =
    &[("bad arguments write nothing (gated, residual, norm, mixed, counts)", bad_on_all)];
pub(super) const BY_SOME: &[Listed] =
    &[("different arguments are an error on all (norm, mixed, counts)", different)];

impl CheckRun<'_> {
    /// A valid call of `op` whose whole output is `[4, 5]`, with a residual and a norm where it takes them. Its
    /// tensors belong to `owner`.
    fn valid_call(&mut self, owner: &Context, op: Op) -> Result<StagedCase> {
        let full = Sample::with_everything(&mut self.rng, op, self.dtype);
        let norm = full.norm.map(|_| NormOptions::new(1e-5, 0.0));
        let sample = Sample { gated: false, counts: Counts::None, wide: Roles::default(), norm, ..full };
        let case = self.case_for(&sample, CaseSize { m: 4, k: 6, n: 5, uneven: false });
        StagedCase::new(owner, &case, PACKED)
    }

    /// The tensors of `call` belong to the suite's context, so they outlive a closed `domain`.
    fn expect_refusal(
        &mut self,
        domain: &Context,
        mut call: StagedCase,
        kind: ErrorKind,
        words: &[&str],
    ) -> Result<()> {
        let before = call.outputs(self.ctx)?;
        self.expect_error(call.call(domain), kind, words);
        self.expect(
            call.outputs(self.ctx)? == before,
            format_args!("the call that says {words:?} wrote an operand"),
        );
        Ok(())
    }
}

fn bad_on_all(run: &mut CheckRun) -> Result<()> {
    let (ctx, dtype, size) = (run.ctx, run.dtype, run.ctx.size());
    let mut refuse = |op, words: &[&str], spoil: &dyn Fn(&mut StagedCase) -> Result<()>| {
        let mut call = run.valid_call(ctx, op)?;
        spoil(&mut call)?;
        run.expect_refusal(ctx, call, ErrorKind::InvalidArgument, words)
    };
    for (op, words) in
        [(Op::AllGatherMatmul, ["5 outputs", "odd"]), (Op::MatmulAllReduce, ["matmul_all_reduce", "no gate"])]
    {
        refuse(op, &words, &|call| {
            call.options.gated = true;
            Ok(())
        })?;
    }
    for (role, dtype, extents, words) in [
        (Role::Residual, dtype, (4, 6), ["residual is [4, 6]", "[4, 5]"]),
        (Role::Residual, dtype, (1, 5), ["residual is [1, 5]", "[4, 5]"]),
        (Role::Residual, DType::F16, (4, 5), ["residual is f16", "bf16 or f32"]),
        (Role::NormWeight, dtype, (1, 4), ["norm weight is [1, 4]", "[1, 5]"]),
    ] {
        refuse(Op::MatmulAllReduce, &words, &|call| {
            Staged::output(ctx, dtype, extents, 0).map(|other| call.operands[role] = Some(other))
        })?;
    }
    for (eps, words) in [(None, "needs norm_eps"), (Some(-1.0), "-1.0"), (Some(f32::NAN), "NaN")] {
        refuse(Op::MatmulAllReduce, &["norm_eps", words], &|call| {
            call.options.norm = eps.map(|eps| NormOptions::new(eps, 0.0));
            Ok(())
        })?;
    }
    refuse(Op::MatmulAllReduce, &["the output cannot be the residual"], &|call| {
        call.operands[Role::Output] = None;
        Ok(())
    })?;
    for op in [Op::MatmulReduceScatter, Op::AllGatherMatmulV2] {
        for (counts, words) in [(vec![5; size], "add up to"), (vec![0; size + 1], "an entry for each")] {
            refuse(op, &[&format!("{counts:?}"), words], &|call| {
                call.counts = Some(counts.clone());
                Ok(())
            })?;
        }
    }
    run.valid_call(ctx, Op::MatmulAllReduce)?.call(ctx)?;
    ctx.synchronize()
}

/// Each rank's call is valid by itself.
fn different(run: &mut CheckRun) -> Result<()> {
    let (ctx, size, is_odd_one) = (run.ctx, run.ctx.size(), run.ctx.rank() == 1);
    let mismatch = |run: &mut CheckRun, call, words: &[&str]| {
        run.expect_refusal(
            &ctx.split(0, 0)?,
            call,
            ErrorKind::Mismatch,
            &[words, &["rank 0", "rank 1"]].concat(),
        )
    };
    let with_eps = |run: &mut CheckRun, ctx: &Context| {
        let mut call = run.valid_call(ctx, Op::MatmulAllReduce)?;
        call.options.norm = Some(NormOptions::new(if is_odd_one { 1e-6 } else { 1e-5 }, 0.0));
        Result::Ok(call)
    };
    let call = with_eps(run, ctx)?;
    mismatch(run, call, &["norm_eps 1e-5", "norm_eps 1e-6"])?;

    let mut call = run.valid_call(ctx, Op::MatmulAllReduce)?;
    if is_odd_one {
        call.operands[Role::Residual] = Some(Staged::output(ctx, DType::F32, (4, 5), 0)?);
    }
    mismatch(run, call, &["an f32 residual"])?;

    // Ranks 0 and 1 each claim all rows.
    let all_on = |owner: usize| Vec::from_iter((0..size).map(|rank| 4 * usize::from(rank == owner)));
    let (mut call, counts) = (run.valid_call(ctx, Op::MatmulReduceScatter)?, all_on(is_odd_one.into()));
    for role in [Role::Residual, Role::Output] {
        call.operands[role] = Some(Staged::output(ctx, run.dtype, (counts[ctx.rank()], 5), 0)?);
    }
    call.counts = Some(counts);
    mismatch(run, call, &[&format!("{:?}", all_on(0)), &format!("{:?}", all_on(1))])?;

    // A device call in the default mode does not wait for the comparison, so it promises only the error.
    // Its work may be lost, so it must touch no tensor of the suite's context.
    let domain = run.suite.join()?;
    let mut call = with_eps(run, &domain)?;
    // No rank may still be making its tensors when the domain closes.
    ctx.barrier()?;
    let result = call.call(&domain).and_then(|()| domain.synchronize());
    run.expect_error(result, ErrorKind::Mismatch, &["norm_weight", "rank 1"]);
    Ok(())
}
