//! Keeping the ranks' calls in step: each collective call is counted and compared, even a refused one.

use std::fmt::Display;

use coc_core::{CallFlag, Description, Problem, Signature, Verdict};
use coc_link::{Agreement, OwnCall};

use super::Context;
use crate::mock::rank::Call;
use crate::{Device, Error, ErrorKind, Op, Result};

impl Context {
    /// Takes this rank's turn in a call of `op` that the caller found it cannot make, and returns
    /// `reason` with the op and the rank named.
    ///
    /// Call it where a wrapper rejects arguments before they reach the context. The peers then get an
    /// error at once, and their call cannot pair with this rank's next one.
    pub fn refuse(&self, op: Op, reason: Error) -> Error {
        self.skip_call(op, Error::invalid(reason.to_string()), reason)
    }

    /// As `refuse`, for a layer. All ranks find the same things unsupported, so those leave the domain usable.
    pub(crate) fn refuse_keeping_kind(&self, op: Op, reason: Error) -> Error {
        if reason.kind() == ErrorKind::Unsupported {
            return self.skip_call(op, reason.clone(), reason);
        }
        self.refuse(op, reason)
    }

    /// Shows the peers a call of `op` that failed with `fault`.
    fn skip_call(&self, op: Op, fault: Error, reason: Error) -> Error {
        let call = OwnCall { op, signature: Signature::of_op(op), description: &op, fault: Some(&fault) };
        let is_on_host = !op.takes_tensors() && op != Op::Layer;
        let skipped =
            self.enter(Call::Bare(op), |state| self.sync_call(&call, &mut state.signatures, is_on_host));
        match skipped {
            Err(error) if error.kind() != ErrorKind::InvalidArgument => error,
            Ok(()) | Err(_) => self.with_op_and_rank(op, reason),
        }
    }

    /// Runs a collective that waits on the host anyway, and so is compared before it starts. `signature` is an
    /// error if this rank cannot make the call. `body` must close the domain if it fails on this rank alone.
    pub(super) fn host_collective<T>(
        &self,
        call: Call,
        signature: Result<Signature>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (op, fault) = (call.op(), signature.as_ref().err());
        let signature = signature.as_ref().map_or(Signature::of_op(op), |signature| *signature);
        self.compare_then(call, &OwnCall { op, signature, description: &signature, fault }, body)
    }

    /// As `host_collective`, for reserving or tuning, which `flag` tells apart.
    pub(super) fn prepare_together(
        &self,
        op: Op,
        problem: Result<Problem>,
        flag: CallFlag,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (problem, fault) = (problem.as_ref().ok(), problem.as_ref().err());
        let signature = problem
            .map_or(Signature::of_op(op), |problem| self.signature(problem, None).with_flag(flag, true));
        let description = &Description { signature, problem, counts: None };
        self.compare_then(Call::Prepare(op), &OwnCall { op, signature, description, fault }, body)
    }

    fn compare_then<T>(&self, call: Call, own: &OwnCall, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(call, |state| {
            self.sync_call(own, &mut state.signatures, true)?;
            body()
        })
    }

    /// Starts a layer's call, which this rank accepted or refused as `own` says. The ranks also
    /// compare a `description` of what no op's operands show.
    pub(crate) fn sync_layer<T>(&self, layer: &str, description: impl Display, own: Result<T>) -> Result<T> {
        let own = self.shared.check_open().and(self.check_stream()).and(own);
        let own = own.map_err(|error| self.with_op_and_rank(layer, error));
        if self.size() == 1 {
            return own;
        }
        let description = format_args!("{layer} {description}");
        let signature = Signature::of_layer(&description);
        let call = OwnCall { op: Op::Layer, signature, description: &description, fault: own.as_ref().err() };
        let synced = self.enter(Call::Bare(Op::Layer), |state| {
            self.sync_call(&call, &mut state.signatures, false)?;
            if !self.always_waits() {
                self.shared.backend.count_layer_call();
            }
            Ok(())
        });
        own.and_then(|own| synced.map(|()| own))
    }

    /// Counts a collective call, so that it cannot pair with the peers' next one, and compares it with theirs.
    /// If it `is_on_host`, it waits for their signatures on any backend. It succeeds if this rank can go ahead.
    pub(super) fn sync_call(&self, call: &OwnCall, all: &mut [Signature], is_on_host: bool) -> Result<()> {
        let (shared, link) = (&*self.shared, &*self.shared.link);
        let own = || call.fault.cloned().map_or(Ok(()), Err);
        if call.op.is_local() {
            return own();
        }
        link.enter(call.op);
        shared.backend.mark_awaited();
        let posts = !self.always_waits();
        let agreement = if posts && !is_on_host { call.post(link) } else { call.compare(link, all, posts) };
        match agreement.map_err(|error| shared.fail(error))? {
            Agreement::Unopposed => own(),
            Agreement::Unsupported(error) => own().and(Err(error)),
            Agreement::Refused(cause) => {
                let cause = shared.give_up(cause);
                if call.verdict() == Verdict::Refused { own() } else { Err(cause) }
            }
        }
    }

    /// Whether every call waits for the peers' signatures. All ranks of a domain say the same.
    fn always_waits(&self) -> bool {
        let shared = &*self.shared;
        shared.mode.checked
            || self.device() == Device::Cpu
            || self.size() == 1
            || !shared.link.carries_posts()
    }
}
