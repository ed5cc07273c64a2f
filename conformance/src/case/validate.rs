//! Checks that a case is a call that all ranks can make. Errors name tensors as a case file does.

use coc_core::limits::MAX_EXTENT;
use coc_core::{Access, Need, Problem, RankInfo, Request, Role, require};
use coc_ops::{DType, Device, Error, Op, Reduction, Result, TensorView};

use super::{Case, RankTensors, expected_name};
use crate::RankGroups;
use crate::host::{Values, extents};

impl Case {
    /// Checks that it is a call that all ranks can make. The other methods rely on that.
    pub fn validate(&self) -> Result<()> {
        let (op, size) = (self.op, self.ranks.len());
        require!(size > 0, "it has no ranks: rank0.input is missing")?;
        require!(op.has_matmul(), "op {op} is not one of the six fused ops")?;
        validate_required(op, &self.ranks)?;
        require!(self.grid.is_some() == op.has_grid(), "the 2D op needs a grid, and no other op takes one")?;
        if let Some(grid) = self.grid {
            let (ag_dim, rs_dim) = (grid.ag_dim(), grid.rs_dim());
            let fits = ag_dim.checked_mul(rs_dim) == Some(size);
            require!(fits, "ag_dim x rs_dim is {ag_dim} x {rs_dim}, but it has {size} ranks")?;
        }
        let flops = self.expected_flops.as_ref().map_or(size, Vec::len);
        require!(flops == size, "expected_flops has {flops} values, but it has {size} ranks")?;
        (0..size).try_for_each(|rank| self.validate_product(rank))?;
        self.validate_counts()?;
        // Each step relies on the earlier ones having passed on all ranks.
        for step in [
            Self::validate_agreement,
            Self::validate_dtypes,
            Self::validate_quant,
            Self::validate_options,
            Self::validate_shapes,
        ] {
            (0..size).try_for_each(|rank| step(self, rank))?;
        }
        Ok(())
    }

    /// The rank's input and weight can be multiplied, which gives it an M, a K and an N.
    fn validate_product(&self, rank: usize) -> Result<()> {
        let (own, layout) = (&self.ranks[rank], self.layout);
        for (role, tensor) in own.operands.present() {
            tensor.view().map_err(|error| error.context(format_args!("rank{rank}.{role}")))?;
        }
        let (input, weight, (k, _)) = (own.input().shape(), own.weight().shape(), own.k_and_n(layout));
        require!(weight.len() == 2, "rank{rank}.weight has shape {weight:?}, but must have two dimensions")?;
        require!(
            own.input().extents().1 == k,
            "rank{rank}.input has shape {input:?}, but rank{rank}.weight, of shape {weight:?} and layout {layout}, needs {k} columns"
        )
    }

    /// The counts are the rows of a gather's inputs, or divide those of a scatter's.
    fn validate_counts(&self) -> Result<()> {
        let Some(counts) = &self.counts else { return Ok(()) };
        let (op, size, entries) = (self.op, self.ranks.len(), counts.len());
        require!(
            op.takes_counts(),
            "it has counts, but {op} takes none: only gathers and scatters along one axis do"
        )?;
        require!(entries == size, "counts has {entries} values, {counts:?}, but it has {size} ranks")?;
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        for (rank, own) in self.ranks.iter().enumerate() {
            let (verb, due) =
                if op.sums() { ("add up to", total) } else { ("give it", counts[rank] as u128) };
            let rows = own.input().extents().0;
            require!(
                rows as u128 == due,
                "rank{rank}.input has {rows} rows, but the counts {counts:?} {verb} {due}"
            )?;
        }
        Ok(())
    }

    /// The rank has the operands and the extents that its peers have.
    fn validate_agreement(&self, rank: usize) -> Result<()> {
        let operand = |rank: usize, role: Role| self.ranks[rank].operands[role].as_ref();
        for role in Role::all() {
            let (with, without) = if operand(rank, role).is_some() { (rank, 0) } else { (0, rank) };
            let why = if role == Role::Bias {
                "Each rank adds its own bias once, after the sum, so all"
            } else {
                "All"
            };
            require!(
                operand(rank, role).is_some() == operand(0, role).is_some(),
                "the ranks disagree: there is a rank{with}.{role}, but no rank{without}.{role}. {why} have one or none has"
            )?;
        }
        let ((m, k, n), groups) = (self.extents(rank), self.groups(rank));
        let RankGroups { gathering, summing, .. } = &groups;
        let rows = |rank: usize| self.ranks[rank].input().extents().0;
        require!(m <= MAX_EXTENT, "it gathers {m} rows, but the limit is {MAX_EXTENT}")?;
        for (extent, agrees, other, role) in [
            ("K", k == self.extents(gathering[0]).1, gathering[0], Role::Input),
            ("N", n == self.extents(summing[0]).2, summing[0], Role::Weight),
            ("M", !self.op.sums() || rows(rank) == rows(0), 0, Role::Input),
        ] {
            let [theirs, own] = [other, rank].map(|rank| self.ranks[rank].operand(role).shape());
            require!(
                agrees,
                "the ranks disagree on {extent}: rank{other}.{role} has shape {theirs:?}, but rank{rank}.{role} has {own:?}"
            )?;
        }
        let (own, due, rs_dim) = (rows(rank), groups.input_rows(m).len(), summing.len());
        let hint = if self.op.takes_counts() { ". Other blocks need the metadata counts" } else { "" };
        require!(
            own == due,
            "the ranks disagree on their rows: rank{rank}.input has {own}, but its block of the {m} gathered rows has {due}{hint}"
        )?;
        let divides = self.grid.is_none() || m.is_multiple_of(rs_dim);
        require!(divides, "rs_dim {rs_dim} does not divide the {m} gathered rows")
    }

    /// Each operand but codes has the call's dtype or is f32, and has the same dtype on all ranks.
    fn validate_dtypes(&self, rank: usize) -> Result<()> {
        let (own, setter) = (self.dtype(), if self.is_quantised() { "an input" } else { "a weight" });
        let fits_call = |name: &str, dtype: DType| {
            let or_f32 = if own == DType::F32 { "" } else { " or f32" };
            require!(
                dtype == own || dtype == DType::F32,
                "{name} {dtype}, but beside {setter} of {own} it must be {own}{or_f32}"
            )
        };
        for (role, tensor) in self.ranks[rank].operands.present() {
            let (dtype, first) = (tensor.dtype(), self.dtype_of(role));
            require!(dtype == first, "rank{rank}.{role} has dtype {dtype}, but rank0.{role} has {first}")?;
            if role != Role::Weight {
                fits_call(&format!("rank{rank}.{role} has dtype"), dtype)?;
            }
        }
        fits_call("output_dtype is", self.dtype_of(Role::Output))
    }

    /// The op takes the rank's operands, and the library takes its other arguments, as it does its peers'.
    fn validate_options(&self, rank: usize) -> Result<()> {
        match self.outline(0)?.shared_format().zip(self.outline(rank)?.shared_format()) {
            Some((first, own)) if first != own && !self.op.is_local() => Err(Error::invalid(format!(
                "the ranks disagree on the format: rank0.weight is an {first}, but rank{rank}.weight is an {own}"
            ))),
            _ => Ok(()),
        }
    }

    fn outline(&self, rank: usize) -> Result<Problem> {
        let (op, own) = (self.op, &self.ranks[rank]);
        // It is a call of no rows, so that a case which is only too large to run can still be read.
        let mut outline = Request::new(op);
        (outline.options, outline.rows) = (self.options(), Some(0));
        for (role, tensor) in own.operands.present() {
            require!(role.need(op) != Need::Never, "there is a rank{rank}.{role}, but {op} takes none")?;
            outline.stated[role] = Some(tensor.dtype());
        }
        outline.options.packing = self.packing(rank)?;
        let no_bytes = TensorView::new::<u8>(&[], &[1, 0]);
        outline.read(Role::Weight, if self.is_quantised() { no_bytes } else { own.weight().view() }?);
        let place =
            RankInfo { rank, size: self.ranks.len(), device: Device::Cpu, reduction: Reduction::Exact };
        Problem::of_outline(place, &outline).map_err(|error| error.context(format_args!("rank {rank}")))
    }

    /// Every operand and every expected result has its shape.
    fn validate_shapes(&self, rank: usize) -> Result<()> {
        let (op, own) = (self.op, &self.ranks[rank]);
        for (role, tensor) in own.operands.present() {
            let ((rows, cols), shape) = (self.spec(rank, role).shape, tensor.shape());
            let flat = if rows == 1 { format!("[{cols}] or ") } else { String::new() };
            let fits = tensor.extents() == (rows, cols);
            require!(fits, "rank{rank}.{role} has shape {shape:?}, but must be {flat}[{rows}, {cols}]")?;
        }
        for (role, Values { shape, .. }) in own.expected.present() {
            let (name, (rows, cols)) = (expected_name(role), self.spec(rank, role).shape);
            require!(self.has(role), "there is a rank{rank}.{name}, but this {op} has no {}", role.noun())?;
            let fits = extents(shape) == (rows, cols);
            require!(fits, "rank{rank}.{name} has shape {shape:?}, but the result is [{rows}, {cols}]")?;
        }
        Ok(())
    }
}

/// Every rank has the operands that `op` cannot do without.
pub(super) fn validate_required(op: Op, ranks: &[RankTensors]) -> Result<()> {
    for (rank, own) in ranks.iter().enumerate() {
        let is_empty = *own == RankTensors::default();
        let detail = if is_empty { format!(": it has nothing for rank {rank}") } else { String::new() };
        for role in Role::all().filter(|role| role.access() != Access::Write && role.need(op) == Need::Always)
        {
            require!(own.operands[role].is_some(), "the tensor rank{rank}.{role} is missing{detail}")?;
        }
    }
    Ok(())
}
