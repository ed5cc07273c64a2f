//! Carries one rank's messages through a session, as a file each.
//!
//! | File | Holds |
//! |---|---|
//! | `round.RANK.N` | a rank's bytes for all-gather N; the last two are kept |
//! | `report.RANK.N` | a rank's Nth report; only the last is kept |
//! | `closed.RANK`, `left.RANK` | that message |
//! | `died.RANK` | nothing; each rank watches the next one's lock, and writes this when it goes |

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use coc_core::{Error, Result, encode};

use super::handshake::{ABANDONED_AFTER, Accepted, DECISION, file_error};
use super::session::Session;
use crate::peer_errors;
use crate::remote::message::ControlMessage;

/// How often a rank that awaits no round looks for bad news.
const IDLE_POLL: Duration = Duration::from_millis(100);
const FASTEST_POLL: Duration = Duration::from_micros(200);

struct FilePoller<'a> {
    session: Session,
    claims: Vec<String>,
    rank: usize,
    /// By rank: the rounds read, or for this rank written.
    rounds: Vec<u64>,
    /// The files about a rank's end that were delivered.
    ends: BTreeSet<String>,
    /// By rank: the number of the last report read, or for this rank written.
    reports: Vec<u64>,
    /// This rank's last question, and when it went out.
    asked: Option<(u64, Instant)>,
    /// The neighbour, once its lock was seen. Only then does a missing lock mean a death.
    watched: Option<usize>,
    last_write: Instant,
    deliver: &'a Sender<Result<(usize, ControlMessage)>>,
}

/// Runs until the channel is dropped or a file cannot be used. The last rank to go removes the session.
pub fn serve(
    folder: &Path,
    Accepted { session, claims, lock }: Accepted,
    rank: usize,
    outgoing: &Receiver<ControlMessage>,
    deliver: &Sender<Result<(usize, ControlMessage)>>,
) {
    let (rounds, reports, last_write) = (vec![0; claims.len()], vec![0; claims.len()], Instant::now());
    let (ends, asked, watched) = Default::default();
    let mut poller =
        FilePoller { session, claims, rank, rounds, ends, reports, asked, watched, last_write, deliver };
    if let Err(error) = poller.carry(outgoing) {
        // The ranks remove no file that is still needed, so a missing one was removed from outside.
        let reason =
            if is_removal(&error) { "the domain's files were removed".into() } else { error.to_string() };
        let _ =
            deliver.send(Err(Error::new(coc_core::ErrorKind::Io, file_error(folder, reason).to_string())));
    }
    drop(lock);
    let Ok(names) = poller.session.list() else { return };
    if !names.contains(DECISION) || (0..poller.claims.len()).all(|rank| is_gone(&names, rank)) {
        poller.session.remove_all();
    }
}

impl FilePoller<'_> {
    fn carry(&mut self, messages: &Receiver<ControlMessage>) -> io::Result<()> {
        let mut last_watch: Option<Instant> = None;
        loop {
            if last_watch.is_none_or(|last| last.elapsed() >= IDLE_POLL) {
                self.watch_neighbour()?;
                last_watch = Some(Instant::now());
            }
            self.collect()?;
            if self.last_write.elapsed() > ABANDONED_AFTER / 10 {
                self.write(&format!("alive.{}", self.rank), &[])?;
            }
            let awaits_round = self.rounds.iter().any(|&read| read < self.rounds[self.rank]);
            let waiting_since =
                if awaits_round { Some(self.last_write) } else { self.asked.map(|asked| asked.1) };
            let nap = waiting_since.map_or(IDLE_POLL, |since| since.elapsed() / 8);
            match messages.recv_timeout(nap.clamp(FASTEST_POLL, IDLE_POLL)) {
                Ok(message) => self.send(&message)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.last_write = Instant::now();
        self.session.write(name, bytes)
    }

    fn send(&mut self, message: &ControlMessage) -> io::Result<()> {
        let (rank, bytes) = (self.rank, encode(message));
        match message {
            ControlMessage::Round(_) => {
                let round = self.rounds[rank];
                self.rounds[rank] += 1;
                // Every peer has sent the last round, and so has read the one before.
                self.session.remove(&format!("round.{rank}.{}", round.wrapping_sub(2)));
                self.write(&format!("round.{rank}.{round}"), &bytes)
            }
            ControlMessage::Report(report) => {
                if report.asked > self.asked.map_or(0, |asked| asked.0) {
                    self.asked = Some((report.asked, Instant::now()));
                }
                self.reports[rank] += 1;
                let number = self.reports[rank];
                self.write(&format!("report.{rank}.{number}"), &bytes)?;
                self.session.remove(&format!("report.{rank}.{}", number - 1));
                Ok(())
            }
            ControlMessage::Closed(_) => self.write(&format!("closed.{rank}"), &bytes),
            ControlMessage::Left { .. } => self.write(&format!("left.{rank}"), &bytes),
        }
    }

    fn watch_neighbour(&mut self) -> io::Result<()> {
        let (session, size) = (&self.session, self.claims.len());
        let mut ring = (1..size).map(|step| (self.rank + step) % size);
        let Some(peer) = ring.find(|&peer| !is_gone(&self.ends, peer)) else { return Ok(()) };
        match session.is_locked(&self.claims[peer]) {
            Some(true) => self.watched = Some(peer),
            // A rank that leaves says so before it unlocks, so the files are listed after the lock is tested.
            Some(false) if self.watched == Some(peer) && !is_gone(&session.list()?, peer) => {
                self.write(&format!("died.{peer}"), &[])?;
            }
            _ => {}
        }
        Ok(())
    }

    fn collect(&mut self) -> io::Result<()> {
        let session = &self.session;
        let mut names = session.list()?;
        let is_end = |name: &&String| ["closed.", "died.", "left."].iter().any(|kind| name.starts_with(kind));
        let mut ends: BTreeSet<_> = names.difference(&self.ends).filter(is_end).cloned().collect();
        if !ends.is_empty() {
            // A listing can miss a file and yet show a later one, so a second finds all that preceded the end.
            names = session.list()?;
            ends.extend(names.difference(&self.ends).filter(|name| name.starts_with("closed.")).cloned());
        }
        if !names.contains(DECISION) {
            return Err(ErrorKind::NotFound.into());
        }
        // A channel that is being dropped no longer listens.
        let deliver =
            |rank, message: Result<ControlMessage>| drop(self.deliver.send(message.map(|it| (rank, it))));
        let (own, size) = (self.rank, self.rounds.len());
        let peer = |digits: &str| digits.parse().ok().filter(|&rank: &usize| rank < size && rank != own);
        for rank in (0..size).filter(|&rank| rank != own) {
            while let Some(name) = names.get(&format!("round.{rank}.{}", self.rounds[rank])) {
                deliver(rank, ControlMessage::from_rank(rank, &session.read(name)?));
                self.rounds[rank] += 1;
            }
        }
        for name in &names {
            if let Some((rank, number)) = name.strip_prefix("report.").and_then(|rest| rest.split_once('.'))
                && let (Some(rank), Ok(number)) = (peer(rank), number.parse())
                && number > self.reports[rank]
            {
                match session.read(name) {
                    // A later report has replaced it.
                    Err(error) if is_removal(&error) => {}
                    bytes => {
                        deliver(rank, ControlMessage::from_rank(rank, &bytes?));
                        self.reports[rank] = number;
                    }
                }
            }
        }
        for name in &ends {
            match name.split_once('.').and_then(|(kind, rank)| Some((kind, peer(rank)?))) {
                Some(("died", rank)) => deliver(rank, Ok(ControlMessage::Closed(peer_errors::died(rank)))),
                Some((_, rank)) => deliver(rank, ControlMessage::from_rank(rank, &session.read(name)?)),
                None => {}
            }
        }
        self.ends.append(&mut ends);
        Ok(())
    }
}

fn is_gone(names: &BTreeSet<String>, rank: usize) -> bool {
    names.contains(&format!("left.{rank}")) || names.contains(&format!("died.{rank}"))
}

fn is_removal(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
}
