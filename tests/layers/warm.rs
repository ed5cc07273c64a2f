//! What an engine's loop relies on: its own stream, and warm calls that allocate nothing.

use coc_ops::layers::Placement::{Partial, Replicate, Shard};
use coc_ops::layers::{Attention, Gradients, Heads, Mesh, SequenceParallel, ShardedLinear};
use coc_ops::{Backend, Context, DType, Device, Domain, ErrorKind, Linear, Stream, row_block};

use crate::array::Array;
use crate::heap::{ALLOCATIONS, FREED_BYTES};
use crate::ranks::{assert_fails, backend, mock, on_ranks};
use crate::sharded::{poisoned, spread};

/// Gives `run` a closure that calls every layer on two ranks, and returns what the outputs then hold.
fn with_every_layer(mesh: &Mesh, run: impl FnOnce(&mut dyn FnMut())) -> Vec<Array> {
    let (ctx, dtype) = (mesh.context(), DType::F16);
    let whole = |shape: &[usize]| Array::integers(shape[0] as u64, shape, -1..2);
    let (own, heads) = (2 * row_block(3, 2, ctx.rank()).len(), Heads::new(2, 1, 2).unwrap());
    let tensor = |shape: &[usize]| whole(shape).upload(ctx, dtype);
    let [block, all, square, wide, narrow] =
        [[own, 4], [6, 4], [4, 4], [4, 6], [2, 4]].map(|shape| tensor(&shape));
    let mut outputs =
        [[6, 4], [6, 4], [own, 4], [4, 4], [4, 4], [own, 4], [6, 4], [4, 4], [6, 4], [6, 4], [4, 6]]
            .map(|shape| tensor(&shape));
    let (grad_qkv, partial) = (tensor(&[6, 6]), spread(mesh, &whole(&[3, 5]), &[Partial], dtype));
    let weight = spread(mesh, &whole(&[5, 2]), &[Shard(0)], dtype);
    let mut sharded = poisoned(mesh, &whole(&[3, 5]), &[Shard(1)], dtype);
    let mut product = poisoned(mesh, &whole(&[3, 2]), &[Replicate], dtype);
    run(&mut || {
        let [q, k, dx, dq, dk, y, d_all, dw, attended, d_input, d_wide] = &mut outputs;
        let (layer, linear) = (SequenceParallel::new(ctx).batch(2), Linear::nk(&square));
        layer.leading(&block, &[linear; 2], &mut [q.view_mut(), k.view_mut()]).unwrap();
        let gradients = &mut [Gradients::new(dq), Gradients::new(dk)];
        layer.leading_backward(&block, &[linear; 2], &[q.view(), k.view()], dx, gradients).unwrap();
        layer.trailing(&all, &linear, y).unwrap();
        layer.trailing_backward(&all, &linear, &block, d_all, Gradients::new(dw)).unwrap();
        let attention = Attention::new(ctx, heads, &[Linear::kn(&wide)], &Linear::kn(&narrow)).causal(true);
        attention.forward(&all, 2, attended).unwrap();
        attention.qkv_backward(&all, &grad_qkv, d_input, &mut [Gradients::new(d_wide)]).unwrap();
        mesh.redistribute(&partial, &mut sharded).unwrap();
        mesh.linear(&sharded, &ShardedLinear::kn(&weight), &mut product).unwrap();
    });
    let results = outputs.iter().chain([product.local()]).map(|tensor| Array::download(ctx, tensor));
    results.collect()
}

#[test]
fn warm_calls_on_the_cpu_allocate_nothing() {
    std::thread::scope(|scope| {
        for domain in Domain::threads(2).unwrap() {
            scope.spawn(|| {
                let ctx = Context::builder().backend(Backend::Cpu).threads(1).join(domain).unwrap();
                let mesh = Mesh::new(&ctx, &[("a", 2)]).unwrap();
                with_every_layer(&mesh, |call| {
                    let [before, cold, warm] = [false, true, true].map(|calls| {
                        calls.then(&mut *call);
                        ALLOCATIONS.get()
                    });
                    assert!(cold > before && warm == cold, "{before}, {cold}, {warm}");
                });
            });
        }
    });
}

#[test]
fn released_scratch_is_freed_in_a_mesh_too_and_comes_back_when_needed() {
    on_ranks(2, |ctx| {
        // In this order of ranks, the axis has a domain of its own.
        let mesh = Mesh::with_ranks(&ctx, &[("a", 2)], &[1, 0]).unwrap();
        let kept = with_every_layer(&mesh, |call| call());
        let released = with_every_layer(&mesh, |call| {
            call();
            ctx.release_scratch();
            call();
            ctx.release_scratch();
        });
        assert_eq!(kept, released);

        let (axis, zeros) =
            (mesh.along("a").unwrap(), |shape: &[usize]| ctx.zeros(DType::F16, shape).unwrap());
        let (own, width) = (2 - axis.rank(), 4096);
        let (input, weight, mut output) = (zeros(&[3, 2, 1]), zeros(&[1, width]), zeros(&[own, 2, width]));
        SequenceParallel::new(&axis).batch(2).trailing(&input, &Linear::kn(&weight), &mut output).unwrap();
        let before = FREED_BYTES.get();
        ctx.release_scratch();
        // A device's memory is not the host's heap.
        assert!(FREED_BYTES.get() - before >= own * 2 * width * 4 || backend() != Backend::Cpu);
    });
}

/// A context of one rank on `ctx`'s device, and its stream.
fn another_stream(ctx: &Context) -> (Context, Stream) {
    let ordinal =
        if let Device::Cuda(ordinal) | Device::Ascend(ordinal) = ctx.device() { ordinal } else { 0 };
    let alone = Domain::threads(1).unwrap().remove(0);
    let owner = Context::builder().backend(backend()).device(ordinal).threads(1).join(alone).unwrap();
    let mut stream = None;
    let look = owner.all_gather_with(&owner.zeros(DType::F16, &[1, 1]).unwrap(), 1, |_, _, queue| {
        stream = queue.stream();
        Ok(())
    });
    look.unwrap();
    assert_eq!(stream.is_none(), backend() == Backend::Cpu);
    (owner, stream.unwrap_or(Stream::from_raw(std::ptr::null_mut())))
}

#[test]
fn the_engines_stream_gives_the_same_results() {
    on_ranks(2, |ctx| {
        let (_owner, stream) = another_stream(&ctx);
        let mesh = Mesh::with_ranks(&ctx, &[("a", 2)], &[1, 0]).unwrap();
        // SAFETY: the stream is on this device, and its owner lives until the work has ended below.
        let handle = unsafe { ctx.on_stream(stream) };
        let actual = with_every_layer(&mesh.through(&handle).unwrap(), |call| call());
        assert_eq!(with_every_layer(&mesh, |call| call()), actual);
        mesh.synchronize().unwrap();
    });
}

#[test]
fn a_dtype_that_the_backend_cannot_multiply_leaves_the_domain_usable() {
    for checked in [true, false] {
        let leading = |ctx: Context| {
            let zeros = || ctx.zeros(DType::F32, &[2, 2]).unwrap();
            let (weight, mut outputs) = (zeros(), [zeros(), zeros()]);
            let (input, mut outputs) =
                (weight.view().slice_rows(0..1).unwrap(), outputs.each_mut().map(|output| output.view_mut()));
            match SequenceParallel::new(&ctx).leading(input, &[Linear::nk(&weight); 2], &mut outputs) {
                result if backend() == Backend::Ascend => {
                    assert_fails(result, ErrorKind::Unsupported, "f16 and bf16")
                }
                result => result.unwrap(),
            }
            ctx.barrier().unwrap();
        };
        mock(2).configure(|builder| builder.checked(checked)).run(leading).unwrap();
    }
}

/// Graphs need the CUDA backend, whichever the other tests run on.
#[cfg(feature = "cuda")]
mod graphs {
    use coc_ops::__private::EngineStream;
    use coc_ops::mock::MockDomains;

    use super::*;
    use crate::ranks::assert_refused;

    fn on_engine_streams(rank_main: impl Fn(&Context, &EngineStream) + Sync) {
        let with_stream = |ctx: Context| {
            let stream = EngineStream::new(ctx.device()).unwrap();
            // SAFETY: the stream is on this device, and outlives the handle and its work.
            rank_main(&unsafe { ctx.on_stream(stream.handle()) }, &stream);
            stream.synchronize().unwrap();
        };
        MockDomains::new(2).configure(|builder| builder.backend(Backend::Cuda)).run(with_stream).unwrap();
    }

    #[test]
    fn a_replay_of_warm_layers_equals_the_eager_result() {
        on_engine_streams(|ctx, stream| {
            let mesh = Mesh::new(ctx, &[("a", 2)]).unwrap();
            let eager = with_every_layer(&mesh, |call| call());
            let replayed = with_every_layer(&mesh, |call| {
                let capture = || {
                    call();
                    Ok(())
                };
                let graph = stream.capture(capture).unwrap();
                // SAFETY: the operands and the context outlive the replay, which ends here.
                unsafe { graph.launch() }.and_then(|()| stream.synchronize()).unwrap();
            });
            assert_eq!(eager, replayed);
        });
    }

    #[test]
    fn a_cold_layer_refuses_to_grow_its_memory_during_capture() {
        on_engine_streams(|ctx, stream| {
            let alone = ctx.split(ctx.rank(), 0).unwrap();
            let mesh = Mesh::new(&alone, &[("a", 1)]).unwrap();
            let input = mesh.zeros(DType::F16, &[2, 2], &[Shard(1)]).unwrap();
            let mut output = mesh.zeros(DType::F16, &[2, 2], &[Replicate]).unwrap();
            let captured = stream.capture(|| mesh.redistribute(&input, &mut output)).map(drop);
            assert_refused(captured, "cannot grow during graph capture");
        });
    }
}
