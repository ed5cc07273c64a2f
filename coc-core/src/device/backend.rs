//! [`Backend`] and [`Plan`] for any vendor.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::call::CallScope;
use super::exit_guard::{ExitGuard, Reported};
use super::handles::clean_up;
use super::memory::MemoryPool;
use super::runtime::Runtime;
use super::shared::DeviceShared;
use super::timeline::DeviceTimeline;
use super::vendor::Vendor;
use super::watchdog::Watchdog;
use super::work::{ENDED, STARTED};
use crate::quant::{HostWeight, Packed};
use crate::schedule::{Buffers, CountedCalls, Schedule};
use crate::wait::Backoff;
use crate::{
    Backend, ByRole, Collective, Device, DeviceMemory, Direction, Error, ErrorKind, Kernel, Link, Matrix,
    Operands, Owner, Plan, PlanConfig, Primitives, Problem, Reduction, Result, Role, Strategy, Stream,
    StreamRole, Sum, Timeline,
};

/// Makes the backend of a vendor that has joined the domain.
pub fn open<V: Vendor>(runtime: Arc<V::Runtime>, vendor: V, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
    runtime.with_current(|| DeviceBackend::start(MemoryPool::new(runtime.clone())?, vendor, link))
}

struct DeviceBackend<V: Vendor> {
    shared: Arc<DeviceShared<V>>,
    counted: Mutex<CountedCalls>,
    _watchdog: Watchdog,
}

impl<V: Vendor> DeviceBackend<V> {
    fn start(pool: Arc<MemoryPool<V::Runtime>>, vendor: V, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
        let counted = Mutex::new(CountedCalls::new(vendor.caps(), link.size()));
        let shared = Arc::new(DeviceShared::new(pool, vendor, link)?);
        Ok(Box::new(Self { _watchdog: Watchdog::start(shared.clone())?, counted, shared }))
    }
}

impl<V: Vendor> DeviceShared<V> {
    fn plan_fused(&self, problem: &Problem) -> Result<Option<V::Fused>> {
        self.with_current(|| self.vendor().plan_fused(problem))
    }

    fn algorithm_of(&self, config: Option<PlanConfig>) -> u32 {
        config
            .map(|config| config.algorithm)
            .filter(|&number| number < self.vendor().algorithms())
            .unwrap_or(0)
    }

    /// Queues the `steps` of a call as one piece of work, which the watchdog follows. In a graph it does so by the
    /// replay word, which `steps` write themselves if they end in a peer sum.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the work has ended.
    unsafe fn enqueue(
        &self,
        problem: &Problem,
        operands: &mut Operands,
        stream: Option<Stream>,
        has_peer_sum: bool,
        steps: impl FnOnce(&mut Operands, &mut CallScope<V::Runtime>) -> Result<()>,
    ) -> Result<()> {
        let written = |role: Role| if role.is_written() { operands.matrices[role] } else { Matrix::EMPTY };
        let (owners, outputs) = (operands.owners.0, ByRole::from_fn(written).0);
        let needs_peers = !problem.op().is_local() && problem.place().size > 1;
        let mut is_captured = false;
        let run = |scope: &mut CallScope<V::Runtime>| {
            is_captured = scope.is_capturing();
            scope.may_round_early = problem.place().reduction == Reduction::Fast;
            self.load_kernels(problem, scope)?;
            let (stream, watched) = (scope.stream(), needs_peers && is_captured && !has_peer_sum);
            // SAFETY: the caller gives a valid stream, and no graph outlives its context.
            unsafe {
                let signal = |value| if watched { self.vendor().signal(value, stream) } else { Ok(()) };
                signal(STARTED)?;
                steps(operands, scope).and(signal(ENDED))
            }
        };
        // SAFETY: the caller keeps the stream valid until the work has ended.
        unsafe { self.call(&owners, &outputs, stream, run)? };
        if needs_peers && !is_captured {
            self.health.work.add();
        }
        Ok(())
    }
}

impl<V: Vendor> Drop for DeviceBackend<V> {
    /// Waits for the queued work first, since peers need this rank's share of the collectives in it.
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            tracing::debug!("leaving a domain that has failed: {error}");
        }
        self.shared.guard_lost_work();
    }
}

impl<V: Vendor> Backend for DeviceBackend<V> {
    fn device(&self) -> Device {
        self.shared.pool.runtime.device()
    }

    fn allocate(&self, bytes: usize) -> Result<Owner> {
        self.shared.with_current(|| {
            self.shared.resources().release_dead_graphs();
            let block = self.shared.pool.allocate_zeroed(bytes)?;
            // No event of ours orders a graph's replay, or an engine's own kernel, after the zeroing.
            self.shared.wait_for_zeroing()?;
            Ok(block as Owner)
        })
    }

    fn pack(&self, weight: &HostWeight) -> Result<Packed> {
        self.shared.vendor().pack(weight)
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the caller gives a valid stream.
        self.shared.with_current(|| unsafe { self.shared.pool.runtime.is_capturing(stream) })
    }

    fn has_live_graphs(&self) -> bool {
        self.shared.resources().has_live_graphs()
    }

    unsafe fn transfer(
        &self,
        from: Matrix,
        to: Matrix,
        direction: Direction,
        owner: Option<&Owner>,
        stream: Option<Stream>,
    ) -> Result<()> {
        let runtime = &self.shared.pool.runtime;
        let copy = |scope: &mut CallScope<V::Runtime>| {
            if scope.is_capturing() {
                return Err(Error::invalid("cannot copy to or from the host during graph capture"));
            }
            // The vendor's copy would wait for earlier work with no deadline.
            scope.mark_end()?;
            self.shared.wait_for_completion()?;
            let rows_at_once = if from.is_packed() && to.is_packed() { from.rows } else { 1 };
            for row in (0..from.rows).step_by(rows_at_once) {
                let [from, to] = [from, to].map(|matrix| matrix.slice_rows(row..row + rows_at_once));
                // SAFETY: both matrices are valid, and these rows are one run of bytes in each.
                unsafe { runtime.copy(from, to, direction, scope.stream())? };
            }
            Ok(())
        };
        // SAFETY: the caller gives a valid stream, and the copy has ended when this returns.
        unsafe { self.shared.call(&[owner], &[to], stream, copy) }
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        owners: &[Option<&Owner>],
        stream: Option<Stream>,
    ) -> Result<()> {
        let Self { shared, .. } = self;
        let residual = if let Kernel::Sum(sum) = kernel { sum.residual } else { None };
        let written = [kernel.output(), residual.unwrap_or(Matrix::EMPTY)];
        // SAFETY: the caller keeps the kernel's rules, and keeps its operands and the stream valid.
        unsafe { shared.call(owners, &written, stream, |scope| shared.vendor().launch(kernel, scope)) }
    }

    fn check_supported(&self, problem: &Problem) -> Result<()> {
        self.shared.vendor().check_supported(problem)
    }

    fn plan(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<Box<dyn Plan>> {
        let (vendor, strategy) = (self.shared.vendor(), config.map(|config| config.strategy));
        let may_fuse = matches!(strategy, None | Some(Strategy::Fused));
        let fused = if may_fuse { self.shared.plan_fused(problem)? } else { None };
        let kind = match fused {
            Some(fused) => PlanKind::Fused(fused),
            None => PlanKind::Composed(Schedule::new(problem, &vendor.caps(), strategy)),
        };
        let (shared, problem, algorithm) = (self.shared.clone(), *problem, self.shared.algorithm_of(config));
        Ok(Box::new(DevicePlan { shared, problem, kind, algorithm }))
    }

    unsafe fn enqueue_counted(
        &self,
        problem: &Problem,
        config: Option<PlanConfig>,
        operands: &mut Operands,
        stream: Option<Stream>,
    ) -> Result<()> {
        let run = |operands: &mut Operands, scope: &mut CallScope<V::Runtime>| {
            let (vendor, mut counted) = (self.shared.vendor(), self.counted.lock());
            self.shared.connect_groups(problem, scope)?;
            scope.algorithm = self.shared.algorithm_of(config);
            // A tuned overlap is left out: on one stream, chunks only cost.
            let workspace = scope.workspace(counted.workspace_bytes(problem, None, operands.counts))?;
            // SAFETY: the operands are the problem's, and the workspace has its size and is this call's alone.
            unsafe { counted.run(problem, None, &mut CallPrimitives { vendor, scope }, operands, workspace) }
        };
        // SAFETY: the caller keeps the stream valid until the work has ended.
        unsafe { self.shared.enqueue(problem, operands, stream, false, run) }
    }

    fn choices(&self, problem: &Problem) -> Vec<PlanConfig> {
        let vendor = self.shared.vendor();
        let algorithms = if problem.op().has_matmul() { vendor.algorithms() } else { 1 };
        let fused = self.shared.plan_fused(problem).ok().flatten().map(|_| PlanConfig::from(Strategy::Fused));
        let with_algorithms =
            |strategy| (0..algorithms).map(move |algorithm| PlanConfig { strategy, algorithm });
        let composed = vendor.caps().strategies(problem).into_iter().flat_map(with_algorithms);
        fused.into_iter().chain(composed).collect()
    }

    fn candidates(&self, problem: &Problem) -> Result<Vec<PlanConfig>> {
        let fused = self.shared.plan_fused(problem)?.map(|_| Strategy::Fused);
        let composed = self.shared.vendor().caps().candidates(problem);
        Ok(fused.into_iter().chain(composed).map(PlanConfig::from).collect())
    }

    fn site(&self) -> String {
        self.shared.vendor().site()
    }

    fn timeline(&self, marks: usize) -> Result<Box<dyn Timeline>> {
        Ok(Box::new(DeviceTimeline::new(&self.shared, marks)?))
    }

    fn memory(&self) -> DeviceMemory {
        let (tensors, spare) = self.shared.pool.tensor_and_spare_bytes();
        let workspace = self.shared.workspace_bytes.load(Ordering::Relaxed);
        DeviceMemory { workspace, tensors, spare, ..self.shared.vendor().memory() }
    }

    fn release_spares(&self) {
        self.shared.pool.trim(0);
    }

    fn reserve(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<()> {
        self.shared.reserve(problem, config, problem.op().is_local() || self.shared.link.size() == 1)
    }

    fn reserve_alone(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<()> {
        self.shared.reserve(problem, config, true)
    }

    unsafe fn follow(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller keeps the stream valid until its work has ended.
        unsafe { self.shared.call(&[], &[], Some(stream), |_| Ok(())) }
    }

    fn mark_awaited(&self) {
        let calls = self.shared.completion.backlog().end + 1;
        self.shared.health.awaited_calls.store(calls, Ordering::Relaxed);
    }

    fn count_layer_call(&self) {
        self.shared.health.work.add();
    }

    fn synchronize(&self) -> Result<()> {
        self.shared.with_current(|| self.shared.wait_with(Backoff::LOW_LATENCY))?;
        let mut resources = self.shared.resources();
        resources.release_dead_graphs();
        self.shared.pool.trim_to_limit();
        Ok(())
    }

    fn status(&self) -> Result<()> {
        self.shared.with_current(|| self.shared.check_ended_work().map_err(|error| self.shared.fail(error)))
    }

    fn lost_work(&self) -> Option<Error> {
        self.shared.lost_work()
    }

    fn exit_on_lost_work(&self, reported: Arc<Reported>) {
        let backend = Arc::downgrade(&self.shared);
        // Dropping the last share of the backend at exit would call the vendor's libraries.
        let lost_work = move || ManuallyDrop::new(backend.upgrade()?).lost_work();
        self.shared.health.exit_guard.get_or_init(|| ExitGuard::new(Box::new(lost_work), reported));
    }

    fn abort(&self) {
        clean_up(&*self.shared.pool.runtime, || {
            self.shared.fail(Error::new(ErrorKind::Aborted, "the domain was aborted"));
            Ok(())
        });
    }

    fn split(&self, link: Arc<dyn Link>) -> Result<Box<dyn Backend>> {
        self.shared.with_current(|| {
            self.shared.wait_for_completion()?;
            Self::start(self.shared.pool.clone(), self.shared.vendor().split(&link)?, link)
        })
    }
}

enum PlanKind<V: Vendor> {
    Fused(V::Fused),
    Composed(Schedule),
}

struct DevicePlan<V: Vendor> {
    shared: Arc<DeviceShared<V>>,
    problem: Problem,
    kind: PlanKind<V>,
    algorithm: u32,
}

impl<V: Vendor> DevicePlan<V> {
    /// # Safety
    ///
    /// `operands` must be those of this plan's problem, and be valid until the work has ended.
    unsafe fn run(&self, operands: &mut Operands, scope: &mut CallScope<V::Runtime>) -> Result<()> {
        let vendor = self.shared.vendor();
        scope.algorithm = self.algorithm;
        match &self.kind {
            // SAFETY: the plan was made for the problem that the caller's operands belong to.
            PlanKind::Fused(plan) => unsafe { vendor.run_fused(plan, operands, scope) },
            PlanKind::Composed(schedule) => {
                self.shared.connect_groups(&self.problem, scope)?;
                self.shared.connect_overlap(&self.problem, schedule, scope)?;
                scope.strategy = match (schedule.strategy(), vendor.window()) {
                    (Strategy::Overlapped { chunks, one_stream, .. }, None) => {
                        Strategy::Overlapped { chunks, window: false, one_stream }
                    }
                    (strategy, _) => strategy,
                };
                scope.prepare_events(schedule.events())?;
                let workspace = scope.workspace(self.shared.workspace_for(schedule))?;
                // SAFETY: the operands are the schedule's, and the workspace has its size and is this call's alone.
                unsafe { schedule.run(&mut CallPrimitives { vendor, scope }, operands, workspace) }
            }
        }
    }
}

impl<V: Vendor> Plan for DevicePlan<V> {
    fn strategy(&self) -> Strategy {
        match &self.kind {
            PlanKind::Fused(_) => Strategy::Fused,
            PlanKind::Composed(schedule) => schedule.strategy(),
        }
    }

    unsafe fn enqueue(&self, operands: &mut Operands, stream: Option<Stream>) -> Result<()> {
        let has_peer_sum = matches!(&self.kind, PlanKind::Composed(schedule) if schedule.has_peer_sum());
        // SAFETY: the caller gives this plan's operands, and keeps them and the stream valid until the work has ended.
        unsafe {
            self.shared.enqueue(&self.problem, operands, stream, has_peer_sum, |operands, scope| {
                self.run(operands, scope)
            })
        }
    }
}

impl<V: Vendor> fmt::Display for DevicePlan<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            PlanKind::Fused(plan) => plan.fmt(f),
            PlanKind::Composed(schedule) => schedule.fmt(f),
        }
    }
}

/// A call in progress, as the schedules see it.
struct CallPrimitives<'a, 'b, V: Vendor> {
    vendor: &'a V,
    scope: &'a mut CallScope<'b, V::Runtime>,
}

impl<V: Vendor> Primitives for CallPrimitives<'_, '_, V> {
    unsafe fn launch(&mut self, role: StreamRole, kernel: &Kernel) -> Result<()> {
        // SAFETY: the caller keeps the kernel's rules, and keeps its operands valid until it has ended.
        unsafe { self.vendor.launch(kernel, self.scope.on(role)) }
    }

    unsafe fn communicate(
        &mut self,
        role: StreamRole,
        collective: &Collective,
        buffers: &Buffers,
    ) -> Result<()> {
        if role == StreamRole::Main && !self.vendor.can_communicate_on(self.scope.main) {
            self.scope.order(StreamRole::Main, StreamRole::Comm)?;
            // SAFETY: the regions are valid, and the two events give it the same place in the main stream's order.
            unsafe { self.communicate(StreamRole::Comm, collective, buffers)? };
            return self.scope.order(StreamRole::Comm, StreamRole::Main);
        }
        // SAFETY: the caller keeps the regions valid until the work has ended, and the scope its streams.
        unsafe { self.vendor.communicate(collective, buffers, self.scope.on(role).stream()) }
            // A thread of the vendor's may still put the failed collective on the stream.
            .inspect_err(|_| self.scope.mark_stuck())
    }

    unsafe fn peer_sum(&mut self, role: StreamRole, sum: &Sum) -> Result<()> {
        // SAFETY: the caller keeps the kernel's rules, and keeps its operands valid until it has ended.
        unsafe { self.vendor.peer_sum(sum, self.scope.on(role)) }
    }

    fn record(&mut self, role: StreamRole, event: usize) -> Result<()> {
        self.scope.on(role).record(event)
    }

    fn wait(&mut self, role: StreamRole, event: usize) -> Result<()> {
        self.scope.on(role).stream_wait(event)
    }

    fn retain(&mut self, owner: &Owner, output: Matrix) -> Result<()> {
        self.scope.retain(owner, output)
    }

    fn window(&self) -> Option<*mut u8> {
        self.vendor.window()
    }

    fn stream(&self) -> Option<Stream> {
        Some(self.scope.main)
    }
}
