//! Quantised linears whose inputs are exact in their codes, so that the expected result needs no rounding rule.

use coc_conformance::Tolerance;
use coc_core::quant::Codes;
use coc_ops::{
    Activation, Context, DType, F8E4M3, InputQuant, Linear, PreparedWeight, Reduction, Tensor, TensorView,
    Weight,
};
use fastrand::Rng;

use crate::job::{download, upload};
use crate::kernels::WRONG_RESULT;

/// As the extent of a block, it covers the whole weight.
pub const ALL: usize = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct QuantJob {
    pub codes: Codes,
    pub block: (usize, usize),
    pub input: Option<InputQuant>,
    /// A power of two, up to 1.
    pub input_scale: Option<f32>,
    /// For the weight, and for a static input.
    pub zero_points: bool,
    pub dtype: DType,
    pub k: usize,
    pub n: usize,
    pub has_bias: bool,
    /// With ReLU.
    pub gated: bool,
}

pub const W8A16: QuantJob = QuantJob {
    codes: Codes::Int8,
    block: (1, ALL),
    input: None,
    input_scale: None,
    zero_points: false,
    dtype: DType::BF16,
    k: 300,
    n: 32,
    has_bias: false,
    gated: false,
};
pub const W8A8: QuantJob = QuantJob { input: Some(InputQuant::Int8), ..W8A16 };
pub const W4A16: QuantJob = QuantJob { codes: Codes::Int4, block: (1, 128), k: 320, ..W8A16 };
pub const W4A8: QuantJob = QuantJob { block: (1, 32), input: Some(InputQuant::Int8), ..W4A16 };
pub const FP8: QuantJob = QuantJob { codes: Codes::Fp8, input: Some(InputQuant::Fp8), ..W8A16 };
pub const FP8_TENSOR: QuantJob = QuantJob { block: (ALL, ALL), input_scale: Some(0.5), ..FP8 };
pub const FP8_BLOCKS: QuantJob = QuantJob { block: (128, 128), n: 144, ..FP8 };

pub struct QuantLinear {
    job: QuantJob,
    values: Vec<f32>,
    biases: Vec<f32>,
    weight: PreparedWeight,
    bias: Tensor,
}

impl QuantJob {
    pub fn on(self, ctx: &Context) -> QuantLinear {
        let (Self { k, n, block: (rows, cols), .. }, mut rng) = (self, Rng::with_seed(1));
        let table = [n.div_ceil(rows), k.div_ceil(cols)];
        let scales = Vec::from_iter((0..table[0] * table[1]).map(|_| 2_f32.powi(rng.i32(-14..-11))));
        let zeros = Vec::from_iter(scales.iter().map(|_| if self.zero_points { rng.i8(..) } else { 0 }));
        let largest = if self.codes == Codes::Int4 { 7 } else { 127 };
        let mut codes = vec![0_i8; n * k];
        let (mut values, mut floats) = (Vec::with_capacity(n * k), Vec::new());
        for (index, code) in codes.iter_mut().enumerate() {
            *code = rng.i8(-largest - 1..=largest);
            let mut value = f32::from(*code);
            if self.codes == Codes::Fp8 {
                floats.push(F8E4M3::from_f32(value));
                value = floats[index].to_f32();
            }
            let entry = index / k / rows * table[1] + index % k / cols;
            values.push((value - f32::from(zeros[entry])) * scales[entry]);
        }
        let codes = match self.codes {
            Codes::Fp8 => TensorView::new(&floats, &[n, k]),
            Codes::Int8 | Codes::Int4 => TensorView::new(&codes, &[n, k]),
        };
        let mut weight = Weight::nk(codes.unwrap()).scale(TensorView::new(&scales, &table).unwrap());
        weight = weight.block(rows, cols).bits(if self.codes == Codes::Int4 { 4 } else { 8 });
        weight = self.input.map_or(weight, |input| weight.input_quant(input));
        weight = self.input_scale.map_or(weight, |scale| weight.input_scale(scale));
        if self.zero_points {
            weight = weight.zero_point(TensorView::new(&zeros, &table).unwrap());
            weight = self.input_scale.map_or(weight, |_| weight.input_zero_point(-19));
        }
        let biases = Vec::from_iter((0..n).map(|_| f32::from(rng.i8(-3..=3) * i8::from(self.has_bias))));
        let mut bias = ctx.zeros(self.dtype, &[n]).unwrap();
        upload(ctx, &biases, bias.view_mut()).unwrap();
        QuantLinear { job: self, values, biases, weight: ctx.prepare(weight).unwrap(), bias }
    }

    /// Every 32 columns start with the largest code, so that dynamic scales are powers of two, which differ from row
    /// to row and from group to group. The third row of a quantised input holds an infinity.
    pub fn input(self, m: usize) -> Vec<f32> {
        let (mut rng, is_fp8) = (Rng::with_seed(m as u64), self.input == Some(InputQuant::Fp8));
        let value = |index: usize| {
            let (row, col) = (index / self.k, index % self.k);
            let (steps, step) = if is_fp8 { (7, 64.0) } else { (127, 1.0) };
            let (code, group) = (
                if (col % self.block.1).is_multiple_of(32) { steps } else { rng.i8(-steps..=steps) },
                col / self.block.1,
            );
            match self.input_scale {
                _ if self.input.is_some() && (row, col) == (2, self.k - 1) => f32::INFINITY,
                Some(_) => f32::from(rng.i8(-7..=7)),
                None => f32::from(code) * step / (4 << ((row + group) % 3)) as f32,
            }
        };
        (0..m * self.k).map(value).collect()
    }

    pub fn tensor(self, ctx: &Context, input: &[f32]) -> Tensor {
        let mut tensor = ctx.zeros(self.dtype, &[input.len() / self.k, self.k]).unwrap();
        upload(ctx, input, tensor.view_mut()).unwrap();
        tensor
    }

    pub fn output(self, ctx: &Context, m: usize) -> Tensor {
        ctx.zeros(self.dtype, &[m, if self.gated { self.n / 2 } else { self.n }]).unwrap()
    }

    pub fn check(self, ctx: &Context, m: usize) {
        let (linear, input, mut output) = (self.on(ctx), self.input(m), self.output(ctx, m));
        ctx.pure_matmul(&self.tensor(ctx, &input), &linear.linear(), &mut output).unwrap();
        linear.verify(&input, &download(ctx, &output).unwrap());
    }
}

impl QuantLinear {
    pub fn linear(&self) -> Linear<'_> {
        let linear = Linear::prepared(&self.weight);
        let linear = if self.job.has_bias { linear.bias(&self.bias) } else { linear };
        if self.job.gated { linear.gated(true).activation(Activation::Relu) } else { linear }
    }

    #[track_caller]
    pub fn verify(&self, input: &[f32], output: &[f32]) {
        let job = self.job;
        for (row, got) in input.chunks(job.k).zip(output.chunks(output.len() * job.k / input.len())) {
            let result = |col: usize| {
                let terms =
                    row.iter().zip(&self.values[col * job.k..]).map(|(&x, &w)| f64::from(x) * f64::from(w));
                let sum = terms.sum::<f64>() + f64::from(self.biases[col]);
                if sum.is_finite() { sum } else { f64::NAN }
            };
            let finished =
                |col| if job.gated { result(col).max(0.0) * result(got.len() + col) } else { result(col) };
            let wanted = Vec::from_iter((0..got.len()).map(finished));
            let rms = (wanted.iter().map(|value| value * value).sum::<f64>() / wanted.len() as f64).sqrt();
            // Nothing but the output needs rounding, so the tighter of the two promises applies.
            let tolerance = Tolerance::promised(job.dtype, Reduction::Exact, rms);
            let is_right = |(&got, &wanted): (&f32, &f64)| tolerance.accepts(job.dtype, got.into(), wanted);
            assert!(
                got.iter().zip(&wanted).all(is_right),
                "{WRONG_RESULT} of {job:?}: {got:?} for {wanted:?}"
            );
        }
    }
}
