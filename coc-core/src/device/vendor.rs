//! What a vendor's backend implements.

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Weak};

use super::CallScope;
use crate::schedule::{BackendCaps, Buffers, Schedule};
use crate::{
    Collective, Device, Direction, Error, Group, Kernel, Link, Operands, Problem, Result, Stream, StreamRole,
};

/// A vendor's event handle.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub *mut c_void);

// SAFETY: the handle is never dereferenced here, and both vendors allow its use from any thread.
unsafe impl Send for Event {}
// SAFETY: as for `Send`.
unsafe impl Sync for Event {}

/// One device's memory, streams and events. Any thread may call it, also while a stream is being captured.
///
/// Every method but `device` is called inside `with_current`. The `unsafe` ones need live handles and
/// addresses of this runtime, or a stream that the engine vouches for.
#[expect(clippy::missing_safety_doc, reason = "one condition holds for all, and is stated above")]
pub trait Runtime: Send + Sync + 'static {
    /// The device.
    fn device(&self) -> Device;
    /// Runs `work` with the device current on this thread, and restores what was. Calls may nest.
    fn with_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T>;

    /// Device memory, aligned to 256. `bytes` is not 0. A full device is `OutOfMemory`.
    fn allocate(&self, bytes: usize) -> Result<*mut u8>;
    /// Frees device memory that no work uses.
    unsafe fn free(&self, pointer: *mut u8) -> Result<()>;
    /// Queues the zeroing of device memory.
    unsafe fn zero(&self, pointer: *mut u8, bytes: usize, stream: Stream) -> Result<()>;
    /// Copies between the host and the device, and returns when that has ended. The stream is idle.
    unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        way: Direction,
        stream: Stream,
    ) -> Result<()>;

    /// A stream for `lane` that no other stream implicitly waits for.
    fn create_stream(&self, lane: StreamRole) -> Result<Stream>;
    /// Destroys a stream of `create_stream`.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// Refuses an engine's stream that this runtime cannot use. It is asked when the stream changes, outside
    /// captures.
    unsafe fn check_stream(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }
    /// Whether an engine's stream is being captured into a graph.
    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// A handle that is alive for as long as the graph that `stream` is being captured into can run: until
    /// it and its copies are destroyed, and their launches have ended. It dies a moment after
    /// that, on a thread of the vendor's. One capture gives one handle.
    unsafe fn graph_lifetime(&self, _stream: Stream) -> Result<Weak<()>> {
        Err(Error::unsupported("this backend cannot be captured in a graph"))
    }

    /// An event that can be recorded again and again, and waited for by many streams.
    fn create_event(&self) -> Result<Event>;
    /// Destroys an event.
    unsafe fn destroy_event(&self, event: Event) -> Result<()>;
    /// Marks the point that `stream` has reached.
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;
    /// Holds back `stream` until the event's latest record, as of now. There is one.
    unsafe fn wait(&self, event: Event, stream: Stream) -> Result<()>;
    /// Whether the latest record, and there is one, has been reached. A fault of the device is an error.
    unsafe fn is_complete(&self, event: Event) -> Result<bool>;
}

/// One rank's kernels and communicators.
///
/// `health` and `abort` come from any thread at any time; the others one at a time. All that may touch the
/// device are called inside [`Runtime::with_current`]. Host waits for peers go through [`poll`](super::poll).
/// It is dropped only if all its work has ended.
pub trait Vendor: Sized + Send + Sync + 'static {
    /// Its device.
    type Runtime: Runtime;
    /// A plan for the vendor's own fused kernel; `Infallible` if there is none.
    type Fused: fmt::Display + Send + Sync;

    /// What the schedules may use. The same on all ranks.
    fn profile(&self) -> BackendCaps;

    /// The matmul algorithms that a tuner may try.
    fn algorithms(&self) -> u32 {
        1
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

    /// Queues a fused plan on `queue`, which is the main lane. The workspace is its own to use.
    ///
    /// # Safety
    ///
    /// As for [`Plan::enqueue`](crate::Plan::enqueue).
    unsafe fn run_fused(
        &self,
        plan: &Self::Fused,
        operands: &Operands,
        queue: &mut CallScope<Self::Runtime>,
    ) -> Result<()>;

    /// Collective: prepares what `problem` needs beyond the schedules' workspace, events and groups, such
    /// as the lane's scratch, at any M up to its own. It is called for the main lane, and for each other
    /// that `schedules`, the largest ones, use.
    fn reserve(
        &self,
        problem: &Problem,
        schedules: &[Schedule],
        queue: &mut CallScope<Self::Runtime>,
    ) -> Result<()>;

    /// Queues a kernel.
    ///
    /// # Safety
    ///
    /// As for [`Primitives::launch`](crate::Primitives::launch).
    unsafe fn launch(&self, kernel: &Kernel, queue: &mut CallScope<Self::Runtime>) -> Result<()>;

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

    /// If it can be captured in graphs: a word of host memory, at first 0, that `signal` writes.
    fn replay_word(&self) -> Option<&AtomicU32> {
        None
    }

    /// Captures the writing of `value` to the replay word.
    ///
    /// # Safety
    ///
    /// The stream must be valid.
    unsafe fn signal(&self, _value: u32, _stream: Stream) -> Result<()> {
        Ok(())
    }

    /// Collective over the whole domain: makes the communicator of a grid's group, which is neither one
    /// rank nor all. It is called once for each, with no work queued, and only with `native_groups`.
    fn connect(&self, group: Group) -> Result<()>;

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
}
