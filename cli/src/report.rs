//! Results go to stdout; progress and errors to stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context as _, Result};

/// Prints a line of results.
pub fn print(line: impl Display) -> Result<()> {
    io::stdout().write_all(format!("{line}\n").as_bytes()).context("the results cannot be printed")
}

/// Prints progress or an error, in one write so that the ranks' lines do not mix.
pub fn note(line: impl Display) {
    // With stderr gone there is nowhere left to say so.
    let _ = io::stderr().write_all(format!("coc: {line}\n").as_bytes());
}
