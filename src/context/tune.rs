//! Timing all of a call's plans, at one size, when the caller asks.

use coc_core::{CallFlag, PlanConfig, Problem, Request};

use super::Context;
use super::trial::Trial;
use crate::tuning::{Tuning, WORTHWHILE, describe, most_rows_sharing_its_plan};
use crate::{Error, Grid2d, Linear, Op, Outline, Result};

const ROUNDS: usize = 5;
/// Short calls are timed in laps of about this length.
const LAP_SECONDS: f64 = 2e-3;

/// Tuning. It takes some tens of calls, counts no FLOPs, and waits for the device, so it cannot be
/// captured in a graph.
impl Context {
    /// Times the plans that the backend has for `op` with `linear` on `rows` rows (M), checks each
    /// one's result, and makes all ranks use the fastest for such calls from now on. Rank 0 also saves
    /// it in the tuning cache, for later runs.
    ///
    /// It is collective, except for [`Op::PureMatmul`]. Up to 64, each M is tuned on its own; above
    /// that, a plan serves all M up to the next power of two. It overrides what a reservation has found.
    pub fn tune(&self, op: Op, linear: &Linear, rows: usize) -> Result<Tuning> {
        self.tune_outline(&linear.outline(op, rows, None))
    }

    /// As [`tune`](Self::tune), for the 2D op on `grid`. `rows` counts gathered rows.
    pub fn tune_2d(&self, grid: Grid2d, linear: &Linear, rows: usize) -> Result<Tuning> {
        self.tune_outline(&linear.outline(Op::AllGatherMatmulReduceScatter, rows, Some(grid)))
    }

    /// As [`tune`](Self::tune), for calls that also have a residual, a norm or f32 operands, or no matmul.
    pub fn tune_for(&self, outline: &Outline) -> Result<Tuning> {
        self.tune_outline(&outline.request)
    }

    /// As `tune`, for the calls that have the options, the rows and the kinds of operand of `outline`.
    #[doc(hidden)]
    pub fn tune_outline(&self, outline: &Request) -> Result<Tuning> {
        let (shared, op) = (&*self.shared, outline.op);
        let trial = Problem::of_outline(shared.place, outline)
            .and_then(|problem| Ok((problem, Trial::thorough(self, problem, outline)?)));
        if !op.is_local() {
            let problem = trial.as_ref().map(|(problem, _)| *problem).map_err(Error::clone);
            self.prepare_together(op, problem, CallFlag::Tune, || Ok(()))?;
        }
        let (problem, mut trial) = trial.map_err(|error| self.with_op_and_rank(op, error))?;
        // A rank that stops half-way would leave its peers waiting.
        let fail = |error| if op.is_local() { error } else { shared.fail(error) };
        let found = self.contest(&problem, &mut trial);
        let (winner, tuning) = found.map_err(|error| self.with_op_and_rank("tune", fail(error)))?;
        shared.mode.tuned.set(&problem, &*shared.link, winner);
        self.forget_plans(op)?;

        let saves = self.rank() == 0 || op.is_local();
        let saved = saves.then(|| shared.mode.tuned.save(&problem, &*shared.link, winner)).transpose();
        let save_error = trial.all_gather(saved.clone().err())?.swap_remove(0);
        drop(trial);
        self.release_spares()?;
        Ok(Tuning { saved_to: saved.ok().flatten(), save_error, ..tuning })
    }

    /// The backend's plans but its default one, which could only win by noise.
    fn rivals(&self, problem: &Problem) -> Result<Vec<PlanConfig>> {
        let (_guard, backend) = (self.shared.lock()?, &self.shared.backend);
        let steps = |config| backend.plan(problem, config).map(|plan| plan.to_string()).ok();
        let (default, mut configs) = (steps(None), backend.choices(problem));
        let same = configs.iter().position(|&config| config.algorithm == 0 && steps(Some(config)) == default);
        if let Some(index) = same {
            configs.remove(index);
        }
        Ok(configs)
    }

    /// Every rank ends with the same figures, and so with the same winner.
    fn contest(&self, problem: &Problem, trial: &mut Trial) -> Result<(PlanConfig, Tuning)> {
        // The winner will serve other sizes too, and an earlier reservation must still hold for them.
        let largest = problem.with_rows(most_rows_sharing_its_plan(problem));
        let mut entrants = vec![None];
        for config in self.rivals(problem)? {
            entrants.extend(self.set_up(&largest, config)?.is_ok().then_some(Some(config)));
        }
        let (mut candidates, mut rejected) = (Vec::new(), Vec::new());
        for (&config, is_right) in entrants.iter().zip(trial.check(&entrants)?) {
            if is_right { candidates.push(config) } else { rejected.push(describe(config)) }
        }
        for plan in &rejected {
            tracing::warn!("the plan {plan:?} gave a wrong result, and is left out");
        }
        if candidates.is_empty() {
            return Err(Error::backend(format!(
                "all plans disagree with the unfused one: {}",
                rejected.join("; ")
            )));
        }

        let calls = (LAP_SECONDS / trial.time(&candidates[..1], 1, 1)?[0]).clamp(1.0, 1000.0) as usize;
        let seconds = trial.time(&candidates, calls, ROUNDS)?;
        let fastest = (1..seconds.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b]));
        let winner = fastest.filter(|&fastest| seconds[fastest] < WORTHWHILE * seconds[0]).unwrap_or(0);
        let tuning = Tuning {
            plan: describe(candidates[winner]),
            seconds: seconds[winner],
            default_seconds: seconds[0],
            candidates: candidates.len(),
            rejected,
            saved_to: None,
            save_error: None,
        };
        if let Some(winner) = candidates[winner] {
            return Ok((winner, tuning));
        }
        // The default is kept by name, or it would give way to a reservation's quicker finding.
        let default =
            self.shared.lock().and_then(|_guard| self.shared.backend.plan(problem, None))?.strategy().into();
        self.set_up(&largest, default).map(|_| (default, tuning))
    }
}
