//! Random quantised weights, packed as `prepare` does it.

#![allow(dead_code, reason = "each test uses a part")]

use coc_core::quant::{Codes, HostWeight, InputQuant, Packing, QuantGemm, Weight};
use coc_core::{DType, Device, Epilogue, F8E4M3, Matrix, TensorView};
use fastrand::Rng;

use super::pack;

/// A format, with a static input's values.
#[derive(Clone, Copy, Debug)]
pub struct Recipe {
    pub codes: Codes,
    pub block: (usize, usize),
    pub has_zero_point: bool,
    pub input: Option<InputQuant>,
    pub input_scale: Option<f32>,
    pub input_zero_point: Option<i8>,
}

pub struct PackedWeight {
    pub packing: Packing,
    pub bytes: Vec<u8>,
    /// What it stands for, as `[N, K]`.
    pub values: Vec<f64>,
}

impl Recipe {
    pub fn per_channel(codes: Codes, input: Option<InputQuant>) -> Self {
        Self {
            codes,
            block: (1, 1 << 30),
            has_zero_point: false,
            input,
            input_scale: None,
            input_zero_point: None,
        }
    }

    /// Each kind of codes with each kind of input.
    pub fn all_per_channel() -> impl Iterator<Item = Self> {
        let with_each_input = |codes| {
            [None, Some(InputQuant::Int8), Some(InputQuant::Fp8)].map(|input| Self::per_channel(codes, input))
        };
        [Codes::Int8, Codes::Int4, Codes::Fp8].into_iter().flat_map(with_each_input)
    }

    /// A static scale is a power of two.
    pub fn random(rng: &mut Rng) -> Self {
        let Self { codes, input, .. } = rng.choice(Vec::from_iter(Self::all_per_channel())).unwrap();
        let group =
            [1 << 30, 32, 128, rng.usize(1..20), rng.usize(1..300), rng.usize(1..6000)][rng.usize(..6)];
        let input_scale = input.filter(|_| rng.bool()).map(|_| 0.5f32.powi(rng.i32(5..9)));
        Self {
            codes,
            block: ([1, 1, 3, 128, 1 << 30][rng.usize(..5)], group),
            has_zero_point: codes != Codes::Fp8 && rng.bool(),
            input,
            input_scale,
            input_zero_point: (input == Some(InputQuant::Int8) && input_scale.is_some() && rng.bool())
                .then(|| rng.i8(..)),
        }
    }

    /// Any code that the format has.
    pub fn any_code(&self, rng: &mut Rng) -> u8 {
        match self.codes {
            Codes::Int8 => rng.u8(..),
            Codes::Int4 => rng.i8(-8..8) as u8,
            Codes::Fp8 => rng.u8(..0x7f) | rng.u8(..) & 0x80,
        }
    }

    /// A weight whose codes, scales and zero points come from these three.
    pub fn weight(
        &self,
        rng: &mut Rng,
        (k, n): (usize, usize),
        mut code: impl FnMut(&mut Rng) -> u8,
        scale: impl Fn(&mut Rng) -> f32,
        zero_point: impl Fn(&mut Rng) -> i8,
    ) -> PackedWeight {
        let (block_n, block_k) = self.block;
        let shape = [n.div_ceil(block_n), k.div_ceil(block_k)];
        let mut codes = Vec::from_iter((0..n * k).map(|_| code(rng)));
        let scales = Vec::from_iter((0..shape[0] * shape[1]).map(|_| scale(rng)));
        let zero_points =
            Vec::from_iter(scales.iter().map(|_| if self.has_zero_point { zero_point(rng) } else { 0 }));
        let values = Vec::from_iter(codes.iter().enumerate().map(|(index, &code)| {
            let entry = index / k / block_n * shape[1] + index % k / block_k;
            let code =
                if self.codes == Codes::Fp8 { F8E4M3::from_bits(code).to_f32() } else { (code as i8).into() };
            (f64::from(code) - f64::from(zero_points[entry])) * f64::from(scales[entry])
        }));

        let dtype = if self.codes == Codes::Fp8 { DType::F8E4M3 } else { DType::I8 };
        // SAFETY: the matrix covers the codes, which outlive the view.
        let codes = unsafe {
            TensorView::from_matrix(Matrix::packed(codes.as_mut_ptr(), dtype, n, k), Device::Cpu, None)
        };
        let mut weight =
            Weight::nk(codes).scale(TensorView::new(&scales, &shape).unwrap()).block(block_n, block_k);
        weight = weight.bits(if self.codes == Codes::Int4 { 4 } else { 8 });
        if self.has_zero_point {
            weight = weight.zero_point(TensorView::new(&zero_points, &shape).unwrap());
        }
        weight = self.input.into_iter().fold(weight, Weight::input_quant);
        weight = self.input_scale.into_iter().fold(weight, Weight::input_scale);
        weight = self.input_zero_point.into_iter().fold(weight, Weight::input_zero_point);
        let download = |view: TensorView| {
            // SAFETY: each view is one of the packed vectors above.
            Ok(unsafe { std::slice::from_raw_parts(view.matrix().ptr, view.matrix().bytes()) }.to_vec())
        };
        let host = HostWeight::read(&weight, weight.format().unwrap().unwrap(), download).unwrap();
        let (packing, parts) = Packing::of(&weight, host, pack).unwrap();
        PackedWeight { packing, bytes: parts.concat(), values }
    }
}

impl PackedWeight {
    pub fn matrix(&self) -> Matrix {
        Matrix::packed(self.bytes.as_ptr().cast_mut(), DType::U8, 1, self.bytes.len())
    }
}

/// The plain product of `a` with a `weight` that holds all of `packing`'s bytes.
pub fn product(a: Matrix, weight: Matrix, packing: Packing, out: Matrix) -> QuantGemm {
    let (given, weight) = (
        packing.given_bytes().map(|bytes| weight.slice_cols(bytes)),
        weight.slice_cols(packing.packed_bytes()),
    );
    QuantGemm { a, given, weight, packing, first_col: 0, dtype: a.dtype, out, epilogue: Epilogue::NONE }
}
