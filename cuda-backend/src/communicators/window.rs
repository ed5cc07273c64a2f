//! The registered memory in which an overlapped plan's chunks travel.
//!
//! On a symmetric window NCCL's kernels read and write the peers' buffers directly, through NVSwitch where there is
//! one, and need few multiprocessors. The schedules cut their chunks to fit it, so it never grows or moves, and
//! graphs can use it for as long as the context lives.
//!
//! It has a family of its own. A failure in NCCL's set-up can set the abort flag of a whole family, and the domain
//! must be able to go on without a window.

use std::env;
use std::ffi::c_int;
use std::sync::Arc;

use coc_core::{Link, Result};

use super::family::Family;
use crate::api::Nccl;
use crate::api::nccl::Config;
use crate::gpu::Gpu;

/// Two chunks of 2048 rows with 8192 columns of 16 bits.
pub(super) const WINDOW_BYTES: usize = 64 << 20;

/// The first release whose kernels for windows watch the abort flag. Earlier ones wait for a dead peer for ever.
const ABORTABLE_VERSION: c_int = 22907;
/// The first release that can gather with copy engines.
const COPY_ENGINE_VERSION: c_int = 22800;

/// The most blocks of a kernel. By NCCL's own model, those that use NVSwitch saturate it with 16 / `ranks` on Hopper and
/// twice that on Blackwell, and the others need about 8.
pub(super) fn ctas(ranks: usize) -> u32 {
    if ranks >= 8 { 4 } else { 8 }
}

/// Whether the user has told NCCL to use copy engines. We never do, since no abort ends their waits.
fn has_chosen_copy_engines() -> bool {
    let is_zero = |policy: &str| policy == "2" || policy.eq_ignore_ascii_case("zero");
    env::var("NCCL_CTA_POLICY").is_ok_and(|policies| policies.split('|').any(is_zero))
}

/// Why this rank cannot have a window, if that is clear without trying.
pub(super) fn obstacle(nccl: &Nccl, gpu: &Gpu, link: &dyn Link) -> Option<String> {
    let oldest = if has_chosen_copy_engines() { COPY_ENGINE_VERSION } else { ABORTABLE_VERSION };
    if !link.on_one_host() {
        Some("the ranks are on several hosts".into())
    } else if !matches!(gpu.props.architecture, 80 | 90 | 100..110) {
        Some("NCCL's kernels for windows need NVLink".into())
    } else if nccl.version_code() < oldest {
        Some(format!("NCCL {} has no kernels for windows that an abort can end; 2.29.7 has", nccl.version()))
    } else {
        nccl.window_functions().err().map(|error| error.to_string())
    }
}

pub(super) struct Window {
    pub(super) family: Family,
}

impl Window {
    /// Collective. All ranks get one, or none does. Only a failure of the link is an error.
    pub(super) fn open(nccl: &Arc<Nccl>, gpu: &Arc<Gpu>, link: &Arc<dyn Link>) -> Result<Option<Self>> {
        let (family, ctas) = (Family::new(nccl, gpu, link)?, ctas(link.size()));
        let register = || -> Result<Result<()>> {
            // A rank that fails in the next step leaves the others inside NCCL, so what is local comes first.
            if let Err(error) = family.try_on_all_ranks(|comms| comms.allocate_window(WINDOW_BYTES))? {
                return Ok(Err(error));
            }
            let id = family.share_id()?;
            family.try_on_all_ranks(move |comms| {
                comms.init(id, Config::bounded(ctas)).and_then(|()| comms.register_window(WINDOW_BYTES))
            })
        };
        if let Err(error) = register().inspect_err(|_| family.abort())? {
            tracing::warn!("overlapped plans use ordinary buffers, not an NCCL window: {error}");
            family.abort();
            return Ok(None);
        }
        tracing::info!(
            "overlapped plans can use an NCCL window of {} MiB, with up to {ctas} blocks",
            WINDOW_BYTES >> 20
        );
        if has_chosen_copy_engines() {
            tracing::warn!(
                "NCCL_CTA_POLICY has NCCL use copy engines: if a peer dies, no abort frees their stream"
            );
        }
        Ok(Some(Self { family }))
    }

    pub(super) fn memory(&self) -> *mut u8 {
        self.family.window_memory()
    }

    /// NCCL's mailboxes for small messages: two sets of 512 slots of 16 bytes for each rank and each of 64 blocks.
    pub(super) fn library_bytes(&self) -> usize {
        self.family.world().size << 20
    }
}
