//! One thread's working memory, which has one size whatever the shapes.

use coc_core::{Allocation, Result};

use crate::memory::HostMemory;

/// Three areas of f32, each aligned to a cache line. They always hold initialised values, so a
/// kernel may compute on padding and drop the result.
pub struct ThreadScratch(HostMemory);

impl ThreadScratch {
    pub const A_LEN: usize = 272 << 10;
    pub const B_LEN: usize = 96 << 10;
    pub const SUMS_LEN: usize = 800 << 10;

    pub fn new() -> Result<Self> {
        HostMemory::new((Self::A_LEN + Self::B_LEN + Self::SUMS_LEN) * size_of::<f32>()).map(Self)
    }

    /// For a block of the left operand.
    pub fn a(&mut self) -> *mut f32 {
        self.0.ptr().cast()
    }

    /// For a block of the right operand.
    pub fn b(&mut self) -> *mut f32 {
        self.a().wrapping_add(Self::A_LEN)
    }

    /// For a block of the result, before its epilogue.
    pub fn sums(&mut self) -> *mut f32 {
        self.b().wrapping_add(Self::B_LEN)
    }
}
