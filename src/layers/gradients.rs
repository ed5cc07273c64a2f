//! The gradients of a linear's parameters.

use std::fmt::Display;

use coc_core::require;

use super::check::{Expect, shape};
use super::kernels::{GemmInputs, LocalKernels, reshaped_mut};
use crate::context::{Extents, Pieces};
use crate::{Activation, Context, DType, Linear, Result, Tensor, TensorView, TensorViewMut, WeightLayout};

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

    pub(super) fn is_empty(&self) -> bool {
        self.weight.is_none() && self.bias.is_none()
    }

    pub(super) fn views(&self) -> impl Iterator<Item = TensorView<'_>> + Clone {
        [self.weight.as_ref(), self.bias.as_ref()].into_iter().flatten().map(TensorViewMut::view)
    }

    /// Reshapes gradients that were given as `[.., heads, head_dim]` to the matrices of `linear`'s parameters.
    pub(super) fn flattened(&mut self, linear: &Linear, head_dim: Option<usize>) -> Result<Gradients<'_>> {
        let flatten = |gradient, [rows, cols]: [usize; 2]| {
            let given = TensorViewMut::view(&gradient);
            let fits = given.matrix().is_packed() && given.rows() * given.cols() == rows * cols;
            if fits && Some(given.cols()) == head_dim && cols.is_multiple_of(given.cols()) {
                return reshaped_mut(gradient, rows, cols);
            }
            Ok(gradient)
        };
        let weight = self.weight.as_mut().map(|it| flatten(it.reborrow(), shape(linear.weight())));
        let bias = self.bias.as_mut().map(|it| flatten(it.reborrow(), [1, linear.n()]));
        Ok(Gradients { weight: weight.transpose()?, bias: bias.transpose()? })
    }

    pub(super) fn check(&self, expect: Expect, name: impl Display, linear: &Linear) -> Result<()> {
        let (weight, activation) = (linear.weight(), linear.options().activation);
        require!(
            activation == Activation::None,
            "{name} has the activation {activation}, but a backward pass needs the gradient of the \
                 values before it: pass that, and the linear without the activation"
        )?;
        let check = |of, view, shape| expect.result(format_args!("the {of} gradient of {name}"), view, shape);
        self.weight.as_ref().map_or(Ok(()), |gradient| check("weight", gradient.view(), shape(weight)))?;
        self.bias.as_ref().map_or(Ok(()), |bias| check("bias", bias.view(), [1, linear.n()]))
    }

    /// The scratch that `add` takes for `rows` rows: f32 sums for the weight and the bias, if the rows may
    /// come `in_chunks`, and a factor for each row of the bias's sum.
    pub(super) fn scratch(&self, dtype: DType, rows: usize, in_chunks: bool) -> [Extents; 3] {
        let sum = |gradient: Option<&TensorViewMut>| match gradient.map(TensorViewMut::view) {
            Some(view) if in_chunks && view.dtype() != DType::F32 => (DType::F32, view.rows(), view.cols()),
            _ => (DType::F32, 0, 0),
        };
        [sum(self.weight.as_ref()), sum(self.bias.as_ref()), (dtype, usize::from(self.bias.is_some()), rows)]
    }

    /// Adds the gradients for a chunk of rows. The last chunk rounds the sums into the gradients.
    pub(super) fn add(
        &mut self,
        kernels: &mut LocalKernels,
        scratch: &mut Pieces,
        input: TensorView,
        grad_output: TensorView,
        linear: &Linear,
        position: ChunkPosition,
    ) -> Result<()> {
        let tensors = self.scratch(input.dtype(), position.all_rows, !(position.first && position.last));
        let [weight_sum, bias_sum, halves] = tensors.map(|tensor| scratch.take(tensor));
        if let Some(weight) = &mut self.weight {
            let gemm = GemmInputs::of_weight_gradient(input, grad_output, linear);
            accumulate(kernels, gemm, weight_sum?, weight.reborrow(), position)?;
        }
        let Some(bias) = &mut self.bias else { return Ok(()) };
        // The bias's gradient is the sum of the rows: a GEMM with a row of ones. No kernel fills with a
        // value, so the row holds sigmoid(0) = 0.5, and the GEMM doubles it.
        let mut halves = halves?.slice_cols(0..input.rows())?;
        kernels.fill(Activation::Sigmoid, halves.reborrow())?;
        let gemm = GemmInputs { scale: 2.0, ..GemmInputs::new(halves.view(), grad_output) };
        accumulate(kernels, gemm, bias_sum?, bias.reborrow(), position)
    }
}

/// Adds the result of `gemm` to `gradient`, by way of the f32 `sum` unless that is empty.
fn accumulate(
    kernels: &mut LocalKernels,
    gemm: GemmInputs,
    mut sum: TensorViewMut,
    gradient: TensorViewMut,
    position: ChunkPosition,
) -> Result<()> {
    let gemm = GemmInputs { accumulate: !position.first, ..gemm };
    if shape(sum.view()) != shape(gradient.view()) {
        return kernels.gemm(gemm, gradient);
    }
    kernels.gemm(gemm, sum.reborrow())?;
    if position.last { kernels.copy(sum.view(), gradient) } else { Ok(()) }
}

/// Where a chunk of rows comes among those of one gather.
#[derive(Clone, Copy)]
pub(super) struct ChunkPosition {
    pub first: bool,
    pub last: bool,
    pub all_rows: usize,
}

impl ChunkPosition {
    pub fn only(all_rows: usize) -> Self {
        Self { first: true, last: true, all_rows }
    }
}

/// The linears that take the gradients of some linears' outputs to those of their inputs.
pub(super) struct Transposed<'a> {
    forward: &'a [Linear<'a>],
    /// Panels can be multiplied only forwards. These are plain copies of such weights, with their indices.
    copies: Vec<(usize, Tensor)>,
}

impl<'a> Transposed<'a> {
    pub fn all(ctx: &Context, forward: &'a [Linear<'a>]) -> Result<Self> {
        let mut copies = Vec::new();
        for (index, linear) in forward.iter().enumerate() {
            copies.extend(ctx.out_of_panels(linear.weight(), linear.options())?.map(|copy| (index, copy)));
        }
        Ok(Self { forward, copies })
    }

    pub fn one(ctx: &Context, forward: &'a Linear<'a>) -> Result<Self> {
        Self::all(ctx, std::slice::from_ref(forward))
    }

    pub fn linear(&self, index: usize) -> Linear<'_> {
        let (forward, copy) = (&self.forward[index], self.copies.iter().find(|(own, _)| *own == index));
        let weight = copy.map_or(forward.weight(), |(_, copy)| copy.view());
        if forward.options().layout == WeightLayout::Nk { Linear::kn(weight) } else { Linear::nk(weight) }
    }
}
