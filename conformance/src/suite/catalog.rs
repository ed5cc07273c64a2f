//! Which checks a backend gets.

use coc_ops::{Backend, DType, Op};

use super::check::{Body, Check, Requirements};
use super::check_run::{Listed, is_exact};
use super::{Suite, aborts, collectives, engine, fused, kernels, known_faults, refusals};

const NOTHING: Requirements = Requirements { gemm: false, peers: false, default_mode: false };
const GEMM: Requirements = Requirements { gemm: true, ..NOTHING };
const PEERS: Requirements = Requirements { peers: true, ..GEMM };
const ENGINE: Requirements = Requirements { default_mode: true, ..GEMM };

impl Suite {
    /// The checks that apply to this backend and reduction.
    pub fn checks(&self) -> Vec<Check> {
        let (mut checks, backend) = (Vec::new(), self.ctx.backend());
        for &dtype in DType::FLOATS {
            let mut add = |name: &str, needs: Requirements, body: Body| {
                checks.push(Check { name: format!("{name} {dtype}"), dtype, needs, body });
            };
            for op in Op::FUSED {
                add(op.name(), GEMM, Box::new(move |run| fused::random_calls(run, op)));
            }
            // Some checks are costly or close domains, and take the same path in every dtype. Those run in one.
            let once = dtype == DType::BF16;
            let families: &[(bool, &[Listed], Requirements)] = &[
                (true, fused::CHECKS, GEMM),
                (true, fused::OVERLAPPED, PEERS),
                (true, collectives::CHECKS, NOTHING),
                (true, known_faults::CHECKS, GEMM),
                (is_exact(&self.ctx), fused::REPEATABLE, GEMM),
                (is_exact(&self.ctx), known_faults::EXACT_SUMS, GEMM),
                (true, kernels::GEMMS, GEMM),
                #[cfg(feature = "cuda")]
                (backend == Backend::Cuda, kernels::CUDA, GEMM),
                (true, kernels::ELEMENTWISE, NOTHING),
                (once, fused::LARGE, GEMM),
                (once && backend != Backend::Cpu, fused::PREFILL, ENGINE),
                (once, engine::CHECKS, ENGINE),
                (once && backend != Backend::Cpu, engine::STREAMS, ENGINE),
                #[cfg(feature = "cuda")]
                (once && backend == Backend::Cuda, super::graphs::CHECKS, ENGINE),
                #[cfg(feature = "cuda")]
                (
                    once && backend == Backend::Cuda,
                    super::graphs::OVERLAPPED,
                    Requirements { peers: true, ..ENGINE },
                ),
                (once, refusals::BY_ALL, GEMM),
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
