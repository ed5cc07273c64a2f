//! A backend's memory, and who keeps it alive.

use std::any::Any;
use std::sync::Arc;

/// Memory of a backend. It is freed on drop, unless stuck work may still touch it.
///
/// # Safety
///
/// `ptr` must always give the same address, which stays valid for the size that was allocated until the drop.
pub unsafe trait Allocation: Any + Send + Sync {
    /// The first byte, aligned to at least 64.
    fn ptr(&self) -> *mut u8;
}

/// A share in an allocation. Queued work holds one until it has ended.
pub type Owner = Arc<dyn Allocation>;

/// The owner of the rows that a call shows to the caller's kernel. They are workspace, ordered only
/// within that call, so a queueing device refuses them in any other.
pub struct BorrowedWorkspace;

// SAFETY: it stands for no bytes, so its null address is never read.
unsafe impl Allocation for BorrowedWorkspace {
    fn ptr(&self) -> *mut u8 {
        std::ptr::null_mut()
    }
}

/// The way of a copy between the host and a backend's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the host.
    Upload,
    /// To the host.
    Download,
}

/// The bytes that a context holds on its GPU or NPU. On the CPU all are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// Intermediate results, and the scratch of the matmul library.
    pub workspace: usize,
    /// Our buffers that peers reach: the decode kernel's arena, and NCCL windows.
    pub buffers: usize,
    /// An estimate, from the vendor's source and manuals, of what its libraries took for this context.
    pub libraries: usize,
    /// The tensors and prepared weights that live. Contexts that are split from one another share this figure.
    pub tensors: usize,
    /// Dropped tensors that are kept for reuse. Such contexts share it too.
    pub spare: usize,
}

impl DeviceMemory {
    /// The sum of the parts.
    pub fn total(&self) -> usize {
        self.workspace + self.buffers + self.libraries + self.tensors + self.spare
    }
}

/// The report of a vendor, which holds no other kind.
pub fn vendor_memory(buffers: usize, libraries: usize) -> DeviceMemory {
    DeviceMemory { buffers, libraries, ..DeviceMemory::default() }
}
