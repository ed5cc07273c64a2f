//! `coc bench`.

mod timing;

use std::time::Instant;

use anyhow::Result;
use coc_core::Role;
use coc_ops::{Backend, Context, Explanation};
use serde_json::json;

use crate::args::{BenchArgs, Common};
use crate::ranks::Ranks;
use crate::report::{self, Status};
use crate::sweep::{Sweep, SweepRow};
use crate::workload::Workload;
use timing::Times;

pub fn main(common: &Common, args: &BenchArgs) -> Result<Status> {
    let ranks = Ranks::new(common, None)?;
    let sweep = Sweep::new(&args.sweep, &ranks)?;
    // Checked mode makes each device call wait on the host. Engines do not use it, so timing does not.
    ranks.run("bench", false, |ctx| {
        if ctx.rank() == 0 && !common.json {
            print_header(&ctx, args)?;
        }
        sweep.for_each(&ctx, |row| {
            let mut workload = Workload::new(&ctx, row)?;
            let planned = plan(&ctx, &workload, row)?;
            let own_wrong = workload.count_wrong(&ctx)? + workload.count_wrong(&ctx.unfused())?;
            let wrong: u64 = ctx.all_gather_values(&own_wrong)?.iter().sum();
            let times = timing::measure(&ctx, &mut workload, row, args.iters)?;
            if ctx.rank() == 0 {
                print_row(&ctx, common, row, wrong, &times, &planned, workload.weight_bytes())?;
            }
            Ok(wrong == 0)
        })
    })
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

fn table_line(cells: [&str; 12]) -> String {
    let [op, rest @ ..] = cells;
    let widths = [5, 6, 6, 6, 10, 9, 7, 10, 8, 10, 6];
    rest.iter().zip(widths).fold(format!("{op:<32}"), |line, (cell, width)| format!("{line} {cell:>width$}"))
}

fn print_header(ctx: &Context, args: &BenchArgs) -> Result<()> {
    let device = ctx.backend().info()?.devices.into_iter().next().unwrap_or_default();
    let (backend, size, layout, reduction) =
        (ctx.backend(), ctx.size(), args.sweep.weight_layout, ctx.reduction());
    report::print(format_args!(
        "# {size} ranks on {backend} ({device}); {layout} weights, {reduction} reduction"
    ))?;
    let keywords = args.sweep.keywords.to_string();
    if !keywords.is_empty() {
        report::print(format_args!("# Every op runs{keywords}; the matmul column is without."))?;
    }
    if args.sweep.quantize.codes.is_some() {
        report::print(format_args!("# Every column is for {}; dtype is the input's.", args.sweep.quantize))?;
    }
    report::print("# Medians of the slowest rank. Rates are one rank's.")?;
    report::print(table_line([
        "# op", "dtype", "M", "K", "N", "time", "rate", "busbw", "unfused", "speed-up", "matmul", "#wrong",
    ]))?;
    report::print(
        table_line(["#", "", "", "", "", "(us)", "(GFLOP/s)", "(GB/s)", "(us)", "", "(us)", ""]).trim_end(),
    )
}

/// The bytes that a rank sends in a ring, which is how nccl-tests defines bus bandwidth.
fn bus_bytes(row: &SweepRow, size: usize) -> f64 {
    let share = |used: bool, ranks: usize| if used { (ranks - 1) as f64 / ranks as f64 } else { 0.0 };
    let (gathering, summing) = row.grid.map_or((size, size), |grid| (grid.ag_dim(), grid.rs_dim()));
    let trips = if row.op.scatters_rows() { 1.0 } else { 2.0 };
    let sends_codes = row.quantize.options().input_quant.is_some() && !row.op.pattern().keeps_gathered;
    let per_row = (row.shape.k * if sends_codes { 1 } else { row.dtype.size() }) as f64
        * share(row.op.gathers_rows(), gathering)
        + (row.shape.n * row.dtype_of(Role::Output).size()) as f64 * share(row.op.sums(), summing) * trips;
    per_row * row.shape.m as f64
}

fn print_row(
    ctx: &Context,
    common: &Common,
    row: &SweepRow,
    wrong: u64,
    times: &Times,
    Planned { explanation, reserve_seconds }: &Planned,
    weight_bytes: usize,
) -> Result<()> {
    let (shape, Times { fused, unfused, matmul, flops }) = (row.shape, *times);
    if common.json {
        let results = json!({
            "flops": flops,
            "wrong": wrong,
            "seconds": fused,
            "unfused_seconds": unfused,
            "gemm_seconds": matmul,
            "weight_bytes": weight_bytes,
            "plan": explanation.plan,
            "reason": explanation.reason,
            "reserve_seconds": reserve_seconds,
        });
        return row.print_json(ctx, results);
    }
    let micros = |seconds: f64| format!("{:.1}", seconds * 1e6);
    report::print(table_line([
        row.op.name(),
        row.dtype.name(),
        &shape.m.to_string(),
        &shape.k.to_string(),
        &shape.n.to_string(),
        &micros(fused),
        &format!("{:.1}", flops as f64 / fused / 1e9),
        &format!("{:.2}", bus_bytes(row, ctx.size()) / fused / 1e9),
        &micros(unfused),
        &format!("{:.2}", unfused / fused),
        &micros(matmul),
        &wrong.to_string(),
    ]))?;
    reserve_seconds.map_or(Ok(()), |seconds| {
        report::print(format_args!("#   plan: {}; reserve took {seconds:.2} s", explanation.plan))
    })
}
