//! A rank's membership in a domain: joining, its status, and leaving.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use coc_ops::__private::Deferred;
use coc_ops::{Backend, Context, ContextBuilder, Device, DeviceMemory, Domain, Error, ErrorKind, Op};
use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{count, exception, mark_counted};
use crate::logs;
use crate::store::StoreRendezvous;
use crate::wait::wait;

/// How many forks lie between the process that imported the package and this one.
static FORKS: AtomicUsize = AtomicUsize::new(0);

pub fn forks() -> usize {
    FORKS.load(Ordering::Relaxed)
}

#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// The choices that are made when a rank joins.
#[pyclass(frozen, module = "coc_ops._native")]
pub struct JoinOptions {
    builder: ContextBuilder,
    timeout: Duration,
    device: Option<Device>,
}

#[pymethods]
impl JoinOptions {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are the keywords of a join")]
    fn new(
        py: Python<'_>,
        device: Option<&str>,
        reduction: &str,
        timeout: f64,
        threads: Option<Bound<'_, PyAny>>,
        checked: bool,
        exit_on_lost_work: bool,
        unfused: bool,
        reserve_on_first_use: bool,
    ) -> PyResult<Self> {
        logs::listen(py)?;
        let timeout = parse_timeout(timeout)?;
        let reduction = reduction.parse().map_err(exception)?;
        let builder = Context::builder().reduction(reduction).timeout(timeout);
        let builder = builder.unfused(unfused).reserve_on_first_use(reserve_on_first_use);
        let mut builder = builder.checked(checked).exit_on_lost_work(exit_on_lost_work);
        if let Some(threads) = threads {
            builder = builder.threads(count("threads", &threads)?);
        }
        Ok(Self { builder, timeout, device: device.map(parse_device).transpose()? })
    }
}

fn parse_timeout(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("the timeout must be some seconds, not {seconds}")))
}

pub fn parse_device(text: &str) -> PyResult<Device> {
    match text.split_once(':').map_or((text, None), |(kind, ordinal)| (kind, ordinal.parse().ok())) {
        ("cpu", _) => Ok(Device::Cpu),
        ("cuda", Some(ordinal)) => Ok(Device::Cuda(ordinal)),
        ("npu", Some(ordinal)) => Ok(Device::Ascend(ordinal)),
        _ => Err(PyValueError::new_err(format!("the device must be cpu, cuda:N or npu:N, not {text:?}"))),
    }
}

/// What `coc_ops.Context` wraps, and what the calls without a context keep for each domain.
#[pyclass(frozen, weakref, module = "coc_ops._native")]
pub struct Member {
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    device: Option<Device>,
    /// It is `None` once the rank has left.
    deferred: Mutex<Option<Arc<Deferred>>>,
    store: Option<Arc<StoreRendezvous>>,
    /// The value of `FORKS` in the process that made it.
    forks: usize,
}

impl Member {
    pub fn new(
        domain: coc_ops::Result<Domain>,
        options: &JoinOptions,
        store: Option<Arc<StoreRendezvous>>,
    ) -> PyResult<Self> {
        let domain = domain.map_err(exception)?;
        let (rank, size) = (domain.rank(), domain.size());
        let deferred = Deferred::new(options.builder.clone(), domain).map_err(exception)?;
        Ok(Self {
            rank,
            size,
            device: options.device,
            deferred: Mutex::new(Some(Arc::new(deferred))),
            store,
            forks: forks(),
        })
    }

    fn is_inherited(&self) -> bool {
        self.forks != forks()
    }

    fn end(&self, py: Python<'_>, end: fn(Deferred) -> coc_ops::Result<()>) -> PyResult<()> {
        if self.is_inherited() {
            return Ok(());
        }
        // If a call is still running on another thread, the rank leaves when that call drops its share.
        let last = self.deferred.lock().take().and_then(Arc::into_inner);
        let left = last.map_or(Ok(()), |deferred| wait(py, || end(deferred)));
        py.detach(|| self.store.as_deref().map(StoreRendezvous::close));
        left
    }

    pub fn deferred(&self) -> PyResult<Arc<Deferred>> {
        let deferred = match self.is_inherited() {
            true => Err("belongs to the process that this one was forked from"),
            false => self.deferred.lock().clone().ok_or("has been closed"),
        };
        deferred.map_err(|state| exception(Error::new(ErrorKind::Aborted, format!("the context {state}"))))
    }
}

#[pymethods]
impl Member {
    #[staticmethod]
    fn from_env(name: &str, options: &JoinOptions) -> PyResult<Self> {
        Self::new(Domain::from_env().and_then(|domain| domain.named(name)), options, None)
    }

    #[staticmethod]
    fn on_host(
        name: &str,
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
        process: Option<(usize, usize)>,
        job: &str,
        options: &JoinOptions,
    ) -> PyResult<Self> {
        let domain = Domain::on_host_in_job(name, count("rank", rank)?, count("size", size)?, process, job);
        Self::new(domain, options, None)
    }

    #[staticmethod]
    fn from_store(store: Py<PyAny>, rank: usize, size: usize, options: &JoinOptions) -> PyResult<Self> {
        let store = Arc::new(StoreRendezvous::new(store, options.timeout));
        let shared = store.clone();
        let domain = Domain::from_all_gather(rank, size, move |own| Ok(shared.all_gather(own)?));
        Self::new(domain, options, Some(store))
    }

    /// Connects to the other ranks now, and opens the backend if a device was named.
    fn join(&self, py: Python<'_>) -> PyResult<()> {
        let deferred = self.deferred()?;
        wait(py, || self.device.map_or_else(|| deferred.connect(), |device| deferred.open(device).map(drop)))
    }

    fn on_one_host(&self, py: Python<'_>) -> PyResult<bool> {
        let deferred = self.deferred()?;
        wait(py, || deferred.on_one_host())
    }

    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let (deferred, timeout) = (self.deferred()?, parse_timeout(seconds)?);
        wait(py, || deferred.set_timeout(timeout))
    }

    #[getter]
    fn backend(&self) -> PyResult<Option<&'static str>> {
        Ok(self.deferred()?.backend().map(Backend::name))
    }

    #[getter]
    fn has_failed(&self, py: Python<'_>) -> bool {
        self.deferred().ok().is_none_or(|deferred| py.detach(|| deferred.has_failed()))
    }

    fn flops(&self, op: Option<&str>, reset: bool) -> PyResult<u64> {
        let op: Option<Op> = op.map(str::parse).transpose().map_err(exception)?;
        let flops = self.deferred()?.flops(reset);
        Ok(op.map_or(flops.total(), |op| flops.of(op)))
    }

    /// The workspace, buffers, libraries, tensors and spare bytes of each context.
    fn device_memory(&self) -> PyResult<Vec<[usize; 5]>> {
        let parts = |it: DeviceMemory| [it.workspace, it.buffers, it.libraries, it.tensors, it.spare];
        Ok(self.deferred()?.device_memory().into_iter().map(parts).collect())
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        let deferred = self.deferred()?;
        wait(py, || deferred.barrier()).map_err(|error| mark_counted(py, error))
    }

    fn all_gather_bytes(&self, py: Python<'_>, own: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        let deferred = self.deferred()?;
        wait(py, || deferred.all_gather_bytes(own))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let deferred = self.deferred()?;
        wait(py, || deferred.synchronize())
    }

    fn status(&self, py: Python<'_>) -> PyResult<()> {
        let deferred = self.deferred()?;
        wait(py, || deferred.status())
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        if let Ok(deferred) = self.deferred() {
            py.detach(|| deferred.abort(reason));
        }
    }

    /// Leaves the domain once this rank's queued work has ended, and raises if any was lost unreported.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, Deferred::close)
    }

    /// As `close`, for places where nobody could catch an exception. Lost work then ends the process.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, |_| Ok(()))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Leaving would take the parent out of its domain.
            std::mem::forget(self.deferred.lock().take());
        } else {
            Python::try_attach(|py| self.leave(py).unwrap_or_else(|error| error.write_unraisable(py, None)));
        }
    }
}
