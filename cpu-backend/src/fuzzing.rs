//! What the targets in `fuzz/` need of this crate's insides.

use crate::hosts::{Letter, Roster};
use crate::shared::Packet;
pub use crate::shared::{segment_bytes, socket_name};

/// The release that a rank must claim.
pub const VERSION: &str = crate::shared::VERSION;

/// Reads `bytes` as each kind of message. What is accepted must come out the same when written again.
pub fn read_messages(bytes: &[u8]) {
    if let Some(packet) = Packet::decode(bytes).filter(|_| bytes.len() < 1000) {
        assert_eq!(Packet::decode(&packet.encode()), Some(packet));
    }
    if let Some(letter) = Letter::decode(bytes) {
        assert_eq!(Letter::decode(&letter.encode()).map(|again| again.encode()), Some(letter.encode()));
    }
    let introductions: Vec<_> = bytes.split(|&byte| byte == b'\n').map(Vec::from).collect();
    if let Ok(roster) = Roster::new(&introductions) {
        for (local_rank, local_size) in (0..introductions.len()).map(|rank| roster.placement(rank)) {
            assert!(local_rank < local_size);
        }
    }
}
