//! Counts of floating-point operations.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Op;

/// The FLOPs of a context's successful calls, by op: 2 M K N each, on every backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flops([u64; Op::ALL.len()]);

impl Flops {
    /// Those of one op.
    pub fn of(&self, op: Op) -> u64 {
        self.0[op as usize]
    }

    /// Those of all ops.
    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |total, &flops| total.wrapping_add(flops))
    }
}

#[derive(Default)]
pub(crate) struct FlopCounter([AtomicU64; Op::ALL.len()]);

impl FlopCounter {
    pub fn add(&self, op: Op, flops: u64) {
        self.0[op as usize].fetch_add(flops, Ordering::Relaxed);
    }

    pub fn read(&self) -> Flops {
        Flops(self.0.each_ref().map(|count| count.load(Ordering::Relaxed)))
    }

    pub fn take(&self) -> Flops {
        Flops(self.0.each_ref().map(|count| count.swap(0, Ordering::Relaxed)))
    }
}
