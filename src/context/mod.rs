//! A rank's handle on its domain and device.
//!
//! | File | Job |
//! |---|---|
//! | `ops` | the operations |
//! | `custom` | the operations that call the engine's own kernel |
//! | `memory` | tensors and copies |
//! | `prepare` | weights in the backend's layout |
//! | `reserve` | preparing for calls |
//! | `first_use` | reserving in a call, for front doors that have no set-up call |
//! | `prove`, `tune` | choosing plans by timing them: quickly in a reservation, or thoroughly |
//! | `trial` | checking and timing plans, for both |
//! | `explain` | which plan a call takes, and the memory that is held |
//! | `layer_support` | scratch memory and other needs of the layers |
//! | `dispatch` | the path that every call takes: check, plan, compare, enqueue |
//! | `sync` | keeping the ranks' calls in step |
//! | `shared` | what all handles share, and the lock on it |

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod counts;
mod custom;
mod dispatch;
mod explain;
mod first_use;
mod layer_support;
mod memory;
mod ops;
mod prepare;
mod prove;
mod reserve;
mod shared;
mod sync;
mod trial;
mod tune;

use std::fmt;
use std::sync::Arc;

use coc_core::{Link, Signature, Strategy, all_gather};

use crate::flops::FlopCounter;
use crate::mock::rank::{Call, MockRank};
use crate::{Backend, Device, Error, ErrorKind, Flops, Op, Reduction, Result, Stream};
pub use counts::WithCounts;
pub use custom::Queue;
pub use explain::Explanation;
use first_use::Reservations;
pub(crate) use layer_support::{Extents, Pieces};
pub(crate) use shared::Mode;
use shared::{Accounts, Planning, Shared};

/// One rank's handle on a domain, and on the device that it computes on.
///
/// All ranks must make the same collective calls in the same order. Calls take `&self` and run one
/// at a time; clones share everything. The rank leaves the domain when the last clone is dropped.
///
/// On the CPU a call has ended when it returns. On a device `Ok` means that it is queued, and its
/// outputs count once [`synchronize`](Self::synchronize) or [`status`](Self::status) succeeds.
///
/// No wait is endless. A dead or late peer is an error on every rank, and the domain is then closed:
/// further calls fail at once. If that loses work on a device, and no call returns the error within 10 s,
/// [the process ends](crate::ContextBuilder::exit_on_lost_work).
#[derive(Clone)]
pub struct Context {
    shared: Arc<Shared>,
    stream: Option<Stream>,
    planning: Planning,
    /// The rank that errors name. It is another than `rank()` where one rank of a domain works alone.
    display_rank: usize,
}

impl Context {
    pub(crate) fn new(
        link: Arc<dyn Link>,
        backend: Box<dyn coc_core::Backend>,
        mode: Mode,
        mock: Option<MockRank>,
        flops: Arc<FlopCounter>,
    ) -> Self {
        let shared =
            Arc::new(Shared::new(link, backend, mode, mock, Accounts { flops, ..Accounts::default() }));
        let planning = if shared.mode.unfused { Planning::Unfused } else { Planning::Best };
        Self { stream: None, planning, display_rank: shared.place.rank, shared }
    }

    pub(crate) fn with_display_rank(self, display_rank: usize) -> Self {
        Self { display_rank, ..self }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.shared.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared.place.size
    }

    /// The backend that the ranks agreed on; never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        self.shared.mode.kind
    }

    /// The backends that [`Backend::Auto`] passed over, each with the reason.
    pub fn passed_over(&self) -> &[(Backend, String)] {
        &self.shared.mode.passed_over
    }

    /// Where [`bind_to_numa`](crate::ContextBuilder::bind_to_numa) put this rank, or why it did not, as a line for
    /// a log. It is `None` unless a CPU rank asked for that on a host with several nodes.
    pub fn numa_binding(&self) -> Option<&str> {
        self.shared.mode.numa_binding.as_deref()
    }

    /// Where operands must live.
    pub fn device(&self) -> Device {
        self.shared.place.device
    }

    /// This rank's [threads](crate::ContextBuilder::threads) on the CPU, the calling one included. They are idle between
    /// calls, so an engine's own kernels can use as many.
    pub fn threads(&self) -> usize {
        self.shared.mode.threads
    }

    /// How partials are added across ranks.
    pub fn reduction(&self) -> Reduction {
        self.shared.place.reduction
    }

    /// The FLOPs of this rank's successful calls since the last reset.
    pub fn flops(&self) -> Flops {
        self.shared.accounts.flops.read()
    }

    /// Sets the counter to zero, and returns what it held.
    pub fn reset_flops(&self) -> Flops {
        self.shared.accounts.flops.take()
    }

    /// A handle on this same context that queues its calls on the engine's `stream`. Making one
    /// allocates nothing. The CPU backend ignores the stream.
    ///
    /// When a call's stream differs from the last call's, it first waits, on the device, for that one.
    ///
    /// # Safety
    ///
    /// `stream` must belong to this context's device, and stay valid while the handle or a clone of it
    /// is used and until the work queued through them has ended. While it is being captured into a
    /// graph, the operands must outlive the graph's replays, and so must the context; all ranks must
    /// capture and replay alike, and no replay may run beside another call on this context.
    #[must_use]
    pub unsafe fn on_stream(&self, stream: Stream) -> Self {
        Self { stream: Some(stream), ..self.clone() }
    }

    /// A handle on this same context whose calls run one whole matmul and one whole collective in
    /// turn: the baseline that fusion is measured against. Its workspace grows with M.
    /// [`ContextBuilder::unfused`](crate::ContextBuilder::unfused) makes all handles so.
    #[must_use]
    pub fn unfused(&self) -> Self {
        Self { planning: Planning::Unfused, ..self.clone() }
    }

    /// For the conformance suite: a handle whose calls take the overlapped plan of `chunks` chunks, wherever
    /// they have the rows and the ranks for one. They count no FLOPs.
    #[doc(hidden)]
    pub fn overlapped(&self, chunks: usize) -> Self {
        Self { planning: Planning::Trial(Some(Strategy::overlapped(chunks).into())), ..self.clone() }
    }

    /// As `overlapped`, in the backend's window if it has one.
    #[doc(hidden)]
    pub fn windowed(&self, chunks: usize) -> Self {
        Self { planning: Planning::Trial(Some(Strategy::windowed(chunks).into())), ..self.clone() }
    }

    /// As `overlapped`, for the backend's own fused kernel.
    #[doc(hidden)]
    pub fn fused(&self) -> Self {
        Self { planning: Planning::Trial(Some(Strategy::Fused.into())), ..self.clone() }
    }

    /// Collective: the ranks that give the same `color` form a new domain, ordered by `key` and then
    /// by rank. Its context has this one's backend, device and stream, and a FLOP counter of its own.
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        self.split_with(color, key, Accounts::default())
    }

    fn split_with(&self, color: usize, key: usize, accounts: Accounts) -> Result<Self> {
        let Shared { link, backend, mode, mock, .. } = &*self.shared;
        self.host_collective(Call::Bare(Op::Split), Ok(Signature::of_op(Op::Split)), || {
            let fail = |error| self.shared.fail(error);
            let all = all_gather(&**link, &(color, key)).map_err(fail)?;
            let mut members: Vec<_> = (0..self.size()).filter(|&rank| all[rank].0 == color).collect();
            members.sort_by_key(|&rank| all[rank].1);
            // All ranks learn together that a split is unsupported, so that leaves the domain usable.
            let is_fatal = |error: &Error| error.kind() != ErrorKind::Unsupported;
            let link =
                link.split(&members).map_err(|error| if is_fatal(&error) { fail(error) } else { error })?;
            let backend = backend.split(link.clone()).inspect_err(|error| link.close(error)).map_err(fail)?;
            let shared = Arc::new(Shared::new(link, backend, mode.clone(), mock.clone(), accounts));
            Ok(Self { display_rank: shared.place.rank, shared, ..*self })
        })
    }

    /// Waits until all queued work has ended. Fails if the domain is closed, if the ranks' calls differed, or
    /// if nothing progresses for the timeout.
    pub fn synchronize(&self) -> Result<()> {
        let _guard = self.shared.lock()?;
        self.shared.drain().map_err(|error| self.with_op_and_rank("synchronize", error))
    }

    /// Waits for the queued work before the rank leaves. Fails if work was lost, and no call has said so.
    pub(crate) fn finish(&self) -> Result<()> {
        let _guard = self.shared.lock()?;
        // A domain that fails after this rank's work has ended well is no concern of this rank's.
        let _ = self.shared.drain();
        let is_reported = self.shared.accounts.reported.get();
        self.shared
            .backend
            .lost_work()
            .filter(|_| !is_reported)
            .map_or(Ok(()), |cause| Err(self.with_op_and_rank("close", cause)))
    }

    /// Waits for the queued work, and tells whether dropping the context would lose nothing: no failure that
    /// is yet to be reported, no memory that a captured graph uses, and nothing that its calls have reserved.
    pub(crate) fn is_disposable(&self) -> bool {
        self.shared.reservations.as_ref().is_none_or(Reservations::is_empty)
            && self
                .shared
                .lock()
                .is_ok_and(|_guard| self.shared.drain().is_ok() && !self.shared.backend.has_live_graphs())
    }

    /// Fails if the domain is closed, a peer has died or the device reports a fault. It waits for no
    /// work, and can be called from any thread, also while a call is running. With devices on several hosts,
    /// it waits for each peer's latest news.
    pub fn status(&self) -> Result<()> {
        let status = self.shared.check_open().and_then(|()| self.shared.backend.status());
        status.map_err(|error| self.with_op_and_rank("status", self.shared.fail(error)))
    }

    /// Closes the domain on all ranks, and frees whatever waits on it. It works from any thread, also
    /// while a call is running. The other ranks' errors quote `reason`.
    ///
    /// Work that is still queued on a device is lost, so call [`status`](Self::status) afterwards: see
    /// [`ContextBuilder::exit_on_lost_work`](crate::ContextBuilder::exit_on_lost_work).
    pub fn abort(&self, reason: &str) {
        self.shared.give_up(
            Error::new(ErrorKind::Aborted, format!("aborted: {reason}")).with_rank_at_fault(self.rank()),
        );
    }

    /// Names the call and the rank in an error that is about to be returned to the program.
    pub(crate) fn with_op_and_rank(&self, what: impl fmt::Display, error: Error) -> Error {
        self.note_returned(&error);
        error.context(format_args!("{what} on rank {}", self.display_rank))
    }

    /// Notes whether `error`, which the program is about to get, tells it that the domain is closed.
    pub(crate) fn note_returned(&self, error: &Error) {
        // A refusal says that nothing was written, and not that earlier work is gone.
        let is_refusal = matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported);
        if self.shared.link.known_failure().is_some_and(|cause| !is_refusal || cause.kind() == error.kind()) {
            self.shared.accounts.reported.set();
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context(rank {} of {} on {})", self.rank(), self.size(), self.device())
    }
}
