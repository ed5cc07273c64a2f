//! The one place where a call's arguments are checked.

use crate::limits::{MAX_ELEMENTS, MAX_EXTENT};
use crate::{
    DType, Error, Grid2d, Local, Need, Op, Options, Problem, RankInfo, Request, Result, Role, Roles, Spec,
    TensorView, require,
};

impl Problem {
    /// Checks everything about `request` that this rank can know alone.
    pub fn new(place: RankInfo, request: &Request) -> Result<Self> {
        let (op, in_place) = (request.op, request.is_in_place());
        let is_missing = |role: &Role| role.need(op) == Need::Always && request.matrix(*role).is_none();
        if let Some(role) = Role::all().find(is_missing) {
            return Err(missing(role));
        }
        let packed = Roles::from_fn(|role| request.matrix(role).is_none_or(|matrix| matrix.is_packed()));
        Ok(Self { in_place, packed, ..Self::of_given_operands(place, request)? })
    }

    /// The calls that `request` describes by its `rows` and its weight, for reserving and tuning. Its other
    /// operands may be missing, and none counts as packed.
    pub fn of_outline(place: RankInfo, request: &Request) -> Result<Self> {
        require!(request.op.has_matmul(), "{} takes no linear", request.op)?;
        Self::of_given_operands(place, request)
    }

    /// An op without a matmul on `[m, n]`. No operand counts as packed.
    pub fn of_collective(place: RankInfo, op: Op, dtype: DType, m: usize, n: usize) -> Result<Self> {
        if op.has_matmul() || !op.takes_tensors() {
            return Err(Error::invalid(format!("{op} is not a plain collective on tensors")));
        }
        let mut request = Request::new(op);
        request.options.partial = kernel_writes_partials(op).then_some(DType::F32);
        Self::checked(place, &request, dtype, [m, 0, n])
    }

    /// Reads the dtype and the extents off the operands that set them, and checks all that were given.
    fn of_given_operands(place: RankInfo, request: &Request) -> Result<Self> {
        let &Request { op, options, .. } = request;
        require!(op.takes_tensors(), "{op} takes no tensors")?;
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
        let problem = Self::checked(place, request, dtype, [m, k, n])?;
        problem.check_operands(request).map(|()| problem)
    }

    /// Checks what does not depend on the operands' own shapes.
    fn checked(place: RankInfo, request: &Request, dtype: DType, [m, k, n]: [usize; 3]) -> Result<Self> {
        let &Request { op, options, .. } = request;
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
        let roles = Roles::from_fn(|role| request.operand(role).is_some() || role.need(op) == Need::Always);
        if let Some(role) = roles.iter().find(|role| role.need(op) == Need::Never) {
            return Err(Error::invalid(format!("{op} takes no {}", role.noun())));
        }
        Ok(Self { place, op, options, dtype, m, k, n, roles, packed: Roles::default(), in_place: false })
    }

    /// Each operand must be what `spec` says, and share no byte with another if one of the two is written.
    fn check_operands(&self, request: &Request) -> Result<()> {
        let operands = || Role::all().filter_map(|role| Some((role, request.operand(role)?)));
        let outputs = || operands().filter(|(role, _)| role.is_written());
        // The weight sets the dtype and the extents, so a fault in the linear is named first.
        let is_of_linear = |role: Role| role != Role::Input && !role.is_written();
        for (role, view) in operands().filter(|&(role, _)| is_of_linear(role)) {
            self.check_operand(role, view)?;
        }
        let divides_rows = self.op.gathers_rows() || self.op.scatters_rows();
        if let Some(input) = request.operand(Role::Input).filter(|_| divides_rows) {
            outputs().try_for_each(|(_, output)| input.check_divided_dimension(output))?;
        }
        for (role, view) in operands().filter(|&(role, _)| !is_of_linear(role)) {
            self.check_operand(role, view)?;
        }
        for (role, written) in outputs() {
            let is_checked_later = |other: Role| other.is_written() && other as usize >= role as usize;
            let mut others = operands().filter(|&(other, _)| !is_checked_later(other));
            if let Some((other, _)) = others.find(|(_, view)| view.matrix().overlaps(&written.matrix())) {
                return Err(Error::invalid(format!("the {} overlaps the {}", role.noun(), other.noun())));
            }
        }
        Ok(())
    }

    fn check_operand(&self, role: Role, view: &TensorView) -> Result<()> {
        let Spec { dtype, shape: (rows, cols) } = self.spec(role);
        let fault = if view.device() != self.place.device {
            format!("is on {}, but the context is on {}", view.device(), self.place.device)
        } else if view.dtype() != dtype {
            let other = if self.op.has_matmul() { Role::Weight } else { Role::Input };
            format!("is {}, but the {other} is {dtype}: all operands must have one dtype", view.dtype())
        } else if (view.rows(), view.cols()) != (rows, cols) {
            let explanation = self.explain_shapes();
            format!("is [{}, {}], but must be [{rows}, {cols}] {explanation}", view.rows(), view.cols())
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
    require!(
        grid.is_some() == op.has_grid(),
        "all_gather_matmul_reduce_scatter needs a grid, and no other op takes one"
    )?;
    let Some(grid) = grid else { return Ok(()) };
    grid.check(size)?;
    let (ag_dim, rs_dim) = (grid.ag_dim(), grid.rs_dim());
    require!(
        m.is_multiple_of(ag_dim) && m.is_multiple_of(rs_dim),
        "ag_dim {ag_dim} and rs_dim {rs_dim} must divide the {m} gathered rows"
    )
}

fn check_size(rows: usize, cols: usize) -> Result<()> {
    require!(
        rows <= MAX_EXTENT && cols <= MAX_EXTENT && rows as u64 * cols as u64 <= MAX_ELEMENTS,
        "[{rows}, {cols}] is too large: the limits are {MAX_EXTENT} for an extent and {MAX_ELEMENTS} elements"
    )
}
