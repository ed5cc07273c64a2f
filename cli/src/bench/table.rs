//! What `coc bench` prints: a table, or JSON.

use anyhow::Result;
use coc_core::Role;
use coc_ops::Context;
use serde_json::json;

use super::rotation::SMALLEST_WEIGHT;
use super::timing::Times;
use super::{Measured, Planned};
use crate::args::{BenchArgs, Common};
use crate::report;
use crate::sweep::SweepRow;

fn table_line(cells: [&str; 14]) -> String {
    let [op, rest @ ..] = cells;
    let widths = [5, 6, 6, 6, 6, 10, 6, 9, 7, 10, 8, 10, 6];
    rest.iter().zip(widths).fold(format!("{op:<32}"), |line, (cell, width)| format!("{line} {cell:>width$}"))
}

pub fn print_header(ctx: &Context, args: &BenchArgs, rotated_bytes: usize) -> Result<()> {
    let device = ctx.backend().info()?.devices.into_iter().next().unwrap_or_default();
    let (backend, size, layout, reduction) =
        (ctx.backend(), ctx.size(), args.sweep.weight_layout, ctx.reduction());
    let prepared = if args.sweep.prepare { "prepared " } else { "" };
    report::print(format_args!(
        "# {size} ranks on {backend} ({device}); {prepared}{layout} weights, {reduction} reduction"
    ))?;
    let keywords = args.sweep.keywords.to_string();
    if !keywords.is_empty() {
        report::print(format_args!("# Every op runs{keywords}; the matmul column is without."))?;
    }
    if args.sweep.quantize.codes.is_some() {
        report::print(format_args!("# Every column is for {}; dtype is the input's.", args.sweep.quantize))?;
    }
    let (mib, kib) = (rotated_bytes >> 20, SMALLEST_WEIGHT >> 10);
    report::print(match rotated_bytes {
        0 => "# Each call has the same weight, which a cache may keep.".to_owned(),
        _ => format!(
            "# A rank's calls rotate through {mib} MiB of copies of the weight; one under {kib} KiB stays in cache."
        ),
    })?;
    report::print(
        "# Medians of the slowest rank; the spread is between the quartiles. Rates are one rank's.",
    )?;
    report::print(table_line([
        "# op", "dtype", "M", "K", "N", "copies", "time", "spread", "rate", "busbw", "unfused", "speed-up",
        "matmul", "#wrong",
    ]))?;
    report::print(
        table_line(["#", "", "", "", "", "", "(us)", "(%)", "(GFLOP/s)", "(GB/s)", "(us)", "", "(us)", ""])
            .trim_end(),
    )
}

/// The bytes that a rank sends in a ring, which is how nccl-tests defines bus bandwidth.
fn bus_bytes(row: &SweepRow, size: usize) -> f64 {
    let share = |used: bool, ranks: usize| if used { (ranks - 1) as f64 / ranks as f64 } else { 0.0 };
    let (gathering, summing) = row.grid.map_or((size, size), |grid| (grid.ag_dim(), grid.rs_dim()));
    let trips = if row.op.scatters_rows() { 1.0 } else { 2.0 };
    let sends_codes = row.quantize.options().input_quant.is_some() && !row.op.pattern().keeps_gathered;
    let per_row = (row.input_cols() * if sends_codes { 1 } else { row.dtype.size() }) as f64
        * share(row.op.pattern().gather.is_some(), gathering)
        + (row.shape.n * row.dtype_of(Role::Output).size()) as f64 * share(row.op.sums(), summing) * trips;
    per_row * row.shape.m as f64
}

pub fn print_row(ctx: &Context, common: &Common, row: &SweepRow, measured: Measured) -> Result<()> {
    let Measured { wrong, times, planned, weight_bytes, weight_copies } = measured;
    let Planned { explanation, reserve_seconds } = planned;
    let (shape, Times { fused, unfused, matmul, spread, flops }) = (row.shape, times);
    if common.json {
        let results = json!({
            "flops": flops,
            "wrong": wrong,
            "seconds": fused,
            "spread": spread,
            "unfused_seconds": unfused.unwrap_or(fused),
            "gemm_seconds": matmul,
            "weight_bytes": weight_bytes,
            "weight_copies": weight_copies,
            "plan": explanation.plan,
            "reason": explanation.reason,
            "reserve_seconds": reserve_seconds,
        });
        return row.print_json(ctx, results);
    }
    let cell = |value: Option<f64>, digits| value.map_or("-".to_owned(), |value| format!("{value:.digits$}"));
    let with_matmul = |value: f64| row.op.has_matmul().then_some(value);
    let micros = |seconds: Option<f64>| cell(seconds.map(|seconds| seconds * 1e6), 1);
    report::print(table_line([
        row.op.name(),
        row.dtype.name(),
        &shape.m.to_string(),
        &cell(with_matmul(shape.k as f64), 0),
        &shape.n.to_string(),
        &cell(with_matmul(weight_copies as f64), 0),
        &micros(Some(fused)),
        &cell(spread.map(|spread| spread * 100.0), 1),
        &cell(with_matmul(flops as f64 / fused / 1e9), 1),
        &format!("{:.2}", bus_bytes(row, ctx.size()) / fused / 1e9),
        &micros(unfused),
        &cell(unfused.map(|unfused| unfused / fused), 2),
        &micros(matmul),
        &wrong.to_string(),
    ]))?;
    reserve_seconds.map_or(Ok(()), |seconds| {
        report::print(format_args!("#   plan: {}; reserve took {seconds:.2} s", explanation.plan))
    })
}
