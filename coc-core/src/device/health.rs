//! Waiting for a backend's work, and deciding whether it ended well.
//!
//! Aborted work ends too, here or on a peer, and so can calls that differ between ranks. Work counts only if,
//! after it was seen to end, the peers' news shows that the domain is open and that their calls were the same.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::backend::Rank;
use super::exit_guard::{ExitGuard, LostWork};
use super::work::{Snapshot, Work};
use super::{Backoff, Runtime, Vendor, poll_for};
use crate::{Deadline, Error, ErrorKind, Result, interrupt};

#[derive(Default)]
pub(super) struct Health {
    pub work: Work,
    pub exit_guard: OnceLock<Arc<ExitGuard>>,
    /// It changes when the watchdog sees queued or replayed work end.
    pub progress: AtomicU64,
    /// The calls on the timeline that peers are waiting for, the collective itself included.
    pub awaited_calls: AtomicUsize,
}

impl<V: Vendor> Rank<V> {
    /// Closes the domain and then frees its work, so that whoever sees the work end also sees why.
    pub(super) fn fail(&self, error: Error) -> Error {
        // A vendor's report of a lost connection says less than the link's, which names the rank.
        let cause = self.link.failure().unwrap_or(error);
        if cause.kind() == ErrorKind::Timeout {
            self.timeline.mark_stuck();
        }
        // Another context's abort may have dropped local work since the watchdog last looked.
        let was_aborted = self.vendor().health().is_err_and(|error| error.kind() == ErrorKind::Aborted);
        if cause.kind() == ErrorKind::Timeout || was_aborted {
            self.count_backlog();
        }
        self.link.close(&cause);
        self.vendor().abort();
        cause
    }

    pub(super) fn mark_awaited(&self) {
        self.health.awaited_calls.store(self.timeline.backlog().end + 1, Ordering::Relaxed);
    }

    pub(super) fn wait_for_timeline(&self) -> Result<()> {
        self.wait_at(Backoff::DEFAULT)
    }

    /// Waits until the queued work has ended, and fails unless it ended well.
    pub(super) fn wait_at(&self, pace: Backoff) -> Result<()> {
        let wait = || {
            self.poll(pace, || {
                if self.has_ended()? { Ok(true) } else { self.vendor().health().map(|()| false) }
            })?;
            // Only now, since a replay may have been queued ahead of the end. No other call can be queued meanwhile.
            let work = self.snapshot();
            if !self.health.work.is_vouched_for(work) {
                let question = self.link.ask();
                // A call with no rows ends without the peers, and may still differ from theirs.
                self.poll(pace, || Ok(self.link.is_answered(question) && self.link.is_confirmed()))?;
                self.vouch_if_sound(work, question)?;
            }
            self.check_domain()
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
        poll_for(Duration::MAX, ended).map(drop).map_err(|error| self.fail(error))
    }

    /// Fails unless the work that has ended so far ended well.
    pub(super) fn status(&self) -> Result<()> {
        let look = || {
            let work = self.snapshot();
            let has_ended = self.has_ended()?;
            if !self.health.work.is_vouched_for(work) {
                let question = self.link.ask();
                self.poll(Backoff::DEFAULT, || Ok(self.link.is_answered(question)))?;
                if has_ended {
                    self.vouch_if_sound(work, question)?;
                }
            }
            self.check_domain()
        };
        look().map_err(|error| self.fail(error))
    }

    pub(super) fn guard_lost_work(&self) {
        if let Some(guard) = self.health.exit_guard.get()
            && let Some(cause) = self.lost_work()
        {
            guard.arm(cause);
        }
    }

    /// `ended` had ended when `question` was asked. This comes before any search for dead peers, since work
    /// that ended before a death is sound.
    pub(super) fn vouch_if_sound(&self, ended: Snapshot, question: u64) -> Result<()> {
        if self.link.is_answered(question) && self.link.is_confirmed() {
            self.link.known_failure().map_or_else(|| self.vendor().health(), Err)?;
            self.health.work.vouch_for(ended);
        }
        Ok(())
    }

    pub(super) fn check_domain(&self) -> Result<()> {
        self.link.failure().map_or_else(|| self.vendor().health(), Err)
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        self.health.work.snapshot(self.vendor().replay_word())
    }

    fn has_ended(&self) -> Result<bool> {
        self.timeline.has_ended().inspect_err(|_| self.count_backlog())
    }

    /// A faulty or stuck device loses local work too, which no failure of a peer does.
    fn count_backlog(&self) {
        if !self.timeline.backlog().is_empty() {
            self.health.work.add();
        }
    }

    pub(super) fn progress(&self) -> u64 {
        self.health.progress.load(Ordering::Relaxed).wrapping_add(self.link.peers_progress())
    }

    fn poll(&self, pace: Backoff, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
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
