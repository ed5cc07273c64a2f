//! A linear's weight in a checkpoint, whether floats or quantised, and the choice of a shard of it.

use std::fmt;
use std::ops::Range;

use coc_core::require;

use super::module::Module;
use super::quantised::{Config, Shard, Tensors};
use super::{JoinedTensor, StoredTensor};
use crate::{Context, DType, Error, PreparedWeight, Result, TensorView, Weight, row_block};

/// The weight of a linear in a [`Checkpoint`](super::Checkpoint), or a shard of it, or several that are joined. It
/// may be floats or quantised. Only the chosen features are ever read.
#[derive(Clone)]
pub struct StoredLinear<'a> {
    /// They follow each other along N. There is at least one, and all or none are quantised.
    pieces: Vec<Piece<'a>>,
}

#[derive(Clone)]
struct Piece<'a> {
    name: String,
    stored: Stored<'a>,
    /// The output and the input features that are kept.
    ranges: [Range<usize>; 2],
}

#[derive(Clone)]
enum Stored<'a> {
    Floats(StoredTensor<'a>),
    Quantised(Box<Tensors<'a>>),
}

impl<'a> StoredLinear<'a> {
    pub(super) fn new(name: &str, mut module: Module<'a>, config: &Config) -> Result<Self> {
        let scheme = if module.is_plain() && !config.is_complete { None } else { config.scheme_of(name)? };
        let (shape, stored) = if let Some(scheme) = scheme {
            let tensors = Tensors::take(&mut module, scheme)?;
            module.check_all_taken()?;
            (tensors.shape, Stored::Quantised(Box::new(tensors)))
        } else {
            if !module.is_plain() {
                module.check_all_taken()?;
            }
            let source = module.take(&["weight"])?;
            (source.extents()?, Stored::Floats(StoredTensor { source }))
        };
        TensorView::extents_of(&shape)?;
        Ok(Self {
            pieces: vec![Piece { name: name.to_owned(), stored, ranges: shape.map(|extent| 0..extent) }],
        })
    }

    /// One linear with the output features of all `parts` in turn: a rank's Q, K and V, or its gate and its up.
    ///
    /// Each part keeps its own scales. All must be floats, or all have one type of code and quantise their input
    /// alike, with the same static scale if any. Otherwise the error is [`Unsupported`](crate::ErrorKind::Unsupported),
    /// and they can still be prepared one by one.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let joined = Self { pieces: parts.into_iter().flat_map(|part| part.pieces).collect() };
        require!(!joined.pieces.is_empty(), "there are no parts to join")?;
        let check = || {
            let has_same_k = |piece: &Piece| piece.ranges[1].len() == joined.k();
            require!(joined.pieces.iter().all(has_same_k), "their numbers of input features differ")?;
            TensorView::extents_of(&[joined.n(), joined.k()])?;
            match joined.shard() {
                None => Ok(()),
                Some(shard) if shard.0.len() == joined.pieces.len() => shard.check_joinable(),
                Some(_) => Err(Error::unsupported("only some are quantised")),
            }
        };
        check().map_err(|error| error.context(format_args!("joining {joined:?}")))?;
        Ok(joined)
    }

    /// The input features, K.
    pub fn k(&self) -> usize {
        self.pieces[0].ranges[1].len()
    }

    /// The output features, N.
    pub fn n(&self) -> usize {
        self.pieces.iter().map(|piece| piece.ranges[0].len()).sum()
    }

    /// Whether it is stored as codes with scales.
    pub fn is_quantised(&self) -> bool {
        self.shard().is_some()
    }

    /// The input features for `rank` of a row-parallel linear. The ranks divide whole groups as [`row_block`] does,
    /// so shards may be uneven or empty. Give the linear before it the same range of outputs.
    pub fn input_shard(&self, ranks: usize, rank: usize) -> Range<usize> {
        self.whole_blocks(1, self.k(), ranks, rank)
    }

    /// The output features for `rank` of a column-parallel linear, likewise in whole blocks.
    pub fn output_shard(&self, ranks: usize, rank: usize) -> Range<usize> {
        self.whole_blocks(0, self.n(), ranks, rank)
    }

    /// Only `range` of its input features. A range that starts inside a group makes the groups smaller.
    pub fn narrow_inputs(mut self, range: Range<usize>) -> Result<Self> {
        self.check_range("input", &range, self.k())?;
        for Piece { ranges: [_, inputs], .. } in &mut self.pieces {
            *inputs = inputs.start + range.start..inputs.start + range.end;
        }
        Ok(self)
    }

    /// Only `range` of its output features. A range that starts inside a block gives each feature its own scales.
    pub fn narrow_outputs(mut self, range: Range<usize>) -> Result<Self> {
        self.check_range("output", &range, self.n())?;
        let mut before = 0;
        for Piece { ranges: [outputs, _], .. } in &mut self.pieces {
            let (start, count) = (outputs.start, outputs.len());
            let place = |feature: usize| start + feature.saturating_sub(before).min(count);
            *outputs = place(range.start)..place(range.end);
            before += count;
        }
        Ok(self)
    }

    /// Reads it, and prepares it on the context's device. Floats are converted to `dtype`, as by
    /// [`StoredTensor::load`]. Codes and scales keep their values, whatever `dtype` is.
    ///
    /// The ranks' shards may differ in size and in their blocks, so mark the linear [`uneven`](crate::Linear::uneven).
    pub fn prepare(&self, ctx: &Context, dtype: DType) -> Result<PreparedWeight> {
        if let Some(shard) = self.shard() {
            let prepared = shard.prepare(ctx, [self.n(), self.k()]);
            return prepared.map_err(|error| error.context(format_args!("loading {self:?}")));
        }
        let mut parts = Vec::new();
        for Piece { stored, ranges: [outputs, inputs], .. } in &self.pieces {
            if let Stored::Floats(tensor) = stored {
                parts.push(tensor.clone().narrow(0, outputs.clone())?.narrow(1, inputs.clone())?);
            }
        }
        ctx.prepare(Weight::nk(&JoinedTensor::new(0, parts)?.load(ctx, dtype)?))
    }

    /// Its quantised pieces, if it has any.
    fn shard(&self) -> Option<Shard<'_>> {
        let quantised = self.pieces.iter().filter_map(|piece| match &piece.stored {
            Stored::Floats(_) => None,
            Stored::Quantised(tensors) => Some((&**tensors, &piece.ranges)),
        });
        Some(Shard(quantised.collect())).filter(|shard| !shard.0.is_empty())
    }

    fn whole_blocks(&self, axis: usize, extent: usize, ranks: usize, rank: usize) -> Range<usize> {
        let size = self.shard().and_then(|shard| shard.block()[axis]).unwrap_or(1);
        let blocks = row_block(extent.div_ceil(size), ranks, rank);
        extent.min(blocks.start * size)..extent.min(blocks.end * size)
    }

    fn check_range(&self, side: &str, range: &Range<usize>, extent: usize) -> Result<()> {
        require!(range.start <= range.end && range.end <= extent, "{self:?} has no {side} features {range:?}")
    }
}

impl fmt::Debug for StoredLinear<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Piece { name, ranges, .. }) in self.pieces.iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            write!(f, "{separator}{name:?} {:?}", ranges.each_ref().map(Range::len))?;
        }
        Ok(())
    }
}
