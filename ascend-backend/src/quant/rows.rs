//! Quantised rows of input.

use std::ops::Range;

use coc_core::quant::{Codes, InputCodes, Packing, Quantise, RowLayout};
use coc_core::{DType, Error, Matrix, Result};

use super::codes::{Coded, Grouping, round_to_fp8, round_to_int8};
use crate::launcher::Launcher;
use crate::view::View;

/// Rows pass through f32 temporaries in chunks of about this many elements.
const CHUNK_ELEMENTS: usize = 4 << 20;
/// The bounds of a scale that something is divided by.
const DIVISORS: [f32; 2] = [f32::MIN_POSITIVE, f32::MAX];

/// A row that held a NaN or an infinity has any codes, and all its scales are NaN.
#[derive(Clone, Copy)]
pub struct Rows {
    /// i8, `[M, K]`.
    pub codes: View,
    /// f32, `[M, groups]`.
    pub scales: View,
    /// f32, `[M, 1]`.
    pub zero_points: Option<View>,
    kind: InputCodes,
    group: usize,
}

pub fn quantise(launcher: &mut Launcher, quantise: &Quantise) -> Result<()> {
    let Quantise { from, given, packing, to } = *quantise;
    // This writes the padding.
    launcher.fill(to.into(), 0.0)?;
    Rows::stored_in(to, &packing)?.write(launcher, from.into(), given.map(|bytes| bytes.ptr))
}

fn input_format(packing: &Packing) -> Result<(InputCodes, RowLayout)> {
    let kind = packing.format.input.map(|input| input.codes);
    kind.zip(packing.row_layout()).ok_or_else(|| Error::backend("this weight's input is not quantised"))
}

impl Rows {
    /// Rows in the layout in which they travel.
    pub fn stored_in(bytes: Matrix, packing: &Packing) -> Result<Self> {
        let (kind, layout) = input_format(packing)?;
        let part = |at: usize, dtype: DType, cols| {
            View::from(Matrix { dtype, cols, pitch: bytes.pitch / dtype.size(), ..bytes.offset(at) })
        };
        Ok(Self {
            codes: part(0, DType::I8, packing.extents().0),
            scales: part(layout.scales_at, DType::F32, layout.scales),
            zero_points: layout.zero_point_at.map(|at| part(at, DType::F32, 1)),
            kind,
            group: layout.group,
        })
    }

    /// Quantises `input` into dense temporaries. A static scale and zero point lie at `given`.
    pub fn of(
        launcher: &mut Launcher,
        input: View,
        given: Option<*mut u8>,
        packing: &Packing,
    ) -> Result<Self> {
        let (kind, layout) = input_format(packing)?;
        let mut part = |dtype, cols| launcher.temporary(dtype, [1, input.dims[1], cols]);
        let rows = Self {
            codes: part(DType::I8, input.dims[2])?,
            scales: part(DType::F32, layout.scales)?,
            zero_points: layout.zero_point_at.map(|_| part(DType::F32, 1)).transpose()?,
            kind,
            group: layout.group,
        };
        rows.write(launcher, input, given).map(|()| rows)
    }

    /// Calls `work` for each chunk, with its temporaries taken back in between.
    fn for_each_chunk(
        &self,
        launcher: &mut Launcher,
        work: impl Fn(&mut Launcher, Self, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let [_, count, cols] = self.codes.dims;
        let step = (CHUNK_ELEMENTS / cols).max(1);
        (0..count).step_by(step).try_for_each(|start| {
            let rows = start..count.min(start + step);
            let cut = |view: View| view.slice_rows(rows.clone());
            let (codes, scales, zero_points) = (cut(self.codes), cut(self.scales), self.zero_points.map(cut));
            launcher.scoped(|launcher| work(launcher, Self { codes, scales, zero_points, ..*self }, rows))
        })
    }

    fn write(&self, launcher: &mut Launcher, input: View, given: Option<*mut u8>) -> Result<()> {
        let given = given.map(|start| View::dense(start, DType::F32, [1, 1, 2]).halves());
        let is_native = self.kind == InputCodes::Int8
            && given.is_none()
            && input.dims[2].is_multiple_of(self.group)
            && launcher.npu.is_a2_or_a3
            && launcher.npu.libraries.aclnn.has_dynamic_quant();
        self.for_each_chunk(launcher, |launcher, chunk, rows| {
            let input = input.slice_rows(rows);
            let scales = match is_native {
                true => chunk.round_natively(launcher, input)?,
                false => chunk.round(launcher, input, given)?,
            };
            // A row times 0 sums to NaN exactly if it is not finite. No maximum or clamp is known to keep a NaN.
            let zeros = launcher.temporary(input.dtype, input.dims)?;
            launcher.scale(input, 0.0, zeros)?;
            let poison = launcher.row_sums(zeros)?;
            launcher.add_multiple(scales, 1.0, poison, chunk.scales)
        })
    }

    /// Writes the codes, and returns their scales.
    fn round_natively(&self, launcher: &mut Launcher, input: View) -> Result<View> {
        let (input, codes) =
            (launcher.dense(input, input.dtype)?, launcher.dense_target(self.codes, DType::I8)?);
        let scales = launcher.dynamic_quant(input.with_cols(self.group), codes.with_cols(self.group))?;
        launcher.copy(codes, self.codes).map(|()| scales.reshaped(self.scales.dims))
    }

    /// Writes the codes and the zero points, and returns the scales. `given` has a static scale and zero point.
    fn round(&self, launcher: &mut Launcher, input: View, given: Option<[View; 2]>) -> Result<View> {
        let grouping = Grouping { cols: input.dims[2], group: self.group };
        let [values, quotients] = grouping.temporaries(launcher, input.dims[1])?;
        launcher.copy(input, grouping.rows(values))?;
        let scales = if let Some([scale, _]) = given {
            scale
        } else {
            launcher.abs(values, quotients)?;
            let largest = launcher.row_maxima(quotients)?;
            let scales = launcher.temporary(DType::F32, largest.dims)?;
            launcher.scale(largest, self.kind.largest().recip(), scales)?;
            launcher.clamp(scales, DIVISORS, largest)?;
            largest.reshaped(self.scales.dims)
        };
        launcher.divide(values, scales.rows_as_columns(), quotients)?;
        let zero_point =
            given.zip(self.zero_points).map(|([_, from], to)| launcher.copy(from, to).map(|()| from));
        let codes = match self.kind {
            InputCodes::Int8 => round_to_int8(launcher, [quotients, values], zero_point.transpose()?)?,
            InputCodes::Fp8 => round_to_fp8(launcher, [quotients, values])?,
        };
        launcher.copy(grouping.rows(codes), self.codes).map(|()| scales)
    }

    /// The values in `dtype`, which must have the range for them.
    pub fn values(&self, launcher: &mut Launcher, dtype: DType) -> Result<View> {
        self.widen(launcher, dtype, Some(self.scales))
    }

    /// The values in `dtype`, divided by a factor for each row so that f16 can hold them; and those factors.
    pub fn factored(&self, launcher: &mut Launcher, dtype: DType) -> Result<(View, View)> {
        if self.scales.dims[2] == 1 {
            return Ok((self.widen(launcher, dtype, None)?, self.scales));
        }
        let largest = launcher.row_maxima(self.scales)?;
        let factors = launcher.temporary(DType::F32, largest.dims)?;
        let ratios = launcher.temporary(DType::F32, self.scales.dims)?;
        launcher.clamp(largest, DIVISORS, factors)?;
        launcher.divide(self.scales, factors, ratios)?;
        Ok((self.widen(launcher, dtype, Some(ratios))?, factors))
    }

    fn widen(&self, launcher: &mut Launcher, dtype: DType, scales: Option<View>) -> Result<View> {
        let values = launcher.temporary(dtype, self.codes.dims)?;
        let kind = match self.kind {
            InputCodes::Int8 => Codes::Int8,
            InputCodes::Fp8 => Codes::Fp8,
        };
        self.for_each_chunk(launcher, |launcher, Self { codes, zero_points, group, .. }, rows| {
            let scales = scales.map(|scales| scales.slice_rows(rows.clone()));
            Coded { codes, kind, group, zero_points, scales }.widen(launcher, values.slice_rows(rows))
        })?;
        Ok(values)
    }
}
