//! The memory that the ranks of a domain share: a header, a seat and a ring for each rank, and the stages.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use coc_core::{Error, ErrorKind, Result};

use super::rounds::{Flag, STAGES, stage_of};
use super::signatures::{Counts, Entry, Ring};
#[cfg(target_os = "linux")]
use crate::rendezvous::socket::Mapping;

const PAGE: usize = 4096;
const MESSAGE_BYTES: usize = 1536;

/// Every field is an atomic that starts as zero, so any bytes are a valid value.
#[repr(C, align(128))]
struct Header {
    /// One more than the first rank to close the domain.
    closed_by: AtomicU32,
}

/// One rank's state, which only that rank writes.
#[repr(C)]
pub struct RankState {
    pub flag: Flag,
    /// The collective calls that it has entered.
    pub calls: AtomicU64,
    /// The op of the last one.
    pub op: AtomicU32,
    /// Not zero once it has left in good order.
    pub left: AtomicU32,
    /// It grows when its device ends work that peers wait for.
    pub progress: AtomicU64,
    posts: Counts,
    cause_kind: AtomicU32,
    /// One more than the rank at fault.
    cause_rank: AtomicU32,
    cause_len: AtomicU32,
    cause: [AtomicU8; MESSAGE_BYTES],
}

/// What the threads of a domain have instead of a mapping and futexes.
pub struct ThreadSegment {
    /// The segment starts at its first page boundary. Pages are only taken once they are touched.
    memory: Box<[AtomicU8]>,
    lock: Mutex<()>,
    published: Condvar,
    /// The rooms of a split that is under way, by their first member.
    pub children: Mutex<HashMap<usize, Arc<ThreadSegment>>>,
}

pub enum Backing {
    Threads(Arc<ThreadSegment>),
    #[cfg(target_os = "linux")]
    Processes(Mapping),
}

pub struct Segment {
    pub home: Backing,
    size: usize,
}

/// The bytes that a rank has in each stage. Large domains get less, to bound the total.
pub fn slot_bytes(size: usize) -> usize {
    (4 << 20).min((64 << 20) / size.next_power_of_two())
}

/// How many calls a rank can be ahead of another: 8192 up to 16 ranks, which no device's queue holds.
fn ring_entries(size: usize) -> usize {
    slot_bytes(size) / 512
}

fn ring_offset(size: usize, rank: usize) -> usize {
    size_of::<Header>() + size * size_of::<RankState>() + rank * ring_entries(size) * size_of::<Entry>()
}

fn stages_offset(size: usize) -> usize {
    ring_offset(size, size).next_multiple_of(PAGE)
}

/// The length of the segment for `size` ranks.
pub fn segment_bytes(size: usize) -> usize {
    stages_offset(size) + STAGES * size * slot_bytes(size)
}

impl ThreadSegment {
    pub fn new(size: usize) -> Result<Arc<Self>> {
        let bytes = segment_bytes(size);
        let memory = bytemuck::try_zeroed_slice_box(bytes + PAGE).map_err(|()| {
            Error::new(ErrorKind::OutOfMemory, format!("{bytes} bytes of memory could not be allocated"))
        })?;
        Ok(Arc::new(Self {
            memory,
            lock: Mutex::default(),
            published: Condvar::new(),
            children: Mutex::default(),
        }))
    }
}

impl Segment {
    /// `home` must have been made for `size` ranks.
    pub fn new(home: Backing, size: usize) -> Self {
        Self { home, size }
    }

    fn base(&self) -> *mut u8 {
        match &self.home {
            Backing::Threads(room) => room
                .memory
                .as_ptr()
                .cast_mut()
                .cast::<u8>()
                .map_addr(|address| address.next_multiple_of(PAGE)),
            #[cfg(target_os = "linux")]
            Backing::Processes(mapping) => mapping.ptr(),
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: the segment starts with the header, is aligned for it and lives as long as `self`.
        unsafe { &*self.base().cast() }
    }

    pub fn seats(&self) -> &[RankState] {
        // SAFETY: the seats follow the header, aligned; they hold only atomics.
        unsafe { std::slice::from_raw_parts(self.base().add(size_of::<Header>()).cast(), self.size) }
    }

    pub fn ring(&self, rank: usize) -> Ring<'_> {
        let counts = &self.seats()[rank].posts;
        let first = self.base().wrapping_add(ring_offset(self.size, rank)).cast();
        // SAFETY: `rank` has a seat, so its ring lies between the seats and the stages; it holds only atomics.
        Ring { counts, entries: unsafe { std::slice::from_raw_parts(first, ring_entries(self.size)) } }
    }

    /// The first of the `size` adjacent slots that `round` uses.
    pub fn stage(&self, round: u32) -> *mut u8 {
        self.base()
            .wrapping_add(stages_offset(self.size) + stage_of(round) * self.size * slot_bytes(self.size))
    }

    /// Sleeps until `word` may differ from `seen`, at most for `limit`.
    pub fn sleep(&self, word: &AtomicU32, seen: u32, limit: Duration) {
        match &self.home {
            Backing::Threads(room) => {
                let guard = room.lock.lock().unwrap_or_else(PoisonError::into_inner);
                if word.load(Ordering::Relaxed) == seen {
                    drop(room.published.wait_timeout(guard, limit));
                }
            }
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                use rustix::thread::futex;
                // Whatever ends the wait, the caller looks again.
                let _ = futex::wait(word, futex::Flags::empty(), seen, limit.try_into().ok().as_ref());
            }
        }
    }

    /// Wakes those who sleep on `word`.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn wake(&self, word: &AtomicU32) {
        match &self.home {
            Backing::Threads(room) => {
                drop(room.lock.lock());
                room.published.notify_all();
            }
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                use rustix::thread::futex;
                // A sleeper that is missed wakes by its own time limit.
                let _ = futex::wake(word, futex::Flags::empty(), i32::MAX.cast_unsigned());
            }
        }
    }

    /// Whether the rank's process has ended, or closed the segment. Threads say so themselves.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn is_gone(&self, rank: usize) -> bool {
        match &self.home {
            Backing::Threads(_) => false,
            #[cfg(target_os = "linux")]
            Backing::Processes(mapping) => !mapping.is_held_by(rank),
        }
    }

    /// Closes the domain, unless that has happened. A rank calls this at most once.
    pub fn close(&self, rank: usize, cause: &Error) {
        let (seat, text) = (&self.seats()[rank], cause.to_string());
        seat.cause.iter().zip(text.bytes()).for_each(|(slot, byte)| slot.store(byte, Ordering::Relaxed));
        seat.cause_len.store(text.len().min(MESSAGE_BYTES) as u32, Ordering::Relaxed);
        seat.cause_kind.store(cause.kind() as u32, Ordering::Relaxed);
        seat.cause_rank.store(cause.rank_at_fault().map_or(0, |rank| rank as u32 + 1), Ordering::Relaxed);
        // The cause is complete before it counts, so a rank may die at any point here.
        let _ = self.header().closed_by.compare_exchange(
            0,
            rank as u32 + 1,
            Ordering::Release,
            Ordering::Relaxed,
        );
    }

    /// The rank that closed the domain, and its cause.
    pub fn closure(&self) -> Option<(usize, Error)> {
        let rank = (self.header().closed_by.load(Ordering::Acquire) as usize).checked_sub(1)?;
        let seat = self.seats().get(rank)?;
        let len = seat.cause_len.load(Ordering::Relaxed) as usize;
        let bytes: Vec<_> = seat.cause.iter().take(len).map(|byte| byte.load(Ordering::Relaxed)).collect();
        let kind = ErrorKind::ALL.get(seat.cause_kind.load(Ordering::Relaxed) as usize);
        let cause =
            Error::new(kind.copied().unwrap_or(ErrorKind::PeerFailed), String::from_utf8_lossy(&bytes));
        Some(match (seat.cause_rank.load(Ordering::Relaxed) as usize).checked_sub(1) {
            Some(at_fault) => (rank, cause.with_rank_at_fault(at_fault)),
            None => (rank, cause),
        })
    }
}
