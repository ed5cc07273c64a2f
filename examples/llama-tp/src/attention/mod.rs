//! Causal grouped-query attention over this rank's heads, with rotary embedding and the KV cache.

mod cache;
mod cpu;
mod device;
mod kernel;

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

pub use cpu::CpuAttention;
pub use device::DeviceAttention;

/// The positions by which a KV cache grows.
const CACHE_STEP: usize = 512;

/// The attention of all layers.
pub trait Attention {
    /// Begins a pass. Its `positions` follow those of the last one, or start a new sequence at 0.
    fn begin(&mut self, positions: Range<usize>) -> Result<()>;

    /// Each row of `qkv` holds a position's queries, then its keys, then its values. All rows enter the cache, and
    /// the result is that of the last `outputs` rows: `[outputs, heads * head_dim]`.
    fn forward(&mut self, layer: usize, qkv: &Tensor, outputs: usize) -> Result<Tensor>;
}

/// The positions that `position` attends to.
fn seen_by(position: usize, window: usize) -> Range<usize> {
    (position + 1).saturating_sub(window)..position + 1
}
