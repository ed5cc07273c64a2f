//! A checked call, and the one table of its operands' shapes and dtypes.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use crate::{
    DType, Device, Epilogue, Gather, Grid2d, Group, Op, Options, Reduction, Role, Roles, WeightLayout,
};

/// What is the same for every call on a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RankInfo {
    /// This rank.
    pub rank: usize,
    /// The domain's size.
    pub size: usize,
    /// Where operands must live.
    pub device: Device,
    /// How sums across ranks are made.
    pub reduction: Reduction,
}

/// What an operand must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// Its elements' type.
    pub dtype: DType,
    /// Its rows and columns.
    pub shape: (usize, usize),
}

/// A checked call, without its addresses. It is the key of the plan cache, and only `validate.rs` makes one.
///
/// M counts all rows, gathered or not yet scattered. An op without a matmul moves `[M, N]`, and
/// its K is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Problem {
    pub(crate) place: RankInfo,
    pub(crate) op: Op,
    pub(crate) options: Options,
    pub(crate) dtype: DType,
    pub(crate) m: usize,
    pub(crate) k: usize,
    pub(crate) n: usize,
    pub(crate) roles: Roles,
    pub(crate) packed: Roles,
    /// Whether this rank's input is its output.
    pub(crate) in_place: bool,
}

// Every call is hashed, and few problems have the same op and extents, so the other fields are left out.
impl Hash for Problem {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.op, self.m, self.k, self.n).hash(state);
    }
}

impl Problem {
    /// What this rank's operand in `role` must be, where the call has one.
    pub fn spec(&self, role: Role) -> Spec {
        let Self { op, dtype, m, k, n, .. } = *self;
        let shape = match role {
            Role::Input => {
                let cols = if op.has_matmul() { k } else { n };
                match op.pattern().gather {
                    Some(Gather::Rows) => (self.groups().0.own_block(m).len(), cols),
                    Some(Gather::Columns) => (m, self.groups().0.own_block(cols).len()),
                    None => (m, cols),
                }
            }
            Role::Weight => match self.layout() {
                WeightLayout::Kn => (k, n),
                WeightLayout::Nk => (n, k),
            },
            Role::Bias => (1, n),
            Role::Output if op.scatters_rows() => (self.groups().1.own_block(m).len(), n),
            Role::Output => (m, n),
            Role::Gathered => (m, k),
        };
        Spec { dtype, shape }
    }

    /// What finishes `rows` and `cols` of this rank's output. `slice` cuts rows and columns out of an operand.
    pub fn epilogue<R>(
        &self,
        _rows: Range<usize>,
        cols: Range<usize>,
        slice: impl Fn(Role, Range<usize>, Range<usize>) -> R,
    ) -> Epilogue<R> {
        let operand = |role, rows, cols| self.has(role).then(|| slice(role, rows, cols));
        Epilogue { bias: operand(Role::Bias, 0..1, cols), activation: self.options.activation }
    }

    /// The same problem on `m` rows, which a grid must divide.
    pub fn with_rows(self, m: usize) -> Self {
        Self { m, ..self }
    }

    /// The same problem with other operands packed.
    pub fn with_packed(self, packed: Roles) -> Self {
        Self { packed, ..self }
    }

    /// The context's rank, size, device and reduction mode.
    pub fn place(&self) -> RankInfo {
        self.place
    }

    /// The operation.
    pub fn op(&self) -> Op {
        self.op
    }

    /// The arguments that are not tensors.
    pub fn options(&self) -> Options {
        self.options
    }

    /// The dtype of the weight, or of the tensors that a plain collective moves.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// This rank's `(M, K, N)`.
    pub fn extents(&self) -> (usize, usize, usize) {
        (self.m, self.k, self.n)
    }

    /// K, if every rank is known to have the same. Only then may a plan depend on it.
    pub fn shared_k(&self) -> Option<usize> {
        (!(self.options.uneven && self.op.sums())).then_some(self.k)
    }

    /// N, if every rank is known to have the same. Only then may a plan depend on it.
    pub fn shared_n(&self) -> Option<usize> {
        (!(self.options.uneven && self.op.gathers_rows())).then_some(self.n)
    }

    /// How the weight is stored.
    pub fn layout(&self) -> WeightLayout {
        self.options.layout
    }

    /// The 2D op's grid.
    pub fn grid(&self) -> Option<Grid2d> {
        self.options.grid
    }

    /// The call's operands. All ranks have the same.
    pub fn roles(&self) -> Roles {
        self.roles
    }

    /// Whether the call has an operand in `role`.
    pub fn has(&self, role: Role) -> bool {
        self.roles[role]
    }

    /// This rank's operands that have no gaps between rows.
    ///
    /// Ranks differ here, so it may decide local staging copies, but never a collective.
    pub fn packed(&self) -> Roles {
        self.packed
    }

    /// The ranks that gather and the ranks that sum, with this one. Without a grid both are the world.
    pub fn groups(&self) -> (Group, Group) {
        let world = Group::world(self.place.rank, self.place.size);
        self.grid().map_or((world, world), |grid| grid.groups(self.place.rank))
    }

    /// 2 M K N.
    pub fn flops(&self) -> u64 {
        (2 * self.m as u64 * self.k as u64).saturating_mul(self.n as u64)
    }
}
