//! The four local kernels in all their forms, against the CPU backend's.

use coc_core::{Batch, Epilogue, Gemm, Kernel, Matrix, Norm, Softmax, Sum};
use coc_ops::{
    Activation, Backend, Context, DType, Linear, Op, Outline, Output, Reduction, RmsNorm, Tensor, bf16,
};
use fastrand::Rng;

use crate::job::{download, upload};
use crate::support::{alone, backends, count, cuda, growth, in_own_process};

/// Random operands, with the tensors that hold them.
pub struct Maker<'a> {
    ctx: &'a Context,
    rng: Rng,
    tensors: Vec<Tensor>,
    /// Everything is then aligned for wide accesses.
    aligned: bool,
}

impl Maker<'_> {
    fn dtype(&mut self) -> DType {
        DType::FLOATS[self.rng.usize(..3)]
    }

    fn extent(&mut self) -> usize {
        if self.aligned { 8 * self.rng.usize(1..6) } else { self.rng.usize(1..40) }
    }

    /// The first of `count` matrices, side by side or one under the other, and the distance between them.
    fn matrices(&mut self, dtype: DType, rows: usize, cols: usize, count: usize) -> (Matrix, usize) {
        self.multiples_of(0.25, dtype, [rows, cols, count])
    }

    fn multiples_of(&mut self, unit: f32, dtype: DType, [rows, cols, count]: [usize; 3]) -> (Matrix, usize) {
        let mut gap = || self.rng.usize(..3) * if self.aligned { 8 } else { 1 };
        let (offset, gap, side_by_side) = (gap(), gap(), self.rng.bool());
        let pitch = gap + if side_by_side { count * cols } else { cols };
        let len = offset + count * rows * pitch;
        let mut tensor = self.ctx.zeros(dtype, &[len]).unwrap();
        let mut values: Vec<_> = (0..len).map(|_| f32::from(self.rng.i8(-8..=8)) * unit).collect();
        if self.rng.usize(..6) == 0 {
            values[self.rng.usize(..len)] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][self.rng.usize(..3)];
        }
        upload(self.ctx, &values, tensor.view_mut()).unwrap();
        let first = Matrix { rows, cols, pitch, ..tensor.view().matrix().offset(offset) };
        self.tensors.push(tensor);
        (first, if side_by_side { cols } else { rows * pitch })
    }

    fn epilogue(&mut self, cols: usize, gated: bool) -> Epilogue {
        let (dtype, activation) = (self.dtype(), self.rng.choice(Activation::ALL).unwrap());
        let activation = if self.rng.bool() { Activation::None } else { activation.to_owned() };
        Epilogue { bias: self.rng.bool().then(|| self.matrices(dtype, 1, cols, 1).0), activation, gated }
    }

    fn matmul(&mut self) -> Gemm {
        let (m, k, n, dtype) = (self.extent(), self.extent(), self.extent(), self.dtype());
        let (a_transposed, b_transposed, accumulate) =
            (self.rng.bool(), self.rng.bool(), self.rng.usize(..4) == 0);
        let count = if self.rng.bool() { 1 } else { 3 };
        let gated = count == 1 && !accumulate && self.rng.bool();
        let (out_cols, n) = (n, if gated { 2 * n } else { n });
        let (a, a_stride) = if a_transposed {
            self.matrices(dtype, k, m, count)
        } else if count == 1 && dtype != DType::F32 && self.rng.bool() {
            // Rounding to either 16-bit dtype takes the excess away.
            self.multiples_of(0.25 + 2_f32.powi(-15), DType::F32, [m, k, 1])
        } else {
            self.matrices(dtype, m, k, count)
        };
        let (b, b_stride) =
            if b_transposed { self.matrices(dtype, n, k, count) } else { self.matrices(dtype, k, n, count) };
        let epilogue = if accumulate { Epilogue::NONE } else { self.epilogue(n, gated) };
        let out_dtype = if accumulate || self.rng.bool() { DType::F32 } else { dtype };
        let (out, out_stride) = self.matrices(out_dtype, m, out_cols, count);
        let batch = Batch { count, a_stride, b_stride: b_stride * self.rng.usize(..2), out_stride };
        let scale = [1.0, 0.125, -2.0][self.rng.usize(..3)];
        Gemm { a, a_transposed, b, b_transposed, panels_from: None, out, scale, accumulate, epilogue, batch }
    }

    fn softmax(&mut self, queries: usize, rows: usize, cols: usize, to: DType) -> Kernel {
        let scores = self.matrices(DType::F32, rows, cols, 1).0;
        let out = self.matrices(to, rows, cols, 1).0;
        Kernel::Softmax(Softmax { scores, out, causal_queries: self.rng.bool().then_some(queries) })
    }

    /// Its rows take from two warps to the largest block.
    pub fn long_softmax(&mut self) -> Kernel {
        let cols = self.rng.usize(257..2500);
        self.softmax(3, 18, cols, DType::F32)
    }

    fn sum(&mut self, rows: usize, cols: usize, has_norm: bool) -> Kernel {
        let (count, gated, has_residual) = (self.rng.usize(..5), self.rng.usize(..3) == 0, self.rng.bool());
        let (part_cols, dtypes) = (if gated { 2 * cols } else { cols }, [(); 4].map(|()| self.dtype()));
        let mut epilogue = self.epilogue(part_cols, gated);
        // A residual would magnify the last bits of other activations, by cancelling or by rounding the other way.
        if has_residual && epilogue.activation != Activation::None {
            epilogue.activation = Activation::Relu;
        }
        let (first, stride) = self.matrices(dtypes[0], rows, part_cols, count.max(1));
        // These are too large for a 16-bit total to keep the sum's quarters.
        let residual = has_residual.then(|| self.multiples_of(256.0, dtypes[1], [rows, cols, 1]).0);
        let norm = has_norm.then(|| Norm {
            weight: self.matrices(dtypes[2], 1, cols, 1).0,
            eps: [0.0, 1e-5, 0.5][self.rng.usize(..3)],
            offset: [0.0, 1.0, 0.001][self.rng.usize(..3)],
        });
        let out = match residual {
            _ if count == 1 && !gated && self.rng.bool() => first,
            Some(residual) if !has_norm && self.rng.bool() => residual,
            _ => self.matrices(dtypes[3], rows, cols, 1).0,
        };
        Kernel::Sum(Sum { first, count, stride, epilogue, residual, norm, out })
    }

    /// Its rows take several warps.
    pub fn long_norm(&mut self) -> Kernel {
        let cols = 256 + 16 * self.extent();
        self.sum(18, cols, true)
    }

    /// Its rows give a thread of the largest block one span, two, or more than it keeps in registers.
    fn widest_norm(&mut self) -> Kernel {
        let cols = [8192, 16384, 24576][self.rng.usize(..3)] + 7 * self.extent() - 168;
        self.sum(1, cols, true)
    }

    fn kernel(&mut self) -> Kernel {
        let (rows, cols, to) = (self.extent(), self.extent(), self.dtype());
        match self.rng.usize(..8) {
            0 => Kernel::Copy {
                from: self.matrices(to, rows, cols, 1).0,
                to: self.matrices(to, rows, cols, 1).0,
            },
            1 => {
                let (queries, cols) = (self.rng.usize(1..=cols.min(5)), cols * self.rng.usize(1..4));
                self.softmax(queries, 3 * queries, cols, to)
            }
            2 | 3 => self.sum(rows, cols, false),
            4 => self.sum(rows, cols, true),
            _ => Kernel::Gemm(self.matmul()),
        }
    }
}

pub type Make = fn(&mut Maker) -> Kernel;

pub const WRONG_RESULT: &str = "wrong result";

/// Compares all operands of seeded kernels, and gives how often each of `counters` was hit.
pub fn compare_with_cpu<const N: usize>(make: Make, seeds: u64, counters: [&std::ffi::CStr; N]) -> [i64; N] {
    let outputs = |kind| {
        let run_all = |_, backend: &dyn coc_core::Backend, ctx: &Context| {
            let run = |seed: u64| {
                let mut maker = Maker {
                    ctx,
                    rng: Rng::with_seed(seed),
                    tensors: Vec::new(),
                    aligned: seed.is_multiple_of(3),
                };
                let kernel = make(&mut maker);
                let owners: Vec<_> = maker.tensors.iter().map(|tensor| tensor.view().owner()).collect();
                // SAFETY: the operands lie in these tensors.
                unsafe { backend.launch(&kernel, &owners, None) }.unwrap();
                let contents = |tensor: &Tensor| {
                    (tensor.view().matrix().overlaps(&kernel.output()), download(ctx, tensor).unwrap())
                };
                (kernel, Vec::from_iter(maker.tensors.iter().map(contents)))
            };
            ((0..seeds).map(run).collect::<Vec<_>>(), counters.map(count))
        };
        backends(kind, 1, Reduction::Fast, run_all).remove(0)
    };
    let ((on_cuda, counts), (on_cpu, _)) = (outputs(Backend::Cuda), outputs(Backend::Cpu));
    for ((kernel, got), (_, wanted)) in on_cuda.iter().zip(&on_cpu) {
        // Sums and products of these values are exact, so only transcendental functions and norms may differ.
        let activation = match kernel {
            Kernel::Softmax(_) | Kernel::Sum(Sum { norm: Some(_), .. }) => Activation::Sigmoid,
            Kernel::Gemm(Gemm { epilogue, .. }) | Kernel::Sum(Sum { epilogue, .. }) => epilogue.activation,
            Kernel::QuantGemm(gemm) => gemm.epilogue.activation,
            Kernel::Copy { .. } | Kernel::Quantise(_) => Activation::None,
        };
        let last_place = match kernel.output().dtype {
            _ if matches!(activation, Activation::None | Activation::Relu) => 0.0,
            DType::F32 => 2e-6,
            DType::F16 => 1e-3,
            _ => 8e-3,
        };
        for ((is_output, got), (_, wanted)) in got.iter().zip(wanted) {
            let last_place: f32 = if *is_output { last_place } else { 0.0 };
            for (&got, &wanted) in got.iter().zip(wanted) {
                let close = wanted.is_finite()
                    && (got - wanted).abs() <= last_place * wanted.abs() + last_place.min(1e-6);
                assert!(
                    got == wanted || close || (got.is_nan() && wanted.is_nan()),
                    "{WRONG_RESULT}: {got} for {wanted} in {kernel:?}"
                );
            }
        }
    }
    counts
}

#[test]
fn random_kernels_give_what_the_cpu_gives() {
    let counters = [
        c"coc_matmul",
        c"coc_sum",
        c"coc_sum_wide",
        c"coc_norm",
        c"coc_norm_wide",
        c"coc_copy",
        c"coc_copy_wide",
        c"coc_softmax",
        c"cublasLtMatmul",
    ];
    let [slow_products, others @ ..] = compare_with_cpu(|maker| maker.kernel(), 600, counters);
    assert!(
        slow_products == 0 && others.iter().all(|&launches| launches >= 10),
        "{slow_products} {others:?}"
    );
}

#[test]
fn norms_of_the_widest_rows_give_what_the_cpu_gives() {
    let launches = compare_with_cpu(|maker| maker.widest_norm(), 60, [c"coc_norm", c"coc_norm_wide"]);
    assert_eq!(launches, [40, 20]);
}

#[test]
fn a_norm_has_the_same_bits_at_any_alignment() {
    let (ctx, cols, mut rng) = (alone(cuda()).unwrap(), 1024, Rng::with_seed(1));
    let values = Vec::from_iter((0..16 * cols).map(|_| rng.f32() - 0.5));
    let (input, gain) =
        (ctx.tensor(&values, &[16, cols]).unwrap(), ctx.tensor(&values[..cols], &[cols]).unwrap());
    let [aligned, ragged] = [0, 1].map(|margin| {
        let mut whole = ctx.zeros(DType::F32, &[16, margin + cols]).unwrap();
        let output = Output::new(whole.view_mut().slice_cols(margin..margin + cols).unwrap());
        ctx.all_reduce(&input, output.norm(RmsNorm::new(&gain, 1e-6))).unwrap();
        ctx.to_vec::<f32>(whole.view().slice_cols(margin..margin + cols).unwrap()).unwrap()
    });
    assert_eq!([c"coc_norm", c"coc_norm_wide"].map(count), [1, 1]);
    assert!(aligned == ragged);
}

#[test]
fn a_norm_rounds_a_subnormal_element_once() {
    let (ctx, smallest) = (alone(cuda()).unwrap(), f32::from_bits(1));
    // The root mean square is 4, so that dividing first would leave nothing of the last element.
    let (input, gain) =
        (ctx.tensor(&[8.0, 0.0, 0.0, smallest], &[1, 4]).unwrap(), ctx.tensor(&[12.0; 4], &[4]).unwrap());
    let mut output = ctx.zeros(DType::F32, &[1, 4]).unwrap();
    ctx.all_reduce(&input, Output::new(&mut output).norm(RmsNorm::new(&gain, 0.0))).unwrap();
    assert_eq!(ctx.to_vec::<f32>(&output).unwrap(), [24.0, 0.0, 0.0, 3.0 * smallest]);
}

#[test]
fn a_product_that_cublaslt_has_no_algorithm_for_is_still_right() {
    in_own_process(&[("COC_STAND_IN_NO_ALGORITHMS", "1")], || {
        let [own, vendors] =
            compare_with_cpu(|maker| maker.kernel(), 400, [c"coc_matmul", c"cublasLtMatmul"]);
        assert!(own > 100 && vendors == 0);
    });
}

#[test]
fn a_product_too_large_to_stage_at_once_gets_its_activation_in_pieces() {
    let (m, n) = (600, 1 << 15);
    let ctx = alone(cuda()).unwrap();
    let input = ctx.tensor(&Vec::from_iter((0..m).map(|row| row as f32 - 100.0)), &[m, 1]).unwrap();
    let (weight, mut output) =
        (ctx.tensor(&vec![2.0_f32; n], &[n, 1]).unwrap(), ctx.zeros(DType::F32, &[m, n]).unwrap());
    ctx.pure_matmul(&input, &Linear::nk(&weight).activation(Activation::Relu), &mut output).unwrap();
    assert_eq!(count(c"cublasLtMatmul"), 2);
    let last_column = ctx.to_vec::<f32>(output.view().slice_cols(n - 1..n).unwrap()).unwrap();
    assert_eq!(last_column, Vec::from_iter((0..m).map(|row| (2.0 * row as f32 - 200.0).max(0.0))));
}

#[test]
fn a_large_gate_and_a_large_f32_input_are_staged_in_pieces_within_the_reservation() {
    // 64 MiB hold 512 rows of the product in one case, and of the rounded input in the other.
    for (k, n) in [(1, 1 << 15), (1 << 16, 2)] {
        let (ctx, m) = (alone(cuda()).unwrap(), 520);
        let mut input = ctx.zeros(DType::F32, &[m, k]).unwrap();
        let last_column = Vec::from_iter((0..m).map(|row| (row % 251) as f32 * 1.001));
        upload(&ctx, &last_column, input.view_mut().slice_cols(k - 1..k).unwrap()).unwrap();
        let weight = ctx.tensor(&vec![bf16::ONE; n * k], &[n, k]).unwrap();
        let (linear, mut output) =
            (Linear::nk(&weight).gated(true), ctx.zeros(DType::F32, &[m, n / 2]).unwrap());
        ctx.reserve_for(&Outline::new(Op::PureMatmul, &linear, m).input(DType::F32).output(DType::F32))
            .unwrap();
        let run = || ctx.pure_matmul(&input, &linear, &mut output).unwrap();
        assert_eq!(growth([c"cublasLtMatmul", c"allocations"], run), [2, 0]);
        let squares = ctx.to_vec::<f32>(output.view().slice_cols(n / 2 - 1..n / 2).unwrap()).unwrap();
        assert_eq!(squares, Vec::from_iter((0..m).map(|row| (row % 251).pow(2) as f32)));
    }
}

#[test]
fn a_shape_that_cublaslt_calls_invalid_is_computed_another_way() {
    const INVALID_VALUE: i32 = 7;
    let ctx = alone(cuda()).unwrap();
    let input = ctx.tensor(&[1.0_f32, 2.0], &[1, 2]).unwrap();
    let (weight, bias) = (
        ctx.tensor(&[1.0_f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap(),
        ctx.tensor(&[10.0_f32, 20.0], &[2]).unwrap(),
    );
    let product = |linear: Linear| {
        let mut output = ctx.zeros(DType::F32, &[1, 2]).unwrap();
        ctx.pure_matmul(&input, &linear, &mut output).and_then(|()| ctx.to_vec::<f32>(&output)).unwrap()
    };
    // The heuristic refuses the bias of a single row, but takes the product without it.
    assert_eq!((product(Linear::nk(&weight).bias(&bias)), count(c"coc_matmul")), (vec![15.0, 31.0], 0));
    crate::support::fail(c"cublasLtMatmul", 0, INVALID_VALUE);
    assert_eq!((product(Linear::kn(&weight)), count(c"coc_matmul")), (vec![7.0, 10.0], 1));
}
