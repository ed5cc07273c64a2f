//! The one place where a call's arguments are checked.

use crate::limits::{MAX_ELEMENTS, MAX_EXTENT};
use crate::request::total_of;
use crate::{
    ByRole, DType, Error, Gather, Grid2d, Need, NormOptions, Op, Options, Problem, RankInfo, Request, Result,
    Role, Roles, TensorView, require,
};

impl Problem {
    /// Checks everything about `request` that this rank can know alone.
    pub fn new(place: RankInfo, request: &Request) -> Result<Self> {
        let (op, in_place) = (request.op, request.is_in_place());
        let is_missing = |role: &Role| role.need(op) == Need::Always && request.matrix(*role).is_none();
        if let Some(role) = Role::all().find(is_missing) {
            return Err(missing(role));
        }
        require!(request.stated == ByRole::default(), "only a reservation states dtypes without operands")?;
        let packed = Roles::from_fn(|role| request.matrix(role).is_none_or(|matrix| matrix.is_packed()));
        let problem = Self::of_given_operands(place, request, None)?;
        Ok(Self { in_place, packed, residual_is_output: request.has_residual_as_output(), ..problem })
    }

    /// The calls that `request` describes by its `rows`, its weight or `cols`, and its stated dtypes, for reserving
    /// and tuning. Its other operands may be missing, none counts as packed, and blocks are even.
    pub fn of_outline(place: RankInfo, request: &Request) -> Result<Self> {
        Self::all_of_outline(place, request).map(|problems| problems[0])
    }

    /// The same, as a list that is never empty. A quantised weight does not tell its input's dtype. If that is not
    /// stated either, the list has each that suits the other operands, with bf16 first.
    pub fn all_of_outline(place: RankInfo, request: &Request) -> Result<Vec<Self>> {
        let op = request.op;
        if request.cols.is_none() {
            require!(op.has_matmul(), "{op} takes no linear")?;
        } else if op.has_matmul() || !op.takes_tensors() {
            return Err(Error::invalid(format!("{op} is not a plain collective on tensors")));
        }
        let is_open = request.options.packing.is_some() && request.dtype(Role::Input).is_none();
        let guesses = if is_open { &[DType::BF16, DType::F16, DType::F32].map(Some)[..] } else { &[None] };
        let tried =
            Vec::from_iter(guesses.iter().map(|&guess| Self::of_given_operands(place, request, guess)));
        let problems = Vec::from_iter(tried.iter().flatten().map(|problem| problem.with_rows(problem.m)));
        if problems.is_empty() { tried.into_iter().collect() } else { Ok(problems) }
    }

    /// Reads the dtype and the extents off the operands that set them, and checks all that were given.
    fn of_given_operands(place: RankInfo, request: &Request, guess: Option<DType>) -> Result<Self> {
        let &Request { op, options, .. } = request;
        require!(op.takes_tensors(), "{op} takes no tensors")?;
        let (input, output) = (request.operand(Role::Input), request.operand(Role::Output));
        // A gather's input is one block, and so is a scatter's output. A grid has only blocks.
        let whole =
            if op.pattern().gather.is_some() && !op.sums() { output.or(input) } else { input.or(output) };
        let rows = whole.map(|whole| whole.rows().saturating_mul(options.grid.map_or(1, Grid2d::ag_dim)));
        let m = request.rows.or(rows).ok_or_else(|| missing(Role::Input))?;
        let (k, n) = if op.has_matmul() {
            options.k_and_n(request.operand(Role::Weight).ok_or_else(|| missing(Role::Weight))?)
        } else {
            (0, request.cols.or(whole.map(TensorView::cols)).ok_or_else(|| missing(Role::Input))?)
        };
        let dtype = request.dtype(sets_dtype(request)).or(guess).ok_or_else(|| missing(Role::Input))?;
        let problem = Self::checked(place, request, dtype, [m, k, n])?;
        problem.check_operands(request).map(|()| problem)
    }

    /// Checks what does not depend on the operands' own shapes.
    fn checked(place: RankInfo, request: &Request, dtype: DType, [m, k, n]: [usize; 3]) -> Result<Self> {
        let &Request { op, options, .. } = request;
        check_grid(op, options.grid, place.size, m)?;
        check_size(m, n)?;
        check_size(m, k)?;
        let computes = op.has_matmul() || op.sums();
        if op.has_matmul() && options.packing.is_none() {
            require!(
                dtype != DType::I8 && dtype != DType::F8E4M3,
                "the weight is {dtype}: give codes to prepare, with their scale, and use the weight that it returns"
            )?;
        }
        if computes {
            dtype.float()?;
        }
        let roles = Roles::from_fn(|role| request.dtype(role).is_some() || role.need(op) == Need::Always);
        if let Some(role) = roles.iter().find(|role| role.need(op) == Need::Never) {
            return Err(Error::invalid(format!("{op} takes no {}", role.noun())));
        }
        check_options(op, options, dtype, n)?;
        check_norm(options.norm, roles[Role::NormWeight])?;
        let may_be_wide = computes && dtype != DType::F32;
        let mut wide = Roles::default();
        for role in roles.iter().filter(|&role| role != Role::Weight || options.packing.is_none()) {
            match request.dtype(role).filter(|&own| own != dtype) {
                Some(DType::F32) if may_be_wide => wide[role] = true,
                Some(own) => {
                    let (noun, other) = (role.noun(), sets_dtype(request));
                    let or_f32 = if may_be_wide { " or f32" } else { "" };
                    return Err(Error::invalid(format!(
                        "the {noun} is {own}, but the {other} is {dtype}: it must be {dtype}{or_f32}"
                    )));
                }
                None => {}
            }
        }
        let own_count = request.counts.map(|counts| own_count(place, op, counts, m, n)).transpose()?;
        let (packed, in_place, residual_is_output) = Default::default();
        Ok(Self {
            place,
            op,
            options,
            dtype,
            m,
            k,
            n,
            own_count,
            roles,
            wide,
            packed,
            in_place,
            residual_is_output,
        })
    }

    /// Each operand must be what `spec` says, and share no byte with another if one of the two is written.
    /// Only the output may be the residual.
    fn check_operands(&self, request: &Request) -> Result<()> {
        let operands = || Role::all().filter_map(|role| Some((role, request.operand(role)?)));
        let outputs = || operands().filter(|(role, _)| role.is_written());
        // The weight sets the dtype and the extents, so a fault in the linear is named first.
        let is_of_linear = |role: Role| role != Role::Input && !role.is_written();
        for (role, view) in operands().filter(|&(role, _)| is_of_linear(role)) {
            self.check_operand(role, view, request.counts)?;
        }
        let divides_rows = self.op.gathers_rows() || self.op.scatters_rows();
        if let Some(input) = request.operand(Role::Input).filter(|_| divides_rows) {
            outputs().try_for_each(|(_, output)| input.check_divided_dimension(output))?;
        }
        for (role, view) in operands().filter(|&(role, _)| !is_of_linear(role)) {
            self.check_operand(role, view, request.counts)?;
        }
        for (role, written) in outputs() {
            let is_checked_later = |other: Role| other.is_written() && other as usize >= role as usize;
            let others = operands().filter(|&(other, _)| !is_checked_later(other));
            for (other, _) in others.filter(|(_, view)| view.matrix().overlaps(&written.matrix())) {
                let is_same =
                    (role, other) == (Role::Output, Role::Residual) && request.has_residual_as_output();
                require!(is_same, "the {} overlaps the {}", role.noun(), other.noun())?;
                require!(!self.has(Role::NormWeight), "with a norm, the output cannot be the residual")?;
            }
        }
        Ok(())
    }

    fn check_operand(&self, role: Role, view: &TensorView, counts: Option<&[usize]>) -> Result<()> {
        let (rows, cols) = self.spec(role).shape;
        let fault = if view.device() != self.place.device {
            format!("is on {}, but the context is on {}", view.device(), self.place.device)
        } else if (view.rows(), view.cols()) != (rows, cols) {
            let explanation = self.explain_shapes(counts);
            format!("is [{}, {}], but must be [{rows}, {cols}] {explanation}", view.rows(), view.cols())
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the {} {fault}", role.noun())))
    }

    fn explain_shapes(&self, counts: Option<&[usize]>) -> String {
        let Self { op, m, k, n, place, .. } = self;
        let gate = if self.options.gated { ", which the gate halves" } else { "" };
        let extents = match op.has_matmul() {
            true if self.packing().is_some() => {
                format!("M = {m}, and K = {k}, N = {n} from the weight{gate}")
            }
            true => format!("M = {m}, and K = {k}, N = {n} from the {} weight{gate}", self.layout()),
            false => format!("[{m}, {n}] in all"),
        };
        let divided = op.pattern().gather.is_some() || op.scatters_rows();
        match (self.grid(), counts) {
            (Some(grid), _) => format!("({extents}; {grid})"),
            (_, Some(counts)) => {
                format!("({extents}; rank {} has its entry of the counts {counts:?})", place.rank)
            }
            _ if divided => format!("({extents}; rank {} of {} has one block)", place.rank, place.size),
            _ => format!("({extents})"),
        }
    }
}

fn missing(role: Role) -> Error {
    Error::invalid(format!("the {} is missing", role.noun()))
}

/// The operand whose dtype the others go by.
fn sets_dtype(request: &Request) -> Role {
    match request.op.has_matmul() {
        true if request.options.packing.is_some() => Role::Input,
        true => Role::Weight,
        false if request.dtype(Role::Input).is_some() => Role::Input,
        false => Role::Output,
    }
}

fn check_options(op: Op, options: Options, dtype: DType, n: usize) -> Result<()> {
    if options.gated {
        require!(op.takes_gate(), "{op} takes no gate: only pure_matmul and the two gathers do")?;
        require!(
            n.is_multiple_of(2),
            "a gated weight has I gate features and then I up features, but its {n} outputs are an odd number"
        )?;
    }
    if let Some(partial) = options.partial {
        require!(
            partial == dtype || partial == DType::F32,
            "the partials are {partial}, but the output is {dtype}: they must be f32 or have the output's dtype"
        )?;
    }
    let Options { partial, norm, divided_dim, .. } = options;
    let plain = Options { partial, norm, divided_dim, ..Options::NONE };
    require!(
        options.partial.is_some() == op.kernel_writes_partials() && (op.has_matmul() || options == plain),
        "{op} does not take {options:?}"
    )
}

fn check_norm(norm: Option<NormOptions>, has_weight: bool) -> Result<()> {
    let Some(norm) = norm else { return require!(!has_weight, "a norm weight needs norm_eps") };
    require!(has_weight, "a norm needs a norm weight, but has only {norm:?}")?;
    let (eps, offset) = (norm.eps(), norm.offset());
    require!(eps.is_finite() && eps >= 0.0, "norm_eps must be finite and not negative, but is {eps:?}")?;
    require!(offset.is_finite(), "norm_offset must be finite, but is {offset}")
}

/// This rank's entry, if `counts` divides the whole `[m, n]` among the ranks.
fn own_count(place: RankInfo, op: Op, counts: &[usize], m: usize, n: usize) -> Result<usize> {
    require!(op.takes_counts(), "{op} takes no counts: only gathers and scatters along one axis do")?;
    let (entries, size) = (counts.len(), place.size);
    require!(
        entries == size,
        "counts needs an entry for each of the {size} ranks, but has {entries}: {counts:?}"
    )?;
    let (whole, unit) =
        if op.pattern().gather == Some(Gather::Columns) { (n, "columns") } else { (m, "rows") };
    let role = if op.scatters_rows() { Role::Input } else { Role::Output };
    match total_of(counts) {
        Some(total) if total == whole => Ok(counts[place.rank]),
        Some(total) => Err(Error::invalid(format!(
            "the counts {counts:?} add up to {total}, but the {role} has {whole} {unit}"
        ))),
        None => Err(Error::invalid(format!("the counts {counts:?} are too large"))),
    }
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
