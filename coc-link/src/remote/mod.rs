//! The link among ranks that may be on several hosts.
//!
//! | File | Job |
//! |---|---|
//! | `message` | the control messages |
//! | `link` | the link over any channel: rounds, deadlines, failure, splits |
//! | `reports` | what ranks tell each other between rounds |
//! | `peer_table` | what the ranks first tell each other |

pub mod link;
pub mod message;
pub mod peer_table;
mod reports;
#[cfg(all(test, target_os = "linux"))]
mod tests;
