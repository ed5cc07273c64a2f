//! How a link moves tensors that lie in host memory. Devices have their vendors' libraries instead.

use crate::schedule::Buffers;
use crate::{Message, Result};

/// Carries the sends and receives of a schedule, one step at a time.
pub trait Transport: Send {
    /// Starts a step's transfers, and may also finish them. No other step's are under way.
    ///
    /// # Safety
    ///
    /// The messages' regions must stay valid, and untouched, until `finish` returns.
    unsafe fn start(&mut self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()>;

    /// Waits for the transfers under way, if any. Even on failure, their regions are then left alone.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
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

/// Stages that all ranks fill and drain in lock-step, so that kernels can work in shared memory directly.
pub trait SharedStages: Send + Sync {
    /// The length of a slot, which depends only on the number of ranks.
    fn slot_bytes(&self) -> usize;

    /// Collective: runs `rounds` rounds. Each is filled before the previous one is drained. `work` gets the
    /// step, the index of the round, and its stage.
    fn run_pipelined(
        &self,
        rounds: usize,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()>;
}
