//! One rank's NCCL communicators: the domain's, and those of its grids.
//!
//! None of them blocks, so every call is followed by polling with a deadline.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use coc_core::queue::{Runtime, lock, poll, poll_for};
use coc_core::schedule::Buffers;
use coc_core::{Collective, DType, Error, ErrorKind, Group, Link, Matrix, Result, Stream};

use crate::api::nccl::{Comm, Config, IN_PROGRESS, SUM, UniqueId, data_type};
use crate::api::{Nccl, call};
use crate::gpu::{Gpu, raw_stream};

/// How long an abort lets another thread's call finish. A longer one is stuck, and only the abort can free it.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);
/// How long a drop waits for NCCL, which holds on to a communicator for as long as a graph uses it.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// NCCL connects each of its algorithms on first use, and picks them by size.
const WARM_UP_BYTES: [usize; 5] = [1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20];

#[derive(Clone, Copy)]
struct Communicator {
    group: Group,
    raw: Comm,
    /// How many of `WARM_UP_BYTES` it has carried.
    warm_sizes: usize,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Communicator {}

pub(crate) struct Communicators {
    nccl: Arc<Nccl>,
    gpu: Arc<Gpu>,
    link: Arc<dyn Link>,
    /// Held for each call of NCCL, and never while waiting.
    turn: Mutex<()>,
    /// `None` after an abort.
    live: Mutex<Option<Vec<Communicator>>>,
    closers: Mutex<Vec<JoinHandle<()>>>,
}

impl Communicators {
    /// Collective.
    pub(crate) fn join(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        let mut id = UniqueId([0; 128]);
        if link.rank() == 0 {
            // SAFETY: it writes one id.
            unsafe { call!(nccl, ncclGetUniqueId(&mut id)) }.inspect_err(|error| link.close(error))?;
        }
        let first = link.all_gather(&id.0)?.swap_remove(0);
        let id = UniqueId(first.try_into().map_err(|_| Error::setup("rank 0 sent no NCCL id"))?);
        let this = Self {
            nccl: nccl.clone(),
            gpu: gpu.clone(),
            link: link.clone(),
            turn: Mutex::default(),
            live: Mutex::new(Some(Vec::new())),
            closers: Mutex::default(),
        };
        let (rank, size) = (link.rank() as c_int, link.size() as c_int);
        let made = this.make(this.world(), |made, config| {
            // SAFETY: `make` keeps both alive.
            unsafe { call!(nccl, ncclCommInitRankConfig(made, size, id, rank, config)) }
        });
        made.inspect_err(|error| {
            link.close(error);
            this.abort();
        })?;
        Ok(this)
    }

    /// Collective over the whole domain.
    pub(crate) fn connect(&self, group: Group) -> Result<()> {
        let (color, key) = (group.first as c_int, group.index as c_int);
        self.make(group, |made, config| {
            // SAFETY: `make` keeps both alive.
            self.issue(self.world(), |world| unsafe {
                call!(self.nccl, ncclCommSplit(world, color, key, made, config))
            })
        })
    }

    fn world(&self) -> Group {
        Group::world(self.link.rank(), self.link.size())
    }

    /// Adds the communicator that `create` has written by the time that it returns.
    fn make(&self, group: Group, create: impl FnOnce(*mut Comm, *mut Config) -> Result<()>) -> Result<()> {
        // Leaked on failure, since a thread of NCCL's may still write the handle.
        let arguments = Box::into_raw(Box::new((AtomicPtr::new(ptr::null_mut()), Config::non_blocking())));
        // SAFETY: the box is live.
        let (made, config) = unsafe { (&(*arguments).0, &raw mut (*arguments).1) };
        create(made.as_ptr(), config)?;
        let communicator = Communicator { group, raw: made.load(Ordering::Acquire), warm_sizes: 0 };
        if communicator.raw.is_null() {
            return Err(Error::backend("NCCL gave no communicator"));
        }
        match &mut *lock(&self.live) {
            Some(live) => live.push(communicator),
            None => self.close(communicator, Duration::ZERO),
        }
        self.settle(group)?;
        // SAFETY: NCCL has finished with it.
        drop(unsafe { Box::from_raw(arguments) });
        Ok(())
    }

    fn with<T>(&self, group: Group, work: impl FnOnce(Comm) -> Result<T>) -> Result<T> {
        let _turn = lock(&self.turn);
        let found = lock(&self.live).iter().flatten().find(|live| live.group == group).map(|live| live.raw);
        let closed = || Error::new(ErrorKind::Aborted, "NCCL's communicator was aborted");
        work(found.ok_or_else(|| self.link.known_failure().unwrap_or_else(closed))?)
    }

    /// Waits until the communicator's last call has put its work on the stream.
    fn settle(&self, group: Group) -> Result<()> {
        // SAFETY: `with` gives a live communicator.
        poll(&*self.link, || self.with(group, |comm| unsafe { is_idle(&self.nccl, comm) }))
    }

    fn issue(&self, group: Group, call: impl FnOnce(Comm) -> Result<()>) -> Result<()> {
        self.with(group, call).and_then(|()| self.settle(group))
    }

    /// # Safety
    ///
    /// The regions and the stream must be valid until the work has ended; so too for the four below.
    pub(crate) unsafe fn run(
        &self,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let at = |region| buffers.resolve(region);
        // SAFETY: the caller's promise.
        unsafe {
            match *collective {
                Collective::AllReduce { group, send, receive } => {
                    self.all_reduce(group, at(send), at(receive), stream)
                }
                Collective::AllGather { group, send, receive } => {
                    self.all_gather(group, at(send), at(receive), stream)
                }
                Collective::ReduceScatter { group, send, receive } => {
                    self.reduce_scatter(group, at(send), at(receive), stream)
                }
                Collective::Exchange { ref sends, ref receives } => {
                    let [sends, receives] = [sends, receives]
                        .map(|messages| messages.iter().map(|message| (message.peer, at(message.region))));
                    self.exchange(sends, receives, stream)
                }
            }
        }
    }

    unsafe fn all_reduce(&self, group: Group, send: Matrix, receive: Matrix, stream: Stream) -> Result<()> {
        let ((from, count, dtype), to, stream) = (elements(send), receive.ptr.cast(), raw_stream(stream));
        // SAFETY: the caller's promise.
        self.issue(group, |comm| unsafe {
            call!(self.nccl, ncclAllReduce(from, to, count, dtype, SUM, comm, stream))
        })
    }

    unsafe fn all_gather(&self, group: Group, send: Matrix, receive: Matrix, stream: Stream) -> Result<()> {
        let ((from, count, dtype), to, stream) = (elements(send), receive.ptr.cast(), raw_stream(stream));
        // SAFETY: the caller's promise.
        self.issue(group, |comm| unsafe {
            call!(self.nccl, ncclAllGather(from, to, count, dtype, comm, stream))
        })
    }

    unsafe fn reduce_scatter(
        &self,
        group: Group,
        send: Matrix,
        receive: Matrix,
        stream: Stream,
    ) -> Result<()> {
        let (from, (to, count, dtype), stream) = (send.ptr.cast(), elements(receive), raw_stream(stream));
        // SAFETY: the caller's promise.
        self.issue(group, |comm| unsafe {
            call!(self.nccl, ncclReduceScatter(from, to, count, dtype, SUM, comm, stream))
        })
    }

    unsafe fn exchange(
        &self,
        sends: impl Iterator<Item = (usize, Matrix)>,
        receives: impl Iterator<Item = (usize, Matrix)>,
        stream: Stream,
    ) -> Result<()> {
        let (nccl, stream) = (&self.nccl, raw_stream(stream));
        let mut messages = sends.map(|send| (true, send)).chain(receives.map(|receive| (false, receive)));
        // SAFETY: the caller's promise.
        self.issue(self.world(), |comm| unsafe {
            call!(nccl, ncclGroupStart())?;
            let added = messages.try_for_each(|(is_sent, (peer, matrix))| {
                let (at, count, dtype) = elements(matrix);
                match is_sent {
                    true => call!(nccl, ncclSend(at, count, dtype, peer as c_int, comm, stream)),
                    false => call!(nccl, ncclRecv(at, count, dtype, peer as c_int, comm, stream)),
                }
            });
            // A group that is left open would swallow this thread's later calls, the engine's too.
            added.and(call!(nccl, ncclGroupEnd()))
        })
    }

    /// Collective: makes the connections that messages of up to `bytes` on `group` need, once.
    ///
    /// # Safety
    ///
    /// `scratch` must give device memory of the size asked for, valid like the stream until the work has ended.
    pub(crate) unsafe fn warm_up(
        &self,
        group: Group,
        bytes: usize,
        mut scratch: impl FnMut(usize) -> Result<*mut u8>,
        stream: Stream,
    ) -> Result<()> {
        let wanted = WARM_UP_BYTES.iter().filter(|&&size| size < bytes).count().max(1);
        let done = match lock(&self.live).iter_mut().flatten().find(|live| live.group == group) {
            Some(live) if live.warm_sizes < wanted => std::mem::replace(&mut live.warm_sizes, wanted),
            _ => return Ok(()),
        };
        let cols = |bytes: usize| (bytes / 4).div_ceil(group.size);
        let memory = scratch(4 * group.size * cols(WARM_UP_BYTES[wanted - 1]))?;
        for &bytes in &WARM_UP_BYTES[done..wanted] {
            let all = Matrix::packed(memory, DType::F32, group.size, cols(bytes));
            let block = |index: usize| all.slice_rows(index..index + 1);
            // SAFETY: all of it lies in the scratch, whose contents do not matter.
            unsafe {
                self.all_reduce(group, all, all, stream)?;
                self.reduce_scatter(group, all, block(group.index), stream)?;
                self.all_gather(group, block(group.index), all, stream)?;
                let sends = group.others().map(|index| (group.member(index), block(group.index)));
                self.exchange(
                    sends,
                    group.others().map(|index| (group.member(index), block(index))),
                    stream,
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn health(&self) -> Result<()> {
        // A thread that is inside NCCL polls for itself.
        let Ok(_turn) = self.turn.try_lock() else { return Ok(()) };
        // SAFETY: the communicators are live.
        lock(&self.live)
            .iter()
            .flatten()
            .try_for_each(|live| unsafe { is_idle(&self.nccl, live.raw) }.map(drop))
    }

    pub(crate) fn abort(&self) {
        let Some(live) = lock(&self.live).take() else { return };
        let _ = poll_for(ABORT_PATIENCE, |_| Ok(self.turn.try_lock().is_ok()));
        for communicator in live {
            self.close(communicator, Duration::ZERO);
        }
    }

    /// Lets a communicator finish for up to `patience`, and otherwise aborts it. That gets a thread of its own,
    /// because NCCL then waits for the work of all other communicators, and for graphs to be destroyed.
    fn close(&self, communicator: Communicator, patience: Duration) {
        let (nccl, gpu) = (self.nccl.clone(), self.gpu.clone());
        let close = move || {
            let comm = { communicator }.raw;
            // SAFETY: the communicator is live, and no longer known to any other thread.
            let closed = gpu.with_current(|| unsafe {
                let finish = || {
                    call!(nccl, ncclCommFinalize(comm))?;
                    poll_for(patience, |_| is_idle(&nccl, comm))
                };
                match !patience.is_zero() && finish().unwrap_or(false) {
                    true => call!(nccl, ncclCommDestroy(comm)),
                    false => call!(nccl, ncclCommAbort(comm)),
                }
            });
            closed.unwrap_or_else(|error| tracing::warn!("closing a communicator: {error}"));
        };
        match thread::Builder::new().name("coc-nccl-close".into()).spawn(close.clone()) {
            Ok(closer) => lock(&self.closers).push(closer),
            Err(_) => close(),
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        for communicator in lock(&self.live).take().into_iter().flatten() {
            self.close(communicator, self.link.timeout());
        }
        let _ = poll_for(CLOSE_PATIENCE, |_| Ok(lock(&self.closers).iter().all(JoinHandle::is_finished)));
    }
}

fn elements(matrix: Matrix) -> (*mut std::ffi::c_void, usize, c_int) {
    (matrix.ptr.cast(), matrix.rows * matrix.cols, data_type(matrix.dtype))
}

/// Whether no call is in progress. A fault of the communicator is an error.
///
/// # Safety
///
/// `comm` is live.
unsafe fn is_idle(nccl: &Nccl, comm: Comm) -> Result<bool> {
    let mut state = 0;
    // SAFETY: the caller's promise.
    unsafe { call!(nccl, ncclCommGetAsyncError(comm, &mut state))? };
    nccl.check("NCCL", state).map(|()| state != IN_PROGRESS)
}
