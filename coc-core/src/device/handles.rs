//! Streams and events that are destroyed on drop.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::milestones::{MILESTONES, Milestone, Milestones};
use super::{Event, Runtime, lock};
use crate::{Result, Stream, StreamRole};

/// Runs a step of clean-up, whose failure nobody can be told of.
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
    pub fn new(runtime: &Arc<R>, lane: StreamRole) -> Result<Self> {
        Ok(Self { raw: runtime.create_stream(lane)?, runtime: runtime.clone() })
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

    /// `stream` is one of a call in progress, or an owned one; so too for `hold_back`.
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: this owns the event, and the caller of the call vouches for its stream.
        unsafe { self.runtime.record(self.raw, stream) }
    }

    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { self.runtime.wait(self.raw, stream) }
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

/// The end of all that one backend has queued. It is never recorded in a capture.
pub(super) struct Timeline<R: Runtime> {
    end: OwnedEvent<R>,
    /// For earlier ends, left in place until they are seen to pass: a busy engine keeps `end` itself out of reach.
    earlier: Vec<OwnedEvent<R>>,
    /// Never held during a record, which blocks on a full queue that only the watchdog may be able to free.
    milestones: Mutex<Milestones>,
    /// Some work may not be covered by `end`, or may still be written to by peers.
    stuck: AtomicBool,
    retired: AtomicBool,
}

impl<R: Runtime> Timeline<R> {
    /// `watched` says whether a watchdog will ask for its progress.
    pub fn new(runtime: &Arc<R>, stream: Stream, watched: bool) -> Result<Arc<Self>> {
        let events = if watched { MILESTONES } else { 0 };
        let timeline = Self {
            end: OwnedEvent::new(runtime)?,
            earlier: (0..events).map(|_| OwnedEvent::new(runtime)).collect::<Result<_>>()?,
            milestones: Mutex::new(Milestones::new(events)),
            stuck: false.into(),
            retired: false.into(),
        };
        timeline.extend(stream).map(|()| Arc::new(timeline))
    }

    /// Moves the end to the point that `stream` has reached.
    pub fn extend(&self, stream: Stream) -> Result<()> {
        self.end.record(stream)?;
        let due = lock(&self.milestones).count_call();
        if let Some(milestone) = due {
            self.earlier[milestone.event].record(stream)?;
            lock(&self.milestones).set(milestone);
        }
        Ok(())
    }

    pub fn hold_back(&self, stream: Stream) -> Result<()> {
        self.end.hold_back(stream)
    }

    pub fn has_ended(&self) -> Result<bool> {
        self.end.is_complete()
    }

    /// The numbers, from 0, of the calls that have not been seen to end. It asks no vendor library.
    pub fn backlog(&self) -> Range<usize> {
        lock(&self.milestones).backlog()
    }

    /// Asks the device how many calls have ended.
    pub fn ended_calls(&self) -> Result<usize> {
        let is_passed = |milestone: Milestone| self.earlier[milestone.event].is_complete();
        lock(&self.milestones).advance(is_passed, || self.has_ended())
    }

    /// Notes that its backend is gone, and that all its work has ended.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::Release);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    /// From now on, all memory that its work has used is leaked.
    pub fn mark_stuck(&self) {
        self.stuck.store(true, Ordering::Release);
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Ordering::Acquire)
    }
}
