//! Which arrangement a problem gets. Only values that all ranks share are consulted.

use super::caps::MAX_PIECES;
use super::composer::CHUNKS_IN_FLIGHT;
use super::ops::{compose, rows_in_a_round};
use super::{BackendCaps, PeerSums, Schedule};
use crate::{DType, Grid2d, Problem, RankInfo, Reduce, Roles, Strategy};

/// The chunk counts that the tuner chooses from: where ranks exchange messages, and where they have collectives.
/// There the first and the last chunk are halves, so the others are 1, 1/2, 1/4 and 1/8 of the rows.
const CHUNK_COUNTS: [usize; 4] = [1, 2, 4, 8];
const TAPERED_COUNTS: [usize; 4] = [2, 3, 5, 9];

// A smaller chunk loses more to launches and partial waves than overlap can win.
const MIN_CHUNK_ROWS: usize = 256;
const MIN_CHUNK_BYTES: usize = 2 << 20;

/// Blocks are not taken in turn while they are shorter than this. Each turn waits for a peer, and reads the whole weight.
const MIN_TURN_ROWS: usize = 128;
/// But no more rows are taken at once than this many chunks have, or the workspace would grow with the domain.
const MAX_CHUNKS_AT_ONCE: usize = 8;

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
        let counts = if self.native_world { TAPERED_COUNTS } else { CHUNK_COUNTS };
        let mut strategies = Vec::from_iter(self.peer_sum(problem).into_iter().chain(unfused));
        strategies.dedup();
        for (window, one_stream) in [(false, false), (false, true), (true, false), (true, true)] {
            for chunks in counts {
                let strategy =
                    self.resolve(problem, Some(Strategy::Overlapped { chunks, window, one_stream }));
                if !strategies.contains(&strategy) {
                    strategies.push(strategy);
                }
            }
        }
        strategies
    }

    /// The few arrangements that may beat the unfused one by enough to be worth timing in `reserve`: the two finest
    /// whose chunks are long enough, in the window if there is one, and then the finest without it.
    pub fn candidates(&self, problem: &Problem) -> Vec<Strategy> {
        if self.peer_sums == PeerSums::Always {
            return Vec::new();
        }
        let width = if problem.op().sums() { problem.shared_n() } else { problem.shared_k() };
        let is_worthwhile = |&chunks: &usize| {
            let rows = problem.extents().0 / (2 * (chunks - 1));
            rows >= MIN_CHUNK_ROWS
                && width.is_none_or(|width| rows * width * problem.dtype().size() >= MIN_CHUNK_BYTES)
        };
        let overlaps = problem.op().has_matmul() && problem.place().size > 1;
        let finest = [5, 3, 2].into_iter().filter(is_worthwhile).filter(|_| overlaps);
        let wanted =
            finest.clone().take(2).map(Strategy::windowed).chain(finest.take(1).map(Strategy::overlapped));
        let mut candidates = Vec::from_iter(self.peer_sum(problem));
        for strategy in wanted.map(|strategy| self.fit(problem, strategy)) {
            if strategy.is_overlapped() && !candidates.contains(&strategy) {
                candidates.push(strategy);
            }
        }
        candidates
    }

    fn peer_sum(&self, problem: &Problem) -> Option<Strategy> {
        self.peer_rows(problem).filter(|&rows| problem.extents().0 <= rows).map(|_| Strategy::Fused)
    }

    /// Schedules whose workspace, events and groups together cover `problem` at any M up to its own,
    /// with any pitch and any counts, by default, unfused or under `also`. Where the workspace is bounded, they cover
    /// all `strategies`.
    pub fn largest_schedules(&self, problem: &Problem, also: Option<Strategy>) -> Vec<Schedule> {
        let (m, size) = (problem.extents().0, problem.place().size);
        let (packed, problem) =
            (problem.with_packed(Roles::from_fn(|_| true)), problem.with_packed(Roles::default()));
        let unit = problem.grid().map_or(size, Grid2d::cells);
        let peer_sum = self.peer_rows(&problem).map(|rows| problem.with_rows(m.min(rows)));
        let mut schedules = Vec::from_iter(
            peer_sum.map(|it| Schedule::new(&it, self, also)).filter(|it| it.strategy() == Strategy::Fused),
        );
        if self.peer_sums == PeerSums::Always && peer_sum.is_some() {
            return schedules;
        }
        let max_rows = self.max_chunk_rows(&problem).unwrap_or(m);
        let whole_rows = self.max_whole_rows(&problem).unwrap_or(m);
        let mut cases = vec![(m, self.resolve(&problem, also)), (m.min(whole_rows), Strategy::Unfused)];
        let is_bounded = self.max_chunk_bytes.is_some();
        for chunks in CHUNK_COUNTS.into_iter().filter(|_| is_bounded) {
            let strategy = Strategy::overlapped(chunks);
            cases.push((m.min(max_rows.saturating_mul(chunks * blocks(&problem))), strategy));
        }
        if problem.op().pattern().reduce == Some(Reduce::AllReduce)
            && (self.is_exact(&problem) || !self.native_world)
        {
            // Small chunks take the one-step plan, which needs more for each row.
            for element_bytes in [2, 4] {
                let rows = self.one_step_bytes(size) / (problem.extents().2.max(1) * element_bytes);
                cases.push((m.min(rows), Strategy::Unfused));
                if is_bounded || also.is_some_and(Strategy::is_overlapped) {
                    cases.push(((m + 1).min(2 * rows), Strategy::overlapped(2)));
                }
            }
        }
        for (rows, strategy) in cases {
            // Even and uneven blocks take different collectives.
            let even = rows.next_multiple_of(unit);
            for rows in if problem.grid().is_some() { vec![even] } else { vec![rows, even, even + 1] } {
                let problem = problem.with_rows(rows);
                schedules.push(compose(&problem, None, self, self.fit(&problem, strategy)));
            }
        }
        if let Some(strategy @ Strategy::Overlapped { chunks, .. }) = also.filter(|_| self.native_world) {
            // Packed operands in even blocks are multiplied in batches. And rounding can leave out a chunk, but not
            // from this many rows.
            let all_chunks = 2 * chunks.min(m).min(MAX_PIECES).saturating_sub(1);
            let small = [packed, problem].map(|problem| problem.with_rows(all_chunks.max(1) * unit));
            for problem in small.into_iter().chain([packed.with_rows(m.next_multiple_of(unit))]) {
                schedules.push(compose(&problem, None, self, self.fit(&problem, strategy)));
            }
        }
        if size > 1 && (problem.op().gathers_rows() != problem.op().scatters_rows()) {
            let rows = if also == Some(Strategy::Unfused) { m } else { m.min(whole_rows) };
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
        let fewest = self.fewest_chunks(problem);
        let strategy = match wanted {
            Some(Strategy::Unfused) => Strategy::Unfused,
            Some(Strategy::Overlapped { chunks, window, one_stream }) => {
                Strategy::Overlapped { chunks: chunks.max(fewest.unwrap_or(0)), window, one_stream }
            }
            Some(Strategy::Fused) | None => fewest.map_or(Strategy::Unfused, Strategy::overlapped),
        };
        self.fit(problem, strategy)
    }

    /// The nearest strategy that the backend and the problem's rows allow.
    fn fit(&self, problem: &Problem, strategy: Strategy) -> Strategy {
        let Strategy::Overlapped { chunks, window, one_stream } = strategy else { return Strategy::Unfused };
        let (op, size) = (problem.op(), problem.place().size);
        let cells = problem.grid().map_or(blocks(problem), Grid2d::cells);
        let chunks = chunks.min(problem.extents().0.div_ceil(cells)).min(MAX_PIECES.div_ceil(cells));
        // On one rank only the partials of a caller's kernel need workspace, which chunks bound.
        let alone = op.is_local() || (size == 1 && problem.options().partial.is_none());
        // Messages take the blocks in turn, and a collective all at once.
        let steps = if self.native_world { chunks } else { chunks * blocks(problem) };
        let (window, one_stream) =
            (window && self.suits_window(problem), one_stream && self.side_stream && op.has_matmul());
        if alone || steps <= 1 {
            Strategy::Unfused
        } else {
            Strategy::Overlapped { chunks, window, one_stream }
        }
    }

    /// Whether the call's transfers are all of one of the vendor's collectives, in chunks that the window can hold.
    fn suits_window(&self, problem: &Problem) -> bool {
        let (op, (m, _, n)) = (problem.op(), problem.extents());
        let (is_native, (dtype, cols)) = match op.sums() {
            true => (!self.is_exact(problem), (DType::F32, n)),
            false => (!problem.gathers_twice(), problem.gathered_rows()),
        };
        let holds = |bytes: usize| {
            let rows = bytes / CHUNKS_IN_FLIGHT / (cols * dtype.size()).max(1);
            rows >= MIN_CHUNK_ROWS.max(problem.place().size) && m / rows <= MAX_PIECES
        };
        let is_simple = op.has_matmul() && !op.has_grid() && !problem.has_counts();
        is_native && is_simple && self.window_bytes.is_some_and(holds)
    }

    /// The most rows that need no chunks, if workspace must not grow with M.
    fn max_whole_rows(&self, problem: &Problem) -> Option<usize> {
        self.max_chunk_rows(problem).map(|rows| {
            (blocks(problem) * MIN_TURN_ROWS).clamp(rows, rows.saturating_mul(MAX_CHUNKS_AT_ONCE))
        })
    }

    /// The chunks that keep the workspace bounded, if the whole does not fit.
    fn fewest_chunks(&self, problem: &Problem) -> Option<usize> {
        let m = problem.extents().0;
        let max_rows = self.max_chunk_rows(problem).filter(|_| self.max_whole_rows(problem) < Some(m))?;
        Some(m.div_ceil(blocks(problem)).div_ceil(max_rows).next_power_of_two())
    }
}

/// The blocks that are cut into chunks one by one.
fn blocks(problem: &Problem) -> usize {
    let op = problem.op();
    if op.gathers_rows() != op.scatters_rows() { problem.place().size } else { 1 }
}
