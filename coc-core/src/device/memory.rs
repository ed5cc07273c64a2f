//! Device memory that outlives the work which uses it.
//!
//! Freeing waits for the whole device, so a dropped block is kept as a spare. It can be used again at once,
//! since its next user waits for the earlier ones, and is freed only after their work has ended.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::handles::{OwnedStream, Timeline, clean_up};
use super::{Runtime, lock, poll_for};
use crate::{Allocation, Error, ErrorKind, Matrix, Result, Stream, StreamRole};

/// Spares beyond this are freed as soon as their work has ended.
const SPARE_BYTES: usize = 256 << 20;

/// How long the last owner waits for work before it leaks the memory instead.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(2);

/// What a backend shares with those that are split from it, and with its tensors.
pub(super) struct Pool<R: Runtime> {
    pub runtime: Arc<R>,
    /// For calls that are given none.
    pub stream: OwnedStream<R>,
    /// Of the zeroing of new tensors.
    pub zeroing: Arc<Timeline<R>>,
    /// Of the backends that share it, whose work is often on one stream.
    pub timelines: Mutex<Vec<Weak<Timeline<R>>>>,
    /// The oldest first.
    spares: Mutex<Vec<Spare<R>>>,
}

struct Spare<R: Runtime> {
    address: usize,
    bytes: usize,
    users: Users<R>,
}

/// The backends whose queued work may touch a block.
///
/// Readers can be in the middle of calls on several threads, so each is kept. A writer borrows the tensor
/// exclusively, so the end of every earlier call is on its timeline by then, and the writer replaces them all.
struct Users<R: Runtime> {
    writer: Option<Arc<Timeline<R>>>,
    /// Those that have read it since. Each has waited for the writer.
    readers: Vec<Arc<Timeline<R>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

impl<R: Runtime> Users<R> {
    /// `readers` says how many it can take before it allocates.
    fn with_room(readers: usize) -> Self {
        Self { writer: None, readers: Vec::with_capacity(readers) }
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Timeline<R>>> {
        self.writer.iter().chain(&self.readers)
    }

    fn are_stuck(&self) -> bool {
        self.all().any(|user| user.is_stuck())
    }
}

pub(super) struct Block<R: Runtime> {
    pool: Arc<Pool<R>>,
    address: usize,
    pub bytes: usize,
    users: Mutex<Users<R>>,
}

impl<R: Runtime> Pool<R> {
    pub fn new(runtime: Arc<R>) -> Result<Arc<Self>> {
        let stream = OwnedStream::new(&runtime, StreamRole::Main)?;
        let zeroing = Timeline::new(&runtime, stream.raw, false)?;
        Ok(Arc::new(Self { runtime, stream, zeroing, timelines: Mutex::default(), spares: Mutex::default() }))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block<R>>> {
        let bytes = bytes.max(1).checked_next_multiple_of(512).ok_or_else(|| too_large(bytes))?;
        let spare = {
            let mut spares = lock(&self.spares);
            spares.retain(|spare| !spare.users.are_stuck());
            let fits =
                |spare: &Spare<R>| spare.bytes.checked_sub(bytes).is_some_and(|waste| waste <= bytes / 4);
            spares.iter().rposition(fits).map(|index| spares.remove(index))
        };
        let Spare { address, bytes, users } = match spare {
            Some(spare) => spare,
            None => Spare {
                address: self.allocate_anew(bytes)?.expose_provenance(),
                bytes,
                users: Users::with_room(4),
            },
        };
        Ok(Arc::new(Block { pool: self.clone(), address, bytes, users: Mutex::new(users) }))
    }

    fn allocate_anew(&self, bytes: usize) -> Result<*mut u8> {
        self.trim_to_limit();
        self.runtime.allocate(bytes).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.drain();
            let context = || format!("allocating {bytes} bytes on {}", self.runtime.device());
            self.runtime.allocate(bytes).map_err(|error| error.context(context()))
        })
    }

    pub fn allocate_zeroed(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block<R>>> {
        let block = self.allocate(bytes)?;
        block.pass_to(&self.zeroing, Access::Write, self.stream.raw)?;
        // SAFETY: the block is this large, and is not freed before `zeroing` has ended.
        unsafe { self.runtime.zero(block.ptr(), bytes.max(1), self.stream.raw) }
            .and_then(|()| self.zeroing.extend(self.stream.raw))
            .inspect_err(|_| self.zeroing.mark_stuck())?;
        Ok(block)
    }

    /// Frees spares whose work has ended, until at most `keep` bytes are left.
    fn trim(&self, keep: usize) {
        let mut excess = {
            let spares = lock(&self.spares);
            spares.iter().map(|spare| spare.bytes).sum::<usize>().saturating_sub(keep)
        };
        if excess == 0 {
            return;
        }
        clean_up(&*self.runtime, || {
            let take = |spare: &mut Spare<R>| {
                let ended = |user: &Arc<Timeline<R>>| !user.is_stuck() && user.has_ended().unwrap_or(false);
                let take = excess > 0 && spare.users.all().all(ended);
                excess = excess.saturating_sub(if take { spare.bytes } else { 0 });
                take
            };
            let unused: Vec<_> = lock(&self.spares).extract_if(.., take).collect();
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
            Ok(lock(&self.spares).iter().all(|spare| spare.users.are_stuck()))
        });
    }
}

impl<R: Runtime> Drop for Pool<R> {
    fn drop(&mut self) {
        self.drain();
    }
}

impl<R: Runtime> Block<R> {
    /// How a call that writes `outputs` uses this block.
    pub fn access(&self, outputs: &[Matrix]) -> Access {
        let is_inside =
            |output: &Matrix| (self.address..self.address + self.bytes).contains(&output.ptr.addr());
        if outputs.iter().any(|output| !output.is_empty() && is_inside(output)) {
            Access::Write
        } else {
            Access::Read
        }
    }

    /// Adds `user`, and holds back its `stream` until the work that conflicts with `access` has ended.
    pub fn pass_to(&self, user: &Arc<Timeline<R>>, access: Access, stream: Stream) -> Result<()> {
        let users = &mut *lock(&self.users);
        let is_known = users.all().any(|known| Arc::ptr_eq(known, user));
        // A write waits for the writer again, which may have gone on to read.
        let writer = users.writer.iter().filter(|_| access == Access::Write || !is_known);
        let readers = users.readers.iter().filter(|_| access == Access::Write);
        for earlier in writer.chain(readers).filter(|earlier| !Arc::ptr_eq(earlier, user)) {
            if earlier.is_stuck() {
                return Err(Error::invalid(
                    "a tensor is still held by the work of a context that has failed",
                ));
            }
            earlier.hold_back(stream)?;
        }
        if access == Access::Write {
            users.readers.clear();
            users.writer = Some(user.clone());
        } else if !is_known {
            users.readers.retain(|reader| !reader.is_retired());
            users.readers.push(user.clone());
        }
        Ok(())
    }
}

impl<R: Runtime> Allocation for Block<R> {
    fn ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

impl<R: Runtime> Drop for Block<R> {
    fn drop(&mut self) {
        let users = std::mem::replace(&mut *lock(&self.users), Users::with_room(0));
        if users.are_stuck() {
            return tracing::debug!("leaking {} bytes that stuck work may touch", self.bytes);
        }
        lock(&self.pool.spares).push(Spare { address: self.address, bytes: self.bytes, users });
        self.pool.trim_to_limit();
    }
}

fn too_large(bytes: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes"))
}
