//! Timing a call's candidate plans. It happens only here, when the caller asks.

use std::hash::BuildHasher;
use std::time::Instant;

use coc_core::{Call, PlanConfig, Problem, Strategy};

use super::memory::host_vec;
use super::{Context, Planning};
use crate::tuning::{Tuning, describe};
use crate::{DType, Element, Error, Grid2d, Linear, Op, Result, Tensor, bf16, f16};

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
        self.tune_call(op, linear, rows, None)
    }

    /// As [`tune`](Self::tune), for the 2D op on `grid`. `rows` counts gathered rows.
    pub fn tune_2d(&self, grid: Grid2d, linear: &Linear, rows: usize) -> Result<Tuning> {
        self.tune_call(Op::AllGatherMatmulReduceScatter, linear, rows, Some(grid))
    }

    fn tune_call(&self, op: Op, linear: &Linear, rows: usize, grid: Option<Grid2d>) -> Result<Tuning> {
        let shared = &*self.shared;
        let trial = Problem::of_linear(shared.place, op, linear, rows, grid)
            .and_then(|problem| Trial::new(self, problem, *linear));
        let signature =
            trial.as_ref().map(|trial| self.signature(&trial.problem).tuning()).map_err(Clone::clone);
        match op {
            Op::PureMatmul => signature.map(drop).map_err(|error| self.with_op_and_rank(op, error))?,
            _ => self.host_collective(&Call { preparing: true, ..Call::new(op) }, signature, || Ok(()))?,
        }
        let mut trial = trial?;
        let rivals = self.rivals(&trial.problem)?;
        let (winner, tuning) = trial.contest(&rivals)?;
        self.forget_plans(op, || shared.mode.tuned.set(&trial.problem, &*shared.link, winner))?;
        let saves = self.rank() == 0 || op == Op::PureMatmul;
        let saved = saves.then(|| shared.mode.tuned.save(&trial.problem, &*shared.link, winner)).transpose();
        let mut reason = saved.clone().err().unwrap_or_default();
        if op != Op::PureMatmul {
            reason = String::from_utf8_lossy(&trial.ctx.all_gather_bytes(reason.as_bytes())?[0]).into_owned();
        }
        let save_error = (!reason.is_empty()).then_some(reason);
        Ok(Tuning { saved_to: saved.ok().flatten(), save_error, ..tuning })
    }

    /// The backend's choices but the cost model's own, which could only win by noise.
    fn rivals(&self, problem: &Problem) -> Result<Vec<PlanConfig>> {
        let (_held, backend) = (self.lock()?, &self.shared.backend);
        let steps = |choice| backend.plan(problem, choice).map(|plan| plan.to_string()).ok();
        let (default, mut choices) = (steps(None), backend.choices(problem));
        let same = choices.iter().position(|&choice| choice.algorithm == 0 && steps(Some(choice)) == default);
        if let Some(index) = same {
            choices.remove(index);
        }
        Ok(choices)
    }
}

/// The caller's linear, with operands of our own.
struct Trial<'a> {
    /// A handle whose calls are neither counted nor recorded.
    ctx: Context,
    problem: Problem,
    linear: Linear<'a>,
    input: Tensor,
    output: Tensor,
    gathered: Option<Tensor>,
}

impl<'a> Trial<'a> {
    fn new(ctx: &Context, problem: Problem, linear: Linear<'a>) -> Result<Self> {
        let (dtype, (m, k, _)) = (problem.dtype(), problem.extents());
        let zeros = |(rows, cols)| ctx.zeros(dtype, &[rows, cols]);
        let (mut input, output) = (zeros(problem.input_shape())?, zeros(problem.output_shape())?);
        let gathered = (problem.op() == Op::AllGatherMatmulV2).then(|| zeros((m, k))).transpose()?;
        let noise = |index: usize| {
            let hash = rustc_hash::FxBuildHasher.hash_one((index, ctx.rank()));
            (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as f32 / 256.0 - 0.5
        };
        fill(ctx, &mut input, noise)?;
        let ctx = Context { planning: Planning::Trial(None), ..ctx.clone() };
        Ok(Self { ctx, problem, linear, input, output, gathered })
    }

    /// The seconds of one of `calls` calls on the plan `choice`.
    fn time(&mut self, choice: Option<PlanConfig>, calls: usize) -> Result<f64> {
        let ctx = Context { planning: Planning::Trial(choice), ..self.ctx.clone() };
        let call = Call {
            input: Some(self.input.view()),
            linear: Some(self.linear),
            output: Some(self.output.view_mut().into_view()),
            gathered: self.gathered.as_mut().map(|gathered| gathered.view_mut().into_view()),
            grid: self.problem.grid(),
            ..Call::new(self.problem.op())
        };
        if call.op == Op::PureMatmul { ctx.synchronize() } else { ctx.barrier() }?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| ctx.run(&call, None))?;
        ctx.synchronize()?;
        Ok(started.elapsed().as_secs_f64() / calls as f64)
    }

    /// What the plan writes to poisoned outputs.
    fn result(&mut self, choice: Option<PlanConfig>) -> Result<Vec<Vec<f32>>> {
        for output in [Some(&mut self.output), self.gathered.as_mut()].into_iter().flatten() {
            fill(&self.ctx, output, |_| f32::NAN)?;
        }
        self.time(choice, 1)?;
        [Some(&self.output), self.gathered.as_ref()]
            .into_iter()
            .flatten()
            .map(|output| read(&self.ctx, output))
            .collect()
    }

    /// The typical size of a result before its bias. A masked column would otherwise hide any error.
    fn scale_of_sums(&mut self) -> Result<f32> {
        let linear = self.linear;
        let (weight, layout, ..) = linear.parts();
        self.linear = Linear::new(weight, layout).uneven(self.problem.uneven());
        let sums = self.result(Some(Strategy::Unfused.into()));
        self.linear = linear;
        Ok(rms(&sums?[0]))
    }

    /// The largest of each value over the ranks that tune together.
    fn worst(&self, mut own: Vec<f64>) -> Result<Vec<f64>> {
        if self.problem.op() == Op::PureMatmul {
            return Ok(own);
        }
        let bytes: Vec<u8> = own.iter().flat_map(|value| value.to_le_bytes()).collect();
        for theirs in self.ctx.all_gather_bytes(&bytes)? {
            if theirs.len() != bytes.len() {
                return Err(self
                    .ctx
                    .shared
                    .fail(Error::backend("the ranks' backends offer different plans")));
            }
            own.iter_mut()
                .zip(theirs.as_chunks().0)
                .for_each(|(own, &bytes)| *own = own.max(f64::from_le_bytes(bytes)));
        }
        Ok(own)
    }

    /// Every rank ends with the same figures, and so with the same winner.
    fn contest(&mut self, choices: &[PlanConfig]) -> Result<(Option<PlanConfig>, Tuning)> {
        let baseline = self.result(Some(Strategy::Unfused.into()))?;
        let scale = self.scale_of_sums()?;
        let entrants: Vec<_> = [None].into_iter().chain(choices.iter().copied().map(Some)).collect();
        let mut wrong = Vec::new();
        for &choice in &entrants {
            let right = self
                .result(choice)?
                .iter()
                .zip(&baseline)
                .all(|(got, due)| agrees(self.problem.dtype(), got, due, scale));
            wrong.push(f64::from(!right));
        }
        let (mut candidates, mut rejected) = (Vec::new(), Vec::new());
        for (choice, wrong) in entrants.into_iter().zip(self.worst(wrong)?) {
            if wrong == 0.0 { candidates.push(choice) } else { rejected.push(describe(choice)) }
        }
        if candidates.first() != Some(&None) {
            let message = format!("these plans disagree with the unfused one: {}", rejected.join("; "));
            return Err(self.ctx.with_op_and_rank(self.problem.op(), Error::backend(message)));
        }
        rejected
            .iter()
            .for_each(|plan| tracing::warn!("the plan {plan:?} gave a wrong result, and is left out"));

        let once = self.time(None, 1)?;
        let calls = (SAMPLE_SECONDS / self.worst(vec![once])?[0]).clamp(1.0, 1000.0) as usize;
        let mut best = vec![f64::INFINITY; candidates.len()];
        for _ in 0..ROUNDS {
            let round = candidates.iter().map(|&choice| self.time(choice, calls)).collect::<Result<_>>()?;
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
        * match dtype {
            DType::F16 => 5e-3,
            DType::BF16 => 4e-2,
            _ => 2e-5,
        };
    let scale = rms(due).min(scale_of_sums);
    got.iter().zip(due).all(|(&got, &due)| {
        got == due
            || (got.is_nan() && due.is_nan())
            || (due.is_finite() && (got - due).abs() <= tolerance * (due.abs() + scale))
    })
}

fn fill(ctx: &Context, tensor: &mut Tensor, value: impl Fn(usize) -> f32) -> Result<()> {
    fn fill_as<T: Element>(ctx: &Context, tensor: &mut Tensor, value: impl Fn(usize) -> T) -> Result<()> {
        let values = host_vec((0..tensor.shape().iter().product()).map(value))?;
        ctx.copy(crate::TensorView::new(&values, tensor.shape())?, tensor)
    }
    match tensor.dtype() {
        DType::F16 => fill_as(ctx, tensor, |index| f16::from_f32(value(index))),
        DType::BF16 => fill_as(ctx, tensor, |index| bf16::from_f32(value(index))),
        _ => fill_as(ctx, tensor, value),
    }
}

fn read(ctx: &Context, tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(match tensor.dtype() {
        DType::F16 => host_vec(ctx.to_vec::<f16>(tensor)?.into_iter().map(f32::from))?,
        DType::BF16 => host_vec(ctx.to_vec::<bf16>(tensor)?.into_iter().map(f32::from))?,
        _ => ctx.to_vec(tensor)?,
    })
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
