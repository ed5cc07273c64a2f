//! What the targets in `fuzz/` need of this crate's insides.

pub use crate::identity::VERSION;
use crate::remote::channel::ControlMessage;
use crate::remote::peer_table::PeerTable;
use crate::rendezvous::socket::Packet;
pub use crate::rendezvous::socket::socket_name;
pub use crate::shm::segment::segment_bytes;

/// Reads `bytes` as each kind of message. What is accepted must come out the same when written again.
pub fn read_messages(bytes: &[u8]) {
    if let Some(packet) = Packet::decode(bytes).filter(|_| bytes.len() < 1000) {
        assert_eq!(Packet::decode(&packet.encode()), Some(packet));
    }
    if let Some(letter) = ControlMessage::decode(bytes) {
        assert_eq!(
            ControlMessage::decode(&letter.encode()).map(|again| again.encode()),
            Some(letter.encode())
        );
    }
    let introductions: Vec<_> = bytes.split(|&byte| byte == b'\n').map(Vec::from).collect();
    if let Ok(roster) = PeerTable::new(&introductions) {
        for (local_rank, local_size) in (0..introductions.len()).map(|rank| roster.placement(rank)) {
            assert!(local_rank < local_size);
        }
    }
}
