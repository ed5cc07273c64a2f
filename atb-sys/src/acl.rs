//! The ACL runtime: devices, memory, streams, events and graphs.

use std::ffi::{c_char, c_void};
use std::ptr;

use crate::library::{GetText, Library, functions, read_text};
use crate::{Api, Result};

/// An `aclrtContext`.
pub type Context = *mut c_void;
/// An `aclrtStream`.
pub type Stream = *mut c_void;
/// An `aclrtEvent`.
pub type Event = *mut c_void;
/// An `aclmdlRI`, such as a captured graph.
pub type Model = *mut c_void;
/// An `aclrtCallback`.
pub type Callback = unsafe extern "C" fn(*mut c_void);

/// The allocation policy that prefers huge pages.
pub const MALLOC_HUGE_FIRST: i32 = 0;
/// The kind of a copy to the device.
pub const MEMCPY_HOST_TO_DEVICE: i32 = 1;
/// The kind of a copy from the device.
pub const MEMCPY_DEVICE_TO_HOST: i32 = 2;
/// The kind of a copy within the device.
pub const MEMCPY_DEVICE_TO_DEVICE: i32 = 3;
/// The failure mode in which a stream runs nothing after a task that failed.
pub const STOP_ON_FAILURE: u64 = 1;
/// The flag of an event that other streams can wait for.
pub const EVENT_SYNC: u32 = 1;
/// The flag of an event that notes when it was reached.
pub const EVENT_TIME_LINE: u32 = 8;
/// The status of an event that its stream has reached.
pub const EVENT_COMPLETE: i32 = 1;
/// The capture mode in which no thread may copy or set memory and wait for it.
pub const CAPTURE_GLOBAL: i32 = 0;
/// The capture mode that forbids no such call.
pub const CAPTURE_RELAXED: i32 = 2;
/// The status of a stream that is not being captured.
pub const CAPTURE_NONE: i32 = 0;
/// The status of a stream whose capture no error has spoiled.
pub const CAPTURE_ACTIVE: i32 = 1;
/// The status of a function that this chip lacks.
pub const NOT_SUPPORTED: i32 = 207_000;

const ALREADY_INITIALISED: i32 = 100_002;

/// `libascendcl.so`.
pub struct Acl {
    library: Library,
    functions: Functions,
    soc_name: GetText,
    pub(crate) recent_error: GetText,
}

functions!(Acl -> Api::Acl {
    fn aclInit(config: *const c_char);
    fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32);
    fn aclrtGetDeviceCount(count: *mut u32);
    fn aclrtSetDevice(device: i32);
    fn aclrtGetDevice(device: *mut i32);
    fn aclrtGetCurrentContext(context: *mut Context);
    fn aclrtSetCurrentContext(context: Context);
    fn aclrtMalloc(memory: *mut *mut c_void, bytes: usize, policy: i32);
    fn aclrtFree(memory: *mut c_void);
    fn aclrtMallocHost(memory: *mut *mut c_void, bytes: usize);
    fn aclrtFreeHost(memory: *mut c_void);
    fn aclrtMemcpy(to: *mut c_void, capacity: usize, from: *const c_void, bytes: usize, kind: i32);
    fn aclrtMemcpyAsync(to: *mut c_void, capacity: usize, from: *const c_void, bytes: usize, kind: i32, stream: Stream);
    fn aclrtMemsetAsync(to: *mut c_void, capacity: usize, value: i32, bytes: usize, stream: Stream);
    fn aclrtSetStreamFailureMode(stream: Stream, mode: u64);
    fn aclrtCreateStream(stream: *mut Stream);
    fn aclrtDestroyStream(stream: Stream);
    fn aclrtSynchronizeStreamWithTimeout(stream: Stream, milliseconds: i32);
    fn aclrtStreamWaitEvent(stream: Stream, event: Event);
    fn aclrtCreateEventExWithFlag(event: *mut Event, flag: u32);
    fn aclrtDestroyEvent(event: Event);
    fn aclrtRecordEvent(event: Event, stream: Stream);
    fn aclrtQueryEventStatus(event: Event, status: *mut i32);
    fn aclrtEventElapsedTime(milliseconds: *mut f32, start: Event, end: Event);
    optional fn aclrtStreamAbort(stream: Stream);
    optional fn aclrtDeviceTaskAbort(device: i32, milliseconds: u32);
    optional fn aclmdlRICaptureBegin(stream: Stream, mode: i32);
    optional fn aclmdlRICaptureGetInfo(stream: Stream, status: *mut i32, model: *mut Model);
    optional fn aclmdlRICaptureThreadExchangeMode(mode: *mut i32);
    optional fn aclmdlRICaptureEnd(stream: Stream, model: *mut Model);
    optional fn aclmdlRIExecuteAsync(model: Model, stream: Stream);
    optional fn aclmdlRIDestroyRegisterCallback(model: Model, callback: Callback, argument: *mut c_void);
    optional fn aclmdlRIDestroy(model: Model);
});

impl Acl {
    /// Opens `$ASCEND_HOME_PATH/lib64/libascendcl.so` and initialises it, unless someone else has.
    /// It is never finalised, since others in the process may use it.
    pub fn load() -> Result<Self> {
        let library = Library::under("ASCEND_HOME_PATH", "lib64/libascendcl.so")?;
        let functions = Functions::load(&library)?;
        // SAFETY: both take nothing and return a C string.
        let (soc_name, recent_error) =
            unsafe { (library.symbol("aclrtGetSocName")?, library.symbol("aclGetRecentErrMsg")?) };
        let acl = Self { library, functions, soc_name, recent_error };
        // SAFETY: a null configuration is allowed.
        match unsafe { acl.aclInit(ptr::null()) } {
            Err(error) if error.code(Api::Acl) != Some(ALREADY_INITIALISED) => Err(error),
            _ => Ok(acl),
        }
    }

    /// Whether the library, or one that it needs, exports `symbol`.
    pub fn exports(&self, symbol: &str) -> bool {
        // SAFETY: any symbol can be read as an untyped address.
        unsafe { self.library.symbol::<*mut c_void>(symbol) }.is_ok()
    }

    /// The version of ACL's interface.
    pub fn version(&self) -> Result<String> {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { self.aclrtGetVersion(&mut major, &mut minor, &mut patch)? };
        Ok(format!("{major}.{minor}.{patch}"))
    }

    /// The number of devices that this process sees.
    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.aclrtGetDeviceCount(&mut count)? };
        Ok(count)
    }

    /// Makes `device` current on this thread, if it is not yet.
    pub fn use_device(&self, device: i32) -> Result<()> {
        let mut current = -1;
        // SAFETY: the pointer is to a local, and a bad device number is only an error.
        unsafe {
            if self.aclrtGetDevice(&mut current).is_err() || current != device {
                self.aclrtSetDevice(device)?;
            }
        }
        Ok(())
    }

    /// The chip's name, such as `Ascend910B3`; empty if the runtime does not know it.
    pub fn soc_name(&self) -> String {
        read_text(self.soc_name)
    }
}
