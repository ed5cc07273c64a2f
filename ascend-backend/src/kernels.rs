//! The four local kernels, from operators that take dense tensors and round after each step.
//!
//! Whatever must be rounded only once is therefore carried through dense f32 temporaries.

use atb_sys::{LinearParam, Param};
use coc_core::{Activation, DType, Epilogue, Error, Gemm, Kernel, Reduction, Result, Softmax, Sum};

use crate::launcher::Launcher;
use crate::view::View;

const LEAKY_SLOPE: f32 = 0.01;
const QUICK_GELU_FACTOR: f32 = 1.702;

pub fn refuse_f32(dtype: DType) -> Result<()> {
    if dtype == DType::F32 {
        return Err(Error::unsupported("the Ascend backend multiplies f16 and bf16 only: lcoc has no f32"));
    }
    Ok(())
}

pub fn launch(launcher: &mut Launcher, kernel: &Kernel, reduction: Reduction) -> Result<()> {
    match kernel {
        Kernel::Gemm(matmul) => multiply(launcher, matmul, reduction),
        Kernel::Sum(sum) => add_parts(launcher, sum),
        Kernel::Softmax(softmax) => normalise_rows(launcher, softmax),
        Kernel::Copy { from, to } => launcher.copy((*from).into(), (*to).into()),
    }
}

/// Writes `activation(from)` to `to`, which may be `from` itself.
pub fn activate(launcher: &mut Launcher, from: View, activation: Activation, to: View) -> Result<()> {
    if activation == Activation::None {
        return launcher.copy(from, to);
    }
    Wide::of(launcher, from)?.finish(Epilogue { bias: None, activation }, to)
}

fn multiply(launcher: &mut Launcher, matmul: &Gemm, reduction: Reduction) -> Result<()> {
    let &Gemm { batch, epilogue, scale, accumulate, b_transposed, .. } = matmul;
    let dtype = matmul.a.dtype;
    refuse_f32(dtype)?;
    // ATB cannot transpose an f16 `a` when it adds into f32, so the staging copy does it.
    let a = View::stack(matmul.a, batch.count, batch.a_stride).transposed_if(matmul.a_transposed);
    let b = View::stack(matmul.b, batch.count, batch.b_stride);
    let out = View::stack(matmul.out, batch.count, batch.out_stride);
    let linear = LinearParam { transpose_b: b_transposed, ..LinearParam::default() };

    // As with lcoc, `fast` lets the product be rounded before its epilogue.
    let may_round = epilogue.is_none() || reduction == Reduction::Fast;
    let bias_suits = epilogue.bias.is_none_or(|bias| bias.dtype == dtype && batch.count == 1);
    if out.dtype == dtype && scale == 1.0 && may_round && bias_suits {
        let (a, b) = (launcher.dense(a, dtype)?, launcher.dense(b, dtype)?);
        let product = launcher.dense_place(out, dtype)?;
        let inputs = [a, b, epilogue.bias.map_or(a, View::from)];
        let has_bias = epilogue.bias.is_some();
        launcher.atb(
            &Param::Linear(LinearParam { has_bias, ..linear }),
            &inputs[..2 + usize::from(has_bias)],
            &[product],
        )?;
        return activate(launcher, product, epilogue.activation, out);
    }

    let in_place = accumulate && scale == 1.0 && launcher.npu.is_a2_or_a3;
    let product = match (in_place, accumulate) {
        (true, _) => launcher.dense(out, DType::F32)?,
        (false, true) => launcher.temporary(DType::F32, out.dims)?,
        (false, false) => launcher.dense_place(out, DType::F32)?,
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
        launcher.multiply_f32(a, b.transposed_if(b_transposed), product)?;
    }
    let mut wide = Wide::of(launcher, product)?;
    if scale != 1.0 {
        wide.scale(scale)?;
    }
    if accumulate && !in_place {
        wide.add(out)?;
    }
    wide.finish(epilogue, out)
}

fn add_parts(launcher: &mut Launcher, sum: &Sum) -> Result<()> {
    let out = View::from(sum.out);
    let part = |index: usize| View::from(sum.first.offset(index * sum.stride));
    let first = match (sum.count, sum.epilogue.is_none()) {
        (0, true) => return launcher.fill(out, 0.0),
        (1, true) => return launcher.copy(part(0), out),
        (0, false) => {
            let zeros = launcher.temporary(DType::F32, out.dims)?;
            launcher.fill(zeros, 0.0).map(|()| zeros)?
        }
        _ => part(0),
    };
    let mut wide = Wide::of(launcher, first)?;
    (1..sum.count).try_for_each(|index| wide.add(part(index)))?;
    wide.finish(sum.epilogue, out)
}

fn normalise_rows(launcher: &mut Launcher, softmax: &Softmax) -> Result<()> {
    let (scores, cols) = (View::from(softmax.scores), softmax.scores.cols);
    let Some(queries) = softmax.causal_queries.filter(|&queries| queries > 1) else {
        let mut wide = Wide::of(launcher, scores)?;
        wide.apply(&Param::Softmax(-1))?;
        return wide.finish(Epilogue::NONE, softmax.out.into());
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
    let mut wide = Wide::of(launcher, visible)?;
    wide.add_to_each(mask)?;
    wide.apply(&Param::Softmax(-1))?;
    // A NaN among a row's visible scores has spread to its masked columns.
    wide.launcher.keep_lower(runs(wide.value), seen_by_first)?;
    wide.finish(Epilogue::NONE, softmax.out.into())
}

/// A dense f32 value on its way through operators, none of which may write what it reads.
struct Wide<'l, 'a, 'q> {
    launcher: &'l mut Launcher<'a, 'q>,
    value: View,
    /// The temporaries that take turns: no step has more than two inputs and one output.
    places: [Option<View>; 3],
}

impl<'l, 'a, 'q> Wide<'l, 'a, 'q> {
    fn of(launcher: &'l mut Launcher<'a, 'q>, source: View) -> Result<Self> {
        let value = launcher.dense(source, DType::F32)?;
        Ok(Self { launcher, value, places: [Some(value).filter(|&value| value != source), None, None] })
    }

    /// A temporary that holds neither the value nor `busy`.
    fn spare(&mut self, busy: View) -> Result<View> {
        let is_free = |place: &Option<View>| place.is_none_or(|place| place != self.value && place != busy);
        let index = self.places.iter().position(is_free).unwrap_or_default();
        match self.places[index] {
            Some(place) => Ok(place),
            None => Ok(*self.places[index].insert(self.launcher.temporary(DType::F32, self.value.dims)?)),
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
        match activation {
            Activation::None => Ok(()),
            Activation::Relu => self.step(x, |launcher, x, out| launcher.relu(x, out)),
            Activation::Gelu => self.apply(&Param::Gelu),
            Activation::GeluTanh => self.apply(&Param::GeluTanh),
            Activation::LeakyRelu => {
                self.step(x, |launcher, x, out| launcher.leaky_relu(x, LEAKY_SLOPE, out))
            }
            Activation::Sigmoid => self.step(x, |launcher, x, out| launcher.sigmoid(x, out)),
            Activation::Silu | Activation::QuickGelu => {
                if activation == Activation::QuickGelu {
                    self.scale(QUICK_GELU_FACTOR)?;
                }
                self.step(x, |launcher, gate, out| launcher.sigmoid(gate, out))?;
                self.step(x, |launcher, gate, out| launcher.multiply_elements(x, gate, out))
            }
            other => Err(Error::unsupported(format!("the Ascend backend has no activation {other}"))),
        }
    }

    /// Applies the epilogue, and rounds once.
    fn finish(mut self, epilogue: Epilogue, out: View) -> Result<()> {
        if let Some(bias) = epilogue.bias {
            let bias = self.launcher.dense(bias.into(), DType::F32)?;
            self.add_to_each(bias)?;
        }
        self.activate(epilogue.activation)?;
        self.launcher.copy(self.value, out)
    }
}
