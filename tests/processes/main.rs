//! Ranks as real processes, which are killed, stopped and misled.

#![cfg(target_os = "linux")]

#[path = "../api/call_op.rs"]
mod call_op;
mod failures;
mod footprint;
#[path = "../support/heap.rs"]
mod heap;
mod job;
mod launchers;
mod meeting;
mod numa;
mod scratch;
mod soak;
mod sockets;
mod strays;
mod surroundings;
mod unnamed;
