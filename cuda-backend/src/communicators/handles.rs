//! The handles of one rank's communicators, and who may use or free them.
//!
//! `ncclCommAbort` is the only way to free a thread that is blocked inside NCCL, but it also frees the
//! communicator under that thread. Communicators that are split with `splitShare` have one abort flag, so a
//! spare one, which no call uses, is aborted in its place. The others follow once that thread has left.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use coc_core::{Error, ErrorKind, Group, Result};
use parking_lot::Mutex;

use crate::api::nccl::{Comm, Config, UniqueId, WINDOW_SYMMETRIC, refuse_overrides};
use crate::api::{Nccl, call};

/// The most blocks, one to a multiprocessor, of a bounded communicator. NVSwitch's algorithm has as many on Hopper.
pub(super) const BOUNDED_CTAS: u32 = 16;

/// Names one of a family's communicators.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct CommId {
    pub(super) group: Group,
    pub(super) is_bounded: bool,
}

struct GroupComm {
    id: CommId,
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
    spare: AtomicPtr<c_void>,
    /// The memory of the window, and NCCL's handle of it. Each is null until there is one.
    window_memory: AtomicPtr<c_void>,
    window: AtomicPtr<c_void>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    /// All work has ended.
    Destroy,
    Abort,
}

fn find(members: &[GroupComm], id: CommId) -> Result<Comm> {
    let found = members.iter().find(|member| member.id == id).map(|member| member.raw);
    found.ok_or_else(aborted)
}

pub(super) fn aborted() -> Error {
    Error::new(ErrorKind::Aborted, "NCCL's communicator was aborted")
}

impl CommHandles {
    pub(super) fn new(nccl: &Arc<Nccl>, world: Group) -> Self {
        let [spare, window_memory, window] = Default::default();
        Self { nccl: nccl.clone(), world, members: Mutex::default(), spare, window_memory, window }
    }

    fn root(&self) -> CommId {
        CommId { group: self.world, is_bounded: false }
    }

    /// Collective: makes the domain's communicator and the spare.
    pub(super) fn init(&self, id: UniqueId, mut config: Config) -> Result<()> {
        let (rank, size) = (self.world.index as c_int, self.world.size as c_int);
        let (mut members, mut world) = (self.members.lock(), ptr::null_mut());
        // SAFETY: it reads the configuration and writes one handle, both before it returns.
        let made =
            unsafe { call!(self.nccl, ncclCommInitRankConfig(&mut world, size, id, rank, &mut config)) };
        if !world.is_null() {
            members.push(GroupComm { id: self.root(), raw: world });
        }
        // NCCL has by now copied its configuration files into the environment.
        refuse_overrides().and(made)?;
        // Each rank gives its own colour, so the spare has no peer and makes no connection.
        self.spare.store(self.split_world(&members, rank, 0, Config::new())?, Ordering::Release);
        Ok(())
    }

    /// Collective over the whole domain: makes the communicator `id`.
    pub(super) fn split(&self, id: CommId) -> Result<()> {
        let (mut members, group) = (self.members.lock(), id.group);
        let config = if id.is_bounded { Config::bounded(BOUNDED_CTAS) } else { Config::new() };
        let raw = self.split_world(&members, group.first as c_int, group.index as c_int, config)?;
        members.push(GroupComm { id, raw });
        Ok(())
    }

    fn split_world(
        &self,
        members: &[GroupComm],
        color: c_int,
        key: c_int,
        mut config: Config,
    ) -> Result<Comm> {
        let (world, mut child) = (find(members, self.root())?, ptr::null_mut());
        // SAFETY: the parent is live and ours alone, and it blocks, so NCCL keeps neither pointer.
        unsafe { call!(self.nccl, ncclCommSplit(world, color, key, &mut child, &mut config))? };
        if child.is_null() { Err(Error::backend("NCCL gave no communicator")) } else { Ok(child) }
    }

    pub(super) fn allocate_window(&self, bytes: usize) -> Result<()> {
        let (functions, mut memory) = (self.nccl.window_functions()?, ptr::null_mut());
        // SAFETY: it writes one address.
        self.nccl.check("ncclMemAlloc", unsafe { (functions.allocate)(&mut memory, bytes) })?;
        self.window_memory.store(memory, Ordering::Release);
        Ok(())
    }

    pub(super) fn window_memory(&self) -> *mut u8 {
        self.window_memory.load(Ordering::Acquire).cast()
    }

    /// Collective: registers the `bytes` that were allocated.
    pub(super) fn register_window(&self, bytes: usize) -> Result<()> {
        let (functions, memory, mut window) =
            (self.nccl.window_functions()?, self.window_memory().cast(), ptr::null_mut());
        self.with(self.root(), |comm| {
            // SAFETY: the memory is NCCL's own, and the call blocks, so it writes the handle before it returns.
            let status = unsafe { (functions.register)(comm, memory, bytes, &mut window, WINDOW_SYMMETRIC) };
            self.nccl.check("ncclCommWindowRegister", status)
        })?;
        self.window.store(window, Ordering::Release);
        match window.is_null() {
            true => Err(Error::unsupported(
                "NCCL gave none: it needs peer access, and NCCL_CUMEM_ENABLE and NCCL_WIN_ENABLE left on",
            )),
            false => Ok(()),
        }
    }

    /// The communicators are closed, and all work has ended.
    pub(super) fn free_window(&self) -> Result<()> {
        let (functions, memory) =
            (self.nccl.window_functions()?, self.window_memory.swap(ptr::null_mut(), Ordering::AcqRel));
        // SAFETY: the swap gave the memory to this thread alone, and no work uses it.
        self.nccl.check("ncclMemFree", unsafe { (functions.free)(memory) })
    }

    /// Runs `work` with the communicator `id`, which nobody else can use or free meanwhile.
    pub(super) fn with(&self, id: CommId, work: impl FnOnce(Comm) -> Result<()>) -> Result<()> {
        let members = self.members.lock();
        work(find(&members, id)?)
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
        // After an abort NCCL's kernels may still be using the window, and NCCL lets go of it by itself.
        let window = self.window.swap(ptr::null_mut(), Ordering::AcqRel);
        if !window.is_null() && closing == Closing::Destroy {
            let released = self.with(self.root(), |comm| {
                // SAFETY: the window is this communicator's, and all work has ended.
                let status = unsafe { (self.nccl.window_functions()?.deregister)(comm, window) };
                self.nccl.check("ncclCommWindowDeregister", status)
            });
            released.unwrap_or_else(|error| tracing::warn!("closing a window: {error}"));
        }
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
