//! One rank's kernels and communicators.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock, Weak};
use std::{env, iter};

use coc_core::device::{CallScope, Runtime, Vendor};
use coc_core::quant::{HostWeight, Packed};
use coc_core::schedule::{Action, BackendCaps, Buffers, PeerSums, Region, Schedule};
use coc_core::{
    Collective, DeviceMemory, Error, Group, Kernel, Link, Operands, Problem, Reduction, Result, Stream,
    StreamRole, vendor_memory,
};
use parking_lot::Mutex;

use crate::aborts::PendingCollectives;
use crate::collectives::Communicator;
use crate::graphs::CaptureSupport;
use crate::launcher::{Launcher, OperationCache};
use crate::lcoc::{self, LcocGroup, LcocPlan};
use crate::npu::Npu;
use crate::signals::{self, Signals};
use crate::view::placeholder;
use crate::{gemm, kernels, quant};

/// Huawei's settings that change how fast a collective is.
const SETTINGS: [&str; 7] = [
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_INTRA_PCIE_ENABLE",
    "HCCL_INTRA_ROCE_ENABLE",
    "HCCL_OP_EXPANSION_MODE",
    "LCCL_DETERMINISTIC",
];

pub struct Ascend {
    npu: Arc<Npu>,
    /// Weak, since a vendor with stuck work is leaked, while its rank must still leave the domain.
    link: Weak<dyn Link>,
    is_alone: bool,
    reduction: Reduction,
    /// One for each stream role: an ATB context's buffers are safe to reuse only along one stream.
    operations: [Mutex<OperationCache>; StreamRole::ALL.len()],
    /// Made for the first schedule that has peers, since it takes 400 MiB.
    communicator: OnceLock<Communicator>,
    lcoc: Option<LcocGroup>,
    pending: PendingCollectives,
    /// Absent if no call can be captured.
    signals: Option<Signals>,
}

impl Ascend {
    /// Collective. The device must be current.
    pub fn join(
        npu: &Arc<Npu>,
        link: &Arc<dyn Link>,
        reduction: Reduction,
        lcoc_domain: Option<u16>,
    ) -> Result<Self> {
        let signals = (npu.capture == CaptureSupport::Full).then(|| Signals::new(npu)).transpose()?;
        let (lcoc, operations) = lcoc::join(npu, &**link, lcoc_domain)?;
        Ok(Self {
            npu: npu.clone(),
            link: Arc::downgrade(link),
            is_alone: link.size() == 1,
            reduction,
            operations: [operations, OperationCache::default(), OperationCache::default()].map(Mutex::new),
            communicator: OnceLock::new(),
            lcoc,
            pending: PendingCollectives::new(npu.clone()),
            signals,
        })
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
        let operations = &mut self.operations[scope.stream_role() as usize].lock();
        // SAFETY: the caller has made the device current, and keeps the views valid.
        work(&mut unsafe { Launcher::new(&self.npu, operations, scope, dry_run) })
    }

    fn dry_run(
        &self,
        scope: &mut CallScope<Npu>,
        work: impl FnOnce(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: a vendor's methods are called with the device current, and a dry run touches no view.
        unsafe { self.with_launcher(scope, true, work) }
    }

    /// lcoc's plan for the most rows that it takes of `problem`'s, which may be uneven or past its limits.
    fn largest_fused(&self, problem: &Problem) -> Result<Option<LcocPlan>> {
        let size = problem.place().size;
        let plan = |block: usize| self.plan_fused(&problem.with_rows(block * size));
        let most = problem.extents().0.div_ceil(size);
        // The blocks that it takes are one range, which need not start at 1.
        let mut refused = most + 1;
        for mut taken in iter::successors(Some(most), |&block| (block > 1).then_some(block / 2)) {
            if plan(taken)?.is_some() {
                while refused - taken > 1 {
                    let middle = taken.midpoint(refused);
                    if plan(middle)?.is_some() { taken = middle } else { refused = middle }
                }
                return plan(taken);
            }
            refused = taken;
        }
        Ok(None)
    }
}

// SAFETY: ATB, aclnn and HCCL get only the operands and the scope's memory, on the given stream.
unsafe impl Vendor for Ascend {
    type Runtime = Npu;
    type Fused = LcocPlan;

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

    fn site(&self) -> String {
        let lcoc = self
            .lcoc
            .as_ref()
            .map_or("no lcoc", |group| if group.threads { "lcoc in threads" } else { "lcoc" });
        let settings = SETTINGS.iter().filter_map(|name| Some(format!(", {name}={}", env::var(name).ok()?)));
        format!("{} {}, {lcoc}{}", self.npu.chip, self.npu.physical_number(), String::from_iter(settings))
    }

    fn memory(&self) -> DeviceMemory {
        let atb: usize = self.operations.iter().map(|operations| operations.lock().device_bytes()).sum();
        let hccl = self.communicator.get().map_or(0, |_| Communicator::device_bytes());
        let lcoc = if self.lcoc.is_some() { LcocGroup::DEVICE_BYTES } else { 0 };
        vendor_memory(if self.signals.is_some() { signals::DEVICE_BYTES } else { 0 }, atb + hccl + lcoc)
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
        let operations = &mut self.operations[StreamRole::Main as usize].lock();
        // SAFETY: a vendor's methods are called with the device current.
        Ok(unsafe { plan.is_accepted(&self.npu, operations)? }.then_some(plan))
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
        if role == StreamRole::Main
            && let Some(plan) = self.largest_fused(problem)?
        {
            self.dry_run(scope, |launcher| plan.run(launcher, &plan.placeholders()))?;
        }
        Ok(())
    }

    unsafe fn launch(&self, kernel: &Kernel, scope: &mut CallScope<Npu>) -> Result<()> {
        // SAFETY: the caller keeps the operands valid, and the device is current.
        unsafe {
            self.with_launcher(scope, false, |launcher| kernels::launch(launcher, kernel, self.reduction))
        }
    }

    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        let communicator =
            self.communicator.get().ok_or_else(|| Error::backend("there is no communicator"))?;
        let permit = communicator.wait_for_permit()?;
        // SAFETY: the caller keeps the regions and the stream valid until the work has ended.
        unsafe { self.pending.watch(stream, || communicator.enqueue(permit, collective, buffers, stream)) }
    }

    fn replay_word(&self) -> Option<&AtomicU32> {
        self.signals.as_ref().map(Signals::word)
    }

    unsafe fn signal(&self, value: u32, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives a valid stream, which is being captured.
        self.signals.as_ref().map_or(Ok(()), |signals| unsafe { signals.capture(value, stream) })
    }

    fn lacks_world(&self) -> bool {
        !self.is_alone && self.communicator.get().is_none()
    }

    /// Without `native_groups`, the group is always the whole domain.
    fn connect(&self, _: Group) -> Result<()> {
        let link = self.link.upgrade().ok_or_else(|| Error::backend("the domain was left"))?;
        Communicator::join(&self.npu, &link).map(|made| _ = self.communicator.set(made))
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

    /// A graph's own streams cannot be aborted, and ACL's manual forbids `aclmdlRIAbort` for it. That leaves the device.
    fn abort_replay(&self) {
        tracing::warn!("aborting all work on {}, to free a replay that waits for peers", self.npu.device());
        self.npu.streams.abort_device();
    }
}

impl Drop for Ascend {
    fn drop(&mut self) {
        if self.signals.as_ref().is_some_and(Signals::are_in_a_graph) {
            // Huawei says that destroying a communicator before its graphs can hang.
            tracing::warn!(
                "leaking the domain's communicators, since a graph uses them: destroy graphs first"
            );
        } else if !self.pending.was_aborted() && self.health().is_ok() {
            self.communicator.take().into_iter().for_each(Communicator::destroy);
            self.lcoc.take().into_iter().for_each(LcocGroup::release);
        }
    }
}
