//! The packets of the handshake, and the local socket that carries them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use coc_core::{Error, Result, interrupt};
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

use crate::close_on_fork::CloseOnFork;
use crate::identity::{digest, user};
use crate::rendezvous::claim::Claim;

pub type Socket = CloseOnFork<OwnedFd>;

const MAGIC: &[u8] = b"coc-ops\0";
/// A longer reason is cut, so that its packet fits.
const MAX_REASON_CHARS: usize = 4000;
const MAX_PACKET_BYTES: usize = 16 << 10;

/// In the order in which they are sent. `Hello` and `Fault` must keep their places, so that ranks of different
/// releases can be told that they differ.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packet {
    /// To rank 0.
    Hello(Claim),
    /// From rank 0: the sender is counted, and the rest are awaited.
    Accepted,
    /// From rank 0, with the segment's descriptor.
    Segment { shares_process: bool },
    /// To rank 0: the segment is mapped and the lock taken.
    Ready,
    /// From rank 0: all are ready.
    Go,
    /// Either way, at any time: the set-up has failed.
    Fault(String),
    /// To rank 0: the sender's timeout has passed.
    GiveUp(Duration),
}

impl Packet {
    pub fn fault(cause: &Error) -> Self {
        Self::Fault(cause.to_string().chars().take(MAX_REASON_CHARS).collect())
    }

    pub fn encode(&self) -> Vec<u8> {
        [MAGIC, &coc_core::encode(self)].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        coc_core::decode(bytes.strip_prefix(MAGIC)?)
    }
}

/// The name of this user's abstract socket for `key`.
pub fn socket_name(key: &impl Serialize) -> String {
    format!("coc-ops/{}/{}", user(), digest(key))
}

pub fn system_error(error: impl Into<io::Error>) -> Error {
    Error::setup(format!("the ranks' socket or shared memory could not be set up: {}", error.into()))
}

/// A socket that never blocks and keeps packets whole.
pub fn new_socket() -> Result<Socket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Socket::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))
        .map_err(system_error)
}

/// The process at the other end, if it is this user's. Its number is 0 if it is not visible here.
pub fn own_users_process(socket: &OwnedFd) -> Option<libc::pid_t> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let (socket, to) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the descriptor is open, and the option writes at most `len` bytes to `peer`.
    let status = unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &raw mut len) };
    (status == 0 && peer.uid == user()).then_some(peer.pid)
}

/// Sends a packet. A peer that is gone shows when it is next read, so failure is not reported.
pub fn send(socket: &OwnedFd, packet: &Packet, file: Option<BorrowedFd>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let _ = net::sendmsg(socket, &[IoSlice::new(&packet.encode())], &mut control, SendFlags::NOSIGNAL);
}

/// What came from a socket.
pub enum Arrival {
    Packet(Packet, Option<OwnedFd>),
    /// The other end closed, or sent something that is no packet.
    Gone,
    Nothing,
}

/// The next packet, if one has come.
pub fn receive(socket: &OwnedFd) -> Arrival {
    let mut bytes = [0; MAX_PACKET_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let receive = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
    let len = match retry_on_intr(receive) {
        Ok(received) => received.bytes,
        Err(Errno::AGAIN) => return Arrival::Nothing,
        Err(_) => return Arrival::Gone,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    bytes.get(..len).and_then(Packet::decode).map_or(Arrival::Gone, |packet| Arrival::Packet(packet, file))
}

/// Waits a little for one of `sockets` to become readable, at most for `limit`.
pub fn wait_for_any<'a>(sockets: impl IntoIterator<Item = &'a Socket>, limit: Duration) {
    let mut polled: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN)).collect();
    let limit = limit.min(interrupt::INTERVAL).try_into().ok();
    // Whatever ends the wait, the caller looks again.
    let _ = rustix::event::poll(&mut polled, limit.as_ref());
}
