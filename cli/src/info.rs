//! `coc info`.

use anyhow::Result;
use coc_ops::__private::{FEATURES, TARGET, planned_bindings};
use coc_ops::Backend;
use serde_json::json;

use crate::args::Common;
use crate::ranks::DEFAULT_SIZE;
use crate::report::{self, Status};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// It fails only if a backend that was asked for by name is unavailable.
pub fn main(common: &Common) -> Result<Status> {
    let features: Vec<_> = FEATURES.split_terminator(',').collect();
    if !common.json {
        let features = if features.is_empty() { "none".to_owned() } else { features.join(", ") };
        report::print(format_args!("coc {VERSION} for {TARGET}; features: {features}"))?;
    }
    let mut status = Status::Success;
    let wanted = |backend: &Backend| [Backend::Auto, *backend].contains(&common.backend);
    for backend in [Backend::Cpu, Backend::Cuda, Backend::Ascend].into_iter().filter(wanted) {
        let (info, reason) = match backend.info() {
            Ok(info) => (info, None),
            Err(error) => (Default::default(), Some(error.to_string())),
        };
        if reason.is_some() && common.backend == backend {
            status = Status::Failed;
        }
        let size = common.world_size.unwrap_or(DEFAULT_SIZE);
        let bindings =
            if backend == Backend::Cpu { planned_bindings(size, common.threads)? } else { Vec::new() };
        if common.json {
            report::print(json!({
                "backend": backend.name(),
                "built_in": backend == Backend::Cpu || features.contains(&backend.name()),
                "available": reason.is_none(),
                "reason": reason,
                "stand_in": info.stand_in,
                "devices": info.devices,
                "libraries": info.libraries,
                "numa_bindings": bindings,
                "version": VERSION,
            }))?;
            continue;
        }
        report::print(match reason {
            Some(reason) => format!("{backend}: unavailable: {reason}"),
            None if info.stand_in => {
                format!("{backend}: available, on stand-in libraries that only imitate the hardware")
            }
            None => format!("{backend}: available"),
        })?;
        for (ordinal, device) in info.devices.iter().enumerate() {
            report::print(format_args!("  device {ordinal}: {device}"))?;
        }
        for (rank, binding) in bindings.iter().enumerate() {
            report::print(format_args!("  rank {rank}: {binding}"))?;
        }
        info.libraries.iter().try_for_each(|library| report::print(format_args!("  library: {library}")))?;
    }
    Ok(status)
}
