//! What a device offers to the schedules.

use crate::schedule::{Buffers, Region};
use crate::{Error, Group, Kernel, Matrix, Owner, Result, Stream, Sum};

/// A queue whose steps run in order. Only events order the steps of different streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StreamRole {
    /// The call's stream. A schedule starts and ends here.
    Main,
    /// A second stream for matmuls.
    Side,
    /// The stream for collectives, and for the sums and copies around them.
    Comm,
}

impl StreamRole {
    /// Every stream, by its number.
    pub const ALL: [Self; 3] = [Self::Main, Self::Side, Self::Comm];
}

/// Bytes for, or from, one rank. Never empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    /// The other side, as a rank of the whole domain. Only the owner of a block may be this rank.
    pub peer: usize,
    /// What is sent, or where it lands.
    pub region: Region,
}

/// The collectives that NCCL and HCCL both have. Blocks are equal, and sums are made in the vendor's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum CollectiveKind {
    /// `send` may be this rank's block of `receive`.
    AllGather,
    /// `send` has this rank's part of all blocks.
    ReduceScatter,
    /// `send` may be `receive`.
    AllReduce,
}

/// A call of a vendor's collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NativeCollective<R = Region> {
    /// Which one.
    pub kind: CollectiveKind,
    /// The ranks that take part.
    pub group: Group,
    /// What this rank gives.
    pub send: R,
    /// What it gets.
    pub receive: R,
}

impl<R: Copy> NativeCollective<R> {
    /// The smaller of the two buffers, whose elements the vendors count.
    pub fn block(&self) -> R {
        if self.kind == CollectiveKind::ReduceScatter { self.receive } else { self.send }
    }

    /// The same call on other operands.
    pub fn map<T>(self, f: impl Fn(R) -> T) -> NativeCollective<T> {
        NativeCollective { kind: self.kind, group: self.group, send: f(self.send), receive: f(self.receive) }
    }
}

/// Communication. Every region is packed. Only a `SendRecv` can move nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum Collective {
    /// One of the vendor's.
    Native(NativeCollective),
    /// An all-gather or reduce-scatter of unequal blocks on the whole domain: a broadcast from each block's owner, or
    /// a sum for it, all proceeding together.
    Uneven {
        /// Which of the two.
        kind: CollectiveKind,
        /// What this rank gives to a gather, or gets of a sum. It may be this rank's one of `blocks`, or be empty.
        own: Region,
        /// Where each block that has bytes lands, or this rank's part of it, in the order of their owners.
        blocks: Vec<Message>,
    },
    /// Sends and receives that proceed together, at most one of each for a peer. Every rank of
    /// the domain has this step, with or without messages.
    SendRecv {
        /// What leaves.
        sends: Vec<Message>,
        /// What arrives.
        receives: Vec<Message>,
    },
}

/// One device during one call.
pub trait Primitives {
    /// Queues a kernel with no empty extent.
    ///
    /// # Safety
    ///
    /// The operands must keep the kernel's rules and be valid until it has ended.
    unsafe fn launch(&mut self, stream: StreamRole, kernel: &Kernel) -> Result<()>;

    /// Queues a collective.
    ///
    /// # Safety
    ///
    /// Its regions, as `buffers` resolves them, must be valid until it has ended.
    unsafe fn communicate(
        &mut self,
        stream: StreamRole,
        collective: &Collective,
        buffers: &Buffers,
    ) -> Result<()>;

    /// Queues an [`Action::PeerSum`](crate::schedule::Action::PeerSum) with no empty extent, where the backend's caps
    /// allow one.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    unsafe fn peer_sum(&mut self, _stream: StreamRole, _sum: &Sum) -> Result<()> {
        Err(Error::unsupported("this backend has no peer kernel"))
    }

    /// Marks the point that `stream` has reached. A schedule records each event once.
    fn record(&mut self, stream: StreamRole, event: usize) -> Result<()>;

    /// Holds back `stream` until the point that `event` marks.
    fn wait(&mut self, stream: StreamRole, event: usize) -> Result<()>;

    /// Keeps `owner` until this call's work has ended: the caller's kernel may use further tensors.
    /// `output` is what the kernel writes, there or elsewhere.
    fn retain(&mut self, _owner: &Owner, _output: Matrix) -> Result<()> {
        Ok(())
    }

    /// The vendor's registered memory, of [`BackendCaps::window_bytes`](crate::schedule::BackendCaps), if it has some.
    fn window(&self) -> Option<*mut u8> {
        None
    }

    /// The vendor's handle of the main stream; `None` on the CPU.
    fn stream(&self) -> Option<Stream> {
        None
    }
}
