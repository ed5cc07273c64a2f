//! One rank's NCCL communicators: the domain's, and those of its grids.
//!
//! They are blocking ones, since a non-blocking one starts a thread for each call and crashes older releases.
//! A call that may wait for peers on the host runs on a helper thread, while the caller waits with a deadline.
//! All others run on the caller's thread, which an abort can free.

mod calls;
mod connections;
mod handles;
mod helper;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use coc_core::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use coc_core::schedule::{Buffers, Schedule};
use coc_core::wait::{poll, poll_for};
use coc_core::{Collective, DType, Error, Group, Link, Matrix, NativeCollective, Result, Stream};
use parking_lot::Mutex;

use crate::api::nccl::UniqueId;
use crate::api::{Nccl, call};
use crate::gpu::Gpu;
use calls::{P2p, P2pCall, enqueue_collective, enqueue_send_recv};
use connections::{Connections, RequiredConnections, SMALLEST_CLASS_BYTES, sizes_up_to};
use handles::{Closing, CommHandles, aborted};
use helper::{Helper, HelperJob};

/// How long we wait for NCCL to let go after an abort, or at a drop. It keeps a communicator for as long as a
/// graph uses it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Communicators {
    comms: Arc<CommHandles>,
    /// Weak, since communicators with stuck work are leaked, and the link must not go with them.
    link: Weak<dyn Link>,
    helper: Helper,
    /// A second thread, since the first may be what an abort must free.
    aborter: Helper,
    connections: Mutex<Connections>,
    /// Whether the caller's own thread is inside NCCL.
    is_in_call: AtomicBool,
    is_closed: AtomicBool,
    closing: Mutex<Vec<HelperJob>>,
}

impl Communicators {
    /// Collective.
    pub(crate) fn join(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        let start = || Helper::start(gpu).inspect_err(|error| link.close(error));
        let this = Self {
            comms: Arc::new(CommHandles::new(nccl, Group::world(link.rank(), link.size()))),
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
        this.on_helper(move |comms| comms.init(id))?;
        Ok(this)
    }

    /// Collective over the whole domain.
    pub(crate) fn connect(&self, group: Group) -> Result<()> {
        self.on_helper(move |comms| comms.split(group))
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
    fn on_helper(&self, call: impl FnOnce(&CommHandles) -> Result<()> + Send + 'static) -> Result<()> {
        self.check_open()?;
        let (link, comms) = (self.link()?, self.comms.clone());
        let pending = self.helper.submit(move || call(&comms));
        poll(&*link, || pending.has_ended()).map_err(|error| {
            // The link's cause names the rank at fault. NCCL's error would only report the abort that followed.
            let cause = link.failure().unwrap_or(error);
            link.close(&cause);
            self.abort();
            // The helper may still be using the engine's stream, so wait for it if the abort can free it.
            if !self.closing.lock().is_empty() {
                let _ = poll_for(CLOSE_TIMEOUT, |_| pending.has_ended());
            }
            cause
        })
    }

    /// Makes a call that should need no connection. If it blocks after all, as behind a full queue of stuck work,
    /// the watchdog frees it.
    fn on_this_thread(&self, call: impl FnOnce(&CommHandles) -> Result<()>) -> Result<()> {
        self.check_open()?;
        self.is_in_call.store(true, Ordering::Relaxed);
        let result = call(&self.comms);
        self.is_in_call.store(false, Ordering::Relaxed);
        self.check_open().and(result)
    }

    /// # Safety
    ///
    /// The regions and the stream must be valid until the work has ended, here and in the two methods below.
    pub(crate) unsafe fn run(
        &self,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let at = |region| buffers.resolve(region);
        match collective {
            // SAFETY: the matrices are the caller's valid regions.
            Collective::Native(call) => unsafe { self.call_collective(call.map(at), stream) },
            Collective::SendRecv { sends, receives } => {
                let sends = sends.iter().map(|sent| P2pCall(P2p::Send(sent.peer), at(sent.region)));
                let receives = receives.iter().map(|due| P2pCall(P2p::Recv(due.peer), at(due.region)));
                // SAFETY: the matrices are the caller's valid regions.
                unsafe { self.send_recv(sends.chain(receives), stream) }
            }
        }
    }

    unsafe fn call_collective(&self, call: NativeCollective<Matrix>, stream: Stream) -> Result<()> {
        let (mut connections, bytes) = (self.connections.lock(), call.block().bytes());
        // SAFETY: the caller keeps the matrices and the stream valid until the work has ended.
        let enqueue = move |comms: &CommHandles| unsafe { enqueue_collective(comms, call, stream) };
        if connections.covers(call.kind, call.group, bytes) {
            return self.on_this_thread(enqueue);
        }
        self.on_helper(enqueue).map(|()| connections.add(call.kind, call.group, bytes))
    }

    unsafe fn send_recv(&self, calls: impl Iterator<Item = P2pCall> + Clone, stream: Stream) -> Result<()> {
        let mut connections = self.connections.lock();
        let peers = calls.clone().map(|P2pCall(p2p, _)| p2p);
        if peers.clone().all(|p2p| connections.peers.contains(&p2p)) {
            // SAFETY: the caller keeps the matrices and the stream valid until the work has ended.
            return self.on_this_thread(|comms| unsafe { enqueue_send_recv(comms, calls, stream) });
        }
        let calls = Vec::from_iter(calls);
        // SAFETY: the matrices and the stream are valid, and `on_helper` waits for the call or closes the domain.
        self.on_helper(move |comms| unsafe { enqueue_send_recv(comms, calls.into_iter(), stream) })?;
        connections.peers.extend(peers);
        Ok(())
    }

    /// Collective: connects what `schedules` need at their own sizes and all smaller ones.
    ///
    /// # Safety
    ///
    /// `scratch` must give device memory of the size asked for, valid like the stream until the work has ended.
    pub(crate) unsafe fn warm_up(
        &self,
        schedules: &[Schedule],
        mut scratch: impl FnMut(usize) -> Result<*mut u8>,
        stream: Stream,
    ) -> Result<()> {
        let RequiredConnections { collectives, mut peers } = RequiredConnections::of(schedules);
        let dtype = DType::BF16;
        let mut blocks = |count: usize, bytes: usize| {
            // The peers have gone on into NCCL, and wait there.
            let memory = scratch(count * bytes).or_else(|error| Err(self.link()?.fail(error)))?;
            Ok::<_, Error>(Matrix::packed(memory, dtype, count, bytes / dtype.size()))
        };
        for (kind, (group, largest)) in collectives {
            // The largest comes first, so that the scratch grows only once.
            for bytes in sizes_up_to(largest.next_multiple_of(dtype.size())) {
                if self.connections.lock().covers(kind, group, bytes) {
                    continue;
                }
                let all = blocks(if kind == AllReduce { 1 } else { group.size }, bytes)?;
                let own = || all.slice_rows(group.index..group.index + 1);
                let (send, receive) = match kind {
                    AllGather => (own(), all),
                    ReduceScatter => (all, own()),
                    AllReduce => (all, all),
                };
                // SAFETY: both lie in the scratch, whose contents do not matter.
                unsafe { self.call_collective(NativeCollective { kind, group, send, receive }, stream)? };
            }
        }
        peers.retain(|p2p| !self.connections.lock().peers.contains(p2p));
        // A peer's one connection serves every size.
        let all = blocks(peers.len(), SMALLEST_CLASS_BYTES)?;
        let calls = peers.iter().enumerate().map(|(row, &p2p)| P2pCall(p2p, all.slice_rows(row..row + 1)));
        // SAFETY: each call has a row of the scratch, whose contents do not matter.
        unsafe { self.send_recv(calls, stream) }
    }

    pub(crate) fn is_in_call(&self) -> bool {
        self.is_in_call.load(Ordering::Relaxed)
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.comms.health()
    }

    /// It does not wait, because NCCL then waits for other work on the GPU and for graphs to be destroyed.
    pub(crate) fn abort(&self) {
        self.close(Closing::Abort);
    }

    fn close(&self, closing: Closing) {
        let mut pending = self.closing.lock();
        if self.is_closed.swap(true, Ordering::AcqRel) {
            return;
        }
        let submit = |helper: &Helper, close: fn(&CommHandles, Closing)| {
            let comms = self.comms.clone();
            helper.submit(move || {
                close(&comms, closing);
                Ok(())
            })
        };
        // Without a spare, nothing can free a helper that is stuck in NCCL's set-up, so nobody waits for it.
        let has_spare = self.comms.has_spare();
        if closing == Closing::Abort {
            pending.push(submit(&self.aborter, CommHandles::close_spare));
        }
        pending.push(submit(&self.helper, CommHandles::close_all));
        if !has_spare {
            pending.clear();
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        self.close(Closing::Destroy);
        let mut pending = self.closing.lock();
        let _ = poll_for(CLOSE_TIMEOUT, |_| {
            pending.retain(|job| matches!(job.has_ended(), Ok(false)));
            Ok(pending.is_empty())
        });
    }
}
