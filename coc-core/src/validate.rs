//! The one place where a call's arguments are checked.

use crate::limits::{MAX_ELEMENTS, MAX_EXTENT};
use crate::{
    DType, Error, Grid2d, Linear, Local, Need, Op, Options, Problem, RankInfo, Request, Result, Role, Roles,
    Spec, TensorView,
};

impl Problem {
    /// Checks everything about `request` that this rank can know alone.
    pub fn new(place: RankInfo, request: &Request) -> Result<Self> {
        let (op, given, in_place) = (request.op, request.roles(), request.is_in_place());
        let operand =
            |role| request.operand(if in_place && role == Role::Input { Role::Output } else { role });
        if let Some(role) = Role::all().find(|&role| role.need(op) == Need::Always && operand(role).is_none())
        {
            return Err(missing(role));
        }
        let mut problem = Self::without_operands(place, request)?;
        if let Some(input) = operand(Role::Input).filter(|_| op.gathers_rows() || op.scatters_rows()) {
            let mut outputs = given.iter().filter(|role| role.is_written()).filter_map(operand);
            outputs.try_for_each(|output| input.check_divided_dimension(output))?;
        }
        problem.check_operands(request)?;
        problem.in_place = in_place;
        problem.packed = Roles::from_fn(|role| operand(role).is_none_or(|view| view.matrix().is_packed()));
        Ok(problem)
    }

    /// The calls that `request` describes by its `rows` and its weight, for reserving and tuning. Its other
    /// operands may be missing, and none counts as packed.
    pub fn of_outline(place: RankInfo, request: &Request) -> Result<Self> {
        if !request.op.has_matmul() {
            return Err(Error::invalid(format!("{} takes no linear", request.op)));
        }
        let problem = Self::without_operands(place, request)?;
        problem.check_operands(request).map(|()| problem)
    }

    /// One of the six fused ops on `m` rows. No operand counts as packed.
    pub fn of_linear(
        place: RankInfo,
        op: Op,
        linear: &Linear,
        m: usize,
        grid: Option<Grid2d>,
    ) -> Result<Self> {
        Self::of_outline(place, &linear.outline(op, m, grid))
    }

    /// An op without a matmul on `[m, n]`. No operand counts as packed.
    pub fn of_collective(place: RankInfo, op: Op, dtype: DType, m: usize, n: usize) -> Result<Self> {
        if op.has_matmul() || !op.takes_tensors() {
            return Err(Error::invalid(format!("{op} is not a plain collective on tensors")));
        }
        let options = Options { partial: kernel_writes_partials(op).then_some(DType::F32), ..Options::NONE };
        Self::checked(place, op, options, Roles::default(), dtype, (m, 0, n))
    }

    /// Reads the dtype and the extents off the operands that set them.
    fn without_operands(place: RankInfo, request: &Request) -> Result<Self> {
        let &Request { op, options, .. } = request;
        if !op.takes_tensors() {
            return Err(Error::invalid(format!("{op} takes no tensors")));
        }
        let (input, output) = (request.operand(Role::Input), request.operand(Role::Output));
        // A gather's input is one block, and so is a scatter's output. A grid has only blocks.
        let whole =
            if op.pattern().gather.is_some() && !op.sums() { output.or(input) } else { input.or(output) };
        let rows = whole.map(|whole| whole.rows().saturating_mul(options.grid.map_or(1, Grid2d::ag_dim)));
        let m = request.rows.or(rows).ok_or_else(|| missing(Role::Input))?;
        let (dtype, (k, n)) = if op.has_matmul() {
            let weight = request.operand(Role::Weight).ok_or_else(|| missing(Role::Weight))?;
            (weight.dtype(), options.layout.k_and_n(weight))
        } else {
            let (first, whole) = input.or(output).zip(whole).ok_or_else(|| missing(Role::Input))?;
            (first.dtype(), (0, whole.cols()))
        };
        Self::checked(place, op, options, request.roles(), dtype, (m, k, n))
    }

    /// Checks what does not depend on the operands' own shapes.
    fn checked(
        place: RankInfo,
        op: Op,
        options: Options,
        given: Roles,
        dtype: DType,
        (m, k, n): (usize, usize, usize),
    ) -> Result<Self> {
        check_grid(op, options.grid, place.size, m)?;
        check_size(m, n)?;
        check_size(m, k)?;
        if op.has_matmul() || op.sums() {
            dtype.float()?;
        }
        if options.partial.is_some_and(|partial| partial != dtype && partial != DType::F32) {
            return Err(Error::invalid(format!("partials must be f32 or the output's {dtype}")));
        }
        let plain = Options { partial: options.partial, ..Options::NONE };
        if options.partial.is_some() != kernel_writes_partials(op) || (!op.has_matmul() && options != plain) {
            return Err(Error::invalid(format!("{op} does not take {options:?}")));
        }
        if let Some(role) = given.iter().find(|role| role.need(op) == Need::Never) {
            return Err(Error::invalid(format!("{op} takes no {}", role.noun())));
        }
        let roles = Roles::from_fn(|role| given.contains(role) || role.need(op) == Need::Always);
        Ok(Self { place, op, options, dtype, m, k, n, roles, packed: Roles::default(), in_place: false })
    }

    /// Each operand must be what `spec` says, and share no byte with another if one of the two is written.
    fn check_operands(&self, request: &Request) -> Result<()> {
        let operands = || Role::all().filter_map(|role| Some((role, request.operand(role)?)));
        // The weight sets the dtype and the extents, so a fault in it is named first.
        request.operand(Role::Weight).map_or(Ok(()), |weight| self.check_device(Role::Weight, weight))?;
        operands().try_for_each(|(role, view)| self.check_operand(role, view))?;
        for (role, written) in operands().filter(|(role, _)| role.is_written()) {
            let is_checked_later = |other: Role| other.is_written() && other as usize >= role as usize;
            let mut others = operands().filter(|&(other, _)| !is_checked_later(other));
            if let Some((other, _)) = others.find(|(_, view)| view.matrix().overlaps(&written.matrix())) {
                return Err(Error::invalid(format!("the {} overlaps the {}", role.noun(), other.noun())));
            }
        }
        Ok(())
    }

    fn check_device(&self, role: Role, view: &TensorView) -> Result<()> {
        let (got, due) = (view.device(), self.place.device);
        if got == due {
            return Ok(());
        }
        Err(Error::invalid(format!("the {} is on {got}, but the context is on {due}", role.noun())))
    }

    fn check_operand(&self, role: Role, view: &TensorView) -> Result<()> {
        self.check_device(role, view)?;
        let Spec { dtype, shape: (rows, cols) } = self.spec(role);
        let fault = if view.dtype() != dtype {
            let other = if self.op.has_matmul() { Role::Weight } else { Role::Input };
            format!("is {}, but the {other} is {dtype}: all operands must have one dtype", view.dtype())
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
        Err(Error::invalid(format!("the {} {fault}", role.noun())))
    }

    fn explain_shapes(&self) -> String {
        let Self { op, m, k, n, place, .. } = self;
        let extents = match op.has_matmul() {
            true => format!("M = {m}, and K = {k}, N = {n} from the {} weight", self.layout()),
            false => format!("[{m}, {n}] in all"),
        };
        let divided = op.pattern().gather.is_some() || op.scatters_rows();
        match self.grid() {
            Some(grid) => format!("({extents}; {grid})"),
            None if divided => format!("({extents}; rank {} of {} has one block)", place.rank, place.size),
            None => format!("({extents})"),
        }
    }
}

fn missing(role: Role) -> Error {
    Error::invalid(format!("the {} is missing", role.noun()))
}

fn kernel_writes_partials(op: Op) -> bool {
    op.pattern().local == Local::UserKernel && op.sums()
}

fn check_grid(op: Op, grid: Option<Grid2d>, size: usize, m: usize) -> Result<()> {
    if grid.is_some() != op.has_grid() {
        return Err(Error::invalid(
            "all_gather_matmul_reduce_scatter needs a grid, and no other op takes one",
        ));
    }
    let Some(grid) = grid else { return Ok(()) };
    grid.check(size)?;
    let (ag_dim, rs_dim) = (grid.ag_dim(), grid.rs_dim());
    if m.is_multiple_of(ag_dim) && m.is_multiple_of(rs_dim) {
        return Ok(());
    }
    Err(Error::invalid(format!("ag_dim {ag_dim} and rs_dim {rs_dim} must divide the {m} gathered rows")))
}

fn check_size(rows: usize, cols: usize) -> Result<()> {
    if rows <= MAX_EXTENT && cols <= MAX_EXTENT && rows as u64 * cols as u64 <= MAX_ELEMENTS {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "[{rows}, {cols}] is too large: the limits are {MAX_EXTENT} for an extent and {MAX_ELEMENTS} elements"
    )))
}
