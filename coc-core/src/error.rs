//! The library's error type.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of a library call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

crate::named_enum! {
    /// What kind of fault an [`Error`] reports.
    pub enum ErrorKind ("error kind") {
        /// This rank's arguments were refused. Nothing was sent or written.
        InvalidArgument = "invalid_argument",
        /// The backend cannot compute this call. The domain stays usable.
        Unsupported = "unsupported",
        /// A backend's library or device is missing, or the backend was not built in.
        Unavailable = "unavailable",
        /// The ranks could not form a domain.
        Setup = "setup",
        /// The ranks entered different calls.
        Mismatch = "mismatch",
        /// Another rank died, left, failed, or had its call refused.
        PeerFailed = "peer_failed",
        /// A rank or a device did not finish within the timeout.
        Timeout = "timeout",
        /// This rank aborted the domain.
        Aborted = "aborted",
        /// Host or device memory is too small for the request.
        OutOfMemory = "out_of_memory",
        /// A device, a vendor library or the engine's own kernel reported a fault.
        Backend = "backend",
        /// A file could not be read or written.
        Io = "io",
    }
}

/// `Ok` if the condition holds, and otherwise an `InvalidArgument` error with the message.
#[macro_export]
#[doc(hidden)]
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if $holds { Ok(()) } else { Err($crate::Error::invalid(format!($($message)+))) }
    };
}

/// A failure, with its kind and a message that names the cause.
///
/// Its serde form is for messages between ranks, and may change in any release.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank_at_fault: Option<usize>,
}

impl Error {
    /// An error of the caller's own, such as an engine's kernel returns from a callback.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), rank_at_fault: None }))
    }

    /// What kind of fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The first rank known to have died, failed or been late, if the fault lies with one.
    pub fn rank_at_fault(&self) -> Option<usize> {
        self.0.rank_at_fault
    }
}

/// Shorthands for the crates of this workspace; not part of the stable interface.
#[doc(hidden)]
impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn setup(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Setup, message)
    }

    pub fn backend(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Backend, message)
    }

    pub fn allocation_failed(bytes: usize) -> Self {
        Self::new(ErrorKind::OutOfMemory, format!("{bytes} bytes of memory could not be allocated"))
    }

    pub fn panicked(rank: usize) -> Self {
        Self::new(ErrorKind::PeerFailed, format!("rank {rank} panicked")).with_rank_at_fault(rank)
    }

    /// Names two ranks with their calls. `hint` ends the sentence.
    pub fn different_calls(
        (low, first): (usize, impl fmt::Display),
        (high, second): (usize, impl fmt::Display),
        hint: &str,
    ) -> Self {
        let calls = format!("rank {low} called {first}, but rank {high} called {second}");
        Self::new(ErrorKind::Mismatch, format!("the ranks made different calls: {calls}{hint}"))
    }

    /// What the other ranks report when `rank` closes the domain with this cause.
    pub fn as_seen_by_peers_of(self, rank: usize) -> Self {
        if matches!(self.kind(), ErrorKind::Mismatch | ErrorKind::PeerFailed | ErrorKind::Timeout) {
            return self;
        }
        Self::new(ErrorKind::PeerFailed, format!("rank {rank} failed: {self}")).with_rank_at_fault(rank)
    }

    /// Names the rank at fault.
    pub fn with_rank_at_fault(mut self, rank: usize) -> Self {
        self.0.rank_at_fault = Some(rank);
        self
    }

    /// Puts `context` before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
