//! Ranks on several hosts, whose news travels through a shared folder and so comes late.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use coc_ops::__private::Deferred;
use coc_ops::layers::Mesh;
use coc_ops::{Context, ContextBuilder, Device, Domain, ErrorKind, Op};

use crate::comparison::other_calls;
use crate::job::Job;
use crate::support::{
    Meeting, assert_error, assert_passed, cuda, in_threads, on_engine_stream, role, this_test,
};

/// Runs `body` in a process that may make network namespaces, and in which NCCL's stand-in notices no mismatch.
fn with_namespaces(body: impl FnOnce()) {
    if role().is_some() {
        return body();
    }
    let test = this_test("hosts");
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user"]).arg(env::current_exe().unwrap()).args(test.get_args());
    command.envs(test.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_passed(&command.env("COC_STAND_IN_CORRUPT_MISMATCHES", "1").output().unwrap());
}

/// Each rank meets the other from a network namespace of its own. The stand-ins then connect as on one host.
fn two_hosts(builder: ContextBuilder, rank_main: impl Fn(&Context) + Sync) {
    let folder = tempfile::tempdir().unwrap();
    in_threads(vec![0, 1], |rank| {
        let domain = Domain::in_folder(folder.path(), "hosts", rank, 2).unwrap();
        let deferred = Deferred::new(builder.clone(), domain).unwrap();
        let meet_apart = || {
            // SAFETY: it changes only this thread's namespace.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            deferred.connect().unwrap();
        };
        thread::scope(|scope| scope.spawn(meet_apart).join().unwrap());
        rank_main(deferred.open(Device::Cuda(rank)).unwrap());
    });
}

#[test]
fn status_after_the_engines_own_wait_vouches_for_equal_calls_and_for_no_others() {
    with_namespaces(|| {
        let usual = Job::new(Op::MatmulAllReduce, 2);
        let expected = usual.expected(2, 1);
        for (other, words) in other_calls().into_iter().filter(|(other, _)| other.m > 0) {
            let ready = Meeting::new(2);
            two_hosts(cuda(), |ctx| {
                on_engine_stream(ctx, |stream, ctx| {
                    let (mut equal, mut odd) = (usual.on(ctx), [usual, other][ctx.rank()].on(ctx));
                    equal.run(ctx).and_then(|()| stream.synchronize()).and_then(|()| ctx.status()).unwrap();
                    assert_eq!(equal.results(ctx).unwrap(), expected[ctx.rank()][0]);
                    ready.wait();
                    let outcome =
                        odd.run(ctx).and_then(|()| stream.synchronize()).and_then(|()| ctx.status());
                    assert_error(outcome, ErrorKind::Mismatch, &words);
                });
            });
        }
    });
}

#[test]
fn a_copy_behind_a_replay_vouches_only_for_equal_captures() {
    with_namespaces(|| {
        let ready = Meeting::new(2);
        two_hosts(cuda(), |ctx| {
            on_engine_stream(ctx, |stream, ctx| {
                let usual = Job::new(Op::MatmulAllReduce, 2);
                let mut operands = Job { epilogue: ctx.rank() == 0, ..usual }.on(ctx);
                usual.on(ctx).reserve(ctx, 2).and_then(|()| ctx.barrier()).unwrap();
                ready.wait();
                let outcome = stream.capture(|| operands.run(ctx)).and_then(|graph| {
                    // SAFETY: the operands and the context outlive the wait in `results`.
                    unsafe { graph.launch() }.and_then(|()| operands.results(ctx))
                });
                assert_error(outcome, ErrorKind::Mismatch, &["with bias", "no bias"]);
            });
        });
    });
}

#[test]
fn layers_that_differ_are_a_mismatch_though_they_queue_nothing() {
    with_namespaces(|| {
        two_hosts(cuda(), |ctx| {
            let mesh = Mesh::new(ctx, &[(["rows", "columns"][ctx.rank()], 2)]);
            assert_error(mesh.and_then(|mesh| mesh.synchronize()), ErrorKind::Mismatch, &["other arguments"]);
        });
    });
}

#[test]
fn a_rank_whose_peer_is_idle_or_gone_is_not_held_up() {
    with_namespaces(|| {
        let synchronized = Meeting::new(2);
        two_hosts(cuda().timeout(Duration::from_secs(600)), |ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(ctx);
            operands.run(ctx).unwrap();
            if ctx.rank() == 0 {
                ctx.synchronize().unwrap();
            }
            synchronized.wait();
            operands.run(ctx).unwrap();
            if ctx.rank() == 0 {
                thread::sleep(Duration::from_millis(300));
                ctx.synchronize().unwrap();
            }
        });
    });
}
