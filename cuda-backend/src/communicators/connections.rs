//! Which connections NCCL has made, and which ones a schedule needs.
//!
//! NCCL connects each peer, and each algorithm of a collective, on first use. It picks algorithms by size and
//! does not say which, so sizes within a power of two are taken to share one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use coc_core::schedule::{Action, Schedule};
use coc_core::{Collective, CollectiveKind, Group};

use super::calls::P2p;

/// Latency alone picks the algorithm for blocks up to this size.
pub(super) const SMALLEST_CLASS_BYTES: usize = 256;

/// What this rank's calls have connected. The other side of each connection knows the same.
#[derive(Default)]
pub(super) struct Connections {
    /// The largest block that each class of sizes has carried.
    collectives: HashMap<(CollectiveKind, Group, usize), usize>,
    pub(super) peers: HashSet<P2p>,
}

fn size_class(bytes: usize) -> usize {
    bytes.next_power_of_two().max(SMALLEST_CLASS_BYTES)
}

/// A size in each class, from `largest` down.
pub(super) fn sizes_up_to(largest: usize) -> impl Iterator<Item = usize> {
    let smaller = |&bytes: &usize| Some(size_class(bytes) / 2).filter(|&half| half >= SMALLEST_CLASS_BYTES);
    std::iter::successors(Some(largest), smaller)
}

impl Connections {
    pub(super) fn covers(&self, kind: CollectiveKind, group: Group, bytes: usize) -> bool {
        self.collectives.get(&(kind, group, size_class(bytes))).is_some_and(|&largest| largest >= bytes)
    }

    pub(super) fn add(&mut self, kind: CollectiveKind, group: Group, bytes: usize) {
        self.collectives.insert((kind, group, size_class(bytes)), bytes);
    }
}

/// What the collectives of some schedules need.
#[derive(Default)]
pub(super) struct RequiredConnections {
    /// The group and the largest block of each kind. The order is the same on all ranks.
    pub(super) collectives: BTreeMap<CollectiveKind, (Group, usize)>,
    pub(super) peers: BTreeSet<P2p>,
}

impl RequiredConnections {
    pub(super) fn of(schedules: &[Schedule]) -> Self {
        let mut required = Self::default();
        for step in schedules.iter().flat_map(Schedule::steps) {
            if let Action::Collective(Collective::Native(call)) = &step.action {
                let (group, largest) = required.collectives.entry(call.kind).or_insert((call.group, 0));
                debug_assert_eq!(*group, call.group, "an op uses each kind of collective on one group");
                *largest = call.block().bytes().max(*largest);
            } else if let Action::Collective(Collective::SendRecv { sends, receives }) = &step.action {
                required.peers.extend(sends.iter().map(|message| P2p::Send(message.peer)));
                required.peers.extend(receives.iter().map(|message| P2p::Recv(message.peer)));
            }
        }
        required
    }
}
