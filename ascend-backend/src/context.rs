//! The ACL context that a rank works in. A stream can be used only while its context is current.

use std::ptr;

use atb_sys::acl::{self, Acl};
use coc_core::Result;

use crate::libraries::Checked;

#[derive(Clone, Copy, PartialEq)]
pub struct AclContext(acl::Context);

// SAFETY: the handle is never dereferenced here, and ACL lets the threads of a process share a context.
unsafe impl Send for AclContext {}
// SAFETY: sharing it only lets other threads copy the handle.
unsafe impl Sync for AclContext {}

impl AclContext {
    /// The device's default context. With `adopt`, this thread's own instead, if that is one of `device`.
    pub fn choose(acl: &Acl, device: usize, adopt: bool) -> Result<Self> {
        let previous = Self::current(acl).ok();
        let set = match adopt {
            true => acl.use_device(device as i32),
            // SAFETY: a bad device number is only an error. The call also takes a reference to the default
            // context, which is never given back.
            false => unsafe { acl.aclrtSetDevice(device as i32) },
        };
        let own = set.checked().and_then(|()| Self::current(acl));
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
        // SAFETY: the context is a default one, the one that this thread just had, or one whose adopter
        // promised to keep it.
        unsafe { acl.aclrtSetCurrentContext(self.0) }.checked()
    }
}
