//! What quantising makes of an input.

use coc_core::quant::InputCodes;

use super::parts::{QuantOptions, QuantTensors};
use crate::{HostTensor, e4m3};

/// The relative error of x / s in f32. It allows for four roundings: s, its reciprocal, the product and one more.
const RATIO_ERROR: f64 = 2.0 * f32::EPSILON as f64;

/// Whole rows of an input, as they enter the product.
#[derive(Default)]
pub struct Rows {
    /// In row-major order.
    pub values: Vec<f64>,
    /// Where x / s lies within a rounding error of a tie: the element's index, and what the other code adds to it.
    pub ties: Vec<(usize, f64)>,
}

impl Rows {
    /// Appends the rows of `input`, quantised as their owner's `options` and `tensors` say.
    pub fn extend(&mut self, input: &HostTensor, options: QuantOptions, tensors: &QuantTensors) {
        let (first, k) = (self.values.len(), input.extents().1);
        self.values.extend(input.iter());
        let Some(codes) = options.input_quant.map(|codes| codes.exhaustive()) else { return };
        let given = tensors.input_scale.as_ref().map(|scale| scale.at(0));
        let zero = tensors.input_zero_point.as_ref().map_or(0.0, |zero| zero.at(0));
        let (largest, code): (f64, &dyn Fn(f64) -> f64) = match codes {
            InputCodes::Int8 => {
                (127.0, &|ratio| (ratio.round_ties_even() + zero).clamp(-128.0, 127.0) - zero)
            }
            InputCodes::Fp8 => (e4m3::LARGEST, &e4m3::nearest),
        };
        let group = options.block.map_or(k, |(_, group)| group);
        let mut index = first;
        for row in self.values[first..].chunks_mut(k.max(1)) {
            if !row.iter().all(|x| x.is_finite()) {
                row.fill(f64::NAN);
                index += k;
                continue;
            }
            for group in row.chunks_mut(group) {
                let scale =
                    given.unwrap_or_else(|| group.iter().fold(0.0, |most, x| x.abs().max(most)) / largest);
                for x in group {
                    let ratio = if *x == 0.0 { 0.0 } else { *x / scale };
                    // A backend may add the zero point before it rounds.
                    let error = RATIO_ERROR * (ratio.abs() + zero.abs());
                    let (nearest, below, above) = (code(ratio), code(ratio - error), code(ratio + error));
                    if below != above {
                        self.ties.push((index, scale * (below + above - 2.0 * nearest)));
                    }
                    *x = scale * nearest;
                    index += 1;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use coc_ops::{DType, InputQuant};

    use super::*;

    fn quantised(
        row: [f32; 4],
        options: QuantOptions,
        given: Option<[f32; 2]>,
    ) -> (Vec<f64>, Vec<(usize, f64)>) {
        let scalar = |dtype, value| HostTensor::from_rows(dtype, &[[value]]);
        let tensors = QuantTensors {
            input_scale: given.map(|[scale, _]| scalar(DType::F32, scale)),
            input_zero_point: given.map(|[_, zero]| scalar(DType::I8, zero)),
            ..QuantTensors::default()
        };
        let mut rows = Rows::default();
        rows.extend(&HostTensor::from_rows(DType::F32, &[row]), options, &tensors);
        (rows.values, rows.ties)
    }

    const INT8: QuantOptions = QuantOptions { block: None, bits: None, input_quant: Some(InputQuant::Int8) };

    #[test]
    fn only_a_ratio_at_a_tie_has_another_code() {
        let got = quantised([254.0, 5.0, 7.0_f32.next_down(), 5.0001], INT8, None);
        assert_eq!(got, (vec![254.0, 4.0, 6.0, 6.0], vec![(1, 2.0), (2, 2.0)]));
        let fp8 = QuantOptions { input_quant: Some(InputQuant::Fp8), ..INT8 };
        let got = quantised([-448.0, 19.0, 17.1, 0.0], fp8, None);
        assert_eq!(got, (vec![-448.0, 20.0, 18.0, 0.0], vec![(1, -2.0)]));
    }

    #[test]
    fn groups_have_their_own_scales_and_a_static_input_is_clamped() {
        let groups = QuantOptions { block: Some((1, 3)), ..INT8 };
        assert_eq!(quantised([127.0, 0.25, 0.75, 254.0], groups, None).0, [127.0, 0.0, 1.0, 254.0]);
        let got = quantised([249.0, -1000.0, 2.5, 0.0], groups, Some([2.0, 3.0]));
        assert_eq!(got, (vec![248.0, -262.0, 2.0, 0.0], vec![]));
        assert!(quantised([1.0, 1.0, 1.0, f32::INFINITY], groups, None).0.iter().all(|x| x.is_nan()));
    }
}
