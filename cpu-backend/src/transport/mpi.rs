//! The exchanges of the shared schedules over MPI.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use coc_core::schedule::Buffers;
use coc_core::{Error, ErrorKind, Link, Message, Result, TransferBuffer};
use parking_lot::Mutex;

use crate::composed::Transport;

pub(crate) struct MpiTransport {
    link: Arc<dyn Link>,
    exchange: Mutex<Exchange>,
}

/// One buffer serves one exchange after another.
struct Exchange {
    buffer: Box<dyn TransferBuffer>,
    /// The ranges of the buffer that are being received, each with the address that it is for.
    recv_targets: Vec<(Range<usize>, usize)>,
}

impl MpiTransport {
    pub fn new(link: Arc<dyn Link>, buffer: Box<dyn TransferBuffer>) -> Self {
        Self { link, exchange: Mutex::new(Exchange { buffer, recv_targets: Vec::new() }) }
    }
}

/// Gives each message its bytes, from `end` on. A gather sends one region to all, which is staged once.
fn lay_out(messages: &[Message], mut end: usize) -> impl Iterator<Item = (&Message, Range<usize>)> {
    messages.iter().enumerate().map(move |(index, message)| {
        if index == 0 || messages[index - 1].region != message.region {
            end += message.region.bytes();
        }
        (message, end - message.region.bytes()..end)
    })
}

fn end_of(messages: &[Message], start: usize) -> usize {
    lay_out(messages, start).last().map_or(start, |(_, range)| range.end)
}

fn still_busy() -> Error {
    Error::backend("the transfers of an earlier call are still under way")
}

impl Transport for MpiTransport {
    unsafe fn start(&self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        let Exchange { buffer, recv_targets } = &mut *self.exchange.lock();
        recv_targets.clear();
        self.link.known_failure().map_or(Ok(()), Err)?;
        let (bytes, sent) = (buffer.idle_bytes().ok_or_else(still_busy)?, end_of(sends, 0));
        let len = end_of(receives, sent);
        bytes.try_reserve_exact(len.saturating_sub(bytes.len())).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("{len} bytes of memory could not be allocated"))
        })?;
        bytes.resize(len.max(bytes.len()), 0);
        let mut staged = 0;
        for (send, range) in lay_out(sends, 0) {
            if mem::replace(&mut staged, range.end) < range.end {
                let to = bytes[range.clone()].as_mut_ptr();
                // SAFETY: the region is valid and packed, and as long as the range.
                unsafe { buffers.resolve(send.region).ptr.copy_to_nonoverlapping(to, range.len()) };
            }
        }
        let mut start = || {
            for (receive, range) in lay_out(receives, sent) {
                buffer.receive(range.clone(), receive.peer)?;
                recv_targets.push((range, buffers.resolve(receive.region).ptr.expose_provenance()));
            }
            lay_out(sends, 0).try_for_each(|(send, range)| buffer.send(range, send.peer))
        };
        // With the domain closed, `finish` does not wait for the part that did start.
        start().inspect_err(|error| self.link.close(error))
    }

    fn finish(&self) -> Result<()> {
        let Exchange { buffer, recv_targets } = &mut *self.exchange.lock();
        // Even after a failure no address is kept, since the caller's memory goes with the call.
        let recv_targets = recv_targets.drain(..);
        buffer.wait()?;
        let bytes = buffer.idle_bytes().ok_or_else(still_busy)?;
        for (range, address) in recv_targets {
            let (from, to) = (&bytes[range], std::ptr::with_exposed_provenance_mut(address));
            // SAFETY: `start`'s caller keeps the region valid until now, and it is as long as the range.
            unsafe { from.as_ptr().copy_to_nonoverlapping(to, from.len()) };
        }
        Ok(())
    }
}
