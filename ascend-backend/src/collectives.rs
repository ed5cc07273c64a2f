//! HCCL's communicator for the whole domain.

use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use atb_sys::hccl::{self, RootInfo, SendRecvItem};
use coc_core::device::lock;
use coc_core::schedule::Buffers;
use coc_core::{Collective, Error, Link, Matrix, Message, Result, Stream};

use crate::connect::connect;
use crate::gate::{Gate, Gates, Permit};
use crate::libraries::Checked;
use crate::npu::Npu;
use crate::view::vendor_types;

pub struct Communicator {
    npu: Arc<Npu>,
    /// Weak, since a communicator with stuck work is leaked, while its rank must still leave the domain.
    link: Weak<dyn Link>,
    issuing: Gate,
    handle: Mutex<Handle>,
}

struct Handle {
    comm: hccl::Comm,
    /// Room for a batch of sends and receives, so that a call allocates nothing.
    items: Vec<SendRecvItem>,
}

// SAFETY: HCCL lets any thread in the right context use a communicator, and the items' addresses are only passed on.
unsafe impl Send for Handle {}

impl Communicator {
    /// Collective. The ranks have just met.
    pub fn join(npu: &Arc<Npu>, link: &Arc<dyn Link>) -> Result<Self> {
        let Gates { forming, issuing } = Gates::of(npu.ordinal);
        let handle = Self::form(npu, &**link, &forming)
            .map_err(|error| error.context("forming HCCL's communicator"))?;
        let handle = Self::connect(npu, &**link, &issuing, handle)
            .map_err(|error| error.context("connecting HCCL's communicator"))?;
        Ok(Self { npu: npu.clone(), link: Arc::downgrade(link), issuing, handle: Mutex::new(handle) })
    }

    fn form(npu: &Arc<Npu>, link: &dyn Link, gate: &Gate) -> Result<Handle> {
        let (rank, size, permit) = (link.rank() as u32, link.size() as u32, gate.enter_together(link)?);
        let mut root: RootInfo = [0; _];
        if rank == 0 {
            // SAFETY: the array has the size of an `HcclRootInfo`.
            unsafe { npu.libraries.hccl.HcclGetRootInfo(&mut root) }.checked()?;
        }
        let shared = link.all_gather(if rank == 0 { &root } else { &[] })?;
        root = shared[0][..]
            .try_into()
            .map_err(|_| Error::setup("rank 0 sent no HCCL root").with_rank_at_fault(0))?;
        let started = npu.start(move |npu| {
            let (_permit, mut comm) = (permit, ptr::null_mut());
            // SAFETY: the pointers are to locals.
            unsafe { npu.libraries.hccl.HcclCommInitRootInfo(size, &root, rank, &mut comm) }.checked()?;
            Ok(Handle { comm, items: Vec::with_capacity(2 * size as usize) })
        })?;
        let handle = started.wait(link)?;
        // Other domains cannot issue once `connect` has its permit, so it must not wait for a rank that is still here.
        link.all_gather(&[]).map(|_| handle)
    }

    fn connect(npu: &Arc<Npu>, link: &dyn Link, gate: &Gate, handle: Handle) -> Result<Handle> {
        let (place, permit) = ((link.rank() as u32, link.size() as u32), gate.enter_together(link)?);
        let waiting = Arc::new(());
        let joiner = Arc::downgrade(&waiting);
        let started = npu.start(move |npu| {
            let _permit = permit;
            // SAFETY: the communicator is new, and `start` makes the device current.
            unsafe { connect(npu, handle.comm, place, &joiner) }.map(|()| handle)
        })?;
        started.wait(link)
    }

    /// It waits only while another thread issues a collective on this device.
    pub fn wait_for_permit(&self) -> Result<Permit> {
        self.issuing.try_enter().map_or_else(
            || {
                self.issuing
                    .enter(&*self.link.upgrade().ok_or_else(|| Error::backend("the domain was left"))?)
            },
            Ok,
        )
    }

    /// # Safety
    ///
    /// The regions, as `buffers` resolves them, and the stream must be valid until the work has ended.
    pub unsafe fn queue(
        &self,
        _permit: Permit,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let Handle { comm, items } = &mut *lock(&self.handle);
        let (hccl, comm, stream) = (&self.npu.libraries.hccl, *comm, stream.as_raw());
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
                Collective::SendRecv { sends, receives } if sends.is_empty() && receives.is_empty() => Ok(()),
                Collective::SendRecv { sends, receives } => {
                    items.clear();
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
        if let Err(error) = unsafe { self.npu.libraries.hccl.HcclCommDestroy(lock(&self.handle).comm) } {
            tracing::warn!("releasing HCCL's communicator: {error}");
        }
    }
}
