//! Counts a backend's work, to tell which of it is known to have ended well.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;

// We never see a graph launched, so a captured call writes these to a word of host memory, at its start and end.
pub(super) const STARTED: u32 = 1;
pub(super) const ENDED: u32 = 2;
// The host replaces them with these, so that it can tell one replayed call from the next.
const IDLE: u32 = 0;
const RUNNING: u32 = 3;

#[derive(Default)]
pub(super) struct Work {
    /// Queued collective calls, and the times that a replayed one was seen to start or end.
    count: AtomicU64,
    /// How much of that had ended while the domain was open. The rest is lost if the domain closes.
    vouched: AtomicU64,
    /// The replays' part of `count`. Its lock makes reading the word and counting it one step.
    replays: Mutex<u64>,
}

/// The work at one moment.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Snapshot {
    count: u64,
    /// It grows whenever a replayed call starts or ends.
    pub replays: u64,
    pub is_replaying: bool,
}

impl Work {
    /// Counts a call that has recorded the completion event.
    pub fn add(&self) {
        self.count.fetch_add(1, Ordering::Release);
    }

    pub fn snapshot(&self, replay_word: Option<&AtomicU32>) -> Snapshot {
        let mut replays = self.replays.lock();
        let seen =
            |word| [(STARTED, RUNNING), (ENDED, IDLE)].iter().find(|pair| pair.0 == word).map(|pair| pair.1);
        let read = replay_word
            .map_or(Err(IDLE), |word| word.fetch_update(Ordering::AcqRel, Ordering::Acquire, seen));
        if read.is_ok() {
            *replays += 1;
            self.add();
        }
        let is_replaying = matches!(read, Ok(STARTED) | Err(RUNNING));
        Snapshot { count: self.count.load(Ordering::Acquire), replays: *replays, is_replaying }
    }

    pub fn is_vouched_for(&self, snapshot: Snapshot) -> bool {
        self.vouched.load(Ordering::Acquire) >= snapshot.count
    }

    /// Notes that the snapshot's queued calls have ended well, and so has its replay unless that was running.
    pub fn vouch_for(&self, snapshot: Snapshot) {
        if !snapshot.is_replaying {
            self.vouched.fetch_max(snapshot.count, Ordering::AcqRel);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replays_back_to_back_are_progress_and_only_one_that_has_ended_is_vouched_for() {
        let (work, word) = (Work::default(), AtomicU32::new(IDLE));
        let look = |written: Option<u32>| {
            written.inspect(|&value| word.store(value, Ordering::Relaxed));
            let snapshot = work.snapshot(Some(&word));
            work.vouch_for(snapshot);
            (snapshot.replays, work.is_vouched_for(snapshot))
        };
        assert_eq!(
            [None, Some(STARTED), Some(STARTED), None, Some(ENDED), None].map(look),
            [(0, true), (1, false), (2, false), (2, false), (3, true), (3, true)]
        );
    }
}
