//! The CUDA driver.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use coc_core::{Error, ErrorKind, Result};
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphExec,
    CUhostFn, CUipcMemHandle, CUmodule, CUresult, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUuserObject, CUuuid,
};

use super::library::{Library, text_of};

const OLDEST_VERSION: c_int = 12000;

function_table! {
    Driver as sys {
        fn cuInit(c_uint);
        fn cuDriverGetVersion(*mut c_int);
        fn cuDeviceGetCount(*mut c_int);
        fn cuDeviceGet(*mut CUdevice, c_int);
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
        fn cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        fn cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        fn cuDevicePrimaryCtxRelease_v2(CUdevice);
        fn cuCtxGetCurrent(*mut CUcontext);
        fn cuCtxGetDevice(*mut CUdevice);
        fn cuCtxPushCurrent_v2(CUcontext);
        fn cuCtxPopCurrent_v2(*mut CUcontext);
        fn cuCtxEnablePeerAccess(CUcontext, c_uint);
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        fn cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
        fn cuMemFree_v2(CUdeviceptr);
        fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        fn cuMemFreeHost(*mut c_void);
        fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
        fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
        fn cuIpcCloseMemHandle(CUdeviceptr);
        fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
        fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
        fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
        fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        fn cuStreamDestroy_v2(CUstream);
        fn cuStreamGetCtx(CUstream, *mut CUcontext);
        fn cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        fn cuStreamQuery(CUstream);
        fn cuStreamSynchronize(CUstream);
        fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
        fn cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        fn cuStreamEndCapture(CUstream, *mut CUgraph);
        fn cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
        fn cuGraphLaunch(CUgraphExec, CUstream);
        fn cuGraphDestroy(CUgraph);
        fn cuGraphExecDestroy(CUgraphExec);
        fn cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, c_uint, c_uint);
        fn cuUserObjectRelease(CUuserObject, c_uint);
        fn cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);
        fn cuEventCreate(*mut CUevent, c_uint);
        fn cuEventDestroy_v2(CUevent);
        fn cuEventRecord(CUevent, CUstream);
        fn cuEventQuery(CUevent);
        fn cuModuleLoadData(*mut CUmodule, *const c_void);
        fn cuModuleUnload(CUmodule);
        fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        fn cuLaunchKernel(
            CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
            *mut *mut c_void
        );
    }
    unchecked {
        fn cuEventElapsedTime(*mut f32, CUevent, CUevent);
        fn cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const c_void, *mut usize);
    }
}

impl Driver {
    /// Loads and initialises it.
    pub(crate) fn load() -> Result<Self> {
        let driver = Self::resolve(Library::find("the CUDA driver", &["libcuda.so.1"], "cuInit")?)?;
        let path = driver.library.path.display();
        // SAFETY: it has no preconditions.
        unsafe { call!(driver, cuInit(0)) }
            .map_err(|error| Error::unavailable(format!("{path}: {error}")))?;
        if driver.version_code() < OLDEST_VERSION {
            let version = driver.version();
            return Err(Error::unavailable(format!("{path} supports CUDA {version}; 12.0 is needed")));
        }
        Ok(driver)
    }

    fn version_code(&self) -> c_int {
        let mut version = 0;
        // SAFETY: it writes one integer, or fails and leaves 0.
        unsafe { (self.cuDriverGetVersion)(&mut version) };
        version
    }

    pub(crate) fn version(&self) -> String {
        format!("{}.{}", self.version_code() / 1000, self.version_code() % 1000 / 10)
    }

    /// The major versions of CUDA whose libraries run on this driver, the newest first.
    pub(crate) fn toolkits(&self) -> &'static [u32] {
        if self.version_code() >= 13000 { &[13, 12] } else { &[12] }
    }

    pub(crate) fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let [name, meaning] = ["cuGetErrorName", "cuGetErrorString"].map(|lookup| {
            type Lookup = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
            let mut text = ptr::null();
            // SAFETY: both take any status, which cudarc's enum could not, and give a static string or null.
            unsafe {
                let _ = self.library.function::<Lookup>(lookup).map(|lookup| lookup(status, &mut text));
                text_of(text)
            }
        });
        let out_of_memory = status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int;
        let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Backend };
        Err(Error::new(kind, format!("{function} failed with status {status} ({name}: {meaning})")))
    }
}
