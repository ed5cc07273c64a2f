//! Preparing all that a plan needs ahead of its calls.

use super::call::CallScope;
use super::shared::DeviceShared;
use super::vendor::Vendor;
use crate::schedule::Schedule;
use crate::{Group, PlanConfig, Problem, Reduction, Result, StreamRole, agree};

impl<V: Vendor> DeviceShared<V> {
    /// As [`Backend::reserve`](crate::Backend::reserve). What can fail on one rank alone comes first, so that no
    /// peer is inside a vendor's collective by then. A rank that reserves `alone` does only that part.
    pub(super) fn reserve(&self, problem: &Problem, config: Option<PlanConfig>, alone: bool) -> Result<()> {
        let vendor = self.vendor();
        let schedules = vendor.caps().largest_schedules(problem, config.map(|config| config.strategy));
        let most = |measure: fn(&Schedule) -> usize| schedules.iter().map(measure).max().unwrap_or(0);
        let is_used = |role| schedules.iter().flat_map(Schedule::steps).any(|step| step.stream == role);
        let prepared = self.reserving(|scope| {
            scope.may_round_early = problem.place().reduction == Reduction::Fast;
            self.load_kernels(problem, scope)?;
            scope.prepare_events(most(Schedule::events))?;
            scope.workspace(most(|schedule| schedule.workspace_bytes() - schedule.window_bytes()))?;
            let mut roles =
                StreamRole::ALL.into_iter().filter(|&role| role == StreamRole::Main || is_used(role));
            roles.try_for_each(|role| vendor.reserve(problem, &schedules, scope.on(role)))
        });
        // Only after the set-up is it known whether there is a window.
        let grow_to_fit = |scope: &mut CallScope<V::Runtime>| {
            schedules.iter().try_for_each(|schedule| scope.workspace(self.workspace_for(schedule)).map(drop))
        };
        if alone {
            prepared.and_then(|()| self.reserving(grow_to_fit))?;
        } else {
            self.on_all_ranks(prepared)?;
            self.on_all_ranks(self.reserving(|scope| {
                self.connect_groups(problem, scope)?;
                schedules.iter().try_for_each(|schedule| self.connect_overlap(problem, schedule, scope))?;
                vendor.set_up(problem, &schedules, scope)?;
                grow_to_fit(scope)
            }))?;
        }
        // No event orders a graph's replay after this work, so with graphs it must end here.
        if vendor.replay_word().is_some() {
            self.with_current(|| self.wait_for_completion())?;
        }
        Ok(())
    }

    fn reserving(&self, work: impl FnOnce(&mut CallScope<V::Runtime>) -> Result<()>) -> Result<()> {
        let exactly = |scope: &mut CallScope<V::Runtime>| {
            scope.grows_ahead = false;
            work(scope)
        };
        // SAFETY: the stream is the backend's own.
        unsafe { self.call(&[], &[], None, exactly) }
    }

    fn on_all_ranks(&self, own: Result<()>) -> Result<()> {
        match self.link.known_failure() {
            Some(cause) => own.and(Err(cause)),
            None => agree(&*self.link, own).map(drop),
        }
    }

    /// Loading can wait for all work on the device, with no deadline, so earlier collectives must have ended.
    pub(super) fn load_kernels(&self, problem: &Problem, scope: &CallScope<V::Runtime>) -> Result<()> {
        if !self.vendor().lacks_kernels(problem) {
            return Ok(());
        }
        scope.refuse_during_capture("load kernels")?;
        self.wait_for_completion()?;
        self.vendor().load_kernels()
    }

    /// Makes what the collectives of an overlapped schedule run on.
    pub(super) fn connect_overlap(
        &self,
        problem: &Problem,
        schedule: &Schedule,
        scope: &CallScope<V::Runtime>,
    ) -> Result<()> {
        if !schedule.strategy().is_overlapped() || !self.vendor().lacks_overlap(problem, schedule) {
            return Ok(());
        }
        scope.refuse_during_capture("make the communicators of an overlapped plan")?;
        self.wait_for_completion()?;
        self.vendor().connect_overlap(problem, schedule).map_err(|error| self.fail(error))
    }

    pub(super) fn workspace_for(&self, schedule: &Schedule) -> usize {
        schedule.workspace_bytes() - self.vendor().window().map_or(0, |_| schedule.window_bytes())
    }

    /// Makes the communicators that a schedule needs. None is ever dropped, so all ranks find the same ones missing.
    pub(super) fn connect_groups(&self, problem: &Problem, scope: &CallScope<V::Runtime>) -> Result<()> {
        if !problem.op().is_local() && self.vendor().lacks_world() {
            scope.refuse_during_capture("make the domain's communicator")?;
            self.wait_for_completion()?;
            let world = Group::world(self.link.rank(), self.link.size());
            self.vendor().connect(world).inspect_err(|error| self.link.close(error))?;
        }
        if problem.grid().is_none() || !self.vendor().caps().native_groups {
            return Ok(());
        }
        let mut connected = self.groups.lock();
        for group in <[Group; 2]>::from(problem.groups()) {
            if group.size > 1 && group.size < self.link.size() && !connected.contains(&group) {
                scope.refuse_during_capture("make a grid's communicators")?;
                self.wait_for_completion()?;
                self.vendor().connect(group).map_err(|error| self.fail(error))?;
                connected.push(group);
            }
        }
        Ok(())
    }
}
