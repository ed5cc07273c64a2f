//! Steps in f32, for what must be rounded only once.

use atb_sys::Param;
use coc_core::{Activation, ActivationFn, DType, Epilogue, Norm, Result};

use crate::launcher::Launcher;
use crate::view::View;

const LEAKY_SLOPE: f32 = 0.01;
const QUICK_GELU_FACTOR: f32 = 1.702;

/// A dense f32 value on its way through operators, none of which may write what it reads.
pub struct F32Value<'l, 'a, 'q> {
    pub launcher: &'l mut Launcher<'a, 'q>,
    pub value: View,
    /// Three temporaries are enough, since no step has more than two inputs and one output.
    buffers: [Option<View>; 3],
}

impl<'l, 'a, 'q> F32Value<'l, 'a, 'q> {
    pub fn of(launcher: &'l mut Launcher<'a, 'q>, source: View) -> Result<Self> {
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

    pub fn apply(&mut self, param: &Param) -> Result<()> {
        self.step(self.value, |launcher, x, out| launcher.atb(param, &[x], &[out]))
    }

    pub fn scale(&mut self, factor: f32) -> Result<()> {
        self.step(self.value, |launcher, x, out| launcher.scale(x, factor, out))
    }

    /// Multiplies by f32 factors, whose extents of 1 are stretched.
    pub fn multiply(&mut self, factors: View) -> Result<()> {
        self.step(factors, |launcher, x, out| launcher.multiply_elements(x, factors, out))
    }

    /// Adds a term of the value's shape.
    pub fn add(&mut self, term: View) -> Result<()> {
        let dense = if term.is_dense() && term.dtype == DType::F32 { term } else { self.spare(self.value)? };
        self.launcher.copy(term, dense)?;
        self.step(dense, |launcher, x, out| launcher.atb(&Param::Add, &[x, dense], &[out]))
    }

    /// Adds a dense f32 term to each run of as many elements.
    pub fn add_to_each(&mut self, term: View) -> Result<()> {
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

    /// Halves the columns.
    fn gate(&mut self, activation: Activation) -> Result<()> {
        let (whole, [gate, up]) = (self.value, self.value.halves());
        self.value = self.launcher.temporary(DType::F32, gate.dims)?;
        self.buffers = [Some(self.value), None, None];
        if activation == Activation::Silu && self.launcher.npu.has_norm_and_swiglu() {
            return self.launcher.swiglu(whole, self.value);
        }
        self.launcher.copy(gate, self.value)?;
        self.activate(activation)?;
        self.multiply(up)
    }

    pub fn apply_epilogue(&mut self, Epilogue { bias, activation, gated }: Epilogue) -> Result<()> {
        if let Some(bias) = bias {
            let bias = self.launcher.dense(bias.into(), DType::F32)?;
            self.add_to_each(bias)?;
        }
        if gated { self.gate(activation) } else { self.activate(activation) }
    }

    /// Replaces the value by that of `source`, which has its shape.
    pub fn load(&mut self, source: View) -> Result<()> {
        self.step(self.value, |launcher, _, out| launcher.copy(source, out))
    }

    /// The norm's weight plus its offset.
    fn gain(&mut self, Norm { weight, eps: _, offset }: Norm) -> Result<View> {
        let mut weight = F32Value::of(self.launcher, weight.into())?;
        if offset != 0.0 {
            weight.step(weight.value, |launcher, x, out| launcher.add_scalar(x, offset, out))?;
        }
        Ok(weight.value)
    }

    pub fn norm(&mut self, norm: Norm) -> Result<()> {
        let gain = self.gain(norm)?;
        self.step(gain, |launcher, x, out| launcher.norm(x, gain, norm.eps, out))
    }

    /// Adds the value to an f32 `residual`, and replaces it by the norm of that total.
    pub fn add_and_norm(&mut self, residual: View, norm: Norm) -> Result<()> {
        // The operator overwrites the value, which may still be the caller's input.
        if !self.buffers.contains(&Some(self.value)) {
            self.load(self.value)?;
        }
        let (gain, total) = (self.gain(norm)?, self.launcher.dense(residual, DType::F32)?);
        self.launcher.add_and_norm_in_place([self.value, total], gain, norm.eps)?;
        self.launcher.copy(total, residual)
    }

    /// Rounds the value to `out`'s dtype.
    pub fn store(&mut self, out: View) -> Result<()> {
        self.launcher.copy(self.value, out)
    }

    /// Applies the epilogue, and rounds once.
    pub fn finish(mut self, epilogue: Epilogue, out: View) -> Result<()> {
        self.apply_epilogue(epilogue)?;
        self.store(out)
    }
}
