//! What a process tells rank 0 about itself.

use coc_core::Error;
use serde::{Deserialize, Serialize};

use crate::identity::VERSION;
use crate::params::JoinParams;

/// Its fields must never change, so that ranks of different releases can be told that they differ.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub rank: usize,
    pub size: usize,
    version: String,
}

impl Claim {
    pub fn new(params: &JoinParams) -> Self {
        Self { rank: params.rank, size: params.size, version: VERSION.to_owned() }
    }

    /// Why rank 0, whose domain has `own_size` ranks, cannot accept it.
    pub fn conflict(&self, own_size: usize, is_taken: bool) -> Option<Error> {
        let Self { rank, size, version } = self;
        let message = if version != VERSION {
            format!("rank {rank} runs coc-ops {version}, but rank 0 runs {VERSION}")
        } else if *size != own_size {
            format!(
                "the sizes differ: rank {rank} says that the domain has {size} ranks, but rank 0 says {own_size}"
            )
        } else if is_taken {
            format!(
                "two processes claim rank {rank}. If they belong to different jobs, give each job its own COC_JOB_ID"
            )
        } else {
            return None;
        };
        Some(Error::setup(message).with_rank_at_fault(*rank))
    }
}
