//! What every rendezvous is given.

use std::time::Duration;

use coc_core::Result;

/// What a rank brings to a meeting.
#[derive(Clone, Debug)]
pub struct JoinParams {
    /// The same on all ranks.
    pub name: String,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How long any wait may last.
    pub timeout: Duration,
}

/// Asked now and then during a rendezvous. It fails once the ranks that are awaited cannot come.
pub(crate) type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;
