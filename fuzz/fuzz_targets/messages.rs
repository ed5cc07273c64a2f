//! Any bytes as a packet of the handshake, a control message between hosts, or the ranks' introductions.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coc_link::fuzzing::read_messages(bytes));
