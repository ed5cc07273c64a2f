//! Looks tokens up in the checkpoint's file. A pass needs only a few rows of the embedding, so it takes no memory,
//! and a tied one is held only once, as the prepared head.

use anyhow::Result;
use candle_core::Tensor;
use coc_ops::layers::{Checkpoint, JoinedTensor};
use coc_ops::{DType, row_block};

use crate::adapter::Rank;

pub struct Embedding {
    pub checkpoint: Checkpoint,
    /// That of a `[vocab, hidden]` tensor.
    pub name: String,
    pub dtype: DType,
}

impl Embedding {
    /// The rows of this rank's share of `tokens`, and zeros for the others, so that the ranks' sum is exact.
    pub fn rows(&self, rank: &Rank, tokens: &[u32]) -> Result<Tensor> {
        let (table, ctx) = (self.checkpoint.tensor(&self.name)?, rank.context());
        let own = row_block(tokens.len(), ctx.size(), ctx.rank());
        if own.is_empty() {
            return Ok(Tensor::zeros(
                (tokens.len(), table.shape()[1]),
                self.dtype.name().parse()?,
                rank.device(),
            )?);
        }
        let row = |&token: &u32| table.clone().narrow(0, token as usize..token as usize + 1);
        let rows = JoinedTensor::new(0, tokens[own.clone()].iter().map(row).collect::<Result<Vec<_>, _>>()?)?;
        let rows = rank.create(self.dtype, rows.shape(), |out| rows.load_into(ctx, out))?;
        Ok(rows.pad_with_zeros(0, own.start, tokens.len() - own.end)?)
    }
}
