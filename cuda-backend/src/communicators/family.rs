//! A communicator of the whole domain and those that are split from it, which share one abort flag and their buffers.
//!
//! They are blocking ones, since a non-blocking one starts a thread for each call and crashes older releases.
//! A call that may wait for peers on the host runs on a helper thread, while the caller waits with a deadline.
//! All others run on the caller's thread, which an abort can free.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use coc_core::wait::{Deadline, poll, poll_for};
use coc_core::{Error, ErrorKind, Group, Link, Matrix, NativeCollective, Result, Stream, all_gather};
use parking_lot::Mutex;

use super::calls::{GroupedCall, enqueue_collective, enqueue_group};
use super::connections::Connections;
use super::handles::{Closing, CommHandles, CommId, aborted};
use super::helper::{Helper, HelperJob};
use crate::api::nccl::UniqueId;
use crate::api::{Nccl, call};
use crate::gpu::Gpu;

/// How often ranks tell each other how a step of an optional set-up is going.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

/// How long we wait for NCCL to let go after an abort, or at a drop. It keeps a communicator for as long as a
/// graph uses it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Family {
    comms: Arc<CommHandles>,
    /// Weak, since communicators with stuck work are leaked, and the link must not go with them.
    link: Weak<dyn Link>,
    helper: Helper,
    /// A second thread, since the first may be what an abort must free.
    aborter: Helper,
    pub(super) connections: Mutex<Connections>,
    /// Their memory, which can be read while a call holds the lock.
    connection_bytes: AtomicUsize,
    /// Whether the caller's own thread is inside NCCL.
    is_in_call: AtomicBool,
    is_closed: AtomicBool,
    closing: Mutex<Vec<HelperJob>>,
}

impl Family {
    /// It has no communicator yet.
    pub(super) fn new(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        Ok(Self {
            comms: Arc::new(CommHandles::new(nccl, Group::world(link.rank(), link.size()))),
            link: Arc::downgrade(link),
            helper: Helper::start(gpu)?,
            aborter: Helper::start(gpu)?,
            connections: Mutex::new(Connections::new(gpu.props.architecture)),
            connection_bytes: 0.into(),
            is_in_call: false.into(),
            is_closed: false.into(),
            closing: Mutex::default(),
        })
    }

    /// Collective: the id of a new communicator.
    pub(super) fn share_id(&self) -> Result<UniqueId> {
        let (link, mut id) = (self.link()?, UniqueId([0; 128]));
        if link.rank() == 0 {
            // SAFETY: it writes one id.
            unsafe { call!(self.nccl(), ncclGetUniqueId(&mut id)) }.inspect_err(|error| link.close(error))?;
        }
        let first = link.all_gather(&id.0)?.swap_remove(0);
        first.try_into().map(UniqueId).map_err(|_| Error::setup("rank 0 sent no NCCL id"))
    }

    pub(super) fn nccl(&self) -> &Arc<Nccl> {
        &self.comms.nccl
    }

    pub(super) fn world(&self) -> Group {
        self.comms.world
    }

    /// Null unless a window was allocated.
    pub(super) fn window_memory(&self) -> *mut u8 {
        self.comms.window_memory()
    }

    pub(super) fn link(&self) -> Result<Arc<dyn Link>> {
        self.link.upgrade().ok_or_else(aborted)
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match self.is_closed.load(Ordering::Acquire) {
            true => Err(self.link()?.known_failure().unwrap_or_else(aborted)),
            false => Ok(()),
        }
    }

    /// Makes a call that may wait for peers. A failure closes the domain.
    pub(super) fn on_helper(
        &self,
        call: impl FnOnce(&CommHandles) -> Result<()> + Send + 'static,
    ) -> Result<()> {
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

    /// Collective: as `on_helper`, but a failure on any rank is the inner error on all, and leaves the domain open.
    /// Other ranks may then be left inside NCCL, so the family must be aborted.
    pub(super) fn try_on_all_ranks(
        &self,
        call: impl FnOnce(&CommHandles) -> Result<()> + Send + 'static,
    ) -> Result<Result<()>> {
        let (link, comms) = (self.link()?, self.comms.clone());
        let (pending, mut deadline, mut own) =
            (self.helper.submit(move || call(&comms)), Deadline::new(link.timeout()), None);
        loop {
            own = own.or_else(|| match poll_for(REPORT_INTERVAL, |_| pending.has_ended()) {
                Ok(false) => deadline
                    .has_passed(0)
                    .then(|| Err(Error::new(ErrorKind::Timeout, "NCCL's set-up did not end"))),
                ended => Some(ended.map(drop)),
            });
            let all = all_gather(&*link, &own)?;
            let failure = |(rank, report): (usize, &Option<Result<()>>)| {
                Some(report.clone()?.err()?.context(format_args!("on rank {rank}")))
            };
            if let Some(error) = all.iter().enumerate().find_map(failure) {
                return Ok(Err(error));
            } else if all.iter().all(Option::is_some) {
                return Ok(Ok(()));
            }
        }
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
    /// The matrices and the stream must be valid until the work has ended, here and in the method below.
    pub(super) unsafe fn collective(
        &self,
        call: NativeCollective<Matrix>,
        is_bounded: bool,
        stream: Stream,
    ) -> Result<()> {
        let (mut connections, bytes) = (self.connections.lock(), call.block().bytes());
        // The communicator that first uses NVSwitch sizes the shared buffers for its own channels alone. So a bounded
        // one gets only what the other has run before.
        let unbounded = CommId { group: call.group, is_bounded: false };
        let id =
            CommId { is_bounded: is_bounded && connections.covers(call.kind, unbounded, bytes), ..unbounded };
        // SAFETY: the caller keeps the matrices and the stream valid until the work has ended.
        let enqueue = move |comms: &CommHandles| unsafe { enqueue_collective(comms, id, call, stream) };
        if connections.covers(call.kind, id, bytes) {
            return self.on_this_thread(enqueue);
        }
        self.on_helper(enqueue)?;
        connections.add(call.kind, id, bytes);
        self.connection_bytes.store(connections.bytes(self.world()), Ordering::Relaxed);
        Ok(())
    }

    pub(super) unsafe fn grouped(
        &self,
        calls: impl Iterator<Item = GroupedCall> + Clone,
        is_bounded: bool,
        stream: Stream,
    ) -> Result<()> {
        let (mut connections, id) = (self.connections.lock(), CommId { group: self.world(), is_bounded });
        let needed = calls.clone().map(|call| (call.transfer, is_bounded));
        if needed.clone().next().is_none() {
            return self.check_open();
        } else if needed.clone().all(|transfer| connections.transfers.contains(&transfer)) {
            // SAFETY: the caller keeps the matrices and the stream valid until the work has ended.
            return self.on_this_thread(|comms| unsafe { enqueue_group(comms, id, calls, stream) });
        }
        let calls = Vec::from_iter(calls);
        // SAFETY: the matrices and the stream are valid, and `on_helper` waits for the call or closes the domain.
        self.on_helper(move |comms| unsafe { enqueue_group(comms, id, calls.into_iter(), stream) })?;
        connections.transfers.extend(needed);
        self.connection_bytes.store(connections.bytes(self.world()), Ordering::Relaxed);
        Ok(())
    }

    /// An estimate of the device memory that NCCL has taken for connections.
    pub(super) fn connection_bytes(&self) -> usize {
        self.connection_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.is_in_call.load(Ordering::Relaxed)
    }

    pub(super) fn health(&self) -> Result<()> {
        self.comms.health()
    }

    pub(super) fn abort(&self) {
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

impl Drop for Family {
    fn drop(&mut self) {
        self.close(Closing::Destroy);
        let mut pending = self.closing.lock();
        // An abort leaves the window, which queued GEMMs may still write. By now they have ended.
        if !self.window_memory().is_null() {
            let comms = self.comms.clone();
            let freeing = self.helper.submit(move || comms.free_window());
            if !pending.is_empty() {
                pending.push(freeing);
            }
        }
        let _ = poll_for(CLOSE_TIMEOUT, |_| {
            pending.retain(|job| matches!(job.has_ended(), Ok(false)));
            Ok(pending.is_empty())
        });
    }
}
