use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use coc_ops::mock::MockDomains;
use coc_ops::{DType, Error, ErrorKind, bf16, row_block};

use crate::expect_error;

#[test]
fn the_callers_kernels_see_every_row_whole_or_in_pieces() {
    // The wide case is cut into pieces.
    for (size, m, n) in [(1, 5, 3), (3, 2, 3), (3, 10, 3), (2, 1100, 2100), (3, 1100, 2100)] {
        let ranks = MockDomains::new(size).run(|ctx| {
            let own = row_block(m, size, ctx.rank());
            let values: Vec<f32> = own.clone().flat_map(|row| vec![row as f32; n]).collect();
            let mut seen = Vec::new();
            ctx.all_gather_with(&ctx.tensor(&values, &[own.len(), n])?, m, |rows, piece, queue| {
                assert!(queue.stream().is_none());
                for (index, row) in rows.enumerate() {
                    assert_eq!(piece.row::<f32>(index)?[n - 1], row as f32);
                    seen.push(row);
                }
                Ok(())
            })?;
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..m));

            let mut output = ctx.zeros(DType::BF16, &[own.len(), n])?;
            ctx.reduce_scatter_with(m, DType::F32, &mut output, |rows, mut partial, _| {
                for (index, row) in rows.enumerate() {
                    partial.row_mut::<f32>(index)?.fill((row % 50 + ctx.rank()) as f32);
                }
                Ok(())
            })?;
            for (index, row) in own.enumerate() {
                let expected = size * (row % 50) + size * (size - 1) / 2;
                assert_eq!(f32::from(output.view().row::<bf16>(index)?[n - 1]), expected as f32);
            }
            Ok::<_, Error>(())
        });
        ranks.unwrap().into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn a_kernel_that_fails_or_calls_back_closes_the_domain_instead_of_hanging() {
    let results = MockDomains::new(2).run(|ctx| {
        let mut output = ctx.zeros(DType::F32, &[1, 1])?;
        ctx.reduce_scatter_with(2, DType::F32, &mut output, |_, _, _| {
            if ctx.rank() == 1 { ctx.barrier() } else { Ok(()) }
        })
    });
    let results = results.unwrap();
    expect_error(&results[1], ErrorKind::Backend, &["the kernel failed", "cannot call the context"]);
    expect_error(&results[0], ErrorKind::PeerFailed, &["rank 1 failed"]);
}

#[test]
fn a_kernel_that_panics_in_shared_memory_frees_its_peers() {
    let results = MockDomains::new(3).run(|ctx| {
        let mut output = ctx.zeros(DType::F32, &[1, 1])?;
        let call = || {
            ctx.all_reduce_with(DType::F32, &mut output, |_, _, _| {
                assert_ne!(ctx.rank(), 1, "this rank is meant to panic");
                Ok(())
            })
        };
        // The rank lives on, so only the call itself can have told the others.
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| ctx.barrier())
    });
    for result in results.unwrap() {
        let error = result.unwrap_err();
        assert!(error.to_string().contains("rank 1 panicked"), "{error}");
    }
}

#[test]
fn a_kernel_that_waits_for_a_thread_that_calls_back_times_out() {
    let mock = MockDomains::new(1).configure(|builder| builder.timeout(Duration::from_millis(100)));
    let results = mock.run(|ctx| {
        ctx.all_gather_with(&ctx.zeros(DType::F32, &[1, 1])?, 1, |_, _, _| {
            std::thread::scope(|scope| scope.spawn(|| ctx.barrier()).join().unwrap())
        })
    });
    expect_error(&results.unwrap()[0], ErrorKind::Backend, &["held the context for longer than the timeout"]);
}
