//! The protocol that orders all accesses to shared memory.
//!
//! All ranks go through the same numbered rounds. In each, a rank writes its part of the round's
//! stage, publishes the round's number, waits until all have published it, and reads the stage.
//!
//! A rank may write and publish one round ahead of the one that it has yet to read. Writing round
//! `r` therefore follows a wait for `r - 2`, and a peer that published `r - 2` has read `r - 4`.
//! So four stages in rotation need no second flag to say that a stage is free again.
//!
//! A stage's totals are written between the wait for its round `r` and the publishing of `r + 1`, and read before
//! `r + 3` is published. Their next writing follows a wait for `r + 4`.
//!
//! `tests/loom.rs` compiles this file over loom's atomics, so it must use no others.

use coc_core::{Signature, StageStep};

use super::atomic::{AtomicU32, Ordering, fence};

/// The stages in rotation.
pub const STAGES: usize = 4;

/// A few words that travel in the same cache line as the flag.
pub type InlinePayload = [u32; Signature::WORDS];

/// What one rank shows to the others. All zeros is its starting state.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Flag {
    /// The last round published. It wraps.
    round: AtomicU32,
    /// By the round's parity. No rank runs ahead of a round that has a payload, so two are enough.
    payloads: [[AtomicU32; Signature::WORDS]; 2],
}

impl Flag {
    /// The payload of a round that was seen to be published.
    pub fn read_payload(&self, round: u32) -> InlinePayload {
        self.payloads[round as usize % 2].each_ref().map(|word| word.load(Ordering::Relaxed))
    }

    /// Whether `round` is published; if so, what preceded it is visible.
    pub fn has_reached(&self, round: u32) -> bool {
        is_reached(self.round.load(Ordering::Acquire), round)
    }
}

/// What all ranks sleep on. The rank that completes a round rings it, so a wait is one sleep however many are late.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Bell {
    /// How often it has rung. It wraps.
    pub rings: AtomicU32,
    /// The ranks that are asleep until `rings` changes.
    sleepers: AtomicU32,
}

/// One rank's way through the rounds. The implementor waits and wakes; the provided methods order the accesses.
/// Only one of a rank's threads may use it at a time.
pub trait Rounds {
    type Error;

    fn own_flag(&self) -> &Flag;

    fn peers_flags(&self) -> impl Iterator<Item = &Flag>;

    fn bell(&self) -> &Bell;

    /// A private copy of the flag's round. Peers spin on the flag, so reading that would miss the cache.
    fn last_round(&self) -> &AtomicU32;

    /// Wakes those who sleep on the bell.
    fn wake(&self);

    /// Waits until every peer's flag has reached `round`.
    fn wait(&self, round: u32) -> Result<(), Self::Error>;

    /// The round whose stage this rank may now write.
    fn next_round(&self) -> u32 {
        self.last_round().load(Ordering::Relaxed).wrapping_add(1)
    }

    /// Releases all that this rank wrote and read so far, and wakes those who wait for that.
    fn publish(&self, round: u32) {
        let flag = self.own_flag();
        self.last_round().store(round, Ordering::Relaxed);
        flag.round.store(round, Ordering::Release);
        // Of this fence, the peers' and a sleeper's, one comes last. Either the sleeper then sees the round
        // complete, or a publisher sees that and the sleeper.
        fence(Ordering::SeqCst);
        if self.bell().sleepers.load(Ordering::Relaxed) != 0 && self.is_complete(round) {
            self.bell().rings.fetch_add(1, Ordering::Relaxed);
            self.wake();
        }
    }

    /// Whether all peers have published `round`.
    fn is_complete(&self, round: u32) -> bool {
        self.peers_flags().all(|flag| flag.has_reached(round))
    }

    /// Unless all peers have published `round`, calls `block` with the number of rings, which must change.
    fn sleep(&self, round: u32, block: impl FnOnce(u32)) {
        let Bell { rings, sleepers } = self.bell();
        sleepers.fetch_add(1, Ordering::Relaxed);
        let seen = rings.load(Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !self.is_complete(round) {
            block(seen);
        }
        sleepers.fetch_sub(1, Ordering::Relaxed);
    }

    /// Publishes the next round with `payload`, and waits for it. Its payloads and its stage may then be
    /// read, until this rank publishes again.
    fn exchange(&self, payload: InlinePayload) -> Result<u32, Self::Error> {
        let round = self.next_round();
        let words = &self.own_flag().payloads[round as usize % 2];
        words.iter().zip(payload).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        self.publish(round);
        self.wait(round).map(|()| round)
    }

    /// Takes each of `tiles` through a round: `work` gets the step, the tile and the round. A tile is
    /// filled before the last one is drained, so that a rank that is a little behind holds nobody up.
    fn run_ahead(
        &self,
        tiles: usize,
        mut work: impl FnMut(StageStep, usize, u32) -> Result<(), Self::Error>,
    ) -> Result<(), Self::Error> {
        let first = self.next_round();
        let round_of = |tile: usize| first.wrapping_add(tile as u32);
        for tile in 0..=tiles {
            if tile < tiles {
                work(StageStep::Fill, tile, round_of(tile))?;
                self.publish(round_of(tile));
            }
            if let Some(filled) = tile.checked_sub(1) {
                self.wait(round_of(filled))?;
                work(StageStep::Drain, filled, round_of(filled))?;
            }
        }
        Ok(())
    }

    /// As `run_ahead`, with a `Reduce` between a tile's two steps. A round announces one tile's parts and the last
    /// one's totals, so there is only one round more than tiles.
    fn run_ahead_reducing(
        &self,
        tiles: usize,
        mut work: impl FnMut(StageStep, usize, u32) -> Result<(), Self::Error>,
    ) -> Result<(), Self::Error> {
        let Some(last) = tiles.checked_sub(1) else { return Ok(()) };
        let first = self.next_round();
        let round_of = |tile: usize| first.wrapping_add(tile as u32);
        work(StageStep::Fill, 0, first)?;
        self.publish(first);
        for tile in 0..tiles {
            if tile < last {
                work(StageStep::Fill, tile + 1, round_of(tile + 1))?;
            }
            self.wait(round_of(tile))?;
            work(StageStep::Reduce, tile, round_of(tile))?;
            self.publish(round_of(tile + 1));
            if let Some(reduced) = tile.checked_sub(1) {
                work(StageStep::Drain, reduced, round_of(reduced))?;
            }
        }
        self.wait(round_of(tiles))?;
        work(StageStep::Drain, last, round_of(last))
    }
}

fn is_reached(published: u32, round: u32) -> bool {
    published.wrapping_sub(round).cast_signed() >= 0
}

/// The stage that `round` uses.
pub fn stage_of(round: u32) -> usize {
    round as usize % STAGES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_numbers_wrap() {
        assert!(is_reached(0, u32::MAX) && is_reached(7, 7));
        assert!(!is_reached(u32::MAX, 0) && !is_reached(6, 7));
        assert_eq!(stage_of(0), (stage_of(u32::MAX) + 1) % STAGES);
    }
}
