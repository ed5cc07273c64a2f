//! Learns of a stream's capture, and of its graph's end. ACL calls a graph a model.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Weak};

use atb_sys::Api;
use atb_sys::acl::{self, Acl};
use coc_core::{Error, Result, Stream, require};
use parking_lot::Mutex;

use crate::libraries::Checked;

/// ACL's status for a stream that is not of the current context.
const FOREIGN_STREAM: i32 = 107_003;

/// The graphs that live, by their model's address. A model takes each function as a callback only once, so all
/// contexts of the process must share this.
static LIFETIMES: Mutex<BTreeMap<usize, Arc<()>>> = Mutex::new(BTreeMap::new());

/// How much of graph capture the chip and the release of CANN have.
#[derive(Clone, Copy, PartialEq)]
pub enum CaptureSupport {
    None,
    /// The engine can capture, but nothing would tell when a graph's memory may go.
    WithoutLifetimes,
    Full,
}

impl CaptureSupport {
    /// A context must be current.
    pub fn of(acl: &Acl) -> Self {
        match exchange_mode(acl, acl::CAPTURE_RELAXED).and_then(|mode| exchange_mode(acl, mode)) {
            Err(_) => Self::None,
            Ok(_) if acl.exports("aclmdlRIDestroyRegisterCallback") => Self::Full,
            Ok(_) => Self::WithoutLifetimes,
        }
    }

    /// Runs `work` in the relaxed mode. In any other, a copy to the host would spoil another thread's capture.
    pub fn relaxed<T>(self, acl: &Acl, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self == Self::None {
            return work();
        }
        let previous = exchange_mode(acl, acl::CAPTURE_RELAXED)?;
        let outcome = work();
        let restored = exchange_mode(acl, previous);
        outcome.and_then(|value| restored.map(|_| value))
    }

    /// # Safety
    ///
    /// The stream must be live.
    pub unsafe fn is_capturing(self, acl: &Acl, stream: Stream) -> Result<bool> {
        // SAFETY: the caller gives a live stream.
        let is_capturing = self != Self::None && unsafe { capture_of(acl, stream)? }.0 != acl::CAPTURE_NONE;
        if is_capturing && self != Self::Full {
            return Err(Error::unsupported(
                "graph capture needs CANN 9.0 or later: this release lacks aclmdlRIDestroyRegisterCallback",
            ));
        }
        Ok(is_capturing)
    }
}

fn exchange_mode(acl: &Acl, mut mode: i32) -> Result<i32> {
    // SAFETY: the pointer is to a local.
    unsafe { acl.aclmdlRICaptureThreadExchangeMode(&mut mode) }.checked().map(|()| mode)
}

/// # Safety
///
/// The stream must be live.
unsafe fn capture_of(acl: &Acl, stream: Stream) -> Result<(i32, acl::Model)> {
    let (mut status, mut model) = (acl::CAPTURE_NONE, ptr::null_mut());
    // SAFETY: the caller gives a live stream, and the pointers are to locals.
    match unsafe { acl.aclmdlRICaptureGetInfo(stream.as_raw(), &mut status, &mut model) } {
        Err(error) if error.code(Api::Acl) == Some(FOREIGN_STREAM) => Err(Error::invalid(
            "the stream belongs to another device or ACL context: a rank works in its device's default context, \
             unless it joined with `adopt_current_context`",
        )),
        // Some chips have modes but no captures.
        Err(error) if error.code(Api::Acl) == Some(acl::NOT_SUPPORTED) => Ok((acl::CAPTURE_NONE, model)),
        outcome => outcome.checked().map(|()| (status, model)),
    }
}

/// `aclmdlRIDestroy` calls this once the model's replays have ended, before its address can be used again.
unsafe extern "C" fn end_lifetime(model: *mut c_void) {
    LIFETIMES.lock().remove(&model.addr());
}

/// The lifetime of the graph that `stream` is being captured into.
///
/// # Safety
///
/// The stream must be live.
pub unsafe fn lifetime(acl: &Acl, stream: Stream) -> Result<Weak<()>> {
    // SAFETY: the caller gives a live stream.
    let (status, model) = unsafe { capture_of(acl, stream)? };
    require!(
        status == acl::CAPTURE_ACTIVE,
        "the stream's graph capture has ended, or an earlier error invalidated it"
    )?;
    match LIFETIMES.lock().entry(model.addr()) {
        Entry::Occupied(known) => Ok(Arc::downgrade(known.get())),
        Entry::Vacant(unknown) => {
            // SAFETY: a model cannot be destroyed during its capture, and the callback does not follow its argument.
            unsafe { acl.aclmdlRIDestroyRegisterCallback(model, end_lifetime, model) }.checked()?;
            Ok(Arc::downgrade(unknown.insert(Arc::new(()))))
        }
    }
}

/// Some graphs, of which any may be gone.
#[derive(Default)]
pub struct Graphs(Vec<Weak<()>>);

impl Graphs {
    pub fn add(&mut self, lifetime: &Weak<()>) {
        self.0.retain(|known| known.strong_count() > 0 && !known.ptr_eq(lifetime));
        self.0.push(lifetime.clone());
    }

    pub fn any_lives(&self) -> bool {
        self.0.iter().any(|lifetime| lifetime.strong_count() > 0)
    }
}
