//! What this process holds.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;

use crate::heap::{LIVE_BYTES, PEAK_BYTES};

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
            heap_bytes: LIVE_BYTES.load(Relaxed),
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
    let before = LIVE_BYTES.load(Relaxed);
    PEAK_BYTES.store(before, Relaxed);
    work();
    PEAK_BYTES.load(Relaxed) - before
}
