//! The steps that the ops' schedules share: making partials, using gathered rows, and finishing rows.

use std::ops::Range;

use super::builder::{Builder, Ring};
use super::caps::MAX_PIECES;
use super::region::{operand, slice_of};
use super::transfers::{Native, Parts};
use super::{Action, BackendCaps, Region};
use crate::{
    Blocks, DType, Epilogue, Group, Kernel, Local, Problem, Role, Strategy, StreamRole, Sum, row_block,
};

/// Slots for pieces in flight, enough for transfers to run ahead.
pub(super) const PIECES_IN_FLIGHT: usize = 4;
/// Slots for whole chunks in flight.
pub(super) const CHUNKS_IN_FLIGHT: usize = 2;

pub(super) struct Composer<'a> {
    pub steps: Builder<'a>,
    pub m: usize,
    pub n: usize,
    /// Those of a gather or scatter along one axis.
    pub blocks: Blocks<'a>,
    pub input: Region,
    pub output: Region,
    /// The dtype in which partials travel.
    pub partial: DType,
    /// The dtype and the columns in which gathered rows travel.
    pub gathered: (DType, usize),
    /// Whether gathered rows only fill the gathered output, because others will come for the product.
    pub only_keeps: bool,
    pub problem: &'a Problem,
    pub local: Local,
    /// The size of the window, if chunks travel in it.
    pub window_bytes: Option<usize>,
    pub caps: &'a BackendCaps,
    strategy: Strategy,
    exact: bool,
    gemms: usize,
}

/// The rows of chunk `chunk` out of `chunks` of `block`.
pub(super) fn chunk_of(block: Range<usize>, chunks: usize, chunk: usize) -> Range<usize> {
    let rows = row_block(block.len(), chunks, chunk);
    block.start + rows.start..block.start + rows.end
}

impl<'a> Composer<'a> {
    pub fn new(
        steps: Builder<'a>,
        problem: &'a Problem,
        blocks: Blocks<'a>,
        caps: &'a BackendCaps,
        strategy: Strategy,
    ) -> Self {
        let (m, _, n) = problem.extents();
        let exact = caps.is_exact(problem);
        let output = operand(problem, Role::Output);
        let partial = match (exact, problem.op().has_matmul()) {
            (true, true) => DType::F32,
            (true, false) => problem.dtype(),
            (false, _) if problem.needs_f32_result() => DType::F32,
            (false, _) => problem.dtype(),
        };
        Self {
            steps,
            blocks,
            m,
            n,
            input: operand(problem, Role::Input),
            output,
            partial: problem.options().partial.unwrap_or(partial),
            gathered: problem.gathered_rows(),
            only_keeps: false,
            problem,
            caps,
            local: problem.op().pattern().local,
            window_bytes: caps
                .window_bytes
                .filter(|_| matches!(strategy, Strategy::Overlapped { window: true, .. })),
            strategy,
            exact,
            gemms: 0,
        }
    }

    pub fn comm_stream(&self) -> StreamRole {
        if self.strategy.is_overlapped() { StreamRole::Comm } else { StreamRole::Main }
    }

    /// The collectives that the vendor has on `group`.
    pub fn native(&self, group: Group) -> Native {
        let BackendCaps { native_world, native_groups, native_uneven, .. } = *self.caps;
        match group.size == self.problem.place().size {
            true if native_uneven => Native::Any,
            true if native_world => Native::Equal,
            false if native_groups => Native::Equal,
            _ => Native::None,
        }
    }

    /// Whether the vendor's collective adds the partials, rather than our own sum in rank order.
    pub fn vendor_sums(&self, group: Group) -> bool {
        !self.exact && self.native(group) != Native::None && group.size > 1
    }

    /// The most rows of a piece when even blocks are cut into `chunks`, and the rounds in which the real blocks
    /// pass in such pieces. So no counts need more workspace than even blocks do.
    pub fn pieces(&self, chunks: usize) -> (usize, usize) {
        let max_rows = self.blocks.largest_if_even().div_ceil(chunks);
        (max_rows, chunks.max(self.blocks.largest().div_ceil(max_rows.max(1))))
    }

    /// What follows the product of whole rows.
    pub fn epilogue(&self) -> Epilogue<Region> {
        self.problem.epilogue(0..self.n, slice_of(self.problem))
    }

    /// The step that makes `rows` of the output from `first`.
    pub fn finishing(&self, first: Region, rows: Range<usize>) -> Sum<Region> {
        self.problem.finish(first, rows, 0..self.output.cols, slice_of(self.problem))
    }

    /// The last step of every sum across ranks: adds `parts`, and finishes them into `rows` of the output.
    pub fn finish(&mut self, stream: StreamRole, parts: Parts, rows: Range<usize>) {
        let sum = self.finishing(parts.first, rows);
        self.steps.sum(stream, parts, sum);
    }

    /// Whether the output can hold unfinished sums of `dtype`. It cannot if it may be the residual, which a
    /// reservation does not know.
    pub fn can_sum_in_output(&self, dtype: DType) -> bool {
        self.output.dtype == dtype
            && (!self.problem.has(Role::Residual) || self.problem.has(Role::NormWeight))
    }

    /// The stream of the next GEMM. They alternate between two, so that one fills the last wave of the other.
    pub fn gemm_stream(&self) -> StreamRole {
        let alternates =
            self.caps.side_stream && matches!(self.strategy, Strategy::Overlapped { one_stream: false, .. });
        if alternates && self.gemms % 2 == 1 { StreamRole::Side } else { StreamRole::Main }
    }

    /// The product of `a` with the whole weight.
    pub fn product(&self, a: Region, epilogue: Epilogue<Region>, out: Region) -> Kernel<Region> {
        self.problem.gemm(a, 0..self.n, epilogue, out, slice_of(self.problem))
    }

    pub fn multiply(&mut self, product: Kernel<Region>) {
        self.steps.kernel(self.gemm_stream(), product);
        self.gemms += 1;
    }

    pub fn gemm(&mut self, a: Region, epilogue: Epilogue<Region>, out: Region) {
        self.multiply(self.product(a, epilogue, out));
    }

    fn user_kernel(&mut self, rows: Range<usize>, region: Region, writes: bool) {
        // Gathered rows without columns still have a product, which only the caller's kernel can write.
        if region.bytes() > 0 || (!writes && region.rows > 0) {
            self.steps.sink.push(StreamRole::Main, Action::UserKernel { rows, region, writes });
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
    pub fn sends_input(&self) -> bool {
        self.local == Local::Nothing && self.input.packed && self.input.dtype == self.partial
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
        if self.problem.has(Role::Gathered) && from.dtype == self.problem.dtype() {
            let gathered = operand(self.problem, Role::Gathered);
            self.steps.copy(StreamRole::Main, from, gathered.slice_rows(rows.clone()));
        }
        match self.local {
            Local::Nothing => self.finish(StreamRole::Main, Parts::one(from), rows),
            Local::Gemm if self.only_keeps => {}
            Local::Gemm => self.gemm(from, self.epilogue(), self.output.slice_rows(rows)),
            Local::UserKernel => self.user_kernel(rows, from, false),
        }
    }

    /// The operand in which gathered rows end, if they can be received straight into it.
    pub fn gather_target(&self) -> Option<Region> {
        let role = if self.local == Local::Nothing { Role::Output } else { Role::Gathered };
        Some(operand(self.problem, role))
            .filter(|target| self.problem.has(role) && target.packed && target.dtype == self.gathered.0)
    }

    /// No communication: `pure_matmul`, or any op on one rank.
    pub fn alone(&mut self) {
        match self.local {
            Local::Gemm if self.problem.has_residual_or_norm() => self.multiply_then_finish(),
            // The gathered output must hold the rounded input.
            Local::Gemm if self.problem.has(Role::Gathered) && self.input.dtype != self.problem.dtype() => {
                let rounded = self.steps.workspace(self.problem.dtype(), self.m, self.input.cols);
                self.steps.copy(StreamRole::Main, self.input, rounded);
                self.consume(0..self.m, rounded);
            }
            Local::UserKernel if self.problem.op().sums() => {
                let direct = self.can_sum_in_output(self.partial);
                let partial =
                    if direct { self.output } else { self.steps.workspace(self.partial, self.m, self.n) };
                self.produce(0..self.m, partial);
                self.finish(StreamRole::Main, Parts::one(partial), 0..self.m);
            }
            Local::Nothing | Local::Gemm | Local::UserKernel => self.consume(0..self.m, self.input),
        }
    }

    /// A GEMM works on blocks of columns, so the residual and the norm follow it, on rows that are still in cache.
    fn multiply_then_finish(&mut self) {
        let most_rows = self.caps.max_chunk_rows(self.problem).unwrap_or(self.m);
        let most_rows = most_rows.max(self.m.div_ceil(MAX_PIECES)).min(self.m);
        let staging = self.steps.workspace(self.partial, most_rows, self.output.cols);
        let chunks = self.m.div_ceil(most_rows);
        for chunk in 0..chunks {
            let rows = row_block(self.m, chunks, chunk);
            let staged = staging.slice_rows(0..rows.len());
            let finish = self.finishing(staged, rows.clone());
            // The GEMM applies a gate, so that the wide product is never stored.
            let (early, late) = match finish.epilogue.gated {
                true => (finish.epilogue, Epilogue::NONE),
                false => (Epilogue::NONE, finish.epilogue),
            };
            self.gemm(self.input.slice_rows(rows), early, staged);
            self.steps.sum(StreamRole::Main, Parts::one(staged), Sum { epilogue: late, ..finish });
        }
    }
}
