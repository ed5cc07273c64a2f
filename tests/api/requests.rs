//! The entries that take an op as a value. They are safe, so they must refuse whatever does not fit.

use coc_core::{Need, NormOptions, Request, Role};
use coc_ops::mock::MockDomains;
use coc_ops::{Activation, DType, ErrorKind, Grid2d, Linear, Op, TensorView, TensorViewMut, WeightLayout};

use crate::{all_reduce, expect_error};

const OUTSIDE: f32 = 12345.0;

#[test]
fn any_request_is_refused_or_keeps_to_its_operands() {
    let cache = tempfile::tempdir().unwrap();
    let ranks = MockDomains::new(2).configure(|builder| builder.cache_dir(cache.path())).run(|ctx| {
        // Both ranks draw the same requests. Their row counts are even, so both come to the same verdict.
        let mut rng = fastrand::Rng::with_seed(1);
        let grids = [(1, 2), (2, 1), (2, 2), (0, 0)].map(|(ag, rs)| Grid2d::new(ag, rs, true));
        let mut accepted = Vec::new();
        for _ in 0..10_000 {
            let op = Op::ALL[rng.usize(..Op::ALL.len())];
            let mut memory = [[OUTSIDE; 48]; Role::COUNT];
            let mut lengths = [0; Role::COUNT];
            let mut request = Request::new(op);
            for (role, memory) in Role::all().zip(&mut memory) {
                let is_taken =
                    role.need(op) == Need::Always || (role.need(op) == Need::Optional && rng.bool());
                let rows =
                    if matches!(role, Role::Bias | Role::NormWeight) { 1 } else { [2, 4][rng.usize(..2)] };
                let [rows, cols] = [rows, 2].map(|usual| *[0, 4].get(rng.usize(..20)).unwrap_or(&usual));
                if is_taken == (rng.usize(..12) > 0) {
                    lengths[role as usize] = rows * cols;
                    let elements = &mut memory[16..16 + rows * cols];
                    elements.fill(1.0);
                    request.write(role, TensorViewMut::new(elements, &[rows, cols]).unwrap());
                }
            }
            if request.operand(Role::NormWeight).is_some() == (rng.usize(..12) > 0) {
                request.options.norm = Some(NormOptions::new(1e-5, 0.0));
            }
            match rng.usize(..17) {
                12 => request.options.gated = true,
                13 => request.counts = Some([&[1, 1][..], &[2, 2], &[4], &[usize::MAX; 2]][rng.usize(..4)]),
                14 => request.cols = Some([0, 2, 4, usize::MAX][rng.usize(..4)]),
                15 => request.stated.0[rng.usize(..Role::COUNT)] = rng.choice(DType::ALL).copied(),
                0 => request.rows = Some([0, 2, 4, usize::MAX][rng.usize(..4)]),
                1 => request.options.partial = Some(DType::ALL[rng.usize(..DType::ALL.len())]),
                2 => request.options.layout = WeightLayout::Kn,
                3 => request.options.activation = Activation::Relu,
                4..10 if op.has_grid() || rng.usize(..6) == 0 => {
                    request.options.grid = Some(grids[rng.usize(..grids.len())])
                }
                _ => {}
            }
            let result = match rng.usize(..40) {
                0 => ctx.tune_outline(&request).map(drop),
                1..5 => ctx.reserve_outline(&request),
                _ => ctx.execute(&mut request).inspect(|()| accepted.push(op)),
            };
            if result.is_err() {
                expect_error(&result, ErrorKind::InvalidArgument, &[op.name()]);
            }
            for (memory, length) in memory.iter().zip(lengths) {
                assert!(memory[..16].iter().chain(&memory[16 + length..]).all(|&value| value == OUTSIDE));
                // Anything read from outside an operand would dwarf the sums of ones.
                assert!(memory[16..16 + length].iter().all(|&value| value < 100.0), "{op}: {memory:?}");
            }
        }
        assert!(Op::FUSED.iter().all(|op| accepted.contains(op)));
        all_reduce(&ctx)
    });
    assert!(ranks.unwrap().into_iter().all(|sum| sum.unwrap() == 2.0));
}

#[test]
fn a_fault_in_the_linear_is_named_before_one_in_the_input() {
    let ranks = MockDomains::new(1).run(|ctx| {
        let ones = |shape: &[usize]| TensorView::new(&[1.0_f32; 4][..shape.iter().product()], shape).unwrap();
        let linear = Linear::nk(ones(&[2, 2])).bias(ones(&[3]));
        ctx.pure_matmul(ones(&[1, 3]), &linear, &mut ctx.zeros(DType::F32, &[1, 2])?)
    });
    expect_error(&ranks.unwrap()[0], ErrorKind::InvalidArgument, &["the bias is [1, 3]"]);
}
