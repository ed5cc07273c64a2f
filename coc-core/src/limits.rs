//! The largest inputs that are accepted. Anything past them is refused at once.

/// The most ranks in a domain.
pub const MAX_RANKS: usize = 1024;

/// The largest M, K or N. Vendor libraries narrow extents to 32 bits.
pub const MAX_EXTENT: usize = i32::MAX as usize;

/// The most elements in one matrix of a call, so that no byte count overflows.
pub const MAX_ELEMENTS: u64 = 1 << 48;

/// The most bytes in a domain's name.
pub const MAX_NAME_BYTES: usize = 256;

/// The most CPU threads of one rank.
pub const MAX_THREADS: usize = 1024;

/// The longest timeout: 30 days.
pub const MAX_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30 * 24 * 3600);
