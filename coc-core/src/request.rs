//! A call as a value. Every front door makes one, `Problem::new` checks it, and a plan runs on its addresses.

use std::ops::Range;

use crate::{
    Activation, ByRole, DType, Grid2d, Matrix, Op, Owner, Primitives, Result, Role, TensorView, TensorViewMut,
};

crate::named_enum! {
    /// How a weight is stored. A square weight cannot reveal it, so it is always stated.
    pub enum WeightLayout ("weight layout") {
        /// `[K, N]`: a row for each input feature.
        Kn = "kn",
        /// `[N, K]`: a row for each output feature, as in `torch.nn.Linear`.
        Nk = "nk",
    }
}

impl WeightLayout {
    /// The input and output features of `weight`.
    pub(crate) fn k_and_n(self, weight: &TensorView) -> (usize, usize) {
        match self {
            Self::Kn => (weight.rows(), weight.cols()),
            Self::Nk => (weight.cols(), weight.rows()),
        }
    }
}

/// A call's arguments that are not tensors. All are part of the plan cache's key, and ranks compare all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// How the weight is stored.
    pub layout: WeightLayout,
    /// Applied after the bias.
    pub activation: Activation,
    /// Whether K may differ between the ranks of a sum, and N between the ranks of a gather.
    pub uneven: bool,
    /// Present for the 2D op.
    pub grid: Option<Grid2d>,
    /// The dtype in which the caller's kernel writes partials.
    pub partial: Option<DType>,
}

impl Options {
    /// Those of a plain collective.
    pub const NONE: Self = Self {
        layout: WeightLayout::Nk,
        activation: Activation::None,
        uneven: false,
        grid: None,
        partial: None,
    };
}

/// An op with its arguments, unchecked. It borrows the written operands exclusively, so it cannot be cloned.
#[derive(Debug)]
pub struct Request<'a> {
    /// What is asked for.
    pub op: Op,
    /// The arguments that are not tensors.
    pub options: Options,
    /// M, where no operand tells it: with a caller's kernel, and in a reservation.
    pub rows: Option<usize>,
    views: ByRole<Option<TensorView<'a>>>,
}

impl<'a> Request<'a> {
    /// A call of `op` with no operands or options yet. An all-reduce that is given no input works in place.
    pub fn new(op: Op) -> Self {
        Self { op, options: Options::NONE, rows: None, views: ByRole::default() }
    }

    /// Gives an operand that the call only reads.
    pub fn read(&mut self, role: Role, view: impl Into<TensorView<'a>>) -> &mut Self {
        assert!(!role.is_written(), "the {role} is written, so it needs a TensorViewMut");
        self.views[role] = Some(view.into());
        self
    }

    /// Gives an operand that the call may write.
    pub fn write(&mut self, role: Role, view: impl Into<TensorViewMut<'a>>) -> &mut Self {
        self.views[role] = Some(view.into().into_view());
        self
    }

    /// The operand in `role`, if one was given.
    pub fn operand(&self, role: Role) -> Option<&TensorView<'_>> {
        self.views[role].as_ref()
    }

    /// Whether the output is also the input.
    pub(crate) fn is_in_place(&self) -> bool {
        self.op == Op::AllReduce && self.views[Role::Input].is_none()
    }

    /// Where the call reads or writes `role`. In place, the input is the output.
    pub(crate) fn matrix(&self, role: Role) -> Option<Matrix> {
        let role = if role == Role::Input && self.is_in_place() { Role::Output } else { role };
        self.operand(role).map(TensorView::matrix)
    }

    /// The addresses that a plan runs on.
    pub fn operands<'b>(&'b self, user_kernel: Option<&'b mut UserKernel<'b>>) -> Operands<'b> {
        let matrices = ByRole::from_fn(|role| self.matrix(role).unwrap_or(Matrix::EMPTY));
        Operands { matrices, owners: ByRole::from_fn(|role| self.operand(role)?.owner()), user_kernel }
    }
}

/// The caller's kernel. It gets the device, whose main stream it must use, and some of the M rows with
/// the matrix that holds them or is to receive them.
pub type UserKernel<'a> = dyn FnMut(&mut dyn Primitives, Range<usize>, Matrix) -> Result<()> + 'a;

/// The addresses of one call.
pub struct Operands<'a> {
    /// An operand that the call lacks is empty. In place, the input is the output.
    pub matrices: ByRole<Matrix>,
    /// The allocations behind those operands that are owned tensors.
    pub owners: ByRole<Option<&'a Owner>>,
    /// Present for the ops with a caller's kernel.
    pub user_kernel: Option<&'a mut UserKernel<'a>>,
}
