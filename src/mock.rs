//! Domains for your own integration tests: all ranks in one process, with a record of their calls,
//! and faults on demand. The calls compute real results.
//!
//! ```
//! use coc_ops::mock::{Fault, MockDomains};
//! use coc_ops::{DType, ErrorKind, Op};
//!
//! // Rank 2 vanishes at its second call.
//! let mock = MockDomains::new(3).inject(2, 1, Fault::Drop);
//! let results = mock.run(|ctx| {
//!     let mut hidden = ctx.zeros(DType::BF16, &[4, 8])?;
//!     ctx.all_reduce_in_place(&mut hidden)?;
//!     ctx.barrier()
//! })?;
//!
//! let error = results[0].as_ref().unwrap_err();
//! assert_eq!((error.kind(), error.rank_at_fault()), (ErrorKind::PeerFailed, Some(2)));
//! let ops: Vec<Op> = mock.calls(0).iter().map(|call| call.op).collect();
//! assert_eq!(ops, [Op::AllReduce, Op::Barrier]);
//! # Ok::<(), coc_ops::Error>(())
//! ```

pub(crate) mod rank;

use std::sync::Arc;
use std::thread;

use crate::{Backend, Context, ContextBuilder, Domain, Error, Result};
pub use rank::{Fault, RecordedCall};
use rank::{MockRank, Record};

/// A set of mocked ranks. Their record outlives their contexts, and any failure.
#[derive(Clone, Debug)]
pub struct MockDomains {
    size: usize,
    builder: ContextBuilder,
    faults: Vec<(usize, usize, Fault)>,
    calls: Record,
}

// The record's lock does not poison, but each entry is whole at all times, and it is meant to outlive failures.
impl std::panic::UnwindSafe for MockDomains {}
impl std::panic::RefUnwindSafe for MockDomains {}

impl MockDomains {
    /// `size` ranks that [`run`](Self::run) on the CPU backend, with one thread each.
    pub fn new(size: usize) -> Self {
        let builder = Context::builder().backend(Backend::Cpu).threads(1);
        Self { size, builder, faults: Vec::new(), calls: Arc::default() }
    }

    /// Changes how [`run`](Self::run) joins: another backend, say, or a shorter timeout.
    #[must_use]
    pub fn configure(self, change: impl FnOnce(ContextBuilder) -> ContextBuilder) -> Self {
        Self { builder: change(self.builder), ..self }
    }

    /// Makes `fault` befall `rank` at the call with index `call` in its record, counted from 0.
    #[must_use]
    pub fn inject(mut self, rank: usize, call: usize, fault: Fault) -> Self {
        self.faults.push((rank, call, fault));
        self
    }

    /// New domains, by rank, to join on threads of your own. The record starts afresh.
    pub fn domains(&self) -> Result<Vec<Domain>> {
        if let Some((rank, ..)) = self.faults.iter().find(|(rank, ..)| *rank >= self.size) {
            return Err(Error::invalid(format!(
                "a fault is set for rank {rank}, but there are {} ranks",
                self.size
            )));
        }
        let mut domains = Domain::threads(self.size)?;
        self.calls.lock().clear();
        for (rank, domain) in domains.iter_mut().enumerate() {
            domain.mock = Some(MockRank::new(rank, &self.faults, self.calls.clone()));
        }
        Ok(domains)
    }

    /// Runs `rank_main` for each rank, on a thread and with a context of its own, and returns the
    /// results by rank. A panic is passed on, once all ranks have ended.
    pub fn run<T: Send>(&self, rank_main: impl Fn(Context) -> T + Sync) -> Result<Vec<T>> {
        let domains = self.domains()?;
        let ended: Vec<_> = thread::scope(|scope| {
            let start = |domain: Domain| {
                let thread = thread::Builder::new().name(format!("rank {}", domain.rank()));
                thread.spawn_scoped(scope, || self.builder.clone().join(domain).map(&rank_main))
            };
            let threads: Vec<_> = domains.into_iter().map(start).collect();
            let no_thread =
                |error| Ok(Err(Error::setup(format!("a rank's thread could not be started: {error}"))));
            threads.into_iter().map(|thread| thread.map_or_else(no_thread, |thread| thread.join())).collect()
        });
        let results: Vec<_> = ended
            .into_iter()
            .map(|ended| ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect();
        results.into_iter().collect()
    }

    /// The calls that `rank` has made, in order, on its context and on those split from it.
    pub fn calls(&self, rank: usize) -> Vec<RecordedCall> {
        self.calls.lock().iter().filter(|(by, _)| *by == rank).map(|(_, call)| call.clone()).collect()
    }
}
