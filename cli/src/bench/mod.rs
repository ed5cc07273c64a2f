//! `coc bench`.

mod rotation;
mod table;
mod timing;

use std::time::Instant;

use anyhow::{Context as _, Result};
use coc_ops::{Backend, Context, Explanation};

use crate::args::{BenchArgs, Common};
use crate::ranks::Ranks;
use crate::report::Status;
use crate::sweep::{Sweep, SweepRow};
use crate::workload::Workload;
use timing::Times;

pub fn main(common: &Common, args: &BenchArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    let sweep = Sweep::new(&args.sweep, &ranks)?;
    let asked_bytes = args.rotate.map(|mib| (mib as usize) << 20);
    if let Some(bytes) = asked_bytes.filter(|_| matches!(common.backend, Backend::Auto | Backend::Cpu)) {
        sweep.check_memory(&ranks, bytes).context("with the copies of --rotate")?;
    }
    // Checked mode makes each device call wait on the host. Engines do not use it, so timing does not.
    ranks.run("bench", false, |ctx| {
        let rotated_bytes =
            asked_bytes.unwrap_or_else(|| rotation::default_bytes(ctx.backend(), ranks.local_size));
        if ctx.rank() == 0 && !common.json {
            table::print_header(&ctx, args, rotated_bytes)?;
        }
        sweep.for_each(&ctx, |row| {
            let mut workload = Workload::new(&ctx, row)?;
            let planned = plan(&ctx, &workload, row)?;
            let (mut weight_bytes, mut weight_copies) = (0, 0);
            if let Some(weight) = &mut workload.weight {
                weight_bytes = weight.bytes();
                weight_copies = rotation::copies(rotated_bytes, weight_bytes);
                weight
                    .replicate(&ctx, weight_copies)
                    .context("the weight cannot be copied; give --rotate less")?;
            }
            let own_wrong = workload.count_wrong(&ctx)? + workload.count_wrong(&ctx.unfused())?;
            let wrong: u64 = ctx.all_gather_values(&own_wrong)?.iter().sum();
            let times = timing::measure(&ctx, &mut workload, row, args.iters)?;
            if ctx.rank() == 0 {
                table::print_row(
                    &ctx,
                    common,
                    row,
                    Measured { wrong, times, planned, weight_bytes, weight_copies },
                )?;
            }
            Ok(wrong == 0)
        })
    })
}

/// A row's results.
struct Measured {
    wrong: u64,
    times: Times,
    planned: Planned,
    weight_bytes: usize,
    weight_copies: usize,
}

/// The plan that a row's calls take.
struct Planned {
    explanation: Explanation,
    /// The slowest rank's. The CPU's plans need no reservation.
    reserve_seconds: Option<f64>,
}

/// Collective. On a device it reserves, as an engine does, since that picks the plan.
fn plan(ctx: &Context, workload: &Workload, row: &SweepRow) -> Result<Planned> {
    let (mut outline, mut reserve_seconds) = (workload.outline(), None);
    if ctx.backend() != Backend::Cpu {
        ctx.barrier()?;
        let started = Instant::now();
        ctx.reserve_outline(&outline)?;
        reserve_seconds =
            ctx.all_gather_values(&started.elapsed().as_secs_f64())?.into_iter().reduce(f64::max);
    }
    outline.counts = row.keywords.counts.as_deref();
    Ok(Planned { explanation: ctx.explain_outline(&outline)?, reserve_seconds })
}
