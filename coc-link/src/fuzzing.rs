//! What the targets in `fuzz/` need of this crate's insides.

use coc_core::{decode, encode};

pub use crate::identity::VERSION;
use crate::remote::message::ControlMessage;
use crate::remote::peer_table::PeerTable;
use crate::rendezvous::socket::Packet;
pub use crate::rendezvous::socket::socket_name;
pub use crate::shm::segment::segment_bytes;

/// Reads `bytes` as each kind of message. What is accepted must come out the same when written again.
pub fn read_messages(bytes: &[u8]) {
    if let Some(packet) = Packet::decode(bytes) {
        assert_eq!(Packet::decode(&packet.encode()), Some(packet));
    }
    if let Some(written) = decode::<ControlMessage>(bytes).map(|message| encode(&message)) {
        assert_eq!(decode::<ControlMessage>(&written).map(|again| encode(&again)), Some(written));
    }
    let introductions: Vec<_> = bytes.split(|&byte| byte == b'\n').map(Vec::from).collect();
    if let Ok(peers) = PeerTable::new(&introductions) {
        for (local_rank, local_size) in (0..introductions.len()).map(|rank| peers.place_on_host(rank)) {
            assert!(local_rank < local_size);
        }
    }
}
