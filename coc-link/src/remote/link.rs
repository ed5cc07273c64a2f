//! The link over any channel, and what it needs of one.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use coc_core::wait::Backoff;
use coc_core::{Deadline, Error, ErrorKind, Link, Op, Result, Signature, Transport, interrupt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::message::ControlMessage;
use super::reports::Reports;
use crate::adaptive_yield::AdaptiveYield;
use crate::identity::random_token;
use crate::params::JoinParams;
use crate::peer_errors::{self, LastCall};
use crate::shm::ShmLink;

/// For this long a wait keeps polling, since MPI moves data only while it is being called.
const BUSY_WAIT: Duration = Duration::from_millis(2);
const BACKOFF: Backoff = Backoff::sleeping(Duration::from_micros(20), Duration::from_millis(2));
/// How long a rank may hold back a report that nobody has asked for.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// A carrier of control messages. No method but `split` waits for a peer.
pub trait Channel: Send + Sized + 'static {
    /// Whether it carries only rounds, and those only among all the ranks that it started with.
    const ONLY_ROUNDS: bool = false;

    /// Sends `message` to all other ranks.
    fn send(&mut self, message: ControlMessage) -> Result<()>;

    /// The next message that has arrived, with its sender.
    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>>;

    /// The ranks whose messages get no further unless this rank keeps calling.
    fn undelivered(&mut self) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    /// Called for each link that goes into use, so that the channel can make it leave when the process exits.
    fn register(_link: &Arc<RemoteLink<Self>>) {}

    /// How tensors can reach the peers of `link`, if they can.
    fn transport(_link: Arc<RemoteLink<Self>>) -> Option<Box<dyn Transport>> {
        None
    }

    /// What the other members of a split need to reach this rank.
    fn new_address(&self) -> Result<u32> {
        Ok(0)
    }

    /// A channel among `members`, which are ranks of `parent` with their new addresses.
    fn split(_parent: &RemoteLink<Self>, _members: &[(usize, u32)], _: &JoinParams) -> Result<Self> {
        Err(Error::unsupported("this channel cannot be split"))
    }
}

pub struct RemoteLink<C: Channel> {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// By rank: equal for ranks that are to use shared memory among themselves.
    hosts: Vec<String>,
    call: LastCall,
    cause: OnceLock<Error>,
    adaptive_yield: AdaptiveYield,
    mailbox: Mutex<Mailbox<C>>,
}

/// Its lock is never held during a wait.
struct Mailbox<C> {
    channel: C,
    /// By rank.
    peers: Vec<PeerState>,
    rounds_sent: u64,
    reports: Reports,
    /// Once this rank has left it neither sends nor reads, since the channel may have been ended.
    has_left: bool,
}

#[derive(Clone, Default)]
struct PeerState {
    unread: VecDeque<Vec<u8>>,
    /// Once it has left, the calls that it had entered and the rounds that it had sent.
    left_after: Option<(u64, u64)>,
}

/// What each rank contributes to a split.
#[derive(Serialize, Deserialize)]
struct SplitOffer {
    /// Whether its part has ranks on several hosts.
    spans_hosts: bool,
    address: u32,
    /// The name of its part, if it is the first member.
    token: String,
}

impl<C: Channel> RemoteLink<C> {
    pub fn new(channel: C, &JoinParams { rank, size, timeout, .. }: &JoinParams) -> Self {
        let reports = Reports::new(rank, size, REPORT_INTERVAL.min(timeout / 4));
        let peers = vec![PeerState::default(); size];
        let mailbox = Mutex::new(Mailbox { channel, peers, rounds_sent: 0, reports, has_left: false });
        let hosts = (0..size).map(|rank| rank.to_string()).collect();
        let (call, cause, adaptive_yield) = Default::default();
        Self { rank, size, timeout, hosts, call, cause, adaptive_yield, mailbox }
    }

    /// Ends the set-up. Ranks with equal `hosts` use shared memory if a split leaves them among themselves.
    pub fn put_into_use(mut self, hosts: Vec<String>) -> Arc<Self> {
        self.hosts = hosts;
        let link = Arc::new(self);
        C::register(&link);
        link
    }

    pub fn with_channel<T>(&self, read: impl FnOnce(&C) -> T) -> T {
        read(&self.mailbox.lock().channel)
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    /// Takes in what has arrived, and looks for a peer that left before one of this rank's calls or rounds.
    fn poll_messages(&self) -> Result<()> {
        let (mailbox, calls) = (&mut *self.mailbox.lock(), self.call.number());
        if mailbox.has_left {
            return Ok(());
        }
        while let Some((rank, message)) = mailbox.channel.receive()? {
            let peer = &mut mailbox.peers[rank];
            match message {
                ControlMessage::Round(bytes) => peer.unread.push_back(bytes),
                ControlMessage::Report(report) => mailbox.reports.receive(rank, report),
                ControlMessage::Left { calls, rounds } => peer.left_after = Some((calls, rounds)),
                ControlMessage::Closed(cause) => drop(self.cause.set(cause.as_seen_by_peers_of(rank))),
            }
        }
        // The cause is set under the lock, or another thread could see the answer and miss the difference.
        if let Err(cause) = mailbox.reports.compare()
            && self.cause.set(cause.clone()).is_ok()
        {
            mailbox.channel.send(ControlMessage::Closed(cause))?;
        }
        // A rank that has closed the domain answers no question, since the answer could overtake that news.
        if self.cause.get().is_none() && mailbox.reports.is_due(calls) {
            mailbox.channel.send(ControlMessage::Report(mailbox.reports.make(calls)))?;
        }
        let owes = |peer: &PeerState| {
            peer.left_after.is_some_and(|(entered, sent)| sent < mailbox.rounds_sent || entered < calls)
        };
        mailbox.peers.iter().position(owes).map_or(Ok(()), |rank| Err(peer_errors::left(rank, &self.call)))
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
                None if waited < BUSY_WAIT && self.adaptive_yield.try_yield(started + waited) => {}
                None => {
                    interrupt::check().map_err(|cause| self.fail(cause))?;
                    BACKOFF.pause(waited);
                }
            }
        }
    }

    fn timeout_error(&self, mut late: Vec<usize>) -> Error {
        let (call, timeout) = (&self.call, self.timeout);
        if C::ONLY_ROUNDS {
            let message = format!(
                "timed out: {call} did not end within {timeout:?}; the caller's all-gather cannot tell which \
                 rank is missing"
            );
            return Error::new(ErrorKind::Timeout, message);
        }
        let mailbox = self.mailbox.lock();
        let calls_of = |rank: usize| {
            mailbox.peers[rank].left_after.map_or(mailbox.reports.of(rank).calls, |(calls, _)| calls)
        };
        let is_absent = |&rank: &usize| calls_of(rank) < call.number();
        if late.is_empty() {
            late = self.others().filter(is_absent).collect();
        }
        late.sort_unstable();
        late.dedup();
        let absent = late.iter().copied().filter(is_absent).collect();
        peer_errors::timeout(self, call, absent, late)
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
            let mut mailbox = self.mailbox.lock();
            mailbox.rounds_sent += 1;
            mailbox.peers[self.rank].unread.push_back(bytes.to_vec());
            mailbox.channel.send(ControlMessage::Round(bytes.to_vec()))
        };
        sent.map_err(|error| self.fail(error))?;
        self.wait(|| {
            let mut mailbox = self.mailbox.lock();
            let mut missing = mailbox.channel.undelivered()?;
            missing.extend(self.others().filter(|&rank| mailbox.peers[rank].unread.is_empty()));
            Ok(missing)
        })?;
        Ok(self.mailbox.lock().peers.iter_mut().filter_map(|peer| peer.unread.pop_front()).collect())
    }

    fn share_signature(&self, own: Signature, all: &mut [Signature]) -> Result<()> {
        coc_core::all_gather(self, &own).map(|signatures| all.copy_from_slice(&signatures))
    }

    fn split(&self, members: &[usize]) -> Result<Arc<dyn Link>> {
        let spans_hosts = members.iter().any(|&member| self.hosts[member] != self.hosts[self.rank]);
        let address = self.mailbox.lock().channel.new_address()?;
        let offers = coc_core::all_gather(self, &SplitOffer { spans_hosts, address, token: random_token() })?;
        if C::ONLY_ROUNDS && offers.iter().any(|offer| offer.spans_hosts) {
            return Err(Error::unsupported(
                "a part of this split spans hosts, and the caller's all-gather serves only the whole group. \
                 Make a domain from that part's own all-gather, or set COC_RENDEZVOUS_DIR",
            ));
        }
        let token = &offers[members[0]].token;
        if !spans_hosts {
            return Ok(Arc::new(ShmLink::connect_within(self, members, token)?));
        }
        let params = JoinParams::within(self, members, token)?;
        let addressed = Vec::from_iter(members.iter().map(|&member| (member, offers[member].address)));
        let link = Self::new(C::split(self, &addressed, &params)?, &params);
        Ok(link.put_into_use(members.iter().map(|&member| self.hosts[member].clone()).collect()))
    }

    fn transport(self: Arc<Self>) -> Option<Box<dyn Transport>> {
        C::transport(self)
    }

    fn enter(&self, op: Op) {
        self.call.enter(op);
    }

    fn carries_posts(&self) -> bool {
        !C::ONLY_ROUNDS
    }

    fn post_signature(&self, own: Signature) -> Result<()> {
        self.mailbox.lock().reports.post(own);
        Ok(())
    }

    fn is_confirmed(&self) -> bool {
        let mailbox = self.mailbox.lock();
        mailbox.has_left || mailbox.reports.is_confirmed()
    }

    fn ask(&self) -> u64 {
        let question = self.mailbox.lock().reports.ask();
        // This sends the question. A failure is kept for the caller's next look.
        self.failure();
        question
    }

    fn is_answered(&self, question: u64) -> bool {
        let mailbox = self.mailbox.lock();
        let has_answered = |rank: usize| {
            mailbox.reports.has_answered(rank, question) || mailbox.peers[rank].left_after.is_some()
        };
        C::ONLY_ROUNDS || mailbox.has_left || self.others().all(has_answered)
    }

    fn note_progress(&self) {
        self.mailbox.lock().reports.progress += 1;
    }

    fn peers_progress(&self) -> u64 {
        self.mailbox.lock().reports.peers_progress()
    }

    fn known_failure(&self) -> Option<Error> {
        self.cause.get().cloned()
    }

    fn failure(&self) -> Option<Error> {
        self.poll_messages().err().map(|error| self.fail(error)).or_else(|| self.known_failure())
    }

    fn leave(&self) {
        // The cause is sent again, since a peer may hear that this rank left before it hears from the rank
        // that closed the domain.
        let cause = self.known_failure();
        let (calls, mailbox) = (self.call.number(), &mut *self.mailbox.lock());
        if std::mem::replace(&mut mailbox.has_left, true) {
            return;
        }
        let report = mailbox.reports.has_unsent_signatures().then(|| mailbox.reports.make(calls));
        if let Some(message) = cause.map(ControlMessage::Closed).or(report.map(ControlMessage::Report)) {
            let _ = mailbox.channel.send(message);
        }
        let _ = mailbox.channel.send(ControlMessage::Left { calls, rounds: mailbox.rounds_sent });
    }

    fn overdue(&self) -> Error {
        self.timeout_error(Vec::new())
    }

    fn close(&self, cause: &Error) {
        if self.cause.set(cause.clone()).is_ok() {
            // Peers that cannot be told will time out.
            let _ = self.mailbox.lock().channel.send(ControlMessage::Closed(cause.clone()));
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
