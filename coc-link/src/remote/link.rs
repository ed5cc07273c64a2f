//! The link over any channel.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use coc_core::{Deadline, Error, ErrorKind, Link, Op, Result, Signature, TensorPath, interrupt};

use super::channel::{Channel, ControlMessage};
use super::peer_table::{PeerTable, introduction, this_host};
use super::reports::Reports;
use crate::adaptive_yield::AdaptiveYield;
use crate::peer_errors::{self, CallName};
use crate::{JoinParams, Joined};
use crate::{ShmLink, random_token};

/// For this long a wait keeps polling, since MPI moves data only while it is being called.
const BUSY_WAIT: Duration = Duration::from_millis(2);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// How long a rank keeps news that nobody has asked for.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

pub struct RemoteLink<C: Channel> {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// By rank: equal for ranks that are to use shared memory among themselves.
    hosts: Vec<String>,
    calls: AtomicU64,
    op: AtomicU32,
    cause: OnceLock<Error>,
    yielder: AdaptiveYield,
    post: Mutex<Mailbox<C>>,
}

/// Its lock is never held during a wait.
struct Mailbox<C> {
    channel: C,
    /// By rank.
    peers: Vec<Peer>,
    rounds_sent: u64,
    reports: Reports,
    /// It then neither sends nor reads, since the channel may have been ended.
    has_left: bool,
}

#[derive(Clone, Default)]
struct Peer {
    unread: VecDeque<Vec<u8>>,
    /// Once it has left, the calls that it had entered and the rounds that it had sent.
    left_after: Option<(u64, u64)>,
}

impl<C> Mailbox<C> {
    /// The calls that `rank` is known to have entered.
    fn calls_of(&self, rank: usize) -> u64 {
        self.peers[rank].left_after.map_or(self.reports.of(rank).calls, |(calls, _)| calls)
    }
}

impl<C: Channel> RemoteLink<C> {
    pub fn new(channel: C, &JoinParams { rank, size, timeout, .. }: &JoinParams) -> Self {
        let peers = vec![Peer::default(); size];
        Self {
            rank,
            size,
            timeout,
            hosts: (0..size).map(|rank| rank.to_string()).collect(),
            calls: 0.into(),
            op: 0.into(),
            cause: OnceLock::new(),
            yielder: AdaptiveYield::default(),
            post: Mutex::new(Mailbox {
                channel,
                peers,
                rounds_sent: 0,
                has_left: false,
                reports: Reports::new(rank, size, REPORT_INTERVAL.min(timeout / 4)),
            }),
        }
    }

    /// Collective: checks that the ranks belong together, and learns their hosts.
    pub fn introduce(&self, name: &str, has_folder: bool) -> Result<PeerTable> {
        let all = self.all_gather(introduction(name, self.rank, &this_host(), has_folder).as_bytes());
        let as_setup = |error: Error| match error.rank_at_fault() {
            Some(rank) => Error::setup(error.to_string()).with_rank_at_fault(rank),
            None => Error::setup(error.to_string()),
        };
        PeerTable::new(&all.map_err(as_setup)?)
    }

    /// Collective: moves on to shared memory if all ranks are on one host.
    pub fn settle(mut self, roster: &PeerTable) -> Result<Joined> {
        let (local_rank, local_size) = roster.placement(self.rank);
        self.hosts.clone_from(&roster.hosts);
        let link: Arc<dyn Link> = if local_size == self.size {
            Arc::new(ShmLink::meet_within(&self, &roster.token, self.rank, self.size)?)
        } else {
            self.into_shared()
        };
        Ok(Joined { link, local_rank, local_size })
    }

    fn into_shared(self) -> Arc<Self> {
        let link = Arc::new(self);
        C::adopt(&link);
        link
    }

    fn post(&self) -> MutexGuard<'_, Mailbox<C>> {
        self.post.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cfg(feature = "mpi")]
    pub fn with_channel<T>(&self, read: impl FnOnce(&C) -> T) -> T {
        read(&self.post().channel)
    }

    fn call(&self) -> CallName {
        CallName { number: self.calls.load(Ordering::Relaxed), op: self.op.load(Ordering::Relaxed) }
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Closes the domain, and returns the cause that came first.
    fn fail(&self, cause: Error) -> Error {
        self.close(&cause);
        self.known_failure().unwrap_or(cause)
    }

    /// Takes in what has arrived, and looks for a peer that left while it owed something.
    fn poll_messages(&self) -> Result<()> {
        let (post, call) = (&mut *self.post(), self.call());
        if post.has_left {
            return Ok(());
        }
        while let Some((rank, letter)) = post.channel.receive()? {
            let peer = &mut post.peers[rank];
            match letter {
                ControlMessage::Round(bytes) => peer.unread.push_back(bytes),
                ControlMessage::Report(report) => post.reports.receive(rank, report),
                ControlMessage::Left { calls, rounds } => peer.left_after = Some((calls, rounds)),
                ControlMessage::Closed(cause) => drop(self.cause.set(cause.as_seen_by_peers_of(rank))),
            }
        }
        // The cause is set under the lock, or another thread could see the answer and miss the difference.
        if let Err(cause) = post.reports.compare()
            && self.cause.set(cause.clone()).is_ok()
        {
            post.channel.send(ControlMessage::Closed(cause))?;
        }
        // A rank that has closed the domain answers no question, since the answer could overtake that news.
        if self.cause.get().is_none() && post.reports.is_due(call.number) {
            post.channel.send(ControlMessage::Report(post.reports.make(call.number)))?;
        }
        let owes = |peer: &Peer| {
            peer.left_after.is_some_and(|(calls, rounds)| rounds < post.rounds_sent || calls < call.number)
        };
        post.peers.iter().position(owes).map_or(Ok(()), |rank| Err(peer_errors::left(rank, call)))
    }

    /// Waits until `missing`, which lists the ranks that are still awaited, is empty.
    pub fn wait(&self, mut missing: impl FnMut() -> Result<Vec<usize>>) -> Result<()> {
        let (started, mut deadline) = (Instant::now(), Deadline::new(self.timeout));
        loop {
            let (failure, waited) = (self.failure(), started.elapsed());
            // What failed may have come after the awaited messages, which then still count.
            let missing = missing().map_err(|error| self.fail(error))?;
            match failure {
                _ if missing.is_empty() => return Ok(()),
                Some(cause) => return Err(cause),
                None if deadline.has_passed(self.peers_progress()) => {
                    return Err(self.fail(self.timeout_error(missing)));
                }
                None if waited < BUSY_WAIT && self.yielder.try_yield(started + waited) => {}
                None => {
                    interrupt::check().map_err(|cause| self.fail(cause))?;
                    thread::sleep((waited / 64).clamp(SHORTEST_NAP, LONGEST_NAP));
                }
            }
        }
    }

    fn timeout_error(&self, mut late: Vec<usize>) -> Error {
        let (call, timeout) = (self.call(), self.timeout);
        if C::ONLY_ROUNDS {
            let message = format!(
                "timed out: {call} did not end within {timeout:?}; the caller's all-gather cannot tell which \
                 rank is missing"
            );
            return Error::new(ErrorKind::Timeout, message);
        }
        let post = self.post();
        let is_absent = |rank: &usize| post.calls_of(*rank) < call.number;
        if late.is_empty() {
            late = self.others().filter(is_absent).collect();
        }
        late.sort_unstable();
        late.dedup();
        let absent = late.iter().copied().filter(is_absent).collect();
        peer_errors::timeout(self.rank, call, timeout, absent, late)
    }
}

impl<C: Channel> Link for RemoteLink<C> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    fn on_one_host(&self) -> bool {
        false
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.known_failure().map_or(Ok(()), Err)?;
        let sent = {
            let mut post = self.post();
            post.rounds_sent += 1;
            post.peers[self.rank].unread.push_back(bytes.to_vec());
            post.channel.send(ControlMessage::Round(bytes.to_vec()))
        };
        sent.map_err(|error| self.fail(error))?;
        self.wait(|| {
            let mut post = self.post();
            let mut missing = post.channel.undelivered()?;
            missing.extend(self.others().filter(|&rank| post.peers[rank].unread.is_empty()));
            Ok(missing)
        })?;
        Ok(self.post().peers.iter_mut().filter_map(|peer| peer.unread.pop_front()).collect())
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Link>> {
        let rank = members.iter().position(|&member| member == self.rank);
        let rank = rank.ok_or_else(|| Error::invalid("a rank must be a member of its part of a split"))?;
        let spans_hosts = members.iter().any(|&member| self.hosts[member] != self.hosts[self.rank]);
        let address = self.post().channel.new_address()?.to_le_bytes();
        let all =
            self.all_gather(&[&[u8::from(spans_hosts)], &address[..], random_token().as_bytes()].concat())?;
        if C::ONLY_ROUNDS && all.iter().any(|offer| offer.first() == Some(&1)) {
            return Err(Error::unsupported(
                "a part of this split spans hosts, and the caller's all-gather serves only the whole group. \
                 Make a domain from that part's own all-gather, or set COC_RENDEZVOUS_DIR",
            ));
        }
        let offer = |member: usize| {
            let offer = all[member].get(1..).and_then(<[u8]>::split_first_chunk);
            offer.ok_or_else(|| Error::new(ErrorKind::Mismatch, format!("rank {member} is not splitting")))
        };
        let name = String::from_utf8_lossy(offer(members[0])?.1).into_owned();
        if !spans_hosts {
            return Ok(Arc::new(ShmLink::meet_within(self, &name, rank, members.len())?));
        }
        let addressed = members.iter().map(|&member| Ok((member, u32::from_le_bytes(*offer(member)?.0))));
        let addressed = addressed.collect::<Result<Vec<_>>>()?;
        let ticket = JoinParams { name, rank, size: members.len(), timeout: self.timeout };
        let connect = self.post().channel.split(&addressed, ticket.clone());
        let channel = connect(&|| self.failure().map_or(Ok(()), Err))
            .map_err(|error| peer_errors::within(self, error))?;
        let mut link = Self::new(channel, &ticket);
        link.hosts = members.iter().map(|&member| self.hosts[member].clone()).collect();
        Ok(link.into_shared())
    }

    fn tensor_path(self: Arc<Self>) -> Option<TensorPath> {
        C::tensor_path(self)
    }

    fn enter(&self, op: Op) {
        self.op.store(op as u32, Ordering::Relaxed);
        self.calls.fetch_add(1, Ordering::Relaxed);
    }

    fn carries_posts(&self) -> bool {
        !C::ONLY_ROUNDS
    }

    fn post_signature(&self, own: Signature) -> Result<()> {
        self.post().reports.post(own);
        Ok(())
    }

    fn is_confirmed(&self) -> bool {
        let post = self.post();
        post.has_left || post.reports.is_confirmed()
    }

    fn ask(&self) -> u64 {
        let question = self.post().reports.ask();
        // This sends the question. A failure is kept for the caller's next look.
        self.failure();
        question
    }

    fn is_answered(&self, question: u64) -> bool {
        let post = self.post();
        let has_answered =
            |rank: usize| post.reports.has_answered(rank, question) || post.peers[rank].left_after.is_some();
        C::ONLY_ROUNDS || post.has_left || self.others().all(has_answered)
    }

    fn note_progress(&self) {
        self.post().reports.progress += 1;
    }

    fn peers_progress(&self) -> u64 {
        self.post().reports.peers_progress()
    }

    fn known_failure(&self) -> Option<Error> {
        self.cause.get().cloned()
    }

    fn failure(&self) -> Option<Error> {
        self.poll_messages().err().map(|error| self.fail(error)).or_else(|| self.known_failure())
    }

    fn leave(&self) {
        // A peer may hear of this rank's leaving before it hears from the rank that closed the domain.
        let cause = self.known_failure();
        let (calls, post) = (self.call().number, &mut *self.post());
        if std::mem::replace(&mut post.has_left, true) {
            return;
        }
        let report =
            post.reports.has_unsent_signatures().then(|| ControlMessage::Report(post.reports.make(calls)));
        for letter in cause
            .map(ControlMessage::Closed)
            .or(report)
            .into_iter()
            .chain([ControlMessage::Left { calls, rounds: post.rounds_sent }])
        {
            let _ = post.channel.send(letter);
        }
    }

    fn overdue(&self) -> Error {
        self.timeout_error(Vec::new())
    }

    fn close(&self, cause: &Error) {
        if self.cause.set(cause.clone()).is_ok() {
            // Peers that cannot be told will time out.
            let _ = self.post().channel.send(ControlMessage::Closed(cause.clone()));
        }
    }
}

impl<C: Channel> Drop for RemoteLink<C> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.close(&Error::panicked(self.rank));
        }
        self.leave();
    }
}
