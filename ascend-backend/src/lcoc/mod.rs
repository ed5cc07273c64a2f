//! ATB's fused kernels: which problems they take, and how a call reaches them.
//!
//! They can be captured as they are. A launch carries its tiling in its arguments, and each kernel resets its own flags
//! on the device. Only the small all-reduce takes a number from the host, and no plan runs that.

mod forming;
mod peers;
mod quantised;
mod registry;

use std::fmt;

use atb_sys::{Api, ParallelType, Param, Tensor, TwoDimTpInfo, is_small_all_reduce};
use coc_core::{
    Activation, ByRole, Matrix, Op, Options, Problem, Reduction, Result, Role, Spec, WeightLayout,
};

pub use forming::join;
use quantised::{Inputs, QuantMode};
pub use registry::LcocGroup;

use crate::gemm::may_round_before;
use crate::launcher::{Launcher, OperationCache};
use crate::libraries::Checked;
use crate::npu::Npu;
use crate::sum;
use crate::view::{View, placeholder};

/// Setup's statuses for a shape that no tiling fits, and for one past the kernel's limits.
const SHAPE_REFUSALS: [i32; 2] = [4, 17];
/// The kernels pad rows to this many 16-bit elements, and count elements in 32 bits.
const ROW_ALIGNMENT: usize = 256;
/// The operands that a plan applies. Those that lcoc lacks, or would need in 16 bits, follow it in a sum kernel.
const ROLES: [Role; 7] =
    [Role::Input, Role::Weight, Role::Bias, Role::NormWeight, Role::Residual, Role::Output, Role::Gathered];

pub struct LcocPlan {
    problem: Problem,
    quant: Option<QuantMode>,
    /// Whether lcoc's kernel adds the bias.
    adds_bias: bool,
    /// Always `Param::LinearParallel`.
    param: Param,
}

impl LcocPlan {
    /// The plan, unless lcoc cannot or must not run `problem`. All ranks decide alike.
    #[allow(clippy::wildcard_enum_match_arm, reason = "an op that lcoc lacks takes a composed plan")]
    pub fn new(group: &LcocGroup, problem: &Problem) -> Option<Self> {
        let (op, (m, k, n), place) = (problem.op(), problem.extents(), problem.place());
        // Every option is named, so that lcoc cannot ignore a new one. The sum kernel applies the epilogue and the norm.
        let Options {
            packing,
            in_panels: _,
            layout,
            activation: _,
            gated: _,
            norm: _,
            uneven,
            grid,
            partial: _,
            divided_dim: _,
        } = problem.options();
        let quant = if packing.is_some() { Some(QuantMode::of(problem)?) } else { None };
        let adds_bias =
            problem.has(Role::Bias) && !problem.wide()[Role::Bias] && quant != Some(QuantMode::PerToken);
        let parallel_type = match op {
            Op::MatmulAllReduce if !is_small_all_reduce(place.size, (m, k, n)) => {
                ParallelType::LINEAR_ALL_REDUCE
            }
            Op::MatmulReduceScatter => ParallelType::LINEAR_REDUCE_SCATTER,
            Op::AllGatherMatmul | Op::AllGatherMatmulV2 => ParallelType::ALL_GATHER_LINEAR,
            // Its kernel adds a bias out of bounds.
            Op::AllGatherMatmulReduceScatter if group.has_two_dim && !problem.has(Role::Bias) => {
                ParallelType::ALL_GATHER_LINEAR_REDUCE_SCATTER
            }
            _ => return None,
        };
        let has_equal_blocks = grid.is_some() || op == Op::MatmulAllReduce || m.is_multiple_of(place.size);
        // lcoc rounds the product to 16 bits, and then sums and adds the bias in those.
        let may_round = !problem.needs_f32_result()
            && (!op.sums() || place.reduction == Reduction::Fast)
            && may_round_before(&problem.epilogue(0..n, |_, _, _| ()), place.reduction);
        // Whether ATB pads an int8 weight rests on its layout, which ranks need not share. So all assume that it does.
        let alignment = if quant == Some(QuantMode::PerToken) { 2 * ROW_ALIGNMENT } else { ROW_ALIGNMENT };
        let [padded_k, padded_n] = [k, n].map(|extent| extent.next_multiple_of(alignment));
        let largest = (m.saturating_mul(padded_k.max(padded_n))).max(padded_k.saturating_mul(padded_n));
        let suits = !uneven
            && problem.roles().are_among(&ROLES)
            && ![m, k, n].contains(&0)
            && has_equal_blocks
            && may_round
            && i32::try_from(largest).is_ok();
        suits.then(|| {
            let mut param = group.param(parallel_type);
            param.trans_weight = layout == WeightLayout::Nk;
            param.has_residual = adds_bias;
            param.keep_intermediate = problem.has(Role::Gathered);
            param.two_dim_tp_info = grid.map(|grid| TwoDimTpInfo {
                ag_dim: grid.ag_dim() as u16,
                rs_dim: grid.rs_dim() as u16,
                inner_dim_is_ag: grid.inner_dim_is_ag(),
            });
            if let Some(mode) = quant {
                mode.configure(&mut param);
            }
            Self { problem: *problem, quant, adds_bias, param: Param::LinearParallel(param) }
        })
    }

    /// Asks ATB whether it takes this shape. The answer rests on the shape, the chip and the library,
    /// which the ranks of a group share, and asking contacts no peer once the group is formed.
    ///
    /// # Safety
    ///
    /// The device must be current.
    pub unsafe fn is_accepted(&self, npu: &Npu, operations: &mut OperationCache) -> Result<bool> {
        let view = |role: Role| {
            let (rows, cols) = self.problem.spec(role).shape;
            let cols = if role == Role::Output { self.problem.extents().2 } else { cols };
            View::from(placeholder(role as usize, self.problem.dtype(), (rows, cols), true))
        };
        let (input, weight) = (view(Role::Input), view(Role::Weight));
        let factors = match self.quant {
            Some(mode) => mode.outline(&self.problem, input, weight)?,
            None => [Some(input), Some(weight), None, None, None],
        };
        let (inputs, count) = self.with_bias(factors, view(Role::Bias));
        let tensor = |view: &Option<View>| view.map_or(Ok(Tensor::ABSENT), |view| view.for_atb());
        let inputs = inputs[..count].iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let outputs = [Role::Output, Role::Gathered].map(view);
        let outputs = outputs[..self.output_count()].iter().map(View::for_atb).collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller has made the device current.
        let error = match unsafe { operations.setup(npu, &self.param, &inputs, &outputs) } {
            Ok(_) => return Ok(true),
            Err(error) => error,
        };
        let is_refusal = matches!(error, atb_sys::Error::Refused(_))
            || error.code(Api::Atb).is_some_and(|code| SHAPE_REFUSALS.contains(&code));
        if !is_refusal {
            return Err(error).checked();
        }
        tracing::debug!("taking the composed plan for {:?}: {error}", self.problem);
        Ok(false)
    }

    /// ATB's inputs, and how many there are. The bias follows the last of the product's `factors`.
    fn with_bias(&self, mut factors: Inputs, bias: View) -> (Inputs, usize) {
        let count = factors.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if self.adds_bias {
            factors[count] = Some(bias);
        }
        (factors, count + usize::from(self.adds_bias))
    }

    /// ATB's outputs are the product and perhaps the gathered input.
    fn output_count(&self) -> usize {
        1 + usize::from(self.problem.has(Role::Gathered))
    }

    /// Operands that have only their shapes, with gaps between their rows.
    pub fn placeholders(&self) -> ByRole<Matrix> {
        ByRole::from_fn(|role| {
            let Spec { dtype, shape } = self.problem.spec(role);
            placeholder(role as usize, dtype, shape, false)
        })
    }

    /// Queues the call. Operands that are f32, or have gaps between their rows, pass through dense 16-bit copies.
    pub fn run(&self, launcher: &mut Launcher, operands: &ByRole<Matrix>) -> Result<()> {
        let [input, weight, bias, output, gathered] =
            [Role::Input, Role::Weight, Role::Bias, Role::Output, Role::Gathered]
                .map(|role| View::from(operands[role]));
        let (problem, output_count) = (&self.problem, self.output_count());
        let (dtype, [_, rows, cols], n) = (problem.dtype(), output.dims, problem.extents().2);
        let factors = match self.quant {
            Some(mode) => mode.inputs(launcher, problem, input, weight)?,
            None => {
                [Some(launcher.dense(input, dtype)?), Some(launcher.dense(weight, dtype)?), None, None, None]
            }
        };
        let (inputs, input_count) = self.with_bias(factors, bias);
        // Without a norm, the output may be the residual.
        let fits_output = cols == n && (!problem.has(Role::Residual) || problem.has(Role::NormWeight));
        let product = if fits_output {
            launcher.dense_target(output, dtype)?
        } else {
            launcher.temporary(dtype, [1, rows, n])?
        };
        let stack = if output_count == 2 { launcher.dense_target(gathered, dtype)? } else { gathered };
        launcher.atb(&self.param, &inputs[..input_count], &[product, stack][..output_count])?;
        launcher.copy(stack, gathered)?;
        let product = Matrix::packed(product.ptr, dtype, rows, n);
        let mut rest = problem.finish(product, 0..rows, 0..cols, |role, _, _| operands[role]);
        rest.epilogue.bias.take_if(|_| self.adds_bias);
        sum::run(launcher, &rest, problem.place().reduction)
    }
}

impl fmt::Display for LcocPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fused: lcoc")?;
        if let Param::LinearParallel(param) = &self.param {
            write!(f, " type {} in domain {}", param.parallel_type.0, param.comm_domain)?;
        }
        self.quant.map_or(Ok(()), |mode| write!(f, ", {mode}"))?;
        let (problem, Options { activation, gated, .. }) = (&self.problem, self.problem.options());
        let steps: [(bool, &dyn fmt::Display); 5] = [
            (problem.has(Role::Bias) && !self.adds_bias, &"bias"),
            (activation != Activation::None, &activation),
            (gated, &"gate"),
            (problem.has(Role::Residual), &"residual"),
            (problem.has(Role::NormWeight), &"norm"),
        ];
        steps.iter().filter(|(is_taken, _)| *is_taken).try_for_each(|(_, step)| write!(f, ", then {step}"))
    }
}

#[cfg(test)]
mod tests {
    use coc_core::{DType, Device, Linear, RankInfo, TensorView};

    use super::*;

    /// Whether an all-reduce of this shape is left to lcoc, for each layout.
    fn takes(size: usize, m: usize, k: usize, n: usize) -> [bool; 2] {
        let place = RankInfo { rank: 0, size, device: Device::Ascend(0), reduction: Reduction::Fast };
        let (domain, has_two_dim) = ("1".into(), true);
        let group = LcocGroup { domain, nonce: 0, rank: 0, size, device: 0, threads: false, has_two_dim };
        [(WeightLayout::Kn, (k, n)), (WeightLayout::Nk, (n, k))].map(|(layout, shape)| {
            // SAFETY: only its shape is used.
            let weight = unsafe {
                TensorView::from_matrix(placeholder(0, DType::F16, shape, true), place.device, None)
            };
            let problem = Problem::of_outline(
                place,
                &Linear::new(weight, layout).outline(Op::MatmulAllReduce, m, None),
            );
            LcocPlan::new(&group, &problem.unwrap()).is_some()
        })
    }

    #[test]
    fn small_all_reduces_are_composed_up_to_lcocs_own_bounds() {
        for (sizes, small, larger) in [
            ([2, 4], (96, 8192, 8192), [(97, 8192, 8192), (1, 8193, 1)]),
            ([8, 16], (512, 28_672, 8192), [(513, 28_672, 8192), (512, 28_672, 8193)]),
            ([8, 16], (1024, 1024, 8192), [(1025, 1024, 8192), (1024, 1025, 8192)]),
        ] {
            for size in sizes {
                assert_eq!(takes(size, small.0, small.1, small.2), [false; 2], "{small:?} on {size}");
                assert!(
                    larger.iter().all(|&(m, k, n)| takes(size, m, k, n) == [true; 2]),
                    "{larger:?} on {size}"
                );
            }
        }
    }

    #[test]
    fn shapes_that_overflow_32_bits_are_composed_whatever_the_layout() {
        assert_eq!(takes(2, 493_447, 4097, 256), [true; 2]);
        for (m, k, n) in
            [(493_448, 4097, 256), (1_000_000, 4097, 256), (1, 21_505, 99_840), (65_536, 256, 32_768)]
        {
            assert_eq!(takes(2, m, k, n), [false; 2], "{m} x {k} x {n}");
        }
    }
}
