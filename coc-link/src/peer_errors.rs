//! The errors that say which rank did what, worded alike on every link.

use std::time::Duration;
use std::{fmt, thread};

use coc_core::{Error, ErrorKind, Link, Op, name_ranks};

/// The collective call that a rank last entered.
#[derive(Clone, Copy)]
pub struct CallName {
    /// From 1; 0 during the set-up.
    pub number: u64,
    pub op: u32,
}

impl fmt::Display for CallName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.number, Op::ALL.get(self.op as usize)) {
            (number @ 1.., Some(op)) => write!(f, "call {number} ({op})"),
            _ => f.write_str("the set-up"),
        }
    }
}

pub fn left(rank: usize, call: CallName) -> Error {
    Error::new(ErrorKind::PeerFailed, format!("rank {rank} left the domain without making {call}"))
        .with_rank_at_fault(rank)
}

pub fn died(rank: usize) -> Error {
    let message = format!("rank {rank} died: its process ended without leaving the domain");
    Error::new(ErrorKind::PeerFailed, message).with_rank_at_fault(rank)
}

/// Names the `absent` ranks, which have not entered `call`, or else the `late` ones, which have.
pub fn timeout(own: usize, call: CallName, timeout: Duration, absent: Vec<usize>, late: Vec<usize>) -> Error {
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

/// Why rank 0, whose domain has `own_size` ranks, cannot seat one that makes these claims.
#[cfg(target_os = "linux")]
pub fn clash(rank: usize, size: usize, version: &str, own_size: usize, is_taken: bool) -> Option<Error> {
    use crate::identity::VERSION;
    let message = if version != VERSION {
        format!("rank {rank} runs coc-ops {version}, but rank 0 runs {VERSION}")
    } else if size != own_size {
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
    Some(Error::setup(message).with_rank_at_fault(rank))
}

#[cfg(target_os = "linux")]
pub fn died_in_set_up(rank: usize) -> Error {
    Error::setup(format!("rank {rank} died during the set-up")).with_rank_at_fault(rank)
}

/// The cause of a failed meeting among ranks of `parent`, which names a dead one by its own numbers.
pub fn within(parent: &dyn Link, error: Error) -> Error {
    // A dying process closes its socket a moment before it drops its lock.
    let look_again = || {
        thread::sleep(Duration::from_millis(20));
        parent.failure()
    };
    parent.failure().or_else(look_again).unwrap_or(error)
}
