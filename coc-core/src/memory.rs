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
