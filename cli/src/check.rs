//! `coc check`.

use std::mem;

use anyhow::{Result, bail};
use coc_conformance::suite::{Outcome, Suite};
use coc_ops::{Backend, Context, Reduction};
use serde_json::json;

use crate::args::{CheckArgs, Common};
use crate::ranks::{Ranks, describe_backend};
use crate::report;
use crate::status::{Status, bad_input};

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    unsupported: usize,
    skipped: usize,
}

pub fn main(common: &Common, args: &CheckArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    ranks.run(|| {
        let mut tally = Tally::default();
        let mut ctx = ranks.join("check", common.reduction, true)?;
        describe_backend(&ctx);
        run_suite(&ctx, &ranks, common, args, &mut tally)?;
        // The CPU backend has one way of adding, whatever the mode.
        if common.reduction.is_none() && ctx.backend() != Backend::Cpu {
            drop(ctx);
            ctx = ranks.join("check exact", Some(Reduction::Exact), true)?;
            run_suite(&ctx, &ranks, common, args, &mut tally)?;
        }
        let Tally { passed, failed, unsupported, skipped } = tally;
        if passed + failed + unsupported + skipped == 0 {
            let filter = args.filter.as_deref().unwrap_or_default();
            return Err(bad_input(format!("no check's name contains {filter:?}")));
        }
        if ctx.rank() == 0 && !common.json {
            let stand_in = if ctx.backend().info()?.stand_in { " (stand-in libraries)" } else { "" };
            let counts =
                format!("{passed} passed, {failed} failed, {unsupported} unsupported, {skipped} skipped");
            report::print(format_args!("{}{stand_in}, {} ranks: {counts}", ctx.backend(), ctx.size()))?;
        }
        ctx.barrier()?;
        Ok(match (passed, failed) {
            (_, 1..) => Status::Failed,
            (0, _) => Status::Unsupported,
            _ => Status::Success,
        })
    })
}

fn run_suite(
    ctx: &Context,
    ranks: &Ranks,
    common: &Common,
    args: &CheckArgs,
    tally: &mut Tally,
) -> Result<()> {
    let (suite, filter) =
        (Suite::new(ctx.clone(), ranks.builder()), args.filter.as_deref().unwrap_or_default());
    for check in suite.checks().iter().filter(|check| check.name.contains(filter)) {
        let (word, count, detail) = match suite.run(check, args.seed) {
            Ok(Outcome::Passed) => ("passed", &mut tally.passed, None),
            Ok(Outcome::Failed(fault)) => ("failed", &mut tally.failed, Some(fault)),
            Ok(Outcome::Unsupported(reason)) => ("unsupported", &mut tally.unsupported, Some(reason)),
            Ok(Outcome::Skipped(reason)) => ("skipped", &mut tally.skipped, Some(reason)),
            Err(error) => {
                // Releasing the domains could wait for a device that is stuck.
                mem::forget(suite);
                print_row(ctx, common, &check.name, "failed", Some(error.to_string()))?;
                // The suite's calls are valid, so any error is a failure. Dropping its kind gives exit status 1.
                bail!("{}: {error}", check.name);
            }
        };
        *count += 1;
        print_row(ctx, common, &check.name, word, detail)?;
    }
    Ok(())
}

fn print_row(
    ctx: &Context,
    common: &Common,
    check: &str,
    outcome: &str,
    detail: Option<String>,
) -> Result<()> {
    if ctx.rank() != 0 {
        return Ok(());
    }
    if common.json {
        return report::print(json!({
            "check": check,
            "backend": ctx.backend().name(),
            "world_size": ctx.size(),
            "reduction": ctx.reduction().name(),
            "outcome": outcome,
            "detail": detail,
        }));
    }
    let detail = detail.map_or(String::new(), |detail| format!(": {detail}"));
    report::print(format_args!("{outcome:<11} {:<5} {check}{detail}", ctx.reduction()))
}
