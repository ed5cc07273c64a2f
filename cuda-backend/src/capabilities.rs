//! What all ranks of a domain can do. Only that may decide a plan.

use std::env;

use coc_core::schedule::{BackendCaps, Rates};
use coc_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::api::Blas;
use crate::gpu::DeviceProps;

/// What a rank tells the others of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    architecture: u32,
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
        Self { architecture, concurrent_gemms, may_share, uuid }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CommonCapabilities {
    /// That of the oldest GPU.
    architecture: u32,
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
        Ok(Self {
            architecture: peers.iter().map(|peer| peer.architecture).min().unwrap_or(0),
            concurrent_gemms: peers.iter().all(|peer| peer.concurrent_gemms),
        })
    }

    /// The speeds are rough nominal ones for each generation. They only decide whether to chunk.
    pub(crate) fn caps(self, on_one_host: bool) -> BackendCaps {
        let (half_flops_per_second, single_flops_per_second, within_host) = match self.architecture {
            80 => (250e12, 18e12, 230e9),
            90 => (800e12, 50e12, 370e9),
            100..110 => (1500e12, 60e12, 700e9),
            // The cards with no NVLink.
            _ => (150e12, 40e12, 22e9),
        };
        let bytes_per_second = if on_one_host { within_host } else { f64::min(within_host, 45e9) };
        BackendCaps {
            native_world: true,
            native_groups: true,
            always_exact: false,
            side_stream: self.concurrent_gemms,
            overlap: Some(Rates { half_flops_per_second, single_flops_per_second, bytes_per_second }),
            max_chunk_bytes: None,
        }
    }
}
