use coc_core::{Epilogue, Softmax, Sum};

use super::operand::Operand;
use super::*;

fn convert(
    compute: &mut Compute,
    values: &[f32],
    from: DType,
    activation: Activation,
    to: DType,
) -> Vec<f64> {
    let rng = &mut Rng::with_seed(0);
    let from = Operand::new(rng, from, 1, 1, values.len()).holding(values);
    let out = Operand::new(rng, to, 1, 1, values.len());
    run(
        compute,
        Kernel::Sum(Sum::convert(from.matrix, Epilogue { bias: None, activation, gated: false }, out.matrix)),
    );
    out.into_result()
}

#[test]
fn sums_add_from_left_to_right_and_round_once() {
    let (mut computes, mut rng) = (computes(3), Rng::with_seed(1));
    for _ in 0..200 {
        let ((rows, cols), count) = (extents(&mut rng), rng.usize(..5));
        let [from, bias_dtype, to] = [(); 3].map(|()| pick(&mut rng, DType::FLOATS));
        let activation = if rng.bool() { pick(&mut rng, Activation::ALL) } else { Activation::None };
        let values = random(&mut rng, from, count * rows * cols);
        let bias_values = rng.bool().then(|| random(&mut rng, bias_dtype, cols));
        let sums = (0..rows * cols).map(|index| {
            let parts = (0..count).map(|part| values[part * rows * cols + index]);
            let bias = bias_values.as_ref().map(|bias| bias[index % cols]);
            parts.chain(bias).reduce(|sum, part| sum + part).unwrap_or(0.0)
        });
        let expected: Vec<f64> = if activation == Activation::None {
            sums.map(|sum| round(to, sum).into()).collect()
        } else {
            sums.map(|sum| activate(activation, sum.into())).collect()
        };
        let bias = bias_values.map(|values| Operand::new(&mut rng, bias_dtype, 1, 1, cols).holding(&values));
        let epilogue = Epilogue { bias: bias.as_ref().map(|bias| bias.matrix), activation, gated: false };
        for compute in &mut computes {
            let parts = Operand::new(&mut rng, from, count, rows, cols).holding(&values);
            let (first, stride) = (parts.matrix, parts.stride);
            let in_place = count == 1 && from == to;
            let out = if in_place { parts } else { Operand::new(&mut rng, to, 1, rows, cols) };
            let sum = Sum { first, count, stride, epilogue, residual: None, norm: None, out: out.matrix };
            run(compute, Kernel::Sum(sum));
            let case = format!("{} {sum:?}", compute.isa.name());
            if activation == Activation::None {
                assert_same(&out.into_result(), &expected, &case);
            } else {
                assert_close(&out.into_result(), &expected, to, |v| 1e-6 * (v.abs() + 0.01), &case);
            }
        }
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn the_callers_float_mode_changes_no_result_and_is_kept() {
    use crate::compute::float_mode::register;
    // Subnormals are flushed on the way in and out, and results are rounded up.
    const ODD_MODE: register::Bits = if cfg!(target_arch = "x86_64") { 0xdfc0 } else { 0x0148_0000 };
    const LEN: usize = 1 << 20;
    let rng = &mut Rng::with_seed(2);
    let values = [[1e-40, 1.0].repeat(LEN / 2), [1e-40, 1e-10].repeat(LEN / 2)].concat();
    let expected = Vec::from_iter((0..LEN).map(|at| f64::from(values[at] + values[LEN + at])));
    let parts = Operand::new(rng, DType::F32, 2, 1, LEN).holding(&values);
    register::write(ODD_MODE);
    let computes = [computes(1), computes(3)];
    register::write(register::DEFAULT);
    for mut compute in computes.into_iter().flatten() {
        let out = Operand::new(rng, DType::F32, 1, 1, LEN);
        let (first, stride) = (parts.matrix, parts.stride);
        register::write(ODD_MODE);
        let before = register::read();
        run(
            &mut compute,
            Kernel::Sum(Sum {
                first,
                count: 2,
                stride,
                epilogue: Epilogue::NONE,
                residual: None,
                norm: None,
                out: out.matrix,
            }),
        );
        let after = register::read();
        register::write(register::DEFAULT);
        assert_eq!(after, before);
        assert_same(&out.into_result(), &expected, compute.isa.name());
    }
}

#[test]
fn every_16_bit_value_widens_exactly_and_every_tie_rounds_to_even() {
    let all_f16: Vec<_> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
    let all_bf16: Vec<_> = (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()).collect();
    let low_halves = [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xf000, 0xffff];
    let near_ties: Vec<_> =
        (0..1 << 16).flat_map(|high| low_halves.map(|low| f32::from_bits(high << 16 | low))).collect();
    for compute in &mut computes(1) {
        for (dtype, all) in [(DType::F16, &all_f16), (DType::BF16, &all_bf16)] {
            let case = format!("{} {dtype}", compute.isa.name());
            let expected: Vec<f64> = all.iter().map(|&value| value.into()).collect();
            assert_same(&convert(compute, all, dtype, Activation::None, DType::F32), &expected, &case);
            let expected: Vec<f64> = near_ties.iter().map(|&value| round(dtype, value).into()).collect();
            assert_same(&convert(compute, &near_ties, DType::F32, Activation::None, dtype), &expected, &case);
        }
    }
}

#[test]
fn activations_are_accurate_from_subnormals_to_infinity() {
    let central: Vec<_> = (-3000..=3000).map(|step| step as f32 / 1000.0).collect();
    let mut all: Vec<_> = (0..=u32::MAX).step_by(65_521).map(f32::from_bits).collect();
    all.extend([f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, f32::NAN, -0.0]);
    for compute in &mut computes(1) {
        for &activation in Activation::ALL {
            let case = format!("{} {activation}", compute.isa.name());
            // Far out, the rounding of an exponent near -100 shows in the result.
            for (inputs, relative, absolute) in [(&central, 1e-6, 0.0), (&all, 2e-5, 1e-42)] {
                let expected: Vec<_> = inputs.iter().map(|&x| activate(activation, x.into())).collect();
                let got = convert(compute, inputs, DType::F32, activation, DType::F32);
                assert_close(&got, &expected, DType::F32, |value| relative * value.abs() + absolute, &case);
            }
        }
    }
}

#[test]
fn softmax_matches_f64_and_ignores_masked_columns() {
    let (mut computes, mut rng) = (computes(3), Rng::with_seed(2));
    for _ in 0..200 {
        let ((rows, cols), to) = (extents(&mut rng), pick(&mut rng, DType::FLOATS));
        let causal_queries = (cols > 0 && rng.bool()).then(|| rng.usize(1..=cols.min(rows.max(1))));
        let (spread, shift) = (pick(&mut rng, &[1.0, 8.0, 1e30]), pick(&mut rng, &[0.0, -1e4, 1e4]));
        let (mut values, mut expected) = (Vec::new(), Vec::new());
        for row in 0..rows {
            let visible = causal_queries.map_or(cols, |queries| cols - queries + row % queries + 1);
            let mut scores: Vec<_> = (0..visible).map(|_| spread * rng.f32() + shift).collect();
            if visible > 0 && rng.u8(..4) == 0 {
                scores[rng.usize(..visible)] = pick(&mut rng, &[f32::NEG_INFINITY, f32::INFINITY, f32::NAN]);
            }
            let largest = f64::from(scores.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            let weights: Vec<_> = scores.iter().map(|&score| (f64::from(score) - largest).exp()).collect();
            let total: f64 = weights.iter().sum();
            expected.extend(weights.iter().map(|weight| weight / total).chain(vec![0.0; cols - visible]));
            values.extend(scores.into_iter().chain(vec![f32::NAN; cols - visible]));
        }
        let scores = Operand::new(&mut rng, DType::F32, 1, rows, cols).holding(&values);
        for compute in &mut computes {
            let out = Operand::new(&mut rng, to, 1, rows, cols);
            let softmax = Softmax { scores: scores.matrix, out: out.matrix, causal_queries };
            run(compute, Kernel::Softmax(softmax));
            let case = format!("{} {softmax:?}", compute.isa.name());
            assert_close(&out.into_result(), &expected, to, |value| 2e-6 * value, &case);
        }
    }
}

#[test]
fn copies_move_every_element_and_no_gap() {
    let (mut compute, mut rng) = (computes(3).remove(0), Rng::with_seed(3));
    for _ in 0..200 {
        let ((rows, cols), dtype) = (extents(&mut rng), pick(&mut rng, DType::ALL));
        let from = Operand::new(&mut rng, dtype, 1, rows, cols).with_random_bits(&mut rng);
        let to = Operand::new(&mut rng, dtype, 1, rows, cols);
        let copy = Kernel::Copy { from: from.matrix, to: to.matrix };
        run(&mut compute, copy);
        assert!(to.bits() == from.bits(), "{copy:?}");
        to.assert_untouched_around();
    }
}
