//! Reads parts of a checkpoint's tensors into candle's storage.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use coc_ops::layers::{Checkpoint, JoinedTensor, StoredTensor};
use coc_ops::{Activation, DType};

use crate::adapter::{Linear, Norm, Rank};

/// A linear layer's name, the number of its output features, and those that this rank holds.
pub type Outputs = (String, usize, Range<usize>);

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

    /// The norm `name`. Its weight is small, so it stays in f32.
    pub fn norm(&self, name: &str, len: usize, eps: f32) -> Result<Norm> {
        let weight = self.stored(&format!("{name}.weight"), &[len])?;
        Ok(Norm { weight: self.load(vec![weight], DType::F32)?, eps })
    }

    /// One linear layer that gives this rank's outputs of each of `layers` in turn, with their parts of the biases.
    pub fn by_outputs(&self, layers: &[Outputs], inputs: usize, bias: bool) -> Result<Linear> {
        let joined = |kind: &str, dims: usize| {
            let part = |(name, all, own): &Outputs| {
                Ok(self.stored(&format!("{name}.{kind}"), &[*all, inputs][..dims])?.narrow(0, own.clone())?)
            };
            self.load(layers.iter().map(part).collect::<Result<_>>()?, self.dtype)
        };
        Ok(plain(joined("weight", 2)?, bias.then(|| joined("bias", 1)).transpose()?))
    }

    /// The input features `own` of the `[N, K]` linear layer `name`, with the whole bias: coc-ops adds it once,
    /// after the sum.
    pub fn by_inputs(&self, name: &str, shape: [usize; 2], own: Range<usize>, bias: bool) -> Result<Linear> {
        let weight = self.stored(&format!("{name}.weight"), &shape)?.narrow(1, own)?;
        let bias =
            bias.then(|| self.load(vec![self.stored(&format!("{name}.bias"), &shape[..1])?], self.dtype));
        Ok(plain(self.load(vec![weight], self.dtype)?, bias.transpose()?))
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'_>> {
        let stored = self.checkpoint.tensor(name)?;
        ensure!(stored.shape() == shape, "config.json implies {shape:?}, but the checkpoint has {stored:?}");
        Ok(stored)
    }

    /// `parts`, stacked.
    fn load(&self, parts: Vec<StoredTensor>, dtype: DType) -> Result<Tensor> {
        let joined = JoinedTensor::new(0, parts)?;
        Ok(self.rank.create(dtype, joined.shape(), |out| joined.load_into(self.rank.context(), out))?)
    }
}

fn plain(weight: Tensor, bias: Option<Tensor>) -> Linear {
    Linear { weight, bias, activation: Activation::None, gated: false }
}
