//! Control messages over MPI.
//!
//! Making a communicator blocks, so all domains share one and are told apart by tags. Each rank picks
//! the tags on which it receives, and never uses one for two domains.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use coc_core::{Error, Link, Result, Stopwatch, TensorPath, TransferBuffer, interrupt, name_ranks};

use super::buffer::{InFlightBuffer, MAX_MESSAGE_BYTES, Route};
use super::library::World;
use crate::identity::digest;
use crate::params::{CancelCheck, JoinParams};
use crate::remote::channel::{Channel, ControlMessage};
use crate::remote::link::RemoteLink;

/// A rank that joins sends this to all others: its tag, then the domain's name. The tag alone withdraws it.
const HELLO_TAG: u32 = 0;
/// How long leaving waits for its last letters to go out.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(200);

/// A domain takes two: one for letters, and the next for tensors.
static NEXT_TAG: AtomicU32 = AtomicU32::new(2);
/// Hellos by world rank, in order, that no joining domain has yet claimed.
static HELLOS: Mutex<Vec<(usize, Vec<u8>)>> = Mutex::new(Vec::new());
static HELLO_INBOX: Mutex<Inbox> = Mutex::new(Inbox(Vec::new()));
static LINKS: Mutex<Vec<Weak<RemoteLink<MpiChannel>>>> = Mutex::new(Vec::new());

/// For an exit with live contexts: the launcher sees no death while MPI's end waits for the peers.
pub(super) fn leave_all_domains() {
    let links = std::mem::take(&mut *LINKS.lock().unwrap_or_else(PoisonError::into_inner));
    links.iter().filter_map(Weak::upgrade).for_each(|link| link.leave());
}

pub struct MpiChannel {
    world: &'static World,
    rank: usize,
    /// By rank.
    routes: Vec<Route>,
    outbox: Vec<InFlightBuffer>,
    inbox: Inbox,
}

/// Messages that are on their way in, with their senders' world ranks.
struct Inbox(Vec<(usize, InFlightBuffer)>);

impl Inbox {
    /// A complete message; each sender's come in order.
    fn next(&mut self, world: &'static World, tag: u32) -> Result<Option<(usize, Vec<u8>)>> {
        while let Some(arrival) = InFlightBuffer::next_arrival(world, tag)? {
            self.0.push(arrival);
        }
        for index in 0..self.0.len() {
            let is_first = self.0[..index].iter().all(|(sender, _)| *sender != self.0[index].0);
            if is_first && self.0[index].1.awaited()?.is_empty() {
                let (sender, parcel) = self.0.remove(index);
                return Ok(Some((sender, parcel.into_bytes())));
            }
        }
        Ok(None)
    }
}

impl MpiChannel {
    /// Collective over all of the launcher's ranks.
    pub fn start(&JoinParams { ref name, rank, size, timeout }: &JoinParams) -> Result<Self> {
        let world = World::get(timeout)?;
        if (world.rank, world.size) != (rank, size) {
            return Err(Error::setup(format!(
                "the launcher started rank {rank} of {size}, but MPI sees rank {} of {}. The launcher must \
                 belong to the MPI that this program was built with",
                world.rank, world.size
            )));
        }
        let routes = (0..size).map(|peer| Route { peer, world_rank: peer, tag: HELLO_TAG }).collect();
        let mut channel = Self { world, rank, routes, outbox: Vec::new(), inbox: Inbox(Vec::new()) };
        let (tag, name) = (channel.new_address()?, digest(name));
        channel.send_to_all([&tag.to_le_bytes(), name.as_bytes()].concat())?;
        channel.routes[rank].tag = tag;
        if let Err(error) = channel.await_hellos(&name, timeout) {
            // A late rank would take the hello for that of this rank's next try.
            channel.routes.iter_mut().for_each(|route| route.tag = HELLO_TAG);
            let _ = channel.send_to_all(tag.to_le_bytes().to_vec());
            return Err(error);
        }
        Ok(channel)
    }

    fn await_hellos(&mut self, name: &str, timeout: Duration) -> Result<()> {
        let mut waited = Stopwatch::start();
        loop {
            let missing = self.claim_hellos(name)?;
            let Some(&first) = missing.first() else { return Ok(()) };
            if waited.elapsed() >= timeout {
                let message = format!("timed out: {} did not join within {timeout:?}", name_ranks(missing));
                return Err(Error::setup(message).with_rank_at_fault(first));
            }
            interrupt::check()?;
            thread::sleep(POLL);
        }
    }

    /// Learns the tags of those that have joined, and returns the others.
    fn claim_hellos(&mut self, name: &str) -> Result<Vec<usize>> {
        let mut hellos = HELLOS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut inbox = HELLO_INBOX.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some((sender, hello)) = inbox.next(self.world, HELLO_TAG)? {
            let Ok(withdrawn) = hello[..].try_into().map(u32::from_le_bytes) else {
                hellos.push((sender, hello));
                continue;
            };
            hellos.retain(|(earlier_sender, earlier)| {
                *earlier_sender != sender || !earlier.starts_with(&hello)
            });
            if self.routes[sender].tag == withdrawn {
                self.routes[sender].tag = HELLO_TAG;
            }
        }
        hellos.retain(|(sender, hello)| match hello.split_first_chunk() {
            Some((tag, theirs)) if theirs == name.as_bytes() && self.routes[*sender].tag == HELLO_TAG => {
                self.routes[*sender].tag = u32::from_le_bytes(*tag);
                false
            }
            _ => true,
        });
        Ok(self.routes.iter().filter(|route| route.tag == HELLO_TAG).map(|route| route.peer).collect())
    }

    fn send_to_all(&mut self, bytes: Vec<u8>) -> Result<()> {
        let len = bytes.len();
        if len > MAX_MESSAGE_BYTES {
            return Err(Error::invalid(format!(
                "over MPI a rank can gather less than 1 GiB of bytes, not {len}"
            )));
        }
        let mut parcel = InFlightBuffer::new(self.world, bytes);
        let peers = self.routes.iter().filter(|route| route.peer != self.rank);
        // One that cannot be reached must not keep bad news from the rest.
        let outcomes: Vec<_> = peers.map(|&route| parcel.send(0..len, route)).collect();
        self.outbox.push(parcel);
        outcomes.into_iter().collect()
    }
}

impl Channel for MpiChannel {
    fn send(&mut self, letter: ControlMessage) -> Result<()> {
        self.send_to_all(letter.encode())
    }

    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>> {
        self.undelivered()?;
        while let Some((sender, bytes)) = self.inbox.next(self.world, self.routes[self.rank].tag)? {
            if let Some(rank) = self.routes.iter().position(|route| route.world_rank == sender) {
                return Ok(Some((rank, ControlMessage::from_rank(rank, &bytes)?)));
            }
        }
        Ok(None)
    }

    fn undelivered(&mut self) -> Result<Vec<usize>> {
        let awaited = self.outbox.iter_mut().map(InFlightBuffer::awaited).collect::<Result<Vec<_>>>()?;
        self.outbox.retain(|parcel| !parcel.is_complete());
        Ok(awaited.concat())
    }

    fn adopt(link: &Arc<RemoteLink<Self>>) {
        let mut links = LINKS.lock().unwrap_or_else(PoisonError::into_inner);
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(link));
    }

    fn tensor_path(link: Arc<RemoteLink<Self>>) -> Option<TensorPath> {
        let (world, mut routes) = link.with_channel(|channel| (channel.world, channel.routes.clone()));
        routes.iter_mut().for_each(|route| route.tag += 1);
        Some(TensorPath::Mpi(Box::new(TensorBuffer {
            link,
            routes,
            buffer: InFlightBuffer::new(world, Vec::new()),
        })))
    }

    fn new_address(&self) -> Result<u32> {
        // MPI itself refuses a tag past its own limit, which is at least 32767.
        let next = |tag: u32| Some(tag + 2).filter(|&next| i32::try_from(next).is_ok());
        let tag = NEXT_TAG.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        tag.map_err(|_| Error::setup("this process has used up MPI's tags"))
    }

    fn split(
        &self,
        members: &[(usize, u32)],
        ticket: JoinParams,
    ) -> impl FnOnce(CancelCheck) -> Result<Self> + use<> {
        let route = |(peer, &(member, tag)): (_, &(usize, _))| Route { peer, tag, ..self.routes[member] };
        let (world, routes) = (self.world, members.iter().enumerate().map(route).collect());
        move |_| Ok(Self { world, rank: ticket.rank, routes, outbox: Vec::new(), inbox: Inbox(Vec::new()) })
    }
}

impl Drop for MpiChannel {
    fn drop(&mut self) {
        let mut waited = Stopwatch::start();
        while self.undelivered().is_ok_and(|peers| !peers.is_empty()) && waited.elapsed() < SHUTDOWN_TIMEOUT {
            thread::sleep(POLL);
        }
    }
}

struct TensorBuffer {
    link: Arc<RemoteLink<MpiChannel>>,
    /// By rank: where its tensors go. This rank's own tag is the one to receive on.
    routes: Vec<Route>,
    buffer: InFlightBuffer,
}

impl TransferBuffer for TensorBuffer {
    fn idle_bytes(&mut self) -> Option<&mut Vec<u8>> {
        self.buffer.idle_bytes()
    }

    fn send(&mut self, range: Range<usize>, peer: usize) -> Result<()> {
        self.buffer.send(range, self.routes[peer])
    }

    fn receive(&mut self, range: Range<usize>, peer: usize) -> Result<()> {
        self.buffer.receive(range, Route { tag: self.routes[self.link.rank()].tag, ..self.routes[peer] })
    }

    fn wait(&mut self) -> Result<()> {
        self.link.wait(|| self.buffer.awaited())
    }
}
