//! The exchanges of the shared schedules over MPI.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use coc_core::schedule::Buffers;
use coc_core::{Error, ErrorKind, Link, Message, Result};

use super::MpiChannel;
use super::library::World;
use super::parcel::{Parcel, Route};
use crate::composed::Transport;
use crate::hosts::RemoteLink;

pub struct MpiTransport {
    link: Arc<RemoteLink<MpiChannel>>,
    world: &'static World,
    /// By rank.
    routes: Vec<Route>,
    exchange: Mutex<Exchange>,
}

#[derive(Default)]
struct Exchange {
    under_way: Option<Parcel>,
    /// The received ranges of the parcel, each with the address that it is for.
    landings: Vec<(Range<usize>, usize)>,
    /// The last parcel's memory.
    spare: Vec<u8>,
}

impl MpiTransport {
    pub fn new(link: Arc<RemoteLink<MpiChannel>>) -> Self {
        let (world, routes) = link.with_channel(MpiChannel::tensor_routes);
        Self { link, world, routes, exchange: Mutex::default() }
    }

    fn exchange(&self) -> MutexGuard<'_, Exchange> {
        self.exchange.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives each message its bytes after `end`. A gather sends one region to all, which is staged once.
fn lay_out(messages: &[Message], end: &mut usize) -> Vec<Range<usize>> {
    let place = |index: usize| {
        let region = messages[index].region;
        if index == 0 || messages[index - 1].region != region {
            *end += region.bytes();
        }
        *end - region.bytes()..*end
    };
    (0..messages.len()).map(place).collect()
}

impl Transport for MpiTransport {
    unsafe fn start(&self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        self.link.known_failure().map_or(Ok(()), Err)?;
        let (exchange, mut len) = (&mut *self.exchange(), 0);
        let (sent, received) = (lay_out(sends, &mut len), lay_out(receives, &mut len));
        let mut bytes = mem::take(&mut exchange.spare);
        bytes.try_reserve_exact(len.saturating_sub(bytes.len())).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("{len} bytes of memory could not be allocated"))
        })?;
        bytes.resize(len.max(bytes.len()), 0);
        let mut staged = 0;
        for (send, range) in sends.iter().zip(&sent) {
            if mem::replace(&mut staged, range.end) < range.end {
                let to = bytes[range.clone()].as_mut_ptr();
                // SAFETY: the region is valid and packed, and as long as the range.
                unsafe { buffers.resolve(send.region).ptr.copy_to_nonoverlapping(to, range.len()) };
            }
        }
        let (mut parcel, own_tag) = (Parcel::new(self.world, bytes), self.routes[self.link.rank()].tag);
        exchange.landings.clear();
        for (receive, range) in receives.iter().zip(received) {
            parcel.receive(range.clone(), Route { tag: own_tag, ..self.routes[receive.peer] })?;
            exchange.landings.push((range, buffers.resolve(receive.region).ptr.expose_provenance()));
        }
        sends.iter().zip(sent).try_for_each(|(send, range)| parcel.send(range, self.routes[send.peer]))?;
        exchange.under_way = Some(parcel);
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let exchange = &mut *self.exchange();
        let Some(mut parcel) = exchange.under_way.take() else { return Ok(()) };
        self.link.wait(|| parcel.awaited())?;
        exchange.spare = parcel.into_bytes();
        for (range, address) in exchange.landings.drain(..) {
            let (from, to) = (&exchange.spare[range], std::ptr::with_exposed_provenance_mut(address));
            // SAFETY: `start`'s caller keeps the region valid until now, and it is as long as the range.
            unsafe { from.as_ptr().copy_to_nonoverlapping(to, from.len()) };
        }
        Ok(())
    }
}
