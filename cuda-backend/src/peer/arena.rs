//! Each rank's arena, mapped on all its peers, and the order in which they let go of it.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{process, ptr};

use coc_core::device::Runtime;
use coc_core::{Error, Link, Result, agree};
use cudarc::driver::sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
use cudarc::driver::sys::{CUdeviceptr, CUipcMemHandle};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::api::call;
use crate::gpu::Gpu;
use crate::kernels::peer::INBOX_BYTES;

/// The driver packs allocations into blocks of this size, and a handle exports whole blocks. An arena fills its own.
const BLOCK_BYTES: usize = 2 << 20;
/// How long a rank that leaves waits for other processes to unmap its arena, before it leaks it.
const UNMAP_LIMIT: Duration = Duration::from_secs(1);

/// The arenas of this process. The driver refuses to open a handle in the process that made it.
static LOCAL_ARENAS: Mutex<Vec<(u64, Weak<Arena>)>> = Mutex::new(Vec::new());

/// Ranks of one process each hold it, so the last of them frees it.
struct Arena {
    gpu: Arc<Gpu>,
    address: usize,
    /// Whether another process may have it mapped.
    is_lent: AtomicBool,
}

/// What a rank tells the others of its arena.
#[derive(Serialize, Deserialize)]
struct Offer {
    key: u64,
    /// An error matters only if some rank is in another process.
    handle: Result<Vec<u8>>,
}

/// All ranks' arenas, as this rank reaches them. It must be dropped only when its own work has ended.
pub(super) struct Arenas {
    /// By rank.
    pub(super) addresses: Vec<usize>,
    /// Whether some ranks are threads in one CUDA context.
    pub(super) has_shared_context: bool,
    own: Arc<Arena>,
    local: Vec<Arc<Arena>>,
    imported: Vec<CUdeviceptr>,
    other_processes: Vec<usize>,
    link: Weak<dyn Link>,
}

pub(super) fn arena_bytes(ranks: usize) -> usize {
    (ranks * INBOX_BYTES).next_multiple_of(BLOCK_BYTES)
}

impl Arena {
    fn offer(gpu: &Arc<Gpu>, ranks: usize) -> Result<(Arc<Self>, Offer)> {
        let address = gpu.allocate(arena_bytes(ranks))?.addr();
        let arena = Arc::new(Self { gpu: gpu.clone(), address, is_lent: false.into() });
        // A forked child has its parent's random state.
        let key = RandomState::new().hash_one((process::id(), Instant::now(), address));
        let mut handle = CUipcMemHandle { reserved: [0; _] };
        // SAFETY: the address is the start of an allocation, and the call writes one handle.
        let made = unsafe { call!(gpu.driver, cuIpcGetMemHandle(&mut handle, address as CUdeviceptr)) };
        let handle = made.map(|()| handle.reserved.map(|byte| byte.to_ne_bytes()[0]).into());
        let mut local = LOCAL_ARENAS.lock();
        local.retain(|(_, arena)| arena.strong_count() > 0);
        local.push((key, Arc::downgrade(&arena)));
        Ok((arena, Offer { key, handle }))
    }

    fn in_this_process(offer: &Offer) -> Option<Arc<Self>> {
        LOCAL_ARENAS.lock().iter().find(|(key, _)| *key == offer.key)?.1.upgrade()
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if *self.is_lent.get_mut() {
            return tracing::debug!(
                "leaking an arena on {} that a peer may still have mapped",
                self.gpu.device()
            );
        }
        // SAFETY: every rank that used it has let go of it, after its work had ended.
        let _ = self.gpu.with_current(|| unsafe { self.gpu.free(ptr::without_provenance_mut(self.address)) });
    }
}

impl Arenas {
    /// Collective. An error that leaves the link open is every rank's.
    pub(super) fn map(gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Self> {
        let made = Arena::offer(gpu, link.size());
        let offer = made.as_ref().map(|(_, offer)| offer).map_err(Error::clone);
        let offers = agree(&**link, offer.map(|it| Offer { key: it.key, handle: it.handle.clone() }));
        let (own, _) = made?;
        // If the link has failed, some peer may have got the handle all the same.
        own.is_lent.store(offers.is_ok() || link.known_failure().is_some(), Ordering::Relaxed);
        let offers = offers?;
        let found = Vec::from_iter(offers.iter().map(Arena::in_this_process));
        let mut arenas = Self {
            addresses: Vec::new(),
            has_shared_context: false,
            own,
            local: found.iter().flatten().cloned().collect(),
            imported: Vec::new(),
            other_processes: (0..link.size()).filter(|&rank| found[rank].is_none()).collect(),
            link: Arc::downgrade(link),
        };
        let addresses = offers.into_iter().zip(found).enumerate().map(|(rank, (offer, local))| {
            let address = match local {
                Some(arena) => gpu.enable_access_to(&arena.gpu).map(|()| arena.address),
                None => offer.handle.and_then(|handle| arenas.import(&handle)),
            };
            address.map_err(|error| error.context(format_args!("mapping the arena of rank {rank}")))
        });
        let mapped = addresses.collect::<Result<_>>().map(|addresses| arenas.addresses = addresses);
        let in_this_context = arenas.local.iter().filter(|arena| arena.gpu.context_id() == gpu.context_id());
        let shares = mapped.map(|()| in_this_context.count() > 1);
        arenas.has_shared_context = agree(&**link, shares)?.contains(&true);
        Ok(arenas)
    }

    fn import(&mut self, bytes: &[u8]) -> Result<usize> {
        let (mut handle, mut address) = (CUipcMemHandle { reserved: [0; _] }, 0);
        handle.reserved.iter_mut().zip(bytes).for_each(|(to, &from)| *to = from as _);
        let flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: it writes one address, and the owner keeps the memory until this rank has unmapped it.
        unsafe { call!(self.own.gpu.driver, cuIpcOpenMemHandle_v2(&mut address, handle, flags))? };
        self.imported.push(address);
        Ok(address as usize)
    }
}

impl Drop for Arenas {
    fn drop(&mut self) {
        let gpu = &self.own.gpu;
        // SAFETY: each was opened once, and this rank's work has ended.
        let close = |&address| unsafe { call!(gpu.driver, cuIpcCloseMemHandle(address)) };
        let closed = gpu.with_current(|| self.imported.iter().try_for_each(close));
        let link = self.link.upgrade().filter(|_| closed.is_ok());
        if link.is_some_and(|link| link.unmap_together(&self.other_processes, UNMAP_LIMIT)) {
            self.own.is_lent.store(false, Ordering::Relaxed);
        }
    }
}
