use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use coc_ops::mock::{Fault, MockDomains};
use coc_ops::{Backend, Context, DType, Error, ErrorKind, Op};

use crate::{all_reduce, expect_error};

/// Long enough that a test which waited for it would be noticed.
fn patient(size: usize) -> MockDomains {
    MockDomains::new(size).configure(|builder| builder.timeout(Duration::from_secs(600)))
}

#[test]
fn a_dropped_or_failed_rank_is_named_and_later_calls_fail_at_once() {
    for (victim, fault) in [(0, Fault::Drop), (2, Fault::Drop), (1, Fault::Fail)] {
        let mock = patient(3).inject(victim, 1, fault);
        let results = mock.run(|ctx| ([(); 3].map(|()| all_reduce(&ctx)), ctx.flops().total())).unwrap();
        for (rank, ([first, second, third], flops)) in results.iter().enumerate() {
            assert_eq!((*first.as_ref().unwrap(), *flops), (3.0, 2));
            let kind = if rank == victim && fault == Fault::Fail {
                ErrorKind::Backend
            } else {
                ErrorKind::PeerFailed
            };
            assert_eq!(
                expect_error(second, kind, &[&format!("rank {victim}")]).rank_at_fault(),
                Some(victim)
            );
            expect_error(third, kind, &["the domain is closed"]);

            let calls = mock.calls(rank);
            assert_eq!(
                calls.iter().map(|call| call.error).collect::<Vec<_>>(),
                [None, Some(kind), Some(kind)]
            );
            let last = &calls[2];
            assert_eq!((last.op, last.dtype), (Op::MatmulAllReduce, Some(DType::F32)));
            assert_eq!([last.input, last.weight, last.output], [Some([1, 1]); 3]);
        }
    }
}

#[test]
fn a_short_delay_changes_nothing() {
    let mock = patient(3).inject(1, 0, Fault::Delay(Duration::from_millis(50)));
    assert_eq!(mock.run(|ctx| all_reduce(&ctx).unwrap()).unwrap(), [3.0; 3]);
}

#[test]
fn a_late_rank_is_a_timeout_on_all_that_names_it_and_the_call() {
    let mock = MockDomains::new(3).configure(|builder| builder.timeout(Duration::from_secs(2)));
    for result in mock.inject(1, 0, Fault::Delay(Duration::from_secs(4))).run(|ctx| all_reduce(&ctx)).unwrap()
    {
        expect_error(&result, ErrorKind::Timeout, &["rank 1 did not enter call 1 (matmul_all_reduce)"]);
    }
}

#[test]
fn a_rank_that_returns_early_is_named() {
    for quitter in [0, 2] {
        let results = patient(3).run(|ctx| (ctx.rank() != quitter).then(|| all_reduce(&ctx))).unwrap();
        assert_eq!(results.iter().flatten().count(), 2);
        for result in results.iter().flatten() {
            expect_error(result, ErrorKind::PeerFailed, &[&format!("rank {quitter} left")]);
        }
    }
}

#[test]
fn a_rank_that_panics_is_named() {
    let results = Mutex::new(Vec::new());
    let run = || {
        patient(3).run(|ctx| {
            assert_ne!(ctx.rank(), 0, "this rank is meant to panic");
            let result = all_reduce(&ctx);
            results.lock().unwrap().push(result);
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    let results = results.into_inner().unwrap();
    assert_eq!(results.len(), 2);
    results.iter().for_each(|result| drop(expect_error(result, ErrorKind::PeerFailed, &["rank 0 panicked"])));
}

#[test]
fn a_domain_that_is_dropped_unjoined_frees_the_others() {
    let mut domains = patient(2).domains().unwrap();
    domains.pop();
    let joined = Context::builder().backend(Backend::Cpu).join(domains.remove(0));
    expect_error(&joined, ErrorKind::PeerFailed, &["rank 1 left"]);
}

#[test]
fn abort_frees_a_call_that_waits_on_another_thread() {
    let (mock, done) = (patient(2), Barrier::new(2));
    mock.run(|ctx| {
        if ctx.rank() == 0 {
            thread::scope(|scope| {
                let waiting = scope.spawn(|| all_reduce(&ctx));
                while mock.calls(0).is_empty() {
                    thread::yield_now();
                }
                ctx.status().unwrap();
                ctx.abort("shutting down");
                expect_error(&waiting.join().unwrap(), ErrorKind::Aborted, &["shutting down"]);
            });
        }
        done.wait();
        assert_eq!(ctx.status().unwrap_err().rank_at_fault(), Some(0));
    })
    .unwrap();
}

#[test]
fn ranks_that_gather_different_integers_are_told_which() {
    let gather = |ctx: Context| {
        let dtype = [DType::I32, DType::I64][ctx.rank()];
        ctx.all_gather(&ctx.zeros(dtype, &[1])?, &mut ctx.zeros(dtype, &[2])?)
    };
    for result in patient(2).run(gather).unwrap() {
        expect_error(&result, ErrorKind::Mismatch, &["all_gather(i32", "all_gather(i64"]);
    }
}

#[test]
fn a_wrappers_refusal_takes_its_turn() {
    let refuse = |ctx: &Context| {
        Err(ctx.refuse(Op::MatmulAllReduce, Error::new(ErrorKind::InvalidArgument, "not a tensor")))
    };
    let by_all = patient(2).run(|ctx| (refuse(&ctx), all_reduce(&ctx))).unwrap();
    expect_error::<f32>(&by_all[1].0, ErrorKind::InvalidArgument, &["on rank 1: not a tensor"]);
    assert_eq!(by_all[1].1.clone().unwrap(), 2.0);

    let by_one = patient(2).run(|ctx| if ctx.rank() == 1 { refuse(&ctx) } else { all_reduce(&ctx) }).unwrap();
    expect_error(&by_one[0], ErrorKind::PeerFailed, &["rank 1 refused", "not a tensor"]);
}

#[test]
fn a_wrappers_refusal_closes_the_domain_whatever_its_kind() {
    let reason = || Error::new(ErrorKind::Unsupported, "no int8 here");
    let ranks = patient(2).run(|ctx| match ctx.rank() {
        1 => Err(ctx.refuse(Op::MatmulAllReduce, reason())),
        _ => all_reduce(&ctx),
    });
    expect_error(&ranks.unwrap()[0], ErrorKind::PeerFailed, &["rank 1 refused", "no int8 here"]);
}

#[test]
fn a_mock_and_a_checkpoint_can_be_used_inside_catch_unwind() {
    let mock = MockDomains::new(1);
    assert!(catch_unwind(|| mock.run(|ctx| ctx.barrier().map(|()| panic!("the rank's own fault")))).is_err());
    assert_eq!(catch_unwind(move || mock.calls(0).len()).unwrap(), 1);
    let checkpoint = coc_ops::layers::Checkpoint::open("tests/cases/all-reduce.safetensors").unwrap();
    assert!(catch_unwind(|| checkpoint.tensor("rank0.input").is_ok()).unwrap());
}
