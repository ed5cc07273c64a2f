//! Notices overdue work and dead peers while nobody is calling.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(25);

// We never see a graph launched, so a captured call writes these to a word of host memory, at its start and end.
pub(super) const RUNNING: u32 = 1;
pub(super) const IDLE: u32 = 0;
/// What the watchdog turns `RUNNING` into, so that it can tell one replayed call from the next.
const SEEN: u32 = 2;

/// Since when queued work, and a replayed call, have been seen to wait.
#[derive(Default)]
pub(super) struct Progress {
    queued: Option<Instant>,
    replayed: Option<Instant>,
}

impl Progress {
    /// The longer of the two waits. `advanced` says whether the queue has moved or is empty.
    pub fn stalled_for(&mut self, advanced: bool, replay_word: Option<&AtomicU32>, now: Instant) -> Duration {
        self.queued = (!advanced).then(|| self.queued.unwrap_or(now));
        let replay =
            replay_word.map(|word| word.compare_exchange(RUNNING, SEEN, Ordering::AcqRel, Ordering::Acquire));
        self.replayed = match replay {
            Some(Ok(_)) => Some(now),
            Some(Err(SEEN)) => self.replayed,
            _ => None,
        };
        self.queued.into_iter().chain(self.replayed).min().map_or(Duration::ZERO, |since| now - since)
    }
}

/// A thread that stops on drop.
pub(super) struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    /// Calls `is_healthy` on every tick, until it says no.
    pub fn start(mut is_healthy: impl FnMut() -> bool + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch =
            move || while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) && is_healthy() {};
        match thread::Builder::new().name("coc-watchdog".into()).spawn(watch) {
            Ok(thread) => Ok(Self(Some((stop, thread)))),
            Err(error) => Err(Error::setup(format!("cannot start the watchdog: {error}"))),
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stall seen at each second. `device` acts just before it, and says whether the queue advanced.
    fn stalls(device: impl Fn(u64, &AtomicU32) -> bool) -> Vec<u64> {
        let (word, mut progress, start) = (AtomicU32::new(IDLE), Progress::default(), Instant::now());
        let look = |second| {
            progress
                .stalled_for(device(second, &word), Some(&word), start + Duration::from_secs(second))
                .as_secs()
        };
        (0..5).map(look).collect()
    }

    #[test]
    fn a_stall_counts_from_the_first_look_without_progress() {
        assert_eq!(stalls(|second, _| second == 1), [0, 0, 0, 1, 2]);
    }

    #[test]
    fn replays_back_to_back_are_no_stall_but_one_that_stays_is() {
        let seen = stalls(|second, word| {
            match second {
                0 | 1 => word.store(RUNNING, Ordering::Relaxed),
                4 => word.store(IDLE, Ordering::Relaxed),
                _ => {}
            }
            true
        });
        assert_eq!(seen, [0, 0, 1, 2, 0]);
    }
}
