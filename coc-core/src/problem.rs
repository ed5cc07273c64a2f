//! A checked call, and the one table of its operands' shapes and dtypes.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use crate::quant::{Format, Packing, QuantGemm, Quantise};
use crate::{
    Blocks, DType, Device, Epilogue, Gather, Gemm, Grid2d, Group, Kernel, Norm, Op, Options, Reduction, Role,
    Roles, Sum, WeightLayout,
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

/// A checked call, without its addresses. It is the key of the plan cache, unless it has counts. Only `validate.rs` makes one.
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
    /// This rank's entry of the caller's counts, if it gave some.
    pub(crate) own_count: Option<usize>,
    pub(crate) roles: Roles,
    /// The operands that are f32, where `dtype` is not.
    pub(crate) wide: Roles,
    pub(crate) packed: Roles,
    /// Whether this rank's input is its output.
    pub(crate) in_place: bool,
    /// Whether this rank's output is its residual.
    pub(crate) residual_is_output: bool,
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
        let Self { op, m, k, n, .. } = *self;
        let own = |group: Group, whole| self.own_count.unwrap_or_else(|| group.own_block(whole).len());
        let shape = match role {
            Role::Input => {
                let cols = if op.has_matmul() { k } else { n };
                match op.pattern().gather {
                    Some(Gather::Rows) => (own(self.groups().0, m), cols),
                    Some(Gather::Columns) => (m, own(self.groups().0, cols)),
                    None => (m, cols),
                }
            }
            Role::Weight => match (self.packing(), self.layout()) {
                (Some(packing), _) => return Spec { dtype: DType::U8, shape: (1, packing.bytes) },
                (None, WeightLayout::Kn) => (k, n),
                (None, WeightLayout::Nk) => (n, k),
            },
            Role::Bias => (1, n),
            Role::NormWeight => (1, self.output_cols()),
            Role::Residual | Role::Output => {
                (if op.scatters_rows() { own(self.groups().1, m) } else { m }, self.output_cols())
            }
            Role::Gathered => (m, k),
        };
        Spec { dtype: if self.wide[role] { DType::F32 } else { self.dtype }, shape }
    }

    /// The epilogue of `cols` of the product. With a gate these are all N. `slice` cuts rows and columns out of
    /// an operand.
    pub fn epilogue<R>(
        &self,
        cols: Range<usize>,
        slice: impl Fn(Role, Range<usize>, Range<usize>) -> R,
    ) -> Epilogue<R> {
        let Options { activation, gated, .. } = self.options;
        Epilogue { bias: self.has(Role::Bias).then(|| slice(Role::Bias, 0..1, cols)), activation, gated }
    }

    /// The product of `a` with the weight's output features `cols`, which start at a multiple of 64.
    pub fn gemm<R>(
        &self,
        a: R,
        cols: Range<usize>,
        epilogue: Epilogue<R>,
        out: R,
        slice: impl Fn(Role, Range<usize>, Range<usize>) -> R,
    ) -> Kernel<R> {
        let Some(packing) = self.packing() else {
            let is_nk = self.layout() == WeightLayout::Nk;
            let panels_from = self.options.in_panels.then_some(cols.start);
            let cols = if self.options.in_panels { 0..self.n } else { cols };
            let weight = if is_nk {
                slice(Role::Weight, cols, 0..self.k)
            } else {
                slice(Role::Weight, 0..self.k, cols)
            };
            return Kernel::Gemm(Gemm { epilogue, panels_from, ..Gemm::new(a, weight, is_nk, out) });
        };
        let part = |bytes| slice(Role::Weight, 0..1, bytes);
        let (given, weight) = (packing.given_bytes().map(part), part(packing.packed_bytes()));
        let (first_col, dtype) = (cols.start, self.dtype);
        Kernel::QuantGemm(QuantGemm { a, given, weight, packing, first_col, dtype, out, epilogue })
    }

    /// The step that puts rows `from` one dtype `to` another: a copy, a rounding, or the quantising of the input.
    pub fn convert<R: Copy>(
        &self,
        (from, from_dtype): (R, DType),
        (to, to_dtype): (R, DType),
        slice: impl Fn(Role, Range<usize>, Range<usize>) -> R,
    ) -> Kernel<R> {
        match self.packing() {
            _ if from_dtype == to_dtype => Kernel::Copy { from, to },
            Some(packing) if to_dtype == DType::U8 => {
                let given = packing.given_bytes().map(|bytes| slice(Role::Weight, 0..1, bytes));
                Kernel::Quantise(Quantise { from, given, packing, to })
            }
            _ => Kernel::Sum(Sum::convert(from, Epilogue::NONE, to)),
        }
    }

    /// The dtype and the columns of the rows that a gather brings: floats, or the bytes of quantised rows.
    ///
    /// The gathered output holds floats, so those travel and are quantised on arrival. That gives the same codes,
    /// unless their scale is static and so their owner's. Then the codes travel too.
    pub fn gathered_rows(&self) -> (DType, usize) {
        let packing = self.packing().filter(|it| !self.has(Role::Gathered) || it.given_bytes().is_some());
        match packing.and_then(|packing| packing.row_layout()) {
            Some(row) => (DType::U8, row.bytes),
            None => (self.dtype, if self.op.has_matmul() { self.k } else { self.n }),
        }
    }

    /// Whether a gather brings floats for the gathered output, and codes for the product.
    pub fn gathers_twice(&self) -> bool {
        self.has(Role::Gathered) && self.gathered_rows().0 != self.dtype
    }

    /// The step that makes `rows` and `cols` of this rank's output from the one part `first`: epilogue, residual
    /// and norm. With a gate or a norm, `cols` are all of the output's.
    pub fn finish<R: Copy>(
        &self,
        first: R,
        rows: Range<usize>,
        cols: Range<usize>,
        slice: impl Fn(Role, Range<usize>, Range<usize>) -> R,
    ) -> Sum<R> {
        let part = |role| slice(role, rows.clone(), cols.clone());
        let epilogue = self.epilogue(if self.options.gated { 0..self.n } else { cols.clone() }, &slice);
        let norm = self.options.norm.map(|norm| Norm {
            weight: slice(Role::NormWeight, 0..1, cols.clone()),
            eps: norm.eps(),
            offset: norm.offset(),
        });
        let residual = self.has(Role::Residual).then(|| part(Role::Residual));
        Sum { residual, norm, ..Sum::convert(first, epilogue, part(Role::Output)) }
    }

    /// Whether the result needs a step that a GEMM's epilogue lacks: a residual or a norm.
    pub fn has_residual_or_norm(&self) -> bool {
        self.has(Role::Residual) || self.has(Role::NormWeight)
    }

    /// All that follows a sum, if any rank can apply it for all. A bias, a residual and a norm weight are each rank's own.
    pub fn shared_epilogue<R>(&self) -> Option<Epilogue<R>> {
        let is_shared = !self.has(Role::Bias) && !self.has_residual_or_norm();
        is_shared.then_some(Epilogue { activation: self.options.activation, ..Epilogue::NONE })
    }

    /// The dtype in which a sum's totals travel. Those that each rank has yet to finish must stay unrounded.
    pub fn totals_dtype(&self) -> DType {
        self.shared_epilogue::<()>().map_or(DType::F32, |_| self.spec(Role::Output).dtype)
    }

    /// Whether even `fast` mode must keep products and sums in f32. An f32 output asks for their precision. An f32
    /// residual, or a norm without a residual, takes values that f16 would turn into infinities.
    pub fn needs_f32_result(&self) -> bool {
        let is_unrounded =
            if self.has(Role::Residual) { self.wide[Role::Residual] } else { self.has(Role::NormWeight) };
        self.wide[Role::Output] || (self.dtype == DType::F16 && is_unrounded)
    }

    /// The same problem on `m` rows, which a grid must divide, in even blocks.
    pub fn with_rows(self, m: usize) -> Self {
        Self { m, own_count: None, ..self }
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

    /// The dtype of a float weight, or else of the input, or else of the output. Other operands have it, or are f32.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// This rank's `(M, K, N)`.
    pub fn extents(&self) -> (usize, usize, usize) {
        (self.m, self.k, self.n)
    }

    /// The output's columns: N, or half of that with a gate.
    pub fn output_cols(&self) -> usize {
        if self.options.gated { self.n / 2 } else { self.n }
    }

    /// Whether the caller chose the blocks. Such a problem is never cached, since they change on every call.
    pub fn has_counts(&self) -> bool {
        self.own_count.is_some()
    }

    /// The blocks of a gather or scatter along one axis, for the call that has these `counts`.
    pub fn blocks<'a>(&self, counts: Option<&'a [usize]>) -> Blocks<'a> {
        debug_assert_eq!(counts.map(|counts| counts[self.place.rank]), self.own_count);
        let whole = if self.op.pattern().gather == Some(Gather::Columns) { self.n } else { self.m };
        Blocks::new(whole, self.place.size, counts)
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

    /// What the weight is, if it is quantised. Only local kernels may depend on all of it.
    pub fn packing(&self) -> Option<Packing> {
        self.options.packing
    }

    /// As much of a quantised weight's format as every rank must have the same. Only this may decide a plan.
    ///
    /// A block that spans a whole extent counts as none. Uneven shards share only their codes, their input's format
    /// and, if quantised rows travel, their groups.
    pub fn shared_format(&self) -> Option<Format> {
        let format = self.packing()?.format;
        let group = format.group.filter(|group| self.shared_k().is_none_or(|k| (group.get() as usize) < k));
        if self.options.uneven {
            let shapes_rows = self.op.gathers_rows() && format.input.is_some_and(|input| !input.is_static);
            let group = group.filter(|_| shapes_rows);
            return Some(Format { block_rows: None, group, has_zero_point: false, ..format });
        }
        let block_rows = format.block_rows.filter(|rows| (rows.get() as usize) < self.n);
        Some(Format { block_rows, group, ..format })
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

    /// The operands that are f32 beside a 16-bit `dtype`. All ranks have the same.
    pub fn wide(&self) -> Roles {
        self.wide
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
