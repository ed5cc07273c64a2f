//! Overlap on a backend that has collectives: each chunk is one collective of all ranks, and one GEMM.
//!
//! A chunk of a gather or scatter is a stack: the same rows of every block, one piece under the other. A block that
//! is a row short leaves a gap in the last stack. The gap travels and is multiplied, but nothing reads the result.
//!
//! Only transfers run on the communication stream. A kernel there would get the few multiprocessors that the GEMMs
//! leave free, and would hold up the next transfer.

use std::ops::Range;

use crate::schedule::builder::Ring;
use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer};
use crate::schedule::region::operand;
use crate::schedule::taper::{TILE_ROWS, Taper};
use crate::schedule::transfers::{Native, Parts};
use crate::schedule::{Fold, Region};
use crate::{Batch, CollectiveKind, DType, Epilogue, Gemm, Group, Kernel, Local, Role, StreamRole};

/// The rows of each block that a stack holds.
type Chunk = Range<usize>;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    IntoStack,
    OutOfStack,
}

impl Composer<'_> {
    /// Whether a gather or scatter can be cut into stacks. Counts would leave them mostly empty.
    pub(super) fn takes_chunks(&self, group: Group) -> bool {
        self.native(group) != Native::None && group.size > 1 && !self.problem.has_counts()
    }

    /// Cuts each of `blocks` blocks, and lays out the buffers in which the chunks travel, if those are `wanted`.
    fn cut(
        &mut self,
        blocks: usize,
        chunks: usize,
        (dtype, cols): (DType, usize),
        wanted: bool,
    ) -> (Taper, Ring) {
        let fitting = |bytes: usize| bytes / CHUNKS_IN_FLIGHT / (blocks * cols * dtype.size()).max(1);
        let most = self.window_bytes.map_or(usize::MAX, fitting);
        let taper = Taper::new(self.m.div_ceil(blocks), blocks, chunks, most);
        let (slots, rows) = (CHUNKS_IN_FLIGHT, blocks * taper.longest());
        let ring = match self.window_bytes {
            Some(_) => self.steps.window_ring(slots, dtype, rows, cols),
            None => self.steps.ring(slots, dtype, if wanted { rows } else { 0 }, cols),
        };
        (taper, ring)
    }

    /// The piece of the block at `index`, among all M rows.
    fn piece_of(&self, index: usize, chunk: &Chunk) -> Range<usize> {
        let block = self.blocks.of(index);
        block.start + chunk.start.min(block.len())..block.start + chunk.end.min(block.len())
    }

    /// Copies the pieces of `chunk` between `whole`, which has all M rows, and `stack`.
    fn copy_pieces(&mut self, stream: StreamRole, whole: Region, chunk: &Chunk, stack: Region, way: Way) {
        let size = self.problem.place().size;
        let mut index = 0;
        while index < size {
            let (piece, block_rows) = (self.piece_of(index, chunk), self.blocks.of(index).len());
            // One launch serves a run of equal blocks.
            let is_alike = |other: &usize| self.blocks.of(*other).len() == block_rows;
            let count = if whole.packed { (index..size).take_while(is_alike).count() } else { 1 };
            let folded =
                |first: Region, rows_apart| first.folded(count, Fold { rows: piece.len(), rows_apart });
            let outer = folded(whole.slice_rows(piece.clone()), block_rows);
            let inner = folded(stack.piece(index, chunk.len()).slice_rows(0..piece.len()), chunk.len());
            let (from, to) = if way == Way::IntoStack { (outer, inner) } else { (inner, outer) };
            self.steps.copy(stream, from, to);
            index += count;
        }
    }

    /// Multiplies the pieces of `chunk` in one strided batch, which saves a copy, if that suits them. One of `a` and
    /// `out` is the chunk's stack, and the other has all M rows.
    fn try_batch(
        &mut self,
        chunk: &Chunk,
        a: Region,
        epilogue: Epilogue<Region>,
        out: Region,
        way: Way,
    ) -> bool {
        let (count, block_rows) = (self.problem.place().size, self.blocks.largest());
        let is_prepared = self.problem.packing().is_some() || self.problem.options().in_panels;
        let is_plain = !is_prepared && a.dtype == self.problem.dtype() && epilogue.is_none();
        if !(is_plain && a.packed && out.packed && self.blocks.are_equal() && chunk.len() >= TILE_ROWS) {
            return false;
        }
        let first_piece = |region: Region, is_stack: bool| match is_stack {
            true => (region.slice_rows(0..chunk.len()), chunk.len() * region.cols),
            false => (region.slice_rows(chunk.clone()), block_rows * region.cols),
        };
        let (a, a_stride) = first_piece(a, way == Way::OutOfStack);
        let (out, out_stride) = first_piece(out, way == Way::IntoStack);
        let Kernel::Gemm(gemm) = self.product(a, epilogue, out) else { return false };
        self.multiply(Kernel::Gemm(Gemm {
            batch: Batch { count, a_stride, b_stride: 0, out_stride },
            ..gemm
        }));
        true
    }

    pub(super) fn gather_in_chunks(&mut self, group: Group, chunks: usize) {
        let (taper, stacks) = self.cut(group.size, chunks, self.gathered, true);
        let multiplies = self.local == Local::Gemm && !self.only_keeps;
        // Of two ranks, each has half the rows at hand, and the other's pieces are too long to gain from a stack.
        let is_own_first = group.size == 2 && self.input.dtype == self.gathered.0;
        let by_pieces = is_own_first || !multiplies;
        let result_rows = if by_pieces { 0 } else { group.size * taper.longest() };
        let results = self.steps.ring(CHUNKS_IN_FLIGHT, self.output.dtype, result_rows, self.output.cols);
        let stack = |chunk: usize| stacks.slot(chunk).slice_rows(0..group.size * taper.of(chunk).len());
        let start = |this: &mut Self, stream: StreamRole, chunk: usize| {
            let (rows, own_rows) = (taper.of(chunk), this.input.rows);
            let own = this.input.slice_rows(rows.start.min(own_rows)..rows.end.min(own_rows));
            let place = stack(chunk).piece(group.index, rows.len());
            let is_sent = own.packed && (own.dtype, own.rows) == (place.dtype, place.rows);
            let send = if is_sent && this.window_bytes.is_none() { own } else { place };
            this.steps.copy(stream, own, send.slice_rows(0..own.rows));
            this.steps.native(StreamRole::Comm, CollectiveKind::AllGather, group, send, stack(chunk));
        };
        (0..CHUNKS_IN_FLIGHT.min(taper.count())).for_each(|chunk| start(self, StreamRole::Main, chunk));
        if is_own_first {
            self.consume(self.blocks.of(group.index), self.input);
        }
        for chunk in 0..taper.count() {
            let (rows, stream) = (taper.of(chunk), self.gemm_stream());
            if by_pieces {
                for index in (0..group.size).filter(|&index| !is_own_first || index != group.index) {
                    let piece = self.piece_of(index, &rows);
                    self.consume(
                        piece.clone(),
                        stack(chunk).piece(index, rows.len()).slice_rows(0..piece.len()),
                    );
                }
            } else {
                self.multiply_gathered(&rows, stack(chunk), results.slot(chunk));
            }
            if chunk + CHUNKS_IN_FLIGHT < taper.count() {
                start(self, stream, chunk + CHUNKS_IN_FLIGHT);
            }
        }
    }

    /// Makes the rows of `chunk` in the outputs from its `stack`. The product may pass through `spare`.
    fn multiply_gathered(&mut self, chunk: &Chunk, stack: Region, spare: Region) {
        let (stream, epilogue) = (self.gemm_stream(), self.epilogue());
        if !self.try_batch(chunk, stack, epilogue, self.output, Way::OutOfStack) {
            let result = spare.slice_rows(0..stack.rows);
            self.gemm(stack, epilogue, result);
            self.copy_pieces(stream, self.output, chunk, result, Way::OutOfStack);
        }
        if self.problem.has(Role::Gathered) && stack.dtype == self.problem.dtype() {
            self.copy_pieces(stream, operand(self.problem, Role::Gathered), chunk, stack, Way::OutOfStack);
        }
    }

    pub(super) fn scatter_in_chunks(&mut self, group: Group, chunks: usize) {
        let (taper, stacks) = self.cut(group.size, chunks, (self.partial, self.n), true);
        let (by_vendor, stack_rows) = (self.vendor_sums(group), group.size * taper.longest());
        let input_rows = if self.local == Local::Gemm { stack_rows } else { 0 };
        let inputs = self.steps.ring(CHUNKS_IN_FLIGHT, self.input.dtype, input_rows, self.input.cols);
        let arrivals =
            self.steps.ring(CHUNKS_IN_FLIGHT, self.partial, if by_vendor { 0 } else { stack_rows }, self.n);
        self.sum_chunks(taper, |this, chunk| {
            let (rows, own_rows) = (taper.of(chunk), this.output.rows);
            let stack = stacks.slot(chunk).slice_rows(0..group.size * rows.len());
            this.make_partials(&rows, inputs.slot(chunk), stack);
            let (piece, own) =
                (|index| stack.piece(index, rows.len()), rows.start.min(own_rows)..rows.end.min(own_rows));
            if !by_vendor {
                let parts = this.steps.exchange_parts(StreamRole::Comm, group, piece, arrivals.slot(chunk));
                return (parts.slice_rows(0..own.len()), own);
            }
            let output = this.output.slice_rows(own.clone());
            let is_direct = this.can_receive_sums(output) && output.rows == rows.len();
            let total = if is_direct { output } else { piece(group.index) };
            let total =
                this.steps.native(StreamRole::Comm, CollectiveKind::ReduceScatter, group, stack, total);
            (total.slice_rows(0..own.len()), own)
        });
    }

    /// Fills `stack` with this rank's partials for `chunk`. The input may pass through `spare`.
    fn make_partials(&mut self, chunk: &Chunk, spare: Region, stack: Region) {
        if self.local != Local::Gemm {
            for index in 0..self.problem.place().size {
                let piece = self.piece_of(index, chunk);
                self.produce(piece.clone(), stack.piece(index, chunk.len()).slice_rows(0..piece.len()));
            }
        } else if !self.try_batch(chunk, self.input, Epilogue::NONE, stack, Way::IntoStack) {
            let inputs = spare.slice_rows(0..stack.rows);
            self.copy_pieces(self.gemm_stream(), self.input, chunk, inputs, Way::IntoStack);
            self.gemm(inputs, Epilogue::NONE, stack);
        }
    }

    pub(super) fn all_reduce_in_chunks(&mut self, group: Group, chunks: usize) {
        let is_direct = self.can_receive_sums(self.output);
        let (taper, staging) = self.cut(1, chunks, (self.partial, self.n), !is_direct);
        self.sum_chunks(taper, |this, chunk| {
            let rows = taper.of(chunk);
            let total = match is_direct {
                true => this.output.slice_rows(rows.clone()),
                false => staging.slot(chunk).slice_rows(0..rows.len()),
            };
            let send = this.partial_for(rows.clone(), total);
            (this.steps.native(StreamRole::Comm, CollectiveKind::AllReduce, group, send, total), rows)
        });
    }

    /// Whether the vendor's collective can leave its sums in `output`.
    fn can_receive_sums(&self, output: Region) -> bool {
        output.packed && self.can_sum_in_output(self.partial) && self.window_bytes.is_none()
    }

    /// `start` makes and sends a chunk's partials, and gives the parts that will arrive, with their rows of the output.
    /// Those are finished only when their buffer is needed again, so that the GEMM in between need not wait.
    fn sum_chunks(&mut self, taper: Taper, mut start: impl FnMut(&mut Self, usize) -> (Parts, Range<usize>)) {
        let mut in_flight = [const { None }; CHUNKS_IN_FLIGHT];
        for chunk in 0..taper.count() + CHUNKS_IN_FLIGHT {
            let (slot, is_left) = (&mut in_flight[chunk % CHUNKS_IN_FLIGHT], chunk < taper.count());
            if let Some((parts, rows)) = slot.take() {
                self.finish(if is_left { self.gemm_stream() } else { StreamRole::Main }, parts, rows);
            }
            *slot = is_left.then(|| start(self, chunk));
        }
    }
}
