//! Learns of a graph's end, through a CUDA user object that the graph holds.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};

use coc_core::{Result, require};
use cudarc::driver::sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
use cudarc::driver::sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE;
use cudarc::driver::sys::{CUstream, CUstreamCaptureStatus};
use parking_lot::Mutex;

use crate::api::{Driver, call};

/// The lifetimes of graphs, by the id of their capture, which CUDA never reuses.
#[derive(Default)]
pub(crate) struct GraphLifetimes(Mutex<HashMap<u64, Weak<()>>>);

/// CUDA calls this on a thread of its own, where no CUDA call is allowed.
unsafe extern "C" fn end_lifetime(alive: *mut c_void) {
    // SAFETY: the pointer came from `Arc::into_raw`, and CUDA calls this once.
    drop(unsafe { Arc::<()>::from_raw(alive.cast()) });
}

impl GraphLifetimes {
    /// The lifetime of the graph that `stream` is being captured into.
    ///
    /// # Safety
    ///
    /// The stream must be valid.
    pub(crate) unsafe fn of_capture(&self, driver: &Driver, stream: CUstream) -> Result<Weak<()>> {
        let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
        let (edges, count) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is valid, and the last two results may be null.
        unsafe {
            call!(driver, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, edges, count))?
        };
        require!(
            status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32,
            "the stream's graph capture has ended, or an earlier error invalidated it"
        )?;
        let mut known = self.0.lock();
        if let Some(lifetime) = known.get(&id) {
            return Ok(lifetime.clone());
        }
        known.retain(|_, lifetime| lifetime.strong_count() > 0);
        let alive = Arc::new(());
        let lifetime = Arc::downgrade(&alive);
        let (alive, mut object) = (Arc::into_raw(alive).cast_mut().cast(), ptr::null_mut());
        // SAFETY: the object takes over `alive`, and the graph takes over the object. A call that fails takes
        // nothing. The graph is valid until its capture ends.
        unsafe {
            let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
            call!(driver, cuUserObjectCreate(&mut object, alive, Some(end_lifetime), 1, flags))
                .inspect_err(|_| end_lifetime(alive))?;
            call!(driver, cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE as u32))
                .inspect_err(|_| _ = (driver.cuUserObjectRelease)(object, 1))?;
        }
        known.insert(id, lifetime.clone());
        Ok(lifetime)
    }
}
