//! NCCL's releases and settings, and calls that are stuck inside it.

use std::thread;
use std::time::Duration;

use coc_ops::{DType, Domain, ErrorKind, Op};

use crate::job::Job;
use crate::support::{
    Meeting, assert_error, assert_passed, cuda, fail_anywhere, growth, in_own_process, in_threads,
    process_count, ranks, role, this_test, wait_until,
};

/// Leaves no doubt that something other than the deadline ended a wait.
const NEVER: Duration = Duration::from_secs(600);

/// Runs `body` in a process of its own for each of `variables`, and gives it that variable's name.
fn in_process_for_each(variables: &[(&str, &str)], body: impl FnOnce(&str)) {
    if let Some(name) = role() {
        return body(&name);
    }
    for (name, value) in variables {
        assert_passed(&this_test(name).env(name, value).output().unwrap());
    }
}

#[test]
fn a_collective_starts_no_thread_and_a_warm_one_stays_on_the_callers() {
    in_own_process(&[], || {
        ranks(2, cuda(), |ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
            operands.run(&ctx).unwrap();
            assert_eq!(growth([c"ncclAllReduce"], || operands.run(&ctx).unwrap()), [1]);
        });
        assert_eq!(process_count(c"threads"), 0);
    });
}

#[test]
fn an_older_nccl_serves_several_communicators_from_one_thread() {
    in_process_for_each(
        &[("COC_STAND_IN_NCCL_VERSION", "21903"), ("COC_STAND_IN_NCCL_VERSION", "22501")],
        |_| {
            let job = Job::new(Op::AllGatherMatmulReduceScatter, 8);
            let (expected, of_pair) = (job.expected(4, 1), job.expected(2, 1));
            ranks(4, cuda(), |ctx| {
                let pair = ctx.split(ctx.rank() % 2, 0).unwrap();
                for (ctx, expected) in [(&ctx, &expected), (&pair, &of_pair)].repeat(2) {
                    let mut operands = job.on(ctx);
                    operands.run(ctx).unwrap();
                    assert_eq!(operands.results(ctx).unwrap(), expected[ctx.rank()][0]);
                }
            });
        },
    );
}

#[test]
fn an_nccl_that_hides_a_lost_connection_is_refused() {
    in_own_process(&[("COC_STAND_IN_NCCL_VERSION", "21805")], || {
        in_threads(Domain::threads(2).unwrap(), |domain| {
            assert_error(cuda().join(domain), ErrorKind::Unavailable, &["2.19 is needed"]);
        });
    });
}

#[test]
fn variables_that_would_override_the_configuration_are_refused_by_name() {
    in_process_for_each(
        &[("NCCL_COMM_BLOCKING", "0"), ("NCCL_COMM_SPLIT_SHARE_RESOURCES", "true")],
        |name| {
            in_threads(Domain::threads(2).unwrap(), |domain| {
                assert_error(cuda().join(domain), ErrorKind::Unavailable, &[&format!("{name}=")]);
            });
        },
    );
}

#[test]
fn a_first_call_whose_peer_never_connects_is_a_timeout() {
    in_own_process(&[], || {
        let ended = Meeting::new(2);
        ranks(2, cuda().timeout(Duration::from_secs(3)), |ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
            if ctx.rank() == 0 {
                assert_error(operands.run(&ctx), ErrorKind::Timeout, &["rank 1"]);
            }
            ended.wait();
            assert!(ctx.status().is_err());
        });
    });
}

#[test]
fn a_connection_that_nccl_makes_on_the_callers_thread_has_a_deadline_too() {
    in_own_process(&[], || {
        let ended = Meeting::new(2);
        ranks(2, cuda().timeout(Duration::from_secs(3)), |ctx| {
            // The stand-in changes algorithm between these two sizes, which the backend takes for one class.
            let [mut first, mut second] = [8192, 8000].map(|len| ctx.zeros(DType::F32, &[len]).unwrap());
            ctx.all_reduce_in_place(&mut first).and_then(|()| ctx.barrier()).unwrap();
            if ctx.rank() == 0 {
                let call =
                    || assert_error(ctx.all_reduce_in_place(&mut second), ErrorKind::Timeout, &["rank 1"]);
                assert_eq!(growth([c"connections"], call), [1]);
            }
            ended.wait();
            assert!(ctx.status().is_err());
        });
    });
}

#[test]
fn a_first_call_that_waits_for_a_connection_can_be_interrupted() {
    let (ready, ended) = (Meeting::new(2), Meeting::new(2));
    ranks(2, cuda().timeout(NEVER), |ctx| {
        let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
        ready.wait();
        if ctx.rank() == 0 {
            let outcome = coc_core::interrupt::watch(|| true, || operands.run(&ctx));
            assert_error(outcome, ErrorKind::Aborted, &["interrupted"]);
        }
        ended.wait();
        assert!(ctx.status().is_err());
    });
}

#[test]
fn an_abort_frees_a_thread_that_is_blocked_inside_nccl_before_it_frees_the_communicator() {
    in_own_process(&[], || {
        let (ready, ended) = (Meeting::new(2), Meeting::new(2));
        ranks(2, cuda().timeout(NEVER), |ctx| {
            let mut sum = ctx.tensor(&[1.0_f32], &[1, 1]).unwrap();
            ctx.all_reduce_in_place(&mut sum).and_then(|()| ctx.barrier()).unwrap();
            ready.wait();
            if ctx.rank() == 0 {
                thread::scope(|scope| {
                    scope.spawn(|| {
                        wait_until("the launch queue is full", || process_count(c"full queues") > 0);
                        ctx.abort("shutting down");
                    });
                    let calls = (0..2000).try_for_each(|_| ctx.all_reduce_in_place(&mut sum));
                    assert_error(calls, ErrorKind::Aborted, &["shutting down"]);
                });
            }
            ended.wait();
            assert!(ctx.status().is_err());
        });
        wait_until("both communicators of both ranks are freed", || process_count(c"ncclCommAbort") == 4);
    });
}

#[test]
fn a_rank_that_fails_in_nccls_set_up_strands_nobody() {
    in_own_process(&[], || {
        for function in [c"ncclCommInitRankConfig", c"ncclCommSplit"] {
            fail_anywhere(function, 0, 2);
            in_threads(Domain::threads(3).unwrap(), |domain| {
                let error = cuda().timeout(NEVER).join(domain).unwrap_err();
                assert!(
                    error.to_string().contains(&format!("{} failed", function.to_string_lossy())),
                    "{error}"
                );
            });
        }
    });
}
