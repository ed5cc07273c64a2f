//! A call as a value. Every front door makes one, `Problem::new` checks it, and a plan runs on its addresses.

use std::fmt;
use std::ops::Range;

use crate::quant::{Packing, Panels};
use crate::{
    Activation, ByRole, DType, Grid2d, Matrix, Op, Owner, Primitives, Result, Role, TensorView,
    TensorViewMut, require, row_block,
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

/// A call's arguments that are not tensors. All are part of the plan cache's key. Ranks compare all, and of a
/// packing what [`Problem::shared_format`](crate::Problem::shared_format) gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// How the weight is stored.
    pub layout: WeightLayout,
    /// Present if the weight is quantised. Its operand is then one row of the backend's bytes, and `layout` is `Nk`.
    pub packing: Option<Packing>,
    /// Whether a float weight's elements lie as [`Panels`] says. Its operand keeps the shape of `layout`. Only the CPU
    /// has such weights, and ranks may differ in this.
    pub in_panels: bool,
    /// Applied after the bias.
    pub activation: Activation,
    /// Whether the weight's outputs are gate features and then as many up features.
    pub gated: bool,
    /// Present with a norm weight.
    pub norm: Option<NormOptions>,
    /// Whether K may differ between the ranks of a sum, and N between the ranks of a gather.
    pub uneven: bool,
    /// Present for the 2D op.
    pub grid: Option<Grid2d>,
    /// The dtype in which the caller's kernel writes partials.
    pub partial: Option<DType>,
    /// The dimension of the program's tensors that a front door has moved to the front. Ranks only compare it.
    pub divided_dim: u8,
}

/// The constants of an RMSNorm. They are kept as bits, which can be compared and hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NormOptions {
    eps: u32,
    offset: u32,
}

impl NormOptions {
    /// Unchecked, as all options are.
    pub fn new(eps: f32, offset: f32) -> Self {
        // Adding 0 turns -0 into 0, so that equal values have equal bits.
        Self { eps: (eps + 0.0).to_bits(), offset: (offset + 0.0).to_bits() }
    }

    /// What is added to the mean square.
    pub fn eps(self) -> f32 {
        f32::from_bits(self.eps)
    }

    /// What is added to the weight.
    pub fn offset(self) -> f32 {
        f32::from_bits(self.offset)
    }
}

impl fmt::Debug for NormOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "norm_eps {:?}, norm_offset {:?}", self.eps(), self.offset())
    }
}

impl Options {
    /// Those of a plain collective.
    pub const NONE: Self = Self {
        layout: WeightLayout::Nk,
        packing: None,
        in_panels: false,
        activation: Activation::None,
        gated: false,
        norm: None,
        uneven: false,
        grid: None,
        partial: None,
        divided_dim: 0,
    };

    /// The input and output features of the `weight` that these options go with.
    pub fn k_and_n(&self, weight: &TensorView) -> (usize, usize) {
        self.packing.map_or_else(|| self.layout.k_and_n(weight), |packing| packing.extents())
    }

    /// The panels of that `weight`, if it lies in panels.
    pub fn panels(&self, weight: &TensorView) -> Option<Panels> {
        Panels::new(weight.dtype(), self.layout, self.k_and_n(weight)).filter(|_| self.in_panels)
    }

    /// These options, for a weight that is stored as that of `other` is.
    #[must_use]
    pub fn with_storage_of(self, Self { layout, packing, in_panels, .. }: Self) -> Self {
        Self { layout, packing, in_panels, ..self }
    }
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
    /// N, in the reservation of an op without a weight.
    pub cols: Option<usize>,
    /// Each rank's rows of a gather or scatter, in place of even blocks. For `all_gather_columns`, its columns.
    pub counts: Option<&'a [usize]>,
    /// In a reservation, the dtypes of operands that are not at hand. An optional one counts as given.
    pub stated: ByRole<Option<DType>>,
    views: ByRole<Option<TensorView<'a>>>,
}

impl<'a> Request<'a> {
    /// A call of `op` with no operands or options yet. An all-reduce that is given no input works in place.
    pub fn new(op: Op) -> Self {
        let (stated, views) = Default::default();
        Self { op, options: Options::NONE, rows: None, cols: None, counts: None, stated, views }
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

    /// The dtype of the operand in `role`, given or stated.
    pub fn dtype(&self, role: Role) -> Option<DType> {
        self.operand(role).map(TensorView::dtype).or(self.stated[role])
    }

    /// Where a plain gather or scatter divides the elements of a flat tensor, as torch.distributed does, makes each
    /// element a row. A flat tensor is otherwise one row, which the first of `size` ranks owns.
    pub fn unflatten(&mut self, rank: usize, size: usize) -> Result<()> {
        let (whole, block) = if self.op == Op::AllGather {
            (Role::Output, Role::Input)
        } else if self.op == Op::ReduceScatter {
            (Role::Input, Role::Output)
        } else {
            return Ok(());
        };
        let (Some(whole), Some(block)) = (self.views[whole].filter(TensorView::is_flat), self.views[block])
        else {
            return Ok(());
        };
        let own_rows = match self.counts {
            Some(counts) => counts.get(rank).copied().filter(|_| total_of(counts) == Some(1)),
            None => Some(row_block(1, size, rank).len()),
        };
        let is_one_row = whole.cols() > 0 && own_rows == Some(block.rows()) && block.cols() == whole.cols();
        if is_one_row {
            return Ok(());
        }
        require!(
            self.views[Role::NormWeight].is_none(),
            "a norm needs whole rows, but the ranks divide the {} elements of a flat tensor: pass it as [rows, features]",
            whole.cols()
        )?;
        if let (Some(residual), Some(output)) = (self.views[Role::Residual], self.views[Role::Output]) {
            let [own, due] = [residual, output].map(|view| [view.rows(), view.cols()]);
            require!(own == due, "the residual is {own:?}, but must be {due:?} as the output is")?;
        }
        for role in [Role::Input, Role::Residual, Role::Output] {
            self.views[role] = self.views[role].map(TensorView::as_column);
        }
        Ok(())
    }

    /// Whether the output is also the input.
    pub(crate) fn is_in_place(&self) -> bool {
        self.op == Op::AllReduce && self.views[Role::Input].is_none()
    }

    /// Whether the output is the very tensor that holds the residual.
    pub(crate) fn has_residual_as_output(&self) -> bool {
        let residual = self.matrix(Role::Residual).filter(|residual| !residual.is_empty());
        residual.zip(self.matrix(Role::Output)).is_some_and(|(residual, output)| residual.is_same(&output))
    }

    /// Where the call reads or writes `role`. In place, the input is the output.
    pub(crate) fn matrix(&self, role: Role) -> Option<Matrix> {
        let role = if role == Role::Input && self.is_in_place() { Role::Output } else { role };
        self.operand(role).map(TensorView::matrix)
    }

    /// The addresses that a plan runs on.
    pub fn operands<'b>(&'b self, user_kernel: Option<&'b mut UserKernel<'b>>) -> Operands<'b> {
        let matrices = ByRole::from_fn(|role| self.matrix(role).unwrap_or(Matrix::EMPTY));
        let owners = ByRole::from_fn(|role| self.operand(role)?.owner());
        Operands { matrices, owners, counts: self.counts, user_kernel }
    }
}

/// The sum of `counts`, unless it overflows.
pub(crate) fn total_of(counts: &[usize]) -> Option<usize> {
    counts.iter().try_fold(0_usize, |total, &count| total.checked_add(count))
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
    /// The caller's blocks, if it chose them.
    pub counts: Option<&'a [usize]>,
    /// Present for the ops with a caller's kernel.
    pub user_kernel: Option<&'a mut UserKernel<'a>>,
}
