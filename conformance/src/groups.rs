//! Which ranks and rows each op uses, written from the definitions. It shares no code with the library's
//! schedules, so that a fault in those cannot hide here too.

use std::ops::Range;

use coc_ops::{Context, Grid2d, Op};

/// The ranks with which one rank gathers and sums in a fused op.
pub struct RankGroups {
    /// The ranks whose inputs it stacks, in rank order.
    pub gathering: Vec<usize>,
    /// The ranks whose products it adds, in rank order.
    pub summing: Vec<usize>,
    rank: usize,
    scatters: bool,
    counts: Option<Vec<usize>>,
}

impl RankGroups {
    /// Panics unless `op` is one of the six fused ops, with a grid if it is the 2D one.
    pub fn new(op: Op, grid: Option<Grid2d>, size: usize, rank: usize) -> Self {
        let ranks_where = |test: &dyn Fn(usize) -> bool| (0..size).filter(|&other| test(other)).collect();
        let (own, all) = (vec![rank], (0..size).collect());
        let (gathering, summing, scatters) = match (op, grid) {
            (Op::PureMatmul, _) => (own.clone(), own, false),
            (Op::MatmulAllReduce, _) => (own, all, false),
            (Op::MatmulReduceScatter, _) => (own, all, true),
            (Op::AllGatherMatmul | Op::AllGatherMatmulV2, _) => (all, own, false),
            (Op::AllGatherMatmulReduceScatter, Some(grid)) => {
                let inner = if grid.inner_dim_is_ag() { grid.ag_dim() } else { grid.rs_dim() };
                let adjacent = ranks_where(&|other| other / inner == rank / inner);
                let apart = ranks_where(&|other| other % inner == rank % inner);
                if grid.inner_dim_is_ag() { (adjacent, apart, true) } else { (apart, adjacent, true) }
            }
            _ => panic!("the reference has no definition of {op} with the grid {grid:?}"),
        };
        Self { gathering, summing, rank, scatters, counts: None }
    }

    /// With `counts`, those are each rank's rows of the gather or the scatter.
    pub fn with_counts(self, counts: Option<&[usize]>) -> Self {
        Self { counts: counts.map(Vec::from), ..self }
    }

    /// Which of the `m` gathered rows are its input.
    pub fn input_rows(&self, m: usize) -> Range<usize> {
        self.own_block(m, &self.gathering)
    }

    /// Which of the `m` rows of the sum are its output.
    pub fn output_rows(&self, m: usize) -> Range<usize> {
        if self.scatters { self.own_block(m, &self.summing) } else { 0..m }
    }

    fn own_block(&self, m: usize, group: &[usize]) -> Range<usize> {
        match &self.counts {
            Some(counts) if group.len() == counts.len() => counted_block(counts, self.rank),
            _ => block(m, group.len(), group.partition_point(|&other| other < self.rank)),
        }
    }
}

/// The part of `whole` that the rank of `ctx` owns: its entry of `counts`, or its even block.
pub(crate) fn own_block(ctx: &Context, whole: usize, counts: Option<&[usize]>) -> Range<usize> {
    counts.map_or_else(|| block(whole, ctx.size(), ctx.rank()), |counts| counted_block(counts, ctx.rank()))
}

/// The rows that `counts` give to `rank`.
fn counted_block(counts: &[usize], rank: usize) -> Range<usize> {
    let start = counts[..rank].iter().sum();
    start..start + counts[rank]
}

/// The rows that the member at `index` of `members` owns.
pub(crate) fn block(rows: usize, members: usize, index: usize) -> Range<usize> {
    let start =
        |index: usize| (0..index).map(|before| rows / members + usize::from(before < rows % members)).sum();
    start(index)..start(index + 1)
}
