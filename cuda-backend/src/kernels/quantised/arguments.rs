//! The arguments of the kernels for quantised weights. Each struct with C's layout has a twin in a `.cu` file here.

use coc_core::quant::{Codes, InputCodes, QuantGemm, Quantise};
use coc_core::{Epilogue, Error, Matrix, Result};

use super::layout::Layout;
use crate::kernels::arguments::{EpilogueArguments, Operand, WIDE_ELEMENTS, pitch_bytes};
use crate::kernels::module::WARP_THREADS;

/// The codes that the few-row kernel takes in one step, and so the fewest that may share a scale there.
pub(super) const STEP_CODES: usize = 32;

/// What the floats that are made from quantised rows are multiplied with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Unscaled,
    /// Each group's scale over the largest of its row.
    Relative,
    Scaled,
}

/// What a product needs of quantised rows beside their codes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unpacked {
    /// Packed `[groups, rows]` f32. With one group, it has each row's largest scale.
    pub(crate) scales: Option<Matrix>,
    /// Packed `[rows, 2]` i32: each row's zero point and sum of codes. It comes only with scales.
    pub(crate) terms: Option<Matrix>,
    /// The codes less their zero point.
    pub(crate) floats: Option<(Matrix, Form)>,
}

/// `out = epilogue(product)`, with whatever scales and zero points the product still lacks.
#[derive(Clone, Copy)]
pub(crate) struct Dequantise {
    /// Packed f32 or i32.
    pub(crate) product: Matrix,
    /// Whether it lacks the weight's scales, of which each feature has one.
    pub(crate) lacks_weight_scales: bool,
    pub(crate) rows: Unpacked,
    pub(crate) epilogue: Epilogue,
    pub(crate) out: Matrix,
}

#[repr(C)]
#[derive(Default)]
struct Weight {
    address: usize,
    bytes: usize,
    pitch_bytes: usize,
    scales_at: usize,
    zero_points_at: usize,
    sums_at: usize,
    codes: u32,
    k: u32,
    group: u32,
    block_rows: u32,
    block_stride: u32,
    group_stride: u32,
    interleaved_cols: u32,
    first: u32,
}

#[repr(C)]
pub(super) struct WidenArguments {
    weight: Weight,
    to: Operand,
    features: u32,
    factor: f32,
}

#[repr(C)]
pub(super) struct RowsArguments {
    from: Operand,
    floats: Operand,
    address: usize,
    pitch_bytes: usize,
    given: usize,
    scales: usize,
    terms: usize,
    rows: u32,
    k: u32,
    codes: u32,
    pub(super) group: u32,
    groups: u32,
    scales_at: u32,
    zero_point_at: u32,
    row_bytes: u32,
    team: u32,
    scale_count: u32,
    form: u32,
}

#[repr(C)]
pub(super) struct DequantiseArguments {
    weight: Weight,
    out: Operand,
    epilogue: EpilogueArguments,
    product: usize,
    row_scales: usize,
    row_terms: usize,
    rows: u32,
    cols: u32,
}

#[repr(C)]
pub(super) struct FewRowsArguments {
    weight: Weight,
    input: Operand,
    out: Operand,
    epilogue: EpilogueArguments,
    row_scales: usize,
    rows: u32,
    cols: u32,
    row_scale_stride: u32,
    groups_per_step: u32,
}

fn address_of(matrix: Option<Matrix>) -> usize {
    matrix.map_or(0, |matrix| matrix.ptr.addr())
}

/// Its number in `conversions.cu`.
pub(super) fn number_of(codes: Codes) -> u32 {
    match codes {
        Codes::Int8 => 0,
        Codes::Fp8 => 1,
        Codes::Int4 => 2,
    }
}

// The limits on a view keep every extent within 32 bits.
impl Weight {
    fn new(gemm: &QuantGemm, first: usize) -> Self {
        let (layout, format, k) = (Layout::of(&gemm.packing), gemm.packing.format, gemm.packing.k);
        Self {
            address: gemm.weight.ptr.addr(),
            bytes: layout.bytes,
            pitch_bytes: layout.pitch,
            scales_at: layout.scales_at,
            zero_points_at: layout.zero_points_at.unwrap_or(0),
            sums_at: layout.sums_at.unwrap_or(0),
            codes: number_of(format.codes),
            k,
            group: format.group_size(k as usize) as u32,
            block_rows: layout.block_rows as u32,
            block_stride: layout.block_stride as u32,
            group_stride: layout.group_stride as u32,
            interleaved_cols: layout.interleaved_cols as u32,
            first: first as u32,
        }
    }
}

impl WidenArguments {
    pub(super) fn new(gemm: &QuantGemm, first: usize, factor: f32, to: Matrix) -> Result<Self> {
        Ok(Self { weight: Weight::new(gemm, first), to: to.try_into()?, features: to.rows as u32, factor })
    }
}

impl RowsArguments {
    pub(super) fn new(quantise: &Quantise, unpacked: Unpacked, block_threads: usize) -> Result<Self> {
        let (Quantise { from, given, packing, to }, Unpacked { scales, terms, floats }) =
            (*quantise, unpacked);
        let (Some(input), Some(layout)) = (packing.format.input, packing.row_layout()) else {
            return Err(Error::backend("this weight's input is not quantised"));
        };
        let row_bytes = u32::try_from(layout.bytes)
            .map_err(|_| Error::unsupported("a row of quantised input must take under 4 GiB"))?;
        let lanes = layout.group.div_ceil(WIDE_ELEMENTS).next_power_of_two().min(WARP_THREADS);
        Ok(Self {
            from: Operand::optional((!from.is_same(&to)).then_some(from))?,
            floats: Operand::optional(floats.map(|(floats, _)| floats))?,
            address: to.ptr.addr(),
            pitch_bytes: pitch_bytes(to),
            given: address_of(given),
            scales: address_of(scales),
            terms: address_of(terms),
            rows: to.rows as u32,
            k: packing.k,
            codes: number_of(match input.codes {
                InputCodes::Int8 => Codes::Int8,
                InputCodes::Fp8 => Codes::Fp8,
            }),
            group: layout.group as u32,
            groups: layout.scales as u32,
            scales_at: layout.scales_at as u32,
            zero_point_at: layout.zero_point_at.unwrap_or(0) as u32,
            row_bytes,
            team: if layout.scales == 1 { block_threads } else { lanes } as u32,
            scale_count: scales.map_or(0, |scales| scales.rows as u32),
            form: floats.map_or(Form::Unscaled, |(_, form)| form) as u32,
        })
    }
}

impl DequantiseArguments {
    pub(super) fn new(gemm: &QuantGemm, dequantise: &Dequantise) -> Result<Self> {
        let Dequantise { product, lacks_weight_scales, rows, epilogue, out } = *dequantise;
        Ok(Self {
            weight: if lacks_weight_scales { Weight::new(gemm, gemm.first_col) } else { Weight::default() },
            out: out.try_into()?,
            epilogue: EpilogueArguments::new(epilogue, out.cols)?,
            product: product.ptr.addr(),
            row_scales: address_of(rows.scales),
            row_terms: address_of(rows.terms),
            rows: out.rows as u32,
            cols: out.cols as u32,
        })
    }
}

impl FewRowsArguments {
    pub(super) fn new(gemm: &QuantGemm, input: Matrix, row_scales: Option<Matrix>) -> Result<Self> {
        let (weight, out) = (Weight::new(gemm, gemm.first_col), gemm.out);
        let steps_per_group = weight.group / STEP_CODES as u32;
        Ok(Self {
            groups_per_step: if weight.group == weight.k {
                0
            } else {
                (1_u32 << 31).div_ceil(steps_per_group)
            },
            weight,
            input: input.try_into()?,
            out: out.try_into()?,
            epilogue: EpilogueArguments::new(gemm.epilogue, out.cols)?,
            row_scales: address_of(row_scales),
            rows: out.rows as u32,
            cols: out.cols as u32,
            row_scale_stride: row_scales.filter(|scales| scales.rows > 1).map_or(0, |_| out.rows as u32),
        })
    }
}
