//! Sums that the ranks share out among themselves, and transfers in large domains.

use std::time::Duration;

use coc_ops::mock::MockDomains;
use coc_ops::{Context, DType, Error, ErrorKind, Grid2d, Linear, Output, Result, RmsNorm, bf16, row_block};

use crate::expect_error;

/// Values of such different sizes that another order of addition, or an earlier rounding, changes the sum.
fn values(seed: usize, count: usize) -> Vec<bf16> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let mut value = || if rng.bool() { f32::from(rng.i8(-1..=1)) * 1e7 } else { rng.f32() - 0.5 };
    (0..count).map(|_| bf16::from_f32(value())).collect()
}

/// The f32 sum of each rank's `values`, in the order of `ranks`.
fn sum_of(ranks: impl Iterator<Item = usize>, count: usize) -> Vec<f32> {
    let add =
        |sum: Vec<f32>, rank| sum.iter().zip(values(rank, count)).map(|(a, b)| a + b.to_f32()).collect();
    ranks.fold(vec![0.0; count], add)
}

fn rounded(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}

fn check_sums(ctx: &Context, (m, n): (usize, usize), sum: &[f32]) -> Result<()> {
    let (rank, own) = (ctx.rank(), values(ctx.rank(), m * n));
    let (mut partial, mut wide) = (ctx.tensor(&own, &[m, n])?, ctx.zeros(DType::F32, &[m, n])?);
    ctx.all_reduce(&partial, &mut wide)?;
    assert!(ctx.to_vec::<f32>(&wide)? == sum);

    let rows = row_block(m, ctx.size(), rank);
    let mut block = ctx.zeros(DType::BF16, &[rows.len(), n])?;
    ctx.reduce_scatter(&partial, &mut block)?;
    assert!(ctx.to_vec::<bf16>(&block)? == rounded(&sum[rows.start * n..rows.end * n]));

    // The residual and the norm are the rank's own. One that adds the sum to zeros finishes it alone.
    let (before, gain) = (values(1000 + rank, m * n), ctx.tensor(&values(2000 + rank, n), &[n])?);
    let (mut residual, norm) = (ctx.tensor(&before, &[m, n])?, RmsNorm::new(&gain, 1e-5));
    let mut normed = ctx.zeros(DType::BF16, &[m, n])?;
    ctx.all_reduce_with(
        DType::BF16,
        Output::new(&mut normed).residual(&mut residual).norm(norm),
        |rows, mut to, _| {
            rows.enumerate().try_for_each(|(index, row)| {
                to.row_mut(index).map(|to| to.copy_from_slice(&own[row * n..][..n]))
            })
        },
    )?;
    let expected = rounded(&Vec::from_iter(sum.iter().zip(before).map(|(sum, old)| sum + old.to_f32())));
    assert!(ctx.to_vec::<bf16>(&residual)? == expected);
    let mut alone = ctx.zeros(DType::BF16, &[m, n])?;
    let (nothing, no_weight) = (ctx.zeros(DType::BF16, &[m, 0])?, ctx.zeros(DType::BF16, &[n, 0])?);
    ctx.pure_matmul(
        &nothing,
        &Linear::nk(&no_weight),
        Output::new(&mut alone).residual(&mut residual).norm(norm),
    )?;
    assert!(ctx.to_vec::<bf16>(&normed)? == ctx.to_vec::<bf16>(&alone)?);

    ctx.all_reduce_in_place(&mut partial)?;
    assert!(ctx.to_vec::<bf16>(&partial)? == rounded(sum));
    Ok(())
}

#[test]
fn sums_are_in_rank_order_whatever_the_ranks_rows_and_plan() {
    for (size, m, n) in
        [(2, 9, 2001), (3, 20, 2001), (5, 2, 9001), (9, 13, 777), (33, 5, 7), (128, 1, 1100), (4, 0, 9)]
    {
        let sum = sum_of(0..size, m * n);
        assert!(size == 2 || m * n < 1000 || sum != sum_of((0..size).rev(), m * n));
        let ranks = MockDomains::new(size).run(|ctx| {
            [ctx.fused(), ctx.unfused(), ctx.overlapped(2)]
                .iter()
                .try_for_each(|ctx| check_sums(ctx, (m, n), &sum))
        });
        ranks.unwrap().into_iter().for_each(Result::unwrap);
    }
}

/// Blocks are larger than a slot's part for one peer, so they pass in several rounds.
#[test]
fn a_large_grid_sums_within_its_groups() {
    const N: usize = 9000;
    for (ag_dim, rs_dim, inner_dim_is_ag) in [(3, 11, true), (11, 3, false)] {
        let (size, m) = (ag_dim * rs_dim, 2 * ag_dim * rs_dim);
        let ranks = MockDomains::new(size).run(|ctx| {
            let (rank, grid) = (ctx.rank(), Grid2d::new(ag_dim, rs_dim, inner_dim_is_ag));
            let (in_gather, in_scatter) =
                if inner_dim_is_ag { (rank % ag_dim, rank / ag_dim) } else { (rank / rs_dim, rank % rs_dim) };
            let input = Vec::from_iter(row_block(m, ag_dim, in_gather).map(|row| (row + in_scatter) as f32));
            let weight = Vec::from_iter((0..N).map(|col| (col + in_gather) as f32));
            let (input, weight) = (ctx.tensor(&input, &[m / ag_dim, 1])?, ctx.tensor(&weight, &[N, 1])?);
            let mut output = ctx.zeros(DType::F32, &[m / rs_dim, N])?;
            ctx.all_gather_matmul_reduce_scatter(&input, &Linear::nk(&weight), &mut output, grid)?;
            for (index, row) in row_block(m, rs_dim, in_scatter).enumerate() {
                let inputs: usize = (row..row + rs_dim).sum();
                let expected = (0..N).map(|col| (inputs * (col + in_gather)) as f32);
                assert!(
                    output.view().row::<f32>(index)?.iter().copied().eq(expected),
                    "row {row} of rank {rank}"
                );
            }
            Ok::<_, Error>(())
        });
        ranks.unwrap().into_iter().for_each(Result::unwrap);
    }
}

/// The kernel is asked for the second tile before its rank adds a share of the first.
#[test]
fn a_rank_that_fails_or_stalls_before_it_adds_its_share_is_named_by_all() {
    for (stalls, kind) in [(false, ErrorKind::PeerFailed), (true, ErrorKind::Timeout)] {
        let done = std::sync::Barrier::new(5);
        let results =
            MockDomains::new(5).configure(|builder| builder.timeout(Duration::from_secs(2))).run(|ctx| {
                let mut output = ctx.zeros(DType::F32, &[1100, 1000])?;
                let result = ctx.all_reduce_with(DType::F32, &mut output, |rows, _, _| {
                    if ctx.rank() != 3 || rows.start == 0 {
                        return Ok(());
                    } else if stalls {
                        done.wait();
                    }
                    Err(Error::new(ErrorKind::Backend, "out of luck"))
                });
                if stalls && ctx.rank() != 3 {
                    done.wait();
                }
                result
            });
        for (_, result) in results.unwrap().iter().enumerate().filter(|&(rank, _)| rank != 3) {
            expect_error(result, kind, &["rank 3"]);
        }
    }
}
