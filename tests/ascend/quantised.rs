//! Quantised weights: which of Huawei's operators a format takes, and the values at the edges of each path.
//!
//! The CPU backend gives the expected values. The conformance suite compares both with a float64 reference.

use std::ffi::CStr;

use coc_ops::{
    Activation, Context, DType, ErrorKind, F8E4M3, Grid2d, InputQuant, Linear, Op, PreparedWeight, Reduction,
    Result, Tensor, TensorView, Weight, bf16, f16, row_block,
};

use crate::harness::{Rank, ascend, assert_fails, count_here, older_cann, scene};
use crate::heap::ALLOCATIONS;

const BOTH: [DType; 2] = [DType::F16, DType::BF16];
const QUANTISER: &CStr = c"aclnnDynamicQuant";
const W8A8: &CStr = c"aclnnQuantMatmulV5";
const W8A8_TILED: &CStr = c"aclnnQuantMatmulWeightNz";
const WEIGHT_ONLY: &CStr = c"aclnnWeightQuantBatchMatmulV2";
const LCOC: &CStr = c"lcoc kernels";
const NATIVE: [&CStr; 5] = [QUANTISER, W8A8, W8A8_TILED, WEIGHT_ONLY, LCOC];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Codes {
    Int8,
    Int4,
    Fp8,
}

/// A call whose data differ between ranks. Dynamic scales are powers of two, so that no code is left to a tie.
#[derive(Clone, Copy, Debug)]
struct Call {
    op: Op,
    dtype: DType,
    extents: (usize, usize, usize),
    codes: Codes,
    /// A group must be a multiple of 8.
    block: (usize, usize),
    /// About the size of the weight's scales.
    scale: f32,
    zero_point: bool,
    input: Option<InputQuant>,
    is_static: bool,
    input_zero_point: bool,
    bias: bool,
    gated: bool,
}

const INT8: Call = Call {
    op: Op::PureMatmul,
    dtype: DType::BF16,
    extents: (8, 96, 64),
    codes: Codes::Int8,
    block: (1, usize::MAX >> 33),
    scale: 0.003,
    zero_point: false,
    input: None,
    is_static: false,
    input_zero_point: false,
    bias: false,
    gated: false,
};
const INT4: Call = Call { codes: Codes::Int4, block: (1, 32), zero_point: true, ..INT8 };
const DYNAMIC: Call = Call { input: Some(InputQuant::Int8), ..INT8 };
const STATIC: Call = Call { is_static: true, ..DYNAMIC };
const FP8: Call = Call { codes: Codes::Fp8, block: (6, 40), input: Some(InputQuant::Fp8), ..INT8 };
/// A shape that lcoc all-reduces on 2 ranks.
const LONG: (usize, usize, usize) = (4, 8224, 64);

struct Operands {
    weight: PreparedWeight,
    input: Tensor,
    bias: Tensor,
    output: Tensor,
    gathered: Tensor,
}

fn upload(ctx: &Context, dtype: DType, shape: [usize; 2], values: &[f32]) -> Tensor {
    match dtype {
        DType::F16 => ctx.tensor(&Vec::from_iter(values.iter().copied().map(f16::from_f32)), &shape),
        DType::BF16 => ctx.tensor(&Vec::from_iter(values.iter().copied().map(bf16::from_f32)), &shape),
        _ => ctx.tensor(values, &shape),
    }
    .unwrap()
}

fn download(ctx: &Context, dtype: DType, tensor: &Tensor) -> Vec<f32> {
    match dtype {
        DType::F16 => ctx.to_vec::<f16>(tensor).unwrap().into_iter().map(f32::from).collect(),
        _ => ctx.to_vec::<bf16>(tensor).unwrap().into_iter().map(f32::from).collect(),
    }
}

impl Call {
    fn weight(&self, ctx: &Context) -> PreparedWeight {
        let ((_, k, n), mut rng) = (self.extents, fastrand::Rng::with_seed(ctx.rank() as u64));
        let table = [n.div_ceil(self.block.0), k.div_ceil(self.block.1)];
        let mut integers = |count| -> Vec<i8> {
            (0..count).map(|_| if self.codes == Codes::Int4 { rng.i8(-8..8) } else { rng.i8(..) }).collect()
        };
        let (codes, zero_points) = (integers(n * k), integers(table[0] * table[1]));
        let scales = Vec::from_iter(
            zero_points.iter().map(|_| self.scale * (rng.f32() + [0.25, -1.25][rng.usize(..2)])),
        );
        let floats: Vec<_> = match self.codes {
            Codes::Fp8 => codes.iter().map(|&code| F8E4M3::from_f32(code.into())).collect(),
            _ => Vec::new(),
        };
        let mut weight = match self.codes {
            Codes::Int8 => Weight::nk(TensorView::new(&codes, &[n, k]).unwrap()),
            Codes::Int4 => Weight::nk(TensorView::new(&codes, &[n, k]).unwrap()).bits(4),
            Codes::Fp8 => Weight::nk(TensorView::new(&floats, &[n, k]).unwrap()),
        };
        weight =
            weight.scale(TensorView::new(&scales, &table).unwrap()).block(self.block.0, self.block.1.min(k));
        if self.zero_point {
            weight = weight.zero_point(TensorView::new(&zero_points, &table).unwrap());
        }
        weight = self.input.map_or(weight, |input| weight.input_quant(input));
        if self.is_static {
            weight = weight.input_scale(0.25 / (1 << ctx.rank()) as f32);
        }
        if self.input_zero_point {
            weight = weight.input_zero_point(20 - 30 * ctx.rank() as i8);
        }
        ctx.prepare(weight).unwrap()
    }

    /// Rank 0's first row is zero. Where inputs are quantised, its second has an infinity or a NaN.
    fn input(&self, rank: usize, rows: usize) -> Vec<f32> {
        let (k, mut rng) = (self.extents.1, fastrand::Rng::with_seed(100 + rank as u64));
        let largest = if self.input == Some(InputQuant::Fp8) { 448.0 } else { 127.0 };
        let mut element = |row: usize, col: usize| {
            let step = 1.0 / (4 << ((rank + row + col / self.block.1) % 3)) as f32;
            match (rank, row) {
                (0, 0) => 0.0,
                (0, 1) if col == k / 2 && self.input.is_some() => [f32::NAN, f32::INFINITY][k / 32 % 2],
                _ => step * if col.is_multiple_of(8) { -largest } else { largest * (1.9 * rng.f32() - 0.95) },
            }
        };
        (0..rows * k).map(|index| element(index / k, index % k)).collect()
    }

    fn operands(&self, ctx: &Context, weight: PreparedWeight) -> Operands {
        let ((m, k, n), own) = (self.extents, row_block(self.extents.0, ctx.size(), ctx.rank()).len());
        let gathers =
            matches!(self.op, Op::AllGatherMatmul | Op::AllGatherMatmulV2 | Op::AllGatherMatmulReduceScatter);
        let (input_rows, output_rows) =
            (if gathers { own } else { m }, if self.op == Op::MatmulReduceScatter { own } else { m });
        let bias = Vec::from_iter((0..n).map(|col| 1000.0 * self.scale * col as f32));
        let output = [output_rows, if self.gated { n / 2 } else { n }];
        Operands {
            weight,
            input: upload(ctx, self.dtype, [input_rows, k], &self.input(ctx.rank(), input_rows)),
            bias: upload(ctx, self.dtype, [1, n], &bias),
            output: upload(ctx, self.dtype, output, &vec![7.0; output[0] * output[1]]),
            gathered: ctx.zeros(self.dtype, &[m, k]).unwrap(),
        }
    }

    fn linear<'a>(&self, weight: &'a PreparedWeight, bias: &'a Tensor) -> Linear<'a> {
        let linear = Linear::prepared(weight);
        let linear = if self.gated { linear.gated(true).activation(Activation::LeakyRelu) } else { linear };
        if self.bias { linear.bias(bias) } else { linear }
    }

    fn call(&self, ctx: &Context, operands: &mut Operands) -> Result<()> {
        let Operands { weight, input, bias, output, gathered } = operands;
        let (x, linear) = (&*input, &self.linear(weight, bias));
        match self.op {
            Op::AllGatherMatmulReduceScatter => {
                ctx.all_gather_matmul_reduce_scatter(x, linear, output, Grid2d::new(ctx.size(), 1, true))
            }
            Op::AllGatherMatmulV2 => ctx.all_gather_matmul_v2(x, linear, output, gathered),
            Op::AllGatherMatmul => ctx.all_gather_matmul(x, linear, output),
            Op::MatmulReduceScatter => ctx.matmul_reduce_scatter(x, linear, output),
            Op::MatmulAllReduce => ctx.matmul_all_reduce(x, linear, output),
            _ => ctx.pure_matmul(x, linear, output),
        }
    }

    fn output(&self, ctx: &Context) -> Vec<f32> {
        let mut operands = self.operands(ctx, self.weight(ctx));
        self.call(ctx, &mut operands).unwrap();
        download(ctx, self.dtype, &operands.output)
    }

    /// Checks the values, and that it takes just the `expected` ones of Huawei's quantised operators.
    #[track_caller]
    fn takes(&self, [ctx, cpu]: &[Context; 2], expected: &[&CStr]) {
        let before = NATIVE.map(count_here);
        let (ours, theirs) = (self.output(ctx), self.output(cpu));
        let taken = NATIVE.into_iter().zip(before).filter(|&(name, before)| count_here(name) > before);
        assert_eq!(Vec::from_iter(taken.map(|(name, _)| name)), expected, "{self:?}");
        let squares =
            Vec::from_iter(theirs.iter().filter(|it| !it.is_nan()).map(|&it| f64::from(it).powi(2)));
        let rms = (squares.iter().sum::<f64>() / squares.len() as f64).sqrt() as f32;
        assert!(rms > 0.0 && rms.is_finite(), "{self:?}");
        let tolerance = if self.dtype == DType::F16 { 5e-3 } else { 4e-2 };
        for (index, (&ours, &theirs)) in ours.iter().zip(&theirs).enumerate() {
            let allowed = if theirs == 0.0 && self.op == Op::PureMatmul {
                0.0
            } else {
                tolerance * (theirs.abs() + rms)
            };
            let agrees = (ours - theirs).abs() <= allowed || (ours.is_nan() && theirs.is_nan());
            assert!(agrees, "element {index} is {ours}, not {theirs}: {self:?}");
        }
    }
}

fn contexts(rank: &Rank, reduction: Reduction) -> [Context; 2] {
    [rank.try_join("main", ascend().reduction(reduction)).unwrap(), rank.join_cpu()]
}

/// A call, and what it takes in `fast` mode with f16 and with bf16.
fn local_paths() -> Vec<(Call, [&'static [&'static CStr]; 2])> {
    let general: [&[&CStr]; 2] = [&[]; 2];
    vec![
        (INT8, [&[WEIGHT_ONLY]; 2]),
        (Call { block: (3, 64), zero_point: true, bias: true, ..INT8 }, [&[WEIGHT_ONLY]; 2]),
        (Call { gated: true, ..INT4 }, [&[WEIGHT_ONLY]; 2]),
        (Call { block: INT8.block, ..INT4 }, [&[WEIGHT_ONLY]; 2]),
        (Call { gated: true, bias: true, ..INT4 }, general),
        (Call { block: (5, 24), ..INT4 }, general),
        (Call { extents: (8, 97, 3), ..INT4 }, general),
        (Call { extents: (3, 1, 1), ..INT4 }, general),
        (Call { scale: 1e-7, ..INT8 }, [&[], &[WEIGHT_ONLY]]),
        (Call { scale: 1e-6, ..INT4 }, [&[], &[WEIGHT_ONLY]]),
        (Call { input: DYNAMIC.input, ..INT4 }, [&[QUANTISER], &[QUANTISER, WEIGHT_ONLY]]),
        (Call { block: (1, 64), ..DYNAMIC }, [&[], &[WEIGHT_ONLY]]),
        (Call { zero_point: true, input_zero_point: true, ..STATIC }, [&[], &[WEIGHT_ONLY]]),
        (Call { scale: 1e-7, ..DYNAMIC }, [&[QUANTISER, W8A8_TILED]; 2]),
        (Call { extents: (8, 70, 6), bias: true, gated: true, ..DYNAMIC }, [&[QUANTISER, W8A8]; 2]),
        (STATIC, [&[W8A8_TILED]; 2]),
        (Call { input_zero_point: true, ..STATIC }, [&[W8A8_TILED]; 2]),
        (FP8, general),
        (Call { input: None, block: INT8.block, ..FP8 }, general),
        (Call { is_static: true, ..FP8 }, general),
    ]
}

#[test]
fn each_format_takes_the_operators_that_give_its_values() {
    scene("fast", 1, &[], |rank| {
        let contexts = contexts(rank, Reduction::Fast);
        for (call, paths) in local_paths() {
            BOTH.into_iter()
                .zip(paths)
                .for_each(|(dtype, path)| Call { dtype, ..call }.takes(&contexts, path));
        }
        // Sums of this many codes could overflow an i32, so the tiles are widened.
        Call { extents: (3, 65_568, 32), ..DYNAMIC }.takes(&contexts, &[QUANTISER]);
        let call = Call { dtype: DType::F32, ..INT8 };
        let mut operands = call.operands(&contexts[0], call.weight(&contexts[0]));
        assert_fails(call.call(&contexts[0], &mut operands), ErrorKind::Unsupported, "f16 and bf16 only");
    });
    scene("exact", 1, &[], |rank| {
        let contexts = contexts(rank, Reduction::Exact);
        for (call, [path, _]) in local_paths() {
            let path = Vec::from_iter(path.iter().copied().filter(|&name| name != WEIGHT_ONLY));
            BOTH.into_iter().for_each(|dtype| Call { dtype, ..call }.takes(&contexts, &path));
        }
    });
}

#[test]
fn other_releases_and_chips_take_the_general_path() {
    let home = older_cann();
    for variable in
        [("ASCEND_HOME_PATH", home.path().to_str().unwrap()), ("COC_STAND_IN_SOC", "Ascend950PR_9599")]
    {
        scene(variable.0, 1, &[variable], |rank| {
            let contexts = contexts(rank, Reduction::Fast);
            for (call, _) in local_paths() {
                BOTH.into_iter().for_each(|dtype| Call { dtype, ..call }.takes(&contexts, &[]));
            }
        });
    }
    scene("ATB 8.1", 2, &[("COC_STAND_IN_ATB_8_1", "1")], |rank| {
        let (contexts, op) = (contexts(rank, Reduction::Fast), Op::MatmulAllReduce);
        Call { op, extents: LONG, ..INT8 }.takes(&contexts, &[LCOC]);
        Call { op, extents: LONG, ..STATIC }.takes(&contexts, &[W8A8_TILED]);
        Call { op: Op::AllGatherMatmul, ..INT8 }.takes(&contexts, &[WEIGHT_ONLY]);
    });
}

#[test]
fn lcoc_runs_the_modes_in_which_every_row_keeps_its_own_scale() {
    scene("fast", 2, &[], |rank| {
        let contexts = contexts(rank, Reduction::Fast);
        let all_reduce = |call| Call { op: Op::MatmulAllReduce, extents: LONG, ..call };
        let grouped = Call { block: (1, 64), zero_point: true, bias: true, ..INT8 };
        for call in [INT8, grouped] {
            let [scatter, gather] =
                [Op::MatmulReduceScatter, Op::AllGatherMatmul].map(|op| Call { op, ..call });
            for call in [all_reduce(call), scatter, gather] {
                call.takes(&contexts, &[LCOC]);
                Call { dtype: DType::F16, ..call }.takes(&contexts, &[WEIGHT_ONLY]);
            }
            for op in [Op::MatmulAllReduce, Op::AllGatherMatmulV2, Op::AllGatherMatmulReduceScatter] {
                Call { op, ..call }.takes(&contexts, &[WEIGHT_ONLY]);
            }
        }
        Call { op: Op::AllGatherMatmul, extents: (8, 96, 32), ..grouped }.takes(&contexts, &[WEIGHT_ONLY]);
        all_reduce(DYNAMIC).takes(&contexts, &[QUANTISER, LCOC]);
        Call { extents: (4, 8224, 48), ..all_reduce(DYNAMIC) }.takes(&contexts, &[QUANTISER, LCOC]);
        Call { extents: (4, 8200, 5), bias: true, ..all_reduce(STATIC) }.takes(&contexts, &[LCOC]);
        Call { dtype: DType::F16, scale: 1e-3, ..all_reduce(STATIC) }.takes(&contexts, &[W8A8_TILED]);
        Call { input_zero_point: true, ..all_reduce(STATIC) }.takes(&contexts, &[W8A8_TILED]);
        all_reduce(INT4).takes(&contexts, &[WEIGHT_ONLY]);
        for op in [Op::MatmulAllReduce, Op::MatmulReduceScatter, Op::AllGatherMatmul, Op::AllGatherMatmulV2] {
            Call { op, ..DYNAMIC }.takes(&contexts, &[QUANTISER, W8A8_TILED]);
            Call { op, input_zero_point: true, ..STATIC }.takes(&contexts, &[W8A8_TILED]);
            Call { op, ..FP8 }.takes(&contexts, &[]);
        }
    });
    scene("exact", 2, &[], |rank| {
        let (contexts, op) = (contexts(rank, Reduction::Exact), Op::MatmulAllReduce);
        Call { op, extents: LONG, ..INT8 }.takes(&contexts, &[]);
        Call { op, extents: LONG, ..STATIC }.takes(&contexts, &[W8A8_TILED]);
    });
}

#[test]
fn wide_weights_pass_in_slabs_and_long_inputs_in_chunks() {
    scene("slabs", 1, &[], |rank| {
        let contexts = contexts(rank, Reduction::Fast);
        let slabs = Call { extents: (2, 40_000, 130), block: (20, 4000), gated: true, bias: true, ..INT4 };
        let before = count_here(c"aclnnFloor");
        slabs.takes(&contexts, &[]);
        assert_eq!(count_here(c"aclnnFloor") - before, 2 * 3);
        let before = count_here(c"aclnnReduceSum");
        Call { extents: (65, 65_536, 1), block: (1, 4096), ..DYNAMIC }.takes(&contexts, &[QUANTISER]);
        assert_eq!(count_here(c"aclnnReduceSum") - before, 2);
    });
}

#[test]
fn fp8_is_decoded_and_rounded_exactly() {
    scene("fp8", 1, &[], |rank| {
        let ctx = rank.join();
        let multiply = |weight: Weight, values: &[f32]| {
            let weight = ctx.prepare(weight.scale(TensorView::new(&[1.0_f32], &[1]).unwrap())).unwrap();
            let input = upload(&ctx, DType::F16, [values.len(), 1], values);
            let mut output = ctx.zeros(DType::F16, &[values.len(), weight.n()]).unwrap();
            ctx.pure_matmul(&input, &Linear::prepared(&weight), &mut output).unwrap();
            download(&ctx, DType::F16, &output)
        };
        let codes = Vec::from_iter((0..=u8::MAX).map(F8E4M3::from_bits).filter(|code| !code.is_nan()));
        let decoded = multiply(Weight::nk(TensorView::new(&codes, &[codes.len(), 1]).unwrap()), &[1.0]);
        assert_eq!(decoded, Vec::from_iter(codes.iter().map(|code| code.to_f32())));

        let values = Vec::from_iter(
            (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| x.is_finite()),
        );
        let one = Weight::nk(TensorView::new(&[1_i8], &[1, 1]).unwrap());
        let rounded = multiply(one.input_quant(InputQuant::Fp8).input_scale(1.0), &values);
        for (value, rounded) in values.into_iter().zip(rounded) {
            assert_eq!(rounded, F8E4M3::from_f32(value).to_f32(), "{value}");
        }
    });
}

#[test]
fn weights_stay_small() {
    scene("sizes", 1, &[], |rank| {
        let ctx = rank.join();
        let narrow_blocks = Call { block: (128, 1), ..INT8 };
        for call in [INT8, INT4, FP8, narrow_blocks, Call { input_zero_point: true, ..STATIC }] {
            let share =
                Call { extents: (0, 256, 256), ..call }.weight(&ctx).nbytes() as f32 / (2 * 256 * 256) as f32;
            assert!(share <= if call.codes == Codes::Int4 { 0.35 } else { 0.6 }, "{share} for {call:?}");
        }
    });
}

#[test]
fn after_reserve_no_smaller_call_allocates_and_a_warm_one_takes_no_heap() {
    let calls = [
        Call { op: Op::MatmulAllReduce, extents: (66, LONG.1, 2), ..DYNAMIC },
        Call { op: Op::MatmulReduceScatter, block: (1, 32), ..INT8 },
        Call { op: Op::AllGatherMatmul, ..INT4 },
        Call { op: Op::AllGatherMatmulV2, input_zero_point: true, ..STATIC },
        Call { op: Op::AllGatherMatmul, dtype: DType::F16, ..FP8 },
    ];
    for reduction in [Reduction::Fast, Reduction::Exact] {
        scene(&reduction.to_string(), 2, &[], |rank| {
            for (index, call) in calls.into_iter().enumerate() {
                let ctx = rank.try_join(&index.to_string(), ascend().reduction(reduction)).unwrap();
                let weight = call.weight(&ctx);
                ctx.reserve(call.op, &Linear::prepared(&weight), 66).unwrap();
                for m in [66, 1, 2, 5] {
                    let call = Call { extents: (m, call.extents.1, call.extents.2), ..call };
                    let mut operands = call.operands(&ctx, weight.clone());
                    let before = [c"allocations", c"CreateOperation"].map(count_here);
                    call.call(&ctx, &mut operands).unwrap();
                    assert_eq!([c"allocations", c"CreateOperation"].map(count_here), before, "{call:?}");
                    if m == 2 {
                        // These also fill the watchdog's tables.
                        (0..64).for_each(|_| call.call(&ctx, &mut operands).unwrap());
                        let before = ALLOCATIONS.get();
                        call.call(&ctx, &mut operands).unwrap();
                        assert_eq!(ALLOCATIONS.get(), before, "{call:?}");
                    }
                }
            }
        });
    }
}
