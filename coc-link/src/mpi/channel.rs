//! Control messages over MPI.
//!
//! Making a communicator blocks, so all domains share one and are told apart by tags. Each rank picks
//! the tags on which it receives, and never uses one for two domains.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use coc_core::wait::Backoff;
use coc_core::{Error, Result, Transport, decode, encode, interrupt, name_ranks, require};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::buffer::{Endpoint, InFlightBuffer, MAX_MESSAGE_BYTES};
use super::library::{World, leave_at_exit};
use super::transport::MpiTransport;
use crate::identity::digest;
use crate::params::JoinParams;
use crate::remote::link::{Channel, RemoteLink};
use crate::remote::message::ControlMessage;

const HELLO_TAG: u32 = 0;
/// How long leaving waits for its last messages to go out.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Backoff = Backoff::every(Duration::from_micros(200));

/// A domain takes two tags: one for control messages, and the next for tensors.
static NEXT_TAG: AtomicU32 = AtomicU32::new(2);
/// The hellos on their way in, and those that no joining domain has yet claimed, in order and with their senders.
static HELLOS: Mutex<(Inbox, Vec<(usize, Hello)>)> = Mutex::new((Inbox(Vec::new()), Vec::new()));

/// What a rank that joins sends to all others.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// The tag on which it receives.
    tag: u32,
    /// The digest of the domain's name. `None` withdraws the earlier hello with this tag.
    name: Option<String>,
}

pub struct MpiChannel {
    world: &'static World,
    rank: usize,
    /// By rank.
    endpoints: Vec<Endpoint>,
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
            if is_first && self.0[index].1.pending_peers()?.is_empty() {
                let (sender, mut buffer) = self.0.remove(index);
                return Ok(Some((sender, std::mem::take(buffer.idle_bytes()?))));
            }
        }
        Ok(None)
    }
}

impl MpiChannel {
    fn new(world: &'static World, rank: usize, endpoints: Vec<Endpoint>) -> Self {
        Self { world, rank, endpoints, outbox: Vec::new(), inbox: Inbox(Vec::new()) }
    }

    /// Collective over all of the launcher's ranks.
    pub fn start(&JoinParams { ref name, rank, size, timeout, .. }: &JoinParams) -> Result<Self> {
        let world = World::get(timeout)?;
        if (world.rank, world.size) != (rank, size) {
            return Err(Error::setup(format!(
                "the launcher started rank {rank} of {size}, but MPI sees rank {} of {}. The launcher must \
                 belong to the MPI that this program was built with",
                world.rank, world.size
            )));
        }
        let endpoints = (0..size).map(|peer| Endpoint { peer, world_rank: peer, tag: HELLO_TAG }).collect();
        let mut channel = Self::new(world, rank, endpoints);
        let (tag, name) = (channel.new_address()?, digest(name));
        channel.send_to_all(encode(&Hello { tag, name: Some(name.clone()) }))?;
        channel.endpoints[rank].tag = tag;
        let joined = POLL.until(|waited| match &channel.claim_hellos(&name)?[..] {
            [] => Ok(Some(())),
            missing if waited >= timeout => {
                let ranks = name_ranks(missing.iter().copied());
                Err(Error::setup(format!("timed out: {ranks} did not join within {timeout:?}"))
                    .with_rank_at_fault(missing[0]))
            }
            _ => interrupt::check().map(|()| None),
        });
        if joined.is_err() {
            // The hello is withdrawn, or a late rank would take it for that of this rank's next try.
            channel.endpoints.iter_mut().for_each(|endpoint| endpoint.tag = HELLO_TAG);
            let _ = channel.send_to_all(encode(&Hello { tag, name: None }));
        }
        joined.map(|()| channel)
    }

    /// Learns the tags of those that have joined, and returns the others.
    fn claim_hellos(&mut self, name: &str) -> Result<Vec<usize>> {
        let (inbox, unclaimed) = &mut *HELLOS.lock();
        while let Some((sender, bytes)) = inbox.next(self.world, HELLO_TAG)? {
            match decode(&bytes) {
                Some(Hello { tag, name: None }) => {
                    unclaimed.retain(|(other, earlier)| (*other, earlier.tag) != (sender, tag));
                    if self.endpoints[sender].tag == tag {
                        self.endpoints[sender].tag = HELLO_TAG;
                    }
                }
                hello => unclaimed.extend(hello.map(|hello| (sender, hello))),
            }
        }
        unclaimed.retain(|(sender, hello)| {
            let is_awaited = hello.name.as_deref() == Some(name) && self.endpoints[*sender].tag == HELLO_TAG;
            if is_awaited {
                self.endpoints[*sender].tag = hello.tag;
            }
            !is_awaited
        });
        let missing = self.endpoints.iter().filter(|endpoint| endpoint.tag == HELLO_TAG);
        Ok(missing.map(|endpoint| endpoint.peer).collect())
    }

    fn send_to_all(&mut self, bytes: Vec<u8>) -> Result<()> {
        let len = bytes.len();
        require!(len <= MAX_MESSAGE_BYTES, "over MPI a rank can gather less than 1 GiB of bytes, not {len}")?;
        let mut buffer = InFlightBuffer::new(self.world, bytes);
        let peers = self.endpoints.iter().filter(|endpoint| endpoint.peer != self.rank);
        // Every send is tried, so that a peer which cannot be reached does not keep bad news from the rest.
        let outcomes: Vec<_> = peers.map(|&endpoint| buffer.send(0..len, endpoint)).collect();
        self.outbox.push(buffer);
        outcomes.into_iter().collect()
    }
}

impl Channel for MpiChannel {
    fn send(&mut self, message: ControlMessage) -> Result<()> {
        self.send_to_all(encode(&message))
    }

    fn receive(&mut self) -> Result<Option<(usize, ControlMessage)>> {
        self.undelivered()?;
        while let Some((sender, bytes)) = self.inbox.next(self.world, self.endpoints[self.rank].tag)? {
            if let Some(rank) = self.endpoints.iter().position(|endpoint| endpoint.world_rank == sender) {
                return Ok(Some((rank, ControlMessage::from_rank(rank, &bytes)?)));
            }
        }
        Ok(None)
    }

    fn undelivered(&mut self) -> Result<Vec<usize>> {
        let peers = self.outbox.iter_mut().map(InFlightBuffer::pending_peers).collect::<Result<Vec<_>>>()?;
        self.outbox.retain(|buffer| !buffer.is_complete());
        Ok(peers.concat())
    }

    fn register(link: &Arc<RemoteLink<Self>>) {
        leave_at_exit(Arc::downgrade(link) as _);
    }

    fn transport(link: Arc<RemoteLink<Self>>) -> Option<Box<dyn Transport>> {
        let (world, mut endpoints) = link.with_channel(|channel| (channel.world, channel.endpoints.clone()));
        endpoints.iter_mut().for_each(|endpoint| endpoint.tag += 1);
        let buffer = InFlightBuffer::new(world, Vec::new());
        Some(Box::new(MpiTransport { link, endpoints, buffer, recv_targets: Vec::new() }))
    }

    fn new_address(&self) -> Result<u32> {
        // MPI itself refuses a tag past its own limit, which is at least 32767.
        let next = |tag: u32| Some(tag + 2).filter(|&next| i32::try_from(next).is_ok());
        let tag = NEXT_TAG.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        tag.map_err(|_| Error::setup("this process has used up MPI's tags"))
    }

    fn split(parent: &RemoteLink<Self>, members: &[(usize, u32)], params: &JoinParams) -> Result<Self> {
        let (world, parents) = parent.with_channel(|channel| (channel.world, channel.endpoints.clone()));
        let endpoints =
            (0..).zip(members).map(|(peer, &(member, tag))| Endpoint { peer, tag, ..parents[member] });
        Ok(Self::new(world, params.rank, endpoints.collect()))
    }
}

impl Drop for MpiChannel {
    fn drop(&mut self) {
        let _ = POLL.poll_for(SHUTDOWN_TIMEOUT, |_| Ok(self.undelivered()?.is_empty()));
    }
}
