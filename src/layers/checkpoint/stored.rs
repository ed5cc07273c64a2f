//! A tensor in a checkpoint, and the choice of a part of it.

use std::ops::Range;
use std::{fmt, slice};

use super::file::{TensorFile, dtype_stored_as};
use super::read::{Reading, Source};
use crate::layers::part::Part;
use crate::layers::{Mesh, Placement, ShardedTensor};
use crate::{Context, DType, Error, Result, Tensor, TensorViewMut};

/// A tensor of a [`Checkpoint`](super::Checkpoint), or a part of one. Only that part is ever read.
#[derive(Clone)]
pub struct StoredTensor<'a> {
    pub(super) source: Source<'a>,
}

impl<'a> StoredTensor<'a> {
    pub(super) fn new(file: &'a TensorFile, name: &'a str, is_scaled: bool) -> Result<Self> {
        let info = file.info(name)?;
        Ok(Self { source: Source { file, name, info, part: Part::whole(&info.shape), is_scaled } })
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.source.part.shape
    }

    /// The dtype in which it is stored, if that is one of ours. Others cannot be loaded.
    pub fn dtype(&self) -> Option<DType> {
        dtype_stored_as(self.source.info.dtype)
    }

    /// The same elements in another shape, such as one with a dimension for the heads. It must come
    /// before [`narrow`](Self::narrow).
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let count =
            |shape: &[usize]| shape.iter().try_fold(1_usize, |count, &extent| count.checked_mul(extent));
        if !self.source.part.is_whole() || count(shape) != count(self.shape()) {
            return Err(Error::invalid(format!(
                "{self:?} cannot take the shape {shape:?}: that must hold all of the stored tensor's elements"
            )));
        }
        Ok(self.with_part(Part::whole(shape)))
    }

    /// Only `range` of dimension `dim`: of a matrix, 0 selects rows and 1 columns.
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Result<Self> {
        if self.source.part.shape.get(dim).is_none_or(|&extent| range.start > range.end || range.end > extent)
        {
            return Err(Error::invalid(format!("{self:?} has no range {range:?} in dimension {dim}")));
        }
        self.source.part.narrow(dim, range);
        Ok(self)
    }

    /// Reads it into a new tensor of `dtype` on the context's device.
    ///
    /// Conversion rounds to nearest. A finite value too large for `dtype` is an error.
    pub fn load(&self, ctx: &Context, dtype: DType) -> Result<Tensor> {
        self.alone().load(ctx, dtype)
    }

    /// The same into `target`, in its dtype. `target` is written only once all has been read.
    pub fn load_into<'t>(&self, ctx: &Context, target: impl Into<TensorViewMut<'t>>) -> Result<()> {
        self.alone().load_into(ctx, target.into())
    }

    /// Reads just this rank's shard of it under `placements`, one for each axis of `mesh`.
    pub fn load_sharded(&self, mesh: &Mesh, dtype: DType, placements: &[Placement]) -> Result<ShardedTensor> {
        let tensor = mesh.zeros(dtype, self.shape(), placements);
        let mut tensor = tensor.map_err(|error| self.alone().with_name(error))?;
        if let Some(part) = tensor.own_part_of(self.source.part.clone()) {
            self.with_part(part).load_into(mesh.context(), tensor.local_mut())?;
        }
        Ok(tensor)
    }

    fn with_part(&self, part: Part) -> Self {
        Self { source: Source { part, ..self.source } }
    }

    /// A scalar loads as one element.
    fn alone(&self) -> Reading<'_> {
        let shape = if self.shape().is_empty() { &[1] } else { self.shape() };
        Reading { sources: slice::from_ref(&self.source), dim: 0, shape }
    }
}

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}
