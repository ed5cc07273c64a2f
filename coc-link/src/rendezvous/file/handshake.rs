//! How ranks find each other in a shared folder.
//!
//! Rank 0 opens a session under a new random name. Each rank writes a claim, also under a random name, into
//! every session of the domain that has no decision yet, and believes only a decision that names its claim.
//! Both names are new, so nothing that a killed job left can be taken for a living rank.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, fs, io};

use coc_core::limits::MAX_TIMEOUT;
use coc_core::wait::Backoff;
use coc_core::{Error, Result, Stopwatch, decode, encode, name_ranks};

use super::session::{LockedFile, Session};
use crate::identity::{digest, random_token, this_machine, user};
use crate::params::JoinParams;
use crate::peer_errors;
use crate::rendezvous::claim::Claim;

/// The file that holds rank 0's [`Decision`].
pub const DECISION: &str = "decision";
/// The file in which a rank that stops waiting gives its reason.
const GAVE_UP: &str = "gave-up";

const PREFIX: &str = "coc-ops-";
const POLL: Backoff = Backoff::every(Duration::from_millis(10));
/// How long ranks get to arrive after a fault, and again to read of it.
pub const LINGER: Duration = Duration::from_secs(1);
/// A session of living ranks changes more often than this.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// The names of the accepted claims by rank, or the text of a fault.
type Decision = Result<Vec<String>, String>;

/// A rank's place in a session whose ranks have all come.
pub struct Accepted {
    pub session: Session,
    /// The name of each rank's claim, which it keeps locked.
    pub claims: Vec<String>,
    pub lock: LockedFile,
}

struct Handshake<'a> {
    folder: &'a Path,
    params: &'a JoinParams,
    /// How the names of this domain's sessions start.
    prefix: String,
    /// The name of this rank's claim.
    claim: String,
    /// The sessions that hold this claim. `None` marks one that was decided without it.
    visits: HashMap<PathBuf, Option<(Session, LockedFile)>>,
    /// The claims that were seen locked. Only for those does a missing lock mean a death, since some file
    /// systems do not show the locks of other hosts.
    seen_locked: BTreeSet<String>,
    /// Present on rank 0.
    root: Option<RootSession>,
}

/// Rank 0's view of its own session.
struct RootSession {
    session: Session,
    /// By rank; empty until it has come.
    claims: Vec<String>,
    fault: Option<(Error, Stopwatch)>,
}

pub fn file_error(folder: &Path, reason: impl fmt::Display) -> Error {
    Error::setup(format!("the shared folder {} cannot be used: {reason}", folder.display()))
}

/// Another thread keeps the time and sets `is_overdue`, since a stopwatch here would take a slow file server
/// for a stopped process, and not count the wait.
pub fn run(
    folder: &Path,
    params: &JoinParams,
    is_overdue: &AtomicBool,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<Accepted> {
    let prefix = format!("{PREFIX}{}-", digest(&(user(), &params.job, &params.name)));
    let claim = format!("claim.{}.{}.{}", params.rank, this_machine(), random_token());
    let (visits, seen_locked) = Default::default();
    let mut handshake = Handshake { folder, params, prefix, claim, visits, seen_locked, root: None };
    let outcome = match handshake.begin() {
        Ok(()) => POLL.until(|_| handshake.look(is_overdue.load(Ordering::Relaxed), is_cancelled)),
        Err(error) => Err(file_error(folder, error)),
    };
    for (session, _lock) in handshake.visits.into_values().flatten() {
        if let Err(error) = &outcome {
            let _ = session.write(GAVE_UP, error.to_string().as_bytes());
        }
        session.remove(&handshake.claim);
    }
    if let (Some(root), Err(fault)) = (handshake.root, &outcome) {
        root.fail(fault);
    }
    outcome
}

impl Handshake<'_> {
    fn begin(&mut self) -> io::Result<()> {
        fs::create_dir_all(self.folder)?;
        if self.params.rank == 0 {
            let path = self.folder.join(format!("{}{}", self.prefix, random_token()));
            let (session, claims) = (Session::create(&path)?, vec![String::new(); self.params.size]);
            let now = session.changed()?;
            self.root = Some(RootSession { session, claims, fault: None });
            self.visit(path)?;
            self.sweep(now)?;
        }
        Ok(())
    }

    fn look(&mut self, is_overdue: bool, is_cancelled: &dyn Fn() -> bool) -> Result<Option<Accepted>> {
        for path in self.sessions(&self.prefix).map_err(|error| file_error(self.folder, error))? {
            // A visit may fail, since a session may end at any moment.
            let _ = self.visit(path);
        }
        if let Some(root) = &mut self.root {
            root.decide().map_err(|error| file_error(self.folder, error))?.map_or(Ok(()), Err)?;
        }
        if let Some(outcome) = self.read_decisions() {
            return outcome.map(Some);
        }
        self.find_death().map_or(Ok(()), Err)?;
        if is_cancelled() {
            return Err(Error::setup(format!("rank {} broke off the set-up", self.params.rank)));
        }
        if is_overdue {
            let fault = self.root.as_mut().and_then(|root| root.fault.take());
            return Err(fault.map_or_else(|| self.timeout_error(), |(fault, _)| fault));
        }
        Ok(None)
    }

    fn sessions(&self, prefix: &str) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.folder)?.flatten();
        let matching =
            entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        Ok(matching.map(|entry| entry.path()).collect())
    }

    /// Rank 0 visits the other sessions too, so that another process that claims rank 0 learns of the conflict.
    fn visit(&mut self, path: PathBuf) -> io::Result<()> {
        let Entry::Vacant(visit) = self.visits.entry(path) else { return Ok(()) };
        let session = Session::open(visit.key())?;
        if session.list()?.contains(DECISION) {
            visit.insert(None);
        } else {
            let lock = session.write_locked(&self.claim, &encode(&Claim::new(self.params)))?;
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
            let claims = |prefix: &'static str| names.iter().filter(move |name| name.starts_with(prefix));
            let is_free = |claim: &String| session.is_locked(claim) != Some(true);
            // If rank 0 left in good order, ranks on other hosts may still be reading, though no lock shows.
            let was_killed = own_domain.contains(&path)
                && !names.contains("left.0")
                && claims("claim.0.").any(|claim| session.is_locked(claim) == Some(false))
                && (claims("claim.").all(is_free)
                    || !names.contains(DECISION) && claims("claim.0.").all(is_free));
            // A suspended job looks dead from a host that its locks do not reach, but never from its own.
            let died_here = |claim: &String| {
                let has_left = rank_of(claim).is_some_and(|rank| names.contains(&format!("left.{rank}")));
                claim.contains(&machine) && !has_left && session.is_locked(claim) == Some(false)
            };
            let max_age = if claims("claim.").any(died_here) { ABANDONED_AFTER } else { MAX_TIMEOUT };
            let is_old = now.duration_since(changed).is_ok_and(|age| age > max_age);
            if was_killed || is_old && claims("claim.").all(is_free) {
                session.remove_all();
            }
        }
        Ok(())
    }

    fn read_decisions(&mut self) -> Option<Result<Accepted>> {
        self.visits.values_mut().find_map(|visit| {
            let (session, _) = visit.as_ref()?;
            let decision = session.list().ok()?.contains(DECISION).then(|| session.read(DECISION).ok())??;
            let (session, lock) = visit.take()?;
            match decode::<Decision>(&decision) {
                Some(Ok(claims))
                    if claims.len() == self.params.size && claims[self.params.rank] == self.claim =>
                {
                    Some(Ok(Accepted { session, claims, lock }))
                }
                other => {
                    session.remove(&self.claim);
                    other?.err().map(|fault| Err(Error::setup(fault)))
                }
            }
        })
    }

    /// Rank 0 watches all claims, and the others watch rank 0's.
    fn find_death(&mut self) -> Option<Error> {
        let is_watched =
            |claim: &String| rank_of(claim).is_some_and(|rank| rank == 0 || self.params.rank == 0);
        for (session, _) in self.visits.values().flatten() {
            for claim in session.list().unwrap_or_default().into_iter().filter(is_watched) {
                let is_locked = session.is_locked(&claim);
                // A living rank unlocks only after a decision, or after it has removed its claim.
                let is_due = |names: BTreeSet<String>| names.contains(&claim) && !names.contains(DECISION);
                if is_locked == Some(true) {
                    self.seen_locked.insert(claim);
                } else if is_locked.is_some()
                    && self.seen_locked.contains(&claim)
                    && session.list().is_ok_and(is_due)
                {
                    return rank_of(&claim).map(peer_errors::died_in_set_up);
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
        let mut missing: Vec<_> = (0..self.params.size).filter(|&rank| !has_come(rank)).collect();
        if missing.is_empty() || !has_come(0) {
            missing = vec![0];
        }
        let message = format!(
            "timed out: {} did not join within {:?}. All ranks must see the same folder {}, as one user, with \
             the same domain name and job id",
            name_ranks(missing.iter().copied()),
            self.params.timeout,
            self.folder.display()
        );
        Error::setup(message).with_rank_at_fault(missing[0])
    }
}

fn rank_of(claim: &str) -> Option<usize> {
    claim.strip_prefix("claim.")?.split_once('.')?.0.parse().ok()
}

impl RootSession {
    /// Reads the new claims, and writes the decision once all ranks have come. Returns the fault that ends the
    /// handshake, if there is one.
    fn decide(&mut self) -> io::Result<Option<Error>> {
        let names = self.session.list()?;
        for (rank, name) in names.iter().filter_map(|name| Some((rank_of(name)?, name))) {
            if self.claims.get(rank) == Some(name) {
                continue;
            }
            let Some(claim) = self.session.read(name).ok().and_then(|bytes| decode::<Claim>(&bytes)) else {
                continue;
            };
            let is_taken = self.claims.get(rank).is_none_or(|other| !other.is_empty());
            if let Some(fault) = claim.conflict(self.claims.len(), is_taken) {
                self.fault.get_or_insert((fault, Stopwatch::start()));
            }
            if !is_taken {
                self.claims[rank].clone_from(name);
            }
        }
        let all_have_come = self.claims.iter().all(|claim| !claim.is_empty());
        if let Some((fault, since)) = &mut self.fault {
            return Ok((all_have_come || since.elapsed() >= LINGER).then(|| fault.clone()));
        }
        if names.contains(GAVE_UP) {
            return Ok(Some(Error::setup(String::from_utf8_lossy(&self.session.read(GAVE_UP)?))));
        }
        if all_have_come {
            self.session.write(DECISION, &encode(&Decision::Ok(self.claims.clone())))?;
        }
        Ok(None)
    }

    /// Tells the other ranks of the fault, and removes the session once they have gone.
    fn fail(self, fault: &Error) {
        let _ = self.session.write(DECISION, &encode(&Decision::Err(fault.to_string())));
        let has_claims =
            || self.session.list().is_ok_and(|names| names.iter().any(|name| rank_of(name).is_some()));
        let _ = POLL.poll_for(LINGER, |_| Ok(!has_claims()));
        self.session.remove_all();
    }
}
