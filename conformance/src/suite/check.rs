//! One check, and the outcome on which all ranks agree.

use coc_ops::{Backend, Context, DType, ErrorKind, Op, Outline, Result};

use super::check_run::CheckRun;
use super::domains::Suite;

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
    pub(super) dtype: DType,
    pub(super) needs: Requirements,
    pub(super) body: Body,
}

pub(super) type Body = Box<dyn Fn(&mut CheckRun) -> Result<()> + Send + Sync>;

/// What a check needs.
#[derive(Clone, Copy)]
pub(super) struct Requirements {
    /// It multiplies matrices of its dtype.
    pub gemm: bool,
    /// It tests nothing on one rank.
    pub peers: bool,
    /// It runs in the mode that engines use, where a device call does not wait for the other ranks.
    pub default_mode: bool,
    /// It tests CUDA's peer kernel.
    pub arena: bool,
}

impl Check {
    /// Whether the backend's manual says that it cannot run this check. Anywhere else that is a failure.
    fn may_be_unsupported(&self, ctx: &Context) -> bool {
        let is_f32_product = self.dtype == DType::F32 && self.needs.gemm;
        (ctx.backend() == Backend::Ascend && (is_f32_product || self.name.starts_with("graph")))
            || has_only_all_reduces(ctx)
    }
}

/// Whether the ranks share a GPU without NCCL.
fn has_only_all_reduces(ctx: &Context) -> bool {
    let gather = || ctx.explain(&Outline::collective(Op::AllGather, DType::F32, ctx.size(), 1));
    ctx.backend() == Backend::Cuda && gather().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

impl Suite {
    /// Collective. An error means that the domain is closed, and that no further check can run.
    pub fn run(&self, check: &Check, seed: u64) -> Result<Outcome> {
        if check.needs.peers && self.ctx.size() == 1 {
            return Ok(Outcome::Skipped("it needs two ranks or more".to_owned()));
        }
        if check.needs.arena
            && let Some((_, why)) = self.ctx.site().split_once("no peer arena: ")
        {
            return Ok(Outcome::Unsupported(format!("there is no peer arena: {why}")));
        }
        self.attempt(check, seed).inspect_err(|error| self.ctx.abort(&error.to_string()))
    }

    fn attempt(&self, check: &Check, seed: u64) -> Result<Outcome> {
        let ctx = if check.needs.default_mode { self.default_mode()? } else { &self.ctx };
        let mix = |seed: u64, byte| seed.wrapping_mul(31) ^ u64::from(byte);
        let seed = check.name.bytes().fold(seed ^ ctx.size() as u64, mix);
        let rng = fastrand::Rng::with_seed(seed);
        let mut run = CheckRun { suite: self, ctx, dtype: check.dtype, rng, fault: None };
        let unsupported = match (check.body)(&mut run) {
            Ok(()) => None,
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let backend = ctx.backend();
                let fault = format!("the {backend} backend should support this, but: {error}");
                run.expect(check.may_be_unsupported(ctx), fault);
                Some(error.to_string())
            }
            Err(error) => {
                ctx.abort(&error.to_string());
                return Err(error);
            }
        };
        let faults = ctx.all_gather_values(&run.fault)?;
        let first =
            faults.into_iter().enumerate().find_map(|(rank, fault)| Some(format!("rank {rank}: {}", fault?)));
        Ok(first.map(Outcome::Failed).or(unsupported.map(Outcome::Unsupported)).unwrap_or(Outcome::Passed))
    }
}

#[cfg(test)]
mod tests {
    use coc_ops::mock::MockDomains;
    use coc_ops::{Context, Error};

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
