//! Which connections NCCL has made, and which ones a schedule needs.
//!
//! NCCL connects each peer, and each algorithm of a collective, on first use. It picks algorithms by size and
//! does not say which, so sizes within a power of two are taken to share one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use coc_core::schedule::{Action, Schedule};
use coc_core::{Collective, CollectiveKind, Group};

use super::calls::Transfer;
use super::handles::CommId;

/// Latency alone picks the algorithm for blocks up to this size.
pub(super) const SMALLEST_CLASS_BYTES: usize = 256;

// What one channel takes, by NCCL 2.28's source: to send to a peer, to receive from it, and for each rank on NVSwitch.
const SEND_BYTES: usize = 2 << 20;
const RECEIVE_BYTES: usize = 10 << 20;
const NVLS_BYTES: usize = 2 << 20;

/// What this rank's calls have connected. The other side of each connection knows the same.
pub(super) struct Connections {
    architecture: u32,
    /// The largest block that each class of sizes has carried.
    collectives: HashMap<(CollectiveKind, CommId, usize), usize>,
    /// Each with whether it ran on the bounded communicator.
    pub(super) transfers: HashSet<(Transfer, bool)>,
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
    pub(super) fn new(architecture: u32) -> Self {
        Self { architecture, collectives: HashMap::new(), transfers: HashSet::new() }
    }

    pub(super) fn covers(&self, kind: CollectiveKind, id: CommId, bytes: usize) -> bool {
        self.collectives.get(&(kind, id, size_class(bytes))).is_some_and(|&largest| largest >= bytes)
    }

    pub(super) fn add(&mut self, kind: CollectiveKind, id: CommId, bytes: usize) {
        self.collectives.insert((kind, id, size_class(bytes)), bytes);
    }

    /// An estimate of their device memory. NCCL does not tell its channels, so these are the most that it takes on such
    /// a GPU. A bounded communicator uses the connections of the other one.
    pub(super) fn bytes(&self, world: Group) -> usize {
        let (channels, nvls_channels) = match self.architecture {
            80 => (32, 0),
            90 => (32, 16),
            100..110 => (32, 24),
            // The cards with no NVLink.
            _ => (4, 0),
        };
        let transfers = BTreeSet::from_iter(self.transfers.iter().map(|&(transfer, _)| transfer));
        let mut rings = HashSet::<Group>::from_iter(self.collectives.keys().map(|(_, id, _)| id.group));
        let mut each_channel = 0;
        for transfer in transfers {
            match transfer {
                Transfer::Send(_) => each_channel += SEND_BYTES,
                Transfer::Recv(_) => each_channel += RECEIVE_BYTES,
                Transfer::Broadcast(_) | Transfer::Reduce(_) => _ = rings.insert(world),
            }
        }
        // An all-reduce also has a tree, which on one host adds the ring's other direction, and uses NVSwitch.
        let sums_all =
            self.collectives.keys().any(|&(kind, ..)| kind == CollectiveKind::AllReduce) && world.size > 2;
        each_channel += (rings.len() + usize::from(sums_all)) * (SEND_BYTES + RECEIVE_BYTES);
        channels * each_channel + usize::from(sums_all) * nvls_channels * world.size * NVLS_BYTES
    }
}

/// What the collectives of some schedules need.
#[derive(Default)]
pub(super) struct RequiredConnections {
    /// The group and the largest block of each kind. The order is the same on all ranks.
    pub(super) collectives: BTreeMap<CollectiveKind, (Group, usize)>,
    pub(super) transfers: BTreeSet<Transfer>,
}

impl RequiredConnections {
    pub(super) fn of<'a>(schedules: impl Iterator<Item = &'a Schedule>) -> Self {
        let mut required = Self::default();
        for step in schedules.flat_map(Schedule::steps) {
            if let Action::Collective(Collective::Native(call)) = &step.action {
                let (group, largest) = required.collectives.entry(call.kind).or_insert((call.group, 0));
                debug_assert_eq!(*group, call.group, "an op uses each kind of collective on one group");
                *largest = call.block().bytes().max(*largest);
            } else if let Action::Collective(Collective::SendRecv { sends, receives }) = &step.action {
                required.transfers.extend(sends.iter().map(|message| Transfer::Send(message.peer)));
                required.transfers.extend(receives.iter().map(|message| Transfer::Recv(message.peer)));
            } else if let Action::Collective(Collective::Uneven { kind, blocks, .. }) = &step.action {
                required.transfers.extend(blocks.iter().map(|block| Transfer::rooted(*kind)(block.peer)));
            }
        }
        required
    }
}
