//! One GPU's context, memory, streams and events.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::Weak;

use coc_core::device::{Event, Runtime};
use coc_core::{Device, Direction, Error, Matrix, Result, Stream, StreamRole};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
    CUstreamCaptureStatus, CUuuid,
};

use crate::api::{Driver, call};
use crate::graphs::GraphLifetimes;

/// What can be known of a GPU without making a context on it.
pub(crate) struct DeviceProps {
    handle: CUdevice,
    pub(crate) ordinal: usize,
    pub(crate) name: String,
    pub(crate) uuid: [u8; 16],
    /// 90 for compute capability 9.0.
    pub(crate) architecture: u32,
    pub(crate) multiprocessors: u32,
}

impl DeviceProps {
    pub(crate) fn count(driver: &Driver) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { call!(driver, cuDeviceGetCount(&mut count))? };
        match usize::try_from(count) {
            Ok(count @ 1..) => Ok(count),
            _ => Err(Error::unavailable("the CUDA driver sees no GPU")),
        }
    }

    /// `ordinal` is below the count.
    pub(crate) fn query(driver: &Driver, ordinal: usize) -> Result<Self> {
        let (mut handle, mut name, mut uuid) = (0, [0u8; 256], CUuuid { bytes: [0; 16] });
        // SAFETY: each writes the one value that it is given, the name within its length.
        unsafe {
            call!(driver, cuDeviceGet(&mut handle, ordinal as c_int))?;
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle))?;
            call!(driver, cuDeviceGetUuid_v2(&mut uuid, handle))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, handle)) }
                .map(|()| value as u32)
        };
        Ok(Self {
            handle,
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            architecture: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        })
    }
}

pub(crate) struct Gpu {
    pub(crate) driver: Driver,
    pub(crate) props: DeviceProps,
    context: CUcontext,
    pub(crate) is_primary: bool,
    graphs: GraphLifetimes,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Gpu {}
// SAFETY: the driver's functions are thread-safe.
unsafe impl Sync for Gpu {}

impl Gpu {
    fn create_event_with(&self, flags: CUevent_flags) -> Result<Event> {
        let mut event = ptr::null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(self.driver, cuEventCreate(&mut event, flags as u32))? };
        Ok(Event(event.cast()))
    }

    /// Uses the primary context, which it retains. With `adopt`, it uses this thread's context if that is on the
    /// GPU. Nothing can retain such a context, so its owner must have promised to keep it.
    pub(crate) fn open(driver: Driver, props: DeviceProps, adopt: bool) -> Result<Self> {
        let (mut primary, mut current, mut current_device) = (ptr::null_mut(), ptr::null_mut(), -1);
        // SAFETY: each writes one handle. With no current context, the device stays -1.
        unsafe {
            call!(driver, cuCtxGetCurrent(&mut current))?;
            (driver.cuCtxGetDevice)(&mut current_device);
            call!(driver, cuDevicePrimaryCtxRetain(&mut primary, props.handle))?;
        }
        let context = if adopt && current_device == props.handle { current } else { primary };
        Ok(Self { driver, props, context, is_primary: context == primary, graphs: GraphLifetimes::default() })
    }

    /// Tells this process's contexts apart.
    pub(crate) fn context_id(&self) -> usize {
        self.context.addr()
    }

    /// Lets this context's kernels reach the memory of another in this process. That lasts, since the engine or NCCL
    /// may rely on it too.
    pub(crate) fn enable_access_to(&self, peer: &Self) -> Result<()> {
        if peer.context == self.context {
            return Ok(());
        }
        let (driver, mut is_possible) = (&self.driver, 0);
        // SAFETY: it writes one integer.
        unsafe {
            call!(driver, cuDeviceCanAccessPeer(&mut is_possible, self.props.handle, peer.props.handle))?
        };
        if is_possible == 0 {
            return Err(Error::unsupported(format!(
                "{} has no peer access to {}",
                self.device(),
                peer.device()
            )));
        }
        // SAFETY: the peer's context is live, and ours is current.
        match unsafe { (driver.cuCtxEnablePeerAccess)(peer.context, 0) } {
            status if status == CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as c_int => Ok(()),
            status => driver.check("cuCtxEnablePeerAccess", status),
        }
    }

    /// Whether all work on `stream` has ended.
    ///
    /// # Safety
    ///
    /// The stream must be valid.
    pub(crate) unsafe fn is_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the caller gives a valid stream.
        self.is_ready("cuStreamQuery", unsafe { (self.driver.cuStreamQuery)(raw_stream(stream)) })
    }

    fn is_ready(&self, query: &str, status: c_int) -> Result<bool> {
        if status == CUresult::CUDA_ERROR_NOT_READY as c_int {
            return Ok(false);
        }
        self.driver.check(query, status).map(|()| true)
    }

    /// Whether the caller had another context on this GPU current before `with_current`.
    fn hides_another_context(&self) -> Result<bool> {
        let (driver, mut callers, mut device) = (&self.driver, ptr::null_mut(), -1);
        // SAFETY: our context is on top of the thread's stack, and is put back. Each call writes one value; with no
        // context below ours, the device stays -1.
        unsafe {
            call!(driver, cuCtxPopCurrent_v2(&mut ptr::null_mut()))?;
            (driver.cuCtxGetCurrent)(&mut callers);
            (driver.cuCtxGetDevice)(&mut device);
            call!(driver, cuCtxPushCurrent_v2(self.context))?;
        }
        Ok(device == self.props.handle && callers != self.context)
    }

    /// Whether `stream`, whose context is `context`, is that of a green context on this GPU. Such a context is a
    /// share of the primary one's multiprocessors, and has its memory and kernels.
    ///
    /// # Safety
    ///
    /// The stream must be valid.
    unsafe fn is_green(&self, stream: CUstream, context: CUcontext) -> Result<bool> {
        type GetGreenContext = unsafe extern "C" fn(CUstream, *mut *mut c_void) -> c_int;
        let (driver, mut green, mut device) = (&self.driver, ptr::null_mut(), -1);
        // SAFETY: `cuda.h` declares it so. Each call writes one value, and a valid stream's context is live.
        unsafe {
            // Drivers before CUDA 12.4 have neither green contexts nor the function.
            let Ok(get) = driver.library.function::<GetGreenContext>("cuStreamGetGreenCtx") else {
                return Ok(false);
            };
            driver.check("cuStreamGetGreenCtx", get(stream, &mut green))?;
            if green.is_null() {
                return Ok(false);
            }
            call!(driver, cuCtxPushCurrent_v2(context))?;
            let asked = call!(driver, cuCtxGetDevice(&mut device));
            call!(driver, cuCtxPopCurrent_v2(&mut ptr::null_mut())).and(asked)?;
        }
        Ok(device == self.props.handle)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: `open` retained it, and all that lives in it holds this `Gpu`.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.props.handle) };
    }
}

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread.
pub(crate) fn per_thread_stream() -> Stream {
    Stream::from_raw(ptr::without_provenance_mut(2))
}

pub(crate) fn raw_stream(stream: Stream) -> CUstream {
    stream.as_raw().cast()
}

fn device_pointer(pointer: *const u8) -> CUdeviceptr {
    pointer.addr() as CUdeviceptr
}

// SAFETY: each method is the driver's call of that meaning, in a context that lives as long as this.
unsafe impl Runtime for Gpu {
    fn device(&self) -> Device {
        Device::Cuda(self.props.ordinal)
    }

    fn with_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // In any other mode, our queries and allocations would spoil a capture anywhere in the process.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is live, and the exchange writes a mode that was once passed to it.
        unsafe {
            call!(self.driver, cuCtxPushCurrent_v2(self.context))?;
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
        }
        // SAFETY: these undo the two calls above, also when a caller's kernel panics.
        let _restore = scopeguard::guard(mode, |mut mode| unsafe {
            (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
            (self.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
        });
        work()
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, bytes))? };
        Ok(ptr::without_provenance_mut(address as usize))
    }

    unsafe fn free(&self, pointer: *mut u8) -> Result<()> {
        // SAFETY: the caller gives memory of this runtime that no work uses.
        unsafe { call!(self.driver, cuMemFree_v2(device_pointer(pointer))) }
    }

    unsafe fn zero(&self, pointer: *mut u8, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives this many bytes of device memory, and a valid stream.
        unsafe { call!(self.driver, cuMemsetD8Async(device_pointer(pointer), 0, bytes, raw_stream(stream))) }
    }

    unsafe fn copy(&self, from: Matrix, to: Matrix, direction: Direction, stream: Stream) -> Result<()> {
        let (driver, stream, bytes) = (&self.driver, raw_stream(stream), from.bytes());
        // SAFETY: both sides hold `bytes`, the stream is valid, and the wait ends the use of the host's side.
        unsafe {
            match direction {
                Direction::Upload => call!(
                    driver,
                    cuMemcpyHtoDAsync_v2(device_pointer(to.ptr), from.ptr.cast(), bytes, stream)
                )?,
                Direction::Download => call!(
                    driver,
                    cuMemcpyDtoHAsync_v2(to.ptr.cast(), device_pointer(from.ptr), bytes, stream)
                )?,
            }
            call!(driver, cuStreamSynchronize(stream))
        }
    }

    fn create_stream(&self, role: StreamRole) -> Result<Stream> {
        let (mut least, mut greatest, mut stream) = (0, 0, ptr::null_mut());
        // SAFETY: each writes the values that it is given.
        unsafe {
            call!(self.driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            // A collective that waits behind a GEMM's blocks holds up every peer.
            let priority = if role == StreamRole::Comm { greatest } else { least };
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            call!(self.driver, cuStreamCreateWithPriority(&mut stream, flags, priority))?;
        }
        Ok(Stream::from_raw(stream.cast()))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives a stream of `create_stream`, and does not use it again.
        unsafe { call!(self.driver, cuStreamDestroy_v2(raw_stream(stream))) }
    }

    unsafe fn check_stream(&self, stream: Stream) -> Result<()> {
        // A default stream's handle names the current context's, so ours would be unordered with the caller's.
        if stream.as_raw().addr() <= per_thread_stream().as_raw().addr() && self.hides_another_context()? {
            return Err(Error::invalid(format!(
                "a default stream was given while another CUDA context than the joined one is current on {}: \
                 join with adopt_current_context, or give a stream of the joined context or of a green one",
                self.device()
            )));
        }
        let mut context = ptr::null_mut();
        // SAFETY: the stream is valid, and the call writes one handle.
        unsafe { call!(self.driver, cuStreamGetCtx(raw_stream(stream), &mut context))? };
        // SAFETY: the stream is valid, and `context` is its own.
        let is_green = || unsafe { self.is_green(raw_stream(stream), context) };
        if context == self.context || (self.is_primary && is_green()?) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the stream belongs to another CUDA context than the one that was joined on {}",
            self.device()
        )))
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        // An integer, in case a newer driver has more states than the enum.
        let mut status: u32 = 0;
        // SAFETY: the stream is valid, and the enum is 32 bits wide.
        unsafe { call!(self.driver, cuStreamIsCapturing(raw_stream(stream), (&raw mut status).cast()))? };
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
    }

    unsafe fn graph_lifetime(&self, stream: Stream) -> Result<Weak<()>> {
        // SAFETY: the caller gives a valid stream.
        unsafe { self.graphs.of_capture(&self.driver, raw_stream(stream)) }
    }

    fn create_event(&self) -> Result<Event> {
        self.create_event_with(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn create_timed_event(&self) -> Result<Event> {
        self.create_event_with(CUevent_flags::CU_EVENT_DEFAULT)
    }

    unsafe fn seconds_between(&self, start: Event, end: Event) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller gives live events, and it writes one float.
        unsafe { call!(self.driver, cuEventElapsedTime(&mut milliseconds, start.0.cast(), end.0.cast()))? };
        Ok(f64::from(milliseconds) / 1e3)
    }

    unsafe fn destroy_event(&self, event: Event) -> Result<()> {
        // SAFETY: the caller gives a live event, and does not use it again.
        unsafe { call!(self.driver, cuEventDestroy_v2(event.0.cast())) }
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives a live event and a valid stream.
        unsafe { call!(self.driver, cuEventRecord(event.0.cast(), raw_stream(stream))) }
    }

    unsafe fn stream_wait(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller gives a live event and a valid stream.
        unsafe { call!(self.driver, cuStreamWaitEvent(raw_stream(stream), event.0.cast(), 0)) }
    }

    unsafe fn is_complete(&self, event: Event) -> Result<bool> {
        // SAFETY: the caller gives a live event.
        self.is_ready("cuEventQuery", unsafe { (self.driver.cuEventQuery)(event.0.cast()) })
    }
}
