//! Ranks whose calls differ. The stand-in ends the process if two such calls ever meet on the devices.

use coc_ops::{Context, DType, ErrorKind, Linear, Op, Result};

use crate::job::Job;
use crate::support::{Meeting, assert_error, cuda, growth, on_engine_stream, ranks};

/// Calls that differ from `Job::new(Op::MatmulAllReduce, 2)`, with words that the error must hold.
pub fn other_calls() -> [(Job, [&'static str; 2]); 6] {
    let usual = Job::new(Op::MatmulAllReduce, 2);
    [
        (Job { op: Op::MatmulReduceScatter, ..usual }, ["matmul_all_reduce", "matmul_reduce_scatter"]),
        (Job { dtype: DType::F32, ..usual }, ["bf16", "f32"]),
        // As many elements, so that NCCL would not notice.
        (Job { m: 4, n: 8, ..usual }, ["[2, 8]", "[4, 8]"]),
        (Job { epilogue: false, ..usual }, ["with bias", "no bias"]),
        (Job { k: 16, ..usual }, ["[2, 16]", "mark the linear as uneven"]),
        // This call ends without its peers.
        (Job { m: 0, ..usual }, ["[2, 8]", "[0, 8]"]),
    ]
}

#[test]
fn in_checked_mode_the_call_that_differs_fails_before_it_queues_anything() {
    for (other, words) in other_calls() {
        ranks(3, cuda().checked(true), |ctx| {
            let mut operands =
                if ctx.rank() == 2 { other } else { Job::new(Op::MatmulAllReduce, 2) }.on(&ctx);
            let launched =
                growth([c"cublasLtMatmul"], || assert_error(operands.run(&ctx), ErrorKind::Mismatch, &words));
            assert_eq!(launched, [0]);
        });
    }
}

#[test]
fn by_default_nothing_vouches_for_calls_that_differ_whichever_rank_comes_first() {
    let vouchers: [fn(&Context) -> Result<()>; 3] = [Context::synchronize, Context::barrier, |ctx| {
        ctx.to_vec::<f32>(&ctx.zeros(DType::F32, &[1])?).map(drop)
    }];
    for (index, (other, words)) in other_calls().into_iter().enumerate() {
        for first in [0, 2] {
            let (ready, called) = (Meeting::new(3), Meeting::new(3));
            ranks(3, cuda(), |ctx| {
                let mut operands =
                    if ctx.rank() == 2 { other } else { Job::new(Op::MatmulAllReduce, 2) }.on(&ctx);
                for job in [Job::new(Op::MatmulAllReduce, 2), other] {
                    job.on(&ctx).reserve(&ctx, 4).unwrap();
                }
                ready.wait();
                if ctx.rank() == first {
                    operands.run(&ctx).unwrap();
                }
                called.wait();
                let call = if ctx.rank() == first { Ok(()) } else { operands.run(&ctx) };
                let outcome = call.and_then(|()| vouchers[(index + ctx.rank()) % 3](&ctx));
                assert_error(outcome, ErrorKind::Mismatch, &words);
            });
        }
    }
}

#[test]
fn a_call_that_meets_one_that_waits_on_the_host_is_a_mismatch_and_no_timeout() {
    let (ready, freed) = (Meeting::new(2), Meeting::new(2));
    ranks(2, cuda(), |ctx| {
        let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
        ready.wait();
        // The engine waits on its own stream, which only the watchdog can free.
        let outcome = on_engine_stream(&ctx, |stream, ctx| match ctx.rank() {
            0 => operands.run(ctx).and_then(|()| stream.synchronize()),
            _ => ctx.barrier(),
        });
        freed.wait();
        assert_error(
            outcome.and_then(|()| ctx.status()),
            ErrorKind::Mismatch,
            &["matmul_all_reduce", "barrier"],
        );
    });
}

#[test]
fn shards_that_are_marked_uneven_may_differ() {
    ranks(3, cuda(), |ctx| {
        let k = ctx.rank() + 1;
        let ones = ctx.tensor(&vec![1.0_f32; k], &[1, k]).unwrap();
        let mut sum = ctx.zeros(DType::F32, &[1, 1]).unwrap();
        ctx.matmul_all_reduce(&ones, &Linear::nk(&ones).uneven(true), &mut sum).unwrap();
        assert_eq!(ctx.to_vec::<f32>(&sum).unwrap(), [6.0]);
    });
}

#[test]
fn a_rank_that_is_a_whole_ring_of_calls_ahead_still_has_each_compared() {
    let (ready, ahead) = (Meeting::new(2), Meeting::new(2));
    ranks(2, cuda(), |ctx| {
        let mut empty = [1, 2].map(|cols| ctx.zeros(DType::F32, &[0, cols]).unwrap());
        ready.wait();
        let outcome = (0..40_000).try_for_each(|call| {
            if call == [8192, 0][ctx.rank()] {
                ahead.wait();
            }
            ctx.all_reduce_in_place(
                &mut empty[usize::from(call % 3 == 0 || (call, ctx.rank()) == (20_000, 1))],
            )
        });
        assert_error(outcome, ErrorKind::Mismatch, &["rank 0 called all_reduce(f32, [0, 1])", "[0, 2]"]);
    });
}
