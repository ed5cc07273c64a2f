//! What the command tells its caller: results on stdout, progress and errors on stderr, and an exit status.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context as _, Result};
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

/// Prints a line of results.
pub fn print(line: impl Display) -> Result<()> {
    io::stdout().write_all(format!("{line}\n").as_bytes()).context("the results cannot be printed")
}

/// Prints progress or an error, in one write so that the ranks' lines do not mix.
pub fn note(line: impl Display) {
    // With stderr gone there is nowhere left to say so.
    let _ = io::stderr().write_all(format!("coc: {line}\n").as_bytes());
}
