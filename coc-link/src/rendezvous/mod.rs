//! How ranks make first contact.

pub mod callback;
#[cfg(target_os = "linux")]
mod claim;
#[cfg(target_os = "linux")]
pub mod file;
#[cfg(target_os = "linux")]
pub mod socket;
