//! Checks that a layer makes before any data moves.

use std::fmt::{Arguments, Display};

use crate::{Context, DType, Error, Linear, Result, TensorView};

/// The context and the dtype that all operands of a call must share.
#[derive(Clone, Copy)]
pub(super) struct Expect<'c> {
    ctx: &'c Context,
    dtype: DType,
}

impl<'c> Expect<'c> {
    /// Checks the call's `first` operand, which sets the dtype. The layers compute only on floats.
    pub fn like(ctx: &'c Context, name: &str, first: TensorView) -> Result<Self> {
        let expect = Self { ctx, dtype: first.dtype() };
        first.dtype().float()?;
        expect.operand(name, first, shape(first))?;
        Ok(expect)
    }

    /// The same, but `view` may also be f32.
    pub fn or_f32(self, view: TensorView) -> Self {
        if view.dtype() == DType::F32 { Self { dtype: DType::F32, ..self } } else { self }
    }

    pub fn operand(self, name: impl Display, view: TensorView, expected: [usize; 2]) -> Result<()> {
        let (own, device) = (view.device(), self.ctx.device());
        require(own == device, format_args!("{name} is on {own}, but the context is on {device}"))?;
        check_dtype(&name, view.dtype(), self.dtype)?;
        check_shape(&name, &shape(view), &expected)
    }

    /// Checks that `linear` takes `k` features, and that the backend can compute it.
    pub fn linear(self, name: impl Display, linear: &Linear, k: usize) -> Result<()> {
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
        self.ctx.check_products(self.dtype, activation)
    }
}

/// Refuses the call with `fault` unless `holds`.
#[inline]
pub(super) fn require(holds: bool, fault: Arguments) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(fault.to_string())) }
}

pub(super) fn check_dtype(name: impl Display, own: DType, expected: DType) -> Result<()> {
    require(own == expected, format_args!("{name} is {own}, but must be {expected}"))
}

pub(super) fn check_shape(name: impl Display, own: &[usize], expected: &[usize]) -> Result<()> {
    require(own == expected, format_args!("{name} is {own:?}, but must be {expected:?}"))
}

pub(super) fn check_count(linears: usize, what: &str, count: usize) -> Result<()> {
    require(linears == count, format_args!("there are {linears} linears, but {count} {what}"))
}

pub(super) fn shape(view: TensorView) -> [usize; 2] {
    [view.rows(), view.cols()]
}

/// The weight and the bias.
pub(super) fn parameters<'a>(linear: &Linear<'a>) -> impl Iterator<Item = TensorView<'a>> + Clone + use<'a> {
    let (weight, _, bias, _) = linear.parts();
    [Some(weight), bias].into_iter().flatten()
}

/// Checks that no output overlaps another operand. Only views made from raw pointers can.
pub(super) fn check_disjoint<'a>(
    written: impl IntoIterator<Item = TensorView<'a>, IntoIter: Clone>,
    read: impl Iterator<Item = TensorView<'a>> + Clone,
) -> Result<()> {
    let mut written = written.into_iter();
    while let Some(output) = written.next() {
        for other in written.clone().chain(read.clone()) {
            let apart = !other.matrix().overlaps(&output.matrix());
            require(apart, format_args!("an output ({output:?}) overlaps another operand ({other:?})"))?;
        }
    }
    Ok(())
}
