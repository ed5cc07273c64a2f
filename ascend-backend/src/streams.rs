//! Which streams of a device wait for which, so that they can be aborted together.
//!
//! An abort drops a stream's event records with the rest of its work. The device never fires them, so each
//! stream that waits for one must be aborted too, and none may begin to wait for one. ACL shows them to the host
//! as complete, so only the ledger knows that the work was lost.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use atb_sys::acl;
use coc_core::device::{Event, Runtime, lock};
use coc_core::{Error, ErrorKind, Result, Stopwatch, Stream};

use crate::context::AclContext;
use crate::libraries::Checked;
use crate::npu::Npu;

/// With more waits than this, those that have been passed are forgotten: an engine may keep making streams.
const MAX_WAITS: usize = 64;

/// An abort takes milliseconds, unless an engine's wait for the whole device is stuck on a stream that we do not know.
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);

/// By device. Contexts share streams and tensors, so this is the process's.
static LEDGERS: Mutex<BTreeMap<usize, Arc<Mutex<Ledger>>>> = Mutex::new(BTreeMap::new());

/// It is locked throughout an abort, but never while work is queued: a full stream blocks until it is aborted.
#[derive(Default)]
struct Ledger {
    /// The flags by which users of a stream learn that it was aborted.
    users: Vec<(Stream, Weak<AtomicBool>)>,
    /// Each event's latest record, by the event's address.
    records: HashMap<usize, Record>,
    waits: Vec<Wait>,
    /// Every abort so far, so that a thread can tell whether one overtook what it was queueing.
    aborted: Vec<Stream>,
}

#[derive(Clone, Copy)]
struct Record {
    event: Event,
    stream: Stream,
    context: AclContext,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Queued,
    /// Aborted, with all the work before it.
    Dropped,
    /// Aborted, but work before it goes on in a stream that was spared, or whose abort failed.
    Orphaned,
}

/// The waits of one stream for another.
struct Wait {
    /// The flag of the context that the awaited events belong to.
    owner: Weak<AtomicBool>,
    /// Of `stream` and `passed`.
    context: AclContext,
    stream: Stream,
    source: Stream,
    /// Recorded behind the last. Only a stream that has not reached it is known to exist still.
    passed: Event,
    /// The threads that are queueing one now.
    queueing: usize,
}

/// The part of the ledger that belongs to a context and to those split from it.
pub struct Streams {
    ledger: Arc<Mutex<Ledger>>,
    lost_work: Arc<AtomicBool>,
}

fn key(event: Event) -> usize {
    event.0.addr()
}

fn aborted() -> Error {
    let message = "a stream that this context uses was aborted, to free the work of a domain that failed";
    Error::new(ErrorKind::Aborted, message)
}

impl Streams {
    pub fn of(device: usize) -> Self {
        Self { ledger: lock(&LEDGERS).entry(device).or_default().clone(), lost_work: Arc::default() }
    }

    fn is_own(&self, flag: &Weak<AtomicBool>) -> bool {
        flag.as_ptr() == Arc::as_ptr(&self.lost_work)
    }

    pub fn add(&self, stream: Stream) {
        let users = &mut lock(&self.ledger).users;
        if !users.iter().any(|(used, flag)| *used == stream && self.is_own(flag)) {
            users.retain(|(_, flag)| flag.strong_count() > 0);
            users.push((stream, Arc::downgrade(&self.lost_work)));
        }
    }

    pub fn remove(&self, destroyed: Stream) {
        lock(&self.ledger).users.retain(|&(stream, _)| stream != destroyed);
    }

    pub fn forget(&self, destroyed: Event) {
        lock(&self.ledger).records.remove(&key(destroyed));
    }

    pub fn check(&self) -> Result<()> {
        if self.lost_work.load(Ordering::Acquire) { Err(aborted()) } else { Ok(()) }
    }
}

impl Ledger {
    /// Whether the event has a record that is neither reached nor dropped.
    fn is_ahead(&self, npu: &Npu, event: Event) -> bool {
        self.records.get(&key(event)).is_some_and(|record| {
            // SAFETY: an event leaves the ledger before it is destroyed.
            let reached = || record.context.run(npu.acl(), || unsafe { npu.query(event) });
            record.fate == Fate::Queued && !reached().unwrap_or(false)
        })
    }

    fn is_waiting(&self, npu: &Npu, wait: &Wait) -> bool {
        wait.queueing > 0 || self.is_ahead(npu, wait.passed)
    }

    fn tell_users(&self, stream: Stream) {
        for (_, flag) in self.users.iter().filter(|&&(used, _)| used == stream) {
            flag.upgrade().inspect(|flag| flag.store(true, Ordering::Release));
        }
    }

    /// Forgets the waits of `npu` that `is_over` picks.
    fn forget_waits(&mut self, npu: &Npu, is_over: impl Fn(&Self, &Wait) -> bool) {
        for index in (0..self.waits.len()).rev() {
            if npu.streams.is_own(&self.waits[index].owner) && is_over(self, &self.waits[index]) {
                let Wait { passed, context, .. } = self.waits.swap_remove(index);
                self.records.remove(&key(passed));
                // SAFETY: the wait owned the event.
                let destroy = || unsafe { npu.acl().aclrtDestroyEvent(passed.0) }.checked();
                if let Err(error) = context.run(npu.acl(), destroy) {
                    tracing::warn!("releasing an event: {error}");
                }
            }
        }
    }

    /// Notes that a wait is about to be queued, and returns the event to record behind it.
    fn begin_wait(
        &mut self,
        npu: &Npu,
        context: AclContext,
        stream: Stream,
        source: Stream,
    ) -> Result<Event> {
        let is_same = |wait: &&mut Wait| {
            (wait.stream, wait.source) == (stream, source) && npu.streams.is_own(&wait.owner)
        };
        if let Some(wait) = self.waits.iter_mut().find(is_same) {
            wait.queueing += 1;
            return Ok(wait.passed);
        }
        if self.waits.len() >= MAX_WAITS {
            self.forget_waits(npu, |ledger, wait| !ledger.is_waiting(npu, wait));
        }
        let (owner, passed) = (Arc::downgrade(&npu.streams.lost_work), npu.create_event()?);
        self.waits.push(Wait { owner, context, stream, source, passed, queueing: 1 });
        Ok(passed)
    }

    /// # Safety
    ///
    /// As for `Npu::abort`.
    unsafe fn abort(&mut self, npu: &Npu, context: AclContext, stuck: &[Stream]) {
        let waits: Vec<_> = self.waits.iter().filter(|wait| self.is_waiting(npu, wait)).collect();
        let mut doomed: Vec<_> = stuck.iter().map(|&stream| (stream, context)).collect();
        let has = |doomed: &[(Stream, AclContext)], stream| doomed.iter().any(|&(other, _)| other == stream);
        while let Some(wait) =
            waits.iter().find(|wait| has(&doomed, wait.source) && !has(&doomed, wait.stream))
        {
            doomed.push((wait.stream, wait.context));
        }
        let is_orphaned = waits.iter().any(|wait| has(&doomed, wait.stream) && !has(&doomed, wait.source));
        let is_lost = |record: &&Record| has(&doomed, record.stream) && self.is_ahead(npu, record.event);
        let lost: Vec<_> = self.records.values().filter(is_lost).map(|record| key(record.event)).collect();
        // First, so that whoever sees the work end also sees that it was lost.
        doomed.iter().for_each(|&(stream, _)| self.tell_users(stream));
        let mut fate = if is_orphaned { Fate::Orphaned } else { Fate::Dropped };
        // SAFETY: the caller's promise, and a stream that waits for one of those has work too.
        for (&(stream, _), outcome) in doomed.iter().zip(unsafe { abort_at_once(npu, &doomed) }) {
            match outcome {
                Ok(()) => self.aborted.push(stream),
                Err(error) => {
                    tracing::warn!("work that waits for peers stays on its stream: {error}");
                    fate = Fate::Orphaned;
                }
            }
        }
        for event in lost {
            self.records.entry(event).and_modify(|record| record.fate = fate);
        }
    }
}

/// Aborts each stream on a thread of its own, and returns the outcomes in order.
///
/// An abort flags its stream, and then needs a lock that an engine's wait for the whole device holds. That wait
/// may be stuck on any of the streams, so all must be flagged before the first abort can end.
///
/// # Safety
///
/// Each stream must be of its context, and have work that has not ended.
unsafe fn abort_at_once(npu: &Npu, streams: &[(Stream, AclContext)]) -> Vec<Result<()>> {
    let start = |&(stream, context): &(Stream, AclContext)| {
        let libraries = npu.libraries.clone();
        let abort = move || {
            let acl = &libraries.acl;
            // SAFETY: a stream is valid until its work has ended, and only this abort ends it.
            context.run(acl, || unsafe { acl.aclrtStreamAbort(stream.as_raw()) }.checked())
        };
        thread::Builder::new().name("coc-ascend-abort".into()).spawn(abort)
    };
    let (threads, mut stopwatch) = (Vec::from_iter(streams.iter().map(start)), Stopwatch::start());
    while threads.iter().flatten().any(|thread| !thread.is_finished()) && stopwatch.elapsed() < ABORT_TIMEOUT
    {
        thread::sleep(Duration::from_millis(1));
    }
    let outcomes = threads.into_iter().map(|thread| match thread {
        Ok(thread) if thread.is_finished() => {
            thread.join().map_err(|_| Error::backend("its abort panicked"))?
        }
        Ok(_) => Err(Error::backend(format!("its abort has not ended after {ABORT_TIMEOUT:?}"))),
        Err(error) => Err(Error::backend(format!("cannot start a thread: {error}"))),
    });
    outcomes.collect()
}

impl Npu {
    /// Aborts the streams, and all that wait for them. Every context that has used one is told.
    ///
    /// # Safety
    ///
    /// The streams must be of this context, and have work that has not ended.
    pub unsafe fn abort(&self, stuck: &[Stream]) {
        if !stuck.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { lock(&self.streams.ledger).abort(self, self.context, stuck) }
        }
    }

    /// # Safety
    ///
    /// As for `Runtime::record`.
    pub unsafe fn record_in_ledger(&self, event: Event, stream: Stream) -> Result<()> {
        let aborts = lock(&self.streams.ledger).aborted.len();
        // SAFETY: the caller's promise.
        unsafe { self.record_since(aborts, self.context, event, stream) }
    }

    /// What an abort after the first `aborts` has dropped of this thread's work is unknown, so it is repeated.
    ///
    /// # Safety
    ///
    /// As for `Runtime::record`.
    unsafe fn record_since(
        &self,
        aborts: usize,
        context: AclContext,
        event: Event,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.acl().aclrtRecordEvent(event.0, stream.as_raw()) }.checked()?;
        let mut ledger = lock(&self.streams.ledger);
        ledger.records.insert(key(event), Record { event, stream, context, fate: Fate::Queued });
        if ledger.aborted[aborts..].contains(&stream) {
            // SAFETY: the caller's call is still using the stream.
            unsafe { ledger.abort(self, context, &[stream]) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for `Runtime::wait`.
    pub unsafe fn wait_in_ledger(&self, event: Event, stream: Stream) -> Result<()> {
        // The event is this context's, but the stream is that of whichever context is making a call.
        let context = AclContext::current(self.acl())?;
        let (aborts, passed) = {
            let mut ledger = lock(&self.streams.ledger);
            let record = ledger.records.get(&key(event)).copied();
            match record.ok_or_else(|| Error::backend("an event is awaited before it is recorded"))? {
                Record { fate: Fate::Orphaned, .. } => return Err(aborted()),
                Record { fate: Fate::Dropped, .. } => {
                    // Nothing is left to wait for, but what follows builds on lost work.
                    ledger.tell_users(stream);
                    return Ok(());
                }
                Record { stream: source, .. } if source == stream => return Ok(()),
                Record { stream: source, .. } => {
                    (ledger.aborted.len(), ledger.begin_wait(self, context, stream, source)?)
                }
            }
        };
        // SAFETY: the caller's promise; `passed` is kept while a thread is queueing.
        let queued = unsafe {
            let waited = self.acl().aclrtStreamWaitEvent(stream.as_raw(), event.0).checked();
            waited.and_then(|()| self.record_since(aborts, context, passed, stream))
        };
        let waits = &mut lock(&self.streams.ledger).waits;
        waits.iter_mut().filter(|wait| wait.passed.0 == passed.0).for_each(|wait| wait.queueing -= 1);
        queued
    }

    /// Whether the work before the event's record has ended or was dropped, so that its memory can go.
    /// If it was dropped, `Streams::check` already fails.
    ///
    /// # Safety
    ///
    /// As for `Runtime::is_complete`.
    pub unsafe fn has_ended(&self, event: Event) -> Result<bool> {
        // ACL is asked first, so that the ledger knows of any abort that made the event complete.
        // SAFETY: the caller's promise.
        let reached = unsafe { self.query(event) };
        let fate = lock(&self.streams.ledger).records.get(&key(event)).map(|record| record.fate);
        match fate {
            Some(Fate::Dropped) => Ok(true),
            Some(Fate::Orphaned) => Ok(false),
            Some(Fate::Queued) | None => reached,
        }
    }

    /// Whether the event's record is still to be reached, which proves that its stream exists.
    pub fn is_ahead(&self, event: Event) -> bool {
        lock(&self.streams.ledger).is_ahead(self, event)
    }

    /// # Safety
    ///
    /// The event must be live.
    unsafe fn query(&self, event: Event) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { self.acl().aclrtQueryEventStatus(event.0, &mut status) }.checked()?;
        Ok(status == acl::EVENT_COMPLETE)
    }
}

impl Drop for Npu {
    fn drop(&mut self) {
        lock(&self.streams.ledger).forget_waits(self, |_, _| true);
    }
}
