//! Which rank owns which rows, and which ranks work together.

use std::fmt;
use std::ops::Range;

use crate::{Result, require};

/// The rows that `rank` owns when `rows` are divided among `ranks`.
///
/// Each gets `rows / ranks`, and the first `rows % ranks` get one more. A rank past the last
/// owns nothing.
pub fn row_block(rows: usize, ranks: usize, rank: usize) -> Range<usize> {
    if rank >= ranks {
        return rows..rows;
    }
    let (each, extra) = (rows / ranks, rows % ranks);
    let start = rank * each + rank.min(extra);
    start..start + each + usize::from(rank < extra)
}

/// Each rank's block of the rows that a gather or scatter divides.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    rows: usize,
    ranks: usize,
    counts: Option<&'a [usize]>,
}

impl<'a> Blocks<'a> {
    /// The blocks that `counts` gives, which has an entry for each rank and adds up to `rows`, or else even ones.
    pub fn new(rows: usize, ranks: usize, counts: Option<&'a [usize]>) -> Self {
        Self { rows, ranks, counts }
    }

    /// The rows of the rank at `index`.
    pub fn of(self, index: usize) -> Range<usize> {
        let Some(counts) = self.counts else { return row_block(self.rows, self.ranks, index) };
        let start = counts[..index].iter().sum();
        start..start + counts[index]
    }

    /// The rows of the largest block.
    pub fn largest(self) -> usize {
        self.counts.and_then(|counts| counts.iter().copied().max()).unwrap_or(self.largest_if_even())
    }

    /// The rows that the largest block would have without counts.
    pub fn largest_if_even(self) -> usize {
        self.rows.div_ceil(self.ranks)
    }

    /// Whether all have the same rows, as a vendor's collective needs.
    pub fn are_equal(self) -> bool {
        self.largest() * self.ranks == self.rows
    }
}

/// The arrangement of ranks for 2D tensor parallelism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grid2d {
    ag_dim: usize,
    rs_dim: usize,
    inner_dim_is_ag: bool,
}

impl Grid2d {
    /// A grid whose gather groups have `ag_dim` ranks and whose scatter groups have `rs_dim`.
    ///
    /// With `inner_dim_is_ag`, adjacent ranks gather, and ranks `ag_dim` apart sum and scatter.
    /// Without it, adjacent ranks sum and scatter, and ranks `rs_dim` apart gather.
    pub fn new(ag_dim: usize, rs_dim: usize, inner_dim_is_ag: bool) -> Self {
        Self { ag_dim, rs_dim, inner_dim_is_ag }
    }

    /// The ranks in a gather group.
    pub fn ag_dim(self) -> usize {
        self.ag_dim
    }

    /// The ranks in a scatter group.
    pub fn rs_dim(self) -> usize {
        self.rs_dim
    }

    /// Whether adjacent ranks gather.
    pub fn inner_dim_is_ag(self) -> bool {
        self.inner_dim_is_ag
    }

    /// The fewest equal cells that both axes can divide among their ranks.
    #[doc(hidden)]
    pub fn cells(self) -> usize {
        let mut multiples = (1..=self.rs_dim).map(|times| times * self.ag_dim);
        multiples.find(|cells| cells.is_multiple_of(self.rs_dim)).unwrap_or(self.ag_dim)
    }

    pub(crate) fn check(self, size: usize) -> Result<()> {
        require!(
            self.ag_dim.checked_mul(self.rs_dim) == Some(size),
            "ag_dim x rs_dim must equal the domain's size {size}, but is {} x {}",
            self.ag_dim,
            self.rs_dim
        )
    }

    /// The gather group and the scatter group of `rank`.
    pub(crate) fn groups(self, rank: usize) -> (Group, Group) {
        let (inner, outer) =
            if self.inner_dim_is_ag { (self.ag_dim, self.rs_dim) } else { (self.rs_dim, self.ag_dim) };
        let adjacent = Group { first: rank / inner * inner, stride: 1, size: inner, index: rank % inner };
        let apart = Group { first: rank % inner, stride: inner, size: outer, index: rank / inner };
        if self.inner_dim_is_ag { (adjacent, apart) } else { (apart, adjacent) }
    }
}

impl fmt::Display for Grid2d {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ag_dim {}, rs_dim {}, inner_dim_is_ag {}", self.ag_dim, self.rs_dim, self.inner_dim_is_ag)
    }
}

/// Evenly spaced ranks of a domain, seen from one of them.
///
/// In one step of a schedule every rank has the same `stride` and `size`, so that pair names a
/// communicator split, with `first` as its colour and `index` as its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    /// The lowest rank.
    pub first: usize,
    /// The distance between members.
    pub stride: usize,
    /// The number of members.
    pub size: usize,
    /// This rank's position among them.
    pub index: usize,
}

impl Group {
    /// All ranks.
    pub fn world(rank: usize, size: usize) -> Self {
        Self { first: 0, stride: 1, size, index: rank }
    }

    /// The domain's rank of the member at `index`.
    pub fn member(self, index: usize) -> usize {
        self.first + index * self.stride
    }

    /// The positions of the other members.
    pub fn others(self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(move |&index| index != self.index)
    }

    /// The positions of the members `distance` further on and `distance` back, round the ring.
    pub(crate) fn neighbours(self, distance: usize) -> (usize, usize) {
        ((self.index + distance) % self.size, (self.index + self.size - distance) % self.size)
    }

    /// `rows` divided evenly among the members.
    pub fn even_blocks(self, rows: usize) -> Blocks<'static> {
        Blocks::new(rows, self.size, None)
    }

    /// This rank's rows out of `rows`, divided evenly.
    pub fn own_block(self, rows: usize) -> Range<usize> {
        row_block(rows, self.size, self.index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_ranks_take_the_extra_rows() {
        let blocks: Vec<_> = (0..5).map(|rank| row_block(10, 4, rank)).collect();
        assert_eq!(blocks, [0..3, 3..6, 6..8, 8..10, 10..10]);
        assert_eq!(row_block(1, 8, 3), 1..1);
    }

    #[test]
    fn a_grid_orders_its_groups_by_rank() {
        let members = |group: Group| (0..group.size).map(|index| group.member(index)).collect::<Vec<_>>();
        let (gather, scatter) = Grid2d::new(4, 2, true).groups(5);
        assert_eq!((members(gather), members(scatter)), (vec![4, 5, 6, 7], vec![1, 5]));
        let (gather, scatter) = Grid2d::new(4, 2, false).groups(5);
        assert_eq!((members(gather), members(scatter)), (vec![1, 3, 5, 7], vec![4, 5]));
    }
}
