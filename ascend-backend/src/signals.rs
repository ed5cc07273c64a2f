//! How a replay shows on the host.
//!
//! `aclrtValueWrite` takes only device memory, and a host function would stall the stream for a thread of the host. So
//! a captured call copies a word from the device to page-locked memory.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use atb_sys::acl;
use coc_core::device::Runtime;
use coc_core::{Error, Result, Stream};
use parking_lot::Mutex;

use crate::graphs::Graphs;
use crate::launcher::COPY_ALIGNMENT;
use crate::libraries::Checked;
use crate::npu::Npu;

/// The values that can be signalled. Each has an aligned slot on the device.
const VALUES: usize = 4;
pub const DEVICE_BYTES: usize = VALUES * COPY_ALIGNMENT;

pub struct Signals {
    npu: Arc<Npu>,
    word: *mut c_void,
    slots: *mut u8,
    graphs: Mutex<Graphs>,
}

// SAFETY: this owns both allocations. The word is only used as an atomic, and the slots' address only passed on.
unsafe impl Send for Signals {}
// SAFETY: as for `Send`.
unsafe impl Sync for Signals {}

impl Signals {
    /// The device must be current, here and on drop.
    pub fn new(npu: &Arc<Npu>) -> Result<Self> {
        let slots = npu.allocate(DEVICE_BYTES)?;
        let mut this = Self { npu: npu.clone(), word: ptr::null_mut(), slots, graphs: Mutex::default() };
        let values: [_; VALUES] =
            std::array::from_fn(|value| [value as u32; COPY_ALIGNMENT / size_of::<u32>()]);
        let (from, kind) = (values.as_ptr().cast(), acl::MEMCPY_HOST_TO_DEVICE);
        // SAFETY: the slots and the values have this size. ACL's host memory is aligned, and nothing else has it yet.
        unsafe {
            npu.acl().aclrtMemcpy(slots.cast(), DEVICE_BYTES, from, DEVICE_BYTES, kind).checked()?;
            npu.acl().aclrtMallocHost(&mut this.word, COPY_ALIGNMENT).checked()?;
            this.word.cast::<u32>().write(0);
        }
        Ok(this)
    }

    pub fn word(&self) -> &AtomicU32 {
        // SAFETY: it is aligned and initialised, and lives as long as this.
        unsafe { AtomicU32::from_ptr(self.word.cast()) }
    }

    /// Captures the writing of `value` to the word.
    ///
    /// # Safety
    ///
    /// The stream must be live, and be being captured.
    pub unsafe fn capture(&self, value: u32, stream: Stream) -> Result<()> {
        if value as usize >= VALUES {
            return Err(Error::backend(format!("a replay cannot signal {value}")));
        }
        let (from, bytes) =
            (self.slots.wrapping_add(value as usize * COPY_ALIGNMENT).cast(), size_of::<u32>());
        // SAFETY: the caller gives a live stream. Neither allocation is freed while the graph lives.
        unsafe {
            self.graphs.lock().add(&self.npu.graph_lifetime(stream)?);
            let kind = acl::MEMCPY_DEVICE_TO_HOST;
            self.npu.acl().aclrtMemcpyAsync(self.word, bytes, from, bytes, kind, stream.as_raw()).checked()
        }
    }

    /// Whether a graph that holds one of the domain's collectives has yet to be destroyed.
    pub fn are_in_a_graph(&self) -> bool {
        self.graphs.lock().any_lives()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if self.are_in_a_graph() {
            return;
        }
        // SAFETY: this owns both, and no graph uses them.
        let freed = unsafe {
            let word = if self.word.is_null() { Ok(()) } else { self.npu.acl().aclrtFreeHost(self.word) };
            self.npu.free(self.slots).and(word.checked())
        };
        if let Err(error) = freed {
            tracing::warn!("releasing the memory of replays' signals: {error}");
        }
    }
}
