//! The CPU as a device for the shared schedules.

use coc_core::schedule::Buffers;
use coc_core::{Collective, Error, Kernel, Primitives, Result, StreamRole, Transport};

use crate::compute::{Compute, Reader};

/// Runs each step as it comes. Only transfers on the communication stream can still be under way when the next
/// step starts, so all that matters about an event is whether it was recorded after they began.
pub(crate) struct CpuPrimitives<'a> {
    compute: &'a mut Compute,
    transport: &'a mut dyn Transport,
    under_way: bool,
    /// The lowest event recorded on the communication stream since those transfers began.
    first_pending_event: Option<usize>,
}

impl<'a> CpuPrimitives<'a> {
    pub fn new(compute: &'a mut Compute, transport: &'a mut dyn Transport) -> Self {
        Self { compute, transport, under_way: false, first_pending_event: None }
    }

    /// As `launch` on the main stream, with the same conditions.
    pub unsafe fn launch_for(&mut self, reader: Reader, kernel: &Kernel) -> Result<()> {
        // SAFETY: the caller's conditions are those of `run_for`.
        unsafe { self.compute.run_for(reader, kernel) }
    }

    /// Waits for the transfers under way, if any.
    pub fn synchronize(&mut self) -> Result<()> {
        self.first_pending_event = None;
        if std::mem::take(&mut self.under_way) { self.transport.finish() } else { Ok(()) }
    }
}

impl Primitives for CpuPrimitives<'_> {
    unsafe fn launch(&mut self, stream: StreamRole, kernel: &Kernel) -> Result<()> {
        if stream == StreamRole::Comm {
            self.synchronize()?;
        }
        // SAFETY: `launch` requires valid operands, and the schedule's events keep the kernel off the regions
        // of transfers under way.
        unsafe { self.compute.run(kernel) }
    }

    unsafe fn communicate(
        &mut self,
        stream: StreamRole,
        collective: &Collective,
        buffers: &Buffers,
    ) -> Result<()> {
        let Collective::SendRecv { sends, receives } = collective else {
            return Err(Error::backend("the CPU backend was given a vendor's collective"));
        };
        self.synchronize()?;
        self.under_way = true;
        // SAFETY: the regions are valid for the call, which does not end before `synchronize`, and the
        // schedule's events keep other steps off them until then.
        unsafe { self.transport.start(sends, receives, buffers)? };
        if stream == StreamRole::Comm { Ok(()) } else { self.synchronize() }
    }

    fn record(&mut self, stream: StreamRole, event: usize) -> Result<()> {
        if stream == StreamRole::Comm && self.under_way {
            self.first_pending_event = Some(event.min(self.first_pending_event.unwrap_or(event)));
        }
        Ok(())
    }

    fn wait(&mut self, _: StreamRole, event: usize) -> Result<()> {
        if self.first_pending_event.is_some_and(|first| event >= first) { self.synchronize() } else { Ok(()) }
    }
}

impl Drop for CpuPrimitives<'_> {
    /// After an error or a panic, the transport must still stop using the caller's memory before the call ends.
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}
