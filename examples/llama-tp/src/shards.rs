//! Reads parts of a checkpoint's tensors into candle's storage.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use coc_ops::layers::Checkpoint;
use coc_ops::{Activation, DType};

use crate::adapter::{Linear, Rank};

/// Each read states the whole tensor's shape, so a configuration that does not fit is never sliced wrongly.
pub struct Shards<'a> {
    checkpoint: Checkpoint,
    rank: &'a Rank,
    dtype: DType,
}

impl<'a> Shards<'a> {
    pub fn open(path: &Path, rank: &'a Rank, dtype: DType) -> Result<Self> {
        Ok(Self { checkpoint: Checkpoint::open(path)?, rank, dtype })
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensor(name).is_ok()
    }

    /// All of a vector.
    pub fn whole(&self, name: &str, len: usize) -> Result<Tensor> {
        self.part(name, &[len], 0, 0..len)
    }

    /// The output features `own` of the `[N, K]` linear layer `name`, with their part of the bias.
    pub fn by_outputs(&self, name: &str, shape: [usize; 2], own: Range<usize>, bias: bool) -> Result<Linear> {
        let weight = self.part(&format!("{name}.weight"), &shape, 0, own.clone())?;
        let bias = bias.then(|| self.part(&format!("{name}.bias"), &shape[..1], 0, own)).transpose()?;
        Ok(Linear { weight, bias, activation: Activation::None })
    }

    /// Its input features `own`, with the whole bias: coc-ops adds it once, after the sum.
    pub fn by_inputs(&self, name: &str, shape: [usize; 2], own: Range<usize>, bias: bool) -> Result<Linear> {
        let weight = self.part(&format!("{name}.weight"), &shape, 1, own)?;
        let bias = bias.then(|| self.whole(&format!("{name}.bias"), shape[0])).transpose()?;
        Ok(Linear { weight, bias, activation: Activation::None })
    }

    fn part(&self, name: &str, shape: &[usize], dim: usize, own: Range<usize>) -> Result<Tensor> {
        let stored = self.checkpoint.tensor(name)?;
        ensure!(stored.shape() == shape, "config.json implies {shape:?}, but the checkpoint has {stored:?}");
        let part = stored.narrow(dim, own)?;
        Ok(self.rank.create(self.dtype, part.shape(), |out| part.load_into(self.rank.context(), out))?)
    }
}
