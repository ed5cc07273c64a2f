//! A rank's compute threads, each with its own scratch.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use coc_core::{Error, Result};

use super::float_mode::in_default_float_mode;
use super::scratch::ThreadScratch;

/// How long an idle thread spins: enough to bridge the gap between two kernels of one op.
const SPIN: Duration = Duration::from_micros(50);

type Task<'a> = dyn Fn(usize, &mut ThreadScratch) + Sync + 'a;

/// The calling thread and its workers.
pub struct ThreadPool {
    scratch: ThreadScratch,
    queue: Arc<TaskQueue>,
    workers: Vec<JoinHandle<()>>,
}

/// Threads claim a job's tasks one at a time, so nobody waits for a worker that was slow to wake.
#[derive(Default)]
struct TaskQueue {
    job: AtomicPtr<ParallelFor<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    closed: AtomicBool,
}

struct ParallelFor<'a> {
    task: &'a Task<'a>,
    count: usize,
    caller: Thread,
}

impl ThreadPool {
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { scratch: ThreadScratch::new()?, queue: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let (queue, mut scratch) = (Arc::clone(&pool.queue), ThreadScratch::new()?);
            let worker = thread::Builder::new().name(format!("coc-compute-{index}")).spawn(move || {
                // A thread inherits its creator's floating-point mode, which may not be the default.
                in_default_float_mode(|| {
                    while !queue.closed.load(Acquire) {
                        wait_until(|| queue.unclaimed.load(Relaxed) > 0 || queue.closed.load(Relaxed));
                        queue.work(&mut scratch);
                    }
                });
            });
            let failed =
                |cause| Error::backend(format!("cannot start compute thread {index} of {threads}: {cause}"));
            pool.workers.push(worker.map_err(failed)?);
        }
        #[cfg(target_os = "linux")]
        super::affinity::unpin(&pool.workers);
        Ok(pool)
    }

    /// The calling thread's scratch.
    pub fn scratch(&mut self) -> &mut ThreadScratch {
        &mut self.scratch
    }

    /// How many threads are worth using for `work`, if each should get at least `grain` of it.
    #[inline]
    pub fn threads_for(&self, work: usize, grain: usize) -> usize {
        (work / grain).clamp(1, self.workers.len() + 1)
    }

    /// Calls `task` once with each index below `count`, waking at most `threads - 1` workers to help.
    #[inline]
    pub fn for_each(
        &mut self,
        threads: usize,
        count: usize,
        task: impl Fn(usize, &mut ThreadScratch) + Sync,
    ) {
        match threads.min(count) {
            0 | 1 => (0..count).for_each(|index| task(index, &mut self.scratch)),
            threads => self.share(threads, count, &task),
        }
    }

    fn share(&mut self, threads: usize, count: usize, task: &Task) {
        let job = ParallelFor { task, count, caller: thread::current() };
        self.queue.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.queue.unfinished.store(count, Relaxed);
        self.queue.unclaimed.store(count, Release);
        self.workers.iter().take(threads - 1).for_each(|worker| worker.thread().unpark());
        self.queue.work(&mut self.scratch);
        wait_until(|| self.queue.unfinished.load(Acquire) == 0);
    }
}

impl TaskQueue {
    fn work(&self, scratch: &mut ThreadScratch) {
        // A task that unwound would leave other threads with a dangling job, or the caller waiting for good.
        let abort_on_unwind = scopeguard::guard((), |()| std::process::abort());
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1)) {
            // SAFETY: the claim synchronises with the job's publication, and `share` keeps the job
            // alive until this task counts as finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            (job.task)(job.count - left, scratch);
            let caller = job.caller.clone();
            if self.unfinished.fetch_sub(1, AcqRel) == 1 {
                caller.unpark();
            }
        }
        std::mem::forget(abort_on_unwind);
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.queue.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

/// Spins briefly and then sleeps. Whoever makes `ready` true must then unpark this thread.
fn wait_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN { std::hint::spin_loop() } else { thread::park() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let (mut pool, mut rng) = (ThreadPool::new(4).unwrap(), fastrand::Rng::with_seed(1));
        for round in 0..2000 {
            let runs: Vec<_> = (0..rng.usize(..9)).map(|_| AtomicUsize::new(0)).collect();
            pool.for_each(rng.usize(1..=4), runs.len(), |index, _| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "round {round}: {runs:?}");
            if round % 100 == 0 {
                thread::sleep(4 * SPIN);
            }
        }
    }

    #[test]
    fn sleeping_workers_wake_and_run_at_the_same_time() {
        let (mut pool, all_here) = (ThreadPool::new(3).unwrap(), AtomicUsize::new(0));
        thread::sleep(20 * SPIN);
        let (start, met) = (Instant::now(), AtomicUsize::new(0));
        pool.for_each(3, 3, |_, _| {
            all_here.fetch_add(1, Relaxed);
            while all_here.load(Relaxed) < 3 && start.elapsed() < Duration::from_secs(60) {
                thread::sleep(SPIN);
            }
            met.fetch_add(usize::from(all_here.load(Relaxed) == 3), Relaxed);
        });
        assert_eq!(met.into_inner(), 3);
    }
}
