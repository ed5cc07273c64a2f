//! One call on all ranks, and the safetensors file that holds it.

mod gather;
mod read;
mod write;

use coc_ops::__private::limits::MAX_EXTENT;
use coc_ops::{Activation, DType, Error, Grid2d, Op, Result, WeightLayout};

use crate::host::extents;
use crate::{HostTensor, Sharding, Values};
pub use read::MAX_FILE_BYTES;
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
#[derive(Clone, Debug, PartialEq)]
pub struct RankTensors {
    /// Its input.
    pub input: HostTensor,
    /// Its weight.
    pub weight: HostTensor,
    /// Its bias.
    pub bias: Option<HostTensor>,
    /// What its output must be.
    pub expected: Option<Values>,
    /// What v2's second output must be.
    pub expected_gathered: Option<Values>,
}

impl RankTensors {
    /// Operands with no expected values.
    pub fn new(input: HostTensor, weight: HostTensor, bias: Option<HostTensor>) -> Self {
        Self { input, weight, bias, expected: None, expected_gathered: None }
    }

    /// K and N, if the weight is read with `layout`.
    fn weight_extents(&self, layout: WeightLayout) -> (usize, usize) {
        let (rows, cols) = self.weight.extents();
        if layout == WeightLayout::Kn { (rows, cols) } else { (cols, rows) }
    }
}

impl Case {
    /// A case with no activation, grid or expected values.
    pub fn new(op: Op, layout: WeightLayout, ranks: Vec<RankTensors>) -> Self {
        Self {
            op,
            layout,
            activation: Activation::None,
            grid: None,
            exact: false,
            expected_flops: None,
            ranks,
        }
    }

    /// The dtype of all operands.
    pub fn dtype(&self) -> DType {
        self.ranks[0].input.dtype()
    }

    pub(crate) fn sharding(&self, rank: usize) -> Sharding {
        Sharding::new(self.op, self.grid, self.ranks.len(), rank)
    }

    /// The M, K and N of the rank's product.
    pub fn extents(&self, rank: usize) -> (usize, usize, usize) {
        let m =
            self.sharding(rank).gathering.iter().map(|&member| self.ranks[member].input.extents().0).sum();
        let (k, n) = self.ranks[rank].weight_extents(self.layout);
        (m, k, n)
    }

    /// The rows and columns of the rank's output.
    pub fn output_extents(&self, rank: usize) -> (usize, usize) {
        let (m, _, n) = self.extents(rank);
        (self.sharding(rank).output_rows(m).len(), n)
    }

    /// Whether the ranks' weights differ in shape.
    pub fn is_uneven(&self) -> bool {
        self.ranks.iter().any(|rank| rank.weight.extents() != self.ranks[0].weight.extents())
    }

    /// Checks that it is a call that all ranks can make. The other methods rely on that.
    pub fn validate(&self) -> Result<()> {
        let size = self.ranks.len();
        ensure(size > 0, || "it has no ranks: rank0.input is missing".to_owned())?;
        ensure(self.op.has_matmul(), || format!("op {} is not one of the six fused ops", self.op))?;
        let is_2d = self.op == Op::AllGatherMatmulReduceScatter;
        ensure(self.grid.is_some() == is_2d, || {
            "the 2D op needs a grid, and no other op takes one".to_owned()
        })?;
        if let Some(grid) = self.grid {
            let (ag_dim, rs_dim) = (grid.ag_dim(), grid.rs_dim());
            ensure(ag_dim.checked_mul(rs_dim) == Some(size), || {
                format!("ag_dim x rs_dim is {ag_dim} x {rs_dim}, but it has {size} ranks")
            })?;
        }
        if let Some(flops) = &self.expected_flops {
            ensure(flops.len() == size, || {
                format!("expected_flops has {} values, but it has {size} ranks", flops.len())
            })?;
        }
        (0..size).try_for_each(|rank| self.validate_operands(rank))?;
        (0..size).try_for_each(|rank| self.validate_agreement(rank))?;
        (0..size).try_for_each(|rank| self.validate_expected(rank))
    }

    fn validate_operands(&self, rank: usize) -> Result<()> {
        let own @ RankTensors { input, weight, bias, .. } = &self.ranks[rank];
        for (name, tensor) in [("input", Some(input)), ("weight", Some(weight)), ("bias", bias.as_ref())] {
            let Some(tensor) = tensor else { continue };
            tensor.view().map_err(|error| error.context(format_args!("rank{rank}.{name}")))?;
            ensure(tensor.dtype() == self.dtype(), || {
                format!(
                    "rank{rank}.{name} has dtype {}, but rank0.input has {}",
                    tensor.dtype(),
                    self.dtype()
                )
            })?;
        }
        let (shape, (k, n)) = (weight.shape(), own.weight_extents(self.layout));
        ensure(shape.len() == 2, || {
            format!("rank{rank}.weight has shape {shape:?}, but must have two dimensions")
        })?;
        ensure(input.extents().1 == k, || {
            format!(
                "rank{rank}.input has shape {:?}, but rank{rank}.weight, of shape {shape:?} and layout {}, needs {k} columns",
                input.shape(),
                self.layout
            )
        })?;
        let (with, without) = if bias.is_some() { (rank, 0) } else { (0, rank) };
        ensure(bias.is_some() == self.ranks[0].bias.is_some(), || {
            format!(
                "the ranks disagree: there is a rank{with}.bias, but no rank{without}.bias. Each rank adds its own \
                 bias once, after the sum, so all have one or none has"
            )
        })?;
        let Some(bias) = bias else { return Ok(()) };
        ensure(bias.extents() == (1, n), || {
            format!("rank{rank}.bias has shape {:?}, but must be [{n}] or [1, {n}]", bias.shape())
        })
    }

    fn validate_agreement(&self, rank: usize) -> Result<()> {
        let ((m, k, n), sharding) = (self.extents(rank), self.sharding(rank));
        let Sharding { gathering, summing, .. } = &sharding;
        let disagree = |what: &str, other: usize, tensor: fn(&RankTensors) -> &HostTensor, name: &str| {
            let shape = |rank: usize| tensor(&self.ranks[rank]).shape();
            format!(
                "the ranks disagree on {what}: rank{other}.{name} has shape {:?}, but rank{rank}.{name} has {:?}",
                shape(other),
                shape(rank)
            )
        };
        let rows = |rank: usize| self.ranks[rank].input.extents().0;
        ensure(m <= MAX_EXTENT, || format!("it gathers {m} rows, but the limit is {MAX_EXTENT}"))?;
        ensure(k == self.extents(gathering[0]).1, || {
            disagree("K", gathering[0], |rank| &rank.input, "input")
        })?;
        ensure(n == self.extents(summing[0]).2, || disagree("N", summing[0], |rank| &rank.weight, "weight"))?;
        ensure(!self.op.sums() || rows(rank) == rows(0), || disagree("M", 0, |rank| &rank.input, "input"))?;
        let due = sharding.input_rows(m).len();
        ensure(rows(rank) == due, || {
            format!(
                "the ranks disagree on their rows: rank{rank}.input has {}, but its block of the {m} gathered rows has {due}",
                rows(rank)
            )
        })?;
        ensure(self.grid.is_none() || m.is_multiple_of(summing.len()), || {
            format!("rs_dim {} does not divide the {m} gathered rows", summing.len())
        })
    }

    fn validate_expected(&self, rank: usize) -> Result<()> {
        let (own, (m, k, _)) = (&self.ranks[rank], self.extents(rank));
        ensure(own.expected_gathered.is_none() || self.op == Op::AllGatherMatmulV2, || {
            format!("there is a rank{rank}.expected_gathered, but {} has no gathered output", self.op)
        })?;
        let expectations = [
            ("expected", &own.expected, self.output_extents(rank)),
            ("expected_gathered", &own.expected_gathered, (m, k)),
        ];
        expectations.into_iter().try_for_each(|(name, values, (rows, cols))| {
            let Some(Values { shape, .. }) = values else { return Ok(()) };
            ensure(extents(shape) == (rows, cols) && !shape.is_empty(), || {
                format!("rank{rank}.{name} has shape {shape:?}, but the result is [{rows}, {cols}]")
            })
        })
    }
}

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(fault())) }
}
