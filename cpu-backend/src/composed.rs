//! The CPU as a device for the shared schedules.

use coc_core::schedule::Buffers;
use coc_core::{Collective, Error, Kernel, Matrix, Message, Owner, Primitives, Result, Stream, StreamRole};

use crate::Compute;

/// Moves the messages of an exchange between ranks.
pub(crate) trait Transport: Send + Sync {
    /// Starts an exchange, and may also finish it. No other is under way.
    ///
    /// # Safety
    ///
    /// The messages' regions must stay valid, and untouched, until `finish` returns.
    unsafe fn start(&self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()>;

    /// Waits for the exchange under way, if any. Even on failure, its regions are then left alone.
    fn finish(&self) -> Result<()>;
}

/// Runs each step as it comes. Only an exchange on the communication stream can still be under way
/// when the next step starts, so an event needs no more than to say whether it follows that one.
pub(crate) struct Host<'a> {
    compute: &'a mut Compute,
    transport: &'a dyn Transport,
    under_way: bool,
    /// The lowest event recorded on the communication stream since that exchange began.
    marker: Option<usize>,
}

impl<'a> Host<'a> {
    pub fn new(compute: &'a mut Compute, transport: &'a dyn Transport) -> Self {
        Self { compute, transport, under_way: false, marker: None }
    }

    pub fn settle(&mut self) -> Result<()> {
        self.marker = None;
        if std::mem::take(&mut self.under_way) { self.transport.finish() } else { Ok(()) }
    }
}

impl Primitives for Host<'_> {
    unsafe fn launch(&mut self, stream: StreamRole, kernel: &Kernel) -> Result<()> {
        if stream == StreamRole::Comm {
            self.settle()?;
        }
        // SAFETY: the caller vouches for the operands.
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
        self.settle()?;
        self.under_way = true;
        // SAFETY: the regions are valid for the call, which does not end before `settle`, and the
        // schedule's events keep other steps off them until then.
        unsafe { self.transport.start(sends, receives, buffers)? };
        if stream == StreamRole::Comm { Ok(()) } else { self.settle() }
    }

    fn record(&mut self, stream: StreamRole, event: usize) -> Result<()> {
        if stream == StreamRole::Comm && self.under_way {
            self.marker = Some(event.min(self.marker.unwrap_or(event)));
        }
        Ok(())
    }

    fn wait(&mut self, _: StreamRole, event: usize) -> Result<()> {
        if self.marker.is_some_and(|marker| event >= marker) { self.settle() } else { Ok(()) }
    }

    fn retain(&mut self, _: &Owner, _: Matrix) {}

    fn stream(&self) -> Option<Stream> {
        None
    }
}

impl Drop for Host<'_> {
    /// After an error or a panic, the caller's memory must still be let go before the call ends.
    fn drop(&mut self) {
        let _ = self.settle();
    }
}
