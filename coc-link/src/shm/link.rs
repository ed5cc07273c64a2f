//! A rank's end of a shared segment: rounds with deadlines, failure, and what the rounds carry.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{hint, thread};

use coc_core::schedule::Buffers;
use coc_core::{
    Deadline, Error, ErrorKind, Link, Message, Op, Result, SharedStages, Signature, Stage, StageStep,
    Transport, interrupt, wait,
};
use parking_lot::{Mutex, MutexGuard};

use super::rounds::{Bell, Flag, InlinePayload, Rounds};
use super::segment::{Backing, RankState, Segment, ThreadSegment, slot_bytes};
use super::signatures::SignatureRing;
use super::transport::exchange_messages;
use crate::adaptive_yield::AdaptiveYield;
use crate::params::{CancelCheck, JoinParams};
use crate::peer_errors;

/// How long a wait spins if no peer is on its core. A peer is then usually no further behind.
const SPIN: Duration = Duration::from_micros(30);
/// Until a wait has lasted this long it yields the core, which is cheaper than being woken.
const YIELD: Duration = Duration::from_micros(300);
/// How often a sleeper looks for dead peers.
const POLL: Duration = Duration::from_millis(20);
/// The peers that it then asks about. Each takes a system call, so the ranks of a large domain share that work.
const PEERS_PER_POLL: usize = 8;
/// It asks about more if it would take longer than this many polls to ask about all.
const POLLS_FOR_ALL: usize = 32;

/// The first word of an all-gather's payload. No signature starts with it, so it is never taken for a call.
const BYTES_MARKER: u32 = u32::MAX;

/// The link among the ranks of one host. Its stages also carry the CPU backend's tensors.
pub struct ShmLink {
    segment: Segment,
    rank: usize,
    timeout_nanos: AtomicU64,
    adaptive_yield: AdaptiveYield,
    /// A collective holds it, as the right to use the rounds and their stages.
    rounds_lock: Mutex<()>,
    last_round: AtomicU32,
    closing: Once,
}

impl ShmLink {
    /// The links of `size` threads, by rank.
    pub fn for_threads(size: usize, timeout: Duration) -> Result<Vec<Self>> {
        let threads = ThreadSegment::new(size)?;
        Ok((0..size).map(|rank| Self::new(Backing::Threads(threads.clone()), rank, size, timeout)).collect())
    }

    /// Collective: connects the processes of this user and host that give the same job id and name.
    #[cfg(target_os = "linux")]
    pub(crate) fn connect(params: &JoinParams, cancel: CancelCheck) -> Result<Self> {
        let mapping =
            crate::rendezvous::socket::connect(params, cancel, super::segment::segment_bytes(params.size))?;
        Ok(Self::new(Backing::Processes(mapping), params.rank, params.size, params.timeout))
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn connect(_: &JoinParams, _: CancelCheck) -> Result<Self> {
        Err(peer_errors::processes_need_linux())
    }

    /// As `connect`, for `members` of `parent` that have agreed on a random `token`.
    pub(crate) fn connect_within(parent: &dyn Link, members: &[usize], token: &str) -> Result<Self> {
        let params = JoinParams::within(parent, members, token)?;
        peer_errors::within(parent, |cancel| Self::connect(&params, cancel))
    }

    fn new(backing: Backing, rank: usize, size: usize, timeout: Duration) -> Self {
        let (adaptive_yield, rounds_lock, last_round) = Default::default();
        let segment = Segment::new(backing, size);
        // A guess, which stands where the system does not tell.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        segment.states()[rank].core.store((rank % cores) as u32, Ordering::Relaxed);
        let (timeout_nanos, closing) = (AtomicU64::new(nanos(timeout)), Once::new());
        Self { segment, rank, timeout_nanos, adaptive_yield, rounds_lock, last_round, closing }
    }

    /// Fails on a closed domain, whose stages peers may be using out of step.
    fn lock_rounds(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.rounds_lock.lock();
        self.known_failure().map_or(Ok(guard), Err)
    }

    /// Publishes the next round with `payload` and waits for it. Returns every rank's payload.
    fn exchange_payloads(&self, payload: &[u32]) -> Result<impl Iterator<Item = InlinePayload> + use<'_>> {
        let round = self.exchange(std::array::from_fn(|index| payload.get(index).copied().unwrap_or(0)))?;
        Ok(self.segment.states().iter().map(move |state| state.flag.read_payload(round)))
    }

    fn state(&self) -> &RankState {
        &self.segment.states()[self.rank]
    }

    fn peers(&self) -> impl Iterator<Item = (usize, &RankState)> {
        self.segment.states().iter().enumerate().filter(|&(rank, _)| rank != self.rank)
    }

    fn peers_rings(&self) -> impl Iterator<Item = (usize, SignatureRing<'_>)> {
        self.peers().map(|(rank, _)| (rank, self.segment.ring(rank)))
    }

    /// Looks for a peer that died, or one that has left and for which `is_awaited` is true.
    fn find_failure(&self, is_awaited: impl Fn(&RankState) -> bool) -> Option<Error> {
        let has_left = |state: &RankState| state.left.load(Ordering::Acquire) != 0;
        // The lock is tested first, since a rank that leaves says so before it unlocks.
        let dead = || self.peers().find(|&(rank, state)| self.segment.is_gone(rank) && !has_left(state));
        let left = || self.peers().find(|&(_, state)| has_left(state) && is_awaited(state));
        // A death comes first: it may be why another rank left.
        (self.known_failure())
            .or_else(|| dead().map(|(rank, _)| peer_errors::died(rank)))
            .or_else(|| left().map(|(rank, _)| peer_errors::left(rank, &self.state().call)))
    }

    fn timeout_error(&self, is_late: impl Fn(&RankState) -> bool) -> Error {
        let calls = self.state().call.number();
        let ranks_where = |test: &dyn Fn(&RankState) -> bool| -> Vec<usize> {
            self.peers().filter(|(_, state)| test(state)).map(|(rank, _)| rank).collect()
        };
        let absent = ranks_where(&|state| state.call.number() < calls);
        peer_errors::timeout(self, &self.state().call, absent, ranks_where(&is_late))
    }

    /// Whether a sleeper that has looked `polls` times before has cause for `find_failure`.
    fn suspects_failure(&self, polls: usize) -> bool {
        let states = self.segment.states();
        let count = PEERS_PER_POLL.max(states.len().div_ceil(POLLS_FOR_ALL)).min(states.len());
        let first = self.rank + 1 + polls * count;
        let mut asked = (first..first + count).map(|rank| rank % states.len());
        states.iter().any(|state| state.left.load(Ordering::Relaxed) != 0)
            || asked.any(|rank| rank != self.rank && self.segment.is_gone(rank))
    }

    #[cold]
    fn wait_until(&self, round: u32, mut is_complete: impl FnMut() -> bool) -> Result<()> {
        let is_late = |state: &RankState| !state.flag.has_reached(round);
        let (started, mut deadline, mut sleeps) = (Instant::now(), Deadline::new(self.timeout()), 0);
        // The cores that a rank may use do not tell, since launchers bind each rank to its own.
        let core_of = |state: &RankState| state.core.load(Ordering::Relaxed);
        let shares_core = self.peers().any(|(_, peer)| core_of(peer) == core_of(self.state()));
        let spin = if shares_core { Duration::ZERO } else { SPIN };
        while !is_complete() {
            let waited = started.elapsed();
            if waited < spin {
                hint::spin_loop();
            } else if !(waited < YIELD && self.adaptive_yield.try_yield(started + waited)) {
                // Looking for dead peers takes system calls, so it is left out before the first sleep.
                let is_overdue = sleeps > 0 && deadline.has_passed(self.peers_progress());
                let looks = is_overdue || (sleeps > 0 && self.suspects_failure(sleeps - 1));
                let failure = if looks { self.find_failure(is_late) } else { self.known_failure() };
                let failure = failure.or_else(|| is_overdue.then(|| self.timeout_error(is_late)));
                let failure = failure.or_else(|| interrupt::check().err());
                // What failed may have come after this round, which then still counts.
                if let Some(cause) = failure.filter(|_| !is_complete()) {
                    return Err(self.fail(cause));
                }
                self.sleep(round, |seen| self.segment.sleep(seen, POLL));
                sleeps += 1;
            }
        }
        Ok(())
    }

    /// The first member makes the new segment, and leaves it in the parent's until all have taken it.
    fn split_threads(&self, parent: &ThreadSegment, members: &[usize]) -> Result<Self> {
        let JoinParams { rank, size, timeout, .. } = JoinParams::within(self, members, "")?;
        if rank == 0 {
            parent.children.lock().insert(self.rank, ThreadSegment::new(size)?);
        }
        self.all_gather(&[])?;
        let child = parent.children.lock().get(&members[0]).cloned();
        self.all_gather(&[])?;
        parent.children.lock().remove(&self.rank);
        let child = child.ok_or_else(|| Error::setup("the ranks disagree on the members of a split"))?;
        Ok(Self::new(Backing::Threads(child), rank, size, timeout))
    }
}

fn current_core() -> Option<u32> {
    #[cfg(target_os = "linux")]
    // SAFETY: it takes no arguments, and only reads the thread's state.
    return unsafe { libc::sched_getcpu() }.try_into().ok();
    #[cfg(not(target_os = "linux"))]
    None
}

fn nanos(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Rounds for ShmLink {
    type Error = Error;

    fn own_flag(&self) -> &Flag {
        &self.state().flag
    }

    /// From the next rank on, which is the likeliest to be late where ranks take turns on a core.
    fn peers_flags(&self) -> impl Iterator<Item = &Flag> {
        let states = self.segment.states();
        states[self.rank + 1..].iter().chain(&states[..self.rank]).map(|state| &state.flag)
    }

    fn bell(&self) -> &Bell {
        self.segment.bell()
    }

    fn last_round(&self) -> &AtomicU32 {
        &self.last_round
    }

    fn wake(&self) {
        self.segment.wake();
    }

    fn wait(&self, round: u32) -> Result<()> {
        let mut late = self.peers_flags().peekable();
        let mut is_complete = || {
            while late.next_if(|flag| flag.has_reached(round)).is_some() {}
            late.peek().is_none()
        };
        if is_complete() { Ok(()) } else { self.wait_until(round, is_complete) }
    }
}

impl Link for ShmLink {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.segment.states().len()
    }

    fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_nanos.load(Ordering::Relaxed))
    }

    fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.timeout_nanos.store(nanos(timeout), Ordering::Relaxed);
        Ok(())
    }

    fn on_one_host(&self) -> bool {
        true
    }

    fn all_gather(&self, mut bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let _guard = self.lock_rounds()?;
        let mut all = vec![Vec::new(); self.size()];
        let mut more = true;
        while more {
            let stage = self.segment.stage(self.next_round());
            let (now, later) = bytes.split_at(bytes.len().min(stage.slot_bytes));
            // SAFETY: the slot is this rank's to write until the round is published, and `now` fits it.
            unsafe { stage.slot(self.rank).copy_from_nonoverlapping(now.as_ptr(), now.len()) };
            bytes = later;
            more = false;
            let own = [BYTES_MARKER, now.len() as u32, u32::from(!later.is_empty())];
            for (rank, [kind, len, has_more, ..]) in self.exchange_payloads(&own)?.enumerate() {
                if kind != BYTES_MARKER || len as usize > stage.slot_bytes {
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
        let _guard = self.lock_rounds()?;
        let signatures = self.exchange_payloads(&own.to_words())?.map(Signature::from_words);
        all.iter_mut().zip(signatures).for_each(|(slot, signature)| *slot = signature);
        Ok(())
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Link>> {
        Ok(Arc::new(match &self.segment.backing {
            Backing::Threads(parent) => self.split_threads(parent, members)?,
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                let tokens = coc_core::all_gather(self, &crate::identity::random_token())?;
                Self::connect_within(self, members, &tokens[members[0]])?
            }
        }))
    }

    fn transport(self: Arc<Self>) -> Option<Box<dyn Transport>> {
        Some(Box::new(ShmTransport(self)))
    }

    fn stages(self: Arc<Self>) -> Option<Arc<dyn SharedStages>> {
        Some(self)
    }

    fn enter(&self, op: Op) {
        let RankState { call, core, .. } = self.state();
        call.enter(op);
        if let Some(current) = current_core().filter(|&it| it != core.load(Ordering::Relaxed)) {
            core.store(current, Ordering::Relaxed);
        }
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
        self.state().progress.fetch_add(1, Ordering::Relaxed);
    }

    fn peers_progress(&self) -> u64 {
        self.peers().fold(0, |sum, (_, state)| sum.wrapping_add(state.progress.load(Ordering::Relaxed)))
    }

    fn known_failure(&self) -> Option<Error> {
        let (closer, cause) = self.segment.closure()?;
        Some(if closer == self.rank { cause } else { cause.as_seen_by_peers_of(closer) })
    }

    fn failure(&self) -> Option<Error> {
        self.find_failure(|state| state.call.number() < self.state().call.number())
            .map(|cause| self.fail(cause))
    }

    fn overdue(&self) -> Error {
        self.timeout_error(|_| false)
    }

    fn close(&self, cause: &Error) {
        self.closing.call_once(|| self.segment.close(self.rank, cause));
        self.segment.wake();
    }

    fn leave(&self) {
        self.state().left.store(1, Ordering::Release);
    }

    fn unmap_together(&self, ranks: &[usize], limit: Duration) -> bool {
        self.state().unmapped.store(1, Ordering::Release);
        let has_unmapped = |&rank: &usize| self.segment.states()[rank].unmapped.load(Ordering::Acquire) != 0;
        // A rank that is gone without a word will never say it.
        let is_settled = |rank: &usize| has_unmapped(rank) || self.segment.is_gone(*rank);
        let _ = wait::poll_for(limit, |_| Ok(ranks.iter().all(is_settled)));
        ranks.iter().all(has_unmapped)
    }
}

impl SharedStages for ShmLink {
    fn slot_bytes(&self) -> usize {
        slot_bytes(self.size())
    }

    fn run_pipelined(
        &self,
        tiles: usize,
        reduces: bool,
        work: &mut dyn FnMut(StageStep, usize, Stage) -> Result<()>,
    ) -> Result<()> {
        let _guard = self.lock_rounds()?;
        let work = |step, tile, round| work(step, tile, self.segment.stage(round));
        if reduces { self.run_ahead_reducing(tiles, work) } else { self.run_ahead(tiles, work) }
    }
}

struct ShmTransport(Arc<ShmLink>);

impl Transport for ShmTransport {
    unsafe fn start(&mut self, sends: &[Message], receives: &[Message], buffers: &Buffers) -> Result<()> {
        let link = &*self.0;
        let _guard = link.lock_rounds()?;
        // SAFETY: `start` requires valid regions, and the lock is the right to use the rounds.
        unsafe { exchange_messages(link, &link.segment, link.rank, [sends, receives], buffers) }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        if thread::panicking() {
            self.close(&Error::panicked(self.rank));
        }
        self.leave();
    }
}
