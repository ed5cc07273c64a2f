//! One call on all ranks, and the safetensors file that holds it.

mod gather;
mod read;
mod validate;
mod write;

use coc_core::{ByRole, Need, Options, Problem, RankInfo, Role};
use coc_ops::{Activation, DType, Device, Grid2d, Linear, Op, Reduction, Result, WeightLayout};

use crate::{HostTensor, RankGroups, Values};
pub use write::{NamedTensor, OutputFile};

/// A call of one of the six fused ops.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    /// The operation.
    pub op: Op,
    /// How every rank's weight is stored.
    pub layout: WeightLayout,
    /// What follows the bias.
    pub activation: Activation,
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
    /// A case with no activation, grid or expected values.
    pub fn new(op: Op, layout: WeightLayout, ranks: Vec<RankTensors>) -> Self {
        let activation = Activation::None;
        Self { op, layout, activation, grid: None, exact: false, expected_flops: None, ranks }
    }

    /// The dtype of all operands.
    pub fn dtype(&self) -> DType {
        self.ranks[0].input().dtype()
    }

    pub(crate) fn groups(&self, rank: usize) -> RankGroups {
        RankGroups::new(self.op, self.grid, self.ranks.len(), rank)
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
        (self.groups(rank).output_rows(m).len(), n)
    }

    /// The call's arguments that are not tensors. Weights of different shapes mark it as uneven.
    pub fn options(&self) -> Options {
        let weight = |rank: &RankTensors| rank.weight().extents();
        let uneven = self.ranks.iter().any(|rank| weight(rank) != weight(&self.ranks[0]));
        Options { layout: self.layout, activation: self.activation, uneven, grid: self.grid, ..Options::NONE }
    }

    /// Whether the call has an operand in `role`, read or written.
    pub fn has(&self, role: Role) -> bool {
        role.need(self.op) == Need::Always || self.ranks[0].operands[role].is_some()
    }

    /// The rank's call as the library sees it, for the shapes and dtypes of its operands.
    pub fn problem(&self, rank: usize) -> Result<Problem> {
        let place =
            RankInfo { rank, size: self.ranks.len(), device: Device::Cpu, reduction: Reduction::Exact };
        let linear = Linear::new(self.ranks[rank].weight().view()?, self.layout);
        // M is set afterwards, so that a case which is only too large to run can still be read.
        Ok(Problem::of_outline(place, &linear.outline(self.op, 0, self.grid))?
            .with_rows(self.extents(rank).0))
    }
}
