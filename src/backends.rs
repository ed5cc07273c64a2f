//! The backends that are built in, and how the ranks agree on one.

use std::sync::Arc;

use coc_core::{Link, Settings};

use crate::{BackendInfo, Error, ErrorKind, Result};

coc_core::named_enum! {
    /// What a context computes on.
    #[derive(Default)]
    pub enum Backend ("backend") {
        /// The first of Ascend, CUDA and the CPU that works on all ranks.
        #[default]
        Auto = "auto",
        /// The host's processors. It is always built in.
        Cpu = "cpu",
        /// NVIDIA GPUs, with the feature `cuda`.
        Cuda = "cuda",
        /// Huawei Ascend NPUs, with the feature `ascend`.
        Ascend = "ascend",
    }
}

/// The entry points of a backend's crate.
struct Driver {
    info: fn() -> Result<BackendInfo>,
    /// Whether this rank can use its device. It never communicates.
    probe: fn(&Settings) -> Result<()>,
    /// Collective. It is `Unavailable` on all ranks or on none, unless it closes the link.
    open: Open,
}

type Open = fn(Arc<dyn Link>, &Settings) -> Result<Box<dyn coc_core::Backend>>;

/// An open backend, with the reasons why those before it were passed over.
pub(crate) struct Opened {
    pub kind: Backend,
    pub backend: Box<dyn coc_core::Backend>,
    pub passed_over: Vec<(Backend, String)>,
}

impl Backend {
    const PREFERRED: [Self; 3] = [Self::Ascend, Self::Cuda, Self::Cpu];

    /// The devices and libraries that it finds on this host, or why it is unavailable.
    pub fn info(self) -> Result<BackendInfo> {
        match self {
            Self::Auto => Self::Ascend.info().or_else(|_| Self::Cuda.info()).or_else(|_| Self::Cpu.info()),
            _ => (self.driver()?.info)(),
        }
    }

    fn driver(self) -> Result<Driver> {
        match self {
            Self::Cpu => {
                Ok(Driver { info: coc_cpu_backend::info, probe: |_| Ok(()), open: coc_cpu_backend::open })
            }
            #[cfg(feature = "ascend")]
            Self::Ascend => {
                use coc_ascend_backend::{info, open, probe};
                Ok(Driver { info, probe, open })
            }
            #[cfg(feature = "cuda")]
            Self::Cuda => {
                use coc_cuda_backend::{info, open, probe};
                Ok(Driver { info, probe, open })
            }
            _ => Err(Error::unavailable(format!("it is not built in; build with `--features {self}`"))),
        }
    }

    /// Collective. A backend that was asked for by name never gives way to another. `before_cpu` runs once it is
    /// settled that the CPU computes, and before that backend starts threads or takes memory.
    pub(crate) fn open(
        self,
        link: &Arc<dyn Link>,
        settings: &mut Settings,
        mut before_cpu: impl FnMut(&mut Settings) -> Result<()>,
    ) -> Result<Opened> {
        let mut passed_over = Vec::new();
        for kind in Self::PREFERRED.into_iter().filter(|&kind| self == Self::Auto || self == kind) {
            if kind == Self::Cpu {
                before_cpu(settings)?;
            }
            match kind.try_open(link, settings) {
                Ok(backend) => return Ok(Opened { kind, backend, passed_over }),
                Err(reason) if self == kind && reason.kind() == ErrorKind::Unavailable => {
                    return Err(reason.context(format!("the {kind} backend is unavailable")));
                }
                Err(error) if self == kind || link.known_failure().is_some() => return Err(error),
                Err(reason) => {
                    tracing::info!("passing over the {kind} backend: {reason}");
                    passed_over.push((kind, reason.to_string()));
                }
            }
        }
        Err(Error::unavailable(format!("no backend works: {passed_over:?}")))
    }

    /// Collective. An error is every rank's, or else it has closed the link.
    fn try_open(self, link: &Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn coc_core::Backend>> {
        coc_core::agree(&**link, self.driver().and_then(|driver| (driver.probe)(settings)))?;
        (self.driver()?.open)(link.clone(), settings).inspect_err(|error| {
            if error.kind() != ErrorKind::Unavailable {
                link.close(error);
            }
        })
    }
}
