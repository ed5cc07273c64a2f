//! Host memory that is refused, rather than promised, when there is too little.

use std::fs;
use std::sync::atomic::AtomicU8;

use coc_core::schedule::Schedule;
use coc_core::{Allocation, Error, ErrorKind, Result};

/// Below this, asking the system what is free would cost more than the allocation.
const CHECKED_FROM_BYTES: usize = 64 << 20;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes whose pages are only taken once they are touched.
pub(crate) struct HostMemory {
    /// The memory starts at the first multiple of `alignment`. The atomics allow writes through `ptr`.
    block: Box<[AtomicU8]>,
    alignment: usize,
}

impl HostMemory {
    /// Memory that will all be used, so it must be free now: overcommit would end in a kill.
    pub fn new(bytes: usize) -> Result<Self> {
        match (bytes >= CHECKED_FROM_BYTES).then(available_memory).flatten() {
            Some(free) if bytes as u64 > free => Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("{bytes} bytes of memory are needed, but only {free} are available"),
            )),
            _ if bytes < HUGE_PAGE => Self::aligned(bytes, Schedule::ALIGNMENT),
            _ => Self::aligned(bytes, HUGE_PAGE).inspect(Self::ask_for_huge_pages),
        }
    }

    /// Huge pages spare the TLB, and lie evenly in the caches. It is only advice, so a refusal does no harm.
    fn ask_for_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: these whole pages lie within the allocation, and the advice changes no contents.
        let _ = unsafe {
            let whole_pages = self.len() / HUGE_PAGE * HUGE_PAGE;
            rustix::mm::madvise(self.ptr().cast(), whole_pages, rustix::mm::Advice::LinuxHugepage)
        };
    }

    fn aligned(bytes: usize, alignment: usize) -> Result<Self> {
        // The start is aligned by hand, since for a large alignment the allocator would touch every page to zero it.
        let block = bytemuck::try_zeroed_slice_box(bytes.saturating_add(alignment));
        Ok(Self { block: block.map_err(|()| Error::allocation_failed(bytes))?, alignment })
    }

    pub fn len(&self) -> usize {
        self.block.len() - self.alignment
    }
}

// SAFETY: the address is fixed, and the allocation is freed only on drop.
unsafe impl Allocation for HostMemory {
    fn ptr(&self) -> *mut u8 {
        let start = self.block.as_ptr().cast::<u8>().cast_mut();
        start.map_addr(|address| address.next_multiple_of(self.alignment))
    }
}

/// The bytes that this process could still use, by the host's, its container's and its own limits.
pub fn available_memory() -> Option<u64> {
    let field = |path: &str, name: &str| -> Option<u64> {
        let text = fs::read_to_string(path).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    // Only anonymous memory counts as used, since the kernel gives up the page cache on demand.
    let room = |folder: &str, limit: &str, used: &str| {
        let limit = field(&format!("{folder}/{limit}"), "")?;
        Some(limit.saturating_sub(field(&format!("{folder}/memory.stat"), used).unwrap_or(0)))
    };
    let own_group = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_group = own_group.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let groups = std::path::Path::new(own_group).ancestors();
    groups
        .filter_map(|group| room(&format!("/sys/fs/cgroup{}", group.display()), "memory.max", "anon "))
        .chain(room("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "))
        .chain(field("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10))
        .chain(
            field("/proc/self/limits", "Max address space")
                .map(|limit| limit.saturating_sub(field("/proc/self/status", "VmSize:").unwrap_or(0) << 10)),
        )
        .min()
}
