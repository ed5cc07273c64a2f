//! Which checks a backend gets, and what it is expected to support.

use coc_ops::{Backend, DType, Op};

use super::{
    Body, Check, Listed, Suite, aborts, collectives, engine, fused, is_exact, kernels, known_faults, refusals,
};

/// What a check needs.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// It multiplies matrices of its dtype.
    products: bool,
    /// It tests nothing on one rank.
    pub peers: bool,
    /// It runs in the mode that engines use, where a device call does not wait for the other ranks.
    pub default_mode: bool,
}

const NOTHING: Needs = Needs { products: false, peers: false, default_mode: false };
const PRODUCTS: Needs = Needs { products: true, ..NOTHING };
const PEERS: Needs = Needs { peers: true, ..PRODUCTS };
const ENGINE: Needs = Needs { default_mode: true, ..PRODUCTS };

impl Check {
    /// Whether the backend's manual says that it cannot run this check. Anywhere else that is a failure.
    pub(super) fn may_be_unsupported(&self, backend: Backend) -> bool {
        backend == Backend::Ascend && self.dtype == DType::F32 && self.needs.products
    }
}

impl Suite {
    /// The checks that apply to this backend and reduction.
    pub fn checks(&self) -> Vec<Check> {
        let (mut checks, backend) = (Vec::new(), self.ctx.backend());
        for &dtype in DType::ALL {
            let mut add = |name: &str, needs: Needs, body: Body| {
                checks.push(Check { name: format!("{name} {dtype}"), dtype, needs, body });
            };
            for op in Op::FUSED {
                add(op.name(), PRODUCTS, Box::new(move |trial| fused::random_calls(trial, op)));
            }
            // These move much data or close domains, and no dtype takes another path through them.
            let once = dtype == DType::BF16;
            let families: &[(bool, &[Listed], Needs)] = &[
                (true, fused::CHECKS, PRODUCTS),
                (true, fused::OVERLAPPED, PEERS),
                (true, collectives::CHECKS, NOTHING),
                (true, known_faults::CHECKS, PRODUCTS),
                (is_exact(&self.ctx), fused::REPEATABLE, PRODUCTS),
                (is_exact(&self.ctx), known_faults::EXACT_SUMS, PRODUCTS),
                (true, kernels::PRODUCTS, PRODUCTS),
                #[cfg(feature = "cuda")]
                (backend == Backend::Cuda, kernels::CUDA, PRODUCTS),
                (true, kernels::ELEMENTWISE, NOTHING),
                (once, fused::LARGE, PRODUCTS),
                (once && backend != Backend::Cpu, fused::PREFILL, ENGINE),
                (once, engine::CHECKS, ENGINE),
                (once && backend != Backend::Cpu, engine::STREAMS, ENGINE),
                #[cfg(feature = "cuda")]
                (once && backend == Backend::Cuda, super::graphs::CHECKS, ENGINE),
                #[cfg(feature = "cuda")]
                (
                    once && backend == Backend::Cuda,
                    super::graphs::OVERLAPPED,
                    Needs { peers: true, ..ENGINE },
                ),
                (once, refusals::BY_ALL, PRODUCTS),
                (once, refusals::BY_SOME, PEERS),
                (once, aborts::CHECKS, PEERS),
            ];
            for &(_, listed, needs) in families.iter().filter(|(applies, ..)| *applies) {
                listed.iter().for_each(|&(name, body)| add(name, needs, Box::new(body)));
            }
        }
        checks
    }
}
