//! What a quantised weight is, without its values.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::Range;

/// The type of a quantised weight's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Codes {
    Int8,
    Fp8,
    Int4,
}

crate::named_enum! {
    /// The codes to which a quantised weight's input is rounded before the product.
    pub enum InputQuant ("input_quant", exhaustive as InputCodes) {
        /// Integers from -128 to 127. A scale that is not given makes the largest magnitude 127.
        Int8 = "int8",
        /// [`F8E4M3`](crate::F8E4M3). A scale that is not given makes the largest magnitude 448.
        Fp8 = "fp8",
    }
}

impl InputCodes {
    /// The code of the largest magnitude, where the scale is not given.
    pub const fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }
}

/// How an input is quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputFormat {
    /// What it is rounded to.
    pub codes: InputCodes,
    /// Whether one scale was given for the whole input. Otherwise each group of each row gets its own.
    pub is_static: bool,
    /// Whether a zero point was given too. Only static int8 has one.
    pub has_zero_point: bool,
}

/// A weight of `(code - zero_point) * scale`, with a scale for each block of `[N, K]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The type of its codes.
    pub codes: Codes,
    /// The output features that share a scale, or `None` for all. The last block may have fewer.
    pub block_rows: Option<NonZeroU32>,
    /// The input features that share a scale, or `None` for all. The last group may have fewer.
    pub group: Option<NonZeroU32>,
    /// Whether each scale has a zero point, which may be any int8. fp8 has none.
    pub has_zero_point: bool,
    /// `None` if the input is used as it is.
    pub input: Option<InputFormat>,
}

/// A quantised weight as a backend has packed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// What it means.
    pub format: Format,
    /// The input features.
    pub k: u32,
    /// The output features.
    pub n: u32,
    /// The backend's number for its layout. Ranks may differ here, so no collective may depend on it.
    pub layout: u32,
    /// All of its bytes: the header, and then the backend's.
    pub bytes: usize,
}

/// A row of quantised input, as it travels in a gather. It is the same on all backends.
///
/// The row has K codes, then f32 scales, then an f32 zero point if the format has one. The codes and the row are
/// each padded with zeros to a multiple of 16 bytes. A NaN or an infinity makes its scale NaN, with any codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    /// The columns that share a scale. The last group may have fewer.
    pub group: usize,
    /// The number of scales.
    pub scales: usize,
    /// The first byte of the scales.
    pub scales_at: usize,
    /// The first byte of the zero point.
    pub zero_point_at: Option<usize>,
    /// The length of the row.
    pub bytes: usize,
}

impl Format {
    /// The input features in a group, for a weight that has `k`: from 1 to `k`, unless that is 0.
    pub fn group_size(&self, k: usize) -> usize {
        self.group.map_or(k, |group| k.min(group.get() as usize)).max(1)
    }

    /// The groups along `k` input features.
    pub fn groups(&self, k: usize) -> usize {
        k.div_ceil(self.group_size(k))
    }

    /// The output features in a block, for a weight that has `n`: from 1 to `n`, unless that is 0.
    pub fn block_size(&self, n: usize) -> usize {
        self.block_rows.map_or(n, |rows| n.min(rows.get() as usize)).max(1)
    }
}

impl Packing {
    /// The header's length. It keeps the backend's bytes aligned as workspace is.
    const HEADER_BYTES: usize = 256;

    /// `(K, N)`.
    pub fn extents(&self) -> (usize, usize) {
        (self.k as usize, self.n as usize)
    }

    /// The bytes that hold a static input's scale and zero point, as two f32. They lie in a header so that linears
    /// which differ only in these share their plans, and so that a weight with no outputs has them too.
    pub fn given_bytes(&self) -> Option<Range<usize>> {
        self.format.input.is_some_and(|input| input.is_static).then_some(0..2 * size_of::<f32>())
    }

    /// The bytes that the backend packed.
    pub fn packed_bytes(&self) -> Range<usize> {
        self.given_bytes().map_or(0, |_| Self::HEADER_BYTES)..self.bytes
    }

    /// The layout of a quantised input row, if the input is quantised.
    pub fn row_layout(&self) -> Option<RowLayout> {
        let (input, k) = (self.format.input?, self.k as usize);
        let group = if input.is_static { k.max(1) } else { self.format.group_size(k) };
        let (scales, scales_at) = (k.div_ceil(group), k.next_multiple_of(16));
        let end_of_scales = scales_at + scales * size_of::<f32>();
        let zero_point_at = (input.has_zero_point && k > 0).then_some(end_of_scales);
        let bytes = (end_of_scales + zero_point_at.map_or(0, |_| size_of::<f32>())).next_multiple_of(16);
        Some(RowLayout { group, scales, scales_at, zero_point_at, bytes })
    }
}

impl fmt::Display for Codes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
            Self::Int4 => "int4",
        })
    }
}

/// Tuned plans are stored under these words.
impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weight", self.codes)?;
        match (self.block_rows.map(NonZeroU32::get), self.group) {
            (None, None) => Ok(()),
            (Some(1), None) => f.write_str(" per channel"),
            (Some(1), Some(group)) => write!(f, " in groups of {group}"),
            (Some(rows), Some(group)) => write!(f, " in blocks of {rows}x{group}"),
            (Some(rows), None) => write!(f, " in blocks of {rows}xK"),
            (None, Some(group)) => write!(f, " in blocks of Nx{group}"),
        }?;
        let zero_point = |has: bool| if has { " with zero point" } else { "" };
        f.write_str(zero_point(self.has_zero_point))?;
        let Some(input) = self.input else { return Ok(()) };
        let codes = match input.codes {
            InputCodes::Int8 => InputQuant::Int8,
            InputCodes::Fp8 => InputQuant::Fp8,
        };
        let kind = if input.is_static { "static" } else { "dynamic" };
        write!(f, ", {kind} {codes} input{}", zero_point(input.has_zero_point))
    }
}
