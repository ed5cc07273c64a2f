//! Which elements of a global tensor each position of a mesh holds.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use coc_core::limits::{MAX_ELEMENTS, MAX_EXTENT};

use coc_core::require;

use crate::layers::mesh::{Axes, MAX_AXES};
use crate::{Error, Result, row_block};

/// How a tensor lies along one axis of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// The ranks divide this dimension as [`row_block`] does. Where several axes shard one dimension,
    /// each divides the block that the axes before it left.
    Shard(usize),
    /// Every rank has the same values.
    Replicate,
    /// The values are the sum of what the ranks have.
    Partial,
}

/// A placement for each axis, and `Replicate` past the last.
pub(super) type Placements = [Placement; MAX_AXES];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sharding {
    pub axes: Arc<Axes>,
    pub shape: Vec<usize>,
    pub placements: Placements,
}

impl Sharding {
    pub fn new(axes: &Arc<Axes>, shape: &[usize], given: &[Placement]) -> Result<Self> {
        require!(
            given.len() == axes.names.len(),
            "{given:?} must have one placement for each of {:?}",
            axes.names
        )?;
        // Counting an empty dimension as 1 keeps every product of extents within the limit too.
        let count = shape.iter().fold(1_u64, |count, &extent| count.saturating_mul(extent.max(1) as u64));
        if shape.is_empty() || count > MAX_ELEMENTS || shape.iter().any(|&extent| extent > MAX_EXTENT) {
            return Err(Error::invalid(format!(
                "shape {shape:?} must have a dimension, extents up to {MAX_EXTENT} and up to {MAX_ELEMENTS} elements"
            )));
        }
        let mut placements = [Placement::Replicate; MAX_AXES];
        for (axis, &placement) in given.iter().enumerate() {
            if matches!(placement, Placement::Shard(dim) if dim >= shape.len()) {
                let name = &axes.names[axis];
                return Err(Error::invalid(format!(
                    "{placement:?} on axis {name:?} names no dimension of {shape:?}"
                )));
            }
            placements[axis] = placement;
        }
        Ok(Self { axes: axes.clone(), shape: shape.to_vec(), placements })
    }

    pub fn placements(&self) -> &[Placement] {
        &self.placements[..self.axes.sizes.len()]
    }

    /// What the rank at `coordinate` holds of dimension `dim`.
    pub fn range(&self, dim: usize, coordinate: &[usize]) -> Range<usize> {
        self.range_under(&self.placements, dim, coordinate)
    }

    /// The same for a tensor of this shape with other `placements`.
    pub fn range_under(&self, placements: &Placements, dim: usize, coordinate: &[usize]) -> Range<usize> {
        axes_sharding(placements, dim).fold(0..self.shape[dim], |range, axis| {
            let block = row_block(range.len(), self.axes.sizes[axis], coordinate[axis]);
            range.start + block.start..range.start + block.end
        })
    }

    pub fn local_shape(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|dim| self.range(dim, &self.axes.coordinate).len()).collect()
    }

    /// Whether all ranks hold as much of dimension `dim`.
    pub fn divides_evenly(&self, dim: usize) -> bool {
        let shards = axes_sharding(&self.placements, dim).map(|axis| self.axes.sizes[axis]);
        self.shape[dim].is_multiple_of(shards.product())
    }
}

pub(super) fn axes_sharding(placements: &[Placement], dim: usize) -> impl Iterator<Item = usize> {
    (0..placements.len()).filter(move |&axis| placements[axis] == Placement::Shard(dim))
}

impl fmt::Display for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} as {:?}", self.shape, self.placements())
    }
}
