//! Attention on the CPU, where candle's many small ops would take a third of the time. It computes in f32.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use candle_core::{Device, Storage, Tensor};
use coc_ops::layers::Heads;
use fearless_simd::Level;
use half::f16;
use rayon::prelude::*;

use super::cache::Cache;
use super::kernel::{Query, TILE};
use super::{Attention, CACHE_STEP, seen_by};
use crate::config::Config;

/// A thread is worth waking if it gets to read this many elements of keys.
const GRAIN: usize = 1 << 18;

pub struct CpuAttention<'a> {
    config: &'a Config,
    heads: Heads,
    level: Level,
    /// By layer, and then by KV head.
    caches: Vec<Vec<Cache>>,
    capacity: usize,
    positions: Range<usize>,
    /// The cosines and the sines of those.
    tables: [Vec<f32>; 2],
}

impl<'a> CpuAttention<'a> {
    /// With `may_narrow`, keys and values are rounded to f16 where they fit.
    pub fn new(config: &'a Config, heads: Heads, level: Level, may_narrow: bool) -> Result<Self> {
        let caches = vec![vec![Cache::new(heads.dim(), may_narrow); heads.kv().len()]; config.layers];
        let mut attention =
            Self { config, heads, level, caches, capacity: 0, positions: 0..0, tables: Default::default() };
        attention.make_room(1)?;
        Ok(attention)
    }

    fn make_room(&mut self, positions: usize) -> Result<()> {
        if positions > self.capacity {
            let capacity = positions.next_multiple_of(CACHE_STEP);
            let grown = self.caches.iter_mut().flatten().try_for_each(|head| head.grow(capacity));
            grown.with_context(|| format!("cannot grow the KV cache to {capacity} positions"))?;
            self.capacity = capacity;
        }
        Ok(())
    }

    /// Applies the rotary embedding of the pass's `row` to each head of `from`, and multiplies by `scale`.
    fn rotate(&self, row: usize, from: &[f32], scale: f32, to: &mut [f32]) {
        let (dim, half) = (self.heads.dim(), self.heads.dim() / 2);
        let [cos, sin] = self.tables.each_ref().map(|table| &table[row * half..][..half]);
        for (from, to) in from.chunks(dim).zip(to.chunks_mut(dim)) {
            let ((x, y), (new_x, new_y)) =
                (from[..2 * half].split_at(half), to[..2 * half].split_at_mut(half));
            for pair in 0..half {
                new_x[pair] = (x[pair] * cos[pair] - y[pair] * sin[pair]) * scale;
                new_y[pair] = (x[pair] * sin[pair] + y[pair] * cos[pair]) * scale;
            }
        }
    }

    /// Caches the keys and values of the pass.
    fn append(&mut self, layer: usize, qkv: &[f32]) {
        let (dim, features) = (self.heads.dim(), self.heads.kv_features().len());
        let (mut keys, mut rounded) = (vec![0.0; features], vec![f16::ZERO; 2 * dim]);
        for (row, qkv) in qkv.chunks(self.heads.packed_features()).enumerate() {
            let (unrotated, values) = qkv[self.heads.query_features().len()..].split_at(features);
            self.rotate(row, unrotated, 1.0, &mut keys);
            for (cache, (key, value)) in
                self.caches[layer].iter_mut().zip(keys.chunks(dim).zip(values.chunks(dim)))
            {
                cache.set(self.positions.start + row, key, value, &mut rounded);
            }
        }
    }

    /// Replaces `queries`, which are those of the pass's last rows, by their results.
    fn attend(&self, layer: usize, queries: &mut [f32]) {
        let (dim, window) = (self.heads.dim(), self.config.windows[layer]);
        let rows = queries.chunks_mut(self.heads.query_features().len());
        let (first, caches) = (self.positions.end - rows.len(), &self.caches[layer]);
        let mut by_kv_head = Vec::from_iter(caches.iter().map(|_| Vec::new()));
        for (position, row) in (first..).zip(rows) {
            for (head, features) in row.chunks_mut(dim).enumerate() {
                by_kv_head[self.heads.kv_of(head)].push(Query { features, seen: seen_by(position, window) });
            }
        }
        let tiles = caches.iter().zip(&mut by_kv_head);
        let tiles =
            tiles.flat_map(|(cache, queries)| queries.chunks_mut(TILE).map(move |tile| (cache, tile)));
        Vec::from_iter(tiles)
            .into_par_iter()
            .with_min_len(GRAIN.div_ceil(window.min(self.positions.end) * dim))
            .for_each_init(Vec::new, |scores, (cache, tile)| cache.attend(self.level, tile, scores));
    }
}

impl Attention for CpuAttention<'_> {
    fn begin(&mut self, positions: Range<usize>) -> Result<()> {
        self.make_room(positions.end)?;
        (self.tables, self.positions) = (self.config.rope.tables(positions.clone()), positions);
        Ok(())
    }

    fn forward(&mut self, layer: usize, qkv: &Tensor, outputs: usize) -> Result<Tensor> {
        let (storage, layout) = qkv.storage_and_layout();
        let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
            bail!("QKV must be contiguous, and on the CPU");
        };
        let qkv = &storage.as_slice::<f32>()?[start..end];
        self.append(layer, qkv);

        let (features, scale) =
            (self.heads.query_features().len(), LOG2_E / (self.heads.dim() as f32).sqrt());
        let mut result = vec![0.0; outputs * features];
        for (row, queries) in (self.positions.len() - outputs..).zip(result.chunks_mut(features)) {
            self.rotate(row, &qkv[row * self.heads.packed_features()..][..features], scale, queries);
        }
        self.attend(layer, &mut result);
        Ok(Tensor::from_vec(result, (outputs, features), &Device::Cpu)?)
    }
}
