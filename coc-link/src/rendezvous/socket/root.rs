//! Rank 0's side of the handshake.

use std::collections::VecDeque;
use std::time::Duration;

use coc_core::{Error, Result, name_ranks};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::wire::{self, Arrival, Packet, Socket};
use super::{Mapping, Meeting, mapping, segment_bytes, system_error};
use crate::peer_errors;

/// Connections that have said nothing yet. Past this the oldest is dropped; a real rank calls again.
const MAX_STRANGERS: usize = 64;
/// After a fault, ranks that are still on their way are told of it for this long.
const LINGER: Duration = Duration::from_millis(if cfg!(fuzzing) { 1 } else { 700 });

struct Guest {
    socket: Socket,
    process: libc::pid_t,
}

struct Reception<'a> {
    meeting: &'a Meeting<'a>,
    strangers: VecDeque<Guest>,
    /// By rank. Rank 0's own place stays empty.
    seated: Vec<Option<Guest>>,
    fault: Option<Error>,
    /// On the meeting's clock.
    deadline: Duration,
    /// Of the first rank whose time is up.
    timeout: Duration,
}

pub(super) fn host(meeting: &Meeting, listener: Socket) -> Result<Mapping> {
    net::listen(&listener, libc::SOMAXCONN).map_err(system_error)?;
    let seated = (0..meeting.size).map(|_| None).collect();
    let mut reception = Reception {
        meeting,
        strangers: VecDeque::new(),
        seated,
        fault: None,
        deadline: meeting.timeout,
        timeout: meeting.timeout,
    };
    // The name is free again before any rank can go on to reuse it.
    reception.await_guests(listener);
    let shared = match reception.fault.take() {
        Some(fault) => Err(fault),
        None => reception.share_segment(),
    };
    let last_word = shared.as_ref().map_or_else(|fault| Packet::Fault(fault.to_string()), |_| Packet::Go);
    reception.guests().for_each(|(_, guest)| wire::send(&guest.socket, &last_word, None));
    shared
}

impl Reception<'_> {
    fn guests(&self) -> impl Iterator<Item = (usize, &Guest)> {
        self.seated.iter().enumerate().filter_map(|(rank, guest)| Some((rank, guest.as_ref()?)))
    }

    fn missing(&self) -> Vec<usize> {
        (1..self.meeting.size).filter(|&rank| self.seated[rank].is_none()).collect()
    }

    fn note(&mut self, fault: Error) {
        self.deadline = self.deadline.min(self.meeting.now() + LINGER);
        self.fault.get_or_insert(fault);
    }

    fn await_guests(&mut self, listener: Socket) {
        while let Some(&first_missing) = self.missing().first() {
            if let Err(cause) = self.meeting.check() {
                return self.note(cause.as_seen_by_peers_of(0));
            }
            if self.meeting.now() >= self.deadline {
                let message = format!(
                    "timed out: {} did not join within {:?}. All ranks must run on this host, as one user, in one \
                     network namespace, with the same domain name and job id{}",
                    name_ranks(self.missing()),
                    self.timeout,
                    self.meeting.advice()
                );
                return self.note(Error::setup(message).with_rank_at_fault(first_missing));
            }
            let guests = self.strangers.iter().chain(self.guests().map(|(_, guest)| guest));
            // A guest that is gone stays readable, so after a fault only newcomers are watched.
            let watched = guests.take(if self.fault.is_some() { self.strangers.len() } else { usize::MAX });
            wire::wait_for_any(
                watched.map(|guest| &guest.socket).chain([&listener]),
                self.deadline.saturating_sub(self.meeting.now()),
            );
            self.accept(&listener);
            for stranger in std::mem::take(&mut self.strangers) {
                self.greet(stranger);
            }
            self.check_seated();
        }
    }

    fn accept(&mut self, listener: &Socket) {
        for _ in 0..MAX_STRANGERS / 2 {
            let socket = match Socket::open(|| {
                net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
            }) {
                Ok(socket) => socket,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
                Err(error) => {
                    self.deadline = self.meeting.now();
                    return self.note(system_error(error));
                }
            };
            if let Some(process) = wire::own_users_process(&socket) {
                if self.strangers.len() == MAX_STRANGERS {
                    self.strangers.pop_front();
                }
                self.strangers.push_back(Guest { socket, process });
            }
        }
    }

    /// Seats a connection that introduces itself as a rank. Anything malformed is dropped.
    fn greet(&mut self, guest: Guest) {
        let (rank, size, version) = match wire::receive(&guest.socket) {
            Arrival::Packet(Packet::Hello { rank, size, version }, _) if rank < size => {
                (rank as usize, size as usize, version)
            }
            Arrival::Nothing => return self.strangers.push_back(guest),
            _ => return,
        };
        let is_taken = rank == 0 || self.seated.get(rank).is_some_and(Option::is_some);
        match peer_errors::clash(rank, size, &version, self.meeting.size, is_taken) {
            Some(fault) => {
                wire::send(&guest.socket, &Packet::Fault(fault.to_string()), None);
                self.note(fault);
            }
            None => {
                wire::send(&guest.socket, &Packet::Seated, None);
                self.seated[rank] = Some(guest);
            }
        }
    }

    /// A seated guest has nothing to say, unless it has died or its own time is up.
    fn check_seated(&mut self) {
        let news = self.guests().find_map(|(rank, guest)| match wire::receive(&guest.socket) {
            Arrival::Nothing => None,
            arrival => Some((rank, arrival)),
        });
        match news {
            Some((_, Arrival::Packet(Packet::GiveUp(timeout), _))) => {
                (self.deadline, self.timeout) = (self.meeting.now(), Duration::from_millis(timeout));
            }
            Some((rank, Arrival::Packet(Packet::Fault(reason), _))) => self.note(failed(rank, &reason)),
            Some((rank, _)) => self.note(peer_errors::died_in_set_up(rank)),
            None => {}
        }
    }

    fn share_segment(&self) -> Result<Mapping> {
        let own_process = rustix::process::getpid().as_raw_pid();
        let processes: Vec<_> = self.guests().map(|(_, guest)| guest.process).chain([own_process]).collect();
        let is_shared = |process| processes.iter().filter(|&&other| other == process).count() > 1;
        let file = mapping::create_file(segment_bytes(self.meeting.size)).map_err(system_error)?;
        let mapping = self.meeting.map(file, is_shared(own_process))?;
        for (_, guest) in self.guests() {
            let welcome = Packet::Welcome { shares_process: is_shared(guest.process) };
            wire::send(&guest.socket, &welcome, Some(mapping.file()));
        }
        let deadline = self.deadline.max(self.meeting.now() + LINGER);
        for (rank, guest) in self.guests() {
            return Err(match self.meeting.receive(&guest.socket, deadline)? {
                Arrival::Packet(Packet::Ready, _) => continue,
                Arrival::Packet(Packet::Fault(reason), _) => failed(rank, &reason),
                Arrival::Gone => peer_errors::died_in_set_up(rank),
                _ => Error::setup(format!("timed out: rank {rank} did not finish the set-up in time"))
                    .with_rank_at_fault(rank),
            });
        }
        Ok(mapping)
    }
}

fn failed(rank: usize, reason: &str) -> Error {
    Error::setup(format!("rank {rank} failed: {reason}")).with_rank_at_fault(rank)
}
