//! Ranks, processes, and the controls of the stand-ins.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

use coc_core::{Link, Settings};
use coc_link::ShmLink;
use coc_ops::__private::EngineStream;
use coc_ops::{Backend, Context, ContextBuilder, Domain, Reduction, Result};
use libloading::Library;

pub const LIBRARY_PATH: &str = "COC_CUDA_LIBRARY_PATH";
/// The exit status of a process that broke a rule of CUDA's.
pub const VIOLATION: i32 = 86;
const ROLE: &str = "COC_TEST_ROLE";

pub fn stand_in_folder() -> PathBuf {
    env::var_os(LIBRARY_PATH).expect("run these tests under `scripts/simulate cuda`").into()
}

/// A function of the driver's stand-in.
///
/// # Safety
///
/// `F` is its type.
pub unsafe fn stand_in<F: Copy>(name: &str) -> F {
    // SAFETY: the library has no initialiser with preconditions.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new(stand_in_folder().join("libcuda.so.1")) }.unwrap());
    // SAFETY: `F` is the symbol's type.
    *unsafe { DRIVER.get::<F>(name) }.unwrap()
}

/// A counter's total on this thread.
pub fn count(name: &CStr) -> i64 {
    // SAFETY: `probe.h` declares it so, like those below.
    unsafe { stand_in::<extern "C" fn(*const c_char) -> i64>("coc_stand_in_count")(name.as_ptr()) }
}

pub fn process_count(name: &CStr) -> i64 {
    // SAFETY: see `count`.
    unsafe { stand_in::<extern "C" fn(*const c_char) -> i64>("coc_stand_in_process_count")(name.as_ptr()) }
}

/// Makes this thread's call of `function`, after `skip` good ones, return `status`.
pub fn fail(function: &CStr, skip: c_int, status: c_int) {
    // SAFETY: see `count`.
    unsafe {
        stand_in::<extern "C" fn(*const c_char, c_int, c_int)>("coc_stand_in_fail")(
            function.as_ptr(),
            skip,
            status,
        )
    }
}

/// The same for the calls of all threads, so only a test with a process of its own may use it.
pub fn fail_anywhere(function: &CStr, skip: c_int, status: c_int) {
    assert!(role().is_some());
    type Fail = extern "C" fn(*const c_char, c_int, c_int);
    // SAFETY: see `count`.
    unsafe { stand_in::<Fail>("coc_stand_in_fail_anywhere")(function.as_ptr(), skip, status) }
}

pub fn drop_event_wait(skip: c_int) {
    // SAFETY: see `count`.
    unsafe { stand_in::<extern "C" fn(c_int)>("coc_stand_in_drop_event_wait")(skip) }
}

/// Holds back all work of a device, so only a test with a process of its own may use it.
pub fn stall(device: usize, stalled: bool) {
    assert!(role().is_some());
    // SAFETY: see `count`.
    unsafe { stand_in::<extern "C" fn(c_int, c_int)>("coc_stand_in_stall")(device as c_int, stalled.into()) }
}

/// Stalls a device until `work` has returned, or has had ample time to queue what it then waits for.
pub fn stalled_at_first<T>(device: usize, work: impl FnOnce() -> T) -> T {
    let (running, returned) = mpsc::channel::<()>();
    stall(device, true);
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = returned.recv_timeout(Duration::from_millis(500));
            stall(device, false);
        });
        let _running = running;
        work()
    })
}

/// How much each counter grew on this thread during `work`.
pub fn growth<const N: usize>(names: [&CStr; N], work: impl FnOnce()) -> [i64; N] {
    let before = names.map(count);
    work();
    std::array::from_fn(|index| count(names[index]) - before[index])
}

/// Makes a device's primary context current on this thread, for good, as an engine does.
pub fn make_current(device: usize) {
    let mut context = std::ptr::null_mut();
    // SAFETY: `cuda.h` declares them so.
    let statuses = unsafe {
        let retain = stand_in::<extern "C" fn(*mut *mut c_void, c_int) -> c_int>("cuDevicePrimaryCtxRetain");
        let push = stand_in::<extern "C" fn(*mut c_void) -> c_int>("cuCtxPushCurrent_v2");
        [retain(&mut context, device as c_int), push(context)]
    };
    assert_eq!(statuses, [0; 2]);
}

pub fn cuda() -> ContextBuilder {
    Context::builder().backend(Backend::Cuda)
}

pub fn alone(builder: ContextBuilder) -> Result<Context> {
    builder.join(Domain::threads(1)?.remove(0))
}

/// Runs a thread for each rank, and gives their results.
pub fn ranks<T: Send>(
    size: usize,
    builder: ContextBuilder,
    rank_main: impl Fn(Context) -> T + Sync,
) -> Vec<T> {
    in_threads(Domain::threads(size).unwrap(), |domain| rank_main(builder.clone().join(domain).unwrap()))
}

pub fn in_threads<A: Send, T: Send>(arguments: Vec<A>, run: impl Fn(A) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = arguments.into_iter().map(|argument| scope.spawn(|| run(argument))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A barrier for one use, outside the domain, that gives up if a rank never comes.
pub struct Meeting(AtomicUsize);

impl Meeting {
    pub fn new(ranks: usize) -> Self {
        Self(ranks.into())
    }

    pub fn wait(&self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
        wait_until("all ranks have come", || self.0.load(Ordering::Acquire) == 0);
    }
}

/// The same on bare backends, where a test can choose the plan. Each also gets a context of one rank
/// on its device, for tensors.
pub fn backends<T: Send>(
    kind: Backend,
    size: usize,
    reduction: Reduction,
    rank_main: impl Fn(usize, &dyn coc_core::Backend, &Context) -> T + Sync,
) -> Vec<T> {
    let run = |link: ShmLink| {
        let rank = link.rank();
        let open = if kind == Backend::Cuda { coc_cuda_backend::open } else { coc_cpu_backend::open };
        let backend = open(Arc::new(link), &settings(rank, reduction)).unwrap();
        let builder = Context::builder().backend(kind).threads(1);
        rank_main(
            rank,
            &*backend,
            &alone(if kind == Backend::Cuda { builder.device(rank) } else { builder }).unwrap(),
        )
    };
    in_threads(ShmLink::for_threads(size, Duration::from_secs(60)).unwrap(), run)
}

pub fn settings(local_rank: usize, reduction: Reduction) -> Settings {
    Settings {
        device: None,
        local_rank,
        threads: 1,
        reduction,
        lcoc_domain: None,
        adopt_context: false,
        needs_all_ops: false,
    }
}

/// Runs `work` with a stream of the engine's, and the context's handle for it.
pub fn on_engine_stream<T>(ctx: &Context, work: impl FnOnce(&EngineStream, &Context) -> T) -> T {
    let stream = EngineStream::new(ctx.device()).unwrap();
    // SAFETY: the stand-ins let a destroyed stream's work end, as CUDA does, and check every other use.
    work(&stream, &unsafe { ctx.on_stream(stream.handle()) })
}

/// What this process is to do, if the running test has started it.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test again, in `role`.
pub fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn assert_passed(output: &Output) {
    let text =
        format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// Runs `body` in a process of its own, with further variables.
pub fn in_own_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    match role() {
        Some(_) => body(),
        None => assert_passed(&this_test("alone").envs(variables.iter().copied()).output().unwrap()),
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: coc_ops::ErrorKind, words: &[&str]) {
    let Err(error) = result else { panic!("expected {kind} with {words:?}") };
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}
