//! The order in which the CPU keeps a prepared float weight, so that its kernels read one unbroken stream.
//!
//! Output features come in panels of [`PANEL`]. A panel has all its features for one step along K, and then for the
//! next. In bf16 each feature has two steps at a time, as dot products take them. The order is the same on all
//! processors, and a program that PyTorch has saved may hold it.

use crate::{DType, Float, WeightLayout};

/// The output features in a panel.
pub const PANEL: usize = 32;
/// The bits of 2^-56. A bf16 of at least this size is a multiple of 2^-63, so any sum of products of
/// such values is a multiple of 2^-126, the smallest normal f32.
pub const SMALLEST_SAFE_BF16: u16 = (127 - 56) << 7;
/// Copying this many steps along K at a time keeps both sides in cache.
const STEPS: usize = 64;

/// Whether any of these bf16 could make a dot product flush a subnormal.
#[inline(always)]
pub fn has_tiny_bf16(values: &[u16]) -> bool {
    // Taking off 1 makes zero the largest.
    let least = values.iter().fold(u16::MAX, |least, bits| least.min((bits & 0x7fff).wrapping_sub(1)));
    least < SMALLEST_SAFE_BF16 - 1
}

/// A float weight that fills whole panels, so that they take exactly its own bytes.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    dtype: Float,
    layout: WeightLayout,
    k: usize,
    n: usize,
}

impl Panels {
    /// `None` if a weight of these extents does not. `layout` is that of the plain weight.
    pub fn new(dtype: DType, layout: WeightLayout, (k, n): (usize, usize)) -> Option<Self> {
        let fills = k > 0 && n > 0 && k.is_multiple_of(2) && n.is_multiple_of(PANEL);
        fills.then_some(Self { dtype: dtype.float().ok()?, layout, k, n })
    }

    /// Copies the `plain` weight, whose rows are `pitch` elements apart, to `panels`.
    ///
    /// # Safety
    /// Both must be valid host memory, aligned to their elements, and must not overlap.
    pub unsafe fn pack(self, plain: *const u8, pitch: usize, panels: *mut u8) {
        // SAFETY: the caller's conditions are those of `copy`.
        unsafe { self.copy::<true>(plain, pitch, panels) }
    }

    /// Copies `panels` back to a `plain` weight without gaps.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack).
    pub unsafe fn unpack(self, panels: *const u8, plain: *mut u8) {
        let pitch = if self.layout == WeightLayout::Nk { self.k } else { self.n };
        // SAFETY: the caller's conditions are those of `copy`.
        unsafe { self.copy::<false>(panels, pitch, plain) }
    }

    unsafe fn copy<const PACKS: bool>(self, from: *const u8, pitch: usize, to: *mut u8) {
        // SAFETY: each type has the size of an element.
        unsafe {
            match self.dtype {
                Float::BF16 => self.copy_as::<u16, 2, PACKS>(from.cast(), pitch, to.cast()),
                Float::F16 => self.copy_as::<u16, 1, PACKS>(from.cast(), pitch, to.cast()),
                Float::F32 => self.copy_as::<u32, 1, PACKS>(from.cast(), pitch, to.cast()),
            }
        }
    }

    /// Each feature has `RUN` steps at a time.
    unsafe fn copy_as<T, const RUN: usize, const PACKS: bool>(
        self,
        from: *const T,
        pitch: usize,
        to: *mut T,
    ) {
        let (k, is_nk) = (self.k, self.layout == WeightLayout::Nk);
        for first in (0..self.n).step_by(PANEL) {
            let copy = |lane: usize, step: usize, plain: usize, count: usize| {
                let packed = first * k + step / RUN * RUN * PANEL + lane * RUN + step % RUN;
                let (source, target) = if PACKS { (plain, packed) } else { (packed, plain) };
                // SAFETY: these elements lie in both copies of the weight.
                unsafe { from.add(source).copy_to_nonoverlapping(to.add(target), count) }
            };
            if !is_nk {
                for step in 0..k {
                    (0..PANEL).for_each(|lane| copy(lane, step, step * pitch + first + lane, 1));
                }
                continue;
            }
            for start in (0..k).step_by(STEPS) {
                for lane in 0..PANEL {
                    for step in (start / RUN..k.min(start + STEPS) / RUN).map(|run| run * RUN) {
                        copy(lane, step, (first + lane) * pitch + step, RUN);
                    }
                }
            }
        }
    }
}
