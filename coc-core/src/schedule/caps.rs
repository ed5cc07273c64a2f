//! What a backend tells the schedules about itself.

use crate::{Problem, Reduce, Reduction};

/// With a limit on bytes, a chunk may still have this many rows: each chunk reads the whole weight.
const ROWS_ALWAYS_ALLOWED: usize = 512;

/// Past this many pieces the workspace grows after all, so that planning stays quick for any M.
pub(super) const MAX_PIECES: usize = 1024;

/// Up to this size, an exact all-reduce on a device sends all partials to all ranks: one step instead of two.
const ONE_STEP_BYTES: usize = 256 << 10;
/// Where the ranks' own cores move the messages, a second step takes about as long as receiving and adding this much.
const STEP_BYTES: usize = 64 << 10;

/// What the schedules need to know of a backend. It must be the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BackendCaps {
    /// Whether it has `AllReduce`, `AllGather` and `ReduceScatter` on the whole domain. Every
    /// backend has `SendRecv`.
    pub native_world: bool,
    /// Whether it has them on the groups of a grid.
    pub native_groups: bool,
    /// Whether it has `Uneven`.
    pub native_uneven: bool,
    /// The size of the registered memory in which its collectives run best, if it can set up some.
    pub window_bytes: Option<usize>,
    /// Whether sums are exact in `fast` mode too.
    pub always_exact: bool,
    /// Whether matmuls may use `StreamRole::Side`.
    pub side_stream: bool,
    /// About the largest chunk, if workspace must not grow with M.
    pub max_chunk_bytes: Option<usize>,
    /// The all-reduces that its own kernel takes.
    pub peer_sums: PeerSums,
}

/// Which all-reduces can be one [`Action::PeerSum`](super::Action::PeerSum).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PeerSums {
    /// The backend has no such kernel here.
    None,
    /// Those of up to this many elements, under `Strategy::Fused`.
    UpTo(usize),
    /// All, under any strategy, since the ranks have no other way to communicate.
    Always,
}

impl BackendCaps {
    /// The most rows at which `problem` can be a peer sum, if it can at any.
    pub(super) fn peer_rows(&self, problem: &Problem) -> Option<usize> {
        let most_rows = match self.peer_sums {
            PeerSums::None => 0,
            PeerSums::UpTo(elements) => elements / problem.extents().2.max(1),
            PeerSums::Always => usize::MAX,
        };
        let is_all_reduce = problem.op().pattern().reduce == Some(Reduce::AllReduce);
        (is_all_reduce && problem.place().size > 1 && most_rows > 0).then_some(most_rows)
    }

    /// Whether sums across ranks are ours, in rank order.
    pub(super) fn is_exact(&self, problem: &Problem) -> bool {
        self.always_exact || problem.place().reduction == Reduction::Exact
    }

    /// The largest partial of which each rank gets all the others', and adds them itself.
    pub(super) fn one_step_bytes(&self, size: usize) -> usize {
        if self.native_world { ONE_STEP_BYTES } else { STEP_BYTES / size.saturating_sub(2).max(1) }
    }

    /// The most rows of a chunk, if workspace must not grow with M.
    pub(super) fn max_chunk_rows(&self, problem: &Problem) -> Option<usize> {
        let widest = problem.shared_k().into_iter().chain(problem.shared_n()).max();
        let rows_in = |bytes: usize| widest.map_or(0, |widest| bytes / (4 * widest.max(1)));
        self.max_chunk_bytes.map(|bytes| rows_in(bytes).max(ROWS_ALWAYS_ALLOWED))
    }
}
