//! The choices that are made when a context joins its domain.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use coc_core::limits::{MAX_THREADS, MAX_TIMEOUT};
use coc_core::{Link, Settings, all_gather};
use coc_link::ENVIRONMENT;

use crate::context::Mode;
use crate::domain::{DEFAULT_TIMEOUT, HostPlacement};
use crate::flops::FlopCounter;
use crate::mock::rank::MockRank;
use crate::tuning::{Machine, Tuned};
use crate::{Backend, Context, Domain, Error, Reduction, Result};

/// Makes a [`Context`]. Start with [`Context::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ContextBuilder {
    backend: Backend,
    device: Option<usize>,
    threads: Option<usize>,
    binds_to_numa: bool,
    reduction: Reduction,
    timeout: Duration,
    checked: bool,
    unfused: Option<bool>,
    reserves_on_first_use: bool,
    /// Whether ranks may differ in their weights' layout, as views that a front door takes do.
    pub(crate) any_layout: bool,
    cache_dir: Option<PathBuf>,
    lcoc_domain: Option<u16>,
    adopt_context: bool,
    exit_on_lost_work: bool,
}

/// A rank that has met its peers, and has no backend yet.
pub(crate) struct Connected {
    pub link: Arc<dyn Link>,
    placement: HostPlacement,
    mock: Option<MockRank>,
}

impl Default for ContextBuilder {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            device: None,
            threads: None,
            binds_to_numa: false,
            reduction: Reduction::Fast,
            timeout: DEFAULT_TIMEOUT,
            checked: false,
            unfused: None,
            reserves_on_first_use: false,
            any_layout: false,
            cache_dir: None,
            lcoc_domain: None,
            adopt_context: false,
            exit_on_lost_work: true,
        }
    }
}

impl Context {
    /// The default choices, to change and then [`join`](ContextBuilder::join) with.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }
}

impl ContextBuilder {
    /// The backend; [`Backend::Auto`] by default. All ranks must ask for the same.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// The ordinal of this rank's GPU or NPU. By default it follows the rank's number on its host.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(ordinal), ..self }
    }

    /// The CPU backend's threads for this rank. By default the host's ranks share its cores evenly.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether a rank of the CPU backend binds itself to its share of the host's NUMA nodes. It is off by default.
    ///
    /// [`join`](Self::join) then moves the calling thread, and so all that it starts later, to those nodes' cores,
    /// and has them prefer those nodes' memory. That outlasts the context. Load the weights on such a thread.
    ///
    /// A rank keeps within the cores that it was given. Nothing changes on a host with one node, on a GPU or an
    /// NPU, under a memory policy, or with `COC_NO_BIND=1`. [`Context::numa_binding`] tells what was done.
    pub fn bind_to_numa(self, binds_to_numa: bool) -> Self {
        Self { binds_to_numa, ..self }
    }

    /// How partials are added; [`Reduction::Fast`] by default. All ranks must ask for the same.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// How long a wait for other ranks or for the device may see no progress: 10 minutes by default,
    /// 30 days at most. Time in which this process is stopped does not count.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes each call on a device wait on the host until it has been compared with the other ranks', so
    /// that the call which differs is the one that fails. Without it calls are compared too, and a
    /// difference fails `synchronize` at the latest. It is on if any rank asks for it, and always on the CPU.
    pub fn checked(self, checked: bool) -> Self {
        Self { checked, ..self }
    }

    /// Pins the unfused plan for all calls, so that no timing or cache can change a result's bits from one run to the
    /// next. By default it is on if `COC_UNFUSED` is 1. It is on for all ranks if any asks for it.
    pub fn unfused(self, unfused: bool) -> Self {
        Self { unfused: Some(unfused), ..self }
    }

    /// For front doors that have no set-up call: on a device, a call that no reservation covers makes one. All ranks
    /// must ask for the same.
    #[doc(hidden)]
    pub fn reserve_on_first_use(self, reserves_on_first_use: bool) -> Self {
        Self { reserves_on_first_use, ..self }
    }

    /// Whether the process ends, with the cause and status 1, when work on a device was lost and no call
    /// has returned that error within 10 s or by the process's exit. It is on by default.
    ///
    /// Turn it off only in an engine that asks [`Context::status`] before it uses any output.
    pub fn exit_on_lost_work(self, exit_on_lost_work: bool) -> Self {
        Self { exit_on_lost_work, ..self }
    }

    /// Works in the CUDA or ACL context that is current on the joining thread, if that is one of this
    /// rank's device. By default a rank works in its device's primary context, as PyTorch does.
    ///
    /// # Safety
    ///
    /// That context must outlive the [`Context`], all that are split from it, and their tensors.
    pub unsafe fn adopt_current_context(self) -> Self {
        Self { adopt_context: true, ..self }
    }

    /// The id of the Ascend backend's lcoc group, which also picks its loopback port. By default rank 0
    /// finds a free one. All ranks must give the same, and other backends ignore it.
    pub fn lcoc_domain(self, id: u16) -> Self {
        Self { lcoc_domain: Some(id), ..self }
    }

    /// The folder of the tuning cache. By default it is `COC_CACHE_DIR`, or else `coc-ops` in the user's
    /// cache folder. Rank 0's cache is read when the ranks join, and serves them all.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// Meets the other ranks and opens the backend. It returns once all have joined.
    pub fn join(self, domain: Domain) -> Result<Context> {
        let rank = domain.rank();
        let joined = self.check().and_then(|()| self.open(&self.connect(domain)?, &Arc::default()));
        joined.map_err(|error| error.context(format_args!("rank {rank} could not join")))
    }

    /// A context for the work that `rank` does alone, with its share of the host's cores.
    pub(crate) fn join_alone(&self, rank: usize, size: usize, flops: &Arc<FlopCounter>) -> Result<Context> {
        let connected = self.connect(Domain::threads(1)?.remove(0))?;
        let placement = connected.placement.with_display_rank(rank, size);
        Ok(self.open(&Connected { placement, ..connected }, flops)?.with_display_rank(rank))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.timeout.is_zero() || self.timeout > MAX_TIMEOUT {
            return Err(Error::invalid(format!(
                "the timeout must be above 0 and at most 30 days, not {:?}",
                self.timeout
            )));
        }
        if let Some(threads) = self.threads.filter(|threads| !(1..=MAX_THREADS).contains(threads)) {
            return Err(Error::invalid(format!("a rank can have 1 to {MAX_THREADS} threads, not {threads}")));
        }
        self.wants_unfused().map(drop)
    }

    fn wants_unfused(&self) -> Result<bool> {
        self.unfused.map_or_else(|| ENVIRONMENT.switch("COC_UNFUSED"), Ok)
    }

    pub(crate) fn connect(&self, mut domain: Domain) -> Result<Connected> {
        let mock = domain.mock.take();
        let (link, placement) = domain.connect(self.timeout)?;
        Ok(Connected { link, placement, mock })
    }

    pub(crate) fn open(
        &self,
        Connected { link, placement, mock }: &Connected,
        flops: &Arc<FlopCounter>,
    ) -> Result<Context> {
        let mut settings = Settings {
            device: self.device,
            local_rank: placement.local_rank,
            threads: self.threads.unwrap_or(placement.cores().min(MAX_THREADS)),
            reduction: self.reduction,
            lcoc_domain: self.lcoc_domain,
            adopt_context: self.adopt_context,
            needs_all_ops: self.backend == Backend::Auto,
        };
        let joined = self.compare_choices(&**link).and_then(|[checked, unfused]| {
            let (mut numa_binding, cores) =
                (None, std::thread::available_parallelism().map_or(1, usize::from));
            let opened = self.backend.open(link, &mut settings, |settings| {
                if self.binds_to_numa
                    && let Some(binding) = placement.bind(self.threads)?
                {
                    settings.threads = binding.threads.unwrap_or(settings.threads);
                    numa_binding = Some(binding.description);
                }
                Ok(())
            })?;
            let machine = Machine {
                backend: opened.kind,
                device: opened.backend.device(),
                threads: settings.threads,
                cores,
            };
            let mode = Mode {
                tuned: Tuned::load(&**link, machine, self.cache_dir.clone(), self.any_layout)?,
                kind: opened.kind,
                threads: settings.threads,
                reduction: self.reduction,
                checked,
                unfused,
                reserves_on_first_use: self.reserves_on_first_use,
                exit_on_lost_work: self.exit_on_lost_work,
                passed_over: opened.passed_over,
                numa_binding,
            };
            Ok(Context::new(link.clone(), opened.backend, mode, mock.clone(), flops.clone()))
        });
        joined.inspect_err(|error| link.close(error))
    }

    /// Checks the choices that all ranks must share, and returns whether any wants calls checked, and unfused.
    fn compare_choices(&self, link: &dyn Link) -> Result<[bool; 2]> {
        let own = format!("backend {} with {} reduction", self.backend, self.reduction);
        let (choices, wishes): (Vec<_>, Vec<_>) =
            all_gather(link, &(own, [self.checked, self.wants_unfused()?]))?.into_iter().unzip();
        match choices.iter().position(|choice| *choice != choices[0]) {
            Some(rank) => Err(Error::setup(format!(
                "rank 0 asks for {}, but rank {rank} for {}",
                choices[0], choices[rank]
            ))),
            None => Ok([0, 1].map(|index| wishes.iter().any(|wishes| wishes[index]))),
        }
    }
}
