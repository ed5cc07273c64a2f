//! Reduce-scatters, with or without a GEMM before them.

use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer, PIECES_IN_FLIGHT, chunk_of};
use crate::schedule::transfers::Parts;
use crate::{CollectiveKind, Group, StreamRole, row_block};

impl Composer<'_> {
    pub(super) fn scatter_whole(&mut self, group: Group) {
        let (slot, output) = (self.send_buffers(1, self.m).slot(0), self.output);
        let partial = self.partial_for(0..self.m, slot);
        let parts = if self.vendor_sums(group) && self.m.is_multiple_of(group.size) {
            let direct = output.packed && output.dtype == self.partial;
            let total = if direct { output } else { self.steps.workspace(self.partial, output.rows, self.n) };
            self.steps.native(StreamRole::Main, CollectiveKind::ReduceScatter, group, partial, total)
        } else {
            let stack = self.steps.workspace(self.partial, self.m.next_multiple_of(group.size), self.n);
            self.steps.collect_parts(StreamRole::Main, group, partial, stack)
        };
        self.finish(StreamRole::Main, parts, 0..output.rows);
    }

    /// Each step makes the piece of the rank one further on and sends it. The rank's own piece
    /// comes last, which hides the final transfer.
    pub(super) fn scatter_in_pieces(&mut self, group: Group, chunks: usize) {
        let max_rows = self.m.div_ceil(group.size).div_ceil(chunks);
        let send_buffers = self.send_buffers(PIECES_IN_FLIGHT.min(chunks * (group.size - 1)), max_rows);
        let stacks =
            self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), self.partial, group.size * max_rows, self.n);
        let mut piece = 0;
        for chunk in 0..chunks {
            let own_rows = row_block(self.output.rows, chunks, chunk);
            let parts = Parts::stacked(stacks.slot(chunk), group.size, own_rows.len());
            for distance in 1..group.size {
                let (to, from) = group.neighbours(distance);
                let rows = chunk_of(group.block(self.m, to), chunks, chunk);
                let send = self.partial_for(rows, send_buffers.slot(piece));
                piece += 1;
                self.steps.send_recv(StreamRole::Comm, group, [(to, send)], [(from, parts.part(from))]);
            }
            self.produce(chunk_of(group.own_block(self.m), chunks, chunk), parts.part(group.index));
            self.finish(StreamRole::Comm, parts, own_rows);
        }
    }
}
