//! What all ranks of a domain can do. Only that may decide a plan.

use std::env;

use coc_core::schedule::{BackendCaps, PeerSums};
use coc_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::api::Blas;
use crate::gpu::DeviceProps;

/// What a rank tells the others of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    concurrent_gemms: bool,
    /// Whether NCCL has been told to accept several ranks on one GPU.
    may_share: bool,
    uuid: [u8; 16],
}

impl PeerInfo {
    pub(crate) fn new(&DeviceProps { architecture, uuid, .. }: &DeviceProps, blas: &Blas) -> Self {
        // Before CUDA 13.2, a Blackwell algorithm can miscompute beside another kernel that uses tensor memory.
        let concurrent_gemms = architecture < 100 || blas.toolkit_version() >= 13020;
        let may_share =
            ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"].iter().any(|name| env::var_os(name).is_some());
        Self { concurrent_gemms, may_share, uuid }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CommonCapabilities {
    concurrent_gemms: bool,
}

impl CommonCapabilities {
    pub(crate) fn of(peers: &[PeerInfo]) -> Result<Self> {
        for (rank, peer) in peers.iter().enumerate().filter(|(_, peer)| !peer.may_share) {
            if let Some(other) = peers[..rank].iter().position(|other| other.uuid == peer.uuid) {
                return Err(Error::unavailable(format!(
                    "rank {other} and rank {rank} are on one GPU, and NCCL needs a GPU for each rank"
                )));
            }
        }
        Ok(Self { concurrent_gemms: peers.iter().all(|peer| peer.concurrent_gemms) })
    }

    pub(crate) fn caps(self) -> BackendCaps {
        BackendCaps {
            native_world: true,
            native_groups: true,
            native_uneven: true,
            window_bytes: None,
            always_exact: false,
            side_stream: self.concurrent_gemms,
            max_chunk_bytes: None,
            peer_sums: PeerSums::None,
        }
    }
}
