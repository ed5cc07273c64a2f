//! `coc run`.

use anyhow::Result;
use coc_conformance::case::{Case, NamedTensor, OutputFile};
use coc_conformance::{HostTensor, Outputs, Tolerance, all_gather, run_case};
use coc_ops::{Context, Op};
use serde_json::json;

use crate::args::{Common, RunArgs};
use crate::ranks::{Ranks, describe_backend};
use crate::report;
use crate::status::{Status, bad_input};

pub fn main(common: &Common, args: &RunArgs) -> Result<Status> {
    let (case, ignored) = Case::read(&args.case, &args.metadata.pairs())?;
    let name = args.case.display().to_string();
    let ranks = Ranks::new(common, Some((name.clone(), case.ranks.len())))?;
    ranks.check_memory(&name, bytes_for_a_rank(&case, args.output.is_some()))?;
    let output = args.output.as_deref().map(OutputFile::new).transpose()?;
    if output.as_ref().is_some_and(|output| args.case.canonicalize().is_ok_and(|case| case == output.path()))
    {
        return Err(bad_input(format!("--output would overwrite the case file {name}")));
    }
    ranks.run(|| {
        // Moved into the closure, so that a process which only starts the ranks can free it.
        let case = case;
        let ctx = ranks.join("run", common.reduction, true)?;
        describe_backend(&ctx);
        if ctx.rank() == 0 && !ignored.is_empty() {
            report::note(format_args!("warning: {name}: ignoring the tensors {}", ignored.join(", ")));
        }
        let got = run_case(&ctx, &case, [0; 4])?;
        let wrong: u64 = all_gather(&ctx, &count_wrong(&ctx, &case, &got)?)?.iter().sum();
        let flops = all_gather(&ctx, &got.flops)?;
        let results = output.as_ref().map(|_| gather_results(&ctx, &case, &got)).transpose()?;
        let unexpected_flops = case.expected_flops.as_ref().filter(|&expected| *expected != flops);
        if ctx.rank() == 0 {
            if let Some((file, results)) = output.zip(results) {
                file.write(&results, None)?;
            }
            if let Some(expected) = unexpected_flops {
                report::note(format_args!(
                    "error: {name}: the FLOPs by rank are {flops:?}, but expected_flops is {expected:?}"
                ));
            }
            let compared =
                case.ranks.iter().any(|rank| rank.expected.is_some() || rank.expected_gathered.is_some());
            print_summary(&ctx, common, &case, compared.then_some(wrong), &flops)?;
        }
        // A launcher ends all ranks when the first fails, so none may end before rank 0 has reported.
        ctx.barrier()?;
        Ok(if wrong == 0 && unexpected_flops.is_none() { Status::Success } else { Status::Failed })
    })
}

/// Every rank holds the whole case, widened copies for the tolerance, and any results to be written.
fn bytes_for_a_rank(case: &Case, writes_results: bool) -> u128 {
    let (mut shared, mut own) = (0, 0);
    for (rank, tensors) in case.ranks.iter().enumerate() {
        let ((m, k, n), (rows, _)) = (case.extents(rank), case.output_extents(rank));
        let (m, k, n, rows, size) =
            (m as u128, k as u128, n as u128, rows as u128, case.dtype().size() as u128);
        let results = rows * n + if case.op == Op::AllGatherMatmulV2 { m * k } else { 0 };
        let expected = [&tensors.expected, &tensors.expected_gathered].into_iter().flatten();
        shared += size * (tensors.input.count() + tensors.weight.count()) as u128;
        shared += expected.map(|expected| 8 * expected.values.len() as u128).sum::<u128>();
        shared += if writes_results { 2 * size * results } else { 0 };
        own = own.max(size * (k * n + 3 * results) + 16 * m * k + 8 * m * n);
    }
    2 * shared + own
}

/// Collective. The exact scale takes a matmul in float64, so it is computed only if its cheap bounds
/// disagree on how many elements are wrong.
fn output_tolerance(ctx: &Context, case: &Case, output: &HostTensor) -> Result<Tolerance> {
    if case.exact {
        return Ok(Tolerance::NONE);
    }
    let at = |scale: f64| Tolerance::promised(case.dtype(), ctx.reduction(), scale);
    let (least, most) = case.scale_bounds(ctx.rank()).into_inner();
    let is_open = case.ranks[ctx.rank()].expected.as_ref().is_some_and(|expected| {
        let wrong = |scale| at(scale).check(output, |index| expected.values[index]).0;
        wrong(least) != wrong(most)
    });
    // All ranks work it out, so that none times out while it waits for another.
    let any_open = all_gather(ctx, &is_open)?.contains(&true);
    Ok(at(if any_open { case.scale(ctx.rank()) } else { least }))
}

/// Collective: this rank's wrong elements.
fn count_wrong(ctx: &Context, case: &Case, got: &Outputs) -> Result<u64> {
    let (rank, own) = (ctx.rank(), &case.ranks[ctx.rank()]);
    let tolerance = output_tolerance(ctx, case, &got.output)?;
    // Gathered rows are copies, but the expected ones may have been stored before rounding.
    let rounding = if case.exact { Tolerance::NONE } else { Tolerance::ROUNDING };
    let results = [
        ("output", Some(&got.output), &own.expected, tolerance),
        ("gathered output", got.gathered.as_ref(), &own.expected_gathered, rounding),
    ];
    let mut total = 0;
    for (name, actual, expected, tolerance) in results {
        let Some((actual, expected)) = actual.zip(expected.as_ref()) else { continue };
        if let (wrong, Some(first)) = tolerance.check(actual, |index| expected.values[index]) {
            report::note(format_args!(
                "error: rank {rank}: {wrong} of the {name}'s {} elements are wrong; {first}",
                actual.count()
            ));
            total += wrong as u64;
        }
    }
    Ok(total)
}

/// Collective. Each result has the shape of its expected values, or else two dimensions.
fn gather_results(ctx: &Context, case: &Case, got: &Outputs) -> Result<Vec<NamedTensor>> {
    let mut results = Vec::new();
    for (part, own) in [("output", Some(&got.output)), ("gathered", got.gathered.as_ref())] {
        let Some(own) = own else { continue };
        for (rank, bytes) in ctx.all_gather_bytes(&own.to_bytes())?.into_iter().enumerate() {
            let (tensors, (m, k, _)) = (&case.ranks[rank], case.extents(rank));
            let (expected, (rows, cols)) = match part {
                "output" => (&tensors.expected, case.output_extents(rank)),
                _ => (&tensors.expected_gathered, (m, k)),
            };
            let shape = expected.as_ref().map_or(vec![rows, cols], |expected| expected.shape.clone());
            results.push(NamedTensor::new(format!("rank{rank}.{part}"), case.dtype(), &shape, bytes));
        }
    }
    Ok(results)
}

fn print_summary(
    ctx: &Context,
    common: &Common,
    case: &Case,
    wrong: Option<u64>,
    flops: &[u64],
) -> Result<()> {
    let (op, backend, size) = (case.op, ctx.backend(), ctx.size());
    if common.json {
        let (compared, wrong) = (wrong.is_some(), wrong.unwrap_or(0));
        return report::print(
            json!({ "op": op.name(), "backend": backend.name(), "world_size": size, "wrong": wrong, "flops": flops, "compared": compared }),
        );
    }
    let verdict = wrong
        .map_or("no expected values to compare with".to_owned(), |wrong| format!("{wrong} wrong elements"));
    report::print(format_args!(
        "{op} in {} on {backend}, {size} ranks: {verdict}; FLOPs by rank {flops:?}",
        case.dtype()
    ))
}
