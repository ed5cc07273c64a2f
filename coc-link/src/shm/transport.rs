//! Moves messages of any size through the bounded stages. A rank divides its slot among what it sends, and rounds
//! go on until no rank has more.

use std::ops::Range;

use coc_core::schedule::Buffers;
use coc_core::{Error, Message, Result};

use super::rounds::{InlinePayload, Rounds};
use super::segment::Segment;

/// A round moves no more than this for each peer, so that it is read while still in cache.
const MAX_BYTES_PER_ROUND: usize = 512 << 10;

/// How a sender divides its slot: into a part for each of `count` ranks that lie `stride` apart from `first`. It
/// travels with each round. One part serves all who get the same region, as in a gather.
#[derive(Clone, Copy)]
struct Parts {
    first: usize,
    stride: usize,
    count: usize,
}

impl Parts {
    fn of(sends: &[Message]) -> Self {
        if sends.iter().all(|send| send.region == sends[0].region) {
            return Self { first: 0, stride: 1, count: 1 };
        }
        let peers = sends.iter().map(|send| send.peer);
        let (first, last) = (peers.clone().min().unwrap_or(0), peers.clone().max().unwrap_or(0));
        let stride = peers.map(|peer| peer - first).fold(0, gcd).max(1);
        Self { first, stride, count: (last - first) / stride + 1 }
    }

    fn to_payload(self, has_more: bool) -> InlinePayload {
        let words = [has_more.into(), self.first, self.stride, self.count];
        std::array::from_fn(|index| words.get(index).map_or(0, |&word| word as u32))
    }

    fn from_payload([_, first, stride, count, ..]: InlinePayload) -> Self {
        Self { first: first as usize, stride: stride.max(1) as usize, count: count.max(1) as usize }
    }

    /// Where in the slot the part for `receiver` starts, and which bytes of `message` it holds in turn `turn`.
    fn piece(
        self,
        slot_bytes: usize,
        receiver: usize,
        message: &Message,
        turn: usize,
    ) -> (usize, Range<usize>) {
        let part_bytes = (slot_bytes / self.count.next_power_of_two()).min(MAX_BYTES_PER_ROUND);
        let part = (receiver.saturating_sub(self.first) / self.stride).min(self.count - 1);
        let [start, end] = [turn, turn + 1].map(|turn| message.region.bytes().min(turn * part_bytes));
        (part * part_bytes, start..end)
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if a == 0 { b } else { gcd(b % a, a) }
}

/// Collective: one step of a schedule, which has at most one message to and from each peer.
///
/// # Safety
///
/// The regions must be valid and packed, and the caller must have the right to use `rounds`, which are `rank`'s.
pub unsafe fn exchange_messages(
    rounds: &impl Rounds<Error = Error>,
    segment: &Segment,
    rank: usize,
    [sends, receives]: [&[Message]; 2],
    buffers: &Buffers,
) -> Result<()> {
    let own = Parts::of(sends);
    let sends = if own.count == 1 { &sends[..sends.len().min(1)] } else { sends };
    let address = |message: &Message, byte| buffers.resolve(message.region).ptr.wrapping_add(byte);
    for turn in 0.. {
        let (stage, mut has_more) = (segment.stage(rounds.next_round()), false);
        for send in sends {
            let (offset, bytes) = own.piece(stage.slot_bytes, send.peer, send, turn);
            let (from, to) = (address(send, bytes.start), stage.slot(rank).wrapping_add(offset));
            // SAFETY: the piece lies in a valid packed region, and fits a part of this rank's slot, which is its
            // own to write until the round is published.
            unsafe { from.copy_to_nonoverlapping(to, bytes.len()) };
            has_more |= bytes.end < send.region.bytes();
        }
        let round = rounds.exchange(own.to_payload(has_more))?;
        let payload_of = |peer: usize| segment.states()[peer].flag.read_payload(round);
        for receive in receives {
            let parts = Parts::from_payload(payload_of(receive.peer));
            let (offset, bytes) = parts.piece(stage.slot_bytes, rank, receive, turn);
            let (from, to) = (stage.slot(receive.peer).wrapping_add(offset), address(receive, bytes.start));
            // SAFETY: the piece lies in a valid packed region, and fits a part. The round is complete, so its
            // slots are only read.
            unsafe { from.copy_to_nonoverlapping(to, bytes.len()) };
        }
        if (0..segment.states().len()).all(|peer| payload_of(peer)[0] == 0) {
            break;
        }
    }
    Ok(())
}
