//! Device memory that outlives the work which uses it.
//!
//! Freeing waits for the whole device, so a dropped block is kept as a spare. It can be used again at once,
//! since its next user waits for the earlier ones, and is freed only after their work has ended.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::handles::{CompletionEvent, OwnedStream, clean_up};
use super::runtime::Runtime;
use crate::wait::poll_for;
use crate::{Access, Allocation, Error, ErrorKind, Matrix, Result, Stream, StreamRole};

/// Spares beyond this are freed as soon as their work has ended.
const SPARE_BYTES: usize = 256 << 20;

/// How long the last owner waits for work before it leaks the memory instead.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(2);

/// What a backend shares with those that are split from it, and with its tensors.
pub(super) struct MemoryPool<R: Runtime> {
    pub runtime: Arc<R>,
    /// The stream of calls that are given none.
    pub stream: OwnedStream<R>,
    /// The event behind the zeroing of new tensors.
    pub zeroing: Arc<CompletionEvent<R>>,
    /// The events of the backends that share the pool. Their work is often on one stream.
    pub completions: Mutex<Vec<Weak<CompletionEvent<R>>>>,
    /// The oldest first.
    spares: Mutex<Vec<Spare<R>>>,
    tensor_bytes: Arc<AtomicUsize>,
}

struct Spare<R: Runtime> {
    address: usize,
    bytes: usize,
    users: Users<R>,
}

/// The backends whose queued work may touch a block.
///
/// Readers can be in the middle of calls on several threads, so each is kept. A writer borrows the tensor
/// exclusively, so every earlier call has recorded its completion event by then, and the writer replaces them all.
struct Users<R: Runtime> {
    writer: Option<Arc<CompletionEvent<R>>>,
    /// Those that have read it since. Each has waited for the writer.
    readers: Vec<Arc<CompletionEvent<R>>>,
}

impl<R: Runtime> Users<R> {
    /// Room for `readers` is made now, so that a warm call does not allocate.
    fn with_room(readers: usize) -> Self {
        Self { writer: None, readers: Vec::with_capacity(readers) }
    }

    fn all(&self) -> impl Iterator<Item = &Arc<CompletionEvent<R>>> {
        self.writer.iter().chain(&self.readers)
    }

    fn are_stuck(&self) -> bool {
        self.all().any(|user| user.is_stuck())
    }

    fn have_ended(&self) -> bool {
        self.all().all(|user| !user.is_stuck() && user.has_ended().unwrap_or(false))
    }
}

pub(super) struct MemoryBlock<R: Runtime> {
    pool: Arc<MemoryPool<R>>,
    address: usize,
    pub bytes: usize,
    /// The total that counts its bytes.
    account: Arc<AtomicUsize>,
    users: Mutex<Users<R>>,
}

impl<R: Runtime> MemoryPool<R> {
    pub fn new(runtime: Arc<R>) -> Result<Arc<Self>> {
        let stream = OwnedStream::new(&runtime, StreamRole::Main)?;
        let zeroing = CompletionEvent::new(&runtime, stream.raw, false)?;
        Ok(Arc::new(Self {
            runtime,
            stream,
            zeroing,
            completions: Mutex::default(),
            spares: Mutex::default(),
            tensor_bytes: Arc::default(),
        }))
    }

    pub fn add_backend(&self, completion: &Arc<CompletionEvent<R>>) {
        let mut completions = self.completions.lock();
        completions.retain(|known| known.strong_count() > 0);
        completions.push(Arc::downgrade(completion));
    }

    pub fn tensor_and_spare_bytes(&self) -> (usize, usize) {
        (self.tensor_bytes.load(Ordering::Relaxed), self.spare_bytes())
    }

    fn spare_bytes(&self) -> usize {
        self.spares.lock().iter().map(|spare| spare.bytes).sum()
    }

    /// A block whose bytes count in `account` while it lives.
    pub fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        account: &Arc<AtomicUsize>,
    ) -> Result<Arc<MemoryBlock<R>>> {
        let too_large = || Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes"));
        let bytes = bytes.max(1).checked_next_multiple_of(512).ok_or_else(too_large)?;
        let Spare { address, bytes, users } = match self.take_spare(bytes) {
            Some(spare) => spare,
            None => Spare { address: self.allocate_anew(bytes)?, bytes, users: Users::with_room(4) },
        };
        account.fetch_add(bytes, Ordering::Relaxed);
        Ok(Arc::new(MemoryBlock {
            pool: self.clone(),
            address,
            bytes,
            account: account.clone(),
            users: Mutex::new(users),
        }))
    }

    /// The newest spare that holds `bytes` and wastes at most a quarter as much.
    fn take_spare(&self, bytes: usize) -> Option<Spare<R>> {
        let mut spares = self.spares.lock();
        spares.retain(|spare| !spare.users.are_stuck());
        let fits = |spare: &Spare<R>| spare.bytes.checked_sub(bytes).is_some_and(|waste| waste <= bytes / 4);
        let index =
            spares.iter_mut().rposition(|spare| fits(spare) && self.forget_borrowers(&mut spare.users))?;
        Some(spares.remove(index))
    }

    /// Forgets the users that belong to other pools, unless one's work may still run. If that work is aborted,
    /// whoever waits for it fails too, and a spare's next owner needs none of its results.
    fn forget_borrowers(&self, users: &mut Users<R>) -> bool {
        let is_borrower = |user: &Arc<CompletionEvent<R>>| {
            let is_same = |own: &Weak<CompletionEvent<R>>| own.as_ptr() == Arc::as_ptr(user);
            !Arc::ptr_eq(user, &self.zeroing) && !self.completions.lock().iter().any(is_same)
        };
        let have_ended =
            users.all().filter(|user| is_borrower(user)).all(|user| user.has_ended().unwrap_or(false));
        if have_ended {
            users.writer.take_if(|writer| is_borrower(writer));
            users.readers.retain(|reader| !is_borrower(reader));
        }
        have_ended
    }

    /// Returns the address. If the device is full, it frees the spares and tries once more.
    fn allocate_anew(&self, bytes: usize) -> Result<usize> {
        self.trim_to_limit();
        let mut memory = self.runtime.allocate(bytes);
        if memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            self.drain();
            let context = format!("allocating {bytes} bytes on {}", self.runtime.device());
            memory = self.runtime.allocate(bytes).map_err(|error| error.context(context));
        }
        Ok(memory?.expose_provenance())
    }

    pub fn allocate_zeroed(self: &Arc<Self>, bytes: usize) -> Result<Arc<MemoryBlock<R>>> {
        let block = self.allocate(bytes, &self.tensor_bytes)?;
        block.record_use(&self.zeroing, Access::Write, self.stream.raw)?;
        // SAFETY: the block is this large, and is not freed before `zeroing` has ended.
        unsafe { self.runtime.zero(block.ptr(), bytes.max(1), self.stream.raw) }
            .and_then(|()| self.zeroing.record(self.stream.raw))
            .inspect_err(|_| self.zeroing.mark_stuck())?;
        Ok(block)
    }

    /// Frees spares whose work has ended, until at most `keep` bytes are left.
    pub fn trim(&self, keep: usize) {
        let mut excess = self.spare_bytes().saturating_sub(keep);
        if excess == 0 {
            return;
        }
        let take = |spare: &mut Spare<R>| {
            let take = excess > 0 && spare.users.have_ended();
            excess = excess.saturating_sub(if take { spare.bytes } else { 0 });
            take
        };
        clean_up(&*self.runtime, || {
            let unused: Vec<_> = self.spares.lock().extract_if(.., take).collect();
            let pointer = |spare: &Spare<R>| std::ptr::with_exposed_provenance_mut(spare.address);
            // SAFETY: nothing owns them, and their work has ended.
            unused.iter().try_for_each(|spare| unsafe { self.runtime.free(pointer(spare)) })
        });
    }

    pub fn trim_to_limit(&self) {
        self.trim(SPARE_BYTES);
    }

    /// Frees all spares, waiting a little for their work.
    fn drain(&self) {
        let _ = poll_for(DRAIN_LIMIT, |_| {
            self.trim(0);
            Ok(self.spares.lock().iter().all(|spare| spare.users.are_stuck()))
        });
    }
}

impl<R: Runtime> Drop for MemoryPool<R> {
    fn drop(&mut self) {
        self.drain();
    }
}

impl<R: Runtime> MemoryBlock<R> {
    /// How a call that writes `outputs` uses this block.
    pub fn access(&self, outputs: &[Matrix]) -> Access {
        let addresses = self.address..self.address + self.bytes;
        let is_inside = |output: &Matrix| !output.is_empty() && addresses.contains(&output.ptr.addr());
        if outputs.iter().any(is_inside) { Access::Write } else { Access::Read }
    }

    /// Adds `user`, and makes its `stream` wait for the work that conflicts with `access`.
    pub fn record_use(&self, user: &Arc<CompletionEvent<R>>, access: Access, stream: Stream) -> Result<()> {
        let users = &mut *self.users.lock();
        let (is_known, writes) = (users.all().any(|known| Arc::ptr_eq(known, user)), access != Access::Read);
        // A known user has waited for the writer already. A write waits again, since the writer may have read since.
        let writer = users.writer.iter().filter(|_| writes || !is_known);
        let readers = users.readers.iter().filter(|_| writes);
        for earlier in writer.chain(readers).filter(|earlier| !Arc::ptr_eq(earlier, user)) {
            if earlier.is_stuck() {
                return Err(Error::invalid(
                    "a tensor is still held by the work of a context that has failed",
                ));
            }
            earlier.stream_wait(stream)?;
        }
        if writes {
            users.readers.clear();
            users.writer = Some(user.clone());
        } else if !is_known {
            users.readers.retain(|reader| !reader.is_retired());
            users.readers.push(user.clone());
        }
        Ok(())
    }
}

// SAFETY: the runtime aligns memory to 256, and the pool frees or reuses it only after the block is dropped.
unsafe impl<R: Runtime> Allocation for MemoryBlock<R> {
    fn ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<R: Runtime> Drop for MemoryBlock<R> {
    fn drop(&mut self) {
        self.account.fetch_sub(self.bytes, Ordering::Relaxed);
        let users = std::mem::replace(&mut *self.users.lock(), Users::with_room(0));
        if users.are_stuck() {
            return tracing::debug!("leaking {} bytes that stuck work may touch", self.bytes);
        }
        self.pool.spares.lock().push(Spare { address: self.address, bytes: self.bytes, users });
        self.pool.trim_to_limit();
    }
}
