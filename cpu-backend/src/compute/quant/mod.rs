//! Products with quantised weights.

mod layout;

use coc_core::quant::{Codes, InputCodes, Packing, QuantGemm, Quantise};
use coc_core::{F8E4M3, Float, Matrix, Result, Sum};
use half::{bf16, f16};

pub use self::layout::pack;
use self::layout::{Layout, PANEL, code_offset, line_depth};
use super::block::{Rect, pieces};
use super::combine::{Combine, Up};
use super::float_matrix::FloatMatrix;
use super::isa::Isa;
use super::pool::ThreadPool;
use super::simd::element_size;

unsafe fn read(dtype: Float, from: *const u8, index: usize) -> f32 {
    // SAFETY: the caller names an element.
    unsafe {
        match dtype {
            Float::F16 => from.cast::<f16>().add(index).read().to_f32(),
            Float::BF16 => from.cast::<bf16>().add(index).read().to_f32(),
            Float::F32 => from.cast::<f32>().add(index).read(),
        }
    }
}

/// The scale and zero point of the group that has column `col`.
unsafe fn scale_of(
    from: &FloatMatrix,
    row: usize,
    col: usize,
    packing: &Packing,
    given: Option<Matrix>,
) -> [f32; 2] {
    let (Some(layout), Some(input)) = (packing.row_layout(), packing.format.input) else { return [1.0, 0.0] };
    let start = col / layout.group * layout.group;
    // SAFETY: the group lies in the row.
    let values = (start..from.cols.min(start + layout.group))
        .map(|col| unsafe { read(from.dtype, from.address(row, 0), col) });
    let largest = f32::from_bits(values.map(|value| value.abs().to_bits()).max().unwrap_or(0));
    // SAFETY: `given` holds two f32.
    let [scale, zero] = given.map_or([largest / input.codes.largest(), 0.0], |given| unsafe {
        given.ptr.cast::<[f32; 2]>().read()
    });
    [if largest.is_finite() { scale } else { f32::NAN }, zero]
}

fn encode(value: f32, codes: InputCodes, [scale, zero]: [f32; 2]) -> u8 {
    match codes {
        _ if scale == 0.0 || scale.is_nan() => 0,
        InputCodes::Int8 => ((value / scale).round_ties_even() + zero) as i8 as u8,
        InputCodes::Fp8 => F8E4M3::from_f32(value / scale).to_bits(),
    }
}

fn decode(code: u8, codes: InputCodes, [scale, zero]: [f32; 2]) -> f32 {
    match codes {
        InputCodes::Int8 => (f32::from(code as i8) - zero) * scale,
        InputCodes::Fp8 => F8E4M3::from_bits(code).to_f32() * scale,
    }
}

pub unsafe fn quantise(&Quantise { from, given, packing, to }: &Quantise) -> Result<()> {
    let from = FloatMatrix::new(from)?;
    let (Some(layout), Some(input)) = (packing.row_layout(), packing.format.input) else { return Ok(()) };
    for row in 0..from.rows {
        // SAFETY: the row lies in both operands.
        unsafe {
            let target = to.offset(row * to.pitch).ptr;
            target.write_bytes(0, layout.bytes);
            for (group, (start, cols)) in pieces(from.cols, layout.group).enumerate() {
                let scale = scale_of(&from, row, start, &packing, given);
                for col in start..start + cols {
                    *target.add(col) =
                        encode(read(from.dtype, from.address(row, 0), col), input.codes, scale);
                }
                *target.add(layout.scales_at).cast::<f32>().add(group) = scale[0];
                layout.zero_point_at.into_iter().for_each(|at| *target.add(at).cast() = scale[1]);
            }
        }
    }
    Ok(())
}

unsafe fn widen_input(gemm: &QuantGemm, floats: Option<FloatMatrix>, row: usize, k: usize, to: &mut [f32]) {
    let (layout, mut scale) = (gemm.packing.row_layout(), [1.0, 0.0]);
    let source = gemm.a.offset(row * gemm.a.pitch).ptr;
    for (col, to) in (k..).zip(to) {
        // SAFETY: the column lies in the row.
        unsafe {
            let value = floats.map(|floats| read(floats.dtype, source, col));
            let Some((layout, input)) = layout.zip(gemm.packing.format.input) else {
                *to = value.unwrap_or(f32::NAN);
                continue;
            };
            if col == k || col % layout.group == 0 {
                scale = match &floats {
                    Some(floats) => scale_of(floats, row, col, &gemm.packing, gemm.given),
                    None => [Some(layout.scales_at + col / layout.group * 4), layout.zero_point_at]
                        .map(|at| at.map_or(0.0, |at| *source.add(at).cast())),
                };
            }
            let code = value.map_or_else(|| *source.add(col), |value| encode(value, input.codes, scale));
            *to = decode(code, input.codes, scale);
        }
    }
}

unsafe fn widen_weight(gemm: &QuantGemm, feature: usize, k: usize, to: &mut [f32]) {
    let (layout, format, weight) = (Layout::of(&gemm.packing), gemm.packing.format, gemm.weight.ptr);
    let (panel, lane, group) = (feature / PANEL, feature % PANEL, format.group_size(gemm.packing.k as usize));
    let (mut scale, mut zero, mut next_group) = (0.0, 0.0, k);
    for (k, to) in (k..).zip(to) {
        // SAFETY: the feature and the step lie in the weight.
        unsafe {
            if k == next_group {
                scale = read(
                    layout.scale_dtype,
                    weight.add(layout.scales(panel, k / group) + lane * element_size(layout.scale_dtype)),
                    0,
                );
                let given = if format.has_zero_point {
                    *weight.add(layout.zero_points(panel, k / group) + lane) as i8
                } else {
                    0
                };
                (zero, next_group) =
                    (f32::from(given) + f32::from(code_offset(format.codes)), (k / group + 1) * group);
            }
            let line = weight.add(layout.codes(panel, k / line_depth(format.codes)));
            let code = match format.codes {
                Codes::Int8 => f32::from(*line.add(4 * lane + k % 4)),
                Codes::Int4 => f32::from(*line.add(4 * lane + k % 4) >> (k & 4) & 15),
                Codes::Fp8 => F8E4M3::from_bits(*line.add(PANEL * (k % 4) + lane)).to_f32(),
            };
            *to = (code - zero) * scale;
        }
    }
}

pub unsafe fn multiply(isa: Isa, pool: &mut ThreadPool, gemm: &QuantGemm) -> Result<()> {
    const ROWS: usize = 128;
    const COLS: usize = 2048;
    const DEPTH: usize = 2048;
    let floats = (!gemm.has_quantised_rows()).then(|| FloatMatrix::new(gemm.a)).transpose()?;
    let (whole, scratch) =
        (Combine::new(&Sum::convert(gemm.out, gemm.epilogue, gemm.out))?.0, pool.scratch());
    // SAFETY: the three areas of scratch are this large, and apart.
    let [a, b, sums] = [(scratch.a(), ROWS * DEPTH), (scratch.b(), DEPTH), (scratch.sums(), 2 * ROWS * COLS)]
        .map(|(start, len)| unsafe { std::slice::from_raw_parts_mut(start, len) });
    for (row, rows) in pieces(gemm.out.rows, ROWS) {
        for (col, cols) in pieces(gemm.out.cols, COLS) {
            sums[..2 * rows * COLS].fill(0.0);
            for (k, depth) in pieces(gemm.extents().1, DEPTH) {
                // SAFETY: the rows and steps lie in the input.
                (0..rows).for_each(|i| unsafe {
                    widen_input(gemm, floats, row + i, k, &mut a[i * DEPTH..][..depth])
                });
                for (half, j) in
                    (0..gemm.epilogue.result_cols(1)).flat_map(|half| (0..cols).map(move |j| (half, j)))
                {
                    // SAFETY: the feature and steps lie in the weight.
                    unsafe {
                        widen_weight(
                            gemm,
                            gemm.first_col + half * gemm.out.cols + col + j,
                            k,
                            &mut b[..depth],
                        )
                    };
                    for i in 0..rows {
                        let mut lanes = [0.0; 16];
                        for (a, b) in a[i * DEPTH..][..depth].chunks(16).zip(b.chunks(16)) {
                            lanes.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
                        }
                        sums[(2 * i + half) * COLS + j] += lanes.iter().sum::<f32>();
                    }
                }
            }
            let part = whole.within(Rect { row, rows, col, cols });
            let first =
                FloatMatrix { ptr: sums.as_mut_ptr().cast(), dtype: Float::F32, pitch: 2 * COLS, ..part.out };
            // SAFETY: the block lies in the output, and its sums are in scratch.
            unsafe {
                isa.run(&mut Combine { first, up: part.up.map(|up| Up { in_parts: COLS, ..up }), ..part })
            };
        }
    }
    Ok(())
}
