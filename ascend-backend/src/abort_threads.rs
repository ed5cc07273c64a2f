//! Makes ACL's aborts, which may block, in bounded time.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use coc_core::{Error, Result, Stream, wait};

use crate::context::AclContext;
use crate::libraries::{Checked, Libraries};

/// An abort takes milliseconds, unless an engine's wait for the whole device is stuck on a stream that we do not know.
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub enum Target {
    Stream(Stream),
    /// All work of this process on the device with this number.
    Device(usize),
}

/// Aborts each target on a thread of its own, and returns the outcomes in order.
///
/// An abort flags its stream, and then needs a lock that an engine's wait for the whole device holds. That wait
/// may be stuck on any of the streams, so all must be flagged before the first abort can end.
///
/// # Safety
///
/// Each stream must be of its context, and have work that has not ended.
pub unsafe fn abort_at_once(libraries: &Arc<Libraries>, targets: &[(Target, AclContext)]) -> Vec<Result<()>> {
    let start = |&(target, context): &(Target, AclContext)| {
        let libraries = libraries.clone();
        let abort = move || {
            let acl = &libraries.acl;
            // SAFETY: a stream is valid until its work has ended, and only this abort ends it. A device's abort gets
            // no timeout, since one that gives up leaves the device unusable.
            context.run(acl, || unsafe {
                match target {
                    Target::Stream(stream) => acl.aclrtStreamAbort(stream.as_raw()).checked(),
                    Target::Device(device) => acl.aclrtDeviceTaskAbort(device as i32, 0).checked(),
                }
            })
        };
        thread::Builder::new().name("coc-ascend-abort".into()).spawn(abort)
    };
    let threads = Vec::from_iter(targets.iter().map(start));
    let _ =
        wait::poll_for(ABORT_TIMEOUT, |_| Ok(threads.iter().flatten().all(thread::JoinHandle::is_finished)));
    let outcomes = threads.into_iter().map(|thread| match thread {
        Ok(thread) if thread.is_finished() => {
            thread.join().map_err(|_| Error::backend("its abort panicked"))?
        }
        Ok(_) => Err(Error::backend(format!("its abort has not ended after {ABORT_TIMEOUT:?}"))),
        Err(error) => Err(Error::backend(format!("cannot start a thread: {error}"))),
    });
    outcomes.collect()
}
