//! A rank's random weight: floats, or codes with their scales.

use std::cell::Cell;

use anyhow::Result;
use coc_conformance::HostTensor;
use coc_conformance::quant::{QuantTensors, QuantWeight, Rows, Sums};
use coc_conformance::reference::rms;
use coc_core::quant::Codes;
use coc_core::{Request, Role};
use coc_ops::{Context, DType, Linear, Op, PreparedWeight, Tensor, Weight, WeightLayout};

use crate::shape::Mkn;
use crate::sweep::SweepRow;

/// On the device, with the copies that take turns with it.
pub struct RankWeight {
    original: Original,
    /// Of the original's bytes, which is far quicker than to prepare each.
    copies: Vec<Tensor>,
    turn: Cell<usize>,
}

enum Original {
    Plain(Tensor, WeightLayout),
    Prepared(PreparedWeight),
}

/// What the reference needs of a weight.
pub struct Product {
    /// Of each input row with the weight.
    pub sums: Sums,
    /// The input rows, as they enter the product.
    pub inputs: Vec<f64>,
    /// The root mean square of the weight's values.
    pub weight_size: f64,
}

impl RankWeight {
    fn new(original: Original) -> Self {
        Self { original, copies: Vec::new(), turn: Cell::new(0) }
    }

    pub fn floats(ctx: &Context, row: &SweepRow, values: &HostTensor) -> Result<Self> {
        Ok(Self::new(match row.prepare {
            true => Original::Prepared(ctx.prepare(Weight::new(values.view()?, row.layout))?),
            false => Original::Plain(values.upload(ctx)?, row.layout),
        }))
    }

    /// Codes and scales for values that span about `width`, with their product with `inputs`, which lie within 1.
    pub fn quantised(
        ctx: &Context,
        row: &SweepRow,
        codes: Codes,
        width: f32,
        inputs: &HostTensor,
    ) -> Result<(Self, Product)> {
        let &SweepRow { layout, shape: Mkn { k, n, .. }, quantize, .. } = row;
        let mut rng = fastrand::Rng::with_seed(2 * ctx.rank() as u64 + 1);
        let (dtype, largest, code): (_, f32, fn(u8) -> u8) = match codes {
            Codes::Int8 => (DType::I8, 128.0, |byte| byte),
            Codes::Int4 => (DType::I8, 8.0, |byte| (byte as i8 >> 4) as u8),
            // All ones but the sign would be NaN.
            Codes::Fp8 => (DType::F8E4M3, 448.0, |byte| if byte & 0x7f == 0x7f { 0 } else { byte }),
        };
        let bytes = Vec::from_iter((0..k * n).map(|_| code(rng.u8(..))));
        let codes =
            HostTensor::from_bytes(dtype, &if layout == WeightLayout::Kn { [k, n] } else { [n, k] }, &bytes);

        let mut table = |dtype, least: f32, most: f32| {
            HostTensor::from_fn(dtype, quantize.scale_extents(k, n), |_, _| {
                least + (most - least) * rng.f32()
            })
        };
        let options = quantize.options();
        let input_scale = options.input_quant.filter(|_| quantize.static_input);
        let input_scale = input_scale.map(|codes| 1.0 / codes.exhaustive().largest());
        let tensors = QuantTensors {
            weight_scale: Some(table(DType::F32, 0.25 * width / largest, 0.5 * width / largest)),
            weight_zero_point: quantize.zero_point.then(|| table(DType::I8, -largest / 2.0, largest / 2.0)),
            input_scale: input_scale.map(|scale| HostTensor::from_rows(DType::F32, &[[scale]])),
            input_zero_point: None,
        };

        let (weight, mut rows) =
            (QuantWeight { codes: &codes, layout, options, tensors: &tensors }, Rows::default());
        rows.extend(inputs, options, &tensors);
        let mut sums = Sums::zeros(inputs.extents().0 * n);
        weight.add_product(&mut sums, &rows);
        let product = Product { sums, inputs: rows.values, weight_size: rms(weight.features().flatten()) };
        Ok((Self::new(Original::Prepared(weight.prepare(ctx)?)), product))
    }

    /// Makes copies, until there are `count` with the original.
    pub fn replicate(&mut self, ctx: &Context, count: usize) -> Result<()> {
        let original = self.linear().weight();
        let copy = |_| {
            let mut copy = ctx.zeros(original.dtype(), &[original.rows(), original.cols()])?;
            ctx.copy(original, &mut copy).map(|()| copy)
        };
        self.copies = (1..count).map(copy).collect::<coc_ops::Result<_>>()?;
        Ok(())
    }

    /// A call of `op` on the copy whose turn it is.
    pub fn next_request(&self, op: Op) -> Request<'_> {
        let mut request = self.linear().request(op);
        let turn = self.turn.replace((self.turn.get() + 1) % (self.copies.len() + 1));
        if let Some(copy) = self.copies.get(turn) {
            request.read(Role::Weight, copy);
        }
        request
    }

    fn linear(&self) -> Linear<'_> {
        match &self.original {
            Original::Plain(weight, layout) => Linear::new(weight, *layout),
            Original::Prepared(weight) => Linear::prepared(weight),
        }
    }

    /// The memory that one copy takes, scales included.
    pub fn bytes(&self) -> usize {
        self.linear().weight().matrix().bytes()
    }
}
