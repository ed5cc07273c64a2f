//! Attention in candle's own ops, for a GPU.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;
use coc_ops::layers::Heads;

use super::{Attention, CACHE_STEP, seen_by};
use crate::config::Config;

/// What all layers share about the positions of one pass.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// By the layers' window.
    masks: BTreeMap<usize, Mask>,
}

struct Mask {
    /// The cached positions that any position of the pass attends to.
    seen: Range<usize>,
    /// `[positions, seen]`, to add to the scores. A single position needs none.
    bias: Option<Tensor>,
}

impl Positions {
    fn new(config: &Config, positions: Range<usize>, dtype: DType, device: &Device) -> Result<Self> {
        let upload = |table| Tensor::from_vec(table, (positions.len(), ()), device)?.to_dtype(dtype);
        let [cos, sin] = config.rope.tables(positions.clone()).map(upload);
        let mut masks = BTreeMap::new();
        for &window in &config.windows {
            if let Entry::Vacant(entry) = masks.entry(window) {
                entry.insert(Mask::new(window, positions.clone(), dtype, device)?);
            }
        }
        Ok(Self { cos: cos?, sin: sin?, masks })
    }
}

impl Mask {
    fn new(window: usize, positions: Range<usize>, dtype: DType, device: &Device) -> Result<Self> {
        let window_of = |position: usize| seen_by(position, window);
        let seen = window_of(positions.start).start..positions.end;
        let bias = (positions.len() > 1).then(|| {
            let row = |window: Range<usize>| {
                seen.clone().map(move |key| if window.contains(&key) { 0.0 } else { f32::NEG_INFINITY })
            };
            let values = positions.clone().map(window_of).flat_map(row).collect();
            Tensor::from_vec(values, (positions.len(), seen.len()), device)?.to_dtype(dtype)
        });
        Ok(Self { bias: bias.transpose()?, seen })
    }
}

/// Adjacent KV heads that each serve the same number of this rank's query heads, and so share a matmul.
/// A rank has more than one run only where its query heads start or end within a group.
struct Run {
    kv_heads: usize,
    queries_each: usize,
}

pub struct DeviceAttention<'a> {
    config: &'a Config,
    heads: Heads,
    dtype: DType,
    device: Device,
    runs: Vec<Run>,
    /// By layer.
    caches: Vec<KvCache>,
    pass: Option<Positions>,
}

impl<'a> DeviceAttention<'a> {
    pub fn new(config: &'a Config, heads: Heads, dtype: DType, device: Device) -> Self {
        let kv_of_query: Vec<_> = (0..heads.query().len()).map(|query| heads.kv_of(query)).collect();
        let served: Vec<_> = kv_of_query.chunk_by(usize::eq).map(<[_]>::len).collect();
        let runs = served.chunk_by(usize::eq).map(|run| Run { kv_heads: run.len(), queries_each: run[0] });
        let caches = vec![KvCache::new(1, CACHE_STEP); config.layers];
        Self { config, heads, dtype, device, runs: runs.collect(), caches, pass: None }
    }
}

impl Attention for DeviceAttention<'_> {
    fn begin(&mut self, positions: Range<usize>) -> Result<()> {
        if positions.start == 0 {
            self.caches.iter_mut().for_each(KvCache::reset);
        }
        self.pass = Some(Positions::new(self.config, positions, self.dtype, &self.device)?);
        Ok(())
    }

    fn forward(&mut self, layer: usize, qkv: &Tensor, outputs: usize) -> Result<Tensor> {
        let at = self.pass.as_ref().context("no pass has begun")?;
        let (rows, dim) = (qkv.dim(0)?, self.heads.dim());
        let (queries, keys) = (self.heads.query_features().len(), self.heads.kv_features().len());
        let (q, k, v) =
            (qkv.narrow(1, 0, queries)?, qkv.narrow(1, queries, keys)?, qkv.narrow(1, queries + keys, keys)?);
        let rotate = |x: Tensor| rope_thd(&x.reshape((1, rows, (), dim))?, &at.cos, &at.sin);
        let heads_first = |x: Tensor| x.reshape((rows, (), dim))?.transpose(0, 1)?.contiguous();
        let q = heads_first((rotate(q)? / (dim as f64).sqrt())?)?;
        let (k, v) = self.caches[layer].append(&heads_first(rotate(k)?)?, &heads_first(v)?)?;
        let Mask { seen, bias } = &at.masks[&self.config.windows[layer]];
        let (k, v) = (k.narrow(1, seen.start, seen.len())?, v.narrow(1, seen.start, seen.len())?);

        let (mut next_query, mut next_kv, mut results) = (0, 0, Vec::new());
        for &Run { kv_heads, queries_each } in &self.runs {
            // The query heads of a KV head are stacked as rows, so the cache is read once and never copied.
            let heads = kv_heads * queries_each;
            let q = q.narrow(0, next_query, heads)?.reshape((kv_heads, (), dim))?;
            let mut scores = q.matmul(&k.narrow(0, next_kv, kv_heads)?.t()?)?;
            if let Some(bias) = bias {
                scores = scores.reshape((heads, rows, ()))?.broadcast_add(bias)?.reshape(scores.shape())?;
            }
            let output = softmax_last_dim(&scores)?.matmul(&v.narrow(0, next_kv, kv_heads)?)?;
            results.push(output.reshape((heads, rows, dim))?);
            (next_query, next_kv) = (next_query + heads, next_kv + kv_heads);
        }
        let all = Tensor::cat(&results, 0)?.transpose(0, 1)?.reshape((rows, ()))?;
        Ok(all.narrow(0, rows - outputs, outputs)?)
    }
}
