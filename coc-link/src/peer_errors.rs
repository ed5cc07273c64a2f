//! The errors that say which rank did what, worded alike on every link.

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use coc_core::wait::Backoff;
use coc_core::{Error, ErrorKind, Link, Op, Result, name_ranks};

use crate::params::CancelCheck;

/// The last collective call that a rank entered. Only that rank writes it, and all zeros is the set-up.
#[derive(Default)]
#[repr(C)]
pub struct LastCall {
    number: AtomicU64,
    op: AtomicU32,
}

impl LastCall {
    pub fn enter(&self, op: Op) {
        self.op.store(op as u32, Ordering::Relaxed);
        self.number.store(self.number() + 1, Ordering::Relaxed);
    }

    /// The calls entered so far.
    pub fn number(&self) -> u64 {
        self.number.load(Ordering::Relaxed)
    }
}

impl fmt::Display for LastCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.number(), Op::ALL.get(self.op.load(Ordering::Relaxed) as usize)) {
            (number @ 1.., Some(op)) => write!(f, "call {number} ({op})"),
            _ => f.write_str("the set-up"),
        }
    }
}

pub fn left(rank: usize, call: &LastCall) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} left the domain without making {call}"))
        .with_rank_at_fault(rank)
}

pub fn died(rank: usize) -> Error {
    let message = format!("rank {rank} died: its process ended without leaving the domain");
    Error::new(ErrorKind::PeerFailed, message).with_rank_at_fault(rank)
}

pub fn malformed(rank: usize) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} sent a malformed message"))
        .with_rank_at_fault(rank)
}

/// Names the `absent` ranks, which have not entered `call`, or else the `late` ones, which have.
pub fn timeout(link: &dyn Link, call: &LastCall, absent: Vec<usize>, late: Vec<usize>) -> Error {
    let (own, timeout) = (link.rank(), link.timeout());
    let (ranks, verb) = if absent.is_empty() { (late, "finish") } else { (absent, "enter") };
    let Some(&first) = ranks.first() else {
        let message = format!(
            "timed out: all ranks entered {call}, but rank {own}'s work did not end within {timeout:?}"
        );
        return Error::new(ErrorKind::Timeout, message);
    };
    let message = format!("timed out: {} did not {verb} {call} within {timeout:?}", name_ranks(ranks));
    Error::new(ErrorKind::Timeout, message).with_rank_at_fault(first)
}

#[cfg(target_os = "linux")]
pub fn died_in_set_up(rank: usize) -> Error {
    Error::setup(format!("rank {rank} died during the set-up")).with_rank_at_fault(rank)
}

#[cfg(not(target_os = "linux"))]
pub fn processes_need_linux() -> Error {
    Error::unsupported("ranks can be processes only on Linux; use a domain of threads")
}

/// An error of `kind` with `message`, and with the rank at fault of `original`.
pub fn reworded(original: &Error, kind: ErrorKind, message: &str) -> Error {
    original.rank_at_fault().into_iter().fold(Error::new(kind, message), Error::with_rank_at_fault)
}

/// Runs a rendezvous among ranks of `parent`, whose failure ends it. The parent's error is preferred, since it
/// names a dead rank by the numbers that the caller knows.
pub fn within<T>(parent: &dyn Link, rendezvous: impl FnOnce(CancelCheck) -> Result<T>) -> Result<T> {
    // A dying process closes its socket a moment before it drops the lock that the parent watches.
    const LAG: Duration = Duration::from_millis(20);
    let check = || parent.failure().map_or(Ok(()), Err);
    rendezvous(&check).or_else(|error| {
        Backoff::every(LAG).poll_for(LAG, |_| check().map(|()| false))?;
        Err(error)
    })
}
