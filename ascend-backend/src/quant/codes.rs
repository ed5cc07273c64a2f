//! Between codes and floats, by element-wise operators. An A2 or A3 converts neither fp8 nor int4 by itself.

use coc_core::quant::Codes;
use coc_core::{DType, Result};

use crate::launcher::Launcher;
use crate::view::View;

const FP8_LARGEST: f32 = 448.0;
const FP8_LEAST_NORMAL: f32 = 1.0 / 64.0;
/// The codes from one power of two to the next.
const FP8_STEPS: f32 = 8.0;
const F32_EXPONENT_BITS: u32 = 0x7f80_0000;

/// Rows of f32 as `[rows, groups, group]`, so that a column with one value for each group can be broadcast.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub cols: usize,
    pub group: usize,
}

impl Grouping {
    /// Room for `rows`. In the first view, what a partial group lacks is 0.
    pub fn temporaries<const N: usize>(self, launcher: &mut Launcher, rows: usize) -> Result<[View; N]> {
        let views = launcher.temporaries(DType::F32, [rows, self.cols.div_ceil(self.group), self.group])?;
        if !self.cols.is_multiple_of(self.group) {
            launcher.fill(views[0], 0.0)?;
        }
        Ok(views)
    }

    /// One of the temporaries as a matrix, without its padding.
    pub fn rows(self, grouped: View) -> View {
        grouped.with_cols(self.cols.next_multiple_of(self.group)).slice_cols(0..self.cols)
    }
}

/// Codes that stand for `(code - zero_point) * scale`.
pub struct Coded {
    /// i8, with two int4 codes in each.
    pub codes: View,
    pub kind: Codes,
    pub group: usize,
    /// f32, `[rows, groups]`.
    pub zero_points: Option<View>,
    /// f32, `[rows, groups]`.
    pub scales: Option<View>,
}

impl Coded {
    /// Writes the values to a dense matrix, rounded once.
    pub fn widen(&self, launcher: &mut Launcher, to: View) -> Result<()> {
        if self.zero_points.is_none() && self.scales.is_none() {
            return self.decode(launcher, to);
        }
        let grouping = Grouping { cols: to.dims[2], group: self.group };
        let [mut values, mut spare] = grouping.temporaries(launcher, to.dims[1])?;
        launcher.scoped(|launcher| self.decode(launcher, grouping.rows(values)))?;
        if let Some(zero_points) = self.zero_points {
            launcher.add_multiple(values, -1.0, zero_points.rows_as_columns(), spare)?;
            (values, spare) = (spare, values);
        }
        if let Some(scales) = self.scales {
            launcher.multiply_elements(values, scales.rows_as_columns(), spare)?;
            values = spare;
        }
        launcher.copy(grouping.rows(values), to)
    }

    fn decode(&self, launcher: &mut Launcher, to: View) -> Result<()> {
        match self.kind {
            Codes::Int8 => launcher.copy(self.codes, to),
            Codes::Int4 => decode_int4(launcher, self.codes, to),
            Codes::Fp8 => decode_fp8(launcher, self.codes, to),
        }
    }
}

/// A byte is 16 times its second code, plus its first as a number from 0 to 15. Every step is exact in f16.
fn decode_int4(launcher: &mut Launcher, codes: View, to: View) -> Result<()> {
    let (bytes, cols) = (launcher.dense(codes, DType::F16)?, to.dims[2]);
    let [a, b] = launcher.temporaries(DType::F16, codes.dims)?;
    launcher.scale(bytes, 1.0 / 16.0, a)?;
    if cols > 1 {
        launcher.floor(a, b)?;
        launcher.copy(b.slice_cols(0..cols / 2), to.slice_cols(1..cols).even_cols())?;
    }
    launcher.add_scalar(a, 0.5, b)?;
    launcher.floor(b, a)?;
    launcher.add_multiple(bytes, -16.0, a, b)?;
    launcher.copy(b, to.even_cols())
}

/// An fp8 code's magnitude, moved up by 7 bits, is the f16 of 1/256 of its value, for subnormals too. Moving the
/// signed byte also sets the sign bit, and the bit below it, which must go.
fn decode_fp8(launcher: &mut Launcher, codes: View, to: View) -> Result<()> {
    let [a, b] = launcher.temporaries(DType::F16, codes.dims)?;
    launcher.copy(codes, a)?;
    launcher.scale(a, 128.0, b)?;
    let moved = a.reinterpreted(DType::I16);
    launcher.copy(b, moved)?;
    launcher.keep_bits(moved, 0xbfff, b)?;
    launcher.scale(b, 256.0, a)?;
    launcher.copy(a, to)
}

/// Rounds `a` to int8 codes, which it returns as floats. `a` and `b` are overwritten.
pub fn round_to_int8(launcher: &mut Launcher, [a, b]: [View; 2], zero_point: Option<View>) -> Result<View> {
    launcher.round(a, b)?;
    let (from, to) = match zero_point {
        Some(zero_point) => launcher.add_multiple(b, 1.0, zero_point, a).map(|()| (a, b))?,
        None => (b, a),
    };
    launcher.clamp(from, [i8::MIN.into(), i8::MAX.into()], to).map(|()| to)
}

/// The same for fp8, whose codes it returns as the signed bytes that hold them.
///
/// With p the power of two at or below a value, but at least 2^-6, the magnitude's code is
/// `8 (log2 p + 6) + round(8 |value| / p)`.
pub fn round_to_fp8(launcher: &mut Launcher, [a, b]: [View; 2]) -> Result<View> {
    let [c, d] = launcher.temporaries(DType::F32, a.dims)?;
    let (value, power, steps) = (b, c, d);
    launcher.clamp(a, [-FP8_LARGEST, FP8_LARGEST], value)?;
    launcher.keep_bits(value.reinterpreted(DType::I32), F32_EXPONENT_BITS, a)?;
    launcher.clamp(a, [FP8_LEAST_NORMAL, FP8_LARGEST], power)?;
    launcher.divide(value, power, a)?;
    launcher.scale(a, FP8_STEPS, b)?;
    launcher.round(b, steps)?;

    // The bits of p, as an integer, are 2^23 (log2 p + 127).
    launcher.copy(power.reinterpreted(DType::I32), a)?;
    launcher.abs(steps, b)?;
    launcher.add_multiple(b, FP8_STEPS / (1 << 23) as f32, a, c)?;
    launcher.add_scalar(c, FP8_STEPS * (6.0 - 127.0), a)?;

    // A signed byte's sign bit counts -128.
    launcher.clamp(steps, [-1.0, 0.0], b)?;
    launcher.add_multiple(a, 128.0, b, c).map(|()| c)
}
