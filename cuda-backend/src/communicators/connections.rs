//! Which calls need no new connection, and the warm-up that makes the rest so.
//!
//! NCCL connects each peer, and each algorithm of a collective, on first use. It picks algorithms by size and
//! does not say which, so sizes within a power of two are taken to share one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use coc_core::schedule::{Action, Schedule};
use coc_core::{Collective, DType, Group, Matrix, Result, Stream};

use super::Communicators;
use super::calls::{GroupCall, Kind, Transfer, Way};
use coc_core::device::lock;

/// Latency alone picks the algorithm for blocks up to this size.
const SMALLEST_CLASS_BYTES: usize = 256;
/// The warm-up's elements, which divide every size.
const DTYPE: DType = DType::BF16;

/// What this rank's calls have connected. The other side of each connection knows the same.
#[derive(Default)]
pub(super) struct Connections {
    /// The largest block that each class of sizes has carried.
    collectives: HashMap<(Kind, Group, usize), usize>,
    pub(super) peers: HashSet<Way>,
}

fn size_class(bytes: usize) -> usize {
    bytes.next_power_of_two().max(SMALLEST_CLASS_BYTES)
}

impl Connections {
    pub(super) fn covers(&self, kind: Kind, group: Group, bytes: usize) -> bool {
        self.collectives.get(&(kind, group, size_class(bytes))).is_some_and(|&largest| largest >= bytes)
    }

    pub(super) fn add(&mut self, kind: Kind, group: Group, bytes: usize) {
        self.collectives.insert((kind, group, size_class(bytes)), bytes);
    }
}

/// What the collectives of some schedules need.
#[derive(Default)]
struct Needs {
    /// The group and the largest block of each kind. The order is the same on all ranks.
    collectives: BTreeMap<Kind, (Group, usize)>,
    peers: BTreeSet<Way>,
}

impl Needs {
    fn of(schedules: &[Schedule]) -> Self {
        let mut needs = Self::default();
        for step in schedules.iter().flat_map(Schedule::steps) {
            let Action::Collective(collective) = &step.action else { continue };
            let (kind, group, block) = match *collective {
                Collective::AllGather { group, send, .. } => (Kind::AllGather, group, send),
                Collective::ReduceScatter { group, receive, .. } => (Kind::ReduceScatter, group, receive),
                Collective::AllReduce { group, send, .. } => (Kind::AllReduce, group, send),
                Collective::SendRecv { ref sends, ref receives } => {
                    needs.peers.extend(sends.iter().map(|message| Way::To(message.peer)));
                    needs.peers.extend(receives.iter().map(|message| Way::From(message.peer)));
                    continue;
                }
            };
            let (known_group, largest) = needs.collectives.entry(kind).or_insert((group, 0));
            debug_assert_eq!(*known_group, group, "an op uses each kind of collective on one group");
            *largest = block.bytes().max(*largest);
        }
        needs
    }
}

impl Communicators {
    /// Collective: connects what `schedules` need at their own sizes and all smaller ones.
    ///
    /// # Safety
    ///
    /// `scratch` must give device memory of the size asked for, valid like the stream until the work has ended.
    pub(crate) unsafe fn warm_up(
        &self,
        schedules: &[Schedule],
        mut scratch: impl FnMut(usize) -> Result<*mut u8>,
        stream: Stream,
    ) -> Result<()> {
        let Needs { collectives, mut peers } = Needs::of(schedules);
        let mut blocks = |count: usize, bytes: usize| {
            scratch(count * bytes).map(|memory| Matrix::packed(memory, DTYPE, count, bytes / DTYPE.size()))
        };
        for (kind, (group, largest)) in collectives {
            let smaller =
                |&bytes: &usize| Some(size_class(bytes) / 2).filter(|&half| half >= SMALLEST_CLASS_BYTES);
            // The largest comes first, so that the scratch grows only once.
            for bytes in std::iter::successors(Some(largest), smaller) {
                if lock(&self.connections).covers(kind, group, bytes) {
                    continue;
                }
                let all = blocks(if kind == Kind::AllReduce { 1 } else { group.size }, bytes)?;
                let own = || all.slice_rows(group.index..group.index + 1);
                let (send, receive) = match kind {
                    Kind::AllGather => (own(), all),
                    Kind::ReduceScatter => (all, own()),
                    Kind::AllReduce => (all, all),
                };
                // SAFETY: both lie in the scratch, whose contents do not matter.
                unsafe { self.call_group(GroupCall { kind, group, send, receive }, stream)? };
            }
        }
        peers.retain(|way| !lock(&self.connections).peers.contains(way));
        // A peer's one connection serves every size.
        let all = blocks(peers.len(), SMALLEST_CLASS_BYTES)?;
        let transfers =
            peers.iter().enumerate().map(|(row, &way)| Transfer(way, all.slice_rows(row..row + 1)));
        // SAFETY: each transfer has a row of the scratch, whose contents do not matter.
        unsafe { self.exchange(transfers, stream) }
    }
}
