//! Which streams of a device wait for which, so that they can be aborted together.
//!
//! An abort drops a stream's event records with the rest of its work. The device never fires them, so each
//! stream that waits for one must be aborted too, and none may begin to wait for one. ACL shows them to the host
//! as complete, so only this module knows that the work was lost.

use std::collections::{BTreeMap, HashMap};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use atb_sys::acl::{self, Acl};
use coc_core::device::Event;
use coc_core::{Error, ErrorKind, Result, Stream};
use parking_lot::Mutex;

use crate::abort_threads::{Target, abort_at_once};
use crate::context::AclContext;
use crate::graphs::{CaptureSupport, Graphs};
use crate::libraries::{Checked, Libraries};

/// With more waits than this, those that have been passed are forgotten: an engine may keep making streams.
const MAX_WAITS: usize = 64;

/// One for each device. They belong to the process, since contexts share streams and tensors.
static STREAM_DEPS: Mutex<BTreeMap<usize, Arc<Mutex<StreamDeps>>>> = Mutex::new(BTreeMap::new());

/// It is locked throughout an abort, but never while work is queued: a full stream blocks until it is aborted.
#[derive(Default)]
struct StreamDeps {
    users: Vec<StreamUser>,
    /// Each event's latest record, by the event's address.
    records: HashMap<usize, EventRecord>,
    waits: Vec<StreamWait>,
    /// Every abort so far, so that a thread can tell whether one overtook what it was queueing.
    aborted: Vec<Stream>,
}

/// What an abort needs to know of a context and those split from it.
#[derive(Default)]
struct Owner {
    has_lost_work: AtomicBool,
    /// The graphs that its calls were captured in. They may be replayed on any stream of the engine's.
    graphs: Mutex<Graphs>,
}

struct StreamUser {
    stream: Stream,
    owner: Weak<Owner>,
    is_engines: bool,
}

#[derive(Clone, Copy)]
struct EventRecord {
    event: Event,
    stream: Stream,
    context: AclContext,
    state: RecordState,
}

#[derive(Clone, Copy, PartialEq)]
enum RecordState {
    Queued,
    /// Part of a graph. ACL forbids asking for it, and only a stream of the same capture can wait for it.
    Captured,
    /// Aborted, with all the work before it.
    Dropped,
    /// Aborted, but work before it goes on in a stream that was spared, or whose abort failed.
    Orphaned,
}

/// The waits of one stream for another.
struct StreamWait {
    /// Whom the awaited events belong to.
    owner: Weak<Owner>,
    /// The ACL context of `stream` and `passed`.
    context: AclContext,
    stream: Stream,
    source: Stream,
    /// Recorded behind the last wait. Once `stream` has reached it, the engine may have destroyed the stream.
    passed: Event,
    /// How many threads are queueing such a wait now.
    queueing: usize,
}

/// Records events and queues waits for a context and those split from it, and notes them in `StreamDeps`.
pub struct StreamTracker {
    libraries: Arc<Libraries>,
    context: AclContext,
    device: usize,
    capture: CaptureSupport,
    deps: Arc<Mutex<StreamDeps>>,
    owner: Arc<Owner>,
}

fn key(event: Event) -> usize {
    event.0.addr()
}

fn aborted() -> Error {
    let message = "a stream that this context uses was aborted, or one that may replay its graphs, to free the work \
                   of a domain that failed";
    Error::new(ErrorKind::Aborted, message)
}

impl StreamDeps {
    /// Whether the event has a record that is neither reached nor dropped.
    fn is_ahead(&self, tracker: &StreamTracker, event: Event) -> bool {
        self.records.get(&key(event)).is_some_and(|record| {
            // SAFETY: an event leaves `records` before it is destroyed.
            let reached = || record.context.run(tracker.acl(), || unsafe { tracker.query(event) });
            record.state == RecordState::Queued && !reached().unwrap_or(false)
        })
    }

    fn is_waiting(&self, tracker: &StreamTracker, wait: &StreamWait) -> bool {
        wait.queueing > 0 || self.is_ahead(tracker, wait.passed)
    }

    /// Tells those whose work on some stream `is_lost`.
    fn tell_users(&self, is_lost: impl Fn(Stream) -> bool) {
        let may_drop_replays = self.users.iter().any(|user| user.is_engines && is_lost(user.stream));
        for user in &self.users {
            if let Some(owner) = user.owner.upgrade()
                && (is_lost(user.stream) || (may_drop_replays && owner.graphs.lock().any_lives()))
            {
                owner.has_lost_work.store(true, Ordering::Release);
            }
        }
    }

    /// Forgets the waits of `tracker` that `is_over` picks.
    fn forget_waits(&mut self, tracker: &StreamTracker, is_over: impl Fn(&Self, &StreamWait) -> bool) {
        for index in (0..self.waits.len()).rev() {
            if tracker.is_own(&self.waits[index].owner) && is_over(self, &self.waits[index]) {
                let StreamWait { passed, context, .. } = self.waits.swap_remove(index);
                self.records.remove(&key(passed));
                // SAFETY: the wait owned the event.
                let destroy = || unsafe { tracker.acl().aclrtDestroyEvent(passed.0) }.checked();
                if let Err(error) = context.run(tracker.acl(), destroy) {
                    tracing::warn!("releasing an event: {error}");
                }
            }
        }
    }

    /// Notes that a wait is about to be queued, and returns the event to record behind it.
    fn begin_wait(
        &mut self,
        tracker: &StreamTracker,
        context: AclContext,
        stream: Stream,
        source: Stream,
    ) -> Result<Event> {
        let is_same = |wait: &&mut StreamWait| {
            (wait.stream, wait.source) == (stream, source) && tracker.is_own(&wait.owner)
        };
        if let Some(wait) = self.waits.iter_mut().find(is_same) {
            wait.queueing += 1;
            return Ok(wait.passed);
        }
        if self.waits.len() >= MAX_WAITS {
            self.forget_waits(tracker, |deps, wait| !deps.is_waiting(tracker, wait));
        }
        let (owner, passed) = (Arc::downgrade(&tracker.owner), tracker.create_event()?);
        self.waits.push(StreamWait { owner, context, stream, source, passed, queueing: 1 });
        Ok(passed)
    }

    /// # Safety
    ///
    /// The streams must be of `context`, and have work that has not ended.
    unsafe fn abort(&mut self, tracker: &StreamTracker, context: AclContext, stuck: &[Stream]) {
        let waits: Vec<_> = self.waits.iter().filter(|wait| self.is_waiting(tracker, wait)).collect();
        let mut to_abort: Vec<_> = stuck.iter().map(|&stream| (stream, context)).collect();
        let has =
            |to_abort: &[(Stream, AclContext)], stream| to_abort.iter().any(|&(other, _)| other == stream);
        while let Some(wait) =
            waits.iter().find(|wait| has(&to_abort, wait.source) && !has(&to_abort, wait.stream))
        {
            to_abort.push((wait.stream, wait.context));
        }
        let is_orphaned =
            waits.iter().any(|wait| has(&to_abort, wait.stream) && !has(&to_abort, wait.source));
        let targets =
            Vec::from_iter(to_abort.iter().map(|&(stream, context)| (Target::Stream(stream), context)));
        // SAFETY: the caller's streams have unfinished work, and so has each stream that waits for one of them.
        unsafe { self.drop_work(tracker, &targets, |stream| has(&to_abort, stream), is_orphaned) }
    }

    /// Aborts `targets`, which drops the work of each stream that `is_lost`.
    ///
    /// # Safety
    ///
    /// As for `abort_at_once`.
    unsafe fn drop_work(
        &mut self,
        tracker: &StreamTracker,
        targets: &[(Target, AclContext)],
        is_lost: impl Fn(Stream) -> bool,
        is_orphaned: bool,
    ) {
        let is_ahead = |record: &&EventRecord| is_lost(record.stream) && self.is_ahead(tracker, record.event);
        let lost: Vec<_> = self.records.values().filter(is_ahead).map(|record| key(record.event)).collect();
        // Users are told first, so that whoever sees the work end also sees that it was lost.
        self.tell_users(is_lost);
        let mut state = if is_orphaned { RecordState::Orphaned } else { RecordState::Dropped };
        // SAFETY: the caller keeps the same conditions.
        let outcomes = unsafe { abort_at_once(&tracker.libraries, targets) };
        for (&(target, _), outcome) in targets.iter().zip(outcomes) {
            match (target, outcome) {
                (Target::Stream(stream), Ok(())) => self.aborted.push(stream),
                (Target::Device(_), Ok(())) => self.aborted.extend(self.users.iter().map(|user| user.stream)),
                (_, Err(error)) => {
                    tracing::warn!("work that waits for peers stays on the device: {error}");
                    state = RecordState::Orphaned;
                }
            }
        }
        for event in lost {
            self.records.entry(event).and_modify(|record| record.state = state);
        }
    }
}

impl StreamTracker {
    pub fn new(
        libraries: &Arc<Libraries>,
        device: usize,
        context: AclContext,
        capture: CaptureSupport,
    ) -> Self {
        let deps = STREAM_DEPS.lock().entry(device).or_default().clone();
        Self { libraries: libraries.clone(), context, device, capture, deps, owner: Arc::default() }
    }

    fn acl(&self) -> &Acl {
        &self.libraries.acl
    }

    fn is_own(&self, owner: &Weak<Owner>) -> bool {
        owner.as_ptr() == Arc::as_ptr(&self.owner)
    }

    pub fn add(&self, stream: Stream, is_engines: bool) {
        let users = &mut self.deps.lock().users;
        if !users.iter().any(|user| user.stream == stream && self.is_own(&user.owner)) {
            users.retain(|user| user.owner.strong_count() > 0);
            users.push(StreamUser { stream, owner: Arc::downgrade(&self.owner), is_engines });
        }
    }

    pub fn remove(&self, destroyed: Stream) {
        self.deps.lock().users.retain(|user| user.stream != destroyed);
    }

    pub fn add_graph(&self, lifetime: &Weak<()>) {
        self.owner.graphs.lock().add(lifetime);
    }

    pub fn create_event(&self) -> Result<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { self.acl().aclrtCreateEventExWithFlag(&mut event, acl::EVENT_SYNC) }.checked()?;
        Ok(Event(event))
    }

    pub fn forget(&self, destroyed: Event) {
        self.deps.lock().records.remove(&key(destroyed));
    }

    pub fn check(&self) -> Result<()> {
        if self.owner.has_lost_work.load(Ordering::Acquire) { Err(aborted()) } else { Ok(()) }
    }

    /// Aborts the streams, and all that wait for them. Every context that has used one is told.
    ///
    /// # Safety
    ///
    /// The streams must be of this context, and have work that has not ended.
    pub unsafe fn abort(&self, stuck: &[Stream]) {
        if !stuck.is_empty() {
            // SAFETY: the caller gives streams of this context that have unfinished work.
            unsafe { self.deps.lock().abort(self, self.context, stuck) }
        }
    }

    /// Aborts all work of this process on the device. Every context there is told.
    pub fn abort_device(&self) {
        // SAFETY: no stream is named.
        unsafe {
            self.deps.lock().drop_work(self, &[(Target::Device(self.device), self.context)], |_| true, false)
        }
    }

    /// # Safety
    ///
    /// The event and the stream must be live, here and in the methods below.
    pub unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives a live stream.
        if unsafe { self.capture.is_capturing(self.acl(), stream)? } {
            // This comes first, so that an abort on another thread cannot ask for the event in between.
            let record = EventRecord { event, stream, context: self.context, state: RecordState::Captured };
            self.deps.lock().records.insert(key(event), record);
            // SAFETY: the caller gives a live event and stream.
            return unsafe { self.acl().aclrtRecordEvent(event.0, stream.as_raw()) }.checked();
        }
        let aborts = self.deps.lock().aborted.len();
        // SAFETY: the caller gives a live event and stream.
        unsafe { self.record_since(aborts, self.context, event, stream) }
    }

    /// Records the event. If the stream has been aborted since the first `aborts` aborts, it is aborted again,
    /// because nothing tells how much of this thread's work that abort dropped.
    unsafe fn record_since(
        &self,
        aborts: usize,
        context: AclContext,
        event: Event,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller gives a live event and stream.
        unsafe { self.acl().aclrtRecordEvent(event.0, stream.as_raw()) }.checked()?;
        let mut deps = self.deps.lock();
        deps.records.insert(key(event), EventRecord { event, stream, context, state: RecordState::Queued });
        if deps.aborted[aborts..].contains(&stream) {
            // SAFETY: the caller's call is still using the stream.
            unsafe { deps.abort(self, context, &[stream]) };
        }
        Ok(())
    }

    pub unsafe fn stream_wait(&self, event: Event, stream: Stream) -> Result<()> {
        // The event is this context's, but the stream is that of whichever context is making a call.
        let context = AclContext::current(self.acl())?;
        let (aborts, passed) = {
            let mut deps = self.deps.lock();
            let record = deps.records.get(&key(event)).copied();
            match record.ok_or_else(|| Error::backend("an event is awaited before it is recorded"))? {
                EventRecord { state: RecordState::Orphaned, .. } => return Err(aborted()),
                EventRecord { state: RecordState::Dropped, .. } => {
                    // Nothing is left to wait for, but what follows builds on lost work.
                    deps.tell_users(|used| used == stream);
                    return Ok(());
                }
                EventRecord { stream: source, .. } if source == stream => return Ok(()),
                EventRecord { state: RecordState::Captured, .. } => {
                    drop(deps);
                    // SAFETY: the caller gives a live event and stream.
                    return unsafe { self.acl().aclrtStreamWaitEvent(stream.as_raw(), event.0) }.checked();
                }
                EventRecord { stream: source, .. } => {
                    (deps.aborted.len(), deps.begin_wait(self, context, stream, source)?)
                }
            }
        };
        // SAFETY: the caller gives a live event and stream, and `passed` is kept while a thread is queueing.
        let queued = unsafe {
            let waited = self.acl().aclrtStreamWaitEvent(stream.as_raw(), event.0).checked();
            waited.and_then(|()| self.record_since(aborts, context, passed, stream))
        };
        let waits = &mut self.deps.lock().waits;
        waits.iter_mut().filter(|wait| wait.passed.0 == passed.0).for_each(|wait| wait.queueing -= 1);
        queued
    }

    /// Whether the work before the event's record has ended or was dropped, so that its memory can go.
    /// If it was dropped, `StreamTracker::check` already fails.
    pub unsafe fn is_complete(&self, event: Event) -> Result<bool> {
        // ACL is asked first, so that any abort which made the event complete shows in its record.
        // SAFETY: the caller gives a live event.
        let reached = unsafe { self.query(event) };
        let state = self.deps.lock().records.get(&key(event)).map(|record| record.state);
        match state {
            Some(RecordState::Dropped) => Ok(true),
            Some(RecordState::Orphaned) => Ok(false),
            Some(RecordState::Queued | RecordState::Captured) | None => reached,
        }
    }

    /// Whether the event's record is still to be reached, which proves that its stream exists.
    pub fn is_ahead(&self, event: Event) -> bool {
        self.deps.lock().is_ahead(self, event)
    }

    unsafe fn query(&self, event: Event) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller gives a live event, and the pointer is to a local.
        unsafe { self.acl().aclrtQueryEventStatus(event.0, &mut status) }.checked()?;
        Ok(status == acl::EVENT_COMPLETE)
    }
}

impl Drop for StreamTracker {
    fn drop(&mut self) {
        self.deps.lock().forget_waits(self, |_, _| true);
    }
}
