//! Child processes, and a device for each.

use std::ffi::{OsStr, c_void};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, ptr, thread};

use atb_sys::acl::{self, Acl};
use atb_sys::{Atb, Context, DataType, Operation, Param, Tensor};
use half::f16;

const ROLE: &str = "ATB_SYS_TEST_ROLE";

/// What this process was started to do, if it is a child.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs the current test again in a child.
pub fn start(role: impl ToString, variables: &[(&str, &OsStr)]) -> Child {
    Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(ROLE, role.to_string())
        .envs(variables.iter().copied())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Waits for the children, and ends those that are overdue.
pub fn finish(mut children: Vec<Child>) -> Vec<Output> {
    let deadline = Instant::now() + Duration::from_secs(120);
    while Instant::now() < deadline && children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
        thread::sleep(Duration::from_millis(10));
    }
    children.iter_mut().for_each(|child| child.kill().unwrap());
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

pub fn expect_success(children: Vec<Child>) {
    for output in finish(children) {
        let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        assert!(output.status.success() && passed, "{}", String::from_utf8_lossy(&output.stderr));
    }
}

/// The installation of libatb's other or same C++ ABI.
pub fn atb_home(abi: i32) -> PathBuf {
    Path::new(&env::var_os("ATB_HOME_PATH").unwrap()).with_file_name(format!("cxx_abi_{abi}"))
}

/// Runs `body` in a child for each C++ ABI, where ATB has no peers and launches nothing.
pub fn host_only(variables: &[(&str, &OsStr)], body: impl FnOnce()) {
    if role().is_some() {
        return body();
    }
    for home in [0, 1].map(atb_home) {
        let own = [("COC_STAND_IN_HOST_ONLY", "1".as_ref()), ("ATB_HOME_PATH", home.as_os_str())];
        expect_success(vec![start("host only", &[&own, variables].concat())]);
    }
}

/// A domain whose loopback port is free, and which no other test of this host takes meanwhile.
pub fn free_domain() -> (String, impl Drop) {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener};
    let claim = |id: u16| {
        let name = SocketAddr::from_abstract_name(format!("atb-sys-test-{id}")).unwrap();
        let claim = UnixListener::bind_addr(&name).ok()?;
        std::net::TcpListener::bind(("127.0.0.1", 10067 + id)).ok()?;
        Some((id.to_string(), Box::new(claim)))
    };
    (21_000..22_000).find_map(claim).unwrap()
}

/// A tensor with a shape and no memory.
pub fn shaped(dtype: DataType, dims: &[usize]) -> Tensor {
    Tensor::new(ptr::without_provenance_mut(512), dtype, dims).unwrap()
}

pub struct Device {
    pub acl: Acl,
    pub atb: Atb,
    pub context: Context,
    pub stream: acl::Stream,
}

impl Device {
    pub fn open(index: i32) -> Self {
        let (acl, atb) = (Acl::load().unwrap(), Atb::load().unwrap());
        assert!(acl.exports("coc_stand_in_count"), "run this through scripts/simulate");
        acl.use_device(index).unwrap();
        let (mut context, mut stream) = (Context::new(&atb).unwrap(), ptr::null_mut());
        // SAFETY: the stream is never destroyed.
        unsafe {
            acl.aclrtCreateStream(&mut stream).unwrap();
            context.set_stream(stream).unwrap();
        }
        Self { acl, atb, context, stream }
    }

    pub fn allocate(&self, bytes: usize) -> *mut c_void {
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { self.acl.aclrtMalloc(&mut memory, bytes.max(1), acl::MALLOC_HUGE_FIRST).unwrap() };
        memory
    }

    pub fn upload(&self, values: &[f32], dims: &[usize]) -> Tensor {
        let halves: Vec<_> = values.iter().copied().map(f16::from_f32).collect();
        let (bytes, kind) = (2 * halves.len(), acl::MEMCPY_HOST_TO_DEVICE);
        let memory = self.allocate(bytes);
        // SAFETY: both hold `bytes`.
        unsafe { self.acl.aclrtMemcpy(memory, bytes, halves.as_ptr().cast(), bytes, kind).unwrap() };
        Tensor::new(memory, DataType::FLOAT16, dims).unwrap()
    }

    /// Runs an operation on f16 tensors, and returns its outputs.
    pub fn run(&mut self, param: &Param, inputs: &[Tensor]) -> Vec<Vec<f32>> {
        let mut operation = Operation::new(&self.context, param).unwrap();
        let (mut outputs, mut places) = (Vec::new(), Vec::new());
        for shape in operation.infer_shape(inputs).unwrap() {
            let dims: Vec<_> = shape.dims().iter().map(|&extent| extent as usize).collect();
            let count = dims.iter().product::<usize>();
            let memory = self.allocate(2 * count);
            outputs.push(Tensor::new(memory, shape.dtype(), &dims).unwrap());
            places.push((memory, count));
        }
        let workspace = self.allocate(1 << 20);
        // SAFETY: all memory is of this device and is never freed; the stand-in checks its bounds.
        unsafe {
            operation.setup(&mut self.context, inputs, &outputs).unwrap().execute(workspace).unwrap();
            self.acl.aclrtSynchronizeStreamWithTimeout(self.stream, 100_000).unwrap();
        }
        let download = |(memory, count): (*mut c_void, usize)| {
            let mut halves = vec![f16::NAN; count];
            let (to, kind) = (halves.as_mut_ptr().cast(), acl::MEMCPY_DEVICE_TO_HOST);
            // SAFETY: both hold `count` elements.
            unsafe { self.acl.aclrtMemcpy(to, 2 * count, memory, 2 * count, kind).unwrap() };
            halves.into_iter().map(f32::from).collect()
        };
        places.into_iter().map(download).collect()
    }
}
