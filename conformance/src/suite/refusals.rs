//! Calls that must fail. Those that close a domain run on a new domain of the same ranks.

use coc_ops::{Context, DType, ErrorKind, Linear, Result, Tensor};

use super::check_run::{CheckRun, Listed};
use crate::Staged;

pub(super) const BY_ALL: &[Listed] = &[("a call that all refuse writes nothing", refused_by_all)];
pub(super) const BY_SOME: &[Listed] = &[
    ("different calls are an error on all", different_calls),
    ("different calls are an error in the default mode", different_calls_by_default),
    ("a bias on rank 0 alone is explained", bias_on_one_rank),
    ("a refused call pairs with no other", refused_by_one),
    ("an abort reaches all", abort_reaches_all),
];

/// An all-reduce of zeros. Its tensors belong to the suite's context, so they outlive a closed domain.
struct Zeros {
    input: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    output: Staged,
}

impl Zeros {
    fn new(ctx: &Context, dtype: DType, [m, k]: [usize; 2], bias: Option<usize>) -> Result<Self> {
        Ok(Self {
            input: ctx.zeros(dtype, &[m, k])?,
            weight: ctx.zeros(dtype, &[3, k])?,
            bias: bias.map(|len| ctx.zeros(dtype, &[len])).transpose()?,
            output: Staged::output(ctx, dtype, (m, 3), 0)?,
        })
    }

    fn call(&mut self, ctx: &Context) -> Result<()> {
        let linear = Linear::nk(&self.weight);
        let linear = self.bias.as_ref().map_or(linear, |bias| linear.bias(bias));
        ctx.matmul_all_reduce(&self.input, &linear, self.output.view_mut()?)
    }
}

fn refused_by_all(run: &mut CheckRun) -> Result<()> {
    let (ctx, before) = (run.ctx, run.ctx.flops());
    let mut short_bias = Zeros::new(ctx, run.dtype, [2, 6], Some(2))?;
    let rank = format!("rank {}", ctx.rank());
    let words = ["matmul_all_reduce", &rank, "bias", "[1, 2]", "[1, 3]"];
    run.expect_error(short_bias.call(ctx), ErrorKind::InvalidArgument, &words);
    run.expect(short_bias.output.is_untouched(ctx)?, "a refused call wrote its output");
    run.expect(ctx.flops() == before, "a refused call counted FLOPs");
    Zeros::new(ctx, run.dtype, [2, 6], Some(3))?.call(ctx)
}

fn different_calls(run: &mut CheckRun) -> Result<()> {
    let (is_odd_one, dtype) = (run.ctx.rank() == 1, run.dtype);
    for (difference, words) in [
        ("shape", ["[2, 6]", "[3, 4]"]),
        ("dtype", ["(bf16", "(f16"]),
        ("op", ["matmul_all_reduce", "barrier"]),
    ] {
        let domain = run.ctx.split(0, 0)?;
        let differs = |what: &str| is_odd_one && difference == what;
        let dtype = if differs("dtype") { DType::F16 } else { dtype };
        let shape = if differs("shape") { [3, 4] } else { [2, 6] };
        let mut zeros = Zeros::new(run.ctx, dtype, shape, None)?;
        let result = if differs("op") { domain.barrier() } else { zeros.call(&domain) };
        run.expect_error(result, ErrorKind::Mismatch, &[words[0], words[1], "rank 0", "rank 1"]);
        run.expect(zeros.output.is_untouched(run.ctx)?, "a mismatched call wrote its output");
    }
    Ok(())
}

/// Only K differs, so the vendor's collectives still match, and only the signatures can show it.
fn different_calls_by_default(run: &mut CheckRun) -> Result<()> {
    let domain = run.suite.join()?;
    let mut zeros = Zeros::new(&domain, run.dtype, [2, if domain.rank() == 1 { 4 } else { 6 }], None)?;
    // No rank may still be making its tensors when the domain closes.
    run.ctx.barrier()?;
    let result = zeros.call(&domain).and_then(|()| domain.synchronize());
    run.expect_error(result, ErrorKind::Mismatch, &["[2, 6]", "[2, 4]", "rank 1"]);
    Ok(())
}

fn bias_on_one_rank(run: &mut CheckRun) -> Result<()> {
    let domain = run.ctx.split(0, 0)?;
    let result = Zeros::new(run.ctx, run.dtype, [2, 6], (domain.rank() == 0).then_some(3))?.call(&domain);
    run.expect_error(result, ErrorKind::Mismatch, &["give the whole bias to every rank"]);
    Ok(())
}

/// Rank 0 passes a short bias, and then makes a valid call of the same shape.
fn refused_by_one(run: &mut CheckRun) -> Result<()> {
    let domain = run.ctx.split(0, 0)?;
    if domain.rank() == 0 {
        let refused = Zeros::new(run.ctx, run.dtype, [2, 6], Some(2))?.call(&domain);
        run.expect_error(refused, ErrorKind::InvalidArgument, &["bias"]);
    }
    let mut valid = Zeros::new(run.ctx, run.dtype, [2, 6], Some(3))?;
    run.expect_error(valid.call(&domain), ErrorKind::PeerFailed, &["rank 0 refused", "bias"]);
    run.expect(valid.output.is_untouched(run.ctx)?, "two different calls were added");
    Ok(())
}

fn abort_reaches_all(run: &mut CheckRun) -> Result<()> {
    let domain = run.ctx.split(0, 0)?;
    // No rank may still be setting the domain up.
    run.ctx.barrier()?;
    if domain.rank() == 0 {
        domain.abort("out of tokens");
    }
    let kind = if domain.rank() == 0 { ErrorKind::Aborted } else { ErrorKind::PeerFailed };
    run.expect_error(domain.barrier(), kind, &["rank 0", "out of tokens"]);
    run.expect_error(domain.status(), kind, &["out of tokens"]);
    Ok(())
}
