//! How ranks find each other in a shared folder.
//!
//! Rank 0 opens a session under a new random name. Each rank takes a seat, also under a random name,
//! in every session of the domain that has no verdict yet, and believes only a verdict that names its
//! seat. Both names are new, so nothing that a killed job left can be taken for a living rank.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use coc_core::limits::MAX_TIMEOUT;
use coc_core::{Error, Result, Stopwatch, name_ranks};

use super::session::{Lock, Session};
use super::{JoinParams, file_error};
use crate::identity::{VERSION, digest, user};
use crate::{peer_errors, random_token, this_machine};

pub const VERDICT: &str = "verdict";
const GAVE_UP: &str = "gave-up";
/// A verdict is this and the seats in rank order, a line each, or else the text of a fault.
const GO: &str = "go\n";

const PREFIX: &str = "coc-ops-";
const POLL: Duration = Duration::from_millis(10);
/// How long ranks get to arrive after a fault, and again to read of it.
pub const LINGER: Duration = Duration::from_secs(1);
/// A session of living ranks changes more often than this.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// A rank's place in a session whose ranks have all come.
pub struct Seated {
    pub session: Session,
    /// The name of each rank's seat, which it keeps locked.
    pub seats: Vec<String>,
    pub lock: Lock,
}

struct Meeting<'a> {
    folder: &'a Path,
    ticket: &'a JoinParams,
    /// How the names of this domain's sessions start.
    prefix: String,
    seat: String,
    /// `None` for a session that is another's, or over.
    visits: HashMap<PathBuf, Option<(Session, Lock)>>,
    /// The seats whose locks have shown here, so that their absence means something.
    seen_held: BTreeSet<String>,
}

/// Rank 0's view of its own session.
struct Reception {
    session: Session,
    /// By rank; empty until it has come.
    seats: Vec<String>,
    fault: Option<(Error, Stopwatch)>,
}

/// The caller keeps the time, since a slow file server would look like a pause here.
pub fn meet(
    folder: &Path,
    ticket: &JoinParams,
    is_overdue: &AtomicBool,
    is_called_off: &dyn Fn() -> bool,
) -> Result<Seated> {
    let prefix = format!("{PREFIX}{}-", digest(&format!("{} {}", user(), ticket.name)));
    let seat = format!("seat.{}.{}.{}", ticket.rank, this_machine(), random_token());
    let mut meeting =
        Meeting { folder, ticket, prefix, seat, visits: HashMap::new(), seen_held: BTreeSet::new() };
    let mut reception = None;
    let outcome = meeting
        .run(&mut reception, is_overdue, is_called_off)
        .unwrap_or_else(|error| Err(file_error(folder, &error)));
    for (session, _) in meeting.visits.values().flatten() {
        if let Err(error) = &outcome {
            let _ = session.write(GAVE_UP, error.to_string().as_bytes());
        }
        session.remove(&meeting.seat);
    }
    drop(meeting);
    if let (Some(reception), Err(fault)) = (reception, &outcome) {
        reception.dismiss(fault);
    }
    outcome
}

impl Meeting<'_> {
    fn run(
        &mut self,
        reception: &mut Option<Reception>,
        is_overdue: &AtomicBool,
        is_called_off: &dyn Fn() -> bool,
    ) -> io::Result<Result<Seated>> {
        fs::create_dir_all(self.folder)?;
        if self.ticket.rank == 0 {
            let path = self.folder.join(format!("{}{}", self.prefix, random_token()));
            let (session, seats) = (Session::create(&path)?, vec![String::new(); self.ticket.size]);
            let now = session.changed()?;
            *reception = Some(Reception { session, seats, fault: None });
            self.visit(path)?;
            self.sweep(now)?;
        }
        loop {
            let is_overdue = is_overdue.load(Ordering::Relaxed);
            for path in self.sessions(&self.prefix)? {
                // A session may end at any moment.
                let _ = self.visit(path);
            }
            if let Some(Err(fault)) = reception.as_mut().map(|it| it.receive(self.ticket)).transpose()? {
                return Ok(Err(fault));
            }
            if let Some(outcome) = self.read_verdicts() {
                return Ok(outcome);
            }
            if let Some(fault) = self.find_death() {
                return Ok(Err(fault));
            }
            if is_called_off() {
                return Ok(Err(Error::setup(format!("rank {} broke off the set-up", self.ticket.rank))));
            }
            if is_overdue {
                let fault = reception.as_mut().and_then(|reception| reception.fault.take());
                return Ok(Err(fault.map_or_else(|| self.timeout_error(), |(fault, _)| fault)));
            }
            thread::sleep(POLL);
        }
    }

    fn sessions(&self, prefix: &str) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.folder)?.flatten();
        let matching =
            entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        Ok(matching.map(|entry| entry.path()).collect())
    }

    /// A rank 0 visits other sessions too, which tells a living rival of the clash.
    fn visit(&mut self, path: PathBuf) -> io::Result<()> {
        let Entry::Vacant(visit) = self.visits.entry(path) else { return Ok(()) };
        let session = Session::open(visit.key())?;
        if session.list()?.contains(VERDICT) {
            visit.insert(None);
        } else {
            let lock =
                session.write_and_hold(&self.seat, format!("{} {VERSION}", self.ticket.size).as_bytes())?;
            visit.insert(Some((session, lock)));
        }
        Ok(())
    }

    /// Removes what killed jobs of this user left: this domain's at once, others' after a while.
    fn sweep(&self, now: std::time::SystemTime) -> io::Result<()> {
        let (own_domain, machine) = (self.sessions(&self.prefix)?, this_machine());
        for path in self.sessions(PREFIX)?.into_iter().filter(|path| !self.visits.contains_key(path)) {
            let is_session = path.file_name().is_some_and(|name| name.len() == self.prefix.len() + 32);
            let Some(session) = Session::open(&path).ok().filter(|_| is_session) else { continue };
            let (Ok(names), Ok(changed)) = (session.list(), session.changed()) else { continue };
            let seats = |prefix: &'static str| names.iter().filter(move |name| name.starts_with(prefix));
            let is_free = |seat: &String| session.is_held(seat) != Some(true);
            // Where rank 0 left in good order, the others may still be reading, behind locks that do not show.
            let was_killed = own_domain.contains(&path)
                && !names.contains("left.0")
                && seats("seat.0.").any(|seat| session.is_held(seat) == Some(false))
                && (seats("seat.").all(is_free) || !names.contains(VERDICT) && seats("seat.0.").all(is_free));
            // A suspended job looks dead from a host that its locks do not reach, but never from its own.
            let died_here = |seat: &String| {
                let has_left = rank_of(seat).is_some_and(|rank| names.contains(&format!("left.{rank}")));
                seat.contains(&machine) && !has_left && session.is_held(seat) == Some(false)
            };
            let patience = if seats("seat.").any(died_here) { ABANDONED_AFTER } else { MAX_TIMEOUT };
            let is_old = now.duration_since(changed).is_ok_and(|age| age > patience);
            if was_killed || is_old && seats("seat.").all(is_free) {
                session.remove_all();
            }
        }
        Ok(())
    }

    fn read_verdicts(&mut self) -> Option<Result<Seated>> {
        self.visits.values_mut().find_map(|visit| {
            let (session, _) = visit.as_ref()?;
            let verdict = session.list().ok()?.contains(VERDICT).then(|| session.read(VERDICT).ok())??;
            let ((session, lock), verdict) = (visit.take()?, String::from_utf8_lossy(&verdict));
            let seats: Option<Vec<_>> =
                verdict.strip_prefix(GO).map(|seats| seats.lines().map(String::from).collect());
            match seats {
                Some(seats) if seats.len() == self.ticket.size && seats[self.ticket.rank] == self.seat => {
                    Some(Ok(Seated { session, seats, lock }))
                }
                _ => {
                    session.remove(&self.seat);
                    seats.is_none().then(|| Err(Error::setup(verdict)))
                }
            }
        })
    }

    /// Rank 0 watches all seats, and the others watch its.
    fn find_death(&mut self) -> Option<Error> {
        let is_watched = |seat: &String| rank_of(seat).is_some_and(|rank| rank == 0 || self.ticket.rank == 0);
        for (session, _) in self.visits.values().flatten() {
            for seat in session.list().unwrap_or_default().into_iter().filter(is_watched) {
                let is_held = session.is_held(&seat);
                // A living rank lets go only after a verdict, or after it has removed its seat.
                let is_due = |names: BTreeSet<String>| names.contains(&seat) && !names.contains(VERDICT);
                if is_held == Some(true) {
                    self.seen_held.insert(seat);
                } else if is_held.is_some()
                    && self.seen_held.contains(&seat)
                    && session.list().is_ok_and(is_due)
                {
                    return rank_of(&seat).map(peer_errors::died_in_set_up);
                }
            }
        }
        None
    }

    fn timeout_error(&self) -> Error {
        let listings = self
            .visits
            .values()
            .flatten()
            .filter_map(|(session, _)| Some((session.changed().ok()?, session.list().ok()?)));
        let names = listings.max().map(|(_, names)| names).unwrap_or_default();
        let has_come = |rank: usize| names.iter().any(|name| rank_of(name) == Some(rank));
        let mut missing: Vec<_> = (0..self.ticket.size).filter(|&rank| !has_come(rank)).collect();
        if missing.is_empty() || !has_come(0) {
            missing = vec![0];
        }
        let message = format!(
            "timed out: {} did not join within {:?}. All ranks must see the same folder {}, as one user, with \
             the same domain name and job id",
            name_ranks(missing.iter().copied()),
            self.ticket.timeout,
            self.folder.display()
        );
        Error::setup(message).with_rank_at_fault(missing[0])
    }
}

fn rank_of(seat: &str) -> Option<usize> {
    seat.strip_prefix("seat.")?.split_once('.')?.0.parse().ok()
}

impl Reception {
    /// Seats those who have come, and gives the verdict once all have.
    fn receive(&mut self, ticket: &JoinParams) -> io::Result<Result<()>> {
        let names = self.session.list()?;
        for (rank, name) in names.iter().filter_map(|name| Some((rank_of(name)?, name))) {
            if self.seats.get(rank) == Some(name) {
                continue;
            }
            let Ok(claim) = self.session.read(name).map(String::from_utf8) else { continue };
            let claim = claim.unwrap_or_default();
            let Some((Ok(size), version)) = claim.split_once(' ').map(|(size, rest)| (size.parse(), rest))
            else {
                continue;
            };
            let is_taken = self.seats.get(rank).is_none_or(|seat| !seat.is_empty());
            if let Some(fault) = peer_errors::clash(rank, size, version, ticket.size, is_taken) {
                self.fault.get_or_insert((fault, Stopwatch::start()));
            }
            if !is_taken {
                self.seats[rank].clone_from(name);
            }
        }
        let all_have_come = self.seats.iter().all(|seat| !seat.is_empty());
        let has_lingered = self.fault.as_mut().is_some_and(|(_, since)| since.elapsed() >= LINGER);
        match &self.fault {
            Some((fault, _)) if all_have_come || has_lingered => {
                return Ok(Err(fault.clone()));
            }
            None if names.contains(GAVE_UP) => {
                return Ok(Err(Error::setup(String::from_utf8_lossy(&self.session.read(GAVE_UP)?))));
            }
            None if all_have_come => {
                self.session.write(VERDICT, format!("{GO}{}", self.seats.join("\n")).as_bytes())?
            }
            _ => {}
        }
        Ok(Ok(()))
    }

    /// Tells the guests of the fault, and removes the session once they have gone.
    fn dismiss(self, fault: &Error) {
        let _ = self.session.write(VERDICT, fault.to_string().as_bytes());
        let mut waited = Stopwatch::start();
        let has_guests =
            || self.session.list().is_ok_and(|names| names.iter().any(|name| rank_of(name).is_some()));
        while has_guests() && waited.elapsed() < LINGER {
            thread::sleep(POLL);
        }
        self.session.remove_all();
    }
}
