use coc_ops::mock::MockDomains;
use coc_ops::{DType, Linear, Op, bf16, f16};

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
