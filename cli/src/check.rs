//! `coc check`.

use anyhow::Result;
use coc_conformance::suite::{self, Outcome};
use coc_ops::{Backend, Context, Reduction};
use serde_json::json;

use crate::args::{CheckArgs, Common};
use crate::ranks::{Ranks, describe_backend};
use crate::{Status, bad_input, report};

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    unsupported: usize,
}

pub fn main(common: &Common, args: &CheckArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    ranks.run(|| {
        let mut tally = Tally::default();
        let mut ctx = ranks.join("check", common.reduction, true)?;
        describe_backend(&ctx);
        run_suite(&ctx, common, args, &mut tally)?;
        // The CPU backend has one way of adding, whatever the mode.
        if common.reduction.is_none() && ctx.backend() != Backend::Cpu {
            drop(ctx);
            ctx = ranks.join("check exact", Some(Reduction::Exact), true)?;
            run_suite(&ctx, common, args, &mut tally)?;
        }
        let Tally { passed, failed, unsupported } = tally;
        if passed + failed + unsupported == 0 {
            return Err(bad_input(format!("no check's name contains {:?}", args.filter.as_deref().unwrap_or_default())));
        }
        if ctx.rank() == 0 && !common.json {
            let stand_in = if ctx.backend().info()?.stand_in { " (stand-in libraries)" } else { "" };
            let (backend, size) = (ctx.backend(), ctx.size());
            report::print(format_args!("{backend}{stand_in}, {size} ranks: {passed} passed, {failed} failed, {unsupported} unsupported"))?;
        }
        ctx.barrier()?;
        Ok(match (passed, failed) {
            (_, 1..) => Status::Failed,
            (0, _) => Status::Unsupported,
            _ => Status::Right,
        })
    })
}

fn run_suite(ctx: &Context, common: &Common, args: &CheckArgs, tally: &mut Tally) -> Result<()> {
    for check in suite::checks(ctx)
        .iter()
        .filter(|check| check.name.contains(args.filter.as_deref().unwrap_or_default()))
    {
        let (word, count, detail) = match check.run(ctx, args.seed)? {
            Outcome::Passed => ("passed", &mut tally.passed, None),
            Outcome::Failed(fault) => ("failed", &mut tally.failed, Some(fault)),
            Outcome::Unsupported(reason) => ("unsupported", &mut tally.unsupported, Some(reason)),
        };
        *count += 1;
        if ctx.rank() != 0 {
            continue;
        }
        if common.json {
            report::print(json!({
                "check": check.name,
                "backend": ctx.backend().name(),
                "world_size": ctx.size(),
                "reduction": ctx.reduction().name(),
                "outcome": word,
                "detail": detail,
            }))?;
        } else {
            let detail = detail.map_or(String::new(), |detail| format!(": {detail}"));
            report::print(format_args!("{word:<11} {:<5} {}{detail}", ctx.reduction(), check.name))?;
        }
    }
    Ok(())
}
