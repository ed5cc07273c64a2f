//! Reduce-scatters, with or without a GEMM before them.

use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer, PIECES_IN_FLIGHT, chunk_of};
use crate::schedule::transfers::Parts;
use crate::{CollectiveKind, DType, Group, Problem, StreamRole, row_block};

/// Counts can give one rank all rows, and it needs room for every rank's part of them. Blocks up to this size are
/// summed in one round all the same, since a second one would cost more than the memory is worth.
const ONE_ROUND_BYTES: usize = 1 << 20;

/// The most rows of its block that a rank sums at once in an unfused scatter.
pub fn rows_in_a_round(problem: &Problem) -> usize {
    let (m, _, n) = problem.extents();
    m.div_ceil(problem.place().size).max(ONE_ROUND_BYTES / (DType::F32.size() * n.max(1))).max(1)
}

impl Composer<'_> {
    pub(super) fn scatter_whole(&mut self, group: Group) {
        let (slot, output, blocks) = (self.send_buffers(1, self.m).slot(0), self.output, self.blocks);
        let (stream, partial) = (StreamRole::Main, self.partial_for(0..self.m, slot));
        if self.vendor_sums(group) && self.native(group).takes(blocks) {
            let total = match output.packed && self.can_sum_in_output(self.partial) {
                true => output,
                false if self.sends_input() => self.steps.workspace(self.partial, output.rows, self.n),
                false => partial.slice_rows(blocks.of(group.index)),
            };
            self.steps.native_on_blocks(stream, CollectiveKind::ReduceScatter, group, blocks, total, partial);
            return self.finish(stream, Parts::one(total), 0..output.rows);
        }
        let max_rows = blocks.largest().min(rows_in_a_round(self.problem));
        let stack = self.steps.workspace(self.partial, group.size * max_rows, self.n);
        let rounds = blocks.largest().div_ceil(max_rows);
        for round in 0..rounds {
            let piece = |index| partial.slice_rows(chunk_of(blocks.of(index), rounds, round));
            let parts = self.steps.exchange_parts(stream, group, piece, stack);
            self.finish(stream, parts, row_block(output.rows, rounds, round));
        }
    }

    /// By messages. Each step makes the piece of the rank one further on and sends it. The rank's own piece
    /// comes last, which hides the final transfer.
    pub(super) fn scatter_in_pieces(&mut self, group: Group, chunks: usize) {
        let ((max_rows, rounds), blocks) = (self.pieces(chunks), self.blocks);
        let send_buffers = self.send_buffers(PIECES_IN_FLIGHT.min(chunks * (group.size - 1)), max_rows);
        let stacks =
            self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), self.partial, group.size * max_rows, self.n);
        let mut piece = 0;
        for chunk in 0..rounds {
            let own_rows = row_block(self.output.rows, rounds, chunk);
            let parts = Parts::stacked(stacks.slot(chunk), group.size, own_rows.len());
            for distance in 1..group.size {
                let (to, from) = group.neighbours(distance);
                let rows = chunk_of(blocks.of(to), rounds, chunk);
                let send = self.partial_for(rows, send_buffers.slot(piece));
                piece += 1;
                self.steps.send_recv(StreamRole::Comm, group, [(to, send)], [(from, parts.part(from))]);
            }
            self.produce(chunk_of(blocks.of(group.index), rounds, chunk), parts.part(group.index));
            self.finish(StreamRole::Comm, parts, own_rows);
        }
    }
}
