//! A context whose backend follows the tensors of its first call, for front doors with no set-up call.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use crate::builder::Connected;
use crate::flops::FlopCounter;
use crate::{
    Backend, Context, ContextBuilder, Device, DeviceMemory, Domain, Error, ErrorKind, Flops, Op, Result,
};

/// Connects to its peers when asked to or at its first collective call, and opens its backend at the first
/// one that has tensors.
pub struct Deferred {
    rank: usize,
    size: usize,
    builder: ContextBuilder,
    /// Its lock lets one thread at a time connect, open the backend, or make a call without one.
    domain: Mutex<Option<Domain>>,
    opened: OnceLock<Result<Context>>,
    /// A context of one rank, for a `pure_matmul` that comes first. The peers need not make that call, so it
    /// cannot wait for them to open the domain's backend.
    local: Mutex<Option<Context>>,
    keeps_local: AtomicBool,
    connected: OnceLock<Result<Connected>>,
    aborted: OnceLock<Error>,
    /// Both contexts count in it.
    flops: Arc<FlopCounter>,
}

impl Deferred {
    /// Contacts nobody yet. The builder's backend and device are not used. The ranks' weights may
    /// differ in layout, since one rank's may be a transposed view.
    pub fn new(mut builder: ContextBuilder, domain: Domain) -> Result<Self> {
        builder.check()?;
        builder.any_layout = true;
        let (rank, size, domain) = (domain.rank(), domain.size(), Mutex::new(Some(domain)));
        let (opened, local, keeps_local, connected, aborted, flops) = Default::default();
        Ok(Self { rank, size, builder, domain, opened, local, keeps_local, connected, aborted, flops })
    }

    /// Collective: connects to the peers, so that their death is noticed from now on.
    pub fn connect(&self) -> Result<()> {
        self.with_connection(|_| Ok(()))
    }

    /// The context on which to call `op` with tensors on `device`. Once there is one, it is left to
    /// refuse tensors on another device.
    pub fn context(&self, op: Op, device: Device) -> Result<Cow<'_, Context>> {
        let opened = self.opened.get();
        let local = if op == Op::PureMatmul { self.local.lock().clone() } else { None };
        if let Some(local) = local.filter(|local| opened.is_none() || local.device() == device) {
            let note = |error: &Error| self.contexts().for_each(|context| context.note_returned(error));
            return self.check_open().inspect_err(note).map(|()| Cow::Owned(local));
        }
        match opened {
            Some(opened) => opened.as_ref().map(Cow::Borrowed).map_err(Error::clone),
            None if op == Op::PureMatmul => {
                self.check_open()?;
                let local = self.builder_for(device).0.join_alone(self.rank, self.size, &self.flops)?;
                Ok(Cow::Owned(self.local.lock().get_or_insert(local).clone()))
            }
            None => self.open(device).map(Cow::Borrowed),
        }
    }

    /// Collective: opens the backend for `device`, unless one is open.
    pub fn open(&self, device: Device) -> Result<&Context> {
        let (builder, backend) = self.builder_for(device);
        let opened = self.with_connection(|connected| {
            Ok(self.opened.get_or_init(|| {
                let agreed = compare(connected, Ok(format!("has tensors for the {backend} backend")));
                self.joining(agreed.and_then(|()| builder.open(connected, &self.flops)))
            }))
        })?;
        let context = opened.as_ref().map_err(Error::clone)?;
        // A local context whose work has failed stays, so that a later call reports the failure.
        let local = self.local.lock().clone().filter(|local| local.device() == context.device());
        if !self.keeps_local.load(Ordering::Relaxed) && local.as_ref().is_some_and(Context::is_disposable) {
            self.local.lock().take();
        }
        Ok(context)
    }

    /// As `context`, for a question about `op`. It is not collective, so it cannot open the domain's backend.
    pub fn context_at_hand(&self, op: Op, device: Device) -> Result<Cow<'_, Context>> {
        coc_core::require!(
            op.is_local() || self.opened.get().is_some(),
            "the context has no backend yet: pass a device when you join, or first reserve or make a call"
        )?;
        self.context(op, device)
    }

    /// Keeps `pure_matmul` on its present context, which holds a reservation or a tuned plan.
    /// Otherwise the domain's context takes over when it opens on the same device.
    pub fn keep_local_context(&self) {
        self.keeps_local.store(true, Ordering::Relaxed);
    }

    /// Whether all ranks share this host. It connects first, which is collective.
    pub fn on_one_host(&self) -> Result<bool> {
        self.with_connection(|connected| Ok(connected.link.on_one_host()))
    }

    /// Changes the timeout of this rank's later waits. It connects first, which is collective.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.builder.clone().timeout(timeout).check()?;
        self.with_connection(|connected| connected.link.set_timeout(timeout))
    }

    /// The backend, once a call has chosen it.
    pub fn backend(&self) -> Option<Backend> {
        self.contexts().next().map(|context| context.backend())
    }

    /// Its device.
    pub fn device(&self) -> Option<Device> {
        self.contexts().next().map(|context| context.device())
    }

    /// As [`Context::flops`], or with `reset` as [`Context::reset_flops`].
    pub fn flops(&self, reset: bool) -> Flops {
        if reset { self.flops.take() } else { self.flops.read() }
    }

    /// As [`Context::device_memory`], for each context that a call has opened.
    pub fn device_memory(&self) -> Vec<DeviceMemory> {
        self.contexts().map(|context| context.device_memory()).collect()
    }

    /// As [`Context::barrier`].
    pub fn barrier(&self) -> Result<()> {
        let local = self.local.lock().clone();
        local.map_or(Ok(()), |local| local.synchronize())?;
        self.context_or_compare(Ok("is in a barrier".into()))?.map_or(Ok(()), Context::barrier)
    }

    /// As [`Context::all_gather_bytes`]. It opens no backend, so the tensors may still move to another device.
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        match self.context_or_compare(Ok("is gathering bytes".into()))? {
            Some(context) => context.all_gather_bytes(bytes),
            None => self.with_connection(|connected| connected.link.all_gather(bytes)),
        }
    }

    /// As [`Context::refuse`].
    pub fn refuse(&self, op: Op, reason: Error) -> Error {
        let context = if op == Op::PureMatmul {
            self.opened.get().and_then(|opened| opened.as_ref().ok())
        } else {
            let refusal =
                Error::new(ErrorKind::PeerFailed, format!("rank {} refused its {op}: {reason}", self.rank));
            // If the comparison fails, this rank's own fault is still the error to return.
            self.context_or_compare(Err(refusal.with_rank_at_fault(self.rank))).unwrap_or(None)
        };
        match context {
            Some(context) => context.refuse(op, reason),
            None => reason.context(format_args!("{op} on rank {}", self.rank)),
        }
    }

    /// As [`Context::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.contexts().try_for_each(|context| context.synchronize())?;
        self.check_open()
    }

    /// Leaves the domain once the queued work has ended. Fails if work was lost, and no call has said so.
    pub fn close(self) -> Result<()> {
        self.contexts().map(|context| context.finish()).fold(Ok(()), Result::and)
    }

    /// As [`Context::status`].
    pub fn status(&self) -> Result<()> {
        self.contexts().try_for_each(|context| context.status())?;
        if let Some(Ok(connected)) = self.connected.get() {
            connected.link.failure();
        }
        self.check_open()
    }

    /// Whether the domain is known to be closed. Unlike `status`, it does not count as reporting the cause.
    pub fn has_failed(&self) -> bool {
        self.check_open().is_err() || matches!(self.opened.get(), Some(Err(_)))
    }

    /// As [`Context::abort`].
    pub fn abort(&self, reason: &str) {
        self.contexts().for_each(|context| context.abort(reason));
        let cause = Error::new(ErrorKind::Aborted, format!("aborted: {reason}"));
        let _ = self.aborted.set(cause.with_rank_at_fault(self.rank));
        let _ = self.check_open();
    }

    fn contexts(&self) -> impl Iterator<Item = Context> {
        let local = self.local.lock().clone();
        self.opened.get().into_iter().flatten().cloned().chain(local)
    }

    /// Fails if the domain is closed. It also tells the peers of an abort that came before the connection.
    fn check_open(&self) -> Result<()> {
        let failure = match self.connected.get() {
            Some(Ok(connected)) => {
                self.aborted.get().inspect(|cause| connected.link.close(cause));
                connected.link.known_failure()
            }
            Some(Err(error)) => Some(error.clone()),
            None => self.aborted.get().cloned(),
        };
        failure.map_or(Ok(()), |cause| Err(cause.context("the domain is closed")))
    }

    fn builder_for(&self, device: Device) -> (ContextBuilder, Backend) {
        let builder = self.builder.clone();
        let (builder, backend) = match device {
            Device::Cuda(ordinal) => (builder.device(ordinal), Backend::Cuda),
            Device::Ascend(ordinal) => (builder.device(ordinal), Backend::Ascend),
            _ => (builder, Backend::Cpu),
        };
        (builder.backend(backend), backend)
    }

    fn joining<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.context(format_args!("rank {} could not join", self.rank)))
    }

    /// Runs `body` on one thread at a time, once the ranks have connected.
    fn with_connection<T>(&self, body: impl FnOnce(&Connected) -> Result<T>) -> Result<T> {
        let mut domain = self.domain.lock();
        let connected = self.connected.get_or_init(|| {
            let domain = domain.take().ok_or_else(|| Error::panicked(self.rank));
            self.joining(domain.and_then(|domain| self.builder.connect(domain)))
        });
        let connected = connected.as_ref().map_err(Error::clone)?;
        self.check_open()?;
        body(connected)
    }

    /// The domain's context, to make `call` on. Without one, it compares `call` with the peers' calls.
    fn context_or_compare(&self, call: Result<String>) -> Result<Option<&Context>> {
        if let Some(Ok(context)) = self.opened.get() {
            return Ok(Some(context));
        }
        self.with_connection(|connected| match self.opened.get() {
            Some(opened) => opened.as_ref().map(Some).map_err(Error::clone),
            None => compare(connected, call).map(|()| None),
        })
    }
}

/// Collective: compares the calls of ranks with no backend yet. Each gives a description, or its refusal.
/// It closes the domain unless all describe the same call or all refuse.
fn compare(Connected { link, .. }: &Connected, own: Result<String>) -> Result<()> {
    let all = coc_core::all_gather(&**link, &own)?;
    if all.iter().all(Result::is_err) {
        return Ok(());
    }
    let all: Vec<_> = all.into_iter().collect::<Result<_>>().inspect_err(|refusal| link.close(refusal))?;
    let Some(rank) = all.iter().position(|call| *call != all[0]) else { return Ok(()) };
    let cause = Error::new(ErrorKind::Mismatch, format!("rank 0 {}, but rank {rank} {}", all[0], all[rank]));
    link.close(&cause);
    Err(cause)
}
