//! NCCL's calls that move data. Any thread can make them.

use std::ffi::c_int;

use coc_core::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use coc_core::{CollectiveKind, DType, Matrix, NativeCollective, Result, Stream};

use super::handles::{CommHandles, CommId};
use super::window::WINDOW_BYTES;
use crate::api::call;
use crate::api::nccl::{SUM, data_type};
use crate::gpu::raw_stream;

/// One of the calls that run as a group, with its peer or root as a rank of the whole domain.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Transfer {
    Send(usize),
    Recv(usize),
    Broadcast(usize),
    Reduce(usize),
}

impl Transfer {
    /// What each block of an uneven gather or scatter becomes.
    pub(super) fn rooted(kind: CollectiveKind) -> fn(usize) -> Self {
        if kind == AllGather { Self::Broadcast } else { Self::Reduce }
    }

    /// Whether it needs a connection to its peer. The others travel on the rings.
    pub(super) fn is_message(self) -> bool {
        matches!(self, Self::Send(_) | Self::Recv(_))
    }
}

/// A transfer of a packed matrix.
#[derive(Clone, Copy)]
pub(super) struct GroupedCall {
    pub(super) transfer: Transfer,
    pub(super) block: Matrix,
    /// The root's source of a broadcast, or its target of a sum, if that is not the block.
    pub(super) own: Option<Matrix>,
}

/// Above this many elements from each rank, Blackwell gathers in a window with copy engines, whose waits no abort ends.
const COPY_ENGINE_THRESHOLD: usize = 8 << 20;
// Two chunks of two ranks' 16-bit pieces.
const _: () = assert!(WINDOW_BYTES / (2 * 2 * 2) <= COPY_ENGINE_THRESHOLD);

/// Counts many bytes in pairs, which keeps quantised rows under that threshold. Only gathers take bytes.
fn counted(count: usize, dtype: DType) -> (usize, DType) {
    let in_pairs = dtype.size() == 1 && count > COPY_ENGINE_THRESHOLD && count.is_multiple_of(2);
    if in_pairs { (count / 2, DType::F16) } else { (count, dtype) }
}

/// Queues one of NCCL's own collectives, on packed matrices.
///
/// # Safety
///
/// The matrices and the stream must be valid until the work has ended.
pub(super) unsafe fn enqueue_collective(
    comms: &CommHandles,
    id: CommId,
    call: NativeCollective<Matrix>,
    stream: Stream,
) -> Result<()> {
    let (nccl, block, stream) = (&comms.nccl, call.block(), raw_stream(stream));
    let (from, to) = (call.send.ptr.cast(), call.receive.ptr.cast());
    let (count, dtype) = counted(block.rows * block.cols, block.dtype);
    let dtype = data_type(dtype);
    // SAFETY: the caller keeps the matrices and the stream valid, and `with` gives a live communicator.
    comms.with(id, |comm| unsafe {
        match call.kind {
            AllGather => call!(nccl, ncclAllGather(from, to, count, dtype, comm, stream)),
            ReduceScatter => call!(nccl, ncclReduceScatter(from, to, count, dtype, SUM, comm, stream)),
            AllReduce => call!(nccl, ncclAllReduce(from, to, count, dtype, SUM, comm, stream)),
        }
    })
}

/// Queues the calls as one NCCL group, so that they proceed together.
///
/// # Safety
///
/// The matrices and the stream must be valid until the work has ended.
pub(super) unsafe fn enqueue_group(
    comms: &CommHandles,
    id: CommId,
    mut calls: impl Iterator<Item = GroupedCall>,
    stream: Stream,
) -> Result<()> {
    let (nccl, stream) = (&comms.nccl, raw_stream(stream));
    // SAFETY: the caller keeps the matrices and the stream valid, and `with` gives a live communicator.
    comms.with(id, |comm| unsafe {
        call!(nccl, ncclGroupStart())?;
        let added = calls.try_for_each(|GroupedCall { transfer, block, own }| {
            let (at, count, dtype) = (block.ptr.cast(), block.rows * block.cols, data_type(block.dtype));
            let own = |root: usize| own.filter(|_| root == id.group.index).unwrap_or(block).ptr.cast();
            match transfer {
                Transfer::Send(peer) => call!(nccl, ncclSend(at, count, dtype, peer as c_int, comm, stream)),
                Transfer::Recv(peer) => call!(nccl, ncclRecv(at, count, dtype, peer as c_int, comm, stream)),
                Transfer::Broadcast(root) => {
                    call!(nccl, ncclBroadcast(own(root), at, count, dtype, root as c_int, comm, stream))
                }
                Transfer::Reduce(root) => {
                    call!(nccl, ncclReduce(at, own(root), count, dtype, SUM, root as c_int, comm, stream))
                }
            }
        });
        // A group that is left open would swallow this thread's later calls, the engine's too.
        added.and(call!(nccl, ncclGroupEnd()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_piece_in_the_window_has_the_count_at_which_nccl_takes_copy_engines() {
        for bytes in [1024 * 8208, WINDOW_BYTES / 4] {
            let (count, dtype) = counted(bytes, DType::U8);
            assert!(count <= 8 << 20 && count * dtype.size() == bytes);
        }
        assert_eq!(counted((8 << 20) + 1, DType::U8), ((8 << 20) + 1, DType::U8));
    }
}
