use coc_core::quant::{Codes, InputQuant, Packing, QuantGemm, Quantise};
use coc_core::{Epilogue, F8E4M3, Matrix};

use super::operand::Operand;
use super::*;
use crate::quantised::{PackedWeight, Recipe, product};

const INT8: Option<InputQuant> = Some(InputQuant::Int8);

/// A product's values, apart from where they lie in memory.
struct Case {
    shape: Shape,
    a: Vec<f32>,
    weight: PackedWeight,
    bias: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    recipe: Recipe,
    extents: (usize, usize, usize),
    dtype: DType,
    out: DType,
    first_col: usize,
    /// Whether a `Quantise` runs first, as before a gather.
    gathers: bool,
    has_bias: bool,
    activation: Activation,
    gated: bool,
}

/// Each instruction set, with each way to multiply bytes.
fn all_computes(threads: usize) -> Vec<Compute> {
    let sets = Isa::available().flat_map(|isa| IntDot::available(isa).map(move |int_dot| (isa, int_dot)));
    let mut seen = std::collections::HashSet::new();
    sets.filter(|(isa, int_dot)| seen.insert(int_dot.name) | seen.insert(isa.name()))
        .map(|(isa, int_dot)| Compute { isa, int_dot, pool: ThreadPool::new(threads).unwrap() })
        .collect()
}

/// The codes of a row, and for each column its scale, by the rule in scalar code.
fn quantised(row: &[f32], recipe: &Recipe, input: InputQuant) -> (Vec<u8>, Vec<f32>) {
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in row.chunks(if recipe.input_scale.is_some() { row.len() } else { recipe.block.1 }) {
        let largest = group.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let scale = recipe.input_scale.unwrap_or(largest / input.exhaustive().largest());
        let scale = if group.iter().all(|value| value.is_finite()) { scale } else { f32::NAN };
        let zero_point = f32::from(recipe.input_zero_point.unwrap_or(0));
        codes.extend(group.iter().map(|value| match input == InputQuant::Int8 {
            _ if scale == 0.0 || scale.is_nan() => 0,
            true => ((value / scale).round_ties_even() + zero_point) as i8 as u8,
            false => F8E4M3::from_f32(value / scale).to_bits(),
        }));
        scales.resize(codes.len(), scale);
    }
    (codes, scales)
}

/// Rows for a `Quantise` to write, with a gap between them.
fn quantised_rows(packing: &Packing, rows: usize) -> Operand {
    let cols = packing.row_layout().unwrap().bytes;
    let shape = Matrix { ptr: std::ptr::null_mut(), dtype: DType::U8, rows, cols, pitch: cols + 16 };
    Operand::poisoned(shape, 1, 0)
}

impl Shape {
    fn plain(recipe: Recipe, extents: (usize, usize, usize), dtype: DType) -> Self {
        let (first_col, gathers, has_bias, gated) = Default::default();
        Self {
            recipe,
            extents,
            dtype,
            out: DType::F32,
            first_col,
            gathers,
            has_bias,
            activation: Activation::None,
            gated,
        }
    }

    fn random(rng: &mut Rng, (m, k, n): (usize, usize, usize)) -> Self {
        let (recipe, dtype, gated) = (Recipe::random(rng), pick(rng, DType::FLOATS), rng.u8(..3) == 0);
        Self {
            out: pick(rng, &[dtype, DType::F32]),
            first_col: if gated { 0 } else { rng.usize(..n.div_ceil(64)) * 64 * usize::from(rng.bool()) },
            gathers: recipe.input.is_some() && rng.bool(),
            has_bias: rng.bool(),
            activation: if rng.bool() { pick(rng, Activation::ALL) } else { Activation::None },
            gated,
            ..Self::plain(
                recipe,
                (m, k, if gated { n.next_multiple_of(pick(rng, &[2, 32])) } else { n }),
                dtype,
            )
        }
    }
}

impl Case {
    /// Any codes and zero points. Scales have either sign, are now and then 0, and keep the weight below 1.
    fn new(rng: &mut Rng, shape: Shape) -> Self {
        let (Shape { recipe, extents: (m, k, n), dtype, .. }, scale_dtype) =
            (shape, pick(rng, DType::FLOATS));
        let size = if recipe.codes == Codes::Int4 && !recipe.has_zero_point { 8.0 } else { 448.0 };
        let scale =
            |rng: &mut Rng| round(scale_dtype, f32::from(rng.u8(..20) > 0) * (2.0 * rng.f32() - 1.0) / size);
        let weight = recipe.weight(rng, (k, n), |rng| recipe.any_code(rng), scale, |rng| rng.i8(..));
        let bias = random(rng, dtype, if shape.has_bias { n - shape.first_col } else { 0 });
        Self { shape, a: random(rng, dtype, m * k), weight, bias }
    }

    /// The sums with their bias, and the largest sum of the products' magnitudes.
    fn reference(&self) -> (Vec<f64>, f64) {
        let Shape { recipe, extents: (_, k, _), first_col, .. } = self.shape;
        let (mut results, mut largest) = (Vec::new(), 0f64);
        for row in self.a.chunks(k) {
            let mut values = Vec::from_iter(row.iter().map(|&value| f64::from(value)));
            if let Some(input) = recipe.input {
                let (codes, scales) = quantised(row, &recipe, input);
                let value = |code: u8| match input == InputQuant::Int8 {
                    true => f64::from(code as i8) - f64::from(recipe.input_zero_point.unwrap_or(0)),
                    false => F8E4M3::from_bits(code).to_f32().into(),
                };
                values = Vec::from_iter(
                    codes.into_iter().zip(scales).map(|(code, scale)| value(code) * f64::from(scale)),
                );
            }
            for (col, weights) in self.weight.values.chunks(k).skip(first_col).enumerate() {
                let terms = values.iter().zip(weights).map(|(value, weight)| value * weight);
                let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                results.push(sum + f64::from(self.bias.get(col).copied().unwrap_or(0.0)));
                largest = if size.is_finite() { largest.max(size) } else { largest };
            }
        }
        (results, largest)
    }

    /// Computes it with pitches and alignments drawn from `rng`.
    fn compute(&self, compute: &mut Compute, rng: &mut Rng) -> Vec<f64> {
        let Shape { extents: (m, k, n), dtype, first_col, activation, gated, .. } = self.shape;
        let (cols, packing) = (n - first_col, self.weight.packing);
        let a = Operand::new(rng, dtype, 1, m, k).holding(&self.a);
        let weight = Operand::poisoned(self.weight.matrix(), 1, 0);
        run(compute, Kernel::Copy { from: self.weight.matrix(), to: weight.matrix });
        let bias = self.shape.has_bias.then(|| Operand::new(rng, dtype, 1, 1, cols).holding(&self.bias));
        let out = Operand::new(rng, self.shape.out, 1, m, if gated { cols / 2 } else { cols });
        let epilogue = Epilogue { bias: bias.as_ref().map(|bias| bias.matrix), activation, gated };
        let mut gemm =
            QuantGemm { first_col, epilogue, ..product(a.matrix, weight.matrix, packing, out.matrix) };
        let rows = self.shape.gathers.then(|| quantised_rows(&packing, m));
        if let Some(rows) = &rows {
            run(
                compute,
                Kernel::Quantise(Quantise { from: a.matrix, given: gemm.given, packing, to: rows.matrix }),
            );
            // The rows have their own scale and zero point.
            gemm.a = rows.matrix;
            // SAFETY: these bytes lie in the copy of the weight.
            gemm.given.into_iter().for_each(|given| unsafe { given.ptr.write_bytes(0x3f, given.cols) });
        }
        run(compute, Kernel::QuantGemm(gemm));
        out.into_result()
    }

    /// Allows the errors of sums in f32, which are far below one rounding to 16 bits.
    fn check(&self, computes: &mut [Compute], rng: &mut Rng) {
        let Shape { extents: (_, _, n), first_col, activation, gated, out, .. } = self.shape;
        let (results, largest) = self.reference();
        let factors = activated_and_up(&results, n - first_col, activation, gated);
        let expected = Vec::from_iter(factors.iter().map(|(activated, up)| activated * up));
        let error = 1e-6 * (largest + f64::from(self.shape.has_bias || activation != Activation::None));
        let slack = |index: usize| {
            error * if gated { factors[index].0.abs() + factors[index].1.abs() + error } else { 1.0 }
        };
        for compute in computes {
            assert_close_at(&self.compute(compute, rng), &expected, out, slack, &self.name(compute));
        }
    }

    fn check_exactly(&self, computes: &mut [Compute], rng: &mut Rng) {
        let expected = Vec::from_iter(self.reference().0.into_iter().map(|value| f64::from(value as f32)));
        for compute in computes {
            assert_same(&self.compute(compute, rng), &expected, &self.name(compute));
        }
    }

    fn name(&self, compute: &Compute) -> String {
        format!("{} with {}, {:?}", compute.isa.name(), compute.int_dot.name, self.shape)
    }
}

#[test]
fn every_format_matches_the_reference() {
    let (rng, computes) = (&mut Rng::with_seed(1), &mut all_computes(1));
    for _ in 0..1200 {
        let most_rows = pick(rng, &[8, 30]);
        let extents = match rng.u8(..20) {
            0 => (rng.usize(260..290), rng.usize(1..40), rng.usize(1..80)),
            1 | 2 => (rng.usize(1..16), rng.usize(1000..9000), rng.usize(1..20)),
            3 => (rng.usize(13..30), rng.usize(4100..4300), rng.usize(60..80)),
            _ => (rng.usize(1..=most_rows), rng.usize(1..300), rng.usize(1..200)),
        };
        let shape = Shape::random(rng, extents);
        Case::new(rng, shape).check(computes, rng);
    }
}

#[test]
fn outputs_wider_than_scratch_match_the_reference() {
    let (rng, computes) = (&mut Rng::with_seed(2), &mut computes(1));
    // Groups of 1 make two passes of a short K.
    for (extents, gated) in [
        ((264, 130, 2700), false),
        ((250, 130, 2902), true),
        ((12, 130, 61_000), false),
        ((11, 2, 61_024), true),
    ] {
        let recipe = Recipe { block: (1, 1), ..Recipe::per_channel(Codes::Int8, INT8) };
        Case::new(rng, Shape { gated, ..Shape::plain(recipe, extents, DType::F32) })
            .check(&mut computes[..1], rng);
    }
}

#[test]
fn no_cut_of_the_output_changes_a_bit() {
    let (rng, mut alone, mut threaded) = (&mut Rng::with_seed(3), computes(1), computes(3));
    for _ in 0..30 {
        let extents = pick(rng, &[(1, 1100, 400), (7, 700, 600), (40, 2100, 50), (100, 300, 150)]);
        let shape = Shape { first_col: 0, ..Shape::random(rng, extents) };
        let mut case = Case::new(rng, shape);
        for (alone, threaded) in alone.iter_mut().zip(&mut threaded) {
            let (whole, n) = (case.compute(alone, rng), shape.extents.2);
            assert_same(&case.compute(threaded, rng), &whole, &case.name(alone));
            if !shape.gated && !shape.has_bias && n > 64 {
                case.shape.first_col = 64;
                let rest = Vec::from_iter(whole.chunks(n).flat_map(|row| &row[64..]).copied());
                assert_same(&case.compute(alone, rng), &rest, &case.name(alone));
                case.shape = shape;
            }
        }
    }
}

/// Each output is one code times one input, so a wrong subnormal or sign cannot hide in a sum.
#[test]
fn every_code_is_decoded_exactly() {
    let (rng, computes) = (&mut Rng::with_seed(4), &mut all_computes(1));
    for recipe in Recipe::all_per_channel() {
        let calls = [(8, DType::F32), (16, DType::F32), (16, DType::BF16)];
        for ((m, dtype), has_zero_point) in calls.into_iter().flat_map(|call| [(call, false), (call, true)]) {
            let recipe = Recipe {
                has_zero_point: has_zero_point && recipe.codes != Codes::Fp8,
                input_scale: recipe.input.map(|_| 1.0),
                ..recipe
            };
            let mut case = Case::new(rng, Shape::plain(recipe, (m, 8, 256), dtype));
            let mut codes = (0..=u8::MAX).flat_map(|code| [code; 8]).map(|code| match recipe.codes {
                Codes::Int8 => code,
                Codes::Int4 => (code as i8 >> 4) as u8,
                Codes::Fp8 => code - u8::from(F8E4M3::from_bits(code).is_nan()),
            });
            case.weight = recipe.weight(
                rng,
                (8, 256),
                |_| codes.next().unwrap(),
                |_| 0.5f32.powi(30),
                |rng| rng.i8(..),
            );
            case.a =
                Vec::from_iter((0..m * 8).map(|index| if index / 8 % 8 == index % 8 { -3.0 } else { 0.0 }));
            case.check_exactly(computes, rng);
        }
    }
}

/// The products are as large as they get, and their sum is several times what an i32 holds.
#[test]
fn extreme_codes_neither_saturate_nor_overflow() {
    let (rng, computes, k) = (&mut Rng::with_seed(5), &mut all_computes(1), 1 << 18);
    for (codes, least, most) in [(Codes::Int8, -128_i8, 127), (Codes::Int4, -8, 7)] {
        for (code, zero_point, input) in
            [(least, 0, -128), (most, 0, -128), (least, 127, -128), (most, -128, 127)]
        {
            let input_zero_point = (zero_point != 0).then_some(!input);
            let recipe = Recipe {
                has_zero_point: true,
                input_scale: Some(1.0),
                input_zero_point,
                ..Recipe::per_channel(codes, INT8)
            };
            let weight = recipe.weight(rng, (k, 1), |_| code as u8, |_| 1.0, |_| zero_point);
            let a = vec![1000.0 * f32::from(input); k];
            Case { shape: Shape::plain(recipe, (1, k, 1), DType::F32), a, weight, bias: Vec::new() }
                .check_exactly(computes, rng);
        }
    }
}

#[test]
fn zeros_nan_infinities_and_subnormals_stay_in_their_rows() {
    let (rng, computes) = (&mut Rng::with_seed(6), &mut all_computes(1));
    for _ in 0..150 {
        let (m, k) = (pick(rng, &[5, 14]), pick(rng, &[3, 70, 70, 4200]));
        let shape = Shape::plain(Recipe::random(rng), (m, k, 20), pick(rng, DType::FLOATS));
        let gathers = shape.recipe.input.is_some() && rng.bool();
        let mut case = Case::new(rng, Shape { gathers, ..shape });
        case.a[..k].fill(0.0);
        for (row, value) in [(1, f32::NAN), (2, f32::INFINITY), (3, f32::NEG_INFINITY)] {
            case.a[row * k + rng.usize(..k)] = value;
        }
        case.check(computes, rng);
        assert!(case.compute(&mut computes[0], rng)[..20].iter().all(|&value| value == 0.0), "{shape:?}");
    }
    for (m, codes) in [(1, Codes::Int8), (1, Codes::Int4), (14, Codes::Int8), (14, Codes::Int4)] {
        let recipe = Recipe::per_channel(codes, None);
        let weight = recipe.weight(rng, (50, 20), |rng| recipe.any_code(rng), |_| 1.0, |_| 0);
        let a = Vec::from_iter((0..m * 50).map(|_| f32::from_bits(rng.u32(..4) << 16)));
        Case { shape: Shape::plain(recipe, (m, 50, 20), DType::BF16), a, weight, bias: Vec::new() }
            .check_exactly(computes, rng);
    }
}

#[test]
fn quantised_rows_have_the_common_layout() {
    let (rng, mut computes) = (&mut Rng::with_seed(7), computes(2));
    for _ in 0..400 {
        let (recipe, dtype) = (Recipe::random(rng), pick(rng, DType::FLOATS));
        let Some(input) = recipe.input else { continue };
        let (m, k) = if rng.u8(..30) == 0 { (50, 1000) } else { (rng.usize(1..5), rng.usize(1..300)) };
        let weight = recipe.weight(rng, (k, 1), |_| 0, |_| 1.0, |_| 0);
        // With a static scale, these are ties, subnormal codes, and values beyond the largest code.
        let mut values = Vec::from_iter(
            (0..m * k).map(|_| round(dtype, f32::from(rng.i8(..)) * 0.5f32.powi(rng.i32(3..22)))),
        );
        values[rng.usize(..m * k)] =
            pick(rng, &[0.0, -0.0, 60_000.0, f32::NAN, f32::NEG_INFINITY].map(|value| round(dtype, value)));
        let (packing, layout) = (weight.packing, weight.packing.row_layout().unwrap());
        let expected = Vec::from_iter(values.chunks(k).flat_map(|row| {
            let (mut bytes, scales) = quantised(row, &recipe, input);
            bytes.resize(layout.scales_at, 0);
            let floats =
                scales.into_iter().step_by(layout.group).chain(recipe.input_zero_point.map(f32::from));
            bytes.extend(floats.flat_map(f32::to_ne_bytes));
            bytes.resize(layout.bytes, 0);
            bytes
        }));
        for compute in &mut computes {
            let (from, to) =
                (Operand::new(rng, dtype, 1, m, k).holding(&values), quantised_rows(&packing, m));
            let given = packing.given_bytes().map(|bytes| weight.matrix().slice_cols(bytes));
            run(compute, Kernel::Quantise(Quantise { from: from.matrix, given, packing, to: to.matrix }));
            assert_eq!(to.bits(), expected, "{}, {dtype}, {recipe:?}", compute.isa.name());
            to.assert_untouched_around();
        }
    }
}

#[test]
fn packed_weights_are_small() {
    let (rng, (k, n)) = (&mut Rng::with_seed(8), (576, 192));
    for (codes, most) in [(Codes::Int8, 0.6), (Codes::Fp8, 0.6), (Codes::Int4, 0.35)] {
        for group in [32, 33, 128] {
            let recipe = Recipe {
                block: (1, group),
                has_zero_point: codes != Codes::Fp8,
                ..Recipe::per_channel(codes, None)
            };
            let mut size =
                |dtype| recipe.weight(rng, (k, n), |_| 0, |rng| round(dtype, rng.f32()), |_| 1).bytes.len();
            let [wide, f16, bf16] = [DType::F32, DType::F16, DType::BF16].map(&mut size);
            assert!(
                wide as f64 <= most * (2 * k * n) as f64 && f16 < wide && bf16 == f16,
                "{recipe:?}: {wide}"
            );
        }
    }
}
