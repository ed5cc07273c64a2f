//! The exit status.

use coc_ops::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    Failed = 1,
    BadInput = 2,
    Unsupported = 3,
}

impl Status {
    pub fn of_error(error: &anyhow::Error) -> Self {
        match error.downcast_ref().map(Error::kind) {
            Some(ErrorKind::InvalidArgument) => Self::BadInput,
            Some(ErrorKind::Unsupported) => Self::Unsupported,
            _ => Self::Failed,
        }
    }
}

/// An error in what the user gave.
pub fn bad_input(message: impl Into<String>) -> anyhow::Error {
    Error::new(ErrorKind::InvalidArgument, message).into()
}
