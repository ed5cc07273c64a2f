//! How a quantised weight lies in device memory: each feature's codes, and then the tables.
//!
//! A row of codes is padded with zeros to 16 bytes, and is made of pieces of 8 codes. An int4 piece is a word that has
//! its even codes in the low half and its odd ones in the high half, each with 8 added. Four lanes of the few-row kernel
//! load a unit of 64 bytes, so whole units are interleaved to give each lane a piece of every 32 codes. That is left out
//! where 8-bit codes share their scale across each unit, since cuBLASLt may read those.

use coc_core::Result;
use coc_core::quant::{Codes, Format, HostWeight, InputCodes, Packed, Packing};

const PIECE_CODES: usize = 8;
const UNIT_BYTES: usize = 64;
const LANE_BYTES: usize = 16;
const TABLE_ALIGNMENT: usize = 16;
/// The extents of the blocks that cuBLASLt has scales for.
pub(crate) const FP8_BLOCK: usize = 128;
/// The most products of two int8 codes that an i32 can hold.
const MAX_INT8_K: usize = i32::MAX as usize / (128 * 128);

/// The formats whose codes cuBLASLt can multiply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Native {
    Int8,
    Fp8,
    Fp8Blocks,
}

/// The places are in bytes, and the strides in entries of a table.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) native: Option<Native>,
    pub(crate) pitch: usize,
    /// Whether a unit may hold more than one group.
    pub(super) is_fine: bool,
    pub(super) interleaved_cols: usize,
    /// The features that share an entry. Without groups along K, each has its own.
    pub(crate) block_rows: usize,
    pub(crate) block_stride: usize,
    pub(super) group_stride: usize,
    pub(crate) scales_at: usize,
    pub(super) zero_points_at: Option<usize>,
    /// Each feature's sum of its codes less their zero point, as i32.
    pub(super) sums_at: Option<usize>,
    pub(super) bytes: usize,
}

fn piece_bytes(codes: Codes) -> usize {
    if codes == Codes::Int4 { PIECE_CODES / 2 } else { PIECE_CODES }
}

pub(super) fn unit_codes(codes: Codes) -> usize {
    UNIT_BYTES / piece_bytes(codes) * PIECE_CODES
}

impl Layout {
    pub(crate) fn of(packing: &Packing) -> Self {
        Self::new(&packing.format, packing.extents())
    }

    fn new(format: &Format, (k, n): (usize, usize)) -> Self {
        let (group, groups, unit) = (format.group_size(k), format.groups(k), unit_codes(format.codes));
        let block_rows = if groups == 1 { 1 } else { format.block_size(n) };
        let has_fp8_blocks = group == FP8_BLOCK && block_rows == n.min(FP8_BLOCK);
        let native = format.input.and_then(|input| match (format.codes, input.codes) {
            (Codes::Int8, InputCodes::Int8) if groups == 1 && k <= MAX_INT8_K => Some(Native::Int8),
            (Codes::Fp8, InputCodes::Fp8) if groups == 1 => Some(Native::Fp8),
            (Codes::Fp8, InputCodes::Fp8) if has_fp8_blocks => Some(Native::Fp8Blocks),
            _ => None,
        });
        let blocks = n.div_ceil(block_rows);
        // The few-row kernel reads one group's entries of adjacent features together. cuBLASLt has its own order.
        let (block_stride, group_stride, entries) = match native {
            Some(Native::Fp8Blocks) => (groups.next_multiple_of(4), 1, blocks * groups.next_multiple_of(4)),
            _ => (1, blocks, blocks * groups),
        };
        let pitch = (k.div_ceil(PIECE_CODES) * piece_bytes(format.codes)).next_multiple_of(LANE_BYTES);
        let mut bytes = n * pitch;
        let mut table = |size: usize| {
            let start = bytes.next_multiple_of(TABLE_ALIGNMENT);
            bytes = start + size;
            start
        };
        let has_sums = native == Some(Native::Int8) && format.input.is_some_and(|input| input.has_zero_point);
        let is_fine = groups > 1 && !group.is_multiple_of(unit);
        Self {
            native,
            pitch,
            is_fine,
            interleaved_cols: if is_fine || format.codes == Codes::Int4 { k / unit * unit } else { 0 },
            block_rows,
            block_stride,
            group_stride,
            scales_at: table(entries * size_of::<f32>()),
            zero_points_at: format.has_zero_point.then(|| table(entries)),
            sums_at: has_sums.then(|| table(n * size_of::<i32>())),
            bytes,
        }
    }

    fn pack_row(&self, kind: Codes, codes: &[u8], row: &mut [u8]) {
        if kind != Codes::Int4 && self.interleaved_cols == 0 {
            return row[..codes.len()].copy_from_slice(codes);
        }
        let size = piece_bytes(kind);
        for (index, piece) in codes.chunks(PIECE_CODES).enumerate() {
            let (mut at, within) = (index * size, index % (UNIT_BYTES / size));
            if index * PIECE_CODES < self.interleaved_cols {
                at = at / UNIT_BYTES * UNIT_BYTES + within % 4 * LANE_BYTES + within / 4 * size;
            }
            if kind == Codes::Int4 {
                let nibble =
                    |(i, code): (usize, &u8)| u32::from(code.wrapping_add(8)) << (i / 2 * 4 + i % 2 * 16);
                put(row, at, &piece.iter().enumerate().map(nibble).sum::<u32>().to_le_bytes());
            } else {
                put(row, at, piece);
            }
        }
    }
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

pub(crate) fn pack(weight: &HostWeight) -> Result<Packed> {
    let layout = Layout::new(&weight.format, (weight.k, weight.n));
    let mut packed = Packed::zeroed(f16_exponent(weight) as u32, layout.bytes)?;
    let bytes = &mut packed.bytes[..];
    for feature in 0..weight.n {
        let (codes, zero_points) = (weight.codes(feature), weight.zero_points(feature));
        layout.pack_row(weight.format.codes, codes, &mut bytes[feature * layout.pitch..]);
        if let Some(at) = layout.sums_at {
            let zero_point = zero_points.map_or(0, |zero_points| zero_points[0].into());
            let sum: i32 = codes.iter().map(|&code| i32::from(code as i8) - zero_point).sum();
            put(bytes, at + feature * size_of::<i32>(), &sum.to_le_bytes());
        }
        for (group, scale) in weight.scales(feature).iter().enumerate() {
            let entry = feature / layout.block_rows * layout.block_stride + group * layout.group_stride;
            put(bytes, layout.scales_at + entry * size_of::<f32>(), &scale.to_le_bytes());
            if let Some((at, zero_points)) = layout.zero_points_at.zip(zero_points) {
                bytes[at + entry] = zero_points[group] as u8;
            }
        }
    }
    Ok(packed)
}

/// The power of two that brings the largest value that the scales allow to the top of f16's range. It is the
/// layout's tag.
fn f16_exponent(weight: &HostWeight) -> i32 {
    let largest_code = match weight.format.codes {
        Codes::Fp8 => 448.0,
        Codes::Int4 if !weight.format.has_zero_point => 8.0,
        Codes::Int8 | Codes::Int4 => 255.0,
    };
    let scales = (0..weight.n).flat_map(|feature| weight.scales(feature));
    let largest = f64::from(scales.fold(0.0, |most: f32, scale| most.max(scale.abs()))) * largest_code;
    (15.0 - largest.log2().ceil()).clamp(-126.0, 126.0) as i32
}

/// What a weight is multiplied with on its way to f16, so that neither small nor large scales leave that range.
pub(crate) fn f16_factor(packing: &Packing) -> f32 {
    f32::from_bits(((127 + packing.layout as i32) as u32) << 23)
}
