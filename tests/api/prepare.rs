//! Prepared weights: what is refused, copied, compared, recorded and reserved. The suite checks their values.

use coc_ops::mock::MockDomains;
use coc_ops::{
    Context, DType, Element, ErrorKind, F8E4M3, InputQuant, Linear, Op, PreparedWeight, Result, TensorView,
    Weight, bf16,
};

use crate::heap::ALLOCATED_BYTES;
use crate::{all_reduce, expect_error};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

fn view<'a, T: Element>(data: &'a [T], shape: &[usize]) -> TensorView<'a> {
    TensorView::new(data, shape).unwrap()
}

fn alone(body: impl Fn(Context) + Sync) {
    MockDomains::new(1).run(body).unwrap();
}

fn times(ctx: &Context, input: &[f32], weight: &PreparedWeight) -> Vec<f32> {
    let mut output = ctx.zeros(DType::F32, &[1, weight.n()]).unwrap();
    ctx.pure_matmul(view(input, &[input.len()]), &Linear::prepared(weight), &mut output).unwrap();
    ctx.to_vec(&output).unwrap()
}

#[test]
fn a_bad_description_is_refused_with_its_cause() {
    let (one, zero) = (view(&[1.0_f32], &[]), view(&[0_i8], &[]));
    let (bare, fp8_codes) = (Weight::nk(view(&[1_i8; 12], &[3, 4])), [F8E4M3::from_f32(1.0); 12]);
    let (int8, fp8) = (bare.scale(one), Weight::nk(view(&fp8_codes, &[3, 4])).scale(one));
    let floats = Weight::nk(view(&[1.0_f32; 12], &[3, 4]));
    let nan_codes = [0x38, 0xff].map(F8E4M3::from_bits);
    let cases = [
        (bare, "an int8 weight needs a scale"),
        (floats.scale(one).input_quant(InputQuant::Int8), "f32, so it takes no scale or input_quant"),
        (Weight::nk(view(&[1_u8; 12], &[3, 4])).scale(one), "the weight is u8"),
        (int8.bits(3), "bits must be 4 or 8, but is 3"),
        (fp8.bits(4), "fp8 codes have 8 bits"),
        (bare.scale(zero), "the scale is i8, but must be a float"),
        (bare.scale(view(&[1.0_f32; 4], &[4])), "a scalar, [3] or [3, 1]"),
        (bare.scale(view(&[1.0_f32; 3], &[1, 3])), "the scale is [1, 3]"),
        (bare.scale(view(&[1.0_f32; 6], &[3, 2])), "without a block"),
        (bare.scale(view(&[1.0_f32; 6], &[2, 3])).block(1, 2), "must be [3, 2] for blocks of [1, 2]"),
        (int8.block(0, 2), "the block is [0, 2]"),
        (int8.zero_point(one), "the zero point is f32, but must be i8"),
        (int8.zero_point(view(&[0_i8; 2], &[2])), "the zero point is [1, 2]"),
        (fp8.zero_point(zero), "an fp8 weight has no zero point"),
        (int8.input_scale(1.0), "an input_scale needs input_quant"),
        (int8.input_quant(InputQuant::Int8).input_zero_point(1), "an input_zero_point needs an input_scale"),
        (int8.input_quant(InputQuant::Fp8).input_scale(1.0).input_zero_point(0), "an fp8 input has no zero"),
        (int8.input_quant(InputQuant::Int8).input_scale(0.0), "finite and positive, but is 0"),
        (int8.input_quant(InputQuant::Int8).input_scale(f32::NAN), "but is NaN"),
        (bare.scale(view(&[1.0, f32::INFINITY, 1.0], &[3, 1])), "the scale at [1, 0] is inf"),
        (Weight::kn(view(&[7_i8, -8, 8, 0], &[2, 2])).scale(one).bits(4), "the code at [1, 0] is 8"),
        (Weight::nk(view(&nan_codes, &[1, 2])).scale(one), "the code at [0, 1] is NaN"),
    ];
    let ranks = MockDomains::new(2).run(|ctx| {
        // It is local, so one rank's refusals leave the domain in step.
        for (weight, cause) in cases.iter().filter(|_| ctx.rank() == 1) {
            expect_error(&ctx.prepare(*weight), INVALID, &["prepare on rank 1", cause]);
        }
        all_reduce(&ctx).unwrap()
    });
    assert_eq!(ranks.unwrap(), [2.0; 2]);
}

#[test]
fn codes_that_were_not_prepared_and_operands_of_another_dtype_are_refused() {
    alone(|ctx| {
        let (codes, input) = (view(&[1_i8; 2], &[1, 2]), view(&[bf16::ONE; 2], &[1, 2]));
        let mut output = ctx.zeros(DType::F16, &[1, 1]).unwrap();
        expect_error(
            &ctx.pure_matmul(input, &Linear::nk(codes), &mut output),
            INVALID,
            &["give codes to prepare"],
        );

        let weight = ctx.prepare(Weight::nk(codes).scale(view(&[1.0_f32], &[]))).unwrap();
        let linear = Linear::prepared(&weight);
        let result = ctx.pure_matmul(input, &linear, &mut output);
        expect_error(&result, INVALID, &["the output is f16, but the input is bf16"]);
        expect_error(&ctx.pure_matmul(codes, &linear, &mut output), INVALID, &["i8 can only be gathered"]);
        let result =
            ctx.pure_matmul(view(&[1.0_f32; 3], &[1, 3]), &linear, &mut ctx.zeros(DType::F32, &[1]).unwrap());
        expect_error(&result, INVALID, &["the input is [1, 3], but must be [1, 2]"]);
    });
}

#[test]
fn scales_follow_n_and_k_whatever_the_layout_pitch_and_dtype() {
    alone(|ctx| {
        let (nk, kn_with_gaps) = ([1_i8, 2, 3, 4, 5, 6], [1_i8, 4, 99, 2, 5, 99, 3, 6]);
        let kn = TensorView::strided(&kn_with_gaps, &[3, 2], &[3, 1]).unwrap();
        let (groups, channels) = ([1.0, 2.0, 4.0, 8.0].map(bf16::from_f32), [1_i8, 2]);
        for codes in [Weight::nk(view(&nk, &[2, 3])), Weight::kn(kn)] {
            let product = |weight| times(&ctx, &[1.0; 3], &ctx.prepare(weight).unwrap());
            assert_eq!(product(codes.scale(view(&groups, &[2, 2])).block(1, 2)), [9.0, 84.0]);
            assert_eq!(product(codes.scale(view(&groups[..2], &[1, 2])).block(2, 2)), [9.0, 21.0]);
            let half = codes.scale(view(&[0.5_f32], &[1]));
            assert_eq!(product(half.zero_point(view(&channels, &[2]))), [1.5, 4.5]);
            let per_channel = codes.scale(view(&[1.0_f32, 2.0], &[2, 1]));
            assert_eq!(product(per_channel.zero_point(view(&[1_i8], &[]))), [3.0, 24.0]);
        }
    });
}

/// A dot product of bf16 would flush this weight's product to zero.
#[test]
fn a_tiny_value_in_a_float_weight_is_kept() {
    alone(|ctx| {
        let mut values = [bf16::ZERO; 64];
        values[63] = bf16::from_bits(1);
        let weight = ctx.prepare(Weight::nk(view(&values, &[32, 2]))).unwrap();
        assert_eq!(times(&ctx, &[1.0, 2.0], &weight)[31], 2.0 * values[63].to_f32());
    });
}

/// Its sum passes through shared memory in several tiles of columns. Only one rank prepares its weight.
#[test]
fn a_wide_float_weight_gives_the_sums_of_a_plain_one() {
    let (m, k, n) = (300, 6, 4160);
    let whole = |len: usize| Vec::from_iter((0..len).map(|index| bf16::from_f32((index % 17) as f32 - 8.0)));
    let (input, values) = (whole(m * k), whole(k * n));
    let ranks = MockDomains::new(2).run(|ctx| {
        let (plain, mut output) = (view(&values, &[k, n]), ctx.zeros(DType::F32, &[m, n]).unwrap());
        let prepared = ctx.prepare(Weight::kn(plain)).unwrap();
        let own = if ctx.rank() == 0 { Linear::prepared(&prepared) } else { Linear::kn(plain) };
        let [got, expected] = [own, Linear::kn(plain)].map(|linear| {
            ctx.matmul_all_reduce(view(&input, &[m, k]), &linear, &mut output).unwrap();
            ctx.to_vec::<f32>(&output).unwrap()
        });
        got == expected
    });
    assert_eq!(ranks.unwrap(), [true; 2]);
}

#[test]
fn a_prepared_weight_is_a_copy_that_outlives_its_context() {
    let prepare = |ctx: Context| {
        let mut values = ctx.tensor(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]).unwrap();
        let weight = ctx.prepare(Weight::kn(&values)).unwrap();
        ctx.copy(&ctx.zeros(DType::F32, &[2, 3]).unwrap(), &mut values).unwrap();
        weight
    };
    let weight = MockDomains::new(1).run(prepare).unwrap().remove(0);
    assert_eq!((weight.k(), weight.n(), weight.nbytes()), (2, 3, 24));
    alone(|ctx| assert_eq!(times(&ctx, &[1.0, 10.0], &weight), [41.0, 52.0, 63.0]));
}

/// An all-reduce of ones, on a weight of ones with `k` features.
fn sum_ones(ctx: &Context, k: usize, uneven: bool, describe: impl Fn(Weight) -> Weight) -> Result<f32> {
    let (codes, input) = (vec![1_i8; k], vec![1.0_f32; k]);
    let weight = ctx.prepare(describe(Weight::nk(view(&codes, &[1, k])).scale(view(&[1.0_f32], &[]))))?;
    let mut output = ctx.zeros(DType::F32, &[1, 1])?;
    ctx.matmul_all_reduce(view(&input, &[1, k]), &Linear::prepared(&weight).uneven(uneven), &mut output)?;
    Ok(ctx.to_vec(&output)?[0])
}

#[test]
fn ranks_whose_formats_differ_are_told_both() {
    let ranks = MockDomains::new(2).run(|ctx| {
        sum_ones(&ctx, 4, false, |weight| match ctx.rank() {
            0 => weight.bits(4),
            _ => weight.input_quant(InputQuant::Int8),
        })
    });
    for result in ranks.unwrap() {
        expect_error(
            &result,
            ErrorKind::Mismatch,
            &["an int4 weight", "an int8 weight per channel, dynamic int8"],
        );
    }
}

#[test]
fn ranks_may_spell_one_format_in_two_ways_and_uneven_shards_may_differ_in_their_blocks() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let is_first = ctx.rank() == 0;
        let even = sum_ones(&ctx, 4, false, |weight| if is_first { weight.block(128, 128) } else { weight });
        let uneven = sum_ones(&ctx, 3 + ctx.rank(), true, |weight| match is_first {
            true => weight.block(1, 3).zero_point(view(&[-1_i8], &[])),
            false => weight,
        });
        [even.unwrap(), uneven.unwrap()]
    });
    assert_eq!(ranks.unwrap(), [[8.0, 10.0]; 2]);
}

#[test]
fn a_reservation_covers_every_dtype_of_a_quantised_weights_input() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let (ctx, (m, k, n)) = (ctx.unfused(), (512, 2048, 16));
        let codes = vec![1_i8; n * k];
        let weight = ctx.prepare(Weight::nk(view(&codes, &[n, k])).scale(view(&[1.0_f32], &[]))).unwrap();
        let linear = Linear::prepared(&weight);
        ctx.reserve(Op::AllGatherMatmul, &linear, m).unwrap();
        let allocated = |&dtype| {
            let (input, mut output) =
                (ctx.zeros(dtype, &[m / 2, k]).unwrap(), ctx.zeros(dtype, &[m, n]).unwrap());
            let before = ALLOCATED_BYTES.get();
            ctx.all_gather_matmul(&input, &linear, &mut output).unwrap();
            ALLOCATED_BYTES.get() - before
        };
        DType::FLOATS.iter().map(allocated).max().unwrap()
    });
    // A plan takes some bytes, but far fewer than the gathered rows.
    assert!(ranks.unwrap().iter().all(|&bytes| bytes < 256 << 10));
}
