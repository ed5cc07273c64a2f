//! The memory that the ranks of a domain share: a header, a state and a ring for each rank, and the stages.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar};
use std::time::Duration;

use coc_core::{Error, Result, Stage, decode, encode};
use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

use super::rounds::{Bell, Flag, STAGES, stage_of};
use super::signatures::{RingCounts, RingEntry, SignatureRing};
use crate::peer_errors::{self, LastCall, reworded};
#[cfg(target_os = "linux")]
use crate::rendezvous::socket::Mapping;

const PAGE: usize = 4096;
/// The most of a closing error's message that the peers get.
const MESSAGE_BYTES: usize = 1536;

/// Every field is an atomic that starts as zero, so any bytes are a valid value.
#[repr(C, align(128))]
struct Header {
    /// One more than the first rank to close the domain.
    closed_by: AtomicU32,
    bell: Bell,
}

/// One rank's state, which only that rank writes.
#[repr(C)]
pub struct RankState {
    pub flag: Flag,
    pub call: LastCall,
    /// Not zero once it has left in good order.
    pub left: AtomicU32,
    /// Not zero once it has unmapped its peers' device memory.
    pub unmapped: AtomicU32,
    /// It grows when its device ends work that peers wait for.
    pub progress: AtomicU64,
    posts: RingCounts,
    cause_len: AtomicU32,
    /// The encoded error with which it closed the domain. Its kind and rank take less than 32 bytes.
    cause: [AtomicU8; MESSAGE_BYTES + 32],
    /// The core on which it entered its last call. It lies apart from what changes often.
    pub core: AtomicU32,
}

/// What ranks that are threads have instead of a mapping and futexes.
pub struct ThreadSegment {
    memory: MmapRaw,
    /// The lock and its condition are the standard library's, because parking_lot may allocate when a thread
    /// first sleeps, which can be in a warm call. Nothing panics under the lock.
    lock: std::sync::Mutex<()>,
    published: Condvar,
    /// The segments of a split that is under way, by their first member.
    pub children: Mutex<HashMap<usize, Arc<ThreadSegment>>>,
}

pub enum Backing {
    Threads(Arc<ThreadSegment>),
    #[cfg(target_os = "linux")]
    Processes(Mapping),
}

pub struct Segment {
    pub backing: Backing,
    size: usize,
}

/// The bytes that a rank has in each stage. Large domains get less, to bound the total.
pub fn slot_bytes(size: usize) -> usize {
    (4 << 20).min((64 << 20) / size.next_power_of_two())
}

/// How many calls a rank can be ahead of another: 8192 up to 16 ranks, more than any device's queue holds.
fn ring_entries(size: usize) -> usize {
    slot_bytes(size) / 512
}

fn ring_offset(size: usize, rank: usize) -> usize {
    size_of::<Header>() + size * size_of::<RankState>() + rank * ring_entries(size) * size_of::<RingEntry>()
}

fn stages_offset(size: usize) -> usize {
    ring_offset(size, size).next_multiple_of(PAGE)
}

/// A slot for each rank, and one for the totals.
fn stage_bytes(size: usize) -> usize {
    (size + 1) * slot_bytes(size)
}

/// The length of the segment for `size` ranks.
pub fn segment_bytes(size: usize) -> usize {
    stages_offset(size) + STAGES * stage_bytes(size)
}

impl ThreadSegment {
    pub fn new(size: usize) -> Result<Arc<Self>> {
        let bytes = segment_bytes(size);
        let memory =
            MmapMut::map_anon(bytes).map(MmapRaw::from).map_err(|_| Error::allocation_failed(bytes))?;
        let (lock, published, children) = Default::default();
        Ok(Arc::new(Self { memory, lock, published, children }))
    }
}

impl Segment {
    /// `backing` must have been made for `size` ranks.
    pub fn new(backing: Backing, size: usize) -> Self {
        Self { backing, size }
    }

    fn base(&self) -> *mut u8 {
        match &self.backing {
            Backing::Threads(threads) => threads.memory.as_mut_ptr(),
            #[cfg(target_os = "linux")]
            Backing::Processes(mapping) => mapping.memory.as_mut_ptr(),
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: the segment starts with the header, is aligned for it and lives as long as `self`.
        unsafe { &*self.base().cast() }
    }

    pub fn bell(&self) -> &Bell {
        &self.header().bell
    }

    pub fn states(&self) -> &[RankState] {
        // SAFETY: the states follow the header, aligned; they hold only atomics.
        unsafe { std::slice::from_raw_parts(self.base().add(size_of::<Header>()).cast(), self.size) }
    }

    pub fn ring(&self, rank: usize) -> SignatureRing<'_> {
        let counts = &self.states()[rank].posts;
        let first = self.base().wrapping_add(ring_offset(self.size, rank)).cast();
        // SAFETY: `rank` was checked by the indexing, so its ring lies between the states and the stages. It
        // holds only atomics.
        let entries = unsafe { std::slice::from_raw_parts(first, ring_entries(self.size)) };
        SignatureRing { counts, entries }
    }

    /// The stage that `round` uses.
    pub fn stage(&self, round: u32) -> Stage {
        let slot_bytes = slot_bytes(self.size);
        let offset = stages_offset(self.size) + stage_of(round) * stage_bytes(self.size);
        let start = self.base().wrapping_add(offset);
        Stage { start, slot_bytes, totals: start.wrapping_add(self.size * slot_bytes) }
    }

    /// Sleeps until the bell's rings may differ from `seen`, at most for `limit`.
    pub fn sleep(&self, seen: u32, limit: Duration) {
        let word = &self.bell().rings;
        match &self.backing {
            Backing::Threads(threads) => {
                if let Ok(guard) = threads.lock.lock()
                    && word.load(Ordering::Relaxed) == seen
                {
                    drop(threads.published.wait_timeout(guard, limit));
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

    /// Wakes those who sleep on the bell.
    pub fn wake(&self) {
        match &self.backing {
            Backing::Threads(threads) => {
                drop(threads.lock.lock());
                threads.published.notify_all();
            }
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                use rustix::thread::futex;
                // A sleeper that is missed wakes by its own time limit.
                let _ = futex::wake(&self.bell().rings, futex::Flags::empty(), i32::MAX.cast_unsigned());
            }
        }
    }

    /// Whether the rank's process has ended, or unmapped the segment. A thread always says that it leaves.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn is_gone(&self, rank: usize) -> bool {
        match &self.backing {
            Backing::Threads(_) => false,
            #[cfg(target_os = "linux")]
            Backing::Processes(mapping) => !mapping.is_held_by(rank),
        }
    }

    /// Closes the domain, unless that has happened. A rank calls this at most once.
    pub fn close(&self, rank: usize, cause: &Error) {
        let (state, message) = (&self.states()[rank], cause.to_string());
        let message = String::from_utf8_lossy(&message.as_bytes()[..message.len().min(MESSAGE_BYTES)]);
        let bytes = encode(&reworded(cause, cause.kind(), &message));
        state.cause.iter().zip(&bytes).for_each(|(slot, &byte)| slot.store(byte, Ordering::Relaxed));
        state.cause_len.store(bytes.len() as u32, Ordering::Relaxed);
        // The cause is complete before the peers can see it, so this rank may die at any point here.
        let closed_by = &self.header().closed_by;
        let _ = closed_by.compare_exchange(0, rank as u32 + 1, Ordering::Release, Ordering::Relaxed);
    }

    /// The rank that closed the domain, and its cause.
    pub fn closure(&self) -> Option<(usize, Error)> {
        let rank = (self.header().closed_by.load(Ordering::Acquire) as usize).checked_sub(1)?;
        let state = self.states().get(rank)?;
        let len = state.cause_len.load(Ordering::Relaxed) as usize;
        let bytes: Vec<_> = state.cause.iter().take(len).map(|byte| byte.load(Ordering::Relaxed)).collect();
        Some((rank, decode(&bytes).unwrap_or_else(|| peer_errors::malformed(rank))))
    }
}
