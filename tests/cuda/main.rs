//! The CUDA backend against the stand-ins: `scripts/simulate cuda cargo test --features cuda --test cuda`.
//!
//! The stand-ins end the process when a rule of CUDA's is broken, so a test that passes broke none.

mod backlogs;
mod barriers;
mod bytes;
mod communicators;
mod comparison;
mod contexts;
mod deferred;
mod epilogues;
mod faults;
mod footprint;
mod gpu_check;
mod graphs;
#[path = "../support/heap.rs"]
mod heap;
mod hosts;
mod hot_path;
mod job;
mod kernels;
mod loading;
mod lost_work;
mod memory;
mod overlap;
mod peer;
mod peer_faults;
mod peer_join;
mod per_thread;
mod proof;
mod quant_job;
mod quantised;
mod reserve;
mod schedules;
mod specimens;
mod spinning;
mod support;
