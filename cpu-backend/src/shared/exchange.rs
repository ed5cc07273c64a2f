//! Messages of any size between any ranks, through the bounded stages.

use coc_core::schedule::Buffers;
use coc_core::{Link, Message, Result};

use super::SharedLink;
use crate::composed::Transport;

/// A round moves no more than this for each peer, so that it is read while still in cache.
const MAX_BYTES_PER_ROUND: usize = 512 << 10;

impl Transport for SharedLink {
    /// A rank's slot has a part for each peer. Rounds go on until no rank has more to send.
    unsafe fn start(&self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        let mut session = self.session()?;
        let part_bytes = (self.slot_bytes() / self.size().next_power_of_two()).min(MAX_BYTES_PER_ROUND);
        for done in (0..).step_by(part_bytes) {
            let piece = |message: &Message| {
                let bytes = message.region.bytes().saturating_sub(done).min(part_bytes);
                (buffers.resolve(message.region).ptr.wrapping_add(done), bytes)
            };
            let stage = session.next_stage();
            for (send, (from, bytes)) in
                sends.iter().map(|send| (send, piece(send))).filter(|(_, piece)| piece.1 > 0)
            {
                // SAFETY: the piece lies in a valid packed region, and fits this rank's own slot.
                unsafe {
                    stage.slot(self.rank()).add(send.peer * part_bytes).copy_from_nonoverlapping(from, bytes)
                };
            }
            let more = sends.iter().any(|send| send.region.bytes() > done + part_bytes);
            let anyone_has_more =
                session.trade_notes([u32::from(more), 0, 0, 0, 0, 0])?.any(|note| note[0] != 0);
            for (receive, (to, bytes)) in
                receives.iter().map(|it| (it, piece(it))).filter(|(_, piece)| piece.1 > 0)
            {
                // SAFETY: the round is complete, so its slots are only read; the piece is as above.
                unsafe {
                    stage.slot(receive.peer).add(self.rank() * part_bytes).copy_to_nonoverlapping(to, bytes)
                };
            }
            if !anyone_has_more {
                break;
            }
        }
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}
