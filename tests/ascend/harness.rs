//! Ranks as processes, and the stand-ins' probes.

use std::ffi::{CStr, c_char, c_int};
use std::process::{self, Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, ptr, thread};

use atb_sys::Api;
use atb_sys::acl::Acl;
use coc_ops::{Backend, Context, ContextBuilder, Device, Domain, Result, Stream};

const SCENE: &str = "COC_TEST_SCENE";
const RANK: &str = "COC_TEST_RANK";
const FOLDER: &str = "COC_TEST_FOLDER";
const DONE: &str = "this rank is done";
pub const ENDED_FOR_LOST_WORK: &str = "coc-ops: ending the process";

/// ACL's status for a wait that an abort ends.
pub const STREAM_ABORTED: c_int = 107_023;

/// One rank of a scene.
pub struct Rank {
    pub rank: usize,
    pub size: usize,
}

impl Rank {
    pub fn domain(&self, name: &str) -> Result<Domain> {
        Domain::on_host(&format!("{}/{name}", env::var(FOLDER).unwrap()), self.rank, self.size)
    }

    pub fn try_join(&self, name: &str, builder: ContextBuilder) -> Result<Context> {
        builder.join(self.domain(name)?)
    }

    pub fn join(&self) -> Context {
        self.try_join("main", ascend()).unwrap()
    }

    pub fn join_cpu(&self) -> Context {
        self.try_join("cpu", Context::builder().backend(Backend::Cpu).threads(1)).unwrap()
    }

    /// The lines that ATB has logged for this rank since the last call.
    pub fn take_log(&self) -> Vec<String> {
        let path = env::var("COC_STAND_IN_ATB_LOG").unwrap();
        let log = fs::read_to_string(&path).unwrap_or_default();
        fs::write(path, "").unwrap();
        log.lines().map(Into::into).collect()
    }

    /// Waits until all ranks have called this with `name`. It needs no domain.
    pub fn meet(&self, name: &str) {
        let file = |rank| format!("{}/{name}-{rank}", env::var(FOLDER).unwrap());
        fs::write(file(self.rank), "").unwrap();
        while !(0..self.size).all(|rank| fs::exists(file(rank)).unwrap()) {
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Ends the process with no clean-up.
    pub fn die(&self) -> ! {
        println!("{DONE}");
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!()
    }
}

pub fn ascend() -> ContextBuilder {
    Context::builder().backend(Backend::Ascend)
}

/// Runs `body` in a process for each rank. In a variable's value, `{rank}` stands for the rank; a name
/// that ends in `@N` is for rank N alone.
///
/// Each process runs the current test again, and skips the scenes before the one with its `label`.
pub fn scene(label: &str, size: usize, variables: &[(&str, &str)], body: impl FnOnce(&Rank)) {
    let failed: Vec<_> = outputs_of(label, size, variables, body)
        .into_iter()
        .enumerate()
        .filter(|(_, output)| {
            !output.contains(DONE)
                || output.contains("stand-in violation")
                || output.contains(ENDED_FOR_LOST_WORK)
        })
        .map(|(rank, output)| format!("rank {rank}: {output}"))
        .collect();
    assert!(failed.is_empty(), "{label} on {size} ranks:\n{}", failed.join("\n"));
}

/// Runs a scene, and returns what each rank printed.
pub fn outputs_of(
    label: &str,
    size: usize,
    variables: &[(&str, &str)],
    body: impl FnOnce(&Rank),
) -> Vec<String> {
    let label = format!("{label} on {size} ranks");
    if let Ok(own) = env::var(SCENE) {
        if own == label {
            body(&Rank { rank: env::var(RANK).unwrap().parse().unwrap(), size });
            println!("{DONE}");
            process::exit(0);
        }
        return Vec::new();
    }
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, rank: usize| folder.path().join(format!("{name}.{rank}"));
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
        command.env(SCENE, &label).env(RANK, rank.to_string()).env(FOLDER, folder.path());
        command.env("COC_STAND_IN_ATB_LOG", file("log", rank)).env("COC_CACHE_DIR", folder.path());
        for (name, value) in variables {
            let (name, only) =
                name.split_once('@').map_or((*name, rank), |(name, only)| (name, only.parse().unwrap()));
            command.envs((only == rank).then(|| (name, value.replace("{rank}", &rank.to_string()))));
        }
        let output = fs::File::create(file("output", rank)).unwrap();
        command.stdin(Stdio::null()).stderr(output.try_clone().unwrap()).stdout(output).spawn().unwrap()
    };
    let mut children: Vec<Child> = (0..size).map(start).collect();
    let deadline = Instant::now() + Duration::from_secs(200);
    while Instant::now() < deadline && children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        thread::sleep(Duration::from_millis(10));
    }
    for child in &mut children {
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    (0..size).map(|rank| fs::read_to_string(file("output", rank)).unwrap()).collect()
}

/// A CANN for `ASCEND_HOME_PATH` that lacks `aclnnInplaceAddRmsNorm` and the quantised operators, as an older release may.
pub fn older_cann() -> tempfile::TempDir {
    cann_without(
        "libopapi.so",
        &["aclnnInplaceAddRmsNorm", "aclnnDynamicQuant", "aclnnQuantMatmul", "aclnnWeightQuant"],
    )
}

/// A CANN whose `library` lacks the functions whose names start with any of `symbols`.
pub fn cann_without(library: &str, symbols: &[&str]) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    let (from, to) = (ACL.path().parent().unwrap(), home.path().join("lib64"));
    fs::create_dir(&to).unwrap();
    for name in fs::read_dir(from).unwrap().map(|entry| entry.unwrap().file_name()) {
        if name != library {
            std::os::unix::fs::symlink(from.join(&name), to.join(&name)).unwrap();
        }
    }
    let mut bytes = fs::read(from.join(library)).unwrap();
    for at in 0..bytes.len() {
        if bytes[at] == b'a' && symbols.iter().any(|symbol| bytes[at..].starts_with(symbol.as_bytes())) {
            bytes[at] = b'#';
        }
    }
    fs::write(to.join(library), bytes).unwrap();
    home
}

pub static ACL: LazyLock<Acl> = LazyLock::new(|| Acl::load().unwrap());

/// # Safety
///
/// `T` is the function's type.
pub unsafe fn stand_in_function<T: Copy>(name: &str) -> T {
    // SAFETY: the library is loaded already, and stays so; the caller vouches for the type.
    unsafe {
        *libloading::Library::new(ACL.path()).unwrap().get(name).expect("run this through scripts/simulate")
    }
}

/// A counter's total in this process.
pub fn count(name: &CStr) -> i64 {
    // SAFETY: as probe.h declares it.
    unsafe {
        stand_in_function::<extern "C" fn(*const c_char) -> i64>("coc_stand_in_process_count")(name.as_ptr())
    }
}

/// A counter's total on this thread.
pub fn count_here(name: &CStr) -> i64 {
    // SAFETY: as probe.h declares it.
    unsafe { stand_in_function::<extern "C" fn(*const c_char) -> i64>("coc_stand_in_count")(name.as_ptr()) }
}

/// Makes this thread's next call of `function` return `status`.
pub fn fail_next(function: &CStr, status: c_int) {
    inject("coc_stand_in_fail", function, status);
}

/// As [`fail_next`], on whichever thread makes the call.
pub fn fail_anywhere(function: &CStr, status: c_int) {
    inject("coc_stand_in_fail_anywhere", function, status);
}

fn inject(probe: &str, function: &CStr, status: c_int) {
    // SAFETY: as probe.h declares both probes.
    unsafe {
        stand_in_function::<extern "C" fn(*const c_char, c_int, c_int)>(probe)(function.as_ptr(), 0, status)
    }
}

/// ACL as the engine sees it, with the context's device current.
pub fn acl(ctx: &Context) -> &'static Acl {
    let Device::Ascend(ordinal) = ctx.device() else { panic!("{ctx:?}") };
    ACL.use_device(ordinal as i32).unwrap();
    &ACL
}

/// A stream of the engine's, which is never destroyed, and a handle that uses it.
pub fn engine_stream(ctx: &Context) -> (Stream, Context) {
    let mut stream = ptr::null_mut();
    // SAFETY: the stream is of the context's device, and lives for good.
    unsafe {
        acl(ctx).aclrtCreateStream(&mut stream).unwrap();
        (Stream::from_raw(stream), ctx.on_stream(Stream::from_raw(stream)))
    }
}

/// Waits for a stream whose work is being aborted. ACL reports the abort only to a wait that overlaps it.
#[track_caller]
pub fn assert_is_freed(ctx: &Context, stream: Stream) {
    // SAFETY: the tests' streams live for good.
    if let Err(error) = unsafe { acl(ctx).aclrtSynchronizeStreamWithTimeout(stream.as_raw(), 50_000) } {
        assert_eq!(error.code(Api::Acl), Some(STREAM_ABORTED), "{error}");
    }
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: coc_ops::ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{:?}: {error}", error.kind());
}
