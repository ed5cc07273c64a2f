//! The clock that deadlines are measured on.

use std::time::{Duration, Instant};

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
}
