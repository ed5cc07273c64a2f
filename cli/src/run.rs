//! `coc run`.

use anyhow::Result;
use coc_conformance::case::{Case, NamedTensor, OutputFile};
use coc_conformance::{Outputs, PACKED, run_case};
use coc_core::{Role, Spec};
use coc_ops::Context;
use serde_json::json;

use crate::args::{Common, RunArgs};
use crate::ranks::Ranks;
use crate::report::{self, Status, bad_input};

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
    ranks.run("run", true, |ctx| {
        // Moved into the closure, so that a process which only starts the ranks can free it.
        let case = case;
        if ctx.rank() == 0 && !ignored.is_empty() {
            report::note(format_args!("warning: {name}: ignoring the tensors {}", ignored.join(", ")));
        }
        let got = run_case(&ctx, &case, PACKED)?;
        let wrong: u64 = ctx.all_gather_values(&count_wrong(&ctx, &case, &got)?)?.iter().sum();
        let flops = ctx.all_gather_values(&got.flops)?;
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
            let compared = case.ranks.iter().any(|rank| rank.expected.present().next().is_some());
            report::print(summary(&ctx, &case, compared.then_some(wrong), &flops, common.json))?;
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
        let bytes = |role: Role| {
            let Spec { dtype, shape: (rows, cols) } = case.spec(rank, role);
            if case.has(role) { rows as u128 * cols as u128 * dtype.size() as u128 } else { 0 }
        };
        let results: u128 = Role::all().filter(|role| role.is_written()).map(bytes).sum();
        let [m, k, n] = <[usize; 3]>::from(case.extents(rank)).map(|extent| extent as u128);
        shared += tensors.operands.present().map(|(role, _)| bytes(role)).sum::<u128>();
        shared += tensors.expected.present().map(|(_, it)| 8 * it.values.len() as u128).sum::<u128>();
        let tables = tensors.quant.named().into_iter().filter_map(|(_, tensor)| tensor);
        let tables: u128 = tables.map(|table| 4 * table.count() as u128).sum();
        shared += tables;
        shared += if writes_results { 2 * results } else { 0 };
        // The reference holds the sums, and values and scales for the output and the residual.
        let copies = if case.has(Role::Residual) { 5 } else { 3 };
        // Ties add two ends to each of those. Preparing copies the codes, transposes them and packs them.
        let copies = if case.quant.input_quant.is_some() { 3 * copies } else { copies };
        let weight = if case.is_quantised() { 4 } else { 1 } * (bytes(Role::Weight) + tables);
        own = own.max(weight + 3 * results + 16 * m * k + copies * 8 * m * n);
    }
    2 * shared + own
}

/// Collective: this rank's wrong elements.
fn count_wrong(ctx: &Context, case: &Case, got: &Outputs) -> Result<u64> {
    let (rank, mut total) = (ctx.rank(), 0);
    for (role, wrong, first) in case.compare(ctx, got)? {
        let (rows, cols) = case.spec(rank, role).shape;
        let (noun, count) = (role.noun(), rows * cols);
        report::note(format_args!(
            "error: rank {rank}: {wrong} of the {noun}'s {count} elements are wrong; {first}"
        ));
        total += wrong as u64;
    }
    Ok(total)
}

/// Collective. Each result has the shape of its expected values, or else two dimensions.
fn gather_results(ctx: &Context, case: &Case, got: &Outputs) -> Result<Vec<NamedTensor>> {
    let mut results = Vec::new();
    for (role, own) in got.results.present() {
        for (rank, bytes) in ctx.all_gather_bytes(&own.to_bytes())?.into_iter().enumerate() {
            let Spec { dtype, shape: (rows, cols) } = case.spec(rank, role);
            let shape =
                case.ranks[rank].expected[role].as_ref().map_or(vec![rows, cols], |it| it.shape.clone());
            results.push(NamedTensor::new(format!("rank{rank}.{role}"), dtype, &shape, bytes));
        }
    }
    Ok(results)
}

/// The line of results. `wrong` is absent if the file has no expected values.
fn summary(ctx: &Context, case: &Case, wrong: Option<u64>, flops: &[u64], as_json: bool) -> String {
    let (op, dtype, backend, size) = (case.op, case.dtype(), ctx.backend(), ctx.size());
    if as_json {
        let (compared, wrong) = (wrong.is_some(), wrong.unwrap_or(0));
        return json!({ "op": op.name(), "backend": backend.name(), "world_size": size, "wrong": wrong, "flops": flops, "compared": compared }).to_string();
    }
    let verdict = wrong
        .map_or("no expected values to compare with".to_owned(), |wrong| format!("{wrong} wrong elements"));
    format!("{op} in {dtype} on {backend}, {size} ranks: {verdict}; FLOPs by rank {flops:?}")
}
