//! A vendor's memory, streams and events.

use std::ffi::c_void;
use std::sync::Weak;

use crate::{Device, Direction, Error, Matrix, Result, Stream, StreamRole};

/// A vendor's event handle.
#[derive(Clone, Copy, Debug)]
pub struct Event(pub *mut c_void);

// SAFETY: the handle is never dereferenced here, and both vendors allow its use from any thread.
unsafe impl Send for Event {}
// SAFETY: sharing it only lets other threads copy the handle.
unsafe impl Sync for Event {}

/// One device's memory, streams and events. Any thread may call it, also while a stream is being captured.
///
/// Every method but `device` is called inside `with_current`. The `unsafe` ones need live handles and
/// addresses of this runtime, or a valid stream of the engine's.
///
/// # Safety
///
/// Memory and handles must stay valid until they are freed, and events must order work as stated below.
/// Memory is reused and freed as soon as `stream_wait`, `is_complete` or `graph_lifetime` allows it.
#[expect(clippy::missing_safety_doc, reason = "one condition holds for all methods, and is stated above")]
pub unsafe trait Runtime: Send + Sync + 'static {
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
    /// Copies a matrix with no gaps between the host and the device, and waits for that. The stream is idle.
    unsafe fn copy(&self, from: Matrix, to: Matrix, direction: Direction, stream: Stream) -> Result<()>;

    /// A stream for `role` that no other stream implicitly waits for.
    fn create_stream(&self, role: StreamRole) -> Result<Stream>;
    /// Destroys a stream of `create_stream`.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// Refuses an engine's stream that this runtime cannot use. It is asked when the stream changes, outside
    /// captures.
    unsafe fn check_stream(&self, stream: Stream) -> Result<()>;
    /// Whether an engine's stream is being captured into a graph.
    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool>;
    /// A handle that lives as long as the graph that `stream` is being captured into can run: until the graph
    /// and its copies are destroyed, and their launches have ended. A thread of the vendor's drops it a moment
    /// later. One capture gives one handle.
    unsafe fn graph_lifetime(&self, _stream: Stream) -> Result<Weak<()>> {
        Err(Error::unsupported("this backend cannot be captured in a graph"))
    }

    /// An event that can be recorded again and again, and waited for by many streams.
    fn create_event(&self) -> Result<Event>;
    /// An event that also notes when the device reached it.
    fn create_timed_event(&self) -> Result<Event>;
    /// The time between two timed events, which `is_complete` has seen reached.
    unsafe fn seconds_between(&self, start: Event, end: Event) -> Result<f64>;
    /// Destroys an event.
    unsafe fn destroy_event(&self, event: Event) -> Result<()>;
    /// Marks the point that `stream` has reached.
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;
    /// Makes `stream` wait for the event's latest record, as of now. The event has been recorded.
    unsafe fn stream_wait(&self, event: Event, stream: Stream) -> Result<()>;
    /// Whether the device has reached the event, which has been recorded. A fault of the device is an error.
    unsafe fn is_complete(&self, event: Event) -> Result<bool>;
}
