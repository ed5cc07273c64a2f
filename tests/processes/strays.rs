//! Connections to rank 0 that are not its ranks'.

use rustix::net::{self, RecvFlags, SendFlags};

use crate::job::{Job, NEVER, checked_sum, join};
use crate::sockets::{call, hello, meeting_name};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn stray_and_malformed_connections_neither_crash_nor_stall_a_meeting() {
    let job = Job::new(|| checked_sum(&join(NEVER)?, 1, 4));
    let host = job.start(0, 2);
    let (name, mut rng) = (meeting_name(&host), fastrand::Rng::with_seed(5));
    let valid = hello(1, 2, VERSION);
    let mut packets = vec![vec![0; 100_000], hello(2, 2, VERSION), hello(u32::MAX, 0, "")];
    packets.extend((0..17).map(|len| valid[..len].to_vec()));
    packets.extend((1..=u8::MAX).map(|kind| [&valid[..8], &[kind]].concat()));
    packets.extend((0..50).map(|len| (0..len).map(|_| rng.u8(..)).collect()));
    for packet in packets {
        // Rank 0 may have hung up already.
        let _ = net::send(call(&name), &packet, SendFlags::NOSIGNAL);
    }
    let _silent: Vec<_> = (0..200).map(|_| call(&name)).collect();
    job.start(1, 2).expect_ok();
    host.expect_ok();
}

#[test]
fn a_rank_of_another_release_is_turned_away() {
    let job = Job::new(|| join(NEVER).map(drop));
    let host = job.start(0, 2);
    let (socket, mut answer) = (call(&meeting_name(&host)), [0; 256]);
    net::send(&socket, &hello(1, 2, "0.0.1"), SendFlags::NOSIGNAL).unwrap();
    net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
    let reason = format!("rank 1 runs coc-ops 0.0.1, but rank 0 runs {VERSION}");
    assert!(String::from_utf8_lossy(&answer).contains(&reason));
    host.expect(&["setup:", &reason]);
}
