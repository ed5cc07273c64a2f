//! `coc check`.

use std::mem;

use anyhow::{Result, bail};
use coc_conformance::suite::{Outcome, Suite};
use coc_ops::{Backend, Context, Reduction};
use serde_json::json;

use crate::args::{CheckArgs, Common};
use crate::ranks::Ranks;
use crate::report::{self, Status, bad_input};

pub fn main(common: &Common, args: &CheckArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    ranks.run("check", true, |mut ctx| {
        let mut outcomes = run_suite(&ctx, &ranks, common, args)?;
        // The CPU backend has one way of adding, whatever the mode.
        if common.reduction.is_none() && ctx.backend() != Backend::Cpu {
            drop(ctx);
            ctx = ranks.join("check exact", Some(Reduction::Exact), true)?;
            outcomes.extend(run_suite(&ctx, &ranks, common, args)?);
        }
        if outcomes.is_empty() {
            let filter = args.filter.as_deref().unwrap_or_default();
            return Err(bad_input(format!("no check's name contains {filter:?}")));
        }
        let [passed, failed, unsupported, skipped] = ["passed", "failed", "unsupported", "skipped"]
            .map(|word| outcomes.iter().filter(|outcome| describe(outcome).0 == word).count());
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

fn run_suite(ctx: &Context, ranks: &Ranks, common: &Common, args: &CheckArgs) -> Result<Vec<Outcome>> {
    let (suite, mut outcomes) = (Suite::new(ctx.clone(), ranks.builder()), Vec::new());
    let filter = args.filter.as_deref().unwrap_or_default();
    for check in suite.checks().iter().filter(|check| check.name.contains(filter)) {
        let outcome = match suite.run(check, args.seed) {
            Ok(outcome) => outcome,
            Err(error) => {
                // Releasing the domains could wait for a device that is stuck.
                mem::forget(suite);
                print_row(ctx, common, &check.name, &Outcome::Failed(error.to_string()))?;
                // The suite's calls are valid, so any error is a failure. Dropping its kind gives exit status 1.
                bail!("{}: {error}", check.name);
            }
        };
        print_row(ctx, common, &check.name, &outcome)?;
        outcomes.push(outcome);
    }
    Ok(outcomes)
}

/// The outcome's word, and its reason.
fn describe(outcome: &Outcome) -> (&'static str, Option<&str>) {
    match outcome {
        Outcome::Passed => ("passed", None),
        Outcome::Failed(fault) => ("failed", Some(fault)),
        Outcome::Unsupported(reason) => ("unsupported", Some(reason)),
        Outcome::Skipped(reason) => ("skipped", Some(reason)),
    }
}

fn print_row(ctx: &Context, common: &Common, check: &str, outcome: &Outcome) -> Result<()> {
    let (outcome, detail) = describe(outcome);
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
