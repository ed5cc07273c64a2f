//! What a device offers to the schedules.

use crate::schedule::{Buffers, Region};
use crate::{Group, Kernel, Matrix, Owner, Result, Stream};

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

/// Bytes for, or from, one peer. Never empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    /// The other side, as a rank of the whole domain. Never this rank.
    pub peer: usize,
    /// What is sent, or where it lands.
    pub region: Region,
}

/// Communication. Every region is packed. Only a `SendRecv` can be empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Collective {
    /// The vendor's sum. `send` may be `receive`.
    AllReduce {
        /// The ranks that take part.
        group: Group,
        /// This rank's part.
        send: Region,
        /// The sum.
        receive: Region,
    },
    /// Equal blocks. `send` may be this rank's block of `receive`.
    AllGather {
        /// The ranks that take part.
        group: Group,
        /// This rank's block.
        send: Region,
        /// All blocks.
        receive: Region,
    },
    /// The vendor's sum, in equal blocks.
    ReduceScatter {
        /// The ranks that take part.
        group: Group,
        /// This rank's part of all blocks.
        send: Region,
        /// This rank's block of the sum.
        receive: Region,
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

    /// Marks the point that `stream` has reached. A schedule records each event once.
    fn record(&mut self, stream: StreamRole, event: usize) -> Result<()>;

    /// Holds back `stream` until the point that `event` marks.
    fn wait(&mut self, stream: StreamRole, event: usize) -> Result<()>;

    /// Keeps `owner` until this call's work has ended: the caller's kernel may use further tensors.
    /// `output` is what the kernel writes, there or elsewhere.
    fn retain(&mut self, owner: &Owner, output: Matrix);

    /// The vendor's handle of the main stream; `None` on the CPU.
    fn stream(&self) -> Option<Stream>;
}
