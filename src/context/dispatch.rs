//! The path of a call: check the arguments, find the plan, take a turn with the peers, enqueue.

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{MutexGuard, TryLockError};
use std::time::Duration;

use coc_core::wait::poll_for;
use coc_core::{Call, Plan, PlanConfig, Problem, Signature, Strategy, UserKernel};
use rustc_hash::FxHashMap;

use super::turns::{Comparison, digest};
use super::{Context, Planning, Shared};
use crate::mock::rank::Fault;
use crate::{Device, Error, ErrorKind, Op, Result};

/// Enough for eight linears at every M up to 8192. A full cache starts again.
const MAX_PLANS: usize = 1 << 16;

/// What a call has to itself.
pub(super) struct State {
    plans: FxHashMap<(Problem, Planning), Box<dyn Plan>>,
    signatures: Vec<Signature>,
}

impl State {
    pub fn new(size: usize) -> Self {
        Self { plans: FxHashMap::default(), signatures: vec![Signature::default(); size] }
    }
}

/// The right to make a call. A panic while it is held closes the domain.
pub(super) struct Held<'a> {
    shared: &'a Shared,
    state: MutexGuard<'a, State>,
    was_panicking: bool,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.shared.holder.store(0, Ordering::Relaxed);
        self.shared.in_kernel.store(false, Ordering::Relaxed);
        if !self.was_panicking && std::thread::panicking() {
            self.shared.fail_by_panic();
        }
    }
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Context {
    pub(super) fn lock(&self) -> Result<Held<'_>> {
        let (shared, thread) = (&*self.shared, this_thread());
        if shared.holder.load(Ordering::Relaxed) == thread {
            return Err(Error::invalid(
                "a kernel cannot call the context that is calling it; use its `Queue`",
            ));
        }
        let state = shared.try_state().map_or_else(|| shared.wait_for_state(), Ok)?;
        shared.holder.store(thread, Ordering::Relaxed);
        Ok(Held { shared, state, was_panicking: std::thread::panicking() })
    }

    /// Runs `body` alone on an open domain, and names the op and the rank in its error.
    fn enter<T>(&self, call: &Call, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let shared = &*self.shared;
        let result = self.lock().and_then(|mut held| {
            let run = |fault: Option<Fault>| {
                shared.check_open()?;
                let rank = shared.place.rank;
                let injected = match fault {
                    None => return body(&mut held.state),
                    Some(Fault::Drop) => {
                        Error::new(ErrorKind::PeerFailed, format!("rank {rank} died (injected)"))
                    }
                    Some(_) => Error::backend("the device failed (injected)"),
                };
                Err(shared.fail(injected.with_rank_at_fault(rank)))
            };
            match &shared.mock {
                Some(mock) if !matches!(self.planning, Planning::Trial(_)) => mock.observe(call, run),
                _ => run(None),
            }
        });
        result.map_err(|error| self.with_op_and_rank(call.op, error))
    }

    fn choice(&self, problem: &Problem) -> Option<PlanConfig> {
        match self.planning {
            Planning::Best => self.shared.mode.tuned.get(problem, &*self.shared.link),
            Planning::Unfused => Some(Strategy::Unfused.into()),
            Planning::Trial(choice) => choice,
        }
    }

    pub(super) fn signature(&self, problem: &Problem) -> Signature {
        let signature = Signature::of_problem(problem).unfused(self.planning == Planning::Unfused);
        if self.shared.mode.tuned.any_layout { signature.without_layout() } else { signature }
    }

    /// Runs `change`, after which the cached plans of `op` may no longer be the best.
    pub(super) fn forget_plans(&self, op: Op, change: impl FnOnce()) -> Result<()> {
        let mut held = self.lock()?;
        change();
        held.state.plans.retain(|(problem, _), _| problem.op() != op);
        Ok(())
    }

    /// Refuses a stream that Ascend cannot use, such as one that is being captured. Learning that while
    /// enqueueing would close the domain.
    pub(super) fn check_stream(&self) -> Result<()> {
        let (Device::Ascend(_), Some(stream)) = (self.shared.place.device, self.stream) else {
            return Ok(());
        };
        // SAFETY: `on_stream` vouches for the stream.
        unsafe { self.shared.backend.is_capturing(stream) }.map(drop)
    }

    /// Runs an op on tensors.
    pub(super) fn run<'a>(&self, call: &Call<'a>, visitor: Option<&'a mut UserKernel<'a>>) -> Result<()> {
        let shared = &*self.shared;
        self.enter(call, |State { plans, signatures }| {
            let mut signature = Signature::of_op(call.op);
            let mut planned = Problem::new(shared.place, call).and_then(|problem| {
                signature = self.signature(&problem);
                self.check_stream()?;
                if plans.len() >= MAX_PLANS {
                    plans.clear();
                }
                let plan = match plans.entry((problem, self.planning)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(unknown) => {
                        let plan = shared.backend.plan(&problem, self.choice(&problem))?;
                        tracing::debug!("rank {} plans {signature}: {plan}", shared.place.rank);
                        unknown.insert(plan)
                    }
                };
                Ok((&**plan, problem.flops()))
            });
            if call.op != Op::PureMatmul {
                planned = shared.sync_call(call.op, signature, planned, shared.comparison(signatures));
            }
            let (plan, flops) = planned?;
            let mut operands = call.operands();
            operands.visitor = visitor;
            // SAFETY: the operands come from the call that gave this plan's problem. Views and
            // `on_stream` promise that memory and stream last until the work has ended.
            unsafe { plan.enqueue(&mut operands, self.stream) }.map_err(|error| shared.fail(error))?;
            if !matches!(self.planning, Planning::Trial(_)) {
                shared.accounts.flops.add(call.op, flops);
            }
            Ok(())
        })
    }

    /// Runs a collective that waits on the host anyway, and so is compared before it starts.
    pub(crate) fn host_collective<T>(
        &self,
        call: &Call,
        signature: Result<Signature>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let shared = &*self.shared;
        self.enter(call, |state| {
            let own = signature.clone().unwrap_or(Signature::of_op(call.op));
            shared.sync_call(call.op, own, signature, Comparison::Wait(&mut state.signatures))?;
            body().map_err(|error| shared.fail(error))
        })
    }

    /// Starts a layer's call, which this rank accepted or refused as `own` says. The ranks also
    /// compare a `description` of what no op's operands show.
    pub(crate) fn agree<T>(&self, layer: &str, description: impl fmt::Display, own: Result<T>) -> Result<T> {
        let (shared, op) = (&*self.shared, Op::Layer);
        let own = shared
            .check_open()
            .and(self.check_stream())
            .and(own)
            .map_err(|error| self.with_op_and_rank(layer, error));
        if self.size() == 1 {
            return own;
        }
        let verdict = own.as_ref().map(drop).map_err(Error::clone);
        let agreed = self.enter(&Call::new(op), |State { signatures, .. }| {
            let description = format_args!("{layer} {description}");
            if shared.waits_to_compare() {
                shared.sync_call(op, Signature::of_op(op), verdict, Comparison::Wait(signatures))?;
                return shared
                    .compare_descriptions(description, signatures)
                    .map_err(|error| shared.fail(error));
            }
            shared.sync_call(op, Signature::of_layer(digest(description)), verdict, Comparison::Post)?;
            shared.backend.count_layer_call();
            Ok(())
        });
        own.and_then(|own| agreed.map(|()| own))
    }

    /// Prepares the backend for `problem` and every smaller M.
    pub(super) fn reserve_for(&self, op: Op, problem: Result<Problem>) -> Result<()> {
        let backend = &self.shared.backend;
        let signature = problem.clone().and_then(|problem| {
            // Planning for no rows costs nothing, and tells whether the backend supports the rest.
            backend.plan(&problem.with_rows(0), None)?;
            Ok(self.signature(&problem).reserving())
        });
        let reserve = || problem.and_then(|problem| backend.reserve(&problem, self.choice(&problem)));
        let call = Call { preparing: true, ..Call::new(op) };
        if op == Op::PureMatmul {
            return self.enter(&call, |_| signature.and_then(|_| reserve()));
        }
        self.host_collective(&call, signature, reserve)
    }

    /// Takes this rank's turn in a call of `op` that the caller found it cannot make, and returns
    /// `reason` with the op and the rank named.
    ///
    /// Call it where a wrapper rejects arguments before they reach the context. The peers then get an
    /// error at once, and their call cannot pair with this rank's next one.
    pub fn refuse(&self, op: Op, reason: Error) -> Error {
        self.skip_call(op, Error::invalid(reason.to_string()), reason)
    }

    /// As `refuse`, for a layer. What it finds unsupported, all ranks do, so the domain stays usable.
    pub(crate) fn refuse_keeping_kind(&self, op: Op, reason: Error) -> Error {
        match reason.kind() {
            ErrorKind::Unsupported => self.skip_call(op, reason.clone(), reason),
            _ => self.refuse(op, reason),
        }
    }

    /// Takes the turn as a call would that failed with `verdict`.
    fn skip_call(&self, op: Op, verdict: Error, reason: Error) -> Error {
        let host_collective = matches!(op, Op::Barrier | Op::AllGatherBytes | Op::Split);
        let refused = self.enter(&Call::new(op), |state| {
            let all = &mut state.signatures;
            let comparison =
                if host_collective { Comparison::Wait(all) } else { self.shared.comparison(all) };
            let refusal = Err(verdict);
            if op == Op::PureMatmul {
                refusal
            } else {
                self.shared.sync_call(op, Signature::of_op(op), refusal, comparison)
            }
        });
        match refused {
            Err(error) if error.kind() != ErrorKind::InvalidArgument => error,
            Ok(()) | Err(_) => self.with_op_and_rank(op, reason),
        }
    }
}

impl Shared {
    fn try_state(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Another thread's call ends by itself, unless it runs a kernel that is waiting for this thread.
    #[cold]
    fn wait_for_state(&self) -> Result<MutexGuard<'_, State>> {
        let (mut state, mut kernel_since) = (None, Duration::ZERO);
        poll_for(Duration::MAX, |waited| {
            if !self.in_kernel.load(Ordering::Relaxed) {
                kernel_since = waited;
            } else if waited - kernel_since > self.link.timeout() {
                let message = "another thread's kernel has held the context for longer than the timeout; \
                               a kernel must not wait for a thread that calls its context";
                return Err(
                    self.fail(Error::new(ErrorKind::Timeout, message).with_rank_at_fault(self.place.rank))
                );
            }
            state = self.try_state();
            Ok(state.is_some())
        })?;
        state.ok_or_else(|| self.link.overdue())
    }
}
