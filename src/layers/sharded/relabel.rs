//! The view that changes the sharded dimension without moving data.

use std::ops::{Deref, DerefMut};

use coc_core::require;

use super::ShardedTensor;
use super::sharding::{Placement, Sharding};
use crate::layers::mesh::coordinate_at;
use crate::{Error, Result};

/// A [`ShardedTensor`] whose local elements go, for now, by another shape and sharded dimension.
///
/// **This is no reshape of the global tensor.** Each rank keeps its elements, so the global order changes,
/// and the result is right only once the relabelling is undone. Dropping this undoes it.
#[derive(Debug)]
pub struct Relabelled<'a> {
    tensor: &'a mut ShardedTensor,
    before: Sharding,
    during: Sharding,
}

impl ShardedTensor {
    /// Views each rank's elements as its part of the global `shape`, with mesh axis `axis` sharding
    /// dimension `dim` of that. Nothing is copied or sent.
    ///
    /// One extent may be -1, to be inferred, and a negative `dim` counts from the end of `shape`. If `axis`
    /// does not shard the tensor, its placement stays, as those of the other axes do. If the elements of
    /// any rank do not fit, that is the same error on all ranks.
    pub fn relabel(&mut self, axis: &str, dim: isize, shape: &[isize]) -> Result<Relabelled<'_>> {
        let during = relabelled(&self.sharding, axis, dim, shape)
            .map_err(|error| error.context(format_args!("cannot relabel {self:?}")))?;
        self.local.set_shape(&during.local_shape())?;
        let before = std::mem::replace(&mut self.sharding, during.clone());
        Ok(Relabelled { tensor: self, before, during })
    }
}

fn relabelled(old: &Sharding, axis: &str, dim: isize, shape: &[isize]) -> Result<Sharding> {
    let axis = old.axes.find(axis)?;
    let shape = infer_extents(shape, old.shape.iter().product())?;
    let origin = if dim < 0 { shape.len() } else { 0 };
    let counted = origin.checked_add_signed(dim).filter(|&dim| dim < shape.len());
    let dim = counted.ok_or_else(|| Error::invalid(format!("{shape:?} has no dimension {dim}")))?;
    let mut placements = old.placements().to_vec();
    if let Placement::Shard(sharded) = &mut placements[axis] {
        *sharded = dim;
    }
    let new = Sharding::new(&old.axes, &shape, &placements)?;
    for (position, rank) in old.axes.ranks.iter().enumerate() {
        let coordinate = coordinate_at(&old.axes.sizes, position);
        let [has, needs] = [old, &new].map(|sharding| -> usize {
            (0..sharding.shape.len()).map(|dim| sharding.range(dim, &coordinate).len()).product()
        });
        require!(has == needs, "rank {rank} has {has} elements, but its part of {new} has {needs}")?;
    }
    Ok(new)
}

/// `shape` with its -1, if it has one, replaced so that it has `count` elements.
fn infer_extents(shape: &[isize], count: usize) -> Result<Vec<usize>> {
    let given = || shape.iter().filter_map(|&extent| usize::try_from(extent).ok());
    let known = given().fold(1_usize, usize::saturating_mul);
    let inferred = match shape.len() - given().count() {
        0 if known == count => 1,
        1 if shape.contains(&-1) && known > 0 && count.is_multiple_of(known) => count / known,
        _ => {
            return Err(Error::invalid(format!(
                "{shape:?} does not hold {count} elements in exactly one way; at most one extent may be -1"
            )));
        }
    };
    Ok(shape.iter().map(|&extent| usize::try_from(extent).unwrap_or(inferred)).collect())
}

impl Relabelled<'_> {
    /// The inverse: gives the tensor its own shape and placements again, with whatever was written to it.
    pub fn restore(self) {}
}

impl Drop for Relabelled<'_> {
    fn drop(&mut self) {
        let Self { tensor, before, during } = self;
        // Another tensor may have been moved in. Unless it fits, it keeps its own labels.
        if tensor.sharding == *during && tensor.local.set_shape(&before.local_shape()).is_ok() {
            std::mem::swap(&mut tensor.sharding, before);
        }
    }
}

impl Deref for Relabelled<'_> {
    type Target = ShardedTensor;

    fn deref(&self) -> &ShardedTensor {
        self.tensor
    }
}

impl DerefMut for Relabelled<'_> {
    fn deref_mut(&mut self) -> &mut ShardedTensor {
        self.tensor
    }
}
