//! The exchanges of the shared schedules over MPI.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coc_core::schedule::Buffers;
use coc_core::{Error, ErrorKind, Link, Message, Result};

use super::MpiChannel;
use super::parcel::{Parcel, Route};
use crate::composed::Transport;
use crate::hosts::RemoteLink;

pub struct MpiTransport {
    link: Arc<RemoteLink<MpiChannel>>,
    /// By rank.
    routes: Vec<Route>,
    exchange: Mutex<Exchange>,
}

/// Its memory serves one exchange after another.
struct Exchange {
    parcel: Parcel,
    /// The ranges of the parcel that are being received, each with the address that it is for.
    landings: Vec<(Range<usize>, usize)>,
}

impl MpiTransport {
    pub fn new(link: Arc<RemoteLink<MpiChannel>>) -> Self {
        let (world, routes) = link.with_channel(MpiChannel::tensor_routes);
        let exchange = Mutex::new(Exchange { parcel: Parcel::new(world, Vec::new()), landings: Vec::new() });
        Self { link, routes, exchange }
    }

    fn exchange(&self) -> MutexGuard<'_, Exchange> {
        self.exchange.lock().unwrap_or_else(PoisonError::into_inner)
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
        let Exchange { parcel, landings } = &mut *self.exchange();
        landings.clear();
        self.link.known_failure().map_or(Ok(()), Err)?;
        let (bytes, sent) = (parcel.idle_bytes().ok_or_else(still_busy)?, end_of(sends, 0));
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
        let tag = self.routes[self.link.rank()].tag;
        let mut start = || {
            for (receive, range) in lay_out(receives, sent) {
                parcel.receive(range.clone(), Route { tag, ..self.routes[receive.peer] })?;
                landings.push((range, buffers.resolve(receive.region).ptr.expose_provenance()));
            }
            lay_out(sends, 0).try_for_each(|(send, range)| parcel.send(range, self.routes[send.peer]))
        };
        // With the domain closed, `finish` does not wait for the part that did start.
        start().inspect_err(|error| self.link.close(error))
    }

    fn finish(&self) -> Result<()> {
        let Exchange { parcel, landings } = &mut *self.exchange();
        // Even after a failure no address is kept, since the caller's memory goes with the call.
        let landings = landings.drain(..);
        self.link.wait(|| parcel.awaited())?;
        let bytes = parcel.idle_bytes().ok_or_else(still_busy)?;
        for (range, address) in landings {
            let (from, to) = (&bytes[range], std::ptr::with_exposed_provenance_mut(address));
            // SAFETY: `start`'s caller keeps the region valid until now, and it is as long as the range.
            unsafe { from.as_ptr().copy_to_nonoverlapping(to, from.len()) };
        }
        Ok(())
    }
}
