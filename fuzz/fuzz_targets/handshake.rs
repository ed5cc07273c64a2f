//! A real rank, as rank 0 or as another, against peers that send anything in any order. It must return.

#![no_main]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use coc_link::fuzzing::{VERSION, segment_bytes, socket_name};
use coc_link::{JoinParams, Rendezvous, random_token};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};

const TIMEOUT: Duration = Duration::from_millis(3);

static JOB: LazyLock<String> = LazyLock::new(random_token);

fn socket() -> OwnedFd {
    let flags = net::SocketFlags::NONBLOCK;
    net::socket_with(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, flags, None).unwrap()
}

fn segment(choice: u8) -> OwnedFd {
    let file = fs::memfd_create("fuzz", MemfdFlags::ALLOW_SEALING).unwrap();
    let right_and_wrong = [segment_bytes(2), segment_bytes(3), 4096, 0];
    fs::ftruncate(&file, right_and_wrong[usize::from(choice & 3)] as u64).unwrap();
    if choice & 4 == 0 {
        fs::fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
    }
    file
}

/// Most packets are nearly right, since the `messages` target has the others.
fn send(socket: &OwnedFd, kind: u8, rest: &[u8]) {
    let small = |index: usize| rest.get(index).map_or(0, |byte| byte % 5);
    let packet = match kind & 15 {
        15 => rest.to_vec(),
        8.. => [&b"coc-ops\0\0"[..], &[small(0), small(1), VERSION.len() as u8], VERSION.as_bytes()].concat(),
        kind => [&b"coc-ops\0"[..], &[kind], rest].concat(),
    };
    let file = (kind & 128 != 0).then(|| segment(kind >> 4));
    let files = Vec::from_iter(file.iter().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let _ = net::sendmsg(socket, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [role, script @ ..] = bytes else { return };
    let (rank, size) = (usize::from(role & 1), 2 + usize::from(role >> 1 & 1));
    let address = SocketAddrUnix::new_abstract_name(socket_name(&(&*JOB, "")).as_bytes()).unwrap();
    let listener = (role & 5 != 0).then(socket).inspect(|listener| {
        net::bind(listener, &address).unwrap();
        net::listen(listener, 8).unwrap();
    });
    let params = JoinParams { job: JOB.clone(), name: String::new(), rank, size, timeout: TIMEOUT };
    let real = thread::spawn(move || drop(params.join(Rendezvous::Socket)));
    let connect = || loop {
        let peer = match &listener {
            Some(listener) => net::accept_with(listener, net::SocketFlags::NONBLOCK).ok(),
            None => Some(socket()).filter(|peer| net::connect(peer, &address).is_ok()),
        };
        if peer.is_some() || real.is_finished() {
            break peer;
        }
        thread::yield_now();
    };
    let mut peers = [None, None, None];
    for step in script.split(|&byte| byte == 0xff) {
        let [action, kind, rest @ ..] = step else { continue };
        let peer = &mut peers[usize::from(action % 3)];
        match action >> 5 {
            6 => thread::sleep(Duration::from_micros(100)),
            7 => *peer = None,
            _ => {
                *peer = peer.take().or_else(connect);
                peer.iter().for_each(|peer| send(peer, *kind, rest));
            }
        }
    }
    real.join().unwrap();
});
