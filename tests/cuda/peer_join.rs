//! Mapping the arenas, testing them and letting go of them, and ranks that share a GPU.

use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{process, thread};

use coc_ops::__private::EngineStream;
use coc_ops::{Context, ContextBuilder, DType, Domain, ErrorKind, Op, Outline, Stream, TensorView};

use crate::job::{Job, assert_close};
use crate::peer::{assert_replays, assert_sums, forced, row_of};
use crate::support::{
    alone, assert_error, assert_passed, count, cuda, fail, growth, in_own_process, in_threads, process_count,
    ranks, role, this_test,
};

const MIB: usize = 1 << 20;

/// Runs `rank_main` in processes that have these ranks as their threads, with further variables.
fn in_processes(
    processes: &[&[usize]],
    variables: &[(&str, &str)],
    builder: ContextBuilder,
    rank_main: impl Fn(Context) + Sync,
) {
    let Some(role) = role() else {
        let job = format!("{}-{:?}", process::id(), thread::current().id());
        let start = |index: usize| {
            this_test(&index.to_string())
                .env("COC_JOB_ID", &job)
                .envs(variables.iter().copied())
                .spawn()
                .unwrap()
        };
        let children = Vec::from_iter((0..processes.len()).map(start));
        return children.into_iter().for_each(|child| assert_passed(&child.wait_with_output().unwrap()));
    };
    in_threads(processes[role.parse::<usize>().unwrap()].to_vec(), |rank| {
        let domain = Domain::on_host("peer", rank, processes.concat().len()).unwrap();
        rank_main(builder.clone().join(domain).unwrap());
    });
}

/// The domain has no arena, says why, and sums through NCCL even where the peer kernel is asked for.
fn assert_dropped(ctx: &Context, words: &[&str]) {
    let site = ctx.site();
    assert!(site.contains("no peer arena") && words.iter().all(|word| site.contains(word)), "{site}");
    assert_eq!(ctx.device_memory().buffers, 0);
    assert_eq!(growth([c"coc_peer_sum"], || assert_sums(&ctx.fused(), [8].into_iter(), |_| {})), [0]);
}

fn assert_peer_sums(ctx: &Context) {
    assert_eq!(growth([c"coc_peer_sum"], || assert_sums(&ctx.fused(), [8, 1500].into_iter(), |_| {})), [2]);
}

/// The handles that this process closes, and the allocations that it frees, during `work`. A context is released on its
/// watchdog's thread.
fn closed_and_freed(work: impl FnOnce()) -> [i64; 2] {
    let counts = || [c"cuIpcCloseMemHandle", c"cuMemFree_v2"].map(process_count);
    let before = counts();
    work();
    [0, 1].map(|index| counts()[index] - before[index])
}

#[test]
fn threads_and_processes_mix_in_a_domain_and_in_its_parts() {
    in_processes(&[&[0, 2], &[1], &[3]], &[], cuda(), |ctx| {
        assert_eq!(ctx.device_memory().buffers, 4 * MIB);
        assert_peer_sums(&ctx);
        for color in [ctx.rank() / 2, ctx.rank() % 2] {
            assert_peer_sums(&ctx.split(color, 0).unwrap());
        }
    });
}

/// The stand-in ends a process that frees what another has open.
#[test]
fn an_arena_is_freed_after_its_importers_have_closed_it_and_leaked_if_they_never_do() {
    in_processes(&[&[0], &[1]], &[], cuda(), |ctx| {
        let part = ctx.split(0, 0).unwrap();
        thread::sleep(Duration::from_millis(50 * ctx.rank() as u64));
        assert_eq!(closed_and_freed(|| drop(part)), [1, 1]);
        let part = ctx.split(0, 0).unwrap();
        if ctx.rank() == 0 {
            assert_eq!(closed_and_freed(|| drop(part)), [1, 0]);
        }
        ctx.barrier().unwrap();
    });
}

/// The driver gives no handle for mapped host memory, just as for PyTorch's expandable segments.
#[test]
fn processes_sum_memory_that_cannot_be_shared_and_export_only_their_arena() {
    in_processes(&[&[0], &[1]], &[], cuda(), |ctx| {
        let word = EngineStream::per_thread(ctx.device()).unwrap().mapped_word().unwrap();
        word.store((1.0 + ctx.rank() as f32).to_bits(), Ordering::Release);
        // SAFETY: the device can reach the word, which outlives the wait.
        let input = unsafe {
            TensorView::from_raw_parts(ctx.device(), word.as_ptr().cast(), DType::F32, &[1, 1], None)
        };
        let mut sum = row_of(&ctx, 0, 1);
        forced(&ctx).all_reduce(input.unwrap(), &mut sum).unwrap();
        assert_eq!((ctx.to_vec(&sum).unwrap(), count(c"cuIpcGetMemHandle")), (vec![3f32], 1));
    });
}

#[test]
fn the_last_thread_to_leave_frees_the_arenas() {
    in_own_process(&[], || {
        let mut contexts = ranks(3, cuda(), |ctx| ctx);
        assert_eq!(contexts[0].device_memory().buffers, 4 * MIB);
        assert_eq!([(); 3].map(|()| closed_and_freed(|| drop(contexts.pop()))[1]), [0, 0, 3]);
    });
}

#[test]
fn a_link_that_loses_stores_is_caught_by_the_pattern_test() {
    in_own_process(&[("COC_STAND_IN_LINKS", "2>0:lossy")], || {
        ranks(3, cuda().timeout(Duration::from_secs(6)), |ctx| assert_dropped(&ctx, &["did not arrive"]));
    });
}

#[test]
fn a_link_that_flips_a_bit_is_caught_by_the_pattern_test() {
    in_processes(&[&[0], &[1], &[2]], &[("COC_STAND_IN_LINKS", "1>2:flip=1")], cuda(), |ctx| {
        assert_dropped(&ctx, &["pattern test", "sums are wrong"]);
    });
}

#[test]
fn one_pair_without_peer_access_drops_the_kernel_on_all_ranks_but_not_in_a_split() {
    in_own_process(&[("COC_STAND_IN_LINKS", "0>3:absent")], || {
        ranks(4, cuda(), |ctx| {
            assert_dropped(&ctx, &["cuda:0 has no peer access to cuda:3"]);
            assert_peer_sums(&ctx.split(ctx.rank() / 2, 0).unwrap());
        });
    });
}

#[test]
fn processes_that_cannot_open_handles_go_on_with_nccl() {
    in_processes(&[&[0], &[1]], &[("COC_STAND_IN_NO_IPC_OPEN", "1")], cuda(), |ctx| {
        assert_dropped(&ctx, &["cuIpcOpenMemHandle"]);
    });
}

#[test]
fn a_failure_of_one_rank_at_any_step_drops_the_kernel_on_all() {
    in_own_process(&[], || {
        for function in [c"cuMemAlloc_v2", c"cuMemsetD8Async", c"cuLaunchKernel", c"cuMemcpyDtoHAsync_v2"] {
            in_threads(Domain::threads(2).unwrap(), |domain| {
                if domain.rank() == 1 {
                    fail(function, 0, 2);
                }
                let ctx = cuda().timeout(Duration::from_secs(6)).join(domain).unwrap();
                assert_dropped(&ctx, &[]);
            });
        }
    });
}

#[test]
fn nine_ranks_have_no_arena() {
    ranks(9, cuda(), |ctx| assert_dropped(&ctx, &["up to 8 ranks"]));
}

/// Ranks on one GPU sum at any size and under any handle with the peer kernel, and have no other collective.
fn assert_shares_a_gpu(ctx: &Context) {
    assert_eq!(count(c"ncclGetUniqueId") + process_count(c"ncclCommInitRankConfig"), 0);
    for handle in [ctx.clone(), ctx.unfused(), ctx.overlapped(2)] {
        assert_eq!(growth([c"coc_peer_sum"], || assert_sums(&handle, [8, 9000].into_iter(), |_| {})), [2]);
    }
    let large = ctx.explain(&Outline::collective(Op::AllReduce, DType::BF16, 8192, 8192)).unwrap();
    assert!(large.plan.starts_with("fused"), "{large}");
    let refused = Job::new(Op::MatmulReduceScatter, 4).on(ctx).run(ctx);
    assert_error(refused, ErrorKind::Unsupported, &["matmul_reduce_scatter needs NCCL", "share a GPU"]);
    let job = Job { normed: true, ..Job::new(Op::MatmulAllReduce, 5) };
    let mut operands = job.on(ctx);
    operands.reserve(ctx, 64).and_then(|()| operands.run(ctx)).unwrap();
    assert_close(&operands.results(ctx).unwrap(), &job.expected(ctx.size(), 1)[ctx.rank()][0], job);
    assert_replays(ctx);
}

#[test]
fn threads_share_a_gpu_without_nccl() {
    in_own_process(&[("COC_STAND_IN_MULTIPROCESSORS", "16")], || {
        ranks(4, cuda().device(0), |ctx| assert_shares_a_gpu(&ctx));
    });
}

#[test]
fn processes_share_a_gpu_without_nccl() {
    in_processes(&[&[0], &[1, 2]], &[("COC_STAND_IN_DEVICES", "1")], cuda(), |ctx| assert_shares_a_gpu(&ctx));
}

#[test]
fn ranks_that_nccl_was_told_to_accept_on_one_gpu_have_both() {
    in_own_process(&[("NCCL_HOSTID", "1")], || {
        ranks(2, cuda().device(0), |ctx| {
            assert_peer_sums(&ctx);
            assert_eq!(growth([c"coc_peer_sum"], || assert_sums(&ctx, [8].into_iter(), |_| {})), [0]);
        });
    });
}

/// Freeing waits for all work in the context, which would include a kernel that waits for the freeing rank.
#[test]
fn a_thread_may_free_memory_while_its_peer_on_the_same_gpu_is_in_the_call() {
    in_own_process(&[], || {
        ranks(2, cuda().device(0).timeout(Duration::from_secs(20)), |ctx| {
            assert_sums(&ctx, [8; 4].into_iter(), |call| {
                if call % 2 == ctx.rank() {
                    thread::sleep(Duration::from_millis(20));
                    let other = alone(cuda().device(0)).unwrap();
                    let tensor = other.zeros(DType::F32, &[8]).unwrap();
                    assert!(closed_and_freed(|| drop((tensor, other)))[1] > 0);
                }
            });
        });
    });
}

#[test]
fn threads_on_one_gpu_and_one_stream_are_refused() {
    in_own_process(&[], || {
        ranks(2, cuda().device(0), |ctx| {
            let mut row = row_of(&ctx, 0, 8);
            ctx.barrier().unwrap();
            // SAFETY: the null handle is the context's default stream.
            let outcome = unsafe { ctx.on_stream(Stream::from_raw(std::ptr::null_mut())) }
                .all_reduce_in_place(&mut row);
            assert!(outcome.unwrap_err().to_string().contains("each needs a stream of its own"));
        });
    });
}

#[test]
fn ranks_on_one_gpu_that_cannot_have_the_kernel_are_unavailable() {
    in_threads(Domain::threads(9).unwrap(), |domain| {
        assert_error(cuda().device(0).join(domain), ErrorKind::Unavailable, &["on one GPU", "up to 8 ranks"]);
    });
}
