//! Operands on the device, laid out so that a stray read or write shows.

use coc_ops::{Context, DType, Error, Result, Tensor, TensorView, TensorViewMut};

use crate::HostTensor;

/// Fills an output before a call, so that unwritten elements show. No check expects this value, and every
/// dtype holds it.
const POISON: f32 = -12288.0;

/// An operand on the device, with `margin` extra columns on either side that a call must not use.
pub struct Staged {
    tensor: Tensor,
    cols: usize,
    margin: usize,
}

impl Staged {
    /// An input between columns of NaN.
    pub fn input(ctx: &Context, host: &HostTensor, margin: usize) -> Result<Self> {
        let (rows, cols) = host.extents();
        if margin == 0 {
            return Ok(Self { tensor: host.upload(ctx)?, cols, margin });
        }
        let mut staged = Self::filled(ctx, host.dtype(), (rows, cols), margin, f32::NAN)?;
        ctx.copy(host.view()?, staged.view_mut()?)?;
        Ok(staged)
    }

    /// A poisoned output.
    pub fn output(ctx: &Context, dtype: DType, extents: (usize, usize), margin: usize) -> Result<Self> {
        Self::filled(ctx, dtype, extents, margin, POISON)
    }

    /// An operand that the call reads and writes back, between poisoned margins.
    pub fn updated(ctx: &Context, host: &HostTensor, margin: usize) -> Result<Self> {
        let mut staged = Self::output(ctx, host.dtype(), host.extents(), margin)?;
        ctx.copy(host.view()?, staged.view_mut()?)?;
        Ok(staged)
    }

    fn filled(ctx: &Context, dtype: DType, shape: (usize, usize), margin: usize, value: f32) -> Result<Self> {
        let (rows, cols) = shape;
        let tensor = HostTensor::from_fn(dtype, (rows, cols + 2 * margin), |_, _| value).upload(ctx)?;
        Ok(Self { tensor, cols, margin })
    }

    /// Poisons an output again.
    pub fn poison(&mut self, ctx: &Context) -> Result<()> {
        let view = self.tensor.view();
        let poison = HostTensor::from_fn(view.dtype(), (view.rows(), view.cols()), |_, _| POISON);
        ctx.copy(poison.view()?, &mut self.tensor)
    }

    /// The operand without its margins.
    pub fn view(&self) -> Result<TensorView<'_>> {
        self.tensor.view().slice_cols(self.margin..self.margin + self.cols)
    }

    /// The operand without its margins, for writing.
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        self.tensor.view_mut().slice_cols(self.margin..self.margin + self.cols)
    }

    /// An output's elements. It is an error if its margins were written.
    pub fn result(&self, ctx: &Context) -> Result<HostTensor> {
        for start in [0, self.margin + self.cols] {
            let margin =
                HostTensor::download(ctx, self.tensor.view().slice_cols(start..start + self.margin)?)?;
            if margin.iter().any(|value| value != f64::from(POISON)) {
                return Err(Error::backend("the gaps between the output's rows were written"));
            }
        }
        HostTensor::download(ctx, self.view()?)
    }

    /// Whether an output still holds nothing but poison.
    pub fn is_untouched(&self, ctx: &Context) -> Result<bool> {
        Ok(self.result(ctx)?.iter().all(|value| value == f64::from(POISON)))
    }
}
