//! Collects steps in program order, and derives the event edges from what each one touches.

use super::region::WorkspaceSlot;
use super::{Action, Buffer, Region, Schedule, Step};
use crate::{Access, Collective, DType, Kernel, Strategy, StreamRole, Sum};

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
pub(super) struct Builder {
    nodes: Vec<Node>,
    clocks: [Clock; STREAMS],
    slots: Vec<WorkspaceSlot>,
    workspace_bytes: usize,
    events: usize,
}

/// Workspace buffers that chunks take round robin. A reuse is ordered by events, like any other hazard.
pub(super) struct Ring(Vec<Region>);

impl Ring {
    pub fn slot(&self, index: usize) -> Region {
        self.0[index % self.0.len()]
    }
}

impl Builder {
    pub fn new() -> Self {
        let mut builder = Self::default();
        builder.append(StreamRole::Main, None);
        builder
    }

    pub fn workspace(&mut self, dtype: DType, rows: usize, cols: usize) -> Region {
        let region = Region::whole(Buffer::Workspace(self.slots.len()), dtype, (rows, cols), true);
        self.slots.push(WorkspaceSlot { offset: self.workspace_bytes, rows, cols });
        self.workspace_bytes += region.bytes().next_multiple_of(Schedule::ALIGNMENT);
        region
    }

    pub fn ring(&mut self, slots: usize, dtype: DType, rows: usize, cols: usize) -> Ring {
        Ring((0..slots).map(|_| self.workspace(dtype, rows, cols)).collect())
    }

    pub fn kernel(&mut self, stream: StreamRole, kernel: Kernel<Region>) {
        if kernel.output().bytes() > 0 {
            self.push(stream, Action::Kernel(kernel));
        }
    }

    pub fn copy(&mut self, stream: StreamRole, from: Region, to: Region) {
        if from != to {
            self.kernel(stream, Kernel::Copy { from, to });
        }
    }

    pub fn push(&mut self, stream: StreamRole, action: Action) {
        self.append(stream, Some(action));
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

    pub fn build(mut self, strategy: Strategy) -> Schedule {
        self.append(StreamRole::Main, None);
        let events: Vec<_> = self.nodes.iter().map(|node| node.event).collect();
        let mut steps = Vec::new();
        for Node { stream, action, waits_for, event, .. } in self.nodes {
            let waits = waits_for.iter().filter_map(|&index| events[index]).map(Action::Wait);
            let actions = waits.chain(action).chain(event.map(Action::Record));
            steps.extend(actions.map(|action| Step { stream, action }));
        }
        Schedule {
            strategy,
            steps,
            slots: self.slots,
            workspace_bytes: self.workspace_bytes,
            events: self.events,
        }
    }
}

/// What an action reads, and what it writes.
fn accesses(action: &Action) -> (Vec<Region>, Vec<Region>) {
    match action {
        Action::Kernel(kernel) => {
            let (mut reads, mut writes) = (Vec::new(), Vec::new());
            kernel.map_with_access(|region, access| match access {
                Access::Read => reads.push(region),
                Access::Write | Access::Update => writes.push(region),
            });
            // A sum names only its first part.
            if let Kernel::Sum(Sum { first, count, stride, .. }) = *kernel {
                let part =
                    |index| Region { first_row: first.first_row + index * stride / first.cols, ..first };
                reads.extend((1..count).map(part));
            }
            (reads, writes)
        }
        Action::Collective(Collective::Native(call)) => (vec![call.send], vec![call.receive]),
        Action::Collective(Collective::SendRecv { sends, receives }) => {
            [sends, receives].map(|messages| messages.iter().map(|message| message.region).collect()).into()
        }
        Action::UserKernel { region, writes: true, .. } => (Vec::new(), vec![*region]),
        Action::UserKernel { region, writes: false, .. } => (vec![*region], Vec::new()),
        Action::Record(_) | Action::Wait(_) => (Vec::new(), Vec::new()),
    }
}
