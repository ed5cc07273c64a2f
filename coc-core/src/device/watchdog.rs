//! Notices progress, overdue work and dead peers while nobody is calling.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::backend::Rank;
use super::handles::Timeline;
use super::work::Snapshot;
use super::{Runtime, Vendor, lock};
use crate::{Deadline, Error, Link, Result};

const TICK: Duration = Duration::from_millis(25);

/// A thread that stops on drop.
pub(super) struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start<V: Vendor>(rank: Arc<Rank<V>>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let mut watch = Watch::new(&*rank.link);
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                rank.watch(&mut watch);
            }
        };
        match thread::Builder::new().name("coc-watchdog".into()).spawn(watch) {
            Ok(thread) => Ok(Self(Some((stop, thread)))),
            Err(error) => Err(Error::setup(format!("cannot start the watchdog: {error}"))),
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// What the watchdog remembers from one look to the next.
struct Watch<R: Runtime> {
    deadline: Deadline,
    ended_calls: usize,
    /// The backlogs of related backends when this one's work stalled. It may be queued behind them.
    ahead: Option<Vec<Backlog<R>>>,
    last: Option<Snapshot>,
    /// Work that has ended, and the question that the peers were then asked.
    ended: Option<(Snapshot, u64)>,
    has_failed: bool,
}

impl<R: Runtime> Watch<R> {
    fn new(link: &dyn Link) -> Self {
        Self {
            deadline: Deadline::new(link.timeout()),
            ended_calls: 0,
            ahead: None,
            last: None,
            ended: None,
            has_failed: false,
        }
    }
}

/// Calls of a backend that had not ended at some moment.
struct Backlog<R: Runtime> {
    timeline: Weak<Timeline<R>>,
    calls: Range<usize>,
}

impl<R: Runtime> Backlog<R> {
    /// Takes away the calls that have ended since, and says whether there were any.
    fn shrink(&mut self) -> bool {
        let ended = self.timeline.upgrade().map_or(usize::MAX, |timeline| timeline.backlog().start);
        let start = ended.min(self.calls.end);
        std::mem::replace(&mut self.calls.start, start) != start
    }
}

impl<V: Vendor> Rank<V> {
    fn watch(&self, watch: &mut Watch<V::Runtime>) {
        if !watch.has_failed {
            watch.has_failed = self.current(|| self.look(watch).map_err(|error| self.fail(error))).is_err();
        }
        // A graph can be replayed long after the failure.
        self.guard_lost_work();
    }

    fn look(&self, watch: &mut Watch<V::Runtime>) -> Result<()> {
        let (work, calls) = (self.snapshot(), self.timeline.backlog().end);
        let ended = self.timeline.ended_calls().and_then(|ended| self.vendor().health().map(|()| ended));
        // A fault of the device, or another context's abort of a shared stream, loses local work too.
        if ended.is_err() && watch.ended_calls < calls && self.link.failure().is_none() {
            self.health.work.add();
        }
        let ended_calls = ended?;
        let is_idle = ended_calls >= calls && !work.is_replaying;
        let has_advanced =
            ended_calls != watch.ended_calls || watch.last.is_some_and(|last| last.replays != work.replays);
        if has_advanced || (is_idle && self.pool.zeroing.has_ended()?) {
            watch.ahead = None;
        } else if watch.ahead.is_none() {
            watch.ahead = Some(self.related_backlogs());
        }
        let shrunk_backlogs =
            watch.ahead.iter_mut().flatten().map(Backlog::shrink).filter(|&shrunk| shrunk).count();
        if has_advanced || shrunk_backlogs > 0 {
            self.health.progress.fetch_add(1, Ordering::Relaxed);
            if watch.ended_calls < self.health.awaited_calls.load(Ordering::Relaxed).min(calls) {
                self.link.note_progress();
            }
        }
        watch.ended_calls = ended_calls;

        // Between hosts a question costs messages, which a busy rank is spared.
        let may_ask = watch.last.replace(work) == Some(work) || self.link.on_one_host();
        let is_asked_for = watch.ended.is_some_and(|(ended, _)| ended == work);
        if is_idle && may_ask && !is_asked_for && !self.health.work.is_vouched_for(work) {
            watch.ended = Some((work, self.link.ask()));
        }
        watch.ended.map_or(Ok(()), |(ended, question)| self.vouch_if_sound(ended, question))?;
        self.check_domain()?;

        // With one rank nothing waits for a peer, so a long stall is the engine's own affair.
        if (is_idle && !self.vendor().is_in_call()) || self.link.size() == 1 {
            watch.deadline = Deadline::new(self.link.timeout());
        } else if watch.deadline.has_passed(self.progress()) {
            return Err(self.link.overdue());
        }
        Ok(())
    }

    fn related_backlogs(&self) -> Vec<Backlog<V::Runtime>> {
        let timelines = lock(&self.pool.timelines).clone();
        let backlog =
            |timeline: Weak<Timeline<_>>| Some(Backlog { calls: timeline.upgrade()?.backlog(), timeline });
        timelines.into_iter().filter_map(backlog).collect()
    }
}
