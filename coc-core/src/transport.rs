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

/// The shared memory of one round: a slot for each rank, adjacent and in rank order, and one for their totals.
#[derive(Clone, Copy)]
pub struct Stage {
    /// The first byte of rank 0's slot.
    pub start: *mut u8,
    /// The length of each slot.
    pub slot_bytes: usize,
    /// The first byte of the slot that [`StageStep::Reduce`] writes.
    pub totals: *mut u8,
}

impl Stage {
    /// The first byte of `rank`'s slot.
    pub fn slot(&self, rank: usize) -> *mut u8 {
        self.start.wrapping_add(rank * self.slot_bytes)
    }
}

/// What a rank does with the stage of a tile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StageStep {
    /// It writes its own part of the ranks' slots, which no peer reads meanwhile.
    Fill,
    /// It reads any of the ranks' slots, and writes its own share of the totals.
    Reduce,
    /// It reads the totals if there was a `Reduce`, and else any of the ranks' slots. No peer writes them meanwhile.
    Drain,
}

/// Stages that all ranks fill and drain in lock-step, so that kernels can work in shared memory directly.
pub trait SharedStages: Send + Sync {
    /// The length of a slot, which depends only on the number of ranks.
    fn slot_bytes(&self) -> usize;

    /// Collective: takes each of `tiles` through its steps, of which `Reduce` is one only if `reduces`. A tile's
    /// step follows all ranks' previous one. `work` gets the step, the index of the tile, and its stage.
    fn run_pipelined(
        &self,
        tiles: usize,
        reduces: bool,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()>;
}
