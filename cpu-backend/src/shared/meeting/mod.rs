//! How the processes of one host find each other.
//!
//! Rank 0 listens on an abstract local socket, which has no file and so cannot outlive it. Once all
//! ranks have called, it hands them the segment. Both ends check that the other is the same user.

mod host;
mod mapping;
mod namesakes;
mod wire;

use std::io;
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use coc_core::{Error, Result, interrupt};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};

use super::Lookout;
use super::segment::segment_bytes;
use crate::blame;
pub use mapping::Mapping;
pub use namesakes::meet_in_job;
use wire::Arrival;
pub use wire::Packet;

const RETRY: Duration = Duration::from_millis(2);
/// How much longer a seated rank waits than rank 0 might, to hear from it who is missing.
const VERDICT_GRACE: Duration = Duration::from_millis(if cfg!(fuzzing) { 1 } else { 500 });

/// One rank's attempt to meet the others.
struct Meeting<'a> {
    rank: usize,
    size: usize,
    timeout: Duration,
    deadline: Instant,
    lookout: Lookout<'a>,
}

pub fn meet(name: &str, rank: usize, size: usize, timeout: Duration, lookout: Lookout) -> Result<Mapping> {
    let meeting = Meeting { rank, size, timeout, deadline: Instant::now() + timeout, lookout };
    let address = SocketAddrUnix::new_abstract_name(socket_name(name).as_bytes()).map_err(system_error)?;
    loop {
        if rank == 0 {
            let listener = wire::new_socket().map_err(system_error)?;
            match net::bind(&listener, &address) {
                Ok(()) => return host::host(&meeting, listener),
                // Calling the other rank 0 tells it, and its guests, of the clash.
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(system_error(error)),
            }
        }
        let socket = wire::new_socket().map_err(system_error)?;
        if net::connect(&socket, &address).is_ok()
            && let Some(mapping) = meeting.visit(&socket)?
        {
            return Ok(mapping);
        }
        if Instant::now() >= meeting.deadline {
            return Err(meeting.no_host());
        }
        meeting.check()?;
        thread::sleep(RETRY);
    }
}

/// The abstract socket on which rank 0 of the domain `name` listens.
pub fn socket_name(name: &str) -> String {
    format!("coc-ops/{}/{}", super::user(), super::digest(name))
}

fn system_error(error: impl Into<io::Error>) -> Error {
    Error::setup(format!("the ranks' socket or shared memory could not be set up: {}", error.into()))
}

impl Meeting<'_> {
    /// Fails if there is no point in waiting any more.
    fn check(&self) -> Result<()> {
        interrupt::check().and_then(|()| (self.lookout)())
    }

    fn receive(&self, socket: &OwnedFd, deadline: Instant) -> Result<Arrival> {
        loop {
            match wire::receive(socket, deadline.min(Instant::now() + interrupt::INTERVAL)) {
                Arrival::Nothing if Instant::now() < deadline => self.check()?,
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
             is on another host or in another network namespace, or has already met another rank {}",
            self.timeout, self.rank
        ))
        .blame(0)
    }

    /// The guest's side. `None` means that nobody was listening any more, which is worth a retry.
    fn visit(&self, socket: &OwnedFd) -> Result<Option<Mapping>> {
        if wire::own_users_process(socket).is_none() {
            return Err(Error::setup("another user's process listens under this domain's name"));
        }
        let hello = Packet::Hello {
            rank: self.rank as u32,
            size: self.size as u32,
            version: super::VERSION.to_owned(),
        };
        wire::send(socket, &hello, None);
        let (mut seated, mut mapping) = (false, None);
        loop {
            let deadline = self.deadline + if seated { VERDICT_GRACE } else { Duration::ZERO };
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
                Arrival::Packet(..) => return Err(Error::setup("rank 0 broke off the handshake").blame(0)),
                Arrival::Gone | Arrival::Nothing if !seated => return Ok(None),
                Arrival::Gone => return Err(blame::died_in_set_up(0)),
                Arrival::Nothing => return self.give_up(socket),
            }
        }
    }

    /// Asks rank 0, which knows who is missing, to end the meeting.
    fn give_up(&self, socket: &OwnedFd) -> Result<Option<Mapping>> {
        wire::send(socket, &Packet::GiveUp(self.timeout.as_millis() as u64), None);
        match wire::receive(socket, Instant::now() + 2 * VERDICT_GRACE) {
            Arrival::Packet(Packet::Fault(reason), _) => Err(Error::setup(reason)),
            _ => {
                Err(Error::setup(format!("timed out: the ranks did not all join within {:?}", self.timeout)))
            }
        }
    }
}
