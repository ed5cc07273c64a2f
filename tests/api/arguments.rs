use std::time::Duration;

use coc_ops::mock::MockDomains;
use coc_ops::{
    Backend, Context, DType, Device, Domain, ErrorKind, Grid2d, Linear, Op, Reduction, TensorView,
    TensorViewMut, bf16,
};

use crate::{all_reduce, expect_error};

const INVALID: ErrorKind = ErrorKind::InvalidArgument;

#[test]
fn bad_arguments_name_the_op_the_rank_and_both_values() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F32, shape).unwrap();
        let (input, weight, rank) = (zeros(&[4, 3]), zeros(&[5, 3]), format!("on rank {}", ctx.rank()));
        let linear = Linear::nk(&weight);

        let result = ctx.matmul_all_reduce(&input, &Linear::kn(&weight), &mut zeros(&[4, 3]));
        expect_error(
            &result,
            INVALID,
            &["matmul_all_reduce", &rank, "input is [4, 3]", "must be [4, 5]", "kn"],
        );
        let result = ctx.matmul_reduce_scatter(&input, &linear, &mut zeros(&[4, 5]));
        expect_error(&result, INVALID, &["output is [4, 5]", "must be [2, 5]"]);
        let result = ctx.all_gather_matmul(&input, &linear, &mut zeros(&[4, 5]));
        expect_error(&result, INVALID, &["input is [4, 3]", "must be [2, 3]"]);
        let result = ctx.all_gather_matmul_v2(&input, &linear, &mut zeros(&[8, 5]), &mut zeros(&[4, 3]));
        expect_error(&result, INVALID, &["gathered output is [4, 3]", "must be [8, 3]"]);
        let result = ctx.pure_matmul(&input, &linear, &mut ctx.zeros(DType::F16, &[4, 5]).unwrap());
        expect_error(&result, INVALID, &["output is f16", "weight is f32"]);
        for (grid, words) in
            [(Grid2d::new(2, 2, true), "2 x 2"), (Grid2d::new(0, usize::MAX, true), "size 2")]
        {
            let result = ctx.all_gather_matmul_reduce_scatter(&input, &linear, &mut zeros(&[4, 5]), grid);
            expect_error(&result, INVALID, &[words]);
        }
        let result = ctx.all_gather_matmul_reduce_scatter(
            &zeros(&[3, 3]),
            &linear,
            &mut zeros(&[1, 5]),
            Grid2d::new(1, 2, true),
        );
        expect_error(&result, INVALID, &["rs_dim 2", "3 gathered rows"]);
        expect_error(&ctx.reserve(Op::AllReduce, &linear, 8), INVALID, &["takes no linear"]);
        expect_error(&ctx.reserve(Op::MatmulAllReduce, &linear, usize::MAX), INVALID, &["too large"]);

        // SAFETY: the view is refused before it is read.
        let elsewhere =
            unsafe { TensorView::from_raw_parts(Device::Cuda(0), 256 as _, DType::F32, &[4, 3], None) };
        let result = ctx.pure_matmul(elsewhere.unwrap(), &linear, &mut zeros(&[4, 5]));
        expect_error(&result, INVALID, &["input is on cuda:0", "context is on cpu"]);

        assert_eq!(ctx.flops().total(), 0);
        all_reduce(&ctx).unwrap()
    });
    assert_eq!(ranks.unwrap(), [2.0; 2]);
}

#[test]
fn an_output_may_interleave_with_an_input_but_not_overlap_it() {
    let results = MockDomains::new(1).run(|ctx| {
        let mut buffer = [1.0_f32, 2.0, 0.0, 0.0, 3.0, 4.0, 0.0, 0.0];
        let (start, identity) =
            (buffer.as_mut_ptr(), ctx.tensor(&[1.0_f32, 0.0, 0.0, 1.0], &[2, 2]).unwrap());
        let write_at = |column: usize| {
            // SAFETY: both views lie within the buffer, and the call refuses them if they overlap.
            let (input, output) = unsafe {
                let input =
                    TensorView::from_raw_parts(Device::Cpu, start.cast(), DType::F32, &[2, 2], Some(&[4, 1]));
                let output = TensorViewMut::from_raw_parts(
                    Device::Cpu,
                    start.add(column).cast(),
                    DType::F32,
                    &[2, 2],
                    Some(&[4, 1]),
                );
                (input.unwrap(), output.unwrap())
            };
            ctx.pure_matmul(input, &Linear::nk(&identity), output)
        };
        expect_error(&write_at(1), INVALID, &["output overlaps the input"]);
        write_at(2).unwrap();
        buffer
    });
    assert_eq!(results.unwrap()[0], [1.0, 2.0, 1.0, 2.0, 3.0, 4.0, 3.0, 4.0]);
}

#[test]
fn offsets_past_32_bits_are_right() {
    // Only the pages of the two rows are ever touched.
    let pitch = (1 << 31) + 5;
    let mut far_apart = vec![0_u16; pitch + 4];
    let bits = [1.0, 2.0, 3.0, 4.0].map(|value| bf16::from_f32(value).to_bits());
    far_apart[..2].copy_from_slice(&bits[..2]);
    far_apart[pitch..pitch + 2].copy_from_slice(&bits[2..]);
    let results = MockDomains::new(2).run(|ctx| {
        // SAFETY: the vector holds both rows and outlives the ranks.
        let view = unsafe {
            TensorView::from_raw_parts(
                Device::Cpu,
                far_apart.as_ptr().cast(),
                DType::BF16,
                &[2, 2],
                Some(&[pitch, 1]),
            )
        };
        let (view, mut output) = (view.unwrap(), ctx.zeros(DType::BF16, &[2, 2]).unwrap());
        [Linear::nk(view), Linear::kn(view)].map(|linear| {
            ctx.matmul_all_reduce(view, &linear, &mut output).unwrap();
            ctx.to_vec::<bf16>(&output).unwrap().into_iter().map(f32::from).collect::<Vec<_>>()
        })
    });
    assert_eq!(results.unwrap()[1], [[10.0, 22.0, 22.0, 50.0], [14.0, 20.0, 30.0, 44.0]]);
}

#[test]
fn sizes_that_overflow_or_exceed_memory_are_refused_without_communication() {
    let mock = MockDomains::new(2);
    mock.run(|ctx| {
        expect_error(&TensorView::new(&[0.0_f32; 0], &[usize::MAX, 2, 4]), INVALID, &["too large"]);
        expect_error(&ctx.zeros(DType::F32, &[1 << 40, 1 << 40]), INVALID, &["too large"]);
        expect_error(&ctx.zeros(DType::F32, &[1 << 24, 1 << 24]), ErrorKind::OutOfMemory, &["bytes"]);
    })
    .unwrap();
    assert_eq!(mock.calls(0), []);
}

#[test]
fn shards_may_differ_only_when_marked_as_uneven() {
    let call = |marks: [bool; 2]| {
        let results = MockDomains::new(2).run(|ctx| {
            let ones = ctx.tensor(&[1.0_f32; 3][..2 + ctx.rank()], &[1, 2 + ctx.rank()])?;
            let mut output = ctx.zeros(DType::F32, &[1, 1])?;
            ctx.matmul_all_reduce(&ones, &Linear::nk(&ones).uneven(marks[ctx.rank()]), &mut output)?;
            ctx.to_vec::<f32>(&output)
        });
        results.unwrap().remove(0)
    };
    assert_eq!(call([true, true]).unwrap(), [5.0]);
    expect_error(
        &call([false, false]),
        ErrorKind::Mismatch,
        &["[1, 2]", "[1, 3]", "mark the linear as uneven"],
    );
    expect_error(&call([true, false]), ErrorKind::Mismatch, &["uneven"]);
}

#[test]
fn choices_past_the_limits_are_refused() {
    let join = |builder: coc_ops::ContextBuilder| builder.join(Domain::threads(1).unwrap().remove(0));
    expect_error(&join(Context::builder().threads(0)), INVALID, &["1 to 1024 threads"]);
    expect_error(&join(Context::builder().timeout(Duration::MAX)), INVALID, &["30 days"]);
    expect_error(&Domain::threads(0), INVALID, &["1 to 1024 ranks"]);
    expect_error(&Domain::on_host("tp", 2, 2), INVALID, &["no rank 2"]);
    expect_error(&Domain::on_host(&"x".repeat(257), 0, 2), INVALID, &["256 bytes"]);
}

#[test]
fn ranks_that_ask_for_different_reductions_do_not_join() {
    let join = |domain: Domain| {
        let builder = Context::builder().backend(Backend::Cpu).reduction(Reduction::ALL[domain.rank()]);
        std::thread::spawn(|| builder.join(domain))
    };
    for rank in Domain::threads(2).unwrap().into_iter().map(join).collect::<Vec<_>>() {
        expect_error(&rank.join().unwrap(), ErrorKind::Setup, &["fast", "exact"]);
    }
}
