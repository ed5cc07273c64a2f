//! The conformance suite. Every rank runs it on its own context, of any backend and any size.

mod collectives;
mod fused;
#[cfg(feature = "cuda")]
mod graphs;
mod known_faults;
mod random;
mod refusals;

use std::fmt::Display;

use coc_ops::{Backend, Context, DType, ErrorKind, Op, Reduction, Result};

use crate::case::Case;
use crate::{HostTensor, Tolerance, run_case};
pub use random::{Extents, random_case};

/// How a check ended. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Everything was right.
    Passed,
    /// What was wrong, on the first rank that saw something.
    Failed(String),
    /// Why the backend cannot compute it.
    Unsupported(String),
}

/// One named check.
pub struct Check {
    /// What it checks, and in which dtype.
    pub name: String,
    dtype: DType,
    body: Body,
}

type Body = Box<dyn Fn(&mut Trial) -> Result<()> + Send + Sync>;
type Listed = (&'static str, fn(&mut Trial) -> Result<()>);

/// One rank's run of a check. What is wrong is noted and not returned, so that ranks stay in step.
struct Trial<'a> {
    ctx: &'a Context,
    dtype: DType,
    /// The same sequence on all ranks.
    rng: fastrand::Rng,
    fault: Option<String>,
}

/// The checks that apply to `ctx`. It must compare calls across ranks: on a device, in checked mode.
pub fn checks(ctx: &Context) -> Vec<Check> {
    let mut checks = Vec::new();
    for &dtype in DType::ALL {
        let mut add =
            |name: &str, body: Body| checks.push(Check { name: format!("{name} {dtype}"), dtype, body });
        for op in Op::FUSED {
            add(op.name(), Box::new(move |trial| fused::random_calls(trial, op)));
        }
        let exact_only = if is_exact(ctx) { known_faults::EXACT_SUMS } else { &[] };
        // These move much data or close domains, and no dtype takes another path through them.
        let once = if dtype == DType::BF16 { [fused::LARGE, refusals::CHECKS].concat() } else { Vec::new() };
        for (name, body) in
            [fused::CHECKS, collectives::CHECKS, known_faults::CHECKS, exact_only, &once].concat()
        {
            add(name, Box::new(body));
        }
        #[cfg(feature = "cuda")]
        if ctx.backend() == Backend::Cuda && dtype == DType::BF16 {
            graphs::CHECKS.iter().for_each(|&(name, body)| add(name, Box::new(body)));
        }
    }
    checks
}

fn is_exact(ctx: &Context) -> bool {
    ctx.reduction() == Reduction::Exact || ctx.backend() == Backend::Cpu
}

impl Check {
    /// Collective. An error means that the domain is closed, and that no further check can run.
    pub fn run(&self, ctx: &Context, seed: u64) -> Result<Outcome> {
        let seed = self
            .name
            .bytes()
            .fold(seed ^ ctx.size() as u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        let mut trial = Trial { ctx, dtype: self.dtype, rng: fastrand::Rng::with_seed(seed), fault: None };
        let unsupported = match (self.body)(&mut trial) {
            Ok(()) => None,
            Err(error) if error.kind() == ErrorKind::Unsupported => Some(error.to_string()),
            Err(error) => {
                ctx.abort(&error.to_string());
                return Err(error.context(&self.name));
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

    /// In exact mode, all ranks of an all-reduce must have the same bits.
    fn expect_same_on_all_ranks(&mut self, actual: &HostTensor) -> Result<()> {
        let all = self.ctx.all_gather_bytes(&actual.to_bytes())?;
        self.expect(!is_exact(self.ctx) || all[0] == all[self.ctx.rank()], "the bits differ from rank 0's");
        Ok(())
    }

    fn tolerance(&self, scale: f64) -> Tolerance {
        Tolerance::promised(
            self.dtype,
            if is_exact(self.ctx) { Reduction::Exact } else { Reduction::Fast },
            scale,
        )
    }

    /// Runs `case` on `ctx` and compares results and FLOPs with the reference. Returns the output.
    fn verify_on(&mut self, ctx: &Context, case: &Case, margins: [usize; 4]) -> Result<HostTensor> {
        let got = run_case(ctx, case, margins)?;
        let ((m, k, n), expected) = (case.extents(ctx.rank()), case.reference(ctx.rank()));
        let (op, layout, activation, bias) =
            (case.op, case.layout, case.activation, case.ranks[0].bias.is_some());
        let what = format!(
            "{op} {m}x{k}x{n} {layout}, {activation}, bias {bias}, margins {margins:?}, grid {:?}",
            case.grid
        );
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
        self.expect(
            got.flops == (2 * m * k * n) as u64,
            format_args!("{what}: {} FLOPs were counted", got.flops),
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
