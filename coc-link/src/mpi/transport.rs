//! The CPU backend's tensors over MPI. One buffer serves one step of a schedule after another.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use coc_core::schedule::Buffers;
use coc_core::{Error, Link, Message, Result, Transport};

use super::buffer::{Endpoint, InFlightBuffer};
use crate::remote::link::{Channel, RemoteLink};

pub struct MpiTransport<C: Channel> {
    pub link: Arc<RemoteLink<C>>,
    /// By rank: where its tensors go. This rank's own tag is the one to receive on.
    pub endpoints: Vec<Endpoint>,
    pub buffer: InFlightBuffer,
    /// The ranges of the buffer that are being received, each with the address that it is for.
    pub recv_targets: Vec<(Range<usize>, usize)>,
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

impl<C: Channel> Transport for MpiTransport<C> {
    unsafe fn start(&mut self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        let Self { link, endpoints, buffer, recv_targets } = self;
        recv_targets.clear();
        link.known_failure().map_or(Ok(()), Err)?;
        let (bytes, sent) = (buffer.idle_bytes()?, end_of(sends, 0));
        let len = end_of(receives, sent);
        bytes
            .try_reserve_exact(len.saturating_sub(bytes.len()))
            .map_err(|_| Error::allocation_failed(len))?;
        bytes.resize(len.max(bytes.len()), 0);
        let mut staged = 0;
        for (send, range) in lay_out(sends, 0) {
            if mem::replace(&mut staged, range.end) < range.end {
                let to = bytes[range.clone()].as_mut_ptr();
                // SAFETY: the region is valid and packed, and as long as the range.
                unsafe { buffers.resolve(send.region).ptr.copy_to_nonoverlapping(to, range.len()) };
            }
        }
        let tag = endpoints[link.rank()].tag;
        let mut start = || {
            for (receive, range) in lay_out(receives, sent) {
                buffer.receive(range.clone(), Endpoint { tag, ..endpoints[receive.peer] })?;
                recv_targets.push((range, buffers.resolve(receive.region).ptr.expose_provenance()));
            }
            lay_out(sends, 0).try_for_each(|(send, range)| buffer.send(range, endpoints[send.peer]))
        };
        // With the domain closed, `finish` does not wait for the part that did start.
        start().inspect_err(|error| link.close(error))
    }

    fn finish(&mut self) -> Result<()> {
        // Even after a failure no address is kept, since the caller's memory goes with the call.
        let recv_targets = self.recv_targets.drain(..);
        self.link.wait(|| self.buffer.pending_peers())?;
        let bytes = self.buffer.idle_bytes()?;
        for (range, address) in recv_targets {
            let (from, to) = (&bytes[range], std::ptr::with_exposed_provenance_mut(address));
            // SAFETY: `start`'s caller keeps the region valid until now, and it is as long as the range.
            unsafe { from.as_ptr().copy_to_nonoverlapping(to, from.len()) };
        }
        Ok(())
    }
}
