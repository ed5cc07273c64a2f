//! NCCL, declared by hand after `nccl.h` 2.28.9. The stand-in, which includes that header, checks these values.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::{env, ptr};

use coc_core::{DType, Error, ErrorKind, Result, Scalar};
use cudarc::driver::sys::CUstream;

use super::library::{Library, text_of};

/// The first release that reports a failure of its proxy thread, such as a lost connection.
const OLDEST_VERSION: c_int = 21900;

const REMOTE_ERROR: c_int = 6;
pub(crate) const SUM: c_int = 0;
pub(crate) const WINDOW_SYMMETRIC: c_int = 1;

pub(crate) type Comm = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

/// `ncclConfig_t`. An older library reads only the fields that it knows.
#[repr(C)]
pub(crate) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: *const c_char,
    later_options: [c_int; 6],
}

impl Config {
    /// A blocking communicator, which shares its abort flag and its buffers with those that are split from it.
    pub(crate) fn new() -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 22809,
            blocking: 1,
            cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: UNSET,
            net_name: ptr::null(),
            split_share: 1,
            traffic_class: UNSET,
            comm_name: ptr::null(),
            later_options: [UNSET; 6],
        }
    }

    /// The same with at most `ctas` blocks in a kernel. That bounds rings, trees, NVSwitch, messages and windows alike.
    pub(crate) fn bounded(ctas: u32) -> Self {
        Self { max_ctas: ctas as c_int, ..Self::new() }
    }
}

/// The functions for windows, which came with 2.27.
pub(crate) struct WindowFunctions {
    pub(crate) allocate: unsafe extern "C" fn(*mut *mut c_void, usize) -> c_int,
    pub(crate) free: unsafe extern "C" fn(*mut c_void) -> c_int,
    pub(crate) register: unsafe extern "C" fn(Comm, *mut c_void, usize, *mut *mut c_void, c_int) -> c_int,
    pub(crate) deregister: unsafe extern "C" fn(Comm, *mut c_void) -> c_int,
}

/// Refuses the variables with which NCCL would override `Config::new`.
pub(crate) fn refuse_overrides() -> Result<()> {
    for (name, harm) in [
        ("NCCL_COMM_BLOCKING", "start a thread for each collective, which can crash NCCL before 2.27"),
        ("NCCL_COMM_SPLIT_SHARE_RESOURCES", "leave no safe way to abort a stuck call"),
    ] {
        // NCCL reads any word as 0, even "true".
        if let Some(value) = env::var_os(name).filter(|value| !value.is_empty() && value != "1") {
            return Err(Error::unavailable(format!(
                "{name}={} would {harm}: remove it from the environment and from NCCL's configuration file",
                value.to_string_lossy()
            )));
        }
    }
    Ok(())
}

/// The variables, of those that steer NCCL's choice of path, that are set. A timing holds only under the same ones.
pub(crate) fn path_settings() -> String {
    const NAMES: &str = "ALGO PROTO CTA_POLICY MIN_CTAS MAX_CTAS MIN_NCHANNELS MAX_NCHANNELS \
                         WIN_ENABLE SYM_CE_THRESHOLD CUMEM_ENABLE NVLS_ENABLE P2P_DISABLE P2P_LEVEL";
    let setting = |name| Some(format!(", NCCL_{name}={}", env::var(format!("NCCL_{name}")).ok()?));
    NAMES.split(' ').filter_map(setting).collect()
}

/// The `ncclDataType_t`.
pub(crate) fn data_type(dtype: DType) -> c_int {
    match dtype.exhaustive() {
        // Integers and f64 are only moved, so their size is all that counts. NCCL has no integer of 16 bits, but
        // it gathers and sends every type as bytes.
        Scalar::I8 | Scalar::U8 | Scalar::F8E4M3 => 1,
        Scalar::I32 | Scalar::U32 => 3,
        Scalar::F64 | Scalar::I64 | Scalar::U64 => 5,
        Scalar::F16 | Scalar::I16 | Scalar::U16 => 6,
        Scalar::F32 => 7,
        Scalar::BF16 => 9,
    }
}

function_table! {
    Nccl {
        fn ncclGetVersion(*mut c_int);
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetLastError(Comm) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId);
        fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config);
        fn ncclCommSplit(Comm, c_int, c_int, *mut Comm, *mut Config);
        fn ncclCommGetAsyncError(Comm, *mut c_int);
        fn ncclCommDestroy(Comm);
        fn ncclCommAbort(Comm);
        fn ncclAllReduce(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
        fn ncclReduceScatter(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
        fn ncclAllGather(*const c_void, *mut c_void, usize, c_int, Comm, CUstream);
        fn ncclBroadcast(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream);
        fn ncclReduce(*const c_void, *mut c_void, usize, c_int, c_int, c_int, Comm, CUstream);
        fn ncclSend(*const c_void, usize, c_int, c_int, Comm, CUstream);
        fn ncclRecv(*mut c_void, usize, c_int, c_int, Comm, CUstream);
        fn ncclGroupStart();
        fn ncclGroupEnd();
    }
}

impl Nccl {
    pub(crate) fn load() -> Result<Self> {
        let nccl = Self::resolve(Library::find("NCCL", &["libnccl.so.2", "libnccl.so"], "ncclGetVersion")?)?;
        if nccl.version_code() < OLDEST_VERSION {
            let path = nccl.library.path.display();
            return Err(Error::unavailable(format!("{path} is NCCL {}; 2.19 is needed", nccl.version())));
        }
        Ok(nccl)
    }

    pub(crate) fn window_functions(&self) -> Result<WindowFunctions> {
        // SAFETY: each field has the signature of the function that is named for it.
        unsafe {
            Ok(WindowFunctions {
                allocate: self.library.function("ncclMemAlloc")?,
                free: self.library.function("ncclMemFree")?,
                register: self.library.function("ncclCommWindowRegister")?,
                deregister: self.library.function("ncclCommWindowDeregister")?,
            })
        }
    }

    pub(crate) fn version_code(&self) -> c_int {
        let mut version = 0;
        // SAFETY: it writes one integer, or fails and leaves 0.
        unsafe { (self.ncclGetVersion)(&mut version) };
        version
    }

    pub(crate) fn version(&self) -> String {
        let code = self.version_code();
        format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
    }

    pub(crate) fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give static strings, and `ncclGetLastError` ignores its argument.
        let (meaning, detail) = unsafe {
            (text_of((self.ncclGetErrorString)(status)), text_of((self.ncclGetLastError)(ptr::null_mut())))
        };
        let kind = if status == REMOTE_ERROR { ErrorKind::PeerFailed } else { ErrorKind::Backend };
        let message = format!("{function} failed with status {status} ({meaning}) {detail}");
        Err(Error::new(kind, message.trim_end()))
    }
}
