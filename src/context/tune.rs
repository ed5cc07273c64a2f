//! Timing a call's candidate plans. It happens only here, when the caller asks.

use std::hash::BuildHasher;
use std::time::Instant;

use coc_core::{
    Access, ByRole, CallFlag, Float, Local, Need, PlanConfig, Problem, Request, Role, Spec, Strategy, require,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use super::memory::host_vec;
use super::shared::Planning;
use crate::tuning::{Tuning, describe};
use crate::{Activation, DType, Element, Error, Grid2d, Linear, Op, Outline, Result, Tensor, bf16, f16};

const ROUNDS: usize = 5;
/// Short calls are timed in batches of about this length.
const SAMPLE_SECONDS: f64 = 2e-3;
/// A plan must beat the cost model's by more than noise does.
const WORTHWHILE: f64 = 0.97;

/// Tuning. It takes some tens of calls, counts no FLOPs, and waits for the device, so it cannot be
/// captured in a graph.
impl Context {
    /// Times the plans that the backend has for `op` with `linear` on `rows` rows (M), checks each
    /// one's result, and makes all ranks use the fastest for such calls from now on. Rank 0 also saves
    /// it in the tuning cache, for later runs.
    ///
    /// It is collective, except for [`Op::PureMatmul`]. Up to 64, each M is tuned on its own; above
    /// that, a plan serves all M up to the next power of two.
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
        let trial =
            Problem::of_outline(shared.place, outline).and_then(|problem| Trial::new(self, problem, outline));
        if !op.is_local() {
            let problem = trial.as_ref().map(|trial| trial.problem).map_err(Error::clone);
            self.prepare_together(op, problem, CallFlag::Tune, || Ok(()))?;
        }
        let mut trial = trial.map_err(|error| self.with_op_and_rank(op, error))?;
        let (winner, tuning) = trial.contest(&self.rivals(&trial.problem)?)?;

        let mut guard = shared.lock()?;
        shared.mode.tuned.set(&trial.problem, &*shared.link, winner);
        guard.state.plans.retain(|(problem, _), _| problem.op() != op);
        drop(guard);

        let saves = self.rank() == 0 || op.is_local();
        let saved = saves.then(|| shared.mode.tuned.save(&trial.problem, &*shared.link, winner)).transpose();
        let save_error = trial.all_gather(saved.clone().err())?.swap_remove(0);
        Ok(Tuning { saved_to: saved.ok().flatten(), save_error, ..tuning })
    }

    /// The backend's plans but the cost model's own, which could only win by noise.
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
}

/// The caller's outline of a call, completed with operands of our own.
struct Trial<'a> {
    /// A handle whose calls are neither counted nor recorded.
    ctx: Context,
    problem: Problem,
    outline: &'a Request<'a>,
    /// The operands that the outline lacks, and all that are written.
    own: ByRole<Option<Tensor>>,
    /// Whether calls leave out the optional operands and the activation.
    bare: bool,
}

impl<'a> Trial<'a> {
    fn new(ctx: &Context, problem: Problem, outline: &'a Request<'a>) -> Result<Self> {
        let (op, dtype) = (problem.op(), problem.dtype());
        require!(op.pattern().local != Local::UserKernel, "{op} cannot be tuned: its time is your kernel's")?;
        require!(dtype.float().is_ok(), "only calls in f16, bf16 and f32 can be tuned, not in {dtype}")?;
        ctx.shared.backend.check_supported(&problem)?;
        let ctx = Context { planning: Planning::Trial(None), ..ctx.clone() };
        let mut own = ByRole::<Option<Tensor>>::default();
        let is_own = |role: &Role| role.is_written() || outline.operand(*role).is_none();
        for role in problem.roles().iter().filter(is_own) {
            let Spec { dtype, shape: (rows, cols) } = problem.spec(role);
            let tensor = own[role].insert(ctx.zeros(dtype, &[rows, cols])?);
            // `result` resets the written operands before each run.
            if !role.is_written() {
                reset(&ctx, role, tensor)?;
            }
        }
        Ok(Self { ctx, problem, outline, own, bare: false })
    }

    /// The seconds of one of `calls` calls on the plan `config`.
    fn time(&mut self, config: Option<PlanConfig>, calls: usize) -> Result<f64> {
        let ctx = Context { planning: Planning::Trial(config), ..self.ctx.clone() };
        let op = self.problem.op();
        let mut request = Request::new(op);
        request.options = self.outline.options;
        if self.bare {
            (request.options.activation, request.options.norm) = (Activation::None, None);
        }
        for (role, own) in Role::all().zip(&mut self.own.0) {
            match (own, self.outline.operand(role)) {
                _ if self.bare && role.need(op) == Need::Optional => {}
                (Some(own), _) => _ = request.write(role, own),
                (None, Some(given)) => _ = request.read(role, given),
                (None, None) => {}
            }
        }
        if op.is_local() { ctx.synchronize() } else { ctx.barrier() }?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| ctx.execute(&mut request))?;
        ctx.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / calls as f64)
    }

    /// What the plan leaves in each written operand.
    fn result(&mut self, config: Option<PlanConfig>) -> Result<Vec<Vec<f32>>> {
        for (role, tensor) in self.own.present_mut().filter(|(role, _)| role.is_written()) {
            reset(&self.ctx, role, tensor)?;
        }
        self.time(config, 1)?;
        let written = self.own.present().filter(|(role, _)| role.is_written());
        written.map(|(_, tensor)| read(&self.ctx, tensor)).collect()
    }

    /// The typical size of a result before its bias. A masked column would otherwise hide any error.
    fn scale_of_sums(&mut self) -> Result<f32> {
        self.bare = true;
        self.time(Some(Strategy::Unfused.into()), 1)?;
        self.bare = false;
        self.own[Role::Output].as_ref().map_or(Ok(0.0), |output| Ok(rms(&read(&self.ctx, output)?)))
    }

    /// The values of the ranks that tune together.
    fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if self.problem.op().is_local() { Ok(vec![own]) } else { self.ctx.all_gather_values(&own) }
    }

    /// The largest of each value over the ranks that tune together.
    fn worst(&self, mut own: Vec<f64>) -> Result<Vec<f64>> {
        for theirs in self.all_gather(own.clone())? {
            if theirs.len() != own.len() {
                return Err(self
                    .ctx
                    .shared
                    .fail(Error::backend("the ranks' backends offer different plans")));
            }
            own.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = own.max(theirs));
        }
        Ok(own)
    }

    /// Every rank ends with the same figures, and so with the same winner.
    fn contest(&mut self, configs: &[PlanConfig]) -> Result<(Option<PlanConfig>, Tuning)> {
        let baseline = self.result(Some(Strategy::Unfused.into()))?;
        // A norm brings its output to a size of its own.
        let scale = if self.problem.has(Role::NormWeight) { f32::INFINITY } else { self.scale_of_sums()? };
        let entrants: Vec<_> = [None].into_iter().chain(configs.iter().copied().map(Some)).collect();
        let mut wrong = Vec::new();
        for &config in &entrants {
            let (result, dtype) = (self.result(config)?, self.problem.dtype());
            let is_right = result.iter().zip(&baseline).all(|(got, due)| agrees(dtype, got, due, scale));
            wrong.push(f64::from(!is_right));
        }
        let (mut candidates, mut rejected) = (Vec::new(), Vec::new());
        for (config, wrong) in entrants.into_iter().zip(self.worst(wrong)?) {
            if wrong == 0.0 { candidates.push(config) } else { rejected.push(describe(config)) }
        }
        if candidates.first() != Some(&None) {
            let message = format!("these plans disagree with the unfused one: {}", rejected.join("; "));
            return Err(self.ctx.with_op_and_rank(self.problem.op(), Error::backend(message)));
        }
        for plan in &rejected {
            tracing::warn!("the plan {plan:?} gave a wrong result, and is left out");
        }

        let once = self.time(None, 1)?;
        let calls = (SAMPLE_SECONDS / self.worst(vec![once])?[0]).clamp(1.0, 1000.0) as usize;
        let mut best = vec![f64::INFINITY; candidates.len()];
        for _ in 0..ROUNDS {
            let round = candidates.iter().map(|&config| self.time(config, calls)).collect::<Result<_>>()?;
            best.iter_mut().zip(self.worst(round)?).for_each(|(best, seconds)| *best = best.min(seconds));
        }
        let fastest = (1..best.len()).min_by(|&a, &b| best[a].total_cmp(&best[b]));
        let winner = fastest.filter(|&fastest| best[fastest] < WORTHWHILE * best[0]).unwrap_or(0);
        let tuning = Tuning {
            plan: describe(candidates[winner]),
            seconds: best[winner],
            default_seconds: best[0],
            candidates: candidates.len(),
            rejected,
            saved_to: None,
            save_error: None,
        };
        Ok((candidates[winner], tuning))
    }
}

/// The root mean square, with what is not finite counted as 0.
fn rms(values: &[f32]) -> f32 {
    let squares = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2));
    (squares.sum::<f64>() / values.len().max(1) as f64).sqrt() as f32
}

/// Whether two results can both lie within the promised tolerance of one true value.
fn agrees(dtype: DType, got: &[f32], due: &[f32], scale_of_sums: f32) -> bool {
    let tolerance = 2.0
        * match dtype.float() {
            Ok(Float::F16) => 5e-3,
            Ok(Float::BF16) => 4e-2,
            Ok(Float::F32) => 2e-5,
            Err(_) => 0.0,
        };
    let scale = rms(due).min(scale_of_sums);
    got.iter().zip(due).all(|(&got, &due)| {
        got == due
            || (got.is_nan() && due.is_nan())
            || (due.is_finite() && (got - due).abs() <= tolerance * (due.abs() + scale))
    })
}

/// Poisons an output, so that an element which a plan skips shows, and fills any other operand with noise.
fn reset(ctx: &Context, role: Role, tensor: &mut Tensor) -> Result<()> {
    let noise = |index: usize| {
        let hash = rustc_hash::FxBuildHasher.hash_one((index, ctx.rank()));
        (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32 / 256.0 - 0.5
    };
    match role.access() {
        Access::Read | Access::Update => fill(ctx, tensor, noise),
        Access::Write => fill(ctx, tensor, |_| f32::NAN),
    }
}

fn fill(ctx: &Context, tensor: &mut Tensor, value: impl Fn(usize) -> f32) -> Result<()> {
    fn fill_as<T: Element>(ctx: &Context, tensor: &mut Tensor, value: impl Fn(usize) -> T) -> Result<()> {
        let values = host_vec((0..tensor.shape().iter().product()).map(value))?;
        ctx.copy(crate::TensorView::new(&values, tensor.shape())?, tensor)
    }
    match tensor.dtype().float()? {
        Float::F16 => fill_as(ctx, tensor, |index| f16::from_f32(value(index))),
        Float::BF16 => fill_as(ctx, tensor, |index| bf16::from_f32(value(index))),
        Float::F32 => fill_as(ctx, tensor, value),
    }
}

fn read(ctx: &Context, tensor: &Tensor) -> Result<Vec<f32>> {
    match tensor.dtype().float()? {
        Float::F16 => host_vec(ctx.to_vec::<f16>(tensor)?.into_iter().map(f32::from)),
        Float::BF16 => host_vec(ctx.to_vec::<bf16>(tensor)?.into_iter().map(f32::from)),
        Float::F32 => ctx.to_vec(tensor),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_that_leaves_poison_or_a_wrong_element_does_not_agree() {
        let due = [1.0, -1.0, f32::INFINITY];
        assert!(agrees(DType::BF16, &[1.01, -1.0, f32::INFINITY], &due, 1.0));
        assert!(!agrees(DType::F32, &[1.01, -1.0, f32::INFINITY], &due, 1.0));
        assert!(!agrees(DType::BF16, &[f32::NAN, -1.0, f32::INFINITY], &due, 1.0));
        assert!(!agrees(DType::BF16, &[1.0, -1.0, 7.0], &due, 1.0));
        assert!(!agrees(DType::F32, &[2.0, -1e9], &[1.0, -1e9], 1.0));
    }
}
