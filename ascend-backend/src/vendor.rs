//! One rank's kernels and communicators.

use std::cell::Cell;
use std::sync::Arc;

use coc_core::device::{CallScope, Vendor};
use coc_core::quant::{HostWeight, Packed};
use coc_core::schedule::{Action, BackendCaps, Buffers, PeerSums, Region, Schedule};
use coc_core::{
    Collective, Error, Group, Kernel, Link, Operands, Problem, Reduction, Result, Stream, StreamRole,
};
use parking_lot::Mutex;

use crate::aborts::PendingCollectives;
use crate::collectives::Communicator;
use crate::launcher::{Launcher, OperationCache};
use crate::lcoc::{self, LcocGroup, LcocPlan};
use crate::npu::Npu;
use crate::view::placeholder;
use crate::{gemm, kernels, quant};

pub struct Ascend {
    npu: Arc<Npu>,
    reduction: Reduction,
    /// One for each stream role, made on first use: an ATB context's buffers are safe to reuse only along one stream.
    operations: [Mutex<Option<OperationCache>>; StreamRole::ALL.len()],
    /// Absent if the rank is alone.
    communicator: Option<Communicator>,
    lcoc: Option<LcocGroup>,
    pending: PendingCollectives,
}

impl Ascend {
    /// Collective. The device must be current.
    pub fn join(
        npu: &Arc<Npu>,
        link: &Arc<dyn Link>,
        reduction: Reduction,
        lcoc_domain: Option<u16>,
    ) -> Result<Self> {
        let (lcoc, operations) = lcoc::join(npu, &**link, lcoc_domain, OperationCache::new(npu)?)?;
        Ok(Self {
            npu: npu.clone(),
            reduction,
            operations: [Some(operations), None, None].map(Mutex::new),
            communicator: (link.size() > 1).then(|| Communicator::join(npu, link)).transpose()?,
            lcoc,
            pending: PendingCollectives::new(npu.clone()),
        })
    }

    fn with_operations<T>(
        &self,
        role: StreamRole,
        work: impl FnOnce(&mut OperationCache) -> Result<T>,
    ) -> Result<T> {
        match &mut *self.operations[role as usize].lock() {
            Some(operations) => work(operations),
            none => work(none.insert(OperationCache::new(&self.npu)?)),
        }
    }

    /// # Safety
    ///
    /// The conditions of `Launcher::new` must hold for the views that `work` uses.
    unsafe fn with_launcher(
        &self,
        scope: &mut CallScope<Npu>,
        dry_run: bool,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        self.with_operations(scope.stream_role(), |operations| {
            // SAFETY: the caller has made the device current, and keeps the views valid.
            work(&mut unsafe { Launcher::new(&self.npu, operations, scope, dry_run)? })
        })
    }

    fn dry_run(
        &self,
        scope: &mut CallScope<Npu>,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: a vendor's methods are called with the device current, and a dry run touches no view.
        unsafe { self.with_launcher(scope, true, work) }
    }
}

// SAFETY: ATB, aclnn and HCCL get only the operands and the scope's memory, on the given stream.
unsafe impl Vendor for Ascend {
    type Runtime = Npu;
    type Fused = LcocPlan;

    /// Overlap is left to lcoc and to the tuner. An overlapped schedule's pieces travel one link at a time,
    /// while HCCL's own collectives use all links of the mesh at once.
    fn caps(&self) -> BackendCaps {
        BackendCaps {
            native_world: true,
            native_groups: false,
            native_uneven: false,
            window_bytes: None,
            always_exact: false,
            peer_sums: PeerSums::None,
            side_stream: false,
            max_chunk_bytes: None,
        }
    }

    fn pack(&self, weight: &HostWeight) -> Result<Packed> {
        quant::pack(&self.npu, weight)
    }

    fn check_supported(&self, problem: &Problem) -> Result<()> {
        if problem.options().norm.is_some() {
            self.npu.check_norm(problem.extents().0.saturating_mul(problem.output_cols()))?;
        }
        if problem.op().has_matmul() { gemm::check_dtype(problem.dtype()) } else { Ok(()) }
    }

    fn plan_fused(&self, problem: &Problem) -> Result<Option<LcocPlan>> {
        let Some(plan) = self.lcoc.as_ref().and_then(|group| LcocPlan::new(group, problem)) else {
            return Ok(None);
        };
        // SAFETY: a vendor's methods are called with the device current.
        let accepted =
            self.with_operations(StreamRole::Main, |operations| unsafe { plan.is_accepted(operations) })?;
        Ok(accepted.then_some(plan))
    }

    unsafe fn run_fused(
        &self,
        plan: &LcocPlan,
        operands: &Operands,
        scope: &mut CallScope<Npu>,
    ) -> Result<()> {
        let stream = scope.stream();
        // SAFETY: the caller keeps the operands valid, the scope keeps the stream, and the device is current.
        unsafe {
            let run = |launcher: &mut Launcher| plan.run(launcher, &operands.matrices);
            self.pending.watch(stream, || self.with_launcher(scope, false, run))
        }
    }

    fn reserve(&self, problem: &Problem, schedules: &[Schedule], scope: &mut CallScope<Npu>) -> Result<()> {
        let role = scope.stream_role();
        for step in schedules.iter().flat_map(Schedule::steps).filter(|step| step.stream == role) {
            let Action::Kernel(kernel) = step.action else { continue };
            let index = Cell::new(0);
            let matrix = |Region { dtype, rows, cols, packed, .. }| {
                placeholder(index.replace(index.get() + 1), dtype, (rows, cols), packed)
            };
            kernel.map(matrix).without_empty_extents(|kernel| {
                self.dry_run(scope, |launcher| kernels::launch(launcher, kernel, self.reduction))
            })?;
        }
        // lcoc may take the nearest even M, even if it cannot take this one.
        let even = problem.with_rows(problem.extents().0.next_multiple_of(problem.place().size));
        match self.plan_fused(&even)?.filter(|_| role == StreamRole::Main) {
            Some(plan) => self.dry_run(scope, |launcher| plan.run(launcher, &plan.placeholders())),
            None => Ok(()),
        }
    }

    unsafe fn launch(&self, kernel: &Kernel, scope: &mut CallScope<Npu>) -> Result<()> {
        // SAFETY: the caller keeps the operands valid, and the device is current.
        unsafe {
            self.with_launcher(scope, false, |launcher| kernels::launch(launcher, kernel, self.reduction))
        }
    }

    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        let communicator =
            self.communicator.as_ref().ok_or_else(|| Error::backend("one rank has no collectives"))?;
        let permit = communicator.wait_for_permit()?;
        // SAFETY: the caller keeps the regions and the stream valid until the work has ended.
        unsafe { self.pending.watch(stream, || communicator.enqueue(permit, collective, buffers, stream)) }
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

impl Drop for Ascend {
    fn drop(&mut self) {
        if !self.pending.was_aborted() && self.health().is_ok() {
            self.communicator.take().into_iter().for_each(Communicator::destroy);
            self.lcoc.take().into_iter().for_each(LcocGroup::release);
        }
    }
}
