//! Makes a new communicator's first transfers.
//!
//! HCCL connects to a peer inside the first transfer that needs it, and holds the calling thread until that peer
//! has come. Made at once, on a thread of their own, these transfers are under the domain's timeout instead.

use std::ffi::c_void;
use std::sync::Weak;
use std::time::Duration;

use atb_sys::Api;
use atb_sys::hccl::{self, SendRecvItem};
use coc_core::device::Runtime;
use coc_core::wait;
use coc_core::{Error, Result, StreamRole};

use crate::libraries::Checked;
use crate::npu::Npu;

/// The f32 elements that go to each peer.
const BLOCK: usize = 128;
const BLOCK_BYTES: usize = BLOCK * size_of::<f32>();

/// Collective: runs each kind of transfer once, with every peer. It gives up when `joiner` is gone.
/// After an error its memory is leaked, since peers may still write to it.
///
/// # Safety
///
/// The communicator must be live, of the current device, and this thread's alone.
pub unsafe fn connect(
    npu: &Npu,
    comm: hccl::Comm,
    (rank, size): (u32, u32),
    joiner: &Weak<()>,
) -> Result<()> {
    let (hccl, bytes) = (&npu.libraries.hccl, size as usize * BLOCK_BYTES);
    let (memory, end, stream) =
        (npu.allocate(2 * bytes)?, npu.create_event()?, npu.create_stream(StreamRole::Comm)?);
    // The stream is not tracked, so that its abort does not fail the domain that this one is split from.
    npu.streams.remove(stream);
    let [from, to] = [memory, memory.wrapping_add(bytes)].map(|start| start.cast::<c_void>());
    let (count, dtype, raw) = (BLOCK as u64, hccl::FP32, stream.as_raw());
    let mut items = Vec::new();
    for peer in (0..size).filter(|&peer| peer != rank) {
        for (direction, start) in [(hccl::SEND, from), (hccl::RECV, to)] {
            let buffer = start.wrapping_byte_add(peer as usize * BLOCK_BYTES);
            items.push(SendRecvItem { direction, buffer, count, dtype, peer });
        }
    }
    // Each transfer ends before the next may block, so that this thread is free to abort whatever is queued.
    let finish = |queued: atb_sys::Result<()>| {
        queued.checked()?;
        // SAFETY: this owns the event and the stream, and aborts that only while its work has not ended.
        unsafe {
            npu.record(end, stream)?;
            wait::poll_for(Duration::MAX, |_| Ok(joiner.strong_count() == 0 || npu.is_complete(end)?))?;
            if joiner.strong_count() > 0 {
                return Ok(());
            } else if npu.streams.is_ahead(end) {
                npu.streams.abort(&[stream]);
            }
        }
        Err(Error::backend("joining was given up"))
    };
    // SAFETY: the communicator is live and this thread's. Both buffers hold a block for each rank, and are freed
    // only after the work has ended.
    unsafe {
        npu.zero(memory, 2 * bytes, stream)?;
        finish(hccl.HcclAllReduce(from, to, count, dtype, hccl::SUM, comm, raw))?;
        finish(hccl.HcclAllGather(from, to, count, dtype, comm, raw))?;
        finish(hccl.HcclReduceScatter(from, to, count, dtype, hccl::SUM, comm, raw))?;
        match hccl.HcclBatchSendRecv(items.as_mut_ptr(), items.len() as u32, comm, raw) {
            // Huawei's inference cards lack it, and most calls can do without.
            Err(error) if error.code(Api::Hccl) == Some(hccl::NOT_SUPPORTED) => {}
            queued => finish(queued)?,
        }
        npu.destroy_event(end)?;
        npu.destroy_stream(stream)?;
        npu.free(memory)
    }
}
