//! The ACL context that a rank works in. A stream can be used only while its context is current.

use std::ptr;

use atb_sys::acl::{self, Acl};
use coc_core::Result;

use crate::libraries::Checked;

#[derive(Clone, Copy, PartialEq)]
pub struct AclContext(acl::Context);

// SAFETY: the handle is never dereferenced here, and ACL lets the threads of a process share a context.
unsafe impl Send for AclContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for AclContext {}

impl AclContext {
    /// This thread's context if it is one of `device`, and otherwise the device's default one.
    pub fn adopt(acl: &Acl, device: usize) -> Result<Self> {
        let previous = Self::current(acl).ok();
        let own = acl.use_device(device as i32).checked().and_then(|()| Self::current(acl));
        previous.map_or(Ok(()), |previous| previous.make_current(acl)).and(own)
    }

    /// Runs `work` in this context, and then gives the thread back the one that it had, if any.
    pub fn run<T>(self, acl: &Acl, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let previous = Self::current(acl).ok();
        if previous == Some(self) {
            return work();
        }
        self.make_current(acl)?;
        let outcome = work();
        let restored = previous.map_or(Ok(()), |previous| previous.make_current(acl));
        outcome.and_then(|value| restored.map(|()| value))
    }

    pub fn current(acl: &Acl) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { acl.aclrtGetCurrentContext(&mut context) }.checked().map(|()| Self(context))
    }

    fn make_current(self, acl: &Acl) -> Result<()> {
        // SAFETY: ACL gave out the handle, and only the engine's own foreign calls could have destroyed it.
        unsafe { acl.aclrtSetCurrentContext(self.0) }.checked()
    }
}
