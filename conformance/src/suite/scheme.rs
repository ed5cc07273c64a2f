//! The ways to quantise a linear.

use std::fmt;

use coc_core::quant::Codes;
use coc_ops::{DType, InputQuant};
use fastrand::Rng;

use super::random::CaseSize;
use crate::case::RankTensors;
use crate::quant::{QuantOptions, QuantTensors};
use crate::{HostTensor, e4m3};

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Grain {
    Tensor,
    Channel,
    /// Output and input features. With one output feature, it is a group along K.
    Block(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Input {
    AsItIs,
    Dynamic(InputQuant),
    Static(InputQuant),
    /// Static int8 with a zero point.
    Shifted,
}

/// A format, without its data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scheme {
    pub codes: Codes,
    pub zero_point: bool,
    pub grain: Grain,
    pub input: Input,
}

pub(super) const INT8: InputQuant = InputQuant::Int8;
pub(super) const FP8: InputQuant = InputQuant::Fp8;

impl Grain {
    pub const KINDS: usize = 6;

    /// A grain of each kind. Some kinds have several sizes.
    pub fn of_kind(rng: &mut Rng, kind: usize) -> Self {
        let kinds = [
            Self::Tensor,
            Self::Channel,
            Self::Block(1, [1, 3, 7, 16, 24, 33][rng.usize(..6)]),
            Self::Block(1, 32 << rng.usize(..3)),
            Self::Block(rng.usize(2..20), rng.usize(2..40)),
            Self::Block(128, 128),
        ];
        kinds[kind % Self::KINDS]
    }

    /// `extents` with room for more than one block. Aligned extents stay so, and others keep a partial block.
    pub fn widen(self, extents: CaseSize) -> CaseSize {
        let Self::Block(rows, cols) = self else { return extents };
        let widened = |extent: usize, block: usize| match extent {
            _ if extent == 0 || extent > block || block < 32 => extent,
            _ if extent.is_multiple_of(16) => 2 * block,
            _ => block + extent,
        };
        CaseSize { k: widened(extents.k, cols), n: widened(extents.n, rows), ..extents }
    }
}

impl Input {
    pub const ALL: [Self; 6] = [
        Self::AsItIs,
        Self::Dynamic(INT8),
        Self::Dynamic(FP8),
        Self::Static(INT8),
        Self::Static(FP8),
        Self::Shifted,
    ];

    pub fn codes(self) -> Option<InputQuant> {
        match self {
            Self::AsItIs => None,
            Self::Dynamic(codes) | Self::Static(codes) => Some(codes),
            Self::Shifted => Some(INT8),
        }
    }

    pub fn is_static(self) -> bool {
        matches!(self, Self::Static(_) | Self::Shifted)
    }

    /// The code of a dynamic group's largest magnitude.
    pub fn largest(self) -> f32 {
        if self.codes() == Some(FP8) { 448.0 } else { 127.0 }
    }
}

impl Scheme {
    /// What checkpoints have, and so what backends have native kernels for.
    pub const COMMON: [Self; 11] = [
        Self::new(Codes::Int8, Grain::Channel, Input::Dynamic(INT8)),
        Self::new(Codes::Int8, Grain::Channel, Input::Static(INT8)),
        Self::new(Codes::Int8, Grain::Channel, Input::AsItIs),
        Self::new(Codes::Int8, Grain::Tensor, Input::Shifted),
        Self::new(Codes::Int8, Grain::Block(1, 64), Input::AsItIs),
        Self::new(Codes::Fp8, Grain::Tensor, Input::Static(FP8)),
        Self::new(Codes::Fp8, Grain::Channel, Input::Dynamic(FP8)),
        Self::new(Codes::Fp8, Grain::Block(128, 128), Input::Dynamic(FP8)),
        Self::new(Codes::Int4, Grain::Block(1, 128), Input::AsItIs),
        Self { zero_point: true, ..Self::new(Codes::Int4, Grain::Block(1, 128), Input::AsItIs) },
        Self::new(Codes::Int4, Grain::Block(1, 32), Input::Dynamic(INT8)),
    ];

    pub const fn new(codes: Codes, grain: Grain, input: Input) -> Self {
        Self { codes, zero_point: false, grain, input }
    }

    /// Every pairing of a weight's codes, with and without zero points, and an input.
    pub fn pairings(grain: Grain) -> impl Iterator<Item = Self> + Clone {
        use Codes::{Fp8, Int4, Int8};
        let weights = [(Int8, false), (Int8, true), (Fp8, false), (Int4, false), (Int4, true)];
        let with_inputs =
            move |(codes, zero_point)| Input::ALL.map(|input| Self { codes, zero_point, grain, input });
        weights.into_iter().flat_map(with_inputs)
    }

    pub fn options(&self) -> QuantOptions {
        let block = if let Grain::Block(rows, cols) = self.grain { Some((rows, cols)) } else { None };
        QuantOptions {
            block,
            bits: (self.codes == Codes::Int4).then_some(4),
            input_quant: self.input.codes(),
        }
    }

    pub fn codes_dtype(&self) -> DType {
        if self.codes == Codes::Fp8 { DType::F8E4M3 } else { DType::I8 }
    }

    /// The values of all codes, from the least.
    pub fn all_codes(&self) -> Vec<f32> {
        match self.codes {
            Codes::Int8 => (i8::MIN..=i8::MAX).map(f32::from).collect(),
            Codes::Int4 => (-8..8_i8).map(f32::from).collect(),
            Codes::Fp8 => {
                (0x81..0xff).rev().chain([0x80]).chain(0..0x7f).map(|it| e4m3::value(it) as f32).collect()
            }
        }
    }

    /// A rank's tensors, where all blocks of the nk weight `codes` have one scale and one zero point. So has the
    /// input. What the scheme has no place for is left out.
    pub fn uniform(
        &self,
        input: HostTensor,
        codes: HostTensor,
        [scale, zero_point]: [f32; 2],
        of_input: [f32; 2],
    ) -> RankTensors {
        let (n, k) = codes.extents();
        let table = |dtype, value| HostTensor::from_fn(dtype, self.table_extents(k, n), |_, _| value);
        let quant = self.tensors(table(DType::F32, scale), table(DType::I8, zero_point), of_input);
        RankTensors { quant, ..RankTensors::new(input, codes) }
    }

    /// Those of these tables and input values that the scheme has.
    pub fn tensors(
        &self,
        scales: HostTensor,
        zero_points: HostTensor,
        [scale, zero]: [f32; 2],
    ) -> QuantTensors {
        let scalar = |dtype, value| HostTensor::from_rows(dtype, &[[value]]);
        QuantTensors {
            weight_scale: Some(scales),
            weight_zero_point: self.zero_point.then_some(zero_points),
            input_scale: self.input.is_static().then(|| scalar(DType::F32, scale)),
            input_zero_point: (self.input == Input::Shifted).then(|| scalar(DType::I8, zero)),
        }
    }

    /// The output and input features of a block, in a weight that has `k` and `n`.
    pub fn block(&self, k: usize, n: usize) -> (usize, usize) {
        match self.grain {
            Grain::Tensor => (n.max(1), k.max(1)),
            Grain::Channel => (1, k.max(1)),
            Grain::Block(rows, cols) => (rows, cols),
        }
    }

    pub fn table_extents(&self, k: usize, n: usize) -> (usize, usize) {
        match self.grain {
            Grain::Tensor => (1, 1),
            Grain::Channel => (n, 1),
            Grain::Block(rows, cols) => (n.div_ceil(rows), k.div_ceil(cols)),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { codes, zero_point, grain, input } = self;
        let zero_points = if *zero_point { " with zero points" } else { "" };
        write!(f, "{codes} by {grain:?}{zero_points}, input {input:?}")
    }
}
