//! Frees work that waits for peers.
//!
//! Neither lcoc nor HCCL can be interrupted; only a whole stream can, and all its work is lost. So a
//! stream is aborted only if a collective is pending on it, or if it waits for such a stream. A collective
//! in a graph is on no stream that can be aborted: see `Vendor::abort_replay`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use coc_core::device::{Event, Runtime};
use coc_core::{Result, Stream};
use parking_lot::Mutex;

use crate::npu::Npu;

/// The last collective on one stream.
struct LastCollective {
    stream: Stream,
    end: Event,
    /// Its call is in progress, and has yet to record `end` behind it.
    is_queueing: bool,
}

/// The collectives of one domain that may still wait for peers.
pub struct PendingCollectives {
    npu: Arc<Npu>,
    lasts: Mutex<Vec<LastCollective>>,
    aborted: AtomicBool,
}

impl PendingCollectives {
    pub fn new(npu: Arc<Npu>) -> Self {
        Self { npu, lasts: Mutex::default(), aborted: AtomicBool::new(false) }
    }

    /// Calls `enqueue`, which puts a collective on `stream`.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the call's work has ended.
    pub unsafe fn watch(&self, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the caller gives a valid stream.
        if unsafe { self.npu.is_capturing(stream)? } {
            return enqueue();
        }
        let (index, end) = self.begin(stream)?;
        // No lock is held here, since a full queue blocks until it is aborted.
        let queued = enqueue();
        // SAFETY: this owns the event, and the caller keeps the stream valid.
        let marked = unsafe { self.npu.record(end, stream) };
        if marked.is_err() {
            // With no event behind it, nothing could tell later whether the collective is stuck or the stream gone.
            // SAFETY: the caller's call is still using the stream.
            unsafe { self.npu.streams.abort(&[stream]) };
        }
        self.lasts.lock()[index].is_queueing = false;
        if self.was_aborted() {
            self.abort();
        }
        queued.and(marked)
    }

    fn begin(&self, stream: Stream) -> Result<(usize, Event)> {
        let mut lasts = self.lasts.lock();
        let index = lasts.iter().position(|last| last.stream == stream).unwrap_or(lasts.len());
        if index == lasts.len() {
            lasts.push(LastCollective { stream, end: self.npu.create_event()?, is_queueing: true });
        }
        lasts[index].is_queueing = true;
        Ok((index, lasts[index].end))
    }

    pub fn was_aborted(&self) -> bool {
        self.aborted.load(Ordering::SeqCst)
    }

    pub fn abort(&self) {
        self.aborted.store(true, Ordering::SeqCst);
        // The lock is held throughout. Otherwise a call could finish, and its stream be destroyed, before the abort.
        let lasts = self.lasts.lock();
        let is_stuck = |last: &&LastCollective| last.is_queueing || self.npu.streams.is_ahead(last.end);
        let stuck: Vec<_> = lasts.iter().filter(is_stuck).map(|last| last.stream).collect();
        // SAFETY: each has a collective of this context that has not ended.
        unsafe { self.npu.streams.abort(&stuck) };
    }
}

impl Drop for PendingCollectives {
    fn drop(&mut self) {
        for last in self.lasts.lock().iter() {
            // SAFETY: this owns the event.
            if let Err(error) = unsafe { self.npu.destroy_event(last.end) } {
                tracing::warn!("releasing an event: {error}");
            }
        }
    }
}
