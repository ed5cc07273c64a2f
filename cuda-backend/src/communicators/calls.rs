//! NCCL's data calls as values, which any thread can make.

use std::ffi::c_int;

use coc_core::{Group, Matrix, Result, Stream};

use super::handles::CommHandles;
use crate::api::call;
use crate::api::nccl::{SUM, data_type};
use crate::gpu::raw_stream;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum CollectiveKind {
    AllGather,
    ReduceScatter,
    AllReduce,
}

/// One of NCCL's own collectives, on packed matrices.
#[derive(Clone, Copy)]
pub(super) struct CollectiveCall {
    pub(super) kind: CollectiveKind,
    pub(super) group: Group,
    pub(super) send: Matrix,
    pub(super) receive: Matrix,
}

// SAFETY: the addresses are the device's, and the host never reads through them.
unsafe impl Send for CollectiveCall {}

/// A connection in one direction, with a rank of the whole domain.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum P2p {
    Send(usize),
    Recv(usize),
}

/// A send or a receive of a packed matrix.
#[derive(Clone, Copy)]
pub(super) struct P2pCall(pub(super) P2p, pub(super) Matrix);

// SAFETY: the address is the device's, and the host never reads through it.
unsafe impl Send for P2pCall {}

impl CollectiveCall {
    /// The smaller of the two buffers, whose elements NCCL counts.
    pub(super) fn block(&self) -> Matrix {
        if self.kind == CollectiveKind::ReduceScatter { self.receive } else { self.send }
    }

    /// # Safety
    ///
    /// The matrices and the stream must be valid until the work has ended.
    pub(super) unsafe fn enqueue(&self, comms: &CommHandles, stream: Stream) -> Result<()> {
        let (nccl, block, stream) = (&comms.nccl, self.block(), raw_stream(stream));
        let (from, to) = (self.send.ptr.cast(), self.receive.ptr.cast());
        let (count, dtype) = (block.rows * block.cols, data_type(block.dtype));
        // SAFETY: the caller keeps the matrices and the stream valid, and `with` gives a live communicator.
        comms.with(self.group, |comm| unsafe {
            match self.kind {
                CollectiveKind::AllGather => call!(nccl, ncclAllGather(from, to, count, dtype, comm, stream)),
                CollectiveKind::ReduceScatter => {
                    call!(nccl, ncclReduceScatter(from, to, count, dtype, SUM, comm, stream))
                }
                CollectiveKind::AllReduce => {
                    call!(nccl, ncclAllReduce(from, to, count, dtype, SUM, comm, stream))
                }
            }
        })
    }
}

/// Queues sends and receives as one NCCL group, so that they proceed together.
///
/// # Safety
///
/// The matrices and the stream must be valid until the work has ended.
pub(super) unsafe fn enqueue_send_recv(
    comms: &CommHandles,
    mut calls: impl Iterator<Item = P2pCall>,
    stream: Stream,
) -> Result<()> {
    let (nccl, stream) = (&comms.nccl, raw_stream(stream));
    // SAFETY: the caller keeps the matrices and the stream valid, and `with` gives a live communicator.
    comms.with(comms.world, |comm| unsafe {
        call!(nccl, ncclGroupStart())?;
        let added = calls.try_for_each(|P2pCall(p2p, matrix)| {
            let (at, count, dtype) = (matrix.ptr.cast(), matrix.rows * matrix.cols, data_type(matrix.dtype));
            match p2p {
                P2p::Send(peer) => call!(nccl, ncclSend(at, count, dtype, peer as c_int, comm, stream)),
                P2p::Recv(peer) => call!(nccl, ncclRecv(at, count, dtype, peer as c_int, comm, stream)),
            }
        });
        // A group that is left open would swallow this thread's later calls, the engine's too.
        added.and(call!(nccl, ncclGroupEnd()))
    })
}
