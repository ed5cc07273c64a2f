//! The conformance suite. Every rank runs it on its own context, of any backend and any size.

mod aborts;
mod catalog;
mod collectives;
mod domains;
mod engine;
mod fused;
#[cfg(feature = "cuda")]
mod graphs;
mod kernels;
mod known_faults;
mod random;
mod refusals;

use std::fmt::Display;
use std::thread::ScopedJoinHandle;

use coc_ops::{Backend, Context, DType, ErrorKind, Reduction, Result};

use crate::case::Case;
use crate::{HostTensor, Outputs, Tolerance, run_case};
use catalog::Needs;
pub use domains::Suite;
pub use random::{Extents, random_case};

/// How a check ended. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Everything was right.
    Passed,
    /// What was wrong, on the first rank that saw something.
    Failed(String),
    /// Why the backend cannot compute it, where its manual says so.
    Unsupported(String),
    /// Why it would test nothing here.
    Skipped(String),
}

/// One named check.
pub struct Check {
    /// What it checks, and in which dtype.
    pub name: String,
    dtype: DType,
    needs: Needs,
    body: Body,
}

type Body = Box<dyn Fn(&mut Trial) -> Result<()> + Send + Sync>;
type Listed = (&'static str, fn(&mut Trial) -> Result<()>);

/// One rank's run of a check. What is wrong is noted and not returned, so that ranks stay in step.
struct Trial<'a> {
    suite: &'a Suite,
    ctx: &'a Context,
    dtype: DType,
    /// The same sequence on all ranks.
    rng: fastrand::Rng,
    fault: Option<String>,
}

fn is_exact(ctx: &Context) -> bool {
    ctx.reduction() == Reduction::Exact || ctx.backend() == Backend::Cpu
}

/// A thread's result. Its panic goes on in this thread.
fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Suite {
    /// Collective. An error means that the domain is closed, and that no further check can run.
    pub fn run(&self, check: &Check, seed: u64) -> Result<Outcome> {
        if check.needs.peers && self.ctx.size() == 1 {
            return Ok(Outcome::Skipped("it needs two ranks or more".to_owned()));
        }
        self.attempt(check, seed).inspect_err(|error| self.ctx.abort(&error.to_string()))
    }

    fn attempt(&self, check: &Check, seed: u64) -> Result<Outcome> {
        let ctx = if check.needs.default_mode { self.default_mode()? } else { &self.ctx };
        let seed = check
            .name
            .bytes()
            .fold(seed ^ ctx.size() as u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        let rng = fastrand::Rng::with_seed(seed);
        let mut trial = Trial { suite: self, ctx, dtype: check.dtype, rng, fault: None };
        let unsupported = match (check.body)(&mut trial) {
            Ok(()) => None,
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let backend = ctx.backend();
                trial.expect(
                    check.may_be_unsupported(backend),
                    format_args!("the {backend} backend should support this, but: {error}"),
                );
                Some(error.to_string())
            }
            Err(error) => {
                ctx.abort(&error.to_string());
                return Err(error);
            }
        };
        let faults = ctx.all_gather_bytes(trial.fault.unwrap_or_default().as_bytes())?;
        Ok(match faults.iter().enumerate().find(|(_, fault)| !fault.is_empty()) {
            Some((rank, fault)) => {
                Outcome::Failed(format!("rank {rank}: {}", String::from_utf8_lossy(fault)))
            }
            None => unsupported.map_or(Outcome::Passed, Outcome::Unsupported),
        })
    }
}

impl Trial<'_> {
    fn expect(&mut self, holds: bool, fault: impl Display) {
        if !holds {
            self.fault.get_or_insert_with(|| fault.to_string());
        }
    }

    fn expect_values(
        &mut self,
        what: impl Display,
        actual: &HostTensor,
        expected: &[f64],
        tolerance: Tolerance,
    ) {
        if actual.count() != expected.len() {
            return self
                .expect(false, format_args!("{what}: {} elements, not {}", actual.count(), expected.len()));
        }
        let (wrong, first) = tolerance.check(actual, |index| expected[index]);
        self.expect(
            wrong == 0,
            format_args!("{what}: {wrong} wrong elements; {}", first.unwrap_or_default()),
        );
    }

    fn expect_error(&mut self, result: Result<()>, kind: ErrorKind, words: &[&str]) {
        let fits = result.as_ref().is_err_and(|error| {
            error.kind() == kind && words.iter().all(|word| error.to_string().contains(word))
        });
        self.expect(fits, format_args!("expected a {kind} error that says {words:?}, but got {result:?}"));
    }

    fn tolerance(&self, scale: f64) -> Tolerance {
        Tolerance::promised(
            self.dtype,
            if is_exact(self.ctx) { Reduction::Exact } else { Reduction::Fast },
            scale,
        )
    }

    /// Compares what `case` gave on `ctx` with the reference. `how` says how it was run.
    fn expect_outputs(&mut self, ctx: &Context, case: &Case, how: impl Display, got: &Outputs) {
        let ((m, k, n), expected) = (case.extents(ctx.rank()), case.reference(ctx.rank()));
        let (op, layout, activation, bias) =
            (case.op, case.layout, case.activation, case.ranks[0].bias.is_some());
        let what =
            format!("{op} {m}x{k}x{n} {layout}, {activation}, bias {bias}, grid {:?}, {how}", case.grid);
        let tolerance = if case.exact { Tolerance::NONE } else { self.tolerance(expected.scale) };
        self.expect_values(&what, &got.output, &expected.output.values, tolerance);
        if let Some(gathered) = &got.gathered {
            self.expect_values(
                format_args!("{what}, gathered"),
                gathered,
                &expected.gathered.values,
                Tolerance::NONE,
            );
        }
    }

    /// Runs `case` on `ctx` and compares results and FLOPs with the reference. Returns the output.
    fn verify_on(&mut self, ctx: &Context, case: &Case, margins: [usize; 4]) -> Result<HostTensor> {
        let (got, (m, k, n)) = (run_case(ctx, case, margins)?, case.extents(ctx.rank()));
        self.expect_outputs(ctx, case, format_args!("margins {margins:?}"), &got);
        self.expect(
            got.flops == (2 * m * k * n) as u64,
            format_args!("{} {m}x{k}x{n}: {} FLOPs were counted", case.op, got.flops),
        );
        Ok(got.output)
    }

    fn verify(&mut self, case: &Case) -> Result<HostTensor> {
        self.verify_on(self.ctx, case, [0; 4])
    }

    /// Margins that differ between ranks, drawn so that all ranks' generators stay in step.
    fn margins(&mut self) -> [usize; 4] {
        let mut own = fastrand::Rng::with_seed(self.rng.u64(..) ^ self.ctx.rank() as u64);
        std::array::from_fn(|_| [0, 0, 1, 4][own.usize(..4)])
    }
}

#[cfg(test)]
mod tests {
    use coc_ops::Error;
    use coc_ops::mock::MockDomains;

    use super::*;

    #[test]
    fn what_a_backend_should_support_fails_if_it_is_unsupported() {
        let outcomes = MockDomains::new(2).run(|ctx| {
            let suite = Suite::new(ctx, Context::builder());
            let body: Body = Box::new(|_| Err(Error::unsupported("no such kernel")));
            suite.run(&Check { body, ..suite.checks().remove(0) }, 0).unwrap()
        });
        let fault = "rank 0: the cpu backend should support this, but: no such kernel";
        assert_eq!(outcomes.unwrap(), vec![Outcome::Failed(fault.to_owned()); 2]);
    }
}
