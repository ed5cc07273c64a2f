//! HCCL's communicator for the whole domain.

use std::sync::{Arc, Weak};
use std::{env, ptr};

use atb_sys::hccl::{self, RootInfo, SendRecvItem};
use coc_core::CollectiveKind::{AllGather, AllReduce, ReduceScatter};
use coc_core::schedule::Buffers;
use coc_core::{Collective, Error, Link, Matrix, Message, Result, Stream};
use parking_lot::Mutex;

use crate::connect::connect;
use crate::gate::{Gate, Gates, Permit};
use crate::libraries::Checked;
use crate::npu::{Npu, wait_for};
use crate::view::vendor_types;

/// `HCCL_BUFFSIZE` if it is not set, in MiB.
const DEFAULT_BUFFER: usize = 200;

pub struct Communicator {
    npu: Arc<Npu>,
    /// Weak, since a communicator with stuck work is leaked, while its rank must still leave the domain.
    link: Weak<dyn Link>,
    issuing: Gate,
    handle: Mutex<HcclHandle>,
}

struct HcclHandle {
    comm: hccl::Comm,
    /// Room for a batch of sends and receives, so that a call allocates nothing.
    items: Vec<SendRecvItem>,
}

// SAFETY: HCCL lets any thread in the right context use a communicator, and the items' addresses are only passed on.
unsafe impl Send for HcclHandle {}

impl Communicator {
    /// Collective. After an error the ranks may be out of step.
    pub fn join(npu: &Arc<Npu>, link: &Arc<dyn Link>) -> Result<Self> {
        let Gates { forming, issuing } = Gates::of(npu.ordinal);
        let handle = Self::form(npu, &**link, &forming)
            .map_err(|error| error.context("forming HCCL's communicator"))?;
        let handle = Self::connect(npu, &**link, &issuing, handle)
            .map_err(|error| error.context("connecting HCCL's communicator"))?;
        Ok(Self { npu: npu.clone(), link: Arc::downgrade(link), issuing, handle: Mutex::new(handle) })
    }

    /// HCCL takes one buffer for what it sends, and one for what it receives.
    pub fn device_bytes() -> usize {
        let set = env::var("HCCL_BUFFSIZE").ok().and_then(|mebibytes| mebibytes.parse::<u32>().ok());
        set.map_or(DEFAULT_BUFFER, |mebibytes| mebibytes as usize) * (2 << 20)
    }

    fn form(npu: &Arc<Npu>, link: &dyn Link, gate: &Gate) -> Result<HcclHandle> {
        // The gate must not be held while a late rank is awaited.
        link.all_gather(&[])?;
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
            Ok(HcclHandle { comm, items: Vec::with_capacity(2 * size as usize) })
        })?;
        let handle = wait_for(started, link)?;
        // A barrier, since `connect` keeps other domains from issuing and must not wait for a rank that is here.
        link.all_gather(&[]).map(|_| handle)
    }

    fn connect(npu: &Arc<Npu>, link: &dyn Link, gate: &Gate, handle: HcclHandle) -> Result<HcclHandle> {
        let (rank_and_size, permit) = ((link.rank() as u32, link.size() as u32), gate.enter_together(link)?);
        let waiting = Arc::new(());
        let joiner = Arc::downgrade(&waiting);
        let started = npu.start(move |npu| {
            let _permit = permit;
            // SAFETY: the communicator is new, and `start` makes the device current.
            unsafe { connect(npu, handle.comm, rank_and_size, &joiner) }.map(|()| handle)
        })?;
        wait_for(started, link)
    }

    /// It waits only while another thread issues a collective on this device.
    pub fn wait_for_permit(&self) -> Result<Permit> {
        self.issuing.enter(&self.link)
    }

    /// # Safety
    ///
    /// The regions, as `buffers` resolves them, and the stream must be valid until the work has ended.
    pub unsafe fn enqueue(
        &self,
        _permit: Permit,
        collective: &Collective,
        buffers: &Buffers,
        stream: Stream,
    ) -> Result<()> {
        let HcclHandle { comm, items } = &mut *self.handle.lock();
        let (hccl, comm, stream) = (&self.npu.libraries.hccl, *comm, stream.as_raw());
        let resolve = |region| {
            let Matrix { ptr, dtype, rows, cols, .. } = buffers.resolve(region);
            (ptr.cast(), (rows * cols) as u64, vendor_types(dtype).1)
        };
        // SAFETY: the regions and the stream are valid, and a schedule's regions are packed and of HCCL's sizes.
        let queued = unsafe {
            match collective {
                Collective::Native(call) => {
                    let (from, to, (_, count, dtype)) =
                        (resolve(call.send).0, resolve(call.receive).0, resolve(call.block()));
                    match call.kind {
                        AllReduce => hccl.HcclAllReduce(from, to, count, dtype, hccl::SUM, comm, stream),
                        AllGather => hccl.HcclAllGather(from, to, count, dtype, comm, stream),
                        ReduceScatter => {
                            hccl.HcclReduceScatter(from, to, count, dtype, hccl::SUM, comm, stream)
                        }
                    }
                }
                Collective::Uneven { .. } => return Err(Error::backend("HCCL was given unequal blocks")),
                Collective::SendRecv { sends, receives } if sends.is_empty() && receives.is_empty() => Ok(()),
                Collective::SendRecv { sends, receives } => {
                    items.clear();
                    for (direction, messages) in [(hccl::SEND, sends), (hccl::RECV, receives)] {
                        for &Message { peer, region } in messages {
                            let (buffer, count, dtype) = resolve(region);
                            items.push(SendRecvItem { direction, buffer, count, dtype, peer: peer as u32 });
                        }
                    }
                    hccl.HcclBatchSendRecv(items.as_mut_ptr(), items.len() as u32, comm, stream)
                }
            }
        };
        queued.checked()
    }

    /// This may wait for peers, so after a failure a communicator is only dropped, and leaks.
    pub fn destroy(self) {
        // SAFETY: it is not used again, and its work has ended.
        if let Err(error) = unsafe { self.npu.libraries.hccl.HcclCommDestroy(self.handle.lock().comm) } {
            tracing::warn!("releasing HCCL's communicator: {error}");
        }
    }
}
