//! The packets of the handshake, and the local socket that carries them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use coc_core::interrupt;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::close_on_fork::CloseOnFork;

pub type Socket = CloseOnFork<OwnedFd>;

const MAGIC: &[u8] = b"coc-ops\0";
const MAX_PACKET_BYTES: usize = 4096;

/// In the order in which they are sent.
#[derive(Debug, PartialEq, Eq)]
pub enum Packet {
    /// To rank 0.
    Hello { rank: u32, size: u32, version: String },
    /// From rank 0: the sender is counted, and the rest are awaited.
    Seated,
    /// From rank 0, with the segment's descriptor.
    Welcome { shares_process: bool },
    /// To rank 0: the segment is mapped and the lock taken.
    Ready,
    /// From rank 0: all are ready.
    Go,
    /// To rank 0: the sender's timeout, in milliseconds, has passed.
    GiveUp(u64),
    /// Either way, at any time: the set-up has failed.
    Fault(String),
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = match self {
            Self::Hello { rank, size, version } => {
                [MAGIC, &[0], &rank.to_le_bytes(), &size.to_le_bytes(), version.as_bytes()].concat()
            }
            Self::Seated => [MAGIC, &[1]].concat(),
            Self::Welcome { shares_process } => [MAGIC, &[2, u8::from(*shares_process)]].concat(),
            Self::Ready => [MAGIC, &[3]].concat(),
            Self::Go => [MAGIC, &[4]].concat(),
            Self::GiveUp(timeout) => [MAGIC, &[6], &timeout.to_le_bytes()].concat(),
            Self::Fault(reason) => [MAGIC, &[5], reason.as_bytes()].concat(),
        };
        bytes.truncate(MAX_PACKET_BYTES);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match bytes.strip_prefix(MAGIC)? {
            [0, rest @ ..] => {
                let (rank, rest) = rest.split_first_chunk()?;
                let (size, version) = rest.split_first_chunk()?;
                let version = std::str::from_utf8(version).ok()?.to_owned();
                Self::Hello { rank: u32::from_le_bytes(*rank), size: u32::from_le_bytes(*size), version }
            }
            [1] => Self::Seated,
            [2, shares_process] => Self::Welcome { shares_process: *shares_process != 0 },
            [3] => Self::Ready,
            [4] => Self::Go,
            [5, reason @ ..] => Self::Fault(String::from_utf8_lossy(reason).into_owned()),
            [6, timeout @ ..] => Self::GiveUp(u64::from_le_bytes(timeout.try_into().ok()?)),
            _ => return None,
        })
    }
}

/// A socket that never blocks and keeps packets whole.
pub fn new_socket() -> io::Result<Socket> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(Socket::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))?)
}

/// The process at the other end, if it is this user's. Its number is 0 if it is not visible here.
pub fn own_users_process(socket: &OwnedFd) -> Option<libc::pid_t> {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the descriptor is open, and the option writes at most `len` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut len,
        )
    };
    (status == 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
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
    loop {
        let mut bytes = [0; MAX_PACKET_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
        {
            Ok(received) => {
                let file = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                    _ => None,
                });
                let packet = bytes.get(..received.bytes).and_then(Packet::decode);
                return packet.map_or(Arrival::Gone, |packet| Arrival::Packet(packet, file));
            }
            Err(Errno::AGAIN) => return Arrival::Nothing,
            Err(Errno::INTR) => {}
            Err(_) => return Arrival::Gone,
        }
    }
}

/// Waits a little for one of `sockets` to have news, at most for `limit`.
pub fn wait_for_any<'a>(sockets: impl IntoIterator<Item = &'a Socket>, limit: Duration) {
    let mut polled: Vec<_> =
        sockets.into_iter().map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN)).collect();
    let limit = limit.min(interrupt::INTERVAL).try_into().ok();
    // Whatever ends the wait, the caller looks again.
    let _ = rustix::event::poll(&mut polled, limit.as_ref());
}
