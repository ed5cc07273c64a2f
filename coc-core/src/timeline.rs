//! Timing queued work without waiting between its parts.

use std::time::Instant;

use crate::{Result, Stream};

/// Marks in a backend's work, and the times between them.
pub trait Timeline {
    /// Sets a mark behind the work that the backend has queued.
    ///
    /// # Safety
    ///
    /// The stream must be valid until that work has ended.
    unsafe fn mark(&mut self, stream: Option<Stream>) -> Result<()>;

    /// The seconds from each mark to the next. The backend must have been synchronised since the last.
    fn laps(&self) -> Result<Vec<f64>>;
}

/// For a backend whose calls have ended when they return.
pub(crate) struct HostTimeline(pub Vec<Instant>);

impl Timeline for HostTimeline {
    unsafe fn mark(&mut self, _: Option<Stream>) -> Result<()> {
        self.0.push(Instant::now());
        Ok(())
    }

    fn laps(&self) -> Result<Vec<f64>> {
        Ok(self.0.windows(2).map(|marks| (marks[1] - marks[0]).as_secs_f64()).collect())
    }
}
