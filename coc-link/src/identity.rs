//! Names for releases, users, machines and domains.

use std::fs;
use std::hash::{BuildHasher, RandomState};

/// Hexadecimal digits that no other process will pick, to name a one-off meeting.
pub fn random_token() -> String {
    let word = || RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
    format!("{:016x}{:016x}", word(), word())
}

/// Ranks must agree on the segment's layout and on the schedules, so they must be one release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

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

/// The same for all processes under one boot of one kernel.
pub fn this_machine() -> String {
    digest(&fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default())
}
