//! The handles of one rank's communicators, and who may use or free them.
//!
//! `ncclCommAbort` is the only way to free a thread that is blocked inside NCCL, but it also frees the
//! communicator under that thread. Communicators that are split with `splitShare` have one abort flag, so a
//! spare one, which no call uses, is aborted in its place. The others follow once that thread has left.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use coc_core::{Error, ErrorKind, Group, Result};
use parking_lot::Mutex;

use crate::api::nccl::{Comm, Config, UniqueId, refuse_overrides};
use crate::api::{Nccl, call};

struct GroupComm {
    group: Group,
    raw: Comm,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for GroupComm {}

/// Every method needs the GPU to be current, and all but `health` may block until the spare is aborted.
pub(super) struct CommHandles {
    pub(super) nccl: Arc<Nccl>,
    pub(super) world: Group,
    /// Locked for as long as a thread is inside NCCL with one of them.
    members: Mutex<Vec<GroupComm>>,
    spare: AtomicPtr<std::ffi::c_void>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    /// All work has ended.
    Destroy,
    Abort,
}

fn find(members: &[GroupComm], group: Group) -> Result<Comm> {
    let found = members.iter().find(|member| member.group == group).map(|member| member.raw);
    found.ok_or_else(aborted)
}

pub(super) fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "NCCL's communicator was aborted")
}

impl CommHandles {
    pub(super) fn new(nccl: &Arc<Nccl>, world: Group) -> Self {
        Self { nccl: nccl.clone(), world, members: Mutex::default(), spare: AtomicPtr::default() }
    }

    /// Collective: makes the domain's communicator and the spare.
    pub(super) fn init(&self, id: UniqueId) -> Result<()> {
        let (rank, size) = (self.world.index as c_int, self.world.size as c_int);
        let (mut members, mut world, mut config) = (self.members.lock(), ptr::null_mut(), Config::new());
        // SAFETY: it reads the configuration and writes one handle, both before it returns.
        let made =
            unsafe { call!(self.nccl, ncclCommInitRankConfig(&mut world, size, id, rank, &mut config)) };
        if !world.is_null() {
            members.push(GroupComm { group: self.world, raw: world });
        }
        // NCCL has by now copied its configuration files into the environment.
        refuse_overrides().and(made)?;
        // Each rank gives its own colour, so the spare has no peer and makes no connection.
        self.spare.store(self.split_world(&members, rank, 0)?, Ordering::Release);
        Ok(())
    }

    /// Collective over the whole domain: makes the communicator of `group`.
    pub(super) fn split(&self, group: Group) -> Result<()> {
        let mut members = self.members.lock();
        let raw = self.split_world(&members, group.first as c_int, group.index as c_int)?;
        members.push(GroupComm { group, raw });
        Ok(())
    }

    fn split_world(&self, members: &[GroupComm], color: c_int, key: c_int) -> Result<Comm> {
        let (world, mut child, mut config) = (find(members, self.world)?, ptr::null_mut(), Config::new());
        // SAFETY: the parent is live and ours alone, and it blocks, so NCCL keeps neither pointer.
        unsafe { call!(self.nccl, ncclCommSplit(world, color, key, &mut child, &mut config))? };
        if child.is_null() { Err(Error::backend("NCCL gave no communicator")) } else { Ok(child) }
    }

    /// Runs `work` with the communicator of `group`, which nobody else can use or free meanwhile.
    pub(super) fn with(&self, group: Group, work: impl FnOnce(Comm) -> Result<()>) -> Result<()> {
        let members = self.members.lock();
        work(find(&members, group)?)
    }

    /// A fault that a communicator has reported. While a thread is inside NCCL, its own call returns the fault.
    pub(super) fn health(&self) -> Result<()> {
        let Some(members) = self.members.try_lock() else { return Ok(()) };
        members.iter().try_for_each(|member| {
            let mut state = 0;
            // SAFETY: the lock keeps the communicator live and ours alone.
            unsafe { call!(self.nccl, ncclCommGetAsyncError(member.raw, &mut state))? };
            self.nccl.check("NCCL", state)
        })
    }

    /// Whether an abort can free a call.
    pub(super) fn has_spare(&self) -> bool {
        !self.spare.load(Ordering::Acquire).is_null()
    }

    /// Aborting the spare ends the calls and kernels of all the communicators.
    pub(super) fn close_spare(&self, closing: Closing) {
        let spare = self.spare.swap(ptr::null_mut(), Ordering::AcqRel);
        if !spare.is_null() {
            // SAFETY: no call uses the spare, and the swap gave it to this thread alone.
            unsafe { self.close(spare, closing) }
        }
    }

    /// Waits until no thread is inside NCCL and until the graphs that use the communicators are destroyed.
    pub(super) fn close_all(&self, closing: Closing) {
        self.close_spare(closing);
        let members = std::mem::take(&mut *self.members.lock());
        for member in members.into_iter().rev() {
            // SAFETY: no thread was using it when it left the list, and none can find it now.
            unsafe { self.close(member.raw, closing) }
        }
    }

    /// # Safety
    ///
    /// `comm` is live, and no thread uses it now or later.
    unsafe fn close(&self, comm: Comm, closing: Closing) {
        // SAFETY: the communicator is live, and nobody uses it during or after this call.
        let closed = unsafe {
            match closing {
                Closing::Destroy => call!(self.nccl, ncclCommDestroy(comm)),
                Closing::Abort => call!(self.nccl, ncclCommAbort(comm)),
            }
        };
        closed.unwrap_or_else(|error| tracing::warn!("closing a communicator: {error}"));
    }
}
