//! What every rendezvous is given.

use std::time::Duration;

use coc_core::{Error, Link, Result};

/// What a rank knows before it has found the others.
#[derive(Clone, Debug)]
pub struct JoinParams {
    /// The job's id, which keeps domains of one name apart. It is empty if the ranks have none.
    pub job: String,
    /// The domain's name within the job.
    pub name: String,
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How long any wait may last.
    pub timeout: Duration,
}

/// Asked now and then during a rendezvous. It fails once the ranks that are awaited cannot come.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

impl JoinParams {
    /// For a domain of `members`, which are ranks of `parent` and have agreed on a random `token`.
    pub(crate) fn within(parent: &dyn Link, members: &[usize], token: &str) -> Result<Self> {
        let rank = members.iter().position(|&member| member == parent.rank());
        let rank = rank.ok_or_else(|| Error::invalid("a rank must be a member of its part of a split"))?;
        Ok(Self {
            job: token.to_owned(),
            name: String::new(),
            rank,
            size: members.len(),
            timeout: parent.timeout(),
        })
    }
}
