//! What a carrier of control messages must do.

use std::sync::Arc;

use coc_core::{Error, ErrorKind, Result, TensorPath};

use super::link::RemoteLink;
use super::reports::Report;
use crate::params::{CancelCheck, JoinParams};

/// What one rank tells all others.
#[derive(Clone, Debug)]
pub enum ControlMessage {
    /// Its bytes for the next all-gather. These arrive in order.
    Round(Vec<u8>),
    /// How far it has come. One that a later report has replaced need not arrive.
    Report(Report),
    /// It has left in good order, after this many calls and rounds.
    Left { calls: u64, rounds: u64 },
    /// It has closed the domain.
    Closed(Error),
}

/// No method but `split` waits for a peer.
pub trait Channel: Send + Sized + 'static {
    /// Whether it carries only rounds, and those only among all the ranks that it started with.
    const ONLY_ROUNDS: bool = false;

    /// Sends `letter` to all other ranks.
    fn send(&mut self, letter: ControlMessage) -> Result<()>;

    /// The next letter that has arrived, with its sender.
    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>>;

    /// The ranks whose letters get no further unless this rank keeps calling.
    fn undelivered(&mut self) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    /// Sees each link that goes into use, for a carrier whose peers cannot tell that a process has exited.
    fn adopt(_link: &Arc<RemoteLink<Self>>) {}

    /// How tensors can reach the peers of `link`, if they can.
    fn tensor_path(_link: Arc<RemoteLink<Self>>) -> Option<TensorPath> {
        None
    }

    /// What the other members of a split need to reach this rank.
    fn new_address(&self) -> Result<u32> {
        Ok(0)
    }

    /// Prepares a channel among `members`, which are ranks of this one with their new addresses.
    /// The result is called with no lock held, and may wait for them until the ticket's timeout.
    fn split(
        &self,
        members: &[(usize, u32)],
        ticket: JoinParams,
    ) -> impl FnOnce(CancelCheck) -> Result<Self> + use<Self>;
}

impl ControlMessage {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Round(bytes) => [&[0][..], bytes].concat(),
            Self::Report(report) => [&[1][..], &report.encode()].concat(),
            Self::Left { calls, rounds } => [&[2][..], &calls.to_le_bytes(), &rounds.to_le_bytes()].concat(),
            Self::Closed(cause) => {
                let at_fault = cause.rank_at_fault().map_or(0, |rank| rank as u32 + 1);
                [&[3, cause.kind() as u8][..], &at_fault.to_le_bytes(), cause.to_string().as_bytes()].concat()
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let number = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_le_bytes);
        Some(match bytes {
            [0, bytes @ ..] => Self::Round(bytes.to_vec()),
            [1, report @ ..] => Self::Report(Report::decode(report)?),
            [2, rest @ ..] => {
                let (calls, rounds) = rest.split_at_checked(8)?;
                Self::Left { calls: number(calls)?, rounds: number(rounds)? }
            }
            [3, kind, rest @ ..] => {
                let (at_fault, message) = rest.split_first_chunk()?;
                let cause =
                    Error::new(*ErrorKind::ALL.get(*kind as usize)?, String::from_utf8_lossy(message));
                Self::Closed(match u32::from_le_bytes(*at_fault).checked_sub(1) {
                    Some(rank) => cause.with_rank_at_fault(rank as usize),
                    None => cause,
                })
            }
            _ => return None,
        })
    }

    /// As `decode`, for what came from `rank`.
    pub fn from_rank(rank: usize, bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).ok_or_else(|| {
            Error::new(ErrorKind::PeerFailed, format!("rank {rank} sent a malformed message"))
                .with_rank_at_fault(rank)
        })
    }
}
