//! Engines that make ACL contexts of their own.

use std::ffi::c_int;
use std::{ptr, thread};

use atb_sys::acl;
use coc_ops::{ErrorKind, Op};

use crate::case::Case;
use crate::harness::{ACL, ascend, assert_fails, count, engine_stream, scene, stand_in_function};

/// The new context is this thread's current one.
fn create_context(device: usize) -> acl::Context {
    // SAFETY: as acl_rt.h declares it.
    let create = unsafe {
        stand_in_function::<extern "C" fn(*mut acl::Context, c_int) -> c_int>("aclrtCreateContext")
    };
    let mut context = ptr::null_mut();
    assert_eq!(create(&mut context, device as c_int), 0);
    context
}

fn current_context() -> acl::Context {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { ACL.aclrtGetCurrentContext(&mut context) }.unwrap();
    context
}

#[test]
fn a_rank_works_in_the_default_context_whichever_is_current_when_it_joins() {
    let case = Case::new(Op::PureMatmul);
    scene("default", 1, &[], |rank| {
        let own = create_context(0);
        let ctx = rank.join();
        assert_eq!(current_context(), own);
        // SAFETY: as acl_rt.h declares it.
        let destroy =
            unsafe { stand_in_function::<extern "C" fn(acl::Context) -> c_int>("aclrtDestroyContext") };
        assert_eq!(destroy(own), 0);
        assert!(!case.runs_fused(&ctx));
        // torch_npu makes its streams so: after `aclrtSetDevice`.
        assert!(!case.runs_fused(&engine_stream(&ctx).1));
    });
}

#[test]
fn a_rank_works_in_the_context_that_it_adopted_on_any_thread() {
    let case = Case::new(Op::MatmulReduceScatter);
    scene("explicit", 2, &[], |rank| {
        create_context(rank.rank);
        // SAFETY: that context is never destroyed.
        let ctx = rank.try_join("main", unsafe { ascend().adopt_current_context() }).unwrap();
        let (stream, on_stream) = engine_stream(&ctx);
        thread::scope(|scope| scope.spawn(|| assert!(case.runs_fused(&on_stream))).join().unwrap());
        for device in [rank.rank, 5] {
            let other = create_context(device);
            assert!(case.runs_fused(&on_stream) && !case.runs_fused(&on_stream.unfused()));
            assert_eq!(current_context(), other);
        }
        // The abort comes from a thread with no context.
        let mut tensors = case.tensors(&ctx);
        rank.meet("ready");
        if rank.rank == 0 {
            case.call(&on_stream, &mut tensors).unwrap();
            thread::scope(|scope| scope.spawn(|| ctx.abort("a test")).join().unwrap());
            assert!(count(c"aclrtStreamAbort") > 0, "{stream:?} is not aborted");
            assert_fails(ctx.status(), ErrorKind::Aborted, "a test");
        }
        rank.meet("aborted");
    });
}

#[test]
fn a_context_of_another_device_is_kept_and_a_stream_of_another_context_is_refused() {
    let case = Case::new(Op::PureMatmul);
    scene("other", 1, &[], |rank| {
        let other = create_context(5);
        // SAFETY: that context is never destroyed.
        let ctx = rank.try_join("main", unsafe { ascend().adopt_current_context() }).unwrap();
        assert!(!case.runs_fused(&ctx));
        assert_eq!(current_context(), other);
        create_context(0);
        let (_, on_stream) = engine_stream(&ctx);
        let outcome = case.call(&on_stream, &mut case.tensors(&ctx));
        assert_fails(outcome, ErrorKind::InvalidArgument, "adopt_current_context");
    });
}
