//! Finding rank 0's socket, and the other ranks' side of the handshake.

use std::time::Duration;

use coc_core::wait::Backoff;
use coc_core::{Error, Result};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use super::attempt::Attempt;
use super::mapping::Mapping;
use super::root;
use super::wire::{self, Arrival, Packet, Socket, socket_name, system_error};
use crate::params::{CancelCheck, JoinParams};
use crate::peer_errors;
use crate::rendezvous::claim::Claim;

const RETRY: Backoff = Backoff::every(Duration::from_millis(2));
/// How much longer an accepted rank waits than rank 0 might, to hear from it who is missing.
const GRACE: Duration = Duration::from_millis(if cfg!(fuzzing) { 1 } else { 500 });

/// Collective: gives every rank a mapping of one new segment of `bytes`.
pub fn connect(params: &JoinParams, cancel: CancelCheck, bytes: usize) -> Result<Mapping> {
    let &JoinParams { ref name, rank, timeout, .. } = params;
    let attempt = &Attempt::new(params, cancel);
    let mut addresses = Vec::new();
    for (job, suits_any_root) in attempt.job_ids().into_iter().take(if rank == 0 { 1 } else { usize::MAX }) {
        let address = SocketAddrUnix::new_abstract_name(socket_name(&(job, name)).as_bytes());
        addresses.push((address.map_err(system_error)?, suits_any_root));
    }
    RETRY.until(|_| {
        if rank == 0 {
            let listener = wire::new_socket()?;
            match net::bind(&listener, &addresses[0].0) {
                Ok(()) => return root::serve(attempt, listener, bytes).map(Some),
                // Another process claims rank 0. Connecting to it tells it, and its peers, of the conflict.
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(system_error(error)),
            }
        }
        for (address, suits_any_root) in &addresses {
            let socket = wire::new_socket()?;
            if net::connect(&socket, address).is_ok()
                && (*suits_any_root || attempt.leads_to_ancestor(&socket))
                && let Some(mapping) = handshake(attempt, &socket, bytes)?
            {
                return Ok(Some(mapping));
            }
        }
        if attempt.now() >= timeout {
            let message = format!(
                "timed out: rank 0 did not answer within {timeout:?}. It is not running, has another domain name or \
                 job id, is on another host or in another network namespace, or has already met another rank {rank}{}",
                attempt.advice()
            );
            return Err(Error::setup(message).with_rank_at_fault(0));
        }
        attempt.check().map(|()| None)
    })
}

/// `None` means that nobody was listening any more, which is worth a retry.
fn handshake(attempt: &Attempt, socket: &Socket, bytes: usize) -> Result<Option<Mapping>> {
    if wire::own_users_process(socket).is_none() {
        return Err(Error::setup("another user's process listens under this domain's name"));
    }
    wire::send(socket, &Packet::Hello(Claim::new(attempt.params)), None);
    let tell_root = |cause: &Error| wire::send(socket, &Packet::fault(cause), None);
    let (mut is_accepted, mut mapping) = (false, None);
    loop {
        let deadline = attempt.params.timeout + if is_accepted { GRACE } else { Duration::ZERO };
        match attempt.receive(socket, deadline).inspect_err(tell_root)? {
            Arrival::Packet(Packet::Accepted, _) => is_accepted = true,
            Arrival::Packet(Packet::Segment { shares_process }, Some(file)) if mapping.is_none() => {
                let mapped = Mapping::new(file, bytes, attempt.params.rank, shares_process);
                mapping = Some(mapped.map_err(system_error).inspect_err(tell_root)?);
                wire::send(socket, &Packet::Ready, None);
            }
            Arrival::Packet(Packet::Go, _) if mapping.is_some() => return Ok(mapping),
            Arrival::Packet(Packet::Fault(reason), _) => return Err(Error::setup(reason)),
            Arrival::Packet(..) => {
                return Err(Error::setup("rank 0 broke off the handshake").with_rank_at_fault(0));
            }
            Arrival::Gone | Arrival::Nothing if !is_accepted => return Ok(None),
            Arrival::Gone => return Err(peer_errors::died_in_set_up(0)),
            Arrival::Nothing => return Err(give_up(attempt, socket)),
        }
    }
}

/// Asks rank 0, which knows who is missing, to end the rendezvous.
fn give_up(attempt: &Attempt, socket: &Socket) -> Error {
    let timeout = attempt.params.timeout;
    wire::send(socket, &Packet::GiveUp(timeout), None);
    match attempt.receive(socket, attempt.now() + 2 * GRACE) {
        Ok(Arrival::Packet(Packet::Fault(reason), _)) => Error::setup(reason),
        Ok(_) => Error::setup(format!("timed out: the ranks did not all join within {timeout:?}")),
        Err(cause) => cause,
    }
}
