//! What follows a product: when it is rounded, and which form of our kernel runs.

use coc_ops::{Activation, Context, DType, Linear, Reduction, Tensor};

use crate::job::{download, upload};
use crate::support::{alone, cuda, growth};

fn tensor(ctx: &Context, dtype: DType, rows: usize, values: &[f32]) -> Tensor {
    let mut tensor = ctx.zeros(dtype, &[rows, values.len() / rows]).unwrap();
    upload(ctx, values, tensor.view_mut()).unwrap();
    tensor
}

/// ReLU(gate) * up on `rows` rows of ones. `weight` has the gate's two terms and then the two of what it multiplies.
fn gated(reduction: Reduction, dtype: DType, rows: usize, weight: [f32; 4], bias: [f32; 2]) -> f32 {
    let ctx = alone(cuda().reduction(reduction)).unwrap();
    let (weight, bias) = (tensor(&ctx, dtype, 2, &weight), tensor(&ctx, dtype, 1, &bias));
    let (input, mut output) =
        (tensor(&ctx, dtype, rows, &vec![1.0; 2 * rows]), ctx.zeros(dtype, &[rows, 1]).unwrap());
    let linear = Linear::nk(&weight).bias(&bias).activation(Activation::Relu).gated(true);
    ctx.pure_matmul(&input, &linear, &mut output).unwrap();
    download(&ctx, &output).unwrap()[0]
}

#[test]
fn only_fast_mode_rounds_a_gate_early_and_never_before_its_bias_or_to_f16() {
    // cuBLASLt refuses the bias of a single row.
    for rows in [1, 2] {
        // bf16 has no 257, and the nearest value to 3 * 257 is 772.
        let results = Reduction::ALL
            .iter()
            .map(|&mode| (mode, gated(mode, DType::BF16, rows, [256., 1., 3., 0.], [0.; 2])));
        results.for_each(|(mode, got)| assert_eq!(got, if mode == Reduction::Fast { 768. } else { 772. }));
        assert_eq!(gated(Reduction::Fast, DType::BF16, rows, [256., 1., 4096., 0.], [-256., 0.]), 4096.);
        assert_eq!(gated(Reduction::Fast, DType::F16, rows, [40000., 40000., 0.25, 0.], [0.; 2]), 20000.);
        assert!(gated(Reduction::Fast, DType::BF16, rows, [f32::NAN, 1., 1., 0.], [0.; 2]).is_nan());
    }
}

#[test]
fn an_activation_in_bf16_needs_no_staging() {
    let workspace_of = |activation| {
        let ctx = alone(cuda()).unwrap();
        let [input, weight, mut output] =
            [8, 8, 512].map(|cols| ctx.zeros(DType::BF16, &[512, cols]).unwrap());
        ctx.pure_matmul(&input, &Linear::nk(&weight).activation(activation), &mut output).unwrap();
        ctx.device_memory().workspace
    };
    assert_eq!(workspace_of(Activation::Silu), workspace_of(Activation::None));
}

#[test]
fn a_large_result_with_ragged_rows_takes_the_wide_kernel_for_all_but_its_end() {
    let (ctx, m, n) = (alone(cuda()).unwrap(), 523, 509);
    let [input, weight] = [m, n].map(|rows| Vec::from_iter((0..rows).map(|row| (row % 7) as f32 - 3.0)));
    let expected = Vec::from_iter(input.iter().flat_map(|x| weight.iter().map(move |w| (x * w).max(0.0))));
    let (input, weight) = (tensor(&ctx, DType::BF16, m, &input), tensor(&ctx, DType::BF16, n, &weight));
    for pitch in [n, n.next_multiple_of(8)] {
        let mut output = ctx.zeros(DType::BF16, &[m, pitch]).unwrap();
        let (linear, columns) =
            (Linear::nk(&weight).activation(Activation::Relu), output.view_mut().slice_cols(0..n).unwrap());
        assert_eq!(growth([c"cuLaunchKernel"], || ctx.pure_matmul(&input, &linear, columns).unwrap()), [2]);
        let got = download(&ctx, &output).unwrap();
        assert!(got.chunks(pitch).flat_map(|row| &row[..n]).eq(&expected));
        assert!(got.chunks(pitch).flat_map(|row| &row[n..]).all(|&margin| margin == 0.0));
    }
}
