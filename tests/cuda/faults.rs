//! Ranks that refuse a call, are late or die, and libraries that fail.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{process, thread};

use coc_core::{Epilogue, Kernel, Link, Sum};
use coc_link::ShmLink;
use coc_ops::{Backend, DType, Domain, ErrorKind, Linear, Op, Reduction};

use crate::job::Job;
use crate::support::{
    Meeting, alone, assert_error, assert_passed, count, cuda, fail, growth, in_own_process, in_threads,
    on_engine_stream, ranks, role, settings, stall, this_test,
};

#[test]
fn a_refused_call_never_pairs_with_the_next() {
    for checked in [true, false] {
        let ready = Meeting::new(3);
        ranks(3, cuda().checked(checked), |ctx| {
            let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
            ready.wait();
            if ctx.rank() == 0 {
                let short = Linear::nk(&operands.weight).bias(operands.bias.view().slice_cols(0..3).unwrap());
                let refused = ctx.matmul_all_reduce(&operands.input, &short, &mut operands.output);
                assert_error(refused, ErrorKind::InvalidArgument, &["bias"]);
                assert!(operands.run(&ctx).is_err());
            } else {
                let outcome = operands.run(&ctx).and_then(|()| ctx.synchronize());
                assert_error(outcome, ErrorKind::PeerFailed, &["rank 0 refused"]);
            }
        });
    }
}

#[test]
fn a_killed_rank_is_named_and_frees_an_engine_that_waits_on_its_own_stream() {
    let Some(role) = role() else {
        for victim in [0, 2] {
            let start = |rank| {
                this_test(&format!("{rank} {victim}"))
                    .env("COC_JOB_ID", format!("{}-{victim}", process::id()))
                    .spawn()
            };
            for (rank, child) in [0, 1, 2].map(start).into_iter().enumerate() {
                let output = child.unwrap().wait_with_output().unwrap();
                if rank == victim { assert_eq!(output.status.code(), None) } else { assert_passed(&output) }
            }
        }
        return;
    };
    let (rank, victim) = role.split_once(' ').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
    let ctx = cuda()
        .device(rank)
        .timeout(Duration::from_secs(600))
        .join(Domain::on_host("kill", rank, 3).unwrap())
        .unwrap();
    let side_channel = cuda().backend(Backend::Cpu).join(Domain::on_host("side", rank, 3).unwrap()).unwrap();
    let job = Job::new(Op::MatmulAllReduce, 5);
    let mut operands = job.on(&ctx);
    operands.run(&ctx).unwrap();
    assert_eq!(operands.results(&ctx).unwrap(), job.expected(3, 1)[rank][0]);
    on_engine_stream(&ctx, |stream, ctx| {
        if rank != victim {
            operands.run(ctx).unwrap();
        }
        // The others' work is queued by now, though they may hear of the death before this returns.
        let _ = side_channel.barrier();
        if rank == victim {
            // SAFETY: it ends this process, which the test started.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        let start = Instant::now();
        stream.synchronize().unwrap();
        assert!(start.elapsed() < Duration::from_secs(60));
        assert_eq!(ctx.status().unwrap_err().rank_at_fault(), Some(victim));
        assert_error(operands.run(ctx), ErrorKind::PeerFailed, &[&format!("rank {victim}"), "closed"]);
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    ranks(3, cuda(), |ctx| {
        if ctx.rank() != 1 {
            let outcome = ctx.zeros(DType::F32, &[4]).and_then(|mut sum| ctx.all_reduce_in_place(&mut sum));
            assert_error(outcome.and_then(|()| ctx.synchronize()), ErrorKind::PeerFailed, &["rank 1"]);
        }
    });
}

#[test]
fn a_late_rank_is_named_and_what_stuck_work_may_touch_is_never_freed() {
    let freed = Meeting::new(2);
    ranks(2, cuda().timeout(Duration::from_secs(4)), |ctx| {
        let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
        operands.reserve(&ctx, 2).and_then(|()| ctx.barrier()).unwrap();
        if ctx.rank() == 0 {
            // The engine waits on its stream, so only the watchdog can end this.
            on_engine_stream(&ctx, |stream, ctx| operands.run(ctx).and_then(|()| stream.synchronize()))
                .unwrap();
        }
        freed.wait();
        assert_error(ctx.synchronize(), ErrorKind::Timeout, &["rank 1 did not enter", "matmul_all_reduce"]);
        if ctx.rank() == 0 {
            assert_eq!(growth([c"cuMemFree_v2"], || drop((operands, ctx))), [0]);
        }
    });
}

#[test]
fn a_device_that_never_finishes_is_a_timeout() {
    in_own_process(&[], || {
        let ctx = alone(cuda().timeout(Duration::from_secs(2))).unwrap();
        let mut operands = Job::new(Op::PureMatmul, 2).on(&ctx);
        stall(0, true);
        operands.run(&ctx).unwrap();
        assert_error(operands.results(&ctx), ErrorKind::Timeout, &["did not end"]);
    });
}

/// A link holds shared memory, or a thread that polls a folder.
#[test]
fn the_link_is_not_leaked_with_stuck_work() {
    in_own_process(&[], || {
        in_threads(ShmLink::for_threads(2, Duration::from_secs(4)).unwrap(), |link| {
            let (rank, link) = (link.rank(), Arc::new(link));
            let backend = coc_cuda_backend::open(link.clone(), &settings(rank, Reduction::Fast)).unwrap();
            let tensor = alone(cuda().device(rank)).unwrap().zeros(DType::F32, &[8]).unwrap();
            let fill = Kernel::Sum(Sum::fill(Epilogue::NONE, tensor.view().matrix()));
            stall(rank, true);
            // SAFETY: the tensor is owned.
            unsafe { backend.launch(&fill, &[tensor.view().owner()], None) }.unwrap();
            backend.synchronize().unwrap_err();
            drop(backend);
            assert_eq!(Arc::strong_count(&link), 1);
        });
    });
}

#[test]
fn abort_from_another_thread_frees_a_waiting_call() {
    let (queued, freed) = (Meeting::new(2), Meeting::new(2));
    ranks(2, cuda().timeout(Duration::from_secs(600)), |ctx| {
        let mut operands = Job::new(Op::MatmulAllReduce, 2).on(&ctx);
        operands.reserve(&ctx, 2).unwrap();
        if ctx.rank() == 0 {
            operands.run(&ctx).unwrap();
        }
        queued.wait();
        if ctx.rank() == 0 {
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(50));
                    ctx.abort("shutting down");
                });
                assert_error(ctx.synchronize(), ErrorKind::Aborted, &["shutting down"]);
            });
        }
        freed.wait();
        assert!(ctx.status().unwrap_err().to_string().contains("shutting down"));
    });
}

#[test]
fn a_failing_library_call_is_named_and_closes_the_domain_for_all() {
    for (function, status, words) in [
        (c"cublasLtMatmul", 13, "cublasLtMatmul failed with status 13 (CUBLAS_STATUS_EXECUTION_FAILED)"),
        (c"cuLaunchKernel", 700, "cuLaunchKernel failed with status 700 (CUDA_ERROR_ILLEGAL_ADDRESS"),
        (c"cuEventRecord", 12345, "cuEventRecord failed with status 12345 (unknown"),
        (c"ncclReduce", 4, "ncclReduce failed with status 4"),
        // Newer releases give this for a timeout; in ours it is one past the last status.
        (c"ncclCommGetAsyncError", 8, "NCCL failed with status 8"),
    ] {
        let (ready, failed) = (Meeting::new(2), Meeting::new(2));
        ranks(2, cuda(), |ctx| {
            let mut operands = Job::new(Op::MatmulReduceScatter, 3).on(&ctx);
            // Calls that connect are made on another thread, which `fail` does not reach.
            operands.reserve(&ctx, 3).unwrap();
            ready.wait();
            if ctx.rank() == 1 {
                fail(function, 0, status);
                let outcome = operands.run(&ctx).and_then(|()| ctx.status());
                assert_error(outcome, ErrorKind::Backend, &[words]);
                assert_eq!(count(c"open groups"), 0);
                assert_eq!(ctx.flops().total() > 0, function == c"ncclCommGetAsyncError");
            }
            failed.wait();
            let error = operands.run(&ctx).and_then(|()| ctx.synchronize()).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        });
    }
}

#[test]
fn a_fault_of_the_device_is_not_taken_for_work_in_progress() {
    let ctx = alone(cuda()).unwrap();
    fail(c"cuEventQuery", 0, 700);
    assert_error(ctx.status(), ErrorKind::Backend, &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    assert_error(ctx.synchronize(), ErrorKind::Backend, &["closed"]);
}
