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
}
