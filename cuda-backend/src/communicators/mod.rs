//! One rank's NCCL communicators: the domain's, and those of its grids.
//!
//! They are of the blocking kind, since the other starts a thread for each call and crashes older releases.
//! A call that may wait for peers on the host runs on a helper thread, while the caller waits with a deadline.
//! All others run on the caller's thread, which an abort can free.

mod calls;
mod connections;
mod family;
mod helper;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use coc_core::device::lock;
use coc_core::schedule::Buffers;
use coc_core::wait::{poll, poll_for};
use coc_core::{Collective, Error, Group, Link, Result, Stream};

use crate::api::nccl::UniqueId;
use crate::api::{Nccl, call};
use crate::gpu::Gpu;
use calls::{GroupCall, Kind, Transfer, Way, enqueue_transfers};
use connections::Connections;
use family::{Closing, Family, aborted};
use helper::{Helper, Pending};

/// How long we wait for NCCL to let go after an abort, or at a drop. It keeps a communicator for as long as a
/// graph uses it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Communicators {
    family: Arc<Family>,
    /// Weak, since communicators with stuck work are leaked, and the link must not go with them.
    link: Weak<dyn Link>,
    helper: Helper,
    /// A second thread, since the first may be what an abort must free.
    aborter: Helper,
    connections: Mutex<Connections>,
    /// Whether the caller's own thread is inside NCCL.
    is_in_call: AtomicBool,
    is_closed: AtomicBool,
    closing: Mutex<Vec<Pending>>,
}

impl Communicators {
    /// Collective.
    pub(crate) fn join(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        let start = || Helper::start(gpu).inspect_err(|error| link.close(error));
        let this = Self {
            family: Arc::new(Family::new(nccl, Group::world(link.rank(), link.size()))),
            link: Arc::downgrade(link),
            helper: start()?,
            aborter: start()?,
            connections: Mutex::default(),
            is_in_call: false.into(),
            is_closed: false.into(),
            closing: Mutex::default(),
        };
        let mut id = UniqueId([0; 128]);
        if link.rank() == 0 {
            // SAFETY: it writes one id.
            unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }.inspect_err(|error| link.close(error))?;
        }
        let first = link.all_gather(&id.0)?.swap_remove(0);
        let id = UniqueId(first.try_into().map_err(|_| Error::setup("rank 0 sent no NCCL id"))?);
        this.on_helper(move |family| family.init(id))?;
        Ok(this)
    }

    /// Collective over the whole domain.
    pub(crate) fn connect(&self, group: Group) -> Result<()> {
        self.on_helper(move |family| family.split(group))
    }

    fn link(&self) -> Result<Arc<dyn Link>> {
        self.link.upgrade().ok_or_else(aborted)
    }

    fn check_open(&self) -> Result<()> {
        match self.is_closed.load(Ordering::Acquire) {
            true => Err(self.link()?.known_failure().unwrap_or_else(aborted)),
            false => Ok(()),
        }
    }

    /// Makes a call that may wait for peers. A failure closes the domain.
    fn on_helper(&self, call: impl FnOnce(&Family) -> Result<()> + Send + 'static) -> Result<()> {
        self.check_open()?;
        let (link, family) = (self.link()?, self.family.clone());
        let pending = self.helper.submit(move || call(&family));
        poll(&*link, || pending.has_ended()).map_err(|error| {
            // The link's cause names the rank, and an abort's error is only its echo.
            let cause = link.failure().unwrap_or(error);
            link.close(&cause);
            self.abort();
            // The call may still hold the engine's stream.
            if !lock(&self.closing).is_empty() {
                let _ = poll_for(CLOSE_TIMEOUT, |_| pending.has_ended());
            }
            cause
        })
    }

    /// Makes a call that should need no connection. If it blocks after all, as behind a full queue of stuck work,
    /// the watchdog frees it.
    fn on_this_thread(&self, call: impl FnOnce(&Family) -> Result<()>) -> Result<()> {
        self.check_open()?;
        self.is_in_call.store(true, Ordering::Relaxed);
        let result = call(&self.family);
        self.is_in_call.store(false, Ordering::Relaxed);
        self.check_open().and(result)
    }

    /// # Safety
    ///
    /// The regions and the stream must be valid until the work has ended; so too for the two below.
    pub(crate) unsafe fn run(
        &self,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let at = |region| buffers.resolve(region);
        let (kind, group, send, receive) = match *collective {
            Collective::AllGather { group, send, receive } => (Kind::AllGather, group, send, receive),
            Collective::ReduceScatter { group, send, receive } => (Kind::ReduceScatter, group, send, receive),
            Collective::AllReduce { group, send, receive } => (Kind::AllReduce, group, send, receive),
            Collective::SendRecv { ref sends, ref receives } => {
                let sends = sends.iter().map(|sent| Transfer(Way::To(sent.peer), at(sent.region)));
                let receives = receives.iter().map(|due| Transfer(Way::From(due.peer), at(due.region)));
                // SAFETY: the caller's promise.
                return unsafe { self.exchange(sends.chain(receives), stream) };
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.call_group(GroupCall { kind, group, send: at(send), receive: at(receive) }, stream) }
    }

    unsafe fn call_group(&self, call: GroupCall, stream: Stream) -> Result<()> {
        let (mut connections, bytes) = (lock(&self.connections), call.block().bytes());
        // SAFETY: the caller's promise.
        let enqueue = move |family: &Family| unsafe { call.enqueue(family, stream) };
        if connections.covers(call.kind, call.group, bytes) {
            return self.on_this_thread(enqueue);
        }
        self.on_helper(enqueue).map(|()| connections.add(call.kind, call.group, bytes))
    }

    unsafe fn exchange(
        &self,
        transfers: impl Iterator<Item = Transfer> + Clone,
        stream: Stream,
    ) -> Result<()> {
        let (mut connections, ways) =
            (lock(&self.connections), transfers.clone().map(|Transfer(way, _)| way));
        if ways.clone().all(|way| connections.peers.contains(&way)) {
            // SAFETY: the caller's promise.
            return self.on_this_thread(|family| unsafe { enqueue_transfers(family, transfers, stream) });
        }
        let transfers = Vec::from_iter(transfers);
        // SAFETY: the caller's promise.
        self.on_helper(move |family| unsafe { enqueue_transfers(family, transfers.into_iter(), stream) })?;
        connections.peers.extend(ways);
        Ok(())
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.is_in_call.load(Ordering::Relaxed)
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.family.health()
    }

    /// It does not wait, because NCCL then waits for other work on the GPU and for graphs to be destroyed.
    pub(crate) fn abort(&self) {
        self.close(Closing::Abort);
    }

    fn close(&self, closing: Closing) {
        let mut pending = lock(&self.closing);
        if self.is_closed.swap(true, Ordering::AcqRel) {
            return;
        }
        let submit = |helper: &Helper, close: fn(&Family, Closing)| {
            let family = self.family.clone();
            helper.submit(move || {
                close(&family, closing);
                Ok(())
            })
        };
        // Without a spare, nothing can free a helper that is stuck in NCCL's set-up, so nobody waits for it.
        let has_spare = self.family.has_spare();
        if closing == Closing::Abort {
            pending.push(submit(&self.aborter, Family::close_spare));
        }
        pending.push(submit(&self.helper, Family::close_all));
        if !has_spare {
            pending.clear();
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        self.close(Closing::Destroy);
        let mut pending = lock(&self.closing);
        let _ = poll_for(CLOSE_TIMEOUT, |_| {
            pending.retain(|job| matches!(job.has_ended(), Ok(false)));
            Ok(pending.is_empty())
        });
    }
}
