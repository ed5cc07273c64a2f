//! Checks that a layer makes before any data moves.

use std::fmt::Display;

use crate::{Context, DType, Device, Error, Linear, Result, TensorView};

/// What all operands of a call must share.
#[derive(Clone, Copy)]
pub(super) struct Expect {
    pub device: Device,
    pub dtype: DType,
}

impl Expect {
    pub fn like(ctx: &Context, first: TensorView) -> Self {
        Self { device: ctx.device(), dtype: first.dtype() }
    }

    /// The same, but `view` may also be f32.
    pub fn or_f32(self, view: TensorView) -> Self {
        if view.dtype() == DType::F32 { Self { dtype: DType::F32, ..self } } else { self }
    }

    pub fn operand(self, name: impl Display, view: TensorView, [rows, cols]: [usize; 2]) -> Result<()> {
        let fault = if view.device() != self.device {
            format!("is on {}, but the context is on {}", view.device(), self.device)
        } else if view.dtype() != self.dtype {
            format!("is {}, but must be {}", view.dtype(), self.dtype)
        } else if shape(view) != [rows, cols] {
            format!("is {:?}, but must be [{rows}, {cols}]", shape(view))
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("{name} {fault}")))
    }

    /// A linear that takes `k` features, and that the backend can compute.
    pub fn linear(self, ctx: &Context, name: impl Display, linear: &Linear, k: usize) -> Result<()> {
        let (weight, layout, bias, activation) = linear.parts();
        self.operand(format_args!("the weight of {name}"), weight, shape(weight))?;
        if linear.k() != k {
            return Err(Error::invalid(format!(
                "the {layout} weight {:?} of {name} takes {} features, but its input has {k}",
                shape(weight),
                linear.k()
            )));
        }
        bias.map_or(Ok(()), |bias| self.operand(format_args!("the bias of {name}"), bias, [1, linear.n()]))?;
        ctx.check_products(self.dtype, activation)
    }
}

pub(super) fn shape(view: TensorView) -> [usize; 2] {
    [view.rows(), view.cols()]
}

/// The weight and the bias.
pub(super) fn parameters<'a>(linear: &Linear<'a>) -> impl Iterator<Item = TensorView<'a>> + Clone + use<'a> {
    let (weight, _, bias, _) = linear.parts();
    [Some(weight), bias].into_iter().flatten()
}

/// Borrowing rules this out, except between views of the engine's own memory.
pub(super) fn check_disjoint<'a>(
    mut written: impl Iterator<Item = TensorView<'a>> + Clone,
    read: impl Iterator<Item = TensorView<'a>> + Clone,
) -> Result<()> {
    while let Some(output) = written.next() {
        let mut others = written.clone().chain(read.clone());
        if let Some(other) = others.find(|other| other.matrix().overlaps(&output.matrix())) {
            return Err(Error::invalid(format!(
                "an output ({output:?}) overlaps another operand ({other:?})"
            )));
        }
    }
    Ok(())
}
