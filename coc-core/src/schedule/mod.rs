//! Composed and overlapped plans as data, written once for all devices.

mod builder;
mod caps;
mod composer;
mod cost;
mod counted;
mod graph;
mod ops;
mod print;
mod region;
mod steps;
mod taper;
#[cfg(test)]
mod tests;
mod transfers;

pub use caps::{BackendCaps, PeerSums};
pub use counted::CountedCalls;
pub use region::{Buffer, Buffers, Fold, Region};
pub use steps::{Action, Schedule, Step};
