//! What a quantised weight stands for, and its product with rows.

use coc_ops::{Context, PreparedWeight, Result, TensorView, Weight, WeightLayout};

use super::input::Rows;
use super::parts::{QuantOptions, QuantTensors};
use crate::HostTensor;

/// One rank's codes, with all that `prepare` is told of them.
#[derive(Clone, Copy)]
pub struct QuantWeight<'a> {
    /// In i8 or fp8.
    pub codes: &'a HostTensor,
    /// How they are stored.
    pub layout: WeightLayout,
    /// The arguments that are not tensors.
    pub options: QuantOptions,
    /// Its scales and zero points.
    pub tensors: &'a QuantTensors,
}

/// `[M, N]` sums of products.
pub struct Sums {
    /// With the nearest even code at every tie.
    pub values: Vec<f64>,
    /// The least and the most that other codes at ties add to each. It is empty if there is no tie.
    pub leeway: Vec<[f64; 2]>,
}

impl Sums {
    /// `count` zeros.
    pub fn zeros(count: usize) -> Self {
        Self { values: vec![0.0; count], leeway: Vec::new() }
    }
}

/// It keeps several sums, so that an addition need not wait for the last.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, rest_of_a), (b, rest_of_b), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    rest_of_a.iter().zip(rest_of_b).map(|(a, b)| a * b).chain(sums).sum()
}

impl<'a> QuantWeight<'a> {
    fn k_and_n(&self) -> (usize, usize) {
        let (rows, cols) = self.codes.extents();
        if self.layout == WeightLayout::Kn { (rows, cols) } else { (cols, rows) }
    }

    /// The K values of one output feature.
    fn feature(&self, feature: usize) -> Vec<f64> {
        let (k, n) = self.k_and_n();
        let (first, stride) = if self.layout == WeightLayout::Kn { (feature, n) } else { (feature * k, 1) };
        let mut values = self.codes.codes(first, stride, k);
        let (block_rows, group) = self.options.block.unwrap_or((1, k));
        for (index, values) in values.chunks_mut(group).enumerate() {
            let at = feature / block_rows * k.div_ceil(group) + index;
            let entry = |table: &HostTensor| table.at(if table.count() == 1 { 0 } else { at });
            let scale = self.tensors.weight_scale.as_ref().map_or(1.0, entry);
            let zero_point = self.tensors.weight_zero_point.as_ref().map_or(0.0, entry);
            values.iter_mut().for_each(|code| *code = (*code - zero_point) * scale);
        }
        values
    }

    /// Each output feature's values, unless it has none.
    pub fn features(self) -> impl Iterator<Item = Vec<f64>> + Clone {
        let (k, n) = self.k_and_n();
        (0..if k == 0 { 0 } else { n }).map(move |feature| self.feature(feature))
    }

    /// Adds the product of `rows` with this weight to `sums`.
    pub fn add_product(&self, sums: &mut Sums, rows: &Rows) {
        let (k, n) = self.k_and_n();
        if !rows.ties.is_empty() {
            sums.leeway.resize(sums.values.len(), [0.0; 2]);
        }
        for (feature, weights) in self.features().enumerate() {
            for (sums, x) in sums.values.chunks_mut(n).zip(rows.values.chunks(k)) {
                sums[feature] += dot(x, &weights);
            }
            for &(index, change) in &rows.ties {
                let added = change * weights[index % k];
                sums.leeway[index / k * n + feature][usize::from(added > 0.0)] += added;
            }
        }
    }

    /// The library's description of it, where `codes` is a view of its codes.
    pub(crate) fn describe(&self, codes: TensorView<'a>) -> Result<Weight<'a>> {
        fn with<'a, T>(
            weight: Weight<'a>,
            given: Option<T>,
            set: fn(Weight<'a>, T) -> Weight<'a>,
        ) -> Weight<'a> {
            given.map_or(weight, |given| set(weight, given))
        }
        let QuantOptions { block, bits, input_quant } = self.options;
        let QuantTensors { weight_scale, weight_zero_point, input_scale, input_zero_point } = self.tensors;
        let view = |table: &'a Option<HostTensor>| table.as_ref().map(HostTensor::view).transpose();
        let scalar = |tensor: &Option<HostTensor>| tensor.as_ref().map(|tensor| tensor.at(0));
        let mut weight = Weight::new(codes, self.layout);
        weight = with(weight, view(weight_scale)?, Weight::scale);
        weight = with(weight, view(weight_zero_point)?, Weight::zero_point);
        weight = with(weight, block, |weight, (n, k)| weight.block(n, k));
        weight = with(weight, bits, Weight::bits);
        weight = with(weight, input_quant, Weight::input_quant);
        weight = with(weight, scalar(input_scale).map(|scale| scale as f32), Weight::input_scale);
        Ok(with(weight, scalar(input_zero_point).map(|zero| zero as i8), Weight::input_zero_point))
    }

    /// The library's copy of it, on the device of `ctx`.
    pub fn prepare(&self, ctx: &Context) -> Result<PreparedWeight> {
        ctx.prepare(self.describe(self.codes.view()?)?)
    }
}
