//! Waiting for a backend's work, and deciding whether it ended well.
//!
//! Aborted work ends too, here or on a peer, and so can calls that differ between ranks. Work counts only if,
//! after it was seen to end, the peers' news shows that the domain is open and that their calls were the same.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::runtime::Runtime;
use super::shared::DeviceShared;
use super::vendor::Vendor;
use super::work::Snapshot;
use crate::wait::{Backoff, poll_for};
use crate::{Deadline, Error, ErrorKind, Result, interrupt};

impl<V: Vendor> DeviceShared<V> {
    /// Closes the domain and then frees its work, so that whoever sees the work end also sees why.
    pub(super) fn fail(&self, error: Error) -> Error {
        // A vendor's report of a lost connection says less than the link's, which names the rank.
        let cause = self.link.failure().unwrap_or(error);
        if cause.kind() == ErrorKind::Timeout {
            self.completion.mark_stuck();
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

    pub(super) fn wait_for_completion(&self) -> Result<()> {
        self.wait_with(Backoff::DEFAULT)
    }

    /// Waits until the queued work has ended, and fails unless it ended well.
    pub(super) fn wait_with(&self, backoff: Backoff) -> Result<()> {
        self.wait_and_vouch(backoff).map_err(|error| self.fail(error))
    }

    fn wait_and_vouch(&self, backoff: Backoff) -> Result<()> {
        self.poll(backoff, || {
            if self.has_ended()? { Ok(true) } else { self.vendor().health().map(|()| false) }
        })?;
        // The snapshot follows the wait, since a replay may have been queued ahead of the completion event.
        // No other call can be queued meanwhile.
        let work = self.snapshot();
        if !self.health.work.is_vouched_for(work) {
            let question = self.link.ask();
            // A call with no rows ends without the peers, and may still differ from theirs.
            self.poll(backoff, || Ok(self.link.is_answered(question) && self.link.is_confirmed()))?;
            self.vouch_if_sound(work, question)?;
        }
        self.check_domain()
    }

    /// Waits until new tensors are zeroed. That works on a closed domain too, unless its work is stuck.
    pub(super) fn wait_for_zeroing(&self) -> Result<()> {
        let mut deadline = Deadline::new(self.link.timeout());
        let ended = |_| match self.link.known_failure() {
            Some(cause) if self.completion.is_stuck() => Err(cause),
            _ if self.pool.zeroing.has_ended()? => Ok(true),
            _ if deadline.has_passed(self.progress()) => Err(self.link.overdue()),
            _ => interrupt::check().map(|()| false),
        };
        poll_for(Duration::MAX, ended).map(drop).map_err(|error| self.fail(error))
    }

    /// Fails unless the work that has ended so far ended well. The caller passes an error on to `fail`.
    pub(super) fn check_ended_work(&self) -> Result<()> {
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
    }

    /// Why work was lost, if some was. It calls no vendor library, since the check at exit asks it too.
    pub(super) fn lost_work(&self) -> Option<Error> {
        if self.health.work.is_vouched_for(self.snapshot()) {
            return None;
        }
        let device = self.pool.runtime.device();
        Some(self.link.known_failure()?.context(format_args!("work on {device} was lost")))
    }

    pub(super) fn guard_lost_work(&self) {
        if let Some(guard) = self.health.exit_guard.get()
            && let Some(cause) = self.lost_work()
        {
            guard.arm(cause);
        }
    }

    /// Vouches for the work that had ended when `question` was asked, once the peers' answers show no fault.
    /// Callers do this before they look for dead peers, since work that ended before a death is sound.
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
        self.completion.has_ended().inspect_err(|_| self.count_backlog())
    }

    /// Counts unfinished local calls as work that can be lost. A faulty or stuck device loses them, while a
    /// peer's failure does not.
    fn count_backlog(&self) {
        if !self.completion.backlog().is_empty() {
            self.health.work.add();
        }
    }

    pub(super) fn progress(&self) -> u64 {
        self.health.progress.load(Ordering::Relaxed).wrapping_add(self.link.peers_progress())
    }

    fn poll(&self, backoff: Backoff, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        backoff.poll(&*self.link, || self.progress(), is_done)
    }
}
