//! A rank's end of a shared segment: rounds with deadlines, failure, and the control messages.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, thread};

use coc_core::{
    Deadline, Error, ErrorKind, Link, Op, Result, SharedStages, Signature, Stage, StageStep, TensorPath,
    interrupt, wait,
};

use super::rounds::{Flag, InlinePayload, Rounds};
use super::segment::{Backing, RankState, Segment, ThreadSegment, slot_bytes};
use super::signatures::Ring;
use crate::adaptive_yield::AdaptiveYield;
use crate::params::CancelCheck;
use crate::peer_errors::{self, CallName};

/// With a core for each rank, a peer is usually this close behind.
const SPIN: Duration = Duration::from_micros(30);
/// Until then the core is offered to others, which is cheaper than being woken.
const YIELD: Duration = Duration::from_micros(300);
/// How often a sleeper looks for dead peers.
const POLL: Duration = Duration::from_millis(20);

/// No signature starts with this word, so bytes are never taken for a call.
const BYTES_NOTE: u32 = u32::MAX;

/// The link, and the CPU backend's transport, among the ranks of one host.
pub struct ShmLink {
    segment: Segment,
    rank: usize,
    timeout: Duration,
    spin: Duration,
    yielder: AdaptiveYield,
    /// The last round that this rank published. Its lock is the right to use the stages.
    round: Mutex<u32>,
    closing: Once,
}

/// The sole use of a link's rounds, for the length of one collective.
pub(crate) struct Session<'a> {
    link: &'a ShmLink,
    round: MutexGuard<'a, u32>,
}

impl ShmLink {
    /// The links of `size` threads, by rank.
    pub fn for_threads(size: usize, timeout: Duration) -> Result<Vec<Self>> {
        let room = ThreadSegment::new(size)?;
        Ok((0..size).map(|rank| Self::new(Backing::Threads(room.clone()), rank, size, timeout)).collect())
    }

    /// Meets the processes of this user and host that give the same `name`.
    pub fn meet(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        Self::meet_with_lookout(name, rank, size, timeout, &|| Ok(()))
    }

    /// As `meet`, for process `job.0` of a job of `job.1`, in which other groups may give the same `name`.
    pub fn meet_in_job(
        name: &str,
        rank: usize,
        size: usize,
        job: (usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        #[cfg(target_os = "linux")]
        if job.1 > size && size > 1 {
            let mapping = crate::rendezvous::socket::meet_in_job(name, (rank, size), job, timeout)?;
            return Ok(Self::new(Backing::Processes(mapping), rank, size, timeout));
        }
        let _ = job;
        Self::meet(name, rank, size, timeout)
    }

    /// As `meet`, for ranks that already have a link, whose failure ends the wait.
    pub(crate) fn meet_within(parent: &dyn Link, name: &str, rank: usize, size: usize) -> Result<Self> {
        let lookout = || parent.failure().map_or(Ok(()), Err);
        Self::meet_with_lookout(name, rank, size, parent.timeout(), &lookout)
            .map_err(|error| peer_errors::within(parent, error))
    }

    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    fn meet_with_lookout(
        name: &str,
        rank: usize,
        size: usize,
        timeout: Duration,
        lookout: CancelCheck,
    ) -> Result<Self> {
        #[cfg(target_os = "linux")]
        return crate::rendezvous::socket::meet(name, rank, size, timeout, lookout)
            .map(|mapping| Self::new(Backing::Processes(mapping), rank, size, timeout));
        #[cfg(not(target_os = "linux"))]
        Err(Error::unsupported("ranks can be processes only on Linux; use a domain of threads"))
    }

    fn new(home: Backing, rank: usize, size: usize, timeout: Duration) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let spin = if size <= cores { SPIN } else { Duration::ZERO };
        Self {
            segment: Segment::new(home, size),
            rank,
            timeout,
            spin,
            yielder: AdaptiveYield::default(),
            round: Mutex::new(0),
            closing: Once::new(),
        }
    }

    /// Sets how long a wait may last.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    pub(crate) fn stage(&self, round: u32) -> Stage {
        Stage { start: self.segment.stage(round), slot_bytes: self.slot_bytes() }
    }

    /// Fails on a closed domain, whose stages peers may be using out of step.
    pub(crate) fn session(&self) -> Result<Session<'_>> {
        let round = self.round.lock().unwrap_or_else(PoisonError::into_inner);
        self.known_failure().map_or(Ok(Session { link: self, round }), Err)
    }

    fn seat(&self) -> &RankState {
        &self.segment.seats()[self.rank]
    }

    fn peers(&self) -> impl Iterator<Item = (usize, &RankState)> {
        self.segment.seats().iter().enumerate().filter(|&(rank, _)| rank != self.rank)
    }

    fn peers_rings(&self) -> impl Iterator<Item = (usize, Ring<'_>)> {
        self.peers().map(|(rank, _)| (rank, self.segment.ring(rank)))
    }

    fn call(&self) -> CallName {
        let RankState { calls, op, .. } = self.seat();
        CallName { number: calls.load(Ordering::Relaxed), op: op.load(Ordering::Relaxed) }
    }

    /// Closes the domain, and returns the cause that came first.
    fn fail(&self, cause: Error) -> Error {
        self.close(&cause);
        self.known_failure().unwrap_or(cause)
    }

    /// Looks for a peer that died, or that left although `is_owing` holds for it.
    fn find_failure(&self, is_owing: impl Fn(&RankState) -> bool) -> Option<Error> {
        let has_left = |seat: &RankState| seat.left.load(Ordering::Acquire) != 0;
        // In this order, since a rank says that it leaves before it goes.
        let dead = || self.peers().find(|&(rank, seat)| self.segment.is_gone(rank) && !has_left(seat));
        let left = || self.peers().find(|&(_, seat)| has_left(seat) && is_owing(seat));
        // A death comes first: it may be why another rank left.
        (self.known_failure())
            .or_else(|| dead().map(|(rank, _)| peer_errors::died(rank)))
            .or_else(|| left().map(|(rank, _)| peer_errors::left(rank, self.call())))
    }

    fn timeout_error(&self, is_late: impl Fn(&RankState) -> bool) -> Error {
        let calls = self.seat().calls.load(Ordering::Relaxed);
        let ranks_where = |test: &dyn Fn(&RankState) -> bool| -> Vec<usize> {
            self.peers().filter(|(_, seat)| test(seat)).map(|(rank, _)| rank).collect()
        };
        let absent = ranks_where(&|seat| seat.calls.load(Ordering::Relaxed) < calls);
        peer_errors::timeout(self.rank, self.call(), self.timeout, absent, ranks_where(&is_late))
    }

    #[cold]
    fn wait_for(
        &self,
        peer: &RankState,
        round: u32,
        started: Instant,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let is_late = |seat: &RankState| !seat.flag.has_reached(round);
        let mut slept = false;
        while is_late(peer) {
            let waited = started.elapsed();
            if waited < self.spin {
                hint::spin_loop();
            } else if !(waited < YIELD && self.yielder.try_yield(started + waited)) {
                // Looking for dead peers takes system calls, which a short sleep is spared.
                let failure = if slept { self.find_failure(is_late) } else { self.known_failure() };
                let is_overdue = slept && deadline.has_passed(self.peers_progress());
                let failure = failure.or_else(|| is_overdue.then(|| self.timeout_error(is_late)));
                let failure = failure.or_else(|| interrupt::check().err());
                // What failed may have come after this round, which then still counts.
                if let Some(cause) = failure.filter(|_| is_late(peer)) {
                    return Err(self.fail(cause));
                }
                peer.flag.sleep(round, |seen| self.segment.sleep(&peer.flag.round, seen, POLL));
                slept = true;
            }
        }
        Ok(())
    }

    fn split_threads(&self, room: &ThreadSegment, members: &[usize]) -> Result<Backing> {
        let children = || room.children.lock().unwrap_or_else(PoisonError::into_inner);
        if members[0] == self.rank {
            children().insert(self.rank, ThreadSegment::new(members.len())?);
        }
        self.all_gather(&[])?;
        let child = children().get(&members[0]).cloned();
        self.all_gather(&[])?;
        children().remove(&self.rank);
        child
            .map(Backing::Threads)
            .ok_or_else(|| Error::setup("the ranks disagree on the members of a split"))
    }
}

impl Session<'_> {
    /// The stage of the next round, of which this rank may write its part.
    pub fn next_stage(&mut self) -> Stage {
        self.link.stage(self.next_round())
    }

    /// Publishes the next round with `note` and waits for it. Returns every rank's note.
    pub fn trade_notes(&mut self, note: InlinePayload) -> Result<impl Iterator<Item = InlinePayload>> {
        let round = self.trade(note)?;
        Ok(self.link.segment.seats().iter().map(move |seat| seat.flag.read_note(round)))
    }
}

impl Rounds for Session<'_> {
    type Error = Error;

    fn last_round(&mut self) -> &mut u32 {
        &mut self.round
    }

    fn own_flag(&self) -> &Flag {
        &self.link.seat().flag
    }

    fn wake(&self) {
        self.link.segment.wake(&self.own_flag().round);
    }

    fn wait(&self, round: u32) -> Result<()> {
        let (mut started, mut deadline) = (None, Deadline::new(self.link.timeout));
        for (_, peer) in self.link.peers().filter(|(_, peer)| !peer.flag.has_reached(round)) {
            self.link.wait_for(peer, round, *started.get_or_insert_with(Instant::now), &mut deadline)?;
        }
        Ok(())
    }
}

impl Link for ShmLink {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.segment.seats().len()
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn on_one_host(&self) -> bool {
        true
    }

    fn all_gather(&self, mut bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut session = self.session()?;
        let mut all = vec![Vec::new(); self.size()];
        let mut more = true;
        while more {
            let stage = session.next_stage();
            let (now, later) = bytes.split_at(bytes.len().min(stage.slot_bytes));
            // SAFETY: the slot is this rank's to write until the round is published, and `now` fits it.
            unsafe { stage.slot(self.rank).copy_from_nonoverlapping(now.as_ptr(), now.len()) };
            bytes = later;
            more = false;
            let notes =
                session.trade_notes(payload([BYTES_NOTE, now.len() as u32, u32::from(!later.is_empty())]))?;
            for (rank, [kind, len, has_more, ..]) in notes.enumerate() {
                if kind != BYTES_NOTE || len as usize > stage.slot_bytes {
                    let message =
                        format!("rank {rank} made a call while rank {} was setting one up", self.rank);
                    return Err(self.fail(Error::new(ErrorKind::Mismatch, message)));
                }
                // SAFETY: the round is complete, so its slots are only read, and `len` is within one.
                all[rank]
                    .extend_from_slice(unsafe { std::slice::from_raw_parts(stage.slot(rank), len as usize) });
                more |= has_more != 0;
            }
        }
        Ok(all)
    }

    fn share_signature(&self, own: Signature, all: &mut [Signature]) -> Result<()> {
        let mut session = self.session()?;
        all.iter_mut()
            .zip(session.trade_notes(own.to_words())?)
            .for_each(|(slot, note)| *slot = Signature::from_words(note));
        Ok(())
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Link>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| Error::invalid("a rank must be a member of its part of a split"))?;
        Ok(Arc::new(match &self.segment.home {
            Backing::Threads(room) => {
                Self::new(self.split_threads(room, members)?, rank, members.len(), self.timeout)
            }
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                let names = self.all_gather(crate::identity::random_token().as_bytes())?;
                Self::meet_within(self, &String::from_utf8_lossy(&names[members[0]]), rank, members.len())?
            }
        }))
    }

    fn tensor_path(self: Arc<Self>) -> Option<TensorPath> {
        Some(TensorPath::SharedMemory(self))
    }

    fn enter(&self, op: Op) {
        let RankState { calls, op: last_op, .. } = self.seat();
        last_op.store(op as u32, Ordering::Relaxed);
        calls.store(calls.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    fn post_signature(&self, own: Signature) -> Result<()> {
        let ring = self.segment.ring(self.rank);
        let has_room = || self.peers_rings().all(|(_, peer)| !ring.is_a_lap_ahead_of(&peer));
        if !has_room() {
            wait::poll(self, || Ok(has_room())).map_err(|error| self.fail(error))?;
        }
        let compare = |rank, theirs| Signature::compare_posts((self.rank, own), (rank, theirs), self.size());
        ring.post(own, self.peers_rings(), compare).map_err(|error| self.fail(error))
    }

    fn is_confirmed(&self) -> bool {
        self.peers_rings().all(|(_, peer)| self.segment.ring(self.rank).is_confirmed_by(&peer))
    }

    fn note_progress(&self) {
        self.seat().progress.fetch_add(1, Ordering::Relaxed);
    }

    fn peers_progress(&self) -> u64 {
        self.peers().fold(0, |sum, (_, seat)| sum.wrapping_add(seat.progress.load(Ordering::Relaxed)))
    }

    fn known_failure(&self) -> Option<Error> {
        let (closer, cause) = self.segment.closure()?;
        Some(if closer == self.rank { cause } else { cause.as_seen_by_peers_of(closer) })
    }

    fn failure(&self) -> Option<Error> {
        let calls = |seat: &RankState| seat.calls.load(Ordering::Relaxed);
        self.find_failure(|seat| calls(seat) < calls(self.seat())).map(|cause| self.fail(cause))
    }

    fn overdue(&self) -> Error {
        self.timeout_error(|_| false)
    }

    fn close(&self, cause: &Error) {
        self.closing.call_once(|| self.segment.close(self.rank, cause));
        for seat in self.segment.seats().iter().filter(|seat| seat.flag.sleepers.load(Ordering::Relaxed) != 0)
        {
            self.segment.wake(&seat.flag.round);
        }
    }
}

impl SharedStages for ShmLink {
    fn slot_bytes(&self) -> usize {
        slot_bytes(self.size())
    }

    fn run_pipelined(
        &self,
        rounds: usize,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()> {
        self.session()?.run_ahead(rounds, |step, index, round| work(step, index, self.stage(round)))
    }

    fn run_at_least(&self, rounds: usize, work: &mut dyn FnMut(StageStep, usize, Stage)) -> Result<()> {
        let mut session = self.session()?;
        let (mut index, mut more) = (0, true);
        while more {
            let stage = session.next_stage();
            work(StageStep::Fill, index, stage);
            more =
                session.trade_notes(payload([u32::from(index + 1 < rounds)]))?.any(|theirs| theirs[0] != 0);
            work(StageStep::Drain, index, stage);
            index += 1;
        }
        Ok(())
    }
}

/// `words`, and zeros after them.
fn payload<const N: usize>(words: [u32; N]) -> InlinePayload {
    std::array::from_fn(|index| words.get(index).copied().unwrap_or(0))
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if thread::panicking() {
            self.close(&Error::panicked(self.rank));
        }
        self.seat().left.store(1, Ordering::Release);
    }
}
