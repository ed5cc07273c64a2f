//! A rank whose first call is a `pure_matmul`, which runs on a context of its own until the domain's opens.

use std::mem;

use coc_ops::__private::Deferred;
use coc_ops::{Context, Device, Domain, ErrorKind, Op};

use crate::job::Job;
use crate::support::{assert_error, cuda, fail, in_own_process, in_threads, on_engine_stream, stall};

fn for_pure_matmul(deferred: &Deferred, device: Device) -> Context {
    deferred.context(Op::PureMatmul, device).unwrap().into_owned()
}

/// Runs `rank_main` on two ranks, with the device of each.
fn two_ranks(rank_main: impl Fn(&Deferred, Device) + Sync) {
    // Freeing a context's memory would invalidate the captures of other tests.
    in_own_process(&[], || {
        in_threads(Domain::threads(2).unwrap(), |domain| {
            let device = Device::Cuda(domain.rank());
            rank_main(&Deferred::new(cuda(), domain).unwrap(), device);
        });
    });
}

#[test]
fn the_domains_context_takes_over_with_the_flops_counted_so_far() {
    two_ranks(|deferred, device| {
        let (job, local) = (Job::new(Op::PureMatmul, 2), for_pure_matmul(deferred, device));
        job.on(&local).run(&local).unwrap();
        drop(local);
        let flops = deferred.flops(false).total();
        assert_ne!(flops, 0);

        deferred.open(device).unwrap();
        let ctx = for_pure_matmul(deferred, device);
        job.on(&ctx).run(&ctx).unwrap();
        assert_eq!((ctx.size(), deferred.flops(false).total()), (2, 2 * flops));
    });
}

#[test]
fn a_context_that_a_graph_uses_stays() {
    two_ranks(|deferred, device| {
        on_engine_stream(&for_pure_matmul(deferred, device), |stream, local| {
            let mut operands = Job::new(Op::PureMatmul, 2).on(local);
            operands.run(local).unwrap();
            let _graph = stream.capture(|| operands.run(local)).unwrap();
            deferred.open(device).unwrap();
            assert_eq!(for_pure_matmul(deferred, device).size(), 1);
        });
    });
}

#[test]
fn a_context_whose_work_failed_stays_to_report_it() {
    in_own_process(&[], || {
        let deferred = Deferred::new(cuda(), Domain::threads(1).unwrap().remove(0)).unwrap();
        let local = for_pure_matmul(&deferred, Device::Cuda(0));
        let mut operands = Job::new(Op::PureMatmul, 2).on(&local);
        stall(0, true);
        operands.run(&local).unwrap();
        fail(c"cuEventQuery", 0, 700);
        assert!(local.status().is_err());
        stall(0, false);
        mem::forget(operands);
        drop(local);

        deferred.open(Device::Cuda(0)).unwrap();
        assert_error(deferred.synchronize(), ErrorKind::Backend, &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    });
}
