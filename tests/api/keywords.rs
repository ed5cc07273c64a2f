//! Gates, residuals, norms and f32 operands: what is refused, compared, recorded and tuned.

use coc_ops::mock::MockDomains;
use coc_ops::{Activation, Context, DType, ErrorKind, Linear, Op, Outline, Output, Result, RmsNorm, bf16};

use crate::{all_reduce, expect_error};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

#[test]
fn bad_keywords_are_refused_with_their_values_and_nothing_is_written() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let ones = |shape: &[usize]| ctx.tensor(&vec![bf16::ONE; shape.iter().product()], shape).unwrap();
        let (input, even, odd, gain) = (ones(&[2, 3]), ones(&[4, 3]), ones(&[5, 3]), ones(&[4]));
        let (linear, mut output, mut residual) = (Linear::nk(&even), ones(&[2, 4]), ones(&[2, 4]));

        let result = ctx.pure_matmul(&input, &Linear::nk(&odd).gated(true), &mut ones(&[2, 2]));
        expect_error(&result, INVALID, &["5 outputs are an odd number"]);
        let result = ctx.pure_matmul(&input, &linear.gated(true), &mut output);
        expect_error(&result, INVALID, &["output is [2, 4], but must be [2, 2]", "the gate halves"]);
        let result = ctx.matmul_all_reduce(&input, &linear.gated(true), &mut ones(&[2, 2]));
        expect_error(&result, INVALID, &["matmul_all_reduce takes no gate"]);

        let result = ctx.matmul_reduce_scatter(
            &input,
            &linear,
            Output::new(&mut ones(&[1, 4])).residual(&mut residual),
        );
        expect_error(&result, INVALID, &["residual is [2, 4], but must be [1, 4]"]);
        let mut other = ctx.zeros(DType::F16, &[2, 4]).unwrap();
        let result = ctx.matmul_all_reduce(&input, &linear, Output::new(&mut output).residual(&mut other));
        expect_error(&result, INVALID, &["residual is f16", "must be bf16 or f32"]);

        for (norm, words) in [
            (RmsNorm::new(&input, 0.0), "norm weight is [2, 3], but must be [1, 4]"),
            (RmsNorm::new(&gain, -1e-5), "norm_eps must be finite and not negative, but is -1e-5"),
            (RmsNorm::new(&gain, f32::NAN), "but is NaN"),
            (RmsNorm::new(&gain, 0.0).offset(f32::INFINITY), "norm_offset must be finite, but is inf"),
        ] {
            let normed = Output::new(&mut output).residual(&mut residual).norm(norm);
            expect_error(&ctx.matmul_all_reduce(&input, &linear, normed), INVALID, &[words]);
        }
        let result = ctx.matmul_all_reduce(
            &input,
            &linear,
            Output::add_to(&mut residual).norm(RmsNorm::new(&gain, 0.0)),
        );
        expect_error(&result, INVALID, &["with a norm, the output cannot be the residual"]);

        let integers = |rows| ctx.zeros(DType::I32, &[rows, 4]).unwrap();
        expect_error(&ctx.all_reduce_in_place(&mut integers(2)), INVALID, &["i32 can only be gathered"]);
        let result = ctx.all_gather(&ones(&[1, 4]), &mut ctx.zeros(DType::F32, &[2, 4]).unwrap());
        expect_error(&result, INVALID, &["output is f32, but the input is bf16"]);

        let mut wide = ctx.zeros(DType::F32, &[2, 4]).unwrap();
        let result = ctx.all_reduce_with(DType::BF16, &mut wide, |_, _, _| unreachable!());
        expect_error(&result, INVALID, &["the partials are bf16, but the output is f32"]);

        let (flat, mut half) = (ones(&[8]), ones(&[4]));
        let result = ctx.reduce_scatter(&flat, Output::new(&mut half).norm(RmsNorm::new(&gain, 0.0)));
        expect_error(&result, INVALID, &["a norm needs whole rows", "8 elements of a flat tensor"]);
        let result = ctx.reduce_scatter(&flat, Output::new(&mut half).residual(&mut ones(&[2, 2])));
        expect_error(&result, INVALID, &["the residual is [2, 2], but must be [1, 4]"]);

        for (op, dtype, words) in [
            (Op::AllReduceWith, DType::BF16, "all_reduce_with cannot be tuned"),
            (Op::AllGatherWith, DType::BF16, "all_gather_with cannot be tuned"),
            (Op::AllGather, DType::I64, "can be tuned, not in i64"),
        ] {
            expect_error(&ctx.tune_for(&Outline::collective(op, dtype, 2, 4)), INVALID, &[words]);
        }

        for tensor in [&output, &residual] {
            assert_eq!(ctx.to_vec::<bf16>(tensor).unwrap(), [bf16::ONE; 8]);
        }
        all_reduce(&ctx).unwrap()
    });
    assert_eq!(ranks.unwrap(), [2.0; 2]);
}

/// An all-reduce of bf16 with a residual and a norm.
fn normed_sum(ctx: &Context, eps: f32, residual: Option<DType>) -> Result<()> {
    let (input, mut output) = (ctx.zeros(DType::BF16, &[1, 2])?, ctx.zeros(DType::BF16, &[1, 2])?);
    let normed = Output::new(&mut output).norm(RmsNorm::new(&input, eps));
    match residual {
        Some(dtype) => ctx.all_reduce(&input, normed.residual(&mut ctx.zeros(dtype, &[1, 2])?)),
        None => ctx.all_reduce(&input, normed),
    }
}

#[test]
fn ranks_that_differ_in_a_keyword_learn_how() {
    let bf16 = Some(DType::BF16);
    for (other, words) in [
        ((1e-6, bf16), ["norm_eps 1e-5", "norm_eps 1e-6"]),
        ((1e-5, Some(DType::F32)), ["rank 1 called", "an f32 residual"]),
        ((1e-5, None), ["with norm_weight, with residual)", "with norm_weight)"]),
    ] {
        let ranks = MockDomains::new(2).run(|ctx| {
            let (eps, residual) = [(1e-5, bf16), other][ctx.rank()];
            normed_sum(&ctx, eps, residual)
        });
        ranks.unwrap().iter().for_each(|result| _ = expect_error(result, ErrorKind::Mismatch, &words));
    }
}

#[test]
fn an_f32_bias_on_one_rank_alone_gets_the_advice_for_any_bias() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let (zeros, bias) = (ctx.zeros(DType::BF16, &[2, 2])?, ctx.zeros(DType::F32, &[2])?);
        let linear = if ctx.rank() == 0 { Linear::nk(&zeros).bias(&bias) } else { Linear::nk(&zeros) };
        ctx.matmul_all_reduce(&zeros, &linear, &mut ctx.zeros(DType::BF16, &[2, 2])?)
    });
    for result in ranks.unwrap() {
        expect_error(&result, ErrorKind::Mismatch, &["an f32 bias", "give the whole bias to every rank"]);
    }
}

#[test]
fn a_mock_records_the_keywords_and_flops_count_both_halves_of_a_gate() {
    let mock = MockDomains::new(2);
    let ranks = mock.run(|ctx| {
        let (weight, counts) = (ctx.zeros(DType::BF16, &[6, 5])?, [0, 4]);
        let input = ctx.zeros(DType::BF16, &[counts[ctx.rank()], 5])?;
        let gate_up = Linear::nk(&weight).gated(true);
        ctx.with_counts(&counts).all_gather_matmul(&input, &gate_up, &mut ctx.zeros(DType::F32, &[4, 3])?)?;
        normed_sum(&ctx, 1e-5, Some(DType::F32)).map(|()| ctx.flops().total())
    });
    assert_eq!(Result::<Vec<_>>::from_iter(ranks.unwrap()).unwrap(), [2 * 4 * 5 * 6; 2]);
    let seen = mock
        .calls(1)
        .into_iter()
        .map(|call| (call.gated, call.counts, call.output_dtype, call.residual, call.norm_weight));
    let expected = [
        (true, Some(vec![0, 4]), Some(DType::F32), None, None),
        (false, None, Some(DType::BF16), Some([1, 2]), Some([1, 2])),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
fn the_tuner_checks_and_keeps_such_calls_apart_from_plain_ones() {
    let folder = tempfile::tempdir().unwrap();
    let ranks = MockDomains::new(3).configure(|builder| builder.cache_dir(folder.path())).run(|ctx| {
        // Sums this small are far below the norm's output.
        let weight = ctx.tensor(&[bf16::from_f32(1e-3); 64], &[8, 8])?;
        let gain = ctx.tensor(&[2.0; 8], &[8])?;
        let (linear, norm) = (Linear::nk(&weight), RmsNorm::new(&gain, 0.0));
        let gate_up = linear.activation(Activation::Silu).gated(true);
        for outline in [
            Outline::new(Op::MatmulAllReduce, &linear, 24),
            Outline::new(Op::MatmulAllReduce, &linear, 24).residual(DType::F32).norm(norm),
            Outline::new(Op::AllGatherMatmul, &gate_up, 24).input(DType::F32).output(DType::F32),
            Outline::collective(Op::ReduceScatter, DType::BF16, 24, 8).norm(norm),
        ] {
            let tuning = ctx.tune_for(&outline)?;
            assert!(tuning.candidates >= 3 && tuning.rejected.is_empty(), "{tuning:?}");
        }
        Ok::<_, coc_ops::Error>(())
    });
    ranks.unwrap().into_iter().for_each(Result::unwrap);
    let cache = std::fs::read_to_string(folder.path().join("tuning-v1.json")).unwrap();
    for key in [
        "matmul_all_reduce bf16 nk m=24 k=8 n=8 fast w=3",
        "matmul_all_reduce bf16 nk m=24 k=8 n=8 fast w=3 residual norm",
        "all_gather_matmul bf16 nk m=24 k=8 n=8 fast w=3 gated f32 input f32 output",
        "reduce_scatter bf16 nk m=24 k=0 n=8 fast w=3 norm",
    ] {
        assert!(cache.contains(&format!("{key:?}")), "no {key:?} in {cache}");
    }
}

#[test]
fn a_decode_sized_all_reduce_asks_the_callers_kernel_once() {
    for size in [1, 2, 3] {
        let ranks = MockDomains::new(size).run(|ctx| {
            let (mut residual, mut asked) = (ctx.tensor(&[bf16::from_f32(10.0); 4], &[2, 2])?, Vec::new());
            ctx.all_reduce_with(DType::F32, Output::add_to(&mut residual), |rows, mut partial, _| {
                asked.push(rows.clone());
                rows.into_iter().try_for_each(|row| partial.row_mut(row).map(|it| it.fill(row as f32 + 1.0)))
            })?;
            assert!(matches!(&asked[..], [rows] if *rows == (0..2)), "{asked:?}");
            ctx.to_vec::<bf16>(&residual)
        });
        let expected = [1, 1, 2, 2].map(|each| bf16::from_f32((10 + each * size) as f32));
        ranks.unwrap().into_iter().for_each(|residual| assert_eq!(residual.unwrap(), expected));
    }
}
