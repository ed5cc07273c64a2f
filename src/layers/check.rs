//! Checks that a layer makes before any data moves.

use std::fmt::Display;

use coc_core::{Epilogue, Options, Role, require};

use crate::{Context, DType, Error, Linear, Result, TensorView};

/// The context and the dtype that all operands of a call must share.
#[derive(Clone, Copy)]
pub(super) struct Expect<'c> {
    pub ctx: &'c Context,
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

    pub fn operand(self, name: impl Display, view: TensorView, expected: [usize; 2]) -> Result<()> {
        let (own, device) = (view.device(), self.ctx.device());
        require!(own == device, "{name} is on {own}, but the context is on {device}")?;
        check_dtype(&name, view.dtype(), self.dtype)?;
        check_shape(&name, &shape(view), &expected)
    }

    /// As `operand`, for a result that may also be f32.
    pub fn result(self, name: impl Display, view: TensorView, expected: [usize; 2]) -> Result<()> {
        let dtype = if view.dtype() == DType::F32 { DType::F32 } else { self.dtype };
        Self { dtype, ..self }.operand(name, view, expected)
    }

    /// As `linear`, for a backward pass, which needs the weight as floats.
    pub fn float_linear(self, name: impl Display, linear: &Linear, k: usize) -> Result<()> {
        if is_quantised(linear) {
            return Err(Error::unsupported(format!("the quantised weight of {name} has no backward pass")));
        }
        self.linear(name, linear, k)
    }

    /// Checks that `linear` takes `k` features, and that the layers and the backend can compute it. Only the
    /// context's ops can multiply a quantised weight.
    ///
    /// Every layer calls this before it takes a linear apart, so none drops a part in silence: an unknown
    /// operand is refused, and a new option does not compile until it is handled here.
    pub fn linear(self, name: impl Display, linear: &Linear, k: usize) -> Result<()> {
        let Options {
            layout,
            packing,
            in_panels: _,
            activation,
            gated,
            norm: _,
            uneven: _,
            grid: _,
            partial: _,
            divided_dim: _,
        } = linear.options();
        if gated {
            return Err(Error::unsupported(format!("the layers cannot apply the gate of {name}")));
        }
        let is_known = |role| [Role::Weight, Role::Bias].contains(&role);
        if let Some((role, _)) = linear.operands().find(|&(role, _)| !is_known(role)) {
            return Err(Error::unsupported(format!("the layers cannot apply the {role} of {name}")));
        }
        let (weight, bias) = (linear.weight(), epilogue_of(linear).bias);
        let (dtype, stored) = match packing {
            Some(_) => (weight.dtype(), [linear.n(), linear.k()]),
            None => (self.dtype, shape(weight)),
        };
        Self { dtype, ..self }.operand(format_args!("the weight of {name}"), weight, shape(weight))?;
        require!(
            linear.k() == k,
            "the {layout} weight {stored:?} of {name} takes {} features, but its input has {k}",
            linear.k()
        )?;
        bias.map_or(Ok(()), |bias| self.operand(format_args!("the bias of {name}"), bias, [1, linear.n()]))?;
        if packing.is_some() { Ok(()) } else { self.ctx.check_gemm(self.dtype, activation) }
    }
}

pub(super) fn is_quantised(linear: &Linear) -> bool {
    linear.options().packing.is_some()
}

pub(super) fn check_dtype(name: impl Display, own: DType, expected: DType) -> Result<()> {
    require!(own == expected, "{name} is {own}, but must be {expected}")
}

pub(super) fn check_shape(name: impl Display, own: &[usize], expected: &[usize]) -> Result<()> {
    require!(own == expected, "{name} is {own:?}, but must be {expected:?}")
}

pub(super) fn check_count(linears: usize, what: &str, count: usize) -> Result<()> {
    require!(linears == count, "there are {linears} linears, but {count} {what}")
}

pub(super) fn shape(view: TensorView) -> [usize; 2] {
    [view.rows(), view.cols()]
}

pub(super) fn parameters<'a>(linear: &Linear<'a>) -> impl Iterator<Item = TensorView<'a>> + Clone + use<'a> {
    linear.operands().map(|(_, view)| view)
}

/// What follows the GEMM of a linear that [`Expect::linear`] accepts.
pub(super) fn epilogue_of<'a>(linear: &Linear<'a>) -> Epilogue<TensorView<'a>> {
    let bias = linear.operands().find_map(|(role, view)| (role == Role::Bias).then_some(view));
    Epilogue { bias, activation: linear.options().activation, gated: false }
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
            require!(apart, "an output ({output:?}) overlaps another operand ({other:?})")?;
        }
    }
    Ok(())
}
