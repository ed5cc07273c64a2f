//! Reads a box of each of several quantised linears as one weight. No value changes: where a cut or a join falls
//! inside a block, the blocks get smaller and their scales are repeated.

use std::ops::Range;

use coc_core::quant::{Codes, zeroed_bytes};
use coc_core::require;

use super::Tensors;
use super::scheme::InputScale;
use crate::{Context, Error, F8E4M3, PreparedWeight, Result, TensorView, Weight};

/// Linears with their ranges of output and input features, to be stacked. There is at least one, and all have the
/// same number of input features.
pub(in crate::layers::checkpoint) struct Shard<'s>(pub Vec<(&'s Tensors<'s>, &'s [Range<usize>; 2])>);

impl Shard<'_> {
    /// One product has one kind of code, and quantises its input in one way.
    pub fn check_joinable(&self) -> Result<()> {
        let describe = |tensors: &Tensors| {
            let input = match (tensors.scheme.input, tensors.input_scale, tensors.input_zero_point) {
                (None, ..) => "float inputs".to_owned(),
                (Some(input), None, _) => format!("dynamic {} inputs", input.codes),
                (Some(input), Some(scale), zero) => {
                    let zero = zero.map_or(String::new(), |zero| format!(" and zero point {zero}"));
                    format!("{} inputs of scale {scale}{zero}", input.codes)
                }
            };
            format!("{} codes with {input}", tensors.scheme.codes)
        };
        let (first, _) = self.0[0];
        match self.0.iter().find(|(other, _)| describe(other) != describe(first)) {
            None => Ok(()),
            Some((other, _)) => Err(Error::unsupported(format!(
                "{:?} has {}, but {:?} has {}",
                first.codes.source.name,
                describe(first),
                other.codes.source.name,
                describe(other)
            ))),
        }
    }

    /// The output and the input features that share a scale in the shard, where that is not all.
    pub fn block(&self) -> [Option<usize>; 2] {
        let mut group = None;
        for (tensors, [_, inputs]) in &self.0 {
            let of_input = tensors.scheme.input.and_then(|input| match input.scale {
                InputScale::Dynamic { group } => group,
                InputScale::Static { .. } => None,
            });
            for size in [tensors.scheme.block[1], of_input].into_iter().flatten() {
                group = Some(gcd(group.unwrap_or(0), gcd(size, inputs.start)));
            }
        }
        let (rows, mut joined_at) = (self.0[0].0.scheme.block[0], 0_usize);
        let keeps_rows = self.0.iter().all(|(tensors, [outputs, _])| {
            let starts = [outputs.start, joined_at];
            joined_at += outputs.len();
            let is_aligned = |rows| starts.iter().all(|start| start.is_multiple_of(rows));
            tensors.scheme.block[0] == rows && rows.map_or(self.0.len() == 1 && group.is_none(), is_aligned)
        });
        [if keeps_rows { rows } else { Some(1) }, group]
    }

    pub fn prepare(&self, ctx: &Context, [n, k]: [usize; 2]) -> Result<PreparedWeight> {
        let ((first, _), block) = (self.0[0], self.block());
        let (mut codes, mut scales, mut zero_points) = (zeroed_bytes(n * k)?, Vec::new(), Vec::new());
        let mut filled = 0;
        for &(tensors, ranges) in &self.0 {
            let count = ranges[0].len() * k;
            tensors.codes.read_codes(ranges.clone(), &mut codes[filled..][..count])?;
            filled += count;
            read_blocks(tensors, ranges, block, &mut scales, &mut zero_points)?;
        }

        let (floats, integers): (Vec<_>, Vec<_>);
        let codes = if first.scheme.codes == Codes::Fp8 {
            floats = codes.into_iter().map(F8E4M3::from_bits).collect();
            TensorView::new(&floats, &[n, k])?
        } else {
            integers = codes.into_iter().map(u8::cast_signed).collect();
            TensorView::new(&integers, &[n, k])?
        };
        let blocks =
            [(n, block[0]), (k, block[1])].map(|(all, size)| size.map_or(1, |size| all.div_ceil(size)));
        let mut weight = Weight::nk(codes).scale(TensorView::new(&scales, &blocks)?);
        if let [Some(rows), Some(group)] = block {
            weight = weight.block(rows, group);
        }
        if first.scheme.codes == Codes::Int4 {
            weight = weight.bits(4);
        }
        if self.0.iter().any(|(tensors, _)| tensors.scheme.has_zero_point) {
            weight = weight.zero_point(TensorView::new(&zero_points, &blocks)?);
        }
        weight = first.scheme.input.map_or(weight, |input| weight.input_quant(input.codes));
        weight = first.input_scale.map_or(weight, |scale| weight.input_scale(scale));
        ctx.prepare(first.input_zero_point.map_or(weight, |zero| weight.input_zero_point(zero)))
    }
}

/// Appends a scale and a zero point for each `block` within `ranges`.
fn read_blocks(
    tensors: &Tensors,
    ranges: &[Range<usize>; 2],
    block: [Option<usize>; 2],
    scales: &mut Vec<f32>,
    zero_points: &mut Vec<i8>,
) -> Result<()> {
    // On each axis, the stored block in which each new one lies.
    let [rows, cols] = [0, 1].map(|axis| {
        let stored = |feature| tensors.scheme.block[axis].map_or(0, |size| feature / size);
        block[axis].map_or(vec![0], |size| ranges[axis].clone().step_by(size).map(stored).collect())
    });
    let spans =
        [&rows, &cols].map(|all| all.first().zip(all.last()).map_or(0..0, |(&first, &last)| first..last + 1));
    let stored_scales = tensors.scales.read_floats(spans.clone())?;
    let mut stored_zeros = zeroed_bytes(stored_scales.len())?;
    if let Some(table) = &tensors.zero_points {
        table.read_codes(spans.clone(), &mut stored_zeros)?;
        require!(
            tensors.scheme.has_zero_point || stored_zeros.iter().all(|&zero| zero == 0),
            "{:?} holds zero points off the middle, but the quantisation config is symmetric",
            table.source
        )?;
    }
    let count = rows.len() * cols.len();
    let reserved = scales.try_reserve(count).and_then(|()| zero_points.try_reserve(count));
    reserved.map_err(|_| Error::allocation_failed(count * size_of::<f32>()))?;
    for row in rows {
        for col in &cols {
            let at = (row - spans[0].start) * spans[1].len() + col - spans[1].start;
            scales.push(stored_scales[at]);
            zero_points.push(stored_zeros[at].cast_signed());
        }
    }
    Ok(())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
