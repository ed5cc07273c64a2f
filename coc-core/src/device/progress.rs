//! Which calls of a backlog get an event, so that the watchdog sees it shrink.
//!
//! A warm call creates nothing, so the events are few and are spread out: no two neighbours lie further apart
//! than `2 / PROGRESS_EVENTS` of the backlog.

use std::collections::VecDeque;
use std::ops::Range;

use crate::Result;

pub(super) const PROGRESS_EVENTS: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct ProgressMark {
    /// The index of its event.
    pub event: usize,
    call: usize,
}

pub(super) struct ProgressEvents {
    calls: usize,
    /// The last call that was seen to end.
    passed: usize,
    /// The oldest first.
    ahead: VecDeque<ProgressMark>,
    unused: Vec<usize>,
}

impl ProgressEvents {
    pub fn new(events: usize) -> Self {
        Self { calls: 0, passed: 0, ahead: VecDeque::with_capacity(events), unused: (0..events).collect() }
    }

    /// Counts a call. If the call is due a mark, the caller records that mark's event and then calls `set`.
    pub fn count_call(&mut self) -> Option<ProgressMark> {
        self.calls += 1;
        if self.calls - self.call_before(self.ahead.len()) < (self.calls - self.passed) / PROGRESS_EVENTS {
            return None;
        }
        let event = self.unused.pop().or_else(|| self.give_up_closest())?;
        Some(ProgressMark { event, call: self.calls })
    }

    pub fn set(&mut self, mark: ProgressMark) {
        self.ahead.push_back(mark);
    }

    /// The numbers, from 0, of the calls that have not been seen to end.
    pub fn backlog(&self) -> Range<usize> {
        self.passed..self.calls
    }

    /// Takes away the marks that have been passed, and returns the calls that are known to have ended.
    pub fn advance(
        &mut self,
        is_passed: impl Fn(ProgressMark) -> Result<bool>,
        has_ended: impl FnOnce() -> Result<bool>,
    ) -> Result<usize> {
        while let Some(&oldest) = self.ahead.front()
            && is_passed(oldest)?
        {
            self.ahead.pop_front();
            self.unused.push(oldest.event);
            self.passed = self.passed.max(oldest.call);
        }
        if self.ahead.is_empty() && has_ended()? {
            // Otherwise the calls after the last mark would count towards the next backlog.
            self.passed = self.calls;
        }
        Ok(self.passed)
    }

    fn call_before(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(self.passed, |before| self.ahead[before].call)
    }

    /// Frees the event of the mark whose loss leaves the smallest gap.
    fn give_up_closest(&mut self) -> Option<usize> {
        let gap = |&index: &usize| {
            self.ahead.get(index + 1).map_or(self.calls, |next| next.call) - self.call_before(index)
        };
        let closest = (0..self.ahead.len()).min_by_key(gap)?;
        self.ahead.remove(closest).map(|mark| mark.event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sixteenth_of_a_burst_shows_progress_and_few_calls_pay_for_it() {
        let (mut progress, mut ended) = (ProgressEvents::new(PROGRESS_EVENTS), 0);
        for burst in [1, 100_000, 20, 33, 1000] {
            let mut records = 0;
            for _ in 0..burst {
                if let Some(mark) = progress.count_call() {
                    progress.set(mark);
                    records += 1;
                }
            }
            assert!(records < 400, "{records} records for {burst} calls");
            for left in (0..burst).rev() {
                ended += 1;
                let passed = progress.advance(|mark| Ok(mark.call <= ended), || Ok(left == 0)).unwrap();
                let unseen = ended - passed;
                assert!(unseen <= burst / 16, "{unseen} of {burst} calls ended unseen");
            }
            assert_eq!(progress.advance(|_| Ok(true), || Ok(false)).unwrap(), progress.backlog().end);
        }
    }
}
