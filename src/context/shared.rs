//! What all handles on one context share: the backend, the link, the plans, and the lock on them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use coc_core::device::Reported;
use coc_core::{
    BorrowedWorkspace, Deadline, Link, Owner, Plan, PlanConfig, Problem, RankInfo, Signature, Strategy,
};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};

use super::first_use::Reservations;
use crate::flops::FlopCounter;
use crate::mock::rank::MockRank;
use crate::tuning::Tuned;
use crate::{Activation, Backend, DType, Device, Error, ErrorKind, Reduction, Result};

/// How often a thread that waits for the lock looks at what its holder is doing.
const LOCK_POLL: Duration = Duration::from_millis(10);

/// Fields drop in order: plans, then the backend, and then the link.
pub(super) struct Shared {
    state: Mutex<State>,
    pub layers: LayerState,
    /// Present if calls reserve by themselves.
    pub reservations: Option<Reservations>,
    pub backend: Box<dyn coc_core::Backend>,
    pub link: Arc<dyn Link>,
    pub place: RankInfo,
    pub mode: Mode,
    pub accounts: Accounts,
    /// The thread that holds `state`, so that a call from within a call fails instead of hanging.
    holder: AtomicUsize,
    /// Whether that thread is running the caller's kernel, which no deadline bounds.
    pub in_kernel: AtomicBool,
    /// The owner of the views that the caller's kernel gets.
    pub borrowed_workspace: Owner,
    pub mock: Option<MockRank>,
}

/// What was settled when the ranks joined.
#[derive(Clone)]
pub(crate) struct Mode {
    pub kind: Backend,
    pub threads: usize,
    pub reduction: Reduction,
    pub checked: bool,
    pub unfused: bool,
    pub reserves_on_first_use: bool,
    pub exit_on_lost_work: bool,
    pub passed_over: Vec<(Backend, String)>,
    pub numa_binding: Option<String>,
    pub tuned: Tuned,
}

/// What a context counts. The domains that layers split from it count in its accounts.
#[derive(Default)]
pub(super) struct Accounts {
    pub flops: Arc<FlopCounter>,
    pub reported: Arc<Reported>,
}

/// How a handle's calls come by their plans.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Planning {
    /// The tuned plan, or else the proven one, or else the backend's default.
    Best,
    Unfused,
    /// One that is on trial; `None` is the backend's default. Such calls are neither counted nor recorded.
    Trial(Option<PlanConfig>),
}

impl Planning {
    /// The plan of every call, unless that is the best or the default one.
    pub fn forced(self) -> Option<PlanConfig> {
        match self {
            Self::Best => None,
            Self::Unfused => Some(Strategy::Unfused.into()),
            Self::Trial(config) => config,
        }
    }
}

pub(super) type PlanCache = FxHashMap<(Problem, Planning), (Signature, Box<dyn Plan>)>;

/// What a call has to itself.
pub(super) struct State {
    pub plans: PlanCache,
    /// Room for every rank's.
    pub signatures: Vec<Signature>,
}

/// What the layers keep between calls.
#[derive(Default)]
pub(super) struct LayerState {
    /// Blocks that no call is using, with their sizes. Nested calls take one each.
    pub spares: Mutex<Vec<(Owner, usize)>>,
    pub supported: Mutex<FxHashSet<(DType, Activation)>>,
    /// The domains that meshes have split from this one.
    pub parts: Mutex<Vec<Weak<Shared>>>,
}

/// The right to make a call. A panic while it is held closes the domain.
pub(super) struct CallGuard<'a> {
    shared: &'a Shared,
    pub state: MutexGuard<'a, State>,
    was_panicking: bool,
}

impl Shared {
    pub fn new(
        link: Arc<dyn Link>,
        backend: Box<dyn coc_core::Backend>,
        mode: Mode,
        mock: Option<MockRank>,
        accounts: Accounts,
    ) -> Self {
        if mode.exit_on_lost_work {
            backend.exit_on_lost_work(accounts.reported.clone());
        }
        let (rank, size) = (link.rank(), link.size());
        Self {
            state: Mutex::new(State {
                plans: PlanCache::default(),
                signatures: vec![Signature::default(); size],
            }),
            layers: LayerState::default(),
            reservations: (mode.reserves_on_first_use && backend.device() != Device::Cpu)
                .then(Reservations::default),
            place: RankInfo { rank, size, device: backend.device(), reduction: mode.reduction },
            backend,
            link,
            mode,
            accounts,
            holder: 0.into(),
            in_kernel: false.into(),
            borrowed_workspace: Arc::new(BorrowedWorkspace),
            mock,
        }
    }

    pub fn lock(&self) -> Result<CallGuard<'_>> {
        let thread = this_thread();
        if self.holder.load(Ordering::Relaxed) == thread {
            return Err(Error::invalid(
                "a kernel cannot call the context that is calling it; use its `Queue`",
            ));
        }
        let state = self.state.try_lock().map_or_else(|| self.wait_for_state(), Ok)?;
        self.holder.store(thread, Ordering::Relaxed);
        Ok(CallGuard { shared: self, state, was_panicking: std::thread::panicking() })
    }

    /// Another thread's call ends by itself, unless it runs a kernel that is waiting for this thread.
    #[cold]
    fn wait_for_state(&self) -> Result<MutexGuard<'_, State>> {
        let mut deadline = Deadline::new(self.link.timeout());
        loop {
            if let Some(state) = self.state.try_lock_for(LOCK_POLL) {
                return Ok(state);
            } else if !self.in_kernel.load(Ordering::Relaxed) {
                deadline = Deadline::new(self.link.timeout());
            } else if deadline.has_passed(0) {
                let message = "another thread's kernel has held the context for longer than the timeout; \
                               a kernel must not wait for a thread that calls its context";
                return Err(
                    self.fail(Error::new(ErrorKind::Timeout, message).with_rank_at_fault(self.place.rank))
                );
            }
        }
    }

    pub fn check_open(&self) -> Result<()> {
        self.link.known_failure().map_or(Ok(()), |cause| Err(cause.context("the domain is closed")))
    }

    /// Closes the domain, since peers may be waiting for this rank.
    pub fn fail(&self, cause: Error) -> Error {
        self.link.close(&cause);
        self.backend.abort();
        cause
    }

    /// Closes a domain whose device is healthy so far.
    pub fn give_up(&self, cause: Error) -> Error {
        if self.place.device != Device::Cpu && self.link.on_one_host() {
            // Asking makes the backend note the work that has ended, which would otherwise count as lost.
            let _ = self.backend.status();
        }
        self.fail(cause)
    }

    /// A program that panics does not take its outputs for good, so the process need not end as well.
    fn fail_by_panic(&self) {
        self.accounts.reported.set();
        self.fail(Error::panicked(self.place.rank));
    }

    /// Waits for the queued work.
    pub fn drain(&self) -> Result<()> {
        self.check_open()?;
        self.backend.synchronize().map_err(|error| self.fail(error))
    }
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.shared.holder.store(0, Ordering::Relaxed);
        self.shared.in_kernel.store(false, Ordering::Relaxed);
        if !self.was_panicking && std::thread::panicking() {
            self.shared.fail_by_panic();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail_by_panic();
        }
        // Peers need this rank's share of the queued collectives. Lost work is the backend's to report.
        let _ = self.drain();
        // Releasing the device can be slow, and this rank answers no peer meanwhile.
        self.link.leave();
    }
}
