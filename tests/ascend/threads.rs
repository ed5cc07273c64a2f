//! Contexts that move between threads, and threads that share a device.

use std::sync::Barrier;
use std::thread;

use coc_ops::Op;

use crate::case::Case;
use crate::harness::{ascend, count, scene};

#[test]
fn a_context_goes_on_after_the_threads_that_used_it_have_ended() {
    let (local, fused) = (Case::new(Op::PureMatmul), Case::new(Op::MatmulReduceScatter));
    scene("ended", 2, &[], |rank| {
        let ctx = rank.join();
        let on_new_thread = |m| {
            let work = || assert!(!Case { m, ..local }.runs_fused(&ctx) && fused.runs_fused(&ctx));
            thread::scope(|scope| scope.spawn(work).join().unwrap());
            count(c"live handles")
        };
        let first = on_new_thread(40);
        assert!((1..20).all(|m| on_new_thread(m) == first), "the operations of ended threads pile up");
        assert!(!local.runs_fused(&ctx));
    });
}

#[test]
fn threads_that_take_turns_create_their_operations_once() {
    // More threads than a cache of 128 operations could serve.
    const THREADS: usize = 130;
    let case = Case { m: 2, ..Case::new(Op::PureMatmul) };
    scene("turns", 1, &[], |rank| {
        let (ctx, round) = (rank.join(), Barrier::new(THREADS));
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    let mut tensors = case.tensors(&ctx);
                    for _ in 0..3 {
                        case.call(&ctx, &mut tensors).unwrap();
                        round.wait();
                    }
                    case.check(&ctx, &tensors);
                });
            }
        });
        assert_eq!(count(c"CreateOperation"), THREADS as i64);
    });
}

#[test]
fn domains_on_one_device_can_be_joined_and_used_by_several_threads_at_once() {
    let case = Case::new(Op::MatmulAllReduce);
    scene("at once", 3, &[("COC_STAND_IN_HCCL_SLOW", "1")], |rank| {
        rank.meet("started");
        thread::scope(|scope| {
            // Each rank starts with another domain.
            for index in 0..3 {
                scope.spawn(move || {
                    let ctx = rank.try_join(&((rank.rank + index) % 3).to_string(), ascend()).unwrap();
                    let mut tensors = case.tensors(&ctx);
                    (0..30).for_each(|_| case.call(&ctx, &mut tensors).unwrap());
                    case.check(&ctx, &tensors);
                });
            }
        });
    });
}
