//! One rank's attempt to find the others: its clock, and what may end the wait early.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use coc_core::{Result, Stopwatch, interrupt};

use super::wire::{self, Arrival, Socket};
use crate::lineage::ImplicitJob;
use crate::params::{CancelCheck, JoinParams};

/// Ranks with no job id that have waited this long are told what may keep them apart.
const ADVICE_AFTER: Duration = Duration::from_secs(10);

pub struct Attempt<'a> {
    pub params: &'a JoinParams,
    clock: RefCell<Stopwatch>,
    /// Present if the ranks have no job id.
    implicit_job: Option<ImplicitJob>,
    was_advised: Cell<bool>,
    cancel: CancelCheck<'a>,
}

impl<'a> Attempt<'a> {
    pub fn new(params: &'a JoinParams, cancel: CancelCheck<'a>) -> Self {
        let implicit_job = params.job.is_empty().then(ImplicitJob::of_this_process);
        Self { params, clock: Stopwatch::start().into(), implicit_job, was_advised: false.into(), cancel }
    }

    /// How long this rank has waited.
    pub fn now(&self) -> Duration {
        self.clock.borrow_mut().elapsed()
    }

    /// The job's id, or else [`ImplicitJob::candidate_ids`].
    pub fn job_ids(&self) -> Vec<(String, bool)> {
        self.implicit_job
            .as_ref()
            .map_or_else(|| vec![(self.params.job.clone(), true)], ImplicitJob::candidate_ids)
    }

    pub fn leads_to_ancestor(&self, socket: &Socket) -> bool {
        let process = self.implicit_job.as_ref().zip(wire::own_users_process(socket));
        process.is_some_and(|(job, process)| job.descends_from(process.cast_unsigned()))
    }

    /// The end of a timeout's message.
    pub fn advice(&self) -> String {
        self.implicit_job.as_ref().map(|_| format!(". {}", ImplicitJob::ADVICE)).unwrap_or_default()
    }

    /// Fails if there is no point in waiting any more.
    pub fn check(&self) -> Result<()> {
        if self.implicit_job.is_some() && self.now() >= ADVICE_AFTER && !self.was_advised.replace(true) {
            tracing::warn!("rank {} is still waiting for the other ranks{}", self.params.rank, self.advice());
        }
        interrupt::check().and_then(|()| (self.cancel)())
    }

    /// Waits for a packet until the clock shows `deadline`.
    pub fn receive(&self, socket: &Socket, deadline: Duration) -> Result<Arrival> {
        loop {
            wire::wait_for_any([socket], deadline.saturating_sub(self.now()));
            match wire::receive(socket) {
                Arrival::Nothing if self.now() < deadline => self.check()?,
                arrival => return Ok(arrival),
            }
        }
    }
}
