//! Memory with transfers under way.
//!
//! MPI cannot be made to let go of a transfer whose peer is gone. So it only ever gets memory of our
//! own, which is then leaked; never the caller's.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::ops::Range;

use coc_core::{Error, Result};
use mpi::ffi;

use super::library::World;

/// MPI counts in 32 bits.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;

pub struct InFlightBuffer {
    world: &'static World,
    bytes: Vec<u8>,
    /// Those not yet complete, each with the caller's name for its peer.
    transfers: Vec<(usize, ffi::MPI_Request)>,
}

// SAFETY: requests may be completed on any thread, since MPI runs with `MPI_THREAD_MULTIPLE`.
unsafe impl Send for InFlightBuffer {}

/// The other end of a transfer.
#[derive(Clone, Copy)]
pub struct Endpoint {
    /// Its rank in the domain, which `pending_peers` returns.
    pub peer: usize,
    pub world_rank: usize,
    pub tag: u32,
}

impl InFlightBuffer {
    pub fn new(world: &'static World, bytes: Vec<u8>) -> Self {
        Self { world, bytes, transfers: Vec::new() }
    }

    /// Starts to receive the next message with `tag`, if one has come. Its peer is its world rank.
    pub fn next_arrival(world: &'static World, tag: u32) -> Result<Option<(usize, Self)>> {
        let (mut found, mut count, mut status) = (0, 0, MaybeUninit::<ffi::MPI_Status>::zeroed());
        // SAFETY: nothing writes to these statics.
        let (mut message, mut request) = unsafe { (ffi::RSMPI_MESSAGE_NULL, ffi::RSMPI_REQUEST_NULL) };
        // SAFETY: the pointers are to places for the results.
        world.call("MPI_Improbe", |comm| unsafe {
            let any = ffi::RSMPI_ANY_SOURCE;
            ffi::MPI_Improbe(any, tag as c_int, comm, &raw mut found, &raw mut message, status.as_mut_ptr())
        })?;
        if found == 0 {
            return Ok(None);
        }
        // SAFETY: the probe has filled in the status.
        let status = unsafe { status.assume_init() };
        // SAFETY: both pointers are to locals, and the status is that of a probed message.
        world.call("MPI_Get_count", |_| unsafe {
            ffi::MPI_Get_count(&raw const status, ffi::RSMPI_UINT8_T, &raw mut count)
        })?;
        let (sender, mut buffer) = (status.MPI_SOURCE as usize, Self::new(world, vec![0; count as usize]));
        let start = buffer.bytes.as_mut_ptr().cast();
        // SAFETY: there is room for `count` bytes, which the buffer keeps until the transfer is complete.
        world.call("MPI_Imrecv", |_| unsafe {
            ffi::MPI_Imrecv(start, count, ffi::RSMPI_UINT8_T, &raw mut message, &raw mut request)
        })?;
        buffer.transfers.push((sender, request));
        Ok(Some((sender, buffer)))
    }

    /// Starts to send `range`. It must not overlap a range that is being received.
    pub fn send(&mut self, range: Range<usize>, endpoint: Endpoint) -> Result<()> {
        self.start(range, endpoint, true)
    }

    /// Starts to receive `range`. It must not overlap another transfer's.
    pub fn receive(&mut self, range: Range<usize>, endpoint: Endpoint) -> Result<()> {
        self.start(range, endpoint, false)
    }

    fn start(&mut self, range: Range<usize>, endpoint: Endpoint, sends: bool) -> Result<()> {
        assert!(range.end <= self.bytes.len());
        let (rank, tag) = (endpoint.world_rank as c_int, endpoint.tag as c_int);
        for offset in range.clone().step_by(MAX_MESSAGE_BYTES) {
            let start = self.bytes.as_mut_ptr().wrapping_add(offset).cast();
            let count = MAX_MESSAGE_BYTES.min(range.end - offset) as c_int;
            // SAFETY: nothing writes to this static.
            let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
            // SAFETY: the bytes lie in the buffer, which neither shows nor frees them until all its
            // transfers are complete.
            self.world.call(if sends { "MPI_Isend" } else { "MPI_Irecv" }, |comm| unsafe {
                let bytes = ffi::RSMPI_UINT8_T;
                match sends {
                    true => ffi::MPI_Isend(start, count, bytes, rank, tag, comm, &raw mut request),
                    false => ffi::MPI_Irecv(start, count, bytes, rank, tag, comm, &raw mut request),
                }
            })?;
            self.transfers.push((endpoint.peer, request));
        }
        Ok(())
    }

    /// Lets MPI work, and returns the peers of the transfers that are still not complete.
    pub fn pending_peers(&mut self) -> Result<Vec<usize>> {
        for index in (0..self.transfers.len()).rev() {
            let (request, mut done) = (&raw mut self.transfers[index].1, 0);
            // SAFETY: the request is active, since complete ones leave the list, and `done` is a local.
            let test = |_| unsafe { ffi::MPI_Test(request, &raw mut done, ffi::RSMPI_STATUS_IGNORE) };
            self.world.call("MPI_Test", test)?;
            if done != 0 {
                self.transfers.swap_remove(index);
            }
        }
        Ok(self.transfers.iter().map(|&(peer, _)| peer).collect())
    }

    pub fn is_complete(&self) -> bool {
        self.transfers.is_empty()
    }

    /// The memory. It is an error to ask while a transfer is under way.
    pub fn idle_bytes(&mut self) -> Result<&mut Vec<u8>> {
        let busy = || Error::backend("the transfers of an earlier call are still under way");
        self.is_complete().then_some(&mut self.bytes).ok_or_else(busy)
    }
}

impl Drop for InFlightBuffer {
    fn drop(&mut self) {
        if !self.is_complete() {
            mem::forget(mem::take(&mut self.bytes));
        }
    }
}
