//! What a program can ask about its calls and its memory.

use std::fmt;
use std::sync::Weak;

use coc_core::{PlanConfig, Problem, Request, Strategy};

use super::Context;
use super::shared::{Planning, Shared};
use crate::tuning::describe;
use crate::{Device, DeviceMemory, Outline, Result};

/// The plan that a call takes, from [`Context::explain`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The plan in words. The first is `unfused`, `fused` or `overlapped`.
    pub plan: String,
    /// Why. The first word is `pinned`, `tuned`, `reserved` or `default`.
    pub reason: String,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.plan, self.reason)
    }
}

impl Context {
    /// The plan that this handle's calls of exactly the outline's rows take, and why. It is not collective.
    pub fn explain(&self, outline: &Outline) -> Result<Explanation> {
        self.explain_outline(&outline.request)
    }

    /// As `explain`, for the calls that have the options, the rows and the kinds of operand of `outline`.
    #[doc(hidden)]
    pub fn explain_outline(&self, outline: &Request) -> Result<Explanation> {
        let Shared { backend, link, mode, place, .. } = &*self.shared;
        let explain = || {
            let (_guard, problem) = (self.shared.lock()?, Problem::of_outline(*place, outline)?);
            backend.check_supported(&problem)?;
            let config = self.plan_config(&problem);
            if outline.counts.is_some() && self.device() != Device::Cpu {
                let plan = describe(Some(PlanConfig {
                    strategy: Strategy::Unfused,
                    algorithm: config.map_or(0, |it| it.algorithm),
                }));
                return Ok(Explanation {
                    plan,
                    reason: "default: a call with counts has no other plan".to_owned(),
                });
            }
            let strategy = backend.plan(&problem, config)?.strategy();
            let plan = describe(Some(PlanConfig { strategy, ..config.unwrap_or(strategy.into()) }));
            let mut reason = match self.planning {
                Planning::Best => mode.tuned.reason(&problem, &**link),
                Planning::Unfused | Planning::Trial(_) => {
                    "pinned by the program or by COC_UNFUSED".to_owned()
                }
            };
            if config.is_some_and(|config| config.strategy != strategy) {
                reason += &format!("; but {:?} does not suit this call", describe(config));
            }
            Ok(Explanation { plan, reason })
        };
        explain().map_err(|error| self.with_op_and_rank("explain", error))
    }

    /// For the conformance suite: names this rank's device, and says whether it has what its fast plans need.
    #[doc(hidden)]
    pub fn site(&self) -> String {
        self.shared.backend.site()
    }

    /// The memory that this context, and the meshes made from it, hold on the device. Ask after the reservations,
    /// and before sizing a KV cache. It is not collective, and does not wait.
    pub fn device_memory(&self) -> DeviceMemory {
        self.shared.device_memory()
    }
}

impl Shared {
    fn device_memory(&self) -> DeviceMemory {
        let mut all = self.backend.memory();
        let parts = Vec::from_iter(self.layers.parts.lock().iter().filter_map(Weak::upgrade));
        for part in parts.iter().map(|part| part.device_memory()) {
            all.workspace += part.workspace;
            all.buffers += part.buffers;
            all.libraries += part.libraries;
        }
        all
    }
}
