//! A linear on sharded tensors: the placements choose the op.

use super::ShardedTensor;
use super::sharding::Placement::{Partial, Replicate, Shard};
use super::sharding::axes_sharding;
use crate::layers::check::check_shape;
use crate::layers::{Mesh, SequenceParallel};
use crate::{Activation, Error, Linear, Result, TensorView, WeightLayout};

/// A [`Linear`] whose weight and bias are sharded tensors. It only borrows.
#[derive(Clone, Copy, Debug)]
pub struct ShardedLinear<'a> {
    pub(in crate::layers) weight: &'a ShardedTensor,
    pub(in crate::layers) layout: WeightLayout,
    pub(in crate::layers) bias: Option<&'a ShardedTensor>,
    pub(in crate::layers) activation: Activation,
}

impl<'a> ShardedLinear<'a> {
    /// A weight with the given layout, no bias and no activation.
    pub fn new(weight: &'a ShardedTensor, layout: WeightLayout) -> Self {
        Self { weight, layout, bias: None, activation: Activation::None }
    }

    /// A weight stored as `[K, N]`.
    pub fn kn(weight: &'a ShardedTensor) -> Self {
        Self::new(weight, WeightLayout::Kn)
    }

    /// A weight stored as `[N, K]`.
    pub fn nk(weight: &'a ShardedTensor) -> Self {
        Self::new(weight, WeightLayout::Nk)
    }

    /// Adds `bias`, `[N]`, once. It is sharded where the weight's N is, and replicated elsewhere.
    #[must_use]
    pub fn bias(self, bias: &'a ShardedTensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Applies `activation` after the bias.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// This rank's linear, on the given views of its parameters.
    pub(in crate::layers) fn on(&self, weight: TensorView<'a>, bias: Option<TensorView<'a>>) -> Linear<'a> {
        let linear = Linear::new(weight, self.layout).activation(self.activation);
        bias.map_or(linear, |bias| linear.bias(bias))
    }

    /// The weight's dimensions for K and for N.
    fn dims(&self) -> (usize, usize) {
        if self.layout == WeightLayout::Kn { (0, 1) } else { (1, 0) }
    }
}

/// The op that a linear needs, with the mesh axes on which it communicates.
#[derive(Clone, Copy)]
enum LinearOp {
    Local,
    AllReduce(usize),
    Scatter(usize),
    Gather(usize),
    Grid { gather: usize, scatter: usize },
}

struct ShardedCall<'a> {
    mesh: &'a Mesh,
    input: &'a ShardedTensor,
    linear: &'a ShardedLinear<'a>,
    output: &'a ShardedTensor,
}

impl Mesh {
    /// Collective: `output [.., N] = input [.., K] x weight`, by the one fused op that the three's placements
    /// call for. If none fits, the error names the axis and says what would.
    pub fn linear(
        &self,
        input: &ShardedTensor,
        linear: &ShardedLinear,
        output: &mut ShardedTensor,
    ) -> Result<()> {
        let op = ShardedCall { mesh: self, input, linear, output }.choose_op();
        let (ShardedTensor { local: output, sharding }, (k, n)) = (output, linear.dims());
        let description = format_args!("on {input:?} with {linear:?} into {sharding}");
        self.collective("linear", description, op, |op| {
            let local = linear.on(linear.weight.local.view(), linear.bias.map(|bias| bias.local.view()));
            let [even_k, even_n] = [k, n].map(|dim| linear.weight.sharding.divides_evenly(dim));
            let input = &input.local;
            let batch = match input.shape() {
                [_sequence, batch @ .., _features] => batch.iter().product(),
                _ => 1,
            };
            match op {
                LinearOp::Local => self.context().pure_matmul(input, &local, output),
                LinearOp::AllReduce(axis) => {
                    self.spanning(1 << axis)?.matmul_all_reduce(input, &local.uneven(!even_k), output)
                }
                LinearOp::Scatter(axis) => SequenceParallel::new(&self.spanning(1 << axis)?)
                    .batch(batch)
                    .equal_shards(even_k)
                    .trailing(input, &local, output),
                LinearOp::Gather(axis) => SequenceParallel::new(&self.spanning(1 << axis)?)
                    .batch(batch)
                    .equal_shards(even_n)
                    .leading(input, &[local], &mut [output.view_mut()]),
                LinearOp::Grid { gather, scatter } => {
                    let (domain, grid) = self.grid_on(gather, scatter)?;
                    let local = local.uneven(!(even_k && even_n));
                    domain.all_gather_matmul_reduce_scatter(input, &local, output, grid)
                }
            }
        })
    }
}

impl ShardedCall<'_> {
    /// It rests on global shapes and placements alone, so all ranks find the same op or error.
    fn choose_op(&self) -> Result<LinearOp> {
        self.check_shapes()?;
        let mut op = LinearOp::Local;
        for (axis, name) in self.mesh.axes.names.iter().enumerate() {
            let on_axis =
                self.op_on(axis).map_err(|why| Error::invalid(format!("on axis {name:?} {why}")))?;
            op = match (op, on_axis) {
                (only, LinearOp::Local) | (LinearOp::Local, only) => only,
                (LinearOp::Gather(gather), LinearOp::Scatter(scatter))
                | (LinearOp::Scatter(scatter), LinearOp::Gather(gather)) => {
                    LinearOp::Grid { gather, scatter }
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "axis {name:?} and an earlier one both need communication, but only a gather on one axis \
                         fuses with a scatter on another; redistribute the input, or leave the output Partial"
                    )));
                }
            };
        }
        self.check_rows(op)?;
        self.mesh.context().check_gemm(self.input.dtype(), self.linear.activation)?;
        Ok(op)
    }

    fn check_shapes(&self) -> Result<()> {
        let (&Self { mesh, input, output, .. }, &ShardedLinear { weight, layout, bias, .. }) =
            (self, self.linear);
        let operands =
            [("input", Some(input)), ("weight", Some(weight)), ("bias", bias), ("output", Some(output))];
        for (name, tensor) in operands {
            let Some(tensor) = tensor else { continue };
            mesh.check_operand(format_args!("the {name}"), tensor, input.dtype())?;
        }
        let ((k, n), last) = (self.linear.dims(), input.shape().len() - 1);
        if weight.shape().len() != 2 || weight.shape()[k] != input.shape()[last] {
            return Err(Error::invalid(format!(
                "the {layout} weight {:?} must be a matrix that takes the features of the input {:?}",
                weight.shape(),
                input.shape()
            )));
        }
        let n = weight.shape()[n];
        bias.map_or(Ok(()), |bias| check_shape("the bias", bias.shape(), &[n]))?;
        // Only a refusal may build the expected shape, since a warm call allocates nothing.
        if output.shape().split_last() == Some((&n, &input.shape()[..last])) {
            return Ok(());
        }
        check_shape("the output", output.shape(), &[&input.shape()[..last], &[n]].concat())
    }

    fn op_on(&self, axis: usize) -> Result<LinearOp, String> {
        let [input, weight, output] =
            [self.input, self.linear.weight, self.output].map(|t| t.placements()[axis]);
        let ((k, n), last) = (self.linear.dims(), self.input.shape().len() - 1);
        let (by_k, by_n, features) = (weight == Shard(k), weight == Shard(n), Shard(last));
        let expected_bias = if by_n { Shard(0) } else { Replicate };
        if let Some(bias) =
            self.linear.bias.map(|bias| bias.placements()[axis]).filter(|&bias| bias != expected_bias)
        {
            return Err(format!(
                "the bias is {bias:?}, but with a {weight:?} weight it must be {expected_bias:?}"
            ));
        }
        if output == Partial && (self.linear.bias.is_some() || self.linear.activation != Activation::None) {
            return Err("the output is Partial, but a bias or an activation must follow the sum".into());
        }
        // Whether the output is what a rank computes from all rows and all input features.
        let whole = output == if by_n { features } else { Replicate };
        let of_rows = |placement| matches!(placement, Shard(dim) if dim < last);
        let moved = |rows, op| match rows == Shard(0) {
            true => Ok(op),
            false => Err(format!(
                "{rows:?} would be gathered or scattered, but only the first dimension can be: put the sequence first"
            )),
        };
        let needs = match input {
            _ if weight == Partial => return Err("the weight is Partial; redistribute it first".into()),
            _ if by_k != (input == features) => {
                format!("the input's {features:?} and the weight's {:?} divide K, and go together", Shard(k))
            }
            _ if by_k && output == Partial => return Ok(LinearOp::Local),
            _ if by_k && output == Replicate => return Ok(LinearOp::AllReduce(axis)),
            _ if by_k && of_rows(output) => return moved(output, LinearOp::Scatter(axis)),
            _ if by_k => {
                "the output of a divided K is Partial, Replicate, or a shard of the first dimension".into()
            }
            _ if !by_n && output == input => return Ok(LinearOp::Local),
            Replicate if whole => return Ok(LinearOp::Local),
            Shard(_) if whole => return moved(input, LinearOp::Gather(axis)),
            Partial => "a Partial input needs a Replicate weight and a Partial output".into(),
            _ if by_n => format!("the output of a divided N is {features:?}"),
            Replicate | Shard(_) => {
                "with a Replicate weight, the output is placed as the input, or Replicate".into()
            }
        };
        Err(format!("no op takes a {input:?} input and a {weight:?} weight to a {output:?} output: {needs}"))
    }

    /// Checks that the blocks of the first dimension are those that the op moves.
    fn check_rows(&self, op: LinearOp) -> Result<()> {
        let (gather, scatter) = match op {
            LinearOp::Gather(axis) => (Some(axis), None),
            LinearOp::Scatter(axis) => (None, Some(axis)),
            LinearOp::Grid { gather, scatter } => (Some(gather), Some(scatter)),
            LinearOp::Local | LinearOp::AllReduce(_) => return Ok(()),
        };
        for (name, tensor, axis) in [("input", self.input, gather), ("output", self.output, scatter)] {
            let Some(axis) = axis else { continue };
            let names = &self.mesh.axes.names;
            if let Some(later) = axes_sharding(tensor.placements(), 0).find(|&other| other > axis) {
                return Err(Error::invalid(format!(
                    "the {name}'s rows move along axis {:?}, so the later axis {:?} cannot divide them too",
                    names[axis], names[later]
                )));
            }
            if matches!(op, LinearOp::Grid { .. }) && !tensor.sharding.divides_evenly(0) {
                return Err(Error::invalid(format!(
                    "the 2D op needs equal row blocks, but axis {:?} divides the {name} {tensor:?} unevenly",
                    names[axis]
                )));
            }
        }
        Ok(())
    }
}
