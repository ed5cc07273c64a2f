//! The cores that a rank was given. The calling thread may be pinned to fewer.

use std::ffi::c_int;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{self, JoinHandle};
use std::{env, fs, io, mem};

use libloading::os::unix::Library;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

/// With any of these, an OpenMP runtime pins the main thread to one core.
const OPENMP_BINDING: [&str; 4] = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
const OPENMP_RUNTIMES: [&str; 3] = ["libgomp", "libiomp", "libomp"];

fn cores_of(thread: Option<Pid>) -> Vec<usize> {
    let set = sched_getaffinity(thread).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

/// The cores of the calling thread.
pub fn cores_of_thread() -> Vec<usize> {
    cores_of(None)
}

/// Moves the calling thread, and those that it starts later, to `cores`.
pub fn set_cores_of_thread(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}

/// The cores of the main thread of `process`.
pub fn cores_of_process(process: u32) -> Vec<usize> {
    Pid::from_raw(process.cast_signed()).map(|process| cores_of(Some(process))).unwrap_or_default()
}

/// The cores of the calling thread and the main thread, and those that OpenMP took from them.
pub fn given_cores() -> Vec<usize> {
    let mut cores = [cores_of(None), cores_of_process(std::process::id())].concat();
    if OPENMP_BINDING.iter().any(|name| env::var_os(name).is_some()) {
        cores.extend(openmp_runtimes().iter().filter_map(|path| openmp_places(path)).flatten());
    }
    cores.sort_unstable();
    cores.dedup();
    cores
}

/// The cores' worth of time that the control group allows, if that is less than its cores.
pub fn cpu_quota() -> Option<usize> {
    // The standard library tells only the lesser of the quota and the asking thread's cores.
    let ask = || {
        let _ = set_cores_of_thread(&Vec::from_iter(0..CpuSet::MAX_CPU));
        thread::available_parallelism().ok().map(usize::from).filter(|&count| count < cores_of(None).len())
    };
    thread::Builder::new().spawn(ask).ok()?.join().ok()?
}

/// Lets `workers` use all of the rank's cores, unless the calling thread's are enough for it and them.
pub fn unpin(workers: &[JoinHandle<()>]) {
    if workers.is_empty() || workers.len() < cores_of(None).len() {
        return;
    }
    // SAFETY: zero bytes are an empty set, each core lies within it, and no worker has been joined.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        for core in given_cores().into_iter().filter(|&core| core < libc::CPU_SETSIZE as usize) {
            libc::CPU_SET(core, &mut set);
        }
        for worker in workers {
            // A refusal leaves the worker on the caller's cores, which costs only speed.
            libc::pthread_setaffinity_np(worker.as_pthread_t() as _, size_of_val(&set), &raw const set);
        }
    }
}

/// The runtimes that are loaded. Wheels bring their own copies, under names of their own.
fn openmp_runtimes() -> Vec<String> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let is_runtime = |path: &&str| {
        path.rsplit('/').next().is_some_and(|file| OPENMP_RUNTIMES.iter().any(|name| file.starts_with(name)))
    };
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).filter(is_runtime);
    let mut paths = Vec::from_iter(paths.map(str::to_owned));
    paths.dedup();
    paths
}

/// A runtime's places are made from the cores that the process had before it pinned any thread.
fn openmp_places(runtime: &str) -> Option<Vec<usize>> {
    // SAFETY: this loads nothing new, the functions have the types that the OpenMP standard gives them,
    // and each list has room for its place's cores.
    unsafe {
        let library = Library::open(Some(runtime), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let places = library.get::<extern "C" fn() -> c_int>(c"omp_get_num_places").ok()?;
        let count = library.get::<extern "C" fn(c_int) -> c_int>(c"omp_get_place_num_procs").ok()?;
        let list = library.get::<unsafe extern "C" fn(c_int, *mut c_int)>(c"omp_get_place_proc_ids").ok()?;
        let mut cores = Vec::new();
        for place in 0..places() {
            let mut ids = vec![-1; count(place).try_into().unwrap_or(0)];
            list(place, ids.as_mut_ptr());
            cores.extend(ids.into_iter().flat_map(usize::try_from));
        }
        Some(cores)
    }
}
