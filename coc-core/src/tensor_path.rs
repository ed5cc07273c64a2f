//! The ways in which a link can move tensors that lie in host memory.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;

/// What a [`Link`](crate::Link) offers to the CPU backend. Devices have their vendors' libraries instead.
pub enum TensorPath {
    /// The ranks are on one host.
    SharedMemory(Arc<dyn SharedStages>),
    /// The ranks reach each other through MPI.
    Mpi(Box<dyn TransferBuffer>),
}

/// The shared memory of one round: a slot for each rank, adjacent and in rank order.
#[derive(Clone, Copy)]
pub struct Stage {
    /// The first byte of rank 0's slot.
    pub start: *mut u8,
    /// The length of each slot.
    pub slot_bytes: usize,
}

impl Stage {
    /// The first byte of `rank`'s slot.
    pub fn slot(&self, rank: usize) -> *mut u8 {
        self.start.wrapping_add(rank * self.slot_bytes)
    }
}

/// What a rank does with the stage of a round.
pub enum StageStep {
    /// It writes its own part, which no peer reads meanwhile.
    Fill,
    /// It reads any part, which no peer writes meanwhile.
    Drain,
}

/// Stages that all ranks fill and drain in lock-step. `work` gets the step, the index of the round, and its stage.
pub trait SharedStages: Send + Sync {
    /// The length of a slot, which depends only on the number of ranks.
    fn slot_bytes(&self) -> usize;

    /// Collective: runs `rounds` rounds. Each is filled before the previous one is drained.
    fn run_pipelined(
        &self,
        rounds: usize,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()>;

    /// Collective: runs one round after another, at least one, until every rank has had its own `rounds`.
    fn run_at_least(&self, rounds: usize, work: &mut dyn FnMut(StageStep, usize, Stage)) -> Result<()>;
}

/// Memory of the link's own, parts of which are sent and received without blocking.
pub trait TransferBuffer: Send {
    /// The memory, unless a transfer is under way.
    fn idle_bytes(&mut self) -> Option<&mut Vec<u8>>;

    /// Starts to send `range`. It must not overlap a range that is being received.
    fn send(&mut self, range: Range<usize>, peer: usize) -> Result<()>;

    /// Starts to receive `range`. It must not overlap another transfer's.
    fn receive(&mut self, range: Range<usize>, peer: usize) -> Result<()>;

    /// Waits until all transfers have ended, the domain has failed, or the link's timeout has passed.
    fn wait(&mut self) -> Result<()>;
}
