//! What this process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static HEAP: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(layout: Layout) -> Layout {
    PEAK.fetch_max(HEAP.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
    layout
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same rules.
        unsafe { System.alloc(count(layout)) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(count(layout)) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[derive(Debug, PartialEq)]
pub struct Footprint {
    pub heap_bytes: usize,
    pub shared_bytes: usize,
    pub descriptors: usize,
    pub threads: usize,
}

impl Footprint {
    pub fn now() -> Self {
        let entries = |folder| fs::read_dir(folder).unwrap().count();
        Self {
            heap_bytes: HEAP.load(Relaxed),
            shared_bytes: shared_bytes(),
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
        }
    }
}

fn shared_bytes() -> usize {
    let length = |line: &str| {
        let (start, end) = line.split_once(" rw-s ")?.0.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter_map(length).sum()
}

/// The most that the heap grew while `work` ran.
pub fn heap_needed_by(work: impl FnOnce()) -> usize {
    let before = HEAP.load(Relaxed);
    PEAK.store(before, Relaxed);
    work();
    PEAK.load(Relaxed) - before
}
