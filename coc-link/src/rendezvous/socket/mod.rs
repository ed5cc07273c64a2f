//! How the processes of one host find each other.
//!
//! Rank 0 listens on an abstract local socket, which has no file and so cannot outlive it. Once all
//! ranks have called, it hands them the segment. Both ends check that the other is the same user.

mod group_discovery;
mod mapping;
mod root;
mod wire;

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use coc_core::{Error, Result, Stopwatch, interrupt};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use crate::identity;
use crate::params::CancelCheck;
use crate::shm::segment::segment_bytes;
use crate::{Kin, peer_errors};
pub use group_discovery::meet_in_job;
pub use mapping::Mapping;
pub use wire::Packet;
use wire::{Arrival, Socket};

const RETRY: Duration = Duration::from_millis(2);
/// How much longer a seated rank waits than rank 0 might, to hear from it who is missing.
const VERDICT_GRACE: Duration = Duration::from_millis(if cfg!(fuzzing) { 1 } else { 500 });

/// Ranks with no job id that have waited this long are told what may keep them apart.
const ADVICE_AFTER: Duration = Duration::from_secs(10);

/// One rank's attempt to meet the others.
struct Meeting<'a> {
    rank: usize,
    size: usize,
    timeout: Duration,
    clock: Cell<Stopwatch>,
    /// Present if the ranks have no job id.
    kin: Option<Kin>,
    was_advised: Cell<bool>,
    lookout: CancelCheck<'a>,
}

pub fn meet(
    name: &str,
    rank: usize,
    size: usize,
    timeout: Duration,
    lookout: CancelCheck,
) -> Result<Mapping> {
    let meeting = Meeting::new(name, rank, size, timeout, lookout);
    let address = |(scope, is_open): (String, bool)| {
        let address = SocketAddrUnix::new_abstract_name(socket_name(&(scope + name)).as_bytes());
        Ok((address.map_err(system_error)?, is_open))
    };
    let scopes = meeting.scopes().into_iter().take(if rank == 0 { 1 } else { usize::MAX });
    let addresses = scopes.map(address).collect::<Result<Vec<_>>>()?;
    loop {
        if rank == 0 {
            let listener = wire::new_socket().map_err(system_error)?;
            match net::bind(&listener, &addresses[0].0) {
                Ok(()) => return root::host(&meeting, listener),
                // Calling the other rank 0 tells it, and its guests, of the clash.
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(system_error(error)),
            }
        }
        for (address, is_open) in &addresses {
            let socket = wire::new_socket().map_err(system_error)?;
            if net::connect(&socket, address).is_ok()
                && (*is_open || meeting.is_with_ancestor(&socket))
                && let Some(mapping) = meeting.visit(&socket)?
            {
                return Ok(mapping);
            }
        }
        if meeting.now() >= timeout {
            return Err(meeting.no_host());
        }
        meeting.check()?;
        thread::sleep(RETRY);
    }
}

/// The abstract socket on which rank 0 of the domain `name` listens.
pub fn socket_name(name: &str) -> String {
    format!("coc-ops/{}/{}", identity::user(), identity::digest(name))
}

fn system_error(error: impl Into<io::Error>) -> Error {
    Error::setup(format!("the ranks' socket or shared memory could not be set up: {}", error.into()))
}

impl<'a> Meeting<'a> {
    fn new(name: &str, rank: usize, size: usize, timeout: Duration, lookout: CancelCheck<'a>) -> Self {
        let (kin, clock) = (Kin::unless_in_job(name), Cell::new(Stopwatch::start()));
        Self { rank, size, timeout, clock, kin, was_advised: Cell::new(false), lookout }
    }

    /// How long this rank has waited.
    fn now(&self) -> Duration {
        let mut clock = self.clock.get();
        let now = clock.elapsed();
        self.clock.set(clock);
        now
    }

    /// What may stand before the domain's name, as [`Kin::scopes`] gives it.
    fn scopes(&self) -> Vec<(String, bool)> {
        self.kin.as_ref().map_or_else(|| vec![(String::new(), true)], Kin::scopes)
    }

    fn is_with_ancestor(&self, socket: &Socket) -> bool {
        let process = self.kin.as_ref().zip(wire::own_users_process(socket));
        process.is_some_and(|(kin, process)| kin.descends_from(process.cast_unsigned()))
    }

    /// The end of a timeout's message.
    fn advice(&self) -> String {
        self.kin.as_ref().map(|_| format!(". {}", Kin::ADVICE)).unwrap_or_default()
    }

    /// Fails if there is no point in waiting any more.
    fn check(&self) -> Result<()> {
        if self.kin.is_some() && self.now() >= ADVICE_AFTER && !self.was_advised.replace(true) {
            tracing::warn!("rank {} is still waiting for the other ranks{}", self.rank, self.advice());
        }
        interrupt::check().and_then(|()| (self.lookout)())
    }

    /// Waits for a packet until the clock shows `deadline`.
    fn receive(&self, socket: &Socket, deadline: Duration) -> Result<Arrival> {
        loop {
            wire::wait_for_any([socket], deadline.saturating_sub(self.now()));
            match wire::receive(socket) {
                Arrival::Nothing if self.now() < deadline => self.check()?,
                arrival => return Ok(arrival),
            }
        }
    }

    fn map(&self, file: OwnedFd, shares_process: bool) -> Result<Mapping> {
        Mapping::new(file, segment_bytes(self.size), self.rank, shares_process).map_err(system_error)
    }

    fn no_host(&self) -> Error {
        Error::setup(format!(
            "timed out: rank 0 did not answer within {:?}. It is not running, has another domain name or job id, \
             is on another host or in another network namespace, or has already met another rank {}{}",
            self.timeout, self.rank, self.advice()
        ))
        .with_rank_at_fault(0)
    }

    /// The guest's side. `None` means that nobody was listening any more, which is worth a retry.
    fn visit(&self, socket: &Socket) -> Result<Option<Mapping>> {
        if wire::own_users_process(socket).is_none() {
            return Err(Error::setup("another user's process listens under this domain's name"));
        }
        let hello = Packet::Hello {
            rank: self.rank as u32,
            size: self.size as u32,
            version: identity::VERSION.to_owned(),
        };
        wire::send(socket, &hello, None);
        let (mut seated, mut mapping) = (false, None);
        loop {
            let deadline = self.timeout + if seated { VERDICT_GRACE } else { Duration::ZERO };
            let tell_host = |cause: &Error| wire::send(socket, &Packet::Fault(cause.to_string()), None);
            match self.receive(socket, deadline).inspect_err(tell_host)? {
                Arrival::Packet(Packet::Seated, _) => seated = true,
                Arrival::Packet(Packet::Welcome { shares_process }, Some(file)) if mapping.is_none() => {
                    let mapped = self.map(file, shares_process);
                    let answer = mapped
                        .as_ref()
                        .map_or_else(|error| Packet::Fault(error.to_string()), |_| Packet::Ready);
                    wire::send(socket, &answer, None);
                    mapping = Some(mapped?);
                }
                Arrival::Packet(Packet::Go, _) if mapping.is_some() => return Ok(mapping),
                Arrival::Packet(Packet::Fault(reason), _) => return Err(Error::setup(reason)),
                Arrival::Packet(..) => {
                    return Err(Error::setup("rank 0 broke off the handshake").with_rank_at_fault(0));
                }
                Arrival::Gone | Arrival::Nothing if !seated => return Ok(None),
                Arrival::Gone => return Err(peer_errors::died_in_set_up(0)),
                Arrival::Nothing => return self.give_up(socket),
            }
        }
    }

    /// Asks rank 0, which knows who is missing, to end the meeting.
    fn give_up(&self, socket: &Socket) -> Result<Option<Mapping>> {
        wire::send(socket, &Packet::GiveUp(self.timeout.as_millis() as u64), None);
        match self.receive(socket, self.now() + 2 * VERDICT_GRACE)? {
            Arrival::Packet(Packet::Fault(reason), _) => Err(Error::setup(reason)),
            _ => {
                Err(Error::setup(format!("timed out: the ranks did not all join within {:?}", self.timeout)))
            }
        }
    }
}
