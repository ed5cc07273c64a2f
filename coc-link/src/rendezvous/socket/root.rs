//! Rank 0's side of the handshake.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::Duration;

use coc_core::{Error, Result, name_ranks};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::attempt::Attempt;
use super::mapping::{self, Mapping};
use super::wire::{self, Arrival, Packet, Socket, system_error};
use crate::params::JoinParams;
use crate::peer_errors;

/// Connections that have said nothing yet. Past this the oldest is dropped; a real rank connects again.
const MAX_UNIDENTIFIED: usize = 64;
/// After a fault, ranks that are still on their way are told of it for this long.
const LINGER: Duration = Duration::from_millis(if cfg!(fuzzing) { 1 } else { 700 });

struct Peer {
    socket: Socket,
    process: libc::pid_t,
}

struct RootListener<'a> {
    attempt: &'a Attempt<'a>,
    unidentified: VecDeque<Peer>,
    /// By rank. Rank 0's own place stays empty.
    accepted: Vec<Option<Peer>>,
    fault: Option<Error>,
    /// On the attempt's clock.
    deadline: Duration,
    /// What a timeout's message names: that of the first rank to give up.
    timeout: Duration,
}

/// Waits for all ranks on `listener`, and shares a new segment of `bytes` with them.
pub fn serve(attempt: &Attempt, listener: Socket, bytes: usize) -> Result<Mapping> {
    net::listen(&listener, libc::SOMAXCONN).map_err(system_error)?;
    let &JoinParams { size, timeout, .. } = attempt.params;
    let (unidentified, accepted) = (VecDeque::new(), (0..size).map(|_| None).collect());
    let mut root = RootListener { attempt, unidentified, accepted, fault: None, deadline: timeout, timeout };
    // This closes the listener, so its name is free again before any rank can go on to reuse it.
    root.await_peers(listener);
    let shared = root.fault.take().map_or_else(|| root.share_segment(bytes), Err);
    let outcome = shared.as_ref().map_or_else(Packet::fault, |_| Packet::Go);
    root.peers().for_each(|(_, peer)| wire::send(&peer.socket, &outcome, None));
    shared
}

impl RootListener<'_> {
    fn peers(&self) -> impl Iterator<Item = (usize, &Peer)> {
        self.accepted.iter().enumerate().filter_map(|(rank, peer)| Some((rank, peer.as_ref()?)))
    }

    fn missing(&self) -> Vec<usize> {
        (1..self.accepted.len()).filter(|&rank| self.accepted[rank].is_none()).collect()
    }

    fn record_fault(&mut self, fault: Error) {
        self.deadline = self.deadline.min(self.attempt.now() + LINGER);
        self.fault.get_or_insert(fault);
    }

    fn await_peers(&mut self, listener: Socket) {
        while let Some(&first_missing) = self.missing().first() {
            if let Err(cause) = self.attempt.check() {
                return self.record_fault(cause.as_seen_by_peers_of(0));
            }
            if self.attempt.now() >= self.deadline {
                let message = format!(
                    "timed out: {} did not join within {:?}. All ranks must run on this host, as one user, in one \
                     network namespace, with the same domain name and job id{}",
                    name_ranks(self.missing()),
                    self.timeout,
                    self.attempt.advice()
                );
                return self.record_fault(Error::setup(message).with_rank_at_fault(first_missing));
            }
            let peers = self.unidentified.iter().chain(self.peers().map(|(_, peer)| peer));
            // A peer that is gone stays readable, so after a fault only newcomers are watched.
            let watched = peers.take(if self.fault.is_some() { self.unidentified.len() } else { usize::MAX });
            wire::wait_for_any(
                watched.map(|peer| &peer.socket).chain([&listener]),
                self.deadline.saturating_sub(self.attempt.now()),
            );
            self.accept(&listener);
            for peer in std::mem::take(&mut self.unidentified) {
                self.identify(peer);
            }
            self.check_accepted();
        }
    }

    fn accept(&mut self, listener: &Socket) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        for _ in 0..MAX_UNIDENTIFIED / 2 {
            let socket = match Socket::open(|| net::accept_with(listener, flags)) {
                Ok(socket) => socket,
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return,
                Err(error) => {
                    self.deadline = self.attempt.now();
                    return self.record_fault(system_error(error));
                }
            };
            if let Some(process) = wire::own_users_process(&socket) {
                if self.unidentified.len() == MAX_UNIDENTIFIED {
                    self.unidentified.pop_front();
                }
                self.unidentified.push_back(Peer { socket, process });
            }
        }
    }

    /// Accepts a connection that introduces itself as a rank. Anything malformed is dropped.
    fn identify(&mut self, peer: Peer) {
        let claim = match wire::receive(&peer.socket) {
            Arrival::Packet(Packet::Hello(claim), _) if claim.rank < claim.size => claim,
            Arrival::Nothing => return self.unidentified.push_back(peer),
            _ => return,
        };
        let is_taken = claim.rank == 0 || self.accepted.get(claim.rank).is_some_and(Option::is_some);
        match claim.conflict(self.accepted.len(), is_taken) {
            Some(fault) => {
                wire::send(&peer.socket, &Packet::fault(&fault), None);
                self.record_fault(fault);
            }
            None => {
                wire::send(&peer.socket, &Packet::Accepted, None);
                self.accepted[claim.rank] = Some(peer);
            }
        }
    }

    /// An accepted peer sends nothing, unless it has died or its own time is up.
    fn check_accepted(&mut self) {
        let news = self.peers().find_map(|(rank, peer)| match wire::receive(&peer.socket) {
            Arrival::Nothing => None,
            arrival => Some((rank, arrival)),
        });
        match news {
            Some((_, Arrival::Packet(Packet::GiveUp(timeout), _))) => {
                (self.deadline, self.timeout) = (self.attempt.now(), timeout);
            }
            Some((rank, Arrival::Packet(Packet::Fault(reason), _))) => {
                self.record_fault(failed(rank, &reason))
            }
            Some((rank, _)) => self.record_fault(peer_errors::died_in_set_up(rank)),
            None => {}
        }
    }

    fn share_segment(&self, bytes: usize) -> Result<Mapping> {
        let own_process = rustix::process::getpid().as_raw_pid();
        let processes: Vec<_> = self.peers().map(|(_, peer)| peer.process).chain([own_process]).collect();
        let is_shared = |process| processes.iter().filter(|&&other| other == process).count() > 1;
        let file = mapping::create_file(bytes).map_err(system_error)?;
        let mapping = Mapping::new(file, bytes, 0, is_shared(own_process)).map_err(system_error)?;
        for (_, peer) in self.peers() {
            let segment = Packet::Segment { shares_process: is_shared(peer.process) };
            wire::send(&peer.socket, &segment, Some(mapping.file.as_fd()));
        }
        let deadline = self.deadline.max(self.attempt.now() + LINGER);
        for (rank, peer) in self.peers() {
            return Err(match self.attempt.receive(&peer.socket, deadline)? {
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
