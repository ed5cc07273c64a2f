//! The four local kernels, from operators that take dense tensors and round after each step.
//!
//! Whatever must be rounded only once is therefore carried through dense f32 temporaries.

use atb_sys::{LinearParam, Param};
use coc_core::{
    Activation, ActivationFn, DType, Epilogue, Error, Float, Gemm, Kernel, Reduction, Result, Softmax, Sum,
};

use crate::launcher::Launcher;
use crate::view::View;

const LEAKY_SLOPE: f32 = 0.01;
const QUICK_GELU_FACTOR: f32 = 1.702;

pub fn check_gemm_dtype(dtype: DType) -> Result<()> {
    match dtype.float()? {
        Float::F16 | Float::BF16 => Ok(()),
        Float::F32 => {
            Err(Error::unsupported("the Ascend backend multiplies f16 and bf16 only: lcoc has no f32"))
        }
    }
}

pub fn launch(launcher: &mut Launcher, kernel: &Kernel, reduction: Reduction) -> Result<()> {
    match kernel {
        Kernel::Gemm(gemm) => run_gemm(launcher, gemm, reduction),
        Kernel::Sum(sum) => run_sum(launcher, sum),
        Kernel::Softmax(softmax) => run_softmax(launcher, softmax),
        Kernel::Copy { from, to } => launcher.copy((*from).into(), (*to).into()),
    }
}

/// Writes `activation(from)` to `to`, which may be `from` itself.
pub fn activate(launcher: &mut Launcher, from: View, activation: Activation, to: View) -> Result<()> {
    if activation == Activation::None {
        return launcher.copy(from, to);
    }
    F32Value::of(launcher, from)?.finish(Epilogue { activation, ..Epilogue::NONE }, to)
}

fn run_gemm(launcher: &mut Launcher, gemm: &Gemm, reduction: Reduction) -> Result<()> {
    // Every field is named, so that a new one cannot be ignored.
    let Gemm { a, a_transposed, b, b_transposed, out, scale, accumulate, epilogue, batch } = *gemm;
    let (Epilogue { bias, activation, gated: _ }, dtype) = (epilogue, a.dtype);
    check_gemm_dtype(dtype)?;
    // ATB cannot transpose an f16 `a` when it adds into f32, so the staging copy does it.
    let a = View::stack(a, batch.count, batch.a_stride).transposed_if(a_transposed);
    let b = View::stack(b, batch.count, batch.b_stride);
    let out = View::stack(out, batch.count, batch.out_stride);
    let linear = LinearParam { transpose_b: b_transposed, ..LinearParam::default() };

    // As with lcoc, `fast` lets the product be rounded before its epilogue.
    let may_round = epilogue.is_none() || reduction == Reduction::Fast;
    let bias_suits = bias.is_none_or(|bias| bias.dtype == dtype && batch.count == 1);
    if out.dtype == dtype && scale == 1.0 && may_round && bias_suits {
        let (a, b) = (launcher.dense(a, dtype)?, launcher.dense(b, dtype)?);
        let product = launcher.dense_target(out, dtype)?;
        let (inputs, has_bias) = ([a, b, bias.map_or(a, View::from)], bias.is_some());
        let param = Param::Linear(LinearParam { has_bias, ..linear });
        launcher.atb(&param, &inputs[..2 + usize::from(has_bias)], &[product])?;
        return activate(launcher, product, activation, out);
    }

    let in_place = accumulate && scale == 1.0 && launcher.npu.is_a2_or_a3;
    let product = match (in_place, accumulate) {
        (true, _) => launcher.dense(out, DType::F32)?,
        (false, true) => launcher.temporary(DType::F32, out.dims)?,
        (false, false) => launcher.dense_target(out, DType::F32)?,
    };
    if launcher.npu.is_a2_or_a3 {
        if !in_place {
            launcher.fill(product, 0.0)?;
        }
        let inputs = [launcher.dense(a, dtype)?, launcher.dense(b, dtype)?, product];
        launcher.atb(&Param::Linear(LinearParam { en_accum: true, ..linear }), &inputs, &[product])?;
    } else {
        // Widening loses nothing, and is the only way to an f32 product that all releases offer here.
        let (a, b) = (launcher.dense(a, DType::F32)?, launcher.dense(b, DType::F32)?);
        launcher.gemm_f32(a, b.transposed_if(b_transposed), product)?;
    }
    let mut result = F32Value::of(launcher, product)?;
    if scale != 1.0 {
        result.scale(scale)?;
    }
    if accumulate && !in_place {
        result.add(out)?;
    }
    result.finish(epilogue, out)
}

fn run_sum(launcher: &mut Launcher, sum: &Sum) -> Result<()> {
    let Sum { first, count, stride, epilogue, residual: _, norm: _, out } = *sum;
    let (out, part) = (View::from(out), |index: usize| View::from(first.offset(index * stride)));
    let first = match (count, epilogue.is_none()) {
        (0, true) => return launcher.fill(out, 0.0),
        (1, true) => return launcher.copy(part(0), out),
        (0, false) => {
            let zeros = launcher.temporary(DType::F32, out.dims)?;
            launcher.fill(zeros, 0.0).map(|()| zeros)?
        }
        _ => part(0),
    };
    let mut result = F32Value::of(launcher, first)?;
    (1..count).try_for_each(|index| result.add(part(index)))?;
    result.finish(epilogue, out)
}

fn run_softmax(launcher: &mut Launcher, softmax: &Softmax) -> Result<()> {
    let Softmax { scores, out, causal_queries } = *softmax;
    let (scores, cols) = (View::from(scores), scores.cols);
    let Some(queries) = causal_queries.filter(|&queries| queries > 1) else {
        let mut result = F32Value::of(launcher, scores)?;
        result.apply(&Param::Softmax(-1))?;
        return result.finish(Epilogue::NONE, out.into());
    };
    let runs = |view: View| View::dense(view.ptr, view.dtype, [scores.dims[1] / queries, queries, cols]);
    let seen_by_first = cols - queries;
    // Masked scores are zeroed before the mask is added, since they may be NaN.
    let visible = launcher.temporary(DType::F32, scores.dims)?;
    launcher.copy(scores, visible)?;
    launcher.keep_lower(runs(visible), seen_by_first)?;
    let mask = launcher.temporary(DType::F32, [1, queries, cols])?;
    launcher.fill(mask, f32::NEG_INFINITY)?;
    launcher.keep_upper(mask, seen_by_first + 1)?;
    let mut result = F32Value::of(launcher, visible)?;
    result.add_to_each(mask)?;
    result.apply(&Param::Softmax(-1))?;
    // A NaN among a row's visible scores has spread to its masked columns.
    result.launcher.keep_lower(runs(result.value), seen_by_first)?;
    result.finish(Epilogue::NONE, out.into())
}

/// A dense f32 value on its way through operators, none of which may write what it reads.
struct F32Value<'l, 'a, 'q> {
    launcher: &'l mut Launcher<'a, 'q>,
    value: View,
    /// Three temporaries are enough, since no step has more than two inputs and one output.
    buffers: [Option<View>; 3],
}

impl<'l, 'a, 'q> F32Value<'l, 'a, 'q> {
    fn of(launcher: &'l mut Launcher<'a, 'q>, source: View) -> Result<Self> {
        let value = launcher.dense(source, DType::F32)?;
        Ok(Self { launcher, value, buffers: [Some(value).filter(|&value| value != source), None, None] })
    }

    /// A temporary that holds neither the value nor `busy`.
    fn spare(&mut self, busy: View) -> Result<View> {
        let is_free =
            |buffer: &Option<View>| buffer.is_none_or(|buffer| buffer != self.value && buffer != busy);
        let index = self.buffers.iter().position(is_free).unwrap_or_default();
        match self.buffers[index] {
            Some(buffer) => Ok(buffer),
            None => Ok(*self.buffers[index].insert(self.launcher.temporary(DType::F32, self.value.dims)?)),
        }
    }

    /// Replaces the value by what `step` makes of it.
    fn step(&mut self, busy: View, step: impl FnOnce(&mut Launcher, View, View) -> Result<()>) -> Result<()> {
        let next = self.spare(busy)?;
        step(self.launcher, self.value, next)?;
        self.value = next;
        Ok(())
    }

    fn apply(&mut self, param: &Param) -> Result<()> {
        self.step(self.value, |launcher, x, out| launcher.atb(param, &[x], &[out]))
    }

    fn scale(&mut self, factor: f32) -> Result<()> {
        self.step(self.value, |launcher, x, out| launcher.scale(x, factor, out))
    }

    /// Adds a term of the value's shape.
    fn add(&mut self, term: View) -> Result<()> {
        let dense = if term.is_dense() && term.dtype == DType::F32 { term } else { self.spare(self.value)? };
        self.launcher.copy(term, dense)?;
        self.step(dense, |launcher, x, out| launcher.atb(&Param::Add, &[x, dense], &[out]))
    }

    /// Adds a dense f32 term to each run of as many elements.
    fn add_to_each(&mut self, term: View) -> Result<()> {
        let rows = |view: View| view.with_cols(term.elements());
        self.step(term, |launcher, x, out| launcher.atb(&Param::Add, &[rows(x), rows(term)], &[rows(out)]))
    }

    /// ATB has the sigmoid, its relatives and the product of two tensors in 16 bits only. It has no leaky ReLU,
    /// and no ReLU on Ascend 950.
    fn activate(&mut self, activation: Activation) -> Result<()> {
        let x = self.value;
        match activation.exhaustive() {
            ActivationFn::None => Ok(()),
            ActivationFn::Relu => self.step(x, |launcher, x, out| launcher.relu(x, out)),
            ActivationFn::Gelu => self.apply(&Param::Gelu),
            ActivationFn::GeluTanh => self.apply(&Param::GeluTanh),
            ActivationFn::LeakyRelu => {
                self.step(x, |launcher, x, out| launcher.leaky_relu(x, LEAKY_SLOPE, out))
            }
            ActivationFn::Sigmoid => self.step(x, |launcher, x, out| launcher.sigmoid(x, out)),
            ActivationFn::Silu | ActivationFn::QuickGelu => {
                if activation == Activation::QuickGelu {
                    self.scale(QUICK_GELU_FACTOR)?;
                }
                self.step(x, |launcher, gate, out| launcher.sigmoid(gate, out))?;
                self.step(x, |launcher, gate, out| launcher.multiply_elements(x, gate, out))
            }
        }
    }

    /// Applies the epilogue, and rounds once.
    fn finish(mut self, Epilogue { bias, activation, gated: _ }: Epilogue, out: View) -> Result<()> {
        if let Some(bias) = bias {
            let bias = self.launcher.dense(bias.into(), DType::F32)?;
            self.add_to_each(bias)?;
        }
        self.activate(activation)?;
        self.launcher.copy(self.value, out)
    }
}
