//! Kernels allocate nothing, on any thread. This test is alone in its process, to count for all of it.

use std::sync::atomic::Ordering::Relaxed;

use coc_core::quant::{QuantGemm, Quantise};
use coc_core::{DType, Epilogue, Gemm, Kernel, Matrix, Norm, Softmax, Sum};
use coc_cpu_backend::{Compute, pack};
use quantised::{Recipe, product};

#[path = "../../tests/support/heap.rs"]
mod heap;
#[path = "support/quantised.rs"]
mod quantised;

#[test]
fn kernels_allocate_nothing() {
    const SIDE: usize = 600;
    let mut buffers = [(); 4].map(|()| vec![1f32; SIDE * SIDE]);
    let [a, b, out, residual] =
        buffers.each_mut().map(|data| Matrix::packed(data.as_mut_ptr().cast(), DType::F32, SIDE, SIDE));
    let gate = Epilogue { gated: true, ..Epilogue::NONE };
    let normed = |[a, weight, out, residual]: [Matrix; 4]| {
        let norm = Some(Norm { weight: weight.slice_rows(0..1), eps: 0.0, offset: 0.0 });
        Kernel::Sum(Sum { residual: Some(residual), norm, ..Sum::convert(a, Epilogue::NONE, out) })
    };
    let mut kernels = vec![
        normed([a, b, out, residual]),
        normed([a, b, out, residual].map(|matrix| Matrix::packed(matrix.ptr, DType::F32, 1, SIDE * SIDE))),
        Kernel::Sum(Sum::convert(a, gate, out.slice_cols(0..SIDE / 2))),
        Kernel::Sum(Sum::convert(a, Epilogue::NONE, out)),
        Kernel::Softmax(Softmax { scores: a, out, causal_queries: None }),
        Kernel::Copy { from: a, to: out },
    ];
    for (rows, transposed) in [(1, true), (1, false), (100, true), (100, false)] {
        let gemm = Gemm::new(a.slice_rows(0..rows), b, transposed, out.slice_rows(0..rows));
        let (b, out) = (Matrix { dtype: DType::BF16, ..b }, gemm.out.slice_cols(0..SIDE / 2));
        kernels.extend([Gemm { b, out, epilogue: gate, ..gemm }, gemm].map(Kernel::Gemm));
    }
    let rng = &mut fastrand::Rng::with_seed(1);
    let weight_of = |recipe: Recipe| recipe.weight(rng, (SIDE, SIDE), |_| 1, |_| 1.0, |_| 0);
    let (weights, mut codes) =
        (Vec::from_iter(Recipe::all_per_channel().map(weight_of)), vec![0_u128; SIDE * SIDE]);
    for (weight, rows) in weights.iter().flat_map(|weight| [(weight, 1), (weight, 100)]) {
        let (from, packing) = (a.slice_rows(0..rows), weight.packing);
        let gemm = product(from, weight.matrix(), packing, residual.slice_rows(0..rows));
        let gated = QuantGemm { out: gemm.out.slice_cols(0..SIDE / 2), epilogue: gate, ..gemm };
        kernels.extend([gemm, gated].map(Kernel::QuantGemm));
        let to = packing
            .row_layout()
            .map(|row| Matrix::packed(codes.as_mut_ptr().cast(), DType::U8, rows, row.bytes));
        kernels.extend(to.map(|to| Kernel::Quantise(Quantise { from, given: None, packing, to })));
    }
    let mut compute = Compute::new(3).unwrap();
    let mut count_a_round = || {
        let before = heap::PROCESS_ALLOCATIONS.load(Relaxed);
        // SAFETY: the buffers are alive and distinct.
        kernels.iter().for_each(|kernel| unsafe { compute.run(kernel) }.unwrap());
        heap::PROCESS_ALLOCATIONS.load(Relaxed) - before
    };
    // A thread's start allocates, and may come late. A kernel that allocated would do so in every round.
    assert_eq!((0..10).map(|_| count_a_round()).min(), Some(0));
    assert_eq!(buffers[2][0], SIDE as f32);
}
