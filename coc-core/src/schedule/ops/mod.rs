//! The schedule of each pattern of op.

mod all_reduce;
mod chunked;
mod gather;
mod grid;
mod scatter;

pub(super) use scatter::rows_in_a_round;

use super::builder::{Builder, Sink};
use super::composer::Composer;
use super::graph::Graph;
use super::{BackendCaps, Schedule};
use crate::{Gather, Pattern, Problem, Reduce, Strategy};

/// `strategy` is `Unfused`, or `Fused` for an all-reduce, or has at least one row for each chunk of the largest block.
pub(super) fn compose(
    problem: &Problem,
    counts: Option<&[usize]>,
    caps: &BackendCaps,
    strategy: Strategy,
) -> Schedule {
    let mut graph = Graph::new();
    let bytes = compose_into(&mut graph, problem, counts, caps, strategy);
    graph.into_schedule(strategy, bytes)
}

/// Gives the steps to `sink`, and returns the bytes of their workspace and of their window.
pub(super) fn compose_into(
    sink: &mut dyn Sink,
    problem: &Problem,
    counts: Option<&[usize]>,
    caps: &BackendCaps,
    strategy: Strategy,
) -> (usize, usize) {
    let (steps, blocks) = (Builder::new(sink, problem), problem.blocks(counts));
    let mut composer = Composer::new(steps, problem, blocks, caps, strategy);
    let chunks = if let Strategy::Overlapped { chunks, .. } = strategy { Some(chunks) } else { None };
    let (Pattern { gather, reduce, .. }, (ag_group, rs_group)) = (problem.op().pattern(), problem.groups());
    match (gather, reduce, chunks) {
        _ if composer.m == 0 => {}
        (_, _, None) if problem.place().size == 1 => composer.alone(),
        (None, None, _) => composer.alone(),
        (Some(Gather::Rows), None, _) => composer.gather_rows(ag_group, chunks),
        (Some(Gather::Columns), None, _) => composer.gather_columns(ag_group, chunks.unwrap_or(1)),
        (None, Some(Reduce::ReduceScatter), None) => composer.scatter_whole(rs_group),
        (None, Some(Reduce::ReduceScatter), Some(chunks)) if composer.takes_chunks(rs_group) => {
            composer.scatter_in_chunks(rs_group, chunks);
        }
        (None, Some(Reduce::ReduceScatter), Some(chunks)) => composer.scatter_in_pieces(rs_group, chunks),
        (None, Some(Reduce::AllReduce), _) if strategy == Strategy::Fused => {
            composer.all_reduce_in_one_kernel()
        }
        (None, Some(Reduce::AllReduce), _) => composer.all_reduce(rs_group, chunks.unwrap_or(1)),
        (Some(Gather::Rows), Some(Reduce::ReduceScatter), _) => {
            let cells = problem.grid().map_or(1, |grid| grid.cells());
            composer.two_axes(ag_group, rs_group, cells, chunks.unwrap_or(1));
        }
        (Some(Gather::Columns), Some(_), _) | (Some(Gather::Rows), Some(Reduce::AllReduce), _) => {
            unreachable!("`Op::pattern` has no op of this pattern")
        }
    }
    (composer.steps.workspace_bytes, composer.steps.window_bytes)
}
