//! The one place where a call's arguments are checked.

use crate::limits::{MAX_ELEMENTS, MAX_EXTENT};
use crate::{
    Activation, DType, Device, Error, Grid2d, Group, Linear, Matrix, Op, Operands, Reduction, Result,
    TensorView, WeightLayout,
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

/// A call's arguments, unchecked. Outputs are shown as read-only views here.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// What is asked for.
    pub op: Op,
    /// Absent for an all-reduce in place, and where the caller's kernel makes the partials.
    pub input: Option<TensorView<'a>>,
    /// Present for the six fused ops.
    pub linear: Option<Linear<'a>>,
    /// Absent where the caller's kernel takes the gathered rows.
    pub output: Option<TensorView<'a>>,
    /// v2's second output.
    pub gathered: Option<TensorView<'a>>,
    /// Present for the 2D op.
    pub grid: Option<Grid2d>,
    /// M, for the ops with a caller's kernel: no operand of theirs tells it.
    pub rows: Option<usize>,
    /// The dtype in which the caller's kernel writes partials.
    pub partial: Option<DType>,
    /// Whether it only reserves or tunes for the op.
    pub preparing: bool,
}

/// Which of this rank's operands have no gaps between rows.
///
/// Ranks differ here, so it may decide local staging copies, but never a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Packed {
    /// The input.
    pub input: bool,
    /// The weight.
    pub weight: bool,
    /// The output.
    pub output: bool,
    /// v2's second output.
    pub gathered: bool,
}

/// A checked call, without its addresses. It is the key of the plan cache.
///
/// M counts all rows, gathered or not yet scattered. An op without a matmul moves `[M, N]`, and
/// its K is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    place: RankInfo,
    op: Op,
    dtype: DType,
    partial: Option<DType>,
    m: usize,
    k: usize,
    n: usize,
    layout: WeightLayout,
    has_bias: bool,
    activation: Activation,
    uneven: bool,
    in_place: bool,
    grid: Option<Grid2d>,
    packed: Packed,
}

impl<'a> Call<'a> {
    /// A call of `op` with no arguments yet.
    pub fn new(op: Op) -> Self {
        Self {
            op,
            input: None,
            linear: None,
            output: None,
            gathered: None,
            grid: None,
            rows: None,
            partial: None,
            preparing: false,
        }
    }

    /// The addresses. An operand that the op lacks is an empty matrix.
    pub fn operands(&self) -> Operands<'a> {
        let matrix = |view: Option<TensorView>| {
            view.map_or(Matrix::packed(std::ptr::null_mut(), DType::F32, 0, 0), |view| view.matrix())
        };
        let views = self.views().map(|(_, view)| view);
        let [input, weight, bias, output, gathered] = views.map(matrix);
        Operands {
            input: if self.input.is_none() && self.op == Op::AllReduce { output } else { input },
            weight,
            bias,
            output,
            gathered,
            owners: views.map(|view| view.and_then(|view| view.owner())),
            visitor: None,
        }
    }

    /// The operands that are read, then the two that are written.
    fn views(&self) -> [(&'static str, Option<TensorView<'a>>); 5] {
        [
            ("input", self.input),
            ("weight", self.linear.map(|linear| linear.weight)),
            ("bias", self.linear.and_then(|linear| linear.bias)),
            ("output", self.output),
            ("gathered output", self.gathered),
        ]
    }

    /// M, and the width of the rows of an op without a matmul.
    fn extents(&self) -> Result<(usize, usize)> {
        let missing = || Error::invalid("an operand is missing");
        let whole = match self.op {
            Op::AllGatherMatmul | Op::AllGatherMatmulV2 | Op::AllGather | Op::AllGatherColumns => self.output,
            _ => self.input.or(self.output),
        };
        let whole = whole.ok_or_else(missing)?;
        let copies = self.grid.map_or(1, Grid2d::ag_dim);
        Ok((self.rows.unwrap_or(whole.rows().saturating_mul(copies)), whole.cols()))
    }
}

impl Problem {
    /// Checks everything about `call` that this rank can know alone.
    pub fn new(place: RankInfo, call: &Call) -> Result<Self> {
        let (m, width) = call.extents()?;
        let mut problem = match (&call.linear, call.input.or(call.output)) {
            (Some(linear), _) => Self::of_linear(place, call.op, linear, m, call.grid)?,
            (None, Some(view)) => Self::of_collective(place, call.op, view.dtype(), m, width)?,
            (None, None) => return Err(Error::invalid("an operand is missing")),
        };
        if call.partial.is_some_and(|partial| partial != problem.dtype && partial != DType::F32) {
            return Err(Error::invalid(format!("partials must be f32 or the output's {}", problem.dtype)));
        }
        problem.partial = call.partial;
        problem.in_place = call.op == Op::AllReduce && call.input.is_none();
        if let Some(input) = call.input.filter(|_| call.op.gathers_rows() || call.op.scatters_rows()) {
            let mut outputs = [&call.output, &call.gathered].into_iter().flatten();
            outputs.try_for_each(|output| input.check_divided_dimension(output))?;
        }
        problem.check_operand("input", call.input, problem.input_shape())?;
        problem.check_operand("output", call.output, problem.output_shape())?;
        problem.check_operand("gathered output", call.gathered, (m, problem.k))?;
        check_overlaps(call)?;
        let packed = |view: Option<TensorView>| view.is_none_or(|view| view.matrix().is_packed());
        problem.packed = Packed {
            input: packed(call.input.or(call.output)),
            weight: packed(call.linear.map(|linear| linear.weight)),
            output: packed(call.output),
            gathered: packed(call.gathered),
        };
        Ok(problem)
    }

    /// One of the six fused ops on `m` rows. No operand counts as packed.
    pub fn of_linear(
        place: RankInfo,
        op: Op,
        linear: &Linear,
        m: usize,
        grid: Option<Grid2d>,
    ) -> Result<Self> {
        if !op.has_matmul() {
            return Err(Error::invalid(format!("{op} takes no linear")));
        }
        if grid.is_some() != (op == Op::AllGatherMatmulReduceScatter) {
            return Err(Error::invalid(
                "all_gather_matmul_reduce_scatter needs a grid, and no other op takes one",
            ));
        }
        if let Some(grid) = grid {
            grid.check(place.size)?;
            if !m.is_multiple_of(grid.ag_dim()) || !m.is_multiple_of(grid.rs_dim()) {
                return Err(Error::invalid(format!(
                    "ag_dim {} and rs_dim {} must divide the {m} gathered rows",
                    grid.ag_dim(),
                    grid.rs_dim()
                )));
            }
        }
        let problem = Self {
            k: linear.k(),
            layout: linear.layout,
            has_bias: linear.bias.is_some(),
            activation: linear.activation,
            uneven: linear.uneven,
            grid,
            ..Self::of_collective(place, op, linear.weight.dtype(), m, linear.n())?
        };
        check_size(m, problem.k)?;
        problem.check_operand("weight", Some(linear.weight), (linear.weight.rows(), linear.weight.cols()))?;
        problem.check_operand("bias", linear.bias, (1, problem.n))?;
        Ok(problem)
    }

    /// An op without a matmul on `[m, n]`. No operand counts as packed.
    pub fn of_collective(place: RankInfo, op: Op, dtype: DType, m: usize, n: usize) -> Result<Self> {
        check_size(m, n)?;
        Ok(Self {
            place,
            op,
            dtype,
            partial: (op == Op::ReduceScatterWith).then_some(DType::F32),
            m,
            k: 0,
            n,
            layout: WeightLayout::Nk,
            has_bias: false,
            activation: Activation::None,
            uneven: false,
            in_place: false,
            grid: None,
            packed: Packed::default(),
        })
    }

    fn check_operand(
        &self,
        name: &str,
        view: Option<TensorView>,
        (rows, cols): (usize, usize),
    ) -> Result<()> {
        let Some(view) = view else { return Ok(()) };
        let fault = if view.device() != self.place.device {
            format!("is on {}, but the context is on {}", view.device(), self.place.device)
        } else if view.dtype() != self.dtype {
            let other = if self.op.has_matmul() { "the weight is" } else { "the input is" };
            format!("is {}, but {other} {}: all operands must have one dtype", view.dtype(), self.dtype)
        } else if (view.rows(), view.cols()) != (rows, cols) {
            format!(
                "is [{}, {}], but must be [{rows}, {cols}] {}",
                view.rows(),
                view.cols(),
                self.explain_shapes()
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the {name} {fault}")))
    }

    fn explain_shapes(&self) -> String {
        let Self { m, k, n, layout, place, .. } = self;
        let extents = match self.op.has_matmul() {
            true => format!("M = {m}, and K = {k}, N = {n} from the {layout} weight"),
            false => format!("[{m}, {n}] in all"),
        };
        let divided = self.op.gathers_rows() || self.op.scatters_rows() || self.op == Op::AllGatherColumns;
        match self.grid {
            Some(grid) => format!("({extents}; {grid})"),
            None if divided => format!("({extents}; rank {} of {} has one block)", place.rank, place.size),
            None => format!("({extents})"),
        }
    }

    /// The same problem on `m` rows, which a grid must divide.
    pub fn with_rows(self, m: usize) -> Self {
        Self { m, ..self }
    }

    /// The same problem with other operands packed.
    pub fn with_packed(self, packed: Packed) -> Self {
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

    /// The dtype of all operands.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dtype of the partials that the caller's kernel writes.
    pub fn partial(&self) -> Option<DType> {
        self.partial
    }

    /// This rank's `(M, K, N)`.
    pub fn extents(&self) -> (usize, usize, usize) {
        (self.m, self.k, self.n)
    }

    /// K, if every rank is known to have the same. Only then may a plan depend on it.
    pub fn shared_k(&self) -> Option<usize> {
        (!(self.uneven && self.op.sums())).then_some(self.k)
    }

    /// N, if every rank is known to have the same. Only then may a plan depend on it.
    pub fn shared_n(&self) -> Option<usize> {
        (!(self.uneven && self.op.gathers_rows())).then_some(self.n)
    }

    /// How the weight is stored.
    pub fn layout(&self) -> WeightLayout {
        self.layout
    }

    /// Whether a bias is added.
    pub fn has_bias(&self) -> bool {
        self.has_bias
    }

    /// The activation.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// Whether the linear is marked as uneven.
    pub fn uneven(&self) -> bool {
        self.uneven
    }

    /// Whether this rank's input is its output.
    pub fn in_place(&self) -> bool {
        self.in_place
    }

    /// The 2D op's grid.
    pub fn grid(&self) -> Option<Grid2d> {
        self.grid
    }

    /// Which of this rank's operands are packed.
    pub fn packed(&self) -> Packed {
        self.packed
    }

    /// The ranks that gather and the ranks that sum, with this one. Without a grid both are the world.
    pub fn groups(&self) -> (Group, Group) {
        let world = Group::world(self.place.rank, self.place.size);
        self.grid.map_or((world, world), |grid| grid.groups(self.place.rank))
    }

    /// The rows and columns of this rank's input.
    pub fn input_shape(&self) -> (usize, usize) {
        let (gather, _) = self.groups();
        let cols = if self.op.has_matmul() { self.k } else { self.n };
        match self.op {
            Op::AllGatherColumns => (self.m, gather.own_block(cols).len()),
            op if op.gathers_rows() => (gather.own_block(self.m).len(), cols),
            _ => (self.m, cols),
        }
    }

    /// The rows and columns of this rank's output.
    pub fn output_shape(&self) -> (usize, usize) {
        let rows = if self.op.scatters_rows() { self.groups().1.own_block(self.m).len() } else { self.m };
        (rows, self.n)
    }

    /// 2 M K N.
    pub fn flops(&self) -> u64 {
        (2 * self.m as u64 * self.k as u64).saturating_mul(self.n as u64)
    }
}

fn check_size(rows: usize, cols: usize) -> Result<()> {
    if rows <= MAX_EXTENT && cols <= MAX_EXTENT && rows as u64 * cols as u64 <= MAX_ELEMENTS {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "[{rows}, {cols}] is too large: the limits are {MAX_EXTENT} for an extent and {MAX_ELEMENTS} elements"
    )))
}

fn check_overlaps(call: &Call) -> Result<()> {
    let views = call.views();
    for written in [3, 4] {
        let (name, Some(output)) = views[written] else { continue };
        for (other, view) in &views[..written] {
            if view.is_some_and(|view| view.matrix().overlaps(&output.matrix())) {
                return Err(Error::invalid(format!("the {name} overlaps the {other}")));
            }
        }
    }
    Ok(())
}
