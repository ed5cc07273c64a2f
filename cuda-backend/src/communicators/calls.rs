//! NCCL's calls that move data. Any thread can make them.

use std::ffi::c_int;

use coc_core::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use coc_core::{Matrix, NativeCollective, Result, Stream};

use super::handles::CommHandles;
use crate::api::call;
use crate::api::nccl::{SUM, data_type};
use crate::gpu::raw_stream;

/// A connection in one direction, with a rank of the whole domain.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum P2p {
    Send(usize),
    Recv(usize),
}

/// A send or a receive of a packed matrix.
#[derive(Clone, Copy)]
pub(super) struct P2pCall(pub(super) P2p, pub(super) Matrix);

/// Queues one of NCCL's own collectives, on packed matrices.
///
/// # Safety
///
/// The matrices and the stream must be valid until the work has ended.
pub(super) unsafe fn enqueue_collective(
    comms: &CommHandles,
    call: NativeCollective<Matrix>,
    stream: Stream,
) -> Result<()> {
    let (nccl, block, stream) = (&comms.nccl, call.block(), raw_stream(stream));
    let (from, to) = (call.send.ptr.cast(), call.receive.ptr.cast());
    let (count, dtype) = (block.rows * block.cols, data_type(block.dtype));
    // SAFETY: the caller keeps the matrices and the stream valid, and `with` gives a live communicator.
    comms.with(call.group, |comm| unsafe {
        match call.kind {
            AllGather => call!(nccl, ncclAllGather(from, to, count, dtype, comm, stream)),
            ReduceScatter => call!(nccl, ncclReduceScatter(from, to, count, dtype, SUM, comm, stream)),
            AllReduce => call!(nccl, ncclAllReduce(from, to, count, dtype, SUM, comm, stream)),
        }
    })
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
