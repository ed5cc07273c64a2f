//! The protocol by which ranks compare their calls without waiting for each other.
//!
//! Each rank posts the signature of every call in a ring of its own, and then compares it with those of the
//! peers that have posted that call already. Of any two ranks, at least one sees the other's post. So two
//! ranks whose calls differ never both go on to queue them.
//!
//! `tests/loom.rs` compiles this file over loom's atomics, so it must use no others.

use coc_core::Signature;

use super::atomic::{AtomicU32, Ordering, fence};

/// One place in a ring.
pub type RingEntry = [AtomicU32; Signature::WORDS];

/// How far a rank has come. Both counts wrap, and all zeros is the starting state.
#[derive(Default)]
#[repr(C)]
pub struct RingCounts {
    posted: AtomicU32,
    /// The calls in which it found no difference. It reads no peer's entry for those again.
    compared: AtomicU32,
}

/// One rank's posts. The ring's length is a power of two, so that it divides the counts' range.
#[derive(Clone, Copy)]
pub struct SignatureRing<'a> {
    pub counts: &'a RingCounts,
    pub entries: &'a [RingEntry],
}

impl SignatureRing<'_> {
    /// Whether this rank's next post would overwrite an entry that `peer` has yet to read.
    pub fn is_a_lap_ahead_of(&self, peer: &Self) -> bool {
        self.lead_over(peer) >= self.entries.len() as i32
    }

    /// Whether `peer` has made all of this rank's calls, and has found no difference.
    pub fn is_confirmed_by(&self, peer: &Self) -> bool {
        self.lead_over(peer) <= 0
    }

    /// Posts this rank's next call, and gives `compare` the signature of each peer that has posted it too.
    /// This rank must be a lap ahead of none.
    pub fn post<E>(
        &self,
        own: Signature,
        peers: impl Iterator<Item = (usize, Self)>,
        mut compare: impl FnMut(usize, Signature) -> Result<(), E>,
    ) -> Result<(), E> {
        let call = self.counts.posted.load(Ordering::Relaxed).wrapping_add(1);
        for (word, value) in self.entry(call).iter().zip(own.to_words()) {
            word.store(value, Ordering::Relaxed);
        }
        self.counts.posted.store(call, Ordering::Release);
        // With the peer's own fence, either it sees this post or this rank sees its post.
        fence(Ordering::SeqCst);
        for (rank, peer) in peers {
            if peer.counts.posted.load(Ordering::Acquire).wrapping_sub(call).cast_signed() >= 0 {
                let theirs = peer.entry(call).each_ref().map(|word| word.load(Ordering::Relaxed));
                compare(rank, Signature::from_words(theirs))?;
            }
        }
        self.counts.compared.store(call, Ordering::Release);
        Ok(())
    }

    fn entry(&self, call: u32) -> &RingEntry {
        &self.entries[call as usize % self.entries.len()]
    }

    fn lead_over(&self, peer: &Self) -> i32 {
        let posted = self.counts.posted.load(Ordering::Relaxed);
        posted.wrapping_sub(peer.counts.compared.load(Ordering::Acquire)).cast_signed()
    }
}
