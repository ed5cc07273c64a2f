//! Finding the libraries and a GPU, and agreeing with the other ranks.

use std::env;
use std::sync::Arc;

use coc_core::device::{self, Runtime};
use coc_core::schedule::{BackendCaps, Rates};
use coc_core::{Backend, BackendInfo, Error, Link, Result, Settings};

use crate::api::nccl::refuse_overrides;
use crate::api::{Blas, Driver, Library, Nccl, Nvrtc};
use crate::gpu::{Card, Gpu};
use crate::kernels::Kernels;
use crate::vendor::{Cuda, Toolkit};

/// The first with bf16.
const OLDEST_ARCHITECTURE: u32 = 80;

/// What one rank needs; more than one need NCCL too.
struct Libraries {
    driver: Driver,
    blas: Blas,
    nvrtc: Nvrtc,
}

impl Libraries {
    fn load() -> Result<Self> {
        let driver = Driver::load()?;
        Ok(Self { blas: Blas::load(driver.toolkits())?, nvrtc: Nvrtc::load(driver.toolkits())?, driver })
    }

    fn describe(&self, nccl: Option<&Nccl>) -> Vec<(String, bool)> {
        let entry = |name: &str, version: String, library: &Library| {
            (format!("{name} {version} ({})", library.path.display()), library.is_stand_in())
        };
        let mut entries = vec![
            entry("CUDA driver", self.driver.version(), &self.driver.library),
            entry("cuBLASLt", self.blas.version(), &self.blas.library),
            entry("NVRTC", self.nvrtc.version(), &self.nvrtc.library),
        ];
        entries.extend(nccl.map(|nccl| entry("NCCL", nccl.version(), &nccl.library)));
        entries
    }

    fn pick_card(&self, settings: &Settings) -> Result<Card> {
        let count = Card::count(&self.driver)?;
        // A launcher may show each rank only its own GPU.
        let ordinal = settings.device.unwrap_or(settings.local_rank % count);
        if ordinal >= count {
            return Err(Error::unavailable(format!(
                "there is no cuda:{ordinal}: the driver sees {count} GPUs"
            )));
        }
        let card = Card::query(&self.driver, ordinal)?;
        if card.architecture < OLDEST_ARCHITECTURE {
            let Card { name, architecture, .. } = card;
            return Err(Error::unavailable(format!(
                "{name} is sm_{architecture}; sm_{OLDEST_ARCHITECTURE} is needed"
            )));
        }
        Ok(card)
    }
}

/// The GPUs and libraries of this host.
pub fn info() -> Result<BackendInfo> {
    let (libraries, nccl) = (Libraries::load()?, Nccl::load());
    let mut info = BackendInfo::default();
    for ordinal in 0..Card::count(&libraries.driver)? {
        let card = Card::query(&libraries.driver, ordinal)?;
        info.devices.push(format!("{} (sm_{})", card.name, card.architecture));
    }
    for (description, is_stand_in) in libraries.describe(nccl.as_ref().ok()) {
        info.libraries.push(description);
        info.stand_in |= is_stand_in;
    }
    info.libraries.extend(nccl.err().map(|error| format!("only one rank can run: {error}")));
    Ok(info)
}

/// Whether this rank has the libraries and the GPU that it needs on its own.
pub fn probe(settings: &Settings) -> Result<()> {
    Libraries::load()?.pick_card(settings).map(drop)
}

/// Collective. If a rank lacks something, all get the same `Unavailable` error, and the link stays open.
pub fn open(link: Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn Backend>> {
    let toolkit = prepare(settings, link.size());
    let own = match &toolkit {
        Ok(toolkit) => Report::of(toolkit).to_bytes(),
        Err(error) => [&[FAILED], error.to_string().as_bytes()].concat(),
    };
    let reports = link.all_gather(&own)?;
    let reports = reports.iter().enumerate().map(|(rank, bytes)| Report::from_bytes(rank, bytes));
    let census = Census::take(&reports.collect::<Result<Vec<_>>>()?)?;
    let toolkit = toolkit?;
    let gpu = toolkit.gpu.clone();
    gpu.with_current(|| device::open(gpu.clone(), Cuda::join(toolkit, census, &link)?, link.clone()))
        .inspect_err(|error| link.close(error))
}

fn prepare(settings: &Settings, ranks: usize) -> Result<Toolkit> {
    let (libraries, nccl) = (Libraries::load()?, (ranks > 1).then(Nccl::load).transpose()?);
    if ranks > 1 {
        refuse_overrides()?;
    }
    let card = libraries.pick_card(settings)?;
    tracing::info!(gpu = card.name, libraries = ?libraries.describe(nccl.as_ref()), "opening cuda:{}", card.ordinal);
    let gpu = Arc::new(Gpu::open(libraries.driver, card, settings.adopt_context)?);
    // NCCL's threads call `cudaSetDevice`, and so would get streams and memory of a context that is not theirs.
    if ranks > 1 && !gpu.is_primary {
        return Err(Error::unavailable(format!(
            "the adopted CUDA context on {} is not the primary one, and NCCL works in no other: \
             use cuDevicePrimaryCtxRetain in place of cuCtxCreate",
            gpu.device()
        )));
    }
    let kernels = Arc::new(gpu.with_current(|| Kernels::load(&gpu, &libraries.nvrtc))?);
    Ok(Toolkit { gpu, blas: Arc::new(libraries.blas), kernels, nccl: nccl.map(Arc::new) })
}

const READY: u8 = 0;
const FAILED: u8 = 1;

/// What a rank tells the others of itself.
struct Report {
    census: Census,
    /// Whether NCCL has been told to accept several ranks on one GPU.
    may_share: bool,
    uuid: [u8; 16],
}

impl Report {
    fn of(Toolkit { gpu, blas, .. }: &Toolkit) -> Self {
        let architecture = gpu.card.architecture.try_into().unwrap_or(u8::MAX);
        // Before CUDA 13.2, a Blackwell algorithm can miscompute beside another kernel that uses tensor memory.
        let concurrent_matmuls = architecture < 100 || blas.toolkit_version() >= 13020;
        let may_share =
            ["NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"].iter().any(|name| env::var_os(name).is_some());
        Self { census: Census { architecture, concurrent_matmuls }, may_share, uuid: gpu.card.uuid }
    }

    fn to_bytes(&self) -> Vec<u8> {
        let Census { architecture, concurrent_matmuls } = self.census;
        [&[READY, architecture, concurrent_matmuls.into(), self.may_share.into()], &self.uuid[..]].concat()
    }

    fn from_bytes(rank: usize, bytes: &[u8]) -> Result<Self> {
        if let [READY, architecture, concurrent_matmuls, may_share, ref uuid @ ..] = *bytes
            && let Ok(uuid) = uuid.try_into()
        {
            let census = Census { architecture, concurrent_matmuls: concurrent_matmuls != 0 };
            return Ok(Self { census, may_share: may_share != 0, uuid });
        }
        let why = String::from_utf8_lossy(bytes.strip_prefix(&[FAILED]).unwrap_or(b"it is not opening CUDA"));
        Err(Error::unavailable(format!("rank {rank}: {why}")).with_rank_at_fault(rank))
    }
}

/// What holds for all ranks, and so may decide a plan.
#[derive(Clone, Copy)]
pub(crate) struct Census {
    /// The oldest.
    architecture: u8,
    concurrent_matmuls: bool,
}

impl Census {
    fn take(reports: &[Report]) -> Result<Self> {
        for (rank, report) in reports.iter().enumerate().filter(|(_, report)| !report.may_share) {
            if let Some(other) = reports[..rank].iter().position(|other| other.uuid == report.uuid) {
                return Err(Error::unavailable(format!(
                    "rank {other} and rank {rank} are on one GPU, and NCCL needs a GPU for each rank"
                )));
            }
        }
        Ok(Self {
            architecture: reports.iter().map(|report| report.census.architecture).min().unwrap_or(0),
            concurrent_matmuls: reports.iter().all(|report| report.census.concurrent_matmuls),
        })
    }

    /// The speeds are rough nominal ones for each generation. They only decide whether to chunk.
    pub(crate) fn profile(self, on_one_host: bool) -> BackendCaps {
        let (half_flops_per_second, single_flops_per_second, within_host) = match self.architecture {
            80 => (250e12, 18e12, 230e9),
            90 => (800e12, 50e12, 370e9),
            100..110 => (1500e12, 60e12, 700e9),
            // The cards with no NVLink.
            _ => (150e12, 40e12, 22e9),
        };
        let bytes_per_second = if on_one_host { within_host } else { f64::min(within_host, 45e9) };
        BackendCaps {
            native_world: true,
            native_groups: true,
            always_exact: false,
            side_stream: self.concurrent_matmuls,
            overlap: Some(Rates { half_flops_per_second, single_flops_per_second, bytes_per_second }),
            max_chunk_bytes: None,
        }
    }
}
