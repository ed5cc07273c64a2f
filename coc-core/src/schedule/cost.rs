//! Which arrangement a problem gets. Only values that all ranks share are consulted.

use super::Schedule;
use super::compose::{ONE_STEP_BYTES, cells, compose};
use crate::{Op, Packed, Problem, Strategy};

/// The chunk counts that the cost model and the tuner choose from.
const CHUNK_COUNTS: [usize; 4] = [1, 2, 4, 8];

// A smaller piece loses more to launches and partial waves than overlap can win.
const MIN_PIECE_ROWS: usize = 256;
const MIN_PIECE_BYTES: usize = 2 << 20;
const MIN_PIECE_SECONDS: f64 = 50e-6;

/// An overlapped gather or scatter sends to one peer at a time, and NCCL gives one send a share of its channels that
/// shrinks with the ranks. From this many, overlap is taken only where a tuner has measured a gain.
const TOO_MANY_RANKS_TO_OVERLAP: usize = 4;

/// With a limit on bytes, a chunk may still have this many rows: each chunk reads the whole weight.
const ROWS_ALWAYS_ALLOWED: usize = 512;

/// Past this many pieces the workspace grows after all, so that planning stays quick for any M.
const MAX_PIECES: usize = 1024;

/// What the schedules need to know of a backend. It must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackendCaps {
    /// Whether it has `AllReduce`, `AllGather` and `ReduceScatter` on the whole domain. Every
    /// backend has `SendRecv`.
    pub native_world: bool,
    /// Whether it has them on the groups of a grid.
    pub native_groups: bool,
    /// Whether sums are exact in `fast` mode too.
    pub always_exact: bool,
    /// Whether matmuls may use `StreamRole::Side`.
    pub side_stream: bool,
    /// Its speeds, if transfers can run beside matmuls.
    pub overlap: Option<Rates>,
    /// About the largest chunk, if workspace must not grow with M.
    pub max_chunk_bytes: Option<usize>,
}

/// Nominal speeds. Never measured ones, which would differ between ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// Of a matmul on 16-bit operands.
    pub half_flops_per_second: f64,
    /// Of a matmul on f32 operands.
    pub single_flops_per_second: f64,
    /// Of one rank's transfers.
    pub bytes_per_second: f64,
}

impl BackendCaps {
    /// The distinct arrangements of `problem`, for a tuner.
    pub fn strategies(&self, problem: &Problem) -> Vec<Strategy> {
        let overlapped =
            CHUNK_COUNTS.map(|chunks| self.resolve(problem, Some(Strategy::Overlapped { chunks })));
        let mut strategies =
            Vec::from_iter((self.fewest_chunks(problem).is_none()).then_some(Strategy::Unfused));
        for strategy in overlapped {
            if !strategies.contains(&strategy) {
                strategies.push(strategy);
            }
        }
        strategies
    }

    /// Schedules whose workspace, events and groups together cover `problem` at any M up to its own,
    /// with any pitch, under the cost model, any of `strategies`, or `also`.
    pub fn largest_schedules(&self, problem: &Problem, also: Option<Strategy>) -> Vec<Schedule> {
        let (m, size) = (problem.extents().0, problem.place().size);
        let problem = problem.with_packed(Packed::default());
        let unit = problem.grid().map_or(size, |grid| cells(grid.ag_dim(), grid.rs_dim()));
        let most_rows = self.most_chunk_rows(&problem).unwrap_or(m);
        let mut cases = vec![(m, self.resolve(&problem, also)), (m.min(most_rows), Strategy::Unfused)];
        for chunks in CHUNK_COUNTS {
            let strategy = Strategy::Overlapped { chunks };
            cases.push((m.min(most_rows.saturating_mul(chunks * blocks(&problem))), strategy));
        }
        if matches!(problem.op(), Op::MatmulAllReduce | Op::AllReduce) {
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
                schedules.push(compose(&problem, self, fit(&problem, strategy)));
            }
        }
        schedules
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

    fn most_chunk_rows(&self, problem: &Problem) -> Option<usize> {
        let widest = problem.shared_k().into_iter().chain(problem.shared_n()).max();
        let rows_in = |bytes: usize| widest.map_or(0, |widest| bytes / (4 * widest.max(1)));
        self.max_chunk_bytes.map(|bytes| rows_in(bytes).max(ROWS_ALWAYS_ALLOWED))
    }

    /// The chunks that keep the workspace bounded, if the whole does not fit.
    fn fewest_chunks(&self, problem: &Problem) -> Option<usize> {
        let m = problem.extents().0;
        let most_rows = self.most_chunk_rows(problem).filter(|&most_rows| m > most_rows)?;
        Some(m.div_ceil(blocks(problem)).div_ceil(most_rows).next_power_of_two())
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
    let cells = problem.grid().map_or(blocks(problem), |grid| cells(grid.ag_dim(), grid.rs_dim()));
    let chunks = chunks.min(problem.extents().0.div_ceil(cells)).min(MAX_PIECES.div_ceil(cells));
    // Alone, only the caller's kernel can need scratch.
    let alone = problem.op() == Op::PureMatmul
        || (problem.place().size == 1 && problem.op() != Op::ReduceScatterWith);
    if alone || chunks * blocks(problem) <= 1 { Strategy::Unfused } else { Strategy::Overlapped { chunks } }
}

/// The chunks for which overlap should pay, if any.
fn worthwhile_chunks(problem: &Problem, rates: Rates) -> Option<usize> {
    let (op, m, size) = (problem.op(), problem.extents().0, problem.place().size);
    if !(2..TOO_MANY_RANKS_TO_OVERLAP).contains(&size)
        || !(op.has_matmul() || matches!(op, Op::AllGatherWith | Op::ReduceScatterWith))
    {
        return None;
    }
    let (gather, scatter) = problem.groups();
    let width = |used: bool, width: Option<usize>| if used { width } else { Some(0) };
    let gathered =
        width(op.gathers_rows(), if op.has_matmul() { problem.shared_k() } else { problem.shared_n() });
    let summed = width(op.sums(), problem.shared_n());
    let row_bytes =
        gathered.zip(summed).map(|(gathered, summed)| (gathered + summed) * problem.dtype().size());
    let flops_per_second =
        if problem.dtype().size() == 2 { rates.half_flops_per_second } else { rates.single_flops_per_second };
    let matmul_seconds =
        (op.has_matmul() && !problem.uneven()).then(|| problem.flops() as f64 / flops_per_second);
    if let (Some(matmul_seconds), Some(row_bytes)) = (matmul_seconds, row_bytes) {
        let ranks = gather.size.max(scatter.size) as f64;
        let trips = if op == Op::MatmulAllReduce { 2.0 } else { 1.0 };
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
