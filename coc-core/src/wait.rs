//! Waiting with a deadline: the clock, the deadline, and the polling loop.

use std::thread;
use std::time::{Duration, Instant};

use crate::{Link, Result};

/// Measures a wait, leaving out the time in which the waiter was not running.
///
/// A job that is stopped and continued as a whole has no late rank, so its deadlines must not pass
/// meanwhile. The waiter reads the stopwatch at least every [`LONGEST_GAP`](Self::LONGEST_GAP), and a
/// longer gap between two readings counts as that much.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    last_read: Instant,
    counted: Duration,
}

impl Stopwatch {
    /// The most that one gap between readings adds.
    pub const LONGEST_GAP: Duration = Duration::from_millis(100);

    /// Starts at zero.
    pub fn start() -> Self {
        Self { last_read: Instant::now(), counted: Duration::ZERO }
    }

    /// The time that has counted so far.
    pub fn elapsed(&mut self) -> Duration {
        self.elapsed_at(Instant::now())
    }

    fn elapsed_at(&mut self, now: Instant) -> Duration {
        self.counted += (now - self.last_read).min(Self::LONGEST_GAP);
        self.last_read = now;
        self.counted
    }
}

/// A limit on the time in which nothing progressed and the waiter was running.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    limit: Duration,
    /// The progress that was last seen, and the time since.
    stall: Option<(u64, Stopwatch)>,
}

impl Deadline {
    /// The time counts from the first check.
    pub fn new(limit: Duration) -> Self {
        Self { limit, stall: None }
    }

    /// Whether `progress`, a number that changes as work ends, has stayed the same for the limit.
    pub fn has_passed(&mut self, progress: u64) -> bool {
        self.stall.take_if(|(seen, _)| *seen != progress);
        self.stall.get_or_insert_with(|| (progress, Stopwatch::start())).1.elapsed() >= self.limit
    }
}

/// How a wait trades the processor for noticing the end soon.
#[derive(Clone, Copy)]
pub struct Backoff {
    /// How long it keeps the processor.
    busy: Duration,
    /// It then sleeps for the time so far divided by this.
    divisor: u32,
    shortest_sleep: Duration,
    longest_sleep: Duration,
}

impl Backoff {
    pub(crate) const DEFAULT: Self =
        Self { busy: Duration::from_micros(500), ..Self::sleeping(Duration::ZERO, Duration::from_millis(2)) };
    /// For the wait that callers time their work by. Even the shortest sleep takes some 60 microseconds.
    pub(crate) const LOW_LATENCY: Self =
        Self { busy: Duration::from_millis(20), divisor: 512, ..Self::DEFAULT };

    /// Sleeps from the start, and the longer the more it has waited.
    pub const fn sleeping(shortest_sleep: Duration, longest_sleep: Duration) -> Self {
        Self { busy: Duration::ZERO, divisor: 64, shortest_sleep, longest_sleep }
    }

    /// Always sleeps for `interval`, which suits looks that are costly.
    pub const fn every(interval: Duration) -> Self {
        Self::sleeping(interval, interval)
    }

    fn sleep_after(self, waited: Duration) -> Option<Duration> {
        (waited >= self.busy).then(|| (waited / self.divisor).clamp(self.shortest_sleep, self.longest_sleep))
    }

    /// Yields or sleeps once, in a wait that has lasted for `waited`.
    pub fn pause(self, waited: Duration) {
        self.sleep_after(waited).map_or_else(thread::yield_now, thread::sleep);
    }

    /// Asks `look`, which is told the time so far, until it gives a value or an error.
    pub fn until<T>(self, mut look: impl FnMut(Duration) -> Result<Option<T>>) -> Result<T> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let waited = stopwatch.elapsed();
            match look(waited)? {
                Some(value) => return Ok(value),
                None => self.pause(waited),
            }
        }
    }

    /// As [`poll`], with this back-off and the caller's measure of `progress`.
    pub(crate) fn poll(
        self,
        link: &dyn Link,
        progress: impl Fn() -> u64,
        mut is_done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut deadline = Deadline::new(link.timeout());
        self.until(|waited| {
            if is_done()? {
                return Ok(Some(()));
            }
            // Between hosts, looking for failure is also what reads the peers' answers.
            if waited < self.busy && link.on_one_host() {
                return link.known_failure().map_or(Ok(None), Err);
            }
            link.failure().map_or_else(crate::interrupt::check, Err)?;
            if deadline.has_passed(progress()) { Err(link.overdue()) } else { Ok(None) }
        })
    }

    /// As [`poll_for`], with this back-off.
    pub fn poll_for(
        self,
        limit: Duration,
        mut is_done: impl FnMut(Duration) -> Result<bool>,
    ) -> Result<bool> {
        self.until(|waited| is_done(waited).map(|done| (done || waited >= limit).then_some(done)))
    }
}

/// Asks `is_done` until it says so, the domain fails, or no peer has progressed for the link's timeout.
pub fn poll(link: &dyn Link, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    Backoff::DEFAULT.poll(link, || link.peers_progress(), is_done)
}

/// Whether `is_done`, which is told the time so far, said so within `limit`.
pub fn poll_for(limit: Duration, is_done: impl FnMut(Duration) -> Result<bool>) -> Result<bool> {
    Backoff::DEFAULT.poll_for(limit, is_done)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_gaps_count_in_full_and_a_pause_as_one_gap() {
        let mut stopwatch = Stopwatch::start();
        let start = stopwatch.last_read;
        let read = |millis| stopwatch.elapsed_at(start + Duration::from_millis(millis)).as_millis();
        assert_eq!([20, 90, 60_090, 60_110].map(read), [20, 90, 190, 210]);
    }

    #[test]
    fn a_deadline_starts_again_on_progress() {
        let mut deadline = Deadline::new(Stopwatch::LONGEST_GAP);
        let check = |progress| {
            std::thread::sleep(Stopwatch::LONGEST_GAP);
            deadline.has_passed(progress)
        };
        assert_eq!([7, 8, 8].map(check), [false, false, true]);
    }

    #[test]
    fn a_prompt_wait_oversleeps_by_at_most_half_a_percent_and_a_long_one_does_sleep() {
        let waking = Duration::from_micros(60);
        for waited in (0..100_000).map(|step| step * Duration::from_micros(50)) {
            let late =
                Backoff::LOW_LATENCY.sleep_after(waited).map_or(Duration::ZERO, |sleep| sleep + waking);
            assert!(late <= waited / 200, "{late:?} late after {waited:?}");
        }
        assert!(Backoff::LOW_LATENCY.sleep_after(Duration::from_secs(1)) > Some(Duration::from_millis(1)));
    }
}
