//! Which attention heads a rank owns.

use std::ops::Range;

use coc_core::limits::MAX_EXTENT;

use coc_core::require;

use crate::{Error, Result, row_block};

/// The heads of an attention layer, or the share of them that one rank owns.
///
/// Ranks divide the query heads as [`row_block`] does, and each holds every KV head that its queries
/// read. So a KV head whose queries span ranks is on all of those, and a rank may have no head at all.
///
/// ```
/// # use coc_ops::layers::Heads;
/// let own = Heads::new(9, 3, 64)?.shard(2, 1);
/// assert_eq!((own.query(), own.kv()), (5..9, 1..3));
/// assert_eq!((own.query_features(), own.kv_features()), (320..576, 64..192));
/// assert_eq!([0, 1, 2, 3].map(|query| own.kv_of(query)), [0, 1, 1, 1]);
/// # Ok::<(), coc_ops::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    first: usize,
    count: usize,
    /// The query heads that read one KV head.
    pub(super) group: usize,
    dim: usize,
}

impl Heads {
    /// All of a layer's `query` heads and `kv` heads, each of `dim` features. `kv` must divide `query`.
    pub fn new(query: usize, kv: usize, dim: usize) -> Result<Self> {
        if query == 0 || dim == 0 || !query.is_multiple_of(kv) {
            return Err(Error::invalid(format!(
                "{query} query heads and {kv} KV heads of {dim} features: none may be 0, and the KV heads \
                 must divide the query heads"
            )));
        }
        require!(
            query.saturating_add(kv.saturating_mul(2)).saturating_mul(dim) <= MAX_EXTENT,
            "{query} query heads and {kv} KV heads of {dim} features exceed {MAX_EXTENT} features in all"
        )?;
        Ok(Self { first: 0, count: query, group: query / kv, dim })
    }

    /// The share of `rank`, out of `ranks`.
    #[must_use]
    pub fn shard(self, ranks: usize, rank: usize) -> Self {
        let block = row_block(self.count, ranks, rank);
        Self { first: self.first + block.start, count: block.len(), ..self }
    }

    /// Its query heads, numbered within the whole layer.
    pub fn query(&self) -> Range<usize> {
        self.first..self.first + self.count
    }

    /// The KV heads that those read, numbered within the whole layer.
    pub fn kv(&self) -> Range<usize> {
        let first = self.first / self.group;
        first..if self.count == 0 { first } else { self.query().end.div_ceil(self.group) }
    }

    /// The features of one head.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Its output features of the Q projection, which are also its input features of the output projection.
    pub fn query_features(&self) -> Range<usize> {
        self.features(self.query())
    }

    /// Its output features of the K projection, and of the V projection.
    pub fn kv_features(&self) -> Range<usize> {
        self.features(self.kv())
    }

    /// Which of its KV heads the `query`th of its query heads reads. Both count from 0 within the share.
    pub fn kv_of(&self, query: usize) -> usize {
        (self.first % self.group).saturating_add(query) / self.group
    }

    /// Its features of packed QKV: its queries, then its keys, then its values.
    pub fn packed_features(&self) -> usize {
        self.query_features().len() + 2 * self.kv_features().len()
    }

    fn features(&self, heads: Range<usize>) -> Range<usize> {
        heads.start * self.dim..heads.end * self.dim
    }
}
