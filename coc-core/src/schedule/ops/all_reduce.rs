//! All-reduces, with or without a GEMM before them.

use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer};
use crate::schedule::transfers::{Native, Parts};
use crate::schedule::{Action, Region};
use crate::{CollectiveKind, Epilogue, Group, Local, StreamRole, Sum, row_block};

/// The ranks' shares of a sum in two steps: blocks of rows, or with few rows, pieces of one row.
#[derive(Clone, Copy)]
struct Shares {
    row_blocks: usize,
    per_row: usize,
}

impl Shares {
    /// For sums of up to `max_rows`. A vendor's gather takes only whole rows.
    fn new(size: usize, max_rows: usize, native: Native) -> Self {
        let per_row = if native == Native::None { (size / max_rows).max(1) } else { 1 };
        Self { row_blocks: size / per_row, per_row }
    }

    /// The share of the member at `index`. It is one run of bytes if `whole` is, and its width rests only on `whole`'s.
    fn of(self, whole: Region, index: usize) -> Region {
        let rows = whole.slice_rows(row_block(whole.rows, self.row_blocks, index / self.per_row));
        rows.slice_cols(row_block(whole.cols, self.per_row, index % self.per_row))
    }
}

impl Composer<'_> {
    pub(super) fn all_reduce(&mut self, group: Group, chunks: usize) {
        if self.vendor_sums(group) {
            if chunks == 1 {
                self.all_reduce_by_vendor(group)
            } else {
                self.all_reduce_in_chunks(group, chunks)
            }
        } else if self.takes_one_step(group, self.m.div_ceil(chunks)) {
            self.all_reduce_in_one_step(group, chunks);
        } else {
            self.all_reduce_in_two_steps(group, chunks);
        }
    }

    fn takes_one_step(&self, group: Group, rows: usize) -> bool {
        // On two ranks a second step only halves the adding, which counts on a CPU, unless more bytes then travel.
        let widens = self.problem.totals_dtype().size() > self.partial.size();
        let most_ranks = if self.caps.native_world || widens { 2 } else { 1 };
        group.size <= most_ranks
            || rows * self.n * self.partial.size() <= self.caps.one_step_bytes(group.size)
    }

    /// The backend's kernel sends the partial from where it lies, whatever its pitch.
    pub(super) fn all_reduce_in_one_kernel(&mut self) {
        let (m, mut partial) = (self.m, self.input);
        if self.problem.op().pattern().local != Local::Nothing {
            partial = self.steps.workspace(self.partial, m, self.n);
            self.produce(0..m, partial);
        }
        if self.n > 0 {
            let sum = self.finishing(partial, 0..m);
            self.steps.sink.push(StreamRole::Main, Action::PeerSum(sum));
        }
    }

    fn all_reduce_by_vendor(&mut self, group: Group) {
        let direct = self.output.packed && self.can_sum_in_output(self.partial);
        let receive = if direct { self.output } else { self.steps.workspace(self.partial, self.m, self.n) };
        let send = self.partial_for(0..self.m, receive);
        let total = self.steps.native(StreamRole::Main, CollectiveKind::AllReduce, group, send, receive);
        self.finish(StreamRole::Main, total, 0..self.m);
    }

    /// Every rank gets all partials and adds them itself.
    fn all_reduce_in_one_step(&mut self, group: Group, chunks: usize) {
        let (stream, m) = (self.comm_stream(), self.m);
        let stack_rows = group.size * m.div_ceil(chunks);
        let stacks = self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), self.partial, stack_rows, self.n);
        let rows = |chunk| row_block(m, chunks, chunk);
        let stack = |chunk| stacks.slot(chunk).slice_rows(0..group.size * rows(chunk).len());
        let parts = |chunk| Parts::stacked(stack(chunk), group.size, rows(chunk).len());
        self.produce(rows(0), parts(0).part(group.index));
        for chunk in 0..chunks {
            self.steps.gather(
                stream,
                group,
                self.native(group),
                parts(chunk).part(group.index),
                stack(chunk),
            );
            if chunk + 1 < chunks {
                self.produce(rows(chunk + 1), parts(chunk + 1).part(group.index));
            }
            self.finish(stream, parts(chunk), rows(chunk));
        }
    }

    /// Each rank adds one share, and the sums are gathered.
    fn all_reduce_in_two_steps(&mut self, group: Group, chunks: usize) {
        let (stream, max_rows) = (self.comm_stream(), self.m.div_ceil(chunks));
        let (early, native) = (self.problem.shared_epilogue(), self.native(group));
        let travelling = self.problem.totals_dtype();
        let shares = Shares::new(group.size, max_rows, native);
        let direct = self.output.packed && self.can_sum_in_output(travelling);
        let send_buffers = self.send_buffers(CHUNKS_IN_FLIGHT.min(chunks), max_rows);
        let (stack_rows, own_cols) =
            (group.size * max_rows.div_ceil(shares.row_blocks), shares.of(self.output, group.index).cols);
        let stack = self.steps.workspace(self.partial, stack_rows, own_cols);
        let staging = self.steps.workspace(travelling, if direct { 0 } else { max_rows }, self.n);
        let mut partial = self.partial_for(row_block(self.m, chunks, 0), send_buffers.slot(0));
        for chunk in 0..chunks {
            let rows = row_block(self.m, chunks, chunk);
            let output = self.output.slice_rows(rows.clone());
            let parts = self.steps.exchange_parts(stream, group, |index| shares.of(partial, index), stack);
            if chunk + 1 < chunks {
                partial =
                    self.partial_for(row_block(self.m, chunks, chunk + 1), send_buffers.slot(chunk + 1));
            }
            let total = if direct { output } else { staging.slice_rows(0..output.rows) };
            let own = shares.of(total, group.index);
            self.steps.sum(stream, parts, Sum::convert(parts.first, early.unwrap_or(Epilogue::NONE), own));
            match native {
                Native::None => self.steps.send_to_all(stream, group, |index| shares.of(total, index)),
                Native::Equal | Native::Any => self.steps.gather(stream, group, native, own, total),
            }
            match early {
                None => self.finish(stream, Parts::one(total), rows),
                Some(_) => self.steps.copy(stream, total, output),
            }
        }
    }
}
