//! The path of a call: check the arguments, find the plan, compare the call with the peers', enqueue.

use std::collections::hash_map::Entry;

use coc_core::{
    CallFlag, Description, Local, Plan, PlanConfig, Problem, Request, Signature, UserKernel, require,
};
use coc_link::OwnCall;

use super::Context;
use super::shared::{PlanCache, Planning, State};
use crate::mock::rank::Call;
use crate::{Device, Error, Result};

/// Enough for eight linears at every M up to 8192. A full cache starts again.
const MAX_PLANS: usize = 1 << 16;

impl Context {
    /// Runs an op that is given as a value. Every front door comes through here.
    #[doc(hidden)]
    pub fn execute(&self, request: &mut Request) -> Result<()> {
        self.execute_with(request, None)
    }

    pub(super) fn execute_with(&self, request: &mut Request, kernel: Option<&mut UserKernel>) -> Result<()> {
        let problem = request.unflatten(self.rank(), self.size()).and_then(|()| {
            require!(
                kernel.is_some() || request.op.pattern().local != Local::UserKernel,
                "the kernel is missing"
            )?;
            Problem::new(self.shared.place, request)
        });
        if let (Some(reservations), Ok(problem)) = (&self.shared.reservations, &problem) {
            self.reserve_on_first_use(reservations, problem, request)?;
        }
        self.enter(Call::Run(request), |state| self.run(state, request, problem, kernel))
    }

    fn run(
        &self,
        state: &mut State,
        request: &Request,
        problem: Result<Problem>,
        kernel: Option<&mut UserKernel>,
    ) -> Result<()> {
        let (shared, op) = (&*self.shared, request.op);
        let planned = problem
            .as_ref()
            .map_err(Error::clone)
            .and_then(|problem| self.plan(&mut state.plans, problem, request.counts));
        let signature = match (&planned, &problem) {
            (Ok((signature, _)), _) => *signature,
            (Err(_), Ok(problem)) => self.signature(problem, request.counts),
            (Err(_), Err(_)) => Signature::of_op(op),
        };
        let description = Description { signature, problem: problem.as_ref().ok(), counts: request.counts };
        let call = OwnCall { op, signature, description: &description, fault: planned.as_ref().err() };
        self.sync_call(&call, &mut state.signatures, false)?;
        let ((_, plan), problem) = (planned?, problem?);
        let mut operands = request.operands(kernel.map(|kernel| kernel as _));
        // SAFETY: the operands are those of the request that gave this plan's problem. Views and `on_stream`
        // promise that memory and stream last until the work has ended, and `execute_with` holds the only
        // borrow of the written operands.
        let queued = unsafe {
            match plan {
                Some(plan) => plan.enqueue(&mut operands, self.stream),
                None => shared.backend.enqueue_counted(
                    &problem,
                    self.plan_config(&problem),
                    &mut operands,
                    self.stream,
                ),
            }
        };
        queued.map_err(|error| shared.fail(error))?;
        if !matches!(self.planning, Planning::Trial(_)) {
            shared.accounts.flops.add(op, problem.flops());
        }
        Ok(())
    }

    /// The signature of a call, and the cached plan for its `problem` or a new one. A call with counts has no plan.
    fn plan<'a>(
        &self,
        plans: &'a mut PlanCache,
        problem: &Problem,
        counts: Option<&[usize]>,
    ) -> Result<(Signature, Option<&'a dyn Plan>)> {
        self.check_stream()?;
        let backend = &self.shared.backend;
        if counts.is_some() {
            return backend.check_supported(problem).map(|()| (self.signature(problem, counts), None));
        }
        if plans.len() >= MAX_PLANS {
            plans.clear();
        }
        let (signature, plan) = match plans.entry((*problem, self.planning)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                backend.check_supported(problem)?;
                let plan = backend.plan(problem, self.plan_config(problem))?;
                let signature = self.signature(problem, None);
                tracing::debug!("rank {} plans {signature}: {plan}", self.rank());
                unknown.insert((signature, plan))
            }
        };
        Ok((*signature, Some(&**plan)))
    }

    /// Runs `body` alone on an open domain, and names the op and the rank in its error.
    pub(super) fn enter<T>(&self, call: Call, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let (shared, named) = (&*self.shared, |error| self.with_op_and_rank(call.op(), error));
        let mut guard = shared.lock().map_err(named)?;
        let mock = shared.mock.as_ref().filter(|_| !matches!(self.planning, Planning::Trial(_)));
        let recording = mock.map(|mock| mock.enter(call, self.rank()));
        let result =
            shared.check_open().and_then(|()| match recording.as_ref().and_then(|it| it.injected.clone()) {
                Some(injected) => Err(shared.fail(injected)),
                None => body(&mut guard.state),
            });
        if let (Some(recording), Err(error)) = (recording, &result) {
            recording.note_error(error);
        }
        result.map_err(named)
    }

    pub(super) fn plan_config(&self, problem: &Problem) -> Option<PlanConfig> {
        match self.planning {
            Planning::Best => self.shared.mode.tuned.get(problem, &*self.shared.link),
            Planning::Unfused | Planning::Trial(_) => self.planning.forced(),
        }
    }

    pub(super) fn signature(&self, problem: &Problem, counts: Option<&[usize]>) -> Signature {
        let signature = Signature::of_problem(problem, counts)
            .with_flag(CallFlag::Unfused, self.planning == Planning::Unfused);
        if self.shared.mode.tuned.any_layout { signature.with_flag(CallFlag::Nk, false) } else { signature }
    }

    /// Refuses a stream that Ascend cannot use: the null one, another context's, or one that an older CANN is
    /// capturing. Learning that while enqueueing would close the domain.
    pub(super) fn check_stream(&self) -> Result<()> {
        let (Device::Ascend(_), Some(stream)) = (self.device(), self.stream) else { return Ok(()) };
        // SAFETY: the caller of `on_stream` promised that the stream stays valid while this handle is used.
        unsafe { self.shared.backend.is_capturing(stream) }.map(drop)
    }
}
