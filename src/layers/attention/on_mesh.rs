//! Attention on sharded tensors: the rules for their placements.

use std::ops::Range;

use coc_core::require;

use super::Attention;
use crate::layers::Placement::{Partial, Replicate, Shard};
use crate::layers::batched::check_scale;
use crate::layers::check::check_shape;
use crate::layers::kernels::reshaped;
use crate::layers::{Heads, Mesh, Placement, ShardedLinear, ShardedTensor};
use crate::{Activation, DType, Error, Linear, Result, TensorView, WeightLayout, row_block};

/// What the parameters of one layer must agree on.
struct Rules<'m> {
    mesh: &'m Mesh,
    axis: usize,
    heads: Heads,
    dtype: DType,
    hidden: usize,
}

impl Mesh {
    /// Collective: attention with its heads divided along `axis`, whose domain then runs all its calls.
    ///
    /// | Linear | Its heads' features, which are also its bias's shape | Placement on `axis` |
    /// |---|---|---|
    /// | packed QKV | `[3, heads, dim]` | a shard of `heads` |
    /// | Q | `[heads, dim]` | a shard of `heads` |
    /// | K, V | `[KV heads, dim]` | a shard of `KV heads` if that is what each rank reads, or `Replicate` |
    /// | output | `[heads, dim]`; its bias is `[N]` and `Replicate` | a shard of `heads` |
    ///
    /// A weight has those dimensions and one for the hidden features, in the order that its layout states.
    /// On other axes everything is `Replicate`. An error names the tensor and the axis at fault.
    pub fn attention<'a>(
        &self,
        axis: &str,
        heads: Heads,
        qkv: &[ShardedLinear<'a>],
        output: &ShardedLinear<'a>,
    ) -> Result<Attention<'a>> {
        let prepare = || {
            let axis = self.axes.find(axis)?;
            let ([first] | [first, _, _]) = qkv else {
                return Err(Error::invalid(format!(
                    "the QKV projection is 1 linear or 3, not {}",
                    qkv.len()
                )));
            };
            let hidden = hidden_of(first, first.layout == WeightLayout::Kn);
            let rules = Rules { mesh: self, axis, heads, dtype: first.weight.dtype(), hidden };
            let (domain, output) = (self.spanning(1 << axis)?, rules.output(output)?);
            let attention = match qkv {
                [q, k, v] => {
                    let qkv = [rules.query("Q", q, &[])?, rules.kv("K", k)?, rules.kv("V", v)?];
                    Attention::new(&domain, heads, &qkv, &output)
                }
                _ if heads.group > 1 => {
                    return Err(Error::invalid("grouped-query heads need separate Q, K and V weights"));
                }
                _ => Attention::new(&domain, heads, &[rules.query("QKV", first, &[3])?], &output),
            };
            Ok(Attention { mesh: Some((self.clone(), axis)), ..attention })
        };
        let description = format_args!("along {axis:?} with {heads:?}, {qkv:?} and {output:?}");
        self.collective("attention", description, prepare(), Ok)
    }
}

impl Attention<'_> {
    /// Collective over the mesh, for a layer from [`Mesh::attention`]: [`forward`](Self::forward) on a sharded
    /// `input [batch, S, hidden]`, into a new tensor with the same placements.
    ///
    /// Axes other than the heads' may shard the batch. Nothing else may be sharded, and nothing `Partial`.
    pub fn forward_sharded(&self, input: &ShardedTensor) -> Result<ShardedTensor> {
        let Some((mesh, head_axis)) = &self.mesh else {
            return Err(self.refuse(Error::invalid("a sharded input needs a layer from `Mesh::attention`")));
        };
        let prepare = || {
            mesh.check_operand("the input", input, self.output.weight().dtype())?;
            let hidden = self.projections().next().map_or(0, |(linear, _)| linear.k());
            let (batch, length) = match *input.shape() {
                [batch, length, features] if features == hidden => (batch, length),
                ref shape => {
                    let fault = format!("the input is {shape:?}, but must be [batch, S, {hidden}]");
                    return Err(Error::invalid(fault));
                }
            };
            for (axis, &placement) in input.placements().iter().enumerate() {
                let why = match placement {
                    Replicate => continue,
                    Shard(0) if axis != *head_axis => continue,
                    Shard(0) => "that axis divides the heads, so its ranks need the same batch",
                    Shard(1) => "attention needs whole sequences",
                    Shard(_) => "the QKV projection needs all hidden features",
                    Partial => "attention is not linear, so the sum must come first",
                };
                let name = &mesh.axes.names[axis];
                return Err(Error::invalid(format!(
                    "the input is {placement:?} on axis {name:?}, but {why}"
                )));
            }
            self.ctx.check_gemm(input.dtype(), Activation::None)?;
            check_scale(self.scale)?;
            mesh.zeros(input.dtype(), &[batch, length, self.output.n()], input.placements())
        };
        let description = format_args!("on {input:?} with scale {} and causal {}", self.scale, self.causal);
        mesh.collective("attention", description, prepare(), |mut output| {
            self.forward(input.local(), input.local().shape()[0], output.local_mut()).map(|()| output)
        })
    }
}

/// The extent of the weight's dimension for the hidden features.
fn hidden_of(linear: &ShardedLinear, comes_first: bool) -> usize {
    let shape = linear.weight.shape();
    shape[if comes_first { 0 } else { shape.len() - 1 }]
}

/// The dimensions of a weight that hold its heads' features.
struct Features {
    shape: Vec<usize>,
    /// Which of them counts the heads, if the head axis shards it.
    sharded: Option<usize>,
    /// What this rank uses of the features that it holds.
    used: Option<Range<usize>>,
}

impl Rules<'_> {
    fn query<'a>(&self, name: &str, linear: &ShardedLinear<'a>, leading: &[usize]) -> Result<Linear<'a>> {
        let shape = [leading, &[self.heads.query().len(), self.heads.dim()]].concat();
        self.projection(name, linear, &Features { shape, sharded: Some(leading.len()), used: None })
    }

    fn kv<'a>(&self, name: &str, linear: &ShardedLinear<'a>) -> Result<Linear<'a>> {
        let (ranks, count) = (self.mesh.shape()[self.axis], self.heads.kv().len());
        let shape = vec![count, self.heads.dim()];
        if linear.weight.placements().get(self.axis) == Some(&Replicate) {
            let used = self.heads.shard(ranks, self.mesh.coordinate()[self.axis]).kv_features();
            return self.projection(name, linear, &Features { shape, sharded: None, used: Some(used) });
        }
        let local = self.projection(name, linear, &Features { shape, sharded: Some(0), used: None })?;
        let read_by = |at| self.heads.shard(ranks, at).kv();
        match (0..ranks).find(|&at| !read_by(at).eq(row_block(count, ranks, at))) {
            None => Ok(local),
            Some(at) => Err(Error::invalid(format!(
                "the {name} weight is sharded on axis {:?}, where position {at} holds the KV heads {:?} but reads \
                 {:?}: make it Replicate",
                self.mesh.axes.names[self.axis],
                row_block(count, ranks, at),
                read_by(at)
            ))),
        }
    }

    /// A linear from the hidden features to `features`.
    fn projection<'a>(
        &self,
        name: &str,
        linear: &ShardedLinear<'a>,
        features: &Features,
    ) -> Result<Linear<'a>> {
        let weight =
            self.weight(name, linear.weight, self.hidden, linear.layout == WeightLayout::Kn, features)?;
        let bias = linear.bias.map(|bias| {
            let placement = features.sharded.map_or(Replicate, Shard);
            self.check(&format!("the {name} bias"), bias, &features.shape, placement)?;
            let count = bias.local().shape().iter().product();
            reshaped(bias.local().view(), 1, count)?.slice_cols(features.used.clone().unwrap_or(0..count))
        });
        Ok(linear.on(weight, bias.transpose()?))
    }

    fn output<'a>(&self, linear: &ShardedLinear<'a>) -> Result<Linear<'a>> {
        let hidden_first = linear.layout == WeightLayout::Nk;
        let (hidden, shape) =
            (hidden_of(linear, hidden_first), vec![self.heads.query().len(), self.heads.dim()]);
        let features = Features { shape, sharded: Some(0), used: None };
        let weight = self.weight("output", linear.weight, hidden, hidden_first, &features)?;
        linear.bias.map_or(Ok(()), |bias| self.check("the output bias", bias, &[hidden], Replicate))?;
        Ok(linear.on(weight, linear.bias.map(|bias| bias.local().view())))
    }

    /// This rank's matrix of a weight that has `features` and `hidden`.
    fn weight<'a>(
        &self,
        name: &str,
        weight: &'a ShardedTensor,
        hidden: usize,
        hidden_first: bool,
        features: &Features,
    ) -> Result<TensorView<'a>> {
        let mut shape = features.shape.clone();
        shape.insert(if hidden_first { 0 } else { shape.len() }, hidden);
        let placement = features.sharded.map_or(Replicate, |dim| Shard(dim + usize::from(hidden_first)));
        self.check(&format!("the {name} weight"), weight, &shape, placement)?;
        let local = weight.local();
        let count = local.shape()[usize::from(hidden_first)..][..features.shape.len()].iter().product();
        let used = features.used.clone().unwrap_or(0..count);
        match hidden_first {
            true => reshaped(local.view(), hidden, count)?.slice_cols(used),
            false => reshaped(local.view(), count, hidden)?.slice_rows(used),
        }
    }

    fn check(&self, name: &str, tensor: &ShardedTensor, shape: &[usize], on_heads: Placement) -> Result<()> {
        self.mesh.check_operand(name, tensor, self.dtype)?;
        check_shape(name, tensor.shape(), shape)?;
        for (axis, &actual) in tensor.placements().iter().enumerate() {
            let axis_name = &self.mesh.axes.names[axis];
            let expected = if axis == self.axis { on_heads } else { Replicate };
            require!(
                actual == expected,
                "{name} is {actual:?} on axis {axis_name:?}, but must be {expected:?}"
            )?;
        }
        Ok(())
    }
}
