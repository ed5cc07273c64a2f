//! A quantised weight's checked values on the host, from which a backend packs its own layout.

use half::{bf16, f16};

use super::{Codes, Format, Weight};
use crate::{DType, Error, F8E4M3, Float, Result, TensorView, WeightLayout};

/// Transposing in squares of this size keeps both sides in cache.
const TILE: usize = 64;

/// Codes, scales and zero points in one order, whatever the caller's layout. No code is NaN, int4 codes are in
/// range, and scales are finite, though they may be 0 or negative.
pub struct HostWeight {
    /// What it means.
    pub format: Format,
    /// The input features.
    pub k: usize,
    /// The output features.
    pub n: usize,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Option<Vec<i8>>,
}

/// A weight in a backend's layout.
pub struct Packed {
    /// What its kernels will get as `Packing::layout`.
    pub layout: u32,
    /// What they will get as the weight.
    pub bytes: Vec<u8>,
}

impl HostWeight {
    /// Reads a `weight` of this `format`. `download` gives a tensor's elements as packed bytes.
    pub fn read(
        weight: &Weight,
        format: Format,
        download: impl Fn(TensorView) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let (k, n) = weight.layout.k_and_n(&weight.values);
        let stored = download(weight.values)?;
        check_codes(&stored, format.codes, weight.values.cols())?;
        let codes = match weight.layout {
            WeightLayout::Nk => stored,
            WeightLayout::Kn => transposed(&stored, k, n)?,
        };
        let entries = n.div_ceil(format.block_size(n)) * format.groups(k);
        let scales = weight.scale.map(|scale| scales_of(&download(scale)?, scale)).transpose()?;
        let zero_points = weight.zero_point.map(download).transpose()?.map(bytemuck::cast_vec);
        let zero_points = zero_points.map(|zero_points| spread(zero_points, entries));
        Ok(Self { format, k, n, codes, scales: spread(scales.unwrap_or_default(), entries), zero_points })
    }

    /// The K codes of an output feature: the bits of an `i8`, for int4 too, or of an [`F8E4M3`].
    pub fn codes(&self, feature: usize) -> &[u8] {
        &self.codes[feature * self.k..][..self.k]
    }

    /// An output feature's scale for each group.
    pub fn scales(&self, feature: usize) -> &[f32] {
        self.row_of(&self.scales, feature)
    }

    /// An output feature's zero point for each group, if the format has them.
    pub fn zero_points(&self, feature: usize) -> Option<&[i8]> {
        self.zero_points.as_deref().map(|table| self.row_of(table, feature))
    }

    fn row_of<'a, T>(&self, table: &'a [T], feature: usize) -> &'a [T] {
        let groups = self.format.groups(self.k);
        &table[feature / self.format.block_size(self.n) * groups..][..groups]
    }
}

impl Packed {
    /// Zeros to pack into, or an error if memory is short.
    pub fn zeroed(layout: u32, bytes: usize) -> Result<Self> {
        Ok(Self { layout, bytes: zeroed_bytes(bytes)? })
    }
}

/// Zeros, or an error if memory is short.
pub fn zeroed_bytes(bytes: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(bytes).map_err(|()| Error::allocation_failed(bytes))
}

/// A scalar stands for every entry, and a weight without input features has no entries.
fn spread<T: Copy>(table: Vec<T>, entries: usize) -> Vec<T> {
    if let [scalar] = table[..] { vec![scalar; entries] } else { table }
}

fn check_codes(stored: &[u8], codes: Codes, cols: usize) -> Result<()> {
    let refuse = |index: usize, fault: &str| {
        Err(Error::invalid(format!("the code at [{}, {}] is {fault}", index / cols, index % cols)))
    };
    match codes {
        Codes::Int8 => Ok(()),
        Codes::Fp8 => {
            first(stored, |code| F8E4M3::from_bits(code).is_nan()).map_or(Ok(()), |at| refuse(at, "NaN"))
        }
        Codes::Int4 => first(stored, |code| !(-8..8).contains(&(code as i8)))
            .map_or(Ok(()), |at| refuse(at, &format!("{}, but 4 bits hold -8 to 7", stored[at] as i8))),
    }
}

/// A search that stops early does not vectorise, so it runs only if there is something to find.
fn first(codes: &[u8], is_bad: impl Fn(u8) -> bool) -> Option<usize> {
    let has_any = codes.iter().fold(false, |any, &code| any | is_bad(code));
    has_any.then(|| codes.iter().position(|&code| is_bad(code)))?
}

fn scales_of(bytes: &[u8], scale: TensorView) -> Result<Vec<f32>> {
    let widen: fn(&[u8]) -> f64 = match scale.dtype().float() {
        Ok(Float::F16) => |bytes| f16::from_bits(bytemuck::pod_read_unaligned(bytes)).into(),
        Ok(Float::BF16) => |bytes| bf16::from_bits(bytemuck::pod_read_unaligned(bytes)).into(),
        Ok(Float::F32) => |bytes| bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        Err(_) if scale.dtype() == DType::F64 => bytemuck::pod_read_unaligned,
        Err(_) if scale.dtype() == DType::F8E4M3 => |bytes| F8E4M3::from_bits(bytes[0]).to_f32().into(),
        Err(other) => return Err(other),
    };
    let finite = |(index, value): (usize, f64)| match value as f32 {
        narrow if narrow.is_finite() => Ok(narrow),
        _ => {
            let at = [index / scale.cols(), index % scale.cols()];
            Err(Error::invalid(format!("the scale at {at:?} is {value:?}, but must be finite in f32")))
        }
    };
    bytes.chunks_exact(scale.dtype().size()).map(widen).enumerate().map(finite).collect()
}

fn transposed(from: &[u8], rows: usize, cols: usize) -> Result<Vec<u8>> {
    let mut to = zeroed_bytes(from.len())?;
    for (row, col) in
        (0..rows).step_by(TILE).flat_map(|row| (0..cols).step_by(TILE).map(move |col| (row, col)))
    {
        for col in col..cols.min(col + TILE) {
            (row..rows.min(row + TILE)).for_each(|row| to[col * rows + row] = from[row * cols + col]);
        }
    }
    Ok(to)
}
