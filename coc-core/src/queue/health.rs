//! Waiting for a backend's work, and deciding whether it ended well.
//!
//! Aborted work ends too, here or on a peer, and so can calls that differ between ranks. Work counts only if,
//! after it was seen to end, the peers' news shows that the domain is open and that their calls were the same.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::backend::Rank;
use super::exit_guard::{ExitGuard, LostWork};
use super::work::{Snapshot, Work};
use super::{Pace, Runtime, Vendor, poll_for};
use crate::{Deadline, Error, ErrorKind, Link, Result, interrupt};

#[derive(Default)]
pub(super) struct Health {
    pub work: Work,
    pub exit_guard: OnceLock<Arc<ExitGuard>>,
    /// It changes when the watchdog sees queued or replayed work end.
    progress: AtomicU64,
    /// The calls on the timeline that peers are waiting for.
    awaited_calls: AtomicUsize,
}

/// What the watchdog remembers from one look to the next.
pub(super) struct Watch {
    deadline: Deadline,
    ended_calls: usize,
    last: Option<Snapshot>,
    /// Work that has ended, and the question that the peers were then asked.
    ended: Option<(Snapshot, u64)>,
    has_failed: bool,
}

impl Watch {
    pub fn new(link: &dyn Link) -> Self {
        Self {
            deadline: Deadline::new(link.timeout()),
            ended_calls: 0,
            last: None,
            ended: None,
            has_failed: false,
        }
    }
}

impl<V: Vendor> Rank<V> {
    /// Closes the domain and then frees its work, so that whoever sees the work end also sees why.
    pub(super) fn fail(&self, error: Error) -> Error {
        // A vendor's report of a lost connection says less than the link's, which names the rank.
        let cause = self.link.failure().unwrap_or(error);
        if cause.kind() == ErrorKind::Timeout {
            self.timeline.mark_stuck();
            self.count_backlog();
        }
        self.link.close(&cause);
        self.vendor().abort();
        cause
    }

    pub(super) fn mark_awaited(&self) {
        self.health.awaited_calls.store(self.timeline.calls(), Ordering::Relaxed);
    }

    pub(super) fn wait_for_timeline(&self) -> Result<()> {
        self.wait_at(Pace::THRIFTY)
    }

    /// Waits until the queued work has ended, and fails unless it ended well.
    pub(super) fn wait_at(&self, pace: Pace) -> Result<()> {
        let wait = || {
            let work = self.snapshot();
            self.poll(pace, || {
                if self.has_ended()? { Ok(true) } else { self.vendor().health().map(|()| false) }
            })?;
            if !self.health.work.is_vouched_for(work) {
                let question = self.link.ask();
                // A call with no rows ends without the peers, and may still differ from theirs.
                self.poll(pace, || Ok(self.link.is_answered(question) && self.link.is_confirmed()))?;
            }
            self.check_domain().map(|()| self.health.work.vouch_for(work))
        };
        wait().map_err(|error| self.fail(error))
    }

    /// A closed domain can still give memory, unless its work is stuck.
    pub(super) fn wait_for_zeroing(&self) -> Result<()> {
        let mut deadline = Deadline::new(self.link.timeout());
        let ended = |_| match self.link.known_failure() {
            Some(cause) if self.timeline.is_stuck() => Err(cause),
            _ if self.pool.zeroing.has_ended()? => Ok(true),
            _ if deadline.has_passed(self.progress()) => Err(self.link.overdue()),
            _ => interrupt::check().map(|()| false),
        };
        poll_for(std::time::Duration::MAX, ended).map(drop).map_err(|error| self.fail(error))
    }

    /// Fails unless the work that has ended so far ended well.
    pub(super) fn status(&self) -> Result<()> {
        let look = || {
            let work = self.snapshot();
            let has_ended = self.has_ended()?;
            if !self.health.work.is_vouched_for(work) {
                let question = self.link.ask();
                self.poll(Pace::THRIFTY, || Ok(self.link.is_answered(question)))?;
                if has_ended {
                    self.vouch_if_sound(work, question)?;
                }
            }
            self.check_domain()
        };
        look().map_err(|error| self.fail(error))
    }

    /// One look of the watchdog's.
    pub(super) fn watch(&self, watch: &mut Watch) {
        if !watch.has_failed {
            watch.has_failed = self.current(|| self.look(watch).map_err(|error| self.fail(error))).is_err();
        }
        // A graph can be replayed long after the failure.
        self.guard_lost_work();
    }

    pub(super) fn guard_lost_work(&self) {
        if let Some(guard) = self.health.exit_guard.get()
            && let Some(cause) = self.lost_work()
        {
            guard.arm(cause);
        }
    }

    fn look(&self, watch: &mut Watch) -> Result<()> {
        let (work, calls) = (self.snapshot(), self.timeline.calls());
        let ended_calls = self.timeline.ended_calls().inspect_err(|_| self.count_backlog())?;
        let progress = ended_calls as u64 + work.replays;
        let has_progressed = self.health.progress.swap(progress, Ordering::Relaxed) != progress;
        if has_progressed && watch.ended_calls < self.health.awaited_calls.load(Ordering::Relaxed) {
            self.link.note_progress();
        }
        watch.ended_calls = ended_calls;

        let is_idle = ended_calls >= calls && !work.is_replaying;
        // Between hosts a question costs messages, which a busy rank is spared.
        let may_ask = watch.last.replace(work) == Some(work) || self.link.on_one_host();
        let is_asked_for = watch.ended.is_some_and(|(ended, _)| ended == work);
        if is_idle && may_ask && !is_asked_for && !self.health.work.is_vouched_for(work) {
            watch.ended = Some((work, self.link.ask()));
        }
        // This comes before the search for dead peers: work that ended before a death is sound.
        watch.ended.map_or(Ok(()), |(ended, question)| self.vouch_if_sound(ended, question))?;
        self.check_domain()?;

        // With one rank nothing waits for a peer, so a long stall is the engine's own affair.
        if is_idle || self.link.size() == 1 {
            watch.deadline = Deadline::new(self.link.timeout());
        } else if watch.deadline.has_passed(self.progress()) {
            return Err(self.link.overdue());
        }
        Ok(())
    }

    /// `ended` had ended when `question` was asked.
    fn vouch_if_sound(&self, ended: Snapshot, question: u64) -> Result<()> {
        if self.link.is_answered(question) && self.link.is_confirmed() {
            self.link.known_failure().map_or_else(|| self.vendor().health(), Err)?;
            self.health.work.vouch_for(ended);
        }
        Ok(())
    }

    fn check_domain(&self) -> Result<()> {
        self.link.failure().map_or_else(|| self.vendor().health(), Err)
    }

    fn snapshot(&self) -> Snapshot {
        self.health.work.snapshot(self.vendor().replay_word())
    }

    fn has_ended(&self) -> Result<bool> {
        self.timeline.has_ended().inspect_err(|_| self.count_backlog())
    }

    /// A faulty or stuck device loses local work too, which no failure of a peer does.
    fn count_backlog(&self) {
        if self.timeline.has_backlog() {
            self.health.work.add();
        }
    }

    fn progress(&self) -> u64 {
        self.health.progress.load(Ordering::Relaxed).wrapping_add(self.link.peers_progress())
    }

    fn poll(&self, pace: Pace, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        pace.poll(&*self.link, || self.progress(), is_done)
    }
}

impl<V: Vendor> LostWork for Rank<V> {
    fn lost_work(&self) -> Option<Error> {
        if self.health.work.is_vouched_for(self.snapshot()) {
            return None;
        }
        let device = self.pool.runtime.device();
        Some(self.link.known_failure()?.context(format_args!("work on {device} was lost")))
    }
}
