//! Streams and events that are destroyed on drop.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::progress::{PROGRESS_EVENTS, ProgressEvents, ProgressMark};
use super::runtime::{Event, Runtime};
use crate::wait::poll_for;
use crate::{Error, Result, Stream, StreamRole};

/// Runs a step of clean-up. A failure is only logged, since there is no caller to return it to.
pub(super) fn clean_up<R: Runtime>(runtime: &R, step: impl FnOnce() -> Result<()>) {
    if let Err(error) = runtime.with_current(step) {
        tracing::warn!("releasing a resource of {}: {error}", runtime.device());
    }
}

pub(super) struct OwnedStream<R: Runtime> {
    runtime: Arc<R>,
    pub raw: Stream,
}

impl<R: Runtime> OwnedStream<R> {
    pub fn new(runtime: &Arc<R>, role: StreamRole) -> Result<Self> {
        Ok(Self { raw: runtime.create_stream(role)?, runtime: runtime.clone() })
    }
}

impl<R: Runtime> Drop for OwnedStream<R> {
    fn drop(&mut self) {
        // SAFETY: this owns the stream.
        clean_up(&*self.runtime, || unsafe { self.runtime.destroy_stream(self.raw) });
    }
}

pub(super) struct OwnedEvent<R: Runtime> {
    runtime: Arc<R>,
    raw: Event,
}

impl<R: Runtime> OwnedEvent<R> {
    pub fn new(runtime: &Arc<R>) -> Result<Self> {
        Ok(Self { raw: runtime.create_event()?, runtime: runtime.clone() })
    }

    pub fn timed(runtime: &Arc<R>) -> Result<Self> {
        Ok(Self { raw: runtime.create_timed_event()?, runtime: runtime.clone() })
    }

    /// Both are timed events, whose work has ended. ACL collects their times later, and only if it is asked.
    pub fn seconds_since(&self, start: &Self, limit: Duration) -> Result<f64> {
        if !poll_for(limit, |_| Ok(start.is_complete()? && self.is_complete()?))? {
            return Err(Error::backend("the device did not report the time of work that has ended"));
        }
        // SAFETY: both own their events, which the device has reached.
        unsafe { self.runtime.seconds_between(start.raw, self.raw) }
    }

    /// Here and in `stream_wait`, `stream` must be an owned one or that of a call in progress.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: this owns the event, and the stream is an owned one or that of a call in progress.
        unsafe { self.runtime.record(self.raw, stream) }
    }

    pub fn stream_wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: this owns the event, and the stream is an owned one or that of a call in progress.
        unsafe { self.runtime.stream_wait(self.raw, stream) }
    }

    fn is_complete(&self) -> Result<bool> {
        // SAFETY: this owns the event.
        unsafe { self.runtime.is_complete(self.raw) }
    }
}

impl<R: Runtime> Drop for OwnedEvent<R> {
    fn drop(&mut self) {
        // SAFETY: this owns the event.
        clean_up(&*self.runtime, || unsafe { self.runtime.destroy_event(self.raw) });
    }
}

/// The event behind all that one backend has queued. It is never recorded in a capture.
pub(super) struct CompletionEvent<R: Runtime> {
    end: OwnedEvent<R>,
    /// Events behind earlier calls. They show progress while a busy engine keeps moving `end` out of reach.
    earlier: Vec<OwnedEvent<R>>,
    /// Never held during a record, which blocks on a full queue that only the watchdog may be able to free.
    progress: Mutex<ProgressEvents>,
    /// Some work may not be covered by `end`, or may still be written to by peers.
    stuck: AtomicBool,
    retired: AtomicBool,
}

impl<R: Runtime> CompletionEvent<R> {
    /// `watched` says whether a watchdog will ask for its progress.
    pub fn new(runtime: &Arc<R>, stream: Stream, watched: bool) -> Result<Arc<Self>> {
        let events = if watched { PROGRESS_EVENTS } else { 0 };
        let completion = Self {
            end: OwnedEvent::new(runtime)?,
            earlier: (0..events).map(|_| OwnedEvent::new(runtime)).collect::<Result<_>>()?,
            progress: Mutex::new(ProgressEvents::new(events)),
            stuck: false.into(),
            retired: false.into(),
        };
        completion.record(stream).map(|()| Arc::new(completion))
    }

    /// Moves the event to the point that `stream` has reached, and counts a call.
    pub fn record(&self, stream: Stream) -> Result<()> {
        self.end.record(stream)?;
        let due = self.progress.lock().count_call();
        if let Some(mark) = due {
            self.earlier[mark.event].record(stream)?;
            self.progress.lock().set(mark);
        }
        Ok(())
    }

    pub fn stream_wait(&self, stream: Stream) -> Result<()> {
        self.end.stream_wait(stream)
    }

    pub fn has_ended(&self) -> Result<bool> {
        self.end.is_complete()
    }

    /// The numbers, from 0, of the calls that have not been seen to end. It asks no vendor library.
    pub fn backlog(&self) -> Range<usize> {
        self.progress.lock().backlog()
    }

    /// Asks the device how many calls have ended.
    pub fn ended_calls(&self) -> Result<usize> {
        let is_passed = |mark: ProgressMark| self.earlier[mark.event].is_complete();
        self.progress.lock().advance(is_passed, || self.has_ended())
    }

    /// Notes that its backend is gone, and that all its work has ended.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::Release);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    /// From now on, all memory that the backend's work has used is leaked.
    pub fn mark_stuck(&self) {
        self.stuck.store(true, Ordering::Release);
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Ordering::Acquire)
    }
}
