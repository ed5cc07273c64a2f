//! One rank's kernels and communicators.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use coc_core::device::{CallScope, Vendor, lock};
use coc_core::schedule::{Action, BackendCaps, Buffers, Region, Schedule};
use coc_core::{
    Collective, Error, Group, Kernel, Link, Operands, Problem, Reduction, Result, Stream, StreamRole,
};

use crate::aborts::Pending;
use crate::collectives::Communicator;
use crate::launcher::{Launcher, Operations};
use crate::npu::Npu;
use crate::view::placeholder;
use crate::{kernels, lcoc};

pub struct Rank {
    npu: Arc<Npu>,
    reduction: Reduction,
    /// By lane, made on first use: a context's buffers are safe to reuse only along one stream.
    operations: [Mutex<Option<Operations>>; StreamRole::ALL.len()],
    /// Absent if the rank is alone.
    communicator: Option<Communicator>,
    lcoc: Option<lcoc::Group>,
    pending: Pending,
}

impl Rank {
    /// Collective. The device must be current.
    pub fn join(
        npu: &Arc<Npu>,
        link: &Arc<dyn Link>,
        reduction: Reduction,
        lcoc_domain: Option<u16>,
    ) -> Result<Self> {
        let (lcoc, operations) = lcoc::join(npu, &**link, lcoc_domain, Operations::new(npu)?)?;
        Ok(Self {
            npu: npu.clone(),
            reduction,
            operations: [Some(operations), None, None].map(Mutex::new),
            communicator: (link.size() > 1).then(|| Communicator::join(npu, link)).transpose()?,
            lcoc,
            pending: Pending::new(npu.clone()),
        })
    }

    fn with_operations<T>(
        &self,
        lane: StreamRole,
        work: impl FnOnce(&mut Operations) -> Result<T>,
    ) -> Result<T> {
        match &mut *lock(&self.operations[lane as usize]) {
            Some(operations) => work(operations),
            none => work(none.insert(Operations::new(&self.npu)?)),
        }
    }

    /// # Safety
    ///
    /// As for `Launcher::new`, for the views that `work` uses.
    unsafe fn with_launcher(
        &self,
        queue: &mut CallScope<Npu>,
        rehearsal: bool,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        self.with_operations(queue.lane(), |operations| {
            // SAFETY: the caller's promise.
            work(&mut unsafe { Launcher::new(&self.npu, operations, queue, rehearsal)? })
        })
    }

    fn rehearse(
        &self,
        queue: &mut CallScope<Npu>,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: a vendor's methods are called with the device current, and a rehearsal touches no view.
        unsafe { self.with_launcher(queue, true, work) }
    }
}

impl Vendor for Rank {
    type Runtime = Npu;
    type Fused = lcoc::Plan;

    /// Overlap is left to lcoc and to the tuner: its pieces travel one link at a time, while HCCL's
    /// own collectives use all links of the mesh at once.
    fn profile(&self) -> BackendCaps {
        BackendCaps {
            native_world: true,
            native_groups: false,
            always_exact: false,
            side_stream: false,
            overlap: None,
            max_chunk_bytes: None,
        }
    }

    fn check_supported(&self, problem: &Problem) -> Result<()> {
        if problem.op().has_matmul() { kernels::refuse_f32(problem.dtype()) } else { Ok(()) }
    }

    fn plan_fused(&self, problem: &Problem) -> Result<Option<lcoc::Plan>> {
        let Some(plan) = self.lcoc.as_ref().and_then(|group| lcoc::Plan::new(group, problem)) else {
            return Ok(None);
        };
        // SAFETY: a vendor's methods are called with the device current.
        let accepted =
            self.with_operations(StreamRole::Main, |operations| unsafe { plan.is_accepted(operations) })?;
        Ok(accepted.then_some(plan))
    }

    unsafe fn run_fused(
        &self,
        plan: &lcoc::Plan,
        operands: &Operands,
        queue: &mut CallScope<Npu>,
    ) -> Result<()> {
        let Operands { input, weight, bias, output, gathered, .. } = *operands;
        let stream = queue.stream();
        // SAFETY: the caller's promise.
        unsafe {
            let run = |launcher: &mut Launcher| plan.run(launcher, [input, weight, bias, output, gathered]);
            self.pending.watch(stream, || self.with_launcher(queue, false, run))
        }
    }

    fn reserve(&self, problem: &Problem, schedules: &[Schedule], queue: &mut CallScope<Npu>) -> Result<()> {
        let lane = queue.lane();
        for step in schedules.iter().flat_map(Schedule::steps).filter(|step| step.stream == lane) {
            let Action::Kernel(kernel) = step.action else { continue };
            let index = Cell::new(0);
            let matrix = |Region { dtype, rows, cols, packed, .. }| {
                placeholder(index.replace(index.get() + 1), dtype, (rows, cols), packed)
            };
            kernel.map(matrix).without_empty_extents(|kernel| {
                self.rehearse(queue, |launcher| kernels::launch(launcher, kernel, self.reduction))
            })?;
        }
        // lcoc may take the nearest even M, even if it cannot take this one.
        let even = problem.with_rows(problem.extents().0.next_multiple_of(problem.place().size));
        match self.plan_fused(&even)?.filter(|_| lane == StreamRole::Main) {
            Some(plan) => self.rehearse(queue, |launcher| plan.run(launcher, plan.placeholders(false))),
            None => Ok(()),
        }
    }

    unsafe fn launch(&self, kernel: &Kernel, queue: &mut CallScope<Npu>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.with_launcher(queue, false, |launcher| kernels::launch(launcher, kernel, self.reduction))
        }
    }

    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        let communicator =
            self.communicator.as_ref().ok_or_else(|| Error::backend("one rank has no collectives"))?;
        let permit = communicator.wait_for_permit()?;
        // SAFETY: the caller's promise.
        unsafe { self.pending.watch(stream, || communicator.queue(permit, collective, buffers, stream)) }
    }

    fn connect(&self, _: Group) -> Result<()> {
        Err(Error::backend("the Ascend backend has no communicators for a grid's groups"))
    }

    fn split(&self, link: &Arc<dyn Link>) -> Result<Self> {
        Self::join(&self.npu, link, self.reduction, None)
    }

    fn health(&self) -> Result<()> {
        self.npu.streams.check()
    }

    fn abort(&self) {
        self.pending.abort();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if !self.pending.was_aborted() && self.health().is_ok() {
            self.communicator.take().into_iter().for_each(Communicator::destroy);
            self.lcoc.take().into_iter().for_each(lcoc::Group::release);
        }
    }
}
