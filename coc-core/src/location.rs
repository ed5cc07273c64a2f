//! Where memory lives and where work is queued.

use std::ffi::c_void;
use std::fmt;

/// The device that holds a tensor or runs a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
    /// The Ascend NPU with this ordinal.
    Ascend(usize),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Ascend(ordinal) => write!(f, "ascend:{ordinal}"),
        }
    }
}

/// A borrowed `CUstream` or `aclrtStream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(*mut c_void);

// SAFETY: the handle is never dereferenced here, and both vendors allow its use from any thread.
unsafe impl Send for Stream {}
// SAFETY: sharing it only lets other threads copy the handle.
unsafe impl Sync for Stream {}

impl Stream {
    /// Wraps a vendor's handle. Only its use is `unsafe`.
    pub fn from_raw(handle: *mut c_void) -> Self {
        Self(handle)
    }

    /// The vendor's handle.
    pub fn as_raw(self) -> *mut c_void {
        self.0
    }
}
