//! Finding the libraries and a GPU, and agreeing with the other ranks.

use std::sync::Arc;

use coc_core::device::{self, Runtime};
use coc_core::{Backend, BackendInfo, Error, Link, Result, Settings, all_gather};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::nccl::refuse_overrides;
use crate::api::{Blas, Driver, Library, Nccl, Nvrtc};
use crate::capabilities::{CommonCapabilities, PeerInfo};
use crate::gpu::{DeviceProps, Gpu};
use crate::kernels::KernelModule;
use crate::kernels::quantised::QuantKernels;
use crate::peer::Peers;
use crate::vendor::{Cuda, CudaHandles};

/// The first architecture with bf16.
const OLDEST_ARCHITECTURE: u32 = 80;

/// The libraries that one rank needs. Several ranks need NCCL too.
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

    fn pick_gpu(&self, settings: &Settings) -> Result<DeviceProps> {
        let count = DeviceProps::count(&self.driver)?;
        // A launcher may show each rank only its own GPU.
        let ordinal = settings.device.unwrap_or(settings.local_rank % count);
        if ordinal >= count {
            return Err(Error::unavailable(format!(
                "there is no cuda:{ordinal}: the driver sees {count} GPUs"
            )));
        }
        let props = DeviceProps::query(&self.driver, ordinal)?;
        if props.architecture < OLDEST_ARCHITECTURE {
            let DeviceProps { name, architecture, .. } = props;
            return Err(Error::unavailable(format!(
                "{name} is sm_{architecture}; sm_{OLDEST_ARCHITECTURE} is needed"
            )));
        }
        Ok(props)
    }
}

/// The GPUs and libraries of this host.
pub fn info() -> Result<BackendInfo> {
    let (libraries, nccl) = (Libraries::load()?, Nccl::load());
    let mut info = BackendInfo::default();
    for ordinal in 0..DeviceProps::count(&libraries.driver)? {
        let props = DeviceProps::query(&libraries.driver, ordinal)?;
        info.devices.push(format!("{} (sm_{})", props.name, props.architecture));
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
    Libraries::load()?.pick_gpu(settings).map(drop)
}

/// Collective. If a rank lacks something, all get the same `Unavailable` error, and the link stays open.
pub fn open(link: Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn Backend>> {
    let found = Libraries::load().and_then(|libraries| Ok((libraries.pick_gpu(settings)?, libraries)));
    let peers =
        share(&*link, found.as_ref().map(|(props, libraries)| PeerInfo::new(props, &libraries.blas)))?;
    let ((props, libraries), common) = (found?, CommonCapabilities::of(&peers));
    if let Some((one, other)) = common.refused_by_nccl {
        let refusal =
            format!("rank {one} and rank {other} are on one GPU, and NCCL needs a GPU for each rank");
        if settings.needs_all_ops {
            return Err(Error::unavailable(format!(
                "{refusal}; ask for this backend by name to get only its all-reduces"
            )));
        }
        Peers::check_possible(&*link).map_err(|why| Error::unavailable(format!("{refusal}; also, {why}")))?;
    }
    let handles = prepare(libraries, props, settings, link.size(), common.refused_by_nccl.is_none());
    share(&*link, handles.as_ref().map(drop))?;
    let handles = handles?;
    let gpu = handles.gpu.clone();
    gpu.with_current(|| device::open(gpu.clone(), Cuda::join(handles, common, &link)?, link.clone()))
        .inspect_err(|error| link.close(error))
}

/// Collective: every rank's value, or the first rank's error as `Unavailable`.
fn share<T: Serialize + DeserializeOwned>(link: &dyn Link, own: Result<T, &Error>) -> Result<Vec<T>> {
    let rank = link.rank();
    let name_rank = |error| Error::unavailable(format!("rank {rank}: {error}")).with_rank_at_fault(rank);
    all_gather(link, &own.map_err(name_rank))?.into_iter().collect()
}

fn prepare(
    libraries: Libraries,
    props: DeviceProps,
    settings: &Settings,
    ranks: usize,
    suits_nccl: bool,
) -> Result<CudaHandles> {
    let nccl = (ranks > 1 && suits_nccl).then(Nccl::load).transpose()?;
    if nccl.is_some() {
        refuse_overrides()?;
    }
    tracing::info!(gpu = props.name, libraries = ?libraries.describe(nccl.as_ref()), "opening cuda:{}", props.ordinal);
    let gpu = Arc::new(Gpu::open(libraries.driver, props, settings.adopt_context)?);
    // NCCL's threads call `cudaSetDevice`, and so would get streams and memory of a context that is not theirs.
    if ranks > 1 && !gpu.is_primary {
        return Err(Error::unavailable(format!(
            "the adopted CUDA context on {} is not the primary one, and NCCL works in no other: \
             use cuDevicePrimaryCtxRetain in place of cuCtxCreate",
            gpu.device()
        )));
    }
    let kernels = Arc::new(gpu.with_current(|| KernelModule::load(&gpu, &libraries.nvrtc))?);
    let quant_kernels = Arc::new(QuantKernels::new(&gpu, libraries.nvrtc));
    Ok(CudaHandles { gpu, blas: Arc::new(libraries.blas), kernels, quant_kernels, nccl: nccl.map(Arc::new) })
}
