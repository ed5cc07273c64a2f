//! The domains and streams that checks need beside the one that the suite was given.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ScopedJoinHandle};

use coc_ops::{Backend, Context, ContextBuilder, DType, Device, Domain, Error, Result, Stream};

/// One rank's part in the suite. Fields drop in order, so the stream outlives the domain that used it.
pub struct Suite {
    pub(super) ctx: Context,
    default_mode: OnceLock<Context>,
    engine_stream: OnceLock<ForeignStream>,
    builder: ContextBuilder,
    joins: AtomicUsize,
}

/// Stands for an engine's own stream. It is borrowed from a context of one rank, so no vendor code is needed.
pub(super) struct ForeignStream {
    pub stream: Stream,
    pub owner: Context,
}

/// A thread's result. Its panic goes on in this thread.
pub(super) fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn get_or_make<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

impl Suite {
    /// `ctx` must compare calls before they run: on a device, it is in checked mode.
    ///
    /// On a device, some checks also join the launcher's ranks anew, with `builder` in the default mode.
    pub fn new(ctx: Context, builder: ContextBuilder) -> Self {
        let builder = builder.backend(ctx.backend()).reduction(ctx.reduction()).checked(false);
        let builder = if let Device::Cuda(ordinal) | Device::Ascend(ordinal) = ctx.device() {
            builder.device(ordinal)
        } else {
            builder
        };
        Self { ctx, default_mode: OnceLock::new(), engine_stream: OnceLock::new(), builder, joins: 0.into() }
    }

    /// Collective: a new domain of the same ranks, in the default mode.
    pub(super) fn join(&self) -> Result<Context> {
        if self.ctx.backend() == Backend::Cpu {
            return self.ctx.split(0, 0);
        }
        // A split would share this context's stream, so aborting it could drop this context's work too.
        let name = format!("check {} {}", self.ctx.reduction(), self.joins.fetch_add(1, Ordering::Relaxed));
        self.builder.clone().join(Domain::from_env()?.named(&name)?)
    }

    /// Collective: the domain that all checks of the default mode share. A thread joins it and then exits,
    /// as an engine's loader does.
    pub(super) fn default_mode(&self) -> Result<&Context> {
        get_or_make(&self.default_mode, || thread::scope(|scope| joined(scope.spawn(|| self.join()))))
    }

    /// A stream that lasts as long as the suite.
    pub(super) fn engine_stream(&self) -> Result<&ForeignStream> {
        get_or_make(&self.engine_stream, || self.new_stream())
    }

    pub(super) fn new_stream(&self) -> Result<ForeignStream> {
        let owner = self.builder.clone().join(Domain::threads(1)?.remove(0))?;
        let (row, mut stream) = (owner.zeros(DType::F32, &[1, 1])?, None);
        owner.all_gather_with(&row, 1, |_, _, queue| {
            stream = queue.stream();
            Ok(())
        })?;
        owner.synchronize()?;
        let stream = stream.ok_or_else(|| Error::backend("the backend has no streams"))?;
        Ok(ForeignStream { stream, owner })
    }
}
