//! A vendor's kernels and collectives.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::call::CallScope;
use super::runtime::Runtime;
use crate::quant::{HostWeight, Packed};
use crate::schedule::{BackendCaps, Buffers, Schedule};
use crate::{Collective, DeviceMemory, Error, Group, Kernel, Link, Operands, Problem, Result, Stream, Sum};

/// One rank's kernels and communicators.
///
/// `pack`, `memory`, `health` and `abort` come from any thread at any time; the others one at a time. All that may touch the
/// device are called inside [`Runtime::with_current`]. Host waits for peers go through [`poll`](crate::wait::poll).
/// It is dropped only if all its work has ended.
///
/// # Safety
///
/// Its work must touch only the operands, the scope's memory and its own, and must end no later than the
/// stream that it was given. Memory is reused or freed as soon as that stream has passed the call.
pub unsafe trait Vendor: Sized + Send + Sync + 'static {
    /// Its device.
    type Runtime: Runtime;
    /// A plan for the vendor's own fused kernel; `Infallible` if there is none.
    type Fused: fmt::Display + Send + Sync;

    /// What the schedules may use. The same on all ranks.
    fn caps(&self) -> BackendCaps;

    /// As [`Backend::site`](crate::Backend::site).
    fn site(&self) -> String {
        String::new()
    }

    /// What it holds, made by [`vendor_memory`](crate::vendor_memory). It does not touch the device.
    fn memory(&self) -> DeviceMemory {
        DeviceMemory::default()
    }

    /// The GEMM algorithms that a tuner may try.
    fn algorithms(&self) -> u32 {
        1
    }

    /// As [`Backend::pack`](crate::Backend::pack). It does not touch the device.
    fn pack(&self, weight: &HostWeight) -> Result<Packed>;

    /// Whether `problem` needs kernels that `load_kernels` has yet to load.
    fn lacks_kernels(&self, _problem: &Problem) -> bool {
        false
    }

    /// Loads the kernels that only some problems need. It is called with no work queued, and outside a capture.
    fn load_kernels(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses, as `Unsupported`, what it cannot compute, by what all ranks share.
    fn check_supported(&self, _problem: &Problem) -> Result<()> {
        Ok(())
    }

    /// The fused kernel's plan, if it suits `problem` by what all ranks share. It is then the default.
    /// This never communicates.
    fn plan_fused(&self, _problem: &Problem) -> Result<Option<Self::Fused>> {
        Ok(None)
    }

    /// Queues a fused plan on the main stream. The plan may use the whole workspace.
    ///
    /// # Safety
    ///
    /// As for [`Plan::enqueue`](crate::Plan::enqueue).
    unsafe fn run_fused(
        &self,
        plan: &Self::Fused,
        operands: &Operands,
        scope: &mut CallScope<Self::Runtime>,
    ) -> Result<()>;

    /// Prepares what `problem` needs beyond the schedules' workspace, events and groups, such as the stream's
    /// scratch, at any M up to its own. It is called for the main stream, and for each other one that
    /// `schedules`, the largest ones, use. It must not wait for a peer, since it may fail on one rank alone.
    fn reserve(
        &self,
        problem: &Problem,
        schedules: &[Schedule],
        scope: &mut CallScope<Self::Runtime>,
    ) -> Result<()>;

    /// Collective: makes the connections that `schedules` need, once `reserve` has succeeded on all ranks. After
    /// an error that leaves the link open, the domain goes on without that plan.
    fn set_up(
        &self,
        _problem: &Problem,
        _schedules: &[Schedule],
        _scope: &mut CallScope<Self::Runtime>,
    ) -> Result<()> {
        Ok(())
    }

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// As for [`Primitives::launch`](crate::Primitives::launch).
    unsafe fn launch(&self, kernel: &Kernel, scope: &mut CallScope<Self::Runtime>) -> Result<()>;

    /// Whether `communicate` can be given this stream of an engine's. If not, it gets one of the backend's,
    /// between two events.
    fn can_communicate_on(&self, _stream: Stream) -> bool {
        true
    }

    /// Queues a collective. Its work is on `stream` when this returns.
    ///
    /// # Safety
    ///
    /// As for [`Primitives::communicate`](crate::Primitives::communicate).
    unsafe fn communicate(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()>;

    /// Queues a sum across ranks, where its caps allow one. In a graph that kernel writes the replay word itself: at its
    /// end, and before that if it has to wait.
    ///
    /// # Safety
    ///
    /// As for [`Primitives::peer_sum`](crate::Primitives::peer_sum).
    unsafe fn peer_sum(&self, _sum: &Sum, _scope: &mut CallScope<Self::Runtime>) -> Result<()> {
        Err(Error::unsupported("this backend has no peer kernel"))
    }

    /// If it can be captured in graphs: a word of host memory, at first 0, that `signal` writes.
    fn replay_word(&self) -> Option<&AtomicU32> {
        None
    }

    /// Captures the writing of `value` to the replay word.
    ///
    /// # Safety
    ///
    /// The stream must be valid, and no graph may be replayed after the vendor is dropped.
    unsafe fn signal(&self, _value: u32, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Whether `connect` has yet to make the communicator of all ranks, which a schedule needs. The same on all.
    fn lacks_world(&self) -> bool {
        false
    }

    /// Collective over the whole domain, with no work queued: makes the communicator that `lacks_world` asks for, or
    /// with `native_groups` that of a grid's group, once for each.
    fn connect(&self, group: Group) -> Result<()>;

    /// Whether the overlapped `schedule` of `problem` needs communicators or a window that `connect_overlap` has yet
    /// to make. All ranks give the same answer.
    fn lacks_overlap(&self, _problem: &Problem, _schedule: &Schedule) -> bool {
        false
    }

    /// Collective over the whole domain: makes those. It is called with no work queued, and outside a capture.
    fn connect_overlap(&self, _problem: &Problem, _schedule: &Schedule) -> Result<()> {
        Ok(())
    }

    /// As [`Primitives::window`](crate::Primitives::window). Once there is one, it stays until the vendor is dropped.
    fn window(&self) -> Option<*mut u8> {
        None
    }

    /// Collective over `link`: the same device for a part of the domain.
    fn split(&self, link: &Arc<dyn Link>) -> Result<Self>;

    /// A fault that a communicator has reported. It does not wait, not even for another thread's call.
    fn health(&self) -> Result<()>;

    /// Whether a thread is in a call that has no deadline of its own and that `abort` can free. The watchdog
    /// counts that as unfinished work. Like `health`, it comes from any thread at any time.
    fn is_in_call(&self) -> bool {
        false
    }

    /// Frees work that waits for peers, in bounded time. The link is closed. It may be called again.
    fn abort(&self);

    /// Frees a replayed call that `abort` has not, in bounded time. It comes from the watchdog, once for each.
    fn abort_replay(&self) {}
}
