//! Collects steps in program order, and derives the event edges from what each one touches.

use super::builder::Sink;
use super::{Action, Region, Schedule, Step};
use crate::{Access, Collective, CollectiveKind, Gemm, Kernel, Strategy, StreamRole, Sum};

const STREAMS: usize = StreamRole::ALL.len();

/// For each stream, the number of the last node known to have ended, plus one.
type Clock = [usize; STREAMS];

struct Node {
    stream: StreamRole,
    /// `None` for the fork and the join.
    action: Option<Action>,
    reads: Vec<Region>,
    writes: Vec<Region>,
    clock: Clock,
    waits_for: Vec<usize>,
    event: Option<usize>,
}

#[derive(Default)]
pub(super) struct Graph {
    nodes: Vec<Node>,
    clocks: [Clock; STREAMS],
    events: usize,
}

impl Graph {
    pub fn new() -> Self {
        let mut graph = Self::default();
        graph.append(StreamRole::Main, None);
        graph
    }

    fn append(&mut self, stream: StreamRole, action: Option<Action>) {
        let (reads, writes) = action.as_ref().map(accesses).unwrap_or_default();
        let meet =
            |these: &[Region], those: &[Region]| these.iter().any(|a| those.iter().any(|b| a.overlaps(b)));
        let mut clock = self.clocks[stream as usize];
        let mut waits_for = Vec::new();
        // Latest first, so that one wait covers all that it implies.
        for (index, earlier) in self.nodes.iter().enumerate().rev() {
            let settled = |stream: usize| index < clock[stream] || self.clocks[stream][stream] == 0;
            if (0..STREAMS).filter(|&other| other != stream as usize).all(settled) {
                break;
            }
            let conflicts = action.is_none()
                || earlier.action.is_none()
                || meet(&writes, &earlier.writes)
                || meet(&writes, &earlier.reads)
                || meet(&reads, &earlier.writes);
            if index >= clock[earlier.stream as usize] && conflicts {
                waits_for.push(index);
                clock = std::array::from_fn(|stream| clock[stream].max(earlier.clock[stream]));
            }
        }
        for &index in &waits_for {
            self.nodes[index].event.get_or_insert_with(|| {
                self.events += 1;
                self.events - 1
            });
        }
        clock[stream as usize] = self.nodes.len() + 1;
        self.clocks[stream as usize] = clock;
        self.nodes.push(Node { stream, action, reads, writes, clock, waits_for, event: None });
    }

    pub fn into_schedule(
        mut self,
        strategy: Strategy,
        (workspace_bytes, window_bytes): (usize, usize),
    ) -> Schedule {
        self.append(StreamRole::Main, None);
        let events: Vec<_> = self.nodes.iter().map(|node| node.event).collect();
        let mut steps = Vec::new();
        for Node { stream, action, waits_for, event, .. } in self.nodes {
            let waits = waits_for.iter().filter_map(|&index| events[index]).map(Action::Wait);
            let actions = waits.chain(action).chain(event.map(Action::Record));
            steps.extend(actions.map(|action| Step { stream, action }));
        }
        Schedule { strategy, steps, workspace_bytes, window_bytes, events: self.events }
    }
}

impl Sink for Graph {
    fn push(&mut self, stream: StreamRole, action: Action) {
        self.append(stream, Some(action));
    }
}

/// What an action reads, and what it writes.
fn accesses(action: &Action) -> (Vec<Region>, Vec<Region>) {
    match action {
        Action::Kernel(kernel) => {
            let (mut reads, mut writes) = (Vec::new(), Vec::new());
            kernel.map_with_access(|region, access| match access {
                Access::Read => reads.extend(region.unfolded()),
                Access::Write | Access::Update => writes.extend(region.unfolded()),
            });
            // A sum names only its first part, and a batch its first GEMM.
            let others = |first: Region, count: usize, stride: usize| {
                (1..count).map(move |index| first.shifted(index * stride / first.cols.max(1)))
            };
            if let Kernel::Sum(Sum { first, count, stride, .. }) = *kernel {
                reads.extend(others(first, count, stride));
            } else if let Kernel::Gemm(Gemm { a, out, batch, .. }) = *kernel {
                reads.extend(others(a, batch.count, batch.a_stride));
                writes.extend(others(out, batch.count, batch.out_stride));
            }
            (reads, writes)
        }
        Action::PeerSum(sum) => accesses(&Action::Kernel(Kernel::Sum(*sum))),
        Action::Collective(Collective::Native(call)) => (vec![call.send], vec![call.receive]),
        Action::Collective(Collective::Uneven { kind, own, blocks }) => {
            let (own, blocks) = (vec![*own], blocks.iter().map(|block| block.region).collect());
            if *kind == CollectiveKind::AllGather { (own, blocks) } else { (blocks, own) }
        }
        Action::Collective(Collective::SendRecv { sends, receives }) => {
            [sends, receives].map(|messages| messages.iter().map(|message| message.region).collect()).into()
        }
        Action::UserKernel { region, writes: true, .. } => (Vec::new(), vec![*region]),
        Action::UserKernel { region, writes: false, .. } => (vec![*region], Vec::new()),
        Action::Record(_) | Action::Wait(_) => (Vec::new(), Vec::new()),
    }
}
