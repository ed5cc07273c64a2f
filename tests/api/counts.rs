//! Gathers and scatters in blocks of the caller's choosing, and flat tensors.

use coc_ops::mock::MockDomains;
use coc_ops::{
    Backend, Context, DType, Domain, Element, ErrorKind, Linear, Op, Outline, Output, Result, RmsNorm,
};

use crate::expect_error;
use crate::heap::ALLOCATIONS;

const SIZE: usize = 3;
const MOST_ROWS: usize = 1300;
const WIDTH: usize = 1024;
const OPS: [Op; 8] = [
    Op::MatmulReduceScatter,
    Op::AllGatherMatmul,
    Op::AllGatherMatmulV2,
    Op::AllGather,
    Op::AllGatherColumns,
    Op::ReduceScatter,
    Op::AllGatherWith,
    Op::ReduceScatterWith,
];

/// Reserves `op`, and returns the allocations of calls whose counts and M all differ.
fn allocations_after_reserving(ctx: &Context, op: Op) -> Result<usize> {
    let zeros = |rows: usize, cols: usize| ctx.zeros(DType::BF16, &[rows, cols]);
    let (k, n) = if op.sums() { (2, WIDTH) } else { (WIDTH, 2) };
    let (weight, gain) = (zeros(n, k)?, zeros(1, WIDTH)?);
    let (linear, norm) = (Linear::nk(&weight), RmsNorm::new(&gain, 1e-6));
    let outline = |rows| {
        let outline = match op.has_matmul() {
            true => Outline::new(op, &linear, rows),
            false => Outline::collective(op, DType::BF16, rows, WIDTH),
        };
        if op.sums() { outline.residual(DType::BF16).norm(norm) } else { outline }
    };
    // With an entry in the tuner's table, each call looks for its own.
    ctx.tune(Op::PureMatmul, &linear, 1)?;
    ctx.reserve_for(&outline(MOST_ROWS))?;

    let (mut rng, mut allocations) = (fastrand::Rng::with_seed(1), 0);
    for step in 0..12 {
        let m = if step < 2 { MOST_ROWS } else { rng.usize(..=MOST_ROWS) >> rng.usize(..6) };
        let whole = if op == Op::AllGatherColumns { WIDTH } else { m };
        let first = if step == 0 { whole } else { rng.usize(..=whole) };
        let second = rng.usize(..=whole - first);
        let counts = [first, second, whole - first - second];
        let (own, counted) = (counts[ctx.rank()], ctx.with_counts(&counts));
        let (mut all, mut block, mut residual) = (zeros(m, WIDTH)?, zeros(own, WIDTH)?, zeros(own, WIDTH)?);
        let (mut narrow, columns) = (zeros(m, 2)?, zeros(m, own)?);

        let before = ALLOCATIONS.get();
        let normed = Output::new(&mut block).residual(&mut residual).norm(norm);
        match op {
            Op::MatmulReduceScatter => counted.matmul_reduce_scatter(&narrow, &linear, normed),
            Op::ReduceScatter => counted.reduce_scatter(&all, normed),
            Op::ReduceScatterWith => counted.reduce_scatter_with(DType::F32, normed, |_, _, _| Ok(())),
            Op::AllGatherMatmul => counted.all_gather_matmul(&block, &linear, &mut narrow),
            Op::AllGatherMatmulV2 => counted.all_gather_matmul_v2(&block, &linear, &mut narrow, &mut all),
            Op::AllGather => counted.all_gather(&block, &mut all),
            Op::AllGatherColumns => counted.all_gather_columns(&columns, &mut all),
            _ => counted.all_gather_with(&block, |_, _, _| Ok(())),
        }?;
        allocations += ALLOCATIONS.get() - before;
    }
    Ok(allocations)
}

/// A plan that was kept would be an allocation, so this also shows that counts cannot fill the plan cache.
#[test]
fn after_a_reservation_no_counts_allocate() {
    let cache = tempfile::tempdir().unwrap();
    for (op, unfused) in OPS.into_iter().flat_map(|op| [(op, false), (op, true)]) {
        let rank_main = |domain| {
            let ctx =
                Context::builder().backend(Backend::Cpu).threads(1).cache_dir(cache.path()).join(domain)?;
            allocations_after_reserving(&if unfused { ctx.unfused() } else { ctx }, op)
        };
        std::thread::scope(|scope| {
            for domain in Domain::threads(SIZE).unwrap() {
                scope.spawn(|| assert_eq!(rank_main(domain).unwrap(), 0, "{op}, unfused: {unfused}"));
            }
        });
    }
}

/// Gathers 4 rows, of which a rank brings `own`. An error must leave the output as it was.
fn gather_four(ctx: &Context, counts: &[usize], own: usize) -> Result<()> {
    let (input, mut output) = (ctx.tensor(&vec![1.0; own], &[own, 1])?, ctx.zeros(DType::F32, &[4, 1])?);
    let result = ctx.with_counts(counts).all_gather(&input, &mut output);
    assert_eq!((0..4).all(|row| output.view().row::<f32>(row).unwrap() == [0.0]), result.is_err());
    result
}

#[test]
fn counts_that_do_not_fit_are_refused_with_their_values() {
    let cases: [(&[usize], &[&str]); 4] = [
        (&[1, 2], &["counts [1, 2] add up to 3", "output has 4 rows"]),
        (&[4], &["each of the 2 ranks", "[4]"]),
        (&[usize::MAX, 5], &["too large"]),
        (&[1, 3], &["input is [2, 1]", "counts [1, 3]"]),
    ];
    let ranks = MockDomains::new(2).run(|ctx| {
        for (counts, words) in cases {
            expect_error(&gather_four(&ctx, counts, 2), ErrorKind::InvalidArgument, words);
        }
        gather_four(&ctx, &[4, 0], [4, 0][ctx.rank()])
    });
    ranks.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn counts_that_differ_between_ranks_are_named_on_all() {
    let ranks = MockDomains::new(2).run(|ctx| gather_four(&ctx, &[[1, 3], [3, 1]][ctx.rank()], 1));
    for result in ranks.unwrap() {
        expect_error(&result, ErrorKind::Mismatch, &["counts [1, 3]", "counts [3, 1]"]);
    }
}

fn gather<T: Element>(ctx: &Context, own: &[T], shape: &[usize], whole: &[usize]) -> Result<Vec<T>> {
    let mut all = ctx.zeros(T::DTYPE, whole)?;
    ctx.all_gather(&ctx.tensor(own, shape)?, &mut all)?;
    ctx.to_vec(&all)
}

#[test]
fn a_flat_tensor_is_divided_by_elements_unless_it_is_one_row() {
    let ranks = MockDomains::new(2).run(|ctx| {
        let (rank, own) = (ctx.rank(), [[1_u8, 2], [3, 4]][ctx.rank()]);
        for (shape, whole) in [(&[2][..], &[4][..]), (&[2], &[2, 2]), (&[1, 2], &[4]), (&[2, 1], &[4])] {
            assert_eq!(gather(&ctx, &own, shape, whole)?, [1, 2, 3, 4], "{shape:?} into {whole:?}");
        }
        assert_eq!(gather(&ctx, &[i64::MIN + rank as i64], &[], &[2])?, [i64::MIN, i64::MIN + 1]);
        assert_eq!(gather(&ctx, &own[rank..], &[2 - rank], &[3])?, [1, 2, 4]);
        assert_eq!(gather(&ctx, &own[..0], &[0], &[0])?, own[..0]);
        // One row belongs to rank 0.
        assert_eq!(gather(&ctx, &own[2 * rank..], &[1 - rank, 2], &[2])?, [1, 2]);

        let (mut scalar, mut half) = (ctx.tensor(&[1.5], &[])?, ctx.tensor(&[100.0, 200.0], &[2])?);
        ctx.all_reduce_in_place(&mut scalar)?;
        assert_eq!(ctx.to_vec::<f32>(&scalar)?, [3.0]);
        ctx.reduce_scatter(&ctx.tensor(&[1.0, 2.0], &[2])?, &mut scalar)?;
        ctx.reduce_scatter(&ctx.tensor(&[1.0, 2.0, 3.0, 4.0], &[4])?, Output::add_to(&mut half))?;
        Ok::<_, coc_ops::Error>([ctx.to_vec::<f32>(&scalar)?, ctx.to_vec(&half)?].concat())
    });
    assert_eq!(
        Result::<Vec<_>>::from_iter(ranks.unwrap()).unwrap(),
        [[2.0, 102.0, 204.0], [4.0, 106.0, 208.0]]
    );
}
