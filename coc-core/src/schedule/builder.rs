//! What the composer writes with: it lays out the workspace, and hands on each step in program order.

use super::region::slice_of;
use super::{Action, Buffer, Region, Schedule};
use crate::{DType, Kernel, Message, Problem, StreamRole};

/// Where the steps go.
pub(super) trait Sink {
    fn push(&mut self, stream: StreamRole, action: Action);

    /// An empty list for the next step, which has at most two.
    fn message_list(&mut self) -> Vec<Message> {
        Vec::new()
    }
}

pub(super) struct Builder<'a> {
    pub sink: &'a mut dyn Sink,
    pub workspace_bytes: usize,
    pub window_bytes: usize,
    problem: &'a Problem,
}

/// Buffers that chunks take round robin. A reuse is ordered by events, like any other hazard.
pub(super) struct Ring {
    offset: usize,
    is_in_window: bool,
    slots: usize,
    dtype: DType,
    shape: (usize, usize),
}

impl Ring {
    pub fn slot(&self, index: usize) -> Region {
        let offset = self.offset + index % self.slots * self.slot_bytes();
        let cols = self.shape.1;
        let buffer = if self.is_in_window {
            Buffer::Window { offset, cols }
        } else {
            Buffer::Workspace { offset, cols }
        };
        Region::whole(buffer, self.dtype, self.shape, true)
    }

    fn slot_bytes(&self) -> usize {
        (self.shape.0 * self.shape.1 * self.dtype.size()).next_multiple_of(Schedule::ALIGNMENT)
    }
}

impl<'a> Builder<'a> {
    pub fn new(sink: &'a mut dyn Sink, problem: &'a Problem) -> Self {
        Self { sink, workspace_bytes: 0, window_bytes: 0, problem }
    }

    pub fn workspace(&mut self, dtype: DType, rows: usize, cols: usize) -> Region {
        self.ring(1, dtype, rows, cols).slot(0)
    }

    pub fn ring(&mut self, slots: usize, dtype: DType, rows: usize, cols: usize) -> Ring {
        let ring =
            Ring { offset: self.workspace_bytes, is_in_window: false, slots, dtype, shape: (rows, cols) };
        self.workspace_bytes += slots * ring.slot_bytes();
        ring
    }

    /// Its extents, and those of any before it, must be the same on all ranks.
    pub fn window_ring(&mut self, slots: usize, dtype: DType, rows: usize, cols: usize) -> Ring {
        let ring = Ring { offset: self.window_bytes, is_in_window: true, slots, dtype, shape: (rows, cols) };
        self.window_bytes += slots * ring.slot_bytes();
        ring
    }

    pub fn kernel(&mut self, stream: StreamRole, kernel: Kernel<Region>) {
        if kernel.output().bytes() > 0 {
            self.sink.push(stream, Action::Kernel(kernel));
        }
    }

    /// Copies, or rounds, widens or quantises if the dtypes differ.
    pub fn copy(&mut self, stream: StreamRole, from: Region, to: Region) {
        if from != to {
            self.kernel(
                stream,
                self.problem.convert((from, from.dtype), (to, to.dtype), slice_of(self.problem)),
            );
        }
    }
}
