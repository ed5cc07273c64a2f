//! What the conformance suite needs in order to reach every plan and kernel.

use coc_core::{Kernel, Strategy};

use super::Context;
use super::shared::Planning;
use crate::Result;

/// A handle on `ctx` whose calls take the overlapped plan of `chunks` chunks, wherever they have the rows
/// and the ranks for one. They count no FLOPs.
pub fn overlapped(ctx: &Context, chunks: usize) -> Context {
    Context { planning: Planning::Trial(Some(Strategy::Overlapped { chunks }.into())), ..ctx.clone() }
}

/// Queues a local kernel.
///
/// # Safety
///
/// The operands must keep the kernel's rules and be valid on the device until it has ended.
pub unsafe fn launch(ctx: &Context, kernel: &Kernel) -> Result<()> {
    // SAFETY: the caller keeps the operands alive, so the context need not.
    unsafe { ctx.launch(kernel, &[]) }
}
