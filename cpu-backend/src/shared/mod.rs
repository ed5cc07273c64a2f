//! Ranks on one host, as threads or processes, that exchange data through shared memory.
//!
//! | File | Job |
//! |---|---|
//! | `rounds` | the lock-step protocol that orders all accesses |
//! | `signatures` | the protocol that compares calls without waiting |
//! | `segment` | the memory and its layout |
//! | `link` | waiting, failure and the control messages |
//! | `exchange` | sends and receives of any size, through the bounded stages |
//! | `meeting` | how processes find each other and get the memory |

mod exchange;
mod link;
#[cfg(target_os = "linux")]
mod meeting;
mod rounds;
mod segment;
mod signatures;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic;

pub use link::SharedLink;
pub(crate) use link::Stage;
#[cfg(fuzzing)]
pub use meeting::{Packet, socket_name};
pub(crate) use rounds::{Rounds, Step};
#[cfg(fuzzing)]
pub use segment::segment_bytes;

/// Asked now and then during a meeting. It fails once the ranks that are awaited cannot come.
pub(crate) type Lookout<'a> = &'a dyn Fn() -> coc_core::Result<()>;

/// Hexadecimal digits that no other process will pick, to name a one-off meeting.
pub fn random_token() -> String {
    let word = || RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
    format!("{:016x}{:016x}", word(), word())
}

/// Ranks must agree on the segment's layout and on the schedules, so they must be one release.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A name of any length as 32 hexadecimal digits, by 128-bit FNV-1a.
pub(crate) fn digest(name: &str) -> String {
    let hash = name.bytes().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d_u128, |hash, byte| {
        (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b)
    });
    format!("{hash:032x}")
}

/// The user that this process acts as.
pub(crate) fn user() -> u32 {
    #[cfg(target_os = "linux")]
    return rustix::process::geteuid().as_raw();
    #[cfg(not(target_os = "linux"))]
    0
}
