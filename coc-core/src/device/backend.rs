//! [`Backend`] and [`Plan`] for any vendor.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use super::call::{Lanes, Resources};
use super::exit_guard::{ExitGuard, LostWork, Reported};
use super::handles::{Timeline, clean_up};
use super::health::Health;
use super::memory::{DRAIN_LIMIT, Pool};
use super::watchdog::Watchdog;
use super::work::{ENDED, STARTED};
use super::{Backoff, CallScope, Runtime, Vendor, lock, poll_for};
use crate::schedule::Schedule;
use crate::{
    Backend, BorrowedWorkspace, Device, Direction, Error, ErrorKind, Group, Kernel, Link, Matrix, Op,
    Operands, Owner, Plan, PlanConfig, Problem, Result, Strategy, Stream, StreamRole,
};

/// Makes the backend of a vendor whose world communicator is ready.
pub fn open<V: Vendor>(runtime: Arc<V::Runtime>, vendor: V, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
    runtime.with_current(|| QueueBackend::start(Pool::new(runtime.clone())?, vendor, link))
}

struct QueueBackend<V: Vendor> {
    rank: Arc<Rank<V>>,
    _watchdog: Watchdog,
}

/// What the backend, its plans and its watchdog share.
pub(super) struct Rank<V: Vendor> {
    /// Leaked if work is stuck, since releasing it would wait for the device.
    device: ManuallyDrop<DeviceState<V>>,
    /// The grids' groups that have a communicator.
    groups: Mutex<Vec<Group>>,
    pub timeline: Arc<Timeline<V::Runtime>>,
    pub pool: Arc<Pool<V::Runtime>>,
    pub link: Arc<dyn Link>,
    pub health: Health,
}

struct DeviceState<V: Vendor> {
    vendor: V,
    resources: Mutex<Resources<V::Runtime>>,
}

impl<V: Vendor> QueueBackend<V> {
    fn start(pool: Arc<Pool<V::Runtime>>, vendor: V, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
        let timeline = Timeline::new(&pool.runtime, pool.stream.raw, true)?;
        let mut timelines = lock(&pool.timelines);
        timelines.retain(|timeline| timeline.strong_count() > 0);
        timelines.push(Arc::downgrade(&timeline));
        drop(timelines);
        let resources = Mutex::new(Resources::new(&pool, &timeline)?);
        let device = ManuallyDrop::new(DeviceState { vendor, resources });
        let (groups, health) = Default::default();
        let rank = Arc::new(Rank { device, groups, timeline, pool, link, health });
        let _watchdog = Watchdog::start(rank.clone())?;
        Ok(Box::new(Self { rank, _watchdog }))
    }
}

impl<V: Vendor> Rank<V> {
    pub(super) fn vendor(&self) -> &V {
        &self.device.vendor
    }

    pub(super) fn current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.pool.runtime.with_current(work)
    }

    fn plan_fused(&self, problem: &Problem) -> Result<Option<V::Fused>> {
        self.current(|| self.vendor().plan_fused(problem))
    }

    /// Whether work must end before a call that takes no stream returns: no event holds back a graph's replay.
    fn has_graphs(&self) -> bool {
        self.vendor().replay_word().is_some()
    }

    /// Runs `work` as one call on `stream`, which uses the tensors of `owners` and writes `outputs`.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the work has ended.
    unsafe fn call(
        &self,
        owners: &[Option<&Owner>],
        outputs: &[Matrix],
        stream: Option<Stream>,
        work: impl FnOnce(&mut CallScope<V::Runtime>) -> Result<()>,
    ) -> Result<()> {
        if owners.iter().flatten().any(|&owner| (&**owner as &dyn Any).is::<BorrowedWorkspace>()) {
            return Err(Error::invalid(
                "the rows given to a kernel can only be used on that kernel's `CallScope`",
            ));
        }
        self.current(|| {
            let mut resources = lock(&self.device.resources);
            // SAFETY: the caller's promise.
            let mut queue = unsafe { CallScope::begin(&mut resources, stream)? };
            owners.iter().flatten().try_for_each(|owner| queue.use_tensor(owner, outputs))?;
            work(&mut queue)?;
            queue.finish()
        })
    }

    /// Makes the communicators of a grid. They are never dropped, so all ranks find one missing together.
    fn connect_groups(&self, problem: &Problem, queue: &CallScope<V::Runtime>) -> Result<()> {
        if problem.grid().is_none() || !self.vendor().profile().native_groups {
            return Ok(());
        }
        let mut connected = lock(&self.groups);
        for group in <[Group; 2]>::from(problem.groups()) {
            if group.size > 1 && group.size < self.link.size() && !connected.contains(&group) {
                queue.refuse_during_capture("make a grid's communicators")?;
                self.wait_for_timeline()?;
                self.vendor().connect(group).map_err(|error| self.fail(error))?;
                connected.push(group);
            }
        }
        Ok(())
    }
}

impl<V: Vendor> Drop for Rank<V> {
    fn drop(&mut self) {
        let ended = || poll_for(DRAIN_LIMIT, |_| self.timeline.has_ended());
        if self.timeline.is_stuck() || !self.current(ended).unwrap_or(false) {
            self.timeline.mark_stuck();
            return tracing::warn!("leaking what stuck work on {} may touch", self.pool.runtime.device());
        }
        self.timeline.retire();
        // SAFETY: it is not used again.
        let device = unsafe { ManuallyDrop::take(&mut self.device) };
        clean_up(&*self.pool.runtime, || {
            drop(device);
            Ok(())
        });
    }
}

impl<V: Vendor> Drop for QueueBackend<V> {
    /// Peers need this rank's share of the collectives that are still queued.
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            tracing::debug!("leaving a domain that has failed: {error}");
        }
        self.rank.guard_lost_work();
    }
}

impl<V: Vendor> Backend for QueueBackend<V> {
    fn device(&self) -> Device {
        self.rank.pool.runtime.device()
    }

    fn allocate(&self, bytes: usize) -> Result<Owner> {
        self.rank.current(|| {
            lock(&self.rank.device.resources).release_dead_graphs();
            let block = self.rank.pool.allocate_zeroed(bytes)?;
            // No event of ours holds back a graph's replay, or an engine's own kernel.
            self.rank.wait_for_zeroing()?;
            Ok(block as Owner)
        })
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the caller's promise.
        self.rank.current(|| unsafe { self.rank.pool.runtime.is_capturing(stream) })
    }

    unsafe fn transfer(
        &self,
        from: Matrix,
        to: Matrix,
        direction: Direction,
        owner: Option<&Owner>,
        stream: Option<Stream>,
    ) -> Result<()> {
        let copy = |queue: &mut CallScope<V::Runtime>| {
            if queue.is_capturing() {
                return Err(Error::invalid("cannot copy to or from the host during graph capture"));
            }
            // The vendor's copy would wait for earlier work with no deadline.
            queue.mark_end()?;
            self.rank.wait_for_timeline()?;
            let rows_at_once = if from.is_packed() && to.is_packed() { from.rows } else { 1 };
            (0..from.rows).step_by(rows_at_once).try_for_each(|row| {
                let [from, to] = [from, to].map(|matrix| matrix.slice_rows(row..row + rows_at_once));
                // SAFETY: the caller vouches for both matrices, and these rows are one run of bytes in each.
                unsafe {
                    self.rank.pool.runtime.copy(from.ptr, to.ptr, from.bytes(), direction, queue.stream())
                }
            })
        };
        // SAFETY: the caller's promise.
        unsafe { self.rank.call(&[owner], &[to], stream, copy) }
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        owners: &[Option<&Owner>],
        stream: Option<Stream>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.rank
                .call(owners, &[kernel.output()], stream, |queue| self.rank.vendor().launch(kernel, queue))
        }
    }

    fn plan(&self, problem: &Problem, choice: Option<PlanConfig>) -> Result<Box<dyn Plan>> {
        let (vendor, strategy) = (self.rank.vendor(), choice.map(|choice| choice.strategy));
        vendor.check_supported(problem)?;
        let fused = matches!(strategy, None | Some(Strategy::Fused)).then(|| self.rank.plan_fused(problem));
        let steps = match fused.transpose()?.flatten() {
            Some(fused) => Steps::Fused(fused),
            None => Steps::Composed(Schedule::new(problem, &vendor.profile(), strategy)),
        };
        let algorithm = choice.map(|choice| choice.algorithm).filter(|&number| number < vendor.algorithms());
        let (rank, problem) = (self.rank.clone(), *problem);
        Ok(Box::new(QueuePlan { rank, problem, steps, algorithm: algorithm.unwrap_or(0) }))
    }

    fn choices(&self, problem: &Problem) -> Vec<PlanConfig> {
        let vendor = self.rank.vendor();
        let algorithms = if problem.op().has_matmul() { vendor.algorithms() } else { 1 };
        let fused = self.rank.plan_fused(problem).ok().flatten().map(|_| PlanConfig::from(Strategy::Fused));
        let with_algorithms =
            |strategy| (0..algorithms).map(move |algorithm| PlanConfig { strategy, algorithm });
        fused
            .into_iter()
            .chain(vendor.profile().strategies(problem).into_iter().flat_map(with_algorithms))
            .collect()
    }

    fn reserve(&self, problem: &Problem, choice: Option<PlanConfig>) -> Result<()> {
        let vendor = self.rank.vendor();
        vendor.check_supported(problem)?;
        let schedules = vendor.profile().largest_schedules(problem, choice.map(|choice| choice.strategy));
        let most = |measure: fn(&Schedule) -> usize| schedules.iter().map(measure).max().unwrap_or(0);
        let is_used = |lane: &StreamRole| {
            let mut steps = schedules.iter().flat_map(Schedule::steps);
            *lane == StreamRole::Main || steps.any(|step| step.stream == *lane)
        };
        let prepare = |queue: &mut CallScope<V::Runtime>| {
            self.rank.connect_groups(problem, queue)?;
            queue.prepare_events(most(Schedule::events))?;
            queue.workspace(most(Schedule::workspace_bytes))?;
            StreamRole::ALL
                .into_iter()
                .filter(is_used)
                .try_for_each(|lane| vendor.reserve(problem, &schedules, queue.on(lane)))
        };
        // SAFETY: the stream is the backend's own.
        unsafe { self.rank.call(&[], &[], None, prepare)? };
        if self.rank.has_graphs() { self.rank.current(|| self.rank.wait_for_timeline()) } else { Ok(()) }
    }

    fn mark_awaited(&self) {
        self.rank.mark_awaited();
    }

    fn count_layer_call(&self) {
        self.rank.health.work.add();
    }

    fn synchronize(&self) -> Result<()> {
        self.rank.current(|| self.rank.wait_at(Backoff::LOW_LATENCY))?;
        let mut resources = lock(&self.rank.device.resources);
        resources.foreign.clear();
        resources.release_dead_graphs();
        self.rank.pool.trim_to_limit();
        Ok(())
    }

    fn status(&self) -> Result<()> {
        self.rank.current(|| self.rank.status())
    }

    fn lost_work(&self) -> Option<Error> {
        self.rank.lost_work()
    }

    fn exit_on_lost_work(&self, reported: Arc<Reported>) {
        let backend = Arc::downgrade(&self.rank);
        self.rank.health.exit_guard.get_or_init(|| ExitGuard::new(backend, reported));
    }

    fn abort(&self) {
        clean_up(&*self.rank.pool.runtime, || {
            self.rank.fail(Error::new(ErrorKind::Aborted, "the domain was aborted"));
            Ok(())
        });
    }

    fn split(&self, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
        self.rank.current(|| {
            self.rank.wait_for_timeline()?;
            Self::start(self.rank.pool.clone(), self.rank.vendor().split(&link)?, link)
        })
    }
}

enum Steps<V: Vendor> {
    Fused(V::Fused),
    Composed(Schedule),
}

struct QueuePlan<V: Vendor> {
    rank: Arc<Rank<V>>,
    problem: Problem,
    steps: Steps<V>,
    algorithm: u32,
}

impl<V: Vendor> QueuePlan<V> {
    /// # Safety
    ///
    /// As for `enqueue`.
    unsafe fn run(&self, operands: &mut Operands, queue: &mut CallScope<V::Runtime>) -> Result<()> {
        let vendor = self.rank.vendor();
        queue.algorithm = self.algorithm;
        match &self.steps {
            // SAFETY: the caller's promise.
            Steps::Fused(plan) => unsafe { vendor.run_fused(plan, operands, queue) },
            Steps::Composed(schedule) => {
                self.rank.connect_groups(&self.problem, queue)?;
                queue.overlapped = schedule.strategy() != Strategy::Unfused;
                queue.prepare_events(schedule.events())?;
                let workspace = queue.workspace(schedule.workspace_bytes())?;
                let mut lanes = Lanes { vendor, queue, deferred: Ok(()) };
                // SAFETY: the caller's promise; calls use the workspace one after another.
                unsafe { schedule.run(&mut lanes, operands, workspace)? };
                lanes.deferred
            }
        }
    }
}

impl<V: Vendor> Plan for QueuePlan<V> {
    unsafe fn enqueue(&self, operands: &mut Operands, stream: Option<Stream>) -> Result<()> {
        let (owners, outputs) = (operands.owners, [operands.output, operands.gathered]);
        let needs_peers = self.problem.op() != Op::PureMatmul && self.problem.place().size > 1;
        let mut is_captured = false;
        let run = |queue: &mut CallScope<V::Runtime>| {
            is_captured = queue.is_capturing();
            let (stream, watched) = (queue.stream(), needs_peers && is_captured);
            let signal = |value| match watched {
                // SAFETY: the caller's promise.
                true => unsafe { self.rank.vendor().signal(value, stream) },
                false => Ok(()),
            };
            signal(STARTED)?;
            // SAFETY: the caller's promise.
            unsafe { self.run(operands, queue) }.and(signal(ENDED))
        };
        // SAFETY: the caller's promise.
        unsafe { self.rank.call(&owners, &outputs, stream, run)? };
        if needs_peers && !is_captured {
            self.rank.health.work.add();
        }
        Ok(())
    }
}

impl<V: Vendor> fmt::Display for QueuePlan<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.steps {
            Steps::Fused(plan) => plan.fmt(f),
            Steps::Composed(schedule) => schedule.fmt(f),
        }
    }
}
