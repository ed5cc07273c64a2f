//! What all ranks of a domain can do. Only that may decide a plan.

use std::env;

use coc_core::schedule::{BackendCaps, PeerSums};
use serde::{Deserialize, Serialize};

use crate::api::Blas;
use crate::gpu::DeviceProps;
use crate::kernels::peer::MAX_BLOCKS;

/// The peer kernel is a candidate while all ranks' partials together have this many elements: 32 rows of 8192 on 8
/// ranks. It sends each peer twice the partial's bytes, while a ring sends that much in all.
const PEER_ELEMENTS: usize = 1 << 21;

/// What a rank tells the others of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    concurrent_gemms: bool,
    /// Whether NCCL has been told to accept several ranks on one GPU.
    may_share: bool,
    uuid: [u8; 16],
    multiprocessors: u32,
}

impl PeerInfo {
    pub(crate) fn new(
        &DeviceProps { architecture, uuid, multiprocessors, .. }: &DeviceProps,
        blas: &Blas,
    ) -> Self {
        // Before CUDA 13.2, a Blackwell algorithm can miscompute beside another kernel that uses tensor memory.
        let concurrent_gemms = architecture < 100 || blas.toolkit_version() >= 13020;
        let may_share =
            ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"].iter().any(|name| env::var_os(name).is_some());
        Self { concurrent_gemms, may_share, uuid, multiprocessors }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CommonCapabilities {
    concurrent_gemms: bool,
    /// Two ranks on one GPU, for which NCCL would refuse the domain.
    pub(crate) refused_by_nccl: Option<(usize, usize)>,
    /// The most blocks of the peer kernel, all of which must be able to run at once.
    pub(crate) peer_blocks: usize,
}

impl CommonCapabilities {
    pub(crate) fn of(peers: &[PeerInfo]) -> Self {
        let refused_by_nccl =
            peers.iter().enumerate().filter(|(_, peer)| !peer.may_share).find_map(|(rank, peer)| {
                Some((peers[..rank].iter().position(|other| other.uuid == peer.uuid)?, rank))
            });
        // Ranks that share a GPU leave half of it to the matmuls that their kernels may be waiting for.
        let blocks = |peer: &PeerInfo| match peers.iter().filter(|other| other.uuid == peer.uuid).count() {
            1 => peer.multiprocessors as usize,
            sharers => peer.multiprocessors as usize / (2 * sharers),
        };
        Self {
            concurrent_gemms: peers.iter().all(|peer| peer.concurrent_gemms),
            refused_by_nccl,
            peer_blocks: peers.iter().map(blocks).fold(MAX_BLOCKS, usize::min).max(1),
        }
    }

    pub(crate) fn caps(self, ranks: usize, has_arena: bool) -> BackendCaps {
        BackendCaps {
            native_world: true,
            native_groups: true,
            native_uneven: true,
            window_bytes: None,
            always_exact: false,
            side_stream: self.concurrent_gemms,
            max_chunk_bytes: None,
            peer_sums: match (has_arena, self.refused_by_nccl) {
                (false, _) => PeerSums::None,
                (true, None) => PeerSums::UpTo(PEER_ELEMENTS / ranks),
                (true, Some(_)) => PeerSums::Always,
            },
        }
    }
}
