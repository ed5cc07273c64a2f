//! The Ascend backend, through the real shim, against the stand-ins of `scripts/simulate ascend`.

mod aborts;
mod block;
mod case;
mod communicators;
mod contexts;
mod domains;
mod failures;
mod fusion;
mod graphs;
mod harness;
#[path = "../support/heap.rs"]
mod heap;
mod hot_path;
mod kernels;
mod plans;
mod proof;
mod quantised;
mod schedules;
mod threads;
