//! Reads this rank's parts of a checkpoint: linears as prepared weights, and the rest into candle's storage.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use coc_ops::layers::{Checkpoint, JoinedTensor, StoredLinear, StoredTensor};
use coc_ops::{Activation, DType, PreparedWeight, row_block};

use crate::adapter::{Linear, Norm, Rank};
use crate::embedding::Embedding;
use crate::quantise::Quantise;

/// A linear layer's name, the number of its output features, and those that this rank holds.
pub type Outputs = (String, usize, Range<usize>);

/// Each read states the whole tensor's shape, so a configuration that does not fit is never sliced wrongly.
pub struct Shards<'a> {
    checkpoint: Checkpoint,
    rank: &'a Rank,
    dtype: DType,
    quantise: Option<Quantise>,
}

impl<'a> Shards<'a> {
    pub fn open(path: &Path, rank: &'a Rank, dtype: DType, quantise: Option<Quantise>) -> Result<Self> {
        Ok(Self { checkpoint: Checkpoint::open(path)?, rank, dtype, quantise })
    }

    /// Whether the module `name` has any tensor.
    pub fn has(&self, name: &str) -> bool {
        self.checkpoint
            .names()
            .any(|tensor| tensor.strip_prefix(name).is_some_and(|rest| rest.starts_with('.')))
    }

    /// The norm `name`. Its weight is small, so it stays in f32.
    pub fn norm(&self, name: &str, len: usize, eps: f32) -> Result<Norm> {
        let weight = self.stored(&format!("{name}.weight"), &[len])?;
        Ok(Norm { weight: self.load(vec![weight], DType::F32)?, eps })
    }

    /// The `[vocab, hidden]` embedding `name`, which keeps the checkpoint open.
    pub fn into_embedding(self, name: &str, shape: [usize; 2]) -> Result<Embedding> {
        let name = format!("{name}.weight");
        self.stored(&name, &shape)?;
        Ok(Embedding { checkpoint: self.checkpoint, name, dtype: self.dtype })
    }

    /// This rank's rows of the LM head.
    pub fn head(&self, head: Outputs, hidden: usize) -> Result<Linear> {
        Ok(plain(self.weight(&[head], hidden, 0..hidden, self.quantise.and(Some(Quantise::Head)))?, None))
    }

    /// This rank's input features of the `[N, K]` linear layer `name`, in whole groups if it is quantised.
    pub fn input_shard(&self, name: &str, shape: [usize; 2]) -> Result<Range<usize>> {
        let (linear, ctx) = (self.linear(name, shape)?, self.rank.context());
        let Some(group) = self.quantise.and_then(Quantise::group) else {
            return Ok(linear.input_shard(ctx.size(), ctx.rank()));
        };
        let groups = row_block(linear.k().div_ceil(group), ctx.size(), ctx.rank());
        Ok(linear.k().min(groups.start * group)..linear.k().min(groups.end * group))
    }

    /// One linear layer that gives this rank's outputs of each of `layers` in turn, with their parts of the biases.
    pub fn by_outputs(&self, layers: &[Outputs], inputs: usize, bias: bool) -> Result<Linear> {
        let weight = self.weight(layers, inputs, 0..inputs, self.quantise)?;
        Ok(plain(weight, bias.then(|| self.bias(layers)).transpose()?))
    }

    /// The input features `own` of the `[N, K]` linear layer `name`, with the whole bias: coc-ops adds it once,
    /// after the sum.
    pub fn by_inputs(&self, name: &str, [n, k]: [usize; 2], own: Range<usize>, bias: bool) -> Result<Linear> {
        let whole = [(name.to_owned(), n, 0..n)];
        Ok(plain(self.weight(&whole, k, own, self.quantise)?, bias.then(|| self.bias(&whole)).transpose()?))
    }

    /// The features `inputs`, out of `k`, of the stacked `layers`.
    fn weight(
        &self,
        layers: &[Outputs],
        k: usize,
        inputs: Range<usize>,
        quantise: Option<Quantise>,
    ) -> Result<PreparedWeight> {
        let part =
            |(name, all, own): &Outputs| Ok(self.linear(name, [*all, k])?.narrow_outputs(own.clone())?);
        let joined = StoredLinear::join(layers.iter().map(part).collect::<Result<Vec<_>>>()?)?;
        let ctx = self.rank.context();
        Ok(match quantise {
            Some(quantise) => quantise.prepare(ctx, &self.own_rows(layers, "weight", &[k])?, inputs)?,
            None => joined.narrow_inputs(inputs)?.prepare(ctx, self.dtype)?,
        })
    }

    fn bias(&self, layers: &[Outputs]) -> Result<Tensor> {
        self.load(self.own_rows(layers, "bias", &[])?, self.dtype)
    }

    fn linear(&self, name: &str, shape: [usize; 2]) -> Result<StoredLinear<'_>> {
        let linear = self.checkpoint.linear(name)?;
        ensure!(
            [linear.n(), linear.k()] == shape,
            "config.json implies {shape:?}, but the checkpoint has {linear:?}"
        );
        let is_twice = linear.is_quantised() && self.quantise.is_some();
        ensure!(!is_twice, "--quantize needs float weights, but {name} is quantised already");
        Ok(linear)
    }

    /// This rank's rows of each layer's tensor `kind`, whose other dimensions are `rest`.
    fn own_rows(&self, layers: &[Outputs], kind: &str, rest: &[usize]) -> Result<Vec<StoredTensor<'_>>> {
        let part = |(name, all, own): &Outputs| {
            Ok(self.stored(&format!("{name}.{kind}"), &[&[*all], rest].concat())?.narrow(0, own.clone())?)
        };
        layers.iter().map(part).collect()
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

fn plain(weight: PreparedWeight, bias: Option<Tensor>) -> Linear {
    Linear { weight, bias, activation: Activation::None, gated: false }
}
