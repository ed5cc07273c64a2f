//! What the body of a check works with.

use std::fmt::Display;

use coc_core::{NormOptions, Role};
use coc_ops::{Backend, Context, DType, ErrorKind, Explanation, Op, Reduction, Result};

use super::domains::Suite;
use super::random::{CaseSize, random_case};
use crate::case::Case;
use crate::{Expected, Finish, HostTensor, Margins, Outputs, PACKED, Tolerance, run_case};

/// A check's name and body.
pub(super) type Listed = (&'static str, fn(&mut CheckRun) -> Result<()>);

/// One rank's run of a check. A wrong result is recorded, not returned, so that all ranks go on to make
/// the same calls.
pub(super) struct CheckRun<'a> {
    pub suite: &'a Suite,
    pub ctx: &'a Context,
    pub dtype: DType,
    /// The same sequence on all ranks.
    pub rng: fastrand::Rng,
    pub fault: Option<String>,
}

/// Whether sums across ranks are exact, as they always are on the CPU.
pub(super) fn is_exact(ctx: &Context) -> bool {
    ctx.reduction() == Reduction::Exact || ctx.backend() == Backend::Cpu
}

impl CheckRun<'_> {
    /// Records `fault` unless the condition holds. Only the first fault is kept.
    pub fn expect(&mut self, holds: bool, fault: impl Display) {
        if !holds {
            self.fault.get_or_insert_with(|| fault.to_string());
        }
    }

    pub fn expect_values(
        &mut self,
        what: impl Display,
        actual: &HostTensor,
        expected: &[f64],
        tolerance: Tolerance,
    ) {
        let (count, due) = (actual.count(), expected.len());
        if count != due {
            self.expect(false, format_args!("{what}: {count} elements, not {due}"));
        } else if let (wrong, Some(first)) = tolerance.check(actual, |index| expected[index]) {
            self.expect(false, format_args!("{what}: {wrong} wrong elements; {first}"));
        }
    }

    pub fn expect_error(&mut self, result: Result<()>, kind: ErrorKind, words: &[&str]) {
        let fits = result.as_ref().is_err_and(|error| {
            error.kind() == kind && words.iter().all(|word| error.to_string().contains(word))
        });
        self.expect(fits, format_args!("expected a {kind} error that says {words:?}, but got {result:?}"));
    }

    /// A forced plan that does not suit a call gives way to the default one, which would pass for it.
    pub fn expect_peer_plan(&mut self, taken: Explanation) {
        self.expect(taken.plan.starts_with("fused"), format_args!("not the peer kernel but {taken}"));
    }

    /// A seeded case in this check's dtype, the same on all ranks.
    pub fn random_case(&mut self, op: Op, extents: CaseSize, integers: bool) -> Case {
        random_case(&mut self.rng, op, self.dtype, self.ctx.size(), extents, integers)
    }

    pub fn tolerance(&self, scale: f64) -> Tolerance {
        self.tolerance_in(self.dtype, scale)
    }

    pub fn tolerance_in(&self, dtype: DType, scale: f64) -> Tolerance {
        Tolerance::promised(dtype, if is_exact(self.ctx) { Reduction::Exact } else { Reduction::Fast }, scale)
    }

    /// Compares a call's results with `expected`. `narrowest` is the narrowest float that it rounds to, or `None`
    /// if they must match exactly.
    pub fn expect_results(
        &mut self,
        what: impl Display,
        got: &Outputs,
        expected: &Expected,
        narrowest: Option<DType>,
    ) {
        let residual = got.results[Role::Residual].as_ref();
        let is_exact = is_exact(self.ctx);
        self.expect_within(what, got, expected, |actual| match narrowest {
            None => Tolerance::NONE,
            // Only the residual and the output round here, and the reference has rounded an f32 input too.
            Some(_) if is_exact => {
                let earlier = residual.map(HostTensor::dtype).filter(|&dtype| dtype != DType::F32);
                Tolerance::promised(earlier.unwrap_or(actual), Reduction::Exact, 0.0)
            }
            Some(narrowest) => Tolerance::promised(narrowest, Reduction::Fast, 0.0),
        });
    }

    /// `tolerance` gives that of a result by its dtype. Gathered rows are copies, and have none.
    fn expect_within(
        &mut self,
        what: impl Display,
        got: &Outputs,
        expected: &Expected,
        tolerance: impl Fn(DType) -> Tolerance,
    ) {
        for (role, actual) in got.results.present() {
            let tolerance = if role == Role::Gathered { Tolerance::NONE } else { tolerance(actual.dtype()) };
            let (count, due) = (actual.count(), expected.values(role).len());
            if count != due {
                self.expect(false, format_args!("{what}, {role}: {count} elements, not {due}"));
            } else if let (wrong, Some(first)) = expected.check(role, actual, tolerance) {
                self.expect(false, format_args!("{what}, {role}: {wrong} wrong elements; {first}"));
            }
        }
    }

    /// In exact mode, the output must follow from the very values that were written back to the residual.
    pub fn expect_output_of_residual(
        &mut self,
        what: impl Display,
        got: &Outputs,
        norm: Option<(&HostTensor, NormOptions)>,
    ) {
        let Some(residual) = got.results[Role::Residual].as_ref().filter(|_| is_exact(self.ctx)) else {
            return;
        };
        // The scale only excuses f32 subnormals, whose products round coarsely.
        let finish = Finish { norm, ..Finish::default() };
        let (expected, output) =
            (finish.apply(&residual.to_values().values, residual.extents(), 1e-20), got.output());
        if let (_, Some(first)) = expected.check(Role::Output, output, self.tolerance_in(output.dtype(), 0.0))
        {
            self.expect(
                false,
                format_args!("{what}: the output does not follow from the new residual; {first}"),
            );
        }
    }

    /// Compares what `case` gave on `ctx` with the reference. `how` says how it was run.
    pub fn expect_outputs(&mut self, ctx: &Context, case: &Case, how: impl Display, got: &Outputs) {
        let ((m, k, n), expected) = (case.extents(ctx.rank()), case.reference(ctx.rank()));
        let (Case { op, layout, activation, grid, .. }, bias) = (case, case.has(Role::Bias));
        let what = format!("{op} {m}x{k}x{n} {layout}, {activation}, bias {bias}, grid {grid:?}, {how}");
        if case.is_quantised() && !case.exact {
            self.expect_within(&what, got, &expected, |_| case.tolerance(ctx.reduction()));
        } else {
            self.expect_results(&what, got, &expected, (!case.exact).then(|| case.narrowest()));
        }
        let norm = case.ranks[ctx.rank()].operands[Role::NormWeight].as_ref().zip(case.norm);
        self.expect_output_of_residual(what, got, norm);
    }

    /// Runs `case` on `ctx` and compares results and FLOPs with the reference. Returns the output.
    pub fn verify_on(&mut self, ctx: &Context, case: &Case, margins: Margins) -> Result<HostTensor> {
        let (got, (m, k, n)) = (run_case(ctx, case, margins)?, case.extents(ctx.rank()));
        self.expect_outputs(ctx, case, format_args!("margins {margins:?}"), &got);
        let (op, flops) = (case.op, got.flops);
        self.expect(
            flops == (2 * m * k * n) as u64,
            format_args!("{op} {m}x{k}x{n}: {flops} FLOPs were counted"),
        );
        Ok(got.output().clone())
    }

    pub fn verify(&mut self, case: &Case) -> Result<HostTensor> {
        self.verify_on(self.ctx, case, PACKED)
    }

    /// As `margins` if `pitched`, and otherwise none.
    pub fn margins_if(&mut self, pitched: bool) -> Margins {
        if pitched { self.margins() } else { PACKED }
    }

    /// Margins that differ between ranks. Each rank draws only one number from `rng`, so it stays in step.
    pub fn margins(&mut self) -> Margins {
        let mut own = fastrand::Rng::with_seed(self.rng.u64(..) ^ self.ctx.rank() as u64);
        std::array::from_fn(|_| [0, 0, 1, 4][own.usize(..4)])
    }
}
