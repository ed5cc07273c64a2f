//! The 2D op: an all-gather along one axis of a grid, a GEMM, and a reduce-scatter along the other.

use std::ops::Range;

use crate::schedule::composer::{CHUNKS_IN_FLIGHT, Composer, chunk_of};
use crate::{CollectiveKind, Epilogue, Group, row_block};

impl Composer<'_> {
    /// The gathered rows are cut into `cells` that both axes can divide, and a chunk is the same
    /// slice of every cell. The gather of one chunk precedes the scatter of the one before.
    pub(super) fn two_axes(&mut self, gather: Group, scatter: Group, cells: usize, chunks: usize) {
        let (stream, cell_rows) = (self.comm_stream(), self.m / cells);
        let max_rows = cells * cell_rows.div_ceil(chunks);
        let slots = CHUNKS_IN_FLIGHT.min(chunks);
        let inputs = self.steps.ring(slots, self.gathered.0, max_rows, self.gathered.1);
        let partials = self.steps.ring(slots, self.partial, max_rows, self.n);
        let by_vendor = self.vendor_sums(scatter);
        let received_rows = if by_vendor { max_rows / scatter.size } else { max_rows };
        let received = self.steps.workspace(self.partial, received_rows, self.n);
        // The runs of rows that a chunk takes from an operand with `rows` rows.
        let runs = |rows: usize, chunk: usize| -> Vec<Range<usize>> {
            let run_rows = if chunks == 1 { rows } else { cell_rows };
            let run = |start| chunk_of(start..start + run_rows, chunks, chunk);
            (0..rows).step_by(run_rows).map(run).collect()
        };
        let gather_chunk = |this: &mut Self, chunk: usize| {
            let all = inputs.slot(chunk).slice_rows(0..cells * row_block(cell_rows, chunks, chunk).len());
            let own = if chunks == 1 { this.input } else { all.slice_rows(gather.own_block(all.rows)) };
            for (index, run) in runs(this.input.rows, chunk).into_iter().enumerate() {
                this.steps.copy(stream, this.input.slice_rows(run.clone()), own.piece(index, run.len()));
            }
            this.steps.gather(stream, gather, this.native(gather), own, all);
            all
        };
        let mut next = gather_chunk(self, 0);
        for chunk in 0..chunks {
            let gathered = next;
            if chunk + 1 < chunks {
                next = gather_chunk(self, chunk + 1);
            }
            let partial = partials.slot(chunk).slice_rows(0..gathered.rows);
            self.gemm(gathered, Epilogue::NONE, partial);
            let parts = if by_vendor {
                let block = received.slice_rows(0..gathered.rows / scatter.size);
                self.steps.native(stream, CollectiveKind::ReduceScatter, scatter, partial, block)
            } else {
                self.steps.collect_parts(stream, scatter, partial, received)
            };
            for (index, run) in runs(self.output.rows, chunk).into_iter().enumerate() {
                self.finish(stream, parts.slice_rows(index * run.len()..(index + 1) * run.len()), run);
            }
        }
    }
}
