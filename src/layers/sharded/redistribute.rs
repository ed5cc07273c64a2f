//! Changes of placement, one mesh axis at a time.

use super::ShardedTensor;
use super::sharding::Placement::{Partial, Replicate, Shard};
use super::sharding::{Placement, Placements, Sharding, axes_sharding};
use crate::context::{Extents, Pieces};
use crate::layers::Mesh;
use crate::layers::kernels::{LocalKernels, reshaped, reshaped_mut};
use crate::{Context, DType, Error, Result, TensorView, TensorViewMut, row_block};

impl Mesh {
    /// Collective: gives `output` the global value of `input`. Both have one shape and dtype, and any
    /// placements.
    pub fn redistribute(&self, input: &ShardedTensor, output: &mut ShardedTensor) -> Result<()> {
        let (dtype, ShardedTensor { local, sharding: target }) = (input.dtype(), &mut *output);
        let steps = AxisChange::all(&input.sharding, target.placements, dtype);
        let prepare = || {
            self.check_operand("the input", input, dtype)?;
            if (&target.axes, &target.shape, local.dtype(), local.device())
                != (&self.axes, &input.sharding.shape, dtype, self.context().device())
            {
                return Err(Error::invalid(format!(
                    "the output is {} {target}, but must have the mesh, dtype and shape of the input, {input:?}",
                    local.dtype()
                )));
            }
            self.context().scratch(steps.clone().flat_map(|step| step.scratch()))
        };
        let description = format_args!("from {input:?} to {target}");
        self.collective("redistribute", description, prepare(), |mut scratch| {
            let (mut pieces, mut current) = (scratch.pieces(), input.local.view());
            for step in steps {
                let domain = self.spanning(1 << step.axis)?;
                let mut result = pieces.take(step.scratch()[0])?;
                if step.last {
                    return step.run(&domain, current, local.view_mut(), &mut pieces);
                }
                step.run(&domain, current, result.reborrow(), &mut pieces)?;
                current = result.into_view();
            }
            LocalKernels::On(self.context()).copy(current, local.view_mut())
        })
    }
}

/// A change on one axis, to or from `Replicate`, or from `Partial`.
#[derive(Clone, Copy)]
struct AxisChange {
    axis: usize,
    from: Placement,
    to: Placement,
    last: bool,
    dtype: DType,
    ranks: usize,
    rank: usize,
    /// The local tensor that the axis's ranks share, as `[outer, extent, inner]` around the dimension that
    /// they divide: the last one, if none.
    outer: usize,
    extent: usize,
    inner: usize,
}

impl AxisChange {
    /// The changes from `source` to `target`, in order.
    ///
    /// An axis can only gather or divide a dimension that no later axis shards. So whatever shard is in
    /// the way is gathered from the last axis back, and then the target is built from the first on.
    fn all(source: &Sharding, target: Placements, dtype: DType) -> impl Iterator<Item = Self> + Clone {
        let (start, axes) = (source.placements, 0..source.axes.sizes.len());
        let in_the_way = move |&axis: &usize| match start[axis] {
            Shard(dim) => !axes_sharding(&start[..=axis], dim).eq(axes_sharding(&target[..=axis], dim)),
            Replicate | Partial => false,
        };
        let gathers = axes.clone().rev().filter(in_the_way).map(|axis| (axis, Replicate));
        let changes = gathers.chain(axes.map(move |axis| (axis, target[axis])));
        let step = move |current: &mut Placements, (axis, to): (usize, Placement)| {
            let from = std::mem::replace(&mut current[axis], Replicate);
            let dim = match (from, to) {
                (Shard(dim), _) | (_, Shard(dim)) => dim,
                _ => source.shape.len() - 1,
            };
            let coordinate = &source.axes.coordinate;
            let extent_of = |dim| source.range_under(current, dim, coordinate).len();
            let (outer, inner) = ((0..dim).map(extent_of), (dim + 1..source.shape.len()).map(extent_of));
            let (outer, extent, inner) = (outer.product(), extent_of(dim), inner.product());
            current[axis] = to;
            let (ranks, rank, last) = (source.axes.sizes[axis], coordinate[axis], *current == target);
            Some(Self { axis, from, to, last, dtype, ranks, rank, outer, extent, inner })
        };
        changes.scan(start, step).filter(|step| step.from != step.to)
    }

    /// The rows and columns of the matrix that a rank holds under `placement`.
    fn matrix(&self, placement: Placement) -> (usize, usize) {
        let own = row_block(self.extent, self.ranks, self.rank).len();
        let extent = if matches!(placement, Shard(_)) { own } else { self.extent };
        if self.by_rows() { (extent, self.inner) } else { (self.outer, extent * self.inner) }
    }

    /// Whether the shards are row blocks. Otherwise they are ranges of columns.
    fn by_rows(&self) -> bool {
        self.outer == 1
    }

    /// Room for the result (unless it is the output), for one shard and for all shards. Only ranges of
    /// columns need the last two: they travel as row blocks, padded to the widest.
    fn scratch(&self) -> [Extents; 3] {
        let (rows, cols) = if self.last { (0, 0) } else { self.matrix(self.to) };
        let padded = !self.by_rows() && matches!((self.from, self.to), (Shard(_), _) | (Partial, Shard(_)));
        let (outer, width) =
            if padded { (self.outer, self.extent.div_ceil(self.ranks) * self.inner) } else { (0, 0) };
        [(self.dtype, rows, cols), (self.dtype, outer, width), (self.dtype, self.ranks * outer, width)]
    }

    fn run(&self, domain: &Context, from: TensorView, to: TensorViewMut, scratch: &mut Pieces) -> Result<()> {
        let ((rows, cols), (to_rows, to_cols)) = (self.matrix(self.from), self.matrix(self.to));
        let (from, mut to) = (reshaped(from, rows, cols)?, reshaped_mut(to, to_rows, to_cols)?);
        let [_, one, all] = self.scratch();
        let (mut one, mut all, mut kernels) =
            (scratch.take(one)?, scratch.take(all)?, LocalKernels::On(domain));
        let block = |rank| row_block(self.extent, self.ranks, rank);
        let columns = |rank| block(rank).start * self.inner..block(rank).end * self.inner;
        let (rows_of, width_of) =
            (|rank| rank * self.outer..(rank + 1) * self.outer, |rank| 0..columns(rank).len());
        match (self.from, self.to) {
            (Shard(_), _) if self.by_rows() => domain.all_gather(from, to),
            (Shard(_), _) => {
                kernels.copy(from, one.reborrow().slice_cols(width_of(self.rank))?)?;
                domain.all_gather(&one, &mut all)?;
                (0..self.ranks).try_for_each(|rank| {
                    let shard = all.view().slice_rows(rows_of(rank))?.slice_cols(width_of(rank))?;
                    kernels.copy(shard, to.reborrow().slice_cols(columns(rank))?)
                })
            }
            (Partial, Shard(_)) if self.by_rows() => domain.reduce_scatter(from, to),
            (Partial, Shard(_)) => {
                for rank in 0..self.ranks {
                    let shard = all.reborrow().slice_rows(rows_of(rank))?.slice_cols(width_of(rank))?;
                    kernels.copy(from.slice_cols(columns(rank))?, shard)?;
                }
                domain.reduce_scatter(&all, &mut one)?;
                kernels.copy(one.view().slice_cols(width_of(self.rank))?, to)
            }
            (Partial, _) => domain.all_reduce(from, to),
            (Replicate, Shard(_)) if self.by_rows() => kernels.copy(from.slice_rows(block(self.rank))?, to),
            (Replicate, Shard(_)) => kernels.copy(from.slice_cols(columns(self.rank))?, to),
            (Replicate, _) if self.rank == 0 => kernels.copy(from, to),
            (Replicate, _) => kernels.zero(to),
        }
    }
}
