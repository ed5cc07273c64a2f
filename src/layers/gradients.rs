//! The gradients of a linear's parameters.

use std::fmt::Display;

use super::check::{Expect, shape};
use super::kernels::{Kernels, Product, reshaped_mut};
use crate::context::{Extents, Pieces};
use crate::{Activation, DType, Error, Linear, Result, TensorView, TensorViewMut, WeightLayout};

/// Where a backward pass writes the gradients of one [`Linear`]'s parameters.
///
/// Each has its parameter's shape and layout, and its dtype or f32. It is summed in f32, rounded once,
/// and replaces what was there.
#[derive(Debug)]
pub struct Gradients<'a> {
    weight: Option<TensorViewMut<'a>>,
    bias: Option<TensorViewMut<'a>>,
}

impl<'a> Gradients<'a> {
    /// Asks for the weight's gradient.
    pub fn new(weight: impl Into<TensorViewMut<'a>>) -> Self {
        Self { weight: Some(weight.into()), bias: None }
    }

    /// Asks for nothing, as for a frozen linear. Not part of the stable interface.
    #[doc(hidden)]
    pub fn none() -> Self {
        Self { weight: None, bias: None }
    }

    /// Asks for the bias's too.
    #[must_use]
    pub fn bias(self, bias: impl Into<TensorViewMut<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    pub(super) fn views(&self) -> impl Iterator<Item = TensorView<'_>> + Clone {
        [self.weight.as_ref(), self.bias.as_ref()].into_iter().flatten().map(TensorViewMut::view)
    }

    /// With the rows and columns of `linear`'s parameters, where they were given as `[.., heads, head_dim]`.
    pub(super) fn flattened(&mut self, linear: &Linear, head_dim: Option<usize>) -> Result<Gradients<'_>> {
        let flatten = |gradient, [rows, cols]: [usize; 2]| {
            let given = TensorViewMut::view(&gradient);
            let fits = given.matrix().is_packed() && given.rows() * given.cols() == rows * cols;
            if fits && Some(given.cols()) == head_dim && cols.is_multiple_of(given.cols()) {
                return reshaped_mut(gradient, rows, cols);
            }
            Ok(gradient)
        };
        Ok(Gradients {
            weight: self
                .weight
                .as_mut()
                .map(|it| flatten(it.reborrow(), shape(linear.parts().0)))
                .transpose()?,
            bias: self.bias.as_mut().map(|bias| flatten(bias.reborrow(), [1, linear.n()])).transpose()?,
        })
    }

    pub(super) fn check(&self, expect: Expect, name: impl Display, linear: &Linear) -> Result<()> {
        let (weight, _, _, activation) = linear.parts();
        if activation != Activation::None {
            return Err(Error::invalid(format!(
                "{name} has the activation {activation}, but a backward pass needs the gradient of the \
                 values before it: pass that, and the linear without the activation"
            )));
        }
        let check = |what, view, shape| {
            expect.or_f32(view).operand(format_args!("the {what} gradient of {name}"), view, shape)
        };
        self.weight.as_ref().map_or(Ok(()), |gradient| check("weight", gradient.view(), shape(weight)))?;
        self.bias.as_ref().map_or(Ok(()), |bias| check("bias", bias.view(), [1, linear.n()]))
    }

    /// The scratch that `add` takes for `rows` rows: f32 sums for the weight and the bias, if the rows may
    /// come `in_pieces`, and a factor for each row of the bias's sum.
    pub(super) fn scratch(&self, dtype: DType, rows: usize, in_pieces: bool) -> [Extents; 3] {
        let sum = |gradient: Option<&TensorViewMut>| match gradient.map(TensorViewMut::view) {
            Some(view) if in_pieces && view.dtype() != DType::F32 => (DType::F32, view.rows(), view.cols()),
            _ => (DType::F32, 0, 0),
        };
        [sum(self.weight.as_ref()), sum(self.bias.as_ref()), (dtype, usize::from(self.bias.is_some()), rows)]
    }

    /// Adds a piece of the rows. The last piece rounds the sums into the gradients.
    pub(super) fn add(
        &mut self,
        kernels: &mut Kernels,
        scratch: &mut Pieces,
        Rows { input, grad_output }: Rows,
        linear: &Linear,
        turn: Turn,
    ) -> Result<()> {
        let tensors = self.scratch(input.dtype(), turn.all_rows, !(turn.first && turn.last));
        let [weight_sum, bias_sum, halves] = tensors.map(|tensor| scratch.take(tensor));
        if let Some(weight) = &mut self.weight {
            let product = Product::of_weight_gradient(input, grad_output, linear);
            accumulate(kernels, product, weight_sum?, weight.reborrow(), turn)?;
        }
        let Some(bias) = &mut self.bias else { return Ok(()) };
        // The sum of the rows, as one product. No kernel writes ones, but the sigmoid of 0 is a half.
        let mut halves = halves?.slice_cols(0..input.rows())?;
        kernels.fill(Activation::Sigmoid, halves.reborrow())?;
        let product = Product { scale: 2.0, ..Product::new(halves.view(), grad_output) };
        accumulate(kernels, product, bias_sum?, bias.reborrow(), turn)
    }
}

/// Adds `product` to `gradient`, by way of the f32 `sum` unless that is empty.
fn accumulate(
    kernels: &mut Kernels,
    product: Product,
    mut sum: TensorViewMut,
    gradient: TensorViewMut,
    turn: Turn,
) -> Result<()> {
    let product = Product { accumulate: !turn.first, ..product };
    if shape(sum.view()) != shape(gradient.view()) {
        return kernels.multiply(product, gradient);
    }
    kernels.multiply(product, sum.reborrow())?;
    if turn.last { kernels.copy(sum.view(), gradient) } else { Ok(()) }
}

/// Some rows of a linear's input, and the gradient of its output for the same rows.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub input: TensorView<'a>,
    pub grad_output: TensorView<'a>,
}

/// Where a piece comes among those of one gather.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub first: bool,
    pub last: bool,
    pub all_rows: usize,
}

impl Turn {
    pub fn only(all_rows: usize) -> Self {
        Self { first: true, last: true, all_rows }
    }
}

/// The linear that takes the gradient of `linear`'s output to that of its input.
pub(super) fn transposed<'a>(linear: &Linear<'a>) -> Linear<'a> {
    let (weight, layout, ..) = linear.parts();
    if layout == WeightLayout::Nk { Linear::kn(weight) } else { Linear::nk(weight) }
}
