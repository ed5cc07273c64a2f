//! One device's memory, streams and events.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::{env, ptr};

use atb_sys::acl::{self, Acl};
use coc_core::device::{Event, Runtime};
use coc_core::wait;
use coc_core::{Device, Direction, Error, Link, Matrix, Result, Stream, StreamRole};

use crate::context::AclContext;
use crate::graphs::{self, CaptureSupport};
use crate::libraries::{Checked, Libraries};
use crate::streams::StreamTracker;

/// The Atlas A2 and A3 models, after `Ascend910`.
const A2_AND_A3: [&str; 13] =
    ["B1", "B2", "B2C", "B3", "B4", "B4-1", "_9391", "_9392", "_9381", "_9382", "_9372", "_9361", "_9362"];
/// The same for the first 910.
const FIRST_910: [&str; 6] = ["", "A", "B", "ProA", "ProB", "PremiumA"];

pub struct Npu {
    pub libraries: Arc<Libraries>,
    pub ordinal: usize,
    context: AclContext,
    pub visible_devices: usize,
    pub chip: String,
    /// Only these chips have lcoc, and a Linear that adds into f32.
    pub is_a2_or_a3: bool,
    pub capture: CaptureSupport,
    pub streams: StreamTracker,
}

impl Npu {
    pub fn open(device: Option<usize>, local_rank: usize, adopt_context: bool) -> Result<Self> {
        let libraries = Arc::new(Libraries::load()?);
        let count = libraries.device_count()?;
        // A launcher may show each rank only its own device.
        let ordinal = device.unwrap_or(if count == 1 { 0 } else { local_rank });
        if ordinal >= count {
            return Err(Error::unavailable(format!(
                "there is no device {ordinal}: {count} are visible, and each rank needs its own"
            )));
        }
        let acl = &libraries.acl;
        let (context, chip, capture) = AclContext::choose(acl, ordinal, adopt_context)
            .and_then(|context| context.run(acl, || Ok((context, acl.soc_name(), CaptureSupport::of(acl)))))
            .map_err(|error| Error::unavailable(error.to_string()))?;
        let is_a2_or_a3 = chip.strip_prefix("Ascend910").is_some_and(|model| A2_AND_A3.contains(&model));
        let streams = StreamTracker::new(&libraries, ordinal, context, capture);
        Ok(Self { libraries, ordinal, context, visible_devices: count, chip, is_a2_or_a3, capture, streams })
    }

    pub fn is_a3(&self) -> bool {
        self.is_a2_or_a3 && self.chip.starts_with("Ascend910_93")
    }

    /// Whether aclnn's RMSNorm and SwiGLU take any rows here. The first 910 lacks them, and on a 310 they take only
    /// some widths, and no NaN.
    pub fn has_norm_and_swiglu(&self) -> bool {
        let is_first_910 =
            self.chip.strip_prefix("Ascend910").is_some_and(|model| FIRST_910.contains(&model));
        !is_first_910 && !self.chip.starts_with("Ascend310")
    }

    /// Refuses a norm of this many elements where aclnn's would be absent or wrong. Its offsets have 32 bits.
    pub fn check_norm(&self, elements: usize) -> Result<()> {
        if !self.has_norm_and_swiglu() {
            Err(Error::unsupported(format!("the Ascend backend has no norm on an {}", self.chip)))
        } else if u32::try_from(elements).is_err() {
            Err(Error::unsupported(format!(
                "the Ascend backend norms fewer than 2^32 elements, not {elements}"
            )))
        } else {
            Ok(())
        }
    }

    /// The device's number on the host, which `ASCEND_RT_VISIBLE_DEVICES` hides.
    pub fn physical_number(&self) -> String {
        let listed = env::var("ASCEND_RT_VISIBLE_DEVICES").unwrap_or_default();
        let number = listed.split(',').nth(self.ordinal).filter(|number| !number.is_empty());
        number.map_or(self.ordinal.to_string(), Into::into)
    }

    pub fn acl(&self) -> &Acl {
        &self.libraries.acl
    }

    /// Starts a thread for a vendor's call that waits for peers and cannot be interrupted.
    pub fn start<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<JoinHandle<Result<T>>> {
        let npu = self.clone();
        thread::Builder::new()
            .name("coc-ascend-join".into())
            .spawn(move || npu.with_current(|| call(&npu)))
            .map_err(|error| Error::setup(format!("cannot start a thread: {error}")))
    }
}

/// Waits for a call of `Npu::start`. If it outlasts the link's timeout, or the domain fails, its thread is left
/// behind with all that it holds.
pub fn wait_for<T>(call: JoinHandle<Result<T>>, link: &dyn Link) -> Result<T> {
    wait::poll(link, || Ok(call.is_finished()))?;
    call.join().map_err(|_| Error::backend("its thread panicked"))?
}

// SAFETY: each method is ACL's call of that meaning, and work that an abort left running never counts as ended.
// In each `unsafe` block below, a pointer is to a local, or is a live handle or address that the caller gave.
#[expect(clippy::undocumented_unsafe_blocks, reason = "one reason holds for all, and is stated above")]
unsafe impl Runtime for Npu {
    fn device(&self) -> Device {
        Device::Ascend(self.ordinal)
    }

    fn with_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context.run(self.acl(), || self.capture.relaxed(self.acl(), work))
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let mut memory = ptr::null_mut();
        unsafe { self.acl().aclrtMalloc(&mut memory, bytes, acl::MALLOC_HUGE_FIRST) }.checked()?;
        Ok(memory.cast())
    }

    unsafe fn free(&self, pointer: *mut u8) -> Result<()> {
        unsafe { self.acl().aclrtFree(pointer.cast()) }.checked()
    }

    unsafe fn zero(&self, pointer: *mut u8, bytes: usize, stream: Stream) -> Result<()> {
        unsafe { self.acl().aclrtMemsetAsync(pointer.cast(), bytes, 0, bytes, stream.as_raw()) }.checked()
    }

    unsafe fn copy(&self, from: Matrix, to: Matrix, direction: Direction, _: Stream) -> Result<()> {
        let kind = match direction {
            Direction::Upload => acl::MEMCPY_HOST_TO_DEVICE,
            Direction::Download => acl::MEMCPY_DEVICE_TO_HOST,
        };
        unsafe { self.acl().aclrtMemcpy(to.ptr.cast(), to.bytes(), from.ptr.cast(), from.bytes(), kind) }
            .checked()
    }

    fn create_stream(&self, _: StreamRole) -> Result<Stream> {
        let mut stream = ptr::null_mut();
        unsafe { self.acl().aclrtCreateStream(&mut stream) }.checked()?;
        // By default a stream goes on after a kernel has faulted, and its events would report success.
        // ACL extends the mode to the whole context, but offers no other way to see a fault without waiting.
        if let Err(error) = unsafe { self.acl().aclrtSetStreamFailureMode(stream, acl::STOP_ON_FAILURE) } {
            unsafe { self.acl().aclrtDestroyStream(stream) }.checked()?;
            return Err(Error::backend(format!("a kernel's fault would go unnoticed: {error}")));
        }
        self.streams.add(Stream::from_raw(stream), false);
        Ok(Stream::from_raw(stream))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        self.streams.remove(stream);
        unsafe { self.acl().aclrtDestroyStream(stream.as_raw()) }.checked()
    }

    unsafe fn check_stream(&self, stream: Stream) -> Result<()> {
        self.streams.add(stream, true);
        Ok(())
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        if stream.as_raw().is_null() {
            return Err(Error::invalid("ATB cannot run on the default (null) stream: create one"));
        }
        unsafe { self.capture.is_capturing(self.acl(), stream) }
    }

    unsafe fn graph_lifetime(&self, stream: Stream) -> Result<Weak<()>> {
        unsafe { graphs::lifetime(self.acl(), stream) }.inspect(|lifetime| self.streams.add_graph(lifetime))
    }

    fn create_event(&self) -> Result<Event> {
        self.streams.create_event()
    }

    fn create_timed_event(&self) -> Result<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: it writes one handle.
        unsafe { self.acl().aclrtCreateEventExWithFlag(&mut event, acl::EVENT_SYNC | acl::EVENT_TIME_LINE) }
            .checked()?;
        Ok(Event(event))
    }

    unsafe fn seconds_between(&self, start: Event, end: Event) -> Result<f64> {
        let mut milliseconds = 0.0;
        unsafe { self.acl().aclrtEventElapsedTime(&mut milliseconds, start.0, end.0) }.checked()?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        self.streams.forget(event);
        unsafe { self.acl().aclrtDestroyEvent(event.0) }.checked()
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        unsafe { self.streams.record(event, stream) }
    }

    unsafe fn stream_wait(&self, event: Event, stream: Stream) -> Result<()> {
        unsafe { self.streams.stream_wait(event, stream) }
    }

    unsafe fn is_complete(&self, event: Event) -> Result<bool> {
        unsafe { self.streams.is_complete(event) }
    }
}
