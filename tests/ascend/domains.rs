//! Finding the libraries and devices, and naming and forming lcoc's groups.

use std::net::TcpListener;
use std::time::Duration;
use std::{ptr, thread};

use atb_sys::{Atb, DataType, LinearParallelParam, Operation, ParallelType, Param};
use coc_ops::{Backend, Context, Domain, ErrorKind, Op};

use crate::case::{COMMUNICATING, Case};
use crate::graphs::Graph;
use crate::harness::{Rank, acl, ascend, assert_fails, count, engine_stream, outputs_of, scene};

fn domain_of(rank: &Rank, ctx: &Context) -> String {
    assert!(Case::new(Op::MatmulReduceScatter).runs_fused(ctx));
    rank.take_log().last().unwrap().split_once("commDomain=").unwrap().1.split(' ').next().unwrap().into()
}

/// An id whose port rank 0 holds. It lies among those that the system hands out, which no group takes by itself.
fn id_with_held_port(rank: &Rank) -> (u16, Option<TcpListener>) {
    let listener = (rank.rank == 0).then(|| TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.as_ref().map_or(0, |listener| listener.local_addr().unwrap().port());
    let host = rank.try_join("host", Context::builder().backend(Backend::Cpu)).unwrap();
    let port =
        u16::from_le_bytes(host.all_gather_bytes(&port.to_le_bytes()).unwrap()[0][..].try_into().unwrap());
    (port - 10_067, listener)
}

#[test]
fn a_missing_library_or_device_is_named_and_other_backends_still_work() {
    let cases = [
        ("ATB_HOME_PATH@1", "/nonexistent", "/nonexistent/lib/libatb.so"),
        ("ASCEND_HOME_PATH@1", "", "ASCEND_HOME_PATH is not set"),
        ("ASCEND_RT_VISIBLE_DEVICES@1", "", "no Ascend device is visible"),
    ];
    for (variable, value, words) in cases {
        scene(variable, 2, &[(variable, value)], |rank| {
            assert_eq!(Backend::Ascend.info().is_ok(), rank.rank == 0);
            assert_fails(rank.try_join("named", ascend()), ErrorKind::Unavailable, words);
            let ctx = rank.try_join("auto", Context::builder()).unwrap();
            assert_ne!(ctx.backend(), Backend::Ascend);
            assert!(ctx.passed_over()[0].1.contains(words), "{:?}", ctx.passed_over());
            assert!(!ctx.all_gather_bytes(&[]).unwrap().is_empty());
        });
    }
    scene("devices", 2, &[], |rank| {
        assert_fails(rank.try_join("past", ascend().device(16)), ErrorKind::Unavailable, "no device 16");
        let shared = "rank 0 and rank 1 are on the same device";
        assert_fails(rank.try_join("shared", ascend().device(3)), ErrorKind::Unavailable, shared);
        assert_ne!(rank.try_join("auto", Context::builder().device(3)).unwrap().backend(), Backend::Ascend);
    });
}

#[test]
fn ranks_of_either_abi_work_together() {
    let other = std::env::var("ATB_HOME_PATH").unwrap().replace("cxx_abi_1", "cxx_abi_0");
    scene("both", 2, &[("ATB_HOME_PATH@0", &other)], |rank| {
        let info = Backend::Ascend.info().unwrap();
        assert!(info.stand_in && info.devices == ["Ascend910B3"; 16]);
        assert!(info.libraries[0].contains(&format!("(cxx_abi_{})", rank.rank)), "{info:?}");
        let ctx = rank.try_join("auto", Context::builder()).unwrap();
        assert!(COMMUNICATING.iter().all(|&op| Case::fusable(op).runs_fused(&ctx)));
    });
}

#[test]
fn a_name_is_used_again_only_by_the_same_ranks() {
    scene("names", 4, &[], |rank| {
        let world = rank.join();
        let half = world.split(rank.rank / 2, 0).unwrap();
        let (world_name, half_name) = (domain_of(rank, &world), domain_of(rank, &half));
        let names = world.all_gather_bytes(half_name.as_bytes()).unwrap();
        assert!(
            names[0] == names[1] && names[2] == names[3] && names[0] != names[2] && world_name != half_name
        );

        drop(half);
        // Ranks 0 and 3 keep their place and size, but not their peer.
        let other_half = world.split(rank.rank % 2, 0).unwrap();
        assert!(![&world_name, &half_name].contains(&&domain_of(rank, &other_half)));
        let groups = count(c"lcoc groups");
        assert_eq!(domain_of(rank, &world.split(rank.rank / 2, 0).unwrap()), half_name);
        assert_eq!(count(c"lcoc groups"), groups);

        drop(other_half);
        world.barrier().unwrap();
        world.abort("a test");
        drop(world);
        assert_ne!(domain_of(rank, &rank.try_join("after a failure", ascend()).unwrap()), world_name);
    });
}

/// Runs a small all-reduce of ranks 0 and 1 in lcoc, as an engine would by itself. With `replays` it captures it.
fn engines_all_reduce(ctx: &Context, id: u16, replays: usize) {
    let (tensors, (stream, _)) =
        (Case { k: 256, ..Case::new(Op::MatmulAllReduce) }.tensors(ctx), engine_stream(ctx));
    ctx.synchronize().unwrap();
    let [input, weight, output] = [&tensors.input, &tensors.weight, &tensors.output].map(|tensor| {
        let view = tensor.view();
        atb_sys::Tensor::new(view.as_ptr().cast_mut().cast(), DataType::FLOAT16, &[view.rows(), view.cols()])
            .unwrap()
    });
    let param =
        LinearParallelParam::lcoc(ParallelType::LINEAR_ALL_REDUCE, ctx.rank() as i32, 2, &id.to_string());
    let mut context = atb_sys::Context::new(&Atb::load().unwrap()).unwrap();
    let mut operation = Operation::new(&context, &Param::LinearParallel(param)).unwrap();
    // SAFETY: the device is current, these shapes need no workspace, and the work ends before anything is dropped.
    unsafe {
        context.set_stream(stream.as_raw()).unwrap();
        let ready = operation.setup(&mut context, &[input, weight], &[output]).unwrap();
        let execute = || ready.execute(ptr::null_mut()).unwrap();
        if replays == 0 {
            execute();
        } else {
            let graph = Graph::capture(stream, atb_sys::acl::CAPTURE_GLOBAL, execute);
            (0..replays).for_each(|_| println!("replayed with status {}", graph.replay(ctx)));
        }
        acl(ctx).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 50_000).unwrap();
    }
}

#[test]
fn all_reduces_work_in_every_domain_and_beside_the_engines_own() {
    let [small, large] = [Case::new, Case::fusable].map(|case| case(Op::MatmulAllReduce));
    scene("engine", 4, &[], |rank| {
        let (id, _) = id_with_held_port(rank);
        let world = rank.join();
        // In each part, one rank has a number that it has in the world too.
        let part = world.split(rank.rank % 2, 0).unwrap();
        for ctx in [&world, &part] {
            if rank.rank < 2 {
                engines_all_reduce(&world, id, 0);
            }
            assert!(!small.runs_fused(ctx) && large.runs_fused(ctx));
        }
        assert_eq!(count(c"lcoc small all-reduces"), if rank.rank < 2 { 2 } else { 0 });
    });
}

#[test]
fn the_stand_in_reports_the_second_replay_of_a_small_all_reduce() {
    let outputs = outputs_of("frozen", 2, &[], |rank| {
        let (id, _) = id_with_held_port(rank);
        engines_all_reduce(&rank.join(), id, 2);
    });
    let is_reported =
        |output: &String| output.matches("replayed with").count() == 1 && output.contains("repeats the tag");
    assert!(outputs.iter().all(is_reported), "{outputs:?}");
}

#[test]
fn the_caller_can_give_the_id() {
    scene("given", 4, &[], |rank| {
        let (id, listener) = id_with_held_port(rank);
        let message = |outcome: coc_ops::Result<Context>| outcome.unwrap_err().to_string();
        assert!(message(rank.try_join("taken", ascend().lcoc_domain(id))).contains("which is taken"));
        assert!(
            message(rank.try_join("unlike", ascend().lcoc_domain(rank.rank as u16))).contains("rank 1 gave")
        );
        assert!(message(rank.try_join("high", ascend().lcoc_domain(60_000))).contains("above 65535"));
        drop(listener);
        for name in ["first", "again"] {
            assert_eq!(
                domain_of(rank, &rank.try_join(name, ascend().lcoc_domain(id)).unwrap()),
                id.to_string()
            );
        }
        // ATB would run these two with the group of four.
        let pair = Rank { rank: rank.rank % 2, size: 2 };
        let outcome =
            pair.try_join(&format!("pair {}", rank.rank / 2), ascend().device(rank.rank).lcoc_domain(id));
        assert!(message(outcome).contains("belongs to another group"));
    });
}

#[test]
fn threads_use_the_thread_mode_unless_it_must_be_deterministic() {
    for (deterministic, fused) in [("0", 4 * COMMUNICATING.len()), ("1", 0)] {
        scene(deterministic, 1, &[("LCCL_DETERMINISTIC", deterministic)], |rank| {
            thread::scope(|scope| {
                for domain in Domain::threads(4).unwrap() {
                    scope.spawn(|| {
                        let ctx = ascend().join(domain).unwrap();
                        assert!(
                            COMMUNICATING.iter().all(|&op| Case::fusable(op).runs_fused(&ctx) == (fused > 0))
                        );
                    });
                }
            });
            let log = rank.take_log();
            assert_eq!(log.iter().filter(|line| line.starts_with("execute")).count(), fused);
            assert!(log.iter().all(|line| line.contains("commMode=1")));
        });
    }
}

#[test]
fn a_first_setup_that_never_ends_is_given_up() {
    scene("absent", 2, &[("COC_STAND_IN_LCOC_ABSENT", "1")], |rank| {
        rank.meet("started");
        let error = rank.try_join("main", ascend().timeout(Duration::from_secs(4))).unwrap_err();
        assert!(error.to_string().contains("forming the lcoc group"), "{error}");
        assert_eq!(error.kind(), ErrorKind::Timeout);
        rank.meet("given up");
    });
}

#[test]
fn a_first_setup_that_is_refused_is_explained_on_all_ranks() {
    scene("on one rank", 2, &[("COC_STAND_IN_LCOC_FAILS@1", "1")], |rank| {
        rank.meet("started");
        let outcome = rank.try_join("main", ascend().timeout(Duration::from_secs(8)));
        assert_fails(outcome, ErrorKind::Timeout, "on rank 1, Operation::Setup returned 28");
        rank.meet("given up");
    });
    scene("on all ranks", 2, &[("COC_STAND_IN_LCOC_FAILS", "1")], |rank| {
        assert!(!Case::new(Op::MatmulReduceScatter).runs_fused(&rank.join()));
    });
}
