//! The control channel between the ranks of a domain.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, ErrorKind, Op, Result, SharedStages, Signature, Transport};

/// Carries set-up data, call signatures and news of failure.
///
/// The collective methods are called by one thread at a time, in the same order on all ranks. Each
/// gives up after the timeout, and a failure of one closes the link. The methods from `is_confirmed`
/// on may be called from any thread at any time, and do not block, except the last.
///
/// Dropping the link leaves the domain. That is a failure only for ranks that make a further call.
pub trait Link: Send + Sync {
    /// This rank.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// How long any wait may see no progress.
    fn timeout(&self) -> Duration;

    /// Changes that for this rank's later waits.
    fn set_timeout(&self, _timeout: Duration) -> Result<()> {
        Err(Error::unsupported("the timeout of a domain that spans hosts cannot be changed"))
    }

    /// Whether all ranks share this host and its network namespace.
    fn on_one_host(&self) -> bool;

    /// Collective: every rank's bytes, in rank order. Lengths may differ.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Collective: fills `all` with every rank's signature.
    fn share_signature(&self, own: Signature, all: &mut [Signature]) -> Result<()>;

    /// Collective: a link among `members`, which holds this rank, in their order. Every rank of
    /// this link is a member of exactly one new link.
    fn split(&self, members: &[usize]) -> Result<Arc<dyn Link>>;

    /// How tensors in host memory can reach the peers, if they can.
    fn transport(self: Arc<Self>) -> Option<Box<dyn Transport>>;

    /// The memory that the ranks share, if they are on one host.
    fn stages(self: Arc<Self>) -> Option<Arc<dyn SharedStages>> {
        None
    }

    /// Notes that this rank starts its next collective call, so that late ranks can be named. It
    /// neither waits nor allocates.
    fn enter(&self, op: Op);

    /// Whether `post_signature` reaches the peers. If not, calls can only be compared by `share_signature`.
    fn carries_posts(&self) -> bool {
        true
    }

    /// Collective: has this rank's call compared with the peers', without waiting for them. A difference
    /// closes the link, now or when it comes to light. On one host, two ranks whose calls differ never both
    /// get `Ok`.
    fn post_signature(&self, own: Signature) -> Result<()>;

    /// Whether every peer is known to have posted all of this rank's calls, with no difference.
    fn is_confirmed(&self) -> bool;

    /// Asks the peers for their news, where news takes time to travel. Returns a number for `is_answered`.
    fn ask(&self) -> u64 {
        0
    }

    /// Whether the link knows all that the peers had posted, and any closure, when `question` was asked.
    /// Answers are read by `failure`.
    fn is_answered(&self, _question: u64) -> bool {
        true
    }

    /// Tells the peers that this rank's device has ended work which they are waiting for.
    fn note_progress(&self);

    /// A number that changes when a peer calls `note_progress`.
    fn peers_progress(&self) -> u64;

    /// Why the domain is closed, if that is already known. It costs a memory read.
    fn known_failure(&self) -> Option<Error>;

    /// The same after looking for dead peers, and for peers that left before this rank's last call.
    fn failure(&self) -> Option<Error>;

    /// The timeout error for this rank's last call, naming the ranks that have not entered it.
    fn overdue(&self) -> Error;

    /// Closes the domain on all ranks. The first cause is kept.
    fn close(&self, cause: &Error);

    /// Closes the domain, and returns the cause that came first.
    fn fail(&self, cause: Error) -> Error {
        self.close(&cause);
        self.known_failure().unwrap_or(cause)
    }

    /// Tells the peers, ahead of the drop, that this rank makes no more calls and answers no more questions.
    fn leave(&self) {}

    /// Tells the peers that this rank has unmapped their device memory, and waits up to `limit` for `ranks` to say
    /// the same. Returns whether they did. It works on a closed domain too, and only on one host.
    fn unmap_together(&self, ranks: &[usize], _limit: Duration) -> bool {
        ranks.is_empty()
    }
}

/// The wire format of every message between ranks.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("derived types of known length always serialise")
}

/// `None` unless `bytes` are exactly one encoded `T`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}

/// Collective: every rank's value, in rank order. A rank that sent something else closes the link.
pub fn all_gather<T: Serialize + DeserializeOwned>(link: &dyn Link, own: &T) -> Result<Vec<T>> {
    let other_step =
        |rank| Error::new(ErrorKind::Mismatch, format!("rank {rank} is not making a call on this domain"));
    let all = link.all_gather(&encode(own))?;
    let values = all.iter().enumerate().map(|(rank, bytes)| decode(bytes).ok_or_else(|| other_step(rank)));
    values.collect::<Result<_>>().inspect_err(|error| link.close(error))
}

/// Collective: every rank's value, or an error on all ranks if any has one. A rank that failed gets its own
/// error, and the others get the first one, with its kind and rank. That leaves the link open.
pub fn agree<T: Serialize + DeserializeOwned>(link: &dyn Link, own: Result<T>) -> Result<Vec<T>> {
    let all = all_gather(link, &own)?;
    own?;
    let name = |rank, error: Error| error.context(format_args!("on rank {rank}")).with_rank_at_fault(rank);
    all.into_iter().enumerate().map(|(rank, value)| value.map_err(|error| name(rank, error))).collect()
}

/// "rank 1" or "rank 1, rank 3", so that a search for one rank finds it.
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const MAX_NAMED: usize = 16;
    let mut ranks = ranks.into_iter();
    let named: Vec<_> = ranks.by_ref().take(MAX_NAMED).map(|rank| format!("rank {rank}")).collect();
    match ranks.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
