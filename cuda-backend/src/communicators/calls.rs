//! NCCL's data calls as values, which any thread can make.

use std::ffi::c_int;

use coc_core::{Group, Matrix, Result, Stream};

use super::family::Family;
use crate::api::call;
use crate::api::nccl::{SUM, data_type};
use crate::gpu::raw_stream;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Kind {
    AllGather,
    ReduceScatter,
    AllReduce,
}

/// One of NCCL's own collectives, on packed matrices.
#[derive(Clone, Copy)]
pub(super) struct GroupCall {
    pub(super) kind: Kind,
    pub(super) group: Group,
    pub(super) send: Matrix,
    pub(super) receive: Matrix,
}

// SAFETY: the addresses are the device's, and the host never reads through them.
unsafe impl Send for GroupCall {}

/// A connection in one direction, with a rank of the whole domain.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Way {
    To(usize),
    From(usize),
}

/// A send or a receive of a packed matrix.
#[derive(Clone, Copy)]
pub(super) struct Transfer(pub(super) Way, pub(super) Matrix);

// SAFETY: the address is the device's, and the host never reads through it.
unsafe impl Send for Transfer {}

impl GroupCall {
    /// The smaller of the two buffers, whose elements NCCL counts.
    pub(super) fn block(&self) -> Matrix {
        if self.kind == Kind::ReduceScatter { self.receive } else { self.send }
    }

    /// # Safety
    ///
    /// The matrices and the stream must be valid until the work has ended.
    pub(super) unsafe fn enqueue(&self, family: &Family, stream: Stream) -> Result<()> {
        let (nccl, block, stream) = (&family.nccl, self.block(), raw_stream(stream));
        let (from, to) = (self.send.ptr.cast(), self.receive.ptr.cast());
        let (count, dtype) = (block.rows * block.cols, data_type(block.dtype));
        // SAFETY: the caller's promise, and `with` gives a live communicator.
        family.with(self.group, |comm| unsafe {
            match self.kind {
                Kind::AllGather => call!(nccl, ncclAllGather(from, to, count, dtype, comm, stream)),
                Kind::ReduceScatter => {
                    call!(nccl, ncclReduceScatter(from, to, count, dtype, SUM, comm, stream))
                }
                Kind::AllReduce => call!(nccl, ncclAllReduce(from, to, count, dtype, SUM, comm, stream)),
            }
        })
    }
}

/// Queues transfers that proceed together.
///
/// # Safety
///
/// The matrices and the stream must be valid until the work has ended.
pub(super) unsafe fn enqueue_transfers(
    family: &Family,
    mut transfers: impl Iterator<Item = Transfer>,
    stream: Stream,
) -> Result<()> {
    let (nccl, stream) = (&family.nccl, raw_stream(stream));
    // SAFETY: the caller's promise, and `with` gives a live communicator.
    family.with(family.world, |comm| unsafe {
        call!(nccl, ncclGroupStart())?;
        let added = transfers.try_for_each(|Transfer(way, matrix)| {
            let (at, count, dtype) = (matrix.ptr.cast(), matrix.rows * matrix.cols, data_type(matrix.dtype));
            match way {
                Way::To(peer) => call!(nccl, ncclSend(at, count, dtype, peer as c_int, comm, stream)),
                Way::From(peer) => call!(nccl, ncclRecv(at, count, dtype, peer as c_int, comm, stream)),
            }
        });
        // A group that is left open would swallow this thread's later calls, the engine's too.
        added.and(call!(nccl, ncclGroupEnd()))
    })
}
