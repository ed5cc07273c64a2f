//! Yields the core, unless other work on the host has made that slow.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A yield that took this long gave a whole time slice to other work.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// After a slow yield there are none for this many times its length, which bounds the time that they lose.
const PAUSE_FACTOR: u32 = 16;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Among ranks alone, yielding is cheaper than being woken. Beside other work, a rank that yields
/// goes to the back of the queue on every call, while one that sleeps runs as soon as it is woken.
#[derive(Default)]
pub struct AdaptiveYield {
    paused_until: Mutex<Option<Instant>>,
}

impl AdaptiveYield {
    /// Yields, or returns false if the caller had better sleep.
    pub fn try_yield(&self, now: Instant) -> bool {
        let mut paused_until = self.paused_until.lock();
        if paused_until.is_some_and(|until| now < until) {
            return false;
        }
        thread::yield_now();
        let lost = now.elapsed();
        *paused_until = (lost >= TIME_SLICE).then(|| now + lost + LONGEST_PAUSE.min(lost * PAUSE_FACTOR));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_yield_stops_further_ones_for_a_while() {
        let (adaptive, before) = (AdaptiveYield::default(), Instant::now());
        thread::sleep(TIME_SLICE);
        assert!(adaptive.try_yield(before));
        assert!(!adaptive.try_yield(before + PAUSE_FACTOR * TIME_SLICE));
        assert!(adaptive.try_yield(Instant::now() + LONGEST_PAUSE));
    }
}
