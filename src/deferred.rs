//! A rank whose backend follows the tensors of its first call, for front doors with no set-up call.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::builder::Connected;
use crate::{Backend, Context, ContextBuilder, Device, Domain, Error, ErrorKind, Op, Result};

/// Meets its peers when asked to or at its first collective call, and opens its backend at the first
/// one that has tensors. Until then the ranks tell each other how each call went, so that none pairs
/// with a later one.
pub struct Deferred {
    rank: usize,
    size: usize,
    builder: ContextBuilder,
    /// Its lock is the right to go from one stage to the next.
    domain: Mutex<Option<Domain>>,
    shared: OnceLock<Result<Context>>,
    /// For a `pure_matmul` that comes first: the peers need not make it, so it cannot wait for them.
    alone: OnceLock<Context>,
    met: OnceLock<Result<Connected>>,
    aborted: OnceLock<Error>,
}

/// What a rank does with a call while it has no backend.
enum Turn<'a> {
    Open(Backend),
    Barrier,
    Refuse(Op, &'a Error),
}

const REFUSED: &str = "refused its";

impl Deferred {
    /// Contacts nobody yet. The builder's backend and device are not used. The ranks' weights may
    /// differ in layout, since one rank's may be a transposed view.
    pub fn new(mut builder: ContextBuilder, domain: Domain) -> Result<Self> {
        builder.check()?;
        builder.any_layout = true;
        let (rank, size, domain) = (domain.rank(), domain.size(), Mutex::new(Some(domain)));
        let (shared, alone, met, aborted) = Default::default();
        Ok(Self { rank, size, builder, domain, shared, alone, met, aborted })
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Collective: meets the peers, so that their death is noticed from now on.
    pub fn meet(&self) -> Result<()> {
        self.in_turn(|_| Ok(()))
    }

    /// The context on which to call `op` with tensors on `device`. Once there is one, it is left to
    /// refuse tensors on another device.
    pub fn context(&self, op: Op, device: Device) -> Result<&Context> {
        match (op, self.alone.get(), self.shared.get()) {
            (Op::PureMatmul, Some(alone), shared) if shared.is_none() || alone.device() == device => {
                let note = |error: &Error| self.contexts().for_each(|context| context.note_returned(error));
                self.check_open().inspect_err(note).map(|()| alone)
            }
            (_, _, Some(shared)) => shared.as_ref().map_err(Error::clone),
            (Op::PureMatmul, ..) => {
                self.check_open()?;
                let alone = self.on(device).0.join_alone(self.rank, self.size)?;
                Ok(self.alone.get_or_init(|| alone))
            }
            _ => self.open(device),
        }
    }

    /// Collective: opens the backend for `device`, unless one is open.
    pub fn open(&self, device: Device) -> Result<&Context> {
        let (builder, backend) = self.on(device);
        let open = |met: &Connected| {
            self.take_turn(met, &Turn::Open(backend))?;
            builder.open(met)
        };
        let opened = self.in_turn(|met| Ok(self.shared.get_or_init(|| self.joining(open(met)))))?;
        opened.as_ref().map_err(Error::clone)
    }

    /// The contexts that calls have run on.
    pub fn contexts(&self) -> impl Iterator<Item = &Context> {
        self.shared.get().into_iter().flatten().chain(self.alone.get())
    }

    /// As [`Context::barrier`].
    pub fn barrier(&self) -> Result<()> {
        self.alone.get().map_or(Ok(()), Context::synchronize)?;
        self.unless_open(&Turn::Barrier)?.map_or(Ok(()), Context::barrier)
    }

    /// As [`Context::refuse`].
    pub fn refuse(&self, op: Op, reason: Error) -> Error {
        let context = match op {
            Op::PureMatmul => Ok(self.shared.get().and_then(|shared| shared.as_ref().ok())),
            _ => self.unless_open(&Turn::Refuse(op, &reason)),
        };
        match context {
            Ok(Some(context)) => context.refuse(op, reason),
            // Whatever became of the peers, this rank's own fault is the one to tell it.
            Ok(None) | Err(_) => reason.context(format_args!("{op} on rank {}", self.rank)),
        }
    }

    /// As [`Context::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.contexts().try_for_each(Context::synchronize)?;
        self.check_open()
    }

    /// Leaves the domain once the queued work has ended. Fails if work was lost, and no call has said so.
    pub fn close(self) -> Result<()> {
        self.contexts().map(Context::finish).fold(Ok(()), Result::and)
    }

    /// As [`Context::status`].
    pub fn status(&self) -> Result<()> {
        self.contexts().try_for_each(Context::status)?;
        if let Some(Ok(met)) = self.met.get() {
            met.link.failure();
        }
        self.check_open()
    }

    /// Whether the domain is known to be closed. Unlike `status`, it does not count as reporting the cause.
    pub fn has_failed(&self) -> bool {
        self.check_open().is_err() || matches!(self.shared.get(), Some(Err(_)))
    }

    /// As [`Context::abort`].
    pub fn abort(&self, reason: &str) {
        self.contexts().for_each(|context| context.abort(reason));
        let cause =
            Error::new(ErrorKind::Aborted, format!("aborted: {reason}")).with_rank_at_fault(self.rank);
        let _ = self.aborted.set(cause);
        let _ = self.check_open();
    }

    /// It also passes on an abort that came while the ranks were meeting.
    fn check_open(&self) -> Result<()> {
        let failure = match self.met.get() {
            Some(Ok(met)) => {
                self.aborted.get().inspect(|cause| met.link.close(cause));
                met.link.known_failure()
            }
            Some(Err(error)) => Some(error.clone()),
            None => self.aborted.get().cloned(),
        };
        failure.map_or(Ok(()), |cause| Err(cause.context("the domain is closed")))
    }

    fn on(&self, device: Device) -> (ContextBuilder, Backend) {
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

    /// Runs `body` on one thread at a time, once the ranks have met.
    fn in_turn<T>(&self, body: impl FnOnce(&Connected) -> Result<T>) -> Result<T> {
        let mut domain = self.domain.lock().unwrap_or_else(PoisonError::into_inner);
        let met = self.met.get_or_init(|| {
            let domain = domain.take().ok_or_else(|| Error::panicked(self.rank));
            self.joining(domain.and_then(|domain| self.builder.meet(domain)))
        });
        let met = met.as_ref().map_err(Error::clone)?;
        self.check_open().and_then(|()| body(met))
    }

    /// Takes `turn`, unless there is a context to take it on.
    fn unless_open(&self, turn: &Turn) -> Result<Option<&Context>> {
        if let Some(Ok(context)) = self.shared.get() {
            return Ok(Some(context));
        }
        self.in_turn(|met| match self.shared.get() {
            Some(shared) => shared.as_ref().map(Some).map_err(Error::clone),
            None => self.take_turn(met, turn).map(|()| None),
        })
    }

    /// Succeeds if all ranks do the same, and otherwise closes the domain.
    fn take_turn(&self, Connected { link, .. }: &Connected, turn: &Turn) -> Result<()> {
        let own = match turn {
            Turn::Open(backend) => format!("has tensors for the {backend} backend"),
            Turn::Barrier => "is in a barrier".to_owned(),
            Turn::Refuse(op, reason) => format!("{REFUSED} {op}: {reason}"),
        };
        let all = link.all_gather(own.as_bytes())?;
        let all: Vec<_> = all.iter().map(|turn| String::from_utf8_lossy(turn)).collect();
        let refuser = all.iter().position(|turn| turn.starts_with(REFUSED));
        let cause = match (refuser, all.iter().position(|turn| *turn != all[0])) {
            (None, None) => return Ok(()),
            _ if all.iter().all(|turn| turn.starts_with(REFUSED)) => return Ok(()),
            (Some(rank), _) => Error::new(ErrorKind::PeerFailed, format!("rank {rank} {}", all[rank]))
                .with_rank_at_fault(rank),
            (None, Some(rank)) => {
                Error::new(ErrorKind::Mismatch, format!("rank 0 {}, but rank {rank} {}", all[0], all[rank]))
            }
        };
        link.close(&cause);
        Err(cause)
    }
}
