//! Faults that quantised linears are known for, each with the right answer written out.

use coc_core::quant::Codes;
use coc_ops::{DType, ErrorKind, Op, Result};

use super::check_run::{CheckRun, Listed};
use super::scheme::{FP8, Grain, INT8, Input, Scheme};
use crate::case::{Case, RankTensors};
use crate::runner::StagedCase;
use crate::{HostTensor, PACKED, Tolerance, run_case};

pub(super) const CHECKS: &[Listed] = &[("the parts of a quantised weight keep their scales", fused_parts)];
pub(super) const SHARDS: &[Listed] = &[("quantised shards keep their scales and zero points", shards)];
pub(super) const MISMATCHES: &[Listed] = &[("different quantised formats are an error on all", mismatches)];

const WEIGHT_ONLY: Scheme = Scheme::new(Codes::Int8, Grain::Channel, Input::AsItIs);
const W8A8: Scheme = Scheme { input: Input::Dynamic(INT8), ..WEIGHT_ONLY };
const SUMS: [Op; 2] = [Op::MatmulAllReduce, Op::MatmulReduceScatter];

/// A rank's tensors, with these scales for the weight. A static input has a scale of 1 and a zero point of 3.
fn operands<const K: usize, const GROUPS: usize>(
    (scheme, dtype): (Scheme, DType),
    input: &[[f32; K]],
    codes: &[[f32; K]],
    scales: &[[f32; GROUPS]],
) -> RankTensors {
    let (input, codes) =
        (HostTensor::from_rows(dtype, input), HostTensor::from_rows(scheme.codes_dtype(), codes));
    let mut own = scheme.uniform(input, codes, [1.0, 0.0], [1.0, 3.0]);
    own.quant.weight_scale = Some(HostTensor::from_rows(DType::F32, scales));
    own
}

/// q, k and v, or gate and up, come with a scale each. Rounding them to a common one would lose the small part.
fn fused_parts(run: &mut CheckRun) -> Result<()> {
    let (dtype, fp8) = (run.dtype, Scheme { codes: Codes::Fp8, ..WEIGHT_ONLY });
    for scheme in [WEIGHT_ONLY, fp8, Scheme { input: Input::Static(FP8), ..fp8 }] {
        let own = |_| operands((scheme, dtype), &[[1.0]], &[[2.0]; 3], &[[1.0], [0.5], [4.0]]);
        run.expect_rows(&run.quant_case(Op::PureMatmul, scheme, own), &[2.0, 1.0, 8.0])?;
    }
    let own = |_| operands((fp8, dtype), &[[1.0]], &[[448.0], [1.0]], &[[1.0], [1.0 / 4096.0]]);
    let case = run.quant_case(Op::PureMatmul, fp8, own);
    run.expect_rows(&case, &[448.0, 1.0 / 4096.0])?;
    run.expect_rows(&Case { gated: true, ..case }, &[448.0 / 4096.0])
}

fn shards(run: &mut CheckRun) -> Result<()> {
    let faults = [edge_inside_a_block, groups_along_k, zero_point_term, zero_shard, owners_scales];
    faults.into_iter().try_for_each(|fault| fault(run))
}

/// Six outputs in blocks of two are cut in half, so each shard has its scales by row.
fn edge_inside_a_block(run: &mut CheckRun) -> Result<()> {
    let (dtype, halves) = (run.dtype, [[1.0, 1.0, 10.0], [10.0, 100.0, 100.0]]);
    let scheme = Scheme { codes: Codes::Fp8, grain: Grain::Block(1, 2), ..WEIGHT_ONLY };
    let own =
        |rank: usize| operands((scheme, dtype), &[[1.0]], &[[1.0]; 3], &halves[rank % 2].map(|it| [it]));
    let row = halves[run.ctx.rank() % 2].map(f64::from);
    run.expect_rows(&run.quant_case(Op::AllGatherMatmul, scheme, own), &row)
}

/// Sums on one row more than there are ranks. Ranks beyond the first two must bring zeros.
fn expect_sum<const K: usize>(
    run: &mut CheckRun,
    scheme: Scheme,
    input_codes_scale: [([f32; K], [f32; K], f32); 2],
    expected: f64,
) -> Result<()> {
    let (dtype, rows) = (run.dtype, run.ctx.size() + 1);
    let own = |rank: usize| {
        let (input, codes, scale) = input_codes_scale.get(rank).copied().unwrap_or(([0.0; K], [1.0; K], 1.0));
        operands((scheme, dtype), &vec![input; rows], &[codes], &[[scale]])
    };
    SUMS.into_iter().try_for_each(|op| run.expect_rows(&run.quant_case(op, scheme, own), &[expected]))
}

fn groups_along_k(run: &mut CheckRun) -> Result<()> {
    let scheme = Scheme { codes: Codes::Int4, grain: Grain::Block(1, 2), ..WEIGHT_ONLY };
    expect_sum(run, scheme, [1.0, 10.0].map(|scale| ([1.0; 2], [1.0; 2], scale)), 22.0)
}

/// An input of 2 has the code 5. Each rank takes the zero point off its own columns, once, in every row.
fn zero_point_term(run: &mut CheckRun) -> Result<()> {
    let scheme = Scheme { input: Input::Shifted, ..W8A8 };
    expect_sum(run, scheme, [1.0, 2.0].map(|weight| ([2.0], [weight], 1.0)), 6.0)
}

fn zero_shard(run: &mut CheckRun) -> Result<()> {
    expect_sum(run, W8A8, [[0.0, 0.0], [127.0, 0.0]].map(|input| (input, [1.0; 2], 1.0)), 127.0)
}

/// Odd ranks have twice the input and twice the scale of even ones, whether it is given or not.
fn owners_scales(run: &mut CheckRun) -> Result<()> {
    let (dtype, size, factor) = (run.dtype, run.ctx.size(), |rank: usize| (1 + rank % 2) as f32);
    let expected = Vec::from_iter((0..size).map(|rank| [127.0, 254.0][rank % 2]));
    for scheme in [W8A8, Scheme { input: Input::Static(INT8), ..W8A8 }] {
        let own = |rank| {
            let input = HostTensor::from_rows(dtype, &[[127.0 * factor(rank)]]);
            scheme.uniform(input, HostTensor::from_rows(DType::I8, &[[1.0]]), [1.0, 0.0], [factor(rank), 0.0])
        };
        for op in [Op::AllGatherMatmul, Op::AllGatherMatmulV2] {
            for ctx in [run.ctx.clone(), run.ctx.unfused()] {
                let got = run_case(&ctx, &run.quant_case(op, scheme, own), PACKED)?;
                run.expect_values(format_args!("{op}, {scheme}"), got.output(), &expected, Tolerance::NONE);
            }
        }
    }
    Ok(())
}

/// Rank 1 would read the gathered codes as something else.
fn mismatches(run: &mut CheckRun) -> Result<()> {
    let ones = |dtype, rows| HostTensor::from_fn(dtype, (rows, 64), |_, _| 1.0);
    for (odd, word) in [
        (Some(WEIGHT_ONLY), "dynamic int8 input"),
        (Some(Scheme { codes: Codes::Int4, ..W8A8 }), "int4"),
        (Some(Scheme { input: Input::Dynamic(FP8), ..W8A8 }), "fp8 input"),
        (Some(Scheme { input: Input::Static(INT8), ..W8A8 }), "static"),
        (Some(Scheme { grain: Grain::Block(1, 32), ..W8A8 }), "groups of 32"),
        (None, "nk weight"),
    ] {
        let (op, input) = (Op::AllGatherMatmul, ones(run.dtype, 1));
        let case = match if run.ctx.rank() == 1 { odd } else { Some(W8A8) } {
            Some(it) => {
                run.quant_case(op, it, |_| it.uniform(input.clone(), ones(DType::I8, 4), [1.0; 2], [1.0; 2]))
            }
            None => run.case_of(op, |_| RankTensors::new(input.clone(), ones(run.dtype, 4))),
        };
        // The operands belong to the suite's context, so they outlive the domain that closes.
        let (mut staged, domain) = (StagedCase::new(run.ctx, &case, PACKED)?, run.ctx.split(0, 0)?);
        let before = staged.outputs(run.ctx)?;
        run.expect_error(staged.call(&domain), ErrorKind::Mismatch, &[word, "rank 0", "rank 1"]);
        run.expect(staged.outputs(run.ctx)? == before, "a mismatched call wrote its output");
    }
    Ok(())
}
