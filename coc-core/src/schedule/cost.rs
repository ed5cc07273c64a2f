//! Which arrangement a problem gets. Only values that all ranks share are consulted.

use super::caps::MAX_PIECES;
use super::ops::{ONE_STEP_BYTES, compose, rows_in_a_round};
use super::{BackendCaps, PeerSums, Schedule};
use crate::{Grid2d, Problem, RankInfo, Reduce, Roles, Strategy};

/// The chunk counts that the tuner chooses from.
const CHUNK_COUNTS: [usize; 4] = [1, 2, 4, 8];

// A smaller piece loses more to launches and partial waves than overlap can win.
const MIN_PIECE_ROWS: usize = 256;
const MIN_PIECE_BYTES: usize = 2 << 20;

impl Schedule {
    /// The schedule for `strategy`, or the default one if that is `None` or does not suit.
    pub fn new(problem: &Problem, caps: &BackendCaps, strategy: Option<Strategy>) -> Self {
        compose(problem, None, caps, caps.resolve(problem, strategy))
    }
}

impl BackendCaps {
    /// The distinct arrangements of `problem`, for a tuner.
    pub fn strategies(&self, problem: &Problem) -> Vec<Strategy> {
        let unfused = self.resolve(problem, Some(Strategy::Unfused));
        let unfused = self.fewest_chunks(problem).is_none().then_some(unfused);
        let overlapped =
            CHUNK_COUNTS.map(|chunks| self.resolve(problem, Some(Strategy::Overlapped { chunks })));
        let mut strategies =
            Vec::from_iter(self.peer_sum(problem).into_iter().chain(unfused).chain(overlapped));
        // Asking for more chunks never gives fewer, so equal strategies are adjacent.
        strategies.dedup();
        strategies
    }

    /// The few arrangements that may beat the unfused one by enough to be worth timing in `reserve`.
    pub fn candidates(&self, problem: &Problem) -> Vec<Strategy> {
        if self.peer_sums == PeerSums::Always {
            return Vec::new();
        }
        let (m, _, _) = problem.extents();
        let width = if problem.op().sums() { problem.shared_n() } else { problem.shared_k() };
        let is_worthwhile = |&chunks: &usize| {
            let rows = m / chunks;
            rows >= MIN_PIECE_ROWS
                && width.is_none_or(|width| rows * width * problem.dtype().size() >= MIN_PIECE_BYTES)
        };
        let overlaps = problem.op().has_matmul() && problem.place().size > 1;
        let chunks = [2, 4].into_iter().filter(is_worthwhile).filter(|_| overlaps);
        let fitted = chunks.map(|chunks| fit(problem, Strategy::Overlapped { chunks }));
        self.peer_sum(problem).into_iter().chain(fitted.filter(|&it| it != Strategy::Unfused)).collect()
    }

    fn peer_sum(&self, problem: &Problem) -> Option<Strategy> {
        self.peer_rows(problem).filter(|&rows| problem.extents().0 <= rows).map(|_| Strategy::Fused)
    }

    /// Schedules whose workspace, events and groups together cover `problem` at any M up to its own,
    /// with any pitch and any counts, by default, unfused or under `also`. Where the workspace is bounded, they cover
    /// all `strategies`.
    pub fn largest_schedules(&self, problem: &Problem, also: Option<Strategy>) -> Vec<Schedule> {
        let (m, size) = (problem.extents().0, problem.place().size);
        let problem = problem.with_packed(Roles::default());
        let unit = problem.grid().map_or(size, Grid2d::cells);
        let peer_sum = self.peer_rows(&problem).map(|rows| problem.with_rows(m.min(rows)));
        let mut schedules = Vec::from_iter(
            peer_sum.map(|it| Schedule::new(&it, self, also)).filter(|it| it.strategy() == Strategy::Fused),
        );
        if self.peer_sums == PeerSums::Always && peer_sum.is_some() {
            return schedules;
        }
        let max_rows = self.max_chunk_rows(&problem).unwrap_or(m);
        let mut cases = vec![(m, self.resolve(&problem, also)), (m.min(max_rows), Strategy::Unfused)];
        let is_bounded = self.max_chunk_bytes.is_some();
        for chunks in CHUNK_COUNTS.into_iter().filter(|_| is_bounded) {
            let strategy = Strategy::Overlapped { chunks };
            cases.push((m.min(max_rows.saturating_mul(chunks * blocks(&problem))), strategy));
        }
        if problem.op().pattern().reduce == Some(Reduce::AllReduce) {
            // Small chunks take the one-step plan, which needs more for each row.
            for element_bytes in [2, 4] {
                let rows = ONE_STEP_BYTES / (problem.extents().2.max(1) * element_bytes);
                cases.push((m.min(rows), Strategy::Unfused));
                if is_bounded || matches!(also, Some(Strategy::Overlapped { .. })) {
                    cases.push(((m + 1).min(2 * rows), Strategy::Overlapped { chunks: 2 }));
                }
            }
        }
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
        let wants_peer_sum = wanted == Some(Strategy::Fused) || self.peer_sums == PeerSums::Always;
        if let Some(fused) = self.peer_sum(problem).filter(|_| wants_peer_sum) {
            return fused;
        }
        let chunks = match wanted {
            Some(Strategy::Unfused) => return Strategy::Unfused,
            Some(Strategy::Overlapped { chunks }) => Some(chunks),
            Some(Strategy::Fused) | None => None,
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
