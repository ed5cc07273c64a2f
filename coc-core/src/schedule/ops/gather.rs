//! All-gathers, with or without a GEMM after them.

use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer, PIECES_IN_FLIGHT, chunk_of};
use crate::{Group, StreamRole, row_block};

impl Composer<'_> {
    /// Gathers all rows at once, or in `chunks`.
    pub(super) fn gather_rows(&mut self, group: Group, chunks: Option<usize>) {
        let gather = |this: &mut Self| match chunks {
            None => this.gather_whole(group),
            Some(chunks) if this.takes_chunks(group) => this.gather_in_chunks(group, chunks),
            Some(chunks) => this.gather_in_pieces(group, chunks),
        };
        gather(self);
        if self.problem.gathers_twice() {
            (self.gathered, self.only_keeps) = ((self.input.dtype, self.input.cols), true);
            gather(self);
        }
    }

    fn gather_whole(&mut self, group: Group) {
        let (dtype, cols) = self.gathered;
        let all = self.gather_target().unwrap_or_else(|| self.steps.workspace(dtype, self.m, cols));
        self.steps.gather_blocks(StreamRole::Main, group, self.native(group), self.blocks, self.input, all);
        self.consume(0..self.m, all);
    }

    /// By messages. The rank's own rows are used at once. Each step then sends them one rank further on, and
    /// brings another rank's while the previous piece is used.
    fn gather_in_pieces(&mut self, group: Group, chunks: usize) {
        let ((dtype, cols), blocks) = (self.gathered, self.blocks);
        let (max_rows, rounds) = self.pieces(chunks);
        let target = self.gather_target();
        let arrivals = PIECES_IN_FLIGHT.min(chunks * (group.size - 1));
        let recv_buffers =
            self.steps.ring(arrivals, dtype, if target.is_some() { 0 } else { max_rows }, cols);
        let sends_input = self.input.packed && self.input.dtype == dtype;
        let staged_rows = if sends_input { 0 } else { max_rows };
        let send_buffers = self.steps.ring(CHUNKS_IN_FLIGHT.min(chunks), dtype, staged_rows, cols);
        let mut piece = 0;
        for chunk in 0..rounds {
            let own = self.input.slice_rows(row_block(self.input.rows, rounds, chunk));
            let send = if sends_input { own } else { send_buffers.slot(chunk).slice_rows(0..own.rows) };
            self.steps.copy(StreamRole::Comm, own, send);
            let mut ready = (
                chunk_of(blocks.of(group.index), rounds, chunk),
                if own.dtype == dtype { own } else { send },
            );
            for distance in 1..group.size {
                let (to, from) = group.neighbours(distance);
                let rows = chunk_of(blocks.of(from), rounds, chunk);
                let receive = match target {
                    Some(target) => target.slice_rows(rows.clone()),
                    None => recv_buffers.slot(piece).slice_rows(0..rows.len()),
                };
                piece += 1;
                self.steps.send_recv(StreamRole::Comm, group, [(to, send)], [(from, receive)]);
                self.consume(ready.0, ready.1);
                ready = (rows, receive);
            }
            self.consume(ready.0, ready.1);
        }
    }

    /// Shards are padded to the widest, so that they gather as equal row blocks. One that counts make wider than an
    /// even shard goes in several rounds.
    pub(super) fn gather_columns(&mut self, group: Group, chunks: usize) {
        let (stream, stack_rows) = (self.comm_stream(), group.size * self.m.div_ceil(chunks));
        let (max_cols, rounds) = self.pieces(1);
        let stack = self.steps.workspace(self.input.dtype, stack_rows, max_cols);
        for (chunk, round) in (0..chunks).flat_map(|chunk| (0..rounds).map(move |round| (chunk, round))) {
            let rows = row_block(self.m, chunks, chunk);
            let all = stack.slice_rows(0..group.size * rows.len());
            let own = all.piece(group.index, rows.len());
            let input =
                self.input.slice_rows(rows.clone()).slice_cols(row_block(self.input.cols, rounds, round));
            self.steps.copy(stream, input, own.slice_cols(0..input.cols));
            self.steps.gather(stream, group, self.native(group), own, all);
            for index in 0..group.size {
                let cols = chunk_of(self.blocks.of(index), rounds, round);
                let shard = all.piece(index, rows.len()).slice_cols(0..cols.len());
                self.steps.copy(stream, shard, self.output.slice_rows(rows.clone()).slice_cols(cols));
            }
        }
    }
}
