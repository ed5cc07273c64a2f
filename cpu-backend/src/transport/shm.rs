//! Messages of any size between any ranks of one host, through the bounded stages.

use std::sync::Arc;

use coc_core::schedule::Buffers;
use coc_core::{Message, Result, SharedStages, StageStep};

use crate::composed::Transport;

/// A round moves no more than this for each peer, so that it is read while still in cache.
const MAX_BYTES_PER_ROUND: usize = 512 << 10;

pub(crate) struct ShmTransport {
    stages: Arc<dyn SharedStages>,
    rank: usize,
    /// A rank's slot has a part of this length for each peer.
    part_bytes: usize,
}

impl ShmTransport {
    pub fn new(stages: Arc<dyn SharedStages>, rank: usize, size: usize) -> Self {
        let part_bytes = (stages.slot_bytes() / size.next_power_of_two()).min(MAX_BYTES_PER_ROUND);
        Self { stages, rank, part_bytes }
    }
}

impl Transport for ShmTransport {
    unsafe fn start(&self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        let Self { rank, part_bytes, .. } = *self;
        let longest = sends.iter().map(|send| send.region.bytes()).max().unwrap_or(0);
        self.stages.run_at_least(longest.div_ceil(part_bytes), &mut |step, round, stage| {
            let (done, fills) = (round * part_bytes, matches!(step, StageStep::Fill));
            let messages = if fills { sends } else { receives };
            for message in messages.iter().filter(|message| message.region.bytes() > done) {
                let piece = buffers.resolve(message.region).ptr.wrapping_add(done);
                let part = |sender, receiver: usize| stage.slot(sender).wrapping_add(receiver * part_bytes);
                let (from, to) =
                    if fills { (piece, part(rank, message.peer)) } else { (part(message.peer, rank), piece) };
                // SAFETY: the piece lies in a valid packed region, and fits a part. A fill writes only this
                // rank's slot, and no rank writes to a stage that is being drained.
                unsafe { from.copy_to_nonoverlapping(to, part_bytes.min(message.region.bytes() - done)) };
            }
        })
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}
