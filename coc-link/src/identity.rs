//! Names for releases, users, machines, hosts and domains.

use std::fs;

use serde::Serialize;

/// Ranks must agree on the segment's layout and on the schedules, so they must be one release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// 32 hexadecimal digits that no other process will pick.
pub fn random_token() -> String {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the operating system gives no random numbers");
    format!("{:032x}", u128::from_le_bytes(bytes))
}

/// Any value as 32 hexadecimal digits, by 128-bit FNV-1a. Unlike the standard library's hash it is the same in
/// every build, so that ranks of different releases still find each other and are told that they differ.
pub fn digest(value: &impl Serialize) -> String {
    let hash = coc_core::encode(value)
        .into_iter()
        .fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d_u128, |hash, byte| {
            (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b)
        });
    format!("{hash:032x}")
}

/// The user that this process acts as.
pub fn user() -> u32 {
    #[cfg(target_os = "linux")]
    return rustix::process::geteuid().as_raw();
    #[cfg(not(target_os = "linux"))]
    0
}

/// The same for all processes under one boot of one kernel.
pub fn this_machine() -> String {
    digest(&fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default())
}

/// The same for all that a local socket reaches: one machine, one network namespace and one user.
pub fn this_host() -> String {
    digest(&(this_machine(), namespace("thread-self/ns/net"), user()))
}

/// The name of the namespace that `link`, a path within /proc, points to.
pub fn namespace(link: &str) -> String {
    fs::read_link(format!("/proc/{link}")).unwrap_or_default().display().to_string()
}
