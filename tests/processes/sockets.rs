//! Calls on the socket of a rank 0 that the test started.

use std::fs;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::job::{Process, until};

/// The sockets of `process` that bear the name of its meeting: the listener, and one for each caller.
pub fn meeting_sockets(process: &Process) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
    let own: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let table = fs::read(format!("/proc/{}/net/unix", process.id())).unwrap();
    let name_if_own = |line: &str| {
        let [inode, name] = line.split_whitespace().skip(6).collect::<Vec<_>>()[..] else { return None };
        own.contains(&format!("socket:[{inode}]").into()).then_some(name.strip_prefix('@')?.to_owned())
    };
    String::from_utf8_lossy(&table).lines().filter_map(name_if_own).collect()
}

pub fn meeting_name(process: &Process) -> String {
    until(|| meeting_sockets(process).pop())
}

pub fn address(name: &str) -> SocketAddrUnix {
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

pub fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

pub fn call(name: &str) -> OwnedFd {
    let socket = socket();
    until(|| net::connect(&socket, &address(name)).ok());
    socket
}

/// The first packet of a real rank.
pub fn hello(rank: u32, size: u32, version: &str) -> Vec<u8> {
    [&b"coc-ops\0\0"[..], &coc_core::encode(&(rank, size, version))].concat()
}
