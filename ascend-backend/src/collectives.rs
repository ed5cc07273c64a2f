//! HCCL's communicator for the whole domain.

use std::ptr;
use std::sync::Arc;

use atb_sys::hccl::{self, RootInfo, SendRecvItem};
use coc_core::schedule::Buffers;
use coc_core::{Collective, Error, Link, Matrix, Message, Result, Stream};

use crate::libraries::Checked;
use crate::npu::Npu;
use crate::view::vendor_types;

pub struct Communicator {
    npu: Arc<Npu>,
    handle: Handle,
}

struct Handle(hccl::Comm);

// SAFETY: HCCL lets any thread with the right device use a communicator, and calls come one at a time.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Communicator {
    /// Collective.
    pub fn join(npu: &Arc<Npu>, link: &dyn Link) -> Result<Self> {
        let (rank, size) = (link.rank() as u32, link.size() as u32);
        let mut root: RootInfo = [0; _];
        if rank == 0 {
            // SAFETY: the array has the size of an `HcclRootInfo`.
            unsafe { npu.libraries.hccl.HcclGetRootInfo(&mut root) }.checked()?;
        }
        let shared = link.all_gather(if rank == 0 { &root } else { &[] })?;
        root = shared[0][..].try_into().map_err(|_| Error::setup("rank 0 sent no HCCL root").blame(0))?;
        let started = npu.start(move |npu| {
            let mut comm = ptr::null_mut();
            // SAFETY: the pointers are to locals.
            unsafe { npu.libraries.hccl.HcclCommInitRootInfo(size, &root, rank, &mut comm) }.checked()?;
            Ok(Handle(comm))
        })?;
        let handle = started.wait(link).map_err(|error| error.context("forming HCCL's communicator"))?;
        Ok(Self { npu: npu.clone(), handle })
    }

    /// # Safety
    ///
    /// The regions, as `buffers` resolves them, and the stream must be valid until the work has ended.
    pub unsafe fn queue(&self, collective: &Collective, buffers: &Buffers, stream: Stream) -> Result<()> {
        let (hccl, comm, stream) = (&self.npu.libraries.hccl, self.handle.0, stream.as_raw());
        let place = |region| {
            let Matrix { ptr, dtype, rows, cols, .. } = buffers.resolve(region);
            vendor_types(dtype).map(|(_, dtype)| (ptr.cast(), (rows * cols) as u64, dtype))
        };
        // SAFETY: the caller's promise; a schedule's regions are packed, and have the sizes that HCCL expects.
        let queued = unsafe {
            match collective {
                &Collective::AllReduce { send, receive, .. } => {
                    let ((from, count, dtype), (to, ..)) = (place(send)?, place(receive)?);
                    hccl.HcclAllReduce(from, to, count, dtype, hccl::SUM, comm, stream)
                }
                &Collective::AllGather { send, receive, .. } => {
                    let ((from, count, dtype), (to, ..)) = (place(send)?, place(receive)?);
                    hccl.HcclAllGather(from, to, count, dtype, comm, stream)
                }
                &Collective::ReduceScatter { send, receive, .. } => {
                    let ((from, ..), (to, count, dtype)) = (place(send)?, place(receive)?);
                    hccl.HcclReduceScatter(from, to, count, dtype, hccl::SUM, comm, stream)
                }
                Collective::Exchange { sends, receives } if sends.is_empty() && receives.is_empty() => Ok(()),
                Collective::Exchange { sends, receives } => {
                    let mut items = Vec::with_capacity(sends.len() + receives.len());
                    for (direction, messages) in [(hccl::SEND, sends), (hccl::RECV, receives)] {
                        for &Message { peer, region } in messages {
                            let (buffer, count, dtype) = place(region)?;
                            items.push(SendRecvItem { direction, buffer, count, dtype, peer: peer as u32 });
                        }
                    }
                    hccl.HcclBatchSendRecv(items.as_mut_ptr(), items.len() as u32, comm, stream)
                }
            }
        };
        queued.checked()
    }

    /// Releases it. That may wait for peers, so after a failure a communicator is dropped instead, and leaks.
    pub fn destroy(self) {
        // SAFETY: it is not used again, and its work has ended.
        if let Err(error) = unsafe { self.npu.libraries.hccl.HcclCommDestroy(self.handle.0) } {
            tracing::warn!("releasing HCCL's communicator: {error}");
        }
    }
}
