//! The state that a backend shares with its plans and its watchdog.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::call::{CallScope, Resources};
use super::exit_guard::ExitGuard;
use super::handles::{CompletionEvent, clean_up};
use super::memory::{DRAIN_LIMIT, MemoryPool};
use super::runtime::Runtime;
use super::vendor::Vendor;
use super::work::Work;
use crate::wait::poll_for;
use crate::{BorrowedWorkspace, Error, Group, Link, Matrix, Owner, Result, Stream};

pub(super) struct DeviceShared<V: Vendor> {
    /// Leaked if work is stuck, since releasing it would wait for the device.
    device: ManuallyDrop<DeviceState<V>>,
    /// The grids' groups that have a communicator.
    pub groups: Mutex<Vec<Group>>,
    pub completion: Arc<CompletionEvent<V::Runtime>>,
    pub pool: Arc<MemoryPool<V::Runtime>>,
    /// It can be read while a call holds the resources.
    pub workspace_bytes: Arc<AtomicUsize>,
    pub link: Arc<dyn Link>,
    pub health: Health,
}

struct DeviceState<V: Vendor> {
    vendor: V,
    resources: Mutex<Resources<V::Runtime>>,
}

#[derive(Default)]
pub(super) struct Health {
    pub work: Work,
    pub exit_guard: OnceLock<Arc<ExitGuard>>,
    /// It changes when the watchdog sees queued or replayed work end.
    pub progress: AtomicU64,
    /// How many of this backend's calls the peers are waiting for, the collective itself included.
    pub awaited_calls: AtomicUsize,
}

impl<V: Vendor> DeviceShared<V> {
    pub fn new(pool: Arc<MemoryPool<V::Runtime>>, vendor: V, link: Arc<dyn Link>) -> Result<Self> {
        let completion = CompletionEvent::new(&pool.runtime, pool.stream.raw, true)?;
        pool.add_backend(&completion);
        let resources = Resources::new(&pool, &completion)?;
        let (workspace_bytes, resources) = (resources.area_bytes.clone(), Mutex::new(resources));
        let device = ManuallyDrop::new(DeviceState { vendor, resources });
        Ok(Self {
            device,
            groups: Mutex::default(),
            completion,
            pool,
            workspace_bytes,
            link,
            health: Health::default(),
        })
    }

    pub fn vendor(&self) -> &V {
        &self.device.vendor
    }

    pub fn resources(&self) -> MutexGuard<'_, Resources<V::Runtime>> {
        self.device.resources.lock()
    }

    pub fn with_current<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.pool.runtime.with_current(work)
    }

    /// Runs `work` as one call on `stream`, which uses the tensors of `owners` and writes `outputs`.
    ///
    /// # Safety
    ///
    /// The stream must be valid until the work has ended.
    pub unsafe fn call(
        &self,
        owners: &[Option<&Owner>],
        outputs: &[Matrix],
        stream: Option<Stream>,
        work: impl FnOnce(&mut CallScope<V::Runtime>) -> Result<()>,
    ) -> Result<()> {
        if owners.iter().flatten().any(|&owner| (&**owner as &dyn Any).is::<BorrowedWorkspace>()) {
            return Err(Error::invalid(
                "the rows given to a kernel can only be used on that kernel's `Queue`",
            ));
        }
        self.with_current(|| {
            let mut resources = self.resources();
            // SAFETY: the caller keeps the stream valid until the work has ended.
            let mut scope = unsafe { CallScope::begin(&mut resources, stream)? };
            owners.iter().flatten().try_for_each(|owner| scope.use_tensor(owner, outputs))?;
            work(&mut scope)?;
            scope.finish()
        })
    }
}

impl<V: Vendor> Drop for DeviceShared<V> {
    fn drop(&mut self) {
        let is_replaying = || self.health.work.snapshot(self.vendor().replay_word()).is_replaying;
        let ended = || poll_for(DRAIN_LIMIT, |_| Ok(self.completion.has_ended()? && !is_replaying()));
        if self.completion.is_stuck() || !self.with_current(ended).unwrap_or(false) {
            self.completion.mark_stuck();
            return tracing::warn!("leaking what stuck work on {} may touch", self.pool.runtime.device());
        }
        self.completion.retire();
        // SAFETY: this is the drop, so the field is not used again.
        let device = unsafe { ManuallyDrop::take(&mut self.device) };
        clean_up(&*self.pool.runtime, || {
            drop(device);
            Ok(())
        });
    }
}
