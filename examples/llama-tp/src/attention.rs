//! Causal grouped-query attention over this rank's heads, with its KV cache. All of it is candle's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;
use coc_ops::layers::Heads;

use crate::config::Config;

/// The positions by which a KV cache grows.
const CACHE_STEP: usize = 512;

/// What all layers share about the positions of one pass.
pub struct Positions {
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
    pub fn new(config: &Config, positions: Range<usize>, dtype: DType, device: &Device) -> Result<Self> {
        let [cos, sin] = config.rope.tables(positions.clone(), dtype, device)?;
        let mut masks = BTreeMap::new();
        for &window in &config.windows {
            if let Entry::Vacant(entry) = masks.entry(window) {
                entry.insert(Mask::new(window, positions.clone(), dtype, device)?);
            }
        }
        Ok(Self { cos, sin, masks })
    }
}

impl Mask {
    fn new(window: usize, positions: Range<usize>, dtype: DType, device: &Device) -> Result<Self> {
        let window_of = |position: usize| (position + 1).saturating_sub(window)..position + 1;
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

pub struct Attention {
    heads: Heads,
    window: usize,
    runs: Vec<Run>,
    cache: KvCache,
}

impl Attention {
    pub fn new(heads: Heads, window: usize) -> Self {
        let kv_of_query: Vec<_> = (0..heads.query().len()).map(|query| heads.kv_of(query)).collect();
        let served: Vec<_> = kv_of_query.chunk_by(usize::eq).map(<[_]>::len).collect();
        let runs = served.chunk_by(usize::eq).map(|run| Run { kv_heads: run.len(), queries_each: run[0] });
        Self { heads, window, runs: runs.collect(), cache: KvCache::new(1, CACHE_STEP) }
    }

    pub fn restart(&mut self) {
        self.cache.reset();
    }

    /// Each row of `qkv` holds a position's queries, then its keys, then its values. The result is
    /// `[positions, heads * head_dim]`.
    pub fn forward(&mut self, qkv: &Tensor, at: &Positions) -> Result<Tensor> {
        let (rows, dim) = (qkv.dim(0)?, self.heads.dim());
        let (queries, keys) = (self.heads.query_features().len(), self.heads.kv_features().len());
        let (q, k, v) =
            (qkv.narrow(1, 0, queries)?, qkv.narrow(1, queries, keys)?, qkv.narrow(1, queries + keys, keys)?);
        let rotate = |x: Tensor| rope_thd(&x.reshape((1, rows, (), dim))?, &at.cos, &at.sin);
        let heads_first = |x: Tensor| x.reshape((rows, (), dim))?.transpose(0, 1)?.contiguous();
        let q = heads_first((rotate(q)? / (dim as f64).sqrt())?)?;
        let (k, v) = self.cache.append(&heads_first(rotate(k)?)?, &heads_first(v)?)?;
        let Mask { seen, bias } = &at.masks[&self.window];
        let (k, v) = (k.narrow(1, seen.start, seen.len())?, v.narrow(1, seen.start, seen.len())?);

        let (mut next_query, mut next_kv, mut outputs) = (0, 0, Vec::new());
        for &Run { kv_heads, queries_each } in &self.runs {
            // The query heads of a KV head are stacked as rows, so the cache is read once and never copied.
            let heads = kv_heads * queries_each;
            let q = q.narrow(0, next_query, heads)?.reshape((kv_heads, (), dim))?;
            let mut scores = q.matmul(&k.narrow(0, next_kv, kv_heads)?.t()?)?;
            if let Some(bias) = bias {
                scores = scores.reshape((heads, rows, ()))?.broadcast_add(bias)?.reshape(scores.shape())?;
            }
            let output = softmax_last_dim(&scores)?.matmul(&v.narrow(0, next_kv, kv_heads)?)?;
            outputs.push(output.reshape((heads, rows, dim))?);
            (next_query, next_kv) = (next_query + heads, next_kv + kv_heads);
        }
        Ok(Tensor::cat(&outputs, 0)?.transpose(0, 1)?.reshape((rows, ()))?)
    }
}
