//! One call on all ranks, and the safetensors file that holds it.

mod compare;
mod gather;
mod metadata;
mod read;
mod validate;
mod validate_quant;
mod write;

use coc_core::{ByRole, Need, NormOptions, Options, Role, Spec};
use coc_ops::{Activation, DType, Grid2d, Op, Reduction, WeightLayout};

use crate::host::CODES;
use crate::quant::{QuantOptions, QuantTensors, QuantWeight};
use crate::{HostTensor, RankGroups, Tolerance, Values};
pub use write::{NamedTensor, OutputFile};

/// A call of one of the six fused ops.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// The operation.
    pub op: Op,
    /// How every rank's weight is stored.
    pub layout: WeightLayout,
    /// How quantised weights are read.
    pub quant: QuantOptions,
    /// What follows the bias.
    pub activation: Activation,
    /// Whether a weight's outputs are gate features and then as many up features.
    pub gated: bool,
    /// Present with a norm weight.
    pub norm: Option<NormOptions>,
    /// Each rank's rows of a gather or scatter, in place of even blocks.
    pub counts: Option<Vec<usize>>,
    /// The output's dtype, if it is stated. Otherwise it is the call's.
    pub output_dtype: Option<DType>,
    /// Present for the 2D op.
    pub grid: Option<Grid2d>,
    /// Whether the expected values must be met without tolerance.
    pub exact: bool,
    /// What each rank's FLOP counter must gain.
    pub expected_flops: Option<Vec<u64>>,
    /// The tensors, by rank.
    pub ranks: Vec<RankTensors>,
}

/// One rank's part of a case.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankTensors {
    /// The operands that the call reads. A file names each `rank{r}.{role}`.
    pub operands: ByRole<Option<HostTensor>>,
    /// What goes with a quantised weight.
    pub quant: QuantTensors,
    /// What the operands that it writes must hold afterwards, where that is known.
    pub expected: ByRole<Option<Values>>,
}

/// What a file calls the expected values of `role`, after `rank{r}.`.
fn expected_name(role: Role) -> String {
    if role == Role::Output { "expected".to_owned() } else { format!("expected_{role}") }
}

impl RankTensors {
    /// An input and a weight, with no expected values.
    pub fn new(input: HostTensor, weight: HostTensor) -> Self {
        Self::default().with(Role::Input, input).with(Role::Weight, weight)
    }

    /// Sets or removes the operand in `role`.
    pub fn with(mut self, role: Role, tensor: impl Into<Option<HostTensor>>) -> Self {
        self.operands[role] = tensor.into();
        self
    }

    /// An operand that the case is known to have.
    pub fn operand(&self, role: Role) -> &HostTensor {
        self.operands[role].as_ref().expect("a valid case has its op's operands")
    }

    /// Its input.
    pub fn input(&self) -> &HostTensor {
        self.operand(Role::Input)
    }

    /// Its weight.
    pub fn weight(&self) -> &HostTensor {
        self.operand(Role::Weight)
    }

    /// K and N, if the weight is read with `layout`.
    fn k_and_n(&self, layout: WeightLayout) -> (usize, usize) {
        let (rows, cols) = self.weight().extents();
        if layout == WeightLayout::Kn { (rows, cols) } else { (cols, rows) }
    }
}

impl Case {
    /// A case with no other argument, and no expected values.
    pub fn new(op: Op, layout: WeightLayout, ranks: Vec<RankTensors>) -> Self {
        let (quant, activation, gated, norm, counts, output_dtype, grid, exact, expected_flops) =
            Default::default();
        Self {
            op,
            layout,
            quant,
            activation,
            gated,
            norm,
            counts,
            output_dtype,
            grid,
            exact,
            expected_flops,
            ranks,
        }
    }

    /// Whether its weights are codes.
    pub fn is_quantised(&self) -> bool {
        CODES.contains(&self.ranks[0].weight().dtype())
    }

    /// The rank's weight, if it is quantised.
    pub fn quant_weight(&self, rank: usize) -> Option<QuantWeight<'_>> {
        let (own, layout, options) = (&self.ranks[rank], self.layout, self.quant);
        self.is_quantised().then(|| QuantWeight { codes: own.weight(), layout, options, tensors: &own.quant })
    }

    /// The dtype of a float weight, or else of the input. Every other operand has it, or is f32.
    pub fn dtype(&self) -> DType {
        self.ranks[0].operand(if self.is_quantised() { Role::Input } else { Role::Weight }).dtype()
    }

    /// The dtype of the operand in `role`. The gathered output has the input's.
    pub fn dtype_of(&self, role: Role) -> DType {
        let given = |role: Role| self.ranks[0].operands[role].as_ref().map(HostTensor::dtype);
        let of_input = role == Role::Gathered;
        let stated = if role == Role::Output {
            self.output_dtype
        } else {
            given(if of_input { Role::Input } else { role })
        };
        stated.unwrap_or(self.dtype())
    }

    /// The narrowest float that the call rounds to, which sets its tolerance.
    pub fn narrowest(&self) -> DType {
        Tolerance::narrowest(self.dtype(), self.has(Role::Residual), |role| self.dtype_of(role))
    }

    /// What the library promises for it, before the scale is known.
    pub fn tolerance(&self, reduction: Reduction) -> Tolerance {
        match self.is_quantised() {
            true => Tolerance::quantised(self.dtype()),
            false => Tolerance::promised(self.narrowest(), reduction, 0.0),
        }
    }

    pub(crate) fn groups(&self, rank: usize) -> RankGroups {
        RankGroups::new(self.op, self.grid, self.ranks.len(), rank).with_counts(self.counts.as_deref())
    }

    /// The M, K and N of the rank's product.
    pub fn extents(&self, rank: usize) -> (usize, usize, usize) {
        let m =
            self.groups(rank).gathering.iter().map(|&member| self.ranks[member].input().extents().0).sum();
        let (k, n) = self.ranks[rank].k_and_n(self.layout);
        (m, k, n)
    }

    /// The rows and columns of the rank's output.
    pub fn output_extents(&self, rank: usize) -> (usize, usize) {
        let (m, _, n) = self.extents(rank);
        (self.groups(rank).output_rows(m).len(), if self.gated { n / 2 } else { n })
    }

    /// The call's arguments that are not tensors. Weights of different shapes mark it as uneven.
    pub fn options(&self) -> Options {
        let weight = |rank: &RankTensors| rank.weight().extents();
        let uneven = self.ranks.iter().any(|rank| weight(rank) != weight(&self.ranks[0]));
        let Self { layout, activation, gated, norm, grid, .. } = *self;
        Options {
            packing: None,
            in_panels: false,
            layout,
            activation,
            gated,
            norm,
            uneven,
            grid,
            partial: None,
            divided_dim: 0,
        }
    }

    /// Whether the call has an operand in `role`, read or written.
    pub fn has(&self, role: Role) -> bool {
        role.need(self.op) == Need::Always || self.ranks[0].operands[role].is_some()
    }

    /// What the rank's operand in `role` must be, where the call has one.
    pub fn spec(&self, rank: usize, role: Role) -> Spec {
        let ((m, k, n), (rows, cols)) = (self.extents(rank), self.output_extents(rank));
        let (own, result) = (&self.ranks[rank], (rows, cols));
        let [input, weight, bias, norm_weight] =
            [own.input().extents(), own.weight().extents(), (1, n), (1, cols)];
        let shapes = ByRole([input, weight, bias, norm_weight, result, result, (m, k)]);
        Spec { dtype: self.dtype_of(role), shape: shapes[role] }
    }
}
