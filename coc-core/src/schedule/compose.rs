//! The schedule of each op.

use std::ops::Range;

use super::builder::{Builder, Ring};
use super::transfers::Parts;
use super::{Action, BackendCaps, Buffer, Region, Schedule};
use crate::{
    Collective, DType, Epilogue, Gemm, Group, Kernel, Op, Problem, Reduction, Strategy, StreamRole,
    WeightLayout, row_block,
};

/// Slots for pieces in flight: one for each matmul stream, and two so that transfers can run ahead.
const PIECES_IN_FLIGHT: usize = 4;
/// Slots for whole chunks in flight.
const CHUNKS_IN_FLIGHT: usize = 2;
/// Up to this size, an exact all-reduce sends all partials to all ranks: one step instead of two.
pub(super) const ONE_STEP_BYTES: usize = 256 << 10;

struct Composer<'a> {
    steps: Builder,
    problem: &'a Problem,
    profile: &'a BackendCaps,
    overlapped: bool,
    m: usize,
    n: usize,
    input: Region,
    weight: Region,
    output: Region,
    gathered: Option<Region>,
    epilogue: Epilogue<Region>,
    /// The dtype in which partials travel.
    partial: DType,
    exact: bool,
    matmuls: usize,
}

/// `strategy` is `Unfused`, or has at least one row for each chunk of the largest block.
pub(super) fn compose(problem: &Problem, profile: &BackendCaps, strategy: Strategy) -> Schedule {
    let mut composer = Composer::new(problem, profile, strategy != Strategy::Unfused);
    let chunks = if let Strategy::Overlapped { chunks } = strategy { Some(chunks) } else { None };
    let (gather, scatter) = problem.groups();
    let op = problem.op();
    match chunks {
        _ if composer.m == 0 => {}
        _ if op == Op::PureMatmul || (problem.place().size == 1 && chunks.is_none()) => composer.alone(),
        _ if op == Op::AllGatherColumns => composer.gather_columns(gather, chunks.unwrap_or(1)),
        _ if op == Op::AllGatherMatmulReduceScatter => {
            composer.two_axes(gather, scatter, chunks.unwrap_or(1))
        }
        None if op.gathers_rows() => composer.gather_whole(gather),
        Some(chunks) if op.gathers_rows() => composer.gather_in_pieces(gather, chunks),
        None if op.scatters_rows() => composer.scatter_whole(scatter),
        Some(chunks) if op.scatters_rows() => composer.scatter_in_pieces(scatter, chunks),
        _ => composer.all_reduce(scatter, chunks.unwrap_or(1)),
    }
    composer.steps.finish(strategy)
}

/// The rows of chunk `chunk` out of `chunks` of `block`.
fn chunk_of(block: Range<usize>, chunks: usize, chunk: usize) -> Range<usize> {
    let rows = row_block(block.len(), chunks, chunk);
    block.start + rows.start..block.start + rows.end
}

/// The number of equal cells that both axes of a grid can divide among their ranks.
pub(super) fn cells(ag_dim: usize, rs_dim: usize) -> usize {
    (1..=rs_dim).map(|times| times * ag_dim).find(|cells| cells.is_multiple_of(rs_dim)).unwrap_or(ag_dim)
}

impl<'a> Composer<'a> {
    fn new(problem: &'a Problem, profile: &'a BackendCaps, overlapped: bool) -> Self {
        let ((m, k, n), dtype, packed) = (problem.extents(), problem.dtype(), problem.packed());
        let output = Region::whole(Buffer::Output, dtype, problem.output_shape(), packed.output);
        let input = Region::whole(Buffer::Input, dtype, problem.input_shape(), packed.input);
        let stored = if problem.layout() == WeightLayout::Nk { (n, k) } else { (k, n) };
        let exact = profile.always_exact || problem.place().reduction == Reduction::Exact;
        let widened = if exact && problem.op().has_matmul() { DType::F32 } else { dtype };
        Self {
            steps: Builder::new(),
            problem,
            profile,
            overlapped,
            m,
            n,
            input: if problem.in_place() { output } else { input },
            weight: Region::whole(Buffer::Weight, dtype, stored, packed.weight),
            output,
            gathered: (problem.op() == Op::AllGatherMatmulV2)
                .then(|| Region::whole(Buffer::Gathered, dtype, (m, k), packed.gathered)),
            epilogue: Epilogue {
                bias: problem.has_bias().then(|| Region::whole(Buffer::Bias, dtype, (1, n), true)),
                activation: problem.activation(),
            },
            partial: problem.partial().unwrap_or(widened),
            exact,
            matmuls: 0,
        }
    }

    fn comm_stream(&self) -> StreamRole {
        if self.overlapped { StreamRole::Comm } else { StreamRole::Main }
    }

    fn native(&self, group: Group) -> bool {
        if group.size == self.problem.place().size {
            self.profile.native_world
        } else {
            self.profile.native_groups
        }
    }

    /// Whether the vendor's collective adds the partials, rather than our own sum in rank order.
    fn vendor_sums(&self, group: Group) -> bool {
        !self.exact && self.native(group) && group.size > 1
    }

    /// Matmuls alternate between streams, so that one fills the last wave of the other.
    fn matmul(&mut self, a: Region, epilogue: Epilogue<Region>, out: Region) {
        let side = self.overlapped && self.profile.side_stream && self.matmuls % 2 == 1;
        self.matmuls += 1;
        let matmul =
            Gemm { epilogue, ..Gemm::new(a, self.weight, self.problem.layout() == WeightLayout::Nk, out) };
        self.steps.kernel(if side { StreamRole::Side } else { StreamRole::Main }, Kernel::Gemm(matmul));
    }

    fn visit(&mut self, rows: Range<usize>, region: Region, writes: bool) {
        // Gathered rows without columns still have a product, which only the caller's kernel can write.
        if region.bytes() > 0 || (!writes && region.rows > 0) {
            self.steps.push(StreamRole::Main, Action::UserKernel { rows, region, writes });
        }
    }

    /// Writes this rank's partial for `rows` to `into`.
    fn produce(&mut self, rows: Range<usize>, into: Region) {
        match self.problem.op() {
            Op::ReduceScatterWith => self.visit(rows, into, true),
            op if op.has_matmul() => self.matmul(self.input.slice_rows(rows), Epilogue::NONE, into),
            _ => self.steps.copy(StreamRole::Main, self.input.slice_rows(rows), into),
        }
    }

    /// The input itself, where it is the partial and can be sent as it lies.
    fn sendable_input(&self) -> Option<Region> {
        let plain = matches!(self.problem.op(), Op::AllReduce | Op::ReduceScatter);
        (plain && self.input.packed).then_some(self.input)
    }

    /// Scratch for `rows` of partials on their way out, unless the input serves.
    fn outbox(&mut self, slots: usize, rows: usize) -> Ring {
        let rows = if self.sendable_input().is_some() { 0 } else { rows };
        self.steps.ring(slots, self.partial, rows, self.n)
    }

    /// This rank's packed partial for `rows`, in `slot` unless the input serves.
    fn partial_for(&mut self, rows: Range<usize>, slot: Region) -> Region {
        if let Some(input) = self.sendable_input() {
            return input.slice_rows(rows);
        }
        let slot = slot.slice_rows(0..rows.len());
        self.produce(rows, slot);
        slot
    }

    /// Uses the gathered `rows`, which lie in `from`.
    fn consume(&mut self, rows: Range<usize>, from: Region) {
        if let Some(gathered) = self.gathered {
            self.steps.copy(StreamRole::Main, from, gathered.slice_rows(rows.clone()));
        }
        match self.problem.op() {
            Op::AllGatherWith => self.visit(rows, from, false),
            op if op.has_matmul() => self.matmul(from, self.epilogue, self.output.slice_rows(rows)),
            _ => self.steps.copy(StreamRole::Main, from, self.output.slice_rows(rows)),
        }
    }

    /// The operand in which gathered rows end, if they can be received straight into it.
    fn gather_target(&self) -> Option<Region> {
        let target = if self.problem.op() == Op::AllGather { Some(self.output) } else { self.gathered };
        target.filter(|target| target.packed)
    }

    /// No communication: `pure_matmul`, or any op on one rank.
    fn alone(&mut self) {
        if self.problem.op() != Op::ReduceScatterWith {
            return self.consume(0..self.m, self.input);
        }
        let direct = self.partial == self.output.dtype;
        let partial = if direct { self.output } else { self.steps.scratch(self.partial, self.m, self.n) };
        self.produce(0..self.m, partial);
        self.steps.sum(StreamRole::Main, Parts::one(partial), Epilogue::NONE, self.output);
    }

    fn gather_whole(&mut self, group: Group) {
        let target = self.gather_target();
        let all = target.unwrap_or_else(|| self.steps.scratch(self.input.dtype, self.m, self.input.cols));
        self.steps.gather(StreamRole::Main, group, self.native(group), self.input, all);
        self.consume(0..self.m, all);
    }

    /// The rank's own rows are used at once. Each step then sends them one rank further on, and
    /// brings another rank's while the previous piece is used.
    fn gather_in_pieces(&mut self, group: Group, chunks: usize) {
        let Region { dtype, cols, .. } = self.input;
        let most_rows = self.m.div_ceil(group.size).div_ceil(chunks);
        let target = self.gather_target();
        let arrivals = PIECES_IN_FLIGHT.min(chunks * (group.size - 1));
        let inbox = self.steps.ring(arrivals, dtype, if target.is_some() { 0 } else { most_rows }, cols);
        let staged_rows = if self.input.packed { 0 } else { most_rows };
        let outbox = self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), dtype, staged_rows, cols);
        let mut turn = 0;
        for chunk in 0..chunks {
            let own = self.input.slice_rows(row_block(self.input.rows, chunks, chunk));
            let send = if own.packed { own } else { outbox.slot(chunk).slice_rows(0..own.rows) };
            self.steps.copy(StreamRole::Comm, own, send);
            let mut ready = (chunk_of(group.own_block(self.m), chunks, chunk), own);
            for distance in 1..group.size {
                let (to, from) = (
                    (group.index + distance) % group.size,
                    (group.index + group.size - distance) % group.size,
                );
                let rows = chunk_of(group.block(self.m, from), chunks, chunk);
                let receive = match target {
                    Some(target) => target.slice_rows(rows.clone()),
                    None => inbox.slot(turn).slice_rows(0..rows.len()),
                };
                turn += 1;
                self.steps.exchange(StreamRole::Comm, group, [(to, send)], [(from, receive)]);
                self.consume(ready.0, ready.1);
                ready = (rows, receive);
            }
            self.consume(ready.0, ready.1);
        }
    }

    /// Shards are padded to the widest, so that they gather as equal row blocks.
    fn gather_columns(&mut self, group: Group, chunks: usize) {
        let stream = self.comm_stream();
        let stack = self.steps.scratch(
            self.input.dtype,
            group.size * self.m.div_ceil(chunks),
            self.n.div_ceil(group.size),
        );
        for chunk in 0..chunks {
            let rows = row_block(self.m, chunks, chunk);
            let all = stack.slice_rows(0..group.size * rows.len());
            let own = all.piece(group.index, rows.len());
            self.steps.copy(stream, self.input.slice_rows(rows.clone()), own.slice_cols(0..self.input.cols));
            self.steps.gather(stream, group, self.native(group), own, all);
            for index in 0..group.size {
                let cols = group.block(self.n, index);
                let shard = all.piece(index, rows.len()).slice_cols(0..cols.len());
                self.steps.copy(stream, shard, self.output.slice_rows(rows.clone()).slice_cols(cols));
            }
        }
    }

    fn scatter_whole(&mut self, group: Group) {
        let slot = self.outbox(1, self.m).slot(0);
        let partial = self.partial_for(0..self.m, slot);
        let parts = if self.vendor_sums(group) && self.m.is_multiple_of(group.size) {
            let direct = self.output.packed && self.output.dtype == self.partial;
            let total =
                if direct { self.output } else { self.steps.scratch(self.partial, self.output.rows, self.n) };
            self.steps.reduce_scatter(StreamRole::Main, group, partial, total)
        } else {
            let stack = self.steps.scratch(self.partial, self.m.next_multiple_of(group.size), self.n);
            self.steps.collect_parts(StreamRole::Main, group, partial, stack)
        };
        self.steps.sum(StreamRole::Main, parts, self.epilogue, self.output);
    }

    /// Each step makes the piece of the rank one further on and sends it. The rank's own piece
    /// comes last, which hides the final transfer.
    fn scatter_in_pieces(&mut self, group: Group, chunks: usize) {
        let most_rows = self.m.div_ceil(group.size).div_ceil(chunks);
        let outbox = self.outbox(PIECES_IN_FLIGHT.min(chunks * (group.size - 1)), most_rows);
        let stacks =
            self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), self.partial, group.size * most_rows, self.n);
        let mut turn = 0;
        for chunk in 0..chunks {
            let output = self.output.slice_rows(row_block(self.output.rows, chunks, chunk));
            let parts = Parts::stacked(stacks.slot(chunk), group.size, output.rows);
            for distance in 1..group.size {
                let (to, from) = (
                    (group.index + distance) % group.size,
                    (group.index + group.size - distance) % group.size,
                );
                let send =
                    self.partial_for(chunk_of(group.block(self.m, to), chunks, chunk), outbox.slot(turn));
                turn += 1;
                self.steps.exchange(StreamRole::Comm, group, [(to, send)], [(from, parts.part(from))]);
            }
            self.produce(chunk_of(group.own_block(self.m), chunks, chunk), parts.part(group.index));
            self.steps.sum(StreamRole::Comm, parts, self.epilogue, output);
        }
    }

    fn all_reduce(&mut self, group: Group, chunks: usize) {
        let most_rows = self.m.div_ceil(chunks);
        if self.vendor_sums(group) {
            self.all_reduce_by_vendor(group, chunks);
        } else if group.size <= 2 || most_rows * self.n * self.partial.size() <= ONE_STEP_BYTES {
            self.all_reduce_in_one_step(group, chunks);
        } else {
            self.all_reduce_in_two_steps(group, chunks);
        }
    }

    fn all_reduce_by_vendor(&mut self, group: Group, chunks: usize) {
        let staged_rows = if self.output.packed { 0 } else { self.m.div_ceil(chunks) };
        let staging = self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), self.partial, staged_rows, self.n);
        for chunk in 0..chunks {
            let rows = row_block(self.m, chunks, chunk);
            let output = self.output.slice_rows(rows.clone());
            let receive = if output.packed { output } else { staging.slot(chunk).slice_rows(0..rows.len()) };
            let send = self.partial_for(rows, receive);
            if send.bytes() > 0 {
                self.steps.push(
                    self.comm_stream(),
                    Action::Collective(Collective::AllReduce { group, send, receive }),
                );
            }
            self.steps.sum(self.comm_stream(), Parts::one(receive), self.epilogue, output);
        }
    }

    /// Every rank gets all partials and adds them itself.
    fn all_reduce_in_one_step(&mut self, group: Group, chunks: usize) {
        let (stream, m) = (self.comm_stream(), self.m);
        let stacks = self.steps.ring(
            CHUNKS_IN_FLIGHT.min(chunks),
            self.partial,
            group.size * m.div_ceil(chunks),
            self.n,
        );
        let stack = |chunk| stacks.slot(chunk).slice_rows(0..group.size * row_block(m, chunks, chunk).len());
        let parts = |chunk| Parts::stacked(stack(chunk), group.size, row_block(m, chunks, chunk).len());
        self.produce(row_block(m, chunks, 0), parts(0).part(group.index));
        for chunk in 0..chunks {
            self.steps.gather(
                stream,
                group,
                self.native(group),
                parts(chunk).part(group.index),
                stack(chunk),
            );
            if chunk + 1 < chunks {
                self.produce(row_block(m, chunks, chunk + 1), parts(chunk + 1).part(group.index));
            }
            self.steps.sum(
                stream,
                parts(chunk),
                self.epilogue,
                self.output.slice_rows(row_block(m, chunks, chunk)),
            );
        }
    }

    /// Each rank adds one block, and the sums are gathered.
    fn all_reduce_in_two_steps(&mut self, group: Group, chunks: usize) {
        let (stream, most_rows) = (self.comm_stream(), self.m.div_ceil(chunks));
        // Each rank adds its own bias, so with one the sums must travel unrounded.
        let (travelling, before, after) = match self.epilogue.bias {
            Some(_) => (DType::F32, Epilogue::NONE, self.epilogue),
            None => (self.output.dtype, self.epilogue, Epilogue::NONE),
        };
        let direct = self.output.packed && self.output.dtype == travelling;
        let outbox = self.outbox(CHUNKS_IN_FLIGHT.min(chunks), most_rows);
        let stack = self.steps.scratch(self.partial, most_rows.next_multiple_of(group.size), self.n);
        let staging = self.steps.scratch(travelling, if direct { 0 } else { most_rows }, self.n);
        let mut partial = self.partial_for(row_block(self.m, chunks, 0), outbox.slot(0));
        for chunk in 0..chunks {
            let output = self.output.slice_rows(row_block(self.m, chunks, chunk));
            let parts = self.steps.collect_parts(stream, group, partial, stack);
            if chunk + 1 < chunks {
                partial = self.partial_for(row_block(self.m, chunks, chunk + 1), outbox.slot(chunk + 1));
            }
            let total = if direct { output } else { staging.slice_rows(0..output.rows) };
            let own = total.slice_rows(group.own_block(total.rows));
            self.steps.sum(stream, parts, before, own);
            self.steps.gather(stream, group, self.native(group), own, total);
            self.steps.sum(stream, Parts::one(total), after, output);
        }
    }

    /// The gathered rows are cut into cells that both axes can divide, and a chunk is the same
    /// slice of every cell. The gather of one chunk precedes the scatter of the one before.
    fn two_axes(&mut self, gather: Group, scatter: Group, chunks: usize) {
        let stream = self.comm_stream();
        let cells = cells(gather.size, scatter.size);
        let cell_rows = self.m / cells;
        let most_rows = cells * cell_rows.div_ceil(chunks);
        let slots = CHUNKS_IN_FLIGHT.min(chunks);
        let inputs = self.steps.ring(slots, self.input.dtype, most_rows, self.input.cols);
        let partials = self.steps.ring(slots, self.partial, most_rows, self.n);
        let by_vendor = self.vendor_sums(scatter);
        let inbox =
            self.steps.scratch(self.partial, most_rows / if by_vendor { scatter.size } else { 1 }, self.n);
        // The runs of rows that a chunk takes from an operand with `rows` rows.
        let runs = |rows: usize, chunk: usize| -> Vec<Range<usize>> {
            let run_rows = if chunks == 1 { rows } else { cell_rows };
            (0..rows)
                .step_by(run_rows)
                .map(|start| chunk_of(start..start + run_rows, chunks, chunk))
                .collect()
        };
        let gather_chunk = |this: &mut Self, chunk: usize| {
            let all = inputs.slot(chunk).slice_rows(0..cells * row_block(cell_rows, chunks, chunk).len());
            let mut own = all.slice_rows(gather.own_block(all.rows));
            if chunks == 1 {
                own = this.input;
            }
            for (index, run) in runs(this.input.rows, chunk).into_iter().enumerate() {
                this.steps.copy(stream, this.input.slice_rows(run.clone()), own.piece(index, run.len()));
            }
            this.steps.gather(stream, gather, this.native(gather), own, all);
            all
        };
        let mut next = gather_chunk(self, 0);
        for chunk in 0..chunks {
            let rows = next;
            if chunk + 1 < chunks {
                next = gather_chunk(self, chunk + 1);
            }
            let partial = partials.slot(chunk).slice_rows(0..rows.rows);
            self.matmul(rows, Epilogue::NONE, partial);
            let parts = if by_vendor {
                self.steps.reduce_scatter(
                    stream,
                    scatter,
                    partial,
                    inbox.slice_rows(0..rows.rows / scatter.size),
                )
            } else {
                self.steps.collect_parts(stream, scatter, partial, inbox)
            };
            for (index, run) in runs(self.output.rows, chunk).into_iter().enumerate() {
                let parts = parts.slice_rows(index * run.len()..(index + 1) * run.len());
                self.steps.sum(stream, parts, self.epilogue, self.output.slice_rows(run));
            }
        }
    }
}
