use candle_core::{DType, Device, Tensor};
use coc_ops::mock::MockDomains;
use coc_ops::{Activation, TensorView, TensorViewMut, Weight};

use crate::adapter::{Linear, Norm, Rank};

fn counting(rows: usize, cols: usize) -> Tensor {
    Tensor::arange(0.0, (rows * cols) as f32, &Device::Cpu).unwrap().reshape((rows, cols)).unwrap()
}

#[test]
fn slices_of_candles_tensors_are_operands_as_they_are() {
    let (input, weight, bias) = (counting(4, 5), counting(3, 5), counting(2, 3).get(1).unwrap());
    let input = input.narrow(0, 1, 2).unwrap();
    let sum = (input.matmul(&weight.t().unwrap()).unwrap().broadcast_add(&bias).unwrap() + 100.0).unwrap();
    let norm = Norm { weight: counting(3, 3).get(2).unwrap(), eps: 1e-5 };
    let expected = candle_nn::ops::rms_norm(&sum, &norm.weight, norm.eps).unwrap();
    let outputs = MockDomains::new(2).run(|ctx| {
        let (start, len) = [(0, 3), (3, 2)][ctx.rank()];
        let own = |tensor: &Tensor| tensor.narrow(1, start, len).unwrap();
        let shard = own(&weight).flatten_all().unwrap().to_vec1::<f32>().unwrap();
        let linear = Linear {
            weight: ctx.prepare(Weight::nk(TensorView::new(&shard, &[3, len]).unwrap())).unwrap(),
            bias: Some(bias.clone()),
            activation: Activation::None,
            gated: false,
        };
        let mut residual = [[100.0_f32; 3]; 2];
        let view = TensorViewMut::new(residual.as_flattened_mut(), &[2, 3]).unwrap();
        (
            Rank::new(ctx.clone()).unwrap().matmul_all_reduce(&own(&input), &linear, view, &norm).unwrap(),
            residual,
        )
    });
    for (output, residual) in outputs.unwrap() {
        assert_eq!(sum.to_vec2::<f32>().unwrap(), residual);
        let error =
            (output - &expected).unwrap().abs().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap();
        assert!(error < 1e-4, "{error}");
    }
}

#[test]
fn a_tensor_that_cannot_be_borrowed_is_an_error_on_all_ranks() {
    let good = counting(2, 2);
    for (bad, cause) in [(good.t().unwrap(), "contiguous"), (good.to_dtype(DType::F64).unwrap(), "not f64")] {
        let errors = MockDomains::new(2).run(|ctx| {
            Rank::new(ctx.clone())
                .unwrap()
                .all_gather_columns([&good, &bad][ctx.rank()], 4)
                .unwrap_err()
                .to_string()
        });
        for error in errors.unwrap() {
            assert!(error.contains("rank 1") && error.contains(cause), "{error}");
        }
    }
}
