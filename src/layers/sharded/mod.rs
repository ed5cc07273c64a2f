//! Tensors that are spread over a mesh.

mod linear;
mod redistribute;
mod relabel;
mod sharding;

use std::fmt;

use coc_core::require;

use super::Mesh;
use super::check::check_dtype;
use super::part::Part;
use crate::{DType, Element, Result, Tensor, TensorView, TensorViewMut};
pub use linear::ShardedLinear;
pub use relabel::Relabelled;
pub use sharding::Placement;
use sharding::Sharding;

/// This rank's part of a tensor, with the global shape and a [`Placement`] for each axis of a [`Mesh`].
pub struct ShardedTensor {
    local: Tensor,
    sharding: Sharding,
}

/// Sharded tensors. None of these is collective. `shape` is global, and there is a placement for each axis.
impl Mesh {
    /// A sharded tensor of zeros.
    pub fn zeros(&self, dtype: DType, shape: &[usize], placements: &[Placement]) -> Result<ShardedTensor> {
        let sharding = Sharding::new(&self.axes, shape, placements)?;
        Ok(ShardedTensor { local: self.context().zeros(dtype, &sharding.local_shape())?, sharding })
    }

    /// This rank's part of the host's `data`, which is the whole tensor in row-major order.
    pub fn tensor<T: Element>(
        &self,
        data: &[T],
        shape: &[usize],
        placements: &[Placement],
    ) -> Result<ShardedTensor> {
        TensorView::new(data, shape)?;
        let mut tensor = self.zeros(T::DTYPE, shape, placements)?;
        if let Some(part) = tensor.own_part_of(Part::whole(shape)) {
            let own = Vec::from_iter(part.runs().flat_map(|run| &data[run]).copied());
            self.context().copy(TensorView::new(&own, &part.shape)?, tensor.local_mut())?;
        }
        Ok(tensor)
    }

    /// A sharded tensor whose part on this rank is `local`. The global shape is never guessed from it,
    /// since shards may be uneven.
    pub fn from_local(
        &self,
        local: Tensor,
        shape: &[usize],
        placements: &[Placement],
    ) -> Result<ShardedTensor> {
        let sharding = Sharding::new(&self.axes, shape, placements)?;
        let (expected, device) = (sharding.local_shape(), self.context().device());
        require!(
            (local.shape(), local.device()) == (&expected[..], device),
            "the local tensor is {local:?}, but at {:?} the part of {sharding} is {expected:?} on {device}",
            self.coordinate()
        )?;
        Ok(ShardedTensor { local, sharding })
    }

    /// Checks that the operand `name` lies on this mesh and has `dtype`, which must be a float.
    pub(super) fn check_operand(
        &self,
        name: impl fmt::Display,
        tensor: &ShardedTensor,
        dtype: DType,
    ) -> Result<()> {
        let is_here = tensor.sharding.axes == self.axes && tensor.local.device() == self.context().device();
        require!(is_here, "{name} is on another mesh")?;
        dtype.float()?;
        check_dtype(name, tensor.dtype(), dtype)
    }
}

impl ShardedTensor {
    /// The global shape.
    pub fn shape(&self) -> &[usize] {
        &self.sharding.shape
    }

    /// The strides, in elements, of the global tensor in row-major order.
    pub fn strides(&self) -> Vec<usize> {
        let after = |dim: usize| self.shape()[dim + 1..].iter().map(|&extent| extent.max(1)).product();
        (0..self.shape().len()).map(after).collect()
    }

    /// Its placement on each axis of the mesh.
    pub fn placements(&self) -> &[Placement] {
        self.sharding.placements()
    }

    /// The elements' type.
    pub fn dtype(&self) -> DType {
        self.local.dtype()
    }

    /// This rank's part.
    pub fn local(&self) -> &Tensor {
        &self.local
    }

    /// This rank's part, for writing.
    pub fn local_mut(&mut self) -> TensorViewMut<'_> {
        self.local.view_mut()
    }

    /// This rank's part, without the rest.
    pub fn into_local(self) -> Tensor {
        self.local
    }

    /// What this rank holds of `whole`, which has the global shape. On a `Partial` axis, only the
    /// first rank holds anything.
    pub(super) fn own_part_of(&self, mut whole: Part) -> Option<Part> {
        let coordinate = &self.sharding.axes.coordinate;
        (0..self.shape().len()).for_each(|dim| whole.narrow(dim, self.sharding.range(dim, coordinate)));
        let holds = |(placement, &at): (&Placement, &usize)| *placement != Placement::Partial || at == 0;
        self.placements().iter().zip(coordinate).all(holds).then_some(whole)
    }
}

impl fmt::Debug for ShardedTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype(), self.sharding)
    }
}
