//! Notices progress, overdue work and dead peers while nobody is calling.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::handles::{CompletionEvent, clean_up};
use super::runtime::Runtime;
use super::shared::DeviceShared;
use super::vendor::Vendor;
use super::work::Snapshot;
use crate::wait::poll_for;
use crate::{Deadline, Error, Result};

const TICK: Duration = Duration::from_millis(25);
/// How long a replayed call may take to end by itself once the domain has failed.
const REPLAY_GRACE: Duration = Duration::from_millis(250);

/// A thread that stops on drop.
pub(super) struct Watchdog(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start<V: Vendor>(shared: Arc<DeviceShared<V>>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || shared.watch(&stopped);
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
struct WatchState<R: Runtime> {
    deadline: Deadline,
    ended_calls: usize,
    /// The backlogs of related backends when this one's work stalled. It may be queued behind them.
    ahead: Option<Vec<Backlog<R>>>,
    last: Option<Snapshot>,
    /// Work that has ended, and the question that the peers were then asked.
    ended: Option<(Snapshot, u64)>,
}

/// Calls of a backend that had not ended at some moment.
struct Backlog<R: Runtime> {
    completion: Weak<CompletionEvent<R>>,
    calls: Range<usize>,
}

impl<R: Runtime> Backlog<R> {
    /// Takes away the calls that have ended since, and says whether there were any.
    fn shrink(&mut self) -> bool {
        let ended = self.completion.upgrade().map_or(usize::MAX, |completion| completion.backlog().start);
        let start = ended.min(self.calls.end);
        std::mem::replace(&mut self.calls.start, start) != start
    }
}

impl<V: Vendor> DeviceShared<V> {
    fn watch(&self, stopped: &mpsc::Receiver<()>) {
        let (deadline, mut has_failed) = (Deadline::new(self.link.timeout()), false);
        let mut watch = WatchState { deadline, ended_calls: 0, ahead: None, last: None, ended: None };
        let mut freed = None;
        while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let look = || self.look(&mut watch).map_err(|error| self.fail(error));
            has_failed = has_failed || self.with_current(look).is_err();
            // This goes on after a failure, since a graph can be replayed long afterwards.
            self.guard_lost_work();
            self.free_replay(&mut freed);
        }
        self.free_replay(&mut freed);
    }

    /// Has the vendor abort a replayed call that goes on after the domain has failed, unless it is the `last` such.
    fn free_replay(&self, last: &mut Option<u64>) {
        let is_free = || {
            let work = self.snapshot();
            !work.is_replaying || *last == Some(work.replays)
        };
        if self.link.known_failure().is_some() && !poll_for(REPLAY_GRACE, |_| Ok(is_free())).unwrap_or(true) {
            *last = Some(self.snapshot().replays);
            clean_up(&*self.pool.runtime, || {
                self.vendor().abort_replay();
                Ok(())
            });
        }
    }

    fn look(&self, watch: &mut WatchState<V::Runtime>) -> Result<()> {
        let (work, calls) = (self.snapshot(), self.completion.backlog().end);
        let ended = self.completion.ended_calls().and_then(|ended| self.vendor().health().map(|()| ended));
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

        // Between hosts a question costs messages, so a rank asks only after a whole tick without new work.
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
        let completions = self.pool.completions.lock().clone();
        let backlog = |completion: Weak<CompletionEvent<_>>| {
            Some(Backlog { calls: completion.upgrade()?.backlog(), completion })
        };
        completions.into_iter().filter_map(backlog).collect()
    }
}
