//! `coc tune`.

use anyhow::{Result, anyhow};
use serde_json::json;

use crate::args::{Common, SweepArgs};
use crate::ranks::Ranks;
use crate::report::{self, Status};
use crate::sweep::Sweep;
use crate::workload::Workload;

pub fn main(common: &Common, args: &SweepArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    let sweep = Sweep::new(args, &ranks)?;
    ranks.run("tune", false, |ctx| {
        let mut cache = None;
        let status = sweep.for_each(&ctx, |row| {
            let workload = Workload::new(&ctx, row)?;
            let tuning = ctx.tune_outline(&workload.outline())?;
            if ctx.rank() != 0 {
                return Ok(true);
            }
            let (seconds, default_seconds) = (tuning.seconds, tuning.default_seconds);
            if common.json {
                let results = json!({
                    "plan": tuning.plan,
                    "seconds": seconds,
                    "default_seconds": default_seconds,
                    "candidates": tuning.candidates,
                    "rejected": tuning.rejected,
                });
                row.print_json(&ctx, results)?;
            } else {
                let (plan, count, micros) = (&tuning.plan, tuning.candidates, seconds * 1e6);
                let gain = default_seconds / seconds;
                report::print(format_args!(
                    "{row}: of {count} plans, {plan}; {micros:.1} us, {gain:.2} times the default plan's speed"
                ))?;
            }
            // The library only warns, but saving is all that this command is for.
            let unsaved =
                || anyhow!("the tuning cache cannot be written; set COC_CACHE_DIR to a writable folder");
            cache =
                Some(tuning.saved_to.ok_or_else(unsaved).inspect_err(|error| ctx.abort(&error.to_string()))?);
            Ok(tuning.rejected.is_empty())
        })?;
        cache.inspect(|file| report::note(format_args!("saved to {}", file.display())));
        Ok(status)
    })
}
