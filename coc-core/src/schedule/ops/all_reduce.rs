//! All-reduces, with or without a GEMM before them.

use crate::schedule::Action;
use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer};
use crate::schedule::transfers::Parts;
use crate::{CollectiveKind, DType, Epilogue, Group, Local, Role, StreamRole, Sum, row_block};

/// Up to this size, an exact all-reduce sends all partials to all ranks: one step instead of two.
pub const ONE_STEP_BYTES: usize = 256 << 10;

impl Composer<'_> {
    pub(super) fn all_reduce(&mut self, group: Group, chunks: usize) {
        if self.vendor_sums(group) {
            if chunks == 1 {
                self.all_reduce_by_vendor(group)
            } else {
                self.all_reduce_in_chunks(group, chunks)
            }
        } else if group.size <= 2 || self.m.div_ceil(chunks) * self.n * self.partial.size() <= ONE_STEP_BYTES
        {
            self.all_reduce_in_one_step(group, chunks);
        } else {
            self.all_reduce_in_two_steps(group, chunks);
        }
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

    /// Each rank adds one block, and the sums are gathered.
    fn all_reduce_in_two_steps(&mut self, group: Group, chunks: usize) {
        let (stream, max_rows) = (self.comm_stream(), self.m.div_ceil(chunks));
        // A bias, residual or norm weight is each rank's own, so the sums must travel unrounded. An activation
        // alone is applied once, before the gather.
        let finishes_last = self.problem.has(Role::Bias) || self.problem.has_residual_or_norm();
        let (travelling, early) =
            if finishes_last { (DType::F32, Epilogue::NONE) } else { (self.output.dtype, self.epilogue()) };
        let direct = self.output.packed && self.can_sum_in_output(travelling);
        let send_buffers = self.send_buffers(CHUNKS_IN_FLIGHT.min(chunks), max_rows);
        let stack = self.steps.workspace(self.partial, max_rows.next_multiple_of(group.size), self.n);
        let staging = self.steps.workspace(travelling, if direct { 0 } else { max_rows }, self.n);
        let mut partial = self.partial_for(row_block(self.m, chunks, 0), send_buffers.slot(0));
        for chunk in 0..chunks {
            let rows = row_block(self.m, chunks, chunk);
            let output = self.output.slice_rows(rows.clone());
            let parts = self.steps.collect_parts(stream, group, partial, stack);
            if chunk + 1 < chunks {
                partial =
                    self.partial_for(row_block(self.m, chunks, chunk + 1), send_buffers.slot(chunk + 1));
            }
            let total = if direct { output } else { staging.slice_rows(0..output.rows) };
            let own = total.slice_rows(group.own_block(total.rows));
            self.steps.sum(stream, parts, Sum::convert(parts.first, early, own));
            self.steps.gather(stream, group, self.native(group), own, total);
            match finishes_last {
                true => self.finish(stream, Parts::one(total), rows),
                false => self.steps.copy(stream, total, output),
            }
        }
    }
}
