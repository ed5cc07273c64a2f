//! Which checks a backend gets.

use coc_ops::{Backend, DType, Op};

use super::check::{Body, Check, Requirements};
use super::check_run::{Listed, is_exact};
use super::sample::keywords_of;
use super::{
    Suite, aborts, any_dtype, bad_keywords, block_faults, collectives, engine, fused, graphs,
    kernel_epilogues, kernels, keywords, known_faults, plain_sums, quant_calls, quant_faults, quant_values,
    refusals,
};

const NOTHING: Requirements = Requirements { gemm: false, peers: false, default_mode: false, arena: false };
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
            for op in Op::FUSED.into_iter().chain(plain_sums::OPS) {
                let taken = keywords_of(op, dtype).join(", ");
                let name = format!("{op} ({taken})");
                if !op.has_matmul() {
                    add(&name, NOTHING, Box::new(move |run| plain_sums::combinations(run, op)));
                } else if !taken.is_empty() {
                    add(&name, GEMM, Box::new(move |run| keywords::combinations(run, op)));
                }
            }
            for op in Op::FUSED {
                let name = format!("{op} with quantised weights");
                add(&name, GEMM, Box::new(move |run| quant_calls::combinations(run, op)));
            }
            // Some checks are costly or close domains, and take the same path in every dtype. Those run in one.
            let once = dtype == DType::BF16;
            let families: &[(bool, &[Listed], Requirements)] = &[
                (true, fused::CHECKS, GEMM),
                (true, fused::OVERLAPPED, PEERS),
                (true, collectives::CHECKS, NOTHING),
                (true, known_faults::CHECKS, GEMM),
                (true, block_faults::CHECKS, GEMM),
                (is_exact(&self.ctx), fused::REPEATABLE, GEMM),
                (is_exact(&self.ctx), known_faults::EXACT_SUMS, GEMM),
                (once && is_exact(&self.ctx), keywords::REPEATABLE, GEMM),
                (once && is_exact(&self.ctx), block_faults::EXACT_SUMS, GEMM),
                (true, quant_calls::CHECKS, GEMM),
                (dtype != DType::F32, quant_calls::NARROW, GEMM),
                (true, quant_values::CHECKS, GEMM),
                (true, quant_faults::CHECKS, GEMM),
                (true, quant_faults::SHARDS, PEERS),
                (once, quant_calls::ONCE, GEMM),
                (once, quant_values::ONCE, GEMM),
                (once && is_exact(&self.ctx), quant_calls::REPEATABLE, GEMM),
                (dtype != DType::F32 && backend == Backend::Ascend, quant_calls::PREFILL, GEMM),
                (true, kernels::GEMMS, GEMM),
                (true, kernel_epilogues::GEMMS, GEMM),
                #[cfg(feature = "cuda")]
                (backend == Backend::Cuda, kernels::CUDA, GEMM),
                (true, kernels::ELEMENTWISE, NOTHING),
                (true, kernel_epilogues::SUMS, NOTHING),
                (once, fused::LARGE, GEMM),
                (once, keywords::ONCE, GEMM),
                (once, plain_sums::LARGE, NOTHING),
                (once && backend != Backend::Cpu, fused::PREFILL, ENGINE),
                (once, engine::CHECKS, ENGINE),
                (once && backend != Backend::Cpu, engine::STREAMS, ENGINE),
                (once && backend != Backend::Cpu, graphs::CHECKS, ENGINE),
                (once && backend != Backend::Cpu, graphs::OVERLAPPED, Requirements { peers: true, ..ENGINE }),
                #[cfg(feature = "cuda")]
                (once && backend == Backend::Cuda, graphs::PER_THREAD, ENGINE),
                (once && backend == Backend::Ascend, graphs::FUSED, Requirements { peers: true, ..ENGINE }),
                #[cfg(feature = "cuda")]
                (backend == Backend::Cuda, super::peer::CHECKS, Requirements { arena: true, ..PEERS }),
                #[cfg(feature = "cuda")]
                (once && backend == Backend::Cuda, super::peer::ONCE, Requirements { arena: true, ..PEERS }),
                (once, refusals::BY_ALL, GEMM),
                (once, refusals::BY_SOME, PEERS),
                (once, bad_keywords::BY_ALL, GEMM),
                (once, bad_keywords::BY_SOME, PEERS),
                (once, quant_faults::MISMATCHES, PEERS),
                (once, aborts::CHECKS, PEERS),
            ];
            for &(_, listed, needs) in families.iter().filter(|(applies, ..)| *applies) {
                listed.iter().for_each(|&(name, body)| add(name, needs, Box::new(body)));
            }
        }
        for &dtype in DType::ALL {
            let is_float = dtype.float().is_ok() || dtype == DType::F64;
            let name = format!(
                "gathers and copies keep the bits of {} (flat, counts) {dtype}",
                if is_float { "floats" } else { "integers" }
            );
            checks.push(Check { name, dtype, needs: NOTHING, body: Box::new(any_dtype::gathers) });
        }
        checks
    }
}
