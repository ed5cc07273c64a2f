//! Sums with a gate, a residual and a norm.

use coc_core::{Epilogue, Norm, Sum};

use super::operand::Operand;
use super::*;

/// An operand's dtype and values.
type Values = (DType, Vec<f32>);

struct Case {
    rows: usize,
    cols: usize,
    count: usize,
    parts: Values,
    bias: Option<Values>,
    activation: Activation,
    gated: bool,
    residual: Option<Values>,
    /// The weight, eps and offset.
    norm: Option<(Values, f32, f32)>,
    out: Out,
}

#[derive(Clone, Copy, Debug)]
enum Out {
    Own(DType),
    Part,
    Residual,
}

impl Case {
    fn new(rng: &mut Rng, (rows, cols): (usize, usize)) -> Self {
        let values = |rng: &mut Rng, len| {
            let dtype = pick(rng, DType::FLOATS);
            (dtype, random(rng, dtype, len))
        };
        let (count, gated) = (pick(rng, &[0, 1, 1, 2, 3]), rng.u8(..3) == 0);
        let part_cols = if gated { 2 * cols } else { cols };
        let residual = rng.bool().then(|| values(rng, rows * cols));
        let norm =
            rng.bool().then(|| (values(rng, cols), pick(rng, &[0.0, 1e-6, 0.5]), pick(rng, &[0.0, 1.0])));
        let out = match rng.bool() {
            true if residual.is_some() && norm.is_none() && rng.bool() => Out::Residual,
            true if count == 1 && !gated => Out::Part,
            true | false => Out::Own(pick(rng, DType::FLOATS)),
        };
        let (parts, bias) =
            (values(rng, count * rows * part_cols), rng.bool().then(|| values(rng, part_cols)));
        let activation = if rng.bool() { pick(rng, Activation::ALL) } else { Activation::None };
        Self { rows, cols, count, parts, bias, activation, gated, residual, norm, out }
    }

    fn part_cols(&self) -> usize {
        if self.gated { 2 * self.cols } else { self.cols }
    }

    /// The output's dtype and values, and the residual's new values.
    fn compute(&self, compute: &mut Compute, rng: &mut Rng) -> (DType, Vec<f64>, Option<Vec<f64>>) {
        let Self { rows, cols, count, activation, gated, .. } = *self;
        let mut operand = |(dtype, values): &Values, count, rows, cols| {
            Operand::new(rng, *dtype, count, rows, cols).holding(values)
        };
        let parts = operand(&self.parts, count, rows, self.part_cols());
        let bias = self.bias.as_ref().map(|bias| operand(bias, 1, 1, self.part_cols()));
        let residual = self.residual.as_ref().map(|residual| operand(residual, 1, rows, cols));
        let norm =
            self.norm.as_ref().map(|(weight, eps, offset)| (operand(weight, 1, 1, cols), *eps, *offset));
        let own =
            if let Out::Own(dtype) = self.out { Some(Operand::new(rng, dtype, 1, rows, cols)) } else { None };
        let out = match self.out {
            Out::Own(_) => own.as_ref().unwrap(),
            Out::Part => &parts,
            Out::Residual => residual.as_ref().unwrap(),
        };
        let sum = Sum {
            first: parts.matrix,
            count,
            stride: parts.stride,
            epilogue: Epilogue { bias: bias.as_ref().map(|bias| bias.matrix), activation, gated },
            residual: residual.as_ref().map(|residual| residual.matrix),
            norm: norm.as_ref().map(|&(ref weight, eps, offset)| Norm { weight: weight.matrix, eps, offset }),
            out: out.matrix,
        };
        run(compute, Kernel::Sum(sum));
        let values = out.values();
        own.into_iter().chain([parts]).for_each(Operand::assert_untouched_around);
        (sum.out.dtype, values, residual.map(Operand::into_result))
    }

    /// The result plus the residual, and how far f32 may stray from each.
    fn totals(&self) -> (Vec<f64>, Vec<f64>) {
        let (cols, len) = (self.part_cols(), self.rows * self.part_cols());
        let sums = Vec::from_iter((0..len).map(|index| {
            let parts = (0..self.count).map(|part| self.parts.1[part * len + index]);
            f64::from(parts.chain(self.bias.as_ref().map(|bias| bias.1[index % cols])).sum::<f32>())
        }));
        let factors = activated_and_up(&sums, cols, self.activation, self.gated).into_iter().enumerate();
        let total = |(index, (activated, up)): (usize, (f64, f64))| {
            let residual = self.residual.as_ref().map_or(0.0, |residual| f64::from(residual.1[index]));
            let total = activated * up + residual;
            (total, 1e-6 * (activated.abs() + 0.01) * up.abs() + 1e-7 * total.abs())
        };
        factors.map(total).unzip()
    }

    fn check(&self, compute: &mut Compute, rng: &mut Rng) {
        let ((dtype, out, residual), name) = (self.compute(compute, rng), self.name(compute));
        let (mut h, mut slack) = self.totals();
        if let Some(((dtype, _), written)) = self.residual.as_ref().zip(residual) {
            assert_close_at(&written, &h, *dtype, |index| slack[index], &name);
            // What follows starts from exactly the rounded values.
            (slack, h) = (vec![0.0; h.len()], written);
        }
        if let Some(((_, weight), eps, offset)) = &self.norm {
            for (h, slack) in h.chunks_mut(self.cols.max(1)).zip(slack.chunks_mut(self.cols.max(1))) {
                let mean_square = |row: &[f64]| row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
                let rms = (mean_square(h) + f64::from(*eps)).sqrt();
                let relative = 1e-6 + mean_square(slack).sqrt() / rms;
                // Beside an infinity, finite values become exactly 0.
                let relative = if rms.is_infinite() { 0.0 } else { relative };
                for ((h, slack), &weight) in h.iter_mut().zip(slack).zip(weight) {
                    let factor = (f64::from(*offset) + f64::from(weight)) / rms;
                    (*h, *slack) = (*h * factor, (*slack + relative * h.abs()) * factor.abs());
                }
            }
        }
        assert_close_at(&out, &h, dtype, |index| slack[index], &name);
    }

    fn name(&self, compute: &Compute) -> String {
        let Self { rows, cols, count, activation, gated, out, .. } = *self;
        let dtypes = [Some(&self.parts), self.bias.as_ref(), self.residual.as_ref()].map(|v| v.map(|v| v.0));
        let norm = self.norm.as_ref().map(|((dtype, _), eps, offset)| (dtype, eps, offset));
        format!("{} {:?}", compute.isa.name(), ((count, rows, cols), dtypes, activation, gated, norm, out))
    }
}

#[test]
fn gates_residuals_and_norms_match_f64() {
    let (mut computes, mut rng) = (computes(3), Rng::with_seed(1));
    for _ in 0..600 {
        let extents =
            if rng.u8(..8) == 0 { (2, rng.usize(1000..3100)) } else { (rng.usize(..9), rng.usize(..130)) };
        let case = Case::new(&mut rng, extents);
        computes.iter_mut().for_each(|compute| case.check(compute, &mut rng));
    }
}

#[test]
fn rows_longer_than_scratch_are_normed() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(2));
    for (has_residual, in_place) in [(false, false), (false, true), (true, false), (true, true)] {
        let suits = |case: &Case| {
            case.norm.is_some()
                && case.count > 0
                && (case.residual.is_some(), matches!(case.out, Out::Part)) == (has_residual, in_place)
        };
        let case = std::iter::repeat_with(|| Case::new(&mut rng, (1, 70_001))).find(suits).unwrap();
        computes.iter_mut().for_each(|compute| case.check(compute, &mut rng));
    }
}

#[test]
fn a_sums_bits_do_not_depend_on_threads() {
    let (mut alone, mut threaded, mut rng) = (computes(1), computes(3), Rng::with_seed(3));
    for extents in [(1, 140_003), (2, 100_001), (401, 499)].repeat(4) {
        let case = Case::new(&mut rng, extents);
        for (alone, threaded) in alone.iter_mut().zip(&mut threaded) {
            let (expected, got) = (case.compute(alone, &mut rng), case.compute(threaded, &mut rng));
            assert_same(&got.1, &expected.1, &case.name(alone));
            assert_same(&got.2.unwrap_or_default(), &expected.2.unwrap_or_default(), &case.name(alone));
        }
    }
}

#[test]
fn nan_and_infinities_reach_only_their_own_row_through_a_norm() {
    let (mut computes, mut rng) = (computes(1), Rng::with_seed(4));
    for _ in 0..60 {
        let mut case = Case { activation: Activation::None, ..Case::new(&mut rng, (3, 37)) };
        if case.count > 0 {
            case.parts.1[rng.usize(..37)] = pick(&mut rng, &[f32::NAN, f32::INFINITY]);
        }
        computes.iter_mut().for_each(|compute| case.check(compute, &mut rng));
    }
}

#[test]
fn a_norm_rounds_a_subnormal_once() {
    let (rng, smallest) = (&mut Rng::with_seed(5), f32::from_bits(1));
    // The root mean square is 4, so dividing first would leave nothing of the last element.
    let [from, weight] = [[8.0, 0.0, 0.0, smallest], [12.0; 4]]
        .map(|row| Operand::new(rng, DType::F32, 1, 1, 4).holding(&row));
    for compute in &mut computes(1) {
        let out = Operand::new(rng, DType::F32, 1, 1, 4);
        let norm = Some(Norm { weight: weight.matrix, eps: 0.0, offset: 0.0 });
        run(compute, Kernel::Sum(Sum { norm, ..Sum::convert(from.matrix, Epilogue::NONE, out.matrix) }));
        assert_same(&out.into_result(), &[24.0, 0.0, 0.0, 3.0 * f64::from(smallest)], compute.isa.name());
    }
}
