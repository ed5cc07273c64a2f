//! The Ascend backend: ATB's fused lcoc kernels where they apply, and otherwise schedules composed of
//! ATB's Linear, HCCL's collectives and element-wise operators.
//!
//! This crate is an internal of `coc-ops`. Only what `coc-ops` re-exports is stable.

#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod abort_threads;
mod aborts;
mod collectives;
mod connect;
mod context;
mod engine;
mod f32_value;
mod gate;
mod gemm;
mod graphs;
mod kernels;
mod launcher;
mod lcoc;
mod libraries;
mod npu;
mod quant;
mod signals;
mod streams;
mod sum;
mod vendor;
mod view;

use std::sync::Arc;

use coc_core::device::{self, Runtime};
use coc_core::{Backend, BackendInfo, Link, Result, Settings};

pub use engine::{EngineStream, Graph};
use libraries::{Checked, Libraries};
use npu::Npu;
use vendor::Ascend;

/// The devices and libraries of this host.
pub fn info() -> Result<BackendInfo> {
    let libraries = Libraries::load()?;
    let Libraries { acl, aclnn, atb, hccl } = &libraries;
    let mut info = BackendInfo::default();
    info.devices = vec![acl.soc_name(); libraries.device_count()?];
    info.libraries = vec![
        format!("ATB {} (cxx_abi_{}) at {}", atb.version().checked()?, atb.cxx_abi(), atb.path().display()),
        format!("ACL {} at {}", acl.version().checked()?, acl.path().display()),
        format!("HCCL at {}", hccl.path().display()),
        format!("aclnn at {}", aclnn.path().display()),
    ];
    info.stand_in = acl.exports("coc_stand_in_count");
    Ok(info)
}

fn open_device(settings: &Settings) -> Result<Npu> {
    Npu::open(settings.device, settings.local_rank, settings.adopt_context)
}

/// Whether this rank can use its device. It never communicates.
pub fn probe(settings: &Settings) -> Result<()> {
    open_device(settings).map(drop)
}

/// Collective: opens this rank's device and joins lcoc's group. If the link stays open after an
/// `Unavailable` error, all ranks have that error.
pub fn open(link: Arc<dyn Link>, settings: &Settings) -> Result<Box<dyn Backend>> {
    let npu = Arc::new(open_device(settings).inspect_err(|error| link.close(error))?);
    npu.with_current(|| {
        let vendor = Ascend::join(&npu, &link, settings.reduction, settings.lcoc_domain)?;
        device::open(npu.clone(), vendor, link)
    })
}
