//! What a backend offers to a context.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::device::Reported;
use crate::quant::{HostWeight, Packed};
use crate::timeline::{HostTimeline, Timeline};
use crate::{
    Device, DeviceMemory, Direction, Error, Kernel, Link, Matrix, Operands, Owner, Problem, Reduction,
    Result, Stream,
};

/// What the caller chose for this rank.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The device's ordinal, if the caller gave one.
    pub device: Option<usize>,
    /// This rank's number on its host, from which a device is picked otherwise.
    pub local_rank: usize,
    /// The CPU backend's threads.
    pub threads: usize,
    /// How sums across ranks are made.
    pub reduction: Reduction,
    /// The Ascend backend's lcoc domain id, if the caller gave one.
    pub lcoc_domain: Option<u16>,
    /// Whether to work in the vendor's context that is current on this thread. The caller has promised
    /// that it outlives the backend and its memory.
    pub adopt_context: bool,
    /// Whether a backend that would lack some ops on these ranks must give way to another.
    pub needs_all_ops: bool,
}

/// What a backend found on this host.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BackendInfo {
    /// The name of each device, by ordinal.
    pub devices: Vec<String>,
    /// Each library in use, with its version and path.
    pub libraries: Vec<String>,
    /// Whether a library is a stand-in for tests, whose timings mean nothing.
    pub stand_in: bool,
}

/// How a call's matmul and communication are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "strategy", rename_all = "lowercase")]
pub enum Strategy {
    /// One matmul and one collective, in turn: the baseline.
    Unfused,
    /// The backend's own fused kernel.
    Fused,
    /// Chunks of rows are multiplied while others travel.
    Overlapped {
        /// The chunks of each rank's block, or of all rows where ranks have no blocks.
        chunks: usize,
        /// Whether they travel in the vendor's registered window, where there is one.
        #[serde(default)]
        window: bool,
        /// Whether matmuls keep to one stream, though the backend has two.
        #[serde(default)]
        one_stream: bool,
    },
}

impl Strategy {
    /// Overlap in ordinary buffers, with all the backend's streams.
    pub const fn overlapped(chunks: usize) -> Self {
        Self::Overlapped { chunks, window: false, one_stream: false }
    }

    /// Whether matmuls and transfers run side by side in a schedule.
    pub const fn is_overlapped(self) -> bool {
        matches!(self, Self::Overlapped { .. })
    }

    /// As `overlapped`, in a window.
    pub const fn windowed(chunks: usize) -> Self {
        Self::Overlapped { chunks, window: true, one_stream: false }
    }
}

/// One of the plans that a backend can make for a problem. All ranks take the same. The tuning cache stores
/// it as it is serialised here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlanConfig {
    /// The arrangement.
    #[serde(flatten)]
    pub strategy: Strategy,
    /// The backend's matmul algorithm or blocking. 0 is its default, and so is an unknown number.
    pub algorithm: u32,
}

/// One rank's device and its communicators.
///
/// The context makes one call at a time, from any thread; only `pack`, `memory`, `status` and `abort` come while
/// another is running. The context closes the link, and calls `abort`, after any failure that may
/// have left peers waiting. Where a `stream` is `None`, the backend's own is meant.
pub trait Backend: Send + Sync {
    /// Where operands live.
    fn device(&self) -> Device;

    /// Zeroed memory.
    fn allocate(&self, bytes: usize) -> Result<Owner>;

    /// Lays out a quantised weight, which is not empty, as this backend's kernels read it. The result must serve
    /// every context on the device, whatever its settings.
    fn pack(&self, weight: &HostWeight) -> Result<Packed>;

    /// Whether `stream` is being captured into a graph.
    ///
    /// # Safety
    ///
    /// The stream must be valid.
    unsafe fn is_capturing(&self, _stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// Whether a graph into which a call was captured may still be replayed.
    fn has_live_graphs(&self) -> bool {
        false
    }

    /// Copies between a host matrix and a device matrix of the same shape, neither empty, after
    /// the work already queued. Host memory is not touched once this returns, even on failure.
    /// `owner` is the device matrix's, if that is an owned tensor.
    ///
    /// # Safety
    ///
    /// Both matrices and the stream must be valid.
    unsafe fn transfer(
        &self,
        from: Matrix,
        to: Matrix,
        direction: Direction,
        owner: Option<&Owner>,
        stream: Option<Stream>,
    ) -> Result<()>;

    /// Queues one local kernel, with no empty extent, and keeps `owners` until it has ended.
    ///
    /// # Safety
    ///
    /// The operands must keep the kernel's rules, and they and the stream be valid until it has ended.
    unsafe fn launch(&self, kernel: &Kernel, owners: &[Option<&Owner>], stream: Option<Stream>)
    -> Result<()>;

    /// Refuses, as `Unsupported`, what it cannot compute, by what all ranks share.
    fn check_supported(&self, _problem: &Problem) -> Result<()> {
        Ok(())
    }

    /// Makes a plan for a supported problem without counts: the default one unless there is a `config` that suits
    /// the problem.
    ///
    /// This never communicates, since other ranks may have theirs cached. The collectives of the
    /// plan depend only on what all ranks share.
    fn plan(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<Box<dyn Plan>>;

    /// Plans and queues a supported call that has counts. They change on every call, so nothing is kept, and
    /// after `reserve` nothing is allocated.
    ///
    /// # Safety
    ///
    /// As for [`Plan::enqueue`].
    unsafe fn enqueue_counted(
        &self,
        problem: &Problem,
        config: Option<PlanConfig>,
        operands: &mut Operands,
        stream: Option<Stream>,
    ) -> Result<()>;

    /// The plans that the tuner times for `problem`: the same list on every rank.
    fn choices(&self, problem: &Problem) -> Vec<PlanConfig>;

    /// The few of those that a reservation tries against the unfused plan.
    fn candidates(&self, _problem: &Problem) -> Result<Vec<PlanConfig>> {
        Ok(Vec::new())
    }

    /// Names this rank's device, and all else beside the libraries that decides which candidates win.
    fn site(&self) -> String {
        String::new()
    }

    /// A timeline for up to `marks` marks.
    fn timeline(&self, marks: usize) -> Result<Box<dyn Timeline>> {
        Ok(Box::new(HostTimeline(Vec::with_capacity(marks))))
    }

    /// What it holds on a device.
    fn memory(&self) -> DeviceMemory {
        DeviceMemory::default()
    }

    /// Frees the memory that it keeps for reuse, as far as its work has ended.
    fn release_spares(&self) {}

    /// Collective: prepares workspace, events, communicators and connections for a supported `problem` at any
    /// M up to its own, with any pitch and any counts, under the default plan, the unfused one or `config`.
    ///
    /// On a device it fails on all ranks or on none. If the link is still open then, they can go on.
    fn reserve(&self, problem: &Problem, config: Option<PlanConfig>) -> Result<()>;

    /// The part of `reserve` that involves no peer, for a plan that the ranks have set up for another shard.
    fn reserve_alone(&self, _problem: &Problem, _config: Option<PlanConfig>) -> Result<()> {
        Ok(())
    }

    /// Orders later calls, on any stream, after all that is on `stream` now.
    ///
    /// # Safety
    ///
    /// The stream must be valid until that work has ended.
    unsafe fn follow(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Notes that the peers wait for the work queued so far, so that its progress extends their deadlines.
    fn mark_awaited(&self) {}

    /// Notes a layer's call, whose work may run on other domains. Its outputs still rest on this one's
    /// comparison of calls, so `synchronize` and `status` must vouch for it.
    fn count_layer_call(&self) {}

    /// Waits for all queued work, until nothing has progressed for the link's timeout.
    fn synchronize(&self) -> Result<()>;

    /// Looks for a fault of the device or a communicator, without waiting for any work.
    fn status(&self) -> Result<()>;

    /// Why queued or replayed work was lost, if some was.
    fn lost_work(&self) -> Option<Error> {
        None
    }

    /// From now on lost work ends the process, unless the caller sets `reported` in time.
    fn exit_on_lost_work(&self, _reported: Arc<Reported>) {}

    /// Frees work that waits for peers. The link is closed already.
    fn abort(&self);

    /// Collective over `link`: a backend on the same device and stream for a part of the domain.
    fn split(&self, link: Arc<dyn Link>) -> Result<Box<dyn Backend>>;
}

/// A problem made ready to run. It prints its steps. Dropping one frees nothing that queued or
/// captured work uses.
pub trait Plan: fmt::Display + Send + Sync {
    /// The arrangement that it follows, which is not always the one that was asked for.
    fn strategy(&self) -> Strategy;

    /// Queues the call. On the CPU it has ended when this returns.
    ///
    /// # Safety
    ///
    /// `operands` must be those of a call that gave this plan's problem, and they and the stream
    /// must be valid until the work has ended.
    unsafe fn enqueue(&self, operands: &mut Operands, stream: Option<Stream>) -> Result<()>;
}

impl From<Strategy> for PlanConfig {
    fn from(strategy: Strategy) -> Self {
        Self { strategy, algorithm: 0 }
    }
}
