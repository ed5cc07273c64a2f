//! The steps that the ops' schedules share: making partials, using gathered rows, and finishing rows.

use std::ops::Range;

use super::builder::{Builder, Ring};
use super::transfers::Parts;
use super::{Action, BackendCaps, Buffer, Region};
use crate::{
    DType, Epilogue, Gemm, Group, Kernel, Local, Problem, Reduction, Role, Spec, StreamRole, WeightLayout,
    row_block,
};

/// Slots for pieces in flight: one for each GEMM stream, and two so that transfers can run ahead.
pub(super) const PIECES_IN_FLIGHT: usize = 4;
/// Slots for whole chunks in flight.
pub(super) const CHUNKS_IN_FLIGHT: usize = 2;

pub(super) struct Composer<'a> {
    pub steps: Builder,
    pub m: usize,
    pub n: usize,
    pub input: Region,
    pub output: Region,
    /// The dtype in which partials travel.
    pub partial: DType,
    problem: &'a Problem,
    caps: &'a BackendCaps,
    local: Local,
    overlapped: bool,
    exact: bool,
    gemms: usize,
}

/// The rows of chunk `chunk` out of `chunks` of `block`.
pub(super) fn chunk_of(block: Range<usize>, chunks: usize, chunk: usize) -> Range<usize> {
    let rows = row_block(block.len(), chunks, chunk);
    block.start + rows.start..block.start + rows.end
}

fn operand(problem: &Problem, role: Role) -> Region {
    let Spec { dtype, shape } = problem.spec(role);
    Region::whole(Buffer::Operand(role), dtype, shape, problem.packed()[role])
}

impl<'a> Composer<'a> {
    pub fn new(problem: &'a Problem, caps: &'a BackendCaps, overlapped: bool) -> Self {
        let (m, _, n) = problem.extents();
        let exact = caps.always_exact || problem.place().reduction == Reduction::Exact;
        let widened = if exact && problem.op().has_matmul() { DType::F32 } else { problem.dtype() };
        Self {
            steps: Builder::new(),
            m,
            n,
            input: operand(problem, if problem.in_place { Role::Output } else { Role::Input }),
            output: operand(problem, Role::Output),
            partial: problem.options().partial.unwrap_or(widened),
            problem,
            caps,
            local: problem.op().pattern().local,
            overlapped,
            exact,
            gemms: 0,
        }
    }

    pub fn comm_stream(&self) -> StreamRole {
        if self.overlapped { StreamRole::Comm } else { StreamRole::Main }
    }

    /// Whether the vendor has collectives on `group`.
    pub fn is_native(&self, group: Group) -> bool {
        if group.size == self.problem.place().size { self.caps.native_world } else { self.caps.native_groups }
    }

    /// Whether the vendor's collective adds the partials, rather than our own sum in rank order.
    pub fn vendor_sums(&self, group: Group) -> bool {
        !self.exact && self.is_native(group) && group.size > 1
    }

    /// What finishes `rows` of the output.
    pub fn epilogue(&self, rows: Range<usize>) -> Epilogue<Region> {
        let slice = |role, rows, cols| operand(self.problem, role).slice_rows(rows).slice_cols(cols);
        self.problem.epilogue(rows, 0..self.n, slice)
    }

    /// The last step of every sum across ranks: adds `parts`, and finishes them into `rows` of the output.
    pub fn finish(&mut self, stream: StreamRole, parts: Parts, rows: Range<usize>) {
        self.steps.sum(stream, parts, self.epilogue(rows.clone()), self.output.slice_rows(rows));
    }

    /// GEMMs alternate between streams, so that one fills the last wave of the other.
    pub fn gemm(&mut self, a: Region, epilogue: Epilogue<Region>, out: Region) {
        let side = self.overlapped && self.caps.side_stream && self.gemms % 2 == 1;
        self.gemms += 1;
        let (weight, transposed) =
            (operand(self.problem, Role::Weight), self.problem.layout() == WeightLayout::Nk);
        let gemm = Gemm { epilogue, ..Gemm::new(a, weight, transposed, out) };
        self.steps.kernel(if side { StreamRole::Side } else { StreamRole::Main }, Kernel::Gemm(gemm));
    }

    fn user_kernel(&mut self, rows: Range<usize>, region: Region, writes: bool) {
        // Gathered rows without columns still have a product, which only the caller's kernel can write.
        if region.bytes() > 0 || (!writes && region.rows > 0) {
            self.steps.push(StreamRole::Main, Action::UserKernel { rows, region, writes });
        }
    }

    /// Writes this rank's partial for `rows` to `into`.
    pub fn produce(&mut self, rows: Range<usize>, into: Region) {
        match self.local {
            Local::Nothing => self.steps.copy(StreamRole::Main, self.input.slice_rows(rows), into),
            Local::Gemm => self.gemm(self.input.slice_rows(rows), Epilogue::NONE, into),
            Local::UserKernel => self.user_kernel(rows, into, true),
        }
    }

    /// Whether the input is itself the partial, and can be sent as it lies.
    fn sends_input(&self) -> bool {
        self.local == Local::Nothing && self.input.packed
    }

    /// Workspace for `rows` of partials on their way out, unless the input serves.
    pub fn send_buffers(&mut self, slots: usize, rows: usize) -> Ring {
        self.steps.ring(slots, self.partial, if self.sends_input() { 0 } else { rows }, self.n)
    }

    /// This rank's packed partial for `rows`, in `slot` unless the input serves.
    pub fn partial_for(&mut self, rows: Range<usize>, slot: Region) -> Region {
        if self.sends_input() {
            return self.input.slice_rows(rows);
        }
        let slot = slot.slice_rows(0..rows.len());
        self.produce(rows, slot);
        slot
    }

    /// Makes and finishes `rows` of the output from the gathered rows, which lie in `from`.
    pub fn consume(&mut self, rows: Range<usize>, from: Region) {
        if self.problem.has(Role::Gathered) {
            let gathered = operand(self.problem, Role::Gathered);
            self.steps.copy(StreamRole::Main, from, gathered.slice_rows(rows.clone()));
        }
        match self.local {
            Local::Nothing => self.finish(StreamRole::Main, Parts::one(from), rows),
            Local::Gemm => self.gemm(from, self.epilogue(rows.clone()), self.output.slice_rows(rows)),
            Local::UserKernel => self.user_kernel(rows, from, false),
        }
    }

    /// The operand in which gathered rows end, if they can be received straight into it.
    pub fn gather_target(&self) -> Option<Region> {
        let role = if self.local == Local::Nothing { Role::Output } else { Role::Gathered };
        Some(operand(self.problem, role)).filter(|target| self.problem.has(role) && target.packed)
    }

    /// No communication: `pure_matmul`, or any op on one rank.
    pub fn alone(&mut self) {
        if self.problem.has(Role::Input) {
            return self.consume(0..self.m, self.input);
        }
        let direct = self.partial == self.output.dtype;
        let partial = if direct { self.output } else { self.steps.workspace(self.partial, self.m, self.n) };
        self.produce(0..self.m, partial);
        self.finish(StreamRole::Main, Parts::one(partial), 0..self.m);
    }
}
