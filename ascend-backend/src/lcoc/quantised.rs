//! The quantised modes of lcoc that give the right values, whatever each rank's scales are.
//!
//! Both need bf16. One takes its scales in the input's dtype, and the other rounds the product before the row's scale
//! multiplies it. f16 has the range for neither, and no rank knows whether its peers' values would fit.

use std::fmt;

use atb_sys::{DataType, LinearParallelParam, QuantType};
use coc_core::quant::{Codes, Packing};
use coc_core::{DType, Error, Op, Problem, Result};

use crate::launcher::Launcher;
use crate::quant::{Rows, StoredWeight, is_w8a8, weight_only_group};
use crate::view::View;

/// The most that the W8A8 kernel's i32 tiles take. The tiling decides that, and may want more for fewer rows.
const ACCUMULATOR_BYTES: usize = 100 << 20;

/// More than any chip has. One that gets no output feature of a weight with grouped offsets divides by zero.
const VECTOR_CORES: usize = 64;

/// lcoc's inputs in their order: x, the weight, its offsets and scales, and the bias or the per-token scales.
pub type Inputs = [Option<View>; 5];

#[derive(Clone, Copy, PartialEq)]
pub enum QuantMode {
    /// W8A16. Without groups, `group` is 0.
    WeightOnly { group: usize },
    /// W8A8, with static scales too: only a row's own scale can carry its NaN.
    PerToken,
}

impl QuantMode {
    /// The mode for a problem whose weight is quantised, by what all ranks share.
    pub fn of(problem: &Problem) -> Option<Self> {
        let (format, k, op) = (problem.shared_format()?, problem.shared_k()?, problem.op());
        if problem.dtype() != DType::BF16 || format.codes != Codes::Int8 {
            return None;
        }
        let leaves_cores_idle =
            format.group.is_some() && format.has_zero_point && problem.shared_n()? < VECTOR_CORES;
        match format.input {
            None if leaves_cores_idle => None,
            None if matches!(op, Op::MatmulAllReduce | Op::MatmulReduceScatter | Op::AllGatherMatmul) => {
                weight_only_group(&format, k).map(|group| Self::WeightOnly { group })
            }
            Some(input) if op == Op::MatmulAllReduce && is_w8a8(&format, k) && !input.has_zero_point => {
                Some(Self::PerToken)
            }
            _ => None,
        }
    }

    pub fn configure(self, param: &mut LinearParallelParam) {
        param.trans_weight = true;
        match self {
            Self::WeightOnly { group: 0 } => param.quant_type = QuantType::PER_CHANNEL,
            Self::WeightOnly { group } => {
                (param.quant_type, param.quant_group_size) = (QuantType::PER_GROUP, group as i32);
            }
            Self::PerToken => {
                (param.quant_type, param.out_data_type) = (QuantType::PER_TOKEN, DataType::BF16)
            }
        }
    }

    /// What `inputs` gives, with only the shapes.
    pub fn outline(self, problem: &Problem, input: View, weight: View) -> Result<Inputs> {
        let ((packing, stored), (m, k, n)) = (stored(problem, weight)?, problem.extents());
        let shaped = |dtype, rows, cols| View::dense(input.ptr, dtype, [1, rows, cols]);
        Ok(match self {
            Self::WeightOnly { .. } => {
                let table = shaped(input.dtype, n, packing.format.groups(k));
                self.weight_only(input, &stored, (packing.format.has_zero_point.then_some(table), table))
            }
            Self::PerToken => per_token(shaped(DType::I8, m, k), shaped(DType::F32, m, 1), &stored),
        })
    }

    /// Queues what makes lcoc's inputs from the call's.
    pub fn inputs(
        self,
        launcher: &mut Launcher,
        problem: &Problem,
        input: View,
        weight: View,
    ) -> Result<Inputs> {
        let ((packing, stored), dtype) = (stored(problem, weight)?, input.dtype);
        if self != Self::PerToken {
            return Ok(self.weight_only(
                launcher.dense(input, dtype)?,
                &stored,
                stored.tables(launcher, dtype)?,
            ));
        }
        let given = packing.given_bytes().map(|bytes| weight.slice_cols(bytes).ptr);
        let rows = Rows::of(launcher, input, given, &packing)?;
        launcher.set_aside(ACCUMULATOR_BYTES)?;
        Ok(per_token(rows.codes, rows.scales, &stored))
    }

    fn weight_only(
        self,
        input: View,
        weight: &StoredWeight,
        (offsets, scales): (Option<View>, View),
    ) -> Inputs {
        let table =
            |view: View| if self == (Self::WeightOnly { group: 0 }) { view.as_vector() } else { view };
        [Some(input), Some(weight.matrix()), offsets.map(table), Some(table(scales)), None]
    }
}

fn per_token(codes: View, row_scales: View, weight: &StoredWeight) -> Inputs {
    [
        Some(codes),
        Some(weight.matrix()),
        None,
        Some(weight.factors().as_vector()),
        Some(row_scales.as_vector()),
    ]
}

fn stored(problem: &Problem, bytes: View) -> Result<(Packing, StoredWeight)> {
    let packing = problem.packing().ok_or_else(|| Error::backend("the weight is not quantised"))?;
    Ok((packing, StoredWeight::new(bytes.slice_cols(packing.packed_bytes()).ptr, packing)))
}

impl fmt::Display for QuantMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::PerToken { "W8A8 per token" } else { "W8A16" })
    }
}
