//! Reservations: all that calls of one kind need is prepared ahead of them.

use coc_core::{CallFlag, PlanConfig, Problem, Request, Strategy};

use super::Context;
use super::shared::Planning;
use crate::tuning::describe;
use crate::{DType, Device, Grid2d, Linear, Op, Outline, Result};

/// Reservations. Each is collective, except for [`Op::PureMatmul`]. Afterwards any M up to `most_rows`,
/// with any counts, runs, or is captured in a graph, with no allocation of workspace and no handshake. On a device
/// each waits for the device.
///
/// There a reservation also picks the plans. It checks the backend's faster candidates against the unfused plan
/// and times them, at a few sizes, and keeps each only where it is right and faster. The tuning cache spares later
/// runs that work. [`explain`](Self::explain) tells the outcome.
impl Context {
    /// Prepares `op`, one of the fused ops but the 2D one, for linears shaped like `linear`.
    pub fn reserve(&self, op: Op, linear: &Linear, most_rows: usize) -> Result<()> {
        self.reserve_outline(&linear.outline(op, most_rows, None))
    }

    /// Prepares the 2D op on `grid`. `most_rows` counts gathered rows.
    pub fn reserve_2d(&self, grid: Grid2d, linear: &Linear, most_rows: usize) -> Result<()> {
        self.reserve_outline(&linear.outline(Op::AllGatherMatmulReduceScatter, most_rows, Some(grid)))
    }

    /// Prepares `op`, a collective without a matmul, for whole tensors of up to `[most_rows, cols]`.
    pub fn reserve_collective(&self, op: Op, dtype: DType, most_rows: usize, cols: usize) -> Result<()> {
        self.reserve_for(&Outline::collective(op, dtype, most_rows, cols))
    }

    /// Prepares calls that also have a residual, a norm or f32 operands, on up to the outline's rows.
    pub fn reserve_for(&self, outline: &Outline) -> Result<()> {
        self.reserve_outline(&outline.request)
    }

    /// As `reserve`, for the calls that have the options, the rows and the kinds of operand of `outline`.
    #[doc(hidden)]
    pub fn reserve_outline(&self, outline: &Request) -> Result<()> {
        let (op, backend) = (outline.op, &self.shared.backend);
        let problems = Problem::all_of_outline(self.shared.place, outline).and_then(|mut problems| {
            backend.check_supported(&problems[0])?;
            problems.retain(|problem| backend.check_supported(problem).is_ok());
            Ok(problems)
        });
        let first = problems.as_ref().map(|problems| problems[0]).map_err(Clone::clone);
        // No peer waits for a local op, so its failure leaves the domain open.
        let fail = |error| if op.is_local() { error } else { self.shared.fail(error) };
        self.prepare_together(op, first, CallFlag::Reserve, || {
            self.follow_stream().map_err(fail)?;
            let reserve = |problem| backend.reserve(problem, self.planning.forced());
            // A device's ranks fail together, and so can go on, for instance with fewer rows.
            let reserved = problems.iter().flatten().try_for_each(reserve);
            reserved.map_err(|error| {
                if self.device() == Device::Cpu || self.is_closed() { fail(error) } else { error }
            })
        })?;
        let problems = problems?;
        if self.planning == Planning::Best {
            // Where a quantised weight leaves the input's dtype open, f32 is too rare to be worth a proof.
            let is_likely = |problem: &&Problem| problems.len() == 1 || problem.dtype() != DType::F32;
            (problems.iter().try_for_each(|problem| self.reserve_tuned_plans(problem)))
                .and_then(|()| problems.iter().filter(is_likely).try_for_each(|it| self.prove(it, outline)))
                .map_err(|error| self.with_op_and_rank(format_args!("reserve for {op}"), fail(error)))?;
        }
        if let Some(reservations) = &self.shared.reservations {
            problems.iter().for_each(|problem| reservations.record(problem, self.planning));
        }
        self.release_spares()
    }

    /// A reservation works on the context's own stream, so it must wait for the replays on this handle's.
    pub(super) fn follow_stream(&self) -> Result<()> {
        match self.stream {
            // SAFETY: the caller of `on_stream` promised that the stream stays valid until the work has ended.
            Some(stream) if !self.is_capturing()? => unsafe { self.shared.backend.follow(stream) },
            Some(_) | None => Ok(()),
        }
    }

    pub(super) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the caller of `on_stream` promised that the stream stays valid while this handle is used.
        self.stream.map_or(Ok(false), |stream| unsafe { self.shared.backend.is_capturing(stream) })
    }

    fn reserve_tuned_plans(&self, problem: &Problem) -> Result<()> {
        let (tuned, link) = (&self.shared.mode.tuned, &*self.shared.link);
        let mut reserved = Vec::new();
        for (problem, config) in tuned.tuned_up_to(problem, link) {
            if reserved.contains(&config) {
                continue;
            }
            match self.set_up(&problem, config)? {
                Ok(()) => reserved.push(config),
                Err(_) => {
                    tuned.forget(&problem, link);
                    self.forget_plans(problem.op())?;
                }
            }
        }
        Ok(())
    }

    /// Collective: reserves for one plan. The inner error says why all ranks go on without it.
    pub(super) fn set_up(&self, problem: &Problem, config: PlanConfig) -> Result<Result<(), String>> {
        let (_guard, op, backend) = (self.shared.lock()?, problem.op(), &self.shared.backend);
        let has_window = |strategy| matches!(strategy, Strategy::Overlapped { window: true, .. });
        let cause = match backend.reserve(problem, Some(config)) {
            Err(error) if self.device() == Device::Cpu || self.is_closed() => return Err(error),
            Err(error) => error.to_string(),
            // It would run in ordinary buffers, and its time would then speak for a plan that was never tried.
            Ok(())
                if has_window(config.strategy)
                    && !has_window(backend.plan(problem, Some(config))?.strategy()) =>
            {
                "there is no window".to_owned()
            }
            Ok(()) => return Ok(Ok(())),
        };
        let reason = format!("could not be set up: {cause}");
        tracing::warn!("{op}: the plan {:?} is dropped, since it {reason}", describe(Some(config)));
        Ok(Err(reason))
    }

    /// Makes the next calls of `op` look for their plans anew.
    pub(super) fn forget_plans(&self, op: Op) -> Result<()> {
        self.shared.lock()?.state.plans.retain(|(problem, _), _| problem.op() != op);
        Ok(())
    }

    /// A trial's operands and outgrown workspace would otherwise be missing from the engine's KV cache.
    pub(super) fn release_spares(&self) -> Result<()> {
        self.shared.lock().map(|_guard| self.shared.backend.release_spares())
    }
}
