//! Proof on site: a reservation keeps a device's fast plans only at sizes where they are right and faster.

use std::iter::successors;

use coc_core::{Grid2d, PlanConfig, Problem, Request, Strategy};

use super::Context;
use super::trial::Trial;
use crate::tuning::{Finding, Outcome, Proof, describe};
use crate::{Device, Result};

const ROUNDS: usize = 3;
/// A lap has about this many rows in all, so that one of small calls is long enough for the device's clock.
const ROWS_IN_A_LAP: usize = 1024;
const MOST_CALLS_IN_A_LAP: usize = 6;

impl Context {
    /// Collective: decides the plans for `problem` at any M up to its own. The unfused plan is reserved already.
    pub(super) fn prove(&self, problem: &Problem, outline: &Request) -> Result<()> {
        let (op, tuned, link) = (problem.op(), &self.shared.mode.tuned, &*self.shared.link);
        if self.device() == Device::Cpu || op.is_local() || self.size() == 1 || Trial::admit(problem).is_err()
        {
            return Ok(());
        }
        let unit = if op.gathers_rows() || op.scatters_rows() { self.size() } else { 1 };
        let unit = problem.grid().map_or(unit, Grid2d::cells);
        let top = problem.extents().0.next_multiple_of(unit);
        let doublings = successors(Some(unit), |rows| Some(2 * rows)).take_while(|&rows| rows < top);
        let sizes = Vec::from_iter(doublings.chain([top]));

        let before = tuned.proof(problem, link);
        let mut prover = Prover {
            ctx: self,
            problem,
            outline,
            proof: before.clone().unwrap_or_default(),
            trial_rows: 0,
            trial: None,
            set_up: Vec::new(),
            has_news: false,
        };
        for &rows in &sizes {
            prover.trial_rows = if prover.candidates(rows)?.is_empty() { prover.trial_rows } else { rows };
        }
        if prover.trial_rows > 0 && prover.proof.verdicts.is_empty() {
            prover.recall()?;
        }
        prover.try_sizes(&sizes, top)?;
        prover.proof.reserved_rows = prover.proof.reserved_rows.max(top);
        prover.set_up_winners()?;

        let Prover { proof, has_news, .. } = prover;
        if has_news && self.rank() == 0 {
            tuned.save_proof(problem, link, &proof);
        }
        if before.as_ref() != Some(&proof) {
            tuned.set_proof(problem, link, proof);
            self.forget_plans(op)?;
        }
        Ok(())
    }
}

struct Prover<'a> {
    ctx: &'a Context,
    problem: &'a Problem,
    outline: &'a Request<'a>,
    proof: Proof,
    /// The largest size that has a candidate.
    trial_rows: usize,
    /// Made when it is first needed. It is `Some(None)` if there can be none.
    trial: Option<Option<Trial<'a>>>,
    /// The plans that were set up, for how many rows, and how that went.
    set_up: Vec<(PlanConfig, usize, Result<(), String>)>,
    has_news: bool,
}

impl<'a> Prover<'a> {
    fn candidates(&self, rows: usize) -> Result<Vec<PlanConfig>> {
        let (shared, problem) = (&self.ctx.shared, self.problem.with_rows(rows));
        let is_empty = rows == 0 || problem.shared_n() == Some(0);
        shared
            .lock()
            .and_then(|_guard| if is_empty { Ok(Vec::new()) } else { shared.backend.candidates(&problem) })
    }

    /// Takes what rank 0's cache has for these devices.
    fn recall(&mut self) -> Result<()> {
        let (ctx, tuned) = (self.ctx, &self.ctx.shared.mode.tuned);
        tuned.set_site(&ctx.all_gather_values(&ctx.shared.backend.site())?);
        let stored = (ctx.rank() == 0).then(|| tuned.stored_proof(self.problem, &*ctx.shared.link)).flatten();
        let stored = ctx.all_gather_values(&stored)?.swap_remove(0);
        self.proof.verdicts = stored.as_deref().map(Proof::parse).unwrap_or_default();
        Ok(())
    }

    /// Tries every other size, and those between them where the best plan changes.
    fn try_sizes(&mut self, sizes: &[usize], top: usize) -> Result<()> {
        self.trial_rows = self.trial_rows.max(self.tried_up_to(top).pop().unwrap_or(0));
        // The largest comes first, so that memory grows once.
        for rows in sizes.iter().copied().step_by(2).chain([top]).rev() {
            self.probe(rows, self.candidates(rows)?)?;
        }
        for around in sizes.windows(3).step_by(2) {
            if self.proof.best_at(around[0]) != self.proof.best_at(around[2]) {
                self.probe(around[1], self.candidates(around[1])?)?;
            }
        }
        // Larger sizes offer finer chunks, so two neighbours may have no candidate in common.
        for pair in self.tried_up_to(top).windows(2) {
            if self.proof.best_between(pair[0], pair[1]).is_none() {
                let best = self.proof.best_at(pair[0]).filter(|best| best.strategy.is_overlapped());
                self.probe(pair[1], Vec::from_iter(best))?;
            }
        }
        Ok(())
    }

    fn tried_up_to(&self, top: usize) -> Vec<usize> {
        self.proof.verdicts.range(..=top).map(|(&rows, _)| rows).collect()
    }

    /// Sets up the plans that calls will take. Where one fails, the next best takes its place.
    fn set_up_winners(&mut self) -> Result<()> {
        for (config, rows) in self.proof.plans_in_use() {
            if let Err(reason) = self.set_up(config, rows)? {
                self.proof.give_up(config, &reason);
                return self.set_up_winners();
            }
        }
        Ok(())
    }

    fn set_up(&mut self, config: PlanConfig, rows: usize) -> Result<Result<(), String>> {
        let covers = |(done, most, outcome): &&(_, usize, Result<(), _>)| {
            *done == config && if outcome.is_ok() { *most >= rows } else { *most <= rows }
        };
        if let Some((.., outcome)) = self.set_up.iter().find(covers) {
            return Ok(outcome.clone());
        }
        let outcome = self.ctx.set_up(&self.problem.with_rows(rows), config)?;
        self.set_up.push((config, rows, outcome.clone()));
        Ok(outcome)
    }

    /// A trial on all ranks, or on none, as when the device has no room for its operands.
    fn start_trial(&mut self) -> Result<Option<Trial<'a>>> {
        let trial = Trial::quick(self.ctx, self.problem.with_rows(self.trial_rows), self.outline);
        let errors = self.ctx.all_gather_values(&trial.as_ref().err().map(ToString::to_string))?;
        let mut obstacle = errors.into_iter().flatten().next();
        let mut trial = trial.ok().filter(|_| obstacle.is_none());
        if trial.as_mut().map(Trial::has_signal).transpose()? == Some(false) {
            (trial, obstacle) = (None, Some("the weight gives only zeros or NaNs".to_owned()));
        }
        if let Some(obstacle) = &obstacle {
            tracing::warn!(
                "{}: no other plan than the unfused one could be tried: {obstacle}",
                self.problem.op()
            );
        }
        self.proof.obstacle = obstacle;
        Ok(trial)
    }

    /// Tries those `candidates` that have not been tried on `rows` rows.
    fn probe(&mut self, rows: usize, mut candidates: Vec<PlanConfig>) -> Result<()> {
        candidates
            .retain(|&config| !self.proof.verdicts.get(&rows).is_some_and(|known| known.covers(config)));
        if self.trial.is_none() && !candidates.is_empty() {
            self.trial = Some(self.start_trial()?);
        }
        if !matches!(self.trial, Some(Some(_))) {
            return Ok(());
        }
        // A fused kernel comes before the overlapped plans.
        candidates.sort_by_key(|config| config.strategy.is_overlapped());
        let mut ready = Vec::new();
        for config in candidates {
            match self.set_up(config, rows)? {
                Ok(()) => ready.push(config),
                Err(reason) => self.proof.record(rows, Finding { config, outcome: Outcome::Failed(reason) }),
            }
        }
        let Some(Some(trial)) = self.trial.as_mut().filter(|_| !ready.is_empty()) else { return Ok(()) };
        let mut outcomes = measure(trial, rows, &ready)?;
        // Unequal blocks are padded and copied, and most calls have them. An overlap counts at the worse of the two.
        let overlap_from = ready.iter().position(|config| config.strategy.is_overlapped());
        let has_blocks = self.problem.op().gathers_rows() != self.problem.op().scatters_rows();
        if let Some(first) = overlap_from.filter(|_| has_blocks) {
            let ragged = measure(trial, rows - 1, &ready[first..])?;
            outcomes[first..]
                .iter_mut()
                .zip(ragged)
                .for_each(|(even, ragged)| *even = even.clone().or_worse(ragged));
        }
        for (config, outcome) in ready.into_iter().zip(outcomes) {
            let finding = Finding { config, outcome };
            let (op, plan, outcome) = (self.problem.op(), describe(Some(finding.config)), &finding.outcome);
            let fate = if finding.ratio().is_some() { "kept" } else { "dropped" };
            let line = format!("{op} on {rows} rows: the plan {plan:?} is {fate}, since it {outcome}");
            if *outcome == Outcome::Wrong {
                tracing::warn!("{line}")
            } else {
                tracing::info!("{line}")
            }
            self.proof.record(rows, finding);
        }
        self.has_news = true;
        Ok(())
    }
}

/// Checks each plan on `rows` rows, and times the right ones beside the unfused plan.
fn measure(trial: &mut Trial, rows: usize, configs: &[PlanConfig]) -> Result<Vec<Outcome>> {
    trial.set_rows(rows);
    let configs = Vec::from_iter(configs.iter().copied().map(Some));
    let are_right = trial.check(&configs)?;
    let mut timed = vec![Some(Strategy::Unfused.into())];
    timed
        .extend(configs.iter().zip(&are_right).filter(|&(_, &is_right)| is_right).map(|(&config, _)| config));
    let seconds = trial.time(&timed, (ROWS_IN_A_LAP / rows).clamp(1, MOST_CALLS_IN_A_LAP), ROUNDS)?;
    // A clock that stood still proves nothing.
    let ratio = |&own: &f64| if seconds[0] > 0.0 && own > 0.0 { own / seconds[0] } else { 1.0 };
    let mut ratios = seconds[1..].iter().map(ratio);
    let outcome =
        |is_right: bool| is_right.then(|| ratios.next()).flatten().map_or(Outcome::Wrong, Outcome::TimeRatio);
    Ok(are_right.into_iter().map(outcome).collect())
}
