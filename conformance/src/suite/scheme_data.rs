//! Seeded inputs, codes and scales, with different data on every rank.

use coc_core::Role;
use coc_core::quant::Codes;
use coc_ops::{DType, WeightLayout};
use fastrand::Rng;

use super::scheme::{Grain, INT8, Input, Scheme};
use crate::HostTensor;
use crate::case::Case;

impl Scheme {
    /// Gives every rank of a float `case` an input and a quantised weight of the same extents. With `integers`,
    /// all sums are small whole numbers, but only if the input is quantised as it should be.
    ///
    /// It saves time by leaving at zero the codes on which the results of `rank` do not depend.
    pub fn quantise(&self, rng: &mut Rng, case: &mut Case, integers: bool, rank: usize) {
        let extents = Vec::from_iter((0..case.ranks.len()).map(|rank| case.extents(rank)));
        // About 100 terms of a sum are not 0, so that no partial sum nears 256, up to which bf16 is exact.
        let spacing = extents.iter().map(|&(_, k, _)| k).sum::<usize>().div_ceil(100).max(1);
        let style = Style { integers, spacing, signed: rng.bool(), any_zero_point: rng.bool() };
        let (summing, layout) = (case.groups(rank).summing, case.layout);
        for (owner, (own, (_, k, n))) in case.ranks.iter_mut().zip(extents).enumerate() {
            let data = Data { scheme: self, style, k, block: self.block(k, n) };
            let ([scales, zero_points], mut own_rng) =
                (data.tables(rng, self.table_extents(k, n)), rng.fork());
            let codes = match summing.contains(&owner) {
                true => data.codes(&mut own_rng, n, layout, &zero_points),
                false => HostTensor::zeros(self.codes_dtype(), own.weight().extents()),
            };
            let (input, of_input) = data.input(rng, own.input());
            own.operands[Role::Input] = Some(input);
            own.operands[Role::Weight] = Some(codes);
            own.quant = self.tensors(scales, zero_points, of_input);
        }
        case.quant = self.options();
    }
}

/// What the data of all ranks have in common.
#[derive(Clone, Copy)]
struct Style {
    integers: bool,
    /// One in so many whole inputs is not 0.
    spacing: usize,
    /// Whether scales may be negative or 0.
    signed: bool,
    /// Whether zero points may lie outside the range of int4 codes.
    any_zero_point: bool,
}

/// Draws one rank's data.
struct Data<'a> {
    scheme: &'a Scheme,
    style: Style,
    k: usize,
    block: (usize, usize),
}

impl Data<'_> {
    /// In whole data, one column of each group holds the magnitude that makes a dynamic scale a power of two.
    /// Its weight is 0.
    fn sets_scale(&self, col: usize) -> bool {
        let (group, start) = (col / self.block.1, col - col % self.block.1);
        let is_needed = self.style.integers && matches!(self.scheme.input, Input::Dynamic(_));
        is_needed && col - start == (5 * group + 3) % self.block.1.min(self.k - start)
    }

    /// Scales and zero points.
    fn tables(&self, rng: &mut Rng, extents: (usize, usize)) -> [HostTensor; 2] {
        let Style { integers, signed, any_zero_point, .. } = self.style;
        let (largest, zero_points) = match self.scheme.codes {
            _ if !self.scheme.zero_point => (-self.scheme.all_codes()[0], 0..=0),
            Codes::Int4 if integers || !any_zero_point => (8.0, -8..=7),
            Codes::Int4 | Codes::Int8 | Codes::Fp8 => (128.0, i8::MIN..=i8::MAX),
        };
        let scales = HostTensor::from_fn(DType::FLOATS[rng.usize(..3)], extents, |_, _| {
            // A lone scale of 0 would leave nothing to compare.
            let signs = &[1.0, -1.0, 1.0, -1.0, 0.0][..if !signed {
                1
            } else if extents.0 * extents.1 > 4 {
                5
            } else {
                2
            }];
            let size = if integers { f32::from(rng.u8(1..=2)) } else { (0.25 + 0.75 * rng.f32()) / largest };
            signs[rng.usize(..signs.len())] * size
        });
        let is_flat = self.scheme.grain == Grain::Channel && rng.bool();
        let scales = if is_flat { scales.with_shape(&[extents.0]) } else { scales };
        [scales, HostTensor::from_fn(DType::I8, extents, |_, _| rng.i8(zero_points.clone()).into())]
    }

    fn codes(&self, rng: &mut Rng, n: usize, layout: WeightLayout, zero_points: &HostTensor) -> HostTensor {
        let (k, dtype, all) = (self.k, self.scheme.codes_dtype(), self.scheme.all_codes());
        let bits = HostTensor::from_fn(dtype, (1, all.len()), |_, index| all[index]).to_bytes();
        let whole = [-1.0, 0.0, 1.0].map(|value| all.partition_point(|&code| code < value) as isize);
        let groups = zero_points.extents().1;
        let group_and_is_zero = Vec::from_iter((0..k).map(|col| (col / self.block.1, self.sets_scale(col))));
        let (shape, strides) = if layout == WeightLayout::Kn { ([k, n], [1, n]) } else { ([n, k], [k, 1]) };
        let mut bytes = vec![0; n * k];
        for feature in 0..n {
            let first = feature / self.block.0 * groups;
            for (col, &(group, is_zero)) in group_and_is_zero.iter().enumerate() {
                let index = if self.style.integers {
                    let index = whole[if is_zero { 1 } else { rng.usize(..3) }];
                    let index = index + zero_points.at(first + group) as isize;
                    (index.max(0) as usize).min(bits.len() - 1)
                } else {
                    rng.usize(..bits.len())
                };
                bytes[feature * strides[0] + col * strides[1]] = bits[index];
            }
        }
        HostTensor::from_bytes(dtype, &shape, &bytes)
    }

    /// An input shaped as `like`, with a static scale and zero point that suit it.
    fn input(&self, rng: &mut Rng, like: &HostTensor) -> (HostTensor, [f32; 2]) {
        let (input, Style { integers, spacing, .. }) = (self.scheme.input, self.style);
        // Some fractions lie beyond a static range, and are clamped.
        let given =
            if integers { f32::from(rng.u8(1..=2)) } else { (0.4 + 0.6 * rng.f32()) / input.largest() };
        let mut size = 0.0;
        let rows = HostTensor::from_fn(like.dtype(), like.extents(), |_, col| {
            if col.is_multiple_of(self.block.1) {
                size = if integers { f32::from(rng.u8(1..=2)) } else { 0.25 + 0.75 * rng.f32() };
            }
            if !integers {
                return size * (2.0 * rng.f32() - 1.0);
            }
            let sign = if rng.bool() { 1.0 } else { -1.0 };
            let code = if rng.usize(..spacing) == 0 { sign } else { 0.0 };
            // What quantising must take away.
            let excess = match input.codes() {
                None => 0.0,
                Some(INT8) => 0.25,
                Some(_) => code / 32.0,
            };
            let scale = if input.is_static() { given } else { size };
            scale * if self.sets_scale(col) { sign * input.largest() } else { code + excess }
        });
        (rows, [given, rng.i8(-100..=100).into()])
    }
}
