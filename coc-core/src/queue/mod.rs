//! The vendor-neutral half of a device that queues work on streams.
//!
//! A vendor implements [`Runtime`] (memory, streams, events) and [`Vendor`] (kernels, collectives), and
//! [`open`] makes a [`Backend`](crate::Backend) of them.
//!
//! Every call outside a capture ends by recording one event, its backend's *timeline*. A change of stream,
//! a tensor that another context used last, and the freeing of memory all wait for that event.

mod backend;
mod call;
mod exit_guard;
mod handles;
mod health;
mod memory;
mod milestones;
mod vendor;
mod watchdog;
mod work;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

pub use backend::open;
pub use call::Queue;
pub use exit_guard::Reported;
pub use vendor::{Event, Runtime, Vendor};

use crate::{Deadline, Link, Result, Stopwatch};

/// How a wait trades the processor for noticing the end soon.
#[derive(Clone, Copy)]
struct Pace {
    /// How long it keeps the processor.
    busy: Duration,
    /// It then sleeps for the time so far divided by this.
    divisor: u32,
}

impl Pace {
    const THRIFTY: Self = Self { busy: Duration::from_micros(500), divisor: 64 };
    /// For the wait that callers time their work by. Even the shortest sleep takes some 60 microseconds.
    const PROMPT: Self = Self { busy: Duration::from_millis(20), divisor: 512 };

    fn sleep_after(self, waited: Duration) -> Option<Duration> {
        (waited >= self.busy).then(|| (waited / self.divisor).min(Duration::from_millis(2)))
    }

    fn poll(
        self,
        link: &dyn Link,
        progress: impl Fn() -> u64,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut deadline = Deadline::new(link.timeout());
        let look = |waited| {
            if is_done()? {
                return Ok(true);
            }
            // Between hosts, looking for failure is also what reads the peers' answers.
            if waited < self.busy && link.on_one_host() {
                return link.known_failure().map_or(Ok(false), Err);
            }
            link.failure().map_or_else(crate::interrupt::check, Err)?;
            if deadline.has_passed(progress()) { Err(link.overdue()) } else { Ok(false) }
        };
        self.poll_for(Duration::MAX, look).map(drop)
    }

    fn poll_for(self, limit: Duration, mut is_done: impl FnMut(Duration) -> Result<bool>) -> Result<bool> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let waited = stopwatch.elapsed();
            if is_done(waited)? {
                return Ok(true);
            } else if waited >= limit {
                return Ok(false);
            }
            self.sleep_after(waited).map_or_else(thread::yield_now, thread::sleep);
        }
    }
}

/// Asks `is_done` until it says so, the domain fails, or no peer has progressed for the link's timeout.
pub fn poll(link: &dyn Link, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    Pace::THRIFTY.poll(link, || link.peers_progress(), is_done)
}

/// Whether `is_done`, which is told the time so far, said so within `limit`.
pub fn poll_for(limit: Duration, is_done: impl FnMut(Duration) -> Result<bool>) -> Result<bool> {
    Pace::THRIFTY.poll_for(limit, is_done)
}

/// Locks even after a panic, which only a caller's kernel can cause, and which leaves the state whole.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_wait_oversleeps_by_at_most_half_a_percent_and_a_long_one_does_sleep() {
        let waking = Duration::from_micros(60);
        for waited in (0..100_000).map(|step| step * Duration::from_micros(50)) {
            let late = Pace::PROMPT.sleep_after(waited).map_or(Duration::ZERO, |sleep| sleep + waking);
            assert!(late <= waited / 200, "{late:?} late after {waited:?}");
        }
        assert!(Pace::PROMPT.sleep_after(Duration::from_secs(1)) > Some(Duration::from_millis(1)));
    }
}
