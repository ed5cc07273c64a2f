use coc_ops::mock::MockDomains;
use coc_ops::{Backend, Context, DType, Domain, InputQuant, Linear, Op, Weight, bf16, f16};

#[test]
fn flops_are_counted_by_op_and_can_be_reset() {
    let counts = MockDomains::new(2).run(|ctx| {
        let zeros = |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap();
        let (input, weight) = (zeros(&[2, 2, 3]), zeros(&[5, 3]));
        let linear = Linear::nk(&weight);
        ctx.all_gather_matmul(&input, &linear, &mut zeros(&[8, 5])).unwrap();
        ctx.matmul_reduce_scatter(&input, &linear, &mut zeros(&[2, 5])).unwrap();
        ctx.unfused().matmul_reduce_scatter(&input, &linear, &mut zeros(&[2, 5])).unwrap();
        ctx.all_reduce_in_place(&mut zeros(&[4, 4])).unwrap();
        let flops = ctx.reset_flops();
        [flops.of(Op::AllGatherMatmul), flops.of(Op::MatmulReduceScatter), flops.total(), ctx.flops().total()]
    });
    assert_eq!(counts.unwrap(), [[240, 240, 480, 0]; 2]);
}

#[test]
fn the_cpu_keeps_subnormals() {
    fn doubled<T: coc_ops::Element>(tiny: T, one: T) -> T {
        let sums = MockDomains::new(2).run(|ctx| {
            let (input, weight) =
                (ctx.tensor(&[tiny], &[1, 1]).unwrap(), ctx.tensor(&[one], &[1, 1]).unwrap());
            let mut output = ctx.zeros(T::DTYPE, &[1, 1]).unwrap();
            ctx.matmul_all_reduce(&input, &Linear::nk(&weight), &mut output).unwrap();
            ctx.to_vec::<T>(&output).unwrap()[0]
        });
        sums.unwrap()[0]
    }
    assert_eq!(doubled(f32::from_bits(3), 1.0).to_bits(), 6);
    assert_eq!(doubled(f16::from_bits(3), f16::ONE).to_bits(), 6);
    assert_eq!(doubled(bf16::from_bits(3), bf16::ONE).to_bits(), 6);
}

#[test]
fn rows_and_messages_longer_than_the_shared_buffers_arrive() {
    const COLS: usize = 2_200_000;
    let ranks = MockDomains::new(2).run(|ctx| {
        let mut input = ctx.zeros(DType::F32, &[1, COLS]).unwrap();
        input.view_mut().row_mut::<f32>(0).unwrap()[COLS - 1] = 1.0 + ctx.rank() as f32;
        let mut gathered = ctx.zeros(DType::F32, &[2, COLS]).unwrap();
        ctx.all_gather(&input, &mut gathered).unwrap();
        ctx.all_reduce_in_place(&mut input).unwrap();
        let bytes = ctx.all_gather_bytes(&vec![7; 5_000_000 * ctx.rank()]).unwrap();
        assert!(bytes[0].is_empty() && bytes[1] == vec![7; 5_000_000]);
        [(&gathered, 0), (&gathered, 1), (&input, 0)]
            .map(|(tensor, row)| tensor.view().row::<f32>(row).unwrap()[COLS - 1])
    });
    assert_eq!(ranks.unwrap(), [[1.0, 2.0, 3.0]; 2]);
}

#[test]
fn threads_that_do_not_divide_the_row_blocks_give_every_row() {
    let (m, k, n) = (1536, 1024, 512);
    let ctx = Context::builder().backend(Backend::Cpu).threads(2);
    let ctx = ctx.join(Domain::threads(1).unwrap().remove(0)).unwrap();
    let value_of = |row: usize| (row % 101) as f32;
    let input = Vec::from_iter((0..m).flat_map(|row| std::iter::repeat_n(value_of(row), k)));
    let (input, one) = (ctx.tensor(&input, &[m, k]).unwrap(), ctx.tensor(&[1.0_f32], &[]).unwrap());
    let floats = ctx.tensor(&vec![1.0_f32; n * k], &[n, k]).unwrap();
    let codes = ctx.tensor(&vec![1_i8; n * k], &[n, k]).unwrap();
    let int8 = Weight::nk(&codes).scale(&one);
    for weight in [Weight::nk(&floats), int8.bits(4), int8.input_quant(InputQuant::Int8).input_scale(1.0)] {
        let (weight, mut output) = (ctx.prepare(weight).unwrap(), ctx.zeros(DType::F32, &[m, n]).unwrap());
        ctx.pure_matmul(&input, &Linear::prepared(&weight), &mut output).unwrap();
        let is_wrong =
            |&row: &usize| output.view().row::<f32>(row).unwrap() != vec![value_of(row) * k as f32; n];
        assert_eq!((0..m).find(is_wrong), None, "{weight:?}");
    }
}
