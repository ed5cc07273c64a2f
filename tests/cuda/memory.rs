//! Whose memory and streams are used, in what order, and for how long.

use std::thread;

use coc_ops::__private::EngineStream;
use coc_ops::{DType, Device, ErrorKind, Linear, Op, TensorView};

use crate::job::Job;
use crate::support::{
    alone, assert_error, cuda, growth, in_own_process, on_engine_stream, process_count, ranks, stall,
    stalled_at_first, wait_until,
};

#[test]
fn tensors_can_be_dropped_while_work_is_queued() {
    in_own_process(&[], || {
        let ctx = alone(cuda()).unwrap();
        let weight = ctx.tensor(&[2.0_f32], &[1, 1]).unwrap();
        let mut output = ctx.zeros(DType::F32, &[1, 1]).unwrap();
        // Too large to be kept as a spare.
        let mut input = ctx.zeros(DType::F32, &[1, 70 << 20]).unwrap();
        ctx.copy(&weight, input.view_mut().slice_cols(0..1).unwrap()).unwrap();
        ctx.synchronize().unwrap();
        stall(0, true);
        ctx.pure_matmul(input.view().slice_cols(0..1).unwrap(), &Linear::nk(&weight), &mut output).unwrap();
        assert_eq!(growth([c"cuMemFree_v2"], || drop((input, weight))), [0]);
        let reused = stalled_at_first(0, || ctx.zeros(DType::F32, &[1]).unwrap());
        assert_eq!(
            (ctx.to_vec::<f32>(&output).unwrap(), ctx.to_vec::<f32>(&reused).unwrap()),
            (vec![4.0], vec![0.0])
        );
        assert_eq!(growth([c"cuMemFree_v2"], || ctx.synchronize().unwrap()), [1]);
    });
}

#[test]
fn calls_on_different_streams_and_contexts_are_ordered() {
    in_own_process(&[], || {
        let (first, second) = (alone(cuda()).unwrap(), alone(cuda()).unwrap());
        let weight = first.tensor(&[2.0_f32], &[1, 1]).unwrap();
        let (mut from, mut to) =
            (first.tensor(&[1.0_f32], &[1, 1]).unwrap(), second.zeros(DType::F32, &[1, 1]).unwrap());
        on_engine_stream(&first, |_, one| {
            on_engine_stream(&first, |_, another| {
                stall(0, true);
                for ctx in [&first, one, another, &second, one, &first] {
                    ctx.pure_matmul(&from, &Linear::nk(&weight), &mut to).unwrap();
                    (from, to) = (to, from);
                }
                stall(0, false);
                assert_eq!(second.to_vec::<f32>(&from).unwrap(), [64.0]);
            });
        });
    });
}

#[test]
fn a_tensor_that_two_threads_read_at_once_is_written_only_after_both() {
    ranks(2, cuda(), |ctx| {
        let other = alone(cuda().device(ctx.rank())).unwrap();
        let mut shared = ctx.tensor(&[2.0_f32], &[1, 1]).unwrap();
        let mut square = other.zeros(DType::F32, &[1, 1]).unwrap();
        // The other thread's whole call falls inside the gather, which has queued its read but not yet its end.
        let read_meanwhile = |_, _: TensorView, _: &mut coc_ops::Queue| {
            let read = || other.pure_matmul(&shared, &Linear::nk(&shared), &mut square);
            thread::scope(|scope| scope.spawn(read).join().unwrap())
        };
        ctx.all_gather_with(&shared, 2, read_meanwhile).unwrap();
        // The stand-in ends the process unless this write is ordered after both reads.
        other.copy(&square, &mut shared).unwrap();
        assert_eq!(other.to_vec::<f32>(&shared).unwrap(), [4.0]);
        ctx.synchronize().unwrap();
    });
}

#[test]
fn contexts_that_only_read_a_tensor_do_not_wait_for_each_other() {
    let contexts = [(); 2].map(|()| alone(cuda()).unwrap());
    let weight = contexts[0].tensor(&[2.0_f32], &[1, 1]).unwrap();
    let mut outputs = contexts.each_ref().map(|ctx| ctx.zeros(DType::F32, &[1, 1]).unwrap());
    let mut read_in_turn = || {
        for (ctx, output) in contexts.iter().zip(&mut outputs) {
            ctx.pure_matmul(&weight, &Linear::nk(&weight), output).unwrap();
        }
    };
    read_in_turn();
    assert_eq!(growth([c"event waits"], read_in_turn), [0]);
}

#[test]
fn a_graphs_tensors_are_released_once_it_is_destroyed() {
    in_own_process(&[], || {
        on_engine_stream(&alone(cuda()).unwrap(), |stream, ctx| {
            let mut output = ctx.zeros(DType::F32, &[1, 1]).unwrap();
            // Too large to be kept as a spare.
            let input = ctx.zeros(DType::F32, &[1, 70 << 20]).unwrap();
            let graph = stream.capture(|| ctx.copy(input.view().slice_cols(0..1)?, &mut output)).unwrap();
            drop(input);
            let frees = || growth([c"cuMemFree_v2"], || ctx.synchronize().unwrap());
            assert_eq!(frees(), [0]);
            drop(graph);
            wait_until("the input is freed", || frees() == [1]);
        });
    });
}

#[test]
fn everything_is_released_at_the_end() {
    in_own_process(&[], || {
        let survivors = ranks(4, cuda(), |ctx| {
            let half = ctx.split(ctx.rank() % 2, 0).unwrap();
            for (op, ctx) in Op::FUSED.into_iter().flat_map(|op| [(op, &ctx), (op, &half)]) {
                Job::new(op, 8).on(ctx).run(ctx).unwrap();
            }
            ctx.zeros(DType::F16, &[3]).unwrap()
        });
        assert!(process_count(c"live allocations") > 0);
        drop(survivors);
        assert_eq!([c"live allocations", c"live handles", c"ncclCommAbort"].map(process_count), [0; 3]);
    });
}

#[test]
fn too_large_a_tensor_is_out_of_memory_and_the_context_goes_on() {
    let ctx = alone(cuda().device(5)).unwrap();
    assert_error(
        ctx.zeros(DType::F32, &[1 << 20, 1 << 20]),
        ErrorKind::OutOfMemory,
        &["4398046511104 bytes on cuda:5"],
    );
    assert_eq!(ctx.to_vec::<f32>(&ctx.zeros(DType::F32, &[2]).unwrap()).unwrap(), [0.0; 2]);
}

#[test]
fn a_stream_of_another_device_is_refused() {
    let (ctx, stream) = (alone(cuda().device(1)).unwrap(), EngineStream::new(Device::Cuda(2)).unwrap());
    let mut operands = Job::new(Op::PureMatmul, 2).on(&ctx);
    // SAFETY: it breaks the rule on purpose, where the stand-ins would catch a use of the stream.
    let astray = unsafe { ctx.on_stream(stream.handle()) };
    assert_error(operands.run(&astray), ErrorKind::InvalidArgument, &["another CUDA context", "cuda:1"]);
}

#[test]
fn a_kernels_rows_are_refused_by_another_context() {
    in_own_process(&[], || {
        let (first, second) = (alone(cuda()).unwrap(), alone(cuda()).unwrap());
        let input = first.tensor(&[1.0_f32], &[1, 1]).unwrap();
        let gathered = first.all_gather_with(&input, 1, |_, rows, _| second.to_vec::<f32>(rows).map(drop));
        assert_error(gathered, ErrorKind::Backend, &["only be used on that kernel's `Queue`"]);
    });
}
