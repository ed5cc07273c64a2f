//! A quantised weight in device memory. One layout serves every operator, dtype and reduction mode.

use std::ops::Range;

use coc_core::quant::{Codes, Format, HostWeight, InputCodes, Packed, Packing};
use coc_core::{DType, Result};
use half::f16;

use super::codes::Coded;
use crate::launcher::Launcher;
use crate::npu::Npu;
use crate::view::View;

/// A bit of `Packing::layout`: the codes are in `FRACTAL_NZ`.
const TILED: u32 = 1;
/// Another: rounded to f16, the scales keep their digits and the values stay finite.
const FITS_F16: u32 = 2;

const SECTION_ALIGNMENT: usize = 64;
/// The most input features of aclnn's quantised matmuls. No i32 sum of that many can overflow.
const MOST_NATIVE_EXTENT: usize = 65_535;
/// What a group of a weight-only matmul must be a multiple of, in aclnn. That suits lcoc too.
const GROUP_GRAIN: usize = 32;
/// A feature's largest scale is at most this many times its factor. 448 times that is finite in f16.
const HEADROOM: f32 = 64.0;

/// Whether the product is one of int8 codes with a scale for each row and each output feature.
pub fn is_w8a8(format: &Format, k: usize) -> bool {
    let has_int8_input = format.input.is_some_and(|input| input.codes == InputCodes::Int8);
    format.codes == Codes::Int8 && has_int8_input && format.groups(k) == 1 && !format.has_zero_point
}

/// The group as a weight-only matmul takes it, if it does: 0 if there is only one.
pub fn weight_only_group(format: &Format, k: usize) -> Option<usize> {
    let group = if format.groups(k) == 1 { 0 } else { format.group_size(k) };
    group.is_multiple_of(GROUP_GRAIN).then_some(group)
}

/// Where each part starts, after the codes. Those are `[N, K]`, and of two int4 codes the first has the low bits.
struct Sections {
    row_bytes: usize,
    groups: usize,
    /// The output features that share a row of the scales and of the zero points.
    block: usize,
    /// f32, `[N]`. The general path multiplies the product by them, so that tiny weights do not vanish in f16.
    /// With one group they are the scales, and otherwise powers of two.
    factors: usize,
    /// f32, `[blocks, groups]`.
    scales: usize,
    /// i8, `[blocks, groups]`.
    zero_points: Option<usize>,
    /// f32, `[N]`: what an input's zero point of 1 adds to each sum of codes.
    corrections: Option<usize>,
    end: usize,
}

impl Sections {
    fn new(format: &Format, (k, n): (usize, usize)) -> Self {
        let (row_bytes, groups) =
            (if format.codes == Codes::Int4 { k.div_ceil(2) } else { k }, format.groups(k));
        let block = if groups == 1 { 1 } else { format.block_size(n) };
        let (entries, mut end) = (n.div_ceil(block) * groups, n * row_bytes);
        let mut append = |count: usize, dtype: DType| {
            let start = end.next_multiple_of(SECTION_ALIGNMENT);
            end = start + count * dtype.size();
            start
        };
        let factors = append(n, DType::F32);
        let scales = if groups == 1 { factors } else { append(entries, DType::F32) };
        let zero_points = format.has_zero_point.then(|| append(entries, DType::I8));
        let is_corrected = is_w8a8(format, k) && format.input.is_some_and(|input| input.has_zero_point);
        let corrections = is_corrected.then(|| append(n, DType::F32));
        Self { row_bytes, groups, block, factors, scales, zero_points, corrections, end }
    }
}

pub fn pack(npu: &Npu, weight: &HostWeight) -> Result<Packed> {
    let (&HostWeight { format, k, n, .. }, [_, tile_cols]) = (weight, atb_sys::Format::INT8_TILE);
    let sections = Sections::new(&format, (k, n));
    // Only the W8A8 matmuls read tiles in every mode, and they then copy nothing. lcoc takes a strip to have a
    // multiple of 32 rows, and counts them in 16 bits.
    let is_tiled = is_w8a8(&format, k)
        && n.is_multiple_of(tile_cols)
        && n <= MOST_NATIVE_EXTENT
        && k.is_multiple_of(tile_cols)
        && npu.is_a2_or_a3
        && npu.libraries.aclnn.has_quant_matmul(atb_sys::Format::FRACTAL_NZ);
    let fits =
        (0..n).step_by(sections.block).flat_map(|feature| weight.scales(feature)).all(|&it| fits_f16(it));
    let layout = if is_tiled { TILED } else { 0 } | if fits { FITS_F16 } else { 0 };
    let mut packed = Packed::zeroed(layout, sections.end)?;
    let mut put = |at: usize, bytes: &[u8]| packed.bytes[at..][..bytes.len()].copy_from_slice(bytes);
    for feature in 0..n {
        let (codes, scales, row) =
            (weight.codes(feature), weight.scales(feature), feature * sections.row_bytes);
        if is_tiled {
            let strips = codes.chunks(tile_cols).enumerate();
            strips.for_each(|(strip, codes)| put((strip * n + feature) * tile_cols, codes));
        } else if format.codes == Codes::Int4 {
            let joined = |pair: &[u8]| pair[0] & 0xf | pair.get(1).map_or(0, |second| second << 4);
            codes.chunks(2).enumerate().for_each(|(index, pair)| put(row + index, &[joined(pair)]));
        } else {
            put(row, codes);
        }
        put(sections.factors + 4 * feature, &factor_of(scales).to_ne_bytes());
        if feature.is_multiple_of(sections.block) {
            let entry = feature / sections.block * sections.groups;
            put(sections.scales + 4 * entry, bytemuck::cast_slice(scales));
            if let Some((at, zero_points)) = sections.zero_points.zip(weight.zero_points(feature)) {
                put(at + entry, bytemuck::cast_slice(zero_points));
            }
        }
        if let Some(at) = sections.corrections {
            let sum: i64 = codes.iter().map(|&code| i64::from(code as i8)).sum();
            put(at + 4 * feature, &(-sum as f32).to_ne_bytes());
        }
    }
    Ok(packed)
}

fn fits_f16(scale: f32) -> bool {
    let (size, rounded) = (scale.abs(), f16::from_f32(scale).to_f32());
    // A code less its zero point is at most 255.
    (rounded == scale || size >= f16::MIN_POSITIVE.to_f32()) && size * 256.0 <= f16::MAX.to_f32()
}

fn factor_of(scales: &[f32]) -> f32 {
    if let [scale] = scales {
        return *scale;
    }
    let largest = scales.iter().fold(0.0_f32, |largest, scale| largest.max(scale.abs()));
    let power_below = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
    (power_below * (2.0 / HEADROOM)).max(f32::MIN_POSITIVE)
}

pub struct StoredWeight {
    start: *mut u8,
    packing: Packing,
    sections: Sections,
}

impl StoredWeight {
    /// The bytes that `pack` gave lie at `start`.
    pub fn new(start: *mut u8, packing: Packing) -> Self {
        Self { start, packing, sections: Sections::new(&packing.format, packing.extents()) }
    }

    fn section(&self, at: usize, dtype: DType, [rows, cols]: [usize; 2]) -> View {
        View::dense(self.start.wrapping_add(at), dtype, [1, rows, cols])
    }

    fn is_tiled(&self) -> bool {
        self.packing.layout & TILED != 0
    }

    /// Whether aclnn multiplies int8 rows with it.
    pub fn suits_w8a8(&self, npu: &Npu) -> bool {
        let (k, n) = self.packing.extents();
        is_w8a8(&self.packing.format, k)
            && (2..=MOST_NATIVE_EXTENT).contains(&k)
            && n > 1
            && npu.is_a2_or_a3
            && npu.libraries.aclnn.has_quant_matmul(self.matrix().format())
    }

    /// The group in which aclnn multiplies floats of `dtype` with this weight, if it does.
    ///
    /// Without groups, it would round a few rows to int8 digits. So a weight that has none goes as two.
    pub fn suits_weight_only(&self, npu: &Npu, dtype: DType) -> Option<usize> {
        let (k, n) = self.packing.extents();
        let has_codes = match self.packing.format.codes {
            Codes::Int8 => !self.is_tiled(),
            Codes::Int4 => k.is_multiple_of(8),
            Codes::Fp8 => false,
        };
        let suits = has_codes
            && (GROUP_GRAIN + 1..=MOST_NATIVE_EXTENT).contains(&k)
            && (2..=MOST_NATIVE_EXTENT).contains(&n)
            && (dtype == DType::BF16 || self.packing.layout & FITS_F16 != 0)
            && npu.is_a2_or_a3
            && npu.libraries.aclnn.has_weight_quant_matmul();
        let group = weight_only_group(&self.packing.format, k).filter(|_| suits)?;
        Some(if group == 0 { k.div_ceil(2).next_multiple_of(GROUP_GRAIN) } else { group })
    }

    /// The codes as a matmul takes them: int8, or i32 with eight int4 codes each.
    pub fn matrix(&self) -> View {
        let dtype = if self.packing.format.codes == Codes::Int4 { DType::I32 } else { DType::I8 };
        let format = if self.is_tiled() { atb_sys::Format::FRACTAL_NZ } else { atb_sys::Format::ND };
        self.section(0, dtype, [self.packing.extents().1, self.sections.row_bytes / dtype.size()])
            .as_matrix_in(format)
    }

    /// One row: what each feature that `widen` writes must be multiplied by.
    pub fn factors(&self) -> View {
        self.section(self.sections.factors, DType::F32, [1, self.packing.extents().1])
    }

    /// One row, if W8A8 inputs have a zero point: times that, it makes the sums of codes those of values.
    pub fn corrections(&self) -> Option<View> {
        self.sections.corrections.map(|at| self.section(at, DType::F32, [1, self.packing.extents().1]))
    }

    /// The offsets and scales of a weight-only matmul, `[N, groups]` in `dtype`. It adds its offsets.
    pub fn tables(&self, launcher: &mut Launcher, dtype: DType) -> Result<(Option<View>, View)> {
        let all = 0..self.packing.extents().1;
        let mut offsets = None;
        if let Some(at) = self.sections.zero_points {
            let zero_points = self.table(launcher, (at, DType::I8), all.clone(), dtype)?;
            let negated = launcher.temporary(dtype, zero_points.dims)?;
            launcher.scale(zero_points, -1.0, *offsets.insert(negated))?;
        }
        Ok((offsets, self.table(launcher, (self.sections.scales, DType::F32), all, dtype)?))
    }

    /// A row of the scales or zero points for each of `features`, in `dtype`.
    fn table(
        &self,
        launcher: &mut Launcher,
        (at, stored_as): (usize, DType),
        features: Range<usize>,
        dtype: DType,
    ) -> Result<View> {
        let Sections { block, groups, .. } = self.sections;
        let stored = self.section(at, stored_as, [self.packing.extents().1.div_ceil(block), groups]);
        if block == 1 {
            return launcher.dense(stored.slice_rows(features), dtype);
        }
        let table = launcher.temporary(dtype, [1, features.len(), groups])?;
        // One copy stretches all whole blocks, and one each the partial ones at the ends.
        let mut done = 0;
        while done < features.len() {
            let (next, left) = (features.start + done, features.len() - done);
            let rows = left.min(block - next % block);
            let count = if rows == block { left / block } else { 1 };
            let from = stored.slice_rows(next / block..next / block + count).reshaped([count, 1, groups]);
            launcher
                .copy(from, table.slice_rows(done..done + count * rows).reshaped([count, rows, groups]))?;
            done += count * rows;
        }
        Ok(table)
    }

    /// Writes the values of `features`, divided by their factors, to a dense matrix.
    pub fn widen(&self, launcher: &mut Launcher, features: Range<usize>, to: View) -> Result<()> {
        let (&Sections { row_bytes, groups, .. }, (k, n)) = (&self.sections, self.packing.extents());
        if self.is_tiled() {
            let width = atb_sys::Format::INT8_TILE[1];
            let (first, dims) =
                (self.start.wrapping_add(features.start * width), [features.len(), k / width, width]);
            return launcher
                .copy(View::strided(first, DType::I8, dims, [width, n * width, 1]), to.reshaped(dims));
        }
        let mut table = |at, stored_as| self.table(launcher, (at, stored_as), features.clone(), DType::F32);
        let zero_points = self.sections.zero_points.map(|at| table(at, DType::I8)).transpose()?;
        let mut ratios = None;
        if groups > 1 {
            let scales = table(self.sections.scales, DType::F32)?;
            let factors = self.factors().with_cols(1).slice_rows(features.clone());
            let quotients = launcher.temporary(DType::F32, scales.dims)?;
            launcher.divide(scales, factors, *ratios.insert(quotients))?;
        }
        let codes = self.section(0, DType::I8, [n, row_bytes]).slice_rows(features);
        let (kind, group) = (self.packing.format.codes, self.packing.format.group_size(k));
        Coded { codes, kind, group, zero_points, scales: ratios }.widen(launcher, to)
    }
}
