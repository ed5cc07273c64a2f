//! A thread for the calls of NCCL that may block, so that the caller can give up on them.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use coc_core::device::Runtime;
use coc_core::{Error, Result};

use crate::gpu::Gpu;

/// Runs jobs in order, with the GPU current. After a drop its thread ends when the last job has.
pub(super) struct Helper {
    gpu: Arc<Gpu>,
    jobs: Sender<Box<dyn FnOnce() + Send>>,
}

/// A job that was handed to a helper.
pub(super) struct HelperJob(Receiver<Result<()>>);

impl Helper {
    pub(super) fn start(gpu: &Arc<Gpu>) -> Result<Self> {
        let (jobs, received) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = thread::Builder::new().name("coc-nccl".into());
        match thread.spawn(|| received.into_iter().for_each(|job| job())) {
            Ok(_) => Ok(Self { gpu: gpu.clone(), jobs }),
            Err(error) => Err(Error::setup(format!("cannot start a thread for NCCL: {error}"))),
        }
    }

    pub(super) fn submit(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> HelperJob {
        let (gpu, (outcome, pending)) = (self.gpu.clone(), mpsc::channel());
        // A failed send needs no handling: `has_ended` reports a dead thread, and a dropped job has no waiter.
        let _ = self.jobs.send(Box::new(move || {
            let result = gpu.with_current(job);
            drop(gpu);
            let _ = outcome.send(result);
        }));
        HelperJob(pending)
    }
}

impl HelperJob {
    /// Whether the job has ended well. A failure is an error, and so is asking again after the end.
    pub(super) fn has_ended(&self) -> Result<bool> {
        match self.0.try_recv() {
            Ok(result) => result.map(|()| true),
            Err(TryRecvError::Empty) => Ok(false),
            Err(TryRecvError::Disconnected) => Err(Error::backend("the thread for NCCL has ended")),
        }
    }
}
