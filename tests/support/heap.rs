//! A global allocator that counts, for the tests of what allocates. Each test program includes this file.

#![allow(dead_code, reason = "no test program reads every counter")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

// Each thread has its own of these, since other tests and ranks run beside it.
thread_local! {
    pub static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    pub static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) };
    pub static FREED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// The allocations of all threads.
pub static PROCESS_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// The bytes that all threads hold.
pub static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The most that `LIVE_BYTES` has been since a test last set this.
pub static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: usize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    ALLOCATED_BYTES.set(ALLOCATED_BYTES.get().wrapping_add(bytes));
    PROCESS_ALLOCATIONS.fetch_add(1, Relaxed);
    PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(bytes, Relaxed).wrapping_add(bytes), Relaxed);
}

// SAFETY: every call goes on to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: this method requires a size that is not zero, as the system's does.
        unsafe { System.alloc(layout) }
    }

    /// The default would write the zeros, and so touch pages that a large tensor may never use.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: this method requires a size that is not zero, as the system's does.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        FREED_BYTES.set(FREED_BYTES.get() + layout.size());
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from the system's allocator, with this layout.
        unsafe { System.dealloc(ptr, layout) }
    }
}
