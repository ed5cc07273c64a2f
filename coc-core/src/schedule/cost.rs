//! Which arrangement a problem gets. Only values that all ranks share are consulted.

use super::caps::MAX_PIECES;
use super::ops::{ONE_STEP_BYTES, compose, rows_in_a_round};
use super::{BackendCaps, Rates, Schedule};
use crate::{Float, Grid2d, Local, Problem, RankInfo, Reduce, Roles, Strategy};

/// The chunk counts that the cost model and the tuner choose from.
const CHUNK_COUNTS: [usize; 4] = [1, 2, 4, 8];

// A smaller piece loses more to launches and partial waves than overlap can win.
const MIN_PIECE_ROWS: usize = 256;
const MIN_PIECE_BYTES: usize = 2 << 20;
const MIN_PIECE_SECONDS: f64 = 50e-6;

/// An overlapped gather or scatter sends to one peer at a time, and NCCL gives one send a share of its channels that
/// shrinks with the ranks. From this many, overlap is taken only where a tuner has measured a gain.
const TOO_MANY_RANKS_TO_OVERLAP: usize = 4;

impl Schedule {
    /// The schedule for `strategy`, or by the cost model if that is `None` or `Fused`.
    pub fn new(problem: &Problem, caps: &BackendCaps, strategy: Option<Strategy>) -> Self {
        compose(problem, None, caps, caps.resolve(problem, strategy))
    }
}

impl BackendCaps {
    /// The distinct arrangements of `problem`, for a tuner.
    pub fn strategies(&self, problem: &Problem) -> Vec<Strategy> {
        let unfused = self.fewest_chunks(problem).is_none().then_some(Strategy::Unfused);
        let overlapped =
            CHUNK_COUNTS.map(|chunks| self.resolve(problem, Some(Strategy::Overlapped { chunks })));
        let mut strategies = Vec::from_iter(unfused.into_iter().chain(overlapped));
        // Asking for more chunks never gives fewer, so equal strategies are adjacent.
        strategies.dedup();
        strategies
    }

    /// Schedules whose workspace, events and groups together cover `problem` at any M up to its own,
    /// with any pitch and any counts, under the cost model, any of `strategies`, or `also`.
    pub fn largest_schedules(&self, problem: &Problem, also: Option<Strategy>) -> Vec<Schedule> {
        let (m, size) = (problem.extents().0, problem.place().size);
        let problem = problem.with_packed(Roles::default());
        let unit = problem.grid().map_or(size, Grid2d::cells);
        let max_rows = self.max_chunk_rows(&problem).unwrap_or(m);
        let mut cases = vec![(m, self.resolve(&problem, also)), (m.min(max_rows), Strategy::Unfused)];
        for chunks in CHUNK_COUNTS {
            let strategy = Strategy::Overlapped { chunks };
            cases.push((m.min(max_rows.saturating_mul(chunks * blocks(&problem))), strategy));
        }
        if problem.op().pattern().reduce == Some(Reduce::AllReduce) {
            // Small chunks take the one-step plan, which needs more for each row.
            for element_bytes in [2, 4] {
                let rows = ONE_STEP_BYTES / (problem.extents().2.max(1) * element_bytes);
                cases.push((m.min(rows), Strategy::Unfused));
                cases.push(((m + 1).min(2 * rows), Strategy::Overlapped { chunks: 2 }));
            }
        }
        let mut schedules = Vec::new();
        for (rows, strategy) in cases {
            // Even and uneven blocks take different collectives.
            let even = rows.next_multiple_of(unit);
            for rows in if problem.grid().is_some() { vec![even] } else { vec![rows, even, even + 1] } {
                let problem = problem.with_rows(rows);
                schedules.push(compose(&problem, None, self, fit(&problem, strategy)));
            }
        }
        if size > 1 && (problem.op().gathers_rows() != problem.op().scatters_rows()) {
            let rows = if also == Some(Strategy::Unfused) { m } else { m.min(max_rows) };
            schedules.push(self.with_largest_block(&problem.with_rows(rows)));
        }
        schedules
    }

    /// The unfused schedule in which counts give this rank the most rows that it ever handles at once.
    fn with_largest_block(&self, problem: &Problem) -> Schedule {
        let (m, RankInfo { rank, size, .. }) = (problem.extents().0, problem.place());
        let own = if problem.op().sums() { m.min(rows_in_a_round(problem)) } else { m };
        let mut counts = vec![0; size];
        (counts[rank], counts[(rank + 1) % size]) = (own, m - own);
        compose(&Problem { own_count: Some(own), ..*problem }, Some(&counts), self, Strategy::Unfused)
    }

    pub(super) fn resolve(&self, problem: &Problem, wanted: Option<Strategy>) -> Strategy {
        let chunks = match wanted {
            Some(Strategy::Unfused) => return Strategy::Unfused,
            Some(Strategy::Overlapped { chunks }) => Some(chunks),
            Some(Strategy::Fused) | None => self.overlap.and_then(|rates| worthwhile_chunks(problem, rates)),
        };
        match chunks.max(self.fewest_chunks(problem)) {
            Some(chunks) => fit(problem, Strategy::Overlapped { chunks }),
            None => Strategy::Unfused,
        }
    }

    /// The chunks that keep the workspace bounded, if the whole does not fit.
    fn fewest_chunks(&self, problem: &Problem) -> Option<usize> {
        let m = problem.extents().0;
        let max_rows = self.max_chunk_rows(problem).filter(|&max_rows| m > max_rows)?;
        Some(m.div_ceil(blocks(problem)).div_ceil(max_rows).next_power_of_two())
    }
}

/// The blocks that are cut into chunks one by one.
fn blocks(problem: &Problem) -> usize {
    let op = problem.op();
    if op.gathers_rows() != op.scatters_rows() { problem.place().size } else { 1 }
}

/// The nearest strategy that the problem's rows allow.
fn fit(problem: &Problem, strategy: Strategy) -> Strategy {
    let Strategy::Overlapped { chunks } = strategy else { return Strategy::Unfused };
    let cells = problem.grid().map_or(blocks(problem), Grid2d::cells);
    let chunks = chunks.min(problem.extents().0.div_ceil(cells)).min(MAX_PIECES.div_ceil(cells));
    // On one rank only the partials of a caller's kernel need workspace, which chunks bound.
    let alone = problem.op().is_local() || (problem.place().size == 1 && problem.options().partial.is_none());
    if alone || chunks * blocks(problem) <= 1 { Strategy::Unfused } else { Strategy::Overlapped { chunks } }
}

/// The chunks for which overlap should pay, if any.
fn worthwhile_chunks(problem: &Problem, rates: Rates) -> Option<usize> {
    let (op, m, size) = (problem.op(), problem.extents().0, problem.place().size);
    if !(2..TOO_MANY_RANKS_TO_OVERLAP).contains(&size) || op.pattern().local == Local::Nothing {
        return None;
    }
    let (gather, scatter) = problem.groups();
    let width = |used: bool, width: Option<usize>| if used { width } else { Some(0) };
    let gathered =
        width(op.gathers_rows(), if op.has_matmul() { problem.shared_k() } else { problem.shared_n() });
    let summed = width(op.sums(), problem.shared_n());
    let row_bytes =
        gathered.zip(summed).map(|(gathered, summed)| (gathered + summed) * problem.dtype().size());
    let flops_per_second = problem.dtype().float().ok().map(|float| match float {
        Float::F16 | Float::BF16 => rates.half_flops_per_second,
        Float::F32 => rates.single_flops_per_second,
    });
    let is_known = op.has_matmul() && !problem.options().uneven;
    let matmul_seconds = flops_per_second.filter(|_| is_known).map(|rate| problem.flops() as f64 / rate);
    if let (Some(matmul_seconds), Some(row_bytes)) = (matmul_seconds, row_bytes) {
        let ranks = gather.size.max(scatter.size) as f64;
        let trips = if op.pattern().reduce == Some(Reduce::AllReduce) { 2.0 } else { 1.0 };
        let transfer_seconds =
            trips * (m * row_bytes) as f64 * (ranks - 1.0) / ranks / rates.bytes_per_second;
        // The gain is at most the shorter of the two.
        if matmul_seconds.min(transfer_seconds) < matmul_seconds.max(transfer_seconds) / 10.0 {
            return None;
        }
    }
    let pieces = |chunks: usize| chunks * blocks(problem);
    [4, 2, 1].into_iter().filter(|&chunks| pieces(chunks) > 1 && (chunks == 1 || pieces(chunks) <= 4)).find(
        |&chunks| {
            let rows = m / pieces(chunks);
            rows >= MIN_PIECE_ROWS
                && row_bytes.is_none_or(|row_bytes| rows * row_bytes >= MIN_PIECE_BYTES)
                && matmul_seconds.is_none_or(|seconds| {
                    seconds / pieces(chunks) as f64 >= MIN_PIECE_SECONDS || pieces(chunks) > 4
                })
        },
    )
}
