//! Checking and timing plans on operands of our own, for `reserve` and `tune`.

mod noise;
mod sample;

use coc_core::{ByRole, Local, Need, PlanConfig, Problem, Request, Role, Spec, Strategy, require};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use super::shared::Planning;
use crate::{Activation, Error, Result, Tensor};
use sample::{Folds, Sample};

/// The caller's outline of a call, completed with operands of our own. Every rank ends with the same findings.
pub(super) struct Trial<'a> {
    /// A handle whose calls are neither counted nor recorded.
    ctx: Context,
    /// It may have fewer rows than the operands.
    problem: Problem,
    outline: &'a Request<'a>,
    own: ByRole<Option<Tensor>>,
    /// Absent if results are compared whole.
    folds: Option<Folds>,
    /// The typical size of a result before its bias, once it is known. A masked column would otherwise hide any error.
    scale_of_sums: Option<f32>,
}

impl<'a> Trial<'a> {
    /// Refuses the calls that no trial can make.
    pub fn admit(problem: &Problem) -> Result<()> {
        let (op, dtype) = (problem.op(), problem.dtype());
        require!(op.pattern().local != Local::UserKernel, "{op} cannot be tuned: its time is your kernel's")?;
        require!(dtype.float().is_ok(), "only calls in f16, bf16 and f32 can be tuned, not in {dtype}")
    }

    /// A trial that reads the operands which the outline has, and compares every element.
    pub fn thorough(ctx: &Context, problem: Problem, outline: &'a Request<'a>) -> Result<Self> {
        Self::new(ctx.clone(), problem, outline, |role| outline.operand(role).is_some())
    }

    /// A trial on the context's own stream, that compares large results in folded form. A reservation promises
    /// nothing of its operands' values, so it reads only a quantised weight, which is always valid.
    pub fn quick(ctx: &Context, problem: Problem, outline: &'a Request<'a>) -> Result<Self> {
        let is_given = |role| role == Role::Weight && problem.packing().is_some();
        let trial = Self::new(Context { stream: None, ..ctx.clone() }, problem, outline, is_given)?;
        Ok(Self { folds: Some(Folds::new(&trial.ctx, &problem)?), ..trial })
    }

    fn new(
        ctx: Context,
        problem: Problem,
        outline: &'a Request<'a>,
        is_given: impl Fn(Role) -> bool,
    ) -> Result<Self> {
        Self::admit(&problem)?;
        ctx.shared.backend.check_supported(&problem)?;
        let ctx = Context { planning: Planning::Trial(None), ..ctx };
        let mut own = ByRole::<Option<Tensor>>::default();
        for role in problem.roles().iter().filter(|&role| role.is_written() || !is_given(role)) {
            let Spec { dtype, shape: (rows, cols) } = problem.spec(role);
            let tensor = own[role].insert(ctx.zeros(dtype, &[rows, cols])?);
            // `results` resets the written operands before each run.
            if !role.is_written() {
                noise::reset(&ctx, &problem, role, tensor.view_mut())?;
            }
        }
        Ok(Self { ctx, problem, outline, own, folds: None, scale_of_sums: None })
    }

    /// Makes further calls take `rows` rows, at most as many as at first.
    pub fn set_rows(&mut self, rows: usize) {
        self.problem = self.problem.with_rows(rows);
    }

    /// Queues `calls` calls. `bare` ones leave out the optional operands and the activation.
    fn queue(&mut self, config: Option<PlanConfig>, calls: usize, bare: bool) -> Result<()> {
        let ctx = Context { planning: Planning::Trial(config), ..self.ctx.clone() };
        let op = self.problem.op();
        let mut request = Request::new(op);
        request.options = self.outline.options;
        if bare {
            (request.options.activation, request.options.norm) = (Activation::None, None);
        }
        for (role, own) in Role::all().zip(&mut self.own.0) {
            match (own, self.outline.operand(role)) {
                _ if bare && role.need(op) == Need::Optional => {}
                (Some(own), _) => {
                    _ = request.write(role, own.view_mut().slice_rows(rows_of(&self.problem, role))?)
                }
                (None, Some(given)) => _ = request.read(role, given),
                (None, None) => {}
            }
        }
        (0..calls).try_for_each(|_| ctx.execute(&mut request))
    }

    fn sample(&self, role: Role) -> Result<Option<Sample>> {
        let Some(tensor) = &self.own[role] else { return Ok(None) };
        let result = tensor.view().slice_rows(rows_of(&self.problem, role))?;
        Sample::of(&self.ctx, result, self.folds.as_ref()).map(Some)
    }

    /// What the plan leaves in each written operand.
    fn results(&mut self, config: Option<PlanConfig>) -> Result<Vec<Sample>> {
        for (role, tensor) in self.own.present_mut().filter(|(role, _)| role.is_written()) {
            let used = tensor.view_mut().slice_rows(rows_of(&self.problem, role))?;
            noise::reset(&self.ctx, &self.problem, role, used)?;
        }
        self.queue(config, 1, false)?;
        Role::all()
            .filter(|role| role.is_written())
            .filter_map(|role| self.sample(role).transpose())
            .collect()
    }

    fn scale_of_sums(&mut self) -> Result<f32> {
        if self.scale_of_sums.is_none() {
            self.queue(Some(Strategy::Unfused.into()), 1, true)?;
            self.scale_of_sums = self.sample(Role::Output)?.map(|sample| sample.rms());
        }
        Ok(self.scale_of_sums.unwrap_or(0.0))
    }

    /// Whether some rank's sums are neither all 0 nor all NaN. If not, any plan would pass a check.
    pub fn has_signal(&mut self) -> Result<bool> {
        let scale = self.scale_of_sums()?;
        Ok(self.worst(vec![scale.into()])?[0] > 0.0)
    }

    /// Whether each plan gives the unfused one's result on all ranks.
    pub fn check(&mut self, configs: &[Option<PlanConfig>]) -> Result<Vec<bool>> {
        let due = self.results(Some(Strategy::Unfused.into()))?;
        // A norm brings its output to a size of its own.
        let scale = if self.problem.has(Role::NormWeight) { f32::INFINITY } else { self.scale_of_sums()? };
        let mut wrong = Vec::new();
        for &config in configs {
            let (got, dtype) = (self.results(config)?, self.problem.dtype());
            wrong.push(f64::from(!got.iter().zip(&due).all(|(got, due)| got.agrees(due, dtype, scale))));
        }
        Ok(self.worst(wrong)?.into_iter().map(|wrong| wrong == 0.0).collect())
    }

    /// The seconds of a call on each plan: the median of `rounds` interleaved laps of `calls` calls, each on its
    /// slowest rank. The host waits only after the last lap.
    pub fn time(&mut self, configs: &[Option<PlanConfig>], calls: usize, rounds: usize) -> Result<Vec<f64>> {
        let ctx = self.ctx.clone();
        let mut timeline = ctx.shared.backend.timeline(1 + rounds * configs.len())?;
        let mut mark = || {
            let _guard = ctx.shared.lock()?;
            // SAFETY: the caller of `on_stream` promised that the stream stays valid until the work has ended.
            unsafe { timeline.mark(ctx.stream) }
        };
        // This call brings the ranks into step, so that the first lap does not include a late one's delay.
        self.queue(configs[0], 1, false).and_then(|()| mark())?;
        for &config in configs.iter().cycle().take(rounds * configs.len()) {
            self.queue(config, calls, false).and_then(|()| mark())?;
        }
        ctx.synchronize()?;
        let laps = self.worst(timeline.laps()?)?;
        let median = |index: usize| {
            let mut own = Vec::from_iter(laps.iter().skip(index).step_by(configs.len()));
            **own.select_nth_unstable_by(rounds / 2, |a, b| a.total_cmp(b)).1 / calls as f64
        };
        Ok((0..configs.len()).map(median).collect())
    }

    /// The values of the ranks that take part.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        if self.problem.op().is_local() { Ok(vec![own]) } else { self.ctx.all_gather_values(&own) }
    }

    /// The largest of each value over those ranks.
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
}

fn rows_of(problem: &Problem, role: Role) -> std::ops::Range<usize> {
    0..problem.spec(role).shape.0
}
