//! The control messages between hosts.

use coc_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::reports::Report;

/// What one rank tells all others. `Round` must stay first, since it carries the ranks' releases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    /// Its bytes for the next all-gather. These arrive in order.
    Round(#[serde(with = "serde_bytes")] Vec<u8>),
    /// How far it has come. One that a later report has replaced need not arrive.
    Report(Report),
    /// It has left in good order, after this many calls and rounds.
    Left { calls: u64, rounds: u64 },
    /// It has closed the domain.
    Closed(Error),
}

impl ControlMessage {
    /// Decodes what came from `rank`.
    pub fn from_rank(rank: usize, bytes: &[u8]) -> Result<Self> {
        coc_core::decode(bytes).ok_or_else(|| crate::peer_errors::malformed(rank))
    }
}
