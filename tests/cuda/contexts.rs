//! CUDA contexts of the engine's own.

use std::ffi::c_void;
use std::ptr;

use coc_ops::{
    ContextBuilder, DType, Device, Domain, ErrorKind, Linear, Op, Stream, TensorView, TensorViewMut, bf16,
};

use crate::job::Job;
use crate::support::{alone, assert_error, cuda, in_own_process, in_threads, ranks, stand_in};

type Handle = *mut c_void;

fn adopting() -> ContextBuilder {
    // SAFETY: the tests that adopt a context never destroy it.
    unsafe { cuda().adopt_current_context() }
}

/// Makes a context that is not the primary one current, as an engine may.
fn create_engine_context(device: i32) -> *mut c_void {
    let mut context = ptr::null_mut();
    type Create = extern "C" fn(*mut *mut c_void, *mut c_void, u32, i32) -> i32;
    // SAFETY: `cuda.h` declares it so.
    assert_eq!(unsafe { stand_in::<Create>("cuCtxCreate_v4") }(&mut context, ptr::null_mut(), 0, device), 0);
    context
}

#[test]
fn an_engines_own_context_and_pointers_work_past_32_bit_offsets() {
    // Its own allocation would invalidate the captures of other tests.
    in_own_process(&[], work_in_an_engines_context);
}

fn work_in_an_engines_context() {
    let engine_context = create_engine_context(7);
    let ctx = alone(adopting().device(7)).unwrap();
    let (pitch, mut address) = ((1 << 31) + 8, ptr::null_mut::<c_void>());
    // SAFETY: `cuda.h` declares it so.
    let allocate = unsafe { stand_in::<extern "C" fn(*mut *mut c_void, usize) -> i32>("cuMemAlloc_v2") };
    assert_eq!(allocate(&mut address, 2 * (pitch + 4)), 0);
    // SAFETY: both lie in that allocation, which is never freed, and do not overlap.
    let (mut input, mut output) = unsafe {
        let view =
            |at| TensorViewMut::from_raw_parts(Device::Cuda(7), at, DType::BF16, &[2, 2], Some(&[pitch, 1]));
        (view(address).unwrap(), view(address.wrapping_byte_add(4)).unwrap())
    };
    let values = [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32);
    let mut stream = ptr::null_mut();
    // SAFETY: `cuda.h` declares it so.
    let create_stream =
        unsafe { stand_in::<extern "C" fn(*mut Handle, u32, i32) -> i32>("cuStreamCreateWithPriority") };
    assert_eq!(create_stream(&mut stream, 1, 0), 0);
    // SAFETY: the stream is of the adopted context, and is never destroyed.
    let ctx = unsafe { ctx.on_stream(Stream::from_raw(stream)) };
    ctx.copy(TensorView::new(&values, &[2, 2]).unwrap(), input.reborrow()).unwrap();
    let weight = ctx.tensor(&values, &[2, 2]).unwrap();
    ctx.matmul_all_reduce(input.view(), &Linear::kn(&weight), output.reborrow()).unwrap();
    assert_eq!(ctx.to_vec::<bf16>(output.view()).unwrap(), [7.0, 10.0, 15.0, 22.0].map(bf16::from_f32));
    let mut current = ptr::null_mut();
    // SAFETY: `cuda.h` declares it so.
    let get_current = unsafe { stand_in::<extern "C" fn(*mut *mut c_void) -> i32>("cuCtxGetCurrent") };
    assert_eq!((get_current(&mut current), current), (0, engine_context));
}

#[test]
fn several_ranks_all_refuse_to_adopt_a_context_that_is_not_the_primary_one() {
    in_threads(Domain::threads(2).unwrap(), |domain| {
        if domain.rank() == 1 {
            create_engine_context(1);
        }
        let joined = adopting().join(domain);
        assert_eq!(joined.as_ref().err().and_then(|error| error.rank_at_fault()), Some(1));
        let words = ["unavailable: rank 1: the adopted", "cuda:1 is not the primary"];
        assert_error(joined, ErrorKind::Unavailable, &words);
    });
}

#[test]
fn a_safe_join_outlives_the_context_that_was_current() {
    let job = Job::new(Op::MatmulAllReduce, 2);
    for size in [1, 2] {
        let expected = job.expected(size, 1);
        in_threads(Domain::threads(size).unwrap(), |domain| {
            let engine_context = create_engine_context(domain.rank() as i32);
            let ctx = cuda().join(domain).unwrap();
            // SAFETY: `cuda.h` declares it so.
            let destroy = unsafe { stand_in::<extern "C" fn(Handle) -> i32>("cuCtxDestroy_v2") };
            assert_eq!(destroy(engine_context), 0);
            let mut operands = job.on(&ctx);
            operands.run(&ctx).unwrap();
            assert_eq!(operands.results(&ctx).unwrap(), expected[ctx.rank()][0]);
        });
    }
}

#[test]
fn the_default_stream_of_a_context_that_was_not_adopted_is_refused() {
    create_engine_context(3);
    let run = |builder: ContextBuilder, stream: usize| {
        let ctx = alone(builder).unwrap();
        let mut operands = Job::new(Op::PureMatmul, 2).on(&ctx);
        // SAFETY: a default stream's handle is always valid.
        operands.run(&unsafe { ctx.on_stream(Stream::from_raw(ptr::without_provenance_mut(stream))) })
    };
    // The null, the legacy and the per-thread stream.
    for stream in 0..3 {
        assert_error(run(cuda().device(3), stream), ErrorKind::InvalidArgument, &["adopt_current_context"]);
        run(adopting().device(3), stream).and(run(cuda().device(4), stream)).unwrap();
    }
}

fn create_green_stream(device: usize) -> Stream {
    let (mut green, mut stream) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: `cuda.h` declares them so.
    let (create, create_stream) = unsafe {
        (
            stand_in::<extern "C" fn(*mut Handle, Handle, i32, u32) -> i32>("cuGreenCtxCreate"),
            stand_in::<extern "C" fn(*mut Handle, Handle, u32, i32) -> i32>("cuGreenCtxStreamCreate"),
        )
    };
    assert_eq!(create(&mut green, ptr::null_mut(), device as i32, 1), 0);
    assert_eq!(create_stream(&mut stream, green, 1, 0), 0);
    Stream::from_raw(stream)
}

#[test]
fn a_green_contexts_stream_works_on_its_own_device_only() {
    let job = Job::new(Op::MatmulAllReduce, 2);
    let expected = job.expected(2, 1);
    ranks(2, cuda(), |ctx| {
        // SAFETY: the stream is never destroyed.
        let ctx = unsafe { ctx.on_stream(create_green_stream(ctx.rank())) };
        let mut operands = job.on(&ctx);
        operands.run(&ctx).unwrap();
        assert_eq!(operands.results(&ctx).unwrap(), expected[ctx.rank()][0]);
    });
    let ctx = alone(cuda().device(1)).unwrap();
    // SAFETY: it breaks the rule on purpose, where the stand-ins would catch a use of the stream.
    let astray = unsafe { ctx.on_stream(create_green_stream(2)) };
    assert_error(job.on(&ctx).run(&astray), ErrorKind::InvalidArgument, &["another CUDA context"]);
}
